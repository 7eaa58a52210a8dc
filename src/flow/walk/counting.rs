//! Counts the blocks that the walker runs, for the selected threads and time only.

use super::Walk;
use crate::flow::blocks::{BlockId, Blocks, Times};
use crate::flow::sink::Sink;
use crate::units::Tsc;

impl Walk {
    /// Whether the instructions that run now are to be counted.
    #[inline]
    pub(in crate::flow) fn is_counting<S: Sink>(&self, blocks: &Blocks) -> bool {
        S::REPORTS && blocks.counts.is_some() && self.is_wanted(self.running.index(), self.reader.stamp().time)
    }

    /// Counts the first `length` bytes of `id`, which are so many `instructions`.
    #[inline]
    pub(super) fn count_executed<S: Sink>(
        &self,
        id: BlockId,
        length: usize,
        instructions: u8,
        time: Option<Tsc>,
        blocks: &mut Blocks,
    ) {
        let is_whole = instructions == blocks[id].instructions;
        match blocks.counts.as_mut().filter(|_| S::REPORTS && self.is_wanted(self.running.index(), time)) {
            Some(counts) if is_whole => counts.add(id, Times { ran: 1, taken: 0 }),
            Some(counts) => counts.add_part(id, length, instructions),
            None => {}
        }
    }

    /// The conditional branch that ends `id` was taken.
    #[inline]
    pub(super) fn count_taken<S: Sink>(&self, id: BlockId, blocks: &mut Blocks) {
        if self.is_counting::<S>(blocks)
            && let Some(counts) = &mut blocks.counts
        {
            counts.add(id, Times { ran: 0, taken: 1 });
        }
    }
}
