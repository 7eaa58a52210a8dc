//! A Perfetto trace: a track for each thread with its calls, and tracks for the gaps. The messages hold only the fields that we use.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use prost::Message;
use rustc_hash::FxHashMap;

use crate::code::FunctionId;
use crate::profile::{Call, Observer, ThreadInfo};
use crate::pt::clock::Conversion;
use crate::stream::{Cause, Gap};
use crate::units::{Cpu, Nanos, Thread};

/// No slice takes fewer bytes.
const MIN_SLICE_SIZE: u64 = 32;
const BEGIN: u32 = 1;
const END: u32 = 2;

#[derive(Message)]
struct Trace {
    #[prost(message, optional, tag = 1)]
    packet: Option<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = 8)]
    timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    sequence: u32,
    #[prost(message, optional, tag = 11)]
    event: Option<TrackEvent>,
    #[prost(uint32, tag = 13)]
    sequence_flags: u32,
    #[prost(message, optional, tag = 60)]
    track: Option<Track>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(uint32, tag = 9)]
    kind: u32,
    #[prost(uint64, tag = 11)]
    track: u64,
    #[prost(string, tag = 23)]
    name: String,
}

#[derive(Message)]
struct Track {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, optional, tag = 4)]
    thread: Option<ThreadTrack>,
}

#[derive(Message)]
struct ThreadTrack {
    #[prost(int32, required, tag = 1)]
    pid: i32,
    #[prost(int32, required, tag = 2)]
    tid: i32,
    #[prost(string, tag = 5)]
    name: String,
}

fn encode(packet: Packet) -> Vec<u8> {
    Trace { packet: Some(Packet { sequence: 1, ..packet }) }.encode_to_vec()
}

fn event(time: Nanos, kind: u32, track: u32, name: &str) -> Vec<u8> {
    let event = TrackEvent { kind, track: u64::from(track) + 1, name: name.to_owned() };
    encode(Packet { timestamp: Some(time.0), event: Some(event), ..Packet::default() })
}

#[derive(Clone, Copy, Debug)]
struct Slice {
    start: Nanos,
    end: Nanos,
    serial: u64,
    track: u32,
    name: u32,
    depth: u32,
}

impl Slice {
    /// A caller always outranks what it calls, so that no slice is kept without those beneath it.
    fn rank(&self) -> (Reverse<Nanos>, u32) {
        (Reverse(self.end - self.start), self.depth)
    }
}

/// Its start, its end and its name.
type GapSlice = (Nanos, Nanos, String);

/// What a timeline leaves out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropped {
    pub too_short: u64,
    pub for_size: u64,
    /// The longest of those dropped for size.
    pub longest: Nanos,
}

/// The observer that gathers the calls.
pub struct PerfettoTrace {
    clock: Conversion,
    min_duration: Nanos,
    max_size: u64,
    slices: Vec<Slice>,
    threads: FxHashMap<Thread, u32>,
    tracks: Vec<(Thread, String)>,
    name_ids: FxHashMap<FunctionId, u32>,
    names: Vec<String>,
    gaps: BTreeMap<(Cause, Option<Cpu>), Vec<GapSlice>>,
    dropped: Dropped,
}

impl Observer for PerfettoTrace {
    fn exit(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        let Some((start, end)) = self.clock.nanos(call.start).zip(self.clock.nanos(call.end)) else { return };
        if end - start < self.min_duration {
            return self.dropped.too_short += 1;
        } else if end - start < self.dropped.longest {
            return self.dropped.for_size += 1;
        }
        let track = *self.threads.entry(info.thread).or_insert_with(|| {
            self.tracks.push((info.thread, String::new()));
            self.tracks.len() as u32 - 1
        });
        info.name.clone_into(&mut self.tracks[track as usize].1);
        let name = *self.name_ids.entry(call.function).or_insert_with(|| {
            self.names.push(info.catalog.function(call.function).label());
            self.names.len() as u32 - 1
        });
        self.slices.push(Slice { start, end, serial: call.serial, track, name, depth: call.depth as u32 });
        let capacity = (self.max_size / MIN_SLICE_SIZE) as usize;
        if self.slices.len() > capacity.saturating_add(capacity / 2) {
            self.slices.select_nth_unstable_by_key(capacity, Slice::rank);
            self.truncate(capacity);
        }
    }

