//! One thread's call stack, and its repair when the flow does not simply nest.
//!
//! After each arrival the stack is right, or shows [`Marker::Uncertain`] where frames may be missing.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::tree::{Edge, Marker, Node, Tree};
use crate::code::{FunctionId, Place};
use crate::flow::{Arrival, OpenCall};

/// Past this many frames, the older half is forgotten.
const MAX_FRAMES: usize = 1 << 18;
/// How many switched-out stacks a thread keeps, and how much of each.
const MAX_PARKED: usize = 256;
const MAX_PARKED_FRAMES: usize = 1024;
/// How far below the top of a parked stack a return may take it up again.
const PARKED_REACH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Call {
        returns_to: Place,
    },
    /// A system call or an interrupt.
    System {
        returns_to: Place,
    },
    /// `returning` is set once the handler has returned into the code that calls `sigreturn`.
    Signal {
        interrupted: Option<Place>,
        returning: bool,
    },
    /// Frames that were not seen. The context is the marker itself.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
struct CallerFrame {
    /// What was running when the frame was pushed.
    context: Node,
    kind: Kind,
}

impl CallerFrame {
    fn returns_to(&self, place: Place) -> bool {
        self.kind == Kind::Call { returns_to: place }
    }

    /// Whether it is a system call or an interrupt from the kernel, or else from user code.
    fn is_system_from(&self, kernel: bool) -> bool {
        matches!(self.kind, Kind::System { returns_to } if in_kernel(returns_to) == kernel)
    }

    fn unknown(under: Node, tree: &mut Tree) -> CallerFrame {
        CallerFrame { context: tree.child(under, Edge::marker(Marker::Uncertain)), kind: Kind::Unknown }
    }
}

fn in_kernel(place: Place) -> bool {
    place.function.space().is_kernel()
}

#[derive(Clone, Debug)]
pub struct Stack {
    root: Node,
    frames: Vec<CallerFrame>,
    /// The running function, or the root or a marker before there is one.
    current: Node,
    /// Where the last run expected the thread to go on.
    left_at: Option<Place>,
    /// Stacks that the thread left by something like `swapcontext`, the oldest first.
    parked: VecDeque<Vec<CallerFrame>>,
    /// The thread is in an exec, and will come back to user code with no callers.
    pub is_execing: bool,
    /// Whether the arrival in hand is a call.
    has_entered: bool,
}

impl Stack {
    /// Of a thread that has yet to run its first instruction.
    pub fn new(root: Node) -> Stack {
        Stack {
            root,
            frames: Vec::new(),
            current: root,
            left_at: None,
            parked: VecDeque::new(),
            is_execing: false,
            has_entered: false,
        }
    }

    /// Of a thread whose callers were not seen.
    pub fn uncertain(root: Node, tree: &mut Tree) -> Stack {
        let frame = CallerFrame::unknown(root, tree);
        Stack { frames: vec![frame], current: frame.context, ..Stack::new(root) }
    }

    /// Of what `self` has started: a process returns from the same call, and a thread begins a stack of its own there.
    pub fn offspring(&self, is_thread: bool, tree: &mut Tree) -> Stack {
        let Some(index) = self.frames.iter().position(|frame| frame.is_system_from(false)) else {
            return match self.left_at.filter(|&at| !in_kernel(at)) {
                Some(_) if !is_thread => self.clone(),
                Some(at) => Stack { left_at: Some(at), ..Stack::new(self.root) },
                None => Stack::uncertain(self.root, tree),
            };
        };
        let frames = if is_thread {
            vec![CallerFrame { context: self.root, ..self.frames[index] }]
        } else {
            self.frames[..=index].to_vec()
        };
        let mut stack = Stack { current: frames[frames.len() - 1].context, frames, ..Stack::new(self.root) };
        stack.doubt(tree);
        stack
    }

    /// Part of the thread's flow is missing.
    pub fn forget(&mut self, tree: &mut Tree) {
        *self = Stack { left_at: self.left_at, is_execing: self.is_execing, ..Stack::uncertain(self.root, tree) };
    }

    /// Part of its flow in the kernel is missing, which leaves the user code beneath as it was.
    pub fn forget_kernel(&mut self, tree: &mut Tree) {
        match self.frames.iter().position(|frame| frame.is_system_from(false)) {
            Some(index) => {
                self.frames.truncate(index + 1);
                self.current = self.frames[index].context;
                self.doubt(tree);
            }
            None => self.forget(tree),
        }
    }

