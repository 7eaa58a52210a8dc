//! Copies out of the rings, and keeps the events running. It never waits for a decoder.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::events::{CpuEvents, PerfEvents};
use super::ring::Published;
use super::supervise::{Ending, Supervisor};
use super::sys::{PerfEvent, read_tsc};
use super::vmx::VmxWatch;
use super::{Batches, Request, Scope};
use crate::stream::{Aux, Cause, Chunk, Coverage, Gap, Joint, Record, Ring, Setup, Sideband, SidebandKind, wire};
use crate::units::{Nanos, Thread, Tid, TraceOffset, Tsc};

/// Side-band records wake nobody until their ring is a quarter full, yet code has to be opened before it vanishes.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// A routine pass leaves the other rings for the next once it has this much trace, so that a burst needs little memory.
const PASS_SIZE: usize = 8 << 20;

/// Traces until the supervisor, which is made once tracing is on, says to stop or the targets are gone.
/// `first` gives the records of how things stand.
pub fn run(
    events: PerfEvents,
    setup: Setup,
    request: &Request,
    first: impl FnOnce() -> Result<Vec<Record>>,
    batches: &Batches,
    supervisor: impl FnOnce() -> Supervisor,
) -> Result<Ending> {
    let (cpus, vmx): (Vec<CpuDrain>, _) = (events.cpus.into_iter().map(CpuDrain::new).collect(), VmxWatch::start());

    // Tracking starts before /proc is read and the kernel copied, so that nothing falls between the two.
    let mut trackers = cpus.iter().flat_map(|cpu| cpu.events.trackers.iter().chain(&cpu.events.watchers));
    trackers.try_for_each(PerfEvent::enable).context("cannot enable the side-band events")?;
    batches.send(first()?);
    if request.scope != Scope::Command {
        cpus.iter().flat_map(CpuDrain::traces).try_for_each(PerfEvent::enable).context("cannot enable tracing")?;
    }

    let mut drain = Drain { cpus, coverage: Coverage::new(setup.clone()), setup, vmx, unread: 0 };
    let mut supervisor = supervisor();
    let (period, mut flushed) = (request.flush_period(), Instant::now());
    let ending = loop {
        let is_deserted =
            wait(&mut drain.cpus, if drain.unread == 0 { period.min(LONGEST_SLEEP) } else { Duration::ZERO });
        if let Some(ending) = supervisor.poll(is_deserted) {
            break ending;
        }
        if supervisor.control.toggle().swap(false, Ordering::Relaxed) {
            batches.send(drain.toggle());
        }
        if supervisor.control.snapshot().swap(false, Ordering::Relaxed) && request.snapshot {
            batches.send(drain.snapshot());
        }
        if flushed.elapsed() >= period && !request.snapshot {
            flushed = Instant::now();
            drain.cpus.iter().for_each(CpuDrain::flush);
        }

        batches.send(drain.pass(Pass::Routine));
        if !drain.coverage.is_stopped {
            drain.cpus.iter_mut().for_each(CpuDrain::revive);
        }
    };
    // Disabling publishes the rest.
    drain.traces().for_each(|trace| _ = trace.disable());
    batches.send(drain.pass(Pass::Last));
    Ok(ending)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Routine,
    Toggle,

    Snapshot,
    Last,
}

struct Drain {
    setup: Setup,
    cpus: Vec<CpuDrain>,
    coverage: Coverage,
    vmx: Option<VmxWatch>,
    /// How many rings the last pass left for the next. They come first among the taps.
    unread: usize,
}

impl Drain {
    fn traces(&self) -> impl Iterator<Item = &PerfEvent> {
        self.cpus.iter().flat_map(CpuDrain::traces)
    }

    /// Stops tracing, or lets it go on.
    fn toggle(&mut self) -> Vec<Record> {
        if !self.coverage.is_stopped {
            self.traces().for_each(|trace| _ = trace.disable());
        }
        let batch = self.pass(Pass::Toggle);
        self.coverage.is_stopped ^= true;
        if !self.coverage.is_stopped {
            self.traces().for_each(|trace| _ = trace.enable());
        }
        batch
    }

    /// Rings that overwrite themselves can be read only while tracing is off.
    fn snapshot(&mut self) -> Vec<Record> {
        let (conversion, start) = (self.setup.conversion, read_tsc());
        self.traces().for_each(|trace| _ = trace.disable());
        let mut batch = self.pass(Pass::Snapshot);
        if !self.coverage.is_stopped {
            self.traces().for_each(|trace| _ = trace.enable());
        }
        let [start, end] = [start, read_tsc()].map(|time| conversion.and_then(|conversion| conversion.nanos(time)));
        let gap = Gap::new(
            Cause::Stopped,
            "tracing was stopped to take a snapshot",
            "a smaller --aux-size makes the stop shorter",
        );
        batch.insert(0, Record::Gap(gap.during(start, end)));
        batch
    }

