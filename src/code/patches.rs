//! The kernel's changes to its own text, each with its time.

use std::collections::BTreeMap;

use super::object::ObjectId;
use crate::units::{FileOffset, Tsc};

/// Longer changes are kept in parts of this size, which bounds the search for those that reach an address.
const MAX_LENGTH: usize = 16;
/// How many pokes are kept for each site. Earlier ones concern trace that has long been decoded.
const MAX_HISTORY: usize = 256;

/// One change, as a `PERF_RECORD_TEXT_POKE` gives it.
#[derive(Clone, Debug)]
struct Poke {
    time: Tsc,
    old: Box<[u8]>,
    new: Box<[u8]>,
}

/// The pokes by object and offset. The copy of the text may be from any time, so a patched site's bytes come from its
/// pokes alone.
#[derive(Clone, Debug, Default)]
pub struct Patches {
    sites: BTreeMap<(ObjectId, u64), Vec<Poke>>,
    /// Grows whenever a byte is patched for the first time, which makes disassembled blocks stale.
    pub extent: usize,
    /// Grows with every poke.
    pub version: usize,
}

impl Patches {
    /// Pokes must come in order of time.
    pub(super) fn add(&mut self, object: ObjectId, offset: FileOffset, time: Tsc, old: &[u8], new: &[u8]) {
        for (index, (old, new)) in old.chunks(MAX_LENGTH).zip(new.chunks(MAX_LENGTH)).enumerate() {
            let pokes = self.sites.entry((object, offset.0.wrapping_add((index * MAX_LENGTH) as u64))).or_default();
            self.extent += usize::from(pokes.iter().all(|poke| poke.new.len() < new.len()));
            if pokes.len() == MAX_HISTORY {
                pokes.remove(0);
            }
            pokes.push(Poke { time, old: old.into(), new: new.into() });
        }
        self.version += 1;
    }

    /// The pokes that may reach `offset` or the `length` bytes after it, with the offset of each.
    fn near(&self, object: ObjectId, offset: u64, length: u64) -> impl Iterator<Item = (u64, &Poke)> {
        let range = (object, offset.saturating_sub(MAX_LENGTH as u64))..(object, offset.saturating_add(length));
        self.sites.range(range).flat_map(|(&(_, start), pokes)| pokes.iter().map(move |poke| (start, poke)))
    }

    /// How many bytes from `offset` on have never been patched.
    pub fn untouched(&self, object: ObjectId, offset: FileOffset) -> u64 {
        let reaches = |&(start, poke): &(u64, &Poke)| start.saturating_add(poke.new.len() as u64) > offset.0;
        self.near(object, offset.0, u64::MAX)
            .find(reaches)
            .map_or(u64::MAX, |(start, _)| start.saturating_sub(offset.0))
    }

    /// Makes `bytes`, which lie at `offset`, what they were at `time`.
    pub fn apply(&self, object: ObjectId, offset: FileOffset, bytes: &mut [u8], time: Tsc) {
        let mut pokes: Vec<(u64, &Poke)> = self.near(object, offset.0, bytes.len() as u64).collect();
        pokes.sort_by_key(|(_, poke)| poke.time);
        let (done, to_come) = pokes.split_at(pokes.partition_point(|(_, poke)| poke.time <= time));
        // Undo the later pokes from the last one back, and then redo the earlier ones in order.
        let undone = to_come.iter().rev().map(|&(start, poke)| (start, &poke.old));
        for (start, patch) in undone.chain(done.iter().map(|&(start, poke)| (start, &poke.new))) {
            for (index, &byte) in patch.iter().enumerate() {
                if let Some(slot) = bytes.get_mut((start.wrapping_sub(offset.0) as usize).wrapping_add(index)) {
                    *slot = byte;
                }
            }
        }
    }
}
