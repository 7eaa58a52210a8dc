//! The rules of stack repair: what happens to a stack when the flow does not simply nest.
//!
//! Every run starts with an [`Arrival`], which [`Stack::arrive`] hands to one rule. Afterwards the stack is right, or
//! shows [`Marker::Uncertain`] where frames may be missing. No rule guesses between two stacks that both fit.

use super::entry::{Link, StackEntry, in_kernel};
use super::frames::{Found, Wanted};
use super::proofs::Finding;
use super::{Scene, Stack};
use crate::code::kernel_names::is_interrupt_stub;
use crate::code::{Go, Place, Role, Space};
use crate::flow::{Arrival, Opening, TailCall};
use crate::stacks::called::Called;
use crate::stacks::edge::{Edge, Marker};
use crate::stacks::observer::Outcome;
use crate::x86::{Class, StackUse};

/// How far beneath the point at which a thread's trace stops its `__schedule` can be.
const MAX_TRACER_FRAMES: usize = 24;

impl Stack {
    /// A run starts. Returns whether it starts with a call to count.
    pub fn arrive(&mut self, opening: &Opening, called: &Called, scene: &mut Scene<'_>) -> bool {
        let &Opening { mut how, at, .. } = opening;
        if matches!(how, Arrival::Resume | Arrival::Switch) && in_kernel(at) && self.left_at != Some(at) {
            self.drop_tracer_frames(scene);
        }
        scene.timer.advance(opening.stamp.time);
        if self.is_execing && !in_kernel(at) {
            how = self.finish_exec(how, scene);
        }
        if self.has_missed_thread_start(at) {
            self.forget(Outcome::Gap, scene);
        }
        match how {
            // After a VM exit, KVM calls the handler of the host's interrupt, which leaves by IRET as always.
            Arrival::SystemReturn if in_kernel(at) && self.frames.top_link() == (Link::Call { returns_to: at }) => {
                self.pop(scene)
            }
            Arrival::SystemReturn => self.return_from_system(at, Outcome::Ended, called, scene),
            _ if self.is_leaving_kernel(at) => self.return_from_system(at, Outcome::Edge, called, scene),
            _ if self.function().is_none() => self.enter_first_function(how, at, scene),
            Arrival::VmEntry => self.enter_guest(at, called, scene),
            // The host goes on at an address of its choosing, in the frame that entered the guest.
            Arrival::VmExit => {}
            Arrival::Unfiltered => self.come_into_filter(at, scene),
            Arrival::Resume if in_kernel(at) && self.left_at != Some(at) => self.resume_elsewhere_in_kernel(at, scene),
            Arrival::Resume | Arrival::Switch | Arrival::UnknownThread => self.resume(at, called, scene),
            Arrival::Return | Arrival::StackSwitch { .. } if self.replace_on_stack(at, scene) => {}
            Arrival::Return => self.return_to(at, scene),
            Arrival::Jump { same_object } => self.jump(at, same_object, scene),
            Arrival::StackSwitch { is_return } => self.switch_stack(at, is_return, scene),
            Arrival::Yield => self.give_up_goroutine(scene),
        }
        // The rules find the frame. If another function runs in it now, that one got there by a jump.
        match self.function() {
            Some(function) if function == at.function => {}
            Some(_) => self.tail(at.function, TailCall::IntoMiddle, scene),
            None => self.find_running(at, scene.tree),
        }
        std::mem::take(&mut self.has_entered) && how != Arrival::Switch
    }

    // The start of a program or a thread.

    /// Exec: the new program starts on an empty stack, and returns from no system call. Returns how it arrives instead.
    fn finish_exec(&mut self, how: Arrival, scene: &mut Scene<'_>) -> Arrival {
        if let Some(entry) = self.frames.kernel_entry().filter(|_| how == Arrival::SystemReturn) {
            self.end_through(entry, Outcome::Ended, scene);
        }
        self.cut(0, Outcome::Open, scene);
        *self = Stack::new(self.root);
        if how == Arrival::SystemReturn { Arrival::Resume } else { how }
    }

    /// Whether a thread's first run starts anywhere but where the thread was to start, so that it may have callers.
    fn has_missed_thread_start(&self, at: Place) -> bool {
        self.frames.is_empty() && self.left_at.map_or(in_kernel(at) && !at.is_entry(), |expected| expected != at)
    }

