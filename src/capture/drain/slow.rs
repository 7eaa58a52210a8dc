//! Gets the whole trace of a slow call published.

use std::ops::Range;

use super::cpu::CpuDrain;
use super::events::Ioctls;
use super::reserve::Slice;
use super::run_out::RunOut;
use crate::capture::probes::{End, OpenCall};
use crate::stream::ProbedCall;
use crate::units::{Nanos, Thread};

/// How long each stage of [`Progress`] is waited for.
const PATIENCE: Nanos = Nanos(1_000_000_000);

/// The trace that a call needs.
#[derive(Clone)]
pub struct Span {
    thread: Thread,
    is_whole_process: bool,
    pub time: Range<Nanos>,
}

impl Span {
    pub fn of(open: &OpenCall, end: Nanos) -> Span {
        let ProbedCall { pid, tid, start_ns, .. } = open.call;
        Span { thread: Thread { pid, tid }, is_whole_process: open.can_move, time: start_ns..end }
    }

    fn has(&self, thread: &Thread) -> bool {
        *thread == self.thread || (self.is_whole_process && thread.pid == self.thread.pid)
    }

    pub fn needs(&self, slice: &Slice) -> bool {
        self.time.start <= slice.time.end
            && slice.time.start <= self.time.end
            && slice.threads.iter().any(|each| self.has(each))
    }
}

/// A call that has passed the limit, until its trace is published.
pub struct Slow {
    pub open: OpenCall,
    pub end: End,
    pub progress: Progress,
}

#[derive(Clone, Copy)]
pub enum Progress {
    /// Its last instructions may be yet to run.
    RunningOut(RunOut),
    /// Its trace ends at this time.
    Ended(Nanos),
    /// The rings have been asked to publish what they have up to this time.
    Asked(Nanos),
    /// Their events have been stopped for that.
    Forced(Nanos),
}

impl Slow {
    pub fn span(&self) -> Span {
        match self.progress {
            Progress::RunningOut(_) => Span::of(&self.open, Nanos::NEVER),
            Progress::Ended(end) | Progress::Asked(end) | Progress::Forced(end) => Span::of(&self.open, end),
        }
    }

    pub fn run_out(&mut self) -> Option<&mut RunOut> {
        if let Progress::RunningOut(run_out) = &mut self.progress { Some(run_out) } else { None }
    }

    /// Does what is due to get its trace. True if there is nothing more to wait for.
    pub fn pursue<E: Ioctls>(&mut self, cpus: &mut [CpuDrain<E>], now: Nanos) -> bool {
        let is_overdue = now > self.open.call.end_ns + PATIENCE;
        if let Some(run_out) = self.run_out() {
            let Some(end) = run_out.end(now).or(is_overdue.then_some(now)) else { return false };
            self.progress = Progress::Ended(end);
        }
        let span = self.span();
        let end = span.time.end;
        let mut lacking = cpus.iter_mut().filter(|cpu| cpu.lacks(|thread| span.has(thread), end)).peekable();
        if lacking.peek().is_none() {
            return true;
        }
        match self.progress {
            Progress::Ended(_) => {
                lacking.for_each(CpuDrain::publish);
                self.progress = Progress::Asked(end);
            }
            Progress::Asked(_) if now >= end + PATIENCE => {
                lacking.for_each(CpuDrain::restart);
                self.progress = Progress::Forced(end);
            }
            // An event that could not even be stopped is given up on.
            Progress::Forced(_) => return now > end + PATIENCE + PATIENCE,
            _ => {}
        }
        false
    }
}
