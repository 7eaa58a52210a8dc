//! Finds the thread and the instruction at which a process crashed.
//!
//! An exit status has only the signal. All threads die together, so each is judged by how it last left user code.
//! Of a process that ptscope has not launched there is no status, so the same has to show that there was a signal.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Profile;
use super::crash::{Crash, CrashKind};
use crate::code::{Catalog, FunctionId, Place, Space};
use crate::flow::{KernelEntry, KernelEntryKind};
use crate::stacks::{Change, Edge, LostFrames, Marker, Reason, Run, Runs, Task, TaskId, Threads};
use crate::stream::{Cpus, FatalSignal, Switches, TraceMode};
use crate::units::{Address, Pid, Thread, Tsc};
use crate::x86::{self, Disassembler, Fault, Reader};

/// So many of the threads that have exited are remembered, each with up to so many frames.
const MAX_THREADS: usize = 1024;
const MAX_FRAMES: usize = 256;

/// Counting too few calls only makes the second look at a crash start earlier.
const MAX_COUNTED_FUNCTIONS: usize = 64;

/// A thread that sends itself a signal does so in one of these.
const RAISERS: [&str; 7] =
    ["abort", "raise", "gsignal", "pthread_kill", "tgkill", "runtime.raise", "runtime.raise.abi0"];

/// A handler passes its signal on in one of these. One that it has raised while that was blocked comes as it returns.
const RERAISERS: [&str; 3] = ["kill", "syscall", "__restore_rt"];

/// How a task last left user code.
#[derive(Clone, Copy, Debug)]
struct LastKernelEntry {
    kernel_entry: KernelEntry,
    time: Option<Tsc>,
    was_preempted: bool,
}

/// A time after which a task has made enough calls to show, but not many more.
#[derive(Clone, Copy, Debug, Default)]
struct RecentCalls {
    since: Option<Tsc>,
    next_since: Option<Tsc>,
    calls_after_next: u64,
}

impl RecentCalls {
    /// A run that began at `start` has made so many `calls`.
    #[inline]
    fn add(&mut self, start: Option<Tsc>, calls: u64) {
        const ENOUGH: u64 = 32;
        if self.calls_after_next == 0 {
            self.next_since = start;
        }
        self.calls_after_next += calls;
        if self.calls_after_next >= ENOUGH {
            *self = RecentCalls { since: self.next_since, next_since: None, calls_after_next: 0 };
        }
    }
}

/// What a living task has done lately.
#[derive(Clone, Copy, Debug, Default)]
struct Trail {
    last: Option<LastKernelEntry>,
    calls: RecentCalls,
}

/// A thread as it was when it died.
#[derive(Debug)]
struct Remains {
    thread: Thread,
    name: Arc<str>,
    last: Option<LastKernelEntry>,
    /// The innermost first, each with where it goes on, if that is known.
    frames: Vec<(Edge, Option<Place>)>,
    calls_since: Option<Tsc>,
}

impl Remains {
    fn of(task: &Task, trail: Trail) -> Remains {
        let mut frames: Vec<_> = task.stacks.host.user_frames().take(MAX_FRAMES + 1).collect();
        frames.iter_mut().skip(MAX_FRAMES).for_each(|last| *last = (Edge::marker(Marker::Folded), None));
        Remains {
            thread: task.thread,
            name: Arc::clone(&task.name),
            last: trail.last,
            frames,
            calls_since: trail.calls.since,
        }
    }

    /// Whether it may have run on after its last kernel entry, where that was not traced.
    fn has_gap_after(&self, profile: &Profile) -> bool {
        let time = profile.setup.nanos(self.last.and_then(|last| last.time));
        profile.gaps.gaps().iter().any(|gap| {
            (gap.cause.is_pause() || gap.cause.is_hole())
                && gap.pid.is_none_or(|pid| pid == self.thread.pid)
                && (gap.end_ns.or(gap.start_ns) >= time || gap.end_ns.is_none())
        })
    }

