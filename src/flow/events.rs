//! The walker's rules for when tracing starts, stops, changes thread or breaks off.

use super::blocks::{BlockId, Blocks};
use super::sink::{Arrival, BranchKind, Loss, Opening, Outage, Sink, Site};
use super::walk::{State, Walk};
use crate::pt::clock::Stamp;
use crate::pt::encode::RETURN_STACK_DEPTH;
use crate::pt::scan::{Event, Position};
use crate::units::Tsc;

impl Walk {
    /// Moves to the next entry while the flow is not being followed.
    pub(super) fn seek(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) {
        if matches!(self.state, State::Off(_)) && self.due_event().is_none() {
            // Branches cannot happen while tracing is off.
            self.lose(Loss::Corrupt, blocks, sink);
        }
        if matches!(self.state, State::Lost(Outage { loss: Loss::Ours, .. })) {
            while self.entry().target().is_some() {
                self.take_entry();
            }
        }
        let entry = self.entry();
        self.cursor.bit = entry.bit;
        match entry.target() {
            Some(address) => {
                self.take_entry();
                self.start(Position { address, mode: self.mode }, blocks, sink);
            }
            None => self.handle_event(None, blocks, sink),
        }
    }

    /// Handles the event that is due. `standing` is where the flow had got to, if tracing was on.
    pub(super) fn handle_event(&mut self, standing: Option<Position>, blocks: &mut Blocks, sink: &mut impl Sink) {
        let Some((event, Stamp { time, .. })) = self.due_event() else { return };
        let may_have_missed = self.piece.breaks.within && !self.is_replaying;
        match event {
            Event::Sync(Some(_)) if standing.is_some() => {}
            Event::Start(_) | Event::Sync(_) if may_have_missed && matches!(self.state, State::Lost(_)) => {}
            Event::Start(_) | Event::Sync(_) if may_have_missed => self.lose(Loss::Announced, blocks, sink),
            // Tracing went off without a word. A repeated address is erratum BDM70, and harmless.
            Event::Start(position) if standing.is_some_and(|standing| standing != position) => {
                self.lose(Loss::Corrupt, blocks, sink);
            }
            Event::Sync(None) if standing.is_some() => self.lose(Loss::Corrupt, blocks, sink),
            Event::Corrupt => self.lose(Loss::Corrupt, blocks, sink),
            Event::Overflow => self.lose(Loss::Overflow, blocks, sink),
            Event::End => {
                self.close_paused_run(blocks, sink);
                self.recover(time, sink);
                // The kernel notices a loss late, so the trace's own last time is where it starts.
                if let Some((loss, end)) = self.piece.breaks.after.take() {
                    let start = if time == Tsc(0) { end } else { time.min(end) };
                    self.state = State::Lost(Outage { loss, cpu: self.piece.cpu, start, end, is_new: true });
                    self.recover(end, sink);
                }
                return self.state = State::Done;
            }
            _ => {}
        }
        self.take_entry();
        match event {
            Event::Start(position) => {
                self.start(position, blocks, sink);
                self.list_event(BranchKind::Begin, None, Some(position), blocks, sink);
            }
            Event::Far(position) => self.start(position, blocks, sink),
            Event::Async { from, to } => {
                let from = Position { address: from, mode: self.mode };
                self.list_event(BranchKind::Interrupt, Some(from), to, blocks, sink);
                match to {
                    Some(position) => self.start(position, blocks, sink),
                    None => self.recover(time, sink),
                }
            }
            Event::Stop { .. } => self.recover(time, sink),
            Event::Sync(position) => {
                self.older_returns.clear();
                self.last_loss = None;
                match position {
                    // The next piece starts at this PSB+.
                    _ if matches!(self.due_event(), Some((Event::End, _))) => {}
                    Some(position) => self.take_up(position, self.piece.slice_at(time), blocks, sink),
                    None => self.recover(time, sink),
                }
            }
            // Timing packets were dropped too, so the next of them marks the end.
            Event::Overflow => self.recover(self.evidence.next_time(self.cursor).unwrap_or(time), sink),
            Event::Cut => self.finish_replay(standing, time, blocks, sink),
            Event::Corrupt | Event::End => {}
        }
    }

    fn finish_replay(&mut self, standing: Option<Position>, time: Tsc, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.is_replaying = false;
        self.close_paused_run(blocks, sink);
        match (&mut self.state, standing) {
            (State::Lost(outage), _) => (outage.start, outage.is_new) = (outage.start.max(time), false),
            (_, Some(position)) => self.state = State::Replayed(position),
            (_, None) => {}
        }
    }

    /// Tracing is on at `position`, perhaps in another thread.
    fn start(&mut self, position: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        let by_time = self.piece.slice_at(self.now()).max(self.slice);
        let slice = if self.piece.coarse_time { self.guess_slice(by_time, position, blocks) } else { by_time };
        self.take_up(position, slice, blocks, sink);
    }

