//! Puts the callers that were found afterwards beneath the stacks that were kept without them.

use rustc_hash::FxHashMap;

use super::entry::{Link, StackEntry};
use super::proofs::{Callers, Finding, StretchId};
use super::table::{StackId, StackTable, Top};

/// What lies beneath the outermost frame of a stretch.
#[derive(Clone, Copy, Debug)]
struct Base {
    stack: StackId,
    /// `None` if no caller has been found, so that the frame keeps its own.
    link: Option<Link>,
    is_joined: bool,
}

impl Base {
    fn push(self, entry: StackEntry, table: &mut StackTable) -> StackId {
        match entry {
            StackEntry::UNKNOWN if table.get(self.stack).is_some_and(|top| top.entry == StackEntry::UNKNOWN) => {
                self.stack
            }
            StackEntry::UNKNOWN => table.push(self.stack, entry),
            _ => table.push(self.stack, self.link.map_or(entry, |link| entry.linked_by(link))),
        }
    }
}

#[derive(Debug, Default)]
pub struct Completion {
    callers: FxHashMap<StretchId, Callers>,
    bases: FxHashMap<StretchId, Base>,
    completed: FxHashMap<(StretchId, StackId), StackId>,
}

impl Completion {
    pub fn add(&mut self, finding: &Finding) {
        match *finding {
            Finding::Callers(stretch, ref callers) => drop(self.callers.insert(stretch, callers.clone())),
            Finding::End { stretch, is_complete: true } => {
                self.bases.insert(stretch, Base { stack: StackId::EMPTY, link: None, is_joined: false });
            }
            _ => {}
        }
    }

    /// `stack` with the callers of its `stretch` in place of its marker, and whether any of those comes from a join.
    /// All findings must have been added.
    pub fn complete(&mut self, stack: StackId, stretch: StretchId, table: &mut StackTable) -> (StackId, bool) {
        let base = self.base(stretch, table);
        // The stack's first frame is the marker, and its second the stretch's outermost frame.
        let is_new = |(id, top): &(StackId, Top)| top.length > 1 && !self.completed.contains_key(&(stretch, *id));
        let new: Vec<(StackId, Top)> = table.unwind(stack).take_while(is_new).collect();
        for (id, Top { beneath, entry, length }) in new.into_iter().rev() {
            let completed = match length {
                2 => base.push(entry, table),
                _ => table.push(self.completed[&(stretch, beneath)], entry),
            };
            self.completed.insert((stretch, id), completed);
        }
        (self.completed.get(&(stretch, stack)).copied().unwrap_or(stack), base.is_joined)
    }

    fn base(&mut self, mut stretch: StretchId, table: &mut StackTable) -> Base {
        let mut inner = Vec::new();
        while let Some(callers) = self.callers.remove(&stretch) {
            inner.push((std::mem::replace(&mut stretch, callers.under), callers));
        }
        let unknown = || Base { stack: table.push(StackId::EMPTY, StackEntry::UNKNOWN), link: None, is_joined: false };
        let mut base = *self.bases.entry(stretch).or_insert_with(unknown);
        for (stretch, Callers { frames, link, is_join, .. }) in inner.into_iter().rev() {
            if let [outermost, others @ ..] = &frames[..] {
                let stack = base.push(*outermost, table);
                let stack = others.iter().fold(stack, |stack, &entry| table.push(stack, entry));
                base = Base { stack, link: Some(link), is_joined: base.is_joined || is_join };
            }
            self.bases.insert(stretch, base);
        }
        base
    }
}
