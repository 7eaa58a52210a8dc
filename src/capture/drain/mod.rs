//! Copies out of the rings, and keeps the events running. It never waits for a decoder.
//!
//! This file is the loop, which decides when to make a pass over the rings. `rounds` makes the passes.

mod cpu;
mod detached;
mod events;
mod hotplug;
mod rounds;
#[cfg(test)]
mod tests;
mod totals;
mod trackers;

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::events::{CpuEvents, PerfEvents};
use super::supervise::{Ending, Supervisor};
use super::vmx::VmxWatch;
use super::{Batches, Request, Scope, synthesize};
use crate::stream::{Record, Setup};
use crate::units::Nanos;
use cpu::CpuDrain;
use hotplug::Hotplug;
use rounds::{Drain, End};
use totals::children_user_time;
use trackers::{Trackers, wait};

/// Side-band records wake nobody until their ring is a quarter full, yet code has to be opened before it vanishes.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// The same after a full ring. A thread that comes back to the CPU sooner than this may find its event off.
const CLOSE_WATCH_SLEEP: Duration = Duration::from_millis(2);

/// Traces until the supervisor says to stop or the targets are gone. `supervisor` is called once tracing is on.
/// `first` gives the records of the threads, mappings and kernel code that exist already.
pub fn run(
    events: PerfEvents,
    setup: Setup,
    request: &Request,
    first: impl FnOnce() -> Result<Vec<Record>>,
    batches: &Batches,
    supervisor: impl FnOnce() -> Supervisor,
) -> Result<Ending> {
    let vmx = VmxWatch::start();
    // Tracking starts before /proc is read and the kernel copied, so that nothing falls between the two.
    for tracker in events.cpus.iter().flat_map(|cpu| cpu.trackers.iter().chain(&cpu.kernel_trackers)) {
        tracker.enable().context("cannot enable the side-band events")?;
    }
    batches.send(first()?);
    // A launched command's events go on at its exec.
    if request.scope != Scope::Command {
        for (_, trace) in events.cpus.iter().flat_map(|cpu| &cpu.traces) {
            trace.enable().context("cannot enable tracing")?;
        }
        // These go on last and are read first, so they never count more than the PT events should.
        for clock in &events.clocks {
            clock.enable().context("cannot enable the target's clock")?;
        }
    }

    let mut cpus = Vec::new();
    let mut trackers = Vec::new();
    for CpuEvents { cpu, rings, traces, trackers: of_target, kernel_trackers } in events.cpus {
        cpus.push(CpuDrain::new(cpu, rings, traces));
        trackers.push(Trackers::new(cpu, of_target, kernel_trackers));
    }
    let mut drain = Drain::new(setup, cpus, vmx);
    let mut hotplug = Hotplug::new(events.opener, drain.now());
    let earlier_user_time = children_user_time();
    let mut supervisor = supervisor();
    let flush_period = request.flush_period();
    let mut last_flush = Instant::now();
    let ending = loop {
        let longest_sleep = if drain.needs_close_watch() { CLOSE_WATCH_SLEEP } else { LONGEST_SLEEP };
        let timeout = if drain.has_unread_rings() { Duration::ZERO } else { flush_period.min(longest_sleep) };
        wait(&mut trackers, timeout);
        let targets_are_gone = match &request.ends_with[..] {
            [] => trackers.iter().all(|cpu| cpu.to_poll().is_none()),
            processes => processes.iter().all(|&pid| synthesize::has_exited(pid)),
        };
        if let Some(ending) = supervisor.poll(targets_are_gone) {
            break ending;
        }
        if supervisor.control.toggle().swap(false, Ordering::Relaxed) {
            batches.send(drain.toggle());
        }
        if supervisor.control.snapshot().swap(false, Ordering::Relaxed) && request.snapshot {
            batches.send(drain.snapshot());
        }
        if last_flush.elapsed() >= flush_period && !request.snapshot {
            last_flush = Instant::now();
            drain.flush();
        }
        batches.send(drain.round());
        drain.reenable();
        hotplug.look(&mut trackers, &mut drain);
    };
    let on_cpu = events.clocks.iter().try_fold(Nanos(0), |sum, clock| Some(sum + clock.time_running().ok()?));
    let has_exited = request.scope == Scope::Command && matches!(ending, Ending::Exited(_));
    let program = request.command.first().filter(|_| has_exited).and_then(|program| Path::new(program).file_name());
    let command = program.map(|name| (name.as_encoded_bytes(), children_user_time() - earlier_user_time));
    batches.send(drain.finish(End { on_cpu, command }));
    Ok(ending)
}
