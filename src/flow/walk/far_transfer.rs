//! Passing between user code, the kernel, its threads and its guests, while tracing stays on.

use super::guest_cursor::GuestCursor;
use super::return_stack::Return;
use super::state::Stopped;
use super::{State, Walk};
use crate::code::Role;
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::Loss;
use crate::flow::sink::{Arrival, BranchKind, GuestThread, Sink};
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
        let timeslice = match class {
            Class::SystemReturn if to.guest.is_none() => {
                self.running.latest_own_timeslice(to.address, self.reader.now())
            }
            _ => self.running.index(),
        };
        self.state = State::Paused(back.block);
        if to.guest != self.running.guest() {
            self.change_guest(back.block, to, timeslice, blocks, sink);
        } else if class == Class::SystemCall {
            self.enter_kernel(back, to, blocks, sink);
        } else {
            self.leave_kernel(from, to, timeslice, blocks, sink);
        }
        self.list_arrival(BranchKind::Instruction(class), site, Some(to), blocks, sink);
    }

    /// An interrupt, a fault or a VM exit came before `paused`, and has led to `to`.
    pub(super) fn async_transfer(&mut self, paused: BlockId, to: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        if to.guest == self.running.guest() {
            let from = self.running.address(paused, blocks);
            if !from.is_kernel() {
                self.stops.insert(self.running.timeslice().thread.tid, Stopped::at(from));
            }
            self.enter_kernel(Return { is_system: true, ..Return::plain(paused) }, to, blocks, sink);
        } else {
            self.change_guest(paused, to, self.running.index(), blocks, sink);
        }
    }

    /// A VM entry or a VM exit. The side that is left should go on at `paused`.
    fn change_guest(
        &mut self,
        paused: BlockId,
        to: Position,
        timeslice: usize,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        let how = if to.guest.is_some() { Arrival::VmEntry } else { Arrival::VmExit };
        self.close_run(Some(paused), blocks, sink);
        self.resume_at(to, timeslice, how, blocks, sink);
    }

    fn enter_kernel(&mut self, back: Return, to: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.running.move_to(to);
        match self.running.locate(to.address, blocks) {
            Ok(id) => self.push_frame(back, id, blocks, sink),
            Err(loss) => self.lose(loss, blocks, sink),
        }
    }

    fn leave_kernel(
        &mut self,
        from: BlockId,
        to: Position,
        timeslice: usize,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        self.running.move_to(to);
        let cursor = self.running.guest_cursor_at(timeslice, to, self.reader.now());
        let has_same_code = timeslice == self.running.index() && cursor == self.running.guest_cursor;
        match self.running.locate(to.address, blocks).ok().filter(|_| has_same_code) {
            Some(id) if self.pop_frame(id, true, blocks, sink) => {}
            // After a VM exit, KVM calls the handler of the host's interrupt, which leaves by IRET as always.
            Some(id) if to.address.is_kernel() && self.pop_frame(id, false, blocks, sink) => {}
            // The kernel also uses IRET to the next instruction, only to serialise.
            Some(id) if blocks[id].place.function == blocks[from].place.function => self.state = State::At(id),
            _ => {
                self.close_run(None, blocks, sink);
                self.resume_at(to, timeslice, Arrival::SystemReturn, blocks, sink);
            }
        }
    }

    /// The block at a near branch's target. In the kernel, the running system call may have loaded that code itself,
    /// as for a module's init, and then only a later timeslice of the thread has it.
    pub(super) fn locate_target(&mut self, address: Address, blocks: &mut Blocks) -> Result<BlockId, Loss> {
        let found = self.running.locate(address, blocks);
        if found.is_ok() || !address.is_kernel() {
            return found;
        }
        if let Some(GuestThread { thread, .. }) = self.running.guest_thread() {
            let later = self.running.guest_cursor_at(self.running.index(), self.running.at(address), self.reader.now());
            let is_own = |cursor: &GuestCursor| self.running.timeslice().in_guest[cursor.index].thread == Some(thread);
            self.running.guest_cursor = later.filter(is_own).or(self.running.guest_cursor);
        } else {
            self.running.enter_timeslice(self.running.latest_own_timeslice(address, self.reader.now()));
        }
        self.running.locate(address, blocks)
    }

    /// The flow goes on at `position`, in `cursor`. False if it may be another of the guest's threads by now.
    pub(super) fn take_guest_cursor(&mut self, cursor: Option<GuestCursor>, position: Position) -> bool {
        let was_followed = std::mem::replace(&mut self.running.guest_cursor, cursor).is_some();
        let Some(cursor) = cursor.filter(|_| !was_followed) else { return true };
        self.returns.follow_guest();
        let timeslices = &self.running.timeslice().in_guest;
        position.address.is_kernel() || !cursor.may_be_over(timeslices, self.reader.now(), self.piece.rules.lag)
    }

    /// Whether a `__switch_to` would leave a guest's known thread for one that its side-band does not name.
    pub(super) fn is_switch_unrecorded(&self) -> bool {
        let cursor = self.running.guest().and(self.running.guest_cursor);
        cursor.is_some_and(|cursor| cursor.after_switch(&self.running.timeslice().in_guest).is_none())
    }

    /// A guest's kernel is at `id`, the start of one of the two functions that mark a switch.
    pub(super) fn schedule_in_guest(&mut self, id: BlockId, has_run: bool, blocks: &mut Blocks, sink: &mut impl Sink) {
        let Some(cursor) = self.running.guest_cursor else { return };
        let timeslices = &self.running.timeslice().in_guest;
        if blocks[id].role == Role::SwitchOut {
            self.running.guest_cursor = Some(cursor.at_switch_out(timeslices, self.reader.now()));
        } else if let Some(next) = cursor.after_switch(timeslices).filter(|_| has_run) {
            self.close_run(Some(id), blocks, sink);
            self.running.guest_cursor = Some(next);
            self.open_run(Arrival::Switch, id, blocks, sink);
        }
    }

    /// The kernel is at `id`, the start of `__switch_to`. The flow says that the thread changes here. The switch
    /// records, which are written some time before and after, say only to which.
    pub(super) fn switch_thread(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let next = self.running.timeslice_after_switch(self.reader.now());
        self.running.set_awaits_switch_to(false);
        if let Some(next) = next {
            self.close_run(Some(id), blocks, sink);
            self.running.enter_timeslice(next);
            self.open_run(Arrival::Switch, id, blocks, sink);
        }
    }
}
