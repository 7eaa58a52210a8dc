//! Hangs one run on its thread's real stack.

use std::sync::Arc;

use super::observer::Observer;
use super::region::{Region, Within};
use super::stack::{Scene, Stack};
use super::tally::{Move, Run, Runs, Visit};
use super::task::{Task, TaskId};
use super::tree::{Edge, Node, Tree};
use crate::code::{FunctionId, Place, Space};
use crate::flow::{Arrival, Opening, Pause};
use crate::profile::{LastDeparture, Profile};
use crate::pt::config::Term;
use crate::stream::Warning;
use crate::units::{Pid, Thread, Ticks, Tsc};

/// For each visit of the run that is being added: its node in the tree, and the hash of its path from the root.
#[derive(Debug, Default)]
pub struct Nodes {
    nodes: Vec<(Node, u32)>,
    /// The visits that are open at the end of the run, the innermost first. It is a field only to keep its allocation.
    open: Vec<u32>,
}

impl Nodes {
    fn of(&self, visit: u32, run: &Run) -> Node {
        self.nodes[visit as usize - run.visits.start].0
    }

    /// Finds the node of each visit of `run`, which has begun in `start`.
    fn find(&mut self, runs: &Runs, run: &Run, start: Node, tree: &mut Tree) {
        let nodes = &mut self.nodes;
        let visits = &runs.visits[run.visits.clone()];
        let parent = |visit: &Visit| visit.parent as usize - run.visits.start;
        // Guess every node first, and check the guesses afterwards.
        nodes.clear();
        nodes.push((start, tree.path(start)));
        for visit in &visits[1..] {
            let path = visit.edge.hash(nodes[parent(visit)].1);
            nodes.push((tree.first_on(path), path));
        }
        for (index, visit) in visits.iter().enumerate().skip(1) {
            nodes[index].0 = tree.child_or(nodes[index].0, nodes[parent(visit)].0, visit.edge);
        }
    }

    /// Takes `stack` through each move of `run` that has a time.
    fn replay(&self, runs: &Runs, run: &Run, stack: &mut Stack, scene: &mut Scene<'_>) {
        for call in &runs.timed_calls[run.timed_calls.clone()] {
            scene.timer.report_inner(call);
        }
        for moment in &runs.moments[run.moments.clone()] {
            let Visit { edge, parent, .. } = runs.visits[moment.visit as usize];
            let node = self.of(moment.visit, run);
            let in_function = |spot| Some((runs.visits[parent as usize].edge.function()?, spot));
            scene.timer.run_until(moment.time, moment.instructions, edge.as_spot().and_then(in_function));
            match moment.how {
                Move::Enter | Move::Jump => stack.descend(edge, node, moment.how == Move::Enter, scene),
                Move::Tail(how) => {
                    let function = edge.function().expect("a tail call leads to a function");
                    stack.descend(Edge::of(function, Some(how)), node, how.is_call(), scene);
                }
                Move::Back => stack.pop(scene),
                Move::Pass | Move::Spot => {}
                Move::Pause(why) => {
                    scene.timer.pause(why);
                    if why == Pause::Return {
                        stack.return_out_of_trace(scene);
                    }
                }
            }
        }
    }

    /// Takes `stack` straight to where `run` has ended.
    fn skip_to_end(&mut self, runs: &Runs, run: &Run, stack: &mut Stack, scene: &mut Scene<'_>) {
        let mut visit = run.last;
        while visit as usize != run.visits.start {
            self.open.extend(runs.visits[visit as usize].edge.as_spot().is_none().then_some(visit));
            visit = runs.visits[visit as usize].parent;
        }
        while let Some(visit) = self.open.pop() {
            stack.descend(runs.visits[visit as usize].edge, self.of(visit, run), false, scene);
        }
    }
}

/// The gate opens at a call of the recording's function, after flow that was not traced.
fn pass_gate(opening: &Opening, stack: &mut Stack, scene: &mut Scene<'_>) -> Opening {
    let own = scene.timer.within(opening.at.function);
    let is_entering = opening.how == Arrival::Resume && opening.at.is_entry() && Region::is_in_first(own);
    if !is_entering || Region::is_in_first(scene.timer.region.of_stack(stack)) {
        return *opening;
    }
    stack.forget(scene);
    Opening { how: Arrival::Unfiltered, ..*opening }
}

