//! The walker's rules for passing between user code, the kernel, its threads and its guests, with tracing on.

use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::Loss;
use crate::flow::sink::{Arrival, BranchKind, Sink};
use crate::flow::walk::return_stack::{Kind, Return};
use crate::flow::walk::{State, Walk};
use crate::pt::scan::Position;
use crate::units::Address;
use crate::x86::Class;

impl Walk {
    /// The system call, the return from one or the VM entry that ends `from` led to `to`.
    pub(in crate::flow) fn far_transfer<S: Sink>(
        &mut self,
        from: BlockId,
        class: Class,
        to: Position,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        let (site, (back, ends_function)) =
            (S::LISTS.then(|| self.last_site(from, blocks)), Walk::after_call(from, blocks));
        let span = if class == Class::SystemReturn { self.later_span(to) } else { self.span };
        self.state = State::Off(Some(back));
        if to.guest != self.here.guest {
            self.close_run(Some(back), blocks, sink);
            self.take_up(to, span, if to.guest.is_some() { Arrival::VmEntry } else { Arrival::VmExit }, blocks, sink);
        } else if class == Class::SystemCall {
            self.enter_kernel(
                Return::new(if ends_function { Kind::SystemAtEnd } else { Kind::System }, back),
                to,
                blocks,
                sink,
            );
        } else {
            self.move_to(to);
            match self.locate(to.address, blocks).ok().filter(|_| span == self.span) {
                Some(id) if self.pop_frame(id, true, blocks, sink) => {}
                // The kernel also returns to the next instruction, only to serialise.
                Some(id) if blocks[id].place.function == blocks[from].place.function => self.state = State::At(id),
                _ => {
                    self.close_run(None, blocks, sink);
                    self.take_up(to, span, Arrival::SystemReturn, blocks, sink);
                }
            }
        }
        self.list_arrival(BranchKind::Instruction(class), site, Some(to), blocks, sink);
    }

    /// The flow was interrupted before `paused`, and went on at `to`.
    pub(in crate::flow) fn divert(&mut self, paused: BlockId, to: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        if to.guest == self.here.guest {
            return self.enter_kernel(Return::new(Kind::System, paused), to, blocks, sink);
        }
        self.close_run(Some(paused), blocks, sink);
        self.take_up(to, self.span, if to.guest.is_some() { Arrival::VmEntry } else { Arrival::VmExit }, blocks, sink);
    }

    fn enter_kernel(&mut self, back: Return, to: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.move_to(to);
        match self.locate(to.address, blocks) {
            Ok(id) => self.push_frame(back, id, blocks, sink),
            Err(loss) => self.lose(loss, blocks, sink),
        }
    }

    /// The running thread's slice, once whatever it did in the kernel has taken effect.
    pub(in crate::flow) fn later_span(&self, to: Position) -> usize {
        let (schedule, thread) = (&self.piece.schedule, self.span().thread);
        let own = (self.span..schedule.len()).take_while(|&index| schedule[index].thread == thread);
        let begun = own.clone().take_while(|&index| schedule[index].start <= self.now()).last().unwrap_or(self.span);
        // The clock may not have caught up with an exec.
        let has_code = |&index: &usize| to.address.is_kernel() || schedule[index].space.mapping(to.address).is_some();
        if self.piece.rules.coarse_time { own.skip(begun - self.span).find(has_code).unwrap_or(begun) } else { begun }
    }

    /// `address` has no code, as `loss` says. A system call may have loaded some since it began, as for a module's init.
    pub(in crate::flow) fn catch_up(
        &mut self,
        address: Address,
        loss: Loss,
        blocks: &mut Blocks,
    ) -> Result<BlockId, Loss> {
        if !address.is_kernel() {
            return Err(loss);
        }
        (self.span, self.resolved) = (self.later_span(self.here.moved_to(address)), 0);
        self.locate(address, blocks)
    }

    /// The kernel is at `id`, where it leaves the running thread. The records of that come before and after.
    pub(in crate::flow) fn switch_thread(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let next = self.span_after_switch();
        self.is_span_early = false;
        if let Some(next) = next {
            self.close_run(Some(id), blocks, sink);
            (self.span, self.resolved) = (next, 0);
            self.open_run(Arrival::Switch, id, blocks, sink);
        }
    }

    /// `None` if a switch now would leave the slice as it is.
    pub(in crate::flow) fn span_after_switch(&self) -> Option<usize> {
        let (schedule, now) = (&self.piece.schedule, self.now());
        if self.is_span_early && now < schedule[self.span].start {
            return None;
        }
        let is_next =
            |&index: &usize| schedule[index].thread != schedule[index - 1].thread && schedule[index].end > now;
        (self.span + 1..schedule.len()).find(is_next)
    }
}
