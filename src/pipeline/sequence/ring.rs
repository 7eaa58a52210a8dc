//! Matches one ring's bytes with its AUX records, which say when they were published and where trace is missing.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::cutter::{Cutter, Tail};
use super::outlet::Outlet;
use super::schedule::Schedule;
use crate::flow::Loss;
use crate::pt::clock::whole_tsc;
use crate::pt::sync::PsbPlus;
use crate::stream::{Aux, Chunk, Gap, Joint, Ring, Switches, TraceMode};
use crate::units::{Nanos, Tid, TraceOffset, Tsc};

/// A full ring disables each thread's event on its own, so some may still be off this long after trace has resumed.
const REVIVAL: Nanos = Nanos(200_000_000);
/// How many bytes go into the cutter at a time. Each ring has one, and it holds little more than a piece.
const STEP: usize = 64 << 10;

/// The time before which nothing more will happen on a ring.
#[derive(Clone, Copy)]
pub struct Settled {
    pub all: Nanos,
    /// An idle CPU is seldom flushed, and no other CPU's stacks depend on its idle task or its kernel threads.
    pub apart_from_idle: Nanos,
}

#[derive(Debug)]
pub struct RingSequencer {
    ring: Ring,
    pub schedule: Schedule,
    cutter: Cutter,
    /// AUX records whose bytes have yet to come, each with its time.
    announced: VecDeque<(Aux, Nanos)>,
    received: TraceOffset,
    /// Up to when the received bytes reach; `None` while nothing shows that the ring is traced.
    published: Option<Nanos>,
    /// The time of the latest AUX record that has been acted on.
    acknowledged: Option<Nanos>,
    /// Up to when threads may run untraced without the kernel saying so.
    doubtful_until: Option<Nanos>,
    /// The ends of the holes that the audit has found, and that the received bytes have yet to pass.
    holes: VecDeque<Nanos>,
}

impl RingSequencer {
    pub fn new(ring: Ring, outlet: &Outlet<'_>) -> RingSequencer {
        RingSequencer {
            ring,
            schedule: Schedule::default(),
            cutter: Cutter::new(outlet.setup, outlet.rules.dialect, outlet.grain.piece_bytes),
            announced: VecDeque::new(),
            received: TraceOffset(0),
            published: None,
            acknowledged: None,
            doubtful_until: None,
            holes: VecDeque::new(),
        }
    }

    pub fn start_tracing(&mut self, time: Nanos, outlet: &Outlet<'_>) {
        if self.published.is_none() {
            self.published = Some(time);
            self.cutter.handed_out_until = outlet.setup.tsc(time);
        }
    }

    pub fn announce(&mut self, aux: Aux, time: Nanos) {
        self.announced.push_back((aux, time));
    }

    /// Threads ran untraced until `end`.
    pub fn note_hole(&mut self, end: Nanos) {
        self.holes.push_back(end);
    }

    /// Takes in `chunk`, whose side-band records must all have been applied.
    pub fn receive(&mut self, chunk: &Chunk, outlet: &mut Outlet<'_>) {
        let clock = outlet.setup.sideband_clock();
        self.cutter.reference = chunk.reference;
        if chunk.joint != Joint::Continues {
            self.pass_missing_bytes(chunk, outlet);
        }
        // Snapshots come without AUX records.
        if let Some(clock) = clock.filter(|_| outlet.setup.mode == TraceMode::Snapshots) {
            self.published = self.published.max(clock.nanos(chunk.reference));
        }
        self.published.get_or_insert_default();
        self.received = chunk.offset;
        let end = self.end_without_padding(chunk);
        while self.received < end {
            self.acknowledge(Nanos::NEVER, outlet);
            let next = self.announced.front().copied();
            // The kernel writes a thread's switch record first, and only then stops its trace and publishes it.
            if let Some((_, time)) = next
                && outlet.setup.traces_kernel
                && outlet.setup.switches == Switches::PerTask
            {
                self.schedule.prolong_to(time);
            }
            if !self.cutter.may_have_holes && next.is_some_and(|(aux, time)| self.is_doubtful(aux, time)) {
                self.hand_out_all(outlet);
                self.cutter.may_have_holes = true;
            }
            // A little at a time keeps the buffer small and warm.
            // Without a clock, the next record has to be waited for.
            if clock.is_some() {
                self.hand_out_whole_pieces(outlet);
            }
            let step = end.min(TraceOffset(self.received.0.saturating_add(STEP as u64)));
            let until = next.map_or(step, |(aux, _)| aux.end().min(step));
            let index = |offset: TraceOffset| (offset.0 - chunk.offset.0) as usize;
            self.cutter.extend(chunk, index(self.received)..index(until));
            self.received = until;
        }
        self.acknowledge(outlet.applied_until, outlet);
        self.hand_out_whole_pieces(outlet);
    }

