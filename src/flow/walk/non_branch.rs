//! Packets that belong to an instruction which is no branch: PTWRITE, a lone FUP, and a guest's PIP.

use super::{State, Walk, Way};
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::sink::{Arrival, Sink};
use crate::pt::clock::Stamp;
use crate::pt::scan::NonBranch;
use crate::units::Tsc;
use crate::x86::{self, Class};

impl Walk {
    /// Runs block `id` up to the instruction that `packet` belongs to. False if that is not in this block.
    pub(super) fn reach_non_branch(
        &mut self,
        id: BlockId,
        packet: NonBranch,
        stamp: Stamp,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) -> bool {
        let start = self.running.address(id, blocks);
        let block = blocks[id];
        let found =
            x86::instructions(start, blocks.bytes(id), self.running.mode()).zip(0..).find(|&((address, insn), _)| {
                match packet {
                    NonBranch::Fup(at) | NonBranch::Ptwrite { at: Some(at), .. } => address == at,
                    NonBranch::Ptwrite { at: None, .. } => insn.is_ptwrite,
                    NonBranch::Pip(_) => insn.class == Class::PageSwitch,
                }
            });
        let Some(((address, insn), before)) = found else { return false };
        // The instruction that wrote the packet runs too. Otherwise the next packet would be matched with it again.
        let is_run = match packet {
            NonBranch::Pip(_) => true,
            NonBranch::Ptwrite { .. } => insn.is_ptwrite,
            NonBranch::Fup(_) => false,
        };
        let length = address.0.wrapping_sub(start.0) + if is_run { insn.length.into() } else { 0 };
        self.execute(id, length as usize, before + u8::from(is_run), stamp, blocks, sink);
        if let NonBranch::Ptwrite { value, .. } = packet {
            self.list_write(Some(address), value, stamp.time, sink);
        }
        self.reader.take_item();
        match block.exit {
            Exit::By(class) if length == u64::from(block.length) => {
                self.follow(id, class, Way::Direct { taken: false }, blocks, sink);
            }
            _ => match self.running.locate(start.plus(length), blocks) {
                Ok(rest) => self.state = State::At(rest),
                Err(loss) => self.lose(loss, blocks, sink),
            },
        }
        self.apply_pip(packet, blocks, sink);
        true
    }

    /// Handles a packet whose instruction the flow has not reached. If the flow is lost, its address finds it again.
    pub(super) fn pass_non_branch(
        &mut self,
        packet: NonBranch,
        time: Option<Tsc>,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        if let NonBranch::Fup(at) | NonBranch::Ptwrite { at: Some(at), .. } = packet
            && matches!(self.state, State::Lost(_))
            && !self.piece.rules.dialect.lacks_branches
        {
            self.start(self.running.at(at), blocks, sink);
        }
        if let NonBranch::Ptwrite { at, value } = packet {
            self.list_write(at, value, time, sink);
        }
        self.apply_pip(packet, blocks, sink);
    }

    /// Unless a guest's threads are known, each of its address spaces has its own call stack, so a change of it ends
    /// the run.
    fn apply_pip(&mut self, packet: NonBranch, blocks: &mut Blocks, sink: &mut impl Sink) {
        let NonBranch::Pip(guest) = packet else { return };
        if let (&State::At(id), None) = (&self.state, self.running.guest_cursor) {
            self.close_run(Some(id), blocks, sink);
            self.running.enter_guest(guest);
            self.open_run(Arrival::Switch, id, blocks, sink);
        } else {
            self.running.enter_guest(guest);
        }
    }
}
