//! From runs to call stacks, a context tree and a ledger of gaps. It starts no thread.
//!
//! A [`Tally`] sums up the runs of one piece without knowing what called them. A [`Profile`]
//! takes the runs of all pieces in order, and hangs each on its thread's real stack.

mod call_timer;
mod called;
mod changes;
mod comparison;
mod coverage;
mod crash;
mod detail;
mod guest_threads;
mod inlined;
mod inliner;
mod instructions;
mod latency;
mod ledger;
mod line_tree;
mod listing;
mod named;
mod notice;
mod observer;
mod probed;
mod region;
mod region_listing;
mod report;
mod run;
mod selection;
mod shares;
mod stack;
mod story;
mod sums;
mod table;
mod tally;
mod task;
mod threads;
mod tree;
mod wait;
mod warnings;

use std::ops::Range;

use rustc_hash::FxHashMap;

pub use changes::{FunctionChange, Status, changes};
pub use comparison::{Comparer, Comparison, Kind};
pub use coverage::FileCoverage;
pub use crash::{Crash, CrashKind};
pub use detail::Detail;
pub use inliner::Inliner;
pub use instructions::{AnnotatedInstruction, Annotation, LineTotals};
pub use latency::{Latencies, Latency, Percentiles, SingleCall, Spread, Untimed};
pub use ledger::Ledger;
pub use line_tree::{InlinedCode, LineTree, Position};
pub use listing::{Listed, Listener, ListingSink, Names};
pub use named::{Matcher, ShortNames};
pub use notice::{Change, Notice, unannounced_name};
#[cfg(test)]
pub use observer::Activity;
pub use observer::{Boundary, Call, Fate, Observer, Serial, Stay, ThreadInfo};
pub use probed::Finder;
pub use report::{FunctionTotals, Report, ThreadTotals, Totals};
pub use selection::Selection;
pub use shares::{Share, Shares};
pub use story::{Counterpart, Effort, Meanwhile, Step, WaitKind, Waiting};
pub use sums::{Relative, Relatives, StackFrame};
pub use tally::{Runs, Tally};
pub use tree::Counts;
pub use wait::{Peer, Reason, Wait, Waker};

use crate::code::{Catalog, FunctionId, Place};
use crate::stream::{Gap, Setup};
use crate::units::{Cpu, Nanos, Pid, Thread, Tsc};
use called::Called;
use crash::Crashes;
use instructions::Instructions;
use region::{Region, Within};
use run::{ThreadCount, VmExits};
use stack::Parked;
use table::Table;
use tally::Item;
use task::{Task, TaskId};
use tree::Tree;
use warnings::Warnings;

/// The totals of a stream, or of the part since they were last taken.
#[derive(Debug)]
pub struct Profile {
    pub setup: Setup,
    selection: Selection,
    window: Range<Tsc>,
    region: Region,
    /// For each visit of the latest run, unless the region is everything.
    within: Vec<Within>,
    /// Where tasks were stopped within the region, at a place that may have closed its gate.
    at_gate: FxHashMap<TaskId, Place>,
    pub catalog: Catalog,
    /// Each count is either in the tree or in the table, by the [`Detail`] of its run.
    tree: Tree,
    table: Table,
    called: Called,
    instructions: Instructions,
    /// Whether objects stay although nothing maps them.
    keeps_code: bool,
    tasks: FxHashMap<TaskId, Task>,
    /// By process. Guests share the one without a pid.
    parked: FxHashMap<Option<Pid>, Parked>,
    /// Whether the latest run came with the times of its calls.
    times_calls: bool,
    can_order_cpus: bool,
    /// Whether any run has been merged.
    has_run: bool,
    /// Whether the latest run came with its spots, and whether any in this interval came without.
    has_lines: bool,
    lacks_lines: bool,
    /// Whether the stream is a trigger's hit, whose call may hang.
    is_hit: bool,
    next_serial: Serial,
    /// The latest time that has been merged.
    now: Option<Tsc>,
    threads: FxHashMap<Thread, ThreadCount>,
    /// By guest function and hypervisor.
    exits: FxHashMap<(FunctionId, Pid), VmExits>,
    /// For each function, how many threads were interrupted between a call of it and its first instruction.
    counted_before_entry: FxHashMap<FunctionId, u32>,
    crashes: Crashes,
    ledger: Ledger,
    warnings: Warnings,
    totals: Totals,
    nodes: run::Nodes,
}