    /// Reads the trace first, so that the side-band which concerns it is in this round at the latest.
    fn pass(&mut self, pass: Pass) -> Vec<Record> {
        let (Drain { setup, cpus, coverage, vmx, unread }, is_last) = (self, pass == Pass::Last);
        let newest = coverage.newest().max(Nanos(1));
        let nanos = |time: Tsc| setup.conversion.and_then(|conversion| conversion.nanos(time)).unwrap_or(newest);
        let now = nanos(read_tsc());
        let take = |cpu: &mut CpuDrain| match (setup.is_snapshot, pass) {
            (false, _) => cpu.take_chunk(),
            (true, Pass::Routine | Pass::Toggle) => None,
            (true, _) => cpu.events.rings.take_snapshot().map(|published| cpu.chunk(published)),
        };
        let (mut batch, mut sidebands, mut size, mut read) = (Vec::new(), Vec::new(), 0, 0);
        while read < cpus.len() && (size < PASS_SIZE || pass != Pass::Routine) {
            let chunk = take(&mut cpus[read]);
            (size, read) = (size + chunk.as_ref().map_or(0, |chunk| chunk.bytes.len()), read + 1);
            batch.extend(chunk.map(Record::Trace));
        }
        cpus.rotate_left(read);
        *unread = cpus.len() - read;
        for cpu in cpus {
            cpu.take_records(&mut sidebands, now);
            // The kernel flags no stop that was asked for, nor a loss that no record follows.
            if coverage.is_stopped && !cpu.events.traces.is_empty() {
                let offset = cpu.events.rings.trace_tail();
                sidebands.push(cpu.sideband(now, SidebandKind::Aux(Aux { offset, size: 0, flags: Aux::PARTIAL })));
            }
            if is_last && cpu.may_have_lost {
                sidebands.push(cpu.sideband(now, SidebandKind::Lost { records: 1 }));
            }
        }
        vmx.iter().for_each(|vmx| vmx.update(&mut coverage.vmx_spans, nanos));
        sidebands.iter().for_each(|sideband| coverage.observe(sideband));
        batch.extend(sidebands.into_iter().map(Record::Sideband).chain(coverage.advance(now)));
        if is_last {
            coverage.finish();
        }
        batch.extend(coverage.gaps.drain(..).map(Record::Gap).chain([Record::Round]));
        batch
    }
}

/// Sleeps until a ring wants draining. True if every traced thread has exited.
fn wait(cpus: &mut [CpuDrain], timeout: Duration) -> bool {
    let mut watched: Vec<&mut CpuDrain> =
        cpus.iter_mut().filter(|cpu| cpu.watched < cpu.events.trackers.len()).collect();
    let mut fds: Vec<PollFd<'_>> =
        watched.iter().map(|cpu| PollFd::new(cpu.events.trackers[cpu.watched].as_fd(), PollFlags::POLLIN)).collect();
    // Being interrupted only makes the next pass come sooner.
    let _ = poll(&mut fds, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO));
    let hung_up: Vec<bool> =
        fds.iter().map(|fd| fd.revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))).collect();
    for (cpu, hung_up) in watched.iter_mut().zip(hung_up) {
        cpu.watched += usize::from(hung_up);
    }
    cpus.iter().all(|cpu| cpu.watched == cpu.events.trackers.len())
}

/// A station and the state of its draining.
struct CpuDrain {
    events: CpuEvents,
    /// Which tracker is polled. Any will do while its thread, or one that inherited it, lives.
    watched: usize,
    running: Option<Tid>,
    /// For how many more passes to enable the trace. A full ring disables it, possibly after we have enabled it.
    revivals: u8,
    /// Where the ring was seen full, until a record says so too.
    full_at: Option<TraceOffset>,
    /// Whether the ring of records was full when it last held any.
    may_have_lost: bool,
}

impl CpuDrain {
    fn new(events: CpuEvents) -> CpuDrain {
        CpuDrain { events, watched: 0, running: None, revivals: 0, full_at: None, may_have_lost: false }
    }

    fn sideband(&self, time: Nanos, kind: SidebandKind) -> Sideband {
        Sideband { time, cpu: Some(self.events.cpu), thread: Thread::UNKNOWN, kind }
    }

    fn traces(&self) -> impl Iterator<Item = &PerfEvent> {
        self.events.traces.iter().map(|(_, trace)| trace)
    }

    /// Of several threads' events, only that of the one on the CPU has anything unpublished.
    fn flush(&self) {
        let traces = &self.events.traces;
        if let Some((_, trace)) = traces.iter().find(|(thread, _)| traces.len() == 1 || *thread == self.running) {
            // It fails only for a thread that has exited, which published everything.
            let _ = trace.flush();
        }
    }

    fn revive(&mut self) {
        if self.revivals > 0 {
            self.revivals -= 1;
            self.traces().for_each(|trace| _ = trace.enable());
        }
    }

    fn take_chunk(&mut self) -> Option<Chunk> {
        let published = self.events.rings.take_trace()?;
        self.full_at = published.full_at;
        // With many threads it costs too much to do this on the off chance.
        if self.full_at.is_some() || self.events.traces.len() == 1 {
            self.revivals = 2;
        }
        Some(self.chunk(published))
    }

    fn chunk(&self, Published { offset, bytes, .. }: Published) -> Chunk {
        Chunk { ring: Ring::Cpu(self.events.cpu), offset, reference: Some(read_tsc()), bytes, joint: Joint::Continues }
    }

    fn take_records(&mut self, sidebands: &mut Vec<Sideband>, now: Nanos) {
        let bytes = self.events.rings.take_records();
        if !bytes.is_empty() {
            self.may_have_lost = self.events.rings.is_filled_by(bytes.len());
        }
        for mut sideband in wire::decode_ring(&bytes) {
            match &mut sideband.kind {
                SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_) => {
                    self.running = Some(sideband.thread.tid)
                }
                SidebandKind::Switch { out: true, .. } => self.running = None,
                SidebandKind::Aux(aux) => {
                    if self.full_at.take_if(|full_at| *full_at == aux.end()).is_some() {
                        aux.flags |= Aux::TRUNCATED;
                    }
                    if aux.has(Aux::TRUNCATED) {
                        self.revivals = 2;
                    }
                }
                _ => {}
            }
            sidebands.push(sideband);
        }
        // The record for that range went out in an earlier pass, or was lost.
        if let Some(offset) = self.full_at.take() {
            sidebands.push(self.sideband(now, SidebandKind::Aux(Aux { offset, size: 0, flags: Aux::TRUNCATED })));
        }
    }
}
