//! Relates a guest's clock to its time-stamp counter, by which alone the host can place a record in its trace.
//!
//! Under kvmclock, the kernel does not say how perf's own clock follows the counter. So a guest's events are stamped by
//! `CLOCK_MONOTONIC_RAW`, which is read beside the counter after each pass. A record's time is then moved to where it
//! lies between two such readings, on a clock that follows the counter exactly.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::sys::read_tsc;
use crate::pt::clock::Conversion;
use crate::units::{Nanos, Ticks};

/// The clock of a guest's events. NTP does not slew it.
pub const EVENT_CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC_RAW;
/// The rate of the clock is taken from readings that are at least so far apart.
const BASELINE: Duration = Duration::from_millis(10);
/// For rounding, and since RDTSC does not wait for the instructions before it. Some 1,500 instructions lie between a
/// switch record and user code, which take several times as long.
const SLACK_NANOS: f64 = 50.0;

/// The events' clock, and the counter just before and after it was read.
fn read() -> (Nanos, Ticks, Ticks) {
    let attempts = [(); 8].map(|()| {
        let before = read_tsc();
        let time = clock_gettime(ClockId::from_raw(EVENT_CLOCK)).map_or(Duration::ZERO, Duration::from);
        (time.into(), Ticks(before.get()), Ticks(read_tsc().get()))
    });
    // An interrupt or a VM exit can fall into any one of them.
    attempts.into_iter().min_by_key(|&(_, before, after)| after.0.wrapping_sub(before.0)).expect("there are eight")
}

/// A clock that follows the counter exactly, and the events' clock roughly. `None` if either stands still.
pub fn conversion() -> Option<Conversion> {
    const SHIFT: u64 = 28;
    let (start, first, _) = read();
    std::thread::sleep(BASELINE);
    let (end, last, _) = read();
    let mult = (u128::from((end - start).0) << SHIFT).checked_div(last.0.checked_sub(first.0)?.into())? as u64;
    Conversion::new(SHIFT, mult, end.0.wrapping_sub(Conversion::new(SHIFT, mult, 0)?.span(last).0))
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// On the events' clock.
    time: Nanos,
    /// By how many nanoseconds the counter's clock was ahead of that, give or take `error`.
    lead: f64,
    error: f64,
}

impl Reading {
    pub fn take(conversion: Conversion) -> Reading {
        let (time, before, after) = read();
        let lead = conversion.parts()[2].wrapping_add(conversion.span(before).0).wrapping_sub(time.0) as i64;
        let error = conversion.span(Ticks(after.0.saturating_sub(before.0))).0 as f64 / 2.0;
        Reading { time, lead: lead as f64 + error, error }
    }

    /// How far `time` lies along the way from this reading to `later`.
    fn share(self, later: Reading, time: Nanos) -> f64 {
        time.0.wrapping_sub(self.time.0) as i64 as f64 / (later.time - self.time).0.max(1) as f64
    }

    /// On the line through this reading and `later`.
    fn lead_at(self, later: Reading, time: Nanos) -> f64 {
        self.lead + (later.lead - self.lead) * self.share(later, time)
    }
}

/// The latest readings. The first two are a baseline apart.
#[derive(Debug)]
pub struct Readings([Reading; 3]);

impl Readings {
    pub fn start(conversion: Conversion) -> Readings {
        let first = Reading::take(conversion);
        std::thread::sleep(BASELINE);
        let second = Reading::take(conversion);
        Readings([first, second, second])
    }

    /// False if `new` does not lie in line with the readings before it. The clock has then been stepped since the
    /// last reading, so no time since then can be converted.
    pub fn add(&mut self, new: Reading) -> bool {
        let [mut older, mut old, last] = self.0;
        if last.time - old.time >= BASELINE.into() {
            (older, old) = (old, last);
        }
        self.0 = [older, old, new];
        let beyond = older.share(old, new.time) - 1.0;
        let tolerance = new.error + old.error + (old.error + older.error) * beyond + SLACK_NANOS;
        (new.lead - older.lead_at(old, new.time)).abs() <= tolerance
    }

    pub fn latest(&self) -> Nanos {
        self.0[2].time
    }

    /// `time`, which is on the events' clock and not after the latest reading, on the counter's clock.
    pub fn on_counter(&self, time: Nanos) -> Nanos {
        let [older, old, new] = self.0;
        let lead = if time <= old.time { older.lead_at(old, time) } else { old.lead_at(new, time) };
        Nanos(time.0.saturating_add_signed(lead.round() as i64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// The counter's clock gains 100 ns in each millisecond, and is `step` further ahead.
    fn at(millisecond: u64, step: f64) -> Reading {
        Reading { time: Nanos(millisecond * MS), lead: 100.0 * millisecond as f64 + step, error: 20.0 }
    }

    #[test]
    fn drift_is_followed_and_a_step_leaves_two_stretches_unknown() {
        let mut readings = Readings([at(10, 0.0), at(20, 0.0), at(20, 0.0)]);
        assert!(readings.add(at(40, 0.0)) && readings.add(at(60, 30.0)) && readings.add(at(80, 0.0)));
        assert!(readings.add(at(100, 0.0)));
        assert_eq!([79, 90].map(|time| readings.on_counter(Nanos(time * MS)).0 % MS), [7902, 9000]);
        assert_eq!([120, 140, 160].map(|time| readings.add(at(time, 1000.0))), [false, false, true]);
        assert_eq!(readings.on_counter(Nanos(150 * MS)), Nanos(150 * MS + 16_000));
    }
}
