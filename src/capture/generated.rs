//! Captures code that a process makes as it runs: from its jitdump if it writes one, and else from its memory.

use std::fs::File;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::generated_region::{Look, Region, StandIn};
use super::perf_map::{PerfMap, PerfMapFile};
use super::synthesize;
use crate::code::jit::{JitTime, Jitdump};
use crate::privilege::{ProcEntry, open_in_proc};
use crate::stream::{Map, Record, Warning};
use crate::units::{Nanos, Pid, Thread, Tid};

/// The total size of the copies that are kept to detect changes.
const MAX_HELD: usize = 64 << 20;
/// The total size of the copies that go into the stream.
const MAX_EMITTED: usize = 512 << 20;
/// The shortest time between two readings of the same memory.
const MIN_PERIOD: Duration = Duration::from_millis(20);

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
    /// How long the last reading of all processes took.
    last_cost: Duration,
    emitted: usize,
}

impl Generated {
    /// Starts to watch `map`, which is code that no ELF file holds.
    pub fn add(&mut self, map: &Map, stand_in: Option<StandIn>, time: Nanos) {
        let process = self.process(map.thread);
        process.remove_within(map);
        process.regions.push(Region::new(map, stand_in, time));
    }

    /// Reads the start of `map` at once. Finding out what it is and what its names are takes far longer.
    /// `None` if its process has ended, or writes a jitdump.
    pub fn read_start(&mut self, map: &Map) -> Option<StandIn> {
        let process = self.process(map.thread);
        StandIn::start_of(map, process.memory.as_ref().filter(|_| process.jitdump.is_none())?)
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
        // Its copies must come after the FORK record, which gives it the parent's.
        let regions = parent.regions.iter().map(|region| region.inherited(child, time + Nanos(1))).collect();
        let mut process = Process { regions, perf_map: parent.perf_map.inherited(), ..Process::open(child) };
        // A child that has ended already has still left the names of what it ran.
        process.is_gone = process.perf_map_file.is_none();
        process.perf_map_file = process.perf_map_file.or_else(|| PerfMapFile::of_child(parent.thread, child.pid));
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

    /// The process of `thread` has begun another program at `time`.
    pub fn exec(
        &mut self,
        thread: Thread,
        time: Nanos,
        now: &impl Fn() -> Nanos,
        nanos: impl Fn(JitTime) -> Nanos,
        out: &mut Vec<Record>,
    ) {
        let Some(process) = self.processes.get_mut(&thread.pid) else { return };
        // The new program's first mappings may have come before this record, from another CPU.
        let regions = Vec::from_iter(process.regions.extract_if(.., |region| region.since > time));
        let jitdump = process.jitdump.take_if(|(_, announced)| *announced > time);
        self.end(thread.pid, now, nanos, out);
        if !regions.is_empty() || jitdump.is_some() {
            self.processes.insert(thread.pid, Process { regions, jitdump, ..Process::open(thread) });
        }
    }

    /// The process has exited, or has begun another program.
    pub fn end(&mut self, pid: Pid, now: &impl Fn() -> Nanos, nanos: impl Fn(JitTime) -> Nanos, out: &mut Vec<Record>) {
        if let Some(mut process) = self.processes.remove(&pid) {
            process.is_gone = true;
            // Its copies are let go at once, so they take no room from others.
            process.update(now, &nanos, &mut { MAX_HELD }, out);
            if let Some(offset) = process.jitdump.and_then(|(jitdump, _)| jitdump.unread_from()) {
                out.push(Record::Warning(Warning::unread_jitdump(pid, offset)));
            }
        }
    }

    /// Reads new mappings at once, and small ones again until they have code. The others are read again if `is_last`,
    /// and otherwise so rarely that it takes at most a twentieth of the time, or a third while a perf map grows.
    pub fn update(
        &mut self,
        now: &impl Fn() -> Nanos,
        is_last: bool,
        nanos: impl Fn(JitTime) -> Nanos,
        out: &mut Vec<Record>,
    ) {
        if self.emitted >= MAX_EMITTED {
            // What is no longer watched may change at any time.
            out.extend(self.processes.drain().flat_map(|(_, process)| process.regions).map(Region::give_up));
            return;
        }
        let started = Instant::now();
        let first = out.len();
        let is_due = is_last || self.next_look.is_none_or(|next| started >= next);
        let heeds_prompts = self.next_prompted_look.is_none_or(|next| started >= next);
        let held = self.processes.values().flat_map(|process| &process.regions).map(Region::held_bytes);
        let mut room = MAX_HELD.saturating_sub(held.sum());
        let is_new =
            |process: &Process| process.jitdump.is_none() && process.regions.last().is_some_and(Region::is_unread);
        for process in self.processes.values_mut() {
            if is_due || is_new(process) || (heeds_prompts && process.has_new_names()) {
                process.update(now, &nanos, &mut room, out);
            } else if process.jitdump.is_none() && !process.is_gone {
                process.read(|region| region.awaits_code(now()), false, now, &mut room, out);
            }
        }
        self.processes.retain(|_, process| !(process.is_gone && is_due));
        for record in &out[first..] {
            if let Record::RuntimeCode(code) = record {
                self.emitted += code.length as usize;
            }
        }
        if heeds_prompts {
            self.next_prompted_look = Some(started + (3 * started.elapsed()).max(MIN_PERIOD));
        }
        if is_due {
            // One slow reading may only have been preempted.
            let cost = std::mem::replace(&mut self.last_cost, started.elapsed()).min(self.last_cost);
            self.next_look = Some(started + (20 * cost).max(MIN_PERIOD));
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

    fn update(
        &mut self,
        now: &impl Fn() -> Nanos,
        nanos: &impl Fn(JitTime) -> Nanos,
        room: &mut usize,
        out: &mut Vec<Record>,
    ) {
        if let Some((jitdump, announced)) = &mut self.jitdump {
            out.extend(jitdump.read(|time| nanos(time).max(*announced)).into_iter().map(Record::RuntimeCode));
            return;
        }
        let is_renamed = self.perf_map_file.as_mut().is_some_and(|file| self.perf_map.update(file));
        self.read(|_| true, is_renamed, now, room, out);
    }

    fn read(
        &mut self,
        is_wanted: impl Fn(&Region) -> bool,
        is_renamed: bool,
        now: &impl Fn() -> Nanos,
        room: &mut usize,
        out: &mut Vec<Record>,
    ) {
        let memory = self.memory.as_ref().filter(|_| !self.is_gone);
        for region in self.regions.iter_mut().filter(|region| is_wanted(region)) {
            region.update(Look { memory, symbols: &self.perf_map.symbols, is_renamed }, now, room, out);
        }
    }

    fn has_new_names(&self) -> bool {
        self.jitdump.is_none() && self.perf_map_file.as_ref().is_some_and(|file| self.perf_map.is_behind(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::{Code, Memory};
    use crate::units::Address;

    #[test]
    fn an_exec_ends_only_the_watch_on_what_was_mapped_before_it() {
        let (mut generated, thread) = (Generated::default(), Thread::UNKNOWN);
        let code = Code::of_memory("//anon".into(), Memory::of(vec![0xc3]));
        for time in [30, 10] {
            generated.add(&Map::of(&code, thread, Address(time << 12), 1), None, Nanos(time));
        }
        generated.exec(thread, Nanos(20), &|| Nanos(40), |_| Nanos(0), &mut Vec::new());
        let watched = generated.processes[&thread.pid].regions.iter().map(|region| region.since);
        assert_eq!(Vec::from_iter(watched), [Nanos(30)]);
    }
}
