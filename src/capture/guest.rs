//! What a capture inside a guest needs beyond the side-band of any other.

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_setaffinity};

use super::sys::read_tsc;
use super::vcpus::wall_clock;
use crate::host::Host;
use crate::pt::clock::Conversion;
use crate::stream::{Fact, Record, Setup};
use crate::units::Cpu;

/// The host can place a record in its trace only by the time-stamp counter.
pub fn require_clock(setup: &Setup) -> Result<Conversion> {
    setup.conversion.context(
        "this guest's perf clock does not follow the time-stamp counter, so its records cannot be placed in the \
         host's trace\n  fix: boot the guest with `no-kvmclock`, and with `tsc=reliable` if `dmesg` calls the TSC unstable",
    )
}

/// The side-band is complete from now on. A switch on each CPU then says which thread runs there.
pub fn begin(setup: &Setup) -> Result<Vec<Record>> {
    let now = require_clock(setup)?.nanos(read_tsc()).unwrap_or_default();
    let mut records = vec![Record::Fact(Fact::Start { time_ns: now }), wall_clock(now)];
    let apic_ids = Host::this_machine().apic_ids();
    ensure!(!apic_ids.is_empty(), "/proc/cpuinfo has no APIC ids, by which the host knows these CPUs; mount /proc");
    records.extend(apic_ids.iter().map(|&(cpu, apic_id)| Record::Fact(Fact::ApicId { cpu, apic_id })));
    std::thread::scope(|scope| {
        scope.spawn(|| apic_ids.iter().for_each(|&(cpu, _)| visit(cpu)));
    });
    Ok(records)
}

/// A CPU that we may not run on is known only from its own next switch.
fn visit(cpu: Cpu) {
    let mut only = CpuSet::new();
    if only.set(cpu.0 as usize).is_ok() && sched_setaffinity(nix::unistd::Pid::from_raw(0), &only).is_ok() {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
}