impl Profile {
    pub fn new(setup: Setup, selection: Selection) -> Profile {
        Profile {
            window: selection.window(&setup),
            region: Region::new(selection.patterns_under(&setup)),
            within: Vec::new(),
            at_gate: FxHashMap::default(),
            can_order_cpus: threads::can_order_cpus(&setup),
            setup,
            selection,
            catalog: Catalog::default(),
            tree: Tree::default(),
            table: Table::default(),
            called: Called::default(),
            instructions: Instructions::default(),
            keeps_code: false,
            tasks: FxHashMap::default(),
            parked: FxHashMap::default(),
            times_calls: false,
            has_run: false,
            has_lines: false,
            lacks_lines: false,
            is_hit: false,
            next_serial: Serial::default(),
            now: None,
            threads: FxHashMap::default(),
            exits: FxHashMap::default(),
            counted_before_entry: FxHashMap::default(),
            crashes: Crashes::default(),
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

    /// Whether no selection and no address filter leaves out any of what was traced.
    pub fn is_unlimited(&self) -> bool {
        self.selection.is_everything()
            && self.selection.spaces.is_empty()
            && self.region.is_everything()
            && self.setup.filters.is_empty()
            && !self.setup.is_snapshot
    }

    pub fn has_entered_region(&self) -> bool {
        self.region.has_been_entered()
    }

    /// Tracing is known to have gone on until `time`.
    pub fn reach(&mut self, time: Tsc) {
        self.now = self.now.max(Some(time).filter(|&time| time != Tsc::EARLIEST));
    }

    pub fn notice(&mut self, notice: Notice, observer: &mut dyn Observer) {
        match notice {
            Notice::Object(object) => {
                observer.object(&object);
                self.catalog.add(object);
                if !self.keeps_code && self.catalog.is_release_due(self.tree.len()) {
                    self.release_code();
                }
            }
            Notice::Change(thread, change) => self.change(thread, change, observer),
            Notice::Gap(gap) if self.selection.has_gap(&gap) => {
                observer.gap(&gap);
                self.ledger.add(gap);
            }
            Notice::Call(call) => {
                self.is_hit = true;
                observer.probed_call(&call);
            }
            Notice::Warning(warning) => {
                self.warnings.add(&warning);
            }
            // The target's time is known only as a sum, so a selection has none.
            Notice::TargetTime(span) if self.selection.is_everything() => self.totals.add_target_time(span),
            Notice::Patched(object, offset) if self.keeps_code => self.instructions.note_patch(object, offset),
            Notice::Gap(_) | Notice::TargetTime(_) | Notice::Patched(..) | Notice::End => {}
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

    /// Applies item `index` of `runs`, if there is one.
    /// Those of one thread must come in the order in which they happened.
    pub fn apply(&mut self, runs: &Runs, index: usize, cpu: Option<Cpu>, observer: &mut dyn Observer) {
        match runs.items.get(index) {
            None => {}
            Some((_, Item::Gap(gap))) => self.notice(Notice::Gap(Gap::clone(gap)), observer),
            Some((_, Item::Run(run))) => self.add_run(runs, run, observer),
            Some(&(time, Item::Lost(thread, part))) => self.lose(thread, cpu, part, time, observer),
        }
    }

    /// Gives `observer` the totals so far. In a replay, `end` is when they end.
    pub fn tell_interval(&mut self, end: Option<Nanos>, observer: &mut dyn Observer) {
        if !self.lacks_lines && (self.has_lines || !self.has_run) {
            observer.inlined_interval(self.inlined_report());
        }
        observer.interval(self.report(), end);
    }

    /// Tells of the totals, which start again from zero. Every thread keeps its stack.
    pub fn end_interval(&mut self, end: Option<Nanos>, observer: &mut dyn Observer) {
        self.tell_interval(end, observer);
        self.lacks_lines = false;
        self.tree = Tree::default();
        self.table = Table::default();
        for task in self.tasks.values_mut() {
            task.hang_on(&mut self.tree);
        }
        self.release_code();
        self.threads.clear();
        self.exits.clear();
        self.crashes.latest = None;
        self.ledger = Ledger::default();
        self.warnings.mark_reported();
        self.totals = Totals::default();
    }
}
