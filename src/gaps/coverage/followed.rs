//! Tells which threads perf's events follow, in a file that has the switch records of all threads.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::stream::{Sideband, SidebandKind};
use crate::units::{Nanos, Tid};

#[derive(Debug, Default)]
pub struct FollowedThreads {
    is_inherited: bool,
    /// From when each is known to have had events, until it exited. The rings' records do not come in order of time.
    lifetimes: FxHashMap<Tid, Range<Nanos>>,
    /// The last that was read for each id. It may have been read before the thread's start.
    exits: FxHashMap<Tid, Nanos>,
}

impl FollowedThreads {
    pub fn new(is_inherited: bool) -> FollowedThreads {
        FollowedThreads { is_inherited, ..FollowedThreads::default() }
    }

    pub fn observe(&mut self, sideband: &Sideband) {
        let time = sideband.time;
        match sideband.kind {
            SidebandKind::TraceStart(thread) => self.begin(thread.tid, time),
            SidebandKind::Fork { child, parent, existing: false }
                if self.is_inherited && self.has(parent.tid, time) =>
            {
                self.begin(child.tid, time);
            }
            SidebandKind::Exit(thread) => {
                self.exits.insert(thread.tid, time);
                // A later exit is that of another thread with the same id.
                if let Some(lifetime) = self.lifetimes.get_mut(&thread.tid).filter(|life| life.contains(&time)) {
                    lifetime.end = time;
                }
            }
            _ => {}
        }
    }

    fn begin(&mut self, thread: Tid, time: Nanos) {
        let new = time..self.exits.get(&thread).copied().filter(|&exit| exit >= time).unwrap_or(Nanos::NEVER);
        let lifetime = self.lifetimes.entry(thread).or_insert(new.clone());
        *lifetime = if time > lifetime.end { new } else { lifetime.start.min(time)..lifetime.end };
    }

    pub fn has(&self, thread: Tid, time: Nanos) -> bool {
        self.lifetimes.get(&thread).is_some_and(|lifetime| (lifetime.start..=lifetime.end).contains(&time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{Pid, Thread};

    /// Whether thread 7 is followed at times 15, 25 and 35. A record has its time, and whether it is an exit.
    fn followed(records: &[(u64, bool)]) -> [bool; 3] {
        let (mut threads, thread) = (FollowedThreads::new(true), Thread::leader(Pid(7)));
        for &(time, is_exit) in records {
            let kind = if is_exit { SidebandKind::Exit(thread) } else { SidebandKind::TraceStart(thread) };
            threads.observe(&Sideband { time: Nanos(time), cpu: None, thread, kind });
        }
        [15, 25, 35].map(|time| threads.has(Tid(7), Nanos(time)))
    }

    #[test]
    fn a_reused_id_and_the_order_of_the_rings_do_not_lengthen_a_life() {
        assert_eq!(followed(&[(10, false), (20, true), (40, true)]), [true, false, false]);
        assert_eq!(followed(&[(20, true), (10, false)]), [true, false, false]);
        assert_eq!(followed(&[(10, false), (20, true), (30, false)]), [false, false, true]);
    }
}