    /// No function is running, only the root or a marker. Code outside an address filter may have run on top of that.
    fn enter_first_function(&mut self, how: Arrival, at: Place, scene: &mut Scene<'_>) {
        if how == Arrival::Unfiltered {
            self.mark_uncertain(scene);
        }
        if how == Arrival::Unfiltered && at.is_entry() {
            return self.enter(Link::Unseen, at, scene.tree);
        }
        self.find_running(at, scene.tree);
        self.has_entered = at.is_entry() && self.left_at != Some(at);
    }

    // The kernel, guests and address filters.

    /// Whether user code follows the kernel's, although the return itself was not traced.
    fn is_leaving_kernel(&self, at: Place) -> bool {
        let was_in_kernel = self.function().is_none_or(|id| id.space().is_kernel());
        was_in_kernel && !in_kernel(at) && self.frames.kernel_entry().is_some()
    }

    /// A return from a system call or an interrupt drops all frames back to the latest one from the privilege of `at`.
    /// The thread then resumes there, which may turn out to be the start or the end of a signal handler.
    fn return_from_system(&mut self, at: Place, outcome: Outcome, called: &Called, scene: &mut Scene<'_>) {
        match self.frames.iter().rposition(|frame| frame.is_system_from(in_kernel(at))) {
            Some(index) => {
                if let Link::System { returns_to } = self.frames[index].entry.link {
                    self.left_at = Some(returns_to);
                }
                self.end_through(index, outcome, scene);
            }
            None if outcome == Outcome::Ended
                && self.function().is_some_and(|id| id.space().is_kernel())
                && self.prove_caller(at, Link::System { returns_to: at }, scene) => {}
            None if in_kernel(at) => self.mark_uncertain(scene),
            // User code has used IRET as a jump.
            None if self.function().is_some_and(|id| !id.space().is_kernel()) => return self.jump(at, true, scene),
            None => self.forget(Outcome::Switch, scene),
        }
        if self.function().is_none() {
            self.enter_first_function(Arrival::SystemReturn, at, scene)
        } else if in_kernel(at) && self.left_at != Some(at) && self.frames.top_link() == (Link::Call { returns_to: at })
        {
            // The handler of a kprobe has done the work of the RET that it replaces.
            self.pop(scene)
        } else {
            self.resume(at, called, scene)
        }
    }

    /// A task's own trace stops inside the PT driver as the task is switched out, and starts in it again. The driver's
    /// frames are dropped before the time away is charged, so that it goes to `__schedule`.
    fn drop_tracer_frames(&mut self, scene: &mut Scene<'_>) {
        let mut is_switching = false;
        for index in (0..self.frames.len()).rev().take(MAX_TRACER_FRAMES) {
            match self.role_at(index, scene) {
                Role::SwitchOut | Role::Switch => is_switching = true,
                Role::Schedule if is_switching => return self.cut(index + 1, Outcome::Edge, scene),
                _ => {}
            }
        }
    }

    /// A VM entry. If the guest does not go on where it exited but at the start of a kernel function, the hypervisor
    /// has injected an interrupt or a fault.
    fn enter_guest(&mut self, at: Place, called: &Called, scene: &mut Scene<'_>) {
        let is_stub =
            |scene: &mut Scene<'_>| is_interrupt_stub(&scene.timer.info.catalog.function(at.function).name.text);
        match self.left_at {
            Some(returns_to) if returns_to != at && in_kernel(at) && (at.is_entry() || is_stub(scene)) => {
                self.enter(Link::System { returns_to }, at, scene.tree);
            }
            _ => self.resume(at, called, scene),
        }
    }

    /// The edge of an address filter: code outside the filter has returned to `at`, or has called it.
    fn come_into_filter(&mut self, at: Place, scene: &mut Scene<'_>) {
        // The call that left the filter has returned.
        if self.left_at == Some(at) {
            return;
        }
        if !at.is_entry() {
            return self.return_to(at, scene);
        }
        match self.left_at.filter(|left_at| !left_at.is_entry()) {
            // A callback. The call that left the filter is still open, with unseen frames above it.
            Some(returns_to) => self.push_marker(Link::Call { returns_to }, scene.tree),
            None => self.mark_uncertain(scene),
        }
        self.enter(Link::Unseen, at, scene.tree);
    }

