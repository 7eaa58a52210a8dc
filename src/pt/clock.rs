//! Time: from timing packets to the time-stamp counter, and from there to perf's clock.

use crate::units::{Nanos, Ticks, Tsc};

/// The kernel's linear map from the time-stamp counter to perf's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conversion {
    shift: u32,
    mult: u32,
    zero: u64,
}

impl Conversion {
    /// For a counter that counts nanoseconds.
    pub const IDENTITY: Conversion = Conversion { shift: 0, mult: 1, zero: 0 };

    /// `None` for values that no kernel gives.
    pub fn new(shift: u64, mult: u64, zero: u64) -> Option<Conversion> {
        let mult = u32::try_from(mult).ok().filter(|&mult| mult != 0)?;
        (shift < 64).then_some(Conversion { shift: shift as u32, mult, zero })
    }

    /// `[shift, mult, zero]`.
    pub fn parts(self) -> [u64; 3] {
        [self.shift.into(), self.mult.into(), self.zero]
    }

    pub fn span(self, ticks: Ticks) -> Nanos {
        Nanos(((u128::from(ticks.0) * u128::from(self.mult)) >> self.shift) as u64)
    }

    /// `None` for a time that is not known or never comes.
    pub fn nanos(self, tsc: impl Into<Option<Tsc>>) -> Option<Nanos> {
        let tsc = tsc.into().filter(|&tsc| tsc != Tsc::NEVER)?;
        Some(Nanos(self.zero.wrapping_add(self.span(Ticks(tsc.get())).0)))
    }

    /// `None` for time zero, which perf gives to what was there before tracing began.
    pub fn tsc(self, time: Nanos) -> Option<Tsc> {
        match time {
            Nanos(0) => None,
            Nanos::NEVER => Some(Tsc::NEVER),
            _ => {
                let scaled = u128::from(time.0.wrapping_sub(self.zero)) << self.shift;
                Tsc::new((scaled / u128::from(self.mult)) as u64)
            }
        }
    }

    /// The first reading of the counter that is not before `time`.
    pub fn first_tsc_from(self, time: Nanos) -> Tsc {
        let is_before_counter = time != Nanos::NEVER && (time.0.wrapping_sub(self.zero) as i64) < 0;
        let Some(near) = self.tsc(time).filter(|_| !is_before_counter) else { return Tsc::EARLIEST };
        let is_rounded_down = self.nanos(near).is_some_and(|found| found < time);
        Tsc::order(Tsc::new(near.get().saturating_add(is_rounded_down.into())))
    }
}

/// What it takes to turn MTC and CYC packets into time-stamp counter ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    /// Ticks per crystal tick, as numerator and denominator; zero where unknown.
    pub tsc_per_ctc: (u32, u32),
    /// The core:bus ratio at which a cycle lasts one tick; zero where unknown.
    pub max_nonturbo_ratio: u8,
}

/// A TSC packet lacks the top byte: this picks the one that lands nearest `reference`.
pub fn whole_tsc(payload: u64, reference: Option<Tsc>) -> Option<Tsc> {
    let reference = Tsc::bits(reference);
    let distance = (payload.wrapping_sub(reference) << 8) as i64 >> 8;
    Tsc::new(reference.checked_add_signed(distance).unwrap_or(payload))
}

/// A moment in a trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// `None` until the trace's first TSC packet.
    pub time: Option<Tsc>,
    /// The sum of the CYC packets so far.
    pub cycles: u64,
}

/// Fractions of a tick are kept in this many bits.
const FRACTION: u32 = 32;

/// Follows the timing packets of one trace. Its time never runs backwards.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    now: Option<Tsc>,
    all_cycles: u64,
    reference: Option<Tsc>,
    /// The time of the last TSC or MTC packet, from which cycles count.
    anchor: Option<Tsc>,
    cycles: u64,
    /// The TSC value at the start of the MTC period that holds the last TMA.
    base: u64,
    /// How many MTC periods have passed since `base`.
    periods: u64,
    last_mtc: u8,
    /// The bits of `last_mtc` that are known; none until a TMA has followed the last TSC.
    known_mtc_bits: u8,
    mtc_period: u32,
    ticks_per_ctc: u64,
    ticks_per_cycle: u64,
    max_nonturbo_ratio: u8,
    /// How far the running guest's counter is ahead, once one of its TSC packets has been seen.
    guest_offset: Option<u64>,
    ignores_tma: bool,
}

