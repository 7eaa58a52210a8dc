//! Follows flow whose thread neither the clock nor the flow itself settles.
//!
//! No thread is guessed. Flow at an address that only one of the possible threads has mapped is that thread's. Other
//! flow goes to the unknown thread, and each timeslice that it may belong to becomes a gap of its own thread.

use super::Walk;
use super::state::Point;
use crate::flow::blocks::Blocks;
use crate::flow::loss::{Loss, Outage};
use crate::flow::sink::{Arrival, Sink};
use crate::pt::scan::Position;
use crate::units::Tsc;

impl Walk {
    pub(super) fn point(&self) -> Point {
        Point { period: self.reader.period_number(), item: self.reader.cursor().item }
    }

    /// The timeslices in which the flow can start at `position` now, by the clock and by what they have mapped.
    pub(super) fn possible_timeslices(&self, position: Position) -> Vec<usize> {
        let now = self.reader.now();
        let timeslices = self.timeslices_until(now, self.deadline(now, self.reader.cursor()));
        timeslices
            .filter(|&timeslice| self.piece.schedule[timeslice].space.mapping(position.address).is_some())
            .collect()
    }

    pub(super) fn have_one_thread(&self, timeslices: &[usize]) -> bool {
        timeslices.windows(2).all(|pair| self.piece.schedule[pair[0]].thread == self.piece.schedule[pair[1]].thread)
    }

    /// Flow starts at `position`, within a time that no trial has settled.
    pub(super) fn start_unsettled(
        &mut self,
        position: Position,
        how: Arrival,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        let here = self.point();
        let last = self.unsettled.last_start.take_if(|last| last.point <= here);
        let possible = match last.filter(|last| last.point == here).and_then(|last| last.timeslice) {
            Some(timeslice) => vec![timeslice],
            None => self.possible_timeslices(position),
        };
        // The earliest rules out the fewest for what follows.
        let earliest = possible.first().copied().unwrap_or(self.running.timeslice_by_time(self.reader.now()));
        if self.have_one_thread(&possible) {
            return self.start_in(earliest, position, how, blocks, sink);
        }
        self.close_paused_run(blocks, sink);
        self.stops.clear();
        possible.iter().for_each(|&timeslice| self.suspect(timeslice));
        self.running.has_unknown_thread = true;

        // The flow can go on from here to any other mapping.
        let space = |timeslice: usize| &self.piece.schedule[timeslice].space;
        if possible.iter().all(|&timeslice| space(timeslice).agrees_with(space(earliest))) {
            self.resume_at(position, earliest, Arrival::UnknownThread, blocks, sink);
        } else {
            self.lose(Loss::UnknownThread, blocks, sink);
        }
    }

    /// The flow starts at `position`, and is known to be that of `timeslice`.
    pub(super) fn start_in(
        &mut self,
        timeslice: usize,
        position: Position,
        how: Arrival,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        self.report_suspects(timeslice, blocks, sink);
        self.running.set_awaits_switch_to(self.piece.schedule[timeslice].start > self.reader.now());
        self.resume_at(position, timeslice, how, blocks, sink);
    }

    /// Flow of `timeslice` between the last timestamp and the next may not be counted for its thread.
    pub(super) fn suspect(&mut self, timeslice: usize) {
        let (now, own) = (self.reader.now(), &self.piece.schedule[timeslice]);
        let end = self.deadline(now, self.reader.cursor()).min(own.end);
        self.unsettled.suspects.entry(timeslice).or_insert(now.max(own.start)..end).end = end;
    }

    /// Ends the unknown thread's flow, and makes gaps of the suspects up to the timeslice `last`.
    #[inline]
    pub(super) fn report_suspects(&mut self, last: usize, blocks: &mut Blocks, sink: &mut impl Sink) {
        if self.unsettled.suspects.is_empty() && !self.running.has_unknown_thread {
            return;
        }
        self.close_paused_run(blocks, sink);
        self.end_outage(self.reader.stamp().time, sink);
        self.running.has_unknown_thread = false;
        while let Some(entry) = self.unsettled.suspects.first_entry().filter(|entry| *entry.key() <= last) {
            let (timeslice, time) = entry.remove_entry();
            let start = Some(time.start).filter(|&start| start != Tsc::EARLIEST);
            let end = Some(time.end).filter(|&end| end != Tsc::NEVER);
            let outage = Outage { end, ..self.ring_outage(Loss::UnknownThread, start) };
            sink.lose(outage, &self.piece.schedule[timeslice..=timeslice]);
        }
    }
}
