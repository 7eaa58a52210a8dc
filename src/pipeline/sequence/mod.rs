//! The sequencer: holds each chunk of trace back until the side-band that concerns it has been applied,
//! and then has it cut into pieces.

mod apply;
mod cutter;
mod extents;
mod grain;
mod guests;
mod outlet;
mod ring;
mod schedule;
mod skipper;
mod trampolines;
mod vcpus;
mod waits;

use std::collections::{BTreeMap, VecDeque};

pub use grain::Grain;
use outlet::Outlet;
pub use outlet::Sequenced;
use ring::RingSequencer;
use rustc_hash::FxHashMap;
pub use skipper::Skipper;
use trampolines::Trampolines;
use vcpus::Vcpus;
use waits::Waits;

use super::order::SidebandOrder;
use super::processes::Processes;
use crate::code::{Library, kernel};
use crate::stacks::{Change, StreamEvent};
use crate::stream::{Cause, Chunk, Fact, Gap, Map, Record, Ring, Setup, Sideband, SidebandKind, Switches, Whose};
use crate::units::{Nanos, Thread, Tid, Tsc};

/// A file without rounds has one made up after this many side-band records, to bound memory.
const MAX_SIDEBANDS: usize = 1 << 21;
/// While trace keeps coming, a live view gets the tails of the rings no more often than this. Each costs a replay.
const LIVE_SETTLE_PERIOD: Nanos = Nanos(10_000_000);
/// How long a live view waits for a ring that owes it trace.
const MAX_LIVE_LAG: Nanos = Nanos(500_000_000);

/// How much of a file's trace waits for the interrupts of an idle CPU. After that, those come out of order.
const MAX_WAITING_FOR_IDLE: usize = 32 << 20;

/// Calls `consume` with all that comes of `records`, for as long as it returns true.
/// A live source comes with a `skipper`.
pub fn run(
    setup: &Setup,
    records: impl Iterator<Item = Record>,
    library: Library,
    grain: Grain,
    skipper: Option<Skipper>,
    mut consume: impl FnMut(Sequenced) -> bool,
) {
    let mut sequencer = Sequencer::new(Outlet::new(setup, grain, skipper), library);
    for record in records {
        sequencer.push(record);
        if !sequencer.outlet.sequenced.drain(..).all(&mut consume) {
            return;
        }
    }
    sequencer.finish();
    sequencer.outlet.sequenced.into_iter().all(consume);
}

struct Sequencer<'a> {
    outlet: Outlet<'a>,
    sidebands: SidebandOrder,
    processes: Processes,
    trampolines: FxHashMap<Whose, Trampolines>,
    vcpus: Vcpus,
    waits: Waits,
    /// Text that was made writable in this round, and when, unless the recorder has compared it with its file since.
    uncompared: Vec<(Nanos, Map)>,
    /// Where each thread last ran.
    last_rings: FxHashMap<Tid, Ring>,
    rings: BTreeMap<Ring, RingSequencer>,
    chunks_of_this_round: Vec<Chunk>,
    chunks_of_last_round: Vec<Chunk>,
    /// How much trace has been taken in since the rings were last settled.
    unsettled_bytes: usize,
    last_settled: Nanos,
    /// When the recorder stopped, if it has said. A process that hangs writes no record that would show it.
    traced_until: Nanos,
    /// The trace that is later than what the idle CPUs have published: the end of each part, and its size.
    waiting_for_idle: VecDeque<(Nanos, usize)>,
}

