//! The loop that takes steps.
//!
//! Whether a step calls, returns or stays is as good as random, so the loop never branches on it.
//! Bounds checks would double its instructions, so it checks before it starts that none can fail.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::hint::{cold_path, select_unpredictable as select};

use super::FastPath;
use super::return_tables::{PushedBy, Slot};
use super::steps::Table;
use crate::flow::sink::Transfer;
use crate::flow::tag::Destination;
use crate::pt::scan::{Cursor, PsbPeriod};

impl FastPath {
    /// Takes steps until one is to be sampled or cannot be taken here, and returns its index.
    /// If it `COUNTS`, each step also adds one to its place in `taken`. With `SITES`, the batch gets the steps' paths.
    #[inline(always)]
    pub(super) fn take_steps<const COUNTS: bool, const SITES: bool>(&mut self, period: &PsbPeriod) -> usize {
        let tnt_bytes = period.tnt_bytes();
        let Cursor { mut bit, item } = self.cursor;
        let mut left = self.until_sample;
        let mut instructions = self.batch.instructions;
        let tips = self.tips.starting_at(item);
        let slots = &mut self.returns.slots[..];
        assert!(self.table != Table::NONE);
        assert!(tips.last().is_some_and(|last| last.head.table == Table::NONE));
        assert!(bit.max(self.tips.max_horizon()) as usize / 8 + 8 <= tnt_bytes.len());
        assert!(slots[0].table == Table::NONE && self.returns.depth + left < slots.len());
        assert!(self.batch.length + left <= self.batch.transfers.len());
        assert!(!COUNTS || self.taken.len() == self.steps.all().len());
        assert!(!SITES || self.steps.sites.paths.len() == self.steps.all().len());

        let steps = self.steps.all().as_ptr();
        let (paths, batch_paths) = (self.steps.sites.paths.as_ptr(), self.batch.paths.as_mut_ptr());
        let taken = self.taken.as_mut_ptr();
        let bottom = slots.as_mut_ptr();
        let batch = self.batch.transfers.as_mut_ptr();
        // SAFETY: no reference to a slot is held across a write, and every pointer stays in its array.
        // - `self.table` is never `NONE`. It comes from a step, a TIP or a slot, and so from `self.steps`, which holds it.
        //   `taken` and `paths` are as long, and `batch_paths` is as long as `batch`.
        // - `tip` passes only TIPs that have a table, and the last has none.
        // - `bit` only ever moves to below a TIP's horizon, and eight bytes can be read from the greatest of those.
        // - `top` falls by one only from a slot that has a table, and the bottom has none.
        // - `top` and `transfer` rise by at most one in a step, and have room for all the steps that are `left`.
        unsafe {
            let mut tip = tips.as_ptr();
            let mut top = bottom.add(self.returns.depth);
            let mut transfer = batch.add(self.batch.length);
            let window_at = |bit: u32| {
                u64::from_be(tnt_bytes.as_ptr().add(bit as usize / 8).cast::<u64>().read_unaligned()) << (bit & 7)
            };
            let mut step = steps.add(self.table.index(window_at(bit)));
            while left != 0 {
                // Loading from the position before the step keeps the load off the critical path.
                let window = window_at(bit);
                let mut tag = (*step).tag;
                let mut used = u32::from((*step).tnt_count);
                let takes_tip = tag.takes_tip();
                let next = select(tag.is_return(), (*top).table, select(takes_tip, (*tip).head.table, (*step).next));
                tag = tag.leading_to(select(takes_tip, (*tip).head.destination, Destination::NONE));
                let mut next_tip = tip.add(usize::from(takes_tip));

                if next == Table::NONE {
                    break;
                }
                // The horizon is the first TNT position that cannot be reached without the next item.
                if bit + used >= (*tip).horizon {
                    cold_path();
                    // The step wants a TNT bit from beyond the next item. That is fine only for a return that is not
                    // compressed: it has a TIP in place of its bit, and the TIP must agree with the stack.
                    let lacks_only_return_bit = tag.is_return() && bit + used == (*tip).horizon;
                    if !lacks_only_return_bit
                        || (*tip).head.table == Table::NONE
                        || self.steps.owner((*tip).head.table) != self.steps.owner(next)
                    {
                        break;
                    }
                    used -= 1;
                    next_tip = tip.add(1);
                } else if tag.is_return_not_taken(window >> 1 << used) {
                    // The last bit used is the return's own, and a compressed return is always taken.
                    break;
                }
                if tag.jumps_out_of_function() {
                    cold_path();
                    // A jump into the middle of another function ends the run.
                    if !tag.leads_to_entry() {
                        break;
                    }
                    tag = tag.into_tail((*tip).head.destination);
                }

                left -= 1;
                if COUNTS {
                    *taken.add(step.offset_from_unsigned(steps)) += 1;
                }
                let mut is_kept = tag.is_transfer();
                if SITES {
                    let path = *paths.add(step.offset_from_unsigned(steps));
                    *batch_paths.add(transfer.offset_from_unsigned(batch)) = path;
                    is_kept |= !path.is_empty();
                }
                instructions += u64::from((*step).instructions);
                let back = (*step).back;
                _mm_prefetch(steps.add(back.first()).cast(), _MM_HINT_T0);
                step = steps.add(next.index(window << used));
                bit += used;
                tip = next_tip;
                // The loop has no register to spare for the table, and a volatile write keeps it out of one.
                (&raw mut self.table).write_volatile(next);
                // The slot and the transfer are always written, and kept only if their pointers then move on.
                *top.add(1) = Slot { table: back, pushed_by: PushedBy::HotLoop };
                top = top.offset(tag.depth_change());
                *transfer = Transfer { instructions, ordinal: bit + (*tip).item, tag };
                transfer = transfer.add(usize::from(is_kept));
            }
            self.until_sample = left;
            self.returns.depth = top.offset_from_unsigned(bottom);
            self.batch.length = transfer.offset_from_unsigned(batch);
            self.batch.instructions = instructions;
            self.cursor = Cursor { bit, item: (*tip).item };
            step.offset_from_unsigned(steps)
        }
    }
}