    /// A file pads each chunk to eight bytes, and only an AUX record tells that padding from PAD packets.
    fn end_without_padding(&self, chunk: &Chunk) -> TraceOffset {
        let ends = self.announced.iter().map(|(aux, _)| aux.end());
        let last = ends.take_while(|&end| end <= chunk.end()).last();
        last.filter(|&last| last > chunk.offset && chunk.end().0 - last.0 < 8).unwrap_or(chunk.end())
    }

    /// Passes over what is missing before `chunk`, which starts at a PSB.
    fn pass_missing_bytes(&mut self, chunk: &Chunk, outlet: &mut Outlet<'_>) {
        self.hand_out_all(outlet);
        let start = self.cutter.handed_out_until;
        let first_psb = PsbPlus::first(&chunk.bytes, 0).filter(|psb| !psb.in_guest);
        let end = match chunk.joint {
            Joint::AfterSkipped(_) if chunk.bytes.is_empty() => chunk.reference,
            _ => first_psb.and_then(|psb| whole_tsc(psb.tsc?, chunk.reference)).or(start),
        };
        let affected = self.schedule.overlapping(Tsc::order(start), Tsc::order(end), outlet);
        if let Joint::AfterSkipped(bytes) = chunk.joint {
            outlet.skipped(self.ring, start..end, affected, bytes);
            // While everything is skipped, no piece is cut that would do this.
            if let Some(start) = outlet.setup.sideband_clock().and_then(|clock| clock.nanos(start)) {
                self.schedule.forget_ended_by(start);
            }
        } else {
            outlet.lost(self.ring, start, affected);
        }
        if chunk.joint == Joint::AfterUnsaved {
            let gap = if outlet.watched_until.is_some() { Gap::before_cut() } else { Gap::unsaved() };
            outlet.ring_gap(self.ring, gap, start..end);
        }
        self.cutter.restart(None);
        self.cutter.handed_out_until = end;
    }

    /// Acts on the AUX records whose bytes have all come. The threads that ran are known up to `applied`. A later
    /// record that tells of missing trace waits, since it costs those threads their stacks.
    fn acknowledge(&mut self, applied: Nanos, outlet: &mut Outlet<'_>) {
        while let Some(&(aux, time)) = self.announced.front().filter(|(aux, _)| aux.end() <= self.received) {
            let is_doubtful = self.is_doubtful(aux, time);
            if is_doubtful && time > applied {
                return;
            }
            self.announced.pop_front();
            self.holes.retain(|&end| end > time);
            // A pause can come before the ring's first trace, whose start has been noted already.
            let earlier = self.acknowledged.replace(time);
            let since = self.published.filter(|&published| published <= time).or(earlier).unwrap_or(time).min(time);
            self.published = self.published.max(Some(time));
            if aux.has(Aux::TRUNCATED) {
                let loss =
                    if outlet.setup.mode == TraceMode::Audited { Loss::AuditedBufferFull } else { Loss::BufferFull };
                self.break_off(loss, time, outlet);
                self.doubtful_until = (outlet.setup.switches == Switches::PerTask).then_some(Nanos::NEVER);
            } else if is_doubtful {
                self.doubtful_until = self.doubtful_until.map(|until| until.min(time + REVIVAL));
                self.hand_out_all(outlet);
                let affected = self.schedule.between(since, time, outlet);
                outlet.lost(self.ring, outlet.setup.tsc(since), affected);
            }
            self.cutter.may_have_holes = false;
            // Without a clock, these records are all that places a thread in the trace.
            if outlet.setup.sideband_clock().is_none() && self.schedule.has_any_ended_by(time) {
                self.hand_out(Some(self.tail(outlet)), time, outlet);
                self.schedule.forget_ended_by(time);
            }
        }
    }

