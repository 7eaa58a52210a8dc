//! From packets and code to the flow of control. It does no I/O itself, though the first use of an object makes `code`
//! read its file.
//!
//! [`Walk`] knows every rule and goes block by block. A [`Decoder`] looks up the common cases in tables, and hands
//! anything else to the walker. Both tell a [`Sink`] the same things.

mod blocks;
mod executions;
mod fast;
mod functions;
mod loss;
mod piece;
mod sink;
mod sums;
mod tag;
mod tail_call;
#[cfg(test)]
mod tests;
mod walk;

pub use blocks::Blocks;
pub use executions::{Executions, Stretch, Times};
pub use functions::{MetFunction, MetFunctions};
pub use loss::{Loss, Outage};
pub use piece::{Breaks, GuestSpan, Piece, Rules, ThreadSpan};
pub use sink::{
    Arrival, Branch, BranchKind, Departure, DepartureKind, Doubt, Executed, GuestThread, OpenCall, Opening, Pause,
    Pending, Sink, Site, StepSpot, StepThrough, Transfer, WhoAndWhen,
};
pub use sums::{FunctionSums, Sum, TimedCall};
pub use tag::Tag;
pub use tail_call::{Landing, LastJumps, TailCall};
pub use walk::Walk;

use std::sync::Arc;

use crate::code::Pattern;
use crate::pt::scan::Engine;
use blocks::Renewal;
use fast::FastPath;

/// Decodes whole pieces on the fast path, and keeps what it learns about their code.
#[derive(Debug)]
pub struct Decoder {
    engine: Engine,
    blocks: Blocks,
    fast_path: FastPath,
    /// Those of the blocks that have been dropped.
    executions: Executions,
}

impl Decoder {
    pub fn new(engine: Engine) -> Decoder {
        Decoder { engine, blocks: Blocks::default(), fast_path: FastPath::default(), executions: Executions::default() }
    }

    /// From now on it counts each instruction. The objects that it meets must be kept until [`Decoder::finish`].
    pub fn count_instructions(&mut self) {
        self.blocks.counts.get_or_insert_default();
    }

    pub fn finish(mut self) -> Executions {
        self.expand_counts();
        self.executions
    }

    fn expand_counts(&mut self) {
        if let Some(mut counts) = self.blocks.counts.as_mut().map(std::mem::take) {
            self.fast_path.expand_counts(&mut self.blocks, &mut counts);
            self.executions.absorb(counts.into_executions(&self.blocks));
        }
    }

    /// From now on, [`FunctionSums`] time each call of the functions that `pattern` names.
    /// If it `follows_lines`, sinks hear of each block of the functions that have DWARF.
    pub fn watch(&mut self, pattern: Option<&Arc<Pattern>>, follows_lines: bool) {
        let functions = self.blocks.functions();
        let is_same_pattern = pattern.map(Arc::as_ptr) == functions.watched.as_ref().map(Arc::as_ptr);
        if !is_same_pattern || follows_lines != functions.follows_lines {
            self.forget_steps(&Renewal::Whole);
            let counts = self.blocks.counts.take();
            self.blocks = Blocks::watching(pattern.cloned(), follows_lines);
            self.blocks.counts = counts;
        }
    }

    /// Forgets the steps that a `renewal` of the blocks would outdate.
    fn forget_steps(&mut self, renewal: &Renewal) {
        match renewal {
            Renewal::Of(outdated) if outdated.is_empty() => {}
            Renewal::Of(outdated) => {
                self.expand_counts();
                self.fast_path.forget_functions_of(outdated, &self.blocks);
            }
            Renewal::Whole => {
                self.expand_counts();
                self.fast_path = FastPath::default();
            }
        }
    }

    pub fn decode(&mut self, piece: Piece, sink: &mut impl Sink) {
        let renewal = if self.fast_path.is_full() { Renewal::Whole } else { self.blocks.renewal_for(&piece.patches) };
        self.forget_steps(&renewal);
        self.blocks.prepare(&piece.patches, &renewal);
        self.fast_path.finish(Walk::new(piece, self.engine), self.engine, &mut self.blocks, sink);
    }
}
