//! Follows a recording whose trace unit was paused outside of one function's calls.

use rustc_hash::FxHashMap;

use super::observer::Outcome;
use super::stack::{Scene, Stack};
use super::tally::Run;
use super::task::TaskId;
use crate::code::Place;
use crate::flow::{Arrival, Opening};
use crate::stream::Gap;

#[derive(Debug, Default)]
pub struct Gate {
    /// Where tasks were stopped under the function, at a place that may have closed the gate.
    stopped: FxHashMap<TaskId, Place>,
    /// Those that have been found, for the profile to take.
    pub gaps: Vec<Gap>,
}

impl Gate {
    /// The gate opens at a call of the function, after flow that was not traced.
    pub fn open(opening: &Opening, stack: &mut Stack, scene: &mut Scene<'_>) -> Opening {
        let is_named = scene.timer.selector.region.patterns_of(opening.at.function, scene.timer.info.catalog) & 1 != 0;
        if !(opening.how == Arrival::Resume && opening.at.is_entry() && is_named) || scene.is_behind_gate(stack) {
            return *opening;
        }
        stack.forget(Outcome::Edge, scene);
        Opening { how: Arrival::Unfiltered, ..*opening }
    }

    /// The gate closes where calls of the function return to. In a recursion, that can be under another call.
    pub fn watch(&mut self, id: TaskId, Run { opening, left_at, .. }: &Run, starts_behind_gate: bool) {
        if self.stopped.remove(&id).is_some_and(|place| place != opening.at) {
            self.gaps.push(Gap::gate_closed_early());
        }
        if opening.how == Arrival::Return && *left_at == Some(opening.at) && starts_behind_gate {
            self.stopped.insert(id, opening.at);
        }
    }

    /// The stream has been followed to its end.
    pub fn finish(&mut self) {
        self.gaps.extend(self.stopped.drain().map(|_| Gap::gate_closed_early()));
    }
}
