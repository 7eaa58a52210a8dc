//! Applies a guest's side-band to the schedule of the thread that runs its vCPU.

use super::Sequencer;
use super::schedule::{OpenGuestTimeslice, Schedule};
use crate::stacks::{Change, StreamEvent};
use crate::stream::{Sideband, SidebandKind};
use crate::units::{Cpu, Nanos, Pid, Thread};

impl Sequencer<'_> {
    pub(super) fn apply_to_vcpu(&mut self, sideband: &Sideband) {
        let &Sideband { cpu: Some(cpu), time, thread, .. } = sideband else { return };
        match sideband.kind {
            SidebandKind::Comm { .. } | SidebandKind::Fork { existing: false, .. } => {
                self.split_guest_timeslice(cpu, time)
            }
            SidebandKind::Switch { out: true, other, .. } => self.switch_in_guest(cpu, other, time),
            SidebandKind::Switch { out: false, .. } => {
                if self.vcpus.running(cpu) != Some(thread) {
                    self.switch_in_guest(cpu, None, time);
                    self.switch_in_guest(cpu, Some(thread), time);
                }
                self.change_vcpu(cpu, |timeslice| timeslice.settled = timeslice.settled.min(time));
            }
            // Switches may be among the records that were lost, at any time since the last one.
            SidebandKind::Lost { .. } => self.change_vcpu(cpu, |timeslice| timeslice.running = None),
            _ => {}
        }
    }

    /// Begins a new timeslice on each vCPU that runs a thread whose code has changed.
    pub(super) fn renew_guest_epochs(&mut self, has_changed: impl Fn(Pid) -> bool, time: Nanos) {
        let is_affected = |cpu: &Cpu| self.vcpus.running(*cpu).is_some_and(|thread| has_changed(thread.pid));
        for cpu in self.vcpus.all.keys().copied().filter(is_affected).collect::<Vec<_>>() {
            self.split_guest_timeslice(cpu, time);
        }
    }

    fn switch_in_guest(&mut self, cpu: Cpu, next: Option<Thread>, time: Nanos) {
        if let Some(thread) = next {
            self.end_time_away(thread, time);
            self.outlet.event(self.outlet.setup.tsc(time), StreamEvent::Change(thread, Change::Scheduled));
        }
        let timeslice = OpenGuestTimeslice {
            running: next.map(|thread| (thread, self.processes.epochs(thread))),
            start: time,
            settled: if next.is_some() { Nanos::NEVER } else { time },
            before: self.vcpus.running(cpu),
        };
        self.begin_guest_timeslice(cpu, timeslice);
    }

    fn split_guest_timeslice(&mut self, cpu: Cpu, time: Nanos) {
        let Some(thread) = self.vcpus.running(cpu) else { return };
        let OpenGuestTimeslice { settled, before, .. } = self.vcpus.all[&cpu].timeslice;
        let running = Some((thread, self.processes.epochs(thread)));
        let before = before.filter(|_| settled > time);
        self.begin_guest_timeslice(
            cpu,
            OpenGuestTimeslice { running, start: time, settled: settled.max(time), before },
        );
    }

    fn begin_guest_timeslice(&mut self, cpu: Cpu, timeslice: OpenGuestTimeslice) {
        let Some(vcpu) = self.vcpus.all.get_mut(&cpu) else { return };
        vcpu.timeslice = timeslice.clone();
        if let Some((runner, schedule)) = self.schedule_of(cpu) {
            schedule.push_guest_timeslice(runner, timeslice);
        }
    }

    /// Changes the present timeslice, with the earlier parts of a switch that has yet to settle.
    fn change_vcpu(&mut self, cpu: Cpu, change: impl Fn(&mut OpenGuestTimeslice)) {
        let Some(vcpu) = self.vcpus.all.get_mut(&cpu) else { return };
        change(&mut vcpu.timeslice);
        if let Some((runner, schedule)) = self.schedule_of(cpu) {
            schedule.latest_guest_timeslices(runner).for_each(change);
        }
    }

    /// The host's thread that runs the guest's `cpu`, and the schedule of the ring on which it last ran.
    fn schedule_of(&mut self, cpu: Cpu) -> Option<(Thread, &mut Schedule)> {
        let runner = self.vcpus.all.get(&cpu)?.runner?;
        Some((runner, &mut self.rings.get_mut(self.last_rings.get(&runner.tid)?)?.schedule))
    }
}