    /// With few timestamps, a switch that is due before the next of them shows only in where the flow resumes.
    fn guess_slice(&self, by_time: usize, position: Position, blocks: &mut Blocks) -> usize {
        const MAX_CANDIDATES: usize = 256;
        let deadline = self.evidence.next_time(self.cursor).unwrap_or(Tsc::NEVER);
        let first = match self.state {
            State::Off(Some(paused)) if by_time == self.slice && self.position(paused, blocks) != position => {
                by_time + 1
            }
            _ => by_time,
        };
        let timeline = &self.piece.timeline;
        let mut candidates = (first..timeline.len())
            .take(MAX_CANDIDATES)
            .take_while(|&index| index == by_time || timeline[index].start <= deadline);
        candidates.find(|&index| timeline[index].space.mapping(position.address).is_some()).unwrap_or(by_time)
    }

    /// Follows the flow from `position` in the thread of `slice`.
    pub(super) fn take_up(&mut self, position: Position, slice: usize, blocks: &mut Blocks, sink: &mut impl Sink) {
        if slice != self.slice {
            self.close_paused_run(blocks, sink);
            self.recover(self.now(), sink);
            self.resolved = 0;
        }
        (self.slice, self.mode) = (slice, position.mode);
        let located = if self.slice().is_ours { Err(Loss::Ours) } else { self.locate(position, blocks) };
        match (located, &self.state) {
            (Err(loss), _) => self.lose(loss, blocks, sink),
            // A system call can end a function, and the one that follows has yet to be entered.
            (Ok(id), &State::Off(Some(paused))) if id == paused && !blocks[id].place.is_entry() => {
                sink.resume(self.stamp());
                self.state = State::At(id);
            }
            (Ok(id), _) => {
                self.close_paused_run(blocks, sink);
                self.recover(self.now(), sink);
                self.open_run(Arrival::Resume, id, blocks, sink);
            }
        }
    }

    pub(super) fn open_run(&mut self, how: Arrival, id: BlockId, blocks: &Blocks, sink: &mut impl Sink) {
        let (slice, stamp) = (self.slice(), self.stamp());
        let order = stamp.time.max(slice.start);
        sink.open(Opening { thread: slice.thread, stamp, order, how, at: blocks[id].place });
        self.state = State::At(id);
    }

    pub(super) fn close_run(&mut self, at: Option<BlockId>, blocks: &mut Blocks, sink: &mut impl Sink) {
        let open = self.returns.open();
        sink.close(at.map(|id| blocks[id].place), open.iter().map(|call| blocks[call.block].place));
        for call in &open[open.len().saturating_sub(RETURN_STACK_DEPTH)..] {
            if self.older_returns.len() == RETURN_STACK_DEPTH {
                self.older_returns.pop_front();
            }
            self.older_returns.push_back(self.position(call.block, blocks).address);
        }
        self.returns.depth = 0;
        self.state = State::Off(None);
    }

    fn close_paused_run(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) {
        if let State::Off(Some(paused)) = self.state {
            self.close_run(Some(paused), blocks, sink);
        }
    }

    /// Gives up the flow until the trace next gives an address.
    pub(super) fn lose(&mut self, loss: Loss, blocks: &mut Blocks, sink: &mut impl Sink) {
        match self.state {
            State::Lost(ref outage) if outage.loss == loss => return,
            State::Lost(_) => self.recover(self.now(), sink),
            State::At(_) => self.close_run(None, blocks, sink),
            State::Off(Some(_)) => self.close_paused_run(blocks, sink),
            State::Off(None) | State::Replayed(_) | State::Done => {}
        }
        // Trace that may be missing must not cost the calls that were seen.
        if loss != Loss::Announced {
            self.older_returns.clear();
        }
        self.last_loss = Some(loss.clone());
        self.state =
            State::Lost(Outage { loss, cpu: self.piece.cpu, start: self.now(), end: self.now(), is_new: true });
    }

    /// The return at the end of `id` is compressed, but its call is not on the stack.
    pub(super) fn lose_unseen_call(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let earlier = self.last_loss.clone();
        let is_new = earlier.is_none();
        self.lose(earlier.unwrap_or_else(|| Loss::Mismatch(blocks.origin(id).0)), blocks, sink);
        if let State::Lost(outage) = &mut self.state {
            outage.is_new = is_new;
        }
    }

    /// Ends the outage, if there is one.
    fn recover(&mut self, end: Tsc, sink: &mut impl Sink) {
        if let State::Lost(outage) = &self.state {
            let outage = Outage { end: end.max(outage.start), ..outage.clone() };
            let affected = match outage.loss.spans_threads() {
                true => self.piece.slices_during(outage.start, outage.end),
                false => std::slice::from_ref(self.slice()),
            };
            sink.lose(outage, affected);
            self.state = State::Off(None);
        }
    }

    fn list_event<S: Sink>(
        &self,
        kind: BranchKind,
        from: Option<Position>,
        to: Option<Position>,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        if S::LISTS {
            let mut site = |position: Position| {
                let place = self.locate(position, blocks).ok().map(|id| blocks[id].place);
                Site { address: position.address, place }
            };
            self.list(kind, from.map(&mut site), to.map(&mut site), sink);
        }
    }
}
