//! Keeps a thread's events few. It has each of them once for every CPU, and the kernel walks them all at each switch.

use crate::capture::probes::attrs::BREAKPOINTS;
use crate::units::Nanos;

/// Breakpoints are not used where they would give a thread this many events.
pub const MAX_EVENTS: usize = 1000;
/// Uprobes are tried first where all threads together would take more breakpoints than this. Each takes a descriptor,
/// and before Linux 6.1 opening one goes through all the others.
pub const FEW_BREAKPOINTS: usize = 1024;
/// Measured with dummy events: a switch takes 3 µs with 4 of them, and 16 µs with 1,344.
const SWITCH_COST_PER_EVENT: Nanos = Nanos(10);

/// The events of one traced thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadEvents(pub usize);

impl ThreadEvents {
    /// Each CPU has a PT event, a tracker and `probe_events`. One more counts the thread's time.
    pub fn on(cpus: usize, probe_events: usize) -> ThreadEvents {
        ThreadEvents(cpus * (2 + probe_events) + 1)
    }

    /// About what they add to each of the thread's context switches.
    pub fn switch_cost(self) -> Nanos {
        Nanos(SWITCH_COST_PER_EVENT.0 * self.0 as u64)
    }
}

/// How many breakpoints a thread can be given on a machine with so many `cpus`.
pub fn breakpoints_on(cpus: usize) -> usize {
    (1..=BREAKPOINTS).take_while(|&count| ThreadEvents::on(cpus, count).0 < MAX_EVENTS).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_machine_gets_fewer_breakpoints() {
        assert_eq!([4, 166, 167, 224, 256, 512].map(breakpoints_on), [4, 4, 3, 2, 1, 0]);
    }
}
