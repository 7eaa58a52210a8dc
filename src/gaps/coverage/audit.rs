//! Holds the time for which the target ran on one CPU to the trace that the kernel published there.
//!
//! The processor writes a TSC packet whenever tracing is turned on, and the kernel writes an AUX record whenever it is
//! turned off. So each record proves that the time from the first TSC packet of its bytes to their last MTC packet
//! was traced, or to its own time if there are none. Whatever else the target ran is a hole, whether or not anything
//! has announced it.

use std::collections::VecDeque;
use std::ops::Range;

use super::timestamps::Timestamps;
use crate::stream::{Aux, Chunk, Gap, Setup};
use crate::units::{Cpu, Nanos, Tid, TraceOffset};

/// The kernel stops and restarts tracing at each watermark and flush, with interrupts off. None of the target's code
/// runs meanwhile. In real traces that takes about 2 µs.
const MAX_RESTART: Nanos = Nanos(50_000);
/// The same where a hypervisor can take the CPU away.
const MAX_VIRTUAL_RESTART: Nanos = Nanos(500_000_000);
/// A thread that exits loses its events one by one, hundreds on a large machine, before its EXIT record is written.
const MAX_EXIT: Nanos = Nanos(20_000_000);
/// Finding the last timestamp reads up to a PSB period, which for briefer records could be all of a fast ring's trace.
/// So they are held to it only in each ring's first bytes.
const BRIEF_RECORD: Nanos = Nanos(1_000_000);
const FIRST_BYTES: TraceOffset = TraceOffset(1 << 20);
/// How long after a switch its AUX record may be written, if a hypervisor takes the CPU away between the two.
const MAX_AUX_DELAY: Nanos = Nanos(1_000_000_000);
/// Bounds the stretches and the records that wait.
const MAX_WAITING: usize = 1 << 16;
/// How many chunks are remembered, for AUX records that come after their bytes.
const CHUNKS_KEPT: usize = 4;

/// What the records of a stream can prove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Only for how long a full ring stayed off.
    FullRings,
    Everything,
}

/// A stretch in which the target ran, and for which no trace has been seen yet.
#[derive(Debug)]
struct Uncovered {
    /// Ends at [`Nanos::NEVER`] while it lasts.
    time: Range<Nanos>,
    /// Whether it begins as the kernel is about to start or restart tracing.
    is_restart: bool,
    /// Whether it begins at an AUX record.
    follows_record: bool,
    ends_with_exit: bool,
    /// Set if the thread is only taken to have events. Its EXIT record may yet be read from another ring.
    presumed: Option<Tid>,
}

/// A gap, and the stretches that it is made of.
#[derive(Debug)]
struct Finding {
    gap: Gap,
    holes: Vec<Uncovered>,
}

/// What the bytes of an AUX record prove.
#[derive(Clone, Copy)]
enum Proof {
    /// `end` is `None` unless their timestamps end well before the record.
    Traced { start: Nanos, end: Option<Nanos> },
    /// They have no timestamp.
    Nothing,
    /// They have been left unread, or the trace has no clock.
    Unknown,
    /// They were overwritten before they were read.
    Overwritten,
}

#[derive(Debug)]
pub struct Audit {
    cpu: Option<Cpu>,
    depth: Depth,
    timestamps: Option<Timestamps>,
    max_restart: Nanos,
    /// When all events were meant to be on. They are enabled and disabled one after the other.
    pub window: Range<Nanos>,
    ran: VecDeque<Uncovered>,
    /// AUX records whose bytes have yet to come, each with its time.
    announced: VecDeque<(Aux, Nanos)>,
    received: TraceOffset,
    chunk_starts: VecDeque<(TraceOffset, Nanos)>,
    /// Whether no trace has come since the ring was last full.
    is_full: bool,
    /// A full ring disables each thread's event as that thread next runs, so it may cause holes at any later time.
    has_been_full: bool,
    /// When the ring filled, until a gap has counted that.
    uncounted_fill: Option<Nanos>,
    /// What the recorder knows of the holes that start before the given time.
    reason: Option<(Gap, Nanos)>,
    findings: Vec<Finding>,
}

impl Audit {
    pub fn new(cpu: Option<Cpu>, depth: Depth, setup: &Setup) -> Audit {
        Audit {
            cpu,
            depth,
            timestamps: Timestamps::of(setup),
            max_restart: if setup.is_virtual { MAX_VIRTUAL_RESTART } else { MAX_RESTART },
            window: Nanos(0)..Nanos::NEVER,
            ran: VecDeque::new(),
            announced: VecDeque::new(),
            received: TraceOffset(0),
            chunk_starts: VecDeque::new(),
            is_full: false,
            has_been_full: false,
            uncounted_fill: None,
            reason: None,
            findings: Vec::new(),
        }
    }

