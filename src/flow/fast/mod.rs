//! The fast path: takes several branches at once, by looking up what the walker would do.
//!
//! Whether a step calls, returns or stays is as good as random, so the loop never branches on it.
//! Bounds checks would double its instructions, so it keeps its indices valid by construction.
#![allow(unsafe_code)]

pub(super) mod steps;

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::hint::{cold_path, select_unpredictable as select};

use crate::flow::blocks::Blocks;
use crate::flow::fast::steps::{Head, Steps, Table};
use crate::flow::sink::{Sink, Transfer};
use crate::flow::tag::{Destination, Tag};
use crate::flow::walk::return_stack::Kind;
use crate::flow::walk::{MAX_OPEN_CALLS, State, Walk};
use crate::pt::scan::{Cursor, Engine};

/// How many turns are gathered before the sink gets them.
const BATCH: usize = 256;
/// One step in this many is counted as hot, which is far cheaper than counting each. It is prime, to visit all of a loop.
const SAMPLE_PERIOD: usize = 251;

/// An entry of the evidence, with its address looked up.
#[derive(Clone, Copy, Debug)]
struct ResolvedTip {
    /// None for an event, or where there is no code.
    head: Head,
    horizon: u32,
    item: u32,
}

#[derive(Debug)]
pub(in crate::flow) struct FastPath {
    pub steps: Steps,
    /// By entry, from the cursor up to the next event.
    tips: Vec<ResolvedTip>,
    transfers: Box<[Transfer; BATCH + SAMPLE_PERIOD]>,
    /// How many steps are left of the leg.
    left: usize,
}

impl Default for FastPath {
    fn default() -> FastPath {
        FastPath {
            steps: Steps::default(),
            tips: Vec::new(),
            transfers: Box::new([Transfer::default(); BATCH + SAMPLE_PERIOD]),
            left: SAMPLE_PERIOD,
        }
    }
}

/// Where a sprint has got to.
#[derive(Clone, Copy)]
struct Progress {
    cursor: Cursor,
    table: Table,
    /// Since the first turn of the batch began.
    instructions: u64,
    transfers: usize,
}

impl FastPath {
    /// Advances `walk` for as long as nothing rare happens.
    #[inline(always)]
    pub fn run(&mut self, engine: Engine, walk: &mut Walk, blocks: &mut Blocks, sink: &mut impl Sink) {
        let State::At(start) = walk.state else { return };
        if self.steps.is_exhausted() || walk.is_at_window_edge {
            return;
        }
        if walk.cursor.item >= walk.resolved {
            self.resolve_tips(walk, blocks);
        }
        let table = self.steps.head(start, blocks).table;
        let (mut progress, mut goes_on) =
            (Progress { cursor: walk.cursor, table, instructions: 0, transfers: 0 }, true);
        while goes_on && walk.returns.depth + BATCH + SAMPLE_PERIOD < MAX_OPEN_CALLS {
            walk.returns.reserve(BATCH + SAMPLE_PERIOD);
            while goes_on && progress.transfers < BATCH {
                let index = engine.with_features(
                    #[inline(always)]
                    || self.take_steps(walk, &mut progress),
                );
                goes_on = self.clear_way(index, progress.table, walk, blocks);
            }
            let transfers = &self.transfers[..std::mem::take(&mut progress.transfers)];
            progress.instructions -= transfers.last().map_or(0, |transfer| transfer.instructions);
            sink.transfers(transfers, &walk.period);
        }
        sink.retire(progress.instructions, walk.period.stamp(progress.cursor.ordinal()));
        if let Some(tip) = walk.period.items()[walk.cursor.item as usize..progress.cursor.item as usize].last()
            && let Some(address) = tip.tip()
        {
            walk.here.address = address;
        }
        (walk.cursor, walk.state) = (progress.cursor, State::At(self.steps.owner(progress.table)));
        let calls = walk.returns.slots[..=walk.returns.depth].iter_mut().rev();
        for call in calls.take_while(|call| call.kind == Kind::Fresh) {
            (call.kind, call.block) = (Kind::Near, self.steps.owner(call.table));
        }
    }

    /// Does what the step at `index` waits for. False if that is the walker.
    #[inline(never)]
    fn clear_way(&mut self, index: usize, table: Table, walk: &mut Walk, blocks: &mut Blocks) -> bool {
        let (step, top) = (self.steps.all()[index], &mut walk.returns.slots[walk.returns.depth]);
        if self.left == 0 || !step.is_filled() {
            self.left = if self.left == 0 { SAMPLE_PERIOD } else { self.left };
            self.steps.count(table, index, SAMPLE_PERIOD as u16, blocks);
        } else if step.tag.is_return() && (top.kind, top.table) == (Kind::Near, Table::NONE) {
            top.table = self.steps.head(top.block, blocks).table;
        } else {
            return false;
        }
        !self.steps.is_exhausted()
    }

