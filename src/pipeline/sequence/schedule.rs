//! Who ran on one ring, when, and with which code.

use std::collections::VecDeque;
use std::sync::Arc;

use super::outlet::Outlet;
use crate::flow::ThreadSpan;
use crate::pipeline::epoch::{Epoch, Epochs};
use crate::units::{Nanos, Thread, Tsc};

/// Bounds the schedule of a ring on which threads run but no trace appears.
const MAX_SPANS: usize = 1 << 18;

/// A [`ThreadSpan`] whose mappings can still grow.
#[derive(Debug)]
struct OpenSpan {
    thread: Thread,
    epochs: Epochs,
    start: Nanos,
    /// `None` while the thread runs.
    end: Option<Nanos>,
    has_moved: bool,
}

impl OpenSpan {
    fn has_ended_by(&self, time: Nanos) -> bool {
        self.end.is_some_and(|end| end <= time)
    }

    fn freeze(&self, outlet: &Outlet<'_>) -> ThreadSpan {
        let end = self.end.filter(|_| outlet.setup.sideband_clock().is_some());
        ThreadSpan {
            kernel: self.epochs.kernel.snapshot(),
            guest_kernel: self.epochs.guest_kernel.as_ref().map(Epoch::snapshot),
            start: Tsc::order(outlet.setup.tsc(self.start)),
            end: end.map_or(Tsc::NEVER, |end| Tsc::order(outlet.setup.tsc(end))),
            has_moved: self.has_moved,
            ..outlet.span_of(self.thread, self.epochs.user.snapshot())
        }
    }
}

/// In order of time, from the oldest span that trace still to be decoded may belong to.
#[derive(Debug, Default)]
pub struct Schedule(VecDeque<OpenSpan>);

impl Schedule {
    pub fn running(&self) -> Option<Thread> {
        self.0.back().filter(|span| span.end.is_none()).map(|span| span.thread)
    }

    /// Ends the current span, if there is one, and begins another.
    pub fn enter(&mut self, thread: Thread, epochs: Epochs, time: Nanos) {
        self.leave(time);
        if self.0.len() == MAX_SPANS {
            self.0.pop_front();
        }
        let start = self.0.back().and_then(|before| before.end).map_or(time, |end| end.max(time));
        self.0.push_back(OpenSpan { thread, epochs, start, end: None, has_moved: false });
    }

    /// The running thread has come from another ring.
    pub fn note_move(&mut self) {
        if let Some(span) = self.0.back_mut() {
            span.has_moved = true;
        }
    }

    pub fn leave(&mut self, time: Nanos) {
        if let Some(span) = self.0.back_mut() {
            span.end.get_or_insert(time.max(span.start));
        }
    }

    fn count_ended_by(&self, time: Nanos) -> usize {
        self.0.partition_point(|span| span.has_ended_by(time))
    }

    pub fn has_any_ended_by(&self, time: Nanos) -> bool {
        self.count_ended_by(time) != 0
    }

    /// The first moment from `time` on at which a thread runs.
    pub fn first_running_from(&self, time: Nanos) -> Option<Nanos> {
        self.0.get(self.count_ended_by(time)).map(|span| span.start.max(time))
    }

    pub fn forget_ended_by(&mut self, time: Nanos) {
        self.0.drain(..self.count_ended_by(time));
    }

    /// The spans that lie in part after `start` and before `end`.
    pub fn between(&self, start: Nanos, end: Nanos, outlet: &Outlet<'_>) -> Vec<ThreadSpan> {
        let later = self.0.range(self.count_ended_by(start)..);
        later.take_while(|span| span.start < end).map(|span| span.freeze(outlet)).collect()
    }

    /// The spans that overlap a stretch of the trace. Without a clock, that is all of them.
    pub fn overlapping(&self, start: Tsc, end: Tsc, outlet: &Outlet<'_>) -> Vec<ThreadSpan> {
        self.0.iter().map(|span| span.freeze(outlet)).filter(|span| span.end > start && span.start <= end).collect()
    }

    /// The spans that have begun by `horizon`, as a piece needs them: the last one has no end.
    pub fn freeze(&self, horizon: Nanos, outlet: &Outlet<'_>) -> Arc<[ThreadSpan]> {
        let begun = self.0.iter().take_while(|span| span.start <= horizon);
        let mut spans: Vec<ThreadSpan> = begun.map(|span| span.freeze(outlet)).collect();
        let nobody = || outlet.span_of(Thread::UNKNOWN, Arc::default());
        match spans.last() {
            None => spans.push(nobody()),
            Some(last) if last.end == Tsc::NEVER => {}
            Some(last) => spans.push(ThreadSpan { start: last.end, kernel: Arc::clone(&last.kernel), ..nobody() }),
        }
        spans.into()
    }
}
