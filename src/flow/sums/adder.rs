//! Adds a batch of transfers to the sums, without branching on whether each is a call, a return or a tail call.

use std::hint::select_unpredictable as select;

use super::{Frame, FunctionSums};
use crate::flow::functions::MetFunctions;
use crate::flow::sink::{Pending, Transfer};
use crate::flow::tag::Tag;
use crate::pt::clock::Stamp;
use crate::pt::scan::{PsbPeriod, Stamps};
use crate::units::Tsc;

impl FunctionSums {
    /// Adds the `pending` transfers, and moves `clock` along. It stops at a tail call in the first frame, which is the
    /// owner's to take, and returns its tag.
    #[inline(always)]
    pub fn add_transfers(
        &mut self,
        pending: &mut Pending<'_>,
        clock: &mut Stamp,
        period: &PsbPeriod,
        functions: &MetFunctions,
    ) -> Option<Tag> {
        self.reserve(functions.limit(), pending.transfers.len());
        let has_cycles = period.last_stamp().cycles != clock.cycles;
        loop {
            let trapped = if has_cycles {
                self.add_until_trap::<true>(pending, clock, period.stamps())
            } else {
                self.add_until_trap::<false>(pending, clock, period.stamps())
            }?;
            let function = functions[trapped.function()];
            match trapped.depth_change() {
                1 => self.call(function, true, clock.time),
                0 if self.is_in_first_frame() => return Some(trapped),
                0 => self.tail(function, trapped.tail_call(), true, clock.time),
                _ => self.back(clock.time),
            }
        }
    }

    /// Returns the tag of the first transfer that a trap catches. The instructions and the time before it are counted.
    #[inline(always)]
    fn add_until_trap<const HAS_CYCLES: bool>(
        &mut self,
        pending: &mut Pending<'_>,
        clock: &mut Stamp,
        stamps: Stamps<'_>,
    ) -> Option<Tag> {
        // Local copies stay in registers.
        let Pending { mut transfers, mut retired } = pending.clone();
        let rows = &mut self.rows[..];
        let cold_rows = &mut self.cold_rows[..rows.len()];
        let frames = &mut self.frames[..];
        let mut top = self.top;
        let mut time = Tsc::bits(clock.time);
        let mut cycles = clock.cycles;
        // While transfers are added, `elapsed` keeps step with the time.
        let time_at_zero = time.wrapping_sub(self.elapsed);
        let trapped = loop {
            let Some(&Transfer { instructions, ordinal, tag }) = transfers.next() else { break None };
            let [below, frame, above] = frames[top - 1..].first_chunk_mut().expect("room has been reserved");
            let now = stamps.at(ordinal);
            let row = &mut rows[frame.row.index()];
            row.instructions += instructions - retired;
            retired = instructions;
            row.ticks = row.ticks.wrapping_add(Tsc::bits(now.time).wrapping_sub(time));
            time = Tsc::bits(now.time);
            let elapsed = time.wrapping_sub(time_at_zero);
            row.total = elapsed.wrapping_sub(frame.lag);
            // The return from a tail call ends the frame below too. Otherwise this does no harm.
            rows[below.row.index()].total = elapsed.wrapping_sub(below.lag);
            if HAS_CYCLES {
                let sum = &mut cold_rows[frame.row.index()].cycles;
                *sum = sum.wrapping_add(now.cycles.wrapping_sub(cycles));
                cycles = now.cycles;
            }

            let callee = &mut rows[tag.function().index()];
            if tag.is_caught_by(frame.trap.or(callee.trap)) {
                break Some(tag);
            }
            callee.calls = callee.calls.wrapping_add(tag.counts_as_call().into());
            // The frame is always written, and kept only if the top then rises to it.
            *above = Frame::entered_by(tag, elapsed.wrapping_sub(callee.total));
            top = top.wrapping_add_signed(select(tag.is_return(), -1 - frame.tails as isize, 1));
        };
        *pending = Pending { transfers, retired };
        *clock = Stamp { time: Tsc::new(time), cycles };
        self.top = top;
        self.elapsed = time.wrapping_sub(time_at_zero);
        trapped
    }
}
