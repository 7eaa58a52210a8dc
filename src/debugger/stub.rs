//! The state of a session with gdb, and what each way of resuming does to it.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::files::Files;
use super::hook::Hook;
use super::landmarks::ProbedEntry;
use super::layout::{Layout, Layouts};
use super::replay::{Direction, Position, Replay};
use super::search::{Edge, Interrupted, Search};
use crate::stream::Gap;
use crate::units::Address;
use crate::view::crash;
use crate::view::table::gap_line;

/// What the command line decides.
pub struct Options<'a> {
    pub jobs: NonZeroUsize,
    /// An empty directory, for copies of the files that gdb has to read.
    pub directory: &'a Path,
    /// `None` unless gdb has been given its definition.
    pub hook: Option<Hook>,
    /// Shows a message to the user.
    pub say: fn(&str),
}

/// How gdb has asked to go on.
#[derive(Clone, Debug)]
pub struct Resume {
    pub direction: Direction,
    /// The thread that is to take one step.
    pub stepping: Option<usize>,
    /// Those that are named. They alone can stop the replay if it `is_locked`.
    pub threads: Vec<usize>,
    pub is_locked: bool,
}

impl Resume {
    pub const CONTINUE: Resume =
        Resume { direction: Direction::Forward, stepping: None, threads: Vec::new(), is_locked: false };
}

/// Why the replay has stopped where it now is.
pub enum Stop {
    Stepped,
    Breakpoint,
    Crash,
    /// At a gap, or where no step can be taken, with what to tell the user.
    Blocked(String),
    /// The first or the last instruction.
    End(Direction),
    Interrupted,
}

pub struct Stub<'a> {
    pub replay: Replay<'a>,
    pub now: Position,
    /// The crash, or else the last instruction.
    pub end: Position,
    pub has_crashed: bool,
    pub breakpoints: BTreeSet<Address>,
    pub resume: Resume,
    /// The thread whose registers or memory gdb has read last. A step backward names no thread, and means this one.
    pub selected: usize,
    /// The thread that gdb has asked to go backward alone.
    pub alone: Option<usize>,
    pub files: Files,
    pub hook: Option<Hook>,
    pub say: fn(&str),
    /// The gaps that have stopped the replay where it now is. The next command crosses them.
    passed: Vec<Edge>,
    probed: Vec<ProbedEntry>,
    layouts: Layouts,
    /// By thread, for the present position.
    laid_out: FxHashMap<usize, Rc<Layout>>,
}

impl<'a> Stub<'a> {
    pub fn new(mut replay: Replay<'a>, options: &Options<'_>) -> Result<Stub<'a>> {
        let last = (replay.first_in_threads(&replay.all_threads(), Direction::Backward)?)
            .context("no user code of the process has run in what is selected; widen --time or --tid")?;
        let (crash, calls) = (replay.crash()?, replay.process.probed.clone());
        let entries = calls.iter().map(|call| replay.probed_entry(call)).collect::<Result<Vec<_>>>()?;
        let hit = entries.first().and_then(|entry| Some(entry.as_ref()?.position));
        let now = crash.or(hit).unwrap_or(last);

