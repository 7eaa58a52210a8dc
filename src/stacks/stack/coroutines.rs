//! The rules for a thread that leaves one stack for another.
//!
//! The stack that it leaves is suspended. The one that it comes to is new, or is one of the suspended stacks that go on
//! at that place. The thread gets the frames on which all those candidates agree, with `[uncertain]` beneath, and each
//! return rules some out. A stack gets its open calls back only once it is the only candidate.

use super::entry::{Link, StackEntry};
use super::frames::Wanted;
use super::proofs::Finding;
use super::suspended::{CandidateStack, Resumed};
use super::{Scene, Stack};
use crate::code::{FunctionId, Place, Role};
use crate::stacks::call_timer::Reading;
use crate::stacks::edge::Edge;
use crate::stacks::observer::{Boundary, Outcome};

/// A coroutine calls `setjmp` shortly before it leaves its stack: at most so many frames from the top.
const SETJMP_REACH: usize = 8;

impl Stack {
    /// The running function can load the stack pointer, and has been left for `at`. Switches stacks and returns true,
    /// unless the thread is sure to be on its own stack still, as after most `longjmp`s and exceptions.
    pub(super) fn switch_stacks(&mut self, at: Place, scene: &mut Scene<'_>) -> bool {
        let Some(switcher) = self.function() else { return false };
        let role = scene.role(switcher);
        let is_library_switch = matches!(role, Role::Swap | Role::SwapOnTop);
        // An exception has been thrown from on top of a suspended stack, and lands in that.
        let is_on_top = self.frames.get(1).is_some_and(|frame| frame.entry.link == Link::Suspended);
        if is_on_top && !is_library_switch && self.frames.find(Wanted::Function(at.function)).is_none() {
            self.cut(0, Outcome::Ended, scene);
            self.come_to_stack(at, scene);
            return true;
        }
        if role == Role::Unwinder || !self.may_leave_stack(at, switcher, is_library_switch, scene) {
            return false;
        }
        self.suspend(scene);
        if role == Role::SwapOnTop {
            self.push_marker(Link::Unseen, scene.tree);
            self.enter(Link::Suspended, at, scene.tree);
        } else {
            self.come_to_stack(at, scene);
        }
        true
    }

    fn may_leave_stack(
        &mut self,
        at: Place,
        switcher: FunctionId,
        is_library_switch: bool,
        scene: &mut Scene<'_>,
    ) -> bool {
        let suspended = scene.suspended.get();
        if suspended.has_any_at(at) {
            return true;
        }
        // It looks like a plain return. It is none only if a stack that was suspended unseen goes on there too.
        if self.frames.top_link() == (Link::Call { returns_to: at }) {
            return !suspended.is_complete() && (is_library_switch || suspended.has_switched_in(switcher));
        }
        // It may be a `longjmp` within this stack, if this is the only one with a frame that it could land in.
        let has_frame = self.frames.find(Wanted::Function(at.function)).is_some();
        is_library_switch || at.is_entry() || !has_frame || !suspended.holding(at.function, SETJMP_REACH).is_empty()
    }

    /// Suspends all frames, with their calls.
    pub(super) fn suspend(&mut self, scene: &mut Scene<'_>) {
        self.close_slices(0, Boundary::Switch, scene);
        let is_known =
            |&switcher: &FunctionId| matches!(scene.role(switcher), Role::Swap | Role::SwapOnTop | Role::Go(_));
        if let Some(switcher) = self.function().filter(is_known) {
            scene.suspended.get().trust(switcher);
        }
        let Scene { suspended, timer, findings, .. } = scene;
        let suspended = suspended.for_switch(timer);
        let entries = |first: usize| self.frames[first..].iter().map(|frame| frame.entry);
        if let Some(Resumed { candidates, frames, .. }) = self.resumed.take() {
            suspended.suspend_one_of(&candidates, &entries(frames).collect::<Vec<_>>(), timer);
        } else if suspended.suspend(
            entries(0).collect(),
            self.calls.drain(..).map(|call| timer.suspend(call)).collect(),
            timer,
        ) {
            findings.add_each(Finding::MayBeHidden, &self.frames);
        }
        self.cut(0, Outcome::Switch, scene);
    }

    /// The thread has no frames, and goes on `at` a place in another stack. Unless that is where a suspended stack
    /// resumes, it may be a `longjmp` into one of its frames.
    pub(super) fn come_to_stack(&mut self, at: Place, scene: &mut Scene<'_>) {
        let is_new = at.is_entry() || scene.role(at.function) == Role::Trampoline;
        let suspended = scene.suspended.for_switch(&mut scene.timer);
        let mut candidates = suspended.resuming_at(at);
        suspended.resume(&candidates);
        if candidates.is_empty() && !is_new {
            candidates = suspended.holding(at.function, usize::MAX);
        }
        if !candidates.is_empty() {
            return self.take_up(candidates, scene.timer.reading(), scene);
        }
        if !is_new {
            self.push_marker(Link::Unseen, scene.tree);
        }
        self.enter(Link::Unseen, at, scene.tree);
    }

