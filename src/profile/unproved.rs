//! Holds back the sums of flow whose callers may yet be found, so that one pass gives those callers their total time.
//!
//! It also says which totals remain lower bounds.

use rustc_hash::{FxHashMap, FxHashSet};

use super::result::Profile;
use super::table::Tables;
use crate::code::{Catalog, FunctionId};
use crate::stacks::{Callers, Finding, StretchId};
use crate::units::Pid;

#[derive(Debug)]
struct Held {
    pid: Pid,
    table: Tables,
    instructions: u64,
    /// How many of the instructions rest on a join.
    joined: u64,
    /// False if some of its flow has gone elsewhere, as into the tree. Later callers get no time for that.
    is_whole: bool,
}

/// The flow of one process whose callers have stayed unknown.
#[derive(Debug, Default)]
struct Unknown {
    stretches: u64,
    /// In how many of those each function ran. Barring a recursion, it is then not beneath them too.
    seen_in: FxHashMap<FunctionId, u64>,
    /// The functions that had a frame whose start or end was not seen.
    suspects: FxHashSet<FunctionId>,
}

#[derive(Debug, Default)]
pub struct Unproved {
    held: FxHashMap<StretchId, Held>,
    unknown: FxHashMap<Pid, Unknown>,
    hidden: FxHashSet<FunctionId>,
}

impl Unproved {
    fn held(&mut self, stretch: StretchId, pid: Pid) -> &mut Held {
        let new = || Held { pid, table: Tables::default(), instructions: 0, joined: 0, is_whole: true };
        self.held.entry(stretch).or_insert_with(new)
    }

    pub fn table(&mut self, stretch: StretchId, pid: Pid) -> &mut Tables {
        &mut self.held(stretch, pid).table
    }

    /// So many `instructions` have run in `stretch`. They are all in its table if it `is_whole`.
    pub fn add(&mut self, stretch: StretchId, pid: Pid, instructions: u64, is_whole: bool) {
        let held = self.held(stretch, pid);
        held.instructions += instructions;
        held.is_whole &= is_whole;
    }

    /// The process has run with unknown callers that no rule can find.
    pub fn add_unprovable(&mut self, pid: Pid) {
        self.unknown.entry(pid).or_default().stretches += 1;
    }

    pub fn apply(&mut self, pid: Pid, finding: Finding, profile: &mut Profile) {
        match finding {
            Finding::Callers(stretch, callers) => self.move_under(stretch, &callers, &mut profile.catalog),
            Finding::End { stretch, is_complete } => {
                self.held.remove(&stretch).into_iter().for_each(|held| self.release(held, is_complete, profile));
            }
            Finding::MayBeHidden(function) => drop(self.unknown.entry(pid).or_default().suspects.insert(function)),
            Finding::WasHidden(function) => drop(self.hidden.insert(function)),
        }
    }

    fn move_under(&mut self, stretch: StretchId, callers: &Callers, catalog: &mut Catalog) {
        let Some(mut held) = self.held.remove(&stretch) else { return };
        for entry in &callers.frames {
            match entry.edge.function() {
                Some(function) if held.is_whole => held.table.add_caller(function, catalog),
                Some(function) => drop(self.hidden.insert(function)),
                None => self.add_unknown(&held),
            }
        }
        let mut functions = callers.frames.iter().filter_map(|entry| entry.edge.function());
        if catalog.visibility.is_some()
            && let Some(nearest) = functions.rfind(|&function| !catalog.function(function).is_hidden)
        {
            held.table.traced.move_hidden_to(nearest, catalog);
        }
        if callers.is_join && held.is_whole {
            held.joined = held.instructions;
        }
        if let Some(mut other) = self.held.remove(&callers.under) {
            if other.table.traced.len() > held.table.traced.len() {
                std::mem::swap(&mut held, &mut other);
            }
            held.table.absorb(other.table, catalog);
            held.instructions += other.instructions;
            held.joined += other.joined;
            held.is_whole &= other.is_whole;
        }
        self.held.insert(callers.under, held);
    }

    fn add_unknown(&mut self, held: &Held) {
        if held.instructions != 0 {
            let unknown = self.unknown.entry(held.pid).or_default();
            unknown.stretches += 1;
            held.table.traced.functions().for_each(|function| *unknown.seen_in.entry(function).or_default() += 1);
        }
    }

    fn release(&mut self, held: Held, is_complete: bool, profile: &mut Profile) {
        if !is_complete {
            self.add_unknown(&held);
        }
        profile.totals.joined_instructions += held.joined;
        profile.table.absorb(held.table, &mut profile.catalog);
    }

    /// Puts all that is held into `profile`, and marks its lower bounds. Only the processes that are `living` go on.
    pub fn flush(&mut self, profile: &mut Profile, living: &FxHashSet<Pid>) {
        std::mem::take(&mut self.held).into_values().for_each(|held| self.release(held, false, profile));
        profile.lower_bounds = std::mem::take(&mut self.hidden);
        // Any function may have been entered unseen. The kernel's are taken not to be, unless trace is missing: the
        // callers of its other unknown stacks, such as that in which tracing starts, are shown by their returns.
        let has_gaps = !profile.gaps.entries().is_empty();
        let mut unmarked = FxHashSet::default();
        if self.unknown.values().any(|unknown| unknown.stretches != 0) {
            let counted = profile.table.functions().chain(profile.tree.functions());
            unmarked.extend(counted.filter(|function| has_gaps || !function.space().is_kernel()));
        }
        self.unknown.retain(|pid, Unknown { stretches, seen_in, suspects }| {
            let may_be_beneath = |function: &FunctionId| seen_in.get(function).copied().unwrap_or(0) < *stretches;
            profile.lower_bounds.extend(suspects.iter().copied().filter(may_be_beneath));
            if *stretches != 0 {
                profile.lower_bounds.extend(unmarked.extract_if(may_be_beneath));
            }
            (*stretches, *seen_in) = Default::default();
            living.contains(pid)
        });
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        let suspects = self.unknown.values().flat_map(|unknown| &unknown.suspects).chain(&self.hidden);
        self.held.values().flat_map(|held| held.table.functions()).chain(suspects.copied())
    }
}
