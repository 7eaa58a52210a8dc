//! Gathers the hot loop's calls, returns and tail calls for the sink.

use crate::flow::sink::Transfer;

const CAPACITY: usize = 512;

#[derive(Debug)]
pub(super) struct Batch {
    /// The first `length` are in use.
    pub transfers: Box<[Transfer; CAPACITY]>,
    pub length: usize,
    /// Since the last transfer that the sink has got.
    pub instructions: u64,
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
}
