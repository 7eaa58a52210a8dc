//! From runs to call stacks, a context tree and a ledger of gaps. No threads, no I/O.
//!
//! A [`Tally`] sums up the runs of one piece without knowing what called them. A [`Profile`]
//! takes the runs of all pieces in order, and hangs each on its thread's real stack.

mod call_timer;
mod comparison;
mod instructions;
mod latency;
mod ledger;
mod report;
mod run;
mod selection;
mod stack;
mod sums;
mod tally;
mod task;
mod tree;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use call_timer::{Call, Observer, ThreadInfo};
pub use comparison::{Comparer, Comparison};
pub use instructions::{AnnotatedInstruction, Annotation, Instructions, LineTotals};
pub use latency::{Latencies, Latency, Matcher, Percentiles, SingleCall};
pub use ledger::{Ledger, describe};
pub use report::{FunctionTotals, Report, ThreadTotals, Totals};
pub use selection::Selection;
pub use sums::{Relative, Relatives, StackFrame};
pub use tally::{Runs, Tally};

use crate::code::{Catalog, FunctionId, Object, ObjectId};
use crate::flow::Sink;

use crate::stream::{Gap, Setup, printable};
use crate::units::{Cpu, FileOffset, Nanos, Pid, Thread, Ticks, Tsc};

use tally::{Item, Part};
use task::{Task, TaskId};
use tree::Tree;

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
    TargetTime(Nanos),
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
    nodes: run::Nodes,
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
            nodes: run::Nodes::default(),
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
            Notice::TargetTime(span) if self.selection.is_everything() => self.totals.add_target_time(span),
            Notice::Gap(_) | Notice::TargetTime(_) | Notice::Patched(..) => {}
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
            Change::WasAway(span) => task.call_timer.was_away(span),
            Change::Exited => _ = tasks.remove(&id),
        }
    }

    /// Ends a task's open calls, of which nothing more will be seen.
    fn cut(&mut self, id: TaskId, observer: &mut dyn Observer) {
        if let Some(Task { thread, cpu, name, call_timer, .. }) = self.tasks.get_mut(&id) {
            let (catalog, tree, window) = (&mut self.catalog, &self.tree, &self.window);
            call_timer.cut(&mut ThreadInfo { thread: *thread, name, cpu: *cpu, catalog, tree, window }, observer);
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
