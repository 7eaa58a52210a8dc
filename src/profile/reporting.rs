//! Makes the report of a profile.

use rustc_hash::{FxHashMap, FxHashSet};

use super::by_function::FunctionCounts;
use super::report::{FunctionTotals, Report, ThreadTotals};
use super::result::Profile;
use crate::code::{Catalog, FunctionId};
use crate::gaps::warning_of_function;
use crate::stream::Cpus;
use crate::units::{Thread, Ticks};

impl Profile {
    pub fn report(&mut self) -> Report {
        self.report_with(|_, _, _| {}, Vec::new)
    }

    /// `edit` gets each function's row as it is made. `more_rows` is called after the last.
    pub fn report_with(
        &mut self,
        mut edit: impl FnMut(&mut FunctionTotals, FunctionId, &mut Catalog),
        more_rows: impl FnOnce() -> Vec<FunctionTotals>,
    ) -> Report {
        let mut report = Report { totals: self.totals, ..Report::empty(self.setup.source) };
        report.crash = self.crash.clone().map(Box::new);
        report.set_gaps(self.gaps.gaps());
        // The idle tasks of a guest share one row, as the host's do.
        let mut rows = FxHashMap::<_, usize>::default();
        for (&thread, count) in &self.threads {
            let row = *rows
                .entry((count.vm, thread.own().known().or(count.vm.is_none().then_some(thread))))
                .or_insert(report.threads.len());
            if let Some(idle) = report.threads.get_mut(row) {
                idle.instructions += count.instructions;
                continue;
            }
            let thread: Option<Thread> = thread.own().known();
            report.threads.push(ThreadTotals {
                pid: thread.map(|thread| thread.pid),
                tid: thread.map(|thread| thread.tid),
                vm: count.vm,
                comm: count.name.to_string(),
                instructions: count.instructions,
            });
        }
        let sums = self.by_function();
        let mut first_tiers = |ids: &FxHashSet<FunctionId>| ids.iter().map(|&id| self.catalog.first_tier(id)).collect();
        let lower_bounds: FxHashSet<FunctionId> = first_tiers(&self.lower_bounds);
        let in_region = first_tiers(&self.in_region);
        let gone_on = self.elapsed.as_ref().map(|elapsed| first_tiers(&elapsed.lower_bounds)).unwrap_or_default();
        let clock = self.setup.clock();
        let nanos = |ticks: Ticks| clock.map(|clock| clock.span(ticks));
        let cycles = sums.iter().fold(0, |sum: u64, counts| sum.saturating_add(counts.own.cycles));
        report.totals.cycles = (cycles != 0).then_some(cycles);
        if let Some(elapsed) = &self.elapsed {
            let [traced, untraced] = self.times();
            report.totals.traced_ns = nanos(traced);
            report.totals.elapsed_ns = nanos(traced + untraced);
            report.totals.off_cpu_ns = nanos(elapsed.off_cpu).filter(|_| self.setup.knows_time_off_cpu());
        }
        let has_elapsed = report.totals.elapsed_ns.is_some();
        let counted = |total, elapsed| if has_elapsed { elapsed } else { total };
        let has_missed_time = self.has_missed_time();
        report.resolution_ns = self.setup.resolution();
        let mut ran: Vec<FunctionId> =
            sums.iter().filter(|counts| counts.own.instructions != 0).map(|counts| counts.key.0).collect();
        ran.sort_unstable();
        for FunctionCounts { key: (id, vm), own, total, elapsed } in sums {
            let exits = vm.map(|_| self.exits.get(&(id, vm)).copied().unwrap_or_default());
            // The callers of a region have its time, and nothing else.
            let is_idle = own.instructions == 0
                && own.calls == 0
                && (counted(total, elapsed) == Ticks(0) || (self.has_region() && !in_region.contains(&id)))
                && exits.is_none_or(|exits| exits.count == 0);
            if is_idle || !(self.selection.has_space(id.space()) || own.instructions != 0) {
                continue;
            }
            let function = std::sync::Arc::clone(self.catalog.function(id));
            if function.is_hidden && self.selection.visibility.is_some() {
                let mut row = FunctionTotals::of_hidden(own.instructions, nanos(own.ticks));
                row.set_cycles(report.totals.cycles.and(Some(own.cycles)));
                report.functions.extend((own.instructions != 0).then_some(row));
                continue;
            }
            if let Some(warning) = warning_of_function(&function, vm).filter(|_| own.instructions != 0) {
                self.warnings.add(&warning);
            }
            let may_be_low = self.tree.is_full || lower_bounds.contains(&id);
            let total_is_lower_bound =
                clock.is_some() && may_be_low && (total != own.ticks || !self.catalog.is_leaf(id));
            // Only the vCPU's absences are known, and not those of a guest's own threads.
            let elapsed_ns = nanos(elapsed).filter(|_| has_elapsed && vm.is_none());
            let has_gone_on = gone_on.contains(&id);
            let is_unexplained = own.calls == 0 && own.instructions != 0 && !function.is_cold_part;
            let totals = report.functions.push_mut(FunctionTotals {
                name: function.name.text.to_string(),
                short_name: String::new(),
                language: function.name.language,
                aliases: function.alias_names(),
                entered_from: is_unexplained.then(|| self.neighbour_that_enters(id, &ran)).flatten(),
                object: function.object.clone(),
                build_id: function.build_id.map(|id| id.to_string()),
                address: function.address,
                section: function.section.clone(),
                space: function.space,
                vm,
                instructions: own.instructions,
                calls: Some(own.calls),
                self_ns: nanos(own.ticks),
                total_ns: nanos(total),
                total_is_lower_bound,
                elapsed_ns,
                elapsed_is_lower_bound: elapsed_ns.is_some()
                    && (total_is_lower_bound || has_missed_time || has_gone_on),
                cycles: None,
                ipc: None,
                vm_exits: exits.map(|exits| exits.count),
                vm_exit_ns: exits.and_then(|exits| nanos(exits.time)),
                inlining: None,
            });
            totals.set_cycles(report.totals.cycles.and(Some(own.cycles)));
            edit(totals, id, &mut self.catalog);
        }
        report.functions.extend(more_rows());
        report.warnings = self.warnings();
        report.merge_functions();
        report.sort();
        report.shorten_names();
        report
    }

    /// Any function may have been on a stack in a gap, or on a CPU that is not traced.
    pub fn has_missed_time(&self) -> bool {
        self.gaps.entries().iter().any(|gap| !gap.is_beside_cut()) || self.setup.cpus == Cpus::Some
    }

    /// Looking up lines can add to them.
    pub fn warnings(&mut self) -> Vec<String> {
        for flaw in self.catalog.flaws() {
            self.warnings.add(&flaw);
        }
        self.warnings.texts()
    }

    /// Code that shares another function's body lies near it. `ran` is in order, which within an object is by address.
    fn neighbour_that_enters(&mut self, function: FunctionId, ran: &[FunctionId]) -> Option<String> {
        const NEIGHBOURS: usize = 16;
        let position = ran.partition_point(|&other| other < function);
        let near = &ran[position.saturating_sub(NEIGHBOURS)..ran.len().min(position + NEIGHBOURS)];
        let catalog = &mut self.catalog;
        let &from =
            near.iter().find(|&&from| !catalog.function(from).is_cold_part && catalog.jumps_into(from, function))?;
        Some(catalog.function(from).name.text.to_string())
    }
}
