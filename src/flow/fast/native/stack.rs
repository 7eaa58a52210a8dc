//! The stack that generated code runs on: a copy of the walker's open calls, with an address of code for each.

use std::io;
use std::mem::offset_of;

use memmap2::MmapMut;

use super::layout::Slot;
use crate::flow::blocks::BlockId;
use crate::flow::walk::{MAX_OPEN_CALLS, Return, ReturnStack};

/// A call that makes it this deep stops the machine. At the next, the walker closes the thread's run.
pub const MAX_DEPTH: usize = MAX_OPEN_CALLS - 1;
/// Beneath the deepest call: for the routines, for any signal's frame and handler, and for as many calls again, so that
/// no mistake in the frames of the sums could make it overflow.
const SPARE_BYTES: usize = (256 << 10) + MAX_DEPTH * size_of::<Slot>();
const WORD: usize = size_of::<usize>();

/// The slot at depth zero is the walker's. Beneath the latest slot lies the address at which to resume.
#[derive(Debug)]
pub(super) struct Stack {
    memory: MmapMut,
    pub depth: usize,
}

impl Stack {
    pub fn new() -> io::Result<Stack> {
        let mut stack = Stack { memory: MmapMut::map_anon(Stack::offset(0) + size_of::<Slot>())?, depth: 0 };
        stack.set(0, Slot { returns_to: 0, block: 0, owner: Slot::WALKER_ONLY });
        Ok(stack)
    }

    #[inline]
    fn offset(depth: usize) -> usize {
        SPARE_BYTES + (MAX_DEPTH - depth) * size_of::<Slot>()
    }

    #[inline]
    fn read<const N: usize>(&self, offset: usize) -> [u8; N] {
        *self.memory[offset..].first_chunk().expect("the offset is that of a slot")
    }

    #[inline]
    fn write<const N: usize>(&mut self, offset: usize, bytes: [u8; N]) {
        self.memory[offset..][..N].copy_from_slice(&bytes);
    }

    #[inline]
    fn get(&self, depth: usize) -> Slot {
        let offset = Stack::offset(depth);
        Slot {
            returns_to: u64::from_le_bytes(self.read(offset + offset_of!(Slot, returns_to))),
            block: u32::from_le_bytes(self.read(offset + offset_of!(Slot, block))),
            owner: u32::from_le_bytes(self.read(offset + offset_of!(Slot, owner))),
        }
    }

    #[inline]
    fn set(&mut self, depth: usize, slot: Slot) {
        let offset = Stack::offset(depth);
        self.write(offset + offset_of!(Slot, returns_to), slot.returns_to.to_le_bytes());
        self.write(offset + offset_of!(Slot, block), slot.block.to_le_bytes());
        self.write(offset + offset_of!(Slot, owner), slot.owner.to_le_bytes());
    }

    /// The stack pointer to resume with, and its limit.
    #[inline]
    pub fn pointers(&mut self) -> (usize, usize) {
        let start = self.memory.as_mut_ptr() as usize;
        (start + Stack::offset(self.depth) - WORD, start + Stack::offset(MAX_DEPTH))
    }

    #[inline]
    pub fn stop_at(&mut self, pointer: usize) {
        self.depth = MAX_DEPTH - (pointer + WORD - self.pointers().1) / size_of::<Slot>();
    }

    #[inline]
    pub fn resume_address(&self) -> usize {
        usize::from_le_bytes(self.read(Stack::offset(self.depth) - WORD))
    }

    #[inline]
    pub fn resume_at(&mut self, address: usize) {
        self.write(Stack::offset(self.depth) - WORD, address.to_le_bytes());
    }

    /// Where the latest call returns to. `None` if only the walker can take that return.
    pub fn latest(&self) -> Option<BlockId> {
        Some(self.get(self.depth)).filter(|slot| slot.owner != Slot::WALKER_ONLY).map(|slot| BlockId(slot.block))
    }

    /// Catches up with what the walker has done since `copy_to`. `code_of` gives the address of a block's code.
    #[inline]
    pub fn copy_from(&mut self, calls: &ReturnStack, mut code_of: impl FnMut(BlockId) -> Option<usize>) {
        self.depth = self.depth.min(calls.marked());
        for call in &calls.open()[self.depth..] {
            let code = call.is_plain().then(|| code_of(call.block)).flatten();
            let owner = if code.is_some() { Slot::SHARED } else { Slot::WALKER_ONLY };
            self.depth += 1;
            self.set(self.depth, Slot { returns_to: code.unwrap_or(0) as u64, block: call.block.0, owner });
        }
    }

    /// Tells the walker what generated code has done since `copy_from`.
    #[inline]
    pub fn copy_to(&mut self, calls: &mut ReturnStack) {
        let old_calls = (0..=self.depth).rfind(|&depth| self.get(depth).owner != Slot::NEW).unwrap_or(0);
        calls.truncate(old_calls);
        for depth in old_calls + 1..=self.depth {
            let slot = Slot { owner: Slot::SHARED, ..self.get(depth) };
            self.set(depth, slot);
            calls.push(Return::plain(BlockId(slot.block)));
        }
        calls.mark();
    }
}
