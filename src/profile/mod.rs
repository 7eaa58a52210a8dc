//! From runs to call stacks, a context tree and a ledger of gaps. No threads, no I/O.
//!
//! A [`Tally`] sums up the runs of one piece without knowing what called them. A [`Profile`]
//! takes the runs of all pieces in order, and hangs each on its thread's real stack.

mod ledger;
mod report;
mod stack;
mod tally;
mod tree;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use ledger::{Ledger, describe};
pub use report::{FunctionTotals, Report, Space, ThreadTotals, Totals};
pub use tally::{Runs, Tally};

use crate::code::{Catalog, Object};
use crate::flow::Sink;
use crate::stream::{Gap, Setup, printable};
use crate::units::{Nanos, Thread, Tid};
use stack::Stack;
use tally::{Item, Run, Visit};
use tree::{Label, Node, Tree};

/// A change in a thread's life that concerns its stack or its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Born {
        parent: Thread,
    },
    /// It was running before tracing began.
    Found,
    Named(Vec<u8>),
    Execed(Vec<u8>),
    Exited,
}

/// What a consumer of the flow needs to know beside it.
#[derive(Debug)]
pub enum Notice {
    /// Comes before any of its code runs.
    Object(Arc<Object>),
    Change(Thread, Change),
    Gap(Gap),
    /// The target has been on a traced CPU for this much longer.
    Exposure(Nanos),
}

/// A sink for the flow of a whole stream, in order of time.
pub trait Listener: Sink {
    fn notice(&mut self, notice: Notice);

    /// False once it has had enough.
    fn wants_more(&self) -> bool;
}

#[derive(Debug)]
struct Task {
    name: Arc<str>,
    stack: Stack,
}

/// The totals of a stream, or of the part since they were last taken.
#[derive(Debug)]
pub struct Profile {
    setup: Setup,
    catalog: Catalog,
    tree: Tree,
    tasks: FxHashMap<Tid, Task>,
    threads: FxHashMap<Thread, (Arc<str>, u64)>,
    ledger: Ledger,
    totals: Totals,
    /// The node and the path of each visit of the run in hand.
    nodes: Vec<(Node, u32)>,
}

impl Profile {
    pub fn new(setup: Setup) -> Profile {
        Profile {
            setup,
            catalog: Catalog::default(),
            tree: Tree::default(),
            tasks: FxHashMap::default(),
            threads: FxHashMap::default(),
            ledger: Ledger::default(),
            totals: Totals::default(),
            nodes: Vec::new(),
        }
    }

