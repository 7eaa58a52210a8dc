//! The one model of processes: what fork, exec, exit, mmap and comm do to threads, their names and their code.
//!
//! The sequencer and the history each keep one. Profiles and listings hear of it through [`Change`]s.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::epoch::{Epoch, EpochMaker, Epochs};
use crate::code::{Extent, Headers, Library, Mapping, Object};
use crate::stacks::{Change, unannounced_name};
use crate::stream::{Code, Content, Map, Record, Setup, Sideband, SidebandKind, Switches, Whose, printable};
use crate::units::{Address, Nanos, Pid, Thread, Tid};

/// For how long after its EXIT record a thread may still be seen in the kernel.
const EXIT_DELAY: Nanos = Nanos(1_000_000_000);

/// What a side-band record has done.
#[derive(Debug)]
pub enum Effect {
    Changed(Thread, Change),
    /// Code has been replaced in this process. Threads that run there need their new [`Epochs`].
    NewEpoch(Pid),
    NewKernelEpoch(Whose),
    /// The process can change the code that this maps, or may have done so.
    MadeWritable(Box<Map>),
    /// The text of the file that starts here has been compared with the file.
    Compared(Pid, Address),
    /// The program with this name has not exited. The kernel wrote an EXIT record as it took its events away at exec.
    Detached(String),
}

#[derive(Debug)]
struct Process {
    epoch: Epoch,
    /// The mapping by which a JIT compiler has announced that it describes its anonymous memory.
    jitdump: Option<Map>,
    /// Each with its name, if a record has given it.
    threads: BTreeMap<Tid, Option<Vec<u8>>>,
    /// The name of the program that is being executed, until its first mapping.
    loading: Option<String>,
}

impl Process {
    fn new(epoch: Epoch) -> Process {
        Process { epoch, jitdump: None, threads: BTreeMap::new(), loading: None }
    }
}

#[derive(Debug)]
pub struct Processes {
    traces_kernel: bool,
    has_times: bool,
    sees_whole_cpus: bool,
    library: Library,
    epochs: EpochMaker,
    processes: FxHashMap<Pid, Process>,
    kernels: FxHashMap<Whose, Epoch>,
    /// Threads that have exited but may still run in the kernel, each with the time by which it cannot.
    dying: VecDeque<(Nanos, Thread)>,
}

impl Processes {
    pub fn new(setup: &Setup, library: Library) -> Processes {
        Processes {
            traces_kernel: setup.traces_kernel,
            has_times: setup.has_sideband_times,
            sees_whole_cpus: setup.switches == Switches::CpuWide,
            library,
            epochs: EpochMaker::default(),
            processes: FxHashMap::default(),
            kernels: FxHashMap::default(),
            dying: VecDeque::new(),
        }
    }

    /// Records must come in order of time. What they do is added to `effects`.
    pub fn apply(&mut self, sideband: &Sideband, effects: &mut Vec<Effect>) {
        let time = sideband.time;
        while let Some((_, thread)) = self.dying.pop_front_if(|(deadline, _)| *deadline <= time) {
            effects.push(self.remove(thread));
        }
        match sideband.kind {
            SidebandKind::Map(ref map) if map.start.is_kernel() => {
                let whose = map.thread.pid.kernel();
                let has_changed = self.map_kernel(whose, Map::clone(map), time);
                if has_changed {
                    effects.push(Effect::NewKernelEpoch(whose));
                }
            }
            SidebandKind::Map(ref map) => self.map_user(map, time, effects),
            SidebandKind::Comm { thread, ref name, exec } => effects.push(self.comm(thread, name, exec)),
            SidebandKind::Fork { child, existing: true, .. } => {
                self.process(child);
                effects.push(Effect::Changed(child, Change::Found));
            }
            SidebandKind::Fork { child, parent, existing: false } => effects.push(self.fork(parent, child)),
            SidebandKind::Exit(thread) => self.exit(thread, time, effects),
            // A program's first MMAP may have been lost, and its true exit would then look like that of a setuid exec.
            SidebandKind::Lost { .. } => {
                for process in self.processes.values_mut() {
                    process.loading = None;
                }
            }
            _ => {}
        }
    }

    /// The objects that have been mapped since the last call, and were not mapped before.
    pub fn take_new_objects(&mut self) -> Vec<Arc<Object>> {
        self.library.take_new()
    }

    /// `None` unless a record has given it.
    pub fn name_of(&self, thread: Thread) -> Option<Arc<str>> {
        Some(printable(self.processes.get(&thread.pid)?.threads.get(&thread.tid)?.as_ref()?).into())
    }

