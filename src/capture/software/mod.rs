//! Traces without a trace unit, by single-stepping a command and everything that it starts.
//!
//! One thread at a time runs user code, so that their flow fits the trace of a single CPU. A
//! thread in the kernel may block, and meanwhile the others take their turns.

mod cpu;
mod pin;
mod tracee;
mod tracer;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu::SoftwareCpu;
use nix::errno::Errno;
use nix::sys::ptrace;
use pin::{Home, Pin};
use tracee::{Cause, Next, nix_pid};
pub use tracer::Tracer;

use super::request::Request;
use super::supervise::{Ending, Supervisor};
use super::sys::wait;
use super::{Batches, synthesize};
use crate::privilege::sys::{Resume, logged, resume};
use crate::pt::clock::Conversion;
use crate::pt::config::Config;
use crate::pt::scan::Position;
use crate::stream::{FatalSignal, Map, Setup, SidebandKind, Source, Switches, TaskEvent};
use crate::units::{Pid, Thread, Tid};

/// How many steps a thread takes before the next has its turn.
const QUANTUM: u32 = 2000;
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

pub fn setup(target: String) -> Setup {
    Setup {
        source: Source::Software,
        conversion: Some(Conversion::IDENTITY),
        switches: Switches::PerTask,
        // No real model, so that no decoder works around errata.
        cpu_id: "GenuineIntel,6,0,0".to_owned(),
        ..Setup::new(Config::minimal(), target)
    }
}

/// Steps `command`, which is held before its exec, until it ends or the supervisor says to stop. It runs on the
/// thread of a [`Tracer`].
pub fn run(
    command: Pid,
    request: &Request,
    batches: &Batches,
    supervisor: impl FnOnce() -> Supervisor,
) -> Result<Ending> {
    let root = Thread::leader(command);
    let mut stepper =
        Stepper { tasks: BTreeMap::from([(root.tid, Task::new(root))]), home: Home::settle(), ..Stepper::default() };
    let mut supervisor = supervisor();
    let mut published = Instant::now();
    let mut idle = Instant::now();
    let ending = loop {
        if published.elapsed() >= request.flush_period() / 2 {
            published = Instant::now();
            batches.send(stepper.cpu.publish());
            if let Some(ending) = supervisor.check() {
                break ending;
            }
        }
        stepper.schedule();
        match wait(None, stepper.stepping.is_some()) {
            Ok(Some((tid, status))) => {
                idle = Instant::now();
                stepper.handle(tid, status);
                if tid == root.tid && !libc::WIFSTOPPED(status) {
                    break supervisor.exited(status);
                }
            }
            Ok(None) if stepper.ready.is_empty() => std::thread::sleep((idle.elapsed() / 4).min(LONGEST_SLEEP)),
            Ok(None) | Err(Errno::EINTR) => {}
            Err(_) => break Ending::Detached,
        }
    };
    batches.send(stepper.cpu.publish());
    stepper.detach();
    Ok(ending)
}

#[derive(Debug)]
struct Task {
    thread: Thread,
    /// Where it is stopped; `None` while it runs.
    stopped_at: Option<Position>,
    /// The step that it has been told to take, until it is known to have taken it.
    attempt: Option<(Position, Next)>,
    /// To deliver with the next step.
    signal: i32,
    /// `None` if pinning has not been tried since its last system call, and `Some(None)` if it failed.
    pin: Option<Option<Pin>>,
}

impl Task {
    fn new(thread: Thread) -> Task {
        Task { thread, stopped_at: None, attempt: None, signal: 0, pin: None }
    }
}

#[derive(Debug, Default)]
struct Stepper {
    cpu: SoftwareCpu,
    home: Option<Home>,
    tasks: BTreeMap<Tid, Task>,
    /// Stopped threads, in the order of their turns.
    ready: VecDeque<Tid>,
    /// The thread that is executing an instruction which cannot block.
    stepping: Option<Tid>,
    steps_in_turn: u32,
    /// New threads that stopped before their parent reported them.
    early: BTreeMap<Tid, i32>,
    maps: BTreeMap<Pid, Vec<Map>>,
    /// The latest signal of each process that may turn out to be fatal, and the thread that took it.
    delivered: BTreeMap<Pid, (Thread, FatalSignal)>,
    has_execed: bool,
}

