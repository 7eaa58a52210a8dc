//! Passes intervals from the decoder to the display, with the latencies of whatever function it watches.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use crossbeam::queue::SegQueue;
use nix::time::{ClockId, clock_gettime};

use crate::code::Pattern;
use crate::profile::{Call, Latencies, Observer, Report, ThreadInfo};
use crate::pt::clock::Conversion;
use crate::view::screen::Interval;

/// The function whose calls the display wants timed.
#[derive(Debug, Default)]
pub struct Focus {
    pub is_set: AtomicBool,
    changes: SegQueue<Option<Pattern>>,
}

impl Focus {
    pub fn set(&self, function: Option<Pattern>) {
        self.is_set.store(function.is_some(), Ordering::Relaxed);
        self.changes.push(function);
    }
}

pub struct Feed<'a> {
    intervals: Sender<Interval>,
    focus: &'a Focus,
    clock: Option<Conversion>,
    latencies: Option<Latencies>,
    /// When the interval began, and our CPU time by then. `None` for a replay.
    began: Option<(Instant, Duration)>,
}

fn usage() -> (Instant, Duration) {
    (Instant::now(), clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map_or(Duration::ZERO, Duration::from))
}

impl<'a> Feed<'a> {
    pub fn new(intervals: Sender<Interval>, focus: &'a Focus, clock: Option<Conversion>, is_live: bool) -> Feed<'a> {
        Feed { intervals, focus, clock, latencies: None, began: is_live.then(usage) }
    }

    fn refocus(&mut self) {
        while let Some(function) = self.focus.changes.pop() {
            self.latencies = function.zip(self.clock).map(|(function, clock)| Latencies::new(function, clock));
        }
    }
}

impl Observer for Feed<'_> {
    fn exit(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if self.latencies.is_none() {
            self.refocus();
        }
        self.latencies.iter_mut().for_each(|latencies| latencies.exit(call, info));
    }

    fn interval(&mut self, report: Report, _: Option<crate::units::Nanos>) {
        self.refocus();
        let load = |began: &mut (Instant, Duration)| {
            let (then, before) = std::mem::replace(began, usage());
            began.1.saturating_sub(before).div_duration_f64((began.0 - then).max(Duration::from_micros(1)))
        };
        let (latencies, own_load) =
            (self.latencies.as_ref().map_or_else(Vec::new, Latencies::summary), self.began.as_mut().map(load));
        // A display that has gone has asked the source to stop.
        let _ = self.intervals.send(Interval { report, latencies, own_load });
    }
}
