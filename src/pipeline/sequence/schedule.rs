//! Who ran on one ring, when, and with which code.

use std::collections::VecDeque;
use std::sync::Arc;

use super::outlet::Outlet;
use crate::flow::{GuestSpan, ThreadSpan};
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
    /// Empty unless the thread runs a vCPU whose side-band is known.
    in_guest: VecDeque<OpenGuestSpan>,
}

/// A [`GuestSpan`] whose mappings can still grow.
#[derive(Clone, Debug, Default)]
pub struct OpenGuestSpan {
    pub running: Option<(Thread, Epochs)>,
    pub start: Nanos,
    pub settled: Nanos,
    pub before: Option<Thread>,
}

impl OpenGuestSpan {
    pub fn thread(&self) -> Option<Thread> {
        self.running.as_ref().map(|&(thread, _)| thread)
    }

    fn freeze(&self, outlet: &Outlet<'_>) -> GuestSpan {
        let spaces = self.running.as_ref().map(|(_, epochs)| (epochs.user.snapshot(), epochs.kernel.snapshot()));
        let (space, kernel) = spaces.unwrap_or_default();
        GuestSpan {
            thread: self.thread(),
            space,
            kernel,
            start: Tsc::order(outlet.setup.tsc(self.start)),
            settled: Tsc::order(outlet.setup.tsc(self.settled)),
            before: self.before,
        }
    }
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
            in_guest: self.in_guest.iter().map(|span| span.freeze(outlet)).collect(),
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
    pub fn enter(&mut self, thread: Thread, epochs: Epochs, in_guest: Option<OpenGuestSpan>, time: Nanos) {
        self.leave(time);
        if self.0.len() == MAX_SPANS {
            self.0.pop_front();
        }
        let start = self.0.back().and_then(|before| before.end).map_or(time, |end| end.max(time));
        self.0.push_back(OpenSpan {
            thread,
            epochs,
            start,
            end: None,
            has_moved: false,
            in_guest: in_guest.into_iter().collect(),
        });
    }

    fn guest_spans(&mut self, runner: Thread) -> Option<&mut VecDeque<OpenGuestSpan>> {
        self.0.back_mut().filter(|span| span.thread == runner && span.end.is_none()).map(|span| &mut span.in_guest)
    }

    /// Does nothing unless the thread `runner`, which runs that guest, is on this ring.
    pub fn push_guest_span(&mut self, runner: Thread, span: OpenGuestSpan) {
        if let Some(spans) = self.guest_spans(runner) {
            if spans.len() == MAX_SPANS {
                spans.pop_front();
            }
            spans.push_back(span);
        }
    }

    /// Those of the last turn in the guest of `runner`, the latest first.
    pub fn latest_guest_spans(&mut self, runner: Thread) -> impl Iterator<Item = &mut OpenGuestSpan> {
        let spans = self.guest_spans(runner);
        let thread = spans.as_ref().and_then(|spans| spans.back()?.thread());
        spans.into_iter().flatten().rev().take_while(move |span| thread.is_some() && span.thread() == thread)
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

    /// The last thread that began to run by `time` was still on the CPU then.
    pub fn prolong_to(&mut self, time: Nanos) {
        let begun = self.0.partition_point(|span| span.start <= time);
        if let Some(end) = self.0.range_mut(..begun).next_back().and_then(|span| span.end.as_mut()) {
            *end = time.max(*end);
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
        if let Some(OpenSpan { in_guest, .. }) = self.0.front_mut() {
            in_guest.drain(..in_guest.partition_point(|span| span.start <= time).saturating_sub(1));
        }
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
