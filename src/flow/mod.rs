//! From packets and code to the flow of control. It does no I/O itself, though the first use of an object makes `code`
//! read its file.
//!
//! [`Walk`] knows every rule and goes block by block. A [`Decoder`] looks up the common cases in tables, and hands
//! anything else to the walker. Both tell a [`Sink`] the same things.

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
        if self.fast_path.is_full() {
            *self = Decoder::new(self.engine);
        }
        let kept_blocks = self.blocks.prepare(&piece.patches);
        if !kept_blocks {
            self.fast_path = FastPath::default();
        }
        self.fast_path.finish(Walk::new(piece, self.engine), self.engine, &mut self.blocks, sink);
    }
}
