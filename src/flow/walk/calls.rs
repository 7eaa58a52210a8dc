//! What a branch means for the call stack: a call, a return, a tail call, or the end of the run.

use super::return_stack::{MAX_OPEN_CALLS, Return};
use super::{State, Walk};
use crate::code::Role;
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::sink::{Arrival, Sink};
use crate::flow::tail_call::TailCall;
use crate::x86::Class;

impl Walk {
    /// The near branch that ends `from` has led to `to`.
    pub(super) fn transfer(
        &mut self,
        from: BlockId,
        class: Class,
        to: BlockId,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        let function = blocks.function(to);
        self.state = State::At(to);
        match class {
            Class::IndirectCall if blocks[from].role == Role::SplitStack && !blocks[to].is_entry => {
                self.returns.push(Walk::return_after(from, blocks));
                sink.reenter(blocks.function(from));
                sink.tail(function, TailCall::IntoMiddle);
            }
            Class::Call | Class::IndirectCall => self.push_frame(Walk::return_after(from, blocks), to, blocks, sink),
            _ if blocks[from].switches_stack => {
                let is_return = class == Class::Return;
                self.close_run(None, blocks, sink);
                if is_return {
                    self.returns.pop_before_run();
                }
                self.open_run(Arrival::StackSwitch { is_return }, to, blocks, sink);
            }
            Class::Return if self.pop_frame(to, false, blocks, sink) => {}
            // A retpoline's return undoes its own call, whatever the processor does with the rest of its stack.
            Class::Return
                if self.returns.pop_if(|call| !call.is_system && blocks[call.block].role == Role::Thunk).is_some() =>
            {
                sink.back();
                self.transfer(from, Class::IndirectJump, to, blocks, sink);
            }
            Class::Return => {
                self.close_run(None, blocks, sink);
                self.returns.pop_before_run();
                self.open_run(Arrival::Return, to, blocks, sink);
            }
            Class::IndirectJump if blocks[to].is_entry => {
                sink.tail(function, blocks.function(from).jump_to(function, blocks[from].role))
            }
            _ if function.id == blocks[from].place.function => {}
            // Perhaps a longjmp or an exception's landing, which leave any number of frames.
            // A jump from a thunk into a cold part ends the run too, so that stack repair drops the thunk's frame.
            _ if class.is_indirect() && (!blocks[to].place.is_entry() || blocks[from].role == Role::Thunk) => {
                let same_object = blocks[from].in_same_object(&blocks[to]);
                self.close_run(None, blocks, sink);
                self.open_run(Arrival::Jump { same_object }, to, blocks, sink);
            }
            _ if blocks[from].shares_frame_with(&blocks[to]) => {}
            _ => sink.tail(function, TailCall::direct(blocks[to].is_entry)),
        }
    }

    /// Where the call that ends `from` returns to.
    pub(super) fn return_after(from: BlockId, blocks: &mut Blocks) -> Return {
        let block = blocks.successor(from, false);
        let ends_function =
            blocks[block].exit == Exit::Outside || blocks[block].place.function != blocks[from].place.function;
        Return { ends_function, ..Return::plain(block) }
    }

    /// Enters `to` in a frame of its own, from which the flow should come `back`.
    pub(super) fn push_frame(&mut self, back: Return, to: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.state = State::At(to);
        self.returns.push(back);
        sink.call(blocks.function(to));
        if self.returns.open().len() >= MAX_OPEN_CALLS {
            self.close_run(Some(to), blocks, sink);
            self.open_run(Arrival::Resume, to, blocks, sink);
        }
    }

    /// Leaves the top frame if it returns to `to`, and is of the kind that `is_system` says. False if not.
    pub(super) fn pop_frame(&mut self, to: BlockId, is_system: bool, blocks: &Blocks, sink: &mut impl Sink) -> bool {
        let Some(call) = self.returns.pop_if(|call| call.block == to && call.is_system == is_system) else {
            return false;
        };
        self.state = State::At(to);
        sink.back();
        if call.ends_function {
            sink.tail(blocks.function(to), TailCall::IntoMiddle);
        }
        true
    }
}
