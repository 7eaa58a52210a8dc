//! Picks the pieces that a selection needs. What counts within them is decided later, on their stacks.

use std::ops::Range;
use std::sync::Arc;

use super::sequence::Sequenced;
use crate::flow::Rules;
use crate::stacks::Selection;
use crate::stream::Setup;
use crate::units::Tsc;

/// What becomes of the pieces before the selected time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Earlier {
    Skipped,
    /// Their flow gives the callers.
    Followed,
}

pub struct Picker<'a> {
    selection: &'a Selection,
    window: Range<Tsc>,
    earlier: Earlier,
    /// The stream's, with the selection. They are made for the first piece.
    rules: Option<Arc<Rules>>,
}

impl<'a> Picker<'a> {
    pub fn new(setup: &Setup, selection: &'a Selection, earlier: Earlier) -> Picker<'a> {
        Picker { selection, window: selection.window(setup), earlier, rules: None }
    }

    /// `None` for a piece after the selected time. Any other that is not needed becomes a loss.
    pub fn pick(&mut self, mut sequenced: Sequenced) -> Option<Sequenced> {
        let Sequenced::Piece { ring, piece, time, .. } = &mut sequenced else { return Some(sequenced) };
        if self.selection.is_everything() {
            return Some(sequenced);
        }
        if time.start >= self.window.end {
            return None;
        }
        let (window, tids) = (&self.window, &self.selection.tids);
        let with_selection =
            || Arc::new(Rules { window: window.clone(), tids: tids.clone(), ..Rules::clone(&piece.rules) });
        let rules = self.rules.get_or_insert_with(with_selection);
        let spans = &piece.schedule[piece.timeslice_at(time.start)..=piece.timeslice_at(time.end)];
        let is_earlier = time.end < self.window.start;
        let is_of_others = time.end != Tsc::NEVER && !spans.iter().any(|span| span.has_selected(rules));
        if is_of_others || (is_earlier && self.earlier == Earlier::Skipped) {
            return Some(Sequenced::Lost { ring: *ring, start: time.start, affected: spans.to_vec(), skipped: None });
        }
        // An earlier piece is followed for its stacks, and nothing in it is counted.
        piece.is_run_up = is_earlier;
        if !is_earlier {
            piece.rules = Arc::clone(rules);
        }
        Some(sequenced)
    }
}