impl Stepper {
    fn schedule(&mut self) {
        if self.stepping.is_none()
            && let Some(tid) = self.ready.pop_front()
            && let Some(task) = self.tasks.get_mut(&tid)
            && let Some(position) = task.stopped_at.take()
        {
            let next = tracee::next(tid, position);
            task.attempt = Some((position, next));
            match next {
                Next::Instruction(_) => {
                    task.pin.get_or_insert_with(|| self.home?.pin(tid));
                }
                Next::SystemCall | Next::Trap => task.pin = None,
            }
            // This fails only for a thread that has been killed, whose exit comes next.
            let is_resumed = resume(tid, Resume::Step, std::mem::take(&mut task.signal)).is_ok();
            self.stepping = (is_resumed && matches!(next, Next::Instruction(_))).then_some(tid);
        }
    }

    fn handle(&mut self, tid: Tid, status: i32) {
        self.stepping.take_if(|stepping| *stepping == tid);
        let Some(thread) = self.tasks.get(&tid).map(|task| task.thread) else {
            self.early.insert(tid, status);
            return;
        };
        if !libc::WIFSTOPPED(status) {
            // The thread that took the signal is known before any has died, since it had to be given it.
            if let Some((culprit, signal)) = self.delivered.remove(&thread.pid)
                && libc::WIFSIGNALED(status)
                && libc::WTERMSIG(status) == signal.number
            {
                self.cpu.sideband(culprit, SidebandKind::Task(TaskEvent::Crashed(signal).into()));
            }
            self.exited(thread);
            return;
        }
        let signal = libc::WSTOPSIG(status);
        // ptrace fails only for a thread that has been killed since, whose exit comes next.
        let _ = match status >> 16 {
            libc::PTRACE_EVENT_EXEC => self.execed(thread),
            libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => self.forked(thread),
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => resume(tid, Resume::Listen, 0),
            event if !self.has_execed => resume(tid, Resume::Continue, if event == 0 { signal } else { 0 }),
            libc::PTRACE_EVENT_STOP => self.stopped(thread, Cause::Handler, 0),
            _ => tracee::cause(tid, signal).and_then(|cause| self.stopped(thread, cause, signal)),
        };
    }

    /// The thread is in the kernel, so a system call that it attempted has been executed.
    fn confirm_system_call(&mut self, thread: Thread) {
        if let Some((at, Next::SystemCall)) = self.tasks.get_mut(&thread.tid).and_then(|task| task.attempt.take()) {
            self.cpu.system_call(thread, at);
        }
    }

    fn stopped(&mut self, thread: Thread, cause: Cause, signal: i32) -> nix::Result<()> {
        let registers = tracee::registers(thread.tid)?;
        let Some(task) = self.tasks.get_mut(&thread.tid) else { return Ok(()) };
        task.stopped_at = Some(registers.position);
        task.signal = if cause == Cause::Signal { signal } else { 0 };
        if cause == Cause::Signal
            && let Some(fatal) = FatalSignal::new(signal, Some(ptrace::getsiginfo(nix_pid(thread.tid))?.si_code))
        {
            self.delivered.insert(thread.pid, (thread, fatal));
        }
        let attempt = task.attempt.take();
        match (attempt, cause) {
            (Some((at, Next::Instruction(insn))), Cause::Step) => {
                self.cpu.execute(thread, at, insn, registers.position)
            }
            (Some((at, Next::SystemCall)), Cause::SystemCall) => self.cpu.system_call(thread, at),
            // A SIGTRAP that the thread sent itself hides the one that reports its system call.
            (Some((at, Next::SystemCall)), Cause::Signal) if at != registers.position => {
                self.cpu.system_call(thread, at)
            }
            _ => {}
        }
        if cause == Cause::SystemCall && registers.may_have_mapped {
            self.announce_maps(thread);
        }
        let has_turn = matches!(attempt, Some((_, Next::Instruction(_)))) && self.steps_in_turn < QUANTUM;
        self.steps_in_turn = if has_turn { self.steps_in_turn + 1 } else { 0 };
        if has_turn {
            self.ready.push_front(thread.tid)
        } else {
            self.ready.push_back(thread.tid)
        }
        Ok(())
    }

