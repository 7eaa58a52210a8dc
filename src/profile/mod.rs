//! From runs to call stacks, a context tree and a ledger of gaps. No threads, no I/O.
//!
//! A [`Tally`] sums up the runs of one piece without knowing what called them. A [`Profile`]
//! takes the runs of all pieces in order, and hangs each on its thread's real stack.

mod comparison;
mod instructions;
mod latency;
mod ledger;
mod report;
mod selection;
mod stack;
mod sums;
mod tally;
mod task;
mod timeline;
mod tree;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use comparison::{Comparer, Comparison};
pub use instructions::{AnnotatedInstruction, Annotation, Instructions, LineTotals};
pub use latency::{Latencies, Latency, Matcher, Percentiles, SingleCall};
pub use ledger::{Ledger, describe};
pub use report::{FunctionTotals, Report, ThreadTotals, Totals};
pub use selection::Selection;
pub use sums::{Relative, Relatives, StackFrame};
pub use tally::{Runs, Tally};
pub use timeline::{Call, Observer, Scene};

use crate::code::{Catalog, FunctionId, Object, ObjectId};
use crate::flow::{Arrival, Sink};
use crate::pt::config::Term;
use crate::stream::{Gap, Setup, printable};
use crate::units::{Cpu, FileOffset, Nanos, Pid, Thread, Ticks, Tsc};

use tally::{Item, Move, Part, Run, Visit};
use task::{Task, TaskId};
use tree::{Node, Tree};

/// A change in a thread's life that concerns its stack, its name or its time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Born {
        parent: Thread,
    },
    /// It was running before tracing began.
    Found,
    Named(Vec<u8>),
    Execed(Vec<u8>),
    /// It is back on a CPU after this long.
    WasAway(Ticks),
    Exited,
}

/// What a consumer of the flow needs to know beside it.
#[derive(Debug)]
pub enum Notice {
    /// Comes before any of its code runs.
    Object(Arc<Object>),
    Change(Thread, Change),
    Gap(Gap),
    Warning(String),
    /// The kernel rewrote the code there.
    Patched(ObjectId, FileOffset),
    /// The target has been on a traced CPU for this much longer.
    Exposure(Nanos),
}

/// A sink for the flow of a whole stream, in order of time.
pub trait Listener: Sink {
    fn notice(&mut self, notice: Notice);

    /// False once it has had enough.
    fn wants_more(&self) -> bool;
}

/// The totals of a stream, or of the part since they were last taken.
#[derive(Debug)]
pub struct Profile {
    pub setup: Setup,
    selection: Selection,
    window: Range<Tsc>,
    pub catalog: Catalog,
    tree: Tree,
    tasks: FxHashMap<TaskId, Task>,
    threads: FxHashMap<Thread, (Arc<str>, u64)>,
    /// By guest function and hypervisor: how many there were, and the time until the next entry.
    exits: FxHashMap<(FunctionId, Pid), (u64, Ticks)>,
    /// How many threads stand before the first instruction of each function, having been counted as calling it.
    on_threshold: FxHashMap<FunctionId, u32>,
    ledger: Ledger,

    /// Those that have been reported, and those that have yet to be.
    warned: BTreeSet<String>,
    warnings: Vec<String>,
    totals: Totals,
    /// The node and the path of each visit of the run in hand.
    nodes: Vec<(Node, u32)>,
}

impl Profile {
    pub fn new(setup: Setup, selection: Selection) -> Profile {
        Profile {
            window: selection.window(&setup),
            setup,
            selection,
            catalog: Catalog::default(),
            tree: Tree::default(),
            tasks: FxHashMap::default(),
            threads: FxHashMap::default(),
            exits: FxHashMap::default(),
            on_threshold: FxHashMap::default(),
            ledger: Ledger::default(),
            warned: BTreeSet::new(),
            warnings: Vec::new(),
            totals: Totals::default(),
            nodes: Vec::new(),
        }
    }

