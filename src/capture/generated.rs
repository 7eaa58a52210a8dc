//! Captures code that a process makes as it runs: from its jitdump if it writes one, and else from its memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::perf_map::{PerfMap, PerfMapFile};
use super::synthesize;
use crate::code::jit::{JitTime, Jitdump};
use crate::privilege::{ProcEntry, open_in_proc};
use crate::stream::{Fidelity, Map, Memory, Owner, Record, RuntimeCode, Symbol, Warning, printable_path};
use crate::units::{Address, FileOffset, Nanos, ObjectAddress, Pid, Thread, Tid};

/// Memory is copied in parts of this size, so that a small change costs little.
const PART_SIZE: u64 = 64 << 10;
/// Each part reaches this far into the next, for an instruction that lies in both.
const OVERLAP: u64 = 15;
/// How much of one mapping is read.
const MAX_MAPPING: u64 = 1 << 30;
/// The total size of the copies that are kept to detect changes.
const MAX_HELD: usize = 64 << 20;
/// The total size of the copies that go into the stream.
const MAX_EMITTED: usize = 512 << 20;
/// The shortest time between two readings of the same memory.
const MIN_PERIOD: Duration = Duration::from_millis(20);

/// An executable mapping that no file backs.
#[derive(Debug)]
struct Region {
    map: Map,
    since: Nanos,
    /// When it was last read.
    read_at: Option<Nanos>,
    /// By offset: the time from which each part's latest copy is valid, and that copy.
    parts: BTreeMap<u64, (Nanos, Arc<Memory>)>,
}

#[derive(Debug, Default)]
struct Process {
    memory: Option<File>,
    regions: Vec<Region>,
    /// With the time at which it was announced.
    jitdump: Option<(Jitdump, Nanos)>,
    perf_map: PerfMap,
    /// A thread through which to reach its files. The first may have exited.
    thread: Tid,
    /// `None` if the process had exited before it was first seen.
    perf_map_file: Option<PerfMapFile>,
    is_gone: bool,
}

#[derive(Debug, Default)]
pub struct Generated {
    processes: FxHashMap<Pid, Process>,
    next_look: Option<Instant>,
    /// The same for processes whose perf map has changed, which says that they have new code.
    next_prompted_look: Option<Instant>,
    emitted: usize,
}

impl Generated {
    /// Starts to watch `map`, which is code that no file holds.
    pub fn add(&mut self, map: &Map, time: Nanos) {
        let process = self.process(map.thread);
        process.remove_within(map);
        process.regions.push(Region { map: map.clone(), since: time, read_at: None, parts: BTreeMap::new() });
    }

    /// Starts to follow the jitdump that `map` announces, if its `file` could be opened.
    pub fn add_jitdump(&mut self, map: &Map, file: Option<File>, time: Nanos) {
        self.process(map.thread).jitdump = file.map(|file| (Jitdump::new(file, map.thread.pid), time));
    }

    fn process(&mut self, thread: Thread) -> &mut Process {
        self.processes.entry(thread.pid).or_insert_with(|| Process::open(thread))
    }

    /// Stops watching what `map` has replaced.
    pub fn remove_within(&mut self, map: &Map) {
        if let Some(process) = self.processes.get_mut(&map.thread.pid) {
            process.remove_within(map);
        }
    }

    /// The new process `child` has a copy of its parent's memory, and may change it.
    pub fn fork(&mut self, parent: Pid, child: Thread, time: Nanos) {
        // A round gives one CPU's records after the other, so the child's own may have come first.
        let is_newer = |process: &Process| {
            process.jitdump.as_ref().is_some_and(|(_, announced)| *announced > time)
                || process.regions.iter().any(|region| region.since > time)
        };
        if self.processes.get(&child.pid).is_some_and(is_newer) {
            return;
        }
        self.processes.remove(&child.pid);
        let Some(parent) = self.processes.get(&parent).filter(|parent| parent.jitdump.is_none()) else { return };
        // Its exit may have come first too, and nothing would then end it.
        if !has_memory(child.tid) {
            return;
        }
        // Its copies must come after the FORK record, which gives it the parent's.
        let since = time + Nanos(1);
        let inherit = |region: &Region| Region {
            map: Map { thread: child, ..region.map.clone() },
            since,
            read_at: Some(since),
            parts: region.parts.iter().map(|(&offset, (_, copy))| (offset, (since, Arc::clone(copy)))).collect(),
        };
        let regions = parent.regions.iter().map(inherit).collect();
        let process = Process { regions, perf_map: parent.perf_map.inherited(), ..Process::open(child) };
        self.processes.insert(child.pid, process);
    }

