//! The walker's rules for what happens on the way without changing it.

use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::sink::{Arrival, Sink};
use crate::flow::walk::{State, Walk, Way};
use crate::pt::clock::Stamp;
use crate::pt::scan::NonBranch;
use crate::units::{Address, Tsc};
use crate::x86::{self, Class};

impl Walk {
    /// Runs block `id` up to where `packet` was made. False if that is not in this block.
    pub(in crate::flow) fn reach_non_branch(
        &mut self,
        id: BlockId,
        packet: NonBranch,
        time: Stamp,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) -> bool {
        let (start, block) = (self.address(id, blocks), blocks[id]);
        let mut instructions = x86::instructions(start, blocks.bytes(id), self.here.mode).zip(0..);
        let found = instructions.find(|&((address, insn), _)| match packet {
            NonBranch::Fup(at) | NonBranch::Ptwrite { at: Some(at), .. } => address == at,
            NonBranch::Ptwrite { at: None, .. } => insn.is_ptwrite,
            NonBranch::Pip(_) => insn.class == Class::PageSwitch,
        });
        drop(instructions);
        let Some(((address, insn), before)) = found else { return false };
        // Passing the instruction keeps the next note of the same loop from being taken for this one.
        let is_passed =
            matches!(packet, NonBranch::Pip(_)) || (insn.is_ptwrite && matches!(packet, NonBranch::Ptwrite { .. }));
        let length = address.0.wrapping_sub(start.0) + if is_passed { insn.length.into() } else { 0 };
        self.execute(id, length as usize, before + u8::from(is_passed), time, blocks, sink);
        if let NonBranch::Ptwrite { value, .. } = packet {
            self.report_write(Some(address), value, time.time, sink);
        }
        self.take_item();
        match block.exit {
            Exit::By(class) if length == u64::from(block.length) => {
                self.follow(id, class, Way::Direct { taken: false }, blocks, sink)
            }
            _ => match self.locate(start.plus(length), blocks) {
                Ok(rest) => self.state = State::At(rest),
                Err(loss) => self.lose(loss, blocks, sink),
            },
        }
        self.apply_pip(packet, blocks, sink);
        true
    }

    /// Handles a note without the code that made it.
    pub(in crate::flow) fn pass_non_branch(
        &mut self,
        packet: NonBranch,
        time: Option<Tsc>,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        if let (NonBranch::Fup(at) | NonBranch::Ptwrite { at: Some(at), .. }, State::Lost(_)) = (packet, &self.state)
            && !self.piece.rules.dialect.lacks_branches
        {
            self.start(self.here.moved_to(at), blocks, sink);
        }
        if let NonBranch::Ptwrite { at, value } = packet {
            self.report_write(at, value, time, sink);
        }
        self.apply_pip(packet, blocks, sink);
    }

    fn apply_pip(&mut self, packet: NonBranch, blocks: &mut Blocks, sink: &mut impl Sink) {
        let NonBranch::Pip(guest) = packet else { return };
        if let State::At(id) = self.state {
            self.close_run(Some(id), blocks, sink);
            self.here.guest = Some(guest);
            self.open_run(Arrival::Switch, id, blocks, sink);
        }
        self.here.guest = Some(guest);
    }

    fn report_write<S: Sink>(&self, at: Option<Address>, value: u64, time: Option<Tsc>, sink: &mut S) {
        let span = if matches!(self.state, State::At(_)) { self.span } else { self.piece.span_at(Tsc::order(time)) };
        if S::LISTS
            && let Some(who) = self.who(span, time)
        {
            sink.write(who, at, value);
        }
    }
}