    pub fn notice(&mut self, notice: Notice, observer: &mut dyn Observer) {
        match notice {
            Notice::Object(object) => self.catalog.add(object),
            Notice::Change(thread, change) => self.change(thread, change, observer),
            Notice::Gap(gap) if self.selection.has_gap(&gap) => {
                observer.gap(&gap);
                self.ledger.add(gap);
            }
            Notice::Warning(text) => self.warn(text),
            // It is not known by thread or by time.
            Notice::Exposure(span) if self.selection.is_everything() => self.totals.expose(span),
            Notice::Gap(_) | Notice::Exposure(_) | Notice::Patched(..) => {}
        }
    }

    fn warn(&mut self, text: String) {
        const MAX_WARNINGS: usize = 100;
        if self.warned.len() < MAX_WARNINGS && self.warned.insert(text.clone()) {
            self.warnings.push(text);
        }
    }

    /// Takes in what concerns a piece as a whole.
    pub fn begin(&mut self, runs: &mut Runs, traced: u64, decoded: u64, observer: &mut dyn Observer) {
        self.totals.trace_bytes += traced;
        self.totals.decoded_bytes += decoded;
        runs.ledger.drain().for_each(|gap| self.notice(Notice::Gap(gap), observer));
        std::mem::take(&mut runs.warnings).into_iter().for_each(|text| self.warn(text));
    }

    fn change(&mut self, thread: Thread, change: Change, observer: &mut dyn Observer) {
        let id = TaskId::new(thread, None);
        if matches!(change, Change::Born { .. } | Change::Exited)
            || (matches!(change, Change::Execed(_)) && !self.setup.traces_kernel)
        {
            self.cut(id, observer);
        }
        let Profile { tasks, tree, .. } = self;
        let of = if let Change::Born { parent } = change { parent } else { thread };
        let task = tasks.entry(TaskId::new(of, None)).or_insert_with(|| Task::unannounced(of, tree));
        match change {
            Change::Born { parent } => {
                let child =
                    Task::new(thread, Arc::clone(&task.name), task.stack.offspring(parent.pid == thread.pid, tree));
                tasks.insert(id, child);
            }
            Change::Found => {}
            Change::Named(ref name) | Change::Execed(ref name) => {
                task.name = printable(name).into();
                task.move_to(tree.root(&task.name), None, tree);
                task.stack.is_execing |= matches!(change, Change::Execed(_));
            }
            Change::WasAway(span) => task.timeline.was_away(span),
            Change::Exited => _ = tasks.remove(&id),
        }
    }

    /// Ends a task's open calls, of which nothing more will be seen.
    fn cut(&mut self, id: TaskId, observer: &mut dyn Observer) {
        if let Some(Task { thread, cpu, name, timeline, .. }) = self.tasks.get_mut(&id) {
            let (catalog, tree, window) = (&mut self.catalog, &self.tree, &self.window);
            timeline.cut(&mut Scene { thread: *thread, name, cpu: *cpu, catalog, tree, window }, observer);
        }
    }

    /// The stream has ended.
    pub fn finish(&mut self, observer: &mut dyn Observer) {
        self.tasks.keys().copied().collect::<BTreeSet<_>>().into_iter().for_each(|id| self.cut(id, observer));
    }

    /// Applies item `index` of `runs`, if there is one. Those of one thread must come in the order in which they happened.
    pub fn apply(&mut self, runs: &Runs, index: usize, cpu: Option<Cpu>, observer: &mut dyn Observer) {
        match runs.items.get(index) {
            None => {}
            Some((_, Item::Gap(gap))) => self.notice(Notice::Gap(Gap::clone(gap)), observer),
            Some((_, Item::Run(run))) => self.add_run(runs, run, observer),
            Some(&(time, Item::Lost(thread, part))) => {
                let id = TaskId::new(thread, cpu);
                if part == Part::All {
                    self.cut(id, observer);
                }
                let Some(task) = self.tasks.get_mut(&id) else { return };
                if let Some((function, since)) = task.exited.take().filter(|_| matches!(part, Part::Guest(_))) {
                    self.exits.entry((function, thread.pid)).or_default().1 += time - since;
                }
                task.forget(part, &mut self.tree);
            }
        }
    }

