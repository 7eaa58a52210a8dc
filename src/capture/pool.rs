//! Buffers for trace that have been touched before, so that a copy out of a ring takes no page fault.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

const SLAB_SIZE: usize = 8 << 20;
/// A slab that is still in use after so many others is left to its users.
const MAX_SLABS: usize = 12;

/// Chunks are cut from the last slab. The first is used again once all of its chunks have been dropped.
#[derive(Debug, Default)]
pub struct Pool(VecDeque<BytesMut>);

impl Pool {
    pub fn touched(bytes: usize) -> Pool {
        let slab = |_| {
            let mut slab = BytesMut::with_capacity(SLAB_SIZE);
            slab.resize(SLAB_SIZE, 1);
            slab.clear();
            slab
        };
        Pool((0..(bytes / SLAB_SIZE).min(MAX_SLABS)).map(slab).collect())
    }

    /// `fill` appends `length` bytes.
    pub fn chunk(&mut self, length: usize, fill: impl FnOnce(&mut BytesMut)) -> Bytes {
        let mut slab = self.0.pop_back_if(|last| last.capacity() >= length).unwrap_or_else(|| {
            // The latest that is free is the likeliest to be in a cache.
            let free = self.0.iter_mut().rposition(|slab| slab.try_reclaim(SLAB_SIZE.max(length)));
            free.and_then(|index| self.0.remove(index))
                .unwrap_or_else(|| BytesMut::with_capacity(SLAB_SIZE.max(length)))
        });
        fill(&mut slab);
        let chunk = slab.split().freeze();
        self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_SLABS));
        self.0.push_back(slab);
        chunk
    }
}
