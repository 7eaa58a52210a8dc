//! Passes over all rings. Each gives one round of records, with the gaps and warnings that it found.

use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;

use super::cpu::CpuDrain;
use super::detached::Detached;
use super::events::{Failure, Ioctls, Request, TraceEvents};
use super::flushes::{Flushes, WhileIdle};
use super::retained::{PassTime, Retained, Retention};
use super::totals::KernelTotals;
use crate::capture::pool::Pool;
use crate::capture::synthesize::is_kernel_thread;
use crate::capture::sys::{PerfEvent, read_tsc};
use crate::capture::vmx::VmxWatch;
use crate::gaps::{Coverage, Depth, Off};
use crate::stream::{Cause, Gap, Record, Ring, Setup, Sideband, SidebandKind, Switches, TraceMode, Warning};
use crate::units::{Cpu, Nanos, Tsc};

/// A routine pass leaves the other rings for the next once it has this much trace, so that a burst needs little memory.
const PASS_SIZE: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Routine,
    BeforeEnable,
    /// The events were being disabled from this time on.
    AfterDisable(Nanos),
    Snapshot,
    /// The events were being disabled for good from this time on.
    Last(Nanos),
}

/// What is known when tracing ends, for the last checks.
#[derive(Default)]
pub struct End<'a> {
    /// For how long the traced threads have been on any CPU, if the target is threads and the kernel says.
    pub on_cpu: Option<Nanos>,
    /// The name and the user time of the command, if that is the target and it has exited.
    pub command: Option<(&'a [u8], Nanos)>,
}

pub struct Drain<E> {
    setup: Setup,
    cpus: Vec<CpuDrain<E>>,
    coverage: Coverage,
    vmx: Option<VmxWatch>,
    flushes: Flushes,
    detached: Detached,
    /// The length of the gaps so far in which an event was off.
    reported: Nanos,
    /// When the events of threads that have left their CPUs may next be enabled.
    next_sweep: Instant,
    /// How many AUX rings the last pass left unread. They come first in `cpus`.
    unread: usize,
    /// Whether the user has stopped tracing.
    is_stopped: bool,
    /// The failures that have had their warning.
    warned_of: Vec<Failure>,
    pool: Pool,
    /// Trace that was read between two passes.
    read_early: Vec<Record>,
    /// When the capture began, if it did so with tracing off and that has lasted; and whether that is a gap.
    off_since: Option<(Nanos, bool)>,
    /// Since when tracing has been on without a stop.
    traced_since: Nanos,
    /// That of the latest pass, until [`Drain::retained`] takes it.
    pass_time: Option<PassTime>,
    /// `None` unless trace is left in the rings.
    retention: Option<Retention>,
}

impl<E: Ioctls> Drain<E> {
    /// The events are on, or will go on at the exec.
    pub fn new(setup: Setup, cpus: Vec<CpuDrain<E>>, vmx: Option<VmxWatch>) -> Drain<E> {
        let mut coverage = Coverage::new(setup.clone());
        if setup.mode == TraceMode::Audited {
            coverage = coverage.audited(Depth::Everything, setup.nanos(read_tsc()));
        }
        let while_idle = if setup.traces_kernel || vmx.is_some() { WhileIdle::Something } else { WhileIdle::Nothing };
        // Only the events of whole CPUs see kernel threads.
        let is_kernel_thread = if setup.switches == Switches::CpuWide { is_kernel_thread } else { |_| false };
        Drain {
            flushes: Flushes::new(while_idle, is_kernel_thread),
            setup,
            cpus,
            coverage,
            vmx,
            detached: Detached::default(),
            reported: Nanos(0),
            next_sweep: Instant::now(),
            unread: 0,
            is_stopped: false,
            warned_of: Vec::new(),
            pool: Pool::default(),
            read_early: Vec::new(),
            off_since: None,
            traced_since: Nanos(0),
            pass_time: None,
            retention: None,
        }
    }

    pub fn with_pool(self, pool: Pool) -> Drain<E> {
        Drain { pool, ..self }
    }