    pub fn root(&self) -> Node {
        self.root
    }

    pub fn current(&self) -> Node {
        self.current
    }

    /// The thread has a new name, or the guest has been entered from elsewhere.
    pub fn move_to(&mut self, root: Node, tree: &mut Tree) {
        let mut moved = FxHashMap::from_iter([(self.root, root)]);
        self.map_nodes(|node| tree.graft(node, None, &mut moved));
    }

    pub fn map_nodes(&mut self, mut map: impl FnMut(Node) -> Node) {
        let frames = self.frames.iter_mut().chain(self.parked.iter_mut().flatten());
        for node in frames.map(|frame| &mut frame.context).chain([&mut self.root, &mut self.current]) {
            *node = map(*node);
        }
    }

    /// A run ended in `current`, with `calls` (the caller and the return address) still open.
    pub fn depart(
        &mut self,
        calls: impl Iterator<Item = (Node, OpenCall)>,
        current: Node,
        at: Option<Place>,
        tree: &mut Tree,
    ) {
        let kind = |OpenCall { returns_to, is_system }| {
            if is_system { Kind::System { returns_to } } else { Kind::Call { returns_to } }
        };
        self.frames.extend(calls.map(|(context, call)| CallerFrame { context, kind: kind(call) }));
        (self.current, self.left_at) = (current, at);
        if self.frames.len() > MAX_FRAMES {
            self.frames.splice(..self.frames.len() - MAX_FRAMES / 2, [CallerFrame::unknown(self.root, tree)]);
        }
    }

    /// A run starts at `at`. Returns its context, and whether the function is being called.
    pub fn arrive(&mut self, mut how: Arrival, at: Place, tree: &mut Tree) -> (Node, bool) {
        if self.is_execing && !in_kernel(at) {
            (*self, how) = (Stack::new(self.root), if how == Arrival::SystemReturn { Arrival::Resume } else { how });
        }
        let is_new = self.current == self.root && self.frames.is_empty();
        if is_new && self.left_at.map_or(in_kernel(at) && !at.is_entry(), |expected| expected != at) {
            self.forget(tree);
        }
        let was_in_kernel = tree.function(self.current).is_none_or(|id| id.space().is_kernel());
        match how {
            _ if was_in_kernel && !in_kernel(at) && self.frames.iter().any(|frame| frame.is_system_from(false)) => {
                self.return_from_system(at, tree)
            }
            Arrival::SystemReturn => self.return_from_system(at, tree),
            _ if tree.function(self.current).is_none() => {
                if how == Arrival::Unfiltered {
                    self.doubt(tree);
                }
                self.enter(self.current, at, tree);
            }
            Arrival::VmEntry
                if in_kernel(at)
                    && at.is_entry()
                    && let Some(returns_to) = self.left_at.filter(|&left| left != at) =>
            {
                self.frames.push(CallerFrame { context: self.current, kind: Kind::System { returns_to } });
                self.enter(self.current, at, tree);
            }
            // The host goes on at an address of its choosing, in the frame that entered the guest.
            Arrival::VmExit => {}
            Arrival::Unfiltered => self.come_into_range(at, tree),
            Arrival::Resume | Arrival::Switch | Arrival::VmEntry => self.resume(at, tree),
            Arrival::Return => self.return_to(at, tree),
            Arrival::Jump { same_object } => self.jump(at, same_object, tree),
        }
        if tree.function(self.current) != Some(at.function) {
            self.current = tree.child(self.current, Edge::tail(at.function));
        }
        (self.current, std::mem::take(&mut self.has_entered) && how != Arrival::Switch)
    }

    fn enter(&mut self, parent: Node, at: Place, tree: &mut Tree) {
        self.current = tree.child(parent, Edge::call(at.function));
        self.has_entered = at.is_entry() && self.left_at != Some(at);
    }

    /// What comes next lies above frames that were not seen. Those beneath stay, for a return to find.
    fn doubt(&mut self, tree: &mut Tree) {
        if !self.frames.last().is_some_and(|frame| frame.kind == Kind::Unknown) {
            self.frames.push(CallerFrame::unknown(self.current, tree));
        }
        self.current = self.frames[self.frames.len() - 1].context;
    }

