//! The plain walker: follows the code one block at a time. `events`, `crossing` and `notes` hold its rarer rules.

mod far_transfer;
mod non_branch;
pub(super) mod return_stack;
mod trace_events;

use std::collections::VecDeque;

use crate::code::{AddressSpace, Place, Role, View};
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::loss::{Loss, Outage};
use crate::flow::piece::{Piece, ThreadSpan};
use crate::flow::sink::{Arrival, Branch, BranchKind, Discard, Executed, Pause, Sink, Site, WhoAndWhen};
use crate::flow::walk::return_stack::{Kind, Return, Returns};
use crate::pt::clock::Stamp;
use crate::pt::config::Filter;
use crate::pt::scan::{Cursor, Engine, Position, PsbPeriod, ScanItem, Scanner, TraceEvent};
use crate::units::{Address, Tsc};
use crate::x86::{Class, Undecodable};

/// A run ends when this many of its calls are open, to bound a decoder's memory.
pub(in crate::flow) const MAX_OPEN_CALLS: usize = 1 << 16;
/// How far to follow a loop that needs no packet before concluding that the code is not what ran.
const MAX_IDLE_BLOCKS: u32 = 1000;

#[derive(Debug)]
pub(in crate::flow) enum State {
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
pub(in crate::flow) enum Way {
    /// To a successor of the block: its branch's target, or else the next instruction.
    Direct {
        taken: bool,
    },
    /// To the latest return address.
    Compressed,
    Tip(Position),
    /// Out of the traced code.
    Off(Option<Address>),
}

/// The decoding of one piece.
#[derive(Debug)]
pub struct Walk {
    pub(in crate::flow) piece: Piece,
    scanner: Scanner,
    pub(in crate::flow) period: PsbPeriod,
    pub(in crate::flow) cursor: Cursor,
    pub(in crate::flow) state: State,
    pub(in crate::flow) is_replaying: bool,
    pub(in crate::flow) span: usize,
    /// Whether the slice was chosen by time before the kernel had switched to it.
    pub(in crate::flow) is_span_early: bool,
    /// The mode and the guest in which the flow is, and some address in the same half.
    pub(in crate::flow) here: Position,
    /// Whether only part of the evidence lies in the window or has a time at all, so that each block's time matters.
    pub(in crate::flow) is_at_window_edge: bool,
    /// Up to which entry the fast path has looked up targets, for this slice and mode.
    pub(in crate::flow) resolved: u32,
    pub(in crate::flow) returns: Returns,
    /// What the processor remembers beneath those. Its stack belongs to the ring, not to a thread.
    pub(in crate::flow) older_returns: VecDeque<Address>,
    /// The latest loss since the last PSB, which explains a return whose call went unseen.
    pub(in crate::flow) last_loss: Option<Loss>,
    /// How many blocks that might loop have been passed since the evidence was at this point.
    idle: (Cursor, u32),
}

impl Walk {
    pub fn new(piece: Piece, engine: Engine) -> Walk {
        let is_replaying = piece.replay != 0;
        let after_loss = piece.breaks.before.clone();
        let after_loss = after_loss.map(|(loss, start)| Outage {
            loss,
            cpu: piece.cpu,
            guest: None,
            in_kernel: false,
            start,
            end: start,
            is_new: false,
        });
        let mut walk = Walk {
            scanner: Scanner::new(engine, piece.rules.dialect, piece.clock, is_replaying.then_some(piece.replay)),
            piece,
            period: PsbPeriod::default(),
            cursor: Cursor::default(),
            last_loss: after_loss.as_ref().map(|outage| outage.loss.clone()),
            state: after_loss.map_or(State::Off(None), State::Lost),
            is_replaying,
            span: 0,
            is_span_early: false,
            here: Position::default(),
            is_at_window_edge: false,
            resolved: 0,
            returns: Returns::default(),
            older_returns: VecDeque::new(),
            idle: (Cursor::default(), 0),
        };
        walk.scan();
        walk
    }

    pub(in crate::flow) fn is_replaying(&self) -> bool {
        self.is_replaying
    }

    /// Passes over what an earlier piece has reported.
    pub fn replay(&mut self, blocks: &mut Blocks) {
        while self.is_replaying && self.step(blocks, &mut Discard) {}
    }