    /// The events are in fact off, and go on now. The first CPUs can write more than the queue holds before the last
    /// has answered, so `send` gets rounds meanwhile.
    pub fn start(&mut self, mut send: impl FnMut(Vec<Record>, &mut Self)) -> nix::Result<()> {
        self.coverage.note_first_enable(Nanos::NEVER);
        // A pass changes the order of the CPUs.
        for id in Vec::from_iter(self.cpus.iter().map(|cpu| cpu.id)) {
            for cpu in self.cpus.iter_mut().filter(|cpu| cpu.id == id) {
                cpu.events.switch(Request::Enable);
                cpu.events.failures.iter().try_for_each(|failure| Err(failure.errno))?;
            }
            if self.can_read_early() && self.is_any_ring_filling() {
                send(self.round(), self);
            }
        }
        self.coverage.note_first_enable(self.now());
        Ok(())
    }

    /// The events are in fact off, and stay so until the first toggle. If the user has asked for that, it is a gap.
    pub fn start_off(&mut self, is_gap: bool) {
        self.is_stopped = true;
        self.off_since = Some((self.now(), is_gap));
        self.traced_since = Nanos::NEVER;
    }

    /// The gap before the first enable, if this is that. The traced threads have run for `on_cpu` by now.
    pub fn end_first_pause(&mut self, on_cpu: Option<Nanos>) -> Vec<Record> {
        let Some((since, is_gap)) = self.off_since.take() else { return Vec::new() };
        self.coverage.note_first_enable(self.now());
        // Whole CPUs have no clock of their own, and their time counts only from here.
        let on_cpu = on_cpu.filter(|_| self.setup.switches == Switches::PerTask);
        self.reported += on_cpu.unwrap_or_default();
        let gap = Gap { duration_ns: on_cpu, ..Gap::started_paused().during(Some(since), Some(self.now())) };
        on_cpu.map(Record::TargetTime).into_iter().chain([Record::Gap(gap)]).filter(|_| is_gap).collect()
    }

    /// From now on, the latest trace of each ring stays there.
    pub fn retain(&mut self) {
        let now = self.now();
        self.cpus.iter_mut().for_each(|cpu| cpu.retain(now));
        self.retention = Some(Retention::new());
    }

    /// Whether the trace is only retained, and the rounds have none.
    pub fn is_only_retaining(&self) -> bool {
        self.retention.as_ref().is_some_and(|retention| !retention.is_streamed)
    }

    /// Whether all trace is copied as it comes.
    pub fn is_streaming(&self) -> bool {
        self.setup.mode != TraceMode::Snapshots && !self.is_only_retaining()
    }

