//! Joins snapshots and samples, which start anywhere and may overlap, into a trace with known breaks.

use memchr::memmem;
use rustc_hash::FxHashMap;

use crate::pt::packet::PSB;
use crate::pt::sync::find_psb;
use crate::stream::{Chunk, Joint, Record, Ring};
use crate::units::TraceOffset;

/// A ring's latest snapshot.
#[derive(Debug, Default)]
struct Previous {
    /// Its bytes, from the first PSB on.
    bytes: Vec<u8>,
    /// The offset at which the file says that it ends, padding included.
    end: u64,
    /// How many of the ring's bytes have been passed on, which is the offset of the next chunk.
    passed: u64,
}

#[derive(Debug, Default)]
pub struct SnapshotJoiner(FxHashMap<Ring, Previous>);

impl SnapshotJoiner {
    /// The part of `chunk` that has not been seen yet; `None` if it has no PSB to start from. `is_snapshot` is false
    /// for a sample, whose offset means nothing.
    pub fn join(&mut self, mut chunk: Chunk, is_snapshot: bool) -> Option<Chunk> {
        let previous = self.0.entry(chunk.ring).or_default();
        let end = chunk.end().0;
        // A ring that has not wrapped is read from where it was left.
        let padding = previous.end.wrapping_sub(chunk.offset.0);
        let is_adjacent = is_snapshot && padding < 8 && (previous.passed != 0 || chunk.bytes.starts_with(&PSB));
        previous.end = end;
        if is_adjacent {
            previous.bytes.truncate(previous.bytes.len().saturating_sub(padding as usize));
            previous.bytes.extend(&chunk.bytes);
        } else {
            let bytes = chunk.bytes.split_off(find_psb(&chunk.bytes)?);
            let repeated = overlap(&previous.bytes, &bytes);
            chunk.joint = if repeated.is_some() { Joint::Continues } else { Joint::AfterUnsaved };
            chunk.bytes = bytes.slice(repeated.unwrap_or(0)..);
            if !chunk.bytes.is_empty() {
                previous.bytes = bytes.to_vec();
            }
        }
        chunk.offset = TraceOffset(previous.passed);
        previous.passed += chunk.bytes.len() as u64;
        Some(chunk)
    }
}

/// `records` as they would be read from a recording of snapshots.
pub fn join_snapshots(records: Vec<Record>) -> impl Iterator<Item = Record> {
    let mut joiner = SnapshotJoiner::default();
    records.into_iter().filter_map(move |record| match record {
        Record::Trace(chunk) => joiner.join(chunk, true).map(Record::Trace),
        other => Some(other),
    })
}

/// How many bytes at the start of `new` repeat the end of `old`, ignoring the padding of `old`.
/// `new` starts with a PSB.
fn overlap(old: &[u8], new: &[u8]) -> Option<usize> {
    // So many bytes from a PSB on include a TSC packet and are as good as unique, so few places are compared in full.
    const KEY_LENGTH: usize = 64;
    const MAX_TRIES: usize = 16;
    let padding = old.iter().rev().take(7).take_while(|&&byte| byte == 0).count();
    let starts_alike =
        |&start: &usize| old[start..old.len() - padding].iter().zip(new).take(KEY_LENGTH).all(|(old, new)| old == new);
    memmem::find_iter(old, &PSB).filter(starts_alike).take(MAX_TRIES).find_map(|start| {
        let common = old[start..].iter().zip(new).take_while(|(old, new)| old == new).count();
        (start + common >= old.len() - padding || common == new.len()).then_some(common)
    })
}
