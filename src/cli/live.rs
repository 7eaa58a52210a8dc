//! `ptscope live`

use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use crossbeam::channel::{Receiver, TryRecvError, bounded};

use super::arguments::{self, Capture, Decoding, Input, Target};
use super::record::{exit_code, tell_ending, tell_start};
use crate::profile::Report;
use crate::session::{Control, Session, Streams, listen_to_signals};
use crate::stream::Setup;
use crate::view::screen::{self, Screen};
use crate::view::{table, write_json};

/// How many functions a plain frame and the closing table show.
const FRAME_FUNCTIONS: usize = 20;
/// How long the screen waits for a key before it looks for a new interval.
const KEY_WAIT: Duration = Duration::from_millis(20);

/// Watch exact counts for each function, decoded while the target runs
#[derive(Debug, Args)]
#[command(mut_group("stored", |input| input.conflicts_with_all(["target", "capture"])))]
#[command(mut_arg("input", |input| input.help("Replay this recording or perf.data file instead of tracing")))]
#[command(after_help = "\
On a terminal this is a screen like top's, which q quits; into a pipe it prints a frame for each interval.

Examples:
  ptscope live -p $(pidof nginx | tr ' ' ,)
  sudo ptscope live -a --interval 250ms
  ptscope live --software -- ls -lR /usr/include
  ptscope live -i ptscope.data --json")]
pub struct Arguments {
    /// Record to this directory as well
    #[arg(short, long, value_name = "DIR", conflicts_with = "stored")]
    output: Option<PathBuf>,

    /// How much time each update covers
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = arguments::duration)]
    interval: Duration,

    /// Print a JSON object for each interval, one to a line; the command's output goes to standard error
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    capture: Capture,

    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Json,
    Frames,
    Screen,
}

/// Shows intervals as they come.
struct Display {
    mode: Mode,
    interval: Duration,
    control: Control,
    /// Where the command writes while the screen has the terminal.
    held_output: Option<File>,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let has_screen = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let mode = if arguments.json {
        Mode::Json
    } else if has_screen {
        Mode::Screen
    } else {
        Mode::Frames
    };
    let (interval, control) = (arguments.interval.max(Duration::from_millis(1)), Control::default());
    let mut display = Display { mode, interval, control: control.clone(), held_output: None };

    if arguments.input.input.is_some() {
        let (recording, jobs) = (arguments.input.open()?, arguments.decoding.jobs());
        listen_to_signals(&control)?;
        display.show(&recording.setup.clone(), true, |on_interval| {
            recording.replay(jobs, interval, &control, on_interval)
        })?;
        return Ok(0);
    }
    let streams = display.command_streams().context("cannot set aside the command's output")?;
    let request = arguments.capture.request(arguments.target, streams, Some(interval))?;
    let (session, jobs) =
        (Session::start(request, arguments.output.as_deref(), &control)?, arguments.decoding.jobs_while_tracing());
    tell_start(&session);
    let finished =
        display.show(&session.setup.clone(), false, |on_interval| session.watch(jobs, interval, on_interval))??;
    tell_ending(&finished);
    exit_code(&finished)
}

impl Display {
    fn command_streams(&mut self) -> io::Result<Streams> {
        match self.mode {
            Mode::Frames => Ok(Streams::default()),
            Mode::Json => {
                Ok(Streams { output: Some(io::stderr().as_fd().try_clone_to_owned()?), ..Streams::default() })
            }
            Mode::Screen => {
                let held = self.held_output.insert(tempfile::tempfile()?);
                let hold = |is_terminal: bool| is_terminal.then(|| held.try_clone().map(Into::into)).transpose();
                // The keys are the screen's.
                let input = io::stdin().is_terminal().then(|| File::open("/dev/null").map(Into::into)).transpose()?;
                Ok(Streams { input, output: hold(true)?, error: hold(io::stderr().is_terminal())? })
            }
        }
    }

    /// Runs `produce` on a thread of its own, and shows what it yields. A replay on the screen keeps to the clock.
    fn show<T: Send>(
        self,
        setup: &Setup,
        is_replay: bool,
        produce: impl FnOnce(&mut dyn FnMut(Report)) -> T + Send,
    ) -> Result<T> {
        let (intervals, queue) = bounded(64);
        std::thread::scope(|scope| {
            let producer = scope.spawn(move || produce(&mut |report| _ = intervals.send(report)));
            let shown = match self.mode {
                Mode::Screen => self.on_screen(setup, is_replay, &queue),
                Mode::Json | Mode::Frames => self.print(setup, &queue),
            };
            self.control.stop();
            drop(queue);
            let produced = producer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            match shown {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                    Err(error).context("cannot show the results")
                }
                _ => Ok(produced),
            }
        })
    }

    fn print(&self, setup: &Setup, queue: &Receiver<Report>) -> io::Result<()> {
        let mut out = super::stdout();
        for (report, number) in queue.iter().zip(1..) {
            if self.mode == Mode::Json {
                write_json(&mut out, &report)?;
            } else {
                table::write(&mut out, &format!("interval {number}: {}", setup.target), &report, FRAME_FUNCTIONS)?;
                writeln!(out)?;
            }
            out.flush()?;
        }
        Ok(())
    }

    /// Afterwards the terminal holds the command's output and the totals of the whole run.
    fn on_screen(&self, setup: &Setup, is_replay: bool, queue: &Receiver<Report>) -> io::Result<()> {
        let (mut whole, mut latest) = (Report::empty(setup.source), None);
        let mut screen = Screen::open(setup.target.clone(), self.interval)?;
        let (mut due, mut is_stale) = (Instant::now(), true);
        loop {
            let is_due = !is_replay || self.control.is_stopping() || Instant::now() >= due;
            match if is_due { queue.try_recv() } else { Err(TryRecvError::Empty) } {
                Ok(report) => {
                    whole.absorb(&report);
                    (latest, due, is_stale) = (Some(report), Instant::now() + self.interval, true);
                    continue;
                }
                Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) => {}
            }
            if is_stale {
                screen.draw(latest.as_ref().unwrap_or(&whole), latest.is_none())?;
            }
            let input = screen.poll(KEY_WAIT.min(self.interval))?;
            is_stale = input.is_some();
            if input == Some(screen::Input::Quit) {
                self.control.stop();
            }
        }
        drop(screen);

        let mut out = super::stdout();
        if let Some(mut held) = self.held_output.as_ref() {
            held.rewind()?;
            io::copy(&mut held, &mut out)?;
        }
        table::write(&mut out, &format!("whole run: {}", setup.target), &whole, FRAME_FUNCTIONS)?;
        out.flush()
    }
}
