//! Keeps many stacks in little memory, each as its innermost frame and the stack beneath that.

use rustc_hash::FxHashMap;

use super::step::Step;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(u32);

impl StackId {
    pub const EMPTY: StackId = StackId(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub beneath: StackId,
    pub step: Step,
    /// How many frames the stack has.
    pub length: u32,
}

/// A stack comes after the one beneath it.
#[derive(Debug, Default)]
pub struct StackTable {
    /// By id, from 1 on.
    entries: Vec<Entry>,
    ids: FxHashMap<(StackId, Step), StackId>,
}

impl StackTable {
    pub fn push(&mut self, beneath: StackId, step: Step) -> StackId {
        let length = self.get(beneath).map_or(0, |entry| entry.length) + 1;
        *self.ids.entry((beneath, step)).or_insert_with(|| {
            self.entries.push(Entry { beneath, step, length });
            StackId(self.entries.len() as u32)
        })
    }

    /// `None` for the empty stack.
    pub fn get(&self, id: StackId) -> Option<Entry> {
        Some(self.entries[id.index().checked_sub(1)?])
    }

    /// All but the empty stack, in the order of their ids.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The stack `id`, and each beneath it.
    pub fn unwind(&self, id: StackId) -> impl Iterator<Item = (StackId, Entry)> {
        let with_entry = |id| Some((id, self.get(id)?));
        std::iter::successors(with_entry(id), move |(_, entry)| with_entry(entry.beneath))
    }
}