    fn return_from_system(&mut self, at: Place, tree: &mut Tree) {
        match self.frames.iter().rposition(|frame| frame.is_system_from(in_kernel(at))) {
            Some(index) => {
                if let Kind::System { returns_to } = self.frames[index].kind {
                    self.left_at = Some(returns_to);
                }
                self.pop_through(index);
            }
            None if in_kernel(at) => self.doubt(tree),
            None if tree.function(self.current).is_some_and(|id| !id.space().is_kernel()) => {
                return self.jump(at, true, tree);
            }
            None => self.forget(tree),
        }
        if tree.function(self.current).is_none() { self.enter(self.current, at, tree) } else { self.resume(at, tree) }
    }

    /// Code that the filter leaves out has returned to `at`, or has called it.
    fn come_into_range(&mut self, at: Place, tree: &mut Tree) {
        match self.left_at {
            Some(left_at) if left_at == at => return,
            _ if !at.is_entry() => return self.return_to(at, tree),
            Some(returns_to) if !returns_to.is_entry() => {
                self.frames.push(CallerFrame { context: self.current, kind: Kind::Call { returns_to } })
            }
            _ => {}
        }
        self.doubt(tree);
        self.enter(self.current, at, tree);
    }

    fn pop_through(&mut self, index: usize) {
        self.current = self.frames[index].context;
        self.frames.truncate(index);
    }

    fn resume(&mut self, at: Place, tree: &mut Tree) {
        if self.left_at != Some(at)
            && let Some(&CallerFrame { kind: Kind::Signal { interrupted, returning: true }, .. }) = self.frames.last()
        {
            self.pop_through(self.frames.len() - 1);
            self.left_at = interrupted;
        }
        // A restarted system call, or the instruction after a trap, is close by.
        let is_close = tree.function(self.current) == Some(at.function) && !at.is_entry();
        if self.left_at == Some(at) || is_close {
            return;
        }
        // The driver's own instructions between stopping and starting the trace are never seen.
        if in_kernel(at) {
            if self.left_at.is_none() {
                self.forget(tree)
            } else {
                self.doubt(tree)
            }
            return self.enter(self.current, at, tree);
        }
        if !at.is_entry() {
            return self.land(at, false, tree);
        }
        // What runs here in the ordinary way is no handler. Trace is missing, or went to another thread.
        if tree.function(self.current) == Some(at.function)
            || tree.find(self.current, Edge::call(at.function)).is_some()
        {
            return self.lose_track(at.function, tree);
        }
        let kind = Kind::Signal { interrupted: self.left_at.take(), returning: false };
        self.frames.push(CallerFrame { context: self.current, kind });
        let marker = tree.child(self.current, Edge::marker(Marker::Signal));
        self.enter(marker, at, tree);
    }

    fn return_to(&mut self, at: Place, tree: &mut Tree) {
        let top = self.frames.len().wrapping_sub(1);
        match self.frames.last_mut() {
            Some(frame) if frame.returns_to(at) => return self.pop_through(top),
            Some(CallerFrame { context, kind: Kind::Signal { returning: returning @ false, .. } }) => {
                *returning = true;
                let marker = tree.child(*context, Edge::marker(Marker::Signal));
                return self.current = tree.child(marker, Edge::call(at.function));
            }
            // A retpoline: a call within the function, whose return address is then replaced by a target.
            Some(CallerFrame { kind: Kind::Call { returns_to }, .. })
                if tree.function(self.current) == Some(returns_to.function) =>
            {
                self.pop_through(top);
                return self.jump(at, true, tree);
            }
            _ => {}
        }
        if self.unpark(at, 1, tree) {
            return;
        }
        if let Some(index) = self.frames.iter().rposition(|frame| frame.returns_to(at)) {
            return self.pop_through(index);
        }
        if self.unpark(at, PARKED_REACH, tree) {
            return;
        }
        match self.frames.last().copied() {
            Some(CallerFrame { context, kind: Kind::Unknown }) => {
                self.current = tree.child(context, Edge::call(at.function))
            }
            // A coroutine starts on a stack of its own.
            _ if at.is_entry() && !in_kernel(at) => {
                self.park();
                self.enter(self.root, at, tree);
            }
            _ => self.land(at, false, tree),
        }
    }

