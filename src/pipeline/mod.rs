//! Threads, queues, ordering and back-pressure: records in, a profile or an ordered flow out.

mod lane;
mod list;
mod merge;
mod processes;
mod sequence;

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded};

pub use list::list;
pub use merge::Cadence;

use crate::flow::{Decoder, Piece};
use crate::profile::{Observer, Profile, Runs, Selection, Tally};
use crate::pt::scan::Engine;
use crate::stream::{Cause, Gap, Record, Setup};
use merge::{Merger, Message};
use nix::time::{ClockId, clock_gettime};
use sequence::{Job, Unit};

/// How many bytes of a live trace may wait for a decoder. From half of this on, ever more pieces are skipped.
const MAX_BACKLOG: usize = 64 << 20;
/// Far more than a backlog of ordinary pieces, so that as a rule the bytes are the limit.
const LIVE_QUEUE: usize = 1 << 14;

/// Whether the source can wait for the decoders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// It can: everything is decoded.
    File,
    /// It cannot: pieces are skipped when the decoders fall behind, and our own threads always are.
    Live,
}

#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    pub jobs: NonZeroUsize,
    pub pace: Pace,
    pub cadence: Cadence,
    pub selection: &'a Selection,
    /// Whether the observer is to hear of single calls, which costs time. It may change on the way.
    pub follows_calls: &'a AtomicBool,
}

/// Decodes `records`, and gives `observer` intervals as the cadence says. Returns what came after the last interval.
pub fn profile(
    setup: &Setup,
    records: impl Iterator<Item = Record> + Send,
    options: Options<'_>,
    observer: &mut dyn Observer,
) -> Profile {
    let capacity = match options.pace {
        Pace::File => 2 * options.jobs.get(),
        Pace::Live => LIVE_QUEUE,
    };
    let (work, work_queue) = bounded(capacity);
    let (ordered, ordered_queue) = bounded(2 * capacity + 64);
    let backlog = &AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..options.jobs.get() {
            let work_queue = work_queue.clone();
            spawn(scope, "decode", move || decode(setup, options, &work_queue, backlog));
        }
        drop(work_queue);
        let dispatcher = Dispatcher { setup, pace: options.pace, work, ordered, backlog, lots: RandomState::new() };
        spawn(scope, "sequence", move || {
            sequence::run(setup, records, options.selection, options.pace, |unit| dispatcher.send(unit))
        });
        let profile = Profile::new(setup.clone(), options.selection.clone());
        timed("merge", || Merger::new(profile, options.cadence, observer).run(ordered_queue))
    })
}

fn spawn<'scope>(scope: &'scope thread::Scope<'scope, '_>, stage: &'static str, run: impl FnOnce() + Send + 'scope) {
    let builder = thread::Builder::new().name(format!("pt-{stage}"));
    builder.spawn_scoped(scope, move || timed(stage, run)).expect("a few threads can be started");
}

/// Logs the CPU time that a stage takes.
fn timed<T>(stage: &str, run: impl FnOnce() -> T) -> T {
    let spent = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from);
    let (before, result) = (spent(), run());
    tracing::debug!("stage {stage} took {:.6} s", (spent() - before).as_secs_f64());
    result
}

type Work = (Piece, Sender<Runs>);

fn decode(setup: &Setup, options: Options<'_>, work: &Receiver<Work>, backlog: &AtomicUsize) {
    let (mut decoder, mut tally) =
        (Decoder::new(Engine::best()), Tally::new(setup.clock(), options.selection.window(setup), false));
    for (piece, result) in work {
        let size = piece.bytes.len();
        tally.follows_calls = options.follows_calls.load(Ordering::Relaxed);
        decoder.decode(piece, &mut tally);
        backlog.fetch_sub(size, Ordering::Relaxed);
        // Only a merger that has panicked is not there to receive it.
        let _ = result.send(tally.take());
    }
}

/// Hands each piece to whichever worker is free, and tells the merger where its result will appear.
struct Dispatcher<'a> {
    setup: &'a Setup,
    pace: Pace,
    work: Sender<Work>,
    ordered: Sender<Message>,
    backlog: &'a AtomicUsize,
    lots: RandomState,
}

impl Dispatcher<'_> {
    /// False once nobody is listening.
    fn send(&self, unit: Unit) -> bool {
        let message = match unit {
            Unit::Piece(job) => self.dispatch(job),
            Unit::Lost { ring, start, affected } => {
                let (result, runs) = bounded(1);
                let _ = result.send(Runs::lost(None, start, &affected));
                Message::Piece { ring, traced: 0, decoded: 0, runs }
            }
            Unit::Notice(time, notice) => Message::Notice(time, notice),
            Unit::Settled(time) => Message::Settled(time),
        };
        self.ordered.send(message).is_ok()
    }

    fn dispatch(&self, job: Job) -> Message {
        let (result, runs) = bounded(1);
        // By lot, since a fixed limit would favour the CPUs whose pieces come first in each round.
        let limit = MAX_BACKLOG / 2
            + self.lots.hash_one((job.ring, job.span.start, job.new_bytes)) as usize % (MAX_BACKLOG / 2);
        let is_behind = self.backlog.load(Ordering::Relaxed) > limit || self.work.is_full();
        let is_skipped = self.pace == Pace::Live && is_behind;
        let (ring, bytes) = (job.ring, job.new_bytes);
        if is_skipped {
            let _ = result.send(self.skip(&job));
        } else {
            self.backlog.fetch_add(job.piece.bytes.len(), Ordering::Relaxed);
            let _ = self.work.send((job.piece, result));
        }
        Message::Piece { ring, traced: bytes, decoded: if is_skipped { 0 } else { bytes }, runs }
    }

    fn skip(&self, job: &Job) -> Runs {
        let gap = Gap::new(
            Cause::Skipped,
            "trace arrived faster than it could be decoded",
            "give more --jobs, or record with -o and run `ptscope report`, which skips nothing",
        );
        let nanos = |time| self.setup.clock().and_then(|clock| clock.nanos(time));
        let gap = gap.on(job.ring.cpu()).during(nanos(job.span.start), nanos(job.span.end));
        Runs::lost(Some(gap), job.span.start, job.piece.slices_during(job.span.start, job.span.end))
    }
}
