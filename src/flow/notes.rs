//! The walker's rules for what happens on the way without changing it.

use super::blocks::{BlockId, Blocks, Exit};
use super::sink::{Arrival, Sink};
use super::walk::{State, Walk, Way};
use crate::pt::clock::Stamp;
use crate::pt::scan::Note;
use crate::units::{Address, Tsc};
use crate::x86::{self, Class};

impl Walk {
    /// Runs block `id` up to where `note` was made. False if that is not in this block.
    pub(super) fn reach_note(
        &mut self,
        id: BlockId,
        note: Note,
        time: Stamp,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) -> bool {
        let (start, block) = (self.address(id, blocks), blocks[id]);
        let mut instructions = x86::instructions(start, blocks.bytes(id), self.here.mode).zip(0..);
        let found = instructions.find(|&((address, insn), _)| match note {
            Note::Passed(at) | Note::Wrote { at: Some(at), .. } => address == at,
            Note::Wrote { at: None, .. } => insn.is_ptwrite,
            Note::Paging(_) => insn.class == Class::PageSwitch,
        });
        drop(instructions);
        let Some(((address, insn), before)) = found else { return false };
        // Passing the instruction keeps the next note of the same loop from being taken for this one.
        let is_passed = matches!(note, Note::Paging(_)) || (insn.is_ptwrite && matches!(note, Note::Wrote { .. }));
        let length = address.0.wrapping_sub(start.0) + if is_passed { insn.length.into() } else { 0 };
        self.execute(id, length as usize, before + u8::from(is_passed), time, blocks, sink);
        if let Note::Wrote { value, .. } = note {
            self.report_write(Some(address), value, time.time, sink);
        }
        self.take_entry();
        match block.exit {
            Exit::By(class) if length == u64::from(block.length) => {
                self.follow(id, class, Way::Direct { taken: false }, blocks, sink)
            }
            _ => match self.locate(start.plus(length), blocks) {
                Ok(rest) => self.state = State::At(rest),
                Err(loss) => self.lose(loss, blocks, sink),
            },
        }
        self.take_note_of_paging(note, blocks, sink);
        true
    }

    /// Handles a note without the code that made it.
    pub(super) fn pass_note(&mut self, note: Note, time: Tsc, blocks: &mut Blocks, sink: &mut impl Sink) {
        if let (Note::Passed(at) | Note::Wrote { at: Some(at), .. }, State::Lost(_)) = (note, &self.state)
            && !self.piece.rules.dialect.lacks_branches
        {
            self.start(self.here.moved_to(at), blocks, sink);
        }
        if let Note::Wrote { at, value } = note {
            self.report_write(at, value, time, sink);
        }
        self.take_note_of_paging(note, blocks, sink);
    }

    fn take_note_of_paging(&mut self, note: Note, blocks: &mut Blocks, sink: &mut impl Sink) {
        let Note::Paging(guest) = note else { return };
        if let State::At(id) = self.state {
            self.close_run(Some(id), blocks, sink);
            self.here.guest = Some(guest);
            self.open_run(Arrival::Switch, id, blocks, sink);
        }
        self.here.guest = Some(guest);
    }

    fn report_write<S: Sink>(&self, at: Option<Address>, value: u64, time: Tsc, sink: &mut S) {
        let slice = if matches!(self.state, State::At(_)) { self.slice } else { self.piece.slice_at(time) };
        if S::LISTS
            && let Some(occasion) = self.occasion(slice, time)
        {
            sink.write(occasion, at, value);
        }
    }
}