    pub fn thread_of(&self, tid: Tid) -> Option<Thread> {
        self.processes
            .iter()
            .find(|(_, process)| process.threads.contains_key(&tid))
            .map(|(&pid, _)| Thread { pid, tid })
    }

    /// The code that `thread` can run now.
    pub fn epochs(&mut self, thread: Thread) -> Epochs {
        let guest = |pid: Option<Pid>| self.kernels.get(&Whose::Guest(pid));
        let guest_kernel = guest(Some(thread.pid)).or_else(|| guest(None)).cloned();
        Epochs { user: self.process(thread).epoch.clone(), kernel: self.kernel(thread.pid.kernel()), guest_kernel }
    }

    pub fn kernel(&mut self, whose: Whose) -> Epoch {
        self.kernels.entry(whose).or_insert_with(|| self.epochs.empty()).clone()
    }

    /// True if it replaces other code.
    pub fn map_kernel(&mut self, whose: Whose, map: Map, time: Nanos) -> bool {
        let epoch = self.kernels.entry(whose).or_insert_with(|| self.epochs.empty());
        let mapping = epoch.snapshot().resolve(map, time, &mut self.library);
        self.epochs.insert(epoch, mapping)
    }

    /// The process of `thread`. Both come to exist here if no record has announced them.
    fn process(&mut self, thread: Thread) -> &mut Process {
        let process = self.processes.entry(thread.pid).or_insert_with(|| Process::new(self.epochs.empty()));
        process.threads.entry(thread.tid).or_default();
        process
    }

    fn comm(&mut self, thread: Thread, name: &[u8], is_exec: bool) -> Effect {
        if is_exec {
            // An exec ends the other threads, and unmaps everything.
            self.processes.remove(&thread.pid);
        }
        let process = self.process(thread);
        process.threads.insert(thread.tid, Some(name.to_vec()));
        process.loading = is_exec.then(|| printable(name));
        let name = printable(name).into();
        Effect::Changed(thread, if is_exec { Change::Execed(name) } else { Change::Named(name) })
    }

    /// `child` takes its parent's name and, if it is a new process, a copy of its mappings.
    fn fork(&mut self, parent: Thread, child: Thread) -> Effect {
        // The id has been reused.
        self.dying.retain(|(_, thread)| thread.tid != child.tid);
        let from = self.processes.get(&parent.pid);
        let inherited = from.and_then(|from| from.threads.get(&parent.tid)?.clone());
        if parent.pid != child.pid {
            let epoch = match from {
                Some(from) => self.epochs.copy(&from.epoch),
                None => self.epochs.empty(),
            };
            self.processes.insert(child.pid, Process::new(epoch));
        }
        let name = inherited.as_ref().map_or_else(|| unannounced_name(parent).into(), |name| printable(name).into());
        self.process(child).threads.insert(child.tid, inherited);
        Effect::Changed(child, Change::Born { parent, name })
    }

    /// At the exec of a setuid program the kernel writes an EXIT record too, before any mapping.
    fn exit(&mut self, thread: Thread, time: Nanos, effects: &mut Vec<Effect>) {
        let process = self.processes.get_mut(&thread.pid).filter(|process| process.threads.contains_key(&thread.tid));
        if let Some(name) = process.and_then(|process| process.loading.take()) {
            effects.push(Effect::Detached(name));
            if self.sees_whole_cpus || thread.pid.vm().is_some() {
                return;
            }
        }
        if self.traces_kernel {
            self.dying.push_back((time + EXIT_DELAY, thread));
        } else {
            effects.push(self.remove(thread));
        }
    }

    /// A process ends with its last thread.
    fn remove(&mut self, thread: Thread) -> Effect {
        if let Some(process) = self.processes.get_mut(&thread.pid)
            && process.threads.remove(&thread.tid).is_some()
            && process.threads.is_empty()
        {
            self.processes.remove(&thread.pid);
        }
        Effect::Changed(thread, Change::Exited)
    }

    fn map_user(&mut self, map: &Map, time: Nanos, effects: &mut Vec<Effect>) {
        // Run-time code is copied some time after it appears, when its thread or process may have exited.
        // Such a mapping must bring neither back.
        if !map.is_runtime_code {
            self.process(map.thread).loading = None;
        }
        let Some(process) = self.processes.get_mut(&map.thread.pid) else { return };
        // What was found in /proc at the start may be announced by the kernel too.
        if self.has_times && time != Nanos(0) && is_rewritable(map, &process.epoch) {
            effects.push(Effect::MadeWritable(map.clone().into()));
        }
        let is_new_epoch = if map.edits().is_some() {
            effects.push(Effect::Compared(map.thread.pid, map.start));
            self.epochs.edit(&mut process.epoch, map, time)
        } else if map.is_jitdump() {
            process.jitdump = Some(map.clone());
            self.epochs.remove_anonymous(&mut process.epoch);
            true
        } else if process.jitdump.is_some() && map.path.as_os_str() == Map::ANONYMOUS {
            // A compiler that flips the protection of its pages has them announced again and again.
            false
        } else {
            let mapping = process.epoch.snapshot().resolve(map.clone(), time, &mut self.library);
            self.epochs.insert(&mut process.epoch, mapping)
        };
        if is_new_epoch {
            effects.push(Effect::NewEpoch(map.thread.pid));
        }
    }

