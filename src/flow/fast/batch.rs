//! Gathers the hot loop's calls, returns and tail calls, for a sink that wants each of them.

use super::StepSink;
use crate::flow::sink::Transfer;
use crate::flow::tag::Tag;

/// A power of two, so that indexing needs no check.
pub(super) const CAPACITY: usize = 512;

#[derive(Debug)]
pub(super) struct Batch {
    transfers: Box<[Transfer; CAPACITY]>,
    length: usize,
    /// Since the last transfer that the sink has got.
    instructions: u64,
}

impl Default for Batch {
    fn default() -> Batch {
        Batch { transfers: Box::new([Transfer::default(); CAPACITY]), length: 0, instructions: 0 }
    }
}

impl Batch {
    #[inline]
    pub fn room(&self) -> usize {
        CAPACITY - self.length
    }

    /// The transfers since the last call.
    #[inline]
    pub fn take_transfers(&mut self) -> &[Transfer] {
        let transfers = &self.transfers[..std::mem::take(&mut self.length)];
        self.instructions -= transfers.last().map_or(0, |transfer| transfer.instructions);
        transfers
    }

    /// The instructions after those transfers.
    #[inline]
    pub fn take_rest(&mut self) -> u64 {
        std::mem::take(&mut self.instructions)
    }

    /// It must be given fewer steps than there is room for.
    #[inline(always)]
    pub fn filler(&mut self) -> Filler<'_> {
        let Batch { transfers, length, instructions } = self;
        Filler { transfers, length: *length, instructions: *instructions, owners: (length, instructions) }
    }
}

/// Borrows a [`Batch`] in a form that stays in registers.
pub(super) struct Filler<'a> {
    transfers: &'a mut [Transfer; CAPACITY],
    length: usize,
    instructions: u64,
    /// Where those two go back to.
    owners: (&'a mut usize, &'a mut u64),
}

impl StepSink for Filler<'_> {
    #[inline(always)]
    fn take(&mut self, instructions: u8, ordinal: u32, tag: Tag) -> bool {
        self.instructions += u64::from(instructions);
        // The transfer is always written, and kept only if the length then passes it.
        self.transfers[self.length % CAPACITY] = Transfer { instructions: self.instructions, ordinal, tag };
        self.length += usize::from(tag.is_transfer());
        true
    }

    #[inline(always)]
    fn finish(self) {
        (*self.owners.0, *self.owners.1) = (self.length, self.instructions);
    }
}
