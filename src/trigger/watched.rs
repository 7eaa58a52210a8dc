//! What a trigger has seen.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::calls::End;
use super::news::Unwatched;
use crate::analysis::{Spread, Untimed};
use crate::code::{Function, Object};
use crate::profile::Totals;
use crate::stacks::Outcome;
use crate::units::Nanos;

#[derive(Debug, Default)]
pub struct Watched {
    pub hits: u32,
    pub functions: FxHashMap<Arc<Function>, Seen>,
    /// Whether probes were set.
    pub is_probed: bool,
    pub unwatched: BTreeSet<Unwatched>,
    /// How many calls passed the limit while too many others waited to be saved.
    pub dropped: u64,
    /// Of what was decoded before there were probes.
    pub totals: Totals,
    pub resolution: Option<Nanos>,
    /// The first of those that the target has mapped, until a call is seen. They tell why there was none.
    pub objects: Vec<Arc<Object>>,
    /// Whether all that the target ran was decoded.
    pub is_whole: bool,
    /// Whether a hit could not be saved.
    pub has_failed: bool,
}

/// The calls of one function.
#[derive(Debug, Default)]
pub struct Seen {
    pub timed: Spread,
    pub untimed: Untimed,
    /// How many more are known to have ended within the limit, where there was no probe.
    pub unseen: u64,
    /// How many more ended where there was no probe, and their trace was not there to say when.
    pub unsettled: u64,
    /// How often a goroutine came to the entry's probe again. Those are not among the calls.
    pub repeated: u64,
    /// How many are among the timed, and will be counted as open too, until all counts are added up.
    pub(super) returned_late: u64,
}

impl Seen {
    pub fn calls(&self) -> u64 {
        self.timed.count() + self.untimed.total() + self.unseen + self.unsettled
    }

    /// Counts a call by what the probes alone know. It was watched for `duration`.
    pub(super) fn count(&mut self, end: End, duration: Nanos, limit: Nanos) {
        match end {
            End::Returned => self.timed.add(duration),
            End::ReturnedLate => {
                self.timed.add(duration);
                self.returned_late += 1;
            }
            End::Unseen if duration <= limit => self.unseen += 1,
            End::Unseen => self.unsettled += 1,
            End::Lost => self.untimed.add(Outcome::Gap),
            End::Open => self.untimed.add(Outcome::Open),
            End::Repeated => self.repeated += 1,
        }
    }
}

impl Watched {
    pub(super) fn of(&mut self, function: &Arc<Function>) -> &mut Seen {
        self.functions.entry(Arc::clone(function)).or_default()
    }

    /// Counts a call whose trace is not looked at.
    pub(super) fn count_unsaved(&mut self, function: &Arc<Function>, end: End, duration: Nanos, limit: Nanos) {
        self.dropped += u64::from(duration > limit && matches!(end, End::Returned | End::Open));
        self.of(function).count(end, duration, limit);
    }

    /// Adds the calls and hits of `other`.
    pub(super) fn add(&mut self, other: Watched) {
        self.hits += other.hits;
        self.dropped += other.dropped;
        self.unwatched.extend(other.unwatched);
        self.has_failed |= other.has_failed;
        for (function, Seen { timed, untimed, unseen, unsettled, repeated, returned_late }) in other.functions {
            let seen = self.of(&function);
            seen.timed.merge(timed);
            seen.untimed.merge(untimed);
            seen.unseen += unseen;
            seen.unsettled += unsettled;
            seen.repeated += repeated;
            seen.returned_late += returned_late;
            let twice = seen.returned_late.min(seen.untimed.open);
            seen.untimed.open -= twice;
            seen.returned_late -= twice;
        }
    }
}
