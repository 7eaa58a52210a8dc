//! The queue from the thread that captures to the one that collects and records.

use crate::stage::queue;
use crate::stream::{Record, footprint};

/// How many bytes may wait for the disk. After that, the rings fill and say so.
const MAX_WAITING: usize = 64 << 20;

/// Takes the records of one pass over the rings at a time.
pub struct Batches(pub queue::Sender<Vec<Record>>);

impl Batches {
    /// A consumer that has gone has asked the supervisor to stop, so what it leaves is dropped.
    pub fn send(&self, batch: Vec<Record>) {
        self.0.wait_for_room(MAX_WAITING);
        let bytes = footprint(&batch);
        self.0.send(batch, bytes);
    }
}
