//! Asks KVM for its virtual CPUs, so that a guest's side-band can later be matched with the trace.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use super::synthesize;
use crate::host::Host;
use crate::privilege::{KernelDirectories, read_kernel_directories};
use crate::stream::{Fact, GuestCounter, Record, Vcpu};
use crate::units::{Nanos, Pid, Tid};

/// A guest takes longer than this to boot, and its counter's offset stays the same after that.
const PERIOD: Nanos = Nanos(1_000_000_000);

#[derive(Debug, Default)]
pub struct VcpuWatch {
    due: Nanos,
    /// By hypervisor and APIC id.
    known: BTreeMap<(Pid, u32), Vcpu>,
}

/// `now` is the time on perf's clock.
pub fn wall_clock(now: Nanos) -> Record {
    let wall_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into();
    Record::Fact(Fact::WallClock { time_ns: now, wall_ns })
}

/// The facts of the virtual CPUs that there are now. `clock` reads perf's clock.
pub fn present_vcpus(clock: impl Fn() -> Nanos) -> Vec<Record> {
    let mut facts = Vec::new();
    VcpuWatch::default().update(clock, true, &mut facts);
    facts
}

impl VcpuWatch {
    /// Adds what is new. `clock` reads perf's clock.
    pub fn update(&mut self, clock: impl Fn() -> Nanos, is_last: bool, out: &mut Vec<Record>) {
        if clock() < self.due && !is_last {
            return;
        }
        self.due = clock() + PERIOD;
        if !Host::this_machine().is_kvm_in_use() {
            return;
        }
        let Ok(directories) = read_kernel_directories(KernelDirectories::Vcpus) else { return };
        let vcpus = directories.iter().filter_map(|(directory, files)| vcpu(directory, files));
        let found: BTreeMap<(Pid, u32), Vcpu> = vcpus.map(|vcpu| ((vcpu.hypervisor, vcpu.apic_id), vcpu)).collect();
        let new = found.iter().filter(|&(key, vcpu)| self.known.get(key) != Some(vcpu));
        out.extend(new.map(|(_, &vcpu)| Record::Fact(Fact::Vcpu(vcpu))));
        if found != self.known {
            out.push(wall_clock(clock()));
        }
        self.known = found;
    }
}

/// KVM names a machine's directory `TID-FD`, after the thread that has made it.
fn maker_of(machine: &Path) -> Option<Tid> {
    machine.file_name()?.to_str()?.split_once('-')?.0.parse().ok().map(Tid)
}

/// `files` are those of `directory`. The files of the ratio are there only if the processor can scale the counter.
fn vcpu(directory: &Path, files: &BTreeMap<String, String>) -> Option<Vcpu> {
    fn number<T: std::str::FromStr>(text: Option<&String>) -> Option<T> {
        text?.trim().parse().ok()
    }
    let apic_id = directory.file_name()?.to_str()?.strip_prefix("vcpu")?.parse().ok()?;
    let tid = number(files.get("pid")).filter(|&tid| tid != 0).map(Tid);
    let counter = GuestCounter {
        tsc_offset: number(files.get("tsc-offset"))?,
        tsc_ratio: number(files.get("tsc-scaling-ratio")).unwrap_or(1),
        tsc_ratio_bits: number(files.get("tsc-scaling-ratio-frac-bits")).unwrap_or(0),
    };
    let hypervisor = tid.into_iter().chain(maker_of(directory.parent()?)).find_map(synthesize::process_of)?;
    Some(Vcpu { hypervisor, apic_id, tid, counter })
}
