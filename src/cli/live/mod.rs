//! `ptscope live`

mod console;
mod details;
mod feed;

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use console::{Console, Display, FRAME_FUNCTIONS, HeldOutput, Mode};
use crossbeam::channel::Receiver;
use feed::{Feed, Focus};

use super::arguments::{Capture, Decoding, Hiding, Target, Under};
use super::guest::open_pipes;
use super::input::{Source, Spaces};
use super::names::Naming;
use super::output::{TRACING_FAILED, say, stdout};
use super::record::{exit_code, tell_ending, tell_start};
use super::stall::exit_if_stuck;
use super::values;
use crate::profile::{IntervalObserver, Report};
use crate::session::{
    Control, Finished, History, Scope, Session, Streams, Watching, listen_to_signals, replay_lookahead,
};
use crate::stacks::Selection;
use crate::stage;
use crate::stream::Setup;
use crate::units::Tid;
use crate::view::screen::Interval;
use crate::view::{table, write_json};

/// How much of the stream the screen can save or look into.
const HISTORY: usize = 32 << 20;

/// Watch exact counts for each function, decoded while the target runs
#[derive(Debug, Args)]
#[command(mut_group("stored", |input| input.conflicts_with_all(["pid", "all_cpus", "cpu", "command", "capture"])))]
#[command(mut_arg("input", |input| input.help("Replay this recording or perf.data file instead of tracing")))]
#[command(after_help = "\
On a terminal this is a screen like top's, where ? lists the keys and q quits; into a pipe it prints a frame for each interval.

Examples:
  ptscope live -p $(pidof nginx | tr ' ' ,)
  sudo ptscope live -a --kernel --interval 250ms
  ptscope live --software -- ls -lR /usr/include
  ptscope live -i ptscope.data --json")]
pub struct Arguments {
    /// Record to this directory as well
    #[arg(short, long, value_name = "DIR", conflicts_with = "stored")]
    output: Option<PathBuf>,

    /// How much time each update covers
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = values::duration)]
    interval: Duration,

    /// Print a JSON object for each interval, one to a line; the command's output goes to standard error
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    naming: Naming,

    #[command(flatten)]
    spaces: Spaces,

    #[command(flatten)]
    under: Under,

    #[command(flatten)]
    hiding: Hiding,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    capture: Capture,

    #[command(flatten)]
    source: Source,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let Arguments { output, interval, json, naming, spaces, under, hiding, target, capture, source, mut decoding } =
        arguments;
    let has_screen = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let mode = if json {
        Mode::Json
    } else if has_screen {
        Mode::Screen
    } else {
        Mode::Frames
    };
    let interval = interval.max(Duration::from_millis(1));
    let control = Control::default();
    let mut display = Display {
        mode,
        interval,
        control: control.clone(),
        jobs: decoding.jobs(),
        is_replay: source.is_given(),
        naming: Naming { full_names: naming.full_names && !json, ..naming },
        under: under.under.clone().filter(|_| source.is_given()),
        visibility: hiding.visibility(),
        held_output: None,
    };
    let focus = Focus::default();
    // A replay is decoded ahead of its screen, so a key would come too late.
    if naming.inline || (display.is_replay && mode == Mode::Screen) {
        focus.follow_lines();
    }
    if naming.inline && mode != Mode::Screen {
        say(table::INLINED_NOTE);
    }
    let selection = Selection { spaces: spaces.space, visibility: hiding.visibility(), ..Selection::default() };
    let detail = &focus.detail;
    // The screen's key saves into the current directory.
    let saved = (mode == Mode::Screen).then(|| console::saved_path(1));
    if display.is_replay {
        source.begin_reading(&decoding, saved.as_deref())?;
        let tids = target.tid.iter().copied().map(Tid).collect();
        let recording = source.open(&decoding, Selection { tids, under: under.under, ..selection.clone() })?;
        ensure!(
            recording.has_records(),
            "a pipe can be replayed only once, and offsets in --time take a pass; give seconds"
        );
        let jobs = decoding.jobs();
        listen_to_signals(&control)?;
        exit_if_stuck(&control, 0, || {});
        display.show(&recording.setup.clone(), &focus, HISTORY + replay_lookahead(jobs), |history, observer| {
            recording.replay(Watching { jobs, interval, selection, detail, history }, &control, observer)
        })?;
        return Ok(0);
    }
    let remote = capture.open_remote()?;
    let streams = display.command_streams().context("cannot set aside the command's output")?;
    let guests = std::mem::take(&mut decoding.guest);
    let request = capture.request(target, under, &decoding, streams, Some(interval))?;
    ensure!(
        guests.is_empty() || (request.kernel && request.scope != Scope::Command),
        "--guest follows a machine that is running; give --kernel, and its hypervisor with -p"
    );
    let (pipes, traced) = (open_pipes(guests)?, request.demand().processes);
    let opened = Session::open(request, output.as_deref(), saved.as_deref(), &control)?;
    let session = opened.follow_guests(pipes, &traced)?.start(None)?;
    let _listening = remote.map(|remote| remote.listen(&control));
    let jobs = decoding.jobs_while_tracing();
    tell_start(&session);
    let finished = display.show(&session.setup.clone(), &focus, HISTORY, |history, observer| {
        let finished = session.watch(Watching { jobs, interval, selection, detail, history }, observer);
        exit_if_display_is_stuck(&control, &finished);
        finished
    })??;
    tell_ending(&finished);
    exit_code(&finished)
}

