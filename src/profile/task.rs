//! What is known of one thread between its runs.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::call_timer::CallTimer;
use super::notice::unannounced_name;
use super::stack::Stack;
use super::tally::Part;
use super::tree::{Edge, Node, Tree};
use crate::code::FunctionId;
use crate::flow::Opening;
use crate::pt::scan::Guest;
use crate::units::{Cpu, Thread, Tid, Tsc};

/// How many address spaces of its guest a thread keeps stacks for.
const MAX_GUEST_STACKS: usize = 4096;

/// Each CPU has an idle task of its own, though they share one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(Tid, Option<Cpu>);

impl TaskId {
    pub fn new(thread: Thread, cpu: Option<Cpu>) -> TaskId {
        TaskId(thread.tid, cpu.filter(|_| thread.tid == Tid(0)))
    }
}

#[derive(Debug)]
pub struct Task {
    pub thread: Thread,
    pub cpu: Option<Cpu>,
    pub name: Arc<str>,
    pub stack: Stack,
    guests: FxHashMap<Guest, Stack>,
    /// The function in which its guest was last seen running.
    pub in_guest: Option<FunctionId>,
    /// Where and when its guest exited, until it is entered again.
    pub exited: Option<(FunctionId, Tsc)>,
    pub call_timer: CallTimer,
}

impl Task {
    pub fn new(thread: Thread, name: Arc<str>, stack: Stack) -> Task {
        Task {
            thread,
            cpu: None,
            name,
            stack,
            guests: FxHashMap::default(),
            in_guest: None,
            exited: None,
            call_timer: CallTimer::default(),
        }
    }

    /// A thread that no record has announced was running before tracing began.
    pub fn unannounced(thread: Thread, tree: &mut Tree) -> Task {
        let name: Arc<str> = unannounced_name(thread).into();
        let stack = Stack::uncertain(tree.root(&name), tree);
        Task::new(thread, name, stack)
    }

    /// The stack that a run goes on. A guest's nests under that which entered it.
    pub fn stack_for(&mut self, opening: &Opening, tree: &mut Tree) -> &mut Stack {
        let Some(guest) = opening.guest else { return &mut self.stack };
        let root = tree.child(self.stack.current(), Edge::vm(opening.thread.pid));
        if self.guests.len() >= MAX_GUEST_STACKS && !self.guests.contains_key(&guest) {
            self.guests.clear();
        }
        let first = || if opening.at.is_entry() { Stack::new(root) } else { Stack::uncertain(root, tree) };
        let stack = self.guests.entry(guest).or_insert_with(first);
        if stack.root() != root {
            stack.move_to(root, tree);
        }
        stack
    }

    pub fn forget(&mut self, part: Part, tree: &mut Tree) {
        self.in_guest = None;
        match part {
            Part::Guest(guest) => {
                if let Some(stack) = self.guests.get_mut(&guest) {
                    stack.forget(tree);
                }
            }
            Part::Kernel => self.stack.forget_kernel(tree),
            Part::All => self.guests.values_mut().chain([&mut self.stack]).for_each(|stack| stack.forget(tree)),
        }
    }

    /// Threads of one name share their contexts, so its stacks move to that name's root.
    pub fn rename(&mut self, name: Arc<str>, tree: &mut Tree) {
        self.name = name;
        self.move_to(tree.root(&self.name), None, tree);
    }

    /// Builds its stacks anew on `root`. They are in `from`, or else in `tree`.
    pub fn move_to(&mut self, root: Node, from: Option<&Tree>, tree: &mut Tree) {
        let mut moved = FxHashMap::from_iter([(self.stack.root(), root)]);
        let mut graft = |node: Node| tree.graft(node, from, &mut moved);
        self.guests.values_mut().chain([&mut self.stack]).for_each(|stack| stack.map_nodes(&mut graft));
        self.call_timer.map_nodes(graft);
    }
}
