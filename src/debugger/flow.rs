//! The user code that one piece ran, block by block, with the return addresses beneath each block.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::code::Space;
use crate::flow::{Executed, KernelEntry, KernelEntryKind, MetFunction, Opening, Sink};
use crate::profile::PieceStarts;
use crate::stacks::StackId;
use crate::units::{Address, Tsc};
use crate::x86;

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub time: Tsc,
    /// Indices into [`PieceFlow::codes`] and [`PieceFlow::frames`].
    pub code: u32,
    pub frame: u32,
}

/// What lies beneath a running function.
#[derive(Clone, Copy, Debug)]
pub enum Frame {
    /// It is the innermost function of this stack of the index.
    Start(StackId),
    Call {
        caller: u32,
        returns_to: Address,
    },
}

#[derive(Debug, Default)]
pub struct PieceFlow {
    pub blocks: Vec<Block>,
    /// The blocks of each of the piece's turns.
    pub turns: Vec<Range<usize>>,
    /// For each distinct block, the address of each of its instructions.
    pub codes: Vec<Box<[Address]>>,
    pub frames: Vec<Frame>,
}

impl PieceFlow {
    pub fn of_turn(&self, index: usize) -> &[Block] {
        self.turns.get(index).map_or(&[], |range| &self.blocks[range.clone()])
    }

    pub fn addresses(&self, block: Block) -> &[Address] {
        &self.codes[block.code as usize]
    }

    pub fn footprint(&self) -> usize {
        size_of_val(&self.blocks[..]) + size_of_val(&self.frames[..]) + 64 * self.codes.len()
    }
}

/// The instruction at which a thread has crashed. It has not run, so the trace has no block for it.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub address: Address,
    /// The index of its turn in its piece.
    pub turn: usize,
}

/// The sink that makes a [`PieceFlow`].
pub struct Collector<'a> {
    pub flow: PieceFlow,
    starts: &'a PieceStarts,
    window: Range<Tsc>,
    fault: Option<Fault>,
    /// Whether the last block stands for a fault, from which its thread may yet come back.
    has_faulted: bool,
    /// By their address and length, and the function that they are of.
    codes: FxHashMap<(Address, usize, u32), u32>,
    next_run: u32,
    frame: u32,
    time: Tsc,
    next_address: Address,
}

impl<'a> Collector<'a> {
    pub fn new(starts: &'a PieceStarts, window: Range<Tsc>, fault: Option<Fault>) -> Collector<'a> {
        Collector {
            flow: PieceFlow::default(),
            starts,
            window,
            fault,
            has_faulted: false,
            codes: FxHashMap::default(),
            next_run: 0,
            frame: 0,
            time: Tsc::EARLIEST,
            next_address: Address(0),
        }
    }

    fn enter(&mut self, frame: Frame) {
        self.frame = self.flow.frames.len() as u32;
        self.flow.frames.push(frame);
    }

    #[inline]
    fn add_block(&mut self, code: u32) {
        let PieceFlow { blocks, turns, .. } = &mut self.flow;
        let Some(turn) = turns.last_mut().filter(|_| self.window.contains(&self.time)) else { return };
        blocks.truncate(blocks.len() - usize::from(std::mem::take(&mut self.has_faulted)));
        blocks.push(Block { time: self.time, code, frame: self.frame });
        turn.end = blocks.len();
    }
}

impl Sink for Collector<'_> {
    const LISTS: bool = true;

    fn open(&mut self, opening: Opening, _: MetFunction) {
        if self.starts.turn_from(self.next_run).is_some() {
            self.flow.turns.push(self.flow.blocks.len()..self.flow.blocks.len());
            (self.time, self.has_faulted) = (Tsc::order(opening.stamp.time), false);
        }
        self.enter(Frame::Start(self.starts.runs.get(self.next_run as usize).map_or(StackId::EMPTY, |run| run.stack)));
        self.next_run += 1;
    }

    fn execute(&mut self, Executed { who, address, place, bytes, mode, .. }: Executed<'_>) {
        self.time = self.time.max(Tsc::order(who.time));
        if place.function.space() != Space::User {
            return;
        }
        self.next_address = address.plus(bytes.len() as u64);
        let codes = &mut self.flow.codes;
        let code = *self.codes.entry((address, bytes.len(), place.function.0)).or_insert_with(|| {
            codes.push(x86::instructions(address, bytes, mode).map(|(address, _)| address).collect());
            codes.len() as u32 - 1
        });
        if !codes[code as usize].is_empty() {
            self.add_block(code);
        }
    }

    fn enter_kernel(&mut self, KernelEntry { kind, address, .. }: KernelEntry) {
        let is_crash =
            self.fault.is_some_and(|fault| (fault.turn + 1, fault.address) == (self.flow.turns.len(), address));
        if is_crash && kind == KernelEntryKind::Interrupt && self.window.contains(&self.time) {
            self.flow.codes.push([address].into());
            self.add_block(self.flow.codes.len() as u32 - 1);
            self.has_faulted = true;
        }
    }

    fn call(&mut self, _: MetFunction) {
        self.enter(Frame::Call { caller: self.frame, returns_to: self.next_address });
    }

    fn back(&mut self) {
        if let Some(&Frame::Call { caller, .. }) = self.flow.frames.get(self.frame as usize) {
            self.frame = caller;
        }
    }
}
