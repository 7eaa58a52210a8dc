//! Keeps many stacks in little memory, each as its innermost frame and the stack beneath that.

use rustc_hash::FxHashMap;

use super::entry::StackEntry;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(u32);

impl StackId {
    pub const EMPTY: StackId = StackId(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The innermost frame of a stack.
#[derive(Clone, Copy, Debug)]
pub struct Top {
    pub beneath: StackId,
    pub entry: StackEntry,
    /// How many frames the stack has.
    pub length: u32,
}

/// A stack comes after the one beneath it.
#[derive(Debug, Default)]
pub struct StackTable {
    /// By id, from 1 on.
    tops: Vec<Top>,
    ids: FxHashMap<(StackId, StackEntry), StackId>,
}

impl StackTable {
    pub fn push(&mut self, beneath: StackId, entry: StackEntry) -> StackId {
        let length = self.get(beneath).map_or(0, |top| top.length) + 1;
        *self.ids.entry((beneath, entry)).or_insert_with(|| {
            self.tops.push(Top { beneath, entry, length });
            StackId(self.tops.len() as u32)
        })
    }

    /// Frees what only `push` needs.
    pub fn finish(&mut self) {
        self.ids = FxHashMap::default();
    }

    /// `None` for the empty stack.
    pub fn get(&self, id: StackId) -> Option<Top> {
        Some(self.tops[id.index().checked_sub(1)?])
    }

    /// All but the empty stack, in the order of their ids.
    pub fn tops(&self) -> &[Top] {
        &self.tops
    }

    /// The stack `id`, and each beneath it.
    pub fn unwind(&self, id: StackId) -> impl Iterator<Item = (StackId, Top)> {
        let with_top = |id| Some((id, self.get(id)?));
        std::iter::successors(with_top(id), move |(_, top)| with_top(top.beneath))
    }
}
