//! Copies out of the rings, and keeps the events running. It never waits for a decoder.
//!
//! This file is the loop, which decides when to make a pass over the rings. `rounds` makes the passes.

mod compilers;
mod cpu;
mod descendants;
mod detached;
mod events;
mod flusher;
mod flushes;
mod hotplug;
mod outbox;
mod retained;
mod retainer;
mod rounds;
#[cfg(test)]
mod tests;
mod totals;
mod trackers;
mod window;

use std::cell::LazyCell;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use compilers::Compilers;
use cpu::CpuDrain;
use crossbeam::channel::Receiver;
use descendants::Descendants;
use flusher::Flusher;
use hotplug::Hotplug;
use outbox::{Outbox, RETAINING_PERIOD};
pub use retained::{CutStage, PassTime, Retained, Wanted};
pub use retainer::{Retainer, Target};
use rounds::{Drain, End};
use totals::children_user_time;
use trackers::{Trackers, wait};

use super::control::{Command, Commands, Control};
use super::events::{CpuEvents, PerfEvents};
use super::files::MappedFiles;
use super::guest::InGuest;
use super::pool::Pool;
use super::probes::{GateThread, Launched};
use super::request::{Keep, Request};
use super::supervise::{Ending, Supervisor};
use super::sys::PerfEvent;
use super::vmx::VmxWatch;
use super::{Batches, Scope, batches, priority, synthesize, target_files};
use crate::host::Host;
use crate::stream::{Fact, Record, Setup, Sideband, SidebandKind, TaskEvent};
use crate::units::{Cpu, Nanos, Pid, Thread};

/// Side-band records wake nobody until their ring is a quarter full, yet code has to be opened before it vanishes.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// The same while code is being generated, or an event waits to be enabled again after its ring was full.
const CLOSE_WATCH_SLEEP: Duration = Duration::from_millis(2);

/// In bytes a second. Rings that retain their trace are looked at often enough for a core that writes this fast.
const FASTEST_RING: f64 = 1e9;

/// What a capture is made of, apart from its events.
pub struct Job<'a> {
    pub setup: Setup,
    pub request: &'a Request,
    pub child: Option<Pid>,
    pub control: &'a Control,
    pub batches: &'a Batches,
    pub retainer: Option<Box<dyn Retainer>>,
    /// If the kernel is being copied meanwhile, this ends once that is done.
    pub kernel_copying: Option<Receiver<()>>,
}

