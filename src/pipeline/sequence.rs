//! Puts side-band records in order of time, and holds each chunk of trace back until those that
//! concern it have been applied.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Pace;
use super::lane::Lane;
use super::processes::Processes;
use crate::code::Library;
use crate::flow::{Piece, Slice};
use crate::profile::{Change, Notice};
use crate::stream::{Chunk, Event, Record, Ring, Setup, Side};
use crate::units::{Nanos, Pid, Thread, Tid, Tsc};

/// How much of a file is handed out before quiet rings are brought up to date. It bounds what the merger holds.
const SETTLE_BYTES: usize = 8 << 20;
/// How long a live view waits for a ring that owes it trace.
const MAX_LIVE_LAG: Nanos = Nanos(500_000_000);

/// A piece, and what is known of it without decoding.
#[derive(Debug)]
pub struct Job {
    pub ring: Ring,
    pub piece: Piece,
    /// The bytes that no other piece counts.
    pub new_bytes: u64,
    pub span: Range<Tsc>,
}

/// What the sequencer hands on.
#[derive(Debug)]
pub enum Unit {
    Piece(Job),
    /// These may have run untraced from `start` on, in a gap that is noticed on its own.
    Lost {
        ring: Ring,
        start: Tsc,
        affected: Vec<Slice>,
    },
    /// Changes to threads come in order of their times.
    Notice(Tsc, Notice),
    /// Everything that happened up to this time has been handed on.
    Settled(Tsc),
}

/// Calls `consume` with each unit, for as long as it returns true.
pub fn run(setup: &Setup, records: impl Iterator<Item = Record>, pace: Pace, mut consume: impl FnMut(Unit) -> bool) {
    let mut sequencer = Sequencer::new(setup, pace);
    for record in records {
        sequencer.push(record);
        if !sequencer.out.drain(..).all(&mut consume) {
            return;
        }
    }
    sequencer.finish();
    sequencer.out.into_iter().all(consume);
}

struct Sequencer<'a> {
    setup: &'a Setup,
    pace: Pace,
    library: Library,
    processes: Processes,
    lanes: BTreeMap<Ring, Lane<'a>>,
    sides: Vec<Side>,
    /// The chunks of this round and of the one before.
    chunks: [Vec<Chunk>; 2],
    newest: Nanos,
    /// The newest time as of the end of the last round. Once this round ends, nothing older can come.
    limit: Nanos,
    unsettled_bytes: usize,
    out: Vec<Unit>,
}

impl<'a> Sequencer<'a> {
    fn new(setup: &'a Setup, pace: Pace) -> Sequencer<'a> {
        Sequencer {
            setup,
            pace,
            library: Library::default(),
            processes: Processes::default(),
            lanes: BTreeMap::new(),
            sides: Vec::new(),
            chunks: Default::default(),
            newest: Nanos(0),
            limit: Nanos(0),
            unsettled_bytes: 0,
            out: Vec::new(),
        }
    }

    fn push(&mut self, record: Record) {
        match record {
            Record::Trace(chunk) => {
                let read_at = self.setup.conversion.and_then(|conversion| conversion.nanos(chunk.reference));
                self.newest = self.newest.max(read_at.unwrap_or_default());
                self.chunks[0].push(chunk);
            }
            Record::Side(side) => {
                self.newest = self.newest.max(side.time);
                match (&side.event, self.setup.ring_of(&side)) {
                    (&Event::Aux(aux), Some(ring)) => self.lane(ring).announce(aux, side.time),
                    _ => self.sides.push(side),
                }
            }
            Record::Code(code) => {
                let object = self.library.add(code);
                self.out.extend(object.map(|object| Unit::Notice(Tsc(0), Notice::Object(object))));
            }
            Record::Gap(gap) => self.notice(gap.start_ns.unwrap_or_default(), Notice::Gap(gap)),
            Record::Exposure(span) => self.notice(Nanos(0), Notice::Exposure(span)),
            Record::Round => {
                let limit = std::mem::replace(&mut self.limit, self.newest);
                self.release(limit);
                if self.pace == Pace::Live || self.unsettled_bytes >= SETTLE_BYTES {
                    self.settle(limit);
                }
            }
        }
    }

    /// Applies the side-band records up to `limit`, and then the chunks of the round before this one.
    fn release(&mut self, limit: Nanos) {
        self.sides.sort_by_key(|side| side.time);
        let later = self.sides.split_off(self.sides.partition_point(|side| side.time <= limit));
        for side in std::mem::replace(&mut self.sides, later) {
            self.apply(side);
        }
        let mut out = std::mem::take(&mut self.out);
        for chunk in std::mem::take(&mut self.chunks[1]) {
            self.unsettled_bytes += chunk.bytes.len();
            self.lane(chunk.ring).receive(&chunk, &mut out);
        }
        self.out = out;
        self.chunks.swap(0, 1);
    }

    fn settle(&mut self, limit: Nanos) {
        let mut settled = self.lanes.values_mut().map(|lane| lane.settle(&mut self.out)).fold(limit, Ord::min);
        if self.pace == Pace::Live {
            settled = settled.max(limit - MAX_LIVE_LAG);
        }
        self.unsettled_bytes = 0;
        self.out.push(Unit::Settled(self.setup.clock().map_or(Tsc::NEVER, |clock| clock.tsc(settled))));
    }

    fn finish(&mut self) {
        self.release(Nanos::NEVER);
        self.release(Nanos::NEVER);
        self.lanes.values_mut().for_each(|lane| lane.finish(self.newest, &mut self.out));
        self.out.push(Unit::Settled(Tsc::NEVER));
    }

    fn lane(&mut self, ring: Ring) -> &mut Lane<'a> {
        let ours = (self.pace == Pace::Live).then(|| Pid(std::process::id()));
        self.lanes.entry(ring).or_insert_with(|| Lane::new(self.setup, ring, ours))
    }