    // Tracing comes on again, and signals.

    /// Tracing or decoding takes the thread up again. As a rule that is where it stopped, and nothing changes.
    fn resume(&mut self, at: Place, called: &Called, scene: &mut Scene<'_>) {
        let was_in_handler = self.left_at != Some(at) && self.finish_sigreturn(scene);
        let is_same_function = self.function() == Some(at.function);
        // Under a probe, the kernel does the work of a direct branch itself.
        let from = self.left_at.filter(|&from| from != at && !was_in_handler);
        match from.and_then(|from| scene.timer.info.catalog.direct_branch(from, at)) {
            Some((Class::Call, returns_to)) => return self.enter(Link::Call { returns_to }, at, scene.tree),
            Some(_) if !is_same_function => return self.tail(at.function, TailCall::direct(at.is_entry()), scene),
            _ => {}
        }
        // A restarted system call, or the instruction after a trap, is elsewhere in the same function.
        if self.left_at == Some(at) || (is_same_function && !at.is_entry()) {
            return;
        }
        if in_kernel(at) {
            return self.resume_elsewhere_in_kernel(at, scene);
        }
        let catalog = &mut *scene.timer.info.catalog;
        if catalog.is_rseq_abort(at) {
            return self.tail(at.function, TailCall::IntoMiddle, scene);
        }
        let is_ordinary = self.function().is_some_and(|caller| called.is_ordinary(caller, at.function, catalog));
        match self.left_at {
            // The handler has changed the registers, so that the interrupted code seems to have made a call.
            Some(returns_to) if was_in_handler && scene.role(at.function) == Role::Go(Go::Injected) => {
                self.enter(Link::Call { returns_to }, at, scene.tree);
            }
            _ if was_in_handler && !at.is_entry() => self.unwind_to(at, Outcome::Ended, scene),
            // A function that also runs here in the ordinary way is no handler.
            _ if at.is_entry() && !is_same_function && !is_ordinary => self.enter_signal_handler(at, scene),
            // Trace is missing, or went to another thread.
            _ => {
                scene.suspended.get().forget(Outcome::Gap, &mut scene.timer);
                if at.is_entry() {
                    self.lose_track(at, Outcome::Gap, scene)
                } else {
                    self.unwind_to(at, Outcome::Gap, scene)
                }
            }
        }
    }

    /// The driver's own instructions between stopping and starting the trace are never seen, so kernel frames may be
    /// missing. Even the same function, such as `native_write_msr`, has other callers by then.
    fn resume_elsewhere_in_kernel(&mut self, at: Place, scene: &mut Scene<'_>) {
        if self.left_at.is_none() {
            self.forget(Outcome::Gap, scene);
        } else if self.running_role(scene) == Role::Schedule {
            self.push_marker(Link::Unseen, scene.tree);
        } else {
            self.mark_uncertain(scene);
        }
        self.enter(Link::Unseen, at, scene.tree);
    }

    /// A signal: user code resumes at the start of another function, which goes under [`Marker::Signal`].
    fn enter_signal_handler(&mut self, at: Place, scene: &mut Scene<'_>) {
        let link = Link::Signal { interrupted: self.left_at.take(), returning: false };
        self.push(StackEntry { edge: Edge::marker(Marker::Signal), link }, scene.tree);
        self.enter(Link::Unseen, at, scene.tree);
    }

    /// If the running function was started for a signal: the marker's index, what was interrupted, and whether the
    /// handler has returned.
    fn signal(&self) -> Option<(usize, Option<Place>, bool)> {
        let (index, caller) = self.frames.caller()?;
        let Link::Signal { interrupted, returning } = caller.entry.link else { return None };
        Some((index, interrupted, returning))
    }

    /// If the trampoline was running, it has made its `sigreturn`, and the interrupted code is next.
    fn finish_sigreturn(&mut self, scene: &mut Scene<'_>) -> bool {
        let Some((marker, interrupted, true)) = self.signal() else { return false };
        self.cut(marker, Outcome::Ended, scene);
        self.left_at = interrupted;
        true
    }

    // Returns and jumps.

