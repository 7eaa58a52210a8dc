//! Finds the virtual machine, and the boot of it, that a guest's side-band belongs to.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::survey::{GuestSurvey, HostSurvey};
use crate::pt::clock::Conversion;
use crate::stream::{GuestCounter, Record, Runner, Sideband, SidebandKind, Vcpu};
use crate::units::{Cpu, Nanos, Pid};

/// The clocks on the two walls may differ by this much. A reboot takes longer.
const MAX_SKEW: Duration = Duration::from_secs(2);
/// If so many of another boot's records would have fallen where the vCPU was away, and none does, it is this boot.
const CONVINCING: f64 = 10.0;

/// A guest's side-band, as the host sees it.
#[derive(Clone, Debug)]
pub struct Matched {
    pub hypervisor: Pid,
    pub runners: Vec<(Runner, Cpu)>,
    /// For which it is complete, on the host's clock.
    pub time: Range<Nanos>,
    /// Reasons for which its code may not be what ran.
    pub caveats: Vec<String>,
    pub has_lost_records: bool,
    /// Whether its vCPUs' switches show it, and not only the clocks on the wall.
    is_proven: bool,
    guest_clock: Conversion,
    host_clock: Conversion,
    counters: BTreeMap<Cpu, GuestCounter>,
}

impl Matched {
    /// The host's time for a guest's `time` on `cpu`. Zero, for what was there from the start, stays zero.
    pub fn on_host(&self, time: Nanos, cpu: Option<Cpu>) -> Nanos {
        let counter = cpu.and_then(|cpu| self.counters.get(&cpu)).or_else(|| self.counters.values().next());
        let reading = counter.zip(self.guest_clock.tsc(time)).and_then(|(counter, reading)| counter.on_host(reading));
        self.host_clock.nanos(reading).unwrap_or_default()
    }
}

/// Why a guest's side-band is not that of one machine. The later says more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
enum Mismatch {
    #[error("it is from another machine: the guest of pid {0} has no vCPU with the APIC id {1}")]
    NoVcpu(Pid, u32),
    #[error(
        "KVM on the host does not say which thread runs which vCPU of pid {0}; that takes a newer kernel, or one vCPU"
    )]
    NoThreads(Pid),
    #[error(
        "it is from another boot than the guest of pid {0}, or that guest's clock is wrong by {1}; run `ptscope guest` \
         again while the host records, with the guest's clock set"
    )]
    WallClock(Pid, String),
    #[error(
        "it is from another boot than the guest of pid {0}, which was not running at the times of its records; run \
         `ptscope guest` again while the host records"
    )]
    NotRunning(Pid),
    #[error("it does not overlap the recording in time, but {0}; start `ptscope guest` first, and end it last")]
    NoOverlap(String),
}

fn roughly(span: Duration) -> String {
    let unit = if span < Duration::from_secs(10) { 1 } else { 1000 };
    humantime::format_duration(Duration::from_millis((span.as_millis() / unit * unit) as u64)).to_string()
}

/// Says why none fits. `records` reads the guest's records anew.
pub fn choose<R: Iterator<Item = Record>>(
    host: &HostSurvey,
    guest: &GuestSurvey,
    hypervisor: Option<Pid>,
    records: impl Fn() -> R,
) -> Result<Matched, String> {
    const COPY_AGAIN: &str = "copy all of it out again, after `ptscope guest` has ended";
    if let Some(damage) = &guest.damage {
        return Err(format!("it is damaged or cut short: {damage}; {COPY_AGAIN}"));
    }
    let start = guest.start.filter(|&start| start < guest.end && !guest.apic_ids.is_empty());
    let Some(((start, guest_clock), host_clock)) = start.zip(guest.clock).zip(host.clock) else {
        return Err(format!("it is cut short before its first complete round of records; {COPY_AGAIN}"));
    };

    let mut fitting = Vec::new();
    let mut best_reason = None;
    for (&pid, states) in host.machines.iter().filter(|(pid, _)| hypervisor.is_none_or(|wanted| wanted == **pid)) {
        let mut attempt = |vcpus: &Vec<Vcpu>| {
            let mut matched = Matched {
                hypervisor: pid,
                runners: Vec::new(),
                time: Nanos(0)..Nanos(0),
                caveats: caveats(guest),
                has_lost_records: guest.has_lost_records,
                is_proven: false,
                guest_clock,
                host_clock,
                counters: BTreeMap::new(),
            };
            let verdict = pair_cpus(&mut matched, guest, vcpus).and_then(|()| {
                matched.time = matched.on_host(start, None)..matched.on_host(guest.end, None);
                check_times(&matched, host, guest, start, &records)
            });
            best_reason = best_reason.take().max(verdict.clone().err());
            verdict.ok().map(|is_proven| Matched { is_proven, ..matched })
        };
        fitting.extend(states.iter().rev().find_map(&mut attempt));
    }
    // Machines that were started together have much the same clocks, whether or not they were traced.
    if fitting.iter().any(|matched| matched.is_proven) {
        fitting.retain(|matched| matched.is_proven);
    }
    let pids = |pids: &mut dyn Iterator<Item = Pid>| pids.map(|pid| pid.to_string()).collect::<Vec<_>>().join(", ");
    match (fitting.len(), best_reason) {
        (1, _) if host.have_run.contains(&fitting[0].hypervisor) => Ok(fitting.remove(0)),
        (1, _) => Err(format!(
            "it is from the guest of pid {0}, which was not traced; record with -p {0}",
            fitting[0].hypervisor
        )),
        (0, Some(mismatch)) => Err(mismatch.to_string()),
        (0, None) if host.machines.is_empty() => Err("the recording knows of no virtual machine that ran; record \
            the hypervisor with `ptscope record --kernel`, on a kernel that has debugfs and is not locked down"
            .into()),
        (0, None) => Err(format!(
            "the recording has no guest of that pid; give one of {}, or none",
            pids(&mut host.machines.keys().copied())
        )),
        _ => Err(format!(
            "it could be from the guest of any of the pids {}; say which, with --guest PID=DIR",
            pids(&mut fitting.iter().map(|matched| matched.hypervisor))
        )),
    }
}