/// After a signal, exits with the status and the last message of [`run`], even if the output is blocked.
fn exit_if_display_is_stuck(control: &Control, finished: &Result<Finished>) {
    let outcome = finished.as_ref().map_err(|error| format!("{error:#}")).cloned();
    let status = outcome.as_ref().ok().and_then(|finished| exit_code(finished).ok());
    exit_if_stuck(control, status.unwrap_or(TRACING_FAILED), move || match outcome {
        Ok(finished) => tell_ending(&finished),
        Err(error) => say(error),
    });
}

impl Display {
    fn command_streams(&mut self) -> io::Result<Streams> {
        match self.mode {
            Mode::Frames => Ok(Streams::default()),
            Mode::Json => {
                Ok(Streams { output: Some(io::stderr().as_fd().try_clone_to_owned()?), ..Streams::default() })
            }
            Mode::Screen => self.held_output.insert(HeldOutput::new()?).streams(),
        }
    }

    /// Runs `produce` on a thread of its own, and shows what it yields. A screen keeps a history of `capacity` bytes.
    fn show<T: Send>(
        self,
        setup: &Setup,
        focus: &Focus,
        capacity: usize,
        produce: impl FnOnce(Option<History>, &mut dyn IntervalObserver) -> T + Send,
    ) -> Result<T> {
        let history = (self.mode == Mode::Screen).then(|| History::start(setup, capacity));
        let (mut feed, queue) = Feed::new(focus, setup.clock(), self.naming, !self.is_replay);
        std::thread::scope(|scope| {
            let fed_history = history.clone();
            let producer = scope.spawn(move || {
                let produced = produce(fed_history, &mut feed);
                feed.finish();
                produced
            });
            let shown = stage::run("view", || match history {
                Some(history) => {
                    Console { display: &self, setup, focus, history, details_page: None }.run(&queue, scope)
                }
                None => self.print(setup, &queue),
            });
            self.control.stop();
            drop(queue);
            let produced = stage::outcome(producer.join());
            match shown {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                    Err(error).context("cannot show the results")
                }
                _ => Ok(produced),
            }
        })
    }

    fn print(&self, setup: &Setup, queue: &Receiver<Interval>) -> io::Result<()> {
        let mut out = stdout();
        let mut shown: u64 = 0;
        for Interval { report, inlined, count, own_load, .. } in queue {
            let report = inlined.filter(|_| self.naming.inline).unwrap_or(report);
            let first = shown + 1;
            shown += u64::from(count);
            if self.mode == Mode::Json {
                for warning in &report.warnings {
                    say(format_args!("warning: {warning}"));
                }
                write_json(&mut out, &Line { report: &report, intervals: count, own_load })?;
            } else {
                let load =
                    own_load.map_or(String::new(), |load| format!("  (ptscope takes {:.0}% of a CPU)", 100.0 * load));
                let which =
                    if count == 1 { format!("interval {first}") } else { format!("intervals {first} to {shown}") };
                table::write(&mut out, &format!("{which}: {}{load}", setup.target), &report, FRAME_FUNCTIONS)?;
                writeln!(out)?;
            }
            out.flush()?;
        }
        Ok(())
    }
}

#[derive(serde::Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    report: &'a Report,
    /// How many intervals have been joined into it.
    intervals: u32,
    own_load: Option<f64>,
}
