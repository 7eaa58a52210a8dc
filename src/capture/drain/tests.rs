//! What the stream says when the kernel refuses an ioctl. The rings are plain memory, and the test writes them.

use std::cell::Cell;

use nix::errno::Errno;

use super::cpu::CpuDrain;
use super::events::{Ioctls, Request};
use super::rounds::{Drain, End};
use crate::capture::ring::Rings;
use crate::capture::sys::read_tsc;
use crate::pt::clock::Conversion;
use crate::pt::config::Config;
use crate::stream::{Aux, Cause, Gap, Record, Setup, Sideband, SidebandKind, Switches, TraceMode, wire};
use crate::units::{Cpu, Nanos, Pid, Thread, Tid};

const CPU: Cpu = Cpu(3);
const AUX_SIZE: usize = 4096;

#[derive(Default)]
struct FakeEvent {
    refuses: Cell<bool>,
    is_off: Cell<bool>,
}

impl Ioctls for &FakeEvent {
    fn request(&self, request: Request) -> nix::Result<()> {
        if self.refuses.get() {
            return Err(Errno::EACCES);
        }
        if request != Request::Flush {
            self.is_off.set(request == Request::Disable);
        }
        Ok(())
    }
}

/// A drain of one CPU, on which thread 77 is running and has published `trace_size` bytes.
fn drain(event: &FakeEvent, is_snapshot: bool, trace_size: usize) -> Drain<&FakeEvent> {
    // The clock runs slow, so that a test on a busy machine still ends within the second in which gaps are joined.
    let conversion = Conversion::new(4, 1, 0);
    let time = conversion.unwrap().nanos(read_tsc()).unwrap();
    let thread = Thread::leader(Pid(77));
    let mut records = Vec::new();
    wire::encode(&Sideband { time, cpu: Some(CPU), thread, kind: SidebandKind::TraceStart(thread) }, 0, &mut records);
    let rings = Rings::holding(&records, &vec![1; trace_size], AUX_SIZE);
    let setup = Setup {
        conversion,
        mode: if is_snapshot { TraceMode::Snapshots } else { TraceMode::Unaudited },
        switches: Switches::PerTask,
        ..Setup::new(Config::minimal(), String::new())
    };
    Drain::new(setup, vec![CpuDrain::new(CPU, rings, vec![(Some(Tid(77)), event)])], None)
}

/// Goes round as the loop does.
fn rounds(drain: &mut Drain<&FakeEvent>, count: usize) -> Vec<Record> {
    let mut records = Vec::new();
    for _ in 0..count {
        std::thread::sleep(std::time::Duration::from_micros(10));
        records.extend(drain.round());
        drain.reenable();
    }
    records
}

fn gaps(records: &[Record]) -> Vec<&Gap> {
    records.iter().filter_map(|record| if let Record::Gap(gap) = record { Some(gap) } else { None }).collect()
}

fn causes_and_counts(records: &[Record]) -> Vec<(Cause, u64)> {
    gaps(records).iter().map(|gap| (gap.cause, gap.count)).collect()
}

/// How many AUX records tell the decoder that trace is missing.
fn pause_records(records: &[Record]) -> usize {
    let is_pause = |record: &&Record| matches!(record, Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), .. }) if aux.has(Aux::PARTIAL));
    records.iter().filter(is_pause).count()
}

fn has_trace(records: &[Record]) -> bool {
    records.iter().any(|record| matches!(record, Record::Trace(_)))
}

/// There is one warning for each of `expected`, which says that and the errno.
#[track_caller]
fn check_warnings(records: &[Record], expected: &[&str]) {
    let warnings: Vec<String> = records
        .iter()
        .filter_map(|record| if let Record::Warning(warning) = record { Some(warning.to_string()) } else { None })
        .collect();
    assert_eq!(warnings.len(), expected.len(), "{warnings:?}");
    for (warning, words) in warnings.iter().zip(expected) {
        assert!(warning.contains(words) && warning.contains("EACCES") && warning.contains("CPU 3"), "{warning}");
    }
}

#[test]
fn a_head_that_has_lapped_the_tail_is_a_full_ring_and_yields_no_bytes() {
    let event = FakeEvent::default();
    let records = rounds(&mut drain(&event, false, AUX_SIZE + 100), 1);
    let is_full = |record: &Record| matches!(record, Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), .. }) if aux.has(Aux::TRUNCATED));
    assert!(!has_trace(&records) && records.iter().any(is_full), "{records:?}");
}

#[test]
fn a_ring_that_fills_while_the_events_go_on_is_read_at_once() {
    for (size, expected) in [(AUX_SIZE / 2, true), (100, false)] {
        let (event, mut records) = (FakeEvent::default(), Vec::new());
        drain(&event, false, size).start(|round, _| records.extend(round)).unwrap();
        assert_eq!(has_trace(&records), expected);
    }
}

