//! One thread's call stack, with the calls that are being timed on it.
//!
//! [`Stack::arrive`] finds the frame in which a run starts, by the rules in `repair.rs`, `coroutines.rs`, `go.rs` and
//! `v8.rs`. The run's own moves follow. This file has the steps that all of them are made of. A frame leaves the stack
//! only by one of those, which says what became of its call, so each call is reported once.

mod callers;
mod completion;
mod coroutines;
mod entry;
mod frames;
mod go;
mod lifetime;
mod proofs;
mod repair;
mod suspended;
mod table;
mod v8;

pub use completion::Completion;
pub use entry::{Link, StackEntry};
use frames::{Frame, Frames, Wanted};
use proofs::Proofs;
pub use proofs::{Callers, Finding, Findings, StretchId};
use suspended::Resumed;
pub use suspended::{Suspended, SuspendedByProcess};
pub use table::{StackId, StackTable, Top};

use super::call_timer::{Begun, CallTimer};
use super::edge::{Edge, Marker};
use super::observer::{Boundary, Outcome, Slice};
use super::region::Membership;
use super::tree::{Node, Tree};
use crate::code::{FunctionId, Place, Role};
use crate::flow::{Landing, OpenCall, TailCall};

/// Past this many frames, the older half is forgotten. A stack of 8 MB has room for an eighth as many.
const MAX_FRAMES: usize = if cfg!(test) { 1 << 13 } else { 1 << 22 };

/// All that a stack works with besides itself.
pub struct Scene<'a> {
    pub tree: &'a mut Tree,
    pub suspended: SuspendedByProcess<'a>,
    pub timer: CallTimer<'a>,
    pub findings: &'a mut Findings,
}

impl Scene<'_> {
    fn role(&mut self, function: FunctionId) -> Role {
        self.timer.info.catalog.function(function).role
    }

    #[inline]
    fn is_in_region(&mut self, node: Node) -> bool {
        self.timer.selector.region.membership_of(node, self.tree, self.timer.info.catalog) == Membership::Inside
    }

    /// Whether `stack` is under the function that the recording was made with.
    pub fn is_behind_gate(&mut self, stack: &Stack) -> bool {
        self.timer.selector.region.within(stack.current(), self.tree, self.timer.info.catalog).is_in_first()
    }
}

#[derive(Debug)]
pub struct Stack {
    root: Node,
    /// The last is the running function's.
    frames: Frames,
    /// The calls that are being timed, in the order of their frames.
    calls: Vec<Begun>,
    /// One for each of the outermost frames, as far as the observer has been told of them.
    slices: Vec<Option<Slice>>,
    /// Where the last run expected the thread to go on.
    left_at: Option<Place>,
    /// Set while the stack is one of several that were suspended, and the trace has yet to say which.
    resumed: Option<Resumed>,
    proofs: Proofs,
    /// The thread is in an exec, and will come back to user code with no callers.
    pub is_execing: bool,
    /// Set by a rule of [`Stack::arrive`] if the run starts with a call that should be counted.
    has_entered: bool,
}

/// Following a run's own moves.
impl Stack {
    /// The context of the running function; or the root or a marker, before any function has been seen.
    pub fn current(&self) -> Node {
        self.frames.last().map_or(self.root, |frame| frame.node)
    }

    /// A call or a tail call by `edge`, whose context is `node`. It is timed if it `is_counted`.
    #[inline]
    pub fn descend(&mut self, edge: Edge, node: Node, is_counted: bool, scene: &mut Scene<'_>) {
        let entry = match edge.function().zip(edge.tail_call()) {
            Some((function, how)) => self.land(function, how, is_counted, scene),
            None => Some(StackEntry { edge, link: Link::Unseen }),
        };
        if let Some(entry) = entry {
            self.frames.push(Frame { entry, node });
        }
        self.announce(is_counted, scene);
    }

    /// The running function returns, and with it those that led to it by tail calls.
    #[inline]
    pub fn pop(&mut self, scene: &mut Scene<'_>) {
        self.cut(self.frames.chain_start(), Outcome::Ended, scene);
    }

    /// A return out of the traced code ends the calls above the frames that were not seen. Their frames stay, since
    /// the next run may show where the return went.
    pub fn return_out_of_trace(&mut self, scene: &mut Scene<'_>) {
        let length = self.frames.find(Wanted::Unknown).map_or(0, |found| found.innermost + 1);
        self.end_calls(length, Outcome::Ended, scene);
        if scene.timer.follows_slices {
            self.slices.resize(self.frames.len(), None);
        }
    }

    /// A run has ended, and expects to go on `at` a place. Its `calls` are still open, the outermost first.
    pub fn end_run(&mut self, calls: &[OpenCall], at: Option<Place>, scene: &mut Scene<'_>) {
        self.frames.link_latest(calls);
        self.left_at = at;
        if self.frames.len() > MAX_FRAMES {
            self.forget_older_half(scene);
        }
    }

    fn forget_older_half(&mut self, scene: &mut Scene<'_>) {
        let first = self.frames.chain_start_of(self.frames.len() - MAX_FRAMES / 2);
        let newer = self.frames[first..].to_vec();
        let calls = self.calls.split_off(self.calls.partition_point(|call| call.frame < first));
        self.cut(0, Outcome::Edge, scene);
        self.push_marker(Link::Unseen, scene.tree);
        for frame in newer {
            self.frames.push(frame);
        }
        self.calls.extend(calls.into_iter().map(|call| call.moved_to(call.frame + 1 - first)));
    }
}

/// The steps that the rules are made of.
impl Stack {
    /// The running function.
    fn function(&self) -> Option<FunctionId> {
        self.frames.last()?.function()
    }

