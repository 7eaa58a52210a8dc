//! Hangs one run on its thread's real stack.

use std::sync::Arc;

use super::Profile;
use super::call_timer::{Observer, ThreadInfo};
use super::tally::{Move, Run, Runs, Visit};
use super::task::{Task, TaskId};
use super::tree::Node;
use crate::code::Place;
use crate::flow::{Arrival, Opening};
use crate::pt::config::Term;
use crate::units::{Ticks, Tsc};

/// For each visit of the run that is being added: its node in the tree, and the hash of its path from the root.
#[derive(Debug, Default)]
pub struct Nodes(Vec<(Node, u32)>);

impl Nodes {
    fn of(&self, visit: u32, run: &Run) -> Node {
        self.0[visit as usize - run.visits.start].0
    }
}

/// What one thread ran.
#[derive(Debug)]
pub struct ThreadCount {
    /// Its latest name.
    pub name: Arc<str>,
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
    pub(super) fn add_run(&mut self, runs: &Runs, run: &Run, observer: &mut dyn Observer) {
        let opening = &run.opening;
        let id = TaskId::new(opening.thread, opening.cpu);
        let task = self.tasks.entry(id).or_insert_with(|| Task::unannounced(opening.thread, &mut self.tree));
        task.cpu = opening.cpu;
        let mut is_called_by = |caller| self.called.is_ordinary(caller, opening.at.function, &mut self.catalog);
        let stack = task.stack_for(opening, &mut self.tree);
        let (start, is_call) = stack.arrive(opening.how, opening.at, &mut is_called_by, &mut self.tree);
        let instructions = self.add_visits(runs, run, start) + self.add_summaries(runs, run);
        let last = self.nodes.of(run.last, run);
        let left_at = run.left_at.filter(|at| self.tree.function(last) == Some(at.function));
        let was_counted = self.resumes_counted_call(opening.at, left_at);

        let Profile { tasks, tree, nodes, .. } = self;
        let task = tasks.get_mut(&id).expect("it has been added");
        let calls = runs.open_calls[run.open_calls.clone()].iter().map(|&(caller, call)| (nodes.of(caller, run), call));
        task.stack_for(opening, tree).depart(calls, last, run.left_at, tree);
        if !self.selection.has_thread(opening.thread) {
            return;
        }
        let is_call = is_call && !was_counted;
        tree.counts(start).calls += u64::from(is_call && self.window.contains(&Tsc::order(opening.stamp.time)));
        self.totals.instructions += instructions;
        if instructions != 0 {
            let first = || ThreadCount { name: Arc::clone(&task.name), instructions: 0 };
            let count = self.threads.entry(opening.thread).or_insert_with(first);
            if !Arc::ptr_eq(&count.name, &task.name) {
                count.name = Arc::clone(&task.name);
            }
            count.instructions += instructions;
        }

        let time = opening.stamp.time;
        let info = &mut ThreadInfo {
            thread: opening.thread,
            name: &task.name,
            cpu: opening.cpu,
            catalog: &mut self.catalog,
            tree,
            window: &self.window,
        };
        if run.moments.is_empty() {
            task.call_timer.cut(info, observer);
        } else {
            if opening.how == Arrival::VmExit {
                task.call_timer.suspend(start, time, info, observer);
            }
            task.call_timer.advance(start, time, if is_call { Move::Enter } else { Move::Pass }, info, observer);
            for call in &runs.timed_calls[run.timed_calls.clone()] {
                task.call_timer.report_inner(call, start, info, observer);
            }
            for moment in &runs.moments[run.moments.clone()] {
                task.call_timer.advance(nodes.of(moment.visit, run), moment.time, moment.how, info, observer);
            }
        }
        self.count_exits(id, opening, last);
    }

    /// Finds the node of each visit, and adds what is wanted of its counts. Returns the instructions among those.
    fn add_visits(&mut self, runs: &Runs, run: &Run, start: Node) -> u64 {
        let Profile { tree, nodes: Nodes(nodes), selection, called, .. } = self;
        let visits = &runs.visits[run.visits.clone()];
        let parent = |visit: &Visit| visit.parent as usize - run.visits.start;
        // Guess every node first, and check the guesses afterwards.
        nodes.clear();
        nodes.push((start, tree.path(start)));
        for visit in &visits[1..] {
            let path = visit.edge.hash(nodes[parent(visit)].1);
            nodes.push((tree.first_on(path), path));
        }
        let is_wanted = selection.has_thread(run.opening.thread);
        let mut instructions = 0;
        for (index, visit) in visits.iter().enumerate() {
            if index != 0 {
                nodes[index].0 = tree.child_or(nodes[index].0, nodes[parent(visit)].0, visit.edge);
            }
            let Some(function) = visit.edge.function() else { continue };
            called.note(function, visit.counts.calls);
            if is_wanted && selection.has_space(function.space()) {
                tree.counts(nodes[index].0).add(visit.counts);
                instructions += visit.counts.instructions;
            }
        }
        instructions
    }

    /// Adds the run's sums by function, if they are wanted. Returns their instructions.
    fn add_summaries(&mut self, runs: &Runs, run: &Run) -> u64 {
        let is_wanted = self.selection.has_thread(run.opening.thread);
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
    fn count_exits(&mut self, id: TaskId, opening: &Opening, last: Node) {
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
        task.in_guest = if is_in_guest { self.tree.function(last) } else { None };
    }
}
