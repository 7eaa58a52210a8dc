//! From packets and code to the flow of control. It does no I/O itself, though the first use of an object makes `code`
//! read its file.
//!
//! [`Walk`] knows every rule and goes block by block. A [`Decoder`] compiles the common cases, and hands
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

use blocks::{BlockCounts, Renewal};
pub use blocks::{Blocks, Times};
pub use executions::{Executions, Stretch};
use fast::FastPath;
pub use fast::try_generated_code;
pub use functions::{Interest, MetFunction, MetFunctions};
pub use loss::{Loss, Outage};
pub use piece::{Breaks, GuestTimeslice, Piece, PieceNumber, Rules, Timeslice};
pub use sink::{
    Arrival, Branch, BranchKind, Executed, GuestThread, KernelEntry, KernelEntryKind, OpenCall, Opening, Path,
    PathSite, Pause, Sink, Site, Summing, Transfer, WhoAndWhen,
};
pub use sums::{FunctionSums, Sum, TimedCall};
pub use tag::Tag;
pub use tail_call::{Landing, LastJumps, TailCall};
pub use walk::Walk;

use crate::pt::scan::Engine;

/// Decodes whole pieces on the fast path, and keeps what it learns about their code.
#[derive(Debug)]
pub struct Decoder {
    engine: Engine,
    blocks: Blocks,
    fast_path: FastPath,
    /// Execution counts of evicted blocks.
    executions: Executions,
    /// The counts of the present blocks, while counting is off.
    resting_counts: Option<BlockCounts>,
}

impl Decoder {
    pub fn new(engine: Engine) -> Decoder {
        Decoder {
            engine,
            blocks: Blocks::default(),
            fast_path: FastPath::default(),
            executions: Executions::default(),
            resting_counts: None,
        }
    }

    /// Says whether to count each instruction from now on. The objects that it meets then must be kept until
    /// [`Decoder::take_executions`].
    pub fn count_instructions(&mut self, is_counting: bool) {
        let counts = self.blocks.counts.take().or(self.resting_counts.take());
        if is_counting {
            self.blocks.counts = Some(counts.unwrap_or_default());
        } else {
            self.resting_counts = counts;
        }
    }

    pub fn take_executions(&mut self) -> Executions {
        self.fast_path.log_stops();
        self.expand_counts();
        std::mem::take(&mut self.executions)
    }

    fn expand_counts(&mut self) {
        if let Some(counts) = self.blocks.counts.as_mut().or(self.resting_counts.as_mut()).map(std::mem::take) {
            self.executions.absorb(counts.into_executions(&self.blocks));
        }
    }

    /// It holds from now on.
    pub fn watch(&mut self, interest: Interest) {
        if interest != self.blocks.functions().interest {
            self.forget_code();
            let counts = self.blocks.counts.take();
            self.blocks = Blocks::watching(interest);
            self.blocks.counts = counts;
        }
    }

    /// Call this before any block changes.
    fn forget_code(&mut self) {
        self.expand_counts();
        self.fast_path.forget();
    }

    fn prepare(&mut self, piece: &Piece) {
        let renewal = self.blocks.renewal_for(&piece.patches);
        if !matches!(&renewal, Renewal::Of(outdated) if outdated.is_empty()) {
            self.forget_code();
        }
        self.blocks.prepare(&piece.patches, &renewal);
    }

    pub fn decode(&mut self, piece: Piece, sink: &mut impl Sink) {
        self.prepare(&piece);
        self.fast_path.finish(Walk::new(piece, self.engine), self.engine, &mut self.blocks, sink);
    }

    /// Walks `piece` block by block, and counts the instructions of each block before which `sink` `is_counting`.
    pub fn count_where<S: Sink>(&mut self, piece: Piece, sink: &mut S, is_counting: impl Fn(&S) -> bool) {
        self.prepare(&piece);
        let mut walk = Walk::new(piece, self.engine);
        walk.begin(&mut self.blocks);
        let mut was_counting = None;
        loop {
            if was_counting.replace(is_counting(sink)) != Some(is_counting(sink)) {
                self.count_instructions(is_counting(sink));
            }
            if !walk.step(&mut self.blocks, sink) {
                return;
            }
        }
    }
}
