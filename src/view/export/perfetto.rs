//! A Perfetto trace: a track for each thread with its calls and one with its waits, an arrow for each wake-up, and tracks for the gaps.
//!
//! *Slice* is Perfetto's word for a span of time on a track. The messages hold only the fields that we use.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io::{self, Write};

use prost::Message;
use rustc_hash::FxHashMap;

use crate::code::FunctionId;
use crate::pt::clock::Conversion;
use crate::stacks::{Observer, Peer, Reason, Slice, ThreadInfo, Wait, Waker};
use crate::stream::{Cause, Gap};
use crate::units::{Cpu, Nanos, Thread, Tid};

/// No slice takes fewer bytes in the file, besides its name. That bounds how many are worth keeping in memory.
const MIN_SLICE_SIZE: u64 = 30;
/// Enough for the default size of a file.
const RESERVED_SLICES: usize = 1 << 22;
/// A stack is cut back long before its depth needs more.
const DEPTH_BITS: u32 = 20;
/// The kinds of [`TrackEvent`] that begin and end a slice.
const BEGIN: u32 = 1;
const END: u32 = 2;
const INSTANT: u32 = 3;
/// The longest waits keep their arrows.
const MAX_WAKE_UPS: usize = 100_000;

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
    /// An arrow leads from the event that starts a flow to the one that ends it.
    #[prost(fixed64, optional, tag = 47)]
    starts_flow: Option<u64>,
    #[prost(fixed64, optional, tag = 48)]
    ends_flow: Option<u64>,
}

#[derive(Message)]
struct Track {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, optional, tag = 3)]
    process: Option<ProcessTrack>,
    #[prost(message, optional, tag = 4)]
    thread: Option<ThreadTrack>,
    #[prost(uint64, optional, tag = 5)]
    parent: Option<u64>,
}

#[derive(Message)]
struct ProcessTrack {
    #[prost(int32, required, tag = 1)]
    pid: i32,
    #[prost(string, tag = 6)]
    name: String,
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
    let event = TrackEvent { kind, track: u64::from(track) + 1, name: name.to_owned(), ..TrackEvent::default() };
    encode(Packet { timestamp: Some(time.0), event: Some(event), ..Packet::default() })
}

/// A call. `track` and `name` are indices into the tracks and the names of the [`PerfettoTrace`].
#[derive(Clone, Copy, Debug)]
struct PackedSlice {
    start: Nanos,
    end: Nanos,
    /// The serial number of its slice, above the bits for its depth. Millions of slices are held, so their size
    /// matters.
    serial_and_depth: u64,
    track: u32,
    name: u32,
}

impl PackedSlice {
    fn depth(&self) -> u64 {
        self.serial_and_depth % (1 << DEPTH_BITS)
    }

    /// The order in which slices are kept when not all fit: the longest first, and a caller always before its callees.
    fn rank(&self) -> (Reverse<Nanos>, u64) {
        (Reverse(self.end - self.start), self.depth())
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct GapSlice {
    start: Nanos,
    end: Nanos,
    name: String,
}

/// One thread ends the wait of another. Each end has its time and its track.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct WakeUp {
    wait: Reverse<Nanos>,
    from: (Nanos, u32),
    to: (Nanos, u32),
}

impl WakeUp {
    fn encode(&self, flow: u64) -> Vec<u8> {
        let instant = |(time, track): (Nanos, u32), name: &str, event: TrackEvent| {
            let event = TrackEvent { kind: INSTANT, track: u64::from(track) + 1, name: name.to_owned(), ..event };
            encode(Packet { timestamp: Some(time.0), event: Some(event), ..Packet::default() })
        };
        let from = instant(self.from, "wakes", TrackEvent { starts_flow: Some(flow), ..TrackEvent::default() });
        [from, instant(self.to, "woken", TrackEvent { ends_flow: Some(flow), ..TrackEvent::default() })].concat()
    }
}

/// Which of a thread's two tracks. Waits are timed by other records than calls, so they would not nest among those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Row {
    Calls,
    Waits,
}

/// The names of waits, which come first among the names.
const WAITS: [&str; 3] = ["off the CPU", "preempted", "blocked"];

/// How many calls the trace leaves out, and why.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropped {
    pub too_short: u64,
    pub for_size: u64,
    /// The duration of the longest call that was dropped for size.
    pub longest: Nanos,
}

/// The observer that gathers the calls.
pub struct PerfettoTrace {
    clock: Conversion,
    min_duration: Nanos,
    max_size: u64,
    slices: Vec<PackedSlice>,
    /// The slices would take at least so many bytes in the file.
    least_size: u64,
    track_ids: FxHashMap<(Thread, Row), u32>,
    /// Each thread with its latest name.
    tracks: Vec<(Thread, Row, String)>,
    name_ids: FxHashMap<FunctionId, u32>,
    names: Vec<String>,
    gaps: BTreeMap<(Cause, Option<Cpu>), Vec<GapSlice>>,
    /// The shortest wait on top.
    wake_ups: BinaryHeap<WakeUp>,
    dropped: Dropped,
}