    /// Done ahead of the steps, these look-ups wait for memory all at once instead of in turn.
    #[inline(always)]
    fn resolve_tips(&mut self, walk: &mut Walk, blocks: &mut Blocks) {
        let none = ResolvedTip { head: Head::NONE, horizon: 0, item: 0 };
        let (view, here, items) = (walk.view(), walk.here, walk.period.items());
        self.tips.resize(self.tips.len().max(items.len()), none);
        let mut resolved = walk.cursor.item;
        for (item, tip) in items.iter().zip(&mut self.tips).skip(resolved as usize) {
            (*tip, resolved) = (ResolvedTip { horizon: item.horizon, item: resolved, ..none }, resolved + 1);
            let Some(address) = item.tip() else { break };
            let Some(block) = blocks.find(here.moved_to(address), view) else { break };
            tip.head = self.steps.head(block, blocks);
        }
        walk.resolved = resolved;
    }

    /// The hot loop. Returns the index of the step that it cannot take, or at which the leg ends.
    #[inline(always)]
    fn take_steps(&mut self, walk: &mut Walk, progress: &mut Progress) -> usize {
        let Progress { cursor: Cursor { mut bit, item }, mut table, mut instructions, transfers } = *progress;
        let (tnt_bits, steps) = (walk.period.tnt_bytes(), self.steps.all().as_ptr());
        let (tips, returns) = (self.tips.as_ptr(), walk.returns.slots.as_mut_ptr());
        let (log, mut left) = (self.transfers.as_mut_ptr(), self.left);
        // SAFETY: every pointer stays within its array, and no reference to those is held across a write.
        // - `table` is one of `self.steps`, and is never none.
        // - `tip` starts at a resolved entry, and passes none whose head is none, as that of the last is.
        // - `bit` stays below the target's horizon, so within the results, which have room to read past them.
        // - `top` cannot pop the bottom, whose table is none. Each call is a turn, and has room reserved for it.
        // - `transfer` starts within the batch, and the log has room for a leg beyond that.
        unsafe {
            let (mut tip, mut top) = (tips.add(item as usize), returns.add(walk.returns.depth));
            let mut transfer = log.add(transfers);
            let window_at = |bit: u32| {
                u64::from_be(tnt_bits.as_ptr().add(bit as usize / 8).cast::<u64>().read_unaligned()) << (bit & 7)
            };
            let mut window = window_at(bit);
            while left != 0 {
                let step = steps.add(table.index(window));
                let (mut tag, mut used) = ((*step).tag, u32::from((*step).tnt_count));
                let takes_tip = tag.takes_tip();
                let next = select(tag.is_return(), (*top).table, select(takes_tip, (*tip).head.table, (*step).next));
                tag = tag.leading_to(select(takes_tip, (*tip).head.destination, Destination::NONE));

                if next == Table::NONE {
                    break;
                }
                if bit + used >= (*tip).horizon {
                    cold_path();
                    // A return is not compressed if the next target comes before any result that is left.
                    let is_return = tag.is_return() && bit + used == (*tip).horizon;
                    if !is_return
                        || (*tip).head.table == Table::NONE
                        || self.steps.owner((*tip).head.table) != self.steps.owner(next)
                    {
                        break;
                    }
                    (used, tag) = (used - 1, tag.taking_tip());
                } else if tag.is_return_not_taken(window.rotate_left(used)) {
                    break;
                }
                if tag.jumps_to_other_function() {
                    cold_path();
                    // An indirect jump into the middle of another function ends the run.
                    if !tag.leads_to_entry() {
                        break;
                    }
                    tag = Tag::tail((*tip).head.destination).taking_tip();
                }

                left -= 1;
                ((*top.add(1)).table, (*top.add(1)).kind) = ((*step).back, Kind::Fresh);
                _mm_prefetch(steps.add((*step).back.first()).cast(), _MM_HINT_T0);
                top = top.offset(tag.depth_change());
                tip = tip.add(usize::from(tag.takes_tip()));
                // Loading from the position before the step keeps the load off the critical path.
                (window, bit, table) = (window_at(bit) << used, bit + used, next);
                instructions += u64::from((*step).instructions);
                *transfer = Transfer { instructions, ordinal: bit + (*tip).item, tag };
                transfer = transfer.add(usize::from(tag.is_transfer()));
            }
            self.left = left;
            walk.returns.depth = top.offset_from_unsigned(returns);
            let transfers = transfer.offset_from_unsigned(log);
            *progress = Progress { cursor: Cursor { bit, item: (*tip).item }, table, instructions, transfers };
            table.index(window)
        }
    }
}
