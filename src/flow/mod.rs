//! From packets and code to the flow of control. It does no I/O itself, though the first use of an object makes `code`
//! read its file.
//!
//! [`Walk`] knows every rule and goes block by block. A [`Decoder`] looks up the common cases in tables, and hands
//! anything else to the walker. Both tell a [`Sink`] the same things.

mod blocks;
mod fast;
mod functions;
mod loss;
mod piece;
mod sink;
mod sums;
mod tag;
#[cfg(test)]
mod tests;
mod walk;

pub use blocks::Blocks;
pub use functions::{MetFunction, MetFunctions};
pub use loss::{Loss, Outage};
pub use piece::{Breaks, Piece, Rules, ThreadSpan};
pub use sink::{Arrival, Branch, BranchKind, Executed, OpenCall, Opening, Pause, Sink, Site, Transfer, WhoAndWhen};
pub use sums::{Entry, FunctionSums, MAX_TAILS, Sum, TimedCall};
pub use walk::Walk;

use std::sync::Arc;

use crate::code::Pattern;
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

    /// From now on, [`FunctionSums`] time each call of the functions that `pattern` names.
    pub fn watch(&mut self, pattern: Option<&Arc<Pattern>>) {
        if pattern.map(Arc::as_ptr) != self.blocks.functions().watched.as_ref().map(Arc::as_ptr) {
            self.start_afresh(pattern.cloned());
        }
    }

    fn start_afresh(&mut self, watched: Option<Arc<Pattern>>) {
        self.blocks = Blocks::watching(watched);
        self.fast_path = FastPath::default();
    }

    pub fn decode(&mut self, piece: Piece, sink: &mut impl Sink) {
        if self.fast_path.is_full() {
            self.start_afresh(self.blocks.functions().watched.clone());
        }
        let kept_blocks = self.blocks.prepare(&piece.patches);
        if !kept_blocks {
            self.fast_path = FastPath::default();
        }
        self.fast_path.finish(Walk::new(piece, self.engine), self.engine, &mut self.blocks, sink);
    }
}
