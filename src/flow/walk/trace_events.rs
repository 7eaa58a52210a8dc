//! The walker's rules for when tracing starts, stops, changes thread or breaks off.

use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::{Loss, Outage};
use crate::flow::sink::{Arrival, BranchKind, OpenCall, Opening, Pause, Sink, Site};
use crate::flow::walk::{State, Walk};
use crate::pt::clock::Stamp;
use crate::pt::encode::RETURN_STACK_DEPTH;
use crate::pt::scan::{Position, TraceEvent};
use crate::units::Tsc;

impl Walk {
    /// Moves to the next entry while the flow is not being followed.
    pub(in crate::flow) fn seek(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) {
        if matches!(self.state, State::Off(_)) && self.due_event().is_none() {
            // Branches cannot happen while tracing is off.
            self.lose(Loss::Corrupt, blocks, sink);
        }
        if matches!(self.state, State::Lost(Outage { loss: Loss::Ours, .. })) {
            let until = self.piece.schedule.get(self.span + 1).map_or(Tsc::NEVER, |next| next.start);
            while self.item().tip().is_some() && self.now() < until {
                self.cursor.bit = self.item().bit;
                self.take_item();
            }
        }
        let item = self.item();
        self.cursor.bit = item.bit;
        match item.tip() {
            Some(address) => {
                self.take_item();
                self.start(self.here.moved_to(address), blocks, sink);
            }
            None => self.handle_event(None, blocks, sink),
        }
    }

    /// Handles the event that is due. `standing` is where the flow had got to, if tracing was on.
    pub(in crate::flow) fn handle_event<S: Sink>(
        &mut self,
        standing: Option<Position>,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        let Some((event, Stamp { time, .. })) = self.due_event() else { return };
        let may_have_missed = self.piece.breaks.within && !self.is_replaying;
        match event {
            TraceEvent::Sync(Some(_)) if standing.is_some() => {}
            TraceEvent::Start(_) | TraceEvent::Sync(_) if may_have_missed && matches!(self.state, State::Lost(_)) => {}
            TraceEvent::Start(_) | TraceEvent::Sync(_) if may_have_missed => self.lose(Loss::Announced, blocks, sink),
            // Tracing went off without a word. A repeated address is erratum BDM70, and harmless.
            TraceEvent::Start(position) if standing.is_some_and(|standing| standing != position) => {
                self.lose(Loss::Corrupt, blocks, sink);
            }
            TraceEvent::Sync(None) if standing.is_some() => self.lose(Loss::Corrupt, blocks, sink),
            TraceEvent::Corrupt => self.lose(Loss::Corrupt, blocks, sink),
            TraceEvent::Overflow => self.lose(Loss::Overflow, blocks, sink),
            TraceEvent::End => {
                self.close_paused_run(blocks, sink);
                self.recover(time, sink);
                // The kernel notices a loss late, so the trace's own last time is where it starts.
                if let Some((loss, end)) = self.piece.breaks.after.take() {
                    let start = time.map_or(end, |time| end.min(Some(time)));
                    self.state = State::Lost(Outage {
                        loss,
                        cpu: self.piece.cpu,
                        guest: None,
                        in_kernel: false,
                        start,
                        end,
                        is_new: true,
                    });
                    self.recover(end, sink);
                }
                return self.state = State::Done;
            }
            _ => {}
        }
        self.take_item();
        match event {
            TraceEvent::Start(position) => {
                self.start(position, blocks, sink);
                self.list_arrival(BranchKind::Begin, None, Some(position), blocks, sink);
            }
            TraceEvent::Far(position) => self.start(position, blocks, sink),
            TraceEvent::NonBranch(packet) => self.pass_non_branch(packet, time, blocks, sink),
            TraceEvent::Async { from, to, is_abort } => {
                let from = S::LISTS.then(|| self.site(self.here.moved_to(from), blocks));
                let is_exit = self.here.guest.is_some() && to.is_some_and(|to| to.guest.is_none());
                match (to, &self.state) {
                    (Some(position), _) if is_abort => self.take_up(position, self.span, Arrival::Resume, blocks, sink),
                    (Some(position), &State::Off(Some(paused))) if standing.is_some() => {
                        self.divert(paused, position, blocks, sink)
                    }
                    (Some(position), _) => self.start(position, blocks, sink),
                    (None, State::Off(Some(_))) => sink.pause(Pause::Interrupt),
                    (None, _) => self.recover(time, sink),
                }
                let kind = if is_exit {
                    BranchKind::VmExit
                } else if is_abort {
                    BranchKind::Abort
                } else {
                    BranchKind::Interrupt
                };
                self.list_arrival(kind, from, to, blocks, sink);
            }
            TraceEvent::Stop { .. } => self.recover(time, sink),
            TraceEvent::Sync(position) => {
                self.older_returns.clear();
                self.last_loss = None;
                let by_time = self.piece.span_at(Tsc::order(time));
                // Between the records of a switch, only the flow knows which thread runs.
                let is_switching =
                    self.piece.rules.traces_kernel && self.piece.schedule[by_time].start > Tsc::order(time);
                match position {
                    // The next piece starts at this PSB+.
                    _ if matches!(self.due_event(), Some((TraceEvent::End, _))) => {}
                    Some(position) if standing.is_some() && (is_switching || position.guest.is_some()) => {
                        self.take_up(position, self.span, Arrival::Resume, blocks, sink);
                    }
                    Some(position) => {
                        self.is_span_early = is_switching;
                        self.take_up(position, by_time, Arrival::Resume, blocks, sink);
                    }
                    None => self.recover(time, sink),
                }
            }
            // Timing packets were dropped too, so the next of them marks the end.
            TraceEvent::Overflow => self.recover(self.period.next_time(self.cursor).or(time), sink),
            TraceEvent::Cut => self.finish_replay(standing, time, blocks, sink),
            TraceEvent::Corrupt | TraceEvent::End => {}
        }
    }