impl Observer for PerfettoTrace {
    fn exit(&mut self, call: &Slice, info: &mut ThreadInfo<'_>) {
        let Some((start, end)) = self.clock.nanos(call.start).zip(self.clock.nanos(call.end)) else { return };
        if end - start < self.min_duration {
            self.dropped.too_short += 1;
            return;
        }
        if end - start < self.dropped.longest {
            self.dropped.for_size += 1;
            return;
        }
        let track = self.track(info.thread, Row::Calls, info.name);
        let name = *self.name_ids.entry(call.function).or_insert_with(|| {
            self.names.push(info.catalog.function(call.function).label());
            self.names.len() as u32 - 1
        });
        let serial_and_depth = call.serial.0 << DEPTH_BITS | call.depth as u64;
        self.add(PackedSlice { start, end, serial_and_depth, track, name });
    }

    fn wait(&mut self, wait: &Wait, info: &mut ThreadInfo<'_>) {
        if let Some((start, end)) = self.clock.nanos(wait.since).zip(self.clock.nanos(wait.time().end))
            && end - start >= self.min_duration.max(self.dropped.longest)
            && info.thread.tid.own() != Tid(0)
        {
            let name = match wait.reason {
                Reason::Unknown => 0,
                Reason::Preempted(_) => 1,
                Reason::Blocked(_) => 2,
            };
            let track = self.track(info.thread, Row::Waits, info.name);
            self.add(PackedSlice { start, end, serial_and_depth: 0, track, name });
        }
        if let Reason::Blocked(Some(Waker::Thread(Peer { tid, pid: Some(pid), name }))) = &wait.reason
            && let Some(woken) = self.clock.nanos(wait.woken)
            && let Some(back) = self.clock.nanos(wait.since.saturating_add(wait.span))
            && self.clock.span(wait.span) >= self.min_duration
        {
            let from =
                (woken, self.track(Thread { pid: *pid, tid: *tid }, Row::Calls, name.as_deref().unwrap_or_default()));
            let to = (back, self.track(info.thread, Row::Calls, info.name));
            self.wake_ups.push(WakeUp { wait: Reverse(self.clock.span(wait.span)), from, to });
            if self.wake_ups.len() > MAX_WAKE_UPS {
                self.wake_ups.pop();
            }
        }
    }

    fn gap(&mut self, gap: &Gap) {
        const MAX_GAPS: usize = 100_000;
        let gaps = self.gaps.entry((gap.cause, gap.cpu)).or_default();
        let Some(start) = gap.start_ns.or(gap.end_ns) else { return };
        let end = gap.end_ns.unwrap_or(start);
        let name = format!("gap: {}: {}", gap.cause, gap.detail);
        let is_full = gaps.len() >= MAX_GAPS;
        match gaps.last_mut() {
            // A pause is reported in many parts, which make one slice.
            Some(last) if is_full || (last.name == name && (last.start..=last.end).contains(&start)) => {
                last.end = last.end.max(end);
            }
            _ => gaps.push(GapSlice { start, end, name }),
        }
    }
}

impl PerfettoTrace {
    pub fn new(clock: Conversion, min_duration: Nanos, max_size: u64) -> PerfettoTrace {
        PerfettoTrace {
            clock,
            min_duration,
            max_size,
            // Room that is never touched costs nothing, while growing would hold everything twice.
            slices: Vec::with_capacity(RESERVED_SLICES),
            least_size: 0,
            track_ids: FxHashMap::default(),
            tracks: Vec::new(),
            name_ids: FxHashMap::default(),
            names: WAITS.map(String::from).to_vec(),
            gaps: BTreeMap::new(),
            wake_ups: BinaryHeap::new(),
            dropped: Dropped::default(),
        }
    }

    /// The file will take so many bytes at least.
    pub fn least_size(&self) -> u64 {
        self.least_size.min(self.max_size)
    }

    fn track(&mut self, thread: Thread, row: Row, name: &str) -> u32 {
        if row == Row::Waits {
            self.track(thread, Row::Calls, name);
        }
        let track = *self.track_ids.entry((thread, row)).or_insert_with(|| {
            self.tracks.push((thread, row, String::new()));
            self.tracks.len() as u32 - 1
        });
        name.clone_into(&mut self.tracks[track as usize].2);
        track
    }

    fn add(&mut self, slice: PackedSlice) {
        self.slices.push(slice);
        self.least_size += self.least_size_from(self.slices.len() - 1);
        if self.least_size / 5 > self.max_size / 4 {
            self.drop_some_that_cannot_fit();
        }
    }

    fn least_size_from(&self, first: usize) -> u64 {
        self.slices[first..].iter().map(|slice| MIN_SLICE_SIZE + self.names[slice.name as usize].len() as u64).sum()
    }

