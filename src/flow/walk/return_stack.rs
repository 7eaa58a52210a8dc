//! Where returns lead: the calls that are open in a run, and beneath them what the processor still remembers.

use std::collections::VecDeque;

use crate::flow::blocks::BlockId;
use crate::flow::loss::Loss;
use crate::pt::encode::RETURN_STACK_DEPTH;
use crate::units::Address;

/// A run ends when this many of its calls are open, to bound a decoder's memory.
pub const MAX_OPEN_CALLS: usize = 1 << 16;

/// Where an open call returns to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Return {
    pub block: BlockId,
    /// Whether it is a system call or an interrupt, which the processor does not remember for return compression.
    pub is_system: bool,
    /// Whether the call was its function's last instruction, so that `block` lies in another.
    pub ends_function: bool,
}

impl Return {
    /// From an ordinary call, which returns into the function that made it.
    #[inline]
    pub fn plain(block: BlockId) -> Return {
        Return { block, is_system: false, ends_function: false }
    }

    #[inline]
    pub fn is_plain(self) -> bool {
        !self.is_system && !self.ends_function
    }
}

#[derive(Clone, Debug, Default)]
pub struct ReturnStack {
    /// The run's open calls, outermost first.
    open: Vec<Return>,
    /// How many of them have stayed open since `mark`.
    marked: usize,
    /// The return addresses of calls in earlier runs. The processor's stack belongs to the ring, not to a thread.
    older: VecDeque<Address>,
    /// The latest loss since the last PSB.
    last_loss: Option<Loss>,
    /// Whether a guest whose code is not known may have made calls that the processor remembers.
    has_unseen_guest_calls: bool,
}

impl ReturnStack {
    /// The run's open calls, outermost first.
    #[inline]
    pub fn open(&self) -> &[Return] {
        &self.open
    }

    #[inline]
    pub fn push(&mut self, call: Return) {
        self.open.push(call);
    }

    /// Ends all but the outermost `depth` calls.
    #[inline]
    pub fn truncate(&mut self, depth: usize) {
        self.open.truncate(depth);
        self.marked = self.marked.min(depth);
    }

    /// Ends the innermost call, if it `matches`.
    #[inline]
    pub(super) fn pop_if(&mut self, matches: impl FnOnce(Return) -> bool) -> Option<Return> {
        let call = self.open.last().copied().filter(|&call| matches(call))?;
        self.truncate(self.open.len() - 1);
        Some(call)
    }

    /// Marks the calls that are open now, so that a copy of them can later be brought up to date.
    #[inline]
    pub fn mark(&mut self) {
        self.marked = self.open.len();
    }

    /// How many of the marked calls are still open. They are the outermost ones.
    #[inline]
    pub fn marked(&self) -> usize {
        self.marked
    }

    /// Where a compressed return leads, if its call was made in this run.
    pub(super) fn latest_in_run(&self) -> Option<BlockId> {
        self.open.iter().rfind(|call| !call.is_system).map(|call| call.block)
    }

    /// Where a compressed return leads, if its call was made in an earlier run.
    pub(super) fn latest_before_run(&self) -> Option<Address> {
        self.older.back().copied()
    }

    /// A return that matches no call of its run uses up the latest of those before.
    pub(super) fn pop_before_run(&mut self) {
        self.older.pop_back();
    }

    /// Keeps the open calls only as the processor does: by address, since the next run may see other code there.
    pub(super) fn end_run(&mut self, mut address_of: impl FnMut(BlockId) -> Address) {
        let latest = &self.open[self.open.len().saturating_sub(2 * RETURN_STACK_DEPTH)..];
        for call in latest.iter().filter(|call| !call.is_system) {
            if self.older.len() == RETURN_STACK_DEPTH {
                self.older.pop_front();
            }
            self.older.push_back(address_of(call.block));
        }
        self.truncate(0);
    }

    /// The processor never compresses a return whose call came before a PSB.
    pub(super) fn pass_psb(&mut self) {
        self.older.clear();
        self.last_loss = None;
        self.has_unseen_guest_calls = false;
    }

    /// A guest's flow is about to be followed, and may return from calls that it made before its side-band began.
    pub(super) fn follow_guest(&mut self) {
        if std::mem::take(&mut self.has_unseen_guest_calls) {
            self.older.clear();
        }
    }

    /// Calls and returns may go unseen during `loss`.
    pub(super) fn lose(&mut self, loss: &Loss) {
        // Side-band does not say where in the trace an announced loss is, so it may not be here.
        // Code of another privilege level, for which there is no image, returns from all its calls.
        if !matches!(loss, Loss::Announced | Loss::NoImage(_) | Loss::Uprobe | Loss::Breakpoint) {
            self.older.clear();
        }
        self.has_unseen_guest_calls |= matches!(loss, Loss::NoImage(space) if space.is_guest());
        // The audit's gap ends where tracing goes on, so what is lost after that needs a gap from the walker.
        self.last_loss = Some(if *loss == Loss::AuditedBufferFull { Loss::BufferFull } else { loss.clone() });
    }

    /// The loss that would explain a compressed return whose call is not here.
    pub(super) fn last_loss(&self) -> Option<&Loss> {
        self.last_loss.as_ref()
    }
}
