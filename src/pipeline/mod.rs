//! Threads, queues, ordering and back-pressure: records in, a profile or an ordered flow out.

mod epoch;
mod list;
mod merge;
mod order;
mod processes;
mod sequence;
mod unmerged;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crossbeam::channel::{Receiver, Sender, bounded};

pub use list::list;
pub use merge::Cadence;

use crate::flow::{Decoder, Piece};
use crate::profile::{Observer, Profile, Runs, Selection, Tally};
use crate::pt::scan::Engine;
use crate::stream::{Record, Setup};
use merge::{Merger, Message};
use sequence::{Sequenced, Skipper};
use unmerged::{MAX_LIVE_BACKLOG, MIN_PIECE_WEIGHT, Unmerged};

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
        Pace::Live => 2 * MAX_LIVE_BACKLOG / MIN_PIECE_WEIGHT,
    };
    let (work, work_queue) = bounded(capacity);
    let (ordered, ordered_queue) = bounded(2 * capacity + 64);
    let unmerged = Unmerged::default();
    let skipper = (options.pace == Pace::Live).then(|| Skipper::new(unmerged.clone()));
    thread::scope(|scope| {
        for _ in 0..options.jobs.get() {
            let work_queue = work_queue.clone();
            crate::stage::spawn_in(scope, "decode", move || decode(setup, options, &work_queue));
        }
        drop(work_queue);
        let dispatcher = Dispatcher { work, ordered, unmerged };
        crate::stage::spawn_in(scope, "sequence", move || {
            sequence::run(setup, records, options.selection, skipper, |sequenced| dispatcher.send(sequenced))
        });
        let profile = Profile::new(setup.clone(), options.selection.clone());
        crate::stage::run("merge", || Merger::new(profile, options.cadence, observer).run(ordered_queue))
    })
}

type Work = (Piece, Sender<Runs>, crate::stage::Charge);

fn decode(setup: &Setup, options: Options<'_>, work: &Receiver<Work>) {
    let (mut decoder, mut tally) =
        (Decoder::new(Engine::best()), Tally::new(setup.clock(), options.selection.window(setup), false));
    for (piece, result, _charge) in work {
        tally.follows_calls = options.follows_calls.load(Ordering::Relaxed);
        decoder.decode(piece, &mut tally);
        // A merger that has had enough is not there to receive it.
        let _ = result.send(tally.take());
    }
}

/// Hands each piece to whichever worker is free, and tells the merger where its result will appear.
struct Dispatcher {
    work: Sender<Work>,
    ordered: Sender<Message>,
    unmerged: Unmerged,
}

impl Dispatcher {
    /// False once nobody is listening.
    fn send(&self, sequenced: Sequenced) -> bool {
        let message = match sequenced {
            Sequenced::Piece { ring, piece, new_bytes } => {
                let (result, runs) = bounded(1);
                let charge = self.unmerged.queued.charge(piece.bytes.len().max(MIN_PIECE_WEIGHT));
                let _ = self.work.send((piece, result, charge));
                Message::Piece { ring, traced: new_bytes, decoded: new_bytes, runs }
            }
            Sequenced::Lost { ring, start, affected, skipped } => {
                let ((result, runs), (traced, gap)) = (bounded(1), skipped.unzip());
                let _ = result.send(Runs::lost(gap, start, &affected));
                Message::Piece { ring, traced: traced.unwrap_or(0), decoded: 0, runs }
            }
            Sequenced::Notice(time, notice) => Message::Notice(crate::units::Tsc::order(time), notice),
            Sequenced::Settled(time) => Message::Settled(time),
        };
        self.ordered.send(message).is_ok()
    }
}
