//! The rules of stack repair: what happens to a stack when the flow does not simply nest.
//!
//! Every run starts with an [`Arrival`], which [`Stack::arrive`] hands to one rule. Afterwards the stack is right, or
//! shows [`Marker::Uncertain`] where frames may be missing. No rule guesses between two stacks that both fit.

use super::frames::{Found, Frames, Wanted};
use super::parked::Unparked;
use super::{CallerFrame, FrameKind, Stack, in_kernel};
use crate::code::{FunctionId, Place};
use crate::flow::Arrival;
use crate::profile::tree::{Edge, Marker, Node, Tree};

/// How far below the top of a parked stack a return may take that stack up again.
const PARKED_REACH: usize = 16;

/// Whether a function calls the one in which a run starts, in the ordinary way.
type IsCaller<'a> = &'a mut dyn FnMut(FunctionId) -> bool;

impl Stack {
    /// A run starts `at` a place. Returns its context, and whether the function there is being called.
    pub fn arrive(&mut self, mut how: Arrival, at: Place, is_caller: IsCaller<'_>, tree: &mut Tree) -> (Node, bool) {
        if self.is_execing && !in_kernel(at) {
            how = self.finish_exec(how);
        }
        if self.has_missed_thread_start(at) {
            self.forget(tree);
        }
        match how {
            _ if self.is_leaving_kernel(at, tree) => self.return_from_system(at, is_caller, tree),
            Arrival::SystemReturn => self.return_from_system(at, is_caller, tree),
            _ if tree.function(self.current).is_none() => self.enter_first_function(how, at, tree),
            Arrival::VmEntry => self.enter_guest(at, is_caller, tree),
            // The host goes on at an address of its choosing, in the frame that entered the guest.
            Arrival::VmExit => {}
            Arrival::Unfiltered => self.come_into_filter(at, tree),
            Arrival::Resume | Arrival::Switch => self.resume(at, is_caller, tree),
            Arrival::Return => self.return_to(at, tree),
            Arrival::Jump { same_object } => self.jump(at, same_object, tree),
        }
        // The rules find the frame. If another function runs in it now, that one got there by a jump.
        if tree.function(self.current) != Some(at.function) {
            self.current = tree.child(self.current, Edge::tail(at.function));
        }
        (self.current, std::mem::take(&mut self.has_entered) && how != Arrival::Switch)
    }

    // The start of a program or a thread.

    /// Exec: the new program starts on an empty stack, and returns from no system call. Returns how it arrives instead.
    fn finish_exec(&mut self, how: Arrival) -> Arrival {
        *self = Stack::new(self.root);
        if how == Arrival::SystemReturn { Arrival::Resume } else { how }
    }

    /// Whether a thread's first run starts anywhere but where the thread was to start, so that it may have callers.
    fn has_missed_thread_start(&self, at: Place) -> bool {
        let is_new = self.current == self.root && self.frames.is_empty();
        is_new && self.left_at.map_or(in_kernel(at) && !at.is_entry(), |expected| expected != at)
    }

    /// No function is running, only the root or a marker. Code outside an address filter may have run on top of that.
    fn enter_first_function(&mut self, how: Arrival, at: Place, tree: &mut Tree) {
        if how == Arrival::Unfiltered {
            self.mark_uncertain(tree);
        }
        self.enter(self.current, at, tree);
    }

    // The kernel, guests and address filters.

    /// Whether user code follows the kernel's, whatever the arrival says: the return itself may not have been traced.
    fn is_leaving_kernel(&self, at: Place, tree: &Tree) -> bool {
        let was_in_kernel = tree.function(self.current).is_none_or(|id| id.space().is_kernel());
        was_in_kernel && !in_kernel(at) && self.frames.kernel_entry().is_some()
    }

