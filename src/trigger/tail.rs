//! The post-trigger tail: how far the trace of a call goes on after the probe at its exit.
//!
//! A probe fires before its instruction runs. The thread may be preempted in between, and return only at its next
//! timeslice.

use crate::stream::{Sideband, SidebandKind};
use crate::units::{Nanos, Tid};

/// A thread that has had a CPU for this long after a probe has left the probe's handler.
const LENGTH: Nanos = Nanos(10_000_000);

#[derive(Clone, Copy, Debug)]
pub struct Tail {
    pub tid: Tid,
    /// When it is over, unless the thread is preempted.
    until: Nanos,
    preempted_since: Option<Nanos>,
}

impl Tail {
    pub fn after_probe(tid: Tid, time: Nanos) -> Tail {
        Tail { tid, until: time + LENGTH, preempted_since: None }
    }

    /// The records must come in order of time.
    pub fn observe(&mut self, &Sideband { time, thread, ref kind, .. }: &Sideband) {
        if thread.tid != self.tid || self.end(time).is_some() {
            return;
        }
        match kind {
            SidebandKind::Switch { out: true, is_preempted: true, .. } => self.preempted_since = Some(time),
            SidebandKind::Switch { out: false, .. } => {
                self.until += self.preempted_since.take().map_or(Nanos(0), |since| time - since);
            }
            // It has returned by now, unless it is in a signal handler. That could sleep for any length of time.
            SidebandKind::Switch { out: true, .. } | SidebandKind::Exit(_) => self.until = time,
            _ => {}
        }
    }

    /// When the thread is taken to have returned. `None` if that is not so by `now`.
    pub fn end(&self, now: Nanos) -> Option<Nanos> {
        (self.preempted_since.is_none() && self.until <= now).then_some(self.until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{Pid, Thread};

    const MS: u64 = 1_000_000;

    /// For a probe in thread 1 at 100 ms. A switch has its thread, its time in ms, and what the thread does.
    fn end(switches: &[(u32, u64, &str)], now: u64) -> Option<u64> {
        let mut tail = Tail::after_probe(Tid(1), Nanos(100 * MS));
        for &(tid, time, what) in switches {
            let kind = SidebandKind::Switch { out: what != "in", other: None, is_preempted: what == "preempted" };
            let thread = Thread { pid: Pid(1), tid: Tid(tid) };
            tail.observe(&Sideband { time: Nanos(time * MS), cpu: None, thread, kind });
        }
        tail.end(Nanos(now * MS)).map(|end| end.0 / MS)
    }

    #[test]
    fn it_lasts_until_the_thread_has_run_on_or_has_blocked() {
        assert_eq!([end(&[], 105), end(&[(2, 101, "preempted")], 200)], [None, Some(110)]);
        assert_eq!(end(&[(1, 101, "blocked"), (1, 102, "in"), (1, 103, "preempted")], 104), Some(101));
        assert_eq!(end(&[(1, 101, "preempted")], 200), None);
        assert_eq!(end(&[(1, 101, "preempted"), (1, 150, "in")], 200), Some(159));
    }
}
