//! Decodes pieces in parallel, each into a sink of its worker's own, and has the results merged.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use crossbeam::queue::SegQueue;

use super::merge::{self, Decoded, Merge, Message, PieceResult};
use super::sequence::{Grain, Sequenced, Skipper};
use super::unmerged::{MAX_LIVE_BACKLOG, MIN_PIECE_WEIGHT, Unmerged};
use crate::flow::{Decoder, Executions, Piece};
use crate::pt::scan::Engine;
use crate::stage::{self, Charge};

/// Two pieces, so that a worker finds the next one ready and still warm.
const QUEUED_FOR_EACH_WORKER: usize = 1 << 20;
/// The merger works in bursts, one for each time that the rings are settled. This lets the workers go on meanwhile.
const DECODED_FOR_A_BURST: usize = 2 * Grain::MAX_SETTLE_BYTES;

/// What a worker decodes into.
pub trait PieceSink {
    type Result: PieceResult;

    fn decode(&mut self, piece: Piece, decoder: &mut Decoder) -> Self::Result;
}

/// Decoders that are not in use. Each keeps what it has learned about the code.
pub type Decoders = SegQueue<Decoder>;

/// Whether the source can wait for the decoders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// It can: everything is decoded.
    File,
    /// It cannot: pieces are skipped when the decoders fall behind, and our own threads always are.
    Live,
}

#[derive(Clone, Copy, Debug)]
pub struct Workers {
    pub jobs: NonZeroUsize,
    pub pace: Pace,
}

/// A piece on its way to a worker.
struct Work<R> {
    piece: Piece,
    result: Sender<Decoded<R>>,
    _charge: Charge,
}

impl Workers {
    /// About how many bytes of a file can have been sequenced and not yet merged, unless a ring lags.
    pub fn lookahead(self) -> usize {
        Grain::MAX_SETTLE_BYTES + self.max_queued() + self.max_decoded()
    }

    fn max_queued(self) -> usize {
        match self.pace {
            Pace::File => QUEUED_FOR_EACH_WORKER * self.jobs.get(),
            // Skipping keeps pieces below this, but events cannot be skipped.
            Pace::Live => 2 * MAX_LIVE_BACKLOG,
        }
    }

    fn max_decoded(self) -> usize {
        DECODED_FOR_A_BURST + QUEUED_FOR_EACH_WORKER * self.jobs.get()
    }

    /// Runs `source` and the workers on threads of their own, and the merger on this one.
    /// Returns the instructions that the workers have counted.
    pub fn run<S: PieceSink>(
        self,
        source: impl FnOnce(Option<Skipper>, &mut dyn FnMut(Sequenced) -> bool) + Send,
        decoders: &Decoders,
        new_sink: impl Fn() -> S + Sync,
        merged: &mut impl Merge<Result = S::Result>,
    ) -> Vec<Executions> {
        let unmerged = &Unmerged::default();
        let new_sink = &new_sink;
        // These are bounded in bytes, by `unmerged`.
        let (work, work_queue) = unbounded();
        let (messages, message_queue) = unbounded();
        std::thread::scope(|scope| {
            let spawn_worker = |work_queue| {
                stage::spawn_in(scope, "decode", move || self.decode(new_sink(), decoders, &work_queue, unmerged))
            };
            let workers: Vec<_> = std::iter::repeat_n(work_queue, self.jobs.get()).map(spawn_worker).collect();
            stage::spawn_in(scope, "sequence", move || {
                let skipper = (self.pace == Pace::Live).then(|| Skipper::new(unmerged.clone()));
                source(skipper, &mut |sequenced| {
                    unmerged.queued.wait_for_room(self.max_queued());
                    messages.send(dispatch(sequenced, &work, unmerged)).is_ok()
                });
            });
            stage::run("merge", || merge::run(merged, message_queue, &unmerged.held));
            workers.into_iter().map(|worker| stage::outcome(worker.join())).collect()
        })
    }

    fn decode<S: PieceSink>(
        self,
        mut sink: S,
        decoders: &Decoders,
        queue: &Receiver<Work<S::Result>>,
        unmerged: &Unmerged,
    ) -> Executions {
        let mut decoder = decoders.pop().unwrap_or_else(|| Decoder::new(Engine::best()));
        loop {
            // Waiting with a piece in hand could hold up the very one that the merger needs next.
            unmerged.decoded.wait_for_room(self.max_decoded());
            let Ok(Work { piece, result: sender, _charge }) = queue.recv() else { break };
            let weight = weight(&piece);
            let schedule = Arc::clone(&piece.schedule);
            let result = sink.decode(piece, &mut decoder);
            let charge = unmerged.decoded.charge(weight.max(result.footprint()));
            // A merger that has had enough is not there to receive it.
            let _ = sender.send(Decoded { result, schedule, _charge: charge });
        }
        let executions = decoder.take_executions();
        decoders.push(decoder);
        executions
    }
}

fn weight(piece: &Piece) -> usize {
    piece.bytes.len().max(MIN_PIECE_WEIGHT)
}

/// Hands a piece to whichever worker is free.
/// Returns what to tell the merger, which gets everything in the sequencer's order.
fn dispatch<R: PieceResult>(sequenced: Sequenced, work: &Sender<Work<R>>, unmerged: &Unmerged) -> (Message<R>, Charge) {
    let message = match sequenced {
        Sequenced::Piece { ring, piece, new_bytes, .. } => {
            let (sender, decoded) = bounded(1);
            // If the workers have panicked, the merger finds that no result will come.
            let _ = work.send(Work { _charge: unmerged.queued.charge(weight(&piece)), piece, result: sender });
            Message::Piece { ring, bytes: new_bytes, decoded }
        }
        Sequenced::Lost { ring, start, affected, skipped } => {
            let (bytes, gap) = skipped.unzip();
            Message::Lost { ring, skipped_bytes: bytes.unwrap_or(0), result: Box::new(R::lost(gap, start, &affected)) }
        }
        Sequenced::StreamEvent(time, event) => Message::StreamEvent(time, event),
        Sequenced::Settled(time) => Message::Settled(time),
    };
    let payload = if let Message::Lost { result, .. } = &message { result.footprint() } else { 0 };
    (message, unmerged.queued.charge(size_of::<Message<R>>() + payload))
}
