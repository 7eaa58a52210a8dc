//! From packets and code to the flow of control. No I/O.
//!
//! [`Walk`] knows every rule and goes block by block. [`Steps`] memoises its common cases and
//! hands anything else back to it. Both tell a [`Sink`] the same things.

mod blocks;
mod events;
mod piece;
mod sink;
mod steps;
#[cfg(test)]
mod tests;
mod walk;

pub use blocks::Blocks;
pub use piece::{Breaks, Piece, Slice};
pub use sink::{Arrival, Branch, BranchKind, Loss, Opening, Outage, Sink, Site};
pub use walk::Walk;

use crate::pt::scan::Engine;
use steps::Steps;

/// Decodes whole pieces on the fast path, and keeps what it learns about their code.
#[derive(Debug)]
pub struct Decoder {
    engine: Engine,
    blocks: Blocks,
    steps: Steps,
}

impl Decoder {
    pub fn new(engine: Engine) -> Decoder {
        Decoder { engine, blocks: Blocks::default(), steps: Steps::default() }
    }

    pub fn decode(&mut self, piece: Piece, sink: &mut impl Sink) {
        if self.blocks.is_full() || self.steps.is_full() {
            *self = Decoder::new(self.engine);
        }
        let mut walk = Walk::new(piece, self.engine);
        while walk.is_replaying() && self.advance(&mut walk, &mut sink::Discard) {}
        while self.advance(&mut walk, sink) {}
    }

    fn advance(&mut self, walk: &mut Walk, sink: &mut impl Sink) -> bool {
        self.steps.run(walk, &mut self.blocks, sink);
        walk.step(&mut self.blocks, sink)
    }
}