    pub fn is_snapshot(&self) -> bool {
        self.setup.mode == TraceMode::Snapshots
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn has_failed_switch(&self) -> bool {
        self.cpus.iter().any(|cpu| cpu.events.has_failed())
    }

    pub fn now(&self) -> Nanos {
        self.clock()(read_tsc())
    }

    pub fn needs_close_watch(&self) -> bool {
        self.cpus.iter().any(CpuDrain::needs_close_watch)
    }

    pub fn note_offline(&mut self, cpu: Cpu) {
        self.coverage.note_offline(Ring::Cpu(cpu), self.now());
    }

    /// `cpu` is online and has no events. If it was offline, it came back after `since`.
    pub fn note_online(&mut self, cpu: Cpu, since: Nanos) {
        self.coverage.note_online(Ring::Cpu(cpu), since, self.now());
    }

    pub fn add_cpu(&mut self, mut cpu: CpuDrain<E>) {
        if self.retention.is_some() {
            cpu.retain(self.now());
        }
        self.cpus.push(cpu);
    }

    /// Makes `event`, which is disabled, the one that traces the whole of `cpu`.
    pub fn replace_event(&mut self, id: Cpu, event: Option<E>) {
        if let Some(cpu) = self.cpus.iter_mut().find(|cpu| cpu.id == id) {
            cpu.events = TraceEvents::new(Vec::from_iter(event.map(|event| (None, event))));
            cpu.events.switch(if self.is_stopped { Request::Disable } else { Request::Enable });
        }
    }

    pub fn is_any_ring_filling(&self) -> bool {
        self.cpus.iter().any(CpuDrain::is_filling)
    }

    pub fn has_unread_rings(&self) -> bool {
        self.unread != 0
    }

    pub fn end_flush_period(&mut self) {
        self.cpus.iter_mut().for_each(CpuDrain::read_records);
        let mut cpus = Vec::from_iter(self.cpus.iter_mut().map(|cpu| (cpu.id, cpu.is_busy(), &mut cpu.flushing)));
        self.flushes.end_period(&mut cpus, Instant::now());
    }

    /// The events that are due to be flushed.
    pub fn take_flushes(&mut self) -> Vec<(Cpu, Arc<E>)> {
        self.cpus.iter_mut().filter_map(|cpu| Some((cpu.id, cpu.take_flush()?))).collect()
    }

    pub fn note_failed_flush(&mut self, id: Cpu, errno: Errno) {
        if let Some(cpu) = self.cpus.iter_mut().find(|cpu| cpu.id == id) {
            cpu.events.failures.push(Failure { request: Request::Flush, errno });
        }
    }

    pub fn round(&mut self) -> Vec<Record> {
        self.pass(Pass::Routine)
    }

    /// Enables the events that a full ring may have disabled.
    pub fn reenable(&mut self) {
        if self.is_stopped {
            return;
        }
        self.call_each_cpu(CpuDrain::reenable);
        // With many threads and CPUs this is slow, so it gets at most a quarter of the time.
        let start = Instant::now();
        if start >= self.next_sweep {
            self.call_each_cpu(CpuDrain::reenable_switched_out);
            self.next_sweep = start + 4 * start.elapsed();
        }
        self.note_rings_that_are_off();
    }

    /// Stops tracing, or lets it go on.
    pub fn toggle(&mut self) -> Vec<Record> {
        let now = self.now();
        if !self.is_stopped {
            self.coverage.note_disabling(now);
            self.switch(Request::Disable);
        }
        let batch = self.pass(if self.is_stopped { Pass::BeforeEnable } else { Pass::AfterDisable(now) });
        self.is_stopped = !self.is_stopped;
        self.traced_since = Nanos::NEVER;
        if !self.is_stopped {
            self.switch(Request::Enable);
            self.traced_since = self.now();
            self.coverage.note_enabled(self.traced_since);
        }
        self.note_rings_that_are_off();
        batch
    }

    /// Rings that overwrite themselves can be read only while tracing is off.
    pub fn snapshot(&mut self) -> Vec<Record> {
        let start = self.nanos(read_tsc());
        self.switch(Request::Disable);
        let mut batch = self.pass(Pass::Snapshot);
        let was_off = self.cpus.iter().any(|cpu| cpu.events.is_any_off());
        if !self.is_stopped {
            self.switch(Request::Enable);
        }
        if was_off {
            batch.insert(0, Record::Gap(Gap::stopped_for_snapshot().during(start, self.nanos(read_tsc()))));
        }
        self.note_rings_that_are_off();
        batch
    }

    /// Ends tracing. Disabling the events publishes the rest of their trace.
    pub fn finish(&mut self, end: End<'_>) -> Vec<Record> {
        let now = self.now();
        self.coverage.note_disabling(now);
        self.switch(Request::Disable);
        let mut batch = self.end_first_pause(end.on_cpu);
        batch.extend(self.pass(Pass::Last(now)));
        let last_checks = self.last_checks(end);
        if !last_checks.is_empty() {
            batch.extend(last_checks);
            batch.push(Record::Round);
        }
        batch
    }

    /// Finds what the rings have no record of at all.
    fn last_checks(&self, End { on_cpu, command }: End<'_>) -> Vec<Record> {
        if let Some((name, user_time)) = command
            && !self.coverage.has_started()
            && !self.is_stopped
        {
            // The command lost its events at its own exec, so all of its time that no gap has yet is untraced.
            let unseen = user_time - self.reported;
            let count = u64::from(!self.detached.has_reported);
            let gap = Gap { duration_ns: Some(unseen), count, ..Gap::detached(name) };
            return vec![Record::TargetTime(unseen), Record::Gap(gap)];
        }
        let traced = self.cpus.iter().try_fold(Nanos(0), |sum, cpu| Some(sum + cpu.events.time_on()?));
        let is_audited = self.setup.mode == TraceMode::Audited && !self.is_only_retaining();
        let Some((on_cpu, traced)) = on_cpu.zip(traced).filter(|_| is_audited) else { return Vec::new() };
        let command_user_time = command.map_or(Nanos(0), |(_, user_time)| user_time);
        KernelTotals { on_cpu, traced, command_user_time }.unreported(self.reported)
    }

    fn switch(&mut self, request: Request) {
        self.call_each_cpu(|cpu| {
            cpu.events.switch(request);
            true
        });
    }

    /// `call` says whether it has waited for its CPU. To wait for each of some hundreds takes longer than a ring takes
    /// to fill, so those that are filling are read in between.
    fn call_each_cpu(&mut self, mut call: impl FnMut(&mut CpuDrain<E>) -> bool) {
        let can_read = self.can_read_early();
        for index in 0..self.cpus.len() {
            if call(&mut self.cpus[index]) && can_read {
                for cpu in self.cpus.iter_mut().filter(|cpu| cpu.is_filling()) {
                    self.read_early.extend(cpu.take_chunk(Some(&mut self.pool)).map(Record::Trace));
                    cpu.read_records();
                }
            }
        }
    }

    fn can_read_early(&self) -> bool {
        self.is_streaming() && self.retention.is_none()
    }

    fn nanos(&self, time: Tsc) -> Option<Nanos> {
        self.setup.conversion?.nanos(time)
    }

    /// Without a conversion, the time of the newest record has to do. It is never zero, which means "before tracing".
    fn clock(&self) -> impl Fn(Tsc) -> Nanos + use<E> {
        let conversion = self.setup.conversion;
        let newest = self.coverage.newest().max(Nanos(1));
        move |time| conversion.and_then(|conversion| conversion.nanos(time)).unwrap_or(newest)
    }

    /// Tells the coverage which rings are off from now on, and why.
    fn note_rings_that_are_off(&mut self) {
        let now = self.clock()(read_tsc());
        for cpu in &self.cpus {
            let off = match cpu.events.stuck_off() {
                Some((errno, thread)) => Some(Off::EnableFailed { errno, thread, since: now }),
                None if self.is_stopped && cpu.events.is_any_off() => Some(Off::ByUser),
                None => None,
            };
            self.coverage.set_off(cpu.ring(), off);
        }
    }

    /// Reads the trace first, so that the side-band which concerns it is in this round at the latest.
    fn pass(&mut self, pass: Pass) -> Vec<Record> {
        // An enable that succeeds here ends its gap in this pass, and a disable publishes trace for it.
        for cpu in &mut self.cpus {
            cpu.events.retry();
        }
        let clock = self.clock();
        let now = clock(read_tsc());
        let mut batch =
            if self.setup.mode == TraceMode::Snapshots { self.take_snapshots(pass) } else { self.take_chunks(pass) };
        let sidebands = self.take_sidebands(pass, now);
        let disabled = if let Pass::AfterDisable(time) | Pass::Last(time) = pass { Some(time) } else { None };
        let (traced_since, has_stopped) = (self.traced_since, disabled.is_some());
        self.pass_time = Some(PassTime { now: disabled.unwrap_or(now), traced_since, has_stopped });
        let is_unaudited = self.is_only_retaining();
        for cpu in &mut self.cpus {
            if std::mem::take(&mut cpu.was_full) && is_unaudited {
                batch.push(Record::Gap(Gap::buffer_full().on(Some(cpu.id)).during(Some(now), None)));
            }
        }
        if is_unaudited {
            // The audit could not see the bytes that it asks for.
            self.coverage.drop_audit();
        }

        if let Some(vmx) = &self.vmx {
            vmx.update(&mut self.coverage.vmx_spans, clock);
        }
        for sideband in &sidebands {
            self.coverage.observe(sideband);
            if let SidebandKind::Exit(thread) = sideband.kind {
                self.flushes.note_exit(thread.tid);
            }
        }
        for record in &batch {
            if let Record::Trace(chunk) = record {
                self.coverage.observe_trace(chunk, chunk.bytes.len() as u64);
            }
        }
        if self.setup.switches == Switches::PerTask {
            self.detached.observe(&sidebands, now);
        }
        batch.extend(sidebands.into_iter().map(Record::Sideband));
        self.detached.report(now, matches!(pass, Pass::Last(_)), &mut batch);
        batch.extend(self.coverage.advance(now));
        self.note_rings_that_are_off();
        if let Pass::Last(disabled) = pass {
            self.coverage.finish();
            self.coverage.end_audit(Some(disabled));
            batch.extend(self.unpublished_tails(now).map(Record::Gap));
        }
        batch.extend(self.coverage.gaps.drain(..).map(Record::Gap));
        batch.extend(self.coverage.take_audit_gaps().map(Record::Gap));
        for record in &batch {
            if let Record::Gap(Gap { cause, duration_ns: Some(duration), .. }) = record
                && !matches!(cause, Cause::Vmx | Cause::LostRecords)
            {
                self.reported += *duration;
            }
        }
        self.warn_of_failures(&mut batch);
        batch.push(Record::Round);
        batch
    }

    fn take_chunks(&mut self, pass: Pass) -> Vec<Record> {
        let mut chunks = std::mem::take(&mut self.read_early);
        let mut size = 0;
        let mut rings_read = 0;
        let is_copied = self.is_streaming();
        while rings_read < self.cpus.len() && (size < PASS_SIZE || pass != Pass::Routine) {
            if let Some(chunk) = self.cpus[rings_read].take_chunk(Some(&mut self.pool).filter(|_| is_copied)) {
                size += chunk.bytes.len();
                chunks.push(Record::Trace(chunk));
            }
            rings_read += 1;
        }
        self.cpus.rotate_left(rings_read);
        self.unread = self.cpus.len() - rings_read;
        chunks
    }

    fn take_snapshots(&self, pass: Pass) -> Vec<Record> {
        if !matches!(pass, Pass::Snapshot | Pass::Last(_)) {
            return Vec::new();
        }
        let take = |cpu: &CpuDrain<E>| match cpu.events.stuck_on() {
            // The ring is being written and its head is stale, so a copy would mix old and new trace.
            Some(errno) => Some(Record::Gap(Gap::snapshot_not_taken(errno).on(Some(cpu.id)))),
            None => cpu.take_snapshot().map(Record::Trace),
        };
        self.cpus.iter().filter_map(take).collect()
    }

    fn take_sidebands(&mut self, pass: Pass, now: Nanos) -> Vec<Sideband> {
        let mut sidebands = Vec::new();
        for cpu in &mut self.cpus {
            cpu.take_records(&mut sidebands, now);
            // The kernel writes no record for an event that is off. Ours keeps calls from being timed across the gap.
            if self.coverage.is_off(cpu.ring()) {
                sidebands.push(cpu.pause_record(now));
            }
            // The kernel reports lost records only together with the next record, and there will be none.
            if matches!(pass, Pass::Last(_)) && cpu.may_have_lost_records {
                sidebands.push(cpu.sideband(now, SidebandKind::Lost { records: 1 }));
            }
        }
        sidebands
    }

    /// The trace that is left in the rings at the end, where the target still runs and its event is still on.
    fn unpublished_tails(&self, now: Nanos) -> impl Iterator<Item = Gap> {
        self.cpus.iter().filter(|_| self.setup.mode != TraceMode::Snapshots).filter_map(move |cpu| {
            let errno = cpu.events.stuck_on()?;
            let since = self.coverage.unpublished_since(cpu.ring())?;
            Some(Gap::tail_not_published(errno).on(Some(cpu.id)).during(Some(since), Some(now)))
        })
    }

    /// Warns once of each kind of failure, however many events and passes it affects.
    fn warn_of_failures(&mut self, batch: &mut Vec<Record>) {
        for cpu in &mut self.cpus {
            for failure in cpu.events.failures.drain(..) {
                if self.warned_of.contains(&failure) {
                    continue;
                }
                self.warned_of.push(failure);
                let verb = match failure.request {
                    Request::Enable | Request::Reenable => "enable",
                    Request::Disable | Request::Halt => "disable",
                    Request::Flush => "flush",
                };
                batch.push(Record::Warning(Warning::ioctl_failed(verb, cpu.id, failure.errno)));
            }
        }
    }
}

impl Drain<PerfEvent> {
    /// `None` unless trace is retained, and there has been a pass since the last call.
    pub fn retained(&mut self) -> Option<Retained<'_>> {
        let Drain { cpus, retention, setup, pass_time, .. } = self;
        Some(Retained { time: pass_time.take()?, cpus, retention: retention.as_mut()?, setup })
    }
}
