//! What is known of one thread between its runs.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use serde::{Deserialize, Serialize};

use super::call_timer::ThreadClock;
use super::edge::Edge;
use super::event::unannounced_name;
use super::observer::Outcome;
use super::stack::{Scene, Stack};
use super::tally::LostFrames;
use super::tree::Tree;
use super::vcpu::{InGuest, Vcpu};
use crate::code::FunctionId;
use crate::flow::Opening;
use crate::pt::scan::Guest;
use crate::units::{Cpu, Thread, Tid, Tsc};

/// How many address spaces of its guest a thread keeps stacks for.
const MAX_GUEST_STACKS: usize = 4096;

/// Each CPU has an idle task and an unknown thread of its own, though they share their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(Tid, Option<Cpu>);

impl TaskId {
    pub fn new(thread: Thread, cpu: Option<Cpu>) -> TaskId {
        TaskId(thread.tid, cpu.filter(|_| thread.tid == Tid(0) || thread == Thread::UNKNOWN))
    }

    /// The CPU of an idle task or an unknown thread.
    pub fn cpu(self) -> Option<Cpu> {
        self.1
    }

    /// It is the thread's id, unless the task has a CPU.
    pub fn number(self) -> u64 {
        u64::from(self.0.0) | self.1.map_or(0, |cpu| u64::from(cpu.0) + 1) << 32
    }
}

/// What lies between a task's last run and its next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Between {
    Nothing,
    /// It is a new task, though its thread's id may have been in use before.
    Birth,
    Gap,
}

#[derive(Debug)]
pub struct Task {
    pub thread: Thread,
    pub cpu: Option<Cpu>,
    pub name: Arc<str>,
    pub stacks: Stacks,
    pub vcpu: Vcpu,
    /// For one of a guest's own threads. Its stack is then `stacks.host`.
    pub in_vm: InGuest,
    pub clock: ThreadClock,
    /// Only the pass that makes the index sets it back.
    pub between: Between,
}

impl Task {
    pub fn new(thread: Thread, name: Arc<str>, host: Stack) -> Task {
        let stacks = Stacks { host, guests: FxHashMap::default(), running: None };
        Task {
            thread,
            cpu: None,
            name,
            stacks,
            vcpu: Vcpu::default(),
            in_vm: InGuest::default(),
            clock: ThreadClock::default(),
            between: Between::Birth,
        }
    }

    /// A thread that no record has announced was running before tracing began.
    pub fn unannounced(thread: Thread, tree: &mut Tree) -> Task {
        let name: Arc<str> = unannounced_name(thread).into();
        let stack = Stack::uncertain(tree.root(&name), tree);
        Task::new(thread, name, stack)
    }

    /// Threads of one name share their contexts, so its stacks move to that name's root.
    pub fn rename(&mut self, name: Arc<str>, tree: &mut Tree) {
        self.name = name;
        self.hang_on(tree);
    }

    /// Builds its stacks anew in `tree`.
    pub fn hang_on(&mut self, tree: &mut Tree) {
        let Stacks { host, guests, .. } = &mut self.stacks;
        host.move_to(tree.root(&self.name), tree);
        for stack in guests.values_mut() {
            stack.move_to(tree.child(host.current(), Edge::vm(self.thread.pid)), tree);
        }
    }
}

/// Picks one of a task's stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// That of its latest run, which may be a guest's.
    Running,
    Host,
}

/// A thread's own stack, and one for each address space of its guest.
#[derive(Debug)]
pub struct Stacks {
    pub host: Stack,
    guests: FxHashMap<Guest, Stack>,
    /// That of the latest run.
    running: Option<Guest>,
}

impl Stacks {
    /// The stack that a run goes on. A guest's nests under that which entered it.
    #[inline]
    pub fn for_run(&mut self, opening: &Opening, scene: &mut Scene<'_>) -> &mut Stack {
        if self.running != opening.guest {
            scene.timer.advance(opening.stamp.time);
            self.leave_guest(scene);
        }
        let Some(guest) = opening.guest else { return &mut self.host };
        self.running = Some(guest);
        let tree = &mut *scene.tree;
        let root = tree.child(self.host.current(), Edge::vm(opening.thread.pid));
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

    pub fn at(&mut self, layer: Layer) -> &mut Stack {
        let guest = self.running.filter(|_| layer == Layer::Running);
        guest.and_then(|guest| self.guests.get_mut(&guest)).unwrap_or(&mut self.host)
    }

    fn running_guest(&mut self) -> Option<&mut Stack> {
        self.guests.get_mut(&self.running?)
    }

    fn leave_guest(&mut self, scene: &mut Scene<'_>) {
        if let Some(stack) = self.running_guest() {
            stack.leave_guest(scene);
        }
        self.running = None;
    }

    pub fn forget(&mut self, part: LostFrames, scene: &mut Scene<'_>) {
        match part {
            LostFrames::Guest(guest) => {
                if let Some(stack) = self.guests.get_mut(&guest) {
                    stack.forget(Outcome::Gap, scene);
                }
            }
            LostFrames::Kernel => {
                self.leave_guest(scene);
                self.host.forget_kernel(Outcome::Gap, scene);
            }
            LostFrames::All => {
                // An exec that was under way may have returned meanwhile.
                self.host.is_execing = false;
                self.guests.values_mut().chain([&mut self.host]).for_each(|stack| stack.forget(Outcome::Gap, scene));
            }
        }
    }

    /// Nothing more will be seen of the thread or its program. Its calls are known to be open until `end`.
    pub fn finish(&mut self, end: Option<Tsc>, scene: &mut Scene<'_>) {
        if let Some(stack) = self.running_guest() {
            stack.finish(None, scene);
        }
        self.host.finish(end, scene);
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.guests.values().chain([&self.host]).flat_map(Stack::functions)
    }
}
