//! What each event in the trace does: tracing starts, stops, is interrupted, reaches a PSB+, overflows or ends.
//!
//! Throughout, `reached` is where the flow had been followed to when the event came, and `None` if it was not being
//! followed.

use super::whose::Choice;
use super::{State, Walk};
use crate::code::View;
use crate::flow::blocks::Blocks;
use crate::flow::loss::{Loss, Outage};
use crate::flow::sink::{Arrival, BranchKind, Pause, Sink};
use crate::pt::clock::Stamp;
use crate::pt::scan::{Cursor, Position, TraceEvent};
use crate::units::Tsc;

impl Walk {
    /// Handles the next TIP or event while the flow is not being followed.
    pub(super) fn seek(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) {
        if matches!(self.state, State::Off | State::Paused(_)) && self.reader.due_event().is_none() {
            // Branches cannot happen while tracing is off.
            self.lose(Loss::Corrupt, blocks, sink);
        }
        if matches!(self.state, State::Lost(Outage { loss: Loss::Ours, .. })) {
            let until = self.piece.schedule.get(self.running.index() + 1).map_or(Tsc::NEVER, |next| next.start);
            while self.reader.next_tip().is_some() && self.reader.now() < until {
                self.reader.skip_tnt();
                self.reader.take_item();
            }
        }
        // After these losses, no TIP takes the flow up. A guest is left only by way of the kernel. An unknown thread is
        // so common that the rare mistakes of `may_be_deferred` would show.
        while matches!(
            self.state,
            State::Lost(Outage { loss: Loss::MaybeGuest, .. } | Outage { loss: Loss::UnknownThread, guest: None, .. })
        ) && self.reader.next_tip().is_some()
        {
            self.reader.skip_tnt();
            self.reader.take_item();
        }
        self.reader.skip_tnt();
        match self.reader.next_tip() {
            Some(_) if self.may_be_deferred(blocks) => self.reader.take_item(),
            Some(address) => {
                self.reader.take_item();
                self.start(self.running.at(address), blocks, sink);
            }
            None => self.handle_event(None, blocks, sink),
        }
    }

    /// Whether the next TIP leads into known code, but some of the TNT bits before it may have come after its branch.
    /// Nothing says how many, so the flow cannot be taken up there.
    ///
    /// A TIP is deferred only behind a TNT packet. A return and a change of privilege have that written out first.
    fn may_be_deferred(&self, blocks: &mut Blocks) -> bool {
        let Cursor { bit, item } = self.reader.cursor();
        let period = self.reader.period();
        let items = &period.items()[..=item as usize];
        // What has been passed over may have changed the thread and the privilege.
        let view = match self.running.timeslice_by_time(self.reader.now()) {
            timeslice if timeslice == self.running.index() => self.running.view(),
            later => View { user: &self.piece.schedule[later].space, kernel: &self.piece.schedule[later].kernel },
        };
        let last_target =
            items.iter().nth_back(1).and_then(|&item| item.tip().or_else(|| period.event(item)?.0.target()));
        let in_kernel = last_target.map_or(self.running.in_kernel(), |address| address.is_kernel());
        let mut find = |address| blocks.find(self.running.at(address), view).map(|id| blocks.follows_call(id));
        if items[item as usize].tip().is_none_or(|to| to.is_kernel() != in_kernel || find(to).is_none()) {
            return false;
        }
        // So that a long row of TIPs does not cost its square.
        const MAX_ROW: usize = 16;
        let mut since_tnt = items.iter().rev().take_while(|item| item.bit == bit).take(MAX_ROW);
        bit != 0 && !since_tnt.any(|item| item.tip().is_none_or(|to| find(to) == Some(true)))
    }

    /// Handles the event that is due.
    pub(super) fn handle_event<S: Sink>(&mut self, reached: Option<Position>, blocks: &mut Blocks, sink: &mut S) {
        let Some((event, Stamp { time, .. })) = self.reader.due_event() else { return };
        if let Some(loss) = self.loss_shown_by(event, reached) {
            self.lose(loss, blocks, sink);
        }
        if event != TraceEvent::End {
            self.reader.take_item();
        }
        match event {
            TraceEvent::Start(position) => {
                self.start(position, blocks, sink);
                self.list_arrival(BranchKind::Begin, None, Some(position), blocks, sink);
            }
            TraceEvent::Far(position) => self.start(position, blocks, sink),
            TraceEvent::NonBranch(packet) => self.pass_non_branch(packet, time, blocks, sink),
            TraceEvent::Async { from, to, is_abort } => {
                let from = S::LISTS.then(|| self.site(self.running.at(from), blocks));
                let kind = match to {
                    Some(Position { guest: None, .. }) if self.running.guest().is_some() => BranchKind::VmExit,
                    _ if is_abort => BranchKind::Abort,
                    _ => BranchKind::Interrupt,
                };
                match (to, &self.state) {
                    (Some(to), _) if is_abort => {
                        self.resume_at(to, self.running.index(), Arrival::Resume, blocks, sink)
                    }
                    (Some(to), &State::Paused(paused)) if reached.is_some() => {
                        self.async_transfer(paused, to, blocks, sink);
                    }
                    (Some(to), _) => self.start(to, blocks, sink),
                    (None, State::Paused(_)) => sink.pause(Pause::Interrupt),
                    (None, _) => self.end_outage(time, sink),
                }
                self.list_arrival(kind, from, to, blocks, sink);
            }
            TraceEvent::Stop { .. } => self.end_outage(time, sink),
            TraceEvent::Sync(position) => self.pass_psb(position, reached, time, blocks, sink),
            // Timing packets were dropped too, so the next of them marks the end.
            TraceEvent::Overflow => self.end_outage(self.reader.next_time().or(time), sink),
            TraceEvent::Corrupt => {}
            TraceEvent::Cut => self.finish_replay(reached, time, blocks, sink),
            TraceEvent::End => self.finish(time, blocks, sink),
        }
    }

