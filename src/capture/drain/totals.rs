//! Checks the whole run against sums that the kernel keeps outside the rings, and that no lost record can touch.

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::stream::{Gap, Record};
use crate::units::Nanos;

/// The sums are read one after the other, and a process's user time is only sampled.
const SLACK: Nanos = Nanos(50_000_000);

/// What the kernel has counted by the end of a capture of threads.
#[derive(Clone, Copy, Debug)]
pub struct KernelTotals {
    /// For how long the threads that had our events were on any CPU.
    pub on_cpu: Nanos,
    /// For how much of that their PT events were on.
    pub traced: Nanos,
    /// The user time of the launched command and of all that it waited for, with our events or without.
    pub command_user_time: Nanos,
}

/// The user time of all children that have been waited for.
pub fn children_user_time() -> Nanos {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or(Nanos(0), |usage| Nanos(usage.user_time().num_nanoseconds() as u64))
}

impl KernelTotals {
    /// Gaps for the untraced time beyond what has been `reported`. The kernel does not say when that was.
    pub fn unreported(self, reported: Nanos) -> Vec<Record> {
        let while_off = self.on_cpu - self.traced;
        let without_events = self.command_user_time - self.on_cpu;
        let missing = while_off + without_events - reported;
        // The kernel's sums also take in the switches themselves, which the reported gaps leave out.
        if missing <= SLACK + Nanos(self.on_cpu.0 / 100 + reported.0 / 2) {
            return Vec::new();
        }
        if without_events > while_off {
            let gap = Gap { duration_ns: Some(missing), ..Gap::ran_without_events() };
            return vec![Record::TargetTime(missing), Record::Gap(gap)];
        }
        vec![Record::Gap(Gap { duration_ns: Some(missing), ..Gap::untraced() })]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All in milliseconds.
    fn missing(on_cpu: u64, traced: u64, user: u64, reported: u64) -> Option<u64> {
        let ms = |time: u64| Nanos(time * 1_000_000);
        let totals = KernelTotals { on_cpu: ms(on_cpu), traced: ms(traced), command_user_time: ms(user) };
        match totals.unreported(ms(reported)).pop()? {
            Record::Gap(gap) => Some(gap.duration_ns?.0 / 1_000_000),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn only_time_that_no_gap_has_is_reported() {
        assert_eq!(missing(1000, 1001, 900, 0), None);
        assert_eq!(missing(1000, 600, 900, 390), None);
        assert_eq!(missing(1000, 600, 900, 100), Some(300));
        assert_eq!(missing(10, 10, 900, 0), Some(890));
    }
}
