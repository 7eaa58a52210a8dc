//! Finds the thread and the instruction at which a process crashed.
//!
//! An exit status has only the signal. All threads die together, so each is judged by how it last left user code.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::Serialize;

use super::Profile;
use crate::code::{Catalog, FunctionId, Place};
use crate::flow::{Departure, DepartureKind};
use crate::stacks::{Edge, Marker, Region, Task, TaskId};
use crate::stream::FatalSignal;
use crate::units::{Address, Nanos, Pid, Thread, Tid, Tsc};
use crate::x86::{self, Class, Disassembler, Fault, Reader};

/// So many of the threads that have exited are remembered, each with up to so many frames.
const MAX_THREADS: usize = 1024;
const MAX_FRAMES: usize = 256;

/// A thread that sends itself a signal does so in one of these.
const RAISERS: [&str; 7] =
    ["abort", "raise", "gsignal", "pthread_kill", "tgkill", "runtime.raise", "runtime.raise.abi0"];

/// A handler passes its signal on in one of these. One that it has raised while that was blocked comes as it returns.
const RERAISERS: [&str; 3] = ["kill", "syscall", "__restore_rt"];

/// How the thread came to the signal. Of several threads, the one with the earliest kind is the likeliest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CrashKind {
    /// Its instruction has branched to an address without code.
    Nowhere,
    /// It was sending a signal.
    Raised,
    /// Its instruction can raise the signal.
    Fault,
    /// The signal came from elsewhere, or the thread's instruction does not explain it.
    Stopped,
}

/// A process that a signal has ended. What the trace does not show is `None` or empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Crash {
    pub signal: &'static str,
    pub pid: Pid,
    pub tid: Option<Tid>,
    pub comm: Option<String>,
    pub kind: Option<CrashKind>,
    /// The instruction pointer, which for a jump to nowhere is where that led.
    pub address: Option<String>,
    /// The last one with code that the thread was in.
    pub function: Option<String>,
    pub object: Option<String>,
    /// Where the instruction is in that function, and its text.
    pub offset: Option<u32>,
    pub instruction: Option<String>,
    #[serde(skip)]
    pub class: Option<Class>,
    /// The functions that the instruction was inlined from, the outermost first.
    pub inlined: Vec<String>,
    /// The instruction's own line, within the last of those.
    pub inlined_line: Option<String>,
    /// The innermost first, as the calls in the trace have built it.
    pub stack: Vec<String>,
    /// The source line of each of those.
    pub lines: Vec<Option<String>>,
    /// The oldest first.
    pub last_calls: Vec<String>,
    /// The last calls come after this.
    #[serde(skip)]
    pub calls_since: Option<Nanos>,
    /// Other threads that may have been the one.
    pub other_tids: Vec<Tid>,
    /// How many other processes crashed before it.
    pub earlier_crashes: u64,
}

/// How a task last left user code.
#[derive(Clone, Copy, Debug)]
pub struct LastDeparture {
    pub departure: Departure,
    pub time: Option<Tsc>,
    pub was_preempted: bool,
}

/// A time after which a task has made enough calls to show, but not many more.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecentCalls {
    since: Option<Tsc>,
    next_since: Option<Tsc>,
    calls_after_next: u64,
}

impl RecentCalls {
    /// A run that began at `start` has made so many `calls`.
    #[inline]
    pub fn add(&mut self, start: Option<Tsc>, calls: u64) {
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

/// A thread as it was when it died.
#[derive(Debug)]
struct Remains {
    thread: Thread,
    name: Arc<str>,
    last: Option<LastDeparture>,
    /// The innermost first, each with where it goes on, if that is known.
    frames: Vec<(Edge, Option<Place>)>,
    calls_since: Option<Tsc>,
}

impl Remains {
    fn of(task: &Task) -> Remains {
        let mut frames: Vec<_> = task.stacks.host.user_frames().take(MAX_FRAMES + 1).collect();
        frames.iter_mut().skip(MAX_FRAMES).for_each(|last| *last = (Edge::marker(Marker::Folded), None));
        Remains {
            thread: task.thread,
            name: Arc::clone(&task.name),
            last: task.departure,
            frames,
            calls_since: task.recent_calls.since,
        }
    }

    fn kind(&self, signal: FatalSignal, catalog: &mut Catalog) -> Option<CrashKind> {
        let Departure { kind, place, .. } = self.last?.departure;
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
            DepartureKind::Nowhere if fault == Some(Fault::Access) => CrashKind::Nowhere,
            DepartureKind::SystemCall if is_raising => CrashKind::Raised,
            DepartureKind::SystemCall if fault != Some(Fault::Breakpoint) => CrashKind::Stopped,
            _ if fault.is_some() && signal.names_thread() => CrashKind::Fault,
            _ => {
                let (bytes, mode) = catalog.text(place.function);
                let bytes = bytes.get(place.offset as usize..).unwrap_or_default();
                let can_raise = fault.is_some_and(|fault| x86::can_raise(fault, bytes, mode));
                if can_raise { CrashKind::Fault } else { CrashKind::Stopped }
            }
        })
    }

