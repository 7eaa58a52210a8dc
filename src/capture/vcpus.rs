//! Asks KVM for its virtual CPUs, so that a guest's side-band can later be matched with the trace.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{synthesize, sys};
use crate::host::Host;
use crate::stream::{Fact, GuestCounter, Record, Vcpu};
use crate::units::{Nanos, Pid, Tid};

/// A guest takes longer than this to boot, and its counter's offset stays the same after that.
const PERIOD: Nanos = Nanos(1_000_000_000);

#[derive(Debug, Default)]
pub struct VcpuWatch {
    debugfs: Option<OwnedFd>,
    due: Nanos,
    /// By hypervisor and APIC id.
    known: BTreeMap<(Pid, u32), Vcpu>,
}

/// `now` is the time on perf's clock.
pub fn wall_clock(now: Nanos) -> Record {
    let wall_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into();
    Record::Fact(Fact::WallClock { time_ns: now, wall_ns })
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
        self.debugfs = self.debugfs.take().or_else(|| sys::mount_privately(c"debugfs").ok());
        let Some(debugfs) = &self.debugfs else { return };
        let machines = entries(format!("/proc/self/fd/{}/kvm", debugfs.as_raw_fd()));
        let found: BTreeMap<(Pid, u32), Vcpu> =
            machines.flat_map(|machine| vcpus(&machine)).map(|vcpu| ((vcpu.hypervisor, vcpu.apic_id), vcpu)).collect();
        let new = found.iter().filter(|&(key, vcpu)| self.known.get(key) != Some(vcpu));
        out.extend(new.map(|(_, &vcpu)| Record::Fact(Fact::Vcpu(vcpu))));
        if found != self.known {
            out.push(wall_clock(clock()));
        }
        self.known = found;
    }
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    directory.as_ref().read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// KVM names a machine's directory `TID-FD`, after the thread that has made it.
fn vcpus(machine: &Path) -> Vec<Vcpu> {
    let maker = machine.file_name().and_then(|name| name.to_str()?.split_once('-')?.0.parse().ok());
    let hypervisor = maker.and_then(|tid| synthesize::process_of(Tid(tid)));
    entries(machine).filter_map(|directory| vcpu(&directory, hypervisor)).collect()
}

/// The files of the ratio are there only if the processor can scale the counter.
fn vcpu(directory: &Path, hypervisor: Option<Pid>) -> Option<Vcpu> {
    fn number<T: std::str::FromStr>(path: PathBuf) -> Option<T> {
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }
    let apic_id = directory.file_name()?.to_str()?.strip_prefix("vcpu")?.parse().ok()?;
    let tid = number(directory.join("pid")).filter(|&tid| tid != 0).map(Tid);
    let counter = GuestCounter {
        tsc_offset: number(directory.join("tsc-offset"))?,
        tsc_ratio: number(directory.join("tsc-scaling-ratio")).unwrap_or(1),
        tsc_ratio_bits: number(directory.join("tsc-scaling-ratio-frac-bits")).unwrap_or(0),
    };
    Some(Vcpu { hypervisor: tid.and_then(synthesize::process_of).or(hypervisor)?, apic_id, tid, counter })
}