/// Works out `within` for each visit of `run`, which has just arrived on `stack`. Returns whether the run is outside
/// of the region only for all that is known of a coroutine's callers.
fn find_within(
    within: &mut Vec<Within>,
    runs: &Runs,
    run: &Run,
    in_host: Within,
    stack: &mut Stack,
    scene: &mut Scene<'_>,
) -> bool {
    let own = scene.timer.within(run.opening.at.function);
    within.clear();
    within.push(in_host | own | scene.timer.region.of_stack(stack));
    for visit in &runs.visits[run.visits.start + 1..run.visits.end] {
        let own = visit.edge.function().map(|function| scene.timer.within(function));
        within.push(within[visit.parent as usize - run.visits.start] | own.unwrap_or_default());
    }
    !scene.timer.region.holds(within[0]) && stack.starts_unknown() && scene.parked.get().has_switched()
}

/// What one thread ran.
#[derive(Debug)]
pub struct ThreadCount {
    /// Its latest name.
    pub name: Arc<str>,
    /// The hypervisor, for a guest's thread.
    pub vm: Option<Pid>,
    pub instructions: u64,
}

/// The VM exits of one guest function.
#[derive(Clone, Copy, Debug, Default)]
pub struct VmExits {
    pub count: u64,
    /// From each exit to the next entry.
    pub time: Ticks,
}

impl Profile {
    pub fn add_run(&mut self, runs: &Runs, run: &Run, observer: &mut dyn Observer) {
        let opening = &run.opening;
        let host_id = TaskId::new(opening.thread, opening.cpu);
        let task = self.tasks.entry(host_id).or_insert_with(|| Task::unannounced(opening.thread, &mut self.tree));
        task.cpu = opening.cpu;
        self.has_run = true;
        self.has_lines = runs.has_lines;
        self.lacks_lines |= !runs.has_lines;
        self.times_calls = !run.moments.is_empty();
        let in_guest = opening.guest_thread.map(|thread| self.enter_guest_thread(host_id, opening, thread, observer));
        match (in_guest, opening.guest) {
            (Some(_), _) => {}
            (None, Some(_)) => self.lose_vcpu(host_id, observer),
            (None, None) if self.setup.vcpus.is_empty() => {}
            (None, None) => self.follow_exit(host_id, runs, run),
        }
        let opening = in_guest.as_ref().map_or(opening, |(own, _)| own);
        let id = TaskId::new(opening.thread, opening.cpu);
        let last_function = runs.visits[run.last as usize].edge.function();
        let was_counted =
            self.resumes_counted_call(opening.at, run.left_at.filter(|at| last_function == Some(at.function)));

        let mut nodes = std::mem::take(&mut self.nodes);
        let mut within = std::mem::take(&mut self.within);
        let is_gated = self.setup.is_gated;
        let (stacks, mut scene, called) = self.stage(id, observer).expect("it has been added");
        scene.parked.pid.take_if(|_| opening.guest.is_some());
        let in_host = opening.guest.map(|_| scene.timer.region.of_stack(&mut stacks.host));
        let in_host = in_host.or(in_guest.map(|(_, within)| within));
        let stack = stacks.for_run(opening, &mut scene);
        let opening = &if is_gated { pass_gate(opening, stack, &mut scene) } else { *opening };
        let is_call = stack.arrive(opening, was_counted, called, &mut scene);
        let start = stack.current();
        let is_in_doubt = !scene.timer.region.is_everything()
            && find_within(&mut within, runs, run, in_host.unwrap_or_default(), stack, &mut scene);
        nodes.find(runs, run, start, scene.tree);
        if run.moments.is_empty() {
            nodes.skip_to_end(runs, run, stack, &mut scene);
        } else {
            nodes.replay(runs, run, stack, &mut scene);
        }
        stack.depart(&runs.open_calls[run.open_calls.clone()], run.left_at, &mut scene);
        self.nodes = nodes;
        if is_gated {
            self.watch_gate(id, run, within[0]);
        }
        self.within = within;
        // There is no gate in a program with coroutines, and every stack behind one starts unknown.
        if is_in_doubt && !is_gated {
            self.warnings.add(&Warning::region_in_doubt());
        }
        let is_call = is_call && self.within.first().is_none_or(|&within| self.region.holds(within));

        let is_wanted = self.selection.has_thread(opening.thread);
        let instructions = self.add_visits(runs, run, is_wanted) + self.add_summaries(runs, run, is_wanted);
        if let Some(task) = self.tasks.get_mut(&id) {
            task.recent_calls.add(opening.stamp.time, std::mem::take(&mut self.called.in_user_code));
            // A run in user code that has not left it says only that the last departure is over.
            if run.departure.is_some() || opening.at.function.space() == Space::User {
                task.departure =
                    run.departure.map(|(departure, time)| LastDeparture { departure, time, was_preempted: false });
            }
        }
        if is_wanted {
            self.tree.counts(start).calls +=
                u64::from(is_call && self.window.contains(&Tsc::order(opening.stamp.time)));
            self.count_instructions(id, opening.thread, instructions);
        }
        if is_wanted || !self.setup.vcpus.is_empty() {
            self.count_exits(host_id, &run.opening, last_function.filter(|_| is_wanted));
        }
    }