    pub fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Object(object) => self.catalog.add(object),
            Notice::Change(thread, change) => self.change(thread, change),
            Notice::Gap(gap) => self.ledger.add(gap),
            Notice::Exposure(span) => self.totals.expose(span),
        }
    }

    pub fn add_bytes(&mut self, traced: u64, decoded: u64) {
        self.totals.trace_bytes += traced;
        self.totals.decoded_bytes += decoded;
    }

    fn change(&mut self, thread: Thread, change: Change) {
        match change {
            Change::Born { parent } => {
                let Profile { tasks, tree, .. } = self;
                let Task { name, stack } = task(tasks, tree, parent.tid);
                // A new process returns from its parent's call; a new thread starts a stack of its own.
                let stack = if parent.pid == thread.pid { stack.sibling(tree) } else { stack.clone() };
                let child = Task { name: Arc::clone(name), stack };
                tasks.insert(thread.tid, child);
            }
            Change::Found => _ = task(&mut self.tasks, &mut self.tree, thread.tid),
            Change::Named(ref name) | Change::Execed(ref name) => {
                let task = task(&mut self.tasks, &mut self.tree, thread.tid);
                task.name = printable(name).into();
                let root = self.tree.root(&task.name);
                match change {
                    Change::Execed(_) => task.stack = Stack::new(root),
                    _ => task.stack.move_to(root, &mut self.tree),
                }
            }
            Change::Exited => _ = self.tasks.remove(&thread.tid),
        }
    }

    /// Applies item `index` of `runs`, if there is one. Those of one thread must come in the order in which they happened.
    pub fn apply(&mut self, runs: &Runs, index: usize) {
        match runs.items.get(index).map(|(_, item)| item) {
            None => {}
            Some(Item::Run(run)) => self.add_run(runs, run),
            Some(Item::Lost(thread)) => {
                if let Some(task) = self.tasks.get_mut(&thread.tid) {
                    task.stack.forget(&mut self.tree);
                }
            }
        }
    }

    fn add_run(&mut self, runs: &Runs, run: &Run) {
        let Profile { tasks, tree, nodes, .. } = self;
        let Task { name, stack } = task(tasks, tree, run.opening.thread.tid);
        nodes.clear();
        let start = stack.arrive(run.opening.how, run.opening.at, tree);
        nodes.push((start, tree.path(start)));
        let (visits, parent) =
            (&runs.visits[run.visits.clone()], |visit: &Visit| visit.parent as usize - run.visits.start);
        for visit in &visits[1..] {
            let path = visit.edge.hash(nodes[parent(visit)].1);
            nodes.push((tree.first_on(path), path));
        }
        let mut instructions = 0;
        for (index, visit) in visits.iter().enumerate() {
            if index != 0 {
                nodes[index].0 = tree.child_or(nodes[index].0, nodes[parent(visit)].0, visit.edge);
            }
            tree.counts(nodes[index].0).add(visit.counts);
            instructions += visit.counts.instructions;
        }
        let node = |visit: u32| nodes[visit as usize - run.visits.start].0;
        let calls = runs.open_calls[run.open_calls.clone()].iter().map(|&(caller, back)| (node(caller), back));
        stack.depart(calls, node(run.last), run.left_at, tree);

        self.totals.instructions += instructions;
        if instructions != 0 {
            let totals = self.threads.entry(run.opening.thread).or_insert_with(|| (Arc::clone(name), 0));
            *totals = (Arc::clone(name), totals.1 + instructions);
        }
    }

    /// The totals so far. They start again from zero, while every thread keeps its stack.
    pub fn take_report(&mut self) -> Report {
        let report = self.report();
        let old = std::mem::take(&mut self.tree);
        let mut moved = FxHashMap::default();
        for Task { name, stack } in self.tasks.values_mut() {
            moved.insert(stack.root(), self.tree.root(name));
            stack.map_nodes(|node| self.tree.graft(node, Some(&old), &mut moved));
        }
        (self.threads, self.ledger, self.totals) = Default::default();
        report
    }

    /// Calls `visit` with each distinct stack, outermost name first, and the instructions that ran on top of it.
    pub fn for_each_stack<E>(&mut self, mut visit: impl FnMut(&[Arc<str>], u64) -> Result<(), E>) -> Result<(), E> {
        let children = self.tree.children();
        // Several nodes can have one name, such as a function that is both called and jumped to.
        let mut pending = vec![(0, Arc::from(""), vec![Node::TOP])];
        let mut path: Vec<Arc<str>> = Vec::new();
        while let Some((depth, name, nodes)) = pending.pop() {
            path.truncate(depth);
            path.push(name);
            let instructions = nodes.iter().map(|&node| self.tree.counts(node).instructions).sum();
            if instructions != 0 {
                visit(&path[1..], instructions)?;
            }
            let mut by_name = std::collections::BTreeMap::<Arc<str>, Vec<Node>>::new();
            for &child in nodes.iter().flat_map(|&node| children.of(node)) {
                by_name.entry(self.name(child)).or_default().push(child);
            }
            pending.extend(by_name.into_iter().rev().map(|(name, nodes)| (depth + 1, name, nodes)));
        }
        Ok(())
    }

    fn name(&mut self, node: Node) -> Arc<str> {
        match self.tree.label(node) {
            Label::Function(id) => self.catalog.function(id).name.as_str().into(),
            Label::Thread(name) => name,
            Label::Marker(marker) => marker.name().into(),
        }
    }
}

/// A thread that no record has announced was running before tracing began.
fn task<'a>(tasks: &'a mut FxHashMap<Tid, Task>, tree: &mut Tree, tid: Tid) -> &'a mut Task {
    tasks.entry(tid).or_insert_with(|| {
        let name: Arc<str> = "[unknown]".into();
        Task { stack: Stack::uncertain(tree.root(&name), tree), name }
    })
}