    fn forked(&mut self, parent: Thread) -> nix::Result<()> {
        let tid = Tid(ptrace::getevent(nix_pid(parent.tid))? as u32);
        let child = Thread { pid: synthesize::process_of(tid).unwrap_or(Pid(tid.0)), tid };
        self.confirm_system_call(parent);
        self.cpu.sideband(parent, SidebandKind::Fork { child, parent, existing: false });
        self.tasks.insert(tid, Task::new(child));
        if let Some(status) = self.early.remove(&tid) {
            self.handle(tid, status);
        }
        resume(parent.tid, Resume::Step, 0)
    }

    /// An exec gives the calling thread the leader's id, whichever thread it was.
    fn execed(&mut self, leader: Thread) -> nix::Result<()> {
        let caller = Thread { tid: Tid(ptrace::getevent(nix_pid(leader.tid))? as u32), ..leader };
        self.confirm_system_call(caller);
        if caller != leader {
            self.exited(caller);
        }
        self.has_execed = true;
        self.tasks.insert(leader.tid, Task::new(leader));
        self.maps.remove(&leader.pid);
        self.cpu
            .sideband(leader, SidebandKind::Comm { thread: leader, name: synthesize::name_of(leader.tid), exec: true });
        self.announce_maps(leader);
        resume(leader.tid, Resume::Step, 0)
    }

    fn exited(&mut self, thread: Thread) {
        self.confirm_system_call(thread);
        self.tasks.remove(&thread.tid);
        if thread == Thread::leader(thread.pid) {
            self.maps.remove(&thread.pid);
        }
        self.cpu.sideband(thread, SidebandKind::Exit(thread));
    }

    fn announce_maps(&mut self, thread: Thread) {
        let current = synthesize::executable_maps(thread);
        let known = self.maps.insert(thread.pid, current.clone()).unwrap_or_default();
        let is_known = |map: &Map| {
            known.iter().any(|old| (old.start, old.length, old.identity) == (map.start, map.length, map.identity))
        };
        for map in current.into_iter().filter(|map| !is_known(map)) {
            self.cpu.sideband(thread, SidebandKind::Map(map.into()));
        }
    }

    /// Lets the threads that outlive the capture run on at full speed.
    fn detach(mut self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        for task in self.tasks.values_mut() {
            task.pin = None;
        }
        // Only a stopped thread can be detached. The others are interrupted, and kept until they stop.
        self.tasks.retain(|&tid, task| match task.stopped_at {
            Some(_) => resume(tid, Resume::Detach, task.signal).is_err(),
            None => logged(format_args!("ptrace INTERRUPT thread={tid}"), ptrace::interrupt(nix_pid(tid))).is_ok(),
        });
        // From here on, ptrace fails only for a thread that has exited and needs no detaching.
        for &tid in self.early.keys() {
            let _ = resume(tid, Resume::Detach, 0);
        }
        let started = Instant::now();
        while !self.tasks.is_empty() && started.elapsed() < PATIENCE {
            let Ok(change) = wait(None, false) else { return };
            let Some((tid, status)) = change else {
                std::thread::sleep(Duration::from_millis(1));
                continue;
            };
            let signal = libc::WSTOPSIG(status);
            let event = status >> 16;
            // The trap of a step in progress is still to come, and would kill a thread that had been let go.
            if event != 0 && self.tasks.contains_key(&tid) && tracee::has_pending_trap(tid) {
                let _ = resume(tid, Resume::Step, 0);
                continue;
            }
            let is_own = event == 0 && tracee::cause(tid, signal) == Ok(Cause::Signal);
            let _ = resume(tid, Resume::Detach, if is_own { signal } else { 0 });
            self.tasks.remove(&tid);
        }
    }
}