    /// A return from a system call or an interrupt drops all frames back to the latest one from the privilege of `at`.
    /// The thread then resumes there, which may turn out to be the start or the end of a signal handler.
    fn return_from_system(&mut self, at: Place, is_caller: IsCaller<'_>, tree: &mut Tree) {
        match self.frames.iter().rposition(|frame| frame.is_system_from(in_kernel(at))) {
            Some(index) => {
                if let FrameKind::System { returns_to } = self.frames[index].kind {
                    self.left_at = Some(returns_to);
                }
                self.pop_through(index);
            }
            None if in_kernel(at) => self.mark_uncertain(tree),
            // User code has used IRET as a jump.
            None if tree.function(self.current).is_some_and(|id| !id.space().is_kernel()) => {
                self.jump(at, true, tree);
                return;
            }
            None => self.forget(tree),
        }
        if tree.function(self.current).is_none() {
            self.enter(self.current, at, tree)
        } else {
            self.resume(at, is_caller, tree)
        }
    }

    /// A VM entry. If the guest does not go on where it exited but at the start of a kernel function, the hypervisor
    /// has injected an interrupt or a fault.
    fn enter_guest(&mut self, at: Place, is_caller: IsCaller<'_>, tree: &mut Tree) {
        match self.left_at {
            Some(returns_to) if returns_to != at && in_kernel(at) && at.is_entry() => {
                self.push(FrameKind::System { returns_to });
                self.enter(self.current, at, tree);
            }
            _ => self.resume(at, is_caller, tree),
        }
    }

    /// The edge of an address filter: code outside the filter has returned to `at`, or has called it.
    fn come_into_filter(&mut self, at: Place, tree: &mut Tree) {
        // The call that left the filter has returned.
        if self.left_at == Some(at) {
            return;
        }
        if !at.is_entry() {
            self.return_to(at, tree);
            return;
        }
        // A callback. The call that left the filter is still open, with unseen frames above it.
        if let Some(returns_to) = self.left_at.filter(|left_at| !left_at.is_entry()) {
            self.push(FrameKind::Call { returns_to });
        }
        self.mark_uncertain(tree);
        self.enter(self.current, at, tree);
    }

    // Tracing comes on again, and signals.

    /// Tracing or decoding takes the thread up again. As a rule that is where it stopped, and nothing changes.
    fn resume(&mut self, at: Place, is_caller: IsCaller<'_>, tree: &mut Tree) {
        if self.left_at != Some(at) {
            self.finish_sigreturn();
        }
        let is_same_function = tree.function(self.current) == Some(at.function);
        // A restarted system call, or the instruction after a trap, is elsewhere in the same function.
        if self.left_at == Some(at) || (is_same_function && !at.is_entry()) {
            return;
        }
        if in_kernel(at) {
            self.resume_elsewhere_in_kernel(at, tree);
        } else if !at.is_entry() {
            self.unwind_to(at, false, tree);
        } else if is_same_function || tree.function(self.current).is_some_and(is_caller) {
            // A function that also runs here in the ordinary way is no handler.
            // Trace is missing, or went to another thread.
            self.lose_track(at.function, tree);
        } else {
            self.enter_signal_handler(at, tree);
        }
    }

    /// The driver's own instructions between stopping and starting the trace are never seen, so kernel frames may be
    /// missing.
    fn resume_elsewhere_in_kernel(&mut self, at: Place, tree: &mut Tree) {
        if self.left_at.is_none() {
            self.forget(tree);
        } else {
            self.mark_uncertain(tree);
        }
        self.enter(self.current, at, tree);
    }

    /// A signal: user code resumes at the start of another function, which goes under [`Marker::Signal`].
    fn enter_signal_handler(&mut self, at: Place, tree: &mut Tree) {
        let interrupted = self.left_at.take();
        self.push(FrameKind::Signal { interrupted, returning: false });
        let marker = tree.child(self.current, Edge::marker(Marker::Signal));
        self.enter(marker, at, tree);
    }

