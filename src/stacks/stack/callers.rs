//! Ties a stack to the callers that are found for it: later in this pass, or by an earlier pass.

use super::entry::{Link, StackEntry};
use super::proofs::{Findings, StretchId};
use super::table::{StackId, StackTable, Top};
use super::{Scene, Stack};
use crate::code::{Catalog, Go, Place, Role};
use crate::stacks::edge::Edge;
use crate::stacks::observer::Outcome;
use crate::x86::StackUse;

impl Stack {
    pub fn starts_unknown(&self) -> bool {
        self.frames.first().is_some_and(|frame| frame.is_unknown())
    }

    /// The frame above the marker, and how many there are from that on.
    pub fn outermost_known(&self) -> Option<(StackEntry, usize)> {
        Some((self.frames.get(1)?.entry, self.frames.len() - 1))
    }

    pub fn stretch(&self) -> Option<StretchId> {
        self.proofs.stretch()
    }

    /// Begins a stretch if one is due. A stack that is one of several suspended ones is left to the rules for those.
    #[inline]
    pub fn begin_stretch(&mut self, findings: &mut Findings) {
        let is_due = self.starts_unknown() && self.stretch().is_none() && self.resumed.is_none();
        if is_due && self.frames.get(1).is_some_and(|frame| frame.function().is_some()) {
            self.proofs.begin(&self.frames[1..], findings);
        }
    }

    /// If the running function's chain is the outermost of a stretch, takes its return `to` a place for a proof, and
    /// pops it. False if it proves nothing: a return to the start of a function is a jump, and some change stacks.
    pub(super) fn prove_caller(&mut self, to: Place, link: Link, scene: &mut Scene<'_>) -> bool {
        let is_outermost = self.stretch().is_some() && self.frames.chain_start() == 1;
        if !is_outermost || to.is_entry() || self.may_switch(StackUse::Switch, scene) {
            return false;
        }
        if scene.role(to.function) == Role::Go(Go::Exit) {
            self.proofs.prove_complete(scene.findings);
        } else {
            let returning = self.frames[1].entry.edge;
            let between = tail_callers(returning, link, scene.timer.info.catalog);
            self.proofs.prove(returning, to, link, between, scene.findings);
        }
        self.keeping_stretch(|stack| stack.pop(scene));
        true
    }

    /// Makes a `change` to the outermost frames after which the same callers lie beneath them.
    pub(super) fn keeping_stretch(&mut self, change: impl FnOnce(&mut Stack)) {
        let proofs = std::mem::take(&mut self.proofs);
        change(self);
        self.proofs = proofs;
    }

    #[cold]
    pub(super) fn interrupt_proofs(&mut self, scene: &mut Scene<'_>) {
        self.proofs.interrupt(&self.frames, scene.findings);
        // After the gap the thread may be on another coroutine's stack, with the same functions.
        if scene.suspended.get().has_coroutines {
            self.end_proofs(scene);
        }
    }

    #[cold]
    pub(super) fn end_proofs(&mut self, scene: &mut Scene<'_>) {
        let catalog = &mut *scene.timer.info.catalog;
        self.proofs.end(&self.frames, scene.findings, |function| catalog.function(function).role == Role::Startup);
    }

    /// Always takes the same `table`.
    pub fn keep(&mut self, table: &mut StackTable) -> StackId {
        let mut id = self.frames.ids.last().copied().unwrap_or_default();
        for index in self.frames.ids.len()..self.frames.len() {
            id = table.push(id, self.frames[index].entry);
            self.frames.ids.push(id);
        }
        id
    }

    /// Makes it the stack `id`. The frames that both have keep their calls. Always takes the same `table`.
    pub fn restore(&mut self, id: StackId, table: &StackTable, scene: &mut Scene<'_>) {
        let is_new = |(id, top): &(StackId, Top)| self.frames.ids.get(top.length as usize - 1) != Some(id);
        let new: Vec<(StackId, Top)> = table.unwind(id).take_while(is_new).collect();
        let length = table.get(id).map_or(0, |top| top.length as usize);
        self.frames.ids.truncate(length - new.len());
        for (id, Top { entry, .. }) in new.into_iter().rev() {
            let index = self.frames.ids.len();
            if self.frames.get(index).is_none_or(|frame| frame.entry != entry) {
                self.cut(index, Outcome::Edge, scene);
                self.push(entry, scene.tree);
            }
            self.frames.ids.push(id);
        }
        self.cut(length, Outcome::Edge, scene);
    }
}

/// The frames between a `returning` one and its caller, by the call that `link` returns to. If that called another
/// function, tail calls have led from there.
fn tail_callers(returning: Edge, link: Link, catalog: &mut Catalog) -> Vec<StackEntry> {
    let (Link::Call { returns_to }, Some(returning)) = (link, returning.function()) else { return Vec::new() };
    match catalog.callee_before(returns_to) {
        Some(called) if called != returning && catalog.function(called).role != Role::Thunk => {
            let unknown = (!catalog.leads_to(called, returning)).then_some(StackEntry::UNKNOWN);
            [StackEntry { edge: Edge::call(called), link }].into_iter().chain(unknown).collect()
        }
        _ => Vec::new(),
    }
}