    /// Takes in that `thread` has exited. Returns whether it was the last of a process that is being watched.
    pub fn was_last(&mut self, thread: Thread) -> bool {
        let Some(process) = self.processes.get_mut(&thread.pid) else { return false };
        if process.thread != thread.tid {
            return false;
        }
        let is_running = |&tid: &Tid| tid != thread.tid && has_memory(tid);
        let survivor = synthesize::threads_of(thread.pid).into_iter().find(is_running);
        process.thread = survivor.unwrap_or(thread.tid);
        if let Some((file, survivor)) = process.perf_map_file.as_mut().zip(survivor) {
            file.reach_through(survivor);
        }
        survivor.is_none()
    }

    /// The process has exited, or has begun another program.
    pub fn end(&mut self, pid: Pid, now: Nanos, nanos: impl Fn(JitTime) -> Nanos, out: &mut Vec<Record>) {
        if let Some(mut process) = self.processes.remove(&pid) {
            process.is_gone = true;
            process.update(now, &nanos, &mut 0, out);
            if let Some(offset) = process.jitdump.and_then(|(jitdump, _)| jitdump.unread_from()) {
                out.push(Record::Warning(Warning::unread_jitdump(pid, offset)));
            }
        }
    }

    /// Reads new mappings at once. The others are read again if `is_last`, and otherwise so rarely that reading
    /// takes at most a twentieth of the time. New lines in a perf map raise that to a third.
    pub fn update(&mut self, now: Nanos, is_last: bool, nanos: impl Fn(JitTime) -> Nanos, out: &mut Vec<Record>) {
        if self.emitted >= MAX_EMITTED {
            return;
        }
        let started = Instant::now();
        let first = out.len();
        let is_due = is_last || self.next_look.is_none_or(|next| started >= next);
        let heeds_prompts = self.next_prompted_look.is_none_or(|next| started >= next);
        let held = self
            .processes
            .values()
            .flat_map(|process| &process.regions)
            .flat_map(|region| region.parts.values())
            // A forked child shares its parent's copies.
            .map(|(_, copy)| PART_SIZE as usize / Arc::strong_count(copy));
        let mut room = MAX_HELD.saturating_sub(held.sum());
        let is_new = |process: &Process| {
            process.jitdump.is_none() && process.regions.last().is_some_and(|region| region.read_at.is_none())
        };
        for process in self.processes.values_mut() {
            if is_due || is_new(process) || (heeds_prompts && process.has_new_names()) {
                process.update(now, &nanos, &mut room, out);
            }
        }
        for record in &out[first..] {
            if let Record::RuntimeCode(code) = record {
                self.emitted += code.length as usize;
            }
        }
        if heeds_prompts {
            self.next_prompted_look = Some(started + (3 * started.elapsed()).max(MIN_PERIOD));
        }
        if is_due {
            self.next_look = Some(started + (20 * started.elapsed()).max(MIN_PERIOD));
        }
    }
}

/// False for a thread that has exited.
fn has_memory(thread: Tid) -> bool {
    synthesize::status_field(thread, "VmSize:").is_some()
}

impl Process {
    fn open(thread: Thread) -> Process {
        let threads = std::iter::once_with(|| synthesize::threads_of(thread.pid)).flatten();
        let tid = std::iter::once(thread.tid).chain(threads).find(|&tid| has_memory(tid)).unwrap_or(thread.tid);
        Process {
            memory: open_in_proc(tid, ProcEntry::Memory).ok(),
            thread: tid,
            perf_map_file: PerfMapFile::of(tid),
            ..Process::default()
        }
    }

    fn remove_within(&mut self, map: &Map) {
        let end = |map: &Map| map.start.plus(map.length);
        self.regions.retain(|old| old.map.start < map.start || end(&old.map) > end(map));
    }

    fn update(&mut self, now: Nanos, nanos: &impl Fn(JitTime) -> Nanos, room: &mut usize, out: &mut Vec<Record>) {
        if let Some((jitdump, announced)) = &mut self.jitdump {
            out.extend(jitdump.read(|time| nanos(time).max(*announced)).into_iter().map(Record::RuntimeCode));
            return;
        }
        let is_renamed = self.perf_map_file.as_mut().is_some_and(|file| self.perf_map.update(file));
        let memory = self.memory.as_ref().filter(|_| !self.is_gone);
        for region in &mut self.regions {
            region.update(memory, &self.perf_map.symbols, is_renamed, now, room, out);
        }
    }

