//! Follows the stacks through the runs of all pieces, and adds what is selected to a profile.

use std::sync::Arc;

use super::absences::Next;
use super::absences::Timekeeping;
use super::crashes::Crashes;
use super::deferred::{Deferred, FirstRun};
use super::result::{Profile, ThreadCount};
use super::starts::{RunStart, Starts, StartsRecorder};
use super::table::Tables;
use super::unproved::Unproved;
use super::vm_exits::VmExitCounter;
use crate::code::{Catalog, FunctionId};
use crate::flow::{Opening, PieceNumber, Sum};
use crate::stacks::{
    Arrived, Breakdown, Change, Counts, Item, Layer, LostFrames, Membership, Node, Nodes, Observer, Run, RunContext,
    Runs, Selection, StreamEvent, TaskId, ThreadInfo, Threads, Tree,
};
use crate::stream::{Gap, Setup};
use crate::units::{Cpu, Nanos, Ticks, Tsc};

/// Is given the totals of each interval, beside the calls.
pub trait IntervalObserver: Observer {
    /// In a replay, `end` is when the interval ended in the recording.
    fn interval(&mut self, profile: &mut Profile, end: Option<Nanos>);
}

/// Where the callers come from that a thread's flow does not show until later.
pub enum Hindsight<'a> {
    /// From nowhere. The table still gets their total time.
    None,
    /// This pass finds them for later ones.
    Recording(&'a mut StartsRecorder),
    /// From another pass, which is made only if some callers turn out to be unknown.
    OnDemand(&'a (dyn Fn() -> &'a Starts + Sync)),
    Known(&'a Starts),
}

pub struct Builder<'a> {
    pub profile: Profile,
    pub(super) hindsight: Hindsight<'a>,
    pub(super) unproved: Unproved,
    /// While it has room, [`Hindsight::OnDemand`] needs no second pass.
    pub(super) deferred: Option<Deferred>,
    pub(super) threads: Threads,
    /// `None` unless the time between runs is counted.
    pub(super) timekeeping: Option<Timekeeping>,
    crashes: Crashes,
    exits: VmExitCounter,
    /// The instructions that may be under the region, if that names a function of the kernel.
    undecided_in_kernel: u64,
    /// Whether objects stay although nothing maps them, so that the workers can count their instructions.
    pub keeps_code: bool,
    has_run: bool,
}