    /// Gives the empty stack the frames on which `candidates` agree.
    fn take_up(&mut self, candidates: Vec<CandidateStack>, at: Reading, scene: &mut Scene<'_>) {
        for entry in agreed_entries(&candidates).into_iter().rev() {
            self.push(entry, scene.tree);
        }
        let [only] = &candidates[..] else {
            self.resumed = Some(Resumed { candidates, frames: self.frames.len(), at });
            return;
        };
        for call in scene.suspended.get().take(&only.signature, &mut scene.timer) {
            if call.frame() < only.length_before {
                self.calls.push(call.resume(at));
            } else {
                // It ended while other candidates were left.
                scene.timer.abandon(call, Outcome::Switch);
            }
        }
        self.end_calls(only.length, Outcome::Ended, scene);
    }

    /// A return to `at` from a frame that was resumed rules out the candidates that would return elsewhere.
    /// True if that has applied the return.
    pub(super) fn return_among_candidates(&mut self, at: Place, scene: &mut Scene<'_>) -> bool {
        let chain_start = self.frames.chain_start();
        let Some(resumed) = self.resumed.take_if(|resumed| chain_start < resumed.frames) else { return false };
        let link = |candidate: &CandidateStack| candidate.signature[candidate.chain_start()].link;
        // A stack's first function returns to no call. One above a marker can return anywhere.
        let is_first = |candidate: &CandidateStack| candidate.chain_start() == 0;
        let fits = |candidate: &CandidateStack| link(candidate) == Link::Call { returns_to: at };
        let any_fits = resumed.candidates.iter().any(fits);
        let mut candidates = resumed.candidates.clone();
        let are_known = candidates.iter().all(|each| is_first(each) || matches!(link(each), Link::Call { .. }));
        candidates.retain(|candidate| if any_fits { fits(candidate) } else { is_first(candidate) });
        if !are_known || candidates.is_empty() {
            self.resumed = Some(resumed);
            self.stop_narrowing(scene);
            return false;
        }
        for candidate in &mut candidates {
            (candidate.length, candidate.length_before) = (candidate.chain_start(), candidate.length);
        }
        self.pop(scene);
        if any_fits && candidates.len() == resumed.candidates.len() && self.function() == Some(at.function) {
            self.resumed = Some(Resumed { candidates, frames: self.frames.len(), ..resumed });
            return true;
        }
        self.close_slices(0, Boundary::Switch, scene);
        self.frames.truncate(0);
        self.take_up(candidates, resumed.at, scene);
        if !any_fits {
            self.stop_narrowing(scene);
            self.return_from_first_function(at, scene);
        }
        true
    }

    /// The stack has been cut to `length` in some other way than by a return.
    pub(super) fn shorten_candidates(&mut self, length: usize, scene: &mut Scene<'_>) {
        let has_function = self.function().is_some();
        let Some(resumed) = self.resumed.as_mut().filter(|resumed| length < resumed.frames) else { return };
        if !has_function {
            return self.stop_narrowing(scene);
        }
        for candidate in &mut resumed.candidates {
            candidate.length -= resumed.frames - length;
        }
        resumed.frames = length;
    }

    /// It will never be known which of the candidates this stack was.
    pub(super) fn stop_narrowing(&mut self, scene: &mut Scene<'_>) {
        if let Some(resumed) = self.resumed.take() {
            scene.suspended.get().abandon_calls_of(&resumed.candidates, &mut scene.timer);
        }
    }
}

/// The frames that all `candidates` have, the innermost first. The last is a marker if they differ beneath those.
fn agreed_entries(candidates: &[CandidateStack]) -> Vec<StackEntry> {
    let mut agreed = Vec::<StackEntry>::new();
    loop {
        let depth = agreed.len() + 1;
        let mut entries =
            candidates.iter().map(|each| each.length.checked_sub(depth).map(|index| each.signature[index]));
        let first = entries.next().flatten();
        let mut common = first;
        for other in entries.filter(|&other| other != first) {
            match first.zip(other) {
                // The callers may still be the same functions, with other return addresses.
                Some((first, other)) if first.edge == other.edge && first.edge.function().is_some() => {
                    common = common.map(|entry| StackEntry { link: Link::Unseen, ..entry });
                }
                _ => {
                    // One stack has called the function, and another has jumped to it.
                    let function_of =
                        |each: &CandidateStack| each.signature[each.length.checked_sub(depth)?].edge.function();
                    let function = function_of(&candidates[0]);
                    if let Some(function) =
                        function.filter(|_| candidates.iter().all(|each| function_of(each) == function))
                    {
                        agreed.push(StackEntry { edge: Edge::call(function), link: Link::Unseen });
                    } else if let Some(last) = agreed.last_mut().filter(|last| last.link == Link::Tail) {
                        *last = StackEntry { edge: last.edge.untailed(), link: Link::Unseen };
                    }
                    agreed.push(StackEntry::UNKNOWN);
                    return agreed;
                }
            }
        }
        match common {
            Some(entry) => agreed.push(entry),
            None => return agreed,
        }
    }
}