    fn finish_replay(
        &mut self,
        standing: Option<Position>,
        time: Option<Tsc>,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        self.is_replaying = false;
        self.close_paused_run(blocks, sink);
        match (&mut self.state, standing) {
            (State::Lost(outage), _) => (outage.start, outage.is_new) = (outage.start.max(time), false),
            (_, Some(position)) => self.state = State::Replayed(position),
            (_, None) => {}
        }
    }

    /// Tracing is on at `position`, perhaps in another thread.
    pub(in crate::flow) fn start(&mut self, position: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        let how = match (self.here.guest, position.guest) {
            (Some(_), None) => Arrival::VmExit,
            _ if !self.piece.rules.filters.is_empty() => Arrival::Unfiltered,
            _ => Arrival::Resume,
        };
        let span = self.span_to_start(position, self.now(), blocks);
        self.is_span_early = self.piece.schedule[span].start > self.now();
        self.take_up(position, span, how, blocks, sink);
    }

    /// The slice whose thread it is that turns up at `position` at `time`.
    pub(in crate::flow) fn span_to_start(&self, position: Position, time: Tsc, blocks: &mut Blocks) -> usize {
        let by_time = self.piece.span_at(time).max(self.span);
        match &self.state {
            // The thread that entered a guest is the one that comes out of it.
            State::Lost(Outage { guest: Some(_), loss, .. }) if !loss.spans_threads() => self.span,
            _ if self.piece.rules.coarse_time && !position.address.is_kernel() => {
                self.guess_span(by_time, position, blocks)
            }
            _ => by_time,
        }
    }

    /// With few timestamps, a switch that is due before the next of them shows only in where the flow resumes.
    fn guess_span(&self, by_time: usize, position: Position, blocks: &mut Blocks) -> usize {
        const MAX_CANDIDATES: usize = 256;
        let deadline = self.period.next_time(self.cursor).unwrap_or(Tsc::NEVER);
        let first = match self.state {
            State::Off(Some(paused))
                if by_time == self.span
                    && self.piece.rules.filters.is_empty()
                    && self.address(paused, blocks) != position.address =>
            {
                by_time + 1
            }
            _ => by_time,
        };
        let schedule = &self.piece.schedule;
        let mut candidates = (first..schedule.len())
            .take(MAX_CANDIDATES)
            .take_while(|&index| index == by_time || schedule[index].start <= deadline);
        let has_code = |&index: &usize| schedule[index].space.mapping(position.address).is_some();
        // Without any clock, an earlier guess may have gone too far.
        let mut passed = (0..by_time).rev().take(MAX_CANDIDATES).filter(|&index| schedule[index].end == Tsc::NEVER);
        candidates.find(has_code).or_else(|| passed.find(has_code)).unwrap_or(by_time)
    }

