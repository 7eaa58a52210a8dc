//! What a capture inside a guest needs beyond the side-band of any other.

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_setaffinity};

use super::guest_clock::{Reading, Readings};
use super::sys::read_tsc;
use super::vcpus::wall_clock;
use crate::host::Host;
use crate::pt::clock::Conversion;
use crate::stream::{Fact, Record, Setup, Sideband, SidebandKind, Warning};
use crate::units::{Cpu, Nanos, Thread};

const CLOCK_FIX: &str = "choose `kvm-clock` or `tsc` in /sys/devices/system/clocksource/clocksource0";

pub struct InGuest {
    conversion: Conversion,
    readings: Readings,
    apic_ids: Vec<(Cpu, u32)>,
    /// The CPU whose counter is read.
    home: Cpu,
    is_in_doubt: bool,
    has_warned: bool,
}

impl InGuest {
    /// Keeps the calling thread to one CPU, since the vCPUs' counters need not agree.
    pub fn new(setup: &Setup) -> Result<InGuest> {
        let conversion = setup.conversion.with_context(|| {
            format!(
                "this guest's clock or its time-stamp counter stands still, so its records cannot be placed in the \
                 host's trace\n  fix: {CLOCK_FIX}"
            )
        })?;
        // Such a device takes microseconds to read. A switch could be misplaced by as much.
        if let Some(source @ ("hpet" | "acpi_pm" | "pit" | "jiffies" | "refined-jiffies")) =
            Host::this_machine().clock_source().as_deref()
        {
            bail!(
                "this guest's clock is {source}, which is too coarse to place its records in the host's trace\n  fix: {CLOCK_FIX}"
            );
        }
        let apic_ids = Host::this_machine().apic_ids();
        ensure!(!apic_ids.is_empty(), "/proc/cpuinfo has no APIC ids, by which the host knows these CPUs; mount /proc");
        let home = apic_ids.iter().map(|&(cpu, _)| cpu).find(|&cpu| move_to(cpu));
        let home = home.context("cannot keep a thread to one CPU; allow `sched_setaffinity`")?;
        let readings = Readings::start(conversion);
        Ok(InGuest { conversion, readings, apic_ids, home, is_in_doubt: false, has_warned: false })
    }

    /// The side-band is complete from now on.
    pub fn begin(&self) -> Vec<Record> {
        let now = self.conversion.nanos(read_tsc()).unwrap_or_default();
        let ids = self.apic_ids.iter().map(|&(cpu, apic_id)| Fact::ApicId { cpu, apic_id });
        let facts = [Fact::Start { time_ns: now }, Fact::Counter { cpu: self.home }].into_iter().chain(ids);
        let records = facts.map(Record::Fact).chain([wall_clock(now)]).collect();
        self.visit_cpus();
        records
    }

    /// Puts the records of a pass on the counter's clock. If that cannot be done, nobody is known to run meanwhile.
    pub fn restamp(&mut self, round: &mut Vec<Record>) {
        let since = self.readings.on_counter(self.readings.latest());
        let is_steady = self.readings.add(Reading::take(self.conversion));
        for record in round.iter_mut() {
            if let Record::Sideband(Sideband { time: time @ Nanos(1..), .. }) = record {
                *time = self.readings.on_counter(*time);
            }
        }
        if !is_steady {
            round.retain(|record| {
                !matches!(record, Record::Sideband(Sideband { kind: SidebandKind::Switch { .. }, time, .. }) if *time > since)
            });
            let unknown = self.apic_ids.iter().map(|&(cpu, _)| Sideband::end_of_switches(cpu, Thread::UNKNOWN, since));
            let warning = (!std::mem::replace(&mut self.has_warned, true)).then(Warning::clock_stepped);
            round.splice(..0, unknown.map(Record::Sideband).chain(warning.map(Record::Warning)));
        }
        if std::mem::replace(&mut self.is_in_doubt, !is_steady) && is_steady {
            self.visit_cpus();
        }
    }

    /// A switch on each CPU says which thread runs there. One that we may not run on is known only from its next.
    fn visit_cpus(&self) {
        let visit = || {
            let reached = self.apic_ids.iter().filter(|&&(cpu, _)| move_to(cpu));
            reached.for_each(|_| std::thread::sleep(std::time::Duration::from_micros(100)));
        };
        std::thread::scope(|scope| drop(scope.spawn(visit)));
    }
}

/// False if the calling thread may not run on `cpu`.
fn move_to(cpu: Cpu) -> bool {
    let mut only = CpuSet::new();
    only.set(cpu.0 as usize).is_ok() && sched_setaffinity(nix::unistd::Pid::from_raw(0), &only).is_ok()
}
