//! Bounds on memory, on streams that are too long to write as scenarios.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{RwLock, Weak};
use std::time::{Duration, Instant};

use super::feed::Feed;
use super::merge::{Merge, PieceResult, TraceBytes};
use super::profiling::Audience;
use super::sequence::Sequenced;
use super::workers::{Decoders, PieceSink};
use super::*;
use crate::code::Library;
use crate::flow::{Decoder, Piece, Sink, Timeslice};
use crate::profile::{IntervalObserver, Profile, Report};
use crate::pt::clock::Stamp;
use crate::scenarios::stream::{LOOP_INSTRUCTIONS, PROCESS, Stream, thread};
use crate::stacks::{Observer, Selection, StreamEvent};
use crate::stream::{Cause, Gap, Memory, Record, Ring};
use crate::units::{Nanos, Tsc};

const MB: usize = 1 << 20;
const TWO_WORKERS: Workers = Workers { jobs: NonZeroUsize::new(2).unwrap(), pace: Pace::File };

fn decode(records: impl Iterator<Item = Record> + Send, audience: Audience<'_>) -> Report {
    let options = Options { workers: TWO_WORKERS, selection: &Selection::default(), detail: &RwLock::default() };
    profile(&Stream::setup(), Feed::once(records), options, audience).report()
}

fn take_rounds(records: &mut impl Iterator<Item = Record>, count: usize) -> Vec<Record> {
    let mut taken = Vec::new();
    for _ in 0..count {
        taken.extend(records.take_while(|record| !matches!(record, Record::Round)));
        taken.push(Record::Round);
    }
    taken
}

#[test]
fn a_sequencer_that_stands_still_costs_trace_and_every_byte_of_it_is_accounted_for() {
    let mut stream = Stream::started();
    let (mut handoff, mut records) = Handoff::new(&Stream::setup());
    for _ in 0..100 {
        assert!(handoff.send(stream.run_loop(MB).round()));
    }
    // The sequencer catches up, and then gets everything again.
    let mut seen = take_rounds(&mut records, 100);
    assert!(crate::stream::footprint(&seen) < 34 * MB);
    for _ in 0..3 {
        assert!(handoff.send(stream.run_loop(MB).round()));
    }
    drop(handoff);
    seen.extend(records);

    let report = decode(seen.into_iter(), Audience::Calls(&mut ()));
    assert_eq!(report.totals.trace_bytes, 103 * MB as u64);
    assert_eq!(report.totals.decoded_bytes, (32 + 3) * MB as u64);
    assert_eq!(report.totals.instructions, (32 + 3) * LOOP_INSTRUCTIONS);
    assert_eq!(report.gaps.iter().map(|gap| gap.cause).collect::<Vec<_>>(), [Cause::Skipped]);
}

#[test]
fn dropped_switches_are_a_gap_and_no_trace_goes_to_the_wrong_thread() {
    let mut stream = Stream::started();
    let (mut handoff, mut records) = Handoff::new(&Stream::setup());
    let mut rounds = 0;
    while rounds * 2000 * size_of::<Record>() < 80 * MB {
        for _ in 0..500 {
            stream.switch(thread(11)).switch(PROCESS);
        }
        handoff.send(stream.round());
        rounds += 1;
    }
    // Thread 11 runs while switches are dropped, but its trace comes only afterwards, before that of thread 12.
    stream.switch(thread(11));
    let trace_of_11 = stream.run_loop(1000).take_last();
    handoff.send(stream.switch(thread(12)).round());
    let mut seen = take_rounds(&mut records, rounds + 1);
    assert!(crate::stream::footprint(&seen) < 66 * MB);
    handoff.send([trace_of_11].into_iter().chain(stream.run_loop(1000).round()).collect());
    drop(handoff);
    seen.extend(records);

    let report = decode(seen.into_iter(), Audience::Calls(&mut ()));
    let threads: Vec<_> = report.threads.iter().map(|thread| (thread.tid.unwrap().0, thread.instructions)).collect();
    assert_eq!(threads, [(12, LOOP_INSTRUCTIONS)]);
    assert_eq!((report.totals.trace_bytes, report.totals.decoded_bytes), (2000, 1000));
    assert!(report.gaps.iter().any(|gap| gap.detail.contains("threads switched faster")), "{:?}", report.gaps);
}

/// A result that claims to be large.
struct Count(u64);

impl Count {
    const SIZE: usize = 4 * MB;
}

