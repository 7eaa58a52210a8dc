//! Who ran on one ring, when, and with which code.

use std::collections::VecDeque;
use std::sync::Arc;

use super::outlet::Outlet;
use crate::flow::{GuestTimeslice, Timeslice};
use crate::pipeline::epoch::{Epoch, Epochs};
use crate::units::{Nanos, Thread, Tid, Tsc};

/// Bounds the schedule of a ring on which threads run but no trace appears.
const MAX_TIMESLICES: usize = 1 << 18;

/// A [`Timeslice`] whose mappings can still grow.
#[derive(Debug)]
struct OpenTimeslice {
    thread: Thread,
    epochs: Epochs,
    start: Nanos,
    /// `None` while the thread runs.
    end: Option<Nanos>,
    has_moved: bool,
    /// Empty unless the thread runs a vCPU whose side-band is known.
    in_guest: VecDeque<OpenGuestTimeslice>,
}

/// A [`GuestTimeslice`] whose mappings can still grow.
#[derive(Clone, Debug, Default)]
pub struct OpenGuestTimeslice {
    pub running: Option<(Thread, Epochs)>,
    pub start: Nanos,
    pub settled: Nanos,
    pub before: Option<Thread>,
}

impl OpenGuestTimeslice {
    pub fn thread(&self) -> Option<Thread> {
        self.running.as_ref().map(|&(thread, _)| thread)
    }

    fn freeze(&self, outlet: &Outlet<'_>) -> GuestTimeslice {
        let spaces = self.running.as_ref().map(|(_, epochs)| (epochs.user.snapshot(), epochs.kernel.snapshot()));
        let (space, kernel) = spaces.unwrap_or_default();
        GuestTimeslice {
            thread: self.thread(),
            space,
            kernel,
            start: Tsc::order(outlet.setup.tsc(self.start)),
            settled: Tsc::order(outlet.setup.tsc(self.settled)),
            before: self.before,
        }
    }
}

impl OpenTimeslice {
    fn has_ended_by(&self, time: Nanos) -> bool {
        self.end.is_some_and(|end| end <= time)
    }

    fn freeze(&self, outlet: &Outlet<'_>) -> Timeslice {
        let end = self.end.filter(|_| outlet.setup.sideband_clock().is_some());
        Timeslice {
            kernel: self.epochs.kernel.snapshot(),
            guest_kernel: self.epochs.guest_kernel.as_ref().map(Epoch::snapshot),
            start: Tsc::order(outlet.setup.tsc(self.start)),
            end: end.map_or(Tsc::NEVER, |end| Tsc::order(outlet.setup.tsc(end))),
            has_moved: self.has_moved,
            in_guest: self.in_guest.iter().map(|timeslice| timeslice.freeze(outlet)).collect(),
            ..outlet.timeslice_of(self.thread, self.epochs.user.snapshot())
        }
    }
}

/// In order of time, from the oldest timeslice that trace still to be decoded may belong to.
#[derive(Debug, Default)]
pub struct Schedule(VecDeque<OpenTimeslice>);

impl Schedule {
    pub fn running(&self) -> Option<Thread> {
        self.0.back().filter(|timeslice| timeslice.end.is_none()).map(|timeslice| timeslice.thread)
    }

    /// Ends the current timeslice, if there is one, and begins another.
    pub fn enter(&mut self, thread: Thread, epochs: Epochs, in_guest: Option<OpenGuestTimeslice>, time: Nanos) {
        self.leave(time);
        if self.0.len() == MAX_TIMESLICES {
            self.0.pop_front();
        }
        let start = self.0.back().and_then(|before| before.end).map_or(time, |end| end.max(time));
        self.0.push_back(OpenTimeslice {
            thread,
            epochs,
            start,
            end: None,
            has_moved: false,
            in_guest: in_guest.into_iter().collect(),
        });
    }

    fn guest_timeslices(&mut self, runner: Thread) -> Option<&mut VecDeque<OpenGuestTimeslice>> {
        self.0
            .back_mut()
            .filter(|timeslice| timeslice.thread == runner && timeslice.end.is_none())
            .map(|timeslice| &mut timeslice.in_guest)
    }

    /// Does nothing unless the thread `runner`, which runs that guest, is on this ring.
    pub fn push_guest_timeslice(&mut self, runner: Thread, timeslice: OpenGuestTimeslice) {
        if let Some(timeslices) = self.guest_timeslices(runner) {
            if timeslices.len() == MAX_TIMESLICES {
                timeslices.pop_front();
            }
            timeslices.push_back(timeslice);
        }
    }