/// Traces until the supervisor says to stop or the targets are gone. `supervisor` is called once tracing is on, or sooner if the first CPUs have much trace by then.
/// `first` gives the records of the threads, mappings and kernel code that exist already.
pub fn run(
    mut events: PerfEvents,
    job: Job<'_>,
    first: impl FnOnce() -> Result<Vec<Record>>,
    supervisor: impl FnOnce() -> Supervisor,
) -> Result<Ending> {
    let Job { ref setup, request, child, control, batches, mut retainer, kernel_copying } = job;
    let vmx = VmxWatch::start();
    let mut commands = control.listen().context("cannot make a pipe")?;
    let is_copied = request.keep == Keep::Everything;
    let pool_size = if is_copied { (events.aux_size * events.cpus.len() / 4).min(batches::MAX_WAITING) } else { 0 };
    let pool = Pool::touched(pool_size);
    let in_guest = (request.keep == Keep::GuestSideband).then(|| InGuest::new(setup)).transpose()?;
    // Tracking starts before /proc is read and the kernel copied, so that nothing falls between the two.
    for tracker in events.cpus.iter().flat_map(|cpu| cpu.trackers.iter().chain(&cpu.kernel_trackers)) {
        tracker.enable().context("cannot enable the side-band events")?;
    }
    let mut first = first()?;
    first.extend(in_guest.iter().flat_map(InGuest::begin));
    let launched = || child.map(|pid| Launched { pid, is_set_id: target_files::is_program_set_id(request) });
    let gate_events = std::mem::take(&mut events.gate_events);
    let gate = events.gate.take().map(|gate| GateThread::start(gate, gate_events, launched(), control));
    let awaits_enable = retainer.is_some() && request.scope != Scope::Command && !request.is_paused;
    if let Some(retainer) = &mut retainer {
        let (ring_owners, files) = (ring_owners(&events)?, MappedFiles::new(request.roots.clone()));
        let scope = request.scope.clone();
        retainer.start(Target { scope, child: launched(), ring_owners, files, first: &first, awaits_enable })?;
    }
    batches.send(first);
    let starts_off = request.is_paused || awaits_enable;
    let isolated = Host::this_machine().isolated_cpus();
    let mut cpus = Vec::new();
    let mut trackers = Vec::new();
    for CpuEvents { cpu, rings, traces, trackers: of_target, kernel_trackers, .. } in events.cpus {
        cpus.push_mut(CpuDrain::new(cpu, rings, traces)).flushing.is_isolated = isolated.contains(&cpu);
        trackers.push(Trackers::new(cpu, of_target, kernel_trackers));
    }
    let mut drain = Drain::new(setup.clone(), cpus, vmx).with_pool(pool);
    if retainer.is_some() {
        drain.retain();
    }
    if starts_off {
        drain.start_off(request.is_paused);
    }
    let mut outbox = Outbox::new(batches, in_guest, gate, retainer);
    let mut supervisor = LazyCell::new(supervisor);
    priority::raise();
    // A launched command's events go on at its exec.
    if request.scope != Scope::Command {
        if !starts_off {
            let send = |round, drain: &mut Drain<PerfEvent>| {
                // Nobody takes a round until then.
                LazyCell::force(&supervisor);
                outbox.send(round, drain);
            };
            drain.start(send).context("cannot enable tracing")?;
        }
        // These go on last and are read first, so they never count more than the PT events should.
        for clock in &events.clocks {
            clock.enable().context("cannot enable the target's clock")?;
        }
    }
    let flusher = Flusher::start();
    let mut hotplug = Hotplug::new(events.opener, events.cpu_inodes, drain.now());
    let earlier_user_time = children_user_time();
    LazyCell::force(&supervisor);
    let flush_period = request.flush_period();
    let mut last_flush = Instant::now();
    let is_command = request.scope == Scope::Command;
    let mut descendants = Descendants::default();
    let mut compilers = Compilers::default();
    let mut ended = None;
    let ending = loop {
        let needs_close_watch = drain.needs_close_watch() || outbox.needs_pass_soon();
        if drain.is_only_retaining() && !needs_close_watch {
            doze(&drain, &mut trackers, &commands, events.aux_size);
        } else {
            let is_urgent = needs_close_watch || compilers.are_busy(Instant::now());
            let longest_sleep = if is_urgent { CLOSE_WATCH_SLEEP } else { LONGEST_SLEEP };
            let timeout = if drain.has_unread_rings() { Duration::ZERO } else { flush_period.min(longest_sleep) };
            wait(&mut trackers, commands.as_fd(), timeout);
        }
        let targets_are_gone = match &request.ends_with[..] {
            [] => trackers.iter().all(|cpu| cpu.to_poll().is_none()),
            processes => processes.iter().all(|&pid| synthesize::has_exited(pid)),
        };
        ended = ended.or_else(|| Some((supervisor.poll(targets_are_gone)?, Instant::now())));
        if let Some((ending, time)) = ended {
            // The record of a crash is written at the end, and must have the time of the crash.
            let may_go_on = is_command && matches!(ending, Ending::Exited(_)) && ending.fatal_signal().is_none();
            if !may_go_on || targets_are_gone || !supervisor.waits_for_descendants(time) {
                break ending;
            }
        }
        if control.toggle().swap(false, Ordering::Relaxed) {
            control.post(if drain.is_stopped() { Command::Enable } else { Command::Disable });
        }
        if control.snapshot().swap(false, Ordering::Relaxed) {
            control.post(Command::Snapshot);
        }
        for (command, reply) in commands.take() {
            // Whoever has only posted it does not listen.
            let _ = reply.send(obey(command, &mut drain, &mut outbox, &events.clocks));
        }
        if last_flush.elapsed() >= flush_period && drain.is_streaming() {
            last_flush = Instant::now();
            drain.end_flush_period();
        }
        let round = drain.round();
        if is_command {
            descendants.observe(&round);
        }
        // Some process of a whole machine is always forking.
        if !matches!(request.scope, Scope::Cpus(_)) {
            compilers.observe(&round, Instant::now());
        }
        outbox.send(round, &mut drain);
        flusher.serve(&mut drain);
        drain.reenable();
        hotplug.look(&mut trackers, &mut drain);
    };
    let has_exited = is_command && matches!(ending, Ending::Exited(_));
    drop(commands);
    let on_cpu = time_on_cpu(&events.clocks);
    let program = request.command.first().filter(|_| has_exited).and_then(|program| Path::new(program).file_name());
    let command = program.map(|name| (name.as_encoded_bytes(), children_user_time() - earlier_user_time));
    let crash = child.zip(ending.fatal_signal()).map(|(pid, signal)| {
        let kind = SidebandKind::Task(TaskEvent::Crashed(signal).into());
        Record::Sideband(Sideband { time: drain.now(), cpu: None, thread: Thread::leader(pid), kind })
    });
    let stopped = drain.now();
    let end = [Record::Fact(Fact::End { time_ns: stopped })];
    let mut last: Vec<Record> = crash.into_iter().chain(drain.finish(End { on_cpu, command })).chain(end).collect();
    descendants.observe(&last);
    let outlived = has_exited.then(|| descendants.gap()).flatten();
    let has_descendants = outlived.is_some();
    last.extend(outlived.map(|gap| Record::Gap(gap.during(Some(stopped), None))));
    outbox.send(last, &mut drain);
    // The copy can have any patch up to its own end, and each has to be undone in it.
    let is_copying =
        |copying: &Receiver<()>| copying.recv_timeout(LONGEST_SLEEP).is_err_and(|error| error.is_timeout());
    while let Some(copying) = &kernel_copying {
        let is_last = !is_copying(copying);
        let mut patches = drain.round();
        patches.retain(|record| matches!(record, Record::Sideband(Sideband { kind: SidebandKind::Poke { .. }, .. })));
        batches.send(patches);
        if is_last {
            break;
        }
    }
    outbox.finish(control, has_descendants);
    match control.failure() {
        Some(message) => bail!(message),
        None => Ok(ending),
    }
}