    fn notice(&mut self, time: Nanos, notice: Notice) {
        self.out.push(Unit::Notice(self.setup.tsc(time), notice));
    }

    fn apply(&mut self, side: Side) {
        let (ring, time) = (self.setup.ring_of(&side), side.time);
        match side.event {
            Event::Map(map) => {
                let Some(epoch) = self.processes.map(&map, &self.library) else { return };
                for lane in self.lanes.values_mut() {
                    if let Some(thread) = lane.running().filter(|thread| thread.pid == map.thread.pid) {
                        lane.enter(thread, &epoch, time);
                    }
                }
            }
            Event::Comm { thread, name, exec: true } => {
                self.processes.exec(thread);
                self.end_run(ring, thread, time);
                self.notice(time, Notice::Change(thread, Change::Execed(name)));
            }
            Event::Comm { thread, name, exec: false } => {
                self.end_run(ring, side.thread, time);
                self.notice(time, Notice::Change(thread, Change::Named(name)));
            }
            Event::Fork { child, existing: true, .. } => {
                self.processes.epoch(child);
                self.notice(time, Notice::Change(child, Change::Found));
            }
            Event::Fork { child, parent, existing: false } => {
                self.processes.fork(parent, child);
                self.end_run(ring, parent, time);
                self.notice(time, Notice::Change(child, Change::Born { parent }));
            }
            Event::Exit(thread) => {
                self.processes.exit(thread);
                self.switch(ring, None, time);
                // Without a clock this would overtake the thread's trace.
                if self.setup.clock().is_some() {
                    self.notice(time, Notice::Change(thread, Change::Exited));
                }
            }
            Event::Switch { out: true, other } => self.switch(ring, other, time),
            Event::Switch { out: false, .. } => self.switch(ring, Some(side.thread), time),
            Event::TraceStart(thread) => {
                self.switch(ring, Some(thread), time);
                ring.into_iter().for_each(|ring| self.lane(ring).start_tracing(time));
            }
            Event::Lost { .. } | Event::Aux(_) => {}
        }
    }

    fn switch(&mut self, ring: Option<Ring>, next: Option<Thread>, time: Nanos) {
        let Some(ring) = ring else { return };
        // Neither the idle task nor one that has been reaped runs user code.
        match next.and_then(Thread::known).filter(|thread| thread.tid != Tid(0)) {
            Some(thread) if self.lane(ring).running() == Some(thread) => {}
            Some(thread) => {
                let epoch = self.processes.epoch(thread);
                self.lane(ring).enter(thread, &epoch, time);
            }
            None => self.lane(ring).leave(time),
        }
    }

    /// Makes the running thread start a new run, so that a change can be applied between the two.
    fn end_run(&mut self, ring: Option<Ring>, thread: Thread, time: Nanos) {
        if let Some(ring) = ring
            && self.lane(ring).running().is_some_and(|running| running.pid == thread.pid)
        {
            let epoch = self.processes.epoch(thread);
            self.lane(ring).enter(thread, &epoch, time);
        }
    }
}
