//! What each side-band record does to the rings' schedules and to the kernel's text.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::Sequencer;
use super::ring::RingSequencer;
use crate::pipeline::processes::Effect;
use crate::stacks::{Change, StreamEvent, Wait};
use crate::stream::{Gap, Ring, Sideband, SidebandKind, Switches, TaskEvent, Vm, Whose};
use crate::units::{Address, Nanos, Pid, Thread, Tid, Tsc};

const IDLE: Tid = Tid(0);

impl Sequencer<'_> {
    pub(super) fn apply(&mut self, sideband: Sideband) {
        if self.apply_to_processes(&sideband).is_break() {
            return;
        }
        let time = sideband.time;
        let kernel_pid = sideband.thread.pid.vm().map_or(Pid(0), Vm::kernel_pid);
        let whose = kernel_pid.kernel();
        match sideband.kind {
            SidebandKind::Poke { address, old, new } if old.is_empty() => {
                let code = self.trampolines.entry(whose).or_default().code(kernel_pid, address, new, time);
                let _ = self.apply_to_processes(&Sideband::mapping(&code, time));
            }
            SidebandKind::Poke { address, old, new } => self.patch(whose, address, &old, &new, time),
            SidebandKind::KernelSymbol { address, length, is_bpf: false, is_gone, name } => {
                let trampolines = self.trampolines.entry(whose).or_default();
                match is_gone {
                    true => trampolines.remove_page(address.plus(length.into())),
                    false => trampolines.add_page(address.plus(length.into()), &name),
                }
            }
            _ => self.apply_to_schedule(&sideband),
        }
    }

    /// Breaks for the EXIT record of a thread that is still traced, since that must stay on its ring's schedule.
    fn apply_to_processes(&mut self, sideband: &Sideband) -> ControlFlow<()> {
        let mut effects = Vec::new();
        self.processes.apply(sideband, &mut effects);
        self.announce_objects();
        let time = self.outlet.setup.tsc(sideband.time);
        for effect in effects {
            match effect {
                Effect::Changed(thread, Change::Exited) => {
                    self.waits.forget(thread);
                    self.last_rings.remove(&thread.tid);
                    // Without a clock this would overtake the thread's trace.
                    if self.outlet.setup.sideband_clock().is_some() {
                        self.outlet.event(time, StreamEvent::Change(thread, Change::Exited));
                    }
                }
                Effect::Changed(thread, change) => self.outlet.event(time, StreamEvent::Change(thread, change)),
                Effect::NewEpoch(process) => self.renew_epochs(|pid| pid == process, sideband.time),
                Effect::NewKernelEpoch(whose) => self.renew_epochs(|pid| pid.kernel() == whose, sideband.time),
                Effect::MadeWritable(map) => self.uncompared.push((sideband.time, *map)),
                Effect::Compared(pid, start) => {
                    self.uncompared.retain(|(_, map)| (map.thread.pid, map.file_start()) != (pid, start.0))
                }
                // Events on whole CPUs go on tracing it.
                Effect::Detached(_) if self.outlet.setup.switches == Switches::CpuWide => return ControlFlow::Break(()),
                Effect::Detached(_) if sideband.thread.pid.vm().is_some() => return ControlFlow::Break(()),
                Effect::Detached(name) => {
                    self.outlet.gap(time, Gap::descendants_of_detached(&name).during(Some(sideband.time), None))
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn apply_to_schedule(&mut self, sideband: &Sideband) {
        let setup = self.outlet.setup;
        let time = sideband.time;
        self.waits.observe(sideband, setup, &self.processes);
        if let SidebandKind::Task(event) = &sideband.kind
            && let TaskEvent::Crashed(signal) = **event
        {
            self.outlet.event(setup.tsc(time), StreamEvent::Change(sideband.thread, Change::Crashed(signal)));
        }
        if sideband.thread.pid.vm().is_some() {
            return self.apply_to_vcpu(sideband);
        }
        let Some(ring) = setup.ring_of(sideband) else { return };
        match sideband.kind {
            SidebandKind::Comm { thread, exec: true, .. } => self.split_timeslice(ring, thread, time),
            SidebandKind::Comm { exec: false, .. } => self.split_timeslice(ring, sideband.thread, time),
            SidebandKind::Fork { parent, existing: false, .. } => self.split_timeslice(ring, parent, time),
            // It runs on in the kernel, until a switch record says otherwise.
            SidebandKind::Exit(_) if setup.traces_kernel && setup.switches == Switches::CpuWide => {}
            SidebandKind::Exit(_) => self.switch(ring, None, time),
            // In the kernel, the time between the two records of a switch belongs to neither thread alone.
            SidebandKind::Switch { out: true, other, .. } => {
                self.switch(ring, other.filter(|_| !setup.traces_kernel), time)
            }
            SidebandKind::Switch { out: false, .. } => self.switch(ring, Some(sideband.thread), time),
            SidebandKind::TraceStart(thread) => {
                self.switch(ring, Some(thread), time);
                let ring = self.rings.entry(ring).or_insert_with(|| RingSequencer::new(ring, &self.outlet));
                ring.start_tracing(time, &self.outlet);
            }
            _ => {}
        }
    }

    fn patch(&mut self, whose: Whose, address: Address, old: &[u8], new: &[u8], time: Nanos) {
        let time = self.outlet.setup.tsc(time);
        let kernel = self.processes.kernel(whose).snapshot();
        let patches = Arc::make_mut(&mut self.outlet.patches);
        if let Some((object, offset)) = kernel.poke(patches, address, Tsc::order(time), old, new) {
            self.outlet.event(time, StreamEvent::Patched(object, offset));
        }
    }

    /// Begins a new timeslice for every running thread whose code has changed.
    fn renew_epochs(&mut self, has_changed: impl Fn(Pid) -> bool, time: Nanos) {
        self.renew_guest_epochs(&has_changed, time);
        for ring in self.rings.values_mut() {
            if let Some(thread) = ring.schedule.running()
                && has_changed(thread.pid)
            {
                ring.schedule.enter(thread, self.processes.epochs(thread), self.vcpus.enter(thread), time);
            }
        }
    }

    fn switch(&mut self, ring: Ring, next: Option<Thread>, time: Nanos) {
        let setup = self.outlet.setup;
        // Neither the idle task nor one that has been reaped runs user code.
        let can_run =
            |thread: &Thread| setup.traces_kernel || !setup.per_cpu || (thread.known().is_some() && thread.tid != IDLE);
        let Some(thread) = next.filter(can_run) else { return self.ring(ring).schedule.leave(time) };
        if self.ring(ring).schedule.running() == Some(thread) {
            return;
        }
        self.end_time_away(thread, time);
        self.begin_timeslice(ring, thread, time);
        if self.last_rings.insert(thread.tid, ring).is_some_and(|last| last != ring) {
            self.ring(ring).schedule.note_move();
        }
    }

    fn begin_timeslice(&mut self, ring: Ring, thread: Thread, time: Nanos) {
        let (epochs, in_guest) = (self.processes.epochs(thread), self.vcpus.enter(thread));
        self.ring(ring).schedule.enter(thread, epochs, in_guest, time);
    }

    pub(super) fn end_time_away(&mut self, thread: Thread, time: Nanos) {
        let setup = self.outlet.setup;
        if let Some(wait) = self.waits.end(thread, time, setup) {
            self.outlet.event(setup.tsc(time), StreamEvent::Change(thread, Change::WasOffCpu(wait)));
        }
    }

    /// The stream ends at `time`, and each thread that is away has waited until then.
    pub(super) fn end_times_away(&mut self, time: Nanos, change: fn(Wait) -> Change) {
        let setup = self.outlet.setup;
        for thread in self.waits.threads() {
            if let Some(wait) = self.waits.end(thread, time, setup) {
                self.outlet.event(setup.tsc(time), StreamEvent::Change(thread, change(wait)));
            }
        }
    }

    /// Ends the timeslice of `thread`'s process on `ring` and begins another.
    /// That ends the run, so a change falls between two runs.
    fn split_timeslice(&mut self, ring: Ring, thread: Thread, time: Nanos) {
        if self.ring(ring).schedule.running().is_some_and(|running| running.pid == thread.pid) {
            self.begin_timeslice(ring, thread, time);
        }
    }
}
