//! Tells an indirect call by way of a thunk from an indirect jump by way of the same thunk.
//!
//! Both leave the thunk by the same instruction. But only the jump is a computed tail call, whose frame the next one
//! replaces. So a call leads into copies of the thunk's blocks.

use super::{Block, BlockId, Blocks, Exit};
use crate::code::Role;
use crate::flow::tail_call::TailCall;
use crate::x86::Class;

impl Blocks {
    /// The block that stands for `to`, when `from` leads there by its branch if that is `taken`, or else by falling.
    pub(super) fn as_reached_from(&mut self, from: &Block, taken: bool, to: BlockId) -> BlockId {
        let is_call = taken && from.exit == Exit::By(Class::Call) && from.role != Role::Thunk;
        if self[to].role != Role::Thunk || !(is_call || from.is_in_called_thunk) {
            return to;
        }
        if let Some(&copy) = self.called_thunks.get(&to) {
            return copy;
        }
        let copy = self.push(Block { is_in_called_thunk: true, links: [BlockId::UNLINKED; 2], ..self[to] });
        self.called_thunks.insert(to, copy);
        copy
    }

    /// What the indirect jump that ends `from` is, when it leads to the start of a function at `to`.
    pub fn indirect_jump(&self, from: BlockId, to: BlockId) -> TailCall {
        match self[from].is_in_called_thunk {
            true => TailCall::Direct,
            false => self.function(from).jump_to(self.function(to), self[from].role),
        }
    }
}