    /// The time of whatever comes next, by which the walks of several rings can take turns.
    pub fn next_time(&self, blocks: &mut Blocks) -> Tsc {
        let (time, span) = match (&self.state, self.period.event(self.item())) {
            (State::Off(_), Some((TraceEvent::Start(position), Stamp { time, .. }))) => {
                (Tsc::order(time), self.span_to_start(position, Tsc::order(time), blocks))
            }
            (State::Off(_), Some((_, Stamp { time, .. }))) => (Tsc::order(time), self.piece.span_at(Tsc::order(time))),
            (&State::At(id), _) if blocks[id].role == Role::Switch => {
                (self.now(), self.span_after_switch().unwrap_or(self.span))
            }
            _ => (self.now(), self.span),
        };
        // Stamps lag, and what is known of a thread has to be told before it runs.
        time.max(self.piece.schedule[span].start)
    }

    /// Handles one block or one event. False once the piece is done.
    pub fn step(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) -> bool {
        match self.state {
            State::At(id) => self.walk(id, blocks, sink),
            State::Off(_) | State::Lost(_) => self.seek(blocks, sink),
            State::Replayed(position) => {
                self.state = State::Off(None);
                self.take_up(position, self.span, Arrival::Resume, blocks, sink);
            }
            State::Done => return false,
        }
        true
    }

    fn scan(&mut self) {
        self.scanner.scan(&self.piece.bytes, &mut self.period);
        (self.cursor, self.idle, self.resolved) = Default::default();
        let (times, window) = (self.period.times(), &self.piece.rules.window);
        self.is_at_window_edge = [Tsc::EARLIEST, window.start, window.end]
            .map(Some)
            .iter()
            .any(|edge| times.start() < edge && edge <= times.end());
    }

    pub(in crate::flow) fn item(&self) -> ScanItem {
        self.period.item(self.cursor).expect("the evidence is renewed when its last entry is taken")
    }

    /// Moves past the next entry, which must not be the end.
    pub(in crate::flow) fn take_item(&mut self) {
        self.cursor.item += 1;
        if self.period.item(self.cursor).is_none() {
            self.scan();
        }
    }

    /// The next event, if no branch result comes before it.
    pub(in crate::flow) fn due_event(&self) -> Option<(TraceEvent, Stamp)> {
        let item = self.item();
        self.period.event(item).filter(|_| item.bit == self.cursor.bit)
    }

    /// Where the cursor sorts among the spans and the patches.
    pub(in crate::flow) fn now(&self) -> Tsc {
        Tsc::order(self.stamp().time)
    }

    pub(in crate::flow) fn stamp(&self) -> Stamp {
        self.period.stamp(self.cursor.ordinal())
    }

    pub(in crate::flow) fn span(&self) -> &ThreadSpan {
        &self.piece.schedule[self.span]
    }

    #[inline]
    pub(in crate::flow) fn view(&self) -> View<'_> {
        let span = self.span();
        match self.here.guest {
            None => View { user: &span.space, kernel: &span.kernel },
            Some(_) => View {
                user: if self.piece.rules.guest_code { &span.space } else { AddressSpace::EMPTY },
                kernel: span.guest_kernel.as_deref().unwrap_or(AddressSpace::EMPTY),
            },
        }
    }

    pub(in crate::flow) fn locate(&self, address: Address, blocks: &mut Blocks) -> Result<BlockId, Loss> {
        blocks.locate(self.here.moved_to(address), self.view())
    }

    pub(in crate::flow) fn address(&self, id: BlockId, blocks: &mut Blocks) -> Address {
        blocks.address(id, self.view())
    }

    fn walk(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let (is_patched, due) = (blocks[id].exit == Exit::Patched, self.due_event());
        let id = if is_patched { blocks.variant(id, self.now()) } else { id };
        if let Some((event, time)) = due
            && self.interrupt(id, event, time, blocks, sink)
        {
            return;
        }
        let block = blocks[id];
        let class = match block.exit {
            Exit::By(class) if !block.is_endless && !is_patched => class,
            Exit::By(class) if (is_patched || due.is_some()) && self.may_idle() => class,
            Exit::Undecodable(why) => {
                let (path, offset) = blocks.origin(id);
                let is_unknown = why == Undecodable::Unknown;
                let loss = if is_unknown { Loss::UnknownInstruction(path, offset) } else { Loss::NoBytes(path) };
                return self.lose(loss, blocks, sink);
            }
            _ => return self.lose(Loss::Mismatch(blocks.origin(id).0), blocks, sink),
        };
        let Some(way) = self.choose_way(id, class, blocks) else { return self.dead_end(id, blocks, sink) };
        self.execute(id, block.length.into(), block.instructions, self.stamp(), blocks, sink);
        self.follow(id, class, way, blocks, sink);
        if block.role == Role::Switch && self.span().is_ours {
            self.lose(Loss::Ours, blocks, sink);
        }
    }

