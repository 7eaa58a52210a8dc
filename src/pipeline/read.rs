//! Reads a file, and finds its code, on a thread of its own and a little ahead of the sequencer.

use crate::stage::{self, queue};
use crate::stream::Record;

/// Records go over at the end of each round, or when they hold this many bytes.
const BATCH_BYTES: usize = 256 << 10;
/// Little enough to be still in the cache when the sequencer comes to it.
pub const MAX_READ_AHEAD: usize = 1 << 20;

/// Yields `records`, which are taken on the thread `pt-read`. That shows each batch to `inspect` first.
pub fn read_ahead(
    mut records: impl Iterator<Item = Record> + Send + 'static,
    inspect: impl Fn(&[Record]) + Send + 'static,
) -> impl Iterator<Item = Record> + Send {
    let (sender, batches) = queue::new();
    // Whoever stops early does not wait for this thread, which may be stuck on a pipe.
    let reader = stage::spawn("read", move || {
        while let Some((batch, bytes)) = next_batch(&mut records) {
            inspect(&batch);
            if !sender.send(batch, bytes) {
                return;
            }
            sender.wait_for_room(MAX_READ_AHEAD);
        }
    });
    // A panic of the reader must not pass for the end of the file.
    let end = std::iter::once_with(move || stage::outcome(reader.join())).filter_map(|()| None);
    batches.flatten().chain(end)
}

fn next_batch(records: &mut impl Iterator<Item = Record>) -> Option<(Vec<Record>, usize)> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    for record in records {
        bytes += record.footprint();
        batch.push(record);
        if bytes >= BATCH_BYTES || matches!(batch.last(), Some(Record::Round)) {
            break;
        }
    }
    (!batch.is_empty()).then_some((batch, bytes))
}

pub type Records<'a> = Box<dyn Iterator<Item = Record> + Send + 'a>;
