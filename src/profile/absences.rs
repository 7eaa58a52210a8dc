//! Finds the times between two runs of a thread, in which it was off the CPUs or in code that is not traced.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::code::Place;
use crate::flow::Pause;
use crate::stacks::{Run, TaskId, Wait};
use crate::stream::{Cause, Gap};
use crate::units::{Thread, Ticks, Tid, Tsc};

/// What a builder keeps in order to count elapsed time.
#[derive(Debug, Default)]
pub struct Timekeeping {
    pub absences: Absences,
    /// Up to when each task's absences have been counted, in case the index has to give the rest.
    pub counted_until: FxHashMap<TaskId, Tsc>,
    /// Whether the latest run has gone into the tree.
    pub has_tree: bool,
}

/// A time in which a thread's stack stood still.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Absence {
    pub task: TaskId,
    pub thread: Thread,
    pub time: Range<Tsc>,
    /// They can reach a little beyond `time`, since the switch records come while the kernel is still traced.
    pub waits: Vec<Wait>,
}

impl Absence {
    /// The part of each wait that lies in `window`.
    pub fn waits_in(&self, window: &Range<Tsc>) -> impl Iterator<Item = (Ticks, &Wait)> {
        let time = self.time.start.max(window.start)..self.time.end.min(window.end);
        self.waits.iter().map(move |wait| (Ticks::shared(&wait.time(), &time), wait))
    }
}

/// What ends an absence.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    Run {
        time: Option<Tsc>,
        at: Place,
    },
    /// The thread's stack is not seen again: the thread, its program or the trace ends, or its flow is lost.
    Nothing {
        after: Option<Tsc>,
    },
}

/// What has become of a thread's stack since its last run.
pub enum Ended {
    Counted(Absence),
    /// The thread has left an address filter, and may have returned from any of its frames.
    Unknown,
    Nothing,
}

/// How a thread's last run has ended.
#[derive(Debug)]
struct Left {
    thread: Thread,
    since: Tsc,
    pause: Option<Pause>,
    at: Option<Place>,
    waits: Vec<Wait>,
}

#[derive(Debug, Default)]
pub struct Absences {
    /// With the kernel's trace, a thread that is not seen again has either ended or been off the CPUs.
    traces_kernel: bool,
    left: FxHashMap<TaskId, Left>,
    /// The latest wait of each thread whose stack is not known. Its next run shows where it has waited.
    unplaced: FxHashMap<TaskId, Wait>,
    /// When all tracing was off, in order. A thread that seems absent then may have run on.
    stopped: Vec<Range<Tsc>>,
}

impl Absences {
    pub fn new(traces_kernel: bool) -> Absences {
        Absences { traces_kernel, ..Absences::default() }
    }

    /// `run` has ended, in task `id`. An idle task is not absent while others run.
    #[inline]
    pub fn begin(&mut self, id: TaskId, run: &Run) {
        let thread = run.opening.thread;
        if let Some(since) = run.end.filter(|_| thread.tid != Tid(0) && thread.known().is_some()) {
            self.left.insert(id, Left { thread, since, pause: run.pause, at: run.left_at, waits: Vec::new() });
        }
    }

    pub fn add_wait(&mut self, id: TaskId, wait: &Wait) {
        match self.left.get_mut(&id) {
            Some(left) => left.waits.push(wait.clone()),
            None => drop(self.unplaced.insert(id, wait.clone())),
        }
    }

    pub fn add_gap(&mut self, gap: &Gap, time: Range<Tsc>) {
        if gap.cause == Cause::Stopped && !gap.is_beside_cut() {
            // A pause is reported in many parts.
            let start =
                self.stopped.pop_if(|last| (last.start..=last.end).contains(&time.start)).map(|last| last.start);
            self.stopped.push(start.unwrap_or(time.start)..time.end);
        }
    }

    #[inline]
    pub fn end(&mut self, id: TaskId, next: Next) -> Ended {
        let (time, at) = match next {
            Next::Run { time, at } => (time, Some(at)),
            Next::Nothing { after } => (after, None),
        };
        if at.is_none() {
            self.unplaced.remove(&id);
        }
        let Some((left, until)) = self.left.remove(&id).zip(time).filter(|(left, until)| left.since < *until) else {
            return Ended::Nothing;
        };
        match left.pause {
            Some(Pause::Return) => return Ended::Nothing,
            Some(Pause::Filtered) if at.is_none() || at != left.at => return Ended::Unknown,
            _ => {}
        }
        let until = match at {
            None if self.traces_kernel => left.waits.last().map_or(left.since, |wait| wait.time().end).min(until),
            _ => until,
        };
        let stop = self.stopped.get(self.stopped.partition_point(|stop| stop.end <= left.since));
        let time = left.since..stop.map_or(until, |stop| stop.start.min(until));
        Ended::Counted(Absence { task: id, thread: left.thread, time, waits: left.waits })
    }

    /// The wait from which task `id` has come to a run that starts at `time`, if there was no run before it.
    #[inline]
    pub fn take_unplaced(&mut self, id: TaskId, thread: Thread, time: Option<Tsc>) -> Option<Absence> {
        let wait = if self.unplaced.is_empty() { None } else { self.unplaced.remove(&id) }?;
        Some(Absence { task: id, thread, time: wait.since..wait.time().end.min(time?), waits: vec![wait] })
    }

    /// In order.
    pub fn tasks(&self) -> Vec<TaskId> {
        let mut tasks = Vec::from_iter(self.left.keys().chain(self.unplaced.keys()).copied());
        tasks.sort_unstable();
        tasks
    }
}