    /// A signal handler returns `at` the trampoline that calls `sigreturn`, which takes the handler's place under the
    /// marker.
    fn return_from_signal_handler(&mut self, at: Place, tree: &mut Tree) {
        if let Some(&CallerFrame { context, kind: FrameKind::Signal { interrupted, .. } }) = self.frames.last() {
            self.pop();
            self.push(FrameKind::Signal { interrupted, returning: true });
            let marker = tree.child(context, Edge::marker(Marker::Signal));
            self.current = tree.child(marker, Edge::call(at.function));
        }
    }

    /// If the trampoline was running, it has made its `sigreturn`, and the interrupted code is next.
    fn finish_sigreturn(&mut self) {
        if let Some(&CallerFrame { kind: FrameKind::Signal { interrupted, returning: true }, .. }) = self.frames.last()
        {
            self.pop();
            self.left_at = interrupted;
        }
    }

    // Returns and jumps.

    /// A return that its run could not match. As a rule it ends the top frame, a call from an earlier run.
    fn return_to(&mut self, at: Place, tree: &mut Tree) {
        match self.frames.last().map(|frame| frame.kind) {
            Some(FrameKind::Call { returns_to }) if returns_to == at => self.pop(),
            Some(FrameKind::Signal { returning: false, .. }) => self.return_from_signal_handler(at, tree),
            Some(FrameKind::Call { returns_to }) if tree.function(self.current) == Some(returns_to.function) => {
                self.take_retpoline(at, tree);
            }
            _ => self.return_elsewhere(at, tree),
        }
    }

    /// A retpoline calls within its own function, replaces the return address and returns. Together that is one jump.
    fn take_retpoline(&mut self, at: Place, tree: &mut Tree) {
        self.pop();
        self.jump(at, true, tree);
    }

    /// A return that does not go to the top frame. The explanations are tried from the likeliest on.
    fn return_elsewhere(&mut self, at: Place, tree: &mut Tree) {
        if self.switch_coroutine(at, 1, tree)
            || self.return_past_frames(at, tree)
            || self.switch_coroutine(at, PARKED_REACH, tree)
        {
            return;
        }
        match self.frames.last() {
            // The caller is one of the frames that were not seen, and more of those may lie beneath it.
            Some(top) if top.is_unknown() => self.current = tree.child(top.context, Edge::call(at.function)),
            _ if at.is_entry() && !in_kernel(at) => self.start_coroutine(at, tree),
            _ => self.unwind_to(at, false, tree),
        }
    }

    /// A return that skips frames ends the innermost call that returns to `at`. False if there is no such call.
    fn return_past_frames(&mut self, at: Place, tree: &Tree) -> bool {
        let Some(found) = self.frames.find(Wanted::ReturningTo(at), tree) else { return false };
        self.pop_through(found.innermost);
        true
    }

    /// An indirect jump to another function.
    fn jump(&mut self, at: Place, same_object: bool, tree: &mut Tree) {
        if self.frames.last().is_some_and(|frame| frame.returns_to(at)) {
            // A return, written as a pop and a jump.
            self.pop();
        } else if at.is_entry() {
            // A tail call.
            self.current = tree.child(self.current, Edge::tail(at.function));
            self.has_entered = true;
        } else if tree.in_tail_chain(self.current, at.function).is_some() {
            // Back into a function that shares this frame, as from its cold part.
        } else if !self.switch_coroutine(at, 1, tree) {
            self.unwind_to(at, same_object, tree);
        }
    }

    // longjmp and exceptions.

