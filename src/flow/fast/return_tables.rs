//! The hot loop's copy of the walker's open calls, with a table in place of each block.

use super::steps::{Steps, Table};
use crate::flow::blocks::Blocks;
use crate::flow::walk::{Return, ReturnStack};

#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub(super) struct Slot {
    /// Where the call returns to. `NONE` if only the walker can take that return.
    pub table: Table,
    pub pushed_by: PushedBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum PushedBy {
    /// The walker has yet to hear of the call.
    HotLoop,
    Walker,
}

const BOTTOM: Slot = Slot { table: Table::NONE, pushed_by: PushedBy::Walker };

/// A stack with spare slots above its top, so that it can be pushed and popped without branching.
#[derive(Debug)]
pub(super) struct ReturnTables {
    /// The first is `BOTTOM`, and the open calls are those from 1 to `depth`.
    pub slots: Vec<Slot>,
    pub depth: usize,
}

impl Default for ReturnTables {
    fn default() -> ReturnTables {
        ReturnTables { slots: vec![BOTTOM], depth: 0 }
    }
}

impl ReturnTables {
    /// Makes room for so many more `calls`.
    #[inline]
    pub fn reserve(&mut self, calls: usize) {
        if self.slots.len() <= self.depth + calls {
            self.slots.resize(self.depth + calls + 1, BOTTOM);
        }
    }

    /// Catches up with what the walker has done since `copy_to`.
    #[inline]
    pub fn copy_from(&mut self, stack: &ReturnStack, steps: &mut Steps, blocks: &Blocks) {
        self.depth = self.depth.min(stack.marked());
        let new_calls = &stack.open()[self.depth..];
        self.reserve(new_calls.len());
        for call in new_calls {
            let table = if call.is_plain() { steps.head(call.block, blocks).table } else { Table::NONE };
            self.depth += 1;
            self.slots[self.depth] = Slot { table, pushed_by: PushedBy::Walker };
        }
    }

    /// Tells the walker what the hot loop has done since `copy_from`.
    #[inline]
    pub fn copy_to(&mut self, stack: &mut ReturnStack, steps: &Steps) {
        let open = &mut self.slots[1..=self.depth];
        let new_calls = open.iter().rev().take_while(|slot| slot.pushed_by == PushedBy::HotLoop).count();
        let old_calls = open.len() - new_calls;
        stack.truncate(old_calls);
        for slot in &mut open[old_calls..] {
            slot.pushed_by = PushedBy::Walker;
            stack.push(Return::plain(steps.owner(slot.table)));
        }
        stack.mark();
    }
}
