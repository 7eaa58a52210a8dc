//! Runs the live screen, and does what its keys ask for.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::Scope;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, TryRecvError, unbounded};

use super::details::{DETAIL_BYTES, Inspection, explanation_lines};
use super::feed::Focus;
use crate::capture::Control;
use crate::cli::names::Naming;
use crate::cli::output::{say, stdout};
use crate::code::{Pattern, Visibility};
use crate::session::{History, Recording, Streams};
use crate::stacks::Selection;
use crate::stream::{Setup, printable};
use crate::units::Nanos;
use crate::view::format::bytes;
use crate::view::screen::{Action, Inspected, Interval, Screen, State};
use crate::view::table;

/// How long the screen waits for a key before it looks for a new interval.
const KEY_WAIT: Duration = Duration::from_millis(50);

/// Where the key for saving puts its recording with this `number`.
pub fn saved_path(number: u32) -> PathBuf {
    format!("ptscope-live-{number}.data").into()
}

/// Where a command writes while the screen has the terminal.
pub struct HeldOutput(File);

impl HeldOutput {
    pub fn new() -> io::Result<HeldOutput> {
        tempfile::tempfile().map(HeldOutput)
    }

    pub fn streams(&self) -> io::Result<Streams> {
        let hold = |is_terminal: bool| is_terminal.then(|| self.0.try_clone().map(Into::into)).transpose();
        // The keys are the screen's.
        let input = io::stdin().is_terminal().then(|| File::open("/dev/null").map(Into::into)).transpose()?;
        Ok(Streams { input, output: hold(true)?, error: hold(io::stderr().is_terminal())? })
    }

    /// The command shares the file's position, so this must not move it.
    fn read(&self, from: u64, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; limit];
        let length = self.0.read_at(&mut bytes, from)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    fn tail(&self) -> io::Result<Vec<String>> {
        const SIZE: usize = 32 << 10;
        let bytes = self.read(self.0.metadata()?.len().saturating_sub(SIZE as u64), SIZE)?;
        Ok(bytes
            .split_inclusive(|&byte| byte == b'\n')
            .map(|line| printable(line.trim_ascii_end()).replace(r"\t", "    "))
            .collect())
    }

    fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        const STEP: usize = 1 << 20;
        (0..self.0.metadata()?.len()).step_by(STEP).try_for_each(|from| out.write_all(&self.read(from, STEP)?))
    }
}

/// What came of work that a key started.
enum Outcome {
    Details(String, Inspected),
    Explanation(String, Vec<String>),
    Saved(String),
}

pub struct Console<'a> {
    pub display: &'a Display,
    pub setup: &'a Setup,
    pub focus: &'a Focus,
    pub history: History,
    /// Dropping it stops the work on a function's details.
    pub details_page: Option<Arc<()>>,
}

