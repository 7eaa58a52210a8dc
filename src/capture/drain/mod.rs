//! Copies out of the rings, and keeps the events running. It never waits for a decoder.
//!
//! This file is the loop, which decides when to make a pass over the rings. `rounds` makes the passes.

mod cpu;
mod events;
mod rounds;
#[cfg(test)]
mod tests;

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::events::{CpuEvents, PerfEvents};
use super::supervise::{Ending, Supervisor};
use super::sys::PerfEvent;
use super::vmx::VmxWatch;
use super::{Batches, Request, Scope};
use crate::stream::{Record, Setup};
use cpu::CpuDrain;
use rounds::Drain;

/// Side-band records wake nobody until their ring is a quarter full, yet code has to be opened before it vanishes.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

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
    }

    let mut cpus = Vec::new();
    let mut trackers = Vec::new();
    for CpuEvents { cpu, rings, traces, trackers: of_threads, kernel_trackers } in events.cpus {
        cpus.push(CpuDrain::new(cpu, rings, traces));
        trackers.push(Trackers { of_threads, polled: 0, _of_kernel: kernel_trackers });
    }
    let mut drain = Drain::new(setup, cpus, vmx);
    let mut supervisor = supervisor();
    let flush_period = request.flush_period();
    let mut last_flush = Instant::now();
    let ending = loop {
        let timeout = if drain.has_unread_rings() { Duration::ZERO } else { flush_period.min(LONGEST_SLEEP) };
        wait(&mut trackers, timeout);
        let targets_are_gone = trackers.iter().all(|cpu| cpu.to_poll().is_none());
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
    };
    batches.send(drain.finish());
    Ok(ending)
}

/// The side-band events of one CPU. They share its rings, so polling one of them waits for both rings.
struct Trackers {
    of_threads: Vec<PerfEvent>,
    /// The index of the one to poll. Those before it have hung up: their threads and all descendants have exited.
    polled: usize,
    /// Held only to keep them open.
    _of_kernel: Vec<PerfEvent>,
}

impl Trackers {
    fn to_poll(&self) -> Option<&PerfEvent> {
        self.of_threads.get(self.polled)
    }
}

/// Sleeps until a ring wants draining, a tracker hangs up, or the time is up.
fn wait(trackers: &mut [Trackers], timeout: Duration) {
    let polled = trackers.iter().filter_map(Trackers::to_poll);
    let mut fds: Vec<PollFd<'_>> = polled.map(|event| PollFd::new(event.as_fd(), PollFlags::POLLIN)).collect();
    // Being interrupted only makes the next pass come sooner.
    let _ = poll(&mut fds, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO));
    let hung_up: Vec<bool> =
        fds.iter().map(|fd| fd.revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))).collect();
    for (cpu, has_hung_up) in trackers.iter_mut().filter(|cpu| cpu.to_poll().is_some()).zip(hung_up) {
        cpu.polled += usize::from(has_hung_up);
    }
}