#[test]
fn a_failed_enable_is_one_gap_until_a_retry_succeeds() {
    let event = FakeEvent::default();
    let mut drain = drain(&event, false, 0);
    drain.toggle();
    event.refuses.set(true);
    drain.toggle();
    let mut records = rounds(&mut drain, 20);
    assert_eq!(causes_and_counts(&records), [(Cause::Paused, 1)]);
    assert_eq!(pause_records(&records), 20);

    event.refuses.set(false);
    records.extend(rounds(&mut drain, 1));
    assert!(!event.is_off.get());
    assert_eq!(causes_and_counts(&records), [(Cause::Paused, 1), (Cause::Paused, 0)]);
    check_warnings(&records, &["to enable"]);
    let gaps = gaps(&records);
    assert!(gaps[0].detail.contains("EACCES") && gaps[0].detail.contains("thread 77"), "{}", gaps[0].detail);
    assert!(gaps[0].remedy.contains("dmesg"));
    assert_eq!(gaps[0].cpu, Some(CPU));
    assert_eq!(gaps[0].end_ns, gaps[1].start_ns);

    let mut afterwards = rounds(&mut drain, 3);
    afterwards.extend(drain.finish(End::default()));
    assert_eq!(pause_records(&afterwards), 0);
    assert_eq!(causes_and_counts(&afterwards), []);
}

#[test]
fn a_failed_enable_after_a_full_ring_is_a_gap_until_the_end() {
    let event = FakeEvent::default();
    let mut drain = drain(&event, false, AUX_SIZE);
    event.refuses.set(true);
    let mut records = rounds(&mut drain, 5);
    let before_end = Conversion::new(4, 1, 0).unwrap().nanos(read_tsc());
    records.extend(drain.finish(End::default()));
    assert_eq!(causes_and_counts(&records), [(Cause::Paused, 1), (Cause::Paused, 0)]);
    assert!(gaps(&records)[1].end_ns >= before_end);
}

#[test]
fn the_gap_of_a_failed_enable_does_not_overlap_that_of_a_snapshot() {
    let event = FakeEvent::default();
    let mut drain = drain(&event, true, 100);
    drain.toggle();
    event.refuses.set(true);
    drain.toggle();
    let mut records = drain.snapshot();
    let stop = gaps(&records)[0].clone();
    assert!(has_trace(&records) && stop.cause == Cause::Stopped);
    records = rounds(&mut drain, 2);
    assert_eq!(causes_and_counts(&records), [(Cause::Paused, 1)]);
    assert!(gaps(&records)[0].start_ns >= stop.end_ns);
}

#[test]
fn an_event_that_is_on_is_left_alone_and_a_failed_flush_only_warns() {
    let event = FakeEvent::default();
    let mut drain = drain(&event, false, 100);
    event.refuses.set(true);
    let mut records = rounds(&mut drain, 3);
    (0..2).for_each(|_| drain.note_failed_flush(CPU, Errno::EACCES));
    records.extend(rounds(&mut drain, 3));
    check_warnings(&records, &["to flush"]);
    assert_eq!(causes_and_counts(&records), []);
    assert_eq!(pause_records(&records), 0);
}

#[test]
fn tracing_is_not_called_stopped_until_a_disable_succeeds() {
    let event = FakeEvent::default();
    let mut drain = drain(&event, false, 0);
    event.refuses.set(true);
    let mut records = drain.toggle();
    records.extend(rounds(&mut drain, 3));
    check_warnings(&records, &["to disable"]);
    assert_eq!(causes_and_counts(&records), []);
    assert_eq!(pause_records(&records), 0);

    event.refuses.set(false);
    assert_eq!(causes_and_counts(&rounds(&mut drain, 2)), [(Cause::Stopped, 1)]);
    assert!(event.is_off.get());
}

#[test]
fn a_ring_that_cannot_be_stopped_is_left_out_of_a_snapshot() {
    let event = FakeEvent::default();
    let mut drain = drain(&event, true, 100);
    event.refuses.set(true);
    let records = drain.snapshot();
    assert!(!has_trace(&records));
    assert_eq!(causes_and_counts(&records), [(Cause::Paused, 1)]);
    assert!(gaps(&records)[0].detail.contains("snapshot"));

    event.refuses.set(false);
    assert!(has_trace(&drain.snapshot()));
}

#[test]
fn a_failed_disable_at_the_end_loses_the_unpublished_tail() {
    for refuses in [false, true] {
        let event = FakeEvent::default();
        let mut drain = drain(&event, false, 0);
        rounds(&mut drain, 1);
        event.refuses.set(refuses);
        let records = drain.finish(End::default());
        let tails: Vec<bool> = gaps(&records).iter().map(|gap| gap.duration_ns > Some(Nanos(0))).collect();
        assert_eq!(tails, if refuses { vec![true] } else { vec![] });
        check_warnings(&records, if refuses { &["to disable"] } else { &[] });
    }
}