    fn gap(&mut self, gap: &Gap) {
        const MAX_GAPS: usize = 100_000;
        let (Some(start), gaps) = (gap.start_ns.or(gap.end_ns), self.gaps.entry((gap.cause, gap.cpu)).or_default())
        else {
            return;
        };
        let (end, name) = (gap.end_ns.unwrap_or(start), format!("gap: {}: {}", gap.cause, gap.detail));
        let is_full = gaps.len() >= MAX_GAPS;
        match gaps.last_mut() {
            // A pause comes in many parts.
            Some(last) if is_full || (last.2 == name && last.0 <= start && start <= last.1) => last.1 = last.1.max(end),
            _ => gaps.push((start, end, name)),
        }
    }
}

impl PerfettoTrace {
    pub fn new(clock: Conversion, min_duration: Nanos, max_size: u64) -> PerfettoTrace {
        let (slices, threads, tracks, name_ids, names, gaps, dropped) = Default::default();
        PerfettoTrace { clock, min_duration, max_size, slices, threads, tracks, name_ids, names, gaps, dropped }
    }

    /// The slice at `length` must be the longest of those to go.
    fn truncate(&mut self, length: usize) {
        if let Some(first) = self.slices.get(length) {
            self.dropped.longest = self.dropped.longest.max(first.end - first.start);
            self.dropped.for_size += (self.slices.len() - length) as u64;
            self.slices.truncate(length);
        }
    }

    /// The tracks, and the gaps for as long as they leave half of the room to calls.
    fn preamble(&mut self) -> Vec<u8> {
        let track = |index: usize, name: String, thread: Option<ThreadTrack>| {
            encode(Packet { track: Some(Track { id: index as u64 + 1, name, thread }), ..Packet::default() })
        };
        let mut bytes = encode(Packet { sequence_flags: 1, ..Packet::default() });
        for (index, (thread, name)) in self.tracks.iter().enumerate() {
            bytes.extend(track(
                index,
                String::new(),
                Some(ThreadTrack { pid: thread.pid.0 as i32, tid: thread.tid.0 as i32, name: name.clone() }),
            ));
        }
        let share = self.max_size as usize / 2 / self.gaps.len().max(1);
        for (index, ((cause, cpu), gaps)) in (self.tracks.len()..).zip(&mut self.gaps) {
            let limit = bytes.len() + share;
            bytes.extend(track(
                index,
                cpu.map_or(format!("gaps: {cause}"), |cpu| format!("gaps: {cause}, CPU {cpu}")),
                None,
            ));
            gaps.sort();
            let (mut free_from, last_end) = (Nanos(0), gaps.iter().map(|&(_, end, _)| end).max().unwrap_or_default());
            for (start, end, name) in gaps {
                let is_last = bytes.len() + 2 * (name.len() + 64) > limit;
                bytes.extend(event(free_from.max(*start), BEGIN, index as u32, name));
                free_from = free_from.max(if is_last { last_end } else { *end });
                bytes.extend(event(free_from, END, index as u32, ""));
                if is_last {
                    break;
                }
            }
        }
        bytes
    }

    pub fn write(mut self, out: &mut impl Write) -> io::Result<Dropped> {
        let preamble = self.preamble();
        let mut room = self
            .max_size
            .checked_sub(preamble.len() as u64)
            .ok_or_else(|| io::Error::other("the tracks alone are larger than --max-size"))?;
        let begin =
            |names: &[String], slice: &Slice| event(slice.start, BEGIN, slice.track, &names[slice.name as usize]);
        let end = |slice: &Slice| event(slice.end, END, slice.track, "");
        self.slices.sort_unstable_by_key(Slice::rank);
        let fits = |slice: &&Slice| {
            room.checked_sub((begin(&self.names, slice).len() + end(slice).len()) as u64)
                .map(|left| room = left)
                .is_some()
        };
        self.truncate(self.slices.iter().take_while(fits).count());

        out.write_all(&preamble)?;
        self.slices.sort_unstable_by_key(|slice| (slice.track, slice.start, slice.serial));
        let mut open: Vec<&Slice> = Vec::new();
        for slice in &self.slices {
            while let Some(done) =
                open.pop_if(|top| top.track != slice.track || top.depth >= slice.depth || top.end < slice.end)
            {
                out.write_all(&end(done))?;
            }
            out.write_all(&begin(&self.names, slice))?;
            open.push(slice);
        }
        open.into_iter().rev().try_for_each(|slice| out.write_all(&end(slice))).map(|()| self.dropped)
    }
}
