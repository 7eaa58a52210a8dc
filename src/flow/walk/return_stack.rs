//! The calls that are open in a run.

use crate::flow::blocks::BlockId;
use crate::flow::fast::steps::Table;

/// Where an open call returns to. The walker knows it by block, and the fast path by table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub(in crate::flow) struct Return {
    /// None until the fast path first meets it.
    pub table: Table,
    pub kind: Kind,
    pub block: BlockId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(in crate::flow) enum Kind {
    /// Pushed by the fast path, which has yet to fill in the block.
    Fresh,
    Near,
    /// The call was its function's last instruction, and so returns into another.
    NearAtEnd,
    /// A system call or an interrupt, which the processor does not remember.
    System,
    /// A system call that was its function's last instruction.
    SystemAtEnd,
    /// Beneath the first call.
    Bottom,
}

impl Return {
    pub fn is_system(self) -> bool {
        matches!(self.kind, Kind::System | Kind::SystemAtEnd)
    }

    const BOTTOM: Return = Return::new(Kind::Bottom, BlockId(0));

    pub const fn new(kind: Kind, block: BlockId) -> Return {
        Return { table: Table::NONE, kind, block }
    }
}

/// A stack whose slots outlast their values, so that it can be pushed and popped without branching.
#[derive(Debug)]
pub(in crate::flow) struct Returns {
    /// The first is the bottom, whose table is none.
    pub slots: Vec<Return>,
    pub depth: usize,
}

impl Default for Returns {
    fn default() -> Returns {
        Returns { slots: vec![Return::BOTTOM], depth: 0 }
    }
}

impl Returns {
    /// Outermost first.
    pub fn open(&self) -> &[Return] {
        &self.slots[1..=self.depth]
    }

    pub fn top(&self) -> Option<Return> {
        self.open().last().copied()
    }

    pub fn reserve(&mut self, calls: usize) {
        self.slots.resize(self.slots.len().max(self.depth + calls + 2), Return::BOTTOM);
    }

    pub fn push(&mut self, call: Return) {
        self.reserve(1);
        self.depth += 1;
        self.slots[self.depth] = call;
    }
}
