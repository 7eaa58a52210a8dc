//! One thread's call stack, as it is kept from one run to the next.
//!
//! [`Stack::arrive`] finds the context in which a run starts, by the rules in `repair.rs`. [`Stack::depart`] takes over
//! the calls that the run leaves open. This file also has what a thread's start, a fork and a gap do to the stack.

mod frames;
mod parked;
mod repair;

use rustc_hash::FxHashMap;

use super::tree::{Edge, Marker, Node, Tree};
use crate::code::Place;
use crate::flow::OpenCall;
use frames::Frames;
use parked::ParkedStacks;

/// Past this many frames, the older half is forgotten.
const MAX_FRAMES: usize = 1 << 18;

/// What pushed a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FrameKind {
    Call {
        returns_to: Place,
    },
    /// A system call or an interrupt.
    System {
        returns_to: Place,
    },
    /// A signal handler. `returning` is set once the handler has returned into the code that calls `sigreturn`.
    Signal {
        interrupted: Option<Place>,
        returning: bool,
    },
    /// Any number of frames that were not seen. The frame's context is a [`Marker::Uncertain`].
    Unknown,
}

#[derive(Clone, Copy, Debug)]
struct CallerFrame {
    /// What was running when the frame was pushed, and runs again when it is popped.
    context: Node,
    kind: FrameKind,
}

impl CallerFrame {
    fn unknown(under: Node, tree: &mut Tree) -> CallerFrame {
        CallerFrame { context: tree.child(under, Edge::marker(Marker::Uncertain)), kind: FrameKind::Unknown }
    }

    fn is_unknown(&self) -> bool {
        self.kind == FrameKind::Unknown
    }

    /// Whether the frame is a call whose return address is `place`.
    fn returns_to(&self, place: Place) -> bool {
        self.kind == FrameKind::Call { returns_to: place }
    }

    /// Whether the frame is a system call or an interrupt that came from the kernel if `kernel`, or else from user
    /// code.
    fn is_system_from(&self, kernel: bool) -> bool {
        matches!(self.kind, FrameKind::System { returns_to } if in_kernel(returns_to) == kernel)
    }
}

fn in_kernel(place: Place) -> bool {
    place.function.space().is_kernel()
}

#[derive(Clone, Debug)]
pub struct Stack {
    root: Node,
    /// The callers of the running function.
    frames: Frames,
    /// The running function; or the root or a marker, before any function has been seen.
    current: Node,
    /// Where the last run expected the thread to go on.
    left_at: Option<Place>,
    parked: ParkedStacks,
    /// The thread is in an exec, and will come back to user code with no callers.
    pub is_execing: bool,
    /// Set by a rule of [`Stack::arrive`] if the run starts with a call that should be counted.
    has_entered: bool,
}

impl Stack {
    /// The stack of a thread that has yet to run its first instruction.
    pub fn new(root: Node) -> Stack {
        Stack {
            root,
            frames: Frames::default(),
            current: root,
            left_at: None,
            parked: ParkedStacks::default(),
            is_execing: false,
            has_entered: false,
        }
    }

    /// The stack of a thread whose callers were not seen.
    pub fn uncertain(root: Node, tree: &mut Tree) -> Stack {
        let frame = CallerFrame::unknown(root, tree);
        Stack { frames: Frames::from_iter([frame]), current: frame.context, ..Stack::new(root) }
    }

    /// Fork and clone: the stack of this thread's child. A process inherits the user frames, and a thread starts with
    /// none. Both go on in user code where the parent made its system call.
    pub fn offspring(&self, is_thread: bool, tree: &mut Tree) -> Stack {
        let Some(inherited) = self.frames.through_kernel_entry() else {
            // The kernel is not traced, or the parent's way into it was not seen.
            return match self.left_at.filter(|&at| !in_kernel(at)) {
                Some(_) if !is_thread => self.clone(),
                Some(at) => Stack { left_at: Some(at), ..Stack::new(self.root) },
                None => Stack::uncertain(self.root, tree),
            };
        };
        let entry = CallerFrame { context: self.root, ..inherited[inherited.len() - 1] };
        let frames = if is_thread { Frames::from_iter([entry]) } else { inherited };
        let mut stack = Stack { current: frames[frames.len() - 1].context, frames, ..Stack::new(self.root) };
        // The child starts in the kernel, under frames that it never pushed.
        stack.mark_uncertain(tree);
        stack
    }

    /// A gap: part of the thread's flow is missing, so none of its frames can be trusted.
    pub fn forget(&mut self, tree: &mut Tree) {
        *self = Stack { left_at: self.left_at, is_execing: self.is_execing, ..Stack::uncertain(self.root, tree) };
    }

    /// A gap in the kernel alone, which leaves the user frames as they were.
    pub fn forget_kernel(&mut self, tree: &mut Tree) {
        match self.frames.kernel_entry() {
            Some(entry) => {
                self.frames.truncate(entry + 1);
                self.current = self.frames[entry].context;
                self.mark_uncertain(tree);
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

    /// Hangs the stack on another root: the thread has a new name, or the guest has been entered from elsewhere.
    pub fn move_to(&mut self, root: Node, tree: &mut Tree) {
        let mut moved = FxHashMap::from_iter([(self.root, root)]);
        self.map_nodes(|node| tree.graft(node, None, &mut moved));
    }

    pub fn map_nodes(&mut self, mut map: impl FnMut(Node) -> Node) {
        self.frames.map_nodes(&mut map);
        self.parked.map_nodes(&mut map);
        self.root = map(self.root);
        self.current = map(self.current);
    }

    /// A run has ended in `current`, and expects to go on `at` a place.
    /// `calls` are still open; each comes with its caller.
    pub fn depart(
        &mut self,
        calls: impl Iterator<Item = (Node, OpenCall)>,
        current: Node,
        at: Option<Place>,
        tree: &mut Tree,
    ) {
        let kind = |OpenCall { returns_to, is_system }| {
            if is_system { FrameKind::System { returns_to } } else { FrameKind::Call { returns_to } }
        };
        for (context, call) in calls {
            self.frames.push(CallerFrame { context, kind: kind(call) });
        }
        self.current = current;
        self.left_at = at;
        if self.frames.len() > MAX_FRAMES {
            let newer = self.frames[self.frames.len() - MAX_FRAMES / 2..].iter().copied();
            self.frames = std::iter::once(CallerFrame::unknown(self.root, tree)).chain(newer).collect();
        }
    }

    /// Frames may be missing above the running function. The known frames stay beneath, for a return to find.
    fn mark_uncertain(&mut self, tree: &mut Tree) {
        self.current = self.push_unknown(self.current, tree);
    }

    /// Makes an unknown frame the top one, with its marker `under` a node, unless one is there already.
    /// Returns the marker.
    fn push_unknown(&mut self, under: Node, tree: &mut Tree) -> Node {
        if !self.frames.last().is_some_and(CallerFrame::is_unknown) {
            self.frames.push(CallerFrame::unknown(under, tree));
        }
        self.frames[self.frames.len() - 1].context
    }
}
