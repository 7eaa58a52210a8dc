//! The fast path: takes several branches at once, by looking up what the walker would do.
//!
//! Its hot loop indexes tables unchecked. That is sound because a [`Table`] never leaves this folder, and stays with
//! the [`Steps`] that made it: both are private to one [`FastPath`]. All else that the loop relies on, it asserts.

mod batch;
mod hot_loop;
mod return_tables;
mod sites;
mod steps;
mod tips;

use batch::Batch;
use return_tables::ReturnTables;
use rustc_hash::FxHashSet;
use sites::Path;
use steps::{Steps, Table};
use tips::ResolvedTips;

use super::blocks::{BlockCounts, BlockId, Blocks};
use super::sink::{Discard, Sink};
use super::walk::{MAX_OPEN_CALLS, Walk};
use crate::pt::scan::{Cursor, Engine, PsbPeriod};

/// One step in this many is sampled, to find the hot ones. It is prime, so that all steps of a loop get sampled.
/// The hot loop stops for each sample, so this also bounds what it can add to a stack or a batch.
const SAMPLE_PERIOD: usize = 251;

#[derive(Debug, Default)]
pub(super) struct FastPath {
    steps: Steps,
    batch: Batch,
    tips: ResolvedTips,
    returns: ReturnTables,
    cursor: Cursor,
    /// That of the next step.
    table: Table,
    /// How many steps to take before the next one that is sampled.
    until_sample: usize,
    /// How often each step has been taken while counting.
    taken: Vec<u64>,
}

impl FastPath {
    /// Whether it should be replaced by a new one, to bound memory.
    pub fn is_full(&self) -> bool {
        self.steps.is_full()
    }

    /// Moves the counts of its steps to those of their blocks.
    pub fn expand_counts(&mut self, blocks: &mut Blocks, counts: &mut BlockCounts) {
        self.steps.expand(&std::mem::take(&mut self.taken), blocks, counts);
    }

    /// Forgets the steps through the functions that hold the `outdated` blocks. Their counts must have been expanded.
    pub fn forget_functions_of(&mut self, outdated: &[BlockId], blocks: &Blocks) {
        let functions: FxHashSet<_> = outdated.iter().map(|&id| blocks[id].place.function).collect();
        self.steps.forget(|owner| functions.contains(&blocks[owner].place.function));
    }

    /// Takes `walk` to its end. `blocks` must be those of all earlier calls.
    pub fn finish(&mut self, mut walk: Walk, engine: Engine, blocks: &mut Blocks, sink: &mut impl Sink) {
        walk.try_out(|trial| {
            self.tips.begin_walk();
            while self.advance(trial, engine, blocks, &mut Discard) {}
        });
        self.tips.begin_walk();
        while walk.is_replaying() && self.advance(&mut walk, engine, blocks, &mut Discard) {}
        while self.advance(&mut walk, engine, blocks, sink) {}
    }

    /// Goes as far as the tables reach, and has the walker take what stopped them. False once the piece is done.
    fn advance<S: Sink>(&mut self, walk: &mut Walk, engine: Engine, blocks: &mut Blocks, sink: &mut S) -> bool {
        if self.take_over(walk, blocks) {
            let counts = walk.is_counting::<S>(blocks);
            let follows_lines = blocks.functions().follows_lines;
            let period = walk.reader().period();
            let mut goes_on = true;
            while goes_on {
                let index = self.run(period, engine, counts, follows_lines);
                goes_on = self.sample_or_fill(index, blocks) && self.make_room();
                if !goes_on || self.batch.room() <= SAMPLE_PERIOD {
                    engine.with_features(
                        #[inline(always)]
                        || match follows_lines {
                            true => self.batch.tell_sites(&self.steps.sites, period, blocks.functions(), sink),
                            false => sink.transfers(self.batch.take_transfers(), period, blocks.functions()),
                        },
                    );
                }
            }
            // As with the walker, the sink's clock moves only when something has run.
            if let instructions @ 1.. = self.batch.take_rest() {
                sink.retire(instructions, period.stamp(self.cursor.ordinal()));
            }
            self.hand_over(walk);
        }
        walk.step(blocks, sink)
    }

    /// Prepares to go on from where `walk` is. False if the walker must.
    #[inline]
    fn take_over(&mut self, walk: &mut Walk, blocks: &mut Blocks) -> bool {
        let Some(start) = walk.next_block() else { return false };
        if self.steps.is_exhausted() || walk.reader().is_at_window_edge() {
            return false;
        }
        self.tips.update(walk, &mut self.steps, blocks);
        self.returns.copy_from(walk.returns(), &mut self.steps, blocks);
        self.table = self.steps.head(start, blocks).table;
        self.cursor = walk.reader().cursor();
        if !self.make_room() {
            self.hand_over(walk);
            return false;
        }
        true
    }

    #[inline]
    fn hand_over(&mut self, walk: &mut Walk) {
        self.returns.copy_to(walk.returns(), &self.steps);
        walk.skip_to(self.steps.owner(self.table), self.cursor);
    }

    /// Makes room for the calls up to the next sample. False if they could end the run, which is the walker's to do.
    #[inline]
    fn make_room(&mut self) -> bool {
        self.returns.reserve(SAMPLE_PERIOD);
        self.returns.depth + SAMPLE_PERIOD < MAX_OPEN_CALLS
    }

    /// Runs the hot loop, and returns the index of the step before which it has stopped.
    #[inline]
    fn run(&mut self, period: &PsbPeriod, engine: Engine, counts: bool, follows_lines: bool) -> usize {
        if counts {
            self.taken.resize(self.steps.all().len(), 0);
        }
        if follows_lines {
            let steps = self.steps.all().len();
            self.steps.sites.paths.resize(steps, Path::default());
        }
        match (counts, follows_lines) {
            (false, false) => self.run_as::<false, false>(period, engine),
            (true, false) => self.run_as::<true, false>(period, engine),
            (false, true) => self.run_as::<false, true>(period, engine),
            (true, true) => self.run_as::<true, true>(period, engine),
        }
    }

    #[inline]
    fn run_as<const COUNTS: bool, const SITES: bool>(&mut self, period: &PsbPeriod, engine: Engine) -> usize {
        engine.with_features(
            #[inline(always)]
            || self.take_steps::<COUNTS, SITES>(period),
        )
    }

    /// Samples or works out the step at `index`, if that is why the hot loop stopped there.
    /// False if it needs the walker.
    #[inline(never)]
    fn sample_or_fill(&mut self, index: usize, blocks: &mut Blocks) -> bool {
        if self.until_sample == 0 {
            self.until_sample = SAMPLE_PERIOD;
        } else if self.steps.all()[index].is_filled() {
            return false;
        }
        self.steps.sample(self.table, index, SAMPLE_PERIOD as u16, blocks);
        !self.steps.is_exhausted()
    }
}