impl Sink for Count {
    fn retire(&mut self, instructions: u64, _: Stamp) {
        self.0 += instructions;
    }
}

impl PieceResult for Count {
    fn lost(_: Option<Gap>, _: Tsc, _: &[Timeslice]) -> Count {
        unreachable!("nothing is lost")
    }

    fn time(&self, index: usize) -> Option<Tsc> {
        (index == 0).then_some(Tsc::EARLIEST)
    }

    fn footprint(&self) -> usize {
        Count::SIZE
    }
}

struct Counter<'a> {
    unmerged: &'a AtomicUsize,
}

impl PieceSink for Counter<'_> {
    type Result = Count;

    fn decode(&mut self, piece: Piece, decoder: &mut Decoder) -> Count {
        let mut count = Count(0);
        decoder.decode(piece, &mut count);
        self.unmerged.fetch_add(1, Ordering::SeqCst);
        count
    }
}

/// It lets the workers get as far ahead as they can.
struct SlowSum<'a> {
    sum: u64,
    unmerged: &'a AtomicUsize,
    most_unmerged: usize,
}

impl Merge for SlowSum<'_> {
    type Result = Count;

    fn event(&mut self, _: Tsc, _: StreamEvent) {}

    fn begin(&mut self, _: &mut Count, _: TraceBytes) {
        while self.sum == 0 && self.unmerged.load(Ordering::SeqCst) < 5 {
            std::thread::yield_now();
        }
        // Work that takes several times as long as decoding a piece does.
        std::hint::black_box(sha1_smol::Sha1::from(vec![0; 4 * MB]).digest());
    }

    fn apply(&mut self, count: &Count, _: usize, _: Ring) {
        self.sum += count.0;
        self.most_unmerged = self.most_unmerged.max(self.unmerged.fetch_sub(1, Ordering::SeqCst));
    }

    fn tick(&mut self) -> Option<Instant> {
        None
    }

    fn wants_more(&mut self) -> bool {
        true
    }
}

#[test]
fn workers_take_any_sink_and_wait_for_a_slow_merger() {
    let mut stream = Stream::started();
    let records = (0..40).flat_map(|_| stream.run_loop(MB).round());
    let unmerged = &AtomicUsize::new(0);
    let mut merged = SlowSum { sum: 0, unmerged, most_unmerged: 0 };
    let source = |skipper, consume: &mut dyn FnMut(Sequenced) -> bool| {
        super::sequence::run(&Stream::setup(), records, Library::default(), Grain::COARSE, skipper, consume);
    };
    TWO_WORKERS.run(source, &Decoders::default(), || Counter { unmerged }, &mut merged);
    assert_eq!(merged.sum, 40 * LOOP_INSTRUCTIONS);
    // The 18 MB that may wait, one result for each worker beyond that, and the one being merged.
    assert!((5..=4 + 2 + 1).contains(&merged.most_unmerged), "{}", merged.most_unmerged);
}

#[test]
fn code_that_has_been_replaced_is_let_go_and_keeps_its_name() {
    struct Watcher<'a> {
        codes: &'a crossbeam::channel::Receiver<Weak<Memory>>,
        mapped: Vec<Weak<Memory>>,
        names: Vec<String>,
        /// How many of the codes were gone at the last interval, while the profile still existed.
        let_go: usize,
    }

    impl Observer for Watcher<'_> {}

    impl IntervalObserver for Watcher<'_> {
        fn interval(&mut self, profile: &mut Profile, _: Option<Nanos>) {
            self.names.push(profile.report().functions[0].name.clone());
            self.mapped.extend(self.codes.try_iter());
            self.let_go = self.mapped.iter().filter(|code| code.strong_count() == 0).count();
        }
    }

    let (sender, codes) = crossbeam::channel::unbounded();
    let mut stream = Stream::started();
    let names: Vec<String> = (0..100).map(|number| format!("f{number}")).collect();
    let records = names.iter().flat_map(|name| {
        sender.send(stream.load(PROCESS, name)).unwrap();
        stream.run_loop(MB).round()
    });
    let mut watcher = Watcher { codes: &codes, mapped: Vec::new(), names: Vec::new(), let_go: 0 };
    decode(records, Audience::Intervals(Cadence::Recorded(Duration::from_nanos(1)), &mut watcher));
    // By the last interval the workers have ended, so none of them holds any code.
    assert!(watcher.let_go >= 60, "{}", watcher.let_go);
    assert_eq!(watcher.names, names);
}
