//! Opens, resumes and closes runs, and the outages between them in which the flow is lost.

use super::{State, Walk};
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::{Loss, Outage};
use crate::flow::sink::{Arrival, OpenCall, Opening, Sink};
use crate::pt::scan::Position;
use crate::units::Tsc;

impl Walk {
    /// Follows the flow from `position`, in `timeslice`. The paused run goes on if it was paused there. Otherwise a new
    /// one opens, which was arrived at as `how` says.
    pub(super) fn resume_at(
        &mut self,
        position: Position,
        timeslice: usize,
        how: Arrival,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        let own = self.own_position(position, timeslice, blocks);
        let position = *own.as_ref().unwrap_or(&position);
        let cursor = self.running.guest_cursor_at(timeslice, position, self.reader.now());
        if timeslice != self.running.index()
            || position.guest != self.running.guest()
            || cursor != self.running.guest_cursor
        {
            self.close_paused_run(blocks, sink);
            self.end_outage(self.reader.stamp().time, sink);
            // A thread that has been on another ring has stopped elsewhere since.
            let passed = self.piece.schedule.get(self.running.index() + 1..=timeslice).unwrap_or_default();
            for moved in passed.iter().filter(|timeslice| timeslice.has_moved) {
                self.stops.remove(&moved.thread.tid);
            }
            self.running.enter_timeslice(timeslice);
            if !self.take_guest_cursor(cursor, position) {
                self.running.move_to(position);
                return self.lose(Loss::UnknownThread, blocks, sink);
            }
        }
        self.running.move_to(position);
        if self.running.timeslice().is_ours {
            return self.lose(Loss::Ours, blocks, sink);
        }
        if self.is_in_doubt() {
            return self.lose(Loss::StaleSnapshot, blocks, sink);
        }
        match (own.and_then(|_| self.running.locate(position.address, blocks)), &self.state) {
            (Err(loss), State::Off | State::Paused(_)) if self.is_nowhere(&loss, position.address) => {
                self.close_paused_run(blocks, sink);
            }
            (Err(loss), _) => self.lose(loss, blocks, sink),
            // A system call that ends a function pauses at the start of the next one, which has yet to be entered.
            (Ok(id), &State::Paused(paused)) if id == paused && !blocks[id].place.is_entry() => {
                sink.resume(self.reader.stamp());
                self.state = State::At(id);
            }
            (Ok(id), _) => {
                self.close_paused_run(blocks, sink);
                self.end_outage(self.reader.stamp().time, sink);
                self.open_run(how, id, blocks, sink);
            }
        }
    }

    pub(super) fn open_run(&mut self, how: Arrival, id: BlockId, blocks: &Blocks, sink: &mut impl Sink) {
        let timeslice = self.running.timeslice();
        let stamp = self.reader.stamp();
        let opening = Opening {
            thread: self.running.thread_of(self.running.index()),
            has_moved: timeslice.has_moved,
            cpu: self.piece.cpu,
            guest: self.running.guest(),
            guest_thread: self.running.guest_thread(),
            stamp,
            order: Tsc::order(stamp.time.max(self.running.guest_timeslice().map(|timeslice| timeslice.start)))
                .max(timeslice.start),
            how,
            at: blocks[id].place,
        };
        sink.open(opening, blocks.function(id));
        self.state = State::At(id);
    }

    /// `at` is where the thread should go on, if that is known.
    pub(super) fn close_run(&mut self, at: Option<BlockId>, blocks: &mut Blocks, sink: &mut impl Sink) {
        if at.is_none() && !self.running.in_kernel() {
            self.stops.remove(&self.running.timeslice().thread.tid);
        }
        let calls = self.returns.open().iter();
        let calls = calls.map(|call| OpenCall { returns_to: blocks[call.block].place, is_system: call.is_system });
        sink.close(at.map(|id| blocks[id].place), calls);
        self.returns.end_run(|id| self.running.address(id, blocks));
        self.state = State::Off;
    }

    pub(super) fn close_paused_run(&mut self, blocks: &mut Blocks, sink: &mut impl Sink) {
        if let State::Paused(paused) = self.state {
            if let Some(stopped) = self.stop_of_running(blocks).filter(|stopped| !stopped.at.is_kernel()) {
                self.stops.insert(self.running.thread_of(self.running.index()).tid, stopped);
            }
            self.close_run(Some(paused), blocks, sink);
        }
    }

    /// Gives up the flow until the trace next gives an address.
    pub(super) fn lose(&mut self, loss: Loss, blocks: &mut Blocks, sink: &mut impl Sink) {
        // The flow is decoded with one possible thread's mappings. Another may have code at that address.
        let is_of_rival = self.running.has_unknown_thread && matches!(loss, Loss::Unmapped(..));
        let loss = if is_of_rival { Loss::UnknownThread } else { loss };
        self.note_loss(&loss);
        match self.state {
            State::At(_) => self.close_run(None, blocks, sink),
            _ => self.close_paused_run(blocks, sink),
        }
        self.returns.lose(&loss);
        if loss.spans_threads() {
            self.stops.clear();
        }
        // It may hide a switch in the guest.
        self.running.guest_cursor = None;
        if matches!(&self.state, State::Lost(outage) if outage.loss == loss) {
            return;
        }
        let time = self.reader.stamp().time;
        self.end_outage(time, sink);
        let outage = self.ring_outage(loss, time);
        self.state = State::Lost(Outage { guest: self.running.guest(), in_kernel: self.running.in_kernel(), ..outage });
    }

    /// The trace cannot have come from the code of block `id`.
    pub(super) fn lose_to_mismatch(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let (path, _) = blocks.origin(id);
        self.lose(Loss::Mismatch(path), blocks, sink);
    }

    /// The return at the end of `id` is compressed, but its call is not on the stack. If an earlier loss may have
    /// hidden the call, this only continues that loss.
    pub(super) fn lose_to_unseen_call(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        let Some(earlier) = self.returns.last_loss() else { return self.lose_to_mismatch(id, blocks, sink) };
        self.lose(earlier.clone(), blocks, sink);
        if let State::Lost(outage) = &mut self.state {
            outage.is_new = false;
        }
    }

    /// An outage from `start` on that concerns the whole ring, whatever code it ran.
    pub(super) fn ring_outage(&self, loss: Loss, start: Option<Tsc>) -> Outage {
        Outage { loss, cpu: self.piece.cpu, guest: None, in_kernel: false, start, end: start, is_new: true }
    }

    /// Reports the outage, if there is one.
    pub(super) fn end_outage(&mut self, end: Option<Tsc>, sink: &mut impl Sink) {
        let State::Lost(outage) = &self.state else { return };
        let outage = Outage { end: end.max(outage.start), ..outage.clone() };
        let affected = match outage.loss.spans_threads() {
            true => self.piece.timeslices_during(Tsc::order(outage.start), Tsc::order(outage.end)),
            false => std::slice::from_ref(self.running.timeslice()),
        };
        sink.lose(outage, affected);
        self.state = State::Off;
    }
}
