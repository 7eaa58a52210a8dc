//! The plain walker: follows the code one block at a time. `events` holds its other half.

use std::collections::VecDeque;

use super::blocks::{BlockId, Blocks, Exit};
use super::piece::{Piece, Slice};
use super::returns::{Kind, Return, Returns};
use super::sink::{Arrival, Branch, BranchKind, Discard, Loss, Outage, Sink, Site};
use crate::code::Place;
use crate::pt::clock::Stamp;
use crate::pt::scan::{Cursor, Engine, Entry, Event, Evidence, Position, Scanner};
use crate::units::{Address, Tsc};
use crate::x86::{Class, Mode, Undecodable};

/// A run ends when this many of its calls are open, to bound a decoder's memory.
pub(super) const MAX_OPEN_CALLS: usize = 1 << 16;
/// How far to follow a loop that needs no packet before concluding that the code is not what ran.
const MAX_IDLE_BLOCKS: u32 = 1000;

#[derive(Debug)]
pub(super) enum State {
    /// The next instruction is the first of this block. A run is open.
    At(BlockId),
    /// Tracing is off. A run is open if it is known where the thread should go on.
    Off(Option<BlockId>),
    /// The flow is unknown until the trace gives an address.
    Lost(Outage),
    /// The replayed bytes ended here while tracing was on.
    Replayed(Position),
    Done,
}

/// Where the branch that ends a block leads.
enum Way {
    /// To a successor of the block: its branch's target, or else the next instruction.
    Direct {
        taken: bool,
    },
    /// To the latest return address.
    Compressed,
    Target(Position),
    /// Out of the traced code.
    Off(Option<Address>),
}

/// The decoding of one piece.
#[derive(Debug)]
pub struct Walk {
    pub(super) piece: Piece,
    scanner: Scanner,
    pub(super) evidence: Evidence,
    pub(super) cursor: Cursor,
    pub(super) state: State,
    pub(super) is_replaying: bool,
    pub(super) slice: usize,
    pub(super) mode: Mode,
    /// Up to which entry the fast path has looked up targets, for this slice and mode.
    pub(super) resolved: u32,
    pub(super) returns: Returns,
    /// What the processor remembers beneath those. Its stack belongs to the ring, not to a thread.
    pub(super) older_returns: VecDeque<Address>,
    /// The latest loss since the last PSB, which explains a return whose call went unseen.
    pub(super) last_loss: Option<Loss>,
    /// How many blocks that might loop have been passed since the evidence was at this point.
    idle: (Cursor, u32),
}

impl Walk {
    pub fn new(piece: Piece, engine: Engine) -> Walk {
        let is_replaying = piece.replay != 0;
        let after_loss = piece.breaks.before.clone();
        let after_loss =
            after_loss.map(|(loss, start)| Outage { loss, cpu: piece.cpu, start, end: start, is_new: false });
        let mut walk = Walk {
            scanner: Scanner::new(engine, piece.clock, is_replaying.then_some(piece.replay)),
            piece,
            evidence: Evidence::default(),
            cursor: Cursor::default(),
            last_loss: after_loss.as_ref().map(|outage| outage.loss.clone()),
            state: after_loss.map_or(State::Off(None), State::Lost),
            is_replaying,
            slice: 0,
            mode: Mode::Bits64,
            resolved: 0,
            returns: Returns::default(),
            older_returns: VecDeque::new(),
            idle: (Cursor::default(), 0),
        };
        walk.scan();
        walk
    }

    pub(super) fn is_replaying(&self) -> bool {
        self.is_replaying
    }

    /// Passes over what an earlier piece has reported.
    pub fn replay(&mut self, blocks: &mut Blocks) {
        while self.is_replaying && self.step(blocks, &mut Discard) {}
    }

    /// The time of whatever comes next, by which the walks of several rings can take turns.
    pub fn next_time(&self) -> Tsc {
        match (&self.state, self.evidence.event(self.entry())) {
            (State::Off(_), Some((_, Stamp { time, .. }))) => {
                time.max(self.piece.timeline[self.piece.slice_at(time)].start)
            }
            _ => self.now().max(self.slice().start),
        }
    }

    /// Handles one block or one event. False once the piece is done.
    pub fn step(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) -> bool {
        match self.state {
            State::At(id) => self.walk(id, blocks, sink),
            State::Off(_) | State::Lost(_) => self.seek(blocks, sink),
            State::Replayed(position) => {
                self.state = State::Off(None);
                self.take_up(position, self.slice, blocks, sink);
            }
            State::Done => return false,
        }
        true
    }

    fn scan(&mut self) {
        self.scanner.scan(&self.piece.bytes, &mut self.evidence);
        (self.cursor, self.idle, self.resolved) = Default::default();
    }

    pub(super) fn entry(&self) -> Entry {
        self.evidence.entry(self.cursor).expect("the evidence is renewed when its last entry is taken")
    }

