//! Passes over the chunks of trace that lie outside a span of time, without reading them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::container::Container;
use crate::pt::clock::whole_tsc;
use crate::pt::sync::{PsbPlus, find_psb};
use crate::stream::{Chunk, Joint, Ring};
use crate::units::Tsc;

/// Decoding starts this many bytes before the window, so that it finds a PSB and learns the nearest callers.
const RUN_UP: u64 = 256 << 10;

#[derive(Debug, Default)]
struct RingState {
    /// The latest chunks that were passed over, which make up the run-up.
    /// Each has its range in the file, and no bytes yet.
    passed: VecDeque<(Chunk, Range<u64>)>,
    passed_bytes: u64,
    /// Whether a chunk has been left out for good since the last one that was read.
    has_dropped: bool,
    /// Whether the ring's trace has gone past the window.
    is_done: bool,
}

#[derive(Debug)]
pub struct Seeker {
    window: Range<Tsc>,
    rings: FxHashMap<Ring, RingState>,
}

impl Seeker {
    pub fn new(window: Range<Tsc>) -> Seeker {
        Seeker { window, rings: FxHashMap::default() }
    }

    /// Reads or skips the `size` bytes of `chunk`, which `container` is at. Returns the chunks that are wanted.
    pub fn take(&mut self, mut chunk: Chunk, size: u64, container: &mut Container) -> io::Result<Vec<Chunk>> {
        let ring = self.rings.entry(chunk.ring).or_default();
        if ring.is_done || Tsc::order(chunk.reference) < self.window.start {
            let start = container.position;
            container.skip(size)?;
            ring.passed_bytes += container.position - start;
            ring.passed.push_back((chunk, start..container.position));
            let length = |range: &Range<u64>| range.end - range.start;
            while let Some((_, old)) = ring.passed.pop_front_if(|(_, old)| ring.passed_bytes - length(old) >= RUN_UP) {
                ring.passed_bytes -= length(&old);
                ring.has_dropped = true;
            }
            return Ok(Vec::new());
        }
        chunk.bytes = container.payload(size)?.into();
        let first = PsbPlus::first(&chunk.bytes, 0).filter(|psb| !psb.in_guest).and_then(|psb| psb.tsc);
        ring.is_done = first.is_some_and(|tsc| whole_tsc(tsc, chunk.reference) >= Some(self.window.end));
        ring.passed_bytes = 0;
        let mut chunks = Vec::new();
        for (earlier, range) in ring.passed.drain(..) {
            chunks.push(Chunk { bytes: container.read_back(range)?.into(), ..earlier });
        }
        chunks.push(chunk);
        // After trace that was left out, decoding has to start at a PSB.
        chunks.retain_mut(|chunk| {
            if !ring.has_dropped {
                return true;
            }
            let Some(start) = find_psb(&chunk.bytes) else { return false };
            chunk.bytes = chunk.bytes.slice(start..);
            chunk.offset.0 = chunk.offset.0.saturating_add(start as u64);
            chunk.joint = Joint::AfterUnwanted;
            ring.has_dropped = false;
            true
        });
        Ok(chunks)
    }
}