    /// The target runs from `time` on. `is_restart` if that is known from tracing being started.
    pub fn start(&mut self, time: Nanos, is_restart: bool) {
        if self.is_running() {
            return;
        }
        if self.ran.len() >= MAX_WAITING
            && let Some(oldest) = self.ran.pop_front()
        {
            self.ran[0].time.start = oldest.time.start;
        }
        self.ran.push_back(Uncovered {
            time: time..Nanos::NEVER,
            is_restart,
            follows_record: false,
            ends_with_exit: false,
            presumed: None,
        });
    }

    /// `thread` runs from `time` on, and has events unless it turns out to have exited before.
    pub fn start_presumed(&mut self, time: Nanos, thread: Tid) {
        let was_running = self.is_running();
        self.start(time, false);
        self.ran.back_mut().into_iter().filter(|_| !was_running).for_each(|new| new.presumed = Some(thread));
    }

    /// The gaps that have been found since the last call. `had_events` confirms a presumed thread at a time.
    pub fn take_gaps(&mut self, had_events: impl Fn(Tid, Nanos) -> bool) -> Vec<Gap> {
        let confirm = |Finding { gap, mut holes }| {
            if holes.is_empty() {
                return Some(gap);
            }
            holes.retain(|hole| hole.presumed.is_none_or(|thread| had_events(thread, hole.time.start)));
            let duration = holes.iter().fold(Nanos(0), |sum, hole| sum + (hole.time.end - hole.time.start));
            let gap = gap.during(Some(holes.first()?.time.start), Some(holes.last()?.time.end));
            Some(Gap { duration_ns: Some(duration), ..gap })
        };
        self.findings.drain(..).filter_map(confirm).collect()
    }

    pub fn stop(&mut self, time: Nanos) {
        if let Some(last) = self.ran.back_mut().filter(|last| last.time.end == Nanos::NEVER) {
            last.time.end = time.max(last.time.start);
        }
    }

    pub fn exit(&mut self, time: Nanos) {
        self.ran.back_mut().into_iter().for_each(|last| last.ends_with_exit |= last.time.end == Nanos::NEVER);
        self.stop(time);
    }

    fn is_running(&self) -> bool {
        self.ran.back().is_some_and(|last| last.time.end == Nanos::NEVER)
    }

    /// Holes that start before `until` become gaps like `reason`.
    pub fn explain(&mut self, reason: Gap, until: Nanos) {
        self.reason = Some((reason, until));
    }

    /// Records up to `time` were lost. That has a gap of its own, and nothing can be proved about it.
    pub fn excuse(&mut self, time: Nanos, keeps_running: bool) {
        if !keeps_running {
            self.stop(time);
        }
        self.take_until(time);
    }

    pub fn announce(&mut self, aux: Aux, time: Nanos) {
        self.announced.push_back((aux, time));
        let is_crowded = self.announced.len() > MAX_WAITING;
        if let Some((aux, time)) = self.announced.pop_front_if(|(aux, _)| is_crowded || aux.end() <= self.received) {
            let known = self.chunk_starts.iter().find(|(offset, _)| *offset == aux.offset);
            self.settle(aux, time, known.map_or(Proof::Unknown, |&(_, start)| Proof::Traced { start, end: None }));
        }
    }

    /// `chunk` has `size` bytes. They may have been left unread.
    pub fn receive(&mut self, chunk: &Chunk, size: u64) {
        if let Some(start) = self.timestamps.and_then(|timestamps| timestamps.first(&chunk.bytes, chunk.reference)) {
            self.chunk_starts.truncate(CHUNKS_KEPT - 1);
            self.chunk_starts.push_front((chunk.offset, start));
        }
        let skipped = self.received..chunk.offset;
        self.received = TraceOffset(chunk.offset.0.saturating_add(size));
        while let Some((aux, time)) = self.announced.pop_front_if(|(aux, _)| aux.end() <= self.received) {
            let is_overwritten = aux.size != 0 && skipped.start < aux.end() && aux.end() <= skipped.end;
            let proof = if is_overwritten { Some(Proof::Overwritten) } else { self.proof(aux, time, chunk) };
            self.settle(aux, time, proof.unwrap_or(Proof::Unknown));
        }
    }

    /// `None` if the trace has no clock, or `chunk` lacks some bytes of `aux`.
    fn proof(&self, aux: Aux, time: Nanos, chunk: &Chunk) -> Option<Proof> {
        let index = |offset: TraceOffset| usize::try_from(offset.0.checked_sub(chunk.offset.0)?).ok();
        let (timestamps, bytes) = (self.timestamps?, chunk.bytes.get(index(aux.offset)?..index(aux.end())?)?);
        let Some(start) = timestamps.first(bytes, chunk.reference) else { return Some(Proof::Nothing) };
        let limit = time - self.max_restart;
        let needs_end = start < limit && (time - start > BRIEF_RECORD || aux.end() <= FIRST_BYTES);
        let end = needs_end.then(|| timestamps.end_before(limit, bytes, chunk.reference)).flatten();
        // An end before the start has been reckoned from a guest's TSC packet, which only `--kernel` marks as such.
        Some(Proof::Traced { start, end: end.filter(|&end| start <= end) })
    }