    /// Stops in block `id` if `event` strikes there, and handles the event.
    fn interrupt(
        &mut self,
        id: BlockId,
        event: TraceEvent,
        time: Stamp,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) -> bool {
        let (start, block, errata) = (self.address(id, blocks), blocks[id], self.piece.rules.dialect.errata);
        let address = match event {
            TraceEvent::Stop { .. } | TraceEvent::Far(_) => return false,
            TraceEvent::NonBranch(packet) => return self.reach_non_branch(id, packet, time, blocks, sink),
            TraceEvent::Async { from, .. } | TraceEvent::Sync(Some(Position { address: from, .. })) => from,
            // Nothing says that any more was executed.
            TraceEvent::Start(_)
            | TraceEvent::Sync(None)
            | TraceEvent::Overflow
            | TraceEvent::Corrupt
            | TraceEvent::Cut
            | TraceEvent::End => start,
        };
        let (mut length, last) =
            (address.0.wrapping_sub(start.0), u64::from(block.length - u16::from(block.last_length)));
        match (event, block.exit) {
            (TraceEvent::Async { to: None, .. }, Exit::By(Class::VmEntry)) if errata.skd022 && length == last => {
                self.take_item();
                self.execute(id, block.length.into(), block.instructions, time, blocks, sink);
                self.follow(id, Class::VmEntry, Way::Off(None), blocks, sink);
                return true;
            }
            (TraceEvent::Async { .. }, Exit::By(class))
                if errata.late_fup && class.is_indirect() && length == u64::from(block.length) =>
            {
                length = last;
            }
            _ => {}
        }
        let Some(instructions) = blocks.instructions_before(id, length) else { return false };
        let time =
            if matches!(event, TraceEvent::Async { .. } | TraceEvent::Sync(Some(_))) { time } else { self.stamp() };
        self.execute(id, length as usize, instructions, time, blocks, sink);
        let address = start.plus(length);
        self.state = State::Off(Some(self.locate(address, blocks).unwrap_or(id)));
        self.handle_event(Some(self.here.moved_to(address)), blocks, sink);
        true
    }

    fn may_idle(&mut self) -> bool {
        self.idle = (self.cursor, if self.idle.0 == self.cursor { self.idle.1 + 1 } else { 0 });
        self.idle.1 < MAX_IDLE_BLOCKS
    }

    /// Takes the evidence that the branch at the end of `id` needs. `None` if the trace has other ideas.
    fn choose_way(&mut self, id: BlockId, class: Class, blocks: &mut Blocks) -> Option<Way> {
        let item = self.item();
        let tnt_bit = (self.cursor.bit < item.bit).then(|| self.period.tnt_window(self.cursor.bit) >> 63 != 0);
        let way = match (class, tnt_bit, self.due_event().map(|(event, _)| event)) {
            (Class::Jump | Class::Call, _, Some(TraceEvent::Stop { to, .. })) if self.leaves_filter(id, to, blocks) => {
                Way::Off(to)
            }
            (Class::PageSwitch, _, Some(TraceEvent::Stop { to: None, after_paging: false })) => Way::Off(None),
            (Class::Jump | Class::Call | Class::CallOver, ..) => return Some(Way::Direct { taken: true }),
            (Class::Plain | Class::CallNext | Class::PageSwitch, ..) => return Some(Way::Direct { taken: false }),
            (Class::Conditional, Some(taken), _) => {
                self.cursor.bit += 1;
                return Some(Way::Direct { taken });
            }
            // A return is compressed exactly when a result precedes the next target.
            (Class::Return, Some(taken), _) => {
                self.cursor.bit += u32::from(taken);
                return taken.then_some(Way::Compressed);
            }
            (_, _, Some(TraceEvent::Stop { to, .. })) => Way::Off(to),
            (Class::Conditional, ..) => return None,
            (_, _, Some(TraceEvent::Far(position))) => Way::Tip(position),
            // Results may remain: the target can be deferred until after those of later branches.
            _ => Way::Tip(self.here.moved_to(item.tip()?)),
        };
        self.take_item();
        Some(way)
    }

    /// Whether the direct branch that ends `id` is what ended the trace, with a packet that gave `to`.
    fn leaves_filter(&self, id: BlockId, to: Option<Address>, blocks: &mut Blocks) -> bool {
        let target = blocks.successor(id, true);
        let (target, rules) = (self.address(target, blocks), &self.piece.rules);
        let holds = |filter: &Filter| match (&filter.path, self.view().half(target.is_kernel()).mapping(target)) {
            (None, _) => filter.range.contains(&target.0),
            (Some(path), Some(mapping)) => {
                **path == *mapping.path && filter.range.contains(&mapping.offset_of(target).0)
            }
            (Some(_), None) => false,
        };
        to.map_or_else(
            || rules.dialect.errata.skl014 && !rules.filters.is_empty() && !rules.filters.iter().any(holds),
            |to| to == target,
        )
    }

