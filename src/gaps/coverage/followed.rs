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
}

impl FollowedThreads {
    pub fn new(is_inherited: bool) -> FollowedThreads {
        FollowedThreads { is_inherited, ..FollowedThreads::default() }
    }

    pub fn observe(&mut self, sideband: &Sideband) {
        let time = sideband.time;
        match sideband.kind {
            SidebandKind::TraceStart(thread) => {
                let lifetime = self.lifetimes.entry(thread.tid).or_insert(time..Nanos::NEVER);
                lifetime.start = lifetime.start.min(time);
            }
            SidebandKind::Fork { child, parent, existing: false }
                if self.is_inherited && self.has(parent.tid, time) =>
            {
                self.lifetimes.insert(child.tid, time..Nanos::NEVER);
            }
            SidebandKind::Exit(thread) => {
                self.lifetimes.get_mut(&thread.tid).into_iter().for_each(|life| life.end = time)
            }
            _ => {}
        }
    }

    pub fn has(&self, thread: Tid, time: Nanos) -> bool {
        self.lifetimes.get(&thread).is_some_and(|lifetime| (lifetime.start..=lifetime.end).contains(&time))
    }
}
