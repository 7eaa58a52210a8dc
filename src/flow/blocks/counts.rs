//! How often each block has run.

use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use super::id::BlockId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Times {
    pub ran: u64,
    /// How often the conditional branch at the end was taken.
    pub taken: u64,
}

impl AddAssign for Times {
    #[inline]
    fn add_assign(&mut self, more: Times) {
        self.ran += more.ran;
        self.taken += more.taken;
    }
}

/// The counts of one decoder's blocks.
#[derive(Debug, Default)]
pub struct BlockCounts {
    /// By block.
    pub whole: Vec<Times>,
    /// For the first bytes of a block, by their length and how many instructions they are.
    pub parts: FxHashMap<(BlockId, usize, u8), u64>,
}

impl BlockCounts {
    #[inline]
    pub fn add(&mut self, id: BlockId, times: Times) {
        let index = id.0 as usize;
        if self.whole.len() <= index {
            self.whole.resize(index + 1, Times::default());
        }
        self.whole[index] += times;
    }

    /// An event struck after the first `length` bytes of `id`, which are so many `instructions`.
    pub fn add_part(&mut self, id: BlockId, length: usize, instructions: u8) {
        *self.parts.entry((id, length, instructions)).or_default() += 1;
    }
}