    /// A return that its run could not match. As a rule it ends the top frame, a call from an earlier run.
    fn return_to(&mut self, at: Place, scene: &mut Scene<'_>) {
        if self.resumed.is_some() && self.return_among_candidates(at, scene) {
            return;
        }
        match (self.frames.top_link(), self.signal()) {
            (Link::Call { returns_to }, _) if returns_to == at => self.pop(scene),
            // The trampoline that calls `sigreturn` takes the handler's place under the marker.
            (_, Some((marker, interrupted, false))) => {
                self.cut(marker, Outcome::Ended, scene);
                let link = Link::Signal { interrupted, returning: true };
                self.push(StackEntry { edge: Edge::marker(Marker::Signal), link }, scene.tree);
            }
            (Link::Suspended, _) => {
                self.cut(0, Outcome::Ended, scene);
                self.come_to_stack(at, scene);
            }
            // A retpoline calls, replaces the return address and returns. Together that is one jump.
            (Link::Call { returns_to }, _) if self.is_retpoline(returns_to, scene) => {
                self.pop(scene);
                self.jump(at, true, scene);
            }
            _ => self.return_elsewhere(at, scene),
        }
    }

    /// Whether the running function has called into its own middle or, in a PLT, has been called from a stub.
    fn is_retpoline(&self, returns_to: Place, scene: &mut Scene<'_>) -> bool {
        self.running_role(scene) == Role::Binder
            || scene.role(returns_to.function) == Role::Thunk
            || (self.function() == Some(returns_to.function) && scene.timer.info.catalog.follows_inner_call(returns_to))
    }

    /// A return that does not go to the top frame. The explanations are tried from the likeliest on.
    fn return_elsewhere(&mut self, at: Place, scene: &mut Scene<'_>) {
        let link = self.frames.top_link();
        let is_known = matches!(link, Link::Call { .. });
        if self.finish_binding(at, scene)
            || (is_known && self.may_switch(StackUse::Derive, scene) && self.switch_stacks(at, scene))
            || self.return_past_frames(at, Outcome::Ended, scene)
        {
            return;
        }
        let is_among_unknown_threads = at.function.space() == Space::GuestKernel && scene.suspended.pid.is_none();
        match self.frames.caller() {
            None => {
                self.pop(scene);
                self.return_from_first_function(at, scene);
            }
            Some((marker, caller)) if caller.is_unknown() && !is_known => self.return_into_unknown(marker, at, scene),
            // A kernel has switched between threads that are not known.
            _ if is_among_unknown_threads || self.running_role(scene) == Role::Switch => {
                self.lose_track(at, Outcome::Switch, scene);
            }
            _ if !at.is_entry() && (in_kernel(at) || self.may_have_frame(at)) => {
                self.unwind_to(at, Outcome::Ended, scene)
            }
            // The return address has been changed. The function there takes the place of the one that has returned.
            _ => {
                self.pop(scene);
                self.enter(link, at, scene.tree);
            }
        }
    }

    fn may_have_frame(&mut self, at: Place) -> bool {
        self.frames.find(Wanted::Function(at.function)).or(self.frames.find(Wanted::Unknown)).is_some()
    }

    /// The caller is one of the frames that were not seen, and more of those may lie beneath it.
    fn return_into_unknown(&mut self, marker: usize, at: Place, scene: &mut Scene<'_>) {
        let beneath = self.frames[..marker].last().and_then(|frame| frame.function());
        if !self.prove_caller(at, Link::Call { returns_to: at }, scene) {
            self.pop(scene);
            if beneath != Some(at.function) {
                scene.findings.add(Finding::WasHidden(at.function));
            }
        }
        match scene.role(at.function) {
            // It does not nest, so this is the frame in which the thread was switched out.
            Role::Schedule if beneath == Some(at.function) => self.cut(marker, Outcome::Edge, scene),
            // Nothing lies beneath it.
            Role::Go(Go::Exit) => self.cut(0, Outcome::Gap, scene),
            _ => {}
        }
    }

    /// The first function of a coroutine has returned, to what its maker put beneath it. The stack is empty.
    pub(super) fn return_from_first_function(&mut self, at: Place, scene: &mut Scene<'_>) {
        let is_exit = (at.is_entry() && !in_kernel(at)) || scene.role(at.function) == Role::Go(Go::Exit);
        if is_exit { self.enter(Link::Unseen, at, scene.tree) } else { self.lose_track(at, Outcome::Switch, scene) }
    }

