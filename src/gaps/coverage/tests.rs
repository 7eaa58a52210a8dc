//! The rules of coverage, as steps on one CPU and the gaps that they give. Times are in milliseconds.

use Step::*;

use super::*;
use crate::pt::config::Config;
use crate::stream::{Cause, Record};
use crate::units::{Thread, TraceOffset};

const CPU: Cpu = Cpu(3);

#[derive(Clone, Copy)]
enum Step {
    TraceStart(u64),
    SwitchIn(u64),
    SwitchOut(u64),
    /// An AUX record without flags.
    Traced(u64),
    /// An AUX record with PARTIAL.
    Partial(u64),
    /// A virtual machine is known to have lived from and until these times.
    Vm(u64, Option<u64>),
    UserStops,
    EnableFails(u64),
    EnableSucceeds,
    Round(u64),
    Finish,
}

fn ms(time: u64) -> Nanos {
    Nanos(time * 1_000_000)
}

/// Returns the gaps, and the target time of each round that has any.
fn run(switches: Switches, steps: &[Step]) -> (Vec<Gap>, Vec<Nanos>) {
    let mut coverage = Coverage::new(Setup { switches, ..Setup::new(Config::minimal(), String::new()) });
    let mut target_times = Vec::new();
    let record = |time, kind| Sideband { time: ms(time), cpu: Some(CPU), thread: Thread::UNKNOWN, kind };
    let aux = |flags| SidebandKind::Aux(Aux { offset: TraceOffset(0), size: 0, flags });
    for &step in steps {
        match step {
            TraceStart(time) => coverage.observe(&record(time, SidebandKind::TraceStart(Thread::UNKNOWN))),
            SwitchIn(time) => {
                coverage.observe(&record(time, SidebandKind::Switch { out: false, other: None, is_preempted: false }))
            }
            SwitchOut(time) => {
                coverage.observe(&record(time, SidebandKind::Switch { out: true, other: None, is_preempted: false }))
            }
            Traced(time) => coverage.observe(&record(time, aux(0))),
            Partial(time) => coverage.observe(&record(time, aux(Aux::PARTIAL))),
            Vm(start, end) => coverage.vmx_spans.push(VmxSpan {
                time: ms(start)..end.map_or(Nanos::NEVER, ms),
                holder: None,
                description: "qemu".into(),
                remedy: String::new(),
            }),
            UserStops => coverage.set_off(Ring::Cpu(CPU), Some(Off::ByUser)),
            EnableFails(time) => {
                let off = Off::EnableFailed { errno: Errno::EACCES, thread: None, since: ms(time) };
                coverage.set_off(Ring::Cpu(CPU), Some(off));
            }
            EnableSucceeds => coverage.set_off(Ring::Cpu(CPU), None),
            Round(now) => {
                if let Some(Record::TargetTime(time)) = coverage.advance(ms(now)) {
                    target_times.push(time);
                }
            }
            Finish => coverage.finish(),
        }
    }
    (coverage.gaps, target_times)
}

/// Each gap is its cause, start, end and count. A count of zero continues the gap before.
#[track_caller]
fn check(steps: &[Step], expected: &[(Cause, u64, u64, u64)]) {
    let (gaps, _) = run(Switches::PerTask, steps);
    let found: Vec<_> = gaps.iter().map(|gap| (gap.cpu, gap.cause, gap.start_ns, gap.end_ns, gap.count)).collect();
    let expected: Vec<_> = expected
        .iter()
        .map(|&(cause, start, end, count)| (Some(CPU), cause, Some(ms(start)), Some(ms(end)), count))
        .collect();
    assert_eq!(found, expected);
}

#[test]
fn a_pause_waits_one_second_for_a_reason() {
    check(&[TraceStart(1000), Traced(1100), Partial(1200), Round(2199)], &[]);
    check(&[TraceStart(1000), Traced(1100), Partial(1200), Round(2200)], &[(Cause::Paused, 1100, 1200, 1)]);
}