    /// Follows the flow from `position` in the thread of `span`.
    pub(in crate::flow) fn take_up(
        &mut self,
        position: Position,
        span: usize,
        how: Arrival,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        let leaves_guest = position.guest != self.here.guest;
        if span != self.span || leaves_guest {
            self.close_paused_run(blocks, sink);
            self.recover(self.stamp().time, sink);
            (self.span, self.resolved) = (span, 0);
        }
        self.move_to(position);
        let located = if self.span().is_ours { Err(Loss::Ours) } else { self.locate(position.address, blocks) };
        match (located, &self.state) {
            (Err(loss), _) => self.lose(loss, blocks, sink),
            // A system call can end a function, and the one that follows has yet to be entered.
            (Ok(id), &State::Off(Some(paused))) if id == paused && !blocks[id].place.is_entry() => {
                sink.resume(self.stamp());
                self.state = State::At(id);
            }
            (Ok(id), _) => {
                self.close_paused_run(blocks, sink);
                self.recover(self.stamp().time, sink);
                self.open_run(how, id, blocks, sink);
            }
        }
    }

    pub(in crate::flow) fn open_run(&mut self, how: Arrival, id: BlockId, blocks: &Blocks, sink: &mut impl Sink) {
        let (span, stamp) = (self.span(), self.stamp());
        let order = Tsc::order(stamp.time).max(span.start);
        sink.open(Opening {
            thread: span.thread,
            cpu: self.piece.cpu,
            guest: self.here.guest,
            stamp,
            order,
            how,
            at: blocks[id].place,
        });
        self.state = State::At(id);
    }

    pub(in crate::flow) fn close_run(&mut self, at: Option<BlockId>, blocks: &mut Blocks, sink: &mut impl Sink) {
        let open = self.returns.open();
        let calls =
            open.iter().map(|call| OpenCall { returns_to: blocks[call.block].place, is_system: call.is_system() });
        sink.close(at.map(|id| blocks[id].place), calls);
        for call in open[open.len().saturating_sub(2 * RETURN_STACK_DEPTH)..].iter().filter(|call| !call.is_system()) {
            if self.older_returns.len() == RETURN_STACK_DEPTH {
                self.older_returns.pop_front();
            }
            self.older_returns.push_back(self.address(call.block, blocks));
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
    pub(in crate::flow) fn lose(&mut self, loss: Loss, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.last_loss = Some(loss.clone());
        match self.state {
            State::Lost(ref outage) if outage.loss == loss => return,
            State::Lost(_) => self.recover(self.stamp().time, sink),
            State::At(_) => self.close_run(None, blocks, sink),
            State::Off(Some(_)) => self.close_paused_run(blocks, sink),
            State::Off(None) | State::Replayed(_) | State::Done => {}
        }
        // Trace that may be missing must not cost the calls that were seen, nor must code of another privilege.
        if !matches!(loss, Loss::Announced | Loss::NoImage(_)) {
            self.older_returns.clear();
        }

        self.state = State::Lost(Outage {
            loss,
            cpu: self.piece.cpu,
            guest: self.here.guest,
            in_kernel: self.here.address.is_kernel(),
            start: self.stamp().time,
            end: self.stamp().time,
            is_new: true,
        });
    }

    /// The return at the end of `id` is compressed, but its call is not on the stack.
    pub(in crate::flow) fn lose_unseen_call(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let earlier = self.last_loss.clone();
        let is_new = earlier.is_none();
        self.lose(earlier.unwrap_or_else(|| Loss::Mismatch(blocks.origin(id).0)), blocks, sink);
        if let State::Lost(outage) = &mut self.state {
            outage.is_new = is_new;
        }
    }

    /// Ends the outage, if there is one.
    fn recover(&mut self, end: Option<Tsc>, sink: &mut impl Sink) {
        if let State::Lost(outage) = &self.state {
            let outage = Outage { end: end.max(outage.start), ..outage.clone() };
            let affected = match outage.loss.spans_threads() {
                true => self.piece.spans_during(Tsc::order(outage.start), Tsc::order(outage.end)),
                false => std::slice::from_ref(self.span()),
            };
            sink.lose(outage, affected);
            self.state = State::Off(None);
        }
    }

    fn site(&self, position: Position, blocks: &mut Blocks) -> Site {
        Site { address: position.address, place: blocks.find(position, self.view()).map(|id| blocks[id].place) }
    }

    /// Lists a transfer that has been followed to `to`.
    pub(in crate::flow) fn list_arrival<S: Sink>(
        &self,
        kind: BranchKind,
        from: Option<Site>,
        to: Option<Position>,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        if S::LISTS {
            self.list(kind, from, to.map(|to| self.site(to, blocks)), sink);
        }
    }
}