    /// A `longjmp` or an exception comes down in the middle of a function, and drops the frames above that function's.
    ///
    /// If the function has no frame, `may_be_cold_part` allows it to be a part of the running function that a jump
    /// table leads to, provided that the whole stack is known.
    fn unwind_to(&mut self, at: Place, may_be_cold_part: bool, tree: &mut Tree) {
        let unknown = self.frames.find(Wanted::Unknown, tree).map(|found| found.innermost);
        match self.frames.find(Wanted::Holding(at.function), tree) {
            Some(Found { outermost, innermost }) if innermost != outermost || unknown > Some(outermost) => {
                self.unwind_into_recursion(outermost, at.function, tree);
            }
            Some(found) => self.pop_through(found.outermost),
            None if may_be_cold_part && self.parked.is_empty() && unknown.is_none() => {}
            None => self.lose_track(at.function, tree),
        }
    }

    /// `function` is on the stack at `outermost` and perhaps again above it, and the trace does not say in which of
    /// its frames the flow came down. All of them give way to an unknown frame.
    fn unwind_into_recursion(&mut self, outermost: usize, function: FunctionId, tree: &mut Tree) {
        // Any other frame of a forgotten function goes too, or a later return to that function might match the wrong
        // one.
        let mut cut = outermost;
        let mut index = self.frames.len();
        while index > cut {
            index -= 1;
            let caller = tree.function(self.frames[index].context);
            if let Some(found) = caller.and_then(|caller| self.frames.find(Wanted::Caller(caller), tree)) {
                cut = cut.min(found.outermost);
            }
        }
        self.frames.truncate(cut);
        let marker = self.push_unknown(self.top_context(), tree);
        self.current = tree.child(marker, Edge::call(function));
    }

    // Coroutines.

    /// A return to the start of a user function starts a coroutine, on an empty stack of its own.
    fn start_coroutine(&mut self, at: Place, tree: &mut Tree) {
        self.swap_frames(Frames::default());
        self.enter(self.root, at, tree);
    }

    /// Switches to a parked stack that has, among its top `reach` frames, a call that returns to `at`.
    /// False if none has.
    fn switch_coroutine(&mut self, at: Place, reach: usize, tree: &mut Tree) -> bool {
        match self.parked.unpark(at, reach) {
            Unparked::Nothing => return false,
            // Several coroutines left through one function. A later return will tell them apart.
            Unparked::Ambiguous => self.lose_track(at.function, tree),
            Unparked::Stack(frames) => {
                self.swap_frames(frames);
                self.pop();
            }
        }
        true
    }

    /// No rule explains the arrival in `function`, which goes on without known callers. The stack is parked, since a
    /// later return may come back to it.
    fn lose_track(&mut self, function: FunctionId, tree: &mut Tree) {
        // Whatever the kernel does, it does on top of the user code that entered it.
        let kept = if function.space().is_kernel() { self.frames.through_kernel_entry() } else { None };
        self.swap_frames(kept.unwrap_or_default());
        let marker = self.push_unknown(self.top_context(), tree);
        self.current = tree.child(marker, Edge::call(function));
    }

    // The steps that the rules are made of.

    /// Runs the function of `at` as a callee of `parent`. That counts as a call if the thread is newly at its start.
    fn enter(&mut self, parent: Node, at: Place, tree: &mut Tree) {
        self.current = tree.child(parent, Edge::call(at.function));
        self.has_entered = at.is_entry() && self.left_at != Some(at);
    }

    /// Makes the running function a caller.
    fn push(&mut self, kind: FrameKind) {
        self.frames.push(CallerFrame { context: self.current, kind });
    }

    fn pop(&mut self) {
        self.pop_through(self.frames.len() - 1);
    }

    /// Drops the frames from `index` up, and goes on in the caller at `index`.
    fn pop_through(&mut self, index: usize) {
        self.current = self.frames[index].context;
        self.frames.truncate(index);
    }

    /// Parks the frames, and goes on with `frames` instead.
    fn swap_frames(&mut self, frames: Frames) {
        self.parked.park(std::mem::replace(&mut self.frames, frames));
    }

    /// The innermost caller, or else the root.
    fn top_context(&self) -> Node {
        self.frames.last().map_or(self.root, |frame| frame.context)
    }
}