/// `count` times the fixed-point `factor`, times 2 to the power of `more_bits`.
#[inline]
fn scale(count: u64, factor: u64, more_bits: u32) -> u64 {
    // A shift of two words is slow on some processors, and is seldom needed.
    if let Some(product) = count.checked_mul(factor) {
        return product >> (FRACTION - more_bits);
    }
    std::hint::cold_path();
    ((u128::from(count) * u128::from(factor)) >> (FRACTION - more_bits)) as u64
}

impl Clock {
    /// `mtc_period` is the term of that name. `reference` is a counter reading near the trace's times.
    pub fn new(rates: Rates, mtc_period: u32, reference: Option<Tsc>) -> Clock {
        let (numerator, denominator) = rates.tsc_per_ctc;
        let ticks_per_ctc = (u64::from(numerator) << FRACTION).checked_div(denominator.into());
        Clock {
            now: None,
            all_cycles: 0,
            reference,
            anchor: None,
            cycles: 0,
            base: 0,
            periods: 0,
            last_mtc: 0,
            known_mtc_bits: 0,
            mtc_period: mtc_period & 15,
            ticks_per_ctc: ticks_per_ctc.unwrap_or(0),
            ticks_per_cycle: 0,
            max_nonturbo_ratio: rates.max_nonturbo_ratio,
            guest_offset: None,
            ignores_tma: false,
        }
    }

    #[inline]
    pub fn now(&self) -> Stamp {
        Stamp { time: self.now, cycles: self.all_cycles }
    }

    #[inline]
    fn advance_to(&mut self, time: Option<Tsc>) {
        self.now = Tsc::new(Tsc::bits(self.now).max(Tsc::bits(time)));
    }

    #[inline]
    fn anchor_at(&mut self, time: Option<Tsc>) {
        self.anchor = time;
        self.cycles = 0;
        self.advance_to(time);
    }

    /// The time that the cycles since `anchor` have brought us to.
    #[inline]
    fn time_by_cycles(&self, anchor: Tsc) -> Option<Tsc> {
        Tsc::new(anchor.get().wrapping_add(scale(self.cycles, self.ticks_per_cycle, 0)))
    }

    /// The same clock, for trace that was read at `reference`.
    pub fn with_reference(self, reference: Option<Tsc>) -> Clock {
        Clock { reference, ..self }
    }

    /// Whether a TSC packet could be the host's: not long ago, and not after the trace was read.
    fn is_plausible(&self, payload: u64) -> bool {
        const SLACK: u64 = 1 << 24;
        let time = Tsc::bits(whole_tsc(payload, self.reference));
        let is_recent = self.now.is_none_or(|now| time.saturating_add(SLACK) >= now.get());
        is_recent && self.reference.is_none_or(|read_at| time <= read_at.get().saturating_add(SLACK))
    }

    /// Call this when another guest starts to run, since each has its own TSC offset.
    pub fn forget_guest(&mut self) {
        self.guest_offset = None;
    }

    /// A TSC packet in a trace with guests. Near a VM entry or exit it may hold the host's TSC or the guest's,
    /// whatever `in_guest` says, so its value decides.
    pub fn tsc_near_guest(&mut self, payload: u64, in_guest: bool) {
        let can_judge = self.now.is_some() && self.reference.is_some();
        let as_host = self.guest_offset.map(|offset| payload.wrapping_sub(offset));
        match as_host.filter(|&time| self.now.is_some() && self.is_plausible(time)) {
            _ if (can_judge || !in_guest) && self.is_plausible(payload) => self.tsc(payload),
            Some(time) if whole_tsc(time, self.reference) >= self.now => self.tsc(time),
            // A guest's TSC with an unknown or wrong offset. MTC has kept the time, so learn the offset from that.
            _ => {
                self.guest_offset = Some(payload.wrapping_sub(Tsc::bits(self.now)));
                self.ignores_tma = true;
            }
        }
    }

    pub fn tsc(&mut self, payload: u64) {
        self.known_mtc_bits = 0;
        self.ignores_tma = false;
        self.anchor_at(whole_tsc(payload, self.reference));
    }

    pub fn tma(&mut self, ctc: u16, fast_counter: u16) {
        let Some(anchor) = self.anchor else { return };
        if self.ticks_per_ctc == 0 || self.ignores_tma {
            return;
        }
        let into_period = u64::from(ctc) & ((1 << self.mtc_period) - 1);
        let past = u64::from(fast_counter) + scale(into_period, self.ticks_per_ctc, 0);
        self.base = anchor.get().saturating_sub(past);
        self.periods = 0;
        self.last_mtc = (ctc >> self.mtc_period) as u8;
        // TMA gives only bits 15:0 of the CTC. With an `mtc_period` above 8, an MTC's top bits lie beyond them.
        self.known_mtc_bits = (u16::MAX >> self.mtc_period) as u8;
    }

