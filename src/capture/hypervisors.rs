//! Marks the traced processes that hold a virtual machine, in a trace without the kernel.
//!
//! Such a trace has no PIP packets, so a guest's user code looks like its hypervisor's.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::Host;
use crate::stream::{Map, Record, RuntimeCode, Sideband, SidebandKind, Warning};
use crate::units::{Address, Nanos, Pid};

/// While KVM is in use, a process that runs is looked at again after this long.
const PERIOD: Nanos = Nanos(100_000_000);

#[derive(Debug, Default)]
pub struct Hypervisors {
    /// Those that have run since they were last looked at.
    running: FxHashSet<Pid>,
    /// When each process was last seen without a machine, while KVM was in use.
    without: FxHashMap<Pid, Nanos>,
    marked: FxHashSet<Pid>,
    /// When KVM was last seen out of use.
    unused_at: Nanos,
}

impl Hypervisors {
    pub fn observe(&mut self, sideband: &Sideband) {
        match sideband.kind {
            SidebandKind::Comm { thread, exec: true, .. } | SidebandKind::Fork { child: thread, .. }
                if thread.tid.0 == thread.pid.0 =>
            {
                self.marked.remove(&thread.pid);
                self.without.insert(thread.pid, sideband.time);
            }
            SidebandKind::Switch { .. } | SidebandKind::TraceStart(_) | SidebandKind::Aux(_) => {
                self.running.extend(sideband.thread.known().map(|thread| thread.pid));
            }
            _ => {}
        }
    }

    /// A round has ended, at `now`.
    pub fn update(&mut self, now: Nanos, out: &mut Vec<Record>) {
        let host = Host::this_machine();
        // When KVM has only just come into use, each process is looked at in every round.
        let was_unused = self.unused_at + PERIOD > now;
        if !host.is_kvm_in_use() {
            *self = Hypervisors { marked: std::mem::take(&mut self.marked), unused_at: now, ..Hypervisors::default() };
            return;
        }
        for pid in &std::mem::take(&mut self.running) - &self.marked {
            let without = self.without.get(&pid).copied().unwrap_or_default().max(self.unused_at);
            if !was_unused && without + PERIOD > now {
                self.running.insert(pid);
            } else if host.holds_kvm_machine(pid) {
                self.marked.insert(pid);
                let since = without + Nanos(1);
                let path = Map::VM_MARK.into();
                out.push(Record::RuntimeCode(RuntimeCode {
                    since,
                    pid,
                    start: Address(0),
                    length: 1,
                    path,
                    code: None,
                }));
                out.push(Record::Warning(Warning::holds_vm(pid)));
            } else {
                self.without.insert(pid, now);
            }
        }
    }
}
