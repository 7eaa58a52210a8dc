//! What comes of following a stream, or the part of it since the last interval.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::crash::Crash;
use super::report::Totals;
use super::table::{Key, Tables};
use super::vm_exits::VmExits;
use crate::code::{Catalog, FunctionId, ObjectId};
use crate::flow::Executions;
use crate::gaps::{GapList, Warnings};
use crate::stacks::{Node, Observer, Outputs, Selection, Tree, Wait};
use crate::stream::{CommandEnd, Setup, TraceMode};
use crate::units::{FileOffset, Pid, Thread, Ticks};

/// What one thread ran.
#[derive(Debug)]
pub struct ThreadCount {
    /// Its latest name.
    pub name: Arc<str>,
    /// The hypervisor, for a guest's thread.
    pub vm: Option<Pid>,
    pub instructions: u64,
    pub has_exited: bool,
}

/// What a profile knows of elapsed time, beside the counts of untraced time.
#[derive(Debug, Default)]
pub struct Elapsed {
    pub off_cpu: Ticks,
    /// The longest wait, by its part in the selected time: that part's length, where the thread was, and the wait.
    pub longest_wait: Option<(Ticks, Node, Wait)>,
    /// The functions whose calls have gone on uncounted: in a suspended coroutine, or outside an address filter.
    pub lower_bounds: FxHashSet<FunctionId>,
}

#[derive(Debug)]
pub struct Profile {
    pub setup: Setup,
    pub selection: Selection,
    pub catalog: Catalog,
    /// Each count is either in the tree or in the table, by the detail of its run.
    pub tree: Tree,
    pub table: Tables,
    /// Empty unless the detail asks for instructions.
    pub executions: Executions,
    /// Where the kernel has rewritten its code, for the same detail.
    pub patched: FxHashSet<(ObjectId, FileOffset)>,
    pub threads: FxHashMap<Thread, ThreadCount>,
    pub exits: FxHashMap<Key, VmExits>,
    /// The functions that may have been among unknown callers, so that their total time may be too low.
    pub lower_bounds: FxHashSet<FunctionId>,
    /// `None` in the profile of an interval, since a thread's absence is known only once it is over.
    pub elapsed: Option<Elapsed>,
    pub totals: Totals,
    pub gaps: GapList,
    pub warnings: Warnings,
    pub crash: Option<Crash>,
    /// `None` without a launched command, in perf's files, and in recordings up to commit 97c5467.
    pub command_end: Option<CommandEnd>,
    /// Whether the tree has the sites of all the flow.
    pub has_lines: bool,
    /// False if some pattern of `--under` names no function that was seen.
    pub has_entered_region: bool,
    /// The functions that have had a frame within the region, if there is one.
    pub in_region: FxHashSet<FunctionId>,
}

impl Profile {
    pub fn new(setup: Setup, selection: Selection) -> Profile {
        let mut catalog = Catalog::default();
        catalog.visibility.clone_from(&selection.visibility);
        Profile {
            setup,
            selection,
            catalog,
            tree: Tree::default(),
            table: Tables::default(),
            executions: Executions::default(),
            patched: FxHashSet::default(),
            threads: FxHashMap::default(),
            exits: FxHashMap::default(),
            lower_bounds: FxHashSet::default(),
            elapsed: None,
            totals: Totals::default(),
            gaps: GapList::default(),
            warnings: Warnings::default(),
            crash: None,
            command_end: None,
            has_lines: true,
            has_entered_region: false,
            in_region: FxHashSet::default(),
        }
    }

    pub(super) fn outputs<'a>(&'a mut self, observer: &'a mut dyn Observer) -> Outputs<'a> {
        Outputs { tree: &mut self.tree, catalog: &mut self.catalog, observer }
    }

    pub fn has_region(&self) -> bool {
        self.selection.under.is_some() || self.setup.under.is_some()
    }

    /// Whether no selection and no address filter leaves out any of what was traced.
    pub fn is_unlimited(&self) -> bool {
        self.selection.is_everything()
            && !self.selection.needs_stacks(&self.setup)
            && self.setup.filters.is_empty()
            && self.setup.mode != TraceMode::Snapshots
    }
}
