//! Which of a guest's threads runs, where the guest's side-band is known.
//!
//! As on the host, the flow changes threads at `__switch_to`, and the records before and after say only to which. A VM
//! entry or a PSB can fall between those records. The thread is then in doubt until the flow or the time settles it.

use crate::flow::piece::GuestSpan;
use crate::flow::sink::GuestThread;
use crate::units::{Address, Ticks, Tsc};

/// A place among the guest spans of one of the host's spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct GuestTurn {
    pub index: usize,
    /// Whether the `__switch_to` that leads to the span may be yet to come.
    is_in_doubt: bool,
}

impl GuestTurn {
    /// For flow that appears at `address` at `now`, by a clock that can `lag`. `None` where there is no side-band.
    pub fn by_time(spans: &[GuestSpan], address: Address, now: Tsc, lag: Ticks) -> Option<GuestTurn> {
        let begun_by = |time: Tsc| spans.partition_point(|span| span.start <= time).checked_sub(1);
        let index = begun_by(now)?;
        let thread = spans[index].thread?;
        if !address.is_kernel() {
            return Some(GuestTurn { index, is_in_doubt: false });
        }
        let is_imminent = |next: &GuestSpan| next.before == Some(thread) && next.start <= now.saturating_add(lag);
        match spans.get(index + 1) {
            Some(next) if now >= spans[index].settled && next.thread.is_some() && is_imminent(next) => {
                Some(GuestTurn { index: index + 1, is_in_doubt: true })
            }
            _ if now >= spans[index].settled => Some(GuestTurn { index, is_in_doubt: false }),
            _ => spans[index].before.map(|_| GuestTurn { index, is_in_doubt: true }),
        }
    }

    /// Whether user code at `now` may already be that of a later thread, for all that a clock that can `lag` says.
    pub fn may_be_over(self, spans: &[GuestSpan], now: Tsc, lag: Ticks) -> bool {
        let mut possible = spans[self.index + 1..].iter().take_while(|span| span.settled <= now.saturating_add(lag));
        possible.any(|span| span.thread != spans[self.index].thread)
    }

    /// For flow that has been followed to `address` at `now`. An exec or a new mapping has begun a later span.
    pub fn later(self, spans: &[GuestSpan], address: Address, now: Tsc) -> Option<GuestTurn> {
        if self.is_in_doubt && !address.is_kernel() {
            return GuestTurn::by_time(spans, address, now, Ticks(0));
        }
        let settled = spans[self.index..].iter().take_while(|span| span.settled <= now).count();
        let Some(index) = settled.checked_sub(1).map(|ahead| self.index + ahead) else { return Some(self) };
        spans[index].thread.map(|_| GuestTurn { index, is_in_doubt: false })
    }

    /// The kernel begins a switch at `now`. That settles a doubt about one that is over.
    pub fn at_switch_out(self, spans: &[GuestSpan], now: Tsc) -> GuestTurn {
        GuestTurn { is_in_doubt: self.is_in_doubt && now < spans[self.index].settled, ..self }
    }

    /// After a `__switch_to`. `None` if the side-band does not say to which thread.
    pub fn after_switch(self, spans: &[GuestSpan]) -> Option<GuestTurn> {
        let is_next = |&index: &usize| self.is_in_doubt || spans[index].thread != spans[self.index].thread;
        let index = (self.index..spans.len()).find(is_next)?;
        spans[index].thread.map(|_| GuestTurn { index, is_in_doubt: false })
    }

    pub fn thread(self, spans: &[GuestSpan]) -> Option<GuestThread> {
        let span = &spans[self.index];
        Some(GuestThread { thread: span.thread?, or_still: span.before.filter(|_| self.is_in_doubt) })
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
    fn spans() -> [GuestSpan; 3] {
        let thread = |pid: Option<u32>| pid.map(|pid| Thread::leader(Pid(pid)));
        [(Some(1), 10, 10, None), (Some(2), 100, 120, Some(1)), (None, 200, 200, Some(2))].map(
            |(own, start, settled, before)| GuestSpan {
                thread: thread(own),
                space: Default::default(),
                kernel: Default::default(),
                start: at(start),
                settled: at(settled),
                before: thread(before),
            },
        )
    }

    fn pids(turn: Option<GuestTurn>) -> Option<(u32, Option<u32>)> {
        turn?.thread(&spans()).map(|GuestThread { thread, or_still }| (thread.pid.0, or_still.map(|still| still.pid.0)))
    }

    #[test]
    fn flow_that_appears_within_a_switch_is_in_doubt_until_switch_to() {
        let appearing = |time| GuestTurn::by_time(&spans(), KERNEL, at(time), Ticks(5));
        let doubtful = Some((2, Some(1)));
        assert_eq!(
            [5, 90, 97, 110, 120, 200].map(|time| pids(appearing(time))),
            [None, Some((1, None)), doubtful, doubtful, Some((2, None)), None]
        );
        let after_switch =
            |time| pids(appearing(time).unwrap().at_switch_out(&spans(), at(time)).after_switch(&spans()));
        assert_eq!([90, 97, 110, 150].map(after_switch), [Some((2, None)), Some((2, None)), Some((2, None)), None]);
        // Flow that has been followed stays with its thread between the two records.
        assert_eq!(pids(appearing(90).unwrap().later(&spans(), KERNEL, at(110))), Some((1, None)));
    }
}