    /// Whether trace may be missing anywhere between `aux`, which has `time`, and the record before it.
    fn is_doubtful(&self, aux: Aux, time: Nanos) -> bool {
        aux.has(Aux::PARTIAL)
            || self.holes.front().is_some_and(|&end| end <= time)
            || self.doubtful_until.is_some_and(|until| self.published.unwrap_or_default() < until)
    }

    /// The bytes to come do not continue those received, as was noticed at `time`.
    fn break_off(&mut self, loss: Loss, time: Nanos, outlet: &mut Outlet<'_>) {
        if self.cutter.open_loss().is_none() {
            let loss = Some((loss, outlet.setup.tsc(time)));
            self.hand_out(Some(Tail { loss: loss.clone(), ..self.tail(outlet) }), Nanos::NEVER, outlet);
            self.cutter.restart(loss);
        }
    }

    /// Hands out everything received. `last_rings` has where each thread last ran.
    pub fn settle(&mut self, last_rings: &FxHashMap<Tid, Ring>, outlet: &mut Outlet<'_>) -> Settled {
        self.acknowledge(outlet.applied_until, outlet);
        self.hand_out_all(outlet);
        // The kernel publishes a task's event whenever the task stops running.
        let is_idle = outlet.setup.switches == Switches::PerTask
            && outlet.setup.mode != TraceMode::Snapshots
            && self.schedule.running().is_none()
            && self.announced.is_empty();
        let published = self.published.filter(|_| !is_idle);
        let have_stayed = |thread| last_rings.get(&thread) == Some(&self.ring);
        Settled {
            all: published.and_then(|time| self.schedule.first_running_from(time)).unwrap_or(Nanos::NEVER),
            apart_from_idle: published
                .and_then(|time| self.schedule.first_busy_from(time, have_stayed))
                .unwrap_or(Nanos::NEVER),
        }
    }

    /// The stream has ended, at `end`.
    pub fn finish(&mut self, end: Nanos, outlet: &mut Outlet<'_>) {
        self.settle(&FxHashMap::default(), outlet);
        // A trigger saves only what has been published, while the threads run on.
        if outlet.watched_until.is_some() && outlet.setup.mode == TraceMode::Snapshots {
            let since = self.published.unwrap_or_default();
            let affected = self.schedule.between(since, end, outlet);
            outlet.lost(self.ring, outlet.setup.tsc(since), affected);
        }
        // No trace has come since the ring was full, so the gap goes on to the end.
        if let Some(&(Loss::BufferFull, start)) = self.cutter.open_loss() {
            let gap = Gap::buffer_full().on(self.ring.cpu()).during(outlet.setup.nanos(start), Some(end));
            outlet.gap(start, Gap { count: 0, ..gap });
        }
    }

    fn tail(&self, outlet: &Outlet<'_>) -> Tail {
        let until = match outlet.setup.sideband_clock() {
            Some(clock) => self.published.and_then(|time| clock.tsc(time)),
            None => self.cutter.reference,
        };
        Tail { until, loss: None }
    }

    fn hand_out_all(&mut self, outlet: &mut Outlet<'_>) {
        self.hand_out(Some(self.tail(outlet)), Nanos::NEVER, outlet);
    }

    /// Waits for enough bytes that a PSB is likely to lie a piece's length into them.
    fn hand_out_whole_pieces(&mut self, outlet: &mut Outlet<'_>) {
        if self.cutter.new_bytes() > outlet.grain.piece_bytes + STEP / 2 {
            self.hand_out(None, Nanos::NEVER, outlet);
        }
    }

    /// Threads that began to run after `horizon` have no part in the bytes.
    fn hand_out(&mut self, tail: Option<Tail>, horizon: Nanos, outlet: &mut Outlet<'_>) {
        if self.cutter.new_bytes() == 0 && tail.as_ref().is_none_or(|tail| tail.loss.is_none()) {
            return;
        }
        let schedule = self.schedule.freeze(horizon, outlet);
        let next_start = self.cutter.cut(tail, |cut| outlet.piece(self.ring, cut, &schedule));
        let next_start = outlet.setup.sideband_clock().and_then(|clock| clock.nanos(next_start));
        if let Some((next_start, published)) = next_start.zip(self.published) {
            self.schedule.forget_ended_by(next_start.min(published) - Nanos(1));
        }
    }
}