fn caveats(guest: &GuestSurvey) -> Vec<String> {
    let cut = "it is cut short, so what the guest ran after that is a gap; copy it out again";
    guest.is_cut_short.then(|| cut.into()).into_iter().chain(guest.warnings.clone()).collect()
}

/// KVM numbers a vCPU by its APIC id.
fn pair_cpus(matched: &mut Matched, guest: &GuestSurvey, vcpus: &[Vcpu]) -> Result<(), Mismatch> {
    let pid = matched.hypervisor;
    for (&cpu, &apic_id) in &guest.apic_ids {
        let vcpu = vcpus.iter().find(|vcpu| vcpu.apic_id == apic_id).ok_or(Mismatch::NoVcpu(pid, apic_id))?;
        let runner = vcpu.tid.map(Runner::Thread).or((vcpus.len() == 1).then_some(Runner::Process(pid)));
        matched.runners.push((runner.ok_or(Mismatch::NoThreads(pid))?, cpu));
        matched.counters.insert(cpu, vcpu.counter);
    }
    if let Some(common) = guest.counter_cpu.and_then(|cpu| matched.counters.get(&cpu).copied()) {
        matched.counters.values_mut().for_each(|counter| *counter = common);
    }
    Ok(())
}

/// Every boot's counter starts near zero, so another boot's times can well fall within the recording.
/// True if the vCPUs' switches prove the match.
fn check_times<R: Iterator<Item = Record>>(
    matched: &Matched,
    host: &HostSurvey,
    guest: &GuestSurvey,
    start: Nanos,
    records: impl Fn() -> R,
) -> Result<bool, Mismatch> {
    let pid = matched.hypervisor;
    let wall = |time: Nanos, lead: Option<i128>| lead.map(|lead| i128::from(time.0) + lead);
    let skew = wall(start, guest.wall_lead).zip(wall(matched.time.start, host.wall_lead));
    let skew = Duration::from_nanos(skew.map_or(u64::MAX, |(a, b)| a.abs_diff(b).try_into().unwrap_or(u64::MAX)));
    let by_wall = if skew <= MAX_SKEW { Ok(false) } else { Err(Mismatch::WallClock(pid, roughly(skew))) };

    let span = |span: Nanos| roughly(Duration::from_nanos(span.0));
    let both = matched.time.start.max(host.time.start)..matched.time.end.min(host.time.end);
    if both.is_empty() {
        return by_wall.and(Err(Mismatch::NoOverlap(match matched.time.end <= host.time.start {
            true => format!("ends {} before that begins", span(host.time.start - matched.time.end)),
            false => format!("begins {} after that ends", span(matched.time.start - host.time.end)),
        })));
    }
    let (misplaced, expected) = misplaced_switches(matched, host, both, records());
    match () {
        // The host may have lost a few of its own records.
        () if misplaced > (expected / 4.0).max(1.0) => Err(Mismatch::NotRunning(pid)),
        () if expected >= CONVINCING => Ok(true),
        () => by_wall,
    }
}