    /// A gate closes where calls of its function return to. In a recursion, that can be under another call.
    fn watch_gate(&mut self, id: TaskId, Run { opening, left_at, .. }: &Run, within: Within) {
        if self.at_gate.remove(&id).is_some_and(|place| place != opening.at) {
            self.warnings.add(&Warning::gate_closed_early());
        }
        if opening.how == Arrival::Return && *left_at == Some(opening.at) && Region::is_in_first(within) {
            self.at_gate.insert(id, opening.at);
        }
    }

    fn count_instructions(&mut self, id: TaskId, thread: Thread, instructions: u64) {
        let Some(task) = self.tasks.get(&id).filter(|_| instructions != 0) else { return };
        self.totals.instructions += instructions;
        let first = || ThreadCount { name: Arc::clone(&task.name), vm: task.in_vm.hypervisor, instructions: 0 };
        let count = self.threads.entry(thread).or_insert_with(first);
        if !Arc::ptr_eq(&count.name, &task.name) {
            count.name = Arc::clone(&task.name);
        }
        count.instructions += instructions;
    }

    /// Adds what is wanted of each visit's counts. Returns the instructions among those.
    fn add_visits(&mut self, runs: &Runs, run: &Run, is_wanted: bool) -> u64 {
        let Profile { tree, nodes, selection, called, region, within, .. } = self;
        let mut instructions = 0;
        for (index, (visit, &(node, _))) in runs.visits[run.visits.clone()].iter().zip(&nodes.nodes).enumerate() {
            let of_spot = || runs.visits[visit.parent as usize].edge.function();
            let Some(function) = visit.edge.function().or_else(of_spot) else { continue };
            called.note(function, visit.counts.calls);
            let is_inside = within.get(index).is_none_or(|&within| region.holds(within));
            if is_wanted && is_inside && selection.has_space(function.space()) {
                tree.counts(node).add(visit.counts);
                instructions += visit.counts.instructions;
            }
        }
        instructions
    }

    /// Adds the run's sums by function, if they are wanted. Returns their instructions.
    fn add_summaries(&mut self, runs: &Runs, run: &Run, is_wanted: bool) -> u64 {
        let mut instructions = 0;
        for summary in &runs.summaries[run.summaries.clone()] {
            let sums = &runs.sums[summary.sums.clone()];
            for sum in sums {
                self.called.note(sum.function, sum.calls.into());
                instructions += sum.instructions;
            }
            if is_wanted {
                self.table.add(self.nodes.of(summary.visit, run), sums, &self.tree, &mut self.catalog);
            }
        }
        instructions
    }

    /// Whether a run that starts `at` resumes a call that was interrupted before its first instruction, and so has
    /// been counted. With MTC the thread's own stack says so. Without, threads that run the same code can be taken
    /// for each other, so such calls are matched by function, whatever the thread.
    fn resumes_counted_call(&mut self, at: Place, left_at: Option<Place>) -> bool {
        if self.setup.config.has(Term::MTC) {
            return false;
        }
        let mut was_counted = false;
        if at.is_entry()
            && let Some(waiting @ 1..) = self.counted_before_entry.get_mut(&at.function)
        {
            *waiting -= 1;
            was_counted = true;
        }
        if let Some(left_at) = left_at.filter(|left_at| left_at.is_entry()) {
            *self.counted_before_entry.entry(left_at.function).or_default() += 1;
        }
        was_counted
    }

    /// Charges a guest's function with its VM exits, and with the time until the next entry.
    fn count_exits(&mut self, id: TaskId, opening: &Opening, last_function: Option<FunctionId>) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let time = opening.stamp.time;
        let hypervisor = opening.thread.pid;
        let is_in_guest = opening.guest.is_some();
        if is_in_guest && let Some((function, since)) = task.exited.take() {
            let away = Ticks::between(Some(since), time).unwrap_or_default();
            self.exits.entry((function, hypervisor)).or_default().time += away;
        }
        if let Some(function) = task.in_guest
            && opening.how == Arrival::VmExit
            && self.window.contains(&Tsc::order(time))
        {
            self.exits.entry((function, hypervisor)).or_default().count += 1;
            task.exited = time.map(|time| (function, time));
        }
        task.in_guest = last_function.filter(|_| is_in_guest);
    }
}