    /// Records that bring another model to the state of this one, as if tracing had begun now.
    pub fn records(&self) -> Vec<Record> {
        let mut records = Vec::new();
        if let Some(kernel) = self.kernels.get(&Whose::Host) {
            records.extend(runtime_code(kernel.snapshot().mappings(), Pid(0)));
        }
        for (&pid, process) in self.processes.iter().collect::<BTreeMap<_, _>>() {
            let mut existing = |thread, kind| records.push(Record::Sideband(Sideband::existing(thread, kind)));
            for (&tid, name) in &process.threads {
                let thread = Thread { pid, tid };
                existing(thread, SidebandKind::Fork { child: thread, parent: Thread::leader(pid), existing: true });
                if let Some(name) = name.clone() {
                    existing(thread, SidebandKind::Comm { thread, name, exec: false });
                }
            }
            let Some(thread) = process.threads.keys().next().map(|&tid| Thread { pid, tid }) else { continue };
            let space = process.epoch.snapshot();
            let announced = space.mappings().iter().filter(|mapping| !mapping.origin().1.is_runtime_code);
            for map in process.jitdump.clone().into_iter().chain(announced.map(Mapping::remainder)) {
                existing(thread, SidebandKind::Map(Map { thread, ..map }.into()));
            }
            records.extend(runtime_code(space.mappings(), pid));
        }
        records
    }
}

/// The code of which a part is still among `mappings`, the oldest first.
fn runtime_code(mappings: &[Mapping], pid: Pid) -> impl Iterator<Item = Record> {
    let mut origins: Vec<_> =
        mappings.iter().map(|mapping| mapping.edited_by.as_ref().unwrap_or(mapping.origin())).collect();
    origins.retain(|origin| origin.1.is_runtime_code);
    origins.sort_by_key(|origin| (origin.0, origin.1.start));
    origins.dedup_by(|a, b| Arc::ptr_eq(a, b));
    origins.into_iter().map(move |origin| {
        let (time, map) = (**origin).clone();
        // A forked process has its parent's.
        let thread = Thread::leader(pid);
        Sideband { time, cpu: None, thread, kind: SidebandKind::Map(Map { thread, ..map }.into()) }.into_record()
    })
}

/// Whether `map` lets a program change code of its own file, or shows that it may have done so.
fn is_rewritable(map: &Map, epoch: &Epoch) -> bool {
    // Code that is announced again has had its protection changed and restored, unless a library was loaded again.
    // A mapping that only grows has been merged with a new neighbour.
    let was_mapped = |address| epoch.snapshot().mapping(address).is_some_and(|old| *old.path == map.path);
    let is_again = was_mapped(map.start) && was_mapped(map.start.plus(map.length.saturating_sub(1)));
    let is_library = memchr::memmem::find(map.path.as_os_str().as_encoded_bytes(), b".so").is_some();
    let is_elf = !map.is_runtime_code && map.code.is_ok();
    map.is_file() && is_elf && (map.is_writable() || (is_again && !is_library)) && !is_data(map, epoch)
}

/// Where every readable page is executable, as in a 32-bit program without GNU_STACK, data is announced too.
fn is_data(map: &Map, epoch: &Epoch) -> bool {
    const PAGE_SIZE: u64 = 4096;
    let Ok(Code { content: Content::Elf(files), .. }) = &map.code else { return false };
    let Some(headers) = files.code.open().ok().and_then(|file| Headers::read(&file)) else { return false };
    let end = map.offset.0.saturating_add(map.length);
    let holds_code =
        |segment: &Extent| segment.offset.0 < end && map.offset.0 < segment.offset.0.saturating_add(segment.size);
    // A page of the file that holds both is mapped twice: first as code, and a page or more higher up as data.
    let base = Address(map.start.0.wrapping_sub(map.offset.0));
    let is_text = |other: &Mapping| {
        let text = other.remainder();
        *other.path == map.path
            && other.base() < base
            && map.start.0.wrapping_sub(text.start.plus(text.length).0) < 512 * PAGE_SIZE
    };
    !headers.segments.iter().any(holds_code) || epoch.snapshot().mappings().iter().any(is_text)
}