    fn kind(&self, signal: FatalSignal, catalog: &mut Catalog) -> Option<CrashKind> {
        let KernelEntry { kind, place, .. } = self.last?.kernel_entry;
        let can_reraise = RERAISERS.contains(&&*catalog.function(place.function).name.text);
        // What lies beneath a handler has raised an earlier signal, if any.
        let verdict = |&(edge, _): &(Edge, _)| match edge.function() {
            Some(function) => RAISERS.contains(&&*catalog.function(function).name.text).then_some(true),
            None => (edge.as_marker() == Some(Marker::Signal)).then_some(can_reraise),
        };
        let is_raising = self.frames.iter().take(4).find_map(verdict) == Some(true);
        let fault = match signal.number {
            _ if signal.was_sent() => None,
            libc::SIGSEGV | libc::SIGBUS => Some(Fault::Access),
            libc::SIGFPE => Some(Fault::Arithmetic),
            libc::SIGILL => Some(Fault::Opcode),
            libc::SIGTRAP => Some(Fault::Breakpoint),
            _ => None,
        };
        Some(match kind {
            KernelEntryKind::Nowhere if fault == Some(Fault::Access) => CrashKind::Nowhere,
            KernelEntryKind::SystemCall if is_raising => CrashKind::Raised,
            KernelEntryKind::SystemCall if fault != Some(Fault::Breakpoint) => CrashKind::Stopped,
            _ if fault.is_some() && signal.names_thread() => CrashKind::Fault,
            _ => {
                let (bytes, mode) = catalog.text(place.function);
                let bytes = bytes.get(place.offset as usize..).unwrap_or_default();
                let can_raise = fault.is_some_and(|fault| x86::can_raise(fault, bytes, mode));
                if can_raise { CrashKind::Fault } else { CrashKind::Stopped }
            }
        })
    }

    /// Whether its last system call may have been `exit_group`.
    fn may_have_exited(&self, catalog: &mut Catalog) -> bool {
        let Some(KernelEntry { kind: KernelEntryKind::SystemCall, place, .. }) =
            self.last.map(|last| last.kernel_entry)
        else {
            return false;
        };
        let number = (libc::SYS_exit_group as u32).to_le_bytes();
        &*catalog.function(place.function).name.text == "syscall"
            || memchr::memmem::find(catalog.text(place.function).0, &number).is_some()
    }

    /// The signal that fits how it last left user code, and whether no other does.
    fn signal_shown(&self, catalog: &mut Catalog) -> Option<(FatalSignal, bool)> {
        let signal = |number| FatalSignal { number, code: None };
        let is_abort =
            |&(edge, _): &(Edge, _)| edge.function().is_some_and(|id| &*catalog.function(id).name.text == "abort");
        let is_aborting = self.frames.iter().take(4).any(is_abort);
        [libc::SIGILL, libc::SIGFPE, libc::SIGSEGV].into_iter().find_map(|number| {
            match self.kind(signal(number), catalog)? {
                CrashKind::Raised => Some((signal(libc::SIGABRT), is_aborting)),
                CrashKind::Nowhere => Some((signal(number), true)),
                // A signal from outside stops a thread at any instruction, and most of them can fault.
                CrashKind::Fault => Some((signal(number), number == libc::SIGILL)),
                CrashKind::Stopped => None,
            }
        })
    }

    fn describe(&self, kind: Option<CrashKind>, crash: &mut Crash, catalog: &mut Catalog) {
        crash.tid = Some(self.thread.tid);
        crash.comm = Some(self.name.to_string());
        let Some(KernelEntry { address, place, .. }) = self.last.map(|last| last.kernel_entry) else { return };
        let function = Arc::clone(catalog.function(place.function));
        crash.kind = kind;
        crash.address = Some(address.to_string());
        crash.function = Some(function.name.text.to_string());
        crash.object = Some(function.object.clone());
        crash.offset = Some(place.offset);
        let (bytes, mode) = catalog.text(place.function);
        if let Some(bytes) = bytes.get(place.offset as usize..).filter(|bytes| !bytes.is_empty()) {
            let in_object = Address(function.address.0).plus(place.offset.into());
            crash.instruction = Some(Disassembler::default().text(in_object, bytes, mode).to_owned());
            crash.class = Reader::new(bytes, mode).read().ok().map(|insn| insn.class);
        }
        let levels = catalog.levels(place);
        crash.inlined = levels[1..].iter().map(|level| catalog.function(level.function).name.shortest()).collect();

        // A call that faults on its function's first instruction has its frame, and one that falls into it has none.
        let has_frame = self.frames.first().is_some_and(|(edge, _)| edge.function() == Some(place.function));
        crash.stack.push(function.name.text.to_string());
        crash.lines.push(levels[0].line.as_ref().map(ToString::to_string));
        crash.inlined_line = levels[1..].last().and_then(|level| level.line.as_ref()).map(ToString::to_string);
        for &(edge, returns_to) in &self.frames[usize::from(has_frame)..] {
            let name = edge.function().map(|id| catalog.function(id).name.text.to_string());
            crash.stack.extend(name.or(edge.as_marker().map(|marker| marker.name().to_owned())));
            let call = returns_to.map(|after| Place { offset: after.offset.wrapping_sub(1), ..after });
            crash.lines.push(call.and_then(|call| Some(catalog.levels(call).swap_remove(0).line?.to_string())));
        }
    }
}