    /// Those of the last timeslice in the guest of `runner`, the latest first.
    pub fn latest_guest_timeslices(&mut self, runner: Thread) -> impl Iterator<Item = &mut OpenGuestTimeslice> {
        let timeslices = self.guest_timeslices(runner);
        let thread = timeslices.as_ref().and_then(|timeslices| timeslices.back()?.thread());
        timeslices
            .into_iter()
            .flatten()
            .rev()
            .take_while(move |timeslice| thread.is_some() && timeslice.thread() == thread)
    }

    /// The running thread has come from another ring.
    pub fn note_move(&mut self) {
        if let Some(timeslice) = self.0.back_mut() {
            timeslice.has_moved = true;
        }
    }

    pub fn leave(&mut self, time: Nanos) {
        if let Some(timeslice) = self.0.back_mut() {
            timeslice.end.get_or_insert(time.max(timeslice.start));
        }
    }

    /// The last thread that began to run by `time` was still on the CPU then.
    pub fn prolong_to(&mut self, time: Nanos) {
        let begun = self.0.partition_point(|timeslice| timeslice.start <= time);
        if let Some(end) = self.0.range_mut(..begun).next_back().and_then(|timeslice| timeslice.end.as_mut()) {
            *end = time.max(*end);
        }
    }

    fn count_ended_by(&self, time: Nanos) -> usize {
        self.0.partition_point(|timeslice| timeslice.has_ended_by(time))
    }

    pub fn has_any_ended_by(&self, time: Nanos) -> bool {
        self.count_ended_by(time) != 0
    }

    /// The first moment from `time` on at which a thread runs.
    pub fn first_running_from(&self, time: Nanos) -> Option<Nanos> {
        self.0.get(self.count_ended_by(time)).map(|timeslice| timeslice.start.max(time))
    }

    /// The same for a thread whose stacks other rings can depend on. That leaves out the idle task, and kernel threads
    /// for as long as they `have_stayed` on this ring.
    pub fn first_busy_from(&self, time: Nanos, have_stayed: impl Fn(Tid) -> bool) -> Option<Nanos> {
        let is_apart = |OpenTimeslice { thread, epochs, .. }: &OpenTimeslice| {
            thread.tid == Tid(0) || (have_stayed(thread.tid) && epochs.user.snapshot().is_empty())
        };
        let mut later = self.0.range(self.count_ended_by(time)..);
        later.find(|timeslice| !is_apart(timeslice)).map(|timeslice| timeslice.start.max(time))
    }

    pub fn forget_ended_by(&mut self, time: Nanos) {
        self.0.drain(..self.count_ended_by(time));
        if let Some(OpenTimeslice { in_guest, .. }) = self.0.front_mut() {
            in_guest.drain(..in_guest.partition_point(|timeslice| timeslice.start <= time).saturating_sub(1));
        }
    }

    /// The timeslices that lie in part after `start` and before `end`.
    pub fn between(&self, start: Nanos, end: Nanos, outlet: &Outlet<'_>) -> Vec<Timeslice> {
        let later = self.0.range(self.count_ended_by(start)..);
        later.take_while(|timeslice| timeslice.start < end).map(|timeslice| timeslice.freeze(outlet)).collect()
    }

    /// The timeslices that overlap a stretch of the trace. Without a clock, that is all of them.
    pub fn overlapping(&self, start: Tsc, end: Tsc, outlet: &Outlet<'_>) -> Vec<Timeslice> {
        self.0
            .iter()
            .map(|timeslice| timeslice.freeze(outlet))
            .filter(|timeslice| timeslice.end > start && timeslice.start <= end)
            .collect()
    }

    /// The timeslices that have begun by `horizon`, as a piece needs them: the last one has no end.
    pub fn freeze(&self, horizon: Nanos, outlet: &Outlet<'_>) -> Arc<[Timeslice]> {
        let begun = self.0.iter().take_while(|timeslice| timeslice.start <= horizon);
        let mut timeslices: Vec<Timeslice> = begun.map(|timeslice| timeslice.freeze(outlet)).collect();
        let nobody = || outlet.timeslice_of(Thread::UNKNOWN, Arc::default());
        match timeslices.last() {
            None => timeslices.push(nobody()),
            Some(last) if last.end == Tsc::NEVER => {}
            Some(last) => timeslices.push(Timeslice { start: last.end, kernel: Arc::clone(&last.kernel), ..nobody() }),
        }
        timeslices.into()
    }
}
