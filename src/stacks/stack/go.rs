//! The rules for Go's runtime, whose functions are known by their names.
//!
//! A goroutine leaves its stack for its thread's scheduler stack by `mcall` or `morestack`, and `gogo` comes back to
//! some goroutine, on any thread. `systemstack` and cgo change stacks too, but they return, so their calls simply nest.

use super::entry::{Link, StackEntry};
use super::{Scene, Stack};
use crate::code::{Go, Place, Role};
use crate::stacks::observer::{Boundary, Outcome};

/// How far beneath the function that gives up a goroutine its `morestack` can be.
const MAX_SCHEDULER_FRAMES: usize = 8;

impl Stack {
    /// From here on another thread can take the goroutine up, so it is suspended now. The scheduler goes on, on a stack
    /// that starts at the `mcall` or `morestack`.
    pub(super) fn give_up_goroutine(&mut self, scene: &mut Scene<'_>) {
        let mut innermost = (0..self.frames.len()).rev().take(MAX_SCHEDULER_FRAMES);
        let is_exit = |&index: &usize| matches!(self.role_at(index, scene), Role::Go(Go::Mcall | Go::Morestack));
        let Some(exit) = innermost.find(is_exit) else { return };
        let first = self.frames.chain_start_of(exit);
        let caller = match first.checked_sub(1) {
            Some(caller) => self.role_at(caller, scene),
            // This is the scheduler's stack already.
            None => return,
        };
        // A recovered panic goes straight back to its goroutine.
        if caller == Role::Go(Go::Panic) && self.role_at(exit, scene) == Role::Go(Go::Mcall) {
            return;
        }
        let mut scheduler: Vec<StackEntry> = self.frames[first..].iter().map(|frame| frame.entry).collect();
        scheduler[0].link = Link::Unseen;
        let calls = self.calls.split_off(self.calls.partition_point(|call| call.frame <= first));
        self.close_slices(first + 1, Boundary::Switch, scene);
        self.frames.truncate(first + 1);
        if caller == Role::Go(Go::Exit) {
            self.cut(0, Outcome::Ended, scene);
        } else {
            self.suspend(scene);
        }
        for entry in scheduler {
            self.push(entry, scene.tree);
        }
        self.calls.extend(calls.into_iter().map(|call| call.moved_to(call.frame - first)));
    }

    /// `gogo` has jumped to `at`.
    pub(super) fn run_goroutine(&mut self, at: Place, scene: &mut Scene<'_>) {
        let caller = self.frames.caller().map(|(index, _)| self.role_at(index, scene));
        if caller == Some(Role::Go(Go::Continue)) {
            // The goroutine's frames are still beneath: its stack has grown, or it has recovered from a panic.
            if !self.return_past_frames(at, Outcome::Ended, scene) {
                self.unwind_to(at, Outcome::Ended, scene);
            }
        } else {
            // The scheduler never returns. It starts afresh at the next `mcall`.
            self.cut(0, Outcome::Ended, scene);
            self.come_to_stack(at, scene);
        }
    }
}