#[derive(Debug, Default)]
pub struct Crashes {
    living: FxHashMap<TaskId, Trail>,
    exited: VecDeque<Remains>,
    /// One that can be looked into only at the end of the stream.
    pending: Option<(Thread, FatalSignal)>,
    /// The process of the latest, and how many there have been.
    seen: Option<(Pid, u64)>,
}

impl Crashes {
    #[inline]
    pub fn add_run(&mut self, id: TaskId, runs: &Runs, run: &Run) {
        let trail = self.living.entry(id).or_default();
        let in_user_code = runs.calls(run).filter(|(function, _)| function.space() == Space::User);
        trail.calls.add(run.opening.stamp.time, in_user_code.map(|(_, calls)| calls).take(MAX_COUNTED_FUNCTIONS).sum());
        // A run in user code that has not left it says only that the last kernel entry is over.
        if run.kernel_entry.is_some() || run.opening.at.function.space() == Space::User {
            trail.last = run.kernel_entry.map(|(kernel_entry, time)| LastKernelEntry {
                kernel_entry,
                time,
                was_preempted: false,
            });
        }
    }

    pub fn lose(&mut self, id: TaskId, part: LostFrames) {
        if let Some(trail) = self.living.get_mut(&id).filter(|_| part == LostFrames::All) {
            trail.last = None;
        }
    }

    /// Comes before `threads` hears of the change.
    pub fn change(&mut self, thread: Thread, change: &Change, threads: &mut Threads, profile: &mut Profile) {
        let id = TaskId::new(thread, None);
        match *change {
            Change::Born { .. } => drop(self.living.remove(&id)),
            Change::Execed(_) => self.exited.retain(|remains| remains.thread.pid != thread.pid),
            Change::WasOffCpu(ref wait) => {
                if let Some(last) = self.living.get_mut(&id).and_then(|trail| trail.last.as_mut()) {
                    last.was_preempted |= matches!(wait.reason, Reason::Preempted(_));
                }
            }
            // A tracepoint's record comes at the fault, while the stacks are still there.
            Change::Crashed(signal) if signal.names_thread() && profile.setup.sideband_clock().is_some() => {
                self.look_into(thread, signal, threads, profile);
            }
            // An exit status has no such time.
            Change::Crashed(signal) => {
                self.pending = self.pending.filter(|(own, _)| own.pid == thread.pid).or(Some((thread, signal)));
            }
            Change::Exited => {
                self.keep_remains(id, threads, profile);
                self.living.remove(&id);
            }
            _ => {}
        }
    }

    pub fn finish(&mut self, threads: &mut Threads, profile: &mut Profile) {
        if let Some((thread, signal)) = self.pending.take()
            && self.seen.is_none_or(|(pid, _)| pid != thread.pid)
        {
            self.look_into(thread, signal, threads, profile);
        }
        // The kernel's tracepoint tells of every crash, and the status of a command tells of its own.
        let setup = &profile.setup;
        let is_untold = self.seen.is_none() && profile.command_end.is_none() && !setup.traces_kernel;
        if is_untold
            && setup.switches == Switches::PerTask
            && let Some((pid, signal, is_certain)) = self.find_killed(threads, profile)
        {
            self.look_into(Thread::leader(pid), signal, threads, profile);
            profile.crash.take_if(|crash| crash.kind.is_none());
            profile.crash.iter_mut().for_each(|crash| crash.signal = crash.signal.filter(|_| is_certain));
        }
    }