    /// Moves past the next entry, which must not be the end.
    pub(super) fn take_entry(&mut self) {
        self.cursor.entry += 1;
        if self.evidence.entry(self.cursor).is_none() {
            self.scan();
        }
    }

    /// The next event, if no branch result comes before it.
    pub(super) fn due_event(&self) -> Option<(Event, Stamp)> {
        let entry = self.entry();
        self.evidence.event(entry).filter(|_| entry.bit == self.cursor.bit)
    }

    pub(super) fn now(&self) -> Tsc {
        self.stamp().time
    }

    pub(super) fn stamp(&self) -> Stamp {
        self.evidence.stamp(self.cursor.ordinal())
    }

    pub(super) fn slice(&self) -> &Slice {
        &self.piece.timeline[self.slice]
    }

    pub(super) fn locate(&self, position: Position, blocks: &mut Blocks) -> Result<BlockId, Loss> {
        blocks.locate(position, &self.slice().space)
    }

    pub(super) fn position(&self, id: BlockId, blocks: &mut Blocks) -> Position {
        blocks.position(id, &self.slice().space)
    }

    fn walk(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let (block, due) = (blocks[id], self.due_event());
        if let Some((event, time)) = due
            && self.interrupt(id, event, time, blocks, sink)
        {
            return;
        }
        let class = match block.exit {
            Exit::By(class) if !block.is_endless || (due.is_some() && self.may_idle()) => class,
            Exit::Undecodable(why) => {
                let (path, offset) = blocks.origin(id);
                let is_unknown = why == Undecodable::Unknown;
                let loss = if is_unknown { Loss::UnknownInstruction(path, offset) } else { Loss::NoBytes(path) };
                return self.lose(loss, blocks, sink);
            }
            Exit::By(_) | Exit::Outside => return self.lose(Loss::Mismatch(blocks.origin(id).0), blocks, sink),
        };
        let Some(way) = self.choose_way(id, class, blocks) else { return self.dead_end(id, blocks, sink) };
        self.execute(id, block.length.into(), block.instructions, self.stamp(), blocks, sink);
        self.follow(id, class, way, blocks, sink);
    }

    /// Stops in block `id` if `event` strikes there, and handles the event.
    fn interrupt(&mut self, id: BlockId, event: Event, time: Stamp, blocks: &mut Blocks, sink: &mut impl Sink) -> bool {
        let start = self.position(id, blocks);
        let address = match event {
            Event::Stop { .. } | Event::Far(_) => return false,
            Event::Async { from, .. } | Event::Sync(Some(Position { address: from, .. })) => from,
            // Nothing says that any more was executed.
            Event::Start(_) | Event::Sync(None) | Event::Overflow | Event::Corrupt | Event::Cut | Event::End => {
                start.address
            }
        };
        let length = address.0.wrapping_sub(start.address.0);
        let Some(instructions) = blocks.instructions_before(id, length) else { return false };
        let time = if matches!(event, Event::Async { .. } | Event::Sync(Some(_))) { time } else { self.stamp() };
        self.execute(id, length as usize, instructions, time, blocks, sink);
        let position = Position { address, ..start };
        self.state = State::Off(Some(self.locate(position, blocks).unwrap_or(id)));
        self.handle_event(Some(position), blocks, sink);
        true
    }

    fn may_idle(&mut self) -> bool {
        self.idle = (self.cursor, if self.idle.0 == self.cursor { self.idle.1 + 1 } else { 0 });
        self.idle.1 < MAX_IDLE_BLOCKS
    }

    /// Takes the evidence that the branch at the end of `id` needs. `None` if the trace has other ideas.
    fn choose_way(&mut self, id: BlockId, class: Class, blocks: &mut Blocks) -> Option<Way> {
        let entry = self.entry();
        let result = (self.cursor.bit < entry.bit).then(|| self.evidence.window(self.cursor.bit) >> 63 != 0);
        let way = match (class, result, self.due_event().map(|(event, _)| event)) {
            // An address filter can end the trace at a direct branch.
            (Class::Jump | Class::Call, _, Some(Event::Stop { to: Some(to) })) if self.target(id, blocks) == to => {
                Way::Off(Some(to))
            }
            (Class::Jump | Class::Call, ..) => return Some(Way::Direct { taken: true }),
            (Class::Plain | Class::CallNext, ..) => return Some(Way::Direct { taken: false }),
            (Class::Conditional, Some(taken), _) => {
                self.cursor.bit += 1;
                return Some(Way::Direct { taken });
            }
            // A return is compressed exactly when a result precedes the next target.
            (Class::Return, Some(taken), _) => {
                self.cursor.bit += u32::from(taken);
                return taken.then_some(Way::Compressed);
            }
            (_, _, Some(Event::Stop { to })) => Way::Off(to),
            (Class::Conditional, ..) => return None,
            (_, _, Some(Event::Far(position))) => Way::Target(position),
            // Results may remain: the target can be deferred until after those of later branches.
            _ => Way::Target(Position { address: entry.target()?, mode: self.mode }),
        };
        self.take_entry();
        Some(way)
    }

