//! The rule for V8's on-stack replacement, by which a call goes on in a higher tier in the middle of a loop.

use super::{Scene, Stack};
use crate::code::{Place, Role};
use crate::stacks::observer::Outcome;

impl Stack {
    /// V8's builtin returns into the new code, which takes over the frame of the old. False if this is something else.
    pub(super) fn replace_on_stack(&mut self, at: Place, scene: &mut Scene<'_>) -> bool {
        if self.running_role(scene) != Role::OnStackReplacement {
            return false;
        }
        let mut beneath = (0..self.frames.len() - 1).rev();
        let Some(old) = beneath.find(|&index| self.role_at(index, scene) != Role::BytecodeHandler) else {
            return false;
        };
        let catalog = &mut *scene.timer.info.catalog;
        let is_other_tier = self.frames[old].function().is_some_and(|function| {
            function != at.function && catalog.first_tier(function) == catalog.first_tier(at.function)
        });
        if is_other_tier {
            self.cut(old + 1, Outcome::Ended, scene);
        }
        is_other_tier
    }
}
