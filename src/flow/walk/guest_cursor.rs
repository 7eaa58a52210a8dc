//! Which of a guest's threads runs, where the guest's side-band is known.
//!
//! As on the host, the flow changes threads at `__switch_to`, and the records before and after say only to which. A VM
//! entry or a PSB can fall between those records. The thread is then in doubt until the flow or the time settles it.

use crate::flow::piece::GuestTimeslice;
use crate::flow::sink::GuestThread;
use crate::units::{Address, Ticks, Tsc};

/// A place among the guest timeslices of one of the host's timeslices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct GuestCursor {
    pub index: usize,
    /// Whether the `__switch_to` that leads to the timeslice may be yet to come.
    is_in_doubt: bool,
}

impl GuestCursor {
    /// For flow that appears at `address` at `now`, by a clock that can `lag`. `None` where there is no side-band.
    pub fn by_time(timeslices: &[GuestTimeslice], address: Address, now: Tsc, lag: Ticks) -> Option<GuestCursor> {
        let begun_by = |time: Tsc| timeslices.partition_point(|timeslice| timeslice.start <= time).checked_sub(1);
        let index = begun_by(now)?;
        let thread = timeslices[index].thread?;
        if !address.is_kernel() {
            return Some(GuestCursor { index, is_in_doubt: false });
        }
        let is_imminent = |next: &GuestTimeslice| next.before == Some(thread) && next.start <= now.saturating_add(lag);
        match timeslices.get(index + 1) {
            Some(next) if now >= timeslices[index].settled && next.thread.is_some() && is_imminent(next) => {
                Some(GuestCursor { index: index + 1, is_in_doubt: true })
            }
            _ if now >= timeslices[index].settled => Some(GuestCursor { index, is_in_doubt: false }),
            _ => timeslices[index].before.map(|_| GuestCursor { index, is_in_doubt: true }),
        }
    }

    /// Whether user code at `now` may already be that of a later thread, for all that a clock that can `lag` says.
    pub fn may_be_over(self, timeslices: &[GuestTimeslice], now: Tsc, lag: Ticks) -> bool {
        let mut possible =
            timeslices[self.index + 1..].iter().take_while(|timeslice| timeslice.settled <= now.saturating_add(lag));
        possible.any(|timeslice| timeslice.thread != timeslices[self.index].thread)
    }

    /// For flow that has been followed to `address` at `now`. An exec or a new mapping has begun a later timeslice.
    pub fn later(self, timeslices: &[GuestTimeslice], address: Address, now: Tsc) -> Option<GuestCursor> {
        if self.is_in_doubt && !address.is_kernel() {
            return GuestCursor::by_time(timeslices, address, now, Ticks(0));
        }
        let settled = timeslices[self.index..].iter().take_while(|timeslice| timeslice.settled <= now).count();
        let Some(index) = settled.checked_sub(1).map(|ahead| self.index + ahead) else { return Some(self) };
        timeslices[index].thread.map(|_| GuestCursor { index, is_in_doubt: false })
    }

    /// The kernel begins a switch at `now`. That settles a doubt about one that is over.
    pub fn at_switch_out(self, timeslices: &[GuestTimeslice], now: Tsc) -> GuestCursor {
        GuestCursor { is_in_doubt: self.is_in_doubt && now < timeslices[self.index].settled, ..self }
    }

    /// After a `__switch_to`. `None` if the side-band does not say to which thread.
    pub fn after_switch(self, timeslices: &[GuestTimeslice]) -> Option<GuestCursor> {
        let is_next = |&index: &usize| self.is_in_doubt || timeslices[index].thread != timeslices[self.index].thread;
        let index = (self.index..timeslices.len()).find(is_next)?;
        timeslices[index].thread.map(|_| GuestCursor { index, is_in_doubt: false })
    }

    pub fn thread(self, timeslices: &[GuestTimeslice]) -> Option<GuestThread> {
        let timeslice = &timeslices[self.index];
        Some(GuestThread { thread: timeslice.thread?, or_still: timeslice.before.filter(|_| self.is_in_doubt) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{Pid, Thread};

    const KERNEL: Address = Address(u64::MAX);

    fn at(time: u64) -> Tsc {
        Tsc::new(time).unwrap()
    }

    /// Thread 1 runs until its record at 100, thread 2 has its record at 120, and the side-band ends at 200.
    fn timeslices() -> [GuestTimeslice; 3] {
        let thread = |pid: Option<u32>| pid.map(|pid| Thread::leader(Pid(pid)));
        [(Some(1), 10, 10, None), (Some(2), 100, 120, Some(1)), (None, 200, 200, Some(2))].map(
            |(own, start, settled, before)| GuestTimeslice {
                thread: thread(own),
                space: Default::default(),
                kernel: Default::default(),
                start: at(start),
                settled: at(settled),
                before: thread(before),
            },
        )
    }

    fn pids(cursor: Option<GuestCursor>) -> Option<(u32, Option<u32>)> {
        cursor?
            .thread(&timeslices())
            .map(|GuestThread { thread, or_still }| (thread.pid.0, or_still.map(|still| still.pid.0)))
    }

    #[test]
    fn flow_that_appears_within_a_switch_is_in_doubt_until_switch_to() {
        let appearing = |time| GuestCursor::by_time(&timeslices(), KERNEL, at(time), Ticks(5));
        let doubtful = Some((2, Some(1)));
        assert_eq!(
            [5, 90, 97, 110, 120, 200].map(|time| pids(appearing(time))),
            [None, Some((1, None)), doubtful, doubtful, Some((2, None)), None]
        );
        let after_switch =
            |time| pids(appearing(time).unwrap().at_switch_out(&timeslices(), at(time)).after_switch(&timeslices()));
        assert_eq!([90, 97, 110, 150].map(after_switch), [Some((2, None)), Some((2, None)), Some((2, None)), None]);
        // Flow that has been followed stays with its thread between the two records.
        assert_eq!(pids(appearing(90).unwrap().later(&timeslices(), KERNEL, at(110))), Some((1, None)));
    }
}