    fn describe(&self, kind: Option<CrashKind>, crash: &mut Crash, catalog: &mut Catalog) {
        crash.tid = Some(self.thread.tid);
        crash.comm = Some(self.name.to_string());
        let Some(Departure { address, place, .. }) = self.last.map(|last| last.departure) else { return };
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
    exited: VecDeque<Remains>,
    /// One that can be looked into only at the end of the stream.
    pending: Option<(Thread, FatalSignal)>,
    /// The process of the latest, and how many there have been.
    seen: Option<(Pid, u64)>,
    pub latest: Option<Crash>,
}

impl Crashes {
    pub fn note_exit(&mut self, task: &Task) {
        self.exited.drain(..(self.exited.len() + 1).saturating_sub(MAX_THREADS));
        self.exited.push_back(Remains::of(task));
    }

    /// The id is another program's from now on.
    pub fn forget(&mut self, pid: Pid) {
        self.exited.retain(|remains| remains.thread.pid != pid);
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.exited.iter().flat_map(|remains| {
            let last = remains.last.map(|last| last.departure.place.function);
            remains.frames.iter().filter_map(|(edge, _)| edge.function()).chain(last)
        })
    }
}

impl Profile {
    /// A tracepoint's record comes at the fault, while the stacks are still there. An exit status has no such time.
    pub fn note_crash(&mut self, thread: Thread, signal: FatalSignal) {
        match signal.names_thread() && self.setup.sideband_clock().is_some() {
            true => self.look_into_crash(thread, signal),
            false => {
                self.crashes.pending =
                    self.crashes.pending.filter(|(own, _)| own.pid == thread.pid).or(Some((thread, signal)))
            }
        }
    }

    pub fn finish_crashes(&mut self) {
        if let Some((thread, signal)) = self.crashes.pending.take()
            && self.crashes.seen.is_none_or(|(pid, _)| pid != thread.pid)
        {
            self.look_into_crash(thread, signal);
        }
    }

    /// Keeps the last departure of a task that is about to be let go.
    pub fn note_exit(&mut self, id: TaskId) {
        self.doubt_departure(id);
        if let Some(task) = self.tasks.get(&id) {
            self.crashes.note_exit(task);
        }
    }

    /// A gate that closes looks like a fault.
    fn doubt_departure(&mut self, id: TaskId) {
        if let Some(task) = self.tasks.get_mut(&id).filter(|_| self.setup.is_gated) {
            task.departure.take_if(|_| !Region::is_in_first(self.region.of_stack(&mut task.stacks.host)));
        }
    }

    /// Whether `remains` may have run on after its last departure, where that was not traced.
    fn has_gap_after(&self, remains: &Remains) -> bool {
        let time = self.setup.nanos(remains.last.and_then(|last| last.time));
        self.ledger.gaps().iter().any(|gap| {
            (gap.cause.is_pause() || gap.cause.is_hole())
                && gap.pid.is_none_or(|pid| pid == remains.thread.pid)
                && (gap.end_ns.or(gap.start_ns) >= time || gap.end_ns.is_none())
        })
    }

    fn look_into_crash(&mut self, thread: Thread, signal: FatalSignal) {
        // The rest of the flow may not have been decoded.
        if !self.selection.is_everything() {
            return;
        }
        let living: Vec<TaskId> =
            self.tasks.iter().filter(|(_, task)| task.thread.pid == thread.pid).map(|(&id, _)| id).collect();
        living.into_iter().for_each(|id| self.note_exit(id));
        let (mut all, others): (Vec<Remains>, _) = Vec::from(std::mem::take(&mut self.crashes.exited))
            .into_iter()
            .partition(|remains| remains.thread.pid == thread.pid);
        self.crashes.exited = others.into();
        all.retain(|remains| !signal.names_thread() || remains.thread == thread);

        let is_alone = all.len() == 1 && (signal.names_thread() || !self.setup.is_snapshot);
        let mut suspects = Vec::new();
        for mut remains in all {
            if self.setup.is_of_some_cpus() && !signal.names_thread() || self.has_gap_after(&remains) {
                remains.last = None;
            }
            let kind = remains.kind(signal, &mut self.catalog);
            suspects
                .extend((is_alone || kind.is_some_and(|kind| kind != CrashKind::Stopped)).then_some((kind, remains)));
        }
        // The others run on until the one that has faulted kills them, unless they were off the CPU by then.
        suspects.sort_by_key(|(kind, remains)| {
            (*kind, remains.last.map(|last| (last.was_preempted, last.time)), remains.thread)
        });

        let earlier_crashes = self.crashes.seen.map_or(0, |(_, count)| count);
        let mut crash = Crash { signal: signal.name(), pid: thread.pid, earlier_crashes, ..Crash::default() };
        crash.tid = signal.names_thread().then_some(thread.tid);
        if let [(kind, first), others @ ..] = &suspects[..] {
            first.describe(*kind, &mut crash, &mut self.catalog);
            crash.calls_since = self.setup.nanos(first.calls_since);
            crash.other_tids =
                others.iter().filter(|(other, _)| other == kind).map(|(_, other)| other.thread.tid).collect();
        }
        self.crashes.seen = Some((thread.pid, earlier_crashes + 1));
        self.crashes.latest = Some(crash);
    }
}
