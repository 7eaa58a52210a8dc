//! Follows the stacks through the runs of all pieces, and adds what is selected to a profile.

use std::sync::Arc;

use super::crashes::Crashes;
use super::result::{Profile, ThreadCount};
use super::vm_exits::VmExitCounter;
use crate::stacks::{
    Arrived, Breakdown, Item, Membership, Notice, Observer, Run, Runs, Selection, Summary, TaskId, Threads, Within,
};
use crate::stream::{Gap, Setup, Warning};
use crate::units::{Cpu, Nanos, Tsc};

/// Is given the totals of each interval, beside the calls.
pub trait IntervalObserver: Observer {
    /// In a replay, `end` is when the interval ended in the recording.
    fn interval(&mut self, profile: &mut Profile, end: Option<Nanos>);
}

#[derive(Debug)]
pub struct Builder {
    pub profile: Profile,
    threads: Threads,
    crashes: Crashes,
    exits: VmExitCounter,
    /// The instructions that may be under the region, if that names a function of the kernel.
    undecided_in_kernel: u64,
    /// Whether objects stay although nothing maps them, so that the workers can count their instructions.
    pub keeps_code: bool,
    has_run: bool,
}

impl Builder {
    pub fn new(setup: &Setup, selection: &Selection) -> Builder {
        Builder {
            profile: Profile::new(setup.clone(), selection.clone()),
            threads: Threads::new(setup, selection.clone()),
            crashes: Crashes::default(),
            exits: VmExitCounter::default(),
            undecided_in_kernel: 0,
            keeps_code: false,
            has_run: false,
        }
    }

    /// Tracing is known to have gone on until `time`.
    pub fn reach(&mut self, time: Tsc) {
        self.threads.now = self.threads.now.max(Some(time).filter(|&time| time != Tsc::EARLIEST));
    }

    pub fn notice(&mut self, notice: Notice, observer: &mut dyn Observer) {
        let profile = &mut self.profile;
        match notice {
            Notice::Object(object) => {
                observer.object(&object);
                profile.catalog.add(object);
                if !self.keeps_code && profile.catalog.is_release_due(profile.tree.len()) {
                    self.release_code();
                }
            }
            Notice::Change(thread, change) => {
                self.crashes.change(thread, &change, &mut self.threads, profile);
                self.threads.change(thread, change, &mut profile.outputs(observer));
            }
            Notice::Gap(gap) if profile.selection.has_gap(&gap) => {
                observer.gap(&gap);
                profile.gaps.add(gap);
            }
            Notice::Call(call) => {
                self.threads.is_hit = true;
                observer.probed_call(&call);
            }
            Notice::Warning(warning) => drop(profile.warnings.add(&warning)),
            // The target's time is known only as a sum, so a selection has none.
            Notice::TargetTime(span) if profile.selection.is_everything() => profile.totals.add_target_time(span),
            Notice::Patched(object, offset) if self.keeps_code => drop(profile.patched.insert((object, offset))),
            Notice::Gap(_) | Notice::TargetTime(_) | Notice::Patched(..) | Notice::End => {}
        }
    }

    /// Takes in what concerns a piece as a whole.
    pub fn begin(&mut self, runs: &mut Runs, traced: u64, decoded: u64, observer: &mut dyn Observer) {
        self.profile.totals.trace_bytes += traced;
        self.profile.totals.decoded_bytes += decoded;
        for gap in runs.ledger.drain() {
            self.notice(Notice::Gap(gap), observer);
        }
        for warning in &runs.warnings {
            self.profile.warnings.add(warning);
        }
    }

    /// Applies item `index` of `runs`, if there is one.
    /// The items of one thread must come in the order in which they happened.
    pub fn apply(&mut self, runs: &Runs, index: usize, cpu: Option<Cpu>, observer: &mut dyn Observer) {
        match runs.items.get(index) {
            None => {}
            Some((_, Item::Gap(gap))) => self.notice(Notice::Gap(Gap::clone(gap)), observer),
            Some((_, Item::Run(run))) => self.add_run(runs, run, observer),
            Some(&(time, Item::Lost(thread, part))) => {
                let id = TaskId::new(thread, cpu);
                self.crashes.lose(id, part);
                self.exits.lose(id, part, time);
                self.threads.lose(id, part, &mut self.profile.outputs(observer));
            }
        }
    }

    fn add_run(&mut self, runs: &Runs, run: &Run, observer: &mut dyn Observer) {
        let out = &mut self.profile.outputs(observer);
        let arrived = self.threads.arrive(runs, run, out);
        self.threads.follow(runs, run, arrived, out);
        self.has_run = true;
        self.profile.has_lines &= runs.breakdown == Breakdown::Lines;
        self.crashes.add_run(arrived.task, runs, run);

        let is_selected = self.profile.selection.has_thread(arrived.thread);
        let is_in_window = self.threads.selector.has_time(run.opening.stamp.time);
        if is_selected || !self.profile.setup.vcpus.is_empty() {
            self.exits.add_run(&run.opening, runs.last_function(run).filter(|_| is_selected), is_in_window);
        }
        if is_selected {
            let instructions = self.add_visits(runs, run, arrived.is_call && is_in_window) + self.add_sums(runs, run);
            self.add_instructions(arrived, instructions);
        }
    }

