//! The latest trace of one ring, which is left where it is until the ring needs the room.
//!
//! A ring in overwrite mode can be read only while tracing is off, and that would cut the very call that is wanted. So
//! the ring is an ordinary one, whose tail is kept an eighth of the ring behind its head. Only what is wanted is
//! copied before the tail passes it.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use crate::capture::ring::Rings;
use crate::stream::{Aux, Chunk, Joint, Ring, Setup, Sideband, SidebandKind};
use crate::units::{Nanos, Thread, TraceOffset};

/// So much before a thread's trace holds a PSB to start from, in a ring of any size.
const MAX_LEAD: u64 = 128 << 10;
/// Small segments are joined for this long.
const LONGEST_SEGMENT: Nanos = Nanos(1_000_000_000);
const MAX_SEGMENTS: usize = 1024;
/// Offsets jump by this much where trace is missing, which tells a reader that the bytes do not go on.
const BREAK: u64 = 64;

/// Bytes that were published together.
#[derive(Clone, Debug)]
pub struct Segment {
    offsets: Range<u64>,
    pub time: Range<Nanos>,
    /// Those that may have trace in it.
    pub threads: Vec<Thread>,
    /// The sum of the breaks before it.
    shift: u64,
    /// `None` while they are only in the ring.
    bytes: Option<Bytes>,
}

impl Segment {
    fn size(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }
}

#[derive(Debug)]
pub struct RetainedWindow {
    ring: Ring,
    lead: u64,
    in_ring: VecDeque<Segment>,
    saved: Vec<Segment>,
    /// What has yet to be published. Its offsets are empty.
    unpublished: Segment,
    running: Option<Thread>,
}

impl RetainedWindow {
    pub fn new(ring: Ring, rings: &Rings, running: Option<Thread>, now: Nanos) -> RetainedWindow {
        let TraceOffset(start) = rings.trace_tail();
        let threads = Vec::from_iter(running);
        let unpublished = Segment { offsets: start..start, time: now..now, threads, shift: 0, bytes: None };
        let lead = (rings.aux_size() / 16).min(MAX_LEAD);
        RetainedWindow { ring, lead, in_ring: VecDeque::new(), saved: Vec::new(), unpublished, running }
    }