    fn has_new_names(&self) -> bool {
        self.jitdump.is_none() && self.perf_map_file.as_ref().is_some_and(|file| self.perf_map.is_behind(file))
    }
}

impl Region {
    /// Emits the parts whose bytes or names have changed. If `is_renamed`, the old names were right for their time.
    fn update(
        &mut self,
        memory: Option<&File>,
        symbols: &[Symbol],
        is_renamed: bool,
        now: Nanos,
        room: &mut usize,
        out: &mut Vec<Record>,
    ) {
        let length = self.map.length.min(MAX_MAPPING);
        let mut buffer = vec![0; (PART_SIZE + OVERLAP) as usize];
        let is_blank = |byte: u8| byte == 0 || byte == 0xcc;
        let last_read = self.read_at.replace(now).unwrap_or(self.since);
        for offset in (0..length).step_by(PART_SIZE as usize) {
            let start = self.map.start.plus(offset);
            let old = self.parts.get(&offset);
            let buffer = &mut buffer[..(length - offset).min(PART_SIZE + OVERLAP) as usize];
            let has_code = memory.is_some_and(|memory| memory.read_exact_at(buffer, start.0).is_ok())
                && buffer.iter().fold(0, |any, byte| any | byte) != 0;
            let was_rewritten = |old: &[u8]| old.iter().zip(&*buffer).any(|(old, new)| old != new && !is_blank(*old));
            let (since, bytes): (Nanos, &[u8]) = match old.map(|(since, old)| (*since, &old.parts[0].bytes)) {
                // The change came at some time after the last reading.
                Some((_, old)) if has_code && was_rewritten(old) => (last_read, buffer),
                // Code was only added, so the new copy is valid for the old one's time too.
                Some((since, _)) if has_code => (since, buffer),
                Some((since, old)) => (since, old),
                None if has_code && *room >= PART_SIZE as usize => (self.since, buffer),
                None => continue,
            };
            let symbols = symbols_within(symbols, start, bytes.len() as u64);
            if old.is_some_and(|(_, old)| old.parts[0].bytes == bytes && old.symbols == symbols) {
                continue;
            }
            // Other code has taken the place of what was named here, and it can no longer be read.
            let is_kept = |symbol: &Symbol| {
                symbols.binary_search_by_key(&symbol.offset, |new| new.offset).is_ok_and(|at| symbols[at] == *symbol)
            };
            if !has_code && old.is_some_and(|(_, old)| !old.symbols.iter().all(is_kept)) {
                let (pid, path) = (self.map.thread.pid, self.map.path.clone());
                let length = PART_SIZE.min(length - offset);
                out.push(Record::RuntimeCode(RuntimeCode { since: last_read, pid, start, length, path, code: None }));
                self.parts.remove(&offset);
                continue;
            }
            let had_names = old.is_some_and(|(_, old)| !old.symbols.is_empty());
            let since = if is_renamed && had_names { since.max(last_read) } else { since };
            if old.is_none() {
                *room -= PART_SIZE as usize;
            }
            let mut copy = Memory { symbols, fidelity: Fidelity::Snapshot, ..Memory::of(bytes.to_vec()) };
            let owner = Owner {
                object: printable_path(&self.map.path),
                section: None,
                build_id: None,
                address: ObjectAddress(start.0),
            };
            copy.parts[0].owner = Some(owner);
            let runtime_code = RuntimeCode::of(since, self.map.thread.pid, start, self.map.path.clone(), copy.clone());
            out.push(Record::RuntimeCode(RuntimeCode { length: runtime_code.length.min(PART_SIZE), ..runtime_code }));
            self.parts.insert(offset, (since, Arc::new(copy)));
        }
    }
}

/// The symbols that overlap `length` bytes at `start`, with offsets from `start`. `symbols` is in order of address.
fn symbols_within(symbols: &[Symbol], start: Address, length: u64) -> Vec<Symbol> {
    let first = symbols.partition_point(|symbol| symbol.offset.0 < start.0).saturating_sub(1);
    let moved = |symbol: &Symbol| {
        let from = symbol.offset.0.saturating_sub(start.0);
        let to = symbol.offset.0.saturating_add(symbol.size).checked_sub(start.0)?;
        (to > from).then(|| Symbol { offset: FileOffset(from), size: to - from, name: symbol.name.clone() })
    };
    symbols[first..]
        .iter()
        .take_while(|symbol| symbol.offset.0 < start.0.saturating_add(length))
        .filter_map(moved)
        .collect()
}