    /// Adds the counts of the visits that are selected. Returns their instructions.
    fn add_visits(&mut self, runs: &Runs, run: &Run, starts_with_call: bool) -> u64 {
        let Profile { tree, catalog, totals, .. } = &mut self.profile;
        let Threads { selector, nodes, .. } = &mut self.threads;
        let mut instructions = 0;
        for (index, visit) in run.visits.clone().zip(&runs.visits[run.visits.clone()]) {
            let function = visit.edge.function().or_else(|| runs.visits[visit.parent as usize].edge.function());
            if !function.is_some_and(|function| selector.selection.has_space(function.space())) {
                continue;
            }
            let (node, mut counts) = (nodes.of(index as u32, run), visit.counts);
            counts.calls += u64::from(starts_with_call && index == run.visits.start);
            match selector.region.membership_of(node, tree, catalog) {
                Membership::Inside => {
                    tree.counts(node).add(counts);
                    instructions += counts.instructions;
                }
                Membership::Outside => {}
                Membership::Undecided => totals.undecided_instructions += counts.instructions,
                Membership::UndecidedInKernel => self.undecided_in_kernel += counts.instructions,
            }
        }
        instructions
    }

    /// Adds the run's sums by function. Returns their instructions.
    fn add_sums(&mut self, runs: &Runs, run: &Run) -> u64 {
        let Profile { tree, table, catalog, .. } = &mut self.profile;
        let add = |summary: &Summary| {
            let sums = &runs.sums[summary.sums.clone()];
            table.add(self.threads.nodes.of(summary.visit, run), sums, tree, catalog);
            sums.iter().map(|sum| sum.instructions).sum::<u64>()
        };
        runs.summaries[run.summaries.clone()].iter().map(add).sum()
    }

    fn add_instructions(&mut self, Arrived { task, thread, .. }: Arrived, instructions: u64) {
        let Some(task) = self.threads.get(task).filter(|_| instructions != 0) else { return };
        self.profile.totals.instructions += instructions;
        let first = || ThreadCount { name: Arc::clone(&task.name), vm: task.in_vm.hypervisor, instructions: 0 };
        let count = self.profile.threads.entry(thread).or_insert_with(first);
        if !Arc::ptr_eq(&count.name, &task.name) {
            count.name = Arc::clone(&task.name);
        }
        count.instructions += instructions;
    }

    /// Moves into the profile what has been kept beside it.
    fn complete(&mut self) {
        let (profile, region) = (&mut self.profile, &self.threads.selector.region);
        self.threads.warn(&mut profile.warnings);
        profile.exits = std::mem::take(&mut self.exits.exits);
        profile.has_entered_region = region.has_been_entered();
        let in_kernel = std::mem::take(&mut self.undecided_in_kernel);
        if region.named.iter().any(|function| function.space().is_kernel()) {
            profile.totals.undecided_instructions += in_kernel;
        }
    }

    /// Tells of the totals, which then start again from zero. Every thread keeps its stack.
    pub fn end_interval(&mut self, end: Option<Nanos>, observer: &mut dyn IntervalObserver) {
        self.complete();
        observer.interval(&mut self.profile, end);
        let next = Profile::new(self.profile.setup.clone(), self.profile.selection.clone());
        let Profile { catalog, mut warnings, .. } = std::mem::replace(&mut self.profile, next);
        warnings.mark_reported();
        (self.profile.catalog, self.profile.warnings) = (catalog, warnings);
        self.threads.hang_on(&mut self.profile.tree);
        self.release_code();
    }

    /// The stream has ended.
    pub fn finish(mut self, observer: &mut dyn Observer) -> Profile {
        let profile = &mut self.profile;
        if !self.has_run && !profile.setup.filters.is_empty() && profile.selection.is_everything() {
            profile.warnings.add(&Warning::filter_matched_nothing());
        }
        self.crashes.finish(&mut self.threads, profile);
        self.threads.finish(&mut profile.outputs(observer));
        self.complete();
        self.profile
    }

    /// Lets go of the code that nothing maps, and of the names that nothing here can ask for.
    fn release_code(&mut self) {
        let Profile { tree, table, catalog, .. } = &mut self.profile;
        let counted = tree.functions().chain(table.functions());
        catalog.release_unmapped(counted.chain(self.threads.functions()).chain(self.crashes.functions()));
    }

    /// Whether the run that was added last has ended in the region.
    pub fn within_after(&mut self, task: TaskId) -> Within {
        let Some(node) = self.threads.get(task).map(|task| task.stacks.host.current()) else {
            return Within::default();
        };
        self.threads.selector.region.within(node, &self.profile.tree, &mut self.profile.catalog)
    }
}
