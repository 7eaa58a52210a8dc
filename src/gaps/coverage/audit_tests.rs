//! The rules of the audit, as steps on one CPU and the gaps that they give. Times are in milliseconds.

use Step::*;

use super::*;
use crate::pt::clock::Conversion;
use crate::pt::config::{Config, Term};
use crate::stream::{Cause, Joint};
use crate::units::{Thread, TraceOffset, Tsc};

const CPU: Cpu = Cpu(3);
const SIZE: u64 = 8;

#[derive(Clone, Copy)]
enum Step {
    Start(u64),
    In(u64),
    Out(u64),
    Exit(u64),
    /// Trace whose TSC packet has the first time, and its AUX record at the second.
    Trace(u64, u64),
    /// The same, with TRUNCATED.
    Fills(u64, u64),
    /// An AUX record whose bytes never come.
    Overwritten(u64),
    Lost(u64),
    Offline(u64),
    Online(u64, u64),
    Disabling(u64),
    Round(u64),
    End(u64),
}

fn ms(time: u64) -> Nanos {
    Nanos(time * 1_000_000)
}

/// Each gap is its cause, start, end, duration and count.
#[track_caller]
fn check(switches: Switches, steps: &[Step], expected: &[(Cause, u64, u64, u64, u64)]) {
    check_on(true, switches, steps, expected);
}

#[track_caller]
fn check_on(is_virtual: bool, switches: Switches, steps: &[Step], expected: &[(Cause, u64, u64, u64, u64)]) {
    let unknown = Setup::new(Config(Term::TSC.mask()), String::new());
    let setup = Setup { is_virtual, switches, conversion: Some(Conversion::IDENTITY), ..unknown };
    let mut coverage = Coverage::new(setup).audited(Depth::Everything, Some(Nanos(0)));
    let ring = Ring::Cpu(CPU);
    let record = |time, kind| Sideband { time: ms(time), cpu: Some(CPU), thread: Thread::UNKNOWN, kind };
    let mut offset = TraceOffset(0);
    for &step in steps {
        match step {
            Start(time) => coverage.observe(&record(time, SidebandKind::TraceStart(Thread::UNKNOWN))),
            In(time) => {
                coverage.observe(&record(time, SidebandKind::Switch { out: false, other: None, is_preempted: false }))
            }
            Out(time) => {
                coverage.observe(&record(time, SidebandKind::Switch { out: true, other: None, is_preempted: false }))
            }
            Trace(_, end) | Fills(_, end) | Overwritten(end) => {
                let flags = if matches!(step, Fills(..)) { Aux::TRUNCATED } else { 0 };
                coverage.observe(&record(end, SidebandKind::Aux(Aux { offset, size: SIZE, flags })));
                if let Trace(start, _) | Fills(start, _) = step {
                    // A TSC packet is 0x19 and seven bytes.
                    let bytes = (ms(start).0 << 8 | 0x19).to_le_bytes().to_vec();
                    let chunk = Chunk {
                        ring,
                        offset,
                        reference: Tsc::new(ms(end).0),
                        bytes: bytes.into(),
                        joint: Joint::Continues,
                        in_file: None,
                    };
                    coverage.observe_trace(&chunk, SIZE);
                }
                offset.0 += SIZE;
            }
            Exit(time) => coverage.observe(&record(time, SidebandKind::Exit(Thread::UNKNOWN))),
            Lost(time) => coverage.observe(&record(time, SidebandKind::Lost { records: 1 })),
            Offline(now) => coverage.note_offline(ring, ms(now)),
            Online(since, now) => coverage.note_online(ring, ms(since), ms(now)),
            Disabling(now) => coverage.note_disabling(ms(now)),
            Round(now) => drop(coverage.advance(ms(now))),
            End(time) => coverage.end_audit(Some(ms(time))),
        }
    }
    let summary = |gap: Gap| (gap.cause, gap.start_ns, gap.end_ns, gap.duration_ns, gap.count);
    let in_nanos =
        |&(cause, start, end, length, count)| (cause, Some(ms(start)), Some(ms(end)), Some(ms(length)), count);
    assert_eq!(Vec::from_iter(coverage.take_audit_gaps().map(summary)), Vec::from_iter(expected.iter().map(in_nanos)));
}

#[test]
fn restarts_sleeps_and_threads_that_hand_their_event_on_are_no_gaps() {
    let restart = [Start(10), Trace(11, 20), Trace(21, 30), Out(40), Trace(31, 41)];
    let sleep = [Round(5000), Round(6000)];
    let handed_on = [In(7001), Out(7010), In(7011), Out(7020), Trace(7000, 7021), End(9000)];
    check(Switches::PerTask, &[&restart[..], &sleep, &handed_on].concat(), &[]);
}

#[test]
fn a_thread_that_ran_without_trace_is_a_gap_of_its_time_on_the_cpu() {
    let before = [Start(10), Out(20), Trace(10, 21), In(30), Out(35), In(50), Out(52)];
    let expected = [(Cause::Untraced, 30, 52, 7, 1)];
    for ending in [&[In(61), Out(70), Trace(60, 71)][..], &[Round(2000), Round(2020)], &[End(60)]] {
        check(Switches::PerTask, &[&before, ending].concat(), &expected);
    }
    check(Switches::PerTask, &[&before[..], &[Round(2000)]].concat(), &[]);
}

#[test]
fn a_full_ring_counts_once_and_lasts_until_every_thread_is_back() {
    let steps = [Start(10), Fills(10, 20), Out(25), In(100), Out(120), Trace(110, 121), In(3000), Out(3004), End(4000)];
    check(Switches::PerTask, &steps, &[(Cause::BufferFull, 20, 110, 15, 1), (Cause::BufferFull, 3000, 3004, 4, 0)]);
}

#[test]
fn overwritten_bytes_are_a_full_ring() {
    let steps = [Start(10), Trace(10, 20), Overwritten(30), Trace(40, 50)];
    check(Switches::CpuWide, &steps, &[(Cause::BufferFull, 20, 30, 10, 1), (Cause::BufferFull, 30, 40, 10, 0)]);
}

#[test]
fn a_cpu_whose_event_has_died_is_a_gap_but_not_while_it_is_offline() {
    check(Switches::CpuWide, &[Start(10), Trace(10, 20), End(900)], &[(Cause::Untraced, 20, 900, 880, 1)]);
    let steps = [Start(10), Trace(10, 20), Offline(50), Online(700, 800), Start(809), Trace(810, 850), End(849)];
    check(Switches::CpuWide, &steps, &[(Cause::Untraced, 20, 810, 140, 1)]);
}

#[test]
fn a_thread_whose_event_is_disabled_before_the_others_is_no_gap() {
    let steps = [Start(10), Out(20), Trace(10, 21), Disabling(30), In(31), Out(32), In(34), Trace(33, 40), End(30)];
    check(Switches::PerTask, &steps, &[]);
}

#[test]
fn lost_records_are_not_blamed_twice() {
    check(Switches::PerTask, &[Start(10), Out(20), Lost(900), In(1001), Out(1010), Trace(1000, 1011), End(2000)], &[]);
}

#[test]
fn only_under_a_hypervisor_can_a_restart_take_a_millisecond() {
    let steps = [Start(10), Trace(10, 20), Trace(21, 30), End(30)];
    check_on(true, Switches::CpuWide, &steps, &[]);
    check_on(false, Switches::CpuWide, &steps, &[(Cause::Untraced, 20, 21, 1, 1)]);
    check_on(false, Switches::PerTask, &[Start(10), Trace(10, 20), Exit(25), End(30)], &[]);
}