    fn jump(&mut self, at: Place, same_object: bool, tree: &mut Tree) {
        if self.frames.last().is_some_and(|frame| frame.returns_to(at)) {
            self.pop_through(self.frames.len() - 1);
        } else if at.is_entry() {
            self.current = tree.child(self.current, Edge::tail(at.function));
            self.has_entered = true;
        } else if tree.in_tail_chain(self.current, at.function).is_none() && !self.unpark(at, 1, tree) {
            self.land(at, same_object, tree);
        }
    }

    /// The flow came down in the middle of a function, as after `longjmp` or an exception.
    /// `may_be_part` allows for a jump table that leads into a cold part of the current function.
    fn land(&mut self, at: Place, may_be_part: bool, tree: &mut Tree) {
        let holds = |frame: &CallerFrame| tree.in_tail_chain(frame.context, at.function).is_some();
        let is_unknown = |frame: &CallerFrame| frame.kind == Kind::Unknown;
        match self.frames.iter().position(holds) {
            Some(index) if self.frames[index + 1..].iter().any(|frame| holds(frame) || is_unknown(frame)) => {
                self.forget_recursion(index, at.function, tree);
            }
            Some(index) => self.pop_through(index),
            None if may_be_part && self.parked.is_empty() && !self.frames.iter().any(is_unknown) => {}
            None => self.lose_track(at.function, tree),
        }
    }

    /// `function` is on the stack at `outermost` and again above it, and the trace does not say which one runs.
    fn forget_recursion(&mut self, outermost: usize, function: FunctionId, tree: &mut Tree) {
        // A frame that stays must not be mistaken for one that is forgotten, when a return next comes to it.
        let function_at = |index: usize| tree.function(self.frames[index].context);
        let mut forgotten: FxHashSet<_> = (outermost..self.frames.len()).map(function_at).collect();
        let mut cut = outermost;
        for index in (0..outermost).rev() {
            if function_at(index).is_some() && forgotten.contains(&function_at(index)) {
                forgotten.extend((index..cut).map(function_at));
                cut = index;
            }
        }
        self.frames.truncate(cut);
        let under = self.frames.last().map_or(self.root, |frame| frame.context);
        if !self.frames.last().is_some_and(|frame| frame.kind == Kind::Unknown) {
            self.frames.push(CallerFrame::unknown(under, tree));
        }
        self.current = tree.child(self.frames[self.frames.len() - 1].context, Edge::call(function));
    }

    /// Keeps the stack for a return that may come back to it, and goes on without known callers.
    fn lose_track(&mut self, function: FunctionId, tree: &mut Tree) {
        // Whatever the kernel does, it does on top of the user code that entered it.
        let entry =
            self.frames.iter().position(|frame| frame.is_system_from(false)).filter(|_| function.space().is_kernel());
        let kept = entry.map_or_else(Vec::new, |entry| self.frames[..=entry].to_vec());
        self.park();
        let frame = CallerFrame::unknown(kept.last().map_or(self.root, |frame| frame.context), tree);
        self.frames = kept;
        self.frames.push(frame);
        self.current = tree.child(frame.context, Edge::call(function));
    }

    fn park(&mut self) {
        let frames = std::mem::take(&mut self.frames);
        if frames.len() <= MAX_PARKED_FRAMES && frames.iter().any(|frame| frame.kind != Kind::Unknown) {
            if self.parked.len() == MAX_PARKED {
                self.parked.pop_front();
            }
            self.parked.push_back(frames);
        }
    }

    /// Switches to a parked stack that has a call returning to `at` among its top `reach` frames.
    fn unpark(&mut self, at: Place, reach: usize, tree: &mut Tree) -> bool {
        let mut candidates = self.parked.iter().enumerate().filter_map(|(stack, frames)| {
            let (index, frame) = frames.iter().enumerate().rev().take(reach).find(|(_, frame)| frame.returns_to(at))?;
            Some((stack, index, frame.context))
        });
        let Some((stack, index, context)) = candidates.next() else { return false };
        if candidates.any(|(.., other)| other != context) {
            // Several coroutines left through one function. A later return will tell them apart.
            self.lose_track(at.function, tree);
        } else if let Some(frames) = self.parked.remove(stack) {
            self.park();
            self.frames = frames;
            self.pop_through(index);
        }
        true
    }
}