    /// A return that skips frames ends the innermost call that returns to `at`. False if there is no such call.
    pub(super) fn return_past_frames(&mut self, at: Place, outcome: Outcome, scene: &mut Scene<'_>) -> bool {
        let Some(found) = self.frames.find(Wanted::ReturningTo(at)) else { return false };
        self.end_through(found.innermost, outcome, scene);
        true
    }

    /// The running function has returned from the frame at `index`.
    fn end_through(&mut self, index: usize, outcome: Outcome, scene: &mut Scene<'_>) {
        // The calls beneath unseen frames may have returned unseen too, unless the running function is one of them.
        if let Some(marker) = (index..self.frames.len()).rfind(|&index| self.frames[index].is_unknown()) {
            let is_running = self.frames[index].function() == self.function();
            self.cut(marker, outcome, scene);
            self.cut(marker.min(index + usize::from(is_running)), Outcome::Edge, scene);
        }
        self.cut(index, outcome, scene);
    }

    /// An indirect jump to another function.
    fn jump(&mut self, at: Place, same_object: bool, scene: &mut Scene<'_>) {
        let is_cold_start = at.is_entry() && scene.timer.info.catalog.function(at.function).is_cold_part;
        let is_call = at.is_entry() && !is_cold_start;
        // If a thunk's frame stayed, the next jump to that thunk would cut the chain back to it.
        let is_tail = self.frames.last().is_some_and(|top| top.entry.link == Link::Tail);
        if is_tail && !is_call && self.running_role(scene) == Role::Thunk {
            self.end_tail_calls(self.frames.len() - 1, scene);
        }
        if self.frames.top_link() == (Link::Call { returns_to: at }) {
            // A return, written as a pop and a jump.
            self.return_to(at, scene);
        } else if is_call {
            self.tail(at.function, TailCall::indirect_from(self.running_role(scene)), scene);
        } else if is_cold_start
            || self.frames.find_in_chain(at.function).is_some()
            || scene.role(at.function) == Role::Binder
        {
            // Between a function and its cold part, which share a frame; or on within a PLT.
        } else if scene.suspended.get().has_any_at(at) {
            self.switch_stacks(at, scene);
        } else if !self.stays_in_frame(at, same_object, scene) {
            self.unwind_to(at, Outcome::Ended, scene);
        }
    }

    /// Whether a jump into the middle of another function is one within the running frame, as when a jump table leads
    /// to a cold part that has a symbol of its own.
    fn stays_in_frame(&mut self, at: Place, same_object: bool, scene: &mut Scene<'_>) -> bool {
        if self.frames.find(Wanted::Function(at.function)).is_some() {
            return false;
        }
        let has_no_other_frame = !self.may_have_frame(at) && !scene.suspended.get().has_switched();
        (same_object && has_no_other_frame) || (!in_kernel(at) && !self.may_switch(StackUse::Derive, scene))
    }

    /// A return or a jump whose own block has replaced the stack pointer or the return address.
    fn switch_stack(&mut self, at: Place, is_return: bool, scene: &mut Scene<'_>) {
        if self.running_role(scene) == Role::Go(Go::Gogo) {
            return self.run_goroutine(at, scene);
        }
        // The dynamic linker restores the stack pointer too, and then jumps to the start of a function.
        let can_switch =
            self.may_switch(if is_return || !at.is_entry() { StackUse::Restore } else { StackUse::Switch }, scene);
        if self.finish_binding(at, scene) || (can_switch && self.switch_stacks(at, scene)) {
            return;
        }
        let link = self.frames.top_link();
        let is_handler = matches!(self.signal(), Some((_, _, false)));
        if link == (Link::Call { returns_to: at })
            || (is_return && (is_handler || (!matches!(link, Link::Call { .. }) && !at.is_entry())))
        {
            self.return_to(at, scene);
        } else if can_switch
            && self.running_role(scene) != Role::Unwinder
            && self.frames.find(Wanted::ReturningTo(at)).is_some()
        {
            self.leave_nested_coroutine(at, scene);
        } else {
            self.jump(at, !can_switch, scene);
        }
    }

