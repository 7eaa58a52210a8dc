//! The durations of a function's calls over time, thinned to what a plot can show.

use std::collections::BTreeMap;
use std::ops::Range;

use super::latency::{Latencies, SingleCall};
use crate::stacks::{Call, Observer, Outcome, ThreadInfo};
use crate::stream::ProbedCall;
use crate::units::{Nanos, Ticks, Tsc};

const COLUMNS: u64 = 400;

/// Calls that began at about the same time, and whose durations have the same leading digit and length.
#[derive(Clone, Debug)]
pub struct Point {
    pub longest: SingleCall,
    pub is_timed: bool,
    pub calls: u64,
}

/// The observer that makes the points, beside the latencies of the same calls.
#[derive(Debug)]
pub struct Scatter {
    pub latencies: Latencies,
    time: Range<Tsc>,
    /// Each with the duration of its longest call.
    points: BTreeMap<(u64, u64, bool), (Ticks, Point)>,
}

impl Scatter {
    pub fn new(latencies: Latencies, time: Range<Tsc>) -> Scatter {
        Scatter { latencies, time, points: BTreeMap::new() }
    }

    pub fn points(&self) -> impl Iterator<Item = &Point> {
        self.points.values().map(|(_, point)| point)
    }
}

impl Observer for Scatter {
    fn probed_call(&mut self, call: &ProbedCall) {
        self.latencies.probed_call(call);
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        self.latencies.call(call, info);
        let Some((start, age)) = call.start.zip(call.age()) else { return };
        if !self.latencies.matcher.matches(call.function, info.catalog) {
            return;
        }
        let (clock, is_timed) = (self.latencies.clock, call.outcome == Outcome::Ended);
        let column = (start - self.time.start).0 / ((self.time.end - self.time.start).0 / COLUMNS + 1);
        // So no point has calls of two buckets of the histogram.
        let Nanos(duration) = clock.span(age);
        let row = duration - duration % 10_u64.pow(duration.max(1).ilog10());
        let mut single = || SingleCall::new(call, info, clock);
        let (longest, point) = (self.points.entry((column, row, is_timed)))
            .or_insert_with(|| (age, Point { longest: single(), is_timed, calls: 0 }));
        point.calls += 1;
        if age > *longest {
            (*longest, point.longest) = (age, single());
        }
    }
}
