//! From runs to call stacks, a context tree and a ledger of gaps. It starts no thread.
//!
//! A [`Tally`] sums up the runs of one piece without knowing what called them. A [`Profile`]
//! takes the runs of all pieces in order, and hangs each on its thread's real stack.

mod call_timer;
mod called;
mod comparison;
mod detail;
mod instructions;
mod latency;
mod ledger;
mod listing;
mod notice;
mod report;
mod run;
mod selection;
mod shares;
mod stack;
mod sums;
mod table;
mod tally;
mod task;
mod tree;
mod warnings;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use call_timer::{Call, Observer, ThreadInfo};
pub use comparison::{Comparer, Comparison};
pub use detail::Detail;
pub use instructions::{AnnotatedInstruction, Annotation, LineTotals};
pub use latency::{Latencies, Latency, Matcher, Percentiles, SingleCall};
pub use ledger::Ledger;
pub use listing::{Listed, Listener, ListingSink, Names};
pub use notice::{Change, Notice, unannounced_name};
pub use report::{FunctionTotals, Report, ThreadTotals, Totals};
pub use selection::Selection;
pub use shares::{Share, Shares};
pub use sums::{Relative, Relatives, StackFrame};
pub use tally::{Runs, Tally};

use crate::code::{Catalog, FunctionId};
use crate::stream::{Gap, Setup};
use crate::units::{Cpu, Pid, Thread, Tsc};
use called::Called;
use instructions::Instructions;
use run::{ThreadCount, VmExits};
use table::Table;
use tally::{Item, Part};
use task::{Task, TaskId};
use tree::Tree;
use warnings::Warnings;

/// The totals of a stream, or of the part since they were last taken.
#[derive(Debug)]
pub struct Profile {
    pub setup: Setup,
    selection: Selection,
    window: Range<Tsc>,
    pub catalog: Catalog,
    /// Each count is either in the tree or in the table, by the [`Detail`] of its run.
    tree: Tree,
    table: Table,
    called: Called,
    instructions: Instructions,
    /// Whether objects stay although nothing maps them.
    keeps_code: bool,
    tasks: FxHashMap<TaskId, Task>,
    threads: FxHashMap<Thread, ThreadCount>,
    /// By guest function and hypervisor.
    exits: FxHashMap<(FunctionId, Pid), VmExits>,
    /// For each function, how many threads were interrupted between a call of it and its first instruction.
    counted_before_entry: FxHashMap<FunctionId, u32>,
    ledger: Ledger,
    warnings: Warnings,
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
            table: Table::default(),
            called: Called::default(),
            instructions: Instructions::default(),
            keeps_code: false,
            tasks: FxHashMap::default(),
            threads: FxHashMap::default(),
            exits: FxHashMap::default(),
            counted_before_entry: FxHashMap::default(),
            ledger: Ledger::default(),
            warnings: Warnings::default(),
            totals: Totals::default(),
            nodes: run::Nodes::default(),
        }
    }

    /// From now on no code is let go, so that the workers can count its instructions.
    pub fn keep_code(&mut self) {
        self.keeps_code = true;
    }

    pub fn notice(&mut self, notice: Notice, observer: &mut dyn Observer) {
        match notice {
            Notice::Object(object) => {
                self.catalog.add(object);
                if !self.keeps_code && self.catalog.is_release_due(self.tree.len()) {
                    self.catalog.release_unmapped(self.tree.functions().chain(self.table.functions()));
                }
            }
            Notice::Change(thread, change) => self.change(thread, change, observer),
            Notice::Gap(gap) if self.selection.has_gap(&gap) => {
                observer.gap(&gap);
                self.ledger.add(gap);
            }
            Notice::Warning(warning) => {
                self.warnings.add(&warning);
            }
            // The target's time is known only as a sum, so a selection has none.
            Notice::TargetTime(span) if self.selection.is_everything() => self.totals.add_target_time(span),
            Notice::Patched(object, offset) if self.keeps_code => self.instructions.note_patch(object, offset),
            Notice::Gap(_) | Notice::TargetTime(_) | Notice::Patched(..) => {}
        }
    }

    /// Takes in what concerns a piece as a whole.
    pub fn begin(&mut self, runs: &mut Runs, traced: u64, decoded: u64, observer: &mut dyn Observer) {
        self.totals.trace_bytes += traced;
        self.totals.decoded_bytes += decoded;
        for gap in runs.ledger.drain() {
            self.notice(Notice::Gap(gap), observer);
        }
        for warning in &runs.warnings {
            self.warnings.add(warning);
        }
    }

    fn change(&mut self, thread: Thread, change: Change, observer: &mut dyn Observer) {
        let id = TaskId::new(thread, None);
        match change {
            Change::Born { parent, name } => {
                // An earlier thread with this id may have ended unseen.
                self.cut(id, observer);
                let (parent_task, tree) = self.task(parent);
                let stack = parent_task.stack.offspring(parent.pid == thread.pid, tree);
                let mut child = Task::new(thread, Arc::clone(&parent_task.name), stack);
                if child.name != name {
                    child.rename(name, tree);
                }
                self.tasks.insert(id, child);
            }
            Change::Found => {
                self.task(thread);
            }
            Change::Named(name) => {
                let (task, tree) = self.task(thread);
                task.rename(name, tree);
            }
            Change::Execed(name) => {
                // With the kernel's trace, the calls stay open until the system call returns.
                if !self.setup.traces_kernel {
                    self.cut(id, observer);
                }
                let (task, tree) = self.task(thread);
                task.rename(name, tree);
                task.stack.is_execing = true;
            }
            Change::WasOffCpu(span) => self.task(thread).0.call_timer.was_away(span),
            Change::Exited => {
                self.cut(id, observer);
                self.tasks.remove(&id);
            }
        }
    }

    /// The task of `thread`, and the tree that its stacks are in.
    fn task(&mut self, thread: Thread) -> (&mut Task, &mut Tree) {
        let task =
            self.tasks.entry(TaskId::new(thread, None)).or_insert_with(|| Task::unannounced(thread, &mut self.tree));
        (task, &mut self.tree)
    }

    /// Ends a task's open calls, of which nothing more will be seen.
    fn cut(&mut self, id: TaskId, observer: &mut dyn Observer) {
        if let Some(Task { thread, cpu, name, call_timer, .. }) = self.tasks.get_mut(&id) {
            let Profile { catalog, tree, window, .. } = self;
            call_timer.cut(&mut ThreadInfo { thread: *thread, name, cpu: *cpu, catalog, tree, window }, observer);
        }
    }

    /// The stream has ended.
    pub fn finish(&mut self, observer: &mut dyn Observer) {
        for id in self.tasks.keys().copied().collect::<BTreeSet<_>>() {
            self.cut(id, observer);
        }
    }

    /// Applies item `index` of `runs`, if there is one.
    /// Those of one thread must come in the order in which they happened.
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
                    self.exits.entry((function, thread.pid)).or_default().time += time - since;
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
        self.catalog.release_unmapped(self.tree.functions());
        self.table = Table::default();
        self.threads.clear();
        self.exits.clear();
        self.ledger = Ledger::default();
        self.warnings.mark_reported();
        self.totals = Totals::default();
        report
    }
}
