//! What all listings share: the selection, the names of threads and functions, gaps and warnings.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{Catalog, FunctionId};
use crate::flow::{Branch, Executed, MetFunction, Opening, Outage, Sink, TailCall, Timeslice, WhoAndWhen};
use crate::gaps::{GapList, Warnings, describe, warning_of_function};
use crate::profile::RegionCursor;
use crate::pt::clock::Conversion;
use crate::stacks::{Change, Membership, Selection, StreamEvent, unannounced_name};
use crate::stream::{Gap, Setup, Warning};
use crate::units::{Address, Thread, Tid};

/// Hears the selected flow of a whole stream, in order of time.
pub trait Listener {
    fn execute(&mut self, _executed: Executed<'_>, _names: &mut Names) {}

    fn branch(&mut self, _branch: Branch, _names: &mut Names) {}

    /// A PTWRITE, with its address if the trace or the code gives it.
    fn write(&mut self, _at: Option<Address>, _value: u64) {}

    fn gap(&mut self, _gap: &Gap) {}

    /// Each comes once.
    fn warning(&mut self, _warning: &Warning) {}

    /// False once it has had enough.
    fn wants_more(&self) -> bool {
        true
    }
}

/// What functions and threads are called at this point of the listing.
#[derive(Debug, Default)]
pub struct Names {
    pub catalog: Catalog,
    threads: FxHashMap<Tid, Arc<str>>,
}

impl Names {
    pub fn of(&self, thread: Thread) -> &str {
        self.threads.get(&thread.tid).map_or(unannounced_name(thread), |name| name)
    }
}

/// What is left after a listing.
#[derive(Debug)]
pub struct Listed {
    pub gaps: Vec<Gap>,
    pub warnings: Vec<String>,
}

/// Stands between the walker and a [`Listener`].
pub struct ListingSink<'a, L> {
    listener: &'a mut L,
    selection: &'a Selection,
    clock: Option<Conversion>,
    names: Names,
    gap_list: GapList,
    warnings: Warnings,
    /// What ran last, which needs no second look for a warning.
    last_ran: Option<(FunctionId, Thread)>,
    /// That of the piece that is being walked, if only some calls are wanted.
    pub region: Option<RegionCursor<'a>>,
    has_met_undecided: bool,
    has_met_join: bool,
}

impl<'a, L: Listener> ListingSink<'a, L> {
    pub fn new(setup: &Setup, selection: &'a Selection, listener: &'a mut L) -> ListingSink<'a, L> {
        ListingSink {
            listener,
            selection,
            clock: setup.clock(),
            names: Names::default(),
            gap_list: GapList::default(),
            warnings: Warnings::default(),
            last_ran: None,
            region: None,
            has_met_undecided: false,
            has_met_join: false,
        }
    }

    pub fn wants_more(&self) -> bool {
        self.listener.wants_more()
    }

    pub fn finish(mut self) -> Listed {
        self.names.catalog.flaws().iter().for_each(|flaw| self.warn(flaw));
        Listed { gaps: self.gap_list.gaps(), warnings: self.warnings.texts() }
    }

    #[inline]
    fn is_in_region(&mut self) -> bool {
        let membership = self.region.as_ref().map_or(Membership::Inside, RegionCursor::membership);
        if membership == Membership::Undecided && !std::mem::replace(&mut self.has_met_undecided, true) {
            self.warn(&Warning::verbatim(
                "flow whose callers are not known is left out, although it may lie under the function; \
                 `ptscope report --under` says how much",
            ));
        }
        if self.region.as_ref().is_some_and(|region| region.is_joined)
            && !std::mem::replace(&mut self.has_met_join, true)
        {
            self.warn(&Warning::verbatim(
                "some flow is selected by the callers seen on both sides of a gap; `ptscope report --under` says how much",
            ));
        }
        membership == Membership::Inside
    }

    pub fn event(&mut self, event: StreamEvent) {
        match event {
            StreamEvent::Object(object) => {
                self.names.catalog.add(object);
                if self.names.catalog.is_release_due(0) {
                    self.names.catalog.release_unmapped(std::iter::empty());
                }
            }
            StreamEvent::Change(thread, Change::Born { name, .. } | Change::Named(name) | Change::Execed(name)) => {
                self.names.threads.insert(thread.tid, name);
            }
            StreamEvent::Change(thread, Change::Exited) => {
                self.names.threads.remove(&thread.tid);
            }
            StreamEvent::Gap(gap) => self.add_gap(gap),
            StreamEvent::Unordered => self.add_gap(Gap::unordered()),
            StreamEvent::Warning(warning) => self.warn(&warning),
            StreamEvent::Change(
                _,
                Change::Found | Change::WasOffCpu(_) | Change::IsOffCpu(_) | Change::Scheduled | Change::Crashed(_),
            )
            | StreamEvent::TargetTime(_)
            | StreamEvent::Patched(..)
            | StreamEvent::Call(_)
            | StreamEvent::Command(_)
            | StreamEvent::Unpaused
            | StreamEvent::End => {}
        }
    }

    fn add_gap(&mut self, gap: Gap) {
        if self.selection.has_gap(&gap) {
            self.listener.gap(&gap);
            self.gap_list.add(gap);
        }
    }

    fn warn(&mut self, warning: &Warning) {
        if self.warnings.add(warning) {
            self.listener.warning(warning);
        }
    }

    #[inline]
    fn look_for_warning(&mut self, function: FunctionId, thread: Thread) {
        if self.last_ran.replace((function, thread)) == Some((function, thread)) {
            return;
        }
        let hypervisor = function.space().is_guest().then_some(thread.pid);
        if let Some(warning) = warning_of_function(self.names.catalog.function(function), hypervisor) {
            self.warn(&warning);
        }
    }
}

impl<L: Listener> Sink for ListingSink<'_, L> {
    const LISTS: bool = true;

    fn execute(&mut self, executed: Executed<'_>) {
        if self.selection.has_space(executed.place.function.space()) && self.is_in_region() {
            self.look_for_warning(executed.place.function, executed.who.thread);
            self.listener.execute(executed, &mut self.names);
        }
    }

    fn branch(&mut self, branch: Branch) {
        if self.is_in_region() {
            self.listener.branch(branch, &mut self.names);
        }
    }

    fn write(&mut self, _: WhoAndWhen, at: Option<Address>, value: u64) {
        if self.is_in_region() {
            self.listener.write(at, value);
        }
    }

    fn open(&mut self, opening: Opening, function: MetFunction) {
        self.region.iter_mut().for_each(|region| region.open(opening, function));
    }

    fn call(&mut self, callee: MetFunction) {
        self.region.iter_mut().for_each(|region| region.call(callee));
    }

    fn tail(&mut self, to: MetFunction, how: TailCall) {
        self.region.iter_mut().for_each(|region| region.tail(to, how));
    }

    fn back(&mut self) {
        self.region.iter_mut().for_each(Sink::back);
    }

    fn uncounted_loop(&mut self) {
        self.add_gap(Gap::uncounted_loop());
    }

    fn lose(&mut self, outage: Outage, affected: &[Timeslice]) {
        if let Some(gap) = describe(&outage, affected, self.clock) {
            self.add_gap(gap);
        }
    }
}