    /// The evidence does not fit the branch at the end of `id`.
    fn dead_end(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let item = self.item();
        match self.period.event(item) {
            // A deferred target was lost with the rest, and the event says why.
            Some((TraceEvent::Overflow | TraceEvent::Corrupt | TraceEvent::End, _))
                if blocks[id].exit != Exit::By(Class::Return) =>
            {
                self.cursor.bit = item.bit;
            }
            // A note that is never reached takes nothing away from the flow.
            Some((TraceEvent::NonBranch(_), _)) if item.bit == self.cursor.bit => self.handle_event(None, blocks, sink),
            Some((TraceEvent::Async { is_abort: true, .. }, _)) if self.piece.rules.dialect.errata.bdm64 => {
                (self.cursor.bit, self.state) = (item.bit, State::Off(Some(id)));
                self.handle_event(None, blocks, sink);
            }
            _ => self.lose(Loss::Mismatch(blocks.origin(id).0), blocks, sink),
        }
    }

    /// The first `length` bytes of `id` ran.
    pub(in crate::flow) fn execute<S: Sink>(
        &mut self,
        id: BlockId,
        length: usize,
        instructions: u8,
        now: Stamp,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        match blocks[id].role {
            // Whatever switch the slice was chosen early for is over.
            Role::SwitchOut => self.is_span_early = false,
            Role::Switch if instructions != 0 => self.switch_thread(id, blocks, sink),
            _ => {}
        }
        if S::LISTS
            && instructions != 0
            && let Some(who) = self.who(self.span, now.time)
        {
            let (address, place, is_patched) = (self.address(id, blocks), blocks[id].place, blocks.is_variant(id));
            sink.execute(Executed {
                who,
                address,
                place,
                bytes: &blocks.bytes(id)[..length],
                mode: self.here.mode,
                is_patched,
            });
        }
        sink.retire(instructions.into(), now);
    }

    pub(in crate::flow) fn follow<S: Sink>(
        &mut self,
        from: BlockId,
        class: Class,
        way: Way,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        let is_listed = S::LISTS && (class == Class::CallNext || !matches!(way, Way::Direct { taken: false }));
        let to = match way {
            Way::Direct { taken } => match blocks.successor(from, taken) {
                next if blocks[next].exit != Exit::Outside => Ok(next),
                next if self.may_idle() => Err(self.address(next, blocks)),
                _ => return self.lose(Loss::Mismatch(blocks.origin(from).0), blocks, sink),
            },
            Way::Compressed => {
                match (self.returns.open().iter().rfind(|call| !call.is_system()), self.older_returns.back()) {
                    (Some(back), _) if blocks[back.block].exit != Exit::Outside => Ok(back.block),
                    (Some(back), _) => Err(self.address(back.block, blocks)),
                    (None, Some(&address)) => Err(address),
                    (None, None) => return self.lose_unseen_call(from, blocks, sink),
                }
            }
            Way::Tip(position)
                if matches!(class, Class::SystemCall | Class::SystemReturn) || position.guest != self.here.guest =>
            {
                return self.far_transfer(from, class, position, blocks, sink);
            }
            Way::Tip(position) => {
                self.move_to(position);
                Err(position.address)
            }
            Way::Off(to) => return self.leave(from, class, to, blocks, sink),
        };
        let found =
            to.or_else(|address| self.locate(address, blocks).or_else(|loss| self.catch_up(address, loss, blocks)));
        if is_listed {
            let address = to.map_or_else(|address| address, |to| self.address(to, blocks));
            let (from, place) = (self.last_site(from, blocks), found.as_ref().ok().map(|&to| blocks[to].place));
            self.list(BranchKind::Instruction(class), Some(from), Some(Site { address, place }), sink);
        }
        match found {
            Ok(to) => self.transfer(from, class, to, blocks, sink),
            Err(loss) => self.lose(loss, blocks, sink),
        }
    }

    /// Takes on the mode and the guest of `position`.
    pub(in crate::flow) fn move_to(&mut self, position: Position) {
        if std::mem::replace(&mut self.here, position).moved_to(position.address) != position {
            self.resolved = 0;
        }
    }