        let process = &replay.process;
        let place = match (process.crash().filter(|_| crash.is_some()), hit) {
            (Some(crash), _) => crash::lines(crash, &process.report.short_names())[..2].join("\n"),
            (None, Some(_)) => format!("at the entry of the hit, a call of {}", calls[0].function),
            (None, None) if !calls.is_empty() => {
                format!("at the end of process {}, since the hit's entry is not in what is replayed", process.pid)
            }
            (None, None) => format!("at the end of process {}", process.pid),
        };
        (options.say)(&format!(
            "{place}\nA recording has no variables. Go back with reverse-next or reverse-continue; see `monitor help`."
        ));
        if !replay.memory.displaced.is_empty() {
            let paths = replay.memory.displaced.join(", ");
            (options.say)(&format!(
                "{paths} had the same addresses in turn, so they have no names here; --time picks one"
            ));
        }
        Ok(Stub {
            files: Files::export(&replay.memory.files, options.directory)?,
            replay,
            now,
            end: crash.unwrap_or(last),
            has_crashed: crash.is_some(),
            breakpoints: BTreeSet::new(),
            resume: Resume::CONTINUE,
            selected: now.thread,
            alone: None,
            hook: options.hook.clone(),
            say: options.say,
            passed: Vec::new(),
            probed: entries.into_iter().flatten().collect(),
            layouts: Layouts::default(),
            laid_out: FxHashMap::default(),
        })
    }

    pub fn move_to(&mut self, position: Position) {
        if position != self.now {
            self.passed.clear();
            self.laid_out.clear();
        }
        (self.now, self.selected) = (position, position.thread);
    }

    /// Those that have begun and have not exited. The one that runs next comes first: gdbstub gives it the first stop.
    pub fn living_threads(&self) -> impl Iterator<Item = usize> {
        let is_living = |&index: &usize| {
            let thread = &self.replay.process.threads[index];
            index == self.now.thread || (thread.turns[0].start..thread.exit).contains(&self.now.time)
        };
        let others = (0..self.replay.process.threads.len()).filter(|&index| index != self.now.thread);
        [self.now.thread].into_iter().chain(others).filter(is_living)
    }

    /// It has no registers if the thread has run no user code.
    pub fn layout(&mut self, thread: usize) -> Result<Rc<Layout>> {
        if let Some(known) = self.laid_out.get(&thread) {
            return Ok(Rc::clone(known));
        }
        let mut layout = Layout::default();
        if let Some(position) = self.replay.position_of(thread, self.now)? {
            layout = self.layouts.lay_out(&self.replay.frames(position)?, thread, &mut self.replay.memory);
            for &(number, value) in
                self.probed.iter().filter(|entry| entry.position == position).flat_map(|entry| &entry.arguments)
            {
                layout.registers[number] = Some(value);
            }
        }
        Ok(Rc::clone(self.laid_out.entry(thread).or_insert(layout.into())))
    }

    /// Stops at `edge`, and says what is known of its gap.
    fn stop_at_gap(&mut self, edge: Edge) -> Stop {
        self.move_to(edge.position);
        self.passed.push(edge);
        let process = &self.replay.process;
        let thread = &process.threads[edge.position.thread];
        let [start, end] = [thread.turns[edge.turn - 1].end, thread.turns[edge.turn].start]
            .map(|time| process.recording.setup.nanos(time));
        let may_be_it =
            |gap: &&Gap| gap.pid.is_none_or(|pid| pid == process.pid) && gap.tid.is_none_or(|tid| tid == thread.tid);
        // Gaps of one kind are summed up in a report, and their times come from other clocks than the trace's.
        let distance = |gap: &&Gap| {
            let apart = |a: Option<_>, b: Option<_>| a.zip(b).map(|(a, b)| a - b).unwrap_or_default();
            apart(gap.start_ns, end).max(apart(start, gap.end_ns.or(gap.start_ns)))
        };
        let gap = process.report.gaps.iter().filter(may_be_it).min_by_key(distance);
        let why = gap.map_or(String::new(), |gap| format!("\n  {}\n  remedy: {}", gap_line(gap), gap.remedy));
        Stop::Blocked(format!("ptscope: thread {} has a gap here; the next command crosses it{why}\n", thread.tid))
    }

    fn stop_at_end(&mut self, position: Position, direction: Direction) -> Stop {
        let has_come_to_crash =
            self.has_crashed && position == self.end && self.now != self.end && direction == Direction::Forward;
        self.move_to(position);
        if has_come_to_crash { Stop::Crash } else { Stop::End(direction) }
    }

    /// Stops at the first gap or breakpoint of `threads` before `until`, if there is any.
    fn stop_before(
        &mut self,
        until: Position,
        threads: &[usize],
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Stop>> {
        let mut search = Search { from: self.now, until: Some(until), direction: self.resume.direction, threads };
        let gap = self.replay.find_gap(&search, &self.passed)?;
        search.until = gap.map(|edge| edge.position).or(search.until);
        Ok(match (self.replay.find_breakpoint(search, &self.breakpoints, is_interrupted)?, gap) {
            (Some(hit), _) => {
                self.move_to(hit);
                Some(Stop::Breakpoint)
            }
            (None, Some(edge)) => Some(self.stop_at_gap(edge)),
            (None, None) => None,
        })
    }

    /// gdb hangs if it steps over a breakpoint into the end of the history, so a step gets a signal in its place.
    fn stop_step_at_end(&mut self, position: Position) -> Stop {
        self.move_to(position);
        match self.resume.direction {
            Direction::Forward if self.has_crashed && position == self.end => Stop::Crash,
            Direction::Forward => Stop::Blocked("ptscope: the thread's history ends here\n".into()),
            Direction::Backward => Stop::Blocked("ptscope: the thread's history begins here\n".into()),
        }
    }

    fn step(&mut self, thread: usize, others: &[usize], is_interrupted: &mut dyn FnMut() -> bool) -> Result<Stop> {
        let direction = self.resume.direction;
        let Some(from) = self.replay.position_of(thread, self.now)? else { return Ok(self.stop_step_at_end(self.now)) };
        let next = self.replay.next(from, direction)?.filter(|&next| next <= self.end);
        let Some(next) = next else {
            let others_go_on = !others.is_empty() && direction == Direction::Forward && from < self.end;
            return if others_go_on {
                self.run(others, is_interrupted)
            } else {
                Ok(self.stop_step_at_end(from.min(self.end)))
            };
        };
        if let Some(edge) = self.replay.gap_between(from, next).map(|turn| Edge { position: from, turn })
            && !self.passed.iter().any(|passed| passed.position == from)
        {
            return Ok(self.stop_at_gap(edge));
        }
        // The other threads run for as long as this step takes.
        if next.time != self.now.time
            && direction.precedes(self.now, next)
            && let Some(stop) = self.stop_before(next, others, is_interrupted)?
        {
            return Ok(stop);
        }
        self.move_to(next);
        Ok(Stop::Stepped)
    }

    fn run(&mut self, threads: &[usize], is_interrupted: &mut dyn FnMut() -> bool) -> Result<Stop> {
        let direction = self.resume.direction;
        let last =
            self.replay.first_in_threads(threads, direction.reversed())?.map_or(self.now, |last| last.min(self.end));
        if !direction.precedes(self.now, last) {
            return Ok(Stop::End(direction));
        }
        if let Some(stop) = self.stop_before(last, threads, is_interrupted)? {
            return Ok(stop);
        }
        if self.breakpoints.contains(&self.replay.address(last)?) {
            self.move_to(last);
            return Ok(Stop::Breakpoint);
        }
        Ok(self.stop_at_end(last, direction))
    }

    /// Does what `resume` asks for.
    pub fn go_on(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<Stop> {
        let Resume { stepping, threads, is_locked, .. } = self.resume.clone();
        let mut threads = if is_locked { threads } else { self.replay.all_threads() };
        threads.retain(|&thread| Some(thread) != stepping);
        let stop = match stepping {
            Some(thread) => self.step(thread, &threads, is_interrupted),
            None => self.run(&threads, is_interrupted),
        };
        stop.or_else(|error| if error.is::<Interrupted>() { Ok(Stop::Interrupted) } else { Err(error) })
    }
}