    /// Whether `event` shows that trace before it is missing, and why.
    fn loss_shown_by(&self, event: TraceEvent, reached: Option<Position>) -> Option<Loss> {
        let may_have_missed = self.piece.breaks.within && !self.is_replaying;
        match (event, reached) {
            (TraceEvent::Sync(Some(_)), Some(_)) => None,
            (TraceEvent::Start(_) | TraceEvent::Sync(_), _) if may_have_missed => {
                (!matches!(self.state, State::Lost(_))).then_some(Loss::Announced)
            }
            // Tracing went off without a TIP.PGD. A TIP.PGE to where the flow is, as erratum BDM70 writes, is harmless.
            (TraceEvent::Start(position), Some(reached)) if position != reached => Some(Loss::Corrupt),
            (TraceEvent::Sync(None), Some(_)) | (TraceEvent::Corrupt, _) => Some(Loss::Corrupt),
            (TraceEvent::Overflow, _) => Some(Loss::Overflow),
            _ => None,
        }
    }

    /// A PSB+ at `time`, which has a `position` if tracing is on.
    fn pass_psb(
        &mut self,
        position: Option<Position>,
        reached: Option<Position>,
        time: Option<Tsc>,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        self.returns.pass_psb();
        if matches!(self.reader.due_event(), Some((TraceEvent::End, _))) {
            // The next piece starts at this PSB+.
            return;
        }
        let Some(position) = position else { return self.end_outage(time, sink) };
        let mut timeslice = self.piece.timeslice_at(Tsc::order(time));
        let is_switching = self.piece.rules.traces_kernel && self.piece.schedule[timeslice].start > Tsc::order(time);
        // Between the records of a switch, and in a guest, the flow knows better than the time which thread runs.
        if reached.is_some() && (is_switching || position.guest.is_some()) {
            timeslice = self.running.index();
        } else {
            self.running.set_awaits_switch_to(is_switching);
        }
        let was_mistaken = reached.is_some()
            && !self.running.has_unknown_thread
            && self.piece.schedule[timeslice].thread != self.running.timeslice().thread;
        self.unsettled.last_start = None;
        self.report_suspects(timeslice, blocks, sink);
        self.resume_at(position, timeslice, Arrival::Resume, blocks, sink);
        if was_mistaken {
            self.stops.clear();
        }
    }

    /// The replayed bytes end at `time`. Their run or outage is the earlier piece's to report.
    fn finish_replay(
        &mut self,
        reached: Option<Position>,
        time: Option<Tsc>,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        self.is_replaying = false;
        self.unsettled.suspects.clear();
        self.close_paused_run(blocks, sink);
        if let State::Lost(outage) = &mut self.state {
            outage.start = outage.start.max(time);
            outage.is_new = false;
        } else if let Some(position) = reached {
            self.state = State::Replayed(position);
        }
    }

    /// The piece ends at `time`.
    fn finish(&mut self, time: Option<Tsc>, blocks: &mut Blocks, sink: &mut impl Sink) {
        self.close_paused_run(blocks, sink);
        self.end_outage(time, sink);
        self.report_suspects(usize::MAX, blocks, sink);
        if let Some((loss, noticed)) = self.piece.breaks.after.clone() {
            // The kernel notices a loss late, so it starts at the trace's own last time.
            let start = if time.is_some() { time.min(noticed) } else { noticed };
            self.state = State::Lost(self.ring_outage(loss, start));
            self.end_outage(noticed, sink);
        }
        self.state = State::Done;
    }

    /// The trace gives `position` while the flow is not being followed, so it may be that of another thread.
    pub(super) fn start(&mut self, position: Position, blocks: &mut Blocks, sink: &mut impl Sink) {
        let how = match (self.running.guest(), position.guest) {
            (Some(_), None) => Arrival::VmExit,
            _ if !self.piece.rules.filters.is_empty() => Arrival::Unfiltered,
            _ => Arrival::Resume,
        };
        let choice = self.timeslice_to_start(position, self.reader.now(), self.reader.cursor(), blocks);
        match self.settle(choice, position, blocks) {
            Some(timeslice) => self.start_in(timeslice, position, how, blocks, sink),
            None => self.start_unsettled(position, how, blocks, sink),
        }
    }

    /// The timeslice of the thread that appears at `position` at `time`. The trace goes on at `cursor`.
    pub(super) fn timeslice_to_start(
        &self,
        position: Position,
        time: Tsc,
        cursor: Cursor,
        blocks: &mut Blocks,
    ) -> Choice {
        // The thread that entered a guest is the one that comes out of it.
        if matches!(&self.state, State::Lost(Outage { guest: Some(_), loss, .. }) if !loss.spans_threads()) {
            return Choice { timeslice: self.running.index(), ..Choice::default() };
        }
        self.choose_timeslice(position, time, cursor, blocks)
    }
}
