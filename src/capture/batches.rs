//! The queue from the thread that captures to the one that collects and records.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use super::probes::End;
use crate::code::Function;
use crate::stage::queue;
use crate::stream::{Chunk, ProbedCall, Record, Warning, footprint};
use crate::units::Nanos;

/// How many bytes may wait for the disk. After that, the rings fill and say so.
pub const MAX_WAITING: usize = 64 << 20;

#[derive(Debug)]
pub enum Batch {
    /// The records of one pass over the rings.
    Round(Vec<Record>),
    /// Calls that probes have seen, and that are no hits. Each has the time for which it was watched.
    Calls(Vec<(Arc<Function>, End, Nanos)>),
    /// It comes after its side-band.
    Candidate(Box<Candidate>),
    /// The calls that begin from this time on are timed by probes.
    Armed(Nanos),
    /// Some of the code that the trigger names is not watched.
    Incomplete,
    /// From now on, rounds have no trace.
    Undecoded,
}

/// A call that has passed the limit, unless it ended where no probe saw that.
#[derive(Debug)]
pub struct Candidate {
    pub function: Arc<Function>,
    pub call: ProbedCall,
    pub end: End,
    pub ordinary: Vec<ProbedCall>,
    /// The trace of all these calls, each chunk with the time at which it starts.
    pub chunks: Vec<(Nanos, Chunk)>,
}

impl Candidate {
    pub fn footprint(&self) -> usize {
        self.chunks.iter().map(|(_, chunk)| chunk.bytes.len()).sum()
    }
}

pub struct Batches {
    queue: queue::Sender<Batch>,
    /// When the queue was last all but empty, and how many bytes have come since. `None` after the warning.
    burst: Cell<Option<(Instant, usize)>>,
}

impl Batches {
    pub fn new(queue: queue::Sender<Batch>) -> Batches {
        Batches { queue, burst: Cell::new(Some((Instant::now(), 0))) }
    }

    pub fn send(&self, mut round: Vec<Record>) {
        let waiting = self.queue.bytes();
        match self.burst.get() {
            Some(_) if waiting == 0 => self.burst.set(Some((Instant::now(), 0))),
            Some((start, sent)) if waiting > MAX_WAITING && sent > MAX_WAITING => {
                let rate = |bytes: usize| bytes as f64 / start.elapsed().as_secs_f64();
                round.insert(0, Record::Warning(Warning::slow_disk(rate(sent), rate(sent.saturating_sub(waiting)))));
                self.burst.set(None);
            }
            _ => {}
        }
        // What is there at the start, such as the kernel, is no trace.
        let trace =
            round.iter().filter(|record| matches!(record, Record::Trace(_))).map(Record::footprint).sum::<usize>();
        self.burst.set(self.burst.get().map(|(start, sent)| (start, sent + trace)));
        self.send_batch(Batch::Round(round));
    }

    /// A consumer that has gone has asked the supervisor to stop, so what it leaves is dropped.
    pub fn send_batch(&self, batch: Batch) {
        self.queue.wait_for_room(MAX_WAITING);
        let bytes = match &batch {
            Batch::Round(round) => footprint(round),
            Batch::Calls(calls) => size_of_val(&calls[..]),
            Batch::Candidate(candidate) => candidate.footprint(),
            Batch::Armed(_) | Batch::Incomplete | Batch::Undecoded => 0,
        };
        self.queue.send(batch, bytes);
    }

    /// Returns once all that has been sent has been dealt with.
    pub fn wait_until_taken(&self) {
        self.queue.send(Batch::Round(Vec::new()), 1);
        self.queue.wait_for_room(0);
    }
}
