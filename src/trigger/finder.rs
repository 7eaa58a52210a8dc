//! Finds a candidate in its own trace.

use crate::analysis::{ProbedCalls, SingleCall};
use crate::code::Pattern;
use crate::profile::Matcher;
use crate::pt::clock::Conversion;
use crate::stacks::{Call, Detail, Observer, Outcome, Slice, ThreadInfo};
use crate::stream::{ProbedCall, Setup};

pub struct Finder {
    /// What to decode. A call that can move between threads needs slices, which cost several times as much.
    pub detail: Detail,
    matcher: Matcher,
    clock: Conversion,
    probed: ProbedCalls,
    /// The last call that was taken for the candidate. One that began later can still rule it out.
    fitting: Option<(Call, SingleCall)>,
}

impl Finder {
    /// `None` if the trace's timestamps are too coarse for that.
    pub fn new(pattern: Pattern, call: &ProbedCall, can_move: bool, setup: &Setup) -> Option<Finder> {
        let clock = setup.clock()?;
        let mut probed = ProbedCalls::new(clock, Some(setup.resolution()?));
        probed.add(call);
        let detail = if can_move { Detail::ALL_CALLS } else { Detail::calls_of(&pattern) };
        Some(Finder { detail, matcher: Matcher::new(pattern), clock, probed, fitting: None })
    }

    pub fn finish(self) -> Option<(SingleCall, Outcome)> {
        let (call, found) = self.fitting?;
        self.probed.of(&call).map(|_| (found, call.outcome))
    }
}

impl Observer for Finder {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        if self.matcher.matches(slice.function, info.catalog) {
            self.probed.enter(slice, info);
        }
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if let Some(start) = call.start.filter(|_| !self.detail.has_slices())
            && self.matcher.matches(call.function, info.catalog)
        {
            self.probed.begin(call.function, call.serial, start, info);
        }
        if self.probed.of(call).is_some() {
            self.fitting = Some((*call, SingleCall::new(call, info, self.clock)));
        }
    }
}
