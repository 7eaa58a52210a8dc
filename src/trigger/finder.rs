//! Finds a candidate in its own trace.

use crate::analysis::{ProbedCalls, SingleCall};
use crate::code::Pattern;
use crate::profile::Matcher;
use crate::pt::clock::Conversion;
use crate::stacks::{Call, Observer, Outcome, Slice, ThreadInfo};
use crate::stream::{ProbedCall, Setup};

pub struct Finder {
    matcher: Matcher,
    clock: Conversion,
    probed: ProbedCalls,
    pub found: Option<(SingleCall, Outcome)>,
}

impl Finder {
    /// `None` if the trace's timestamps are too coarse for that.
    pub fn new(pattern: Pattern, call: &ProbedCall, setup: &Setup) -> Option<Finder> {
        let clock = setup.clock()?;
        let mut probed = ProbedCalls::new(clock, Some(setup.resolution()?));
        probed.add(call);
        Some(Finder { matcher: Matcher::new(pattern), clock, probed, found: None })
    }
}

impl Observer for Finder {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        if self.matcher.matches(slice.function, info.catalog) {
            self.probed.enter(slice, info);
        }
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if self.probed.of(call).is_some() {
            self.found = Some((SingleCall::new(call, info, self.clock), call.outcome));
        }
    }
}