    /// The records of its CPU must come in order.
    pub fn observe(&mut self, sideband: &Sideband) {
        match sideband.kind {
            SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_) => {
                self.running = Some(sideband.thread);
                add(&mut self.unpublished.threads, sideband.thread);
            }
            SidebandKind::Switch { out: true, .. } => self.running = None,
            SidebandKind::Exit(thread) => drop(self.running.take_if(|running| *running == thread)),
            SidebandKind::Aux(aux) => self.publish(aux, sideband.time),
            _ => {}
        }
    }

    fn publish(&mut self, aux: Aux, time: Nanos) {
        let end = aux.end().0.max(self.unpublished.offsets.end);
        let shift = self.unpublished.shift + if aux.has(Aux::TRUNCATED | Aux::PARTIAL) { BREAK } else { 0 };
        let next =
            Segment { offsets: end..end, time: time..time, threads: Vec::from_iter(self.running), shift, bytes: None };
        let mut segment = std::mem::replace(&mut self.unpublished, next);
        (segment.offsets.end, segment.time.end) = (end, time);
        let joins = |last: &mut Segment| {
            let is_small = last.size() < self.lead && last.time.start + LONGEST_SEGMENT > time;
            is_small && last.shift == segment.shift && last.bytes.is_none()
        };
        if let Some(mut last) = self.in_ring.pop_back_if(joins) {
            segment.threads.iter().for_each(|&thread| add(&mut last.threads, thread));
            segment = Segment { offsets: last.offsets.start..end, time: last.time.start..time, ..last };
        }
        // Its end is the lead of the next. A file pads each chunk to eight bytes, which must not fall within a packet.
        let first_part = segment.size().saturating_sub(self.lead) / 8 * 8;
        if first_part >= self.lead {
            let middle = segment.offsets.start + first_part;
            self.in_ring.push_back(Segment { offsets: segment.offsets.start..middle, ..segment.clone() });
            segment.offsets.start = middle;
        }
        self.in_ring.extend((segment.size() != 0).then_some(segment));
    }

    /// Whether trace of a thread that `is_wanted` from before `time` has yet to be published.
    pub fn lacks(&self, rings: &Rings, is_wanted: impl Fn(&Thread) -> bool, time: Nanos) -> bool {
        let Segment { offsets, time: since, threads, .. } = &self.unpublished;
        offsets.start > rings.trace_head().0 || (since.start < time && threads.iter().any(is_wanted))
    }

    pub fn saved_bytes(&self) -> u64 {
        self.saved.iter().map(Segment::size).sum()
    }

    /// Frees all but `kept` bytes of the ring. What `is_wanted` is saved, as long as there is `room`.
    pub fn make_room(&mut self, rings: &mut Rings, kept: u64, is_wanted: impl Fn(&Segment) -> bool, room: &mut u64) {
        // What the decoders have yet to get must stay.
        let TraceOffset(taken) = rings.trace_tail();
        while let Some(first) = self.in_ring.front()
            && first.offsets.end <= taken
            && (taken - first.offsets.start > kept || self.in_ring.len() > MAX_SEGMENTS)
        {
            let end = first.offsets.end;
            let mut near = self.in_ring.iter().take_while(|segment| segment.offsets.start < end + self.lead);
            let is_needed = first.size() <= *room && near.any(&is_wanted);
            let Some(mut segment) = self.in_ring.pop_front() else { break };
            if is_needed && load(&mut segment, rings).is_some() {
                *room -= segment.size();
                self.saved.push(segment);
            }
            rings.release(TraceOffset(end));
        }
    }

    /// For each segment, the saved ones first: whether it `is_wanted`, or lies within `lead` bytes before one that is.
    fn needed(&self, is_wanted: impl Fn(&Segment) -> bool, lead: u64) -> Vec<bool> {
        let mut next_wanted = u64::MAX;
        let mut needed: Vec<bool> = (self.saved.iter().chain(&self.in_ring).rev())
            .map(|segment| {
                next_wanted = if is_wanted(segment) { segment.offsets.start } else { next_wanted };
                next_wanted < segment.offsets.end + lead
            })
            .collect();
        needed.reverse();
        needed
    }

    pub fn drop_unwanted(&mut self, is_wanted: impl Fn(&Segment) -> bool) {
        if !self.saved.is_empty() {
            let mut needed = self.needed(is_wanted, self.lead).into_iter();
            self.saved.retain(|_| needed.next() == Some(true));
        }
    }

    /// Copies what `is_wanted`, each chunk with the time at which it starts. The ring's last bytes come too if they are
    /// later than `since`, so that a reader knows what was left out before them.
    pub fn cut(
        &mut self,
        rings: &Rings,
        is_wanted: impl Fn(&Segment) -> bool,
        since: Nanos,
        setup: &Setup,
    ) -> Vec<(Nanos, Chunk)> {
        let end = self.in_ring.back().filter(|last| last.time.end >= since).map(|last| last.offsets.end);
        let is_last = |segment: &Segment| end.is_some_and(|end| segment.offsets.end + self.lead > end + 1);
        let needed = self.needed(is_wanted, self.lead);
        let is_needed: Vec<bool> = (self.saved.iter().chain(&self.in_ring).zip(needed))
            .map(|(segment, is_needed)| is_needed || is_last(segment))
            .collect();
        let segments =
            self.saved.iter_mut().chain(&mut self.in_ring).zip(is_needed).filter(|&(_, is_needed)| is_needed);
        let chunk = |(segment, _): (&mut Segment, bool)| {
            let (bytes, offset) = (load(segment, rings)?, TraceOffset(segment.offsets.start + segment.shift));
            let reference = setup.tsc(segment.time.end);
            Some((
                segment.time.start,
                Chunk { ring: self.ring, offset, reference, bytes, joint: Joint::Continues, in_file: None },
            ))
        };
        segments.filter_map(chunk).collect()
    }
}

fn add(threads: &mut Vec<Thread>, thread: Thread) {
    if !threads.contains(&thread) {
        threads.push(thread);
    }
}

/// `None` if the kernel has overwritten the bytes, or has yet to publish them.
fn load(segment: &mut Segment, rings: &Rings) -> Option<Bytes> {
    if segment.bytes.is_none() {
        segment.bytes = rings.save_trace(TraceOffset(segment.offsets.start)..TraceOffset(segment.offsets.end));
    }
    segment.bytes.clone()
}