    /// The latest process that has ended although none of its threads has asked for that.
    fn find_killed(&self, threads: &Threads, profile: &mut Profile) -> Option<(Pid, FatalSignal, bool)> {
        let mut passed = threads.pids();
        let mut pids = self.exited.iter().rev().map(|remains| remains.thread.pid).filter(|&pid| passed.insert(pid));
        pids.find_map(|pid| {
            let own = || self.exited.iter().filter(|remains| remains.thread.pid == pid);
            if own().any(|remains| remains.may_have_exited(&mut profile.catalog)) {
                return None;
            }
            let shown = own().filter_map(|remains| {
                let (signal, is_certain) = remains.signal_shown(&mut profile.catalog)?;
                Some((!is_certain, remains.last.map(|last| (last.was_preempted, last.time)), signal))
            });
            let (is_open, _, signal) = shown.min_by_key(|&(is_open, last, _)| (is_open, last))?;
            Some((pid, signal, !is_open))
        })
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        let frames = self.exited.iter().flat_map(|remains| &remains.frames).filter_map(|(edge, _)| edge.function());
        let lasts = self.exited.iter().map(|remains| remains.last).chain(self.living.values().map(|trail| trail.last));
        frames.chain(lasts.flatten().map(|last| last.kernel_entry.place.function))
    }

    fn keep_remains(&mut self, id: TaskId, threads: &mut Threads, profile: &mut Profile) {
        let mut trail = self.living.get(&id).copied().unwrap_or_default();
        // A gate that closes looks like a fault.
        trail.last.take_if(|_| threads.is_behind_gate(id, &mut profile.outputs(&mut ())) == Some(false));
        if let Some(task) = threads.get(id) {
            self.exited.drain(..(self.exited.len() + 1).saturating_sub(MAX_THREADS));
            self.exited.push_back(Remains::of(task, trail));
        }
    }

    fn look_into(&mut self, thread: Thread, signal: FatalSignal, threads: &mut Threads, profile: &mut Profile) {
        // The rest of the flow may not have been decoded.
        if !profile.selection.is_everything() {
            return;
        }
        Vec::from_iter(threads.of_process(thread.pid))
            .into_iter()
            .for_each(|id| self.keep_remains(id, threads, profile));
        let (mut all, others): (Vec<Remains>, _) = Vec::from(std::mem::take(&mut self.exited))
            .into_iter()
            .partition(|remains| remains.thread.pid == thread.pid);
        self.exited = others.into();
        all.retain(|remains| !signal.names_thread() || remains.thread == thread);

        let is_alone = all.len() == 1 && (signal.names_thread() || profile.setup.mode != TraceMode::Snapshots);
        let mut suspects = Vec::new();
        for mut remains in all {
            if profile.setup.cpus == Cpus::Some && !signal.names_thread() || remains.has_gap_after(profile) {
                remains.last = None;
            }
            let kind = remains.kind(signal, &mut profile.catalog);
            suspects
                .extend((is_alone || kind.is_some_and(|kind| kind != CrashKind::Stopped)).then_some((kind, remains)));
        }
        // The others run on until the one that has faulted kills them, unless they were off the CPU by then.
        suspects.sort_by_key(|(kind, remains)| {
            (*kind, remains.last.map(|last| (last.was_preempted, last.time)), remains.thread)
        });

        let earlier_crashes = self.seen.map_or(0, |(_, count)| count);
        let mut crash = Crash { signal: Some(signal.name()), pid: thread.pid, earlier_crashes, ..Crash::default() };
        crash.tid = signal.names_thread().then_some(thread.tid);
        if let [(kind, first), others @ ..] = &suspects[..] {
            first.describe(*kind, &mut crash, &mut profile.catalog);
            crash.time_ns = profile.setup.nanos(first.last.and_then(|last| last.time));
            crash.calls_since = profile.setup.nanos(first.calls_since);
            crash.other_tids =
                others.iter().filter(|(other, _)| other == kind).map(|(_, other)| other.thread.tid).collect();
        }
        self.seen = Some((thread.pid, earlier_crashes + 1));
        profile.crash = Some(crash);
    }
}
