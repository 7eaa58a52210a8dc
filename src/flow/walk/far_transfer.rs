//! Passing between user code, the kernel, its threads and its guests, while tracing stays on.

use super::return_stack::Return;
use super::whose::Stopped;
use super::{State, Walk};
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::Loss;
use crate::flow::sink::{Arrival, BranchKind, Sink};
use crate::pt::scan::Position;
use crate::units::Address;
use crate::x86::Class;

impl Walk {
    /// The system call, the return from one or the VM entry that ends `from` has led to `to`.
    pub(super) fn far_transfer<S: Sink>(
        &mut self,
        from: BlockId,
        class: Class,
        to: Position,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        let site = S::LISTS.then(|| self.last_site(from, blocks));
        let back = Return { is_system: true, ..Walk::return_after(from, blocks) };
        let span = match class {
            Class::SystemReturn => self.running.latest_own_span(to.address, self.reader.now()),
            _ => self.running.index(),
        };
        self.state = State::Paused(back.block);
        if to.guest != self.running.guest() {
            self.change_guest(back.block, to, span, blocks, sink);
        } else if class == Class::SystemCall {
            self.enter_kernel(back, to, blocks, sink);
        } else {
            self.leave_kernel(from, to, span, blocks, sink);
        }
        self.list_arrival(BranchKind::Instruction(class), site, Some(to), blocks, sink);
    }

    /// An interrupt, a fault or a VM exit came before `paused`, and has led to `to`.
    pub(super) fn async_transfer(&mut self, paused: BlockId, to: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        if to.guest == self.running.guest() {
            let from = self.running.address(paused, blocks);
            if !from.is_kernel() {
                self.stops.insert(self.running.span().thread.tid, Stopped::at(from));
            }
            self.enter_kernel(Return { is_system: true, ..Return::plain(paused) }, to, blocks, sink);
        } else {
            self.change_guest(paused, to, self.running.index(), blocks, sink);
        }
    }

    /// A VM entry or a VM exit. The side that is left should go on at `paused`.
    fn change_guest(&mut self, paused: BlockId, to: Position, span: usize, blocks: &mut Blocks, sink: &mut impl Sink) {
        let how = if to.guest.is_some() { Arrival::VmEntry } else { Arrival::VmExit };
        self.close_run(Some(paused), blocks, sink);
        self.resume_at(to, span, how, blocks, sink);
    }

    fn enter_kernel(&mut self, back: Return, to: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.running.move_to(to);
        match self.running.locate(to.address, blocks) {
            Ok(id) => self.push_frame(back, id, blocks, sink),
            Err(loss) => self.lose(loss, blocks, sink),
        }
    }

    fn leave_kernel(&mut self, from: BlockId, to: Position, span: usize, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.running.move_to(to);
        match self.running.locate(to.address, blocks).ok().filter(|_| span == self.running.index()) {
            Some(id) if self.pop_frame(id, true, blocks, sink) => {}
            // The kernel also uses IRET to the next instruction, only to serialise.
            Some(id) if blocks[id].place.function == blocks[from].place.function => self.state = State::At(id),
            _ => {
                self.close_run(None, blocks, sink);
                self.resume_at(to, span, Arrival::SystemReturn, blocks, sink);
            }
        }
    }

    /// The block at a near branch's target. In the kernel, the running system call may have loaded that code itself,
    /// as for a module's init, and then only a later span of the thread has it.
    pub(super) fn locate_target(&mut self, address: Address, blocks: &mut Blocks) -> Result<BlockId, Loss> {
        let found = self.running.locate(address, blocks);
        if found.is_ok() || !address.is_kernel() {
            return found;
        }
        self.running.enter_span(self.running.latest_own_span(address, self.reader.now()));
        self.running.locate(address, blocks)
    }

    /// The kernel is at `id`, the start of `__switch_to`. The flow says that the thread changes here. The switch
    /// records, which are written some time before and after, say only to which.
    pub(super) fn switch_thread(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let next = self.running.span_after_switch(self.reader.now());
        self.running.set_awaits_switch_to(false);
        if let Some(next) = next {
            self.close_run(Some(id), blocks, sink);
            self.running.enter_span(next);
            self.open_run(Arrival::Switch, id, blocks, sink);
        }
    }
}