    fn target(&self, id: BlockId, blocks: &mut Blocks) -> Address {
        let target = blocks.successor(id, true);
        self.position(target, blocks).address
    }

    /// The evidence does not fit the branch at the end of `id`.
    fn dead_end(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let entry = self.entry();
        match self.evidence.event(entry) {
            // A deferred target was lost with the rest, and the event says why.
            Some((Event::Overflow | Event::Corrupt | Event::End, _)) if blocks[id].exit != Exit::By(Class::Return) => {
                self.cursor.bit = entry.bit;
            }
            _ => self.lose(Loss::Mismatch(blocks.origin(id).0), blocks, sink),
        }
    }

    fn execute<S: Sink>(
        &self,
        id: BlockId,
        length: usize,
        instructions: u8,
        now: Stamp,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        if S::LISTS {
            let Position { address, mode } = self.position(id, blocks);
            sink.execute(self.slice().thread, address, &blocks.bytes(id)[..length], mode);
        }
        sink.retire(instructions.into(), now);
    }

    fn follow<S: Sink>(&mut self, from: BlockId, class: Class, way: Way, blocks: &mut Blocks, sink: &mut S) {
        let is_listed = S::LISTS && (class == Class::CallNext || !matches!(way, Way::Direct { taken: false }));
        let position = match way {
            Way::Direct { taken } => {
                let next = blocks.successor(from, taken);
                self.position(next, blocks)
            }
            Way::Compressed => match (self.returns.top(), self.older_returns.back()) {
                (Some(back), _) => self.position(back.block, blocks),
                (None, Some(&address)) => Position { address, mode: self.mode },
                (None, None) => return self.lose_unseen_call(from, blocks, sink),
            },
            Way::Target(position) => position,
            Way::Off(to) => {
                self.list_branch(from, class, to.map(|address| Site { address, place: None }), blocks, sink);
                return self.state = State::Off(Some(blocks.successor(from, false)));
            }
        };
        let to = match way {
            Way::Direct { taken } => match blocks.successor(from, taken) {
                next if blocks[next].exit != Exit::Outside => Ok(next),
                _ if self.may_idle() => self.locate(position, blocks),
                _ => Err(Loss::Mismatch(blocks.origin(from).0)),
            },
            _ => self.locate(position, blocks),
        };
        if is_listed {
            let place = to.as_ref().ok().map(|&to| blocks[to].place);
            self.list_branch(from, class, Some(Site { address: position.address, place }), blocks, sink);
        }
        self.mode = position.mode;
        match to {
            Ok(to) => self.transfer(from, class, to, blocks, sink),
            Err(loss) => self.lose(loss, blocks, sink),
        }
    }

    /// Tells the sink what a branch means for the call stack.
    fn transfer(&mut self, from: BlockId, class: Class, to: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let function = blocks[to].place.function;
        self.state = State::At(to);
        match class {
            Class::Call | Class::IndirectCall => {
                let back = blocks.successor(from, false);
                let is_astray =
                    blocks[back].exit == Exit::Outside || blocks[back].place.function != blocks[from].place.function;
                self.returns.push(Return::new(if is_astray { Kind::Astray } else { Kind::Near }, back));
                sink.call(function);
                if self.returns.depth >= MAX_OPEN_CALLS {
                    self.close_run(Some(to), blocks, sink);
                    self.open_run(Arrival::Resume, to, blocks, sink);
                }
            }
            Class::Return if let Some(call) = self.returns.top().filter(|call| call.block == to) => {
                self.returns.depth -= 1;
                sink.back();
                if call.kind == Kind::Astray {
                    sink.tail(function, false);
                }
            }
            Class::Return => {
                self.close_run(None, blocks, sink);
                self.older_returns.pop_back();
                self.open_run(Arrival::Return, to, blocks, sink);
            }
            _ if function == blocks[from].place.function => {}
            Class::IndirectJump | Class::Far if !blocks[to].place.is_entry() => {
                self.close_run(None, blocks, sink);
                self.open_run(
                    Arrival::Jump { same_object: blocks[from].in_same_object(&blocks[to]) },
                    to,
                    blocks,
                    sink,
                );
            }
            _ => sink.tail(function, blocks[to].is_entry),
        }
    }

    fn list_branch<S: Sink>(&self, from: BlockId, class: Class, to: Option<Site>, blocks: &mut Blocks, sink: &mut S) {
        if S::LISTS {
            let block = blocks[from];
            let into_block = block.length - u16::from(block.last_length);
            let address = self.position(from, blocks).address.plus(into_block.into());
            let place = Place { offset: block.place.offset.wrapping_add(into_block.into()), ..block.place };
            self.list(BranchKind::Instruction(class), Some(Site { address, place: Some(place) }), to, sink);
        }
    }

    pub(super) fn list(&self, kind: BranchKind, from: Option<Site>, to: Option<Site>, sink: &mut impl Sink) {
        sink.branch(Branch { kind, cpu: self.piece.cpu, thread: self.slice().thread, time: self.now(), from, to });
    }
}