impl<'a> Builder<'a> {
    pub fn new(setup: &Setup, selection: &Selection, hindsight: Hindsight<'a>) -> Builder<'a> {
        let mut builder = Builder {
            keeps_code: matches!(hindsight, Hindsight::Recording(_)),
            hindsight,
            unproved: Unproved::default(),
            deferred: None,
            profile: Profile::new(setup.clone(), selection.clone()),
            threads: Threads::new(setup, selection.clone()),
            timekeeping: None,
            crashes: Crashes::default(),
            exits: VmExitCounter::default(),
            undecided_in_kernel: 0,
            has_run: false,
        };
        if let Hindsight::Known(starts) = builder.hindsight {
            builder.learn(starts);
        }
        builder
    }

    /// For a view that needs its stacks only at the end. A selection needs them sooner, to decide what counts.
    pub fn defer_stacks(&mut self) {
        let Profile { selection, setup, .. } = &self.profile;
        let is_whole = selection.is_everything() && !selection.needs_stacks(setup) && setup.vcpus.is_empty();
        if is_whole && matches!(self.hindsight, Hindsight::OnDemand(_)) {
            self.deferred = Some(Deferred::default());
        }
    }

    /// From now on, each run starts on the stack that the index has for it.
    pub(super) fn learn(&mut self, starts: &'a Starts) {
        // A caller's code may be copied only later, as a JIT compiler's is.
        starts.objects.iter().for_each(|object| self.profile.catalog.add(Arc::clone(object)));
        (self.hindsight, self.keeps_code) = (Hindsight::Known(starts), true);
        if let Some(deferred) = self.deferred.take() {
            self.profile.totals.joined_instructions = deferred.finish(&mut self.profile.tree, Some(starts));
            self.unproved = Unproved::default();
        }
    }

    /// Tracing is known to have gone on until `time`.
    pub fn reach(&mut self, time: Tsc) {
        self.threads.now = self.threads.now.max(Some(time).filter(|&time| time != Tsc::EARLIEST));
    }

    pub fn event(&mut self, event: StreamEvent, observer: &mut dyn Observer) {
        self.keep_time(&event);
        let profile = &mut self.profile;
        match event {
            StreamEvent::Object(object) => {
                observer.object(&object);
                profile.catalog.add(object);
                if !self.keeps_code && profile.catalog.is_release_due(profile.tree.len()) {
                    self.release_code();
                }
            }
            StreamEvent::Change(thread, change) => {
                if let Some(count) = profile.threads.get_mut(&thread).filter(|_| change == Change::Exited) {
                    count.has_exited = true;
                }
                self.crashes.change(thread, &change, &mut self.threads, profile);
                self.threads.change(thread, change, &mut profile.outputs(observer));
                self.take_findings();
            }
            StreamEvent::Gap(gap) if profile.selection.has_gap(&gap) => {
                observer.gap(&gap);
                profile.gaps.add(gap);
            }
            StreamEvent::Call(call) => {
                self.threads.is_hit = true;
                observer.probed_call(&call);
            }
            StreamEvent::Command(end) => profile.command_end = Some(end),
            StreamEvent::Unpaused => {
                self.threads.lose_all(&mut profile.outputs(observer));
                self.take_findings();
            }
            StreamEvent::Unordered => {
                self.threads.lose_order();
                self.event(StreamEvent::Gap(Gap::unordered()), observer);
            }
            StreamEvent::Warning(warning) => drop(profile.warnings.add(&warning)),
            // The target's time is known only as a sum, so a selection has none.
            StreamEvent::TargetTime(span) if profile.selection.is_everything() => profile.totals.add_target_time(span),
            StreamEvent::Patched(object, offset) if self.keeps_code => drop(profile.patched.insert((object, offset))),
            StreamEvent::Gap(_) | StreamEvent::TargetTime(_) | StreamEvent::Patched(..) | StreamEvent::End => {}
        }
    }

    /// Takes in what concerns a piece as a whole.
    pub fn begin(&mut self, runs: &mut Runs, traced: u64, decoded: u64, observer: &mut dyn Observer) {
        if let Some((Hindsight::Recording(recorder), piece)) = Some(&mut self.hindsight).zip(runs.piece) {
            recorder.add_piece(piece, runs);
        }
        if runs.is_run_up {
            return;
        }
        self.profile.totals.trace_bytes += traced;
        self.profile.totals.decoded_bytes += decoded;
        for gap in runs.gap_list.drain() {
            self.event(StreamEvent::Gap(gap), observer);
        }
    }

    /// Applies item `index` of `runs`, if there is one.
    /// The items of one thread must come in the order in which they happened.
    pub fn apply(&mut self, runs: &Runs, index: usize, cpu: Option<Cpu>, observer: &mut dyn Observer) {
        match runs.items.get(index) {
            None => {}
            Some((_, Item::Gap(gap))) => self.event(StreamEvent::Gap(Gap::clone(gap)), observer),
            Some((_, Item::Run(run))) => self.add_run(runs, run, observer),
            Some(&(time, Item::Lost(thread, part))) => {
                let id = TaskId::new(thread, cpu);
                if part == LostFrames::All {
                    self.end_absence(id, Next::Nothing { after: Some(time) });
                }
                self.crashes.lose(id, part);
                self.exits.lose(id, part, time);
                self.threads.lose(id, part, &mut self.profile.outputs(observer));
            }
        }
        self.take_findings();
    }

    #[inline]
    fn take_findings(&mut self) {
        for (pid, finding) in self.threads.findings.all.drain(..) {
            match &mut self.hindsight {
                Hindsight::Known(_) => continue,
                Hindsight::Recording(recorder) => recorder.add_finding(&finding),
                _ => self.deferred.iter_mut().for_each(|deferred| deferred.add_finding(&finding)),
            }
            self.unproved.apply(pid, finding, &mut self.profile);
        }
    }

    fn add_run(&mut self, runs: &Runs, run: &Run, observer: &mut dyn Observer) {
        let host = TaskId::new(run.opening.thread, run.opening.cpu);
        let before = self.time_before_run(host, run);
        let (arrived, is_joined) = self.arrive(runs, run, observer);
        if let Some((deferred, stretch)) = self.deferred.as_mut().zip(arrived.stretch)
            && let Some((outermost, frames)) =
                self.threads.stack(arrived.task, Layer::Running).and_then(|stack| stack.outermost_known())
        {
            deferred.add_run(
                stretch,
                FirstRun { piece: runs.piece.unwrap_or_default(), number: run.number, outermost, frames },
            );
        }
        if let Some(timekeeping) = self.timekeeping.as_mut().filter(|_| !runs.is_run_up) {
            timekeeping.has_tree = runs.breakdown != Breakdown::Functions;
        }
        self.time_of_arrival(host, run, arrived, before);
        self.threads.follow(runs, run, arrived, &mut self.profile.outputs(observer));
        self.has_run = true;
        if matches!(self.hindsight, Hindsight::Recording(_)) {
            self.tell_of_first_pass(runs, run, arrived, observer);
        }
        self.crashes.add_run(arrived.task, runs, run);

        let is_selected = self.profile.selection.has_thread(arrived.thread);
        let is_in_window = self.threads.selector.has_time(run.opening.stamp.time);
        if is_selected || !self.profile.setup.vcpus.is_empty() {
            self.exits.add_run(&run.opening, runs.last_function(run).filter(|_| is_selected), is_in_window);
        }
        if !is_selected || runs.is_run_up {
            return;
        }
        self.profile.has_lines &= runs.breakdown == Breakdown::Lines;
        let arrived = Arrived { is_call: arrived.is_call && is_in_window, ..arrived };
        let instructions = self.add_counts(runs, run, arrived);
        self.add_instructions(arrived, instructions);
        // A join can put flow outside a region as well as inside it.
        if is_joined {
            let in_region = !self.threads.selector.region.is_everything();
            let in_contexts =
                || runs.contexts[run.contexts.clone()].iter().map(|context| context.counts.instructions).sum();
            self.profile.totals.joined_instructions += if in_region { in_contexts() } else { instructions };
        }
    }

    /// A view can show this much of a run while the index is being made.
    fn tell_of_first_pass(&mut self, runs: &Runs, run: &Run, arrived: Arrived, observer: &mut dyn Observer) {
        if arrived.stretch.is_some() {
            observer.unknown_callers();
        }
        if let Some((task, time)) = self.threads.get(arrived.task).zip(run.end).filter(|_| !runs.has_slices) {
            let catalog = &mut self.profile.catalog;
            let info = &mut ThreadInfo { thread: task.thread, name: &task.name, cpu: task.cpu, catalog };
            observer.count_calls(time, runs.calls(run).map(|(_, calls)| calls).sum(), info);
        }
    }

    /// Finds the stack on which `run` starts. Also returns whether hindsight has given it callers from a join.
    fn arrive(&mut self, runs: &Runs, run: &Run, observer: &mut dyn Observer) -> (Arrived, bool) {
        let (piece, Opening { thread, cpu, guest, .. }) = (runs.piece.unwrap_or_default(), run.opening);
        let host = TaskId::new(thread, cpu);
        if guest.is_some() {
            let has_stretch = self.threads.add(thread, cpu, &mut self.profile.tree).stacks.host.stretch().is_some();
            if let Some((starts, start)) = self.known_start(piece, run, has_stretch && !runs.is_run_up) {
                self.threads.restore(host, Layer::Host, start.host, &starts.table, &mut self.profile.outputs(observer));
            }
        }
        let arrived = self.threads.arrive(runs, run, &mut self.profile.outputs(observer));
        let first_instruction = match &mut self.hindsight {
            Hindsight::Recording(recorder) => Some(recorder.add_run(runs, run, arrived, &mut self.threads)),
            Hindsight::Known(starts) if runs.has_slices => {
                starts.pieces().get(piece.0).and_then(|piece| Some(piece.turn_from(run.number)?.instructions.start))
            }
            _ => None,
        };
        if runs.has_slices {
            self.threads.number_instructions(arrived.task, run, first_instruction);
        }
        let is_deferred = guest.is_none() && self.deferred.as_ref().is_some_and(|deferred| !deferred.is_full());
        let is_selected = !runs.is_run_up && self.profile.selection.has_thread(arrived.thread);
        let is_needed = arrived.stretch.is_some() && is_selected && !is_deferred;
        let Some((starts, start)) = self.known_start(piece, run, is_needed) else { return (arrived, false) };
        let out = &mut self.profile.outputs(observer);
        self.threads.restore(arrived.task, Layer::Running, start.stack, &starts.table, out);
        (Arrived { is_call: start.is_call, ..arrived }, start.is_joined)
    }

    /// If it `is_needed`, this makes the pass that finds it.
    #[inline]
    fn known_start(&mut self, piece: PieceNumber, run: &Run, is_needed: bool) -> Option<(&'a Starts, RunStart)> {
        if is_needed && let Hindsight::OnDemand(find) = self.hindsight {
            self.learn(find());
        }
        let Hindsight::Known(starts) = self.hindsight else { return None };
        Some((starts, starts.of_run(piece, run.number)?))
    }

    /// Takes the place of `add_to_tree` for a run that has begun on unknown callers. It counts the run's own call too.
    fn add_to_deferred(&mut self, runs: &Runs, run: &Run, arrived: Arrived) -> u64 {
        let (Profile { tree, catalog, .. }, Some(deferred)) = (&mut self.profile, &mut self.deferred) else { return 0 };
        let mut table = arrived.stretch.map(|stretch| self.unproved.table(stretch, arrived.thread.pid));
        let mut instructions = 0;
        for (index, &RunContext { edge, mut counts, .. }) in
            run.contexts.clone().zip(&runs.contexts[run.contexts.clone()])
        {
            let node = self.threads.nodes.of(index as u32, run);
            counts.calls += u64::from(arrived.is_call && index == run.contexts.start);
            instructions += counts.instructions;
            // The lower bounds depend on which functions have run in the stretch.
            if deferred.add(arrived.stretch, node, counts, tree) && edge.function().is_some() {
                table.iter_mut().for_each(|table| table.traced.add(node, &[], tree, catalog));
            }
        }
        self.keeps_code = true;
        instructions
    }

    /// Adds what is selected of the run's counts. Returns its instructions.
    fn add_counts(&mut self, runs: &Runs, run: &Run, arrived: Arrived) -> u64 {
        // A guest's flow lies on top of its host's stack, so that is where it waits for callers.
        let in_host = arrived.host.and_then(|host| self.threads.stack(host, Layer::Host)?.stretch());
        let (stretch, pid) = match arrived.host {
            Some(_) => (in_host, run.opening.thread.pid),
            None => (arrived.stretch, arrived.thread.pid),
        };
        let is_known = matches!(self.hindsight, Hindsight::Known(_));
        let stretch = stretch.filter(|_| !is_known);
        let has_tree = runs.breakdown != Breakdown::Functions;
        // What a return has shown as this run began concerns the flow before it.
        self.take_findings();

        let is_deferred = self.deferred.is_some() && arrived.starts_unknown && arrived.host.is_none();
        let instructions = if is_deferred {
            self.add_to_deferred(runs, run, arrived)
        } else if has_tree {
            self.add_to_tree(runs, run)
        } else {
            let Profile { tree, table, catalog, .. } = &mut self.profile;
            let table = stretch.map_or(table, |stretch| self.unproved.table(stretch, pid));
            add_to_table(runs, run, &self.threads.nodes, table, tree, catalog)
        };
        let first = self.threads.nodes.of(run.contexts.start as u32, run);
        if arrived.is_call
            && !is_deferred
            && (!has_tree || self.membership(first, run.opening.at.function) == Membership::Inside)
        {
            self.profile.tree.counts(first).calls += 1;
        }
        stretch.into_iter().for_each(|stretch| self.unproved.add(stretch, pid, instructions, !has_tree || is_deferred));
        match arrived.stretch {
            _ if is_known || !arrived.starts_unknown || instructions == 0 => {}
            Some(in_guest) if arrived.host.is_some() => {
                self.unproved.add(in_guest, arrived.thread.pid, instructions, false)
            }
            Some(_) => {}
            None => self.unproved.add_unprovable(arrived.thread.pid),
        }
        instructions
    }

    /// The one place where flow is selected by its space and its region. `function` is the one that runs in `node`.
    #[inline]
    pub(super) fn membership(&mut self, node: Node, function: FunctionId) -> Membership {
        let selector = &mut self.threads.selector;
        if !selector.selection.has_space(function.space()) {
            return Membership::Outside;
        }
        selector.region.membership_of(node, &self.profile.tree, &mut self.profile.catalog)
    }

    fn add_to_tree(&mut self, runs: &Runs, run: &Run) -> u64 {
        let mut instructions = 0;
        for (index, &RunContext { parent, edge, counts }) in
            run.contexts.clone().zip(&runs.contexts[run.contexts.clone()])
        {
            let Some(function) = edge.function().or_else(|| runs.contexts[parent as usize].edge.function()) else {
                continue;
            };
            let node = self.threads.nodes.of(index as u32, run);
            match self.membership(node, function) {
                Membership::Inside => {
                    self.profile.tree.counts(node).add(counts);
                    instructions += counts.instructions;
                }
                Membership::Outside => {}
                Membership::Undecided => self.profile.totals.undecided_instructions += counts.instructions,
                Membership::UndecidedInKernel => self.undecided_in_kernel += counts.instructions,
            }
        }
        instructions
    }

    fn add_instructions(&mut self, Arrived { task, thread, .. }: Arrived, instructions: u64) {
        let Some(task) = self.threads.get(task).filter(|_| instructions != 0) else { return };
        self.profile.totals.instructions += instructions;
        let first = || ThreadCount {
            name: Arc::clone(&task.name),
            vm: task.in_vm.hypervisor,
            instructions: 0,
            has_exited: false,
        };
        let count = self.profile.threads.entry(thread).or_insert_with(first);
        if !Arc::ptr_eq(&count.name, &task.name) {
            count.name = Arc::clone(&task.name);
        }
        count.instructions += instructions;
    }

    /// Moves into the profile what has been kept beside it.
    fn complete(&mut self) {
        self.take_findings();
        let profile = &mut self.profile;
        self.threads.take_gaps().for_each(|gap| profile.gaps.add(gap));
        let region = &mut self.threads.selector.region;
        if !region.is_everything() {
            let Profile { tree, catalog, in_region, .. } = profile;
            let inside = tree.nodes().filter(|&node| region.membership_of(node, tree, catalog) == Membership::Inside);
            in_region.extend(inside.filter_map(|node| tree.function(node)));
        }
        let region = &self.threads.selector.region;
        self.unproved.flush(profile, &self.threads.pids());
        if let Hindsight::Known(starts) = self.hindsight {
            profile.lower_bounds.clone_from(&starts.lower_bounds);
        }
        profile.exits = std::mem::take(&mut self.exits.exits);
        profile.has_entered_region = region.has_been_entered();
        let in_kernel = std::mem::take(&mut self.undecided_in_kernel);
        if region.names_kernel_code() {
            profile.totals.undecided_instructions += in_kernel;
        }
    }

    /// Tells of the totals, which then start again from zero. Every thread keeps its stack.
    pub fn end_interval(&mut self, end: Option<Nanos>, observer: &mut dyn IntervalObserver) {
        self.complete();
        observer.interval(&mut self.profile, end);
        let next = Profile::new(self.profile.setup.clone(), self.profile.selection.clone());
        let Profile { catalog, mut warnings, command_end, .. } = std::mem::replace(&mut self.profile, next);
        warnings.mark_reported();
        (self.profile.catalog, self.profile.warnings, self.profile.command_end) = (catalog, warnings, command_end);
        self.threads.hang_on(&mut self.profile.tree);
        self.release_code();
    }

    /// The stream has ended.
    pub fn finish(mut self, observer: &mut dyn Observer) -> Profile {
        self.finish_time();
        let profile = &mut self.profile;
        // Code that is missing gives a gap, and no run.
        if !self.has_run
            && profile.gaps.is_empty()
            && !profile.setup.filters.is_empty()
            && profile.selection.is_everything()
        {
            profile.gaps.add(Gap::filter_matched_nothing());
        }
        self.crashes.finish(&mut self.threads, profile);
        self.threads.finish(&mut profile.outputs(observer));
        self.take_findings();
        // `unproved` has counted the joined instructions already, so the result is not needed.
        if let Some(deferred) = self.deferred.take() {
            deferred.finish(&mut self.profile.tree, None);
        }
        self.complete();
        self.profile
    }

    /// Lets go of the code that nothing maps, and of the names that nothing here can ask for.
    fn release_code(&mut self) {
        let Profile { tree, table, catalog, lower_bounds, elapsed, .. } = &mut self.profile;
        let counted = tree.functions().chain(table.functions()).chain(self.unproved.functions());
        let marked = lower_bounds.iter().chain(elapsed.iter().flat_map(|elapsed| &elapsed.lower_bounds));
        let counted = counted.chain(marked.copied());
        catalog.release_unmapped(counted.chain(self.threads.functions()).chain(self.crashes.functions()));
    }
}

/// Adds a run that has been summed up by function. Returns its instructions.
fn add_to_table(runs: &Runs, run: &Run, nodes: &Nodes, table: &mut Tables, tree: &Tree, catalog: &mut Catalog) -> u64 {
    let mut all = 0;
    let mut add = |context: u32, sums: &[Sum], paused: &[Sum]| {
        table.traced.add(nodes.of(context, run), sums, tree, catalog);
        if !paused.is_empty() {
            table.untraced.add(nodes.of(context, run), paused, tree, catalog);
        }
        all += sums.iter().map(|sum| sum.instructions).sum::<u64>();
    };
    for summary in &runs.summaries[run.summaries.clone()] {
        add(summary.context, &runs.sums[summary.sums.clone()], &runs.sums[summary.paused.clone()]);
    }
    // Only a run with tail calls in its first frame has counts here.
    for (index, RunContext { edge, counts, .. }) in run.contexts.clone().zip(&runs.contexts[run.contexts.clone()]) {
        if let Some(function) = edge.function().filter(|_| *counts != Counts::default()) {
            let Counts { instructions, calls, ticks, cycles, untraced } = *counts;
            let sum = Sum { function, calls: calls as u32, instructions, ticks, cycles, total: ticks };
            let paused = (untraced != Ticks(0)).then(|| Sum::of_time(function, untraced, untraced));
            add(index as u32, &[sum], paused.as_slice());
        }
    }
    all
}
