//! The fast path: takes several branches at once, by looking up what the walker would do.
//!
//! Whether a step calls, returns or stays is as good as random, so the loop never branches on it.
//! Bounds checks would double its instructions, so it keeps its indices valid by construction.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::hint::{cold_path, select_unpredictable as select};

use super::blocks::Blocks;
use super::returns::Kind;
use super::sink::{Sink, Turn};
use super::steps::{Head, Step, Steps, Table};
use super::walk::{MAX_OPEN_CALLS, State, Walk};
use crate::pt::scan::{Cursor, Engine};

/// How many turns are gathered before the sink gets them.
const BATCH: usize = 256;
/// One step in this many is counted as hot, which is far cheaper than counting each. It is prime, to visit all of a loop.
const LEG: usize = 251;

/// An entry of the evidence, with its address looked up.
#[derive(Clone, Copy, Debug)]
struct Target {
    /// None for an event, or where there is no code.
    head: Head,
    horizon: u32,
    entry: u32,
}

#[derive(Debug)]
pub(super) struct Sprinter {
    pub steps: Steps,
    /// By entry, from the cursor up to the next event.
    targets: Vec<Target>,
    turns: Box<[Turn; BATCH + LEG]>,
    /// How many steps are left of the leg.
    left: usize,
}

impl Default for Sprinter {
    fn default() -> Sprinter {
        Sprinter {
            steps: Steps::default(),
            targets: Vec::new(),
            turns: Box::new([Turn::default(); BATCH + LEG]),
            left: LEG,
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
    turns: usize,
}

impl Sprinter {
    /// Advances `walk` for as long as nothing rare happens.
    #[inline(always)]
    pub fn run(&mut self, engine: Engine, walk: &mut Walk, blocks: &mut Blocks, sink: &mut impl Sink) {
        let State::At(start) = walk.state else { return };
        if self.steps.is_exhausted() || walk.is_at_window_edge {
            return;
        }
        if walk.cursor.entry >= walk.resolved {
            self.resolve_targets(walk, blocks);
        }
        let table = self.steps.head(start, blocks).table;
        let (mut progress, mut goes_on) = (Progress { cursor: walk.cursor, table, instructions: 0, turns: 0 }, true);
        while goes_on && walk.returns.depth + BATCH + LEG < MAX_OPEN_CALLS {
            walk.returns.reserve(BATCH + LEG);
            while goes_on && progress.turns < BATCH {
                let index = engine.with_features(
                    #[inline(always)]
                    || self.sprint(walk, &mut progress),
                );
                goes_on = self.clear_way(index, progress.table, walk, blocks);
            }
            let turns = &self.turns[..std::mem::take(&mut progress.turns)];
            progress.instructions -= turns.last().map_or(0, |turn| turn.instructions);
            sink.turns(turns, &walk.evidence);
        }
        sink.retire(progress.instructions, walk.evidence.stamp(progress.cursor.ordinal()));
        (walk.cursor, walk.state) = (progress.cursor, State::At(self.steps.owner(progress.table)));
        let calls = walk.returns.slots[..=walk.returns.depth].iter_mut().rev();
        for call in calls.take_while(|call| call.kind == Kind::Fresh) {
            (call.kind, call.block) = (Kind::Near, self.steps.owner(call.table));
        }
    }

    /// Does what the step at `index` waits for. False if that is the walker.
    #[inline(never)]
    fn clear_way(&mut self, index: usize, table: Table, walk: &mut Walk, blocks: &mut Blocks) -> bool {
        let (step, top) = (self.steps.steps[index], &mut walk.returns.slots[walk.returns.depth]);
        if self.left == 0 || step.countdown == 0 {
            self.left = if self.left == 0 { LEG } else { self.left };
            self.steps.count(table, index, LEG as u16, blocks);
        } else if step.tag & Turn::RETURNS != 0 && (top.kind, top.table) == (Kind::Near, Table::NONE) {
            top.table = self.steps.head(top.block, blocks).table;
        } else {
            return false;
        }
        !self.steps.is_exhausted()
    }

    /// Done ahead of the steps, these look-ups wait for memory all at once instead of in turn.
    #[inline(always)]
    fn resolve_targets(&mut self, walk: &mut Walk, blocks: &mut Blocks) {
        let none = Target { head: Head::NONE, horizon: 0, entry: 0 };
        let (view, here, entries) = (walk.view(), walk.here, walk.evidence.entries());
        self.targets.resize(self.targets.len().max(entries.len()), none);
        let mut resolved = walk.cursor.entry;
        for (entry, target) in entries.iter().zip(&mut self.targets).skip(resolved as usize) {
            (*target, resolved) = (Target { horizon: entry.horizon, entry: resolved, ..none }, resolved + 1);
            let Some(address) = entry.target() else { break };
            let Some(block) = blocks.find(here.moved_to(address), view) else { break };
            target.head = self.steps.head(block, blocks);
        }
        walk.resolved = resolved;
    }

    /// The hot loop. Returns the index of the step that it cannot take, or at which the leg ends.
    #[inline(always)]
    fn sprint(&mut self, walk: &mut Walk, progress: &mut Progress) -> usize {
        let Progress { cursor: Cursor { mut bit, entry }, mut table, mut instructions, turns } = *progress;
        let (results, steps) = (walk.evidence.results(), self.steps.steps.as_ptr());
        let (targets, returns) = (self.targets.as_ptr(), walk.returns.slots.as_mut_ptr());
        let (log, mut left) = (self.turns.as_mut_ptr(), self.left);
        // SAFETY: every pointer stays within its array, and no reference to those is held across a write.
        // - `table` is one of `self.steps`, and is never none.
        // - `target` starts at a resolved entry, and passes none whose head is none, as that of the last is.
        // - `bit` stays below the target's horizon, so within the results, which have room to read past them.
        // - `top` cannot pop the bottom, whose table is none. Each call is a turn, and has room reserved for it.
        // - `turn` starts within the batch, and the log has room for a leg beyond that.
        unsafe {
            let (mut target, mut top) = (targets.add(entry as usize), returns.add(walk.returns.depth));
            let mut turn = log.add(turns);
            let window_at = |bit: u32| {
                u64::from_be(results.as_ptr().add(bit as usize / 8).cast::<u64>().read_unaligned()) << (bit & 7)
            };
            let mut window = window_at(bit);
            while left != 0 {
                let step = steps.add(table.index(window));
                let (mut tag, mut used) = ((*step).tag, u32::from((*step).results));
                let takes_target = tag & Step::TAKES_TARGET != 0;
                let next = select(
                    tag & Turn::RETURNS != 0,
                    (*top).table,
                    select(takes_target, (*target).head.table, (*step).next),
                );
                tag ^= select(takes_target, (*target).head.tag, 0);

                if next == Table::NONE {
                    break;
                }
                if bit + used >= (*target).horizon {
                    cold_path();
                    // A return is not compressed if the next target comes before any result that is left.
                    let is_return = tag & Turn::RETURNS != 0 && bit + used == (*target).horizon;
                    if !is_return
                        || (*target).head.table == Table::NONE
                        || self.steps.owner((*target).head.table) != self.steps.owner(next)
                    {
                        break;
                    }
                    (used, tag) = (used - 1, tag | Step::TAKES_TARGET);
                } else if tag & !((window.rotate_left(used) as u32) << 31) & Turn::RETURNS != 0 {
                    break;
                }
                if tag & (Step::JUMPS | Turn::FUNCTION) > Step::JUMPS {
                    cold_path();
                    // An indirect jump into the middle of another function ends the run.
                    if tag & Turn::ENTERS == 0 {
                        break;
                    }
                    tag = (*target).head.tag | Step::IS_TURN | Step::TAKES_TARGET;
                }

                left -= 1;
                ((*top.add(1)).table, (*top.add(1)).kind) = ((*step).back, Kind::Fresh);
                _mm_prefetch(steps.add((*step).back.first()).cast(), _MM_HINT_T0);
                top = top.offset(Turn::depth_change(tag));
                target = target.add(usize::from(tag & Step::TAKES_TARGET != 0));
                // Loading from the position before the step keeps the load off the critical path.
                (window, bit, table) = (window_at(bit) << used, bit + used, next);
                instructions += u64::from((*step).instructions);
                *turn = Turn { instructions, ordinal: bit + (*target).entry, tag };
                turn = turn.add(usize::from(tag & Step::IS_TURN != 0));
            }
            self.left = left;
            walk.returns.depth = top.offset_from_unsigned(returns);
            let turns = turn.offset_from_unsigned(log);
            *progress = Progress { cursor: Cursor { bit, entry: (*target).entry }, table, instructions, turns };
            table.index(window)
        }
    }
}