    fn role_at(&self, frame: usize, scene: &mut Scene<'_>) -> Role {
        self.frames.get(frame).and_then(Frame::function).map_or(Role::Ordinary, |function| scene.role(function))
    }

    fn running_role(&self, scene: &mut Scene<'_>) -> Role {
        self.function().map_or(Role::Ordinary, |function| scene.role(function))
    }

    fn push(&mut self, entry: StackEntry, tree: &mut Tree) {
        let node = entry.node_under(self.current(), tree);
        self.frames.push(Frame { entry, node });
    }

    /// Stands for any number of frames that were not seen. The first of them has `link`.
    fn push_marker(&mut self, link: Link, tree: &mut Tree) {
        self.push(StackEntry { edge: Edge::marker(Marker::Uncertain), link }, tree);
    }

    /// Runs the function of `at` in a new frame. That counts as a call if the thread is newly at its start.
    fn enter(&mut self, link: Link, at: Place, tree: &mut Tree) {
        self.push(StackEntry { edge: Edge::call(at.function), link }, tree);
        self.has_entered = at.is_entry() && self.left_at != Some(at);
    }

    /// The same for a function that is found running above frames that were not seen.
    fn find_running(&mut self, at: Place, tree: &mut Tree) {
        let is_first = self.frames.last().is_none_or(|top| !top.is_unknown());
        let edge = if is_first { Edge::call(at.function) } else { Edge::found(at.function) };
        self.push(StackEntry { edge, link: Link::Unseen }, tree);
    }

    /// The running function has jumped to `function`.
    fn tail(&mut self, function: FunctionId, how: TailCall, scene: &mut Scene<'_>) {
        if let Some(entry) = self.land(function, how, how.is_call(), scene) {
            self.push(entry, scene.tree);
        }
        self.has_entered |= how.is_call();
    }

    /// Ends the frames that a tail call ends. Returns the frame that it adds, if any.
    fn land(
        &mut self,
        function: FunctionId,
        how: TailCall,
        is_call: bool,
        scene: &mut Scene<'_>,
    ) -> Option<StackEntry> {
        let chain = Edge::chain(self.frames.iter().rev().map(|frame| frame.entry.edge));
        let Landing { dropped, adds_frame } = how.land(Some(function), chain);
        let length = self.frames.len() - dropped;
        let entry = match self.frames.get(length).map(|frame| frame.entry) {
            Some(StackEntry { edge, link }) => StackEntry { edge: edge.replaced_by(function), link },
            None => StackEntry { edge: Edge::of(function, Some(how)), link: Link::Tail },
        };
        self.end_tail_calls(length, scene);
        if !adds_frame && is_call {
            self.end_calls(length - 1, Outcome::Ended, scene);
        }
        adds_frame.then_some(entry)
    }

    /// Ends frames of the innermost chain, until `length` are left. The next return still leads to the same caller.
    fn end_tail_calls(&mut self, length: usize, scene: &mut Scene<'_>) {
        if length > 1 {
            self.cut(length, Outcome::Ended, scene);
        } else {
            self.keeping_stretch(|stack| stack.cut(length, Outcome::Ended, scene));
        }
    }

    /// Drops all but the outermost `length` frames.
    #[inline]
    fn cut(&mut self, length: usize, outcome: Outcome, scene: &mut Scene<'_>) {
        self.end_calls(length, outcome, scene);
        self.truncate(length, scene);
    }

    #[inline]
    fn truncate(&mut self, length: usize, scene: &mut Scene<'_>) {
        // The next return no longer comes from the frame that the stretch began in.
        match length {
            _ if length > 1 || length >= self.frames.len() || !self.proofs.is_active() => {}
            0 => self.end_proofs(scene),
            _ => self.interrupt_proofs(scene),
        }
        self.frames.truncate(length);
        if self.resumed.is_some() {
            self.shorten_candidates(length, scene);
        }
    }

    /// Reports the calls and the slices of all but the outermost `length` frames.
    #[inline]
    fn end_calls(&mut self, length: usize, outcome: Outcome, scene: &mut Scene<'_>) {
        self.close_slices(length, if outcome == Outcome::Ended { Boundary::Seen } else { Boundary::Unseen }, scene);
        while let Some(call) = self.calls.pop_if(|call| call.frame >= length) {
            scene.timer.end(call, outcome);
        }
    }

    #[inline]
    fn close_slices(&mut self, length: usize, closing: Boundary, scene: &mut Scene<'_>) {
        while self.slices.len() > length {
            if let Some(slice) = self.slices.pop().flatten() {
                scene.timer.close_slice(slice, closing);
            }
        }
    }

    /// Begins the call of the running function if it `is_called`, and the slice of each frame that has none.
    #[inline]
    pub fn announce(&mut self, is_called: bool, scene: &mut Scene<'_>) {
        if is_called
            && scene.timer.times_calls
            && let Some(function) = self.function()
            && scene.is_in_region(self.current())
        {
            self.calls.extend(scene.timer.begin(function, self.frames.len() - 1));
        }
        while scene.timer.follows_slices && self.slices.len() < self.frames.len() {
            let index = self.slices.len();
            let function = self.frames[index].function().filter(|_| scene.is_in_region(self.frames[index].node));
            let own = self.calls[..self.calls.partition_point(|call| call.frame <= index)].last();
            let call = own.filter(|call| call.frame == index && Some(call.function) == function);
            let opening = match call {
                _ if is_called && index + 1 == self.frames.len() => Boundary::Seen,
                Some(_) => Boundary::Switch,
                None => Boundary::Unseen,
            };
            let marker = index.checked_sub(1).and_then(|below| self.frames[below].entry.edge.as_marker());
            self.slices.push(function.and_then(|function| scene.timer.open_slice(function, marker, call, opening)));
        }
    }
}