    /// A switch goes back to a call deeper in the stack. So the frames above that call were a coroutine's, which was
    /// started by a call on another stack. It is not known which of them, so no stack is recognised from now on.
    fn leave_nested_coroutine(&mut self, at: Place, scene: &mut Scene<'_>) {
        scene.suspended.get().forget(Outcome::Switch, &mut scene.timer);
        self.return_past_frames(at, Outcome::Switch, scene);
    }

    /// Whether user code in the running frame has an instruction that does `at_least` so much to the stack pointer.
    pub(super) fn may_switch(&self, at_least: StackUse, scene: &mut Scene<'_>) -> bool {
        let mut chain = self.frames[self.frames.chain_start()..].iter().filter_map(|frame| frame.function());
        chain.any(|function| !function.space().is_kernel() && scene.timer.info.catalog.stack_use(function) >= at_least)
    }

    /// Lazy binding: a PLT stub has jumped to the dynamic linker, which now jumps to the function that it has found.
    /// That leaves the same frames as any later call through the stub. False if this is something else.
    fn finish_binding(&mut self, at: Place, scene: &mut Scene<'_>) -> bool {
        let mut tails = self.frames.chain_start() + 1..self.frames.len();
        let Some(binder) = tails.find(|&index| self.role_at(index, scene) == Role::Binder) else { return false };
        self.cut(binder, Outcome::Ended, scene);
        self.tail(at.function, TailCall::direct(at.is_entry()), scene);
        true
    }

    // longjmp and exceptions.

    /// A `longjmp` or an exception comes down in the middle of a function, and drops the frames above that function's.
    pub(super) fn unwind_to(&mut self, at: Place, outcome: Outcome, scene: &mut Scene<'_>) {
        let unknown = self.frames.find(Wanted::Unknown).map(|found| found.innermost);
        match self.frames.find(Wanted::Function(at.function)) {
            Some(Found { outermost, innermost }) if innermost != outermost || unknown > Some(outermost) => {
                self.cut(innermost.max(unknown.unwrap_or(0)) + 1, outcome, scene);
                self.unwind_into_recursion(outermost, scene);
            }
            Some(found) => self.cut(found.outermost + 1, outcome, scene),
            None => self.lose_track(at, if outcome == Outcome::Gap { outcome } else { Outcome::Switch }, scene),
        }
    }

    /// A function is on the stack at `outermost` and perhaps again above it, and the trace does not say in which of
    /// its frames the flow came down. All of them give way to a marker.
    fn unwind_into_recursion(&mut self, outermost: usize, scene: &mut Scene<'_>) {
        // Any other frame of a forgotten function goes too, or a later return to that function might match the wrong
        // one.
        let mut first = self.frames.chain_start_of(outermost);
        let mut index = self.frames.len();
        while index > first {
            index -= 1;
            let function = self.frames[index].function();
            if let Some(found) = function.and_then(|function| self.frames.find(Wanted::Function(function))) {
                first = first.min(self.frames.chain_start_of(found.outermost));
            }
        }
        let link = self.frames[first].entry.link;
        scene.findings.add_each(Finding::WasHidden, &self.frames[first..]);
        self.cut(first, Outcome::Switch, scene);
        if !self.frames.last().is_some_and(|top| top.is_unknown()) {
            self.push_marker(link, scene.tree);
        }
    }

    /// No rule explains the arrival `at` a place, so its function goes on without known callers.
    fn lose_track(&mut self, at: Place, why: Outcome, scene: &mut Scene<'_>) {
        // Whatever the kernel does, it does on top of the user code that entered it.
        if in_kernel(at) { self.forget_kernel(why, scene) } else { self.forget(why, scene) }
    }

    /// Frames may be missing above the running function. The known frames stay beneath, for a return to find.
    fn mark_uncertain(&mut self, scene: &mut Scene<'_>) {
        match self.frames.caller() {
            _ if self.frames.last().is_some_and(|top| top.is_unknown()) => {}
            // One marker is enough for the running function too, since nothing is known of its call.
            Some((marker, caller)) if caller.is_unknown() && self.frames.top_link() == Link::Unseen => {
                self.cut(marker + 1, Outcome::Edge, scene);
            }
            _ => self.push_marker(Link::Unseen, scene.tree),
        }
    }
}
