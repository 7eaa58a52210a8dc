//! The totals of a stream, by thread, by function and by stack.

mod crash;
mod named;
mod report;
mod table;

use std::ops::Range;

use rustc_hash::FxHashMap;

pub use crash::{Crash, CrashKind, LastDeparture, RecentCalls};
pub use named::{ByFunction, Matcher, ShortNames, titles};
pub use report::{FunctionTotals, Inlining, MAX_HOSTS, Report, ThreadTotals, Totals, as_text};

use crate::analysis::Instructions;
use crate::code::{Catalog, FunctionId, Place};
use crate::gaps::{Ledger, Warnings};
use crate::stacks::{
    Called, Item, Nodes, Notice, Observer, Parked, Region, Runs, Selection, Serial, Task, TaskId, ThreadCount, Tree,
    VmExits, Within, can_order_cpus,
};
use crate::stream::{Gap, Setup};
use crate::units::{Cpu, Nanos, Pid, Thread, Tsc};
use crash::Crashes;
use table::Table;

/// The totals of a stream, or of the part since they were last taken.
#[derive(Debug)]
pub struct Profile {
    pub setup: Setup,
    pub selection: Selection,
    pub window: Range<Tsc>,
    pub region: Region,
    /// For each visit of the latest run, unless the region is everything.
    pub within: Vec<Within>,
    /// Where tasks were stopped within the region, at a place that may have closed its gate.
    pub at_gate: FxHashMap<TaskId, Place>,
    pub catalog: Catalog,
    /// Each count is either in the tree or in the table, by the [`Detail`] of its run.
    pub tree: Tree,
    pub table: Table,
    pub called: Called,
    pub instructions: Instructions,
    /// Whether objects stay although nothing maps them.
    pub keeps_code: bool,
    pub tasks: FxHashMap<TaskId, Task>,
    /// By process. Guests share the one without a pid.
    pub parked: FxHashMap<Option<Pid>, Parked>,
    /// Whether the latest run came with the times of its calls.
    pub times_calls: bool,
    pub can_order_cpus: bool,
    /// Whether any run has been merged.
    pub has_run: bool,
    /// Whether the latest run came with its spots, and whether any in this interval came without.
    pub has_lines: bool,
    pub lacks_lines: bool,
    /// Whether the stream is a trigger's hit, whose call may hang.
    pub is_hit: bool,
    pub next_serial: Serial,
    /// The latest time that has been merged.
    pub now: Option<Tsc>,
    pub threads: FxHashMap<Thread, ThreadCount>,
    /// By guest function and hypervisor.
    pub exits: FxHashMap<(FunctionId, Pid), VmExits>,
    /// For each function, how many threads were interrupted between a call of it and its first instruction.
    pub counted_before_entry: FxHashMap<FunctionId, u32>,
    pub crashes: Crashes,
    pub ledger: Ledger,
    pub warnings: Warnings,
    pub totals: Totals,
    pub nodes: Nodes,
}

impl Profile {
    pub fn new(setup: Setup, selection: Selection) -> Profile {
        Profile {
            window: selection.window(&setup),
            region: Region::new(selection.patterns_under(&setup)),
            within: Vec::new(),
            at_gate: FxHashMap::default(),
            can_order_cpus: can_order_cpus(&setup),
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
            nodes: Nodes::default(),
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