    /// Drops up to a sixth of the slices, as long as the better ones still fill the file.
    fn drop_some_that_cannot_fit(&mut self) {
        let mut surplus = self.slices.len() / 6;
        while surplus != 0 {
            let length = self.slices.len() - surplus;
            self.slices.select_nth_unstable_by_key(length, PackedSlice::rank);
            let rest = self.least_size - self.least_size_from(length);
            if rest >= self.max_size {
                self.least_size = rest;
                return self.truncate(length);
            }
            surplus /= 2;
        }
    }

    /// Drops the slices from index `length` on. The first of them must be the longest.
    fn truncate(&mut self, length: usize) {
        if let Some(first) = self.slices.get(length) {
            self.dropped.longest = self.dropped.longest.max(first.end - first.start);
            self.dropped.for_size += (self.slices.len() - length) as u64;
            self.slices.truncate(length);
        }
    }

    /// Encodes the tracks, the wake-ups and the gaps. The wake-ups get a tenth of the file, and the gaps at most half:
    /// the last one that fits on a track stretches over all the rest.
    fn preamble(&mut self) -> Vec<u8> {
        let track = |index: usize, track: Track| {
            encode(Packet { track: Some(Track { id: index as u64 + 1, ..track }), ..Packet::default() })
        };
        let mut bytes = encode(Packet { sequence_flags: 1, ..Packet::default() });
        // A process is named after its first thread, or else after any.
        let mut processes = BTreeMap::new();
        for (thread, _, name) in self.tracks.iter().filter(|&&(_, row, _)| row == Row::Calls) {
            if *thread == Thread::leader(thread.pid) || !processes.contains_key(&thread.pid) {
                processes.insert(thread.pid, name.clone());
            }
        }
        for (index, (pid, name)) in (self.tracks.len() + self.gaps.len()..).zip(processes) {
            bytes.extend(track(
                index,
                Track { process: Some(ProcessTrack { pid: pid.0 as i32, name }), ..Track::default() },
            ));
        }
        for (index, &(thread, row, ref name)) in self.tracks.iter().enumerate() {
            // A guest's thread keeps the ids that tell it from the host's, and has its own in its name.
            let name = thread.pid.vm().map_or(name.clone(), |_| format!("{name} [guest tid {}]", thread.tid.own()));
            let described = match row {
                Row::Calls => {
                    let thread = Some(ThreadTrack { pid: thread.pid.0 as i32, tid: thread.tid.0 as i32, name });
                    Track { thread, ..Track::default() }
                }
                Row::Waits => {
                    let parent = Some(u64::from(self.track_ids[&(thread, Row::Calls)]) + 1);
                    Track { name: format!("{name} off the CPU"), parent, ..Track::default() }
                }
            };
            bytes.extend(track(index, described));
        }
        let limit = bytes.len() + self.max_size as usize / 10;
        for (wake_up, flow) in std::mem::take(&mut self.wake_ups).into_sorted_vec().iter().zip(1..) {
            if bytes.len() < limit {
                bytes.extend(wake_up.encode(flow));
            }
        }
        let share = self.max_size as usize / 2 / self.gaps.len().max(1);
        for (index, ((cause, cpu), gaps)) in (self.tracks.len()..).zip(&mut self.gaps) {
            let limit = bytes.len() + share;
            let title = cpu.map_or(format!("gaps: {cause}"), |cpu| format!("gaps: {cause}, CPU {cpu}"));
            bytes.extend(track(index, Track { name: title, ..Track::default() }));
            gaps.sort();
            let last_end = gaps.iter().map(|gap| gap.end).max().unwrap_or_default();
            // Slices on one track must not overlap.
            let mut free_from = Nanos(0);
            for GapSlice { start, end, name } in gaps {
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
            |names: &[String], slice: &PackedSlice| event(slice.start, BEGIN, slice.track, &names[slice.name as usize]);
        let end = |slice: &PackedSlice| event(slice.end, END, slice.track, "");
        self.slices.sort_unstable_by_key(PackedSlice::rank);
        let mut fitting = 0;
        for slice in &self.slices {
            let size = begin(&self.names, slice).len() + end(slice).len();
            let Some(left) = room.checked_sub(size as u64) else { break };
            room = left;
            fitting += 1;
        }
        self.truncate(fitting);

        out.write_all(&preamble)?;
        self.slices.sort_unstable_by_key(|slice| (slice.track, slice.start, slice.serial_and_depth));
        let mut open: Vec<&PackedSlice> = Vec::new();
        for slice in &self.slices {
            while let Some(done) =
                open.pop_if(|top| top.track != slice.track || top.depth() >= slice.depth() || top.end < slice.end)
            {
                out.write_all(&end(done))?;
            }
            out.write_all(&begin(&self.names, slice))?;
            open.push(slice);
        }
        while let Some(done) = open.pop() {
            out.write_all(&end(done))?;
        }
        Ok(self.dropped)
    }
}
