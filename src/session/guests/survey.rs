//! What a first pass over the host's recording and over a guest's finds, to match the two by.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::pipeline::SidebandOrder;
use crate::pt::clock::Conversion;
use crate::recording::Reader;
use crate::stream::{Cause, Cpus, Fact, Record, Setup, Sideband, SidebandKind, TraceMode, Vcpu};
use crate::units::{Cpu, Nanos, Pid, Tid};

/// So many of the vCPUs' switches are enough to hold a guest's records to.
const MAX_SWITCHES: usize = 1 << 20;
/// KVM's limit.
const MAX_VCPUS: usize = 4096;

/// How far the clock on the wall is ahead of perf's, in nanoseconds.
fn wall_lead(time: Nanos, wall: Nanos) -> i128 {
    i128::from(wall.0) - i128::from(time.0)
}

#[derive(Debug)]
pub struct HostSurvey {
    pub clock: Option<Conversion>,
    /// From its first record to its last.
    pub time: Range<Nanos>,
    pub wall_lead: Option<i128>,
    /// For each hypervisor, the states of its vCPUs, the latest last. A reboot changes them.
    pub machines: BTreeMap<Pid, Vec<Vec<Vcpu>>>,
    /// The processes that were traced as they ran.
    pub have_run: FxHashSet<Pid>,
    /// In order, when each vCPU's thread is known to have been off the CPUs.
    pub absences: FxHashMap<Tid, Vec<Range<Nanos>>>,
}

impl HostSurvey {
    pub fn take(reader: Reader) -> HostSurvey {
        HostSurvey::of(&reader.setup.clone(), reader.records_without_trace())
    }

    pub fn of(setup: &Setup, records: impl Iterator<Item = Record>) -> HostSurvey {
        let has_all_switches = setup.mode != TraceMode::Snapshots && setup.cpus == Cpus::All;
        let clock = setup.conversion;
        let (mut first, mut last, mut lead) = (Nanos::NEVER, Nanos(0), None);
        let mut machines = BTreeMap::<Pid, Vec<Vec<Vcpu>>>::new();
        let mut changed = FxHashSet::default();
        let mut have_run = FxHashSet::default();
        let mut switches = Vec::new();
        for record in records {
            match record {
                // This ends each look that has found a change.
                Record::Fact(Fact::WallClock { time_ns, wall_ns }) => {
                    lead = Some(wall_lead(time_ns, wall_ns));
                    changed.clear();
                }
                Record::Fact(Fact::Vcpu(vcpu)) => {
                    let states = machines.entry(vcpu.hypervisor).or_default();
                    if changed.insert(vcpu.hypervisor) {
                        states.push(states.last().cloned().unwrap_or_default());
                    }
                    if let Some(state) = states.last_mut().filter(|state| state.len() <= MAX_VCPUS) {
                        state.retain(|other| other.apic_id != vcpu.apic_id);
                        state.push(vcpu);
                    }
                }
                Record::Sideband(Sideband { time: time @ Nanos(1..), thread, kind, .. }) => {
                    (first, last) = (first.min(time), last.max(time));
                    if matches!(kind, SidebandKind::Switch { .. } | SidebandKind::TraceStart(_)) {
                        have_run.insert(thread.pid);
                    }
                    if let SidebandKind::Switch { out, .. } = kind
                        && has_all_switches
                        && switches.len() < MAX_SWITCHES
                        && machines.contains_key(&thread.pid)
                    {
                        switches.push((thread.tid, time, out));
                    }
                }
                _ => {}
            }
        }
        switches.sort_unstable();
        let mut absences = FxHashMap::<Tid, Vec<Range<Nanos>>>::default();
        for pair in switches.windows(2) {
            if let &[(tid, left, true), (next, back, false)] = pair
                && tid == next
            {
                absences.entry(tid).or_default().push(left..back);
            }
        }
        HostSurvey { clock, time: first..last, wall_lead: lead, machines, have_run, absences }
    }
}

/// Its times are on the guest's own clock.
#[derive(Debug, Default)]
pub struct GuestSurvey {
    pub clock: Option<Conversion>,
    pub start: Option<Nanos>,
    /// Up to when its records are complete.
    pub end: Nanos,
    pub wall_lead: Option<i128>,
    pub apic_ids: BTreeMap<Cpu, u32>,
    /// The CPU whose counter all of its times follow, if there is one.
    pub counter_cpu: Option<Cpu>,
    pub is_cut_short: bool,
    pub has_lost_records: bool,
    /// What is wrong with the code that it holds.
    pub damage: Option<String>,
    /// What its recorder has warned of.
    pub warnings: Vec<String>,
}

impl GuestSurvey {
    pub fn take(reader: Reader) -> GuestSurvey {
        let damage = reader.check_code().err();
        let survey = GuestSurvey::of(&reader.setup.clone(), reader.records_without_trace());
        GuestSurvey { damage: survey.damage.or(damage), ..survey }
    }

    pub fn of(setup: &Setup, records: impl Iterator<Item = Record>) -> GuestSurvey {
        let mut survey = GuestSurvey { clock: setup.conversion, is_cut_short: true, ..GuestSurvey::default() };
        let mut order = SidebandOrder::new(setup);
        let mut last_time = None;
        for record in records {
            match record {
                Record::Fact(Fact::WallClock { time_ns, wall_ns }) => {
                    survey.wall_lead = Some(wall_lead(time_ns, wall_ns))
                }
                Record::Fact(Fact::ApicId { cpu, apic_id }) if survey.apic_ids.len() < MAX_VCPUS => {
                    survey.apic_ids.insert(cpu, apic_id);
                }
                Record::Fact(Fact::Counter { cpu }) => survey.counter_cpu = Some(cpu),
                Record::Fact(Fact::Start { time_ns }) => survey.start = Some(time_ns),
                Record::Fact(Fact::End { time_ns }) => last_time = Some(time_ns),
                Record::Sideband(Sideband { time, kind, .. }) => {
                    order.stamp(time);
                    survey.has_lost_records |= matches!(kind, SidebandKind::Lost { .. });
                }
                Record::Round => survey.end = order.end_round(),
                Record::Warning(warning) if survey.warnings.len() < 10 => survey.warnings.push(warning.to_string()),
                Record::Gap(gap) if gap.cause == Cause::Corrupt => survey.damage = Some(gap.detail),
                _ => {}
            }
        }
        if let Some(end) = last_time {
            (survey.end, survey.is_cut_short) = (end, false);
        }
        survey
    }
}
