//! From packets and code to the flow of control. No I/O.
//!
//! [`Walk`] knows every rule and goes block by block. [`FastPath`] memoises its common cases and
//! hands anything else back to it. Both tell a [`Sink`] the same things.

mod blocks;
mod fast;
mod loss;
mod piece;
mod sink;
mod tag;
#[cfg(test)]
mod tests;
mod walk;

pub use blocks::Blocks;
pub use loss::{Loss, Outage};
pub use piece::{Breaks, Piece, Rules, ThreadSpan};
pub use sink::{Arrival, Branch, BranchKind, Executed, OpenCall, Opening, Pause, Sink, Site, Transfer, WhoAndWhen};
pub use walk::Walk;

use crate::pt::scan::Engine;
use fast::FastPath;

/// Decodes whole pieces on the fast path, and keeps what it learns about their code.
#[derive(Debug)]
pub struct Decoder {
    engine: Engine,
    blocks: Blocks,
    fast_path: FastPath,
}

impl Decoder {
    pub fn new(engine: Engine) -> Decoder {
        Decoder { engine, blocks: Blocks::default(), fast_path: FastPath::default() }
    }

    pub fn decode(&mut self, piece: Piece, sink: &mut impl Sink) {
        if self.fast_path.steps.is_full() {
            *self = Decoder::new(self.engine);
        }
        if !self.blocks.prepare(&piece.patches) {
            self.fast_path = FastPath::default();
        }
        let mut walk = Walk::new(piece, self.engine);
        while walk.is_replaying() && self.advance(&mut walk, &mut sink::Discard) {}
        while self.advance(&mut walk, sink) {}
    }

    fn advance(&mut self, walk: &mut Walk, sink: &mut impl Sink) -> bool {
        let Decoder { engine, blocks, fast_path } = self;
        engine.with_features(
            #[inline(always)]
            || fast_path.run(*engine, walk, blocks, sink),
        );
        walk.step(&mut self.blocks, sink)
    }
}
