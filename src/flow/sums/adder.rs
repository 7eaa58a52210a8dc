//! Adds the hot loop's steps to the sums, without branching on whether a step calls, returns or stays.

use std::hint::cold_path;

use super::{ColdRow, Frame, FunctionSums, Row};
use crate::flow::fast::StepSink;
use crate::flow::functions::MetFunctions;
use crate::flow::tag::{Tag, Trap};
use crate::flow::walk::MAX_OPEN_CALLS;
use crate::pt::clock::Stamp;
use crate::pt::scan::{PsbPeriod, Stamps};
use crate::units::Tsc;

/// Borrows [`FunctionSums`] in a form that stays in registers.
///
/// Time moves only at a timing packet, so as a rule it branches on reaching one. Where they are `DENSE`, as with CYC,
/// that branch could not be predicted, and it looks the time up at each step.
pub struct Adder<'a, const DENSE: bool> {
    rows: &'a mut [Row],
    cold_rows: &'a mut [ColdRow],
    frames: &'a mut [Frame; MAX_OPEN_CALLS + 1],
    /// Any value indexes `frames`, and so does the next one.
    depth: u16,
    elapsed: u64,
    stamps: Stamps<'a>,
    /// The time up to which the running function has been charged.
    clock: Stamp,
    /// The ordinal from which on the time may be later than that.
    next_tick: u32,
    /// Where `depth`, `elapsed` and `clock` go back to.
    owners: (&'a mut usize, &'a mut u64, &'a mut Stamp),
}

impl<'a, const DENSE: bool> Adder<'a, DENSE> {
    #[inline(always)]
    pub fn new(
        sums: &'a mut FunctionSums,
        clock: &'a mut Stamp,
        period: &'a PsbPeriod,
        functions: &MetFunctions,
    ) -> Self {
        sums.reserve(functions.limit());
        let length = sums.rows.len();
        Adder {
            rows: &mut sums.rows,
            cold_rows: &mut sums.cold_rows[..length],
            frames: &mut sums.frames,
            depth: sums.depth.try_into().expect("the fast path keeps below the most open calls"),
            elapsed: sums.elapsed,
            stamps: period.stamps(),
            clock: *clock,
            next_tick: 0,
            owners: (&mut sums.depth, &mut sums.elapsed, clock),
        }
    }

    #[inline(always)]
    fn pass_time(&mut self, row: usize, now: Stamp) {
        let ticks = Tsc::bits(now.time).wrapping_sub(Tsc::bits(self.clock.time));
        self.rows[row].ticks = self.rows[row].ticks.wrapping_add(ticks);
        self.elapsed = self.elapsed.wrapping_add(ticks);
        if DENSE || now.cycles != self.clock.cycles {
            let cycles = &mut self.cold_rows[row].cycles;
            *cycles = cycles.wrapping_add(now.cycles.wrapping_sub(self.clock.cycles));
        }
        self.clock = now;
    }
}

impl<const DENSE: bool> StepSink for Adder<'_, DENSE> {
    #[inline(always)]
    fn take(&mut self, instructions: u8, ordinal: u32, tag: Tag) -> bool {
        let frame = self.frames[usize::from(self.depth)];
        let running = frame.row.index();
        if DENSE {
            self.pass_time(running, self.stamps.at(ordinal));
        } else if ordinal >= self.next_tick {
            cold_path();
            let now;
            (now, self.next_tick) = self.stamps.at_and_until(ordinal);
            self.pass_time(running, now);
        }
        let row = &mut self.rows[running];
        row.instructions += u64::from(instructions);
        row.total = self.elapsed.wrapping_sub(frame.lag);

        let callee = &mut self.rows[tag.function().index()];
        if tag.is_caught_by(frame.trap.or(callee.trap)) {
            return false;
        }
        callee.calls = callee.calls.wrapping_add(1);
        // The frame is always written, and kept only if the depth then rises to it.
        let lag = self.elapsed.wrapping_sub(callee.total);
        self.frames[usize::from(self.depth) + 1] = Frame { row: tag.function(), trap: Trap::NOTHING, lag };
        self.depth = self.depth.wrapping_add(tag.depth_change() as u16);
        true
    }

    #[inline(always)]
    fn finish(self) {
        let (depth, elapsed, clock) = self.owners;
        (*depth, *elapsed, *clock) = (self.depth.into(), self.elapsed, self.clock);
    }
}