    fn add_run(&mut self, runs: &Runs, run: &Run, observer: &mut dyn Observer) {
        let (tasks, tree, nodes, selection, opening) =
            (&mut self.tasks, &mut self.tree, &mut self.nodes, &self.selection, &run.opening);
        let task = tasks
            .entry(TaskId::new(opening.thread, opening.cpu))
            .or_insert_with(|| Task::unannounced(opening.thread, tree));
        task.cpu = opening.cpu;
        let stack = task.stack_for(opening, tree);
        let (start, mut is_call) = stack.arrive(opening.how, opening.at, tree);
        // Without MTC, threads that run the same code can be taken for each other, and going on for a call.
        let mut on_threshold = (!self.setup.config.has(Term::MTC)).then_some(&mut self.on_threshold);
        if let Some(waiting @ 1..) =
            on_threshold.as_mut().filter(|_| opening.at.is_entry()).and_then(|all| all.get_mut(&opening.at.function))
        {
            (*waiting, is_call) = (*waiting - 1, false);
        }
        nodes.clear();
        nodes.push((start, tree.path(start)));
        let (visits, parent) =
            (&runs.visits[run.visits.clone()], |visit: &Visit| visit.parent as usize - run.visits.start);
        for visit in &visits[1..] {
            let path = visit.edge.hash(nodes[parent(visit)].1);
            nodes.push((tree.first_on(path), path));
        }
        let (is_wanted, mut instructions) = (selection.has_thread(opening.thread), 0);
        for (index, visit) in visits.iter().enumerate() {
            if index != 0 {
                nodes[index].0 = tree.child_or(nodes[index].0, nodes[parent(visit)].0, visit.edge);
            }
            if is_wanted && visit.edge.function().is_some_and(|id| selection.has_space(id.space())) {
                tree.counts(nodes[index].0).add(visit.counts);
                instructions += visit.counts.instructions;
            }
        }
        let node = |visit: u32| nodes[visit as usize - run.visits.start].0;
        let calls = runs.open_calls[run.open_calls.clone()].iter().map(|&(caller, call)| (node(caller), call));
        stack.depart(calls, node(run.last), run.left_at, tree);
        if let Some((all, at)) = on_threshold.zip(run.left_at)
            && at.is_entry()
            && tree.function(node(run.last)) == Some(at.function)
        {
            *all.entry(at.function).or_default() += 1;
        }
        if !is_wanted {
            return;
        }

        let (time, is_in_window) = (opening.stamp.time, self.window.contains(&opening.stamp.time));
        tree.counts(start).calls += u64::from(is_call && is_in_window);
        let last_function = tree.function(node(run.last)).filter(|_| opening.guest.is_some());
        if let Some((function, since)) = task.exited.take_if(|_| opening.guest.is_some()) {
            self.exits.entry((function, opening.thread.pid)).or_default().1 += time - since;
        }
        if let Some(function) = std::mem::replace(&mut task.in_guest, last_function)
            .filter(|_| opening.how == Arrival::VmExit && is_in_window)
        {
            self.exits.entry((function, opening.thread.pid)).or_default().0 += 1;
            task.exited = Some((function, time));
        }
        self.totals.instructions += instructions;
        if instructions != 0 {
            let totals = self.threads.entry(opening.thread).or_insert_with(|| (Arc::clone(&task.name), 0));
            *totals = (Arc::clone(&task.name), totals.1 + instructions);
        }

        let (catalog, window) = (&mut self.catalog, &self.window);
        let scene = &mut Scene { thread: opening.thread, name: &task.name, cpu: opening.cpu, catalog, tree, window };
        if run.moments.is_empty() {
            return task.timeline.cut(scene, observer);
        }
        if opening.how == Arrival::VmExit {
            task.timeline.suspend(start, time, scene, observer);
        }
        task.timeline.advance(start, time, if is_call { Move::Enter } else { Move::Pass }, scene, observer);
        for moment in &runs.moments[run.moments.clone()] {
            task.timeline.advance(node(moment.visit), moment.time, moment.how, scene, observer);
        }
    }

    /// The totals so far. They start again from zero, while every thread keeps its stack.
    pub fn take_report(&mut self) -> Report {
        let report = self.report();
        let old = std::mem::take(&mut self.tree);
        for task in self.tasks.values_mut() {
            task.move_to(self.tree.root(&task.name), Some(&old), &mut self.tree);
        }
        (self.threads, self.exits, self.ledger, self.warnings, self.totals) = Default::default();
        report
    }
}