impl<'a> Sequencer<'a> {
    fn new(outlet: Outlet<'a>, library: Library) -> Sequencer<'a> {
        Sequencer {
            sidebands: SidebandOrder::new(outlet.setup),
            processes: Processes::new(outlet.setup, library),
            vcpus: Vcpus::new(outlet.setup),
            outlet,
            trampolines: FxHashMap::default(),
            waits: Waits::default(),
            uncompared: Vec::new(),
            last_rings: FxHashMap::default(),
            rings: BTreeMap::new(),
            chunks_of_this_round: Vec::new(),
            chunks_of_last_round: Vec::new(),
            unsettled_bytes: 0,
            last_settled: Nanos(0),
            traced_until: Nanos(0),
            waiting_for_idle: VecDeque::new(),
        }
    }

    fn push(&mut self, record: Record) {
        let setup = self.outlet.setup;
        match record {
            Record::Trace(chunk) => {
                let conversion = setup.conversion.filter(|_| setup.has_sideband_times);
                if let Some(read_at) = conversion.and_then(|conversion| conversion.nanos(chunk.reference)) {
                    self.sidebands.stamp(read_at);
                }
                self.chunks_of_this_round.push(chunk);
            }
            Record::Sideband(sideband) => self.push_sideband(sideband),
            Record::RuntimeCode(code) => {
                if self.outlet.is_live() && code.has_unsettled_bytes() && code.since < self.outlet.applied_until {
                    self.outlet
                        .gap(None, Gap::decoded_before_change(code.pid, &code.path).during(Some(code.since), None));
                }
                self.sidebands.push_runtime_code(&code);
            }
            Record::Kernel(whose, copy) => {
                let thread = if let Whose::Guest(Some(pid)) = whose { Thread::leader(pid) } else { Thread::UNKNOWN };
                for map in kernel::load(&copy, whose) {
                    self.processes.map_kernel(whose, Map { thread, ..map }, Nanos(0));
                }
                self.announce_objects();
            }
            Record::Fact(Fact::Command(end)) => self.outlet.event(None, StreamEvent::Command(end)),
            Record::Fact(Fact::End { time_ns }) => self.traced_until = time_ns,
            Record::Section(_) | Record::Fact(_) => {}
            Record::Warning(warning) => self.outlet.event(None, StreamEvent::Warning(warning)),
            Record::Gap(gap) => {
                // With CPU-wide events, the AUX record of a full ring says exactly where its trace breaks off.
                let is_hole = gap.cause == Cause::Untraced
                    || (gap.cause == Cause::BufferFull && setup.switches == Switches::PerTask);
                if let Some((cpu, end)) = gap.cpu.zip(gap.end_ns).filter(|_| is_hole) {
                    self.ring(Ring::Cpu(cpu)).note_hole(end);
                }
                // No AUX record tells of a pause with which tracing begins.
                if let Some(end) = gap.end_ns.filter(|_| gap.cause == Cause::Stopped && gap.cpu.is_none()) {
                    self.outlet.event(setup.tsc(end), StreamEvent::Unpaused);
                }
                self.outlet.gap(gap.start_ns.and_then(|start| setup.tsc(start)), gap);
            }
            Record::TargetTime(span) => {
                let busy = self.outlet.idle.target_time(span);
                self.outlet.event(None, StreamEvent::TargetTime(busy));
            }
            Record::Call(call) => {
                self.outlet.watched_until = self.outlet.watched_until.max(Some(call.end_ns));
                self.outlet.event(None, StreamEvent::Call(call));
            }
            Record::Round => self.end_round(),
        }
    }

    fn push_sideband(&mut self, sideband: Sideband) {
        self.outlet.idle.observe(&sideband);
        // AUX records go by the bytes that they announce, and need no sorting.
        if let SidebandKind::Aux(aux) = sideband.kind
            && let Some(ring) = self.outlet.setup.ring_of(&sideband)
        {
            let time = self.sidebands.stamp(sideband.time);
            return self.ring(ring).announce(aux, time);
        }
        self.sidebands.push(sideband);
        if self.sidebands.waiting().len() >= MAX_SIDEBANDS {
            self.release(self.sidebands.newest());
        }
    }

    fn end_round(&mut self) {
        let limit = self.sidebands.end_round();
        self.release(limit);
        let should_settle = match self.outlet.is_live() {
            true => self.chunks_of_last_round.is_empty() || self.last_settled + LIVE_SETTLE_PERIOD <= limit,
            false => self.unsettled_bytes >= self.outlet.grain.settle_bytes(self.rings.len()),
        };
        if should_settle {
            self.settle(limit);
        }
    }

    /// Applies the side-band records up to `limit`, and then the chunks of the round before this one.
    fn release(&mut self, limit: Nanos) {
        for sideband in self.sidebands.take_until(limit) {
            self.apply(sideband);
        }
        for (time, map) in std::mem::take(&mut self.uncompared) {
            self.outlet.gap(None, Gap::made_writable(map.thread.pid, &map.path).during(Some(time), None));
        }
        self.outlet.applied_until = limit;
        let chunks = std::mem::replace(&mut self.chunks_of_last_round, std::mem::take(&mut self.chunks_of_this_round));
        self.unsettled_bytes += chunks.iter().map(|chunk| chunk.bytes.len()).sum::<usize>();
        if let Some(skipper) = &mut self.outlet.skipper {
            skipper.set_share_for(self.unsettled_bytes);
        }
        for chunk in chunks {
            let ring = self.rings.entry(chunk.ring).or_insert_with(|| RingSequencer::new(chunk.ring, &self.outlet));
            ring.receive(&chunk, &mut self.outlet);
        }
    }

    /// Hands out every ring's tail, and says up to when all of them are complete.
    fn settle(&mut self, limit: Nanos) {
        let rings = Vec::from_iter(self.rings.values_mut().map(|ring| ring.settle(&self.last_rings, &mut self.outlet)));
        let all = rings.iter().map(|ring| ring.all).fold(limit, Ord::min);
        let apart_from_idle = rings.iter().map(|ring| ring.apart_from_idle).fold(limit, Ord::min);
        self.waiting_for_idle.extend((!self.outlet.is_live()).then_some((limit, self.unsettled_bytes)));
        while self.waiting_for_idle.pop_front_if(|&mut (end, _)| end <= all).is_some() {}
        let waiting: usize = self.waiting_for_idle.iter().map(|&(_, bytes)| bytes).sum();
        let settled = match self.outlet.is_live() {
            true => apart_from_idle.max(limit - MAX_LIVE_LAG),
            false if waiting > MAX_WAITING_FOR_IDLE => apart_from_idle,
            false => all,
        };
        self.unsettled_bytes = 0;
        self.last_settled = limit;
        // Without a clock there is no order among rings to wait for.
        let time = self.outlet.setup.sideband_clock().map_or(Tsc::NEVER, |clock| Tsc::order(clock.tsc(settled)));
        self.outlet.sequenced.push(Sequenced::Settled(time));
    }

    fn finish(&mut self) {
        // Once for the last round's chunks, and once for those of a round that never ended.
        self.release(Nanos::NEVER);
        self.release(Nanos::NEVER);
        let end = self.sidebands.newest().max(self.outlet.watched_until.unwrap_or_default());
        for ring in self.rings.values_mut() {
            ring.finish(end, &mut self.outlet);
        }
        if self.outlet.watched_until.is_some() {
            // The hit's call may hang, and has then spent that time.
            self.end_times_away(end, Change::WasOffCpu);
            self.outlet.gap(self.outlet.setup.tsc(end), Gap::before_cut().during(Some(end), None));
        }
        let end = end.max(self.traced_until);
        self.end_times_away(end, Change::IsOffCpu);
        self.outlet.event(self.outlet.setup.tsc(end), StreamEvent::End);
        self.outlet.sequenced.push(Sequenced::Settled(Tsc::NEVER));
    }

    fn ring(&mut self, ring: Ring) -> &mut RingSequencer {
        self.rings.entry(ring).or_insert_with(|| RingSequencer::new(ring, &self.outlet))
    }

    fn announce_objects(&mut self) {
        for object in self.processes.take_new_objects() {
            self.outlet.event(None, StreamEvent::Object(object));
        }
    }
}