/// The wait while trace is only retained. With many busy rings, a pass or even a poll for each
/// watermark would cost too much. So after the first, it only looks at the heads until one needs a pass.
fn doze(drain: &Drain<PerfEvent>, trackers: &mut [Trackers], commands: &Commands, aux_size: usize) {
    let deadline = Instant::now() + RETAINING_PERIOD;
    wait(trackers, commands.as_fd(), RETAINING_PERIOD);
    // An eighth is kept, an eighth may be unpublished, and a quarter may have come. That leaves a half.
    let nap = Duration::from_secs_f64(aux_size as f64 / 2.0 / FASTEST_RING);
    while nap >= CLOSE_WATCH_SLEEP
        && !drain.is_any_ring_filling()
        && commands.is_empty()
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        std::thread::sleep(nap.min(left));
    }
}

fn ring_owners(events: &PerfEvents) -> Result<Vec<(Cpu, PerfEvent)>> {
    let traced = events.cpus.iter().filter_map(|cpu| Some((cpu.cpu, &cpu.traces.first()?.1)));
    let owners = traced.map(|(cpu, owner)| Ok((cpu, owner.try_clone()?))).collect::<std::io::Result<_>>();
    owners.context("cannot get the descriptors that probes need; raise `ulimit -n`")
}

/// False if `command` cannot be carried out.
fn obey(command: Command, drain: &mut Drain<PerfEvent>, outbox: &mut Outbox<'_>, clocks: &[PerfEvent]) -> bool {
    let round = match command {
        Command::Enable if outbox.is_disarmed => return false,
        Command::Enable if drain.is_stopped() => {
            let mut round = drain.end_first_pause(time_on_cpu(clocks));
            round.extend(drain.toggle());
            round
        }
        Command::Disable | Command::Disarm if !drain.is_stopped() => drain.toggle(),
        Command::Snapshot if drain.is_snapshot() => drain.snapshot(),
        Command::Snapshot => return false,
        Command::Enable | Command::Disable | Command::Disarm | Command::Ping => Vec::new(),
    };
    outbox.send(round, drain);
    match command {
        Command::Snapshot => outbox.wait_until_taken(),
        Command::Disarm => outbox.disarm(),
        _ => {}
    }
    !drain.has_failed_switch()
}

/// For how long the traced threads have run, if the target is threads and the kernel says.
fn time_on_cpu(clocks: &[PerfEvent]) -> Option<Nanos> {
    clocks.iter().try_fold(Nanos(0), |sum, clock| Some(sum + clock.time_running().ok()?))
}
