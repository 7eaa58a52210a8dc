//! The instructions of a process's threads in one order of time, and the steps from each to its neighbours.

use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::flow::{Block, Collector, Fault, PieceFlow};
use super::memory::Memory;
use super::process::{Process, ThreadTurn};
use crate::flow::Blocks;
use crate::units::{Address, Nanos, Tsc, parse_number};

/// The pieces that were decoded last are kept, up to so many bytes.
const MAX_KEPT: usize = 64 << 20;

/// One instruction of one thread, which has yet to run. Their order is that of the replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub time: Tsc,
    /// Each of these is an index into what the one before names, starting from [`Process::threads`].
    pub thread: usize,
    pub turn: usize,
    pub block: usize,
    pub instruction: usize,
}

impl Position {
    /// It is no instruction, and comes before all that have this time.
    pub fn before(time: Tsc) -> Position {
        Position { time: time.just_before(), thread: usize::MAX, turn: 0, block: 0, instruction: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    pub fn precedes<T: Ord>(self, a: T, b: T) -> bool {
        if self == Direction::Forward { a < b } else { a > b }
    }

    /// The indices beyond `index`, of `length` in all.
    pub fn beyond(self, index: usize, length: usize) -> impl Iterator<Item = usize> {
        let next =
            move |&index: &usize| if self == Direction::Forward { Some(index + 1) } else { index.checked_sub(1) };
        std::iter::successors(next(&index), next).take_while(move |&index| index < length)
    }

    /// The index at which it enters `length` items.
    fn first_index(self, length: usize) -> Option<usize> {
        length.checked_sub(1).map(|last| if self == Direction::Forward { 0 } else { last })
    }

    pub fn reversed(self) -> Direction {
        if self == Direction::Forward { Direction::Backward } else { Direction::Forward }
    }
}

/// The blocks of one turn.
pub struct TurnFlow {
    pub flow: Rc<PieceFlow>,
    thread: usize,
    number: usize,
    turn: ThreadTurn,
}

impl TurnFlow {
    pub fn blocks(&self) -> &[Block] {
        self.flow.of_turn(self.turn.index)
    }

    pub fn addresses(&self, block: usize) -> &[Address] {
        self.flow.addresses(self.blocks()[block])
    }

    pub fn position(&self, block: usize, instruction: usize) -> Position {
        let time = self.blocks()[block].time.clamp(self.turn.start, self.turn.end);
        Position { time, thread: self.thread, turn: self.number, block, instruction }
    }

    fn entering(&self, block: usize, direction: Direction) -> Option<Position> {
        Some(self.position(block, direction.first_index(self.addresses(block).len())?))
    }

    /// The first of its instructions in `direction`.
    pub fn first(&self, direction: Direction) -> Option<Position> {
        self.entering(direction.first_index(self.blocks().len())?, direction)
    }

    /// The index of the first block whose first instruction comes after `position`.
    pub fn first_block_after(&self, position: Position) -> usize {
        let (mut low, mut high) = (0, self.blocks().len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.position(middle, 0) <= position { (middle + 1, high) } else { (low, middle) };
        }
        low
    }
}

pub struct Replay<'a> {
    pub process: Process<'a>,
    pub memory: Memory,
    /// With the index of its piece.
    fault: Option<(usize, Fault)>,
    blocks: Blocks,
    /// Each with the index of its piece, the latest last.
    kept: VecDeque<(usize, Rc<PieceFlow>)>,
}

impl<'a> Replay<'a> {
    pub fn new(process: Process<'a>) -> Result<Replay<'a>> {
        let fault = process.crash().and_then(|crash| {
            let thread = process.threads.iter().find(|thread| Some(thread.tid) == crash.tid)?;
            let time = process.recording.setup.clock()?.first_tsc_from(crash.time_ns? + Nanos(1));
            let turn = thread.turns.iter().rfind(|turn| turn.start < time)?;
            Some((turn.piece, Fault { address: Address(parse_number(crash.address.as_ref()?)?), turn: turn.index }))
        });
        Ok(Replay { memory: Memory::new(&process)?, process, fault, blocks: Blocks::default(), kept: VecDeque::new() })
    }

    pub fn is_kept(&self, piece: usize) -> bool {
        self.kept.iter().any(|&(kept, _)| kept == piece)
    }

    fn piece(&mut self, piece: usize) -> Result<Rc<PieceFlow>> {
        let known = self.kept.iter().rposition(|&(kept, _)| kept == piece).and_then(|index| self.kept.remove(index));
        let flow = match known {
            Some((_, flow)) => flow,
            None => self.decode(piece)?,
        };
        self.kept.push_back((piece, Rc::clone(&flow)));
        Ok(flow)
    }

    fn decode(&mut self, piece: usize) -> Result<Rc<PieceFlow>> {
        let mut size: usize = self.kept.iter().map(|(_, flow)| flow.footprint()).sum();
        while let Some((_, oldest)) = self.kept.pop_front_if(|_| size > MAX_KEPT) {
            size -= oldest.footprint();
        }
        let (indexed, fault) = (&self.process.pieces[piece], self.fault.filter(|&(own, _)| own == piece));
        let mut collector = Collector::new(indexed.starts, self.process.time.clone(), fault.map(|(_, fault)| fault));
        (self.process.index.walk(indexed, &mut self.blocks, &mut collector))
            .context("the trace cannot be read again; leave the recording alone while it is open")?;
        collector.flow.blocks.shrink_to_fit();
        Ok(Rc::new(collector.flow))
    }

    pub fn turn(&mut self, thread: usize, number: usize) -> Result<TurnFlow> {
        let turn = self.process.threads[thread].turns[number];
        Ok(TurnFlow { flow: self.piece(turn.piece)?, thread, number, turn })
    }

    pub fn address(&mut self, position: Position) -> Result<Address> {
        Ok(self.turn(position.thread, position.turn)?.addresses(position.block)[position.instruction])
    }

    /// The first instruction in `direction` among `turns` of a thread. A turn can have the kernel's flow alone.
    pub fn first_in_turns(
        &mut self,
        thread: usize,
        turns: impl Iterator<Item = usize>,
        direction: Direction,
    ) -> Result<Option<Position>> {
        for number in turns {
            if let Some(found) = self.turn(thread, number)?.first(direction) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// A thread's first instruction in `direction`.
    pub fn first_in_thread(&mut self, thread: usize, direction: Direction) -> Result<Option<Position>> {
        let length = self.process.threads[thread].turns.len();
        let turns = direction
            .first_index(length)
            .into_iter()
            .flat_map(|first| [first].into_iter().chain(direction.beyond(first, length)));
        self.first_in_turns(thread, turns, direction)
    }

    /// The same among `threads`.
    pub fn first_in_threads(&mut self, threads: &[usize], direction: Direction) -> Result<Option<Position>> {
        let bound = |&thread: &usize| {
            let turns = &self.process.threads[thread].turns;
            (if direction == Direction::Forward { turns[0].start } else { turns[turns.len() - 1].end }, thread)
        };
        let mut bounds = Vec::from_iter(threads.iter().map(bound));
        bounds.sort_by_key(|&(time, _)| if direction == Direction::Forward { time.get() } else { !time.get() });
        let mut best = None::<Position>;
        for (time, thread) in bounds {
            if best.is_none_or(|best| !direction.precedes(best.time, time)) {
                let found = self.first_in_thread(thread, direction)?;
                best = found.filter(|&found| best.is_none_or(|best| direction.precedes(found, best))).or(best);
            }
        }
        Ok(best)
    }

    /// The neighbour of `from` in its own thread, whether or not a gap lies between them.
    pub fn next(&mut self, from: Position, direction: Direction) -> Result<Option<Position>> {
        let turn = self.turn(from.thread, from.turn)?;
        if let Some(instruction) = direction.beyond(from.instruction, turn.addresses(from.block).len()).next() {
            return Ok(Some(Position { instruction, ..from }));
        }
        if let Some(block) = direction.beyond(from.block, turn.blocks().len()).next() {
            return Ok(turn.entering(block, direction));
        }
        self.first_in_turns(
            from.thread,
            direction.beyond(from.turn, self.process.threads[from.thread].turns.len()),
            direction,
        )
    }

    /// The turn that follows the first gap between two instructions of one thread, if there is any.
    pub fn gap_between(&self, a: Position, b: Position) -> Option<usize> {
        (a.turn.min(b.turn) + 1..=a.turn.max(b.turn))
            .find(|&turn| self.process.threads[a.thread].turns[turn].follows_gap)
    }

    /// The first instruction of `thread` from `now` on.
    pub fn first_from(&mut self, thread: usize, now: Position) -> Result<Option<Position>> {
        if thread == now.thread {
            return Ok(Some(now));
        }
        let turns = &self.process.threads[thread].turns;
        for number in turns.partition_point(|turn| turn.end < now.time)..turns.len() {
            let turn = self.turn(thread, number)?;
            let block = turn.first_block_after(now);
            if block < turn.blocks().len() {
                return Ok(Some(turn.position(block, 0)));
            }
        }
        Ok(None)
    }

    /// Where `thread` stands while the replay is at `now`. Past its end, and in a gap, that is where it was last seen.
    pub fn position_of(&mut self, thread: usize, now: Position) -> Result<Option<Position>> {
        let Some(next) = self.first_from(thread, now)? else {
            return self.first_in_thread(thread, Direction::Backward);
        };
        let may_be_in_gap = thread != now.thread && (next.block, next.instruction) == (0, 0);
        let before = if may_be_in_gap { self.next(next, Direction::Backward)? } else { None };
        Ok(before.filter(|&before| self.gap_between(before, next).is_some()).or(Some(next)))
    }
}