    #[inline]
    pub fn mtc(&mut self, ctc: u8) {
        if self.known_mtc_bits == 0 {
            return;
        }
        // A repeated payload means that the eight bits have wrapped once.
        let elapsed = ctc.wrapping_sub(self.last_mtc).wrapping_sub(1) & self.known_mtc_bits;
        self.periods += u64::from(elapsed) + 1;
        self.last_mtc = ctc;
        self.known_mtc_bits = u8::MAX;
        self.anchor_at(Tsc::new(self.base.wrapping_add(scale(self.periods, self.ticks_per_ctc, self.mtc_period))));
    }

    pub fn cbr(&mut self, ratio: u8) {
        if let Some(anchor) = self.anchor {
            self.anchor_at(self.time_by_cycles(anchor));
        }
        let nominal = u64::from(self.max_nonturbo_ratio) << FRACTION;
        self.ticks_per_cycle = nominal.checked_div(ratio.into()).unwrap_or(0);
    }

    #[inline]
    pub fn cyc(&mut self, cycles: u64) {
        self.all_cycles = self.all_cycles.wrapping_add(cycles);
        if let Some(anchor) = self.anchor {
            self.cycles = self.cycles.wrapping_add(cycles);
            self.advance_to(self.time_by_cycles(anchor));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATES: Rates = Rates { tsc_per_ctc: (200, 2), max_nonturbo_ratio: 24 };

    #[test]
    fn mtc_counts_from_the_crystal_tick_that_tma_names() {
        let mut clock = Clock::new(RATES, 3, None);
        clock.tsc(1_000_000);
        clock.mtc(9);
        assert_eq!(clock.now().time, Tsc::new(1_000_000), "an MTC before TMA says nothing");
        // Crystal tick 0x7fd is 5 ticks into period 0xff, and the TSC is 30 past that tick.
        clock.tma(0x7fd, 30);
        clock.mtc(0x00);
        assert_eq!(clock.now().time, Tsc::new(1_000_000 - 30 - 500 + 800));
        clock.mtc(0x03);
        assert_eq!(clock.now().time, Tsc::new(1_000_270 + 3 * 800));
        clock.mtc(0x03);
        assert_eq!(clock.now().time, Tsc::new(1_002_670 + 256 * 800));
    }

    #[test]
    fn cycles_last_as_long_as_the_core_ratio_says() {
        let mut clock = Clock::new(RATES, 0, None);
        clock.tsc(5000);
        clock.cbr(12);
        clock.cyc(100);
        clock.cbr(48);
        clock.cyc(100);
        assert_eq!(clock.now().time, Tsc::new(5000 + 200 + 50));
        clock.tsc(5100);
        assert_eq!(clock.now().time, Tsc::new(5250), "time does not run backwards");
    }

    #[test]
    fn a_guests_counter_moves_the_time_only_by_its_own_progress() {
        let mut clock = Clock::new(RATES, 0, Tsc::new(2_000_000));
        clock.tsc(1_000_000);
        clock.tma(0, 0);
        clock.tsc_near_guest(70_000_000_000, true);
        clock.tma(0x33, 0);
        clock.mtc(1);
        assert_eq!(clock.now().time, Tsc::new(1_000_100));
        clock.tsc_near_guest(70_000_005_000, true);
        assert_eq!(clock.now().time, Tsc::new(1_005_000));
        clock.tsc_near_guest(1_006_000, true);
        assert_eq!(clock.now().time, Tsc::new(1_006_000), "the host's counter may come before the exit is reported");
    }

    #[test]
    fn the_top_byte_comes_from_the_reference() {
        let reference = Tsc::new(0x0300_0000_0000_0010);
        assert_eq!(whole_tsc(0x20, reference), Tsc::new(0x0300_0000_0000_0020));
        assert_eq!(whole_tsc(0xff_ffff_ffff_fff0, reference), Tsc::new(0x02ff_ffff_ffff_fff0));
    }

    #[test]
    fn perf_time_wraps_around_a_negative_zero() {
        let conversion = Conversion::new(31, 1 << 30, (-1000i64) as u64).unwrap();
        assert_eq!(conversion.nanos(Tsc::new(5000)), Some(Nanos(1500)));
        assert_eq!(conversion.tsc(Nanos(1500)), Tsc::new(5000));
    }
}
