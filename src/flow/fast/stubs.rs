//! What to do when the machine stops at a stub: compile more, learn a target, or call in the walker.

use super::compiler::{Entry, Lag, Stub, StubKind, is_numbered};
use super::native::{Label, TargetKey};
use super::program::Program;
use super::stops::{Cause, Stops};
use super::tokens::{Token, Tokens};
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::tag::Tag;
use crate::flow::walk::Walk;
use crate::units::Address;
use crate::x86::Class;

pub(super) enum Served {
    Resumes,
    /// The walker goes on with this block, once the sink has been told of its call.
    Calls(Tag, BlockId),
    NeedsWalker(BlockId, Lag),
}

impl Program {
    #[inline(never)]
    pub(super) fn serve(
        &mut self,
        number: usize,
        walk: &Walk,
        tokens: &Tokens,
        blocks: &mut Blocks,
        stops: &mut Stops,
    ) -> Served {
        let stub = self.compiled.stubs[number];
        let ahead = tokens.starting_at(self.machine.cursor(stub.lag.tokens).ordinal());
        let outcome = match self.compiler(blocks).is_full() {
            true => Err(Cause::NewCode),
            false => self.find_way(number, walk, ahead, blocks),
        };
        match (outcome, stub.kind) {
            (Ok(label), StubKind::Indirect { .. } | StubKind::Return { .. }) => {
                self.resume(label, Cause::NewTarget, stops)
            }
            (Ok(label), _) => self.resume(label, Cause::NewCode, stops),
            (Err(_), StubKind::Callee { .. }) => {
                Served::Calls(Tag::entering(blocks[stub.block].number, None), stub.block)
            }
            (Err(cause), _) => {
                stops.count(cause);
                Served::NeedsWalker(stub.block, stub.lag)
            }
        }
    }

    fn resume(&mut self, label: Label, cause: Cause, stops: &mut Stops) -> Served {
        stops.count(cause);
        self.machine.resume_at(label);
        Served::Resumes
    }

    /// Where to resume from stub `number`, or why only the walker can.
    fn find_way(&mut self, number: usize, walk: &Walk, ahead: &[Token], blocks: &mut Blocks) -> Result<Label, Cause> {
        let stub = self.compiled.stubs[number];
        match stub.kind {
            StubKind::Walker => Err(Cause::Block),
            StubKind::Onward { branch } => Ok(self.compiler(blocks).onward(stub, branch, ahead)),
            StubKind::Callee { branch } => {
                let label = self.compiler(blocks).entry(stub.block, Entry::Call, ahead);
                self.machine.code.redirect(branch, label);
                Ok(label)
            }
            _ if ahead[0] == Token::NearEvent => Err(Cause::Event),
            StubKind::Conditional { branch, expected_taken } if ahead[0] == Token::of_tnt(!expected_taken) => {
                self.compiler(blocks).other_way(number, branch, !expected_taken, ahead).ok_or(Cause::Branch)
            }
            StubKind::Conditional { .. } => Err(Cause::Branch),
            StubKind::Return { start, branch } => {
                self.learn_return(stub, walk, ahead, blocks).ok_or(Cause::Return)?;
                self.compiler(blocks).return_by_tip(number, branch);
                Ok(start)
            }
            StubKind::Indirect { start } if blocks[stub.block].exit == Exit::By(Class::Return) => self
                .learn_return(stub, walk, ahead, blocks)
                .and_then(|is_new| is_new.then_some(start))
                .ok_or(Cause::Return),
            StubKind::Indirect { start } => {
                self.learn_target(stub, walk, ahead, blocks).map(|()| start).ok_or(Cause::Branch)
            }
        }
    }

    /// The address of the next item and its block, if that is a TIP which stays in its half of the address space.
    fn next_target(&self, stub: Stub, walk: &Walk, blocks: &mut Blocks) -> Option<(Address, BlockId)> {
        let (here, view) = (walk.running().here(), walk.running().view());
        let address = walk.reader().period().item(self.machine.cursor(stub.lag.tokens))?.tip()?;
        let block =
            (address.is_kernel() == here.address.is_kernel()).then(|| blocks.find(here.moved_to(address), view))??;
        is_numbered(block, &blocks[block]).then_some((address, block))
    }

    /// If the return is not compressed and leads to where its call was made, says whether its target was new.
    fn learn_return(&mut self, stub: Stub, walk: &Walk, ahead: &[Token], blocks: &mut Blocks) -> Option<bool> {
        let back = self.machine.latest_call().filter(|_| ahead[0] == Token::Tip)?;
        let (address, block) = self.next_target(stub, walk, blocks)?;
        (block == back).then(|| self.machine.learn_return(address, block))
    }

    /// `None` unless the indirect branch can now be taken.
    fn learn_target(&mut self, stub: Stub, walk: &Walk, ahead: &[Token], blocks: &mut Blocks) -> Option<()> {
        let (address, id) = self.next_target(stub, walk, blocks)?;
        let (from, to) = (&blocks[stub.block], &blocks[id]);
        let (jump, how) =
            (TargetKey::jump_from(from.number), blocks.function(stub.block).jump_to(blocks.function(id), from.role));
        let (key, entry) = match (to.is_entry, from.number == to.number) {
            _ if from.exit == Exit::By(Class::IndirectCall) => (TargetKey::CALL, Entry::Call),
            (false, true) => (jump, Entry::Plain),
            (true, _) => (jump, Entry::Tail(how)),
            _ => return None,
        };
        // After a deferred TIP, its TNT bits come first.
        let label = self.compiler(blocks).entry(id, entry, &ahead[usize::from(ahead[0] == Token::Tip)..]);
        self.machine.learn_target(key, address, label).then_some(())
    }
}
