//! The fast path: takes several branches at once, by looking up what the walker would do.
//!
//! Its hot loop indexes tables unchecked. That is sound because a [`Table`] never leaves this folder, and stays with
//! the [`Steps`] that made it: both are private to one [`FastPath`]. All else that the loop relies on, it asserts.

mod hot_loop;
mod return_tables;
mod steps;
mod tips;

use super::blocks::Blocks;
use super::sink::{Discard, Sink, Transfer};
use super::walk::{MAX_OPEN_CALLS, Walk};
use crate::pt::scan::{Cursor, Engine};
use return_tables::ReturnTables;
use steps::{Steps, Table};
use tips::ResolvedTips;

/// The sink gets the transfers once there are this many.
const BATCH: usize = 256;
/// One step in this many is counted, to find the hot ones. It is prime, so that all steps of a loop get counted.
const SAMPLE_PERIOD: usize = 251;
/// A batch is checked for being full only when the hot loop stops, which it does at least for each sample.
const MAX_BATCH: usize = BATCH + SAMPLE_PERIOD;

#[derive(Debug)]
pub(super) struct FastPath {
    steps: Steps,
    tips: ResolvedTips,
    returns: ReturnTables,
    transfers: Box<[Transfer; MAX_BATCH]>,
    /// How many steps to take before the next one that is counted.
    until_sample: usize,
}

impl Default for FastPath {
    fn default() -> FastPath {
        FastPath {
            steps: Steps::default(),
            tips: ResolvedTips::default(),
            returns: ReturnTables::default(),
            transfers: Box::new([Transfer::default(); MAX_BATCH]),
            until_sample: SAMPLE_PERIOD,
        }
    }
}

/// Where the hot loop has got to.
#[derive(Clone, Copy)]
struct Progress {
    cursor: Cursor,
    table: Table,
    /// Since the last transfer that the sink has got.
    instructions: u64,
    /// How many are in the batch.
    transfers: usize,
}

impl FastPath {
    /// Whether it should be replaced by a new one, to bound memory.
    pub fn is_full(&self) -> bool {
        self.steps.is_full()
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
    fn advance(&mut self, walk: &mut Walk, engine: Engine, blocks: &mut Blocks, sink: &mut impl Sink) -> bool {
        engine.with_features(
            #[inline(always)]
            || self.run(walk, engine, blocks, sink),
        );
        walk.step(blocks, sink)
    }

    #[inline(always)]
    fn run(&mut self, walk: &mut Walk, engine: Engine, blocks: &mut Blocks, sink: &mut impl Sink) {
        let Some(start) = walk.next_block() else { return };
        if self.steps.is_exhausted() || walk.reader().is_at_window_edge() {
            return;
        }
        self.tips.update(walk, &mut self.steps, blocks);
        self.returns.copy_from(walk.returns(), &mut self.steps, blocks);

        let period = walk.reader().period();
        let table = self.steps.head(start, blocks).table;
        let mut progress = Progress { cursor: walk.reader().cursor(), table, instructions: 0, transfers: 0 };
        let mut goes_on = true;
        while goes_on && self.returns.depth + MAX_BATCH < MAX_OPEN_CALLS {
            self.returns.reserve(MAX_BATCH);
            while goes_on && progress.transfers < BATCH {
                let index = engine.with_features(
                    #[inline(always)]
                    || self.take_steps(period.tnt_bytes(), &mut progress),
                );
                goes_on = self.sample_or_fill(progress.table, index, blocks);
            }
            let transfers = &self.transfers[..progress.transfers];
            sink.transfers(transfers, period);
            progress.instructions -= transfers.last().map_or(0, |transfer| transfer.instructions);
            progress.transfers = 0;
        }
        // As with the walker, the sink's clock moves only when something has run.
        if progress.instructions != 0 {
            sink.retire(progress.instructions, period.stamp(progress.cursor.ordinal()));
        }

        self.returns.copy_to(walk.returns(), &self.steps);
        walk.skip_to(self.steps.owner(progress.table), progress.cursor);
    }

    /// Counts or works out the step at `index`, if that is why the hot loop stopped there.
    /// False if it needs the walker.
    #[inline(never)]
    fn sample_or_fill(&mut self, table: Table, index: usize, blocks: &mut Blocks) -> bool {
        if self.until_sample == 0 {
            self.until_sample = SAMPLE_PERIOD;
        } else if self.steps.all()[index].is_filled() {
            return false;
        }
        self.steps.count(table, index, SAMPLE_PERIOD as u16, blocks);
        !self.steps.is_exhausted()
    }
}
