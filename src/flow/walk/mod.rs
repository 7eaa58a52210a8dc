//! The walker: follows the flow one block at a time, and knows every rule.
//!
//! Three parts hold its state: the [`Reader`] of the trace, what is [`Running`], and the [`ReturnStack`].
//! The other files hold its rules, as methods of [`Walk`].

mod block;
mod branch;
mod calls;
mod counting;
mod elimination;
mod far_transfer;
mod foreign;
mod guest_cursor;
mod kernel_entry;
mod listing;
mod lookahead;
mod non_branch;
mod reader;
mod return_stack;
mod running;
mod runs;
mod stale_code;
mod state;
mod trace_events;
mod unsettled;
mod whose;

use std::sync::Arc;

use reader::Reader;
pub(super) use return_stack::{MAX_OPEN_CALLS, Return, ReturnStack};
use running::Running;
use rustc_hash::FxHashMap;
use state::{Displaced, Lookahead, StaleCode, Stopped, Unsettled};

use super::blocks::{BlockId, Blocks};
use super::loss::{Loss, Outage};
use super::piece::Piece;
use super::sink::{Arrival, Discard, Sink};
use crate::code::Role;
use crate::pt::scan::{Cursor, Engine, Position, TraceEvent};
use crate::units::{Address, Tid, Tsc};

/// A run is open in the first two states, and in no other.
#[derive(Clone, Debug)]
enum State {
    /// The next instruction is the first of this block.
    At(BlockId),
    /// The flow has stopped before this block, where the thread is expected to go on.
    Paused(BlockId),
    /// Tracing is off.
    Off,
    /// The flow is unknown until the trace gives an address.
    Lost(Outage),
    /// The replayed bytes ended here while tracing was on.
    Replayed(Position),
    Done,
}

/// Where the branch that ends a block leads.
enum Way {
    /// To the target of a direct branch, or else to the next instruction.
    Direct { taken: bool },
    /// To the latest return address: the return is compressed to a TNT bit.
    Compressed,
    /// To where a TIP says.
    Tip(Position),
    /// Out of the traced code, to the address of the TIP.PGD if that has one.
    Off(Option<Address>),
}

/// The decoding of one piece.
#[derive(Clone, Debug)]
pub struct Walk {
    piece: Arc<Piece>,
    reader: Reader,
    running: Running,
    returns: ReturnStack,
    state: State,
    is_replaying: bool,
    stale_code: StaleCode,
    /// Where each thread's user code last stopped.
    stops: FxHashMap<Tid, Stopped>,
    displaced: Option<Displaced>,
    lookahead: Lookahead,
    unsettled: Unsettled,
}

impl Walk {
    pub fn new(piece: Piece, engine: Engine) -> Walk {
        Walk::of_shared(Arc::new(piece), engine)
    }

    /// One that is ready for its first step, on `blocks` that no other walk is using.
    pub fn begun(piece: Piece, engine: Engine, blocks: &mut Blocks) -> Walk {
        blocks.prepare(&piece.patches, &blocks.renewal_for(&piece.patches));
        let mut walk = Walk::new(piece, engine);
        walk.begin(blocks);
        walk
    }

    fn of_shared(piece: Arc<Piece>, engine: Engine) -> Walk {
        let mut walk = Walk {
            reader: Reader::new(Arc::clone(&piece), engine),
            running: Running::new(Arc::clone(&piece)),
            returns: ReturnStack::default(),
            state: State::Off,
            is_replaying: piece.replay != 0,
            stale_code: StaleCode::default(),
            stops: FxHashMap::default(),
            displaced: None,
            lookahead: Lookahead::default(),
            unsettled: Unsettled::default(),
            piece,
        };
        if let Some((loss, reported_until)) = walk.piece.breaks.before.clone() {
            walk.returns.lose(&loss);
            walk.state = State::Lost(Outage { is_new: false, ..walk.ring_outage(loss, reported_until) });
        }
        walk
    }

    /// Call this before the first step. It passes over what an earlier piece has reported.
    pub fn begin(&mut self, blocks: &mut Blocks) {
        self.try_out(|trial| while trial.step(blocks, &mut Discard) {});
        while self.is_replaying && self.step(blocks, &mut Discard) {}
    }

    /// The time of whatever comes next, by which the walks of several rings can be interleaved.
    pub fn next_time(&self, blocks: &mut Blocks) -> Tsc {
        let mut time = self.reader.now();
        let mut timeslice = self.running.index();
        match (&self.state, self.reader.next_event()) {
            (State::Off | State::Paused(_), Some((event, stamp))) => {
                time = Tsc::order(stamp.time);
                timeslice = match event {
                    TraceEvent::Start(position) => {
                        let cursor = self.reader.cursor();
                        self.timeslice_to_start(position, time, Cursor { item: cursor.item + 1, ..cursor }, blocks)
                            .timeslice
                    }
                    _ => self.piece.timeslice_at(time),
                };
            }
            (&State::At(id), _) if blocks[id].role == Role::Switch && self.running.guest().is_none() => {
                timeslice = self.running.timeslice_after_switch(time).unwrap_or(timeslice);
            }
            _ => {}
        }
        // Timestamps in the trace lag, but the records that announce a thread must be listed before its code.
        time.max(self.piece.schedule[timeslice].start)
            .max(self.running.guest_timeslice().map_or(time, |timeslice| timeslice.start))
    }

    /// Whether the user has asked about what the thread of `timeslice` does at `time`.
    #[inline]
    fn is_wanted(&self, timeslice: usize, time: Option<Tsc>) -> bool {
        let (rules, thread) = (&*self.piece.rules, self.running.thread_of(timeslice));
        self.running.guest_timeslice().map_or(rules.selects(thread), |timeslice| timeslice.is_selected(rules))
            && rules.window.contains(&Tsc::order(time))
    }

    /// Handles one block or one event. False once the piece is done.
    pub fn step(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) -> bool {
        match self.state {
            State::At(_) if self.is_in_doubt() => self.lose(Loss::StaleSnapshot, blocks, sink),
            State::At(id) => self.walk_block(id, blocks, sink),
            State::Paused(_) | State::Off | State::Lost(_) => self.seek(blocks, sink),
            State::Replayed(position) => {
                self.state = State::Off;
                self.resume_at(position, self.running.index(), Arrival::Resume, blocks, sink);
            }
            State::Done => return false,
        }
        self.note_snapshot(blocks);
        true
    }
}

/// What the fast path may see and do.
impl Walk {
    pub(super) fn is_replaying(&self) -> bool {
        self.is_replaying
    }

    /// The block that runs next, if the flow is being followed and needs no care for the rest of the period.
    #[inline]
    pub(super) fn next_block(&self) -> Option<BlockId> {
        match self.state {
            State::At(id) if !self.has_doubt_ahead() && !self.reader.is_at_window_edge() => Some(id),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn reader(&self) -> &Reader {
        &self.reader
    }

    #[inline]
    pub(super) fn running(&self) -> &Running {
        &self.running
    }

    #[inline]
    pub(super) fn returns(&mut self) -> &mut ReturnStack {
        &mut self.returns
    }

    /// The flow has come to `block` by the TNT bits and the TIPs before `cursor`, with no event among them.
    #[inline]
    pub(super) fn skip_to(&mut self, block: BlockId, cursor: Cursor) {
        if let Some(last_tip) = self.reader.skip_to(cursor) {
            self.running.move_to(self.running.at(last_tip));
        }
        self.state = State::At(block);
    }
}
