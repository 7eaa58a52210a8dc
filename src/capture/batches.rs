//! The queue from the thread that captures to the one that writes and sequences.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, unbounded};

use crate::stream::Record;

/// How many bytes may wait for the disk. After that, the rings fill and say so.
const MAX_WAITING: usize = 64 << 20;

/// Takes the records of one pass over the rings at a time.
pub struct Batches(Sender<Vec<Record>>, Arc<AtomicUsize>);

pub struct Queue(Receiver<Vec<Record>>, Arc<AtomicUsize>);

pub fn channel() -> (Batches, Queue) {
    let ((sender, receiver), waiting) = (unbounded(), Arc::default());
    (Batches(sender, Arc::clone(&waiting)), Queue(receiver, waiting))
}

fn footprint(batch: &[Record]) -> usize {
    batch.iter().map(Record::footprint).sum()
}

impl Batches {
    /// A consumer that has gone has asked the supervisor to stop, so what it leaves is dropped.
    pub fn send(&self, batch: Vec<Record>) {
        while self.1.load(Ordering::Relaxed) > MAX_WAITING && Arc::strong_count(&self.1) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.1.fetch_add(footprint(&batch), Ordering::Relaxed);
        let _ = self.0.send(batch);
    }
}

impl Queue {
    pub fn iter(&self) -> impl Iterator<Item = Vec<Record>> {
        self.0.iter().inspect(|batch| _ = self.1.fetch_sub(footprint(batch), Ordering::Relaxed))
    }
}