    /// Accounts for all the time up to an AUX record.
    fn settle(&mut self, aux: Aux, time: Nanos, proof: Proof) {
        let has_trace = aux.size != 0 && !matches!(proof, Proof::Overwritten);
        let fills = aux.has(Aux::TRUNCATED) || matches!(proof, Proof::Overwritten);
        // Without trace, the time before the record was lost to the full ring already. With it, only what follows is.
        if fills && !has_trace {
            self.fill(time);
        }
        let mut early_end = None;
        match proof {
            // The time before such a record is a pause, which has a gap of its own.
            _ if aux.has(Aux::PARTIAL) => {}
            Proof::Traced { start, end } if has_trace => {
                self.lose_until(start.min(time));
                early_end = end;
            }
            Proof::Unknown if has_trace && !self.is_full => {}
            _ => self.lose_until(time),
        }
        self.take_until(early_end.unwrap_or(time));
        if has_trace {
            self.count_fill();
            self.is_full = false;
        }
        if fills {
            self.fill(early_end.unwrap_or(time));
        }
        if early_end.is_some() {
            self.lose_until(time);
        }
    }

    fn fill(&mut self, time: Nanos) {
        if !std::mem::replace(&mut self.is_full, true) {
            self.uncounted_fill = Some(time);
        }
        self.has_been_full = true;
    }

    /// A full ring is a gap even if the target did not run again before it was drained.
    fn count_fill(&mut self) {
        if let Some(time) = self.uncounted_fill.take() {
            let gap = Gap::buffer_full().on(self.cpu).during(Some(time), Some(time));
            self.findings.push(Finding { gap, holes: Vec::new() });
        }
    }

    /// The ring's records have been read up to `time`. A target that left the CPU well before will get no AUX record.
    pub fn advance(&mut self, time: Nanos) {
        if self.announced.is_empty() && self.ran.back().is_some_and(|last| last.time.end < time - MAX_AUX_DELAY) {
            self.lose_until(time);
        }
    }

    /// No more records or bytes will come. Up to `end`, every event was meant to be on.
    pub fn finish(&mut self, end: Nanos) {
        while let Some((aux, time)) = self.announced.pop_front() {
            if aux.has(Aux::TRUNCATED) {
                self.fill(time);
            }
        }
        self.lose_until(end);
        self.count_fill();
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Removes the stretches before `time`, and returns them.
    fn take_until(&mut self, time: Nanos) -> Vec<Uncovered> {
        let whole = self.ran.iter().take_while(|stretch| stretch.time.end <= time).count();
        let mut taken: Vec<Uncovered> = self.ran.drain(..whole).collect();
        if let Some(first) = self.ran.front_mut().filter(|first| first.time.start < time) {
            taken.push(Uncovered { time: first.time.start..time, ends_with_exit: false, ..*first });
            *first = Uncovered { time: time..first.time.end, is_restart: true, follows_record: true, ..*first };
        }
        taken
    }

    /// No trace will come for what the target ran before `time`. Makes one gap of that, with the best reason known.
    /// Without a reason, restarts and whatever lies outside the window are passed over.
    fn lose_until(&mut self, time: Nanos) {
        let mut holes = self.take_until(time);
        let reason =
            self.reason.as_ref().filter(|(_, until)| holes.first().is_some_and(|hole| hole.time.start < *until));
        if !self.is_full && reason.is_none() {
            let longest = |hole: &Uncovered| {
                self.max_restart.max(if hole.follows_record && hole.ends_with_exit { MAX_EXIT } else { Nanos(0) })
            };
            let is_restart = |hole: &Uncovered| hole.is_restart && hole.time.end - hole.time.start < longest(hole);
            let from = if self.has_been_full { Nanos(0) } else { self.window.start };
            let is_within = |hole: &Uncovered| from < hole.time.end && hole.time.start < self.window.end;
            holes.retain(|hole| self.depth == Depth::Everything && !is_restart(hole) && is_within(hole));
        }
        if holes.is_empty() {
            return;
        }
        let gap = match reason {
            Some((reason, _)) if !self.is_full => reason.clone(),
            // Only the first part of a full ring's gap counts. The others continue it.
            _ if self.has_been_full => Gap { count: self.uncounted_fill.take().is_some().into(), ..Gap::buffer_full() },
            _ => Gap::untraced(),
        };
        self.findings.push(Finding { gap: gap.on(self.cpu), holes });
    }
}
