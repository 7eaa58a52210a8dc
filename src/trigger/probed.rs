//! Takes what the probes have shown, on the collector's thread.

use std::sync::Arc;

use super::hits::{Find, count};
use super::watched::Watched;
use crate::capture::{Candidate, Condition, End};
use crate::code::Function;
use crate::session::History;
use crate::stage::queue;
use crate::units::Nanos;

/// How many bytes may wait to be saved. Further candidates are only counted.
const MAX_WAITING: usize = 256 << 20;
/// What a candidate counts for, beside its trace, since its side-band has yet to be cut.
const SIDEBAND_SIZE: usize = 8 << 20;

pub struct Probed<'a> {
    limit: Nanos,
    history: &'a History,
    finds: queue::Sender<Find>,
    watched: Watched,
}

impl<'a> Probed<'a> {
    pub fn new(condition: &Condition, history: &'a History, finds: queue::Sender<Find>) -> Probed<'a> {
        Probed { limit: condition.longer_than.unwrap_or_default(), history, finds, watched: Watched::default() }
    }

    pub fn count(&mut self, calls: Vec<(Arc<Function>, End, Nanos)>) {
        for (function, end, duration) in calls {
            self.watched.dropped += u64::from(duration > self.limit && matches!(end, End::Returned | End::Open));
            count(self.watched.of(&function), end, duration, self.limit);
        }
    }

    pub fn pass_on(&mut self, mut candidate: Candidate) {
        // A call that was left unseen is seldom slow, and must not take the place of one that is known to be.
        if self.finds.bytes() > if candidate.end == End::Unseen { MAX_WAITING / 4 } else { MAX_WAITING } {
            return self.count(vec![(candidate.function, candidate.end, candidate.call.duration())]);
        }
        let bytes = candidate.footprint() + SIDEBAND_SIZE;
        let cut = self.history.with_trace(std::mem::take(&mut candidate.chunks), candidate.call.end_ns);
        self.finds.send(Find::Probed(candidate, cut), bytes);
    }

    pub fn finish(self) -> Watched {
        self.watched
    }
}