impl Console<'_> {
    /// Afterwards the terminal holds the command's output and the totals of the whole run.
    pub fn run<'scope>(mut self, queue: &Receiver<Interval>, scope: &'scope Scope<'scope, '_>) -> io::Result<()> {
        let mut state = State::new(self.setup.target.clone(), self.setup.source, self.display.interval);
        state.shows_inlined = self.display.naming.inline;
        let mut saved = Vec::new();
        let shown = self.show(&mut state, &mut saved, queue, scope);
        self.details_page = None;
        let mut out = stdout();
        if let Some(held) = &self.display.held_output {
            held.copy_to(&mut out)?;
        }
        table::write(&mut out, &format!("whole run: {}", self.setup.target), state.closing_report(), FRAME_FUNCTIONS)?;
        out.flush()?;
        for line in &saved {
            say(line);
        }
        shown
    }

    /// A replay keeps to the clock, and stands still while the screen is being read.
    fn show<'scope>(
        &mut self,
        state: &mut State,
        saved: &mut Vec<String>,
        queue: &Receiver<Interval>,
        scope: &'scope Scope<'scope, '_>,
    ) -> io::Result<()> {
        let Display { control, interval, is_replay, held_output, .. } = self.display;
        let mut screen = Screen::open()?;
        let (done, outcomes) = unbounded();
        let mut due = Instant::now();
        let mut is_stale = true;
        let mut has_ended = false;
        loop {
            let is_due = !is_replay || control.is_stopping() || (Instant::now() >= due && !state.is_frozen());
            match if is_due { queue.try_recv() } else { Err(TryRecvError::Empty) } {
                Ok(latest) => {
                    state.add(latest);
                    due = Instant::now() + *interval;
                    is_stale = true;
                    // A decoder that keeps the queue filled must not keep the screen from being drawn.
                    if control.is_stopping() || queue.len() > 1 {
                        continue;
                    }
                }
                Err(TryRecvError::Disconnected) if control.is_stopping() || !state.is_being_read() => return Ok(()),
                Err(TryRecvError::Disconnected) if !std::mem::replace(&mut has_ended, true) => {
                    state.message = "tracing has ended; q quits".into();
                    is_stale = true;
                }
                Err(_) => {}
            }
            for outcome in outcomes.try_iter() {
                match outcome {
                    Outcome::Details(name, details) => state.set_details(&name, details),
                    Outcome::Explanation(name, lines) => state.set_explanation(&name, lines),
                    Outcome::Saved(message) => state.message.clone_from(saved.push_mut(message)),
                }
                is_stale = true;
            }
            if is_stale {
                if let Some(held) = held_output.as_ref().filter(|_| state.shows_output()) {
                    state.output = held.tail()?;
                }
                screen.draw(state)?;
            }
            let action = screen
                .poll(if control.is_stopping() { Duration::from_millis(1) } else { KEY_WAIT.min(*interval) }, state)?;
            is_stale = action.is_some();
            if let Some(action) = action {
                self.act(action, state, done.clone(), scope);
            }
        }
    }

    /// The history reaches a little beyond `end`, to where its chunk ends.
    fn selection_until(&self, end: Option<Nanos>) -> Selection {
        let (under, visibility) = (self.display.under.clone(), self.display.visibility.clone());
        Selection { time: end.map(|end| Nanos(0)..end), under, visibility, ..Selection::default() }
    }

    fn act<'scope>(
        &mut self,
        action: Action,
        state: &mut State,
        done: Sender<Outcome>,
        scope: &'scope Scope<'scope, '_>,
    ) {
        if matches!(action, Action::Watch(_) | Action::Quit) {
            self.details_page = None;
        }
        match action {
            Action::Redraw => {}
            Action::Inline => self.focus.follow_lines(),
            Action::Quit => self.display.control.stop(),
            Action::Watch(Some(_)) if self.setup.clock().is_none() => state.message = "this trace has no times".into(),
            Action::Watch(name) => self.focus.set(name.as_deref().map(Pattern::exact)),
            Action::Inspect(name) => {
                self.focus.set(None);
                let end = state.shown_until();
                let cut = self.history.before(end, DETAIL_BYTES);
                let page = Arc::downgrade(self.details_page.insert(Arc::new(())));
                let inspection = Inspection {
                    function: name.clone(),
                    selection: self.selection_until(end),
                    jobs: self.display.jobs,
                    page,
                };
                // A screen that has gone wants no more.
                let tell = move |inspected| drop(done.send(Outcome::Details(name.clone(), inspected)));
                let tell_progress = tell.clone();
                let progress = move |percent| tell_progress(Inspected::Partly { percent });
                scope.spawn(move || match cut.wait().map(|records| inspection.run(&cut.setup, records, progress)) {
                    Ok(Some(details)) => tell(Inspected::Done(details)),
                    Ok(None) => {}
                    Err(error) => tell(Inspected::Failed(error.to_string())),
                });
            }
            Action::Explain(name) => {
                self.focus.set(None);
                let (cut, selection) =
                    (self.history.before(state.shown_until(), usize::MAX), self.selection_until(state.shown_until()));
                let Display { jobs, naming, .. } = *self.display;
                scope.spawn(move || {
                    let recording =
                        cut.wait().map(|records| Recording::of(cut.setup.clone(), records).selecting(selection));
                    let lines = recording.map(|recording| explanation_lines(&recording, &name, jobs, naming));
                    let _ =
                        done.send(Outcome::Explanation(name, lines.unwrap_or_else(|error| vec![error.to_string()])));
                });
            }
            Action::Save => {
                state.message = "saving the last stretch".into();
                let cut = self.history.before(state.shown_until(), usize::MAX);
                scope.spawn(move || {
                    let mut paths = (1..).map(saved_path);
                    let path = paths.find(|path| crate::privilege::symlink_metadata(path).is_err()).unwrap_or_default();
                    let message = cut.save(&path).map(|(path, written)| {
                        format!("saved {} of trace to {}", bytes(written.trace_bytes), path.display())
                    });
                    let _ = done.send(Outcome::Saved(message.unwrap_or_else(|error| format!("{error:#}"))));
                });
            }
        }
    }
}

/// How many functions a plain frame and the closing table show.
pub(super) const FRAME_FUNCTIONS: usize = 20;

/// Shows intervals as they come.
pub(super) struct Display {
    pub(super) mode: Mode,
    pub(super) interval: Duration,
    pub(super) control: Control,
    pub(super) jobs: NonZeroUsize,
    pub(super) is_replay: bool,
    pub(super) naming: Naming,
    /// That of a replay. A capture's is in its setup.
    pub(super) under: Option<Pattern>,
    pub(super) visibility: Option<Arc<Visibility>>,
    pub(super) held_output: Option<HeldOutput>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Json,
    Frames,
    Screen,
}