/// How many of the guest's switches within `time` fall where their vCPU's thread was off the host's CPUs, and how many
/// would by chance.
fn misplaced_switches(
    matched: &Matched,
    host: &HostSurvey,
    time: Range<Nanos>,
    records: impl Iterator<Item = Record>,
) -> (f64, f64) {
    let of_cpu = |&(runner, cpu): &(Runner, Cpu)| {
        let Runner::Thread(tid) = runner else { return None };
        let absences = &host.absences.get(&tid)?[..];
        let away: u64 = absences.iter().map(|away| (away.end.min(time.end) - away.start.max(time.start)).0).sum();
        Some((cpu, (absences, away as f64 / (time.end - time.start).0 as f64)))
    };
    let cpus: BTreeMap<Cpu, (&[Range<Nanos>], f64)> = matched.runners.iter().filter_map(of_cpu).collect();
    let (mut misplaced, mut expected) = (0.0, 0.0);
    for record in records {
        if let Record::Sideband(Sideband { time: own, cpu, kind: SidebandKind::Switch { out: true, .. }, .. }) = record
            && let Some(&(absences, share)) = cpu.and_then(|cpu| cpus.get(&cpu))
            && let Some(when) = Some(matched.on_host(own, cpu)).filter(|when| time.contains(when))
        {
            let next = absences.get(absences.partition_point(|away| away.end <= when));
            misplaced += f64::from(next.is_some_and(|away| away.contains(&when)));
            expected += share;
        }
    }
    (misplaced, expected)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{Thread, Tid};

    const SECOND: u64 = 1_000_000_000;

    /// The host has recorded from second 100 to 110, and its vCPU has been away for all but the first half of each.
    /// Its guests' counters started at the given seconds.
    fn host(boots: &[(u32, u64)]) -> HostSurvey {
        let machine = |&(pid, boot): &(u32, u64)| {
            let counter = GuestCounter { tsc_offset: -((boot * SECOND) as i64), tsc_ratio: 1, tsc_ratio_bits: 0 };
            (Pid(pid), vec![vec![Vcpu { hypervisor: Pid(pid), apic_id: 0, tid: Some(Tid(pid)), counter }]])
        };
        let away = || (100..110).map(|second| Nanos(second * SECOND + SECOND / 2)..Nanos((second + 1) * SECOND));
        HostSurvey {
            clock: Conversion::new(0, 1, 0),
            time: Nanos(100 * SECOND)..Nanos(110 * SECOND),
            wall_lead: Some(0),
            machines: boots.iter().map(machine).collect(),
            have_run: boots.iter().map(|&(pid, _)| Pid(pid)).collect(),
            absences: boots.iter().map(|&(pid, _)| (Tid(pid), away().collect())).collect(),
        }
    }

    /// A guest that has recorded from its second 10 to 20, with so many switches at `phase` tenths into each second.
    fn choose_for(host: &HostSurvey, booted_by_wall: u64, switches: usize, phase: u64) -> Result<Pid, String> {
        let guest = GuestSurvey {
            clock: Conversion::new(0, 1, 0),
            start: Some(Nanos(10 * SECOND)),
            end: Nanos(20 * SECOND),
            wall_lead: Some((booted_by_wall * SECOND).into()),
            apic_ids: [(Cpu(0), 0)].into(),
            ..GuestSurvey::default()
        };
        let switch = |second: u64| {
            let kind = SidebandKind::Switch { out: true, other: None, is_preempted: false };
            let time = Nanos(second * SECOND + phase * SECOND / 10);
            Record::Sideband(Sideband { time, cpu: Some(Cpu(0)), thread: Thread::UNKNOWN, kind })
        };
        let records = || (10..20).flat_map(|second| vec![switch(second); switches]);
        choose(host, &guest, None, records).map(|matched| matched.hypervisor)
    }

    #[test]
    fn a_guest_is_matched_by_when_its_vcpu_ran_and_else_by_the_wall_clock() {
        let says = |outcome: Result<Pid, String>, words: &str| assert!(outcome.unwrap_err().contains(words));
        let one = host(&[(7, 90)]);
        assert_eq!(choose_for(&one, 90, 0, 2), Ok(Pid(7)));
        assert_eq!(choose_for(&one, 3600, 5, 2), Ok(Pid(7)));
        says(choose_for(&one, 3600, 0, 2), "another boot");
        says(choose_for(&one, 90, 5, 7), "was not running");
        says(choose_for(&host(&[(7, 50)]), 50, 5, 2), "ends 30s before");
        assert_eq!(choose_for(&host(&[(7, 50), (8, 90)]), 90, 5, 2), Ok(Pid(8)));
        let mut one_traced = host(&[(7, 90), (8, 91)]);
        one_traced.have_run.remove(&Pid(8));
        one_traced.absences.remove(&Tid(8));
        says(choose_for(&one_traced, 91, 0, 2), "say which");
        assert_eq!(choose_for(&one_traced, 90, 5, 2), Ok(Pid(7)));
        says(choose_for(&host(&[(7, 90), (8, 90)]), 90, 5, 2), "say which");
    }
}
