//! Copies out of the rings, and keeps the events running. It never waits for a decoder.

mod cpu;

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::events::PerfEvents;
use super::supervise::{Ending, Supervisor};
use super::sys::{PerfEvent, read_tsc};
use super::vmx::VmxWatch;
use super::{Batches, Request, Scope};
use crate::stream::{Aux, Cause, Coverage, Gap, Record, Setup, SidebandKind};
use crate::units::{Nanos, Tsc};
use cpu::{CpuDrain, wait};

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