#[test]
fn a_pause_that_has_been_reported_goes_on_without_waiting() {
    check(
        &[TraceStart(1000), Partial(1100), Round(2100), Partial(2200)],
        &[(Cause::Paused, 1000, 1100, 1), (Cause::Paused, 1100, 2200, 0)],
    );
}

#[test]
fn a_record_without_the_flag_ends_a_pause() {
    check(
        &[TraceStart(1000), Partial(1100), Partial(1200), Traced(1300), Partial(1400), Finish],
        &[(Cause::Paused, 1000, 1100, 1), (Cause::Paused, 1100, 1200, 0), (Cause::Paused, 1300, 1400, 1)],
    );
    check(
        &[TraceStart(1000), Partial(1100), Round(2100), Traced(2200), Partial(2300), Finish],
        &[(Cause::Paused, 1000, 1100, 1), (Cause::Paused, 2200, 2300, 1)],
    );
}

#[test]
fn a_virtual_machine_narrows_a_pause_to_its_life_and_a_margin() {
    check(&[TraceStart(1000), Vm(1400, Some(1600)), Partial(2000)], &[(Cause::Vmx, 1350, 1650, 1)]);
}

#[test]
fn a_virtual_machine_is_blamed_for_a_pause_up_to_a_second_before_it() {
    check(&[TraceStart(1000), Partial(1100), Vm(2100, None), Round(2100)], &[(Cause::Vmx, 1050, 1100, 1)]);
    check(&[TraceStart(1000), Partial(1100), Vm(2101, None), Round(2101)], &[(Cause::Paused, 1000, 1100, 1)]);
}

#[test]
fn a_virtual_machine_that_lives_on_is_a_gap_before_the_kernel_flags_one() {
    check(&[TraceStart(1000), Vm(1200, None), Round(1300)], &[]);
    check(&[TraceStart(1000), Vm(1200, None), Round(1400)], &[(Cause::Vmx, 1200, 1400, 1)]);
}

#[test]
fn a_stop_by_the_user_counts_only_while_the_target_runs() {
    check(
        &[
            TraceStart(1000),
            Traced(1100),
            UserStops,
            Partial(1200),
            SwitchOut(1250),
            Partial(1300),
            SwitchIn(1400),
            Partial(1500),
        ],
        &[(Cause::Stopped, 1100, 1200, 1), (Cause::Stopped, 1200, 1250, 0), (Cause::Stopped, 1400, 1500, 0)],
    );
}

#[test]
fn a_failed_enable_is_a_gap_at_once_and_is_continued_once_a_second() {
    let failing = [TraceStart(1000), EnableFails(1100), Partial(1200), Traced(1200), Partial(1700), Round(1700)];
    check(&failing, &[(Cause::Paused, 1100, 1200, 1)]);
    let rest = [EnableFails(1700), Partial(2200), Round(2200), Partial(2300), EnableSucceeds];
    check(
        &[&failing[..], &rest].concat(),
        &[(Cause::Paused, 1100, 1200, 1), (Cause::Paused, 1200, 2200, 0), (Cause::Paused, 2200, 2300, 0)],
    );
}

#[test]
fn a_failed_enable_costs_only_the_time_in_which_the_target_runs() {
    let steps =
        [TraceStart(1000), EnableFails(1000), Partial(1100), SwitchOut(1150), SwitchIn(1400), Partial(1500), Finish];
    let durations: Vec<_> = run(Switches::PerTask, &steps).0.iter().map(|gap| gap.duration_ns).collect();
    assert_eq!(durations, [Some(ms(100)), Some(ms(150))]);
}

#[test]
fn target_time_is_the_time_on_a_cpu_since_tracing_started() {
    let steps =
        [SwitchIn(500), SwitchOut(600), TraceStart(1000), SwitchOut(1100), SwitchIn(1500), Round(1700), Round(1750)];
    assert_eq!(run(Switches::PerTask, &steps).1, [ms(300), ms(50)]);
    assert_eq!(run(Switches::CpuWide, &steps).1, [ms(700), ms(50)]);
}
