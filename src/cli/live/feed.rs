//! Passes intervals from the decoder to the display, with the latencies of whatever function it watches.

use std::sync::RwLock;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, TrySendError, bounded};
use crossbeam::queue::SegQueue;
use nix::time::{ClockId, clock_gettime};

use crate::analysis::{Latencies, inlined_report};
use crate::cli::names::Naming;
use crate::code::Pattern;
use crate::profile::{IntervalObserver, Profile};
use crate::pt::clock::Conversion;
use crate::stacks::{Call, Detail, Observer, ThreadInfo};
use crate::units::Nanos;
use crate::view::screen::Interval;

/// So many live intervals may wait for the display. Further ones are joined.
const MAX_WAITING: usize = 16;

/// The function whose calls the display wants timed.
#[derive(Debug, Default)]
pub struct Focus {
    /// For the workers.
    pub detail: RwLock<Detail>,
    changes: SegQueue<Option<Pattern>>,
}

impl Focus {
    pub fn set(&self, function: Option<Pattern>) {
        let detail = function.as_ref().map_or(Detail::FUNCTIONS, Detail::calls_of);
        self.change(|old| if old.has_lines() { detail.with_lines() } else { detail });
        self.changes.push(function);
    }

    /// From now on, intervals come with their inlined functions.
    pub fn follow_lines(&self) {
        self.change(Detail::with_lines);
    }

    fn change(&self, change: impl FnOnce(Detail) -> Detail) {
        let mut detail = self.detail.write().expect("nothing panics while it holds the lock");
        *detail = change(detail.clone());
    }
}

/// A moment, and ptscope's CPU time up to it.
#[derive(Clone, Copy)]
struct Usage {
    wall: Instant,
    cpu: Duration,
}

impl Usage {
    fn now() -> Usage {
        let cpu = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map_or(Duration::ZERO, Duration::from);
        Usage { wall: Instant::now(), cpu }
    }

    /// As a share of one CPU.
    fn load_since(self, earlier: Usage) -> f64 {
        self.cpu.saturating_sub(earlier.cpu).div_duration_f64((self.wall - earlier.wall).max(Duration::from_micros(1)))
    }
}

pub struct Feed<'a> {
    intervals: Sender<Interval>,
    /// The intervals for which the display has had no room, as one.
    joined: Option<Interval>,
    focus: &'a Focus,
    clock: Option<Conversion>,
    naming: Naming,
    latencies: Option<Latencies>,
    /// When the last interval that was sent ended. `None` for a replay.
    last_sent: Option<Usage>,
}

impl<'a> Feed<'a> {
    /// A live trace never waits for its display.
    /// A replay does, so as not to run ahead of a screen that keeps to the clock.
    pub fn new(
        focus: &'a Focus,
        clock: Option<Conversion>,
        naming: Naming,
        is_live: bool,
    ) -> (Feed<'a>, Receiver<Interval>) {
        let (intervals, queue) = bounded(if is_live { MAX_WAITING } else { 0 });
        let last_sent = is_live.then(Usage::now);
        (Feed { intervals, joined: None, focus, clock, naming, latencies: None, last_sent }, queue)
    }

    /// Waits until the display has room for what is left.
    pub fn finish(self) {
        if let Some(rest) = self.joined {
            // A display that has gone wants no more.
            let _ = self.intervals.send(rest);
        }
    }

    fn refocus(&mut self) {
        while let Some(function) = self.focus.changes.pop() {
            self.latencies = function.zip(self.clock).map(|(function, clock)| Latencies::new(function, clock));
        }
    }
}

impl Observer for Feed<'_> {
    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if self.latencies.is_none() {
            self.refocus();
        }
        if let Some(latencies) = &mut self.latencies {
            latencies.call(call, info);
        }
    }
}

impl IntervalObserver for Feed<'_> {
    fn interval(&mut self, profile: &mut Profile, end: Option<Nanos>) {
        let mut inlined = profile.has_lines.then(|| inlined_report(profile));
        let mut report = profile.report();
        inlined.iter_mut().chain([&mut report]).for_each(|report| self.naming.apply(report));
        self.refocus();
        let latencies = self.latencies.as_ref().map_or_else(Vec::new, Latencies::summary);
        let mut interval = Interval { report, inlined, count: 1, end, latencies, own_load: None };
        let Some(last_sent) = self.last_sent else {
            // A display that has gone has asked the replay to stop.
            let _ = self.intervals.send(interval);
            return;
        };
        if let Some(mut earlier) = self.joined.take() {
            earlier.report.absorb(&interval.report);
            interval.report = earlier.report;
            interval.inlined = earlier.inlined.zip(interval.inlined).map(|(mut sum, later)| {
                sum.absorb(&later);
                sum
            });
            interval.count = earlier.count.saturating_add(1);
        }
        let now = Usage::now();
        interval.own_load = Some(now.load_since(last_sent));
        match self.intervals.try_send(interval) {
            Err(TrySendError::Full(interval)) => self.joined = Some(interval),
            Ok(()) | Err(TrySendError::Disconnected(_)) => self.last_sent = Some(now),
        }
    }
}
