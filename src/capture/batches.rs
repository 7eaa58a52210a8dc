//! The queue from the thread that captures to the one that collects and records.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::stage::queue;
use crate::stream::{Aux, Record, Sideband, SidebandKind, Warning, footprint};

/// How many bytes may wait for the disk. After that, the rings fill and say so.
pub const MAX_WAITING: usize = 64 << 20;

/// For how long the disk may be behind before that is said, although nothing has been lost yet.
const PATIENCE: Duration = Duration::from_secs(3);

pub enum Batch {
    /// The records of one pass over the rings.
    Round(Vec<Record>),
    /// From now on, rounds have no trace.
    EndOfStreaming,
    /// The collector runs it once it has passed on the rounds before it. It holds so many `bytes`.
    Task { run: Box<dyn FnOnce() + Send>, bytes: usize },
}

pub struct Batches {
    queue: queue::Sender<Batch>,
    /// `None` after the warning.
    burst: Cell<Option<Burst>>,
}

/// The time since the queue was last empty.
#[derive(Clone, Copy)]
struct Burst {
    start: Instant,
    trace_bytes: usize,
    /// The bytes a second that had come when the queue filled. After that, they come only as fast as they leave.
    arrival: Option<f64>,
}

impl Burst {
    fn new() -> Burst {
        Burst { start: Instant::now(), trace_bytes: 0, arrival: None }
    }

    fn rate(&self, bytes: usize) -> f64 {
        bytes as f64 / self.start.elapsed().as_secs_f64()
    }
}

impl Batches {
    pub fn new(queue: queue::Sender<Batch>) -> Batches {
        Batches { queue, burst: Cell::new(Some(Burst::new())) }
    }

    /// Warns once if the queue has been full until a ring was, or for long.
    pub fn send(&self, mut round: Vec<Record>) {
        let waiting = self.queue.bytes();
        if let Some(earlier) = self.burst.take() {
            let mut burst = if waiting == 0 { Burst::new() } else { earlier };
            if waiting > MAX_WAITING && burst.trace_bytes > MAX_WAITING / 2 {
                burst.arrival.get_or_insert(burst.rate(burst.trace_bytes));
            }
            let matters = || burst.start.elapsed() > PATIENCE || round.iter().any(tells_of_full_ring);
            if let Some(arrival) = burst.arrival.filter(|_| waiting > MAX_WAITING / 2 && matters()) {
                let departure = burst.rate(burst.trace_bytes.saturating_sub(waiting));
                round.insert(0, Record::Warning(Warning::slow_disk(arrival, departure)));
            } else {
                let trace = round.iter().filter(|record| matches!(record, Record::Trace(_)));
                burst.trace_bytes += trace.map(Record::footprint).sum::<usize>();
                self.burst.set(Some(burst));
            }
        }
        self.send_batch(Batch::Round(round));
    }

    /// A consumer that has gone has asked the supervisor to stop, so what it leaves is dropped.
    pub fn send_batch(&self, batch: Batch) {
        self.queue.wait_for_room(MAX_WAITING);
        let bytes = match &batch {
            Batch::Round(round) => footprint(round),
            Batch::EndOfStreaming => 0,
            Batch::Task { bytes, .. } => *bytes,
        };
        self.queue.send(batch, bytes);
    }

    /// Returns once all that has been sent has been dealt with.
    pub fn wait_until_taken(&self) {
        self.queue.send(Batch::Round(Vec::new()), 1);
        self.queue.wait_for_room(0);
    }
}

fn tells_of_full_ring(record: &Record) -> bool {
    matches!(record, Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), .. }) if aux.has(Aux::TRUNCATED))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::{Chunk, Joint, Ring};
    use crate::units::{Cpu, Thread, TraceOffset};

    /// The warnings when trace comes faster than it is taken.
    fn warnings(last_flags: u64) -> Vec<String> {
        let (sender, receiver) = queue::new();
        let slow = receiver.inspect(|_| std::thread::sleep(Duration::from_millis(50)));
        let taker = std::thread::spawn(|| slow.collect::<Vec<_>>());
        let (batches, bytes) = (Batches::new(sender), bytes::Bytes::from(vec![0; 8 << 20]));
        let chunk = Chunk {
            ring: Ring::Cpu(Cpu(0)),
            offset: TraceOffset(0),
            reference: None,
            bytes,
            joint: Joint::Continues,
            in_file: None,
        };
        (0..16).for_each(|_| batches.send(vec![Record::Trace(chunk.clone())]));
        let aux = SidebandKind::Aux(Aux { offset: TraceOffset(0), size: 0, flags: last_flags });
        batches.send(vec![Record::Sideband(Sideband::existing(Thread::UNKNOWN, aux))]);
        drop(batches);
        let rounds = taker
            .join()
            .unwrap()
            .into_iter()
            .flat_map(|batch| if let Batch::Round(round) = batch { round } else { Vec::new() });
        rounds
            .filter_map(|record| if let Record::Warning(warning) = record { Some(warning.to_string()) } else { None })
            .collect()
    }

    #[test]
    fn the_disk_is_blamed_only_once_a_ring_has_filled() {
        assert_eq!(warnings(0), [] as [&str; 0]);
        assert!(matches!(&warnings(Aux::TRUNCATED)[..], [warning] if warning.contains("the disk is the limit")));
    }
}