    /// The branch that ends `from` turned tracing off.
    fn leave<S: Sink>(&mut self, from: BlockId, class: Class, to: Option<Address>, blocks: &mut Blocks, sink: &mut S) {
        if S::LISTS {
            let from = self.last_site(from, blocks);
            self.list(
                BranchKind::Instruction(class),
                Some(from),
                to.map(|address| Site { address, place: None }),
                sink,
            );
        }
        if matches!(class, Class::Return | Class::SystemReturn) {
            if class == Class::Return && self.returns.top().is_some_and(|call| !call.is_system()) {
                self.returns.depth -= 1;
                sink.back();
            }
            sink.pause(Pause::Return);
            return self.close_run(None, blocks, sink);
        }
        sink.pause(if class == Class::SystemCall { Pause::SystemCall } else { Pause::Filtered });
        self.state = State::Off(Some(blocks.successor(from, false)));
    }

    /// Enters `to` in a frame of its own, from which the flow should come `back`.
    pub(in crate::flow) fn push_frame(&mut self, back: Return, to: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.state = State::At(to);
        self.returns.push(back);
        sink.call(blocks[to].place.function);
        if self.returns.depth >= MAX_OPEN_CALLS {
            self.close_run(Some(to), blocks, sink);
            self.open_run(Arrival::Resume, to, blocks, sink);
        }
    }

    /// What follows the call that ends `from`, and whether that lies in another function.
    pub(in crate::flow) fn after_call(from: BlockId, blocks: &mut Blocks) -> (BlockId, bool) {
        let back = blocks.successor(from, false);
        (back, blocks[back].exit == Exit::Outside || blocks[back].place.function != blocks[from].place.function)
    }

    /// Leaves the top frame if it returns to `to`, and is of the kind that `is_system` says.
    pub(in crate::flow) fn pop_frame(
        &mut self,
        to: BlockId,
        is_system: bool,
        blocks: &Blocks,
        sink: &mut impl Sink,
    ) -> bool {
        let Some(call) = self.returns.top().filter(|call| call.block == to && call.is_system() == is_system) else {
            return false;
        };
        (self.state, self.returns.depth) = (State::At(to), self.returns.depth - 1);
        sink.back();
        if matches!(call.kind, Kind::NearAtEnd | Kind::SystemAtEnd) {
            sink.tail(blocks[to].place.function, false);
        }
        true
    }

    /// Tells the sink what a branch means for the call stack.
    fn transfer(&mut self, from: BlockId, class: Class, to: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let function = blocks[to].place.function;
        self.state = State::At(to);
        match class {
            Class::Call | Class::IndirectCall => {
                let (back, ends_function) = Walk::after_call(from, blocks);
                self.push_frame(
                    Return::new(if ends_function { Kind::NearAtEnd } else { Kind::Near }, back),
                    to,
                    blocks,
                    sink,
                );
            }
            Class::Return if self.pop_frame(to, false, blocks, sink) => {}
            // A retpoline returns to where its indirect branch was to go.
            Class::Return if blocks[from].role == Role::Thunk && blocks[to].is_entry => sink.tail(function, true),
            Class::Return => {
                self.close_run(None, blocks, sink);
                self.older_returns.pop_back();
                self.open_run(Arrival::Return, to, blocks, sink);
            }
            _ if function == blocks[from].place.function => {}
            _ if class.is_indirect() && !blocks[to].place.is_entry() => {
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

    /// The last instruction of `id`.
    pub(in crate::flow) fn last_site(&self, id: BlockId, blocks: &mut Blocks) -> Site {
        let block = blocks[id];
        let into_block = block.length - u16::from(block.last_length);
        let place = Place { offset: block.place.offset.wrapping_add(into_block.into()), ..block.place };
        Site { address: self.address(id, blocks).plus(into_block.into()), place: Some(place) }
    }

    /// `None` if what `span` does at `time` is not to be listed.
    pub(in crate::flow) fn who(&self, span: usize, time: Option<Tsc>) -> Option<WhoAndWhen> {
        let ThreadSpan { thread, is_selected, .. } = self.piece.schedule[span];
        let is_wanted = is_selected && self.piece.rules.window.contains(&Tsc::order(time));
        is_wanted.then_some(WhoAndWhen { thread, cpu: self.piece.cpu, time })
    }

    pub(in crate::flow) fn list(&self, kind: BranchKind, from: Option<Site>, to: Option<Site>, sink: &mut impl Sink) {
        if let Some(who) = self.who(self.span, self.stamp().time) {
            sink.branch(Branch { kind, who, from, to });
        }
    }
}
