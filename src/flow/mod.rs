//! From packets and code to the flow of control. No I/O.
//!
//! [`Walk`] knows every rule and goes block by block. [`Sprinter`] memoises its common cases and
//! hands anything else back to it. Both tell a [`Sink`] the same things.

mod blocks;
mod crossing;
mod events;
mod notes;
mod piece;
mod returns;
mod sink;
mod sprint;
mod steps;
#[cfg(test)]
mod tests;
mod walk;

pub use blocks::Blocks;
pub use piece::{Breaks, Piece, Rules, Slice};
pub use sink::{
    Arrival, Branch, BranchKind, Executed, Loss, Occasion, OpenCall, Opening, Outage, Pause, Sink, Site, Turn,
};
pub use walk::Walk;

use crate::pt::scan::Engine;
use sprint::Sprinter;

/// Decodes whole pieces on the fast path, and keeps what it learns about their code.
#[derive(Debug)]
pub struct Decoder {
    engine: Engine,
    blocks: Blocks,
    sprinter: Sprinter,
}

impl Decoder {
    pub fn new(engine: Engine) -> Decoder {
        Decoder { engine, blocks: Blocks::default(), sprinter: Sprinter::default() }
    }

    pub fn decode(&mut self, piece: Piece, sink: &mut impl Sink) {
        if self.sprinter.steps.is_full() {
            *self = Decoder::new(self.engine);
        }
        if !self.blocks.prepare(&piece.patches) {
            self.sprinter = Sprinter::default();
        }
        let mut walk = Walk::new(piece, self.engine);
        while walk.is_replaying() && self.advance(&mut walk, &mut sink::Discard) {}
        while self.advance(&mut walk, sink) {}
    }

    fn advance(&mut self, walk: &mut Walk, sink: &mut impl Sink) -> bool {
        let Decoder { engine, blocks, sprinter } = self;
        engine.with_features(
            #[inline(always)]
            || sprinter.run(*engine, walk, blocks, sink),
        );
        walk.step(&mut self.blocks, sink)
    }
}
