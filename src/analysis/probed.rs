//! Finds in the flow the calls that probes have seen.

use crate::code::FunctionId;
use crate::pt::clock::Conversion;
use crate::stacks::{Boundary, Call, Outcome, Serial, Slice, ThreadInfo};
use crate::stream::ProbedCall;
use crate::units::{Nanos, Tsc};

/// A probe fires just after the CALL, and timestamps in the trace lag. So its call is the last of its function that
/// its thread has begun by then.
#[derive(Debug)]
pub struct ProbedCalls {
    clock: Conversion,
    /// By how much timestamps can lag. Where that is not known, only a call that never ends is found.
    lag: Option<Nanos>,
    /// Each with the call in the flow that fits best so far, and its start.
    all: Vec<(ProbedCall, Option<(Serial, Nanos)>)>,
}

impl ProbedCalls {
    pub fn new(clock: Conversion, resolution: Option<Nanos>) -> ProbedCalls {
        /// For the trap, and for Go's moving a stack before the probe.
        const MARGIN: Nanos = Nanos(1_000_000);
        ProbedCalls { clock, lag: resolution.map(|resolution| resolution + MARGIN), all: Vec::new() }
    }

    pub fn add(&mut self, call: &ProbedCall) {
        const MAX_CALLS: usize = 64;
        self.all.extend((self.all.len() < MAX_CALLS).then(|| (call.clone(), None)));
    }

    pub fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        if let (Some((serial, start)), Boundary::Seen) = (slice.call, slice.opening) {
            self.begin(slice.function, serial, start, info);
        }
    }

    /// The thread has begun a call at `start`. The calls can come in any order.
    pub fn begin(&mut self, function: FunctionId, serial: Serial, start: Tsc, info: &mut ThreadInfo<'_>) {
        let Some(start) = self.clock.nanos(start) else { return };
        for (probed, found) in &mut self.all {
            let has_begun_by_then = probed.tid == info.thread.tid && start <= probed.start_ns;
            let is_latest = found.is_none_or(|(_, other)| other <= start);
            if has_begun_by_then && is_latest && probed.function == info.catalog.function(function).label() {
                *found = Some((serial, start));
            }
        }
    }

    pub fn of(&self, call: &Call) -> Option<&ProbedCall> {
        let (probed, _) = self.all.iter().find(|(_, found)| found.is_some_and(|(serial, _)| serial == call.serial))?;
        let is_its = match self.lag {
            Some(lag) => probed.start_ns <= self.clock.nanos(call.end)? + lag,
            None => call.outcome == Outcome::Open && !probed.has_ended,
        };
        is_its.then_some(probed)
    }
}
