//! Finds hits in the live decode, among the calls that begin before there are probes.

use std::sync::{Arc, OnceLock};

use super::condition::Condition;
use super::hits::{Find, Hit, Length};
use super::watched::Watched;
use crate::analysis::SingleCall;
use crate::code::Object;
use crate::profile::{IntervalObserver, Matcher, Profile};
use crate::pt::clock::Conversion;
use crate::session::History;
use crate::stacks::{Call, Observer, Outcome, ThreadInfo};
use crate::stage::queue;
use crate::stream::Setup;
use crate::units::Nanos;

/// Enough of each ring before the call for some ordinary ones to compare it with.
const RUN_UP: usize = 256 << 10;
/// Each object that is kept holds a descriptor or two.
const MAX_OBJECTS: usize = 256;

pub struct Decoded<'a> {
    matcher: Matcher,
    longer_than: Option<Nanos>,
    clock: Conversion,
    hits_left: u32,
    history: &'a History,
    finds: queue::Sender<Find>,
    armed_since: &'a OnceLock<Nanos>,
    watched: Watched,
}

impl<'a> Decoded<'a> {
    pub fn new(
        setup: &Setup,
        clock: Conversion,
        condition: &Condition,
        hits_left: u32,
        history: &'a History,
        finds: queue::Sender<Find>,
        armed_since: &'a OnceLock<Nanos>,
    ) -> Decoded<'a> {
        let watched =
            Watched { resolution: setup.resolution(), is_whole: setup.filters.is_empty(), ..Watched::default() };
        let (matcher, longer_than) = (Matcher::new(condition.function.clone()), condition.longer_than);
        Decoded { matcher, longer_than, clock, hits_left, history, finds, armed_since, watched }
    }

    pub fn finish(self) -> Watched {
        self.watched
    }
}

impl Observer for Decoded<'_> {
    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        let is_probed = self.armed_since.get().is_some_and(|&since| self.clock.nanos(call.start) >= Some(since));
        if self.hits_left == 0 || is_probed || !self.matcher.matches(call.function, info.catalog) {
            return;
        }
        self.watched.objects.clear();
        let age = call.age().map(|ticks| self.clock.span(ticks));
        let seen = self.watched.of(info.catalog.function(call.function));
        seen.untimed.add(call.outcome);
        if call.outcome == Outcome::Ended {
            seen.timed.add(age.unwrap_or_default());
        }
        if age <= self.longer_than {
            return;
        }
        self.hits_left -= 1;
        let length = match call.outcome {
            Outcome::Ended => Length::Timed,
            Outcome::Open => Length::StillOpen,
            Outcome::Gap | Outcome::Edge | Outcome::Switch => Length::AtLeast,
        };
        let call = SingleCall::new(call, info, self.clock);
        let cut = self.history.around(call.start_ns..call.end_ns + Nanos(1), RUN_UP);
        let hit = Hit {
            call,
            length,
            arguments: Vec::new(),
            has_gap: false,
            awaited_for: None,
            resolution: self.watched.resolution,
        };
        self.finds.send(Find::Decoded(hit, cut), 0);
    }

    fn object(&mut self, object: &Arc<Object>) {
        if self.watched.functions.is_empty() && self.watched.objects.len() < MAX_OBJECTS {
            self.watched.objects.push(Arc::clone(object));
        }
    }
}

impl IntervalObserver for Decoded<'_> {
    fn interval(&mut self, profile: &mut Profile, _: Option<Nanos>) {
        self.watched.is_whole &= profile.gaps.is_empty();
        self.watched.totals.trace_bytes += profile.totals.trace_bytes;
        self.watched.totals.decoded_bytes += profile.totals.decoded_bytes;
    }
}
