//! What a thread's start and end, a fork, a gap and a new name do to its stack.

use super::entry::{Link, in_kernel};
use super::frames::Frames;
use super::proofs::{Finding, Proofs};
use super::{Scene, Stack};
use crate::code::{FunctionId, Place};
use crate::stacks::edge::Edge;
use crate::stacks::observer::{Boundary, Outcome};
use crate::stacks::tree::{Node, Tree};
use crate::units::Tsc;

impl Stack {
    /// The stack of a thread that has yet to run its first instruction.
    pub fn new(root: Node) -> Stack {
        Stack {
            root,
            frames: Frames::default(),
            calls: Vec::new(),
            slices: Vec::new(),
            left_at: None,
            resumed: None,
            proofs: Proofs::default(),
            is_execing: false,
            has_entered: false,
        }
    }

    /// The stack of a thread whose callers were not seen.
    pub fn uncertain(root: Node, tree: &mut Tree) -> Stack {
        let mut stack = Stack::new(root);
        stack.push_marker(Link::Unseen, tree);
        stack
    }

    /// Fork and clone: the stack of this thread's child. A process inherits the user frames, and a thread starts with
    /// none. Both go on in user code where the parent made its system call. The calls stay the parent's.
    pub fn offspring(&self, is_thread: bool, tree: &mut Tree) -> Stack {
        let entry = self.frames.kernel_entry();
        let left_at = self.left_at.filter(|&at| !in_kernel(at));
        if entry.is_none() && left_at.is_none() {
            return Stack::uncertain(self.root, tree);
        }
        let mut child = Stack { left_at, ..Stack::new(self.root) };
        if !is_thread {
            child.frames = self.frames[..entry.unwrap_or(self.frames.len())].iter().copied().collect();
        }
        // The child starts in the kernel, under frames that it never pushed.
        if let Some(entry) = entry {
            child.push_marker(self.frames[entry].entry.link, tree);
        }
        child
    }

    /// None of the thread's frames can be trusted any more, and `why` is the outcome of their calls.
    pub fn forget(&mut self, why: Outcome, scene: &mut Scene<'_>) {
        self.interrupt_proofs(scene);
        self.keeping_stretch(|stack| stack.cut(0, why, scene));
        self.push_marker(Link::Unseen, scene.tree);
    }

    /// The same for the frames of the kernel alone.
    pub fn forget_kernel(&mut self, why: Outcome, scene: &mut Scene<'_>) {
        let Some(entry) = self.frames.kernel_entry() else { return self.forget(why, scene) };
        let link = self.frames[entry].entry.link;
        scene.findings.add_each(Finding::WasHidden, &self.frames[entry..]);
        self.cut(entry, why, scene);
        self.push_marker(link, scene.tree);
    }

    /// Nothing more will be seen of the thread or its program. Its calls are known to be open until `end`.
    pub fn finish(&mut self, end: Option<Tsc>, scene: &mut Scene<'_>) {
        self.close_slices(0, Boundary::Unseen, scene);
        while let Some(call) = self.calls.pop() {
            scene.timer.abandon_at(scene.timer.suspend(call), end);
        }
        self.stop_narrowing(scene);
        self.end_proofs(scene);
    }

    /// The thread has left this stack of its guest. The guest's own threads are not known, so its calls are given up.
    pub fn leave_guest(&mut self, scene: &mut Scene<'_>) {
        self.close_slices(0, Boundary::Switch, scene);
        self.end_calls(0, Outcome::Switch, scene);
    }

    /// The frames of user code, the innermost first, each with where it goes on if that is known.
    pub fn user_frames(&self) -> impl Iterator<Item = (Edge, Option<Place>)> {
        let frames = &self.frames[..self.frames.kernel_entry().unwrap_or(self.frames.len())];
        let returns_to = |index: usize| match frames.get(index + 1)?.entry.link {
            Link::Call { returns_to } => Some(returns_to),
            Link::Signal { interrupted, .. } => interrupted.map(|at| Place { offset: at.offset.wrapping_add(1), ..at }),
            _ => None,
        };
        let all = (0..frames.len()).rev().map(move |index| (frames[index].entry.edge, returns_to(index)));
        all.skip_while(|(edge, _)| edge.function().is_none_or(|function| function.space().is_kernel()))
    }

    pub fn root(&self) -> Node {
        self.root
    }

    /// Those that may yet be asked about. A folded stack has more than its context shows.
    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.frames.iter().filter_map(|frame| frame.function()).chain(self.proofs.functions())
    }

    /// Builds the stack anew on `root`: the thread has a new name, its guest has been entered from elsewhere, or the
    /// tree is a new one.
    pub fn move_to(&mut self, root: Node, tree: &mut Tree) {
        self.root = root;
        self.frames.hang_on(root, tree);
    }
}
