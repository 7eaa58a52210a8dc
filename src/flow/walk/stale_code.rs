//! Keeps out the flow that a stale snapshot of JIT code may have invented.
//!
//! Stale code sends the walker astray, often into a file's code, and the trace contradicts it only later. Until then a
//! stray flow can fit the trace by chance. So a piece that can reach a snapshot is walked twice. A trial walk, which
//! reports nothing, finds the PSB periods with such a contradiction. In those, the real walk gives the flow up from
//! where a snapshot first runs to the last contradiction, or to the last entry into a snapshot if that comes later.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::state::SnapshotTrial;
use super::{State, Walk};
use crate::flow::blocks::Blocks;
use crate::flow::loss::Loss;
use crate::units::Address;

impl Walk {
    /// Has `finish` take a trial walk to its end, if the piece needs one. Call this before the first step.
    pub(in crate::flow) fn try_out(&mut self, finish: impl FnOnce(&mut Walk)) {
        if self.piece.schedule.iter().any(|timeslice| timeslice.space.has_had_snapshot()) {
            let mut trial = Walk::of_shared(Arc::clone(&self.piece), self.reader.engine());
            trial.stale_code.trial = Some(SnapshotTrial::default());
            finish(&mut trial);
            self.stale_code.doubts = trial.stale_code.doubts;
        }
    }

    /// Whether the flow is in doubt now, or later in this period.
    #[inline]
    pub(super) fn has_doubt_ahead(&self) -> bool {
        self.doubt().is_some_and(|doubt| self.reader.cursor().item <= *doubt.end())
    }

    #[inline]
    pub(super) fn is_in_doubt(&self) -> bool {
        self.doubt().is_some_and(|doubt| doubt.contains(&self.reader.cursor().item) && self.can_reach_snapshot())
    }

    #[inline]
    fn doubt(&self) -> Option<&RangeInclusive<u32>> {
        self.stale_code.doubts.get(&self.reader.period_number()).filter(|_| self.stale_code.trial.is_none())
    }

    fn can_reach_snapshot(&self) -> bool {
        self.running.guest().is_none() && self.running.timeslice().space.has_had_snapshot()
    }

    /// `None` in the real walk.
    #[inline]
    fn trial(&mut self) -> Option<&mut SnapshotTrial> {
        let period = self.reader.period_number();
        let trial = self.stale_code.trial.as_mut()?;
        if trial.period != period {
            *trial = SnapshotTrial { period, ..SnapshotTrial::default() };
        }
        Some(trial)
    }

    /// Call this after each step of the walker.
    #[inline]
    pub(super) fn note_snapshot(&mut self, blocks: &Blocks) {
        let now = self.reader.cursor().item;
        if let State::At(id) = self.state
            && let Some(trial) = self.trial().filter(|_| blocks.is_snapshot(id))
        {
            trial.first_snapshot.get_or_insert(now);
        }
    }

    /// Call this at each `loss`. A trial walk puts a contradiction down to a snapshot, if one has run in the period.
    pub(super) fn note_loss(&mut self, loss: &Loss) {
        let Some(&mut SnapshotTrial { period, first_snapshot, searched }) = self.trial() else { return };
        if !matches!(loss, Loss::Mismatch(_) | Loss::UnknownInstruction(..)) || !self.can_reach_snapshot() {
            return;
        }
        let now = self.reader.cursor().item;
        let items = self.reader.period().items();
        let enters_snapshot = |item: &u32| items[*item as usize].tip().is_some_and(|to| self.is_snapshot(to));
        let entry = (searched..first_snapshot.unwrap_or(now)).find(enters_snapshot);
        let first_snapshot = entry.map(|item| item + 1).or(first_snapshot);
        // The code is known to be stale by now, so what follows a later entry is in doubt even if it fits.
        let last_entry = || (now..items.len() as u32).rfind(enters_snapshot).map_or(0, |item| item + 1);
        let last = || self.stale_code.doubts.get(&period).map_or_else(last_entry, |doubt| *doubt.end());
        let doubt = first_snapshot.map(|first| first..=last().max(now));
        self.stale_code.doubts.extend(doubt.map(|doubt| (period, doubt)));
        self.stale_code.trial = Some(SnapshotTrial { period, first_snapshot, searched: now });
    }

    fn is_snapshot(&self, address: Address) -> bool {
        self.running.timeslice().space.mapping(address).is_some_and(|mapping| mapping.is_snapshot())
    }
}
