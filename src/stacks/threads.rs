//! Every thread's stack, and what runs, births, names, gaps and exits do to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::call_timer::CallTimer;
use super::called::Called;
use super::event::Change;
use super::gate::Gate;
use super::nodes::Nodes;
use super::observer::{Observer, Outcome, Serial, ThreadInfo};
use super::selection::{Selection, Selector};
use super::stack::{Findings, Scene, Stack, StackId, StackTable, StretchId, Suspended, SuspendedByProcess};
use super::tally::{LostFrames, Run, Runs};
use super::task::{Between, Layer, Stacks, Task, TaskId};
use super::tree::Tree;
use crate::code::{Catalog, FunctionId};
use crate::flow::Arrival;
use crate::pt::config::Term;
use crate::stream::{Cpus, Gap, Setup, Source, TraceMode};
use crate::units::{Cpu, InstructionNumber, Nanos, Pid, Thread, Tsc};

/// Whether timestamps are fine enough to show that one CPU suspended a stack before another took it up.
fn can_order_cpus(setup: &Setup) -> bool {
    const MAX_RESOLUTION: Nanos = Nanos(5_000);
    let is_fine = setup.resolution().map_or(setup.config.has(Term::MTC), |resolution| resolution <= MAX_RESOLUTION);
    is_fine || setup.source == Source::Software
}

/// What following the stacks writes to.
pub struct Outputs<'a> {
    pub tree: &'a mut Tree,
    pub catalog: &'a mut Catalog,
    pub observer: &'a mut dyn Observer,
}

/// A run for which the stack has been repaired.
#[derive(Clone, Copy, Debug)]
pub struct Arrived {
    /// That of the thread which has run. In a guest with side-band, it is the guest's own.
    pub task: TaskId,
    pub thread: Thread,
    /// The task of the vCPU, if the run is a guest's.
    pub host: Option<TaskId>,
    /// Whether the run starts with a call to count.
    pub is_call: bool,
    pub starts_unknown: bool,
    pub stretch: Option<StretchId>,
}

#[derive(Debug)]
pub struct Threads {
    pub selector: Selector,
    /// For the run that was followed last.
    pub nodes: Nodes,
    pub findings: Findings,
    /// The latest time that has been merged.
    pub now: Option<Tsc>,
    /// Whether the stream is a trigger's hit, whose call may hang.
    pub is_hit: bool,
    pub(super) tasks: FxHashMap<TaskId, Task>,
    setup: Setup,
    /// By process. Guests share the one without a pid.
    suspended: FxHashMap<Option<Pid>, Suspended>,
    called: Called,
    gate: Option<Gate>,
    can_order_cpus: bool,
    /// Whether a run can come before an earlier one on another CPU.
    is_unordered: bool,
    /// Whether the latest run came with the times of its calls, and whether the observer wants its slices.
    times_calls: bool,
    follows_slices: bool,
    next_serial: Serial,
}

impl Threads {
    pub fn new(setup: &Setup, selection: Selection) -> Threads {
        Threads {
            selector: Selector::new(selection, setup),
            nodes: Nodes::default(),
            findings: Findings::default(),
            now: None,
            is_hit: false,
            tasks: FxHashMap::default(),
            setup: setup.clone(),
            suspended: FxHashMap::default(),
            called: Called::default(),
            gate: (setup.mode == TraceMode::Gated).then(Gate::default),
            can_order_cpus: can_order_cpus(setup),
            is_unordered: false,
            times_calls: false,
            follows_slices: false,
            next_serial: Serial::default(),
        }
    }

    /// Adds the task of a thread that no record has announced.
    pub fn add(&mut self, thread: Thread, cpu: Option<Cpu>, tree: &mut Tree) -> &mut Task {
        self.tasks.entry(TaskId::new(thread, cpu)).or_insert_with(|| Task::unannounced(thread, tree))
    }

    pub fn pids(&self) -> FxHashSet<Pid> {
        self.tasks.values().map(|task| task.thread.pid).collect()
    }

    /// Whether the process has been seen to leave one coroutine for another.
    pub fn has_coroutines(&self, pid: Pid) -> bool {
        self.suspended.get(&Some(pid)).is_some_and(Suspended::has_switched)
    }

    pub fn get(&self, id: TaskId) -> Option<&Task> {
        self.tasks.get(&id)
    }

    pub fn of_process(&self, pid: Pid) -> impl Iterator<Item = TaskId> {
        self.tasks.iter().filter(move |(_, task)| task.thread.pid == pid).map(|(&id, _)| id)
    }

    fn task(&mut self, thread: Thread, tree: &mut Tree) -> &mut Task {
        self.add(thread, None, tree)
    }

    /// The stacks of a task, with all that they work with. `None` if there is no such task.
    #[inline]
    pub(super) fn stage<'a>(
        &'a mut self,
        id: TaskId,
        out: &'a mut Outputs<'_>,
    ) -> Option<(&'a mut Stacks, Scene<'a>, &'a Called)> {
        let Task { thread, cpu, name, stacks, clock, .. } = self.tasks.get_mut(&id)?;
        let times_calls = self.times_calls && self.selector.selection.has_thread(*thread);
        let timer = CallTimer {
            clock,
            next_serial: &mut self.next_serial,
            selector: &mut self.selector,
            info: ThreadInfo { thread: *thread, name, cpu: *cpu, catalog: out.catalog },
            times_calls,
            follows_slices: times_calls && self.follows_slices,
            knows_time_off_cpu: self.setup.knows_time_off_cpu(),
            observer: out.observer,
        };
        let pid = Some(thread.pid);
        let suspended = SuspendedByProcess { all: &mut self.suspended, pid, can_order_cpus: self.can_order_cpus };
        self.findings.pid = thread.pid;
        Some((stacks, Scene { tree: out.tree, suspended, timer, findings: &mut self.findings }, &self.called))
    }

    /// Repairs the stack on which `run` starts. [`Threads::follow`] must come next.
    pub fn arrive(&mut self, runs: &Runs, run: &Run, out: &mut Outputs<'_>) -> Arrived {
        let mut opening = run.opening;
        let host = TaskId::new(opening.thread, opening.cpu);
        let is_unknown_thread = opening.how == Arrival::UnknownThread;
        if is_unknown_thread {
            // A new task has no frames from before the gap, which a join could take for this flow's callers.
            self.forget_stacks(host, LostFrames::All, out);
            self.finish_task(host, None, out);
            self.tasks.remove(&host);
            opening.how = Arrival::Resume;
        }
        let has_moved = |task: &Task| task.cpu != opening.cpu || opening.has_moved && opening.how != Arrival::Return;
        if self.is_unordered && self.tasks.get(&host).is_some_and(has_moved) {
            self.lose(host, LostFrames::All, out);
        }
        let task = self.tasks.entry(host).or_insert_with(|| Task::unannounced(opening.thread, out.tree));
        task.cpu = opening.cpu;
        (self.times_calls, self.follows_slices) = (runs.follows_calls, runs.has_slices);
        match (opening.guest_thread, opening.guest) {
            (Some(thread), _) => opening = self.enter_guest_thread(host, &run.opening, thread, out),
            (None, Some(_)) => self.lose_vcpu(host, out),
            (None, None) => task.vcpu.follow_exit(runs, run, out.catalog),
        }
        // With MTC, the thread's own stack says whether a call has been counted.
        let left_at = || run.left_at.filter(|at| runs.last_function(run) == Some(at.function));
        let has_own_say = self.setup.config.has(Term::MTC) && !is_unknown_thread;
        let was_counted = !has_own_say && self.called.resumes_counted_call(opening.at, left_at());

        let (task, is_gated) = (TaskId::new(opening.thread, opening.cpu), self.gate.is_some());
        // Code outside a filter, and another thread of a guest without side-band, can lie between a call and its
        // return.
        let can_prove = self.setup.filters.is_empty() && opening.guest.is_none() && !self.is_unordered;
        let (stacks, mut scene, called) = self.stage(task, out).expect("it has been added");
        scene.suspended.pid.take_if(|_| opening.guest.is_some());
        let stack = stacks.for_run(&opening, &mut scene);
        if is_gated {
            opening = Gate::open(&opening, stack, &mut scene);
        }
        let is_call = stack.arrive(&opening, called, &mut scene) && !was_counted;
        if can_prove {
            stack.begin_stretch(scene.findings);
        }
        let (starts_unknown, stretch) = (stack.starts_unknown(), stack.stretch());
        Arrived {
            task,
            thread: opening.thread,
            host: run.opening.guest.map(|_| host),
            is_call,
            starts_unknown,
            stretch,
        }
    }

    /// The stack that a run has arrived on, or else the task's own stack beneath its guest.
    pub fn stack(&mut self, id: TaskId, layer: Layer) -> Option<&mut Stack> {
        Some(self.tasks.get_mut(&id)?.stacks.at(layer))
    }

    /// `run` has arrived in task `id`. It starts with the instruction `first`, or else follows on the task's last run.
    pub fn number_instructions(&mut self, id: TaskId, run: &Run, first: Option<InstructionNumber>) {
        let (time, window) = (Tsc::order(run.opening.stamp.time), &self.selector.window);
        let Some(Task { clock, .. }) = self.tasks.get_mut(&id).filter(|_| time < window.end) else { return };
        clock.instruction = first.unwrap_or(clock.instruction).plus(run.earlier_instructions);
        if time < window.start {
            clock.first_selected = clock.instruction;
        }
    }

    /// What has come before the run that has arrived in task `id`.
    pub fn take_between(&mut self, id: TaskId) -> Between {
        self.tasks.get_mut(&id).map_or(Between::Birth, |task| std::mem::replace(&mut task.between, Between::Nothing))
    }

    /// Makes that stack the one that an earlier pass has found.
    pub fn restore(&mut self, id: TaskId, layer: Layer, stack: StackId, table: &StackTable, out: &mut Outputs<'_>) {
        if let Some((stacks, mut scene, _)) = self.stage(id, out) {
            stacks.at(layer).restore(stack, table, &mut scene);
        }
    }

    /// Takes the stack through `run`, and leaves the node of each of its contexts in `nodes`.
    pub fn follow(&mut self, runs: &Runs, run: &Run, arrived: Arrived, out: &mut Outputs<'_>) {
        let (region, hides) = (&mut self.selector.region, self.selector.selection.visibility.is_some());
        for (function, calls) in runs.calls(run) {
            // The workers' sums have no calls of a hidden function. It has run, so it must have been entered.
            let is_hidden = hides && function != run.opening.at.function && out.catalog.function(function).is_hidden;
            self.called.note(function, calls.max(is_hidden.into()));
            if !region.is_everything() && region.patterns_of(function, out.catalog) != 0 {
                out.tree.pinned.extend((!out.tree.pinned.contains(&function)).then_some(function));
            }
        }
        let (mut nodes, mut gate) = (std::mem::take(&mut self.nodes), self.gate.take());
        let (stacks, mut scene, _) = self.stage(arrived.task, out).expect("it has arrived");
        let stack = stacks.at(Layer::Running);
        stack.announce(arrived.is_call, &mut scene);
        if let Some(gate) = &mut gate {
            gate.watch(arrived.task, run, scene.is_behind_gate(stack));
        }
        nodes.find(runs, run, stack.current(), scene.tree);
        if run.moments.is_empty() {
            nodes.skip_to_end(runs, run, stack, &mut scene);
        } else {
            nodes.replay(runs, run, stack, &mut scene);
        }
        stack.end_run(&runs.open_calls[run.open_calls.clone()], run.left_at, &mut scene);
        (self.nodes, self.gate) = (nodes, gate);
    }

    /// Whether the recording has a gate, and task `id` is under its function. `None` without a gate.
    pub fn is_behind_gate(&mut self, id: TaskId, out: &mut Outputs<'_>) -> Option<bool> {
        self.gate.as_ref()?;
        self.stage(id, out).map(|(stacks, mut scene, _)| scene.is_behind_gate(&stacks.host))
    }

    pub fn change(&mut self, thread: Thread, change: Change, out: &mut Outputs<'_>) {
        let id = TaskId::new(thread, None);
        match change {
            Change::Scheduled => {
                let timeslices = &mut self.task(thread, out.tree).in_vm.unseen_timeslices;
                *timeslices = timeslices.saturating_add(1);
            }
            Change::Born { parent, name } => self.bear(thread, parent, name, out),
            Change::Found => {
                self.task(thread, out.tree);
            }
            Change::Named(name) => self.task(thread, out.tree).rename(name, out.tree),
            Change::Execed(name) => {
                // With the kernel's trace, the calls stay open until the system call returns.
                if !self.setup.traces_kernel {
                    self.finish_task(id, self.now, out);
                }
                self.finish_process(id, self.now, out);
                // Threads that are not selected are not all decoded.
                if self.selector.selection.tids.is_empty() && self.setup.cpus == Cpus::All {
                    self.suspended.insert(Some(thread.pid), Suspended::complete());
                }
                let task = self.task(thread, out.tree);
                task.rename(name, out.tree);
                task.stacks.host.is_execing = true;
            }
            Change::WasOffCpu(wait) => {
                self.task(thread, out.tree).vcpu.was_away(&wait);
                self.stage(id, out).into_iter().for_each(|(_, mut scene, _)| scene.timer.was_away(&wait));
            }
            Change::Crashed(_) | Change::IsOffCpu(_) => {}
            Change::Exited => {
                self.finish_task(id, self.now, out);
                // Finding the last thread takes a search, which only a process with coroutines is worth.
                let is_last = match self.has_coroutines(thread.pid) {
                    true => self.tasks.values().all(|task| task.thread.pid != thread.pid || task.thread == thread),
                    false => thread == Thread::leader(thread.pid),
                };
                if is_last {
                    self.finish_process(id, self.now, out);
                }
                self.tasks.remove(&id);
            }
        }
    }

    fn bear(&mut self, thread: Thread, parent: Thread, name: Arc<str>, out: &mut Outputs<'_>) {
        let id = TaskId::new(thread, None);
        let is_thread = parent.pid == thread.pid;
        self.account_for_unseen_timeslices(TaskId::new(parent, None), out);
        // An earlier thread with this id may have ended unseen.
        self.finish_task(id, None, out);
        if !is_thread {
            self.finish_process(id, None, out);
            let inherited = self.suspended.get(&Some(parent.pid)).map(Suspended::offspring);
            self.suspended.extend(inherited.map(|suspended| (Some(thread.pid), suspended)));
        }
        if !is_thread && self.is_behind_gate(TaskId::new(parent, None), out) == Some(true) {
            self.gate.iter_mut().for_each(|gate| gate.gaps.push(Gap::fork_behind_gate()));
        }
        if self.is_unordered {
            self.lose(TaskId::new(parent, None), LostFrames::All, out);
        }
        let parent_task = self.task(parent, out.tree);
        let stack = parent_task.stacks.host.offspring(is_thread, out.tree);
        let mut child = Task::new(thread, Arc::clone(&parent_task.name), stack);
        child.in_vm = parent_task.in_vm;
        child.in_vm.unseen_timeslices = 0;
        if child.name != name {
            child.rename(name, out.tree);
        }
        self.tasks.insert(id, child);
    }

    /// `part` of the flow of task `id` is missing.
    pub fn lose(&mut self, id: TaskId, part: LostFrames, out: &mut Outputs<'_>) {
        if part != LostFrames::Kernel {
            self.lose_vcpu(id, out);
        }
        if let Some(task) = self.tasks.get_mut(&id).filter(|_| part == LostFrames::All) {
            task.between = Between::Gap;
        }
        self.forget_stacks(id, part, out);
    }

    /// From now on, what a thread has done on one CPU says nothing of its stack on another.
    pub fn lose_order(&mut self) {
        (self.is_unordered, self.can_order_cpus) = (true, false);
    }

    pub fn lose_all(&mut self, out: &mut Outputs<'_>) {
        for id in Vec::from_iter(self.tasks.keys().copied()) {
            self.lose(id, LostFrames::All, out);
        }
    }

    pub fn forget_stacks(&mut self, id: TaskId, part: LostFrames, out: &mut Outputs<'_>) {
        let Some((stacks, mut scene, _)) = self.stage(id, out) else { return };
        stacks.forget(part, &mut scene);
        if part == LostFrames::All {
            scene.suspended.get().forget(Outcome::Gap, &mut scene.timer);
        }
    }

    /// Reports a task's open calls, which are known to have lasted until `end`.
    fn finish_task(&mut self, id: TaskId, end: Option<Tsc>, out: &mut Outputs<'_>) {
        self.account_for_unseen_timeslices(id, out);
        let is_hit = self.is_hit;
        if let Some((stacks, mut scene, _)) = self.stage(id, out) {
            if is_hit {
                scene.timer.spend_time_away();
            }
            stacks.finish(end, &mut scene);
        }
    }

    /// The same for the suspended stacks of the task's process.
    fn finish_process(&mut self, id: TaskId, end: Option<Tsc>, out: &mut Outputs<'_>) {
        let Some((_, Scene { suspended, mut timer, .. }, _)) = self.stage(id, out) else { return };
        if let Some(stacks) = suspended.all.remove(&suspended.pid) {
            stacks.finish(end, &mut timer);
        }
    }

    /// The stream has ended.
    pub fn finish(&mut self, out: &mut Outputs<'_>) {
        if let Some(gate) = self.gate.as_mut().filter(|_| self.selector.selection.time.is_none()) {
            gate.finish();
        }
        // No call is known to have lasted past the stream's end, or past the selected time.
        let end = self.now.min(Some(self.selector.window.end));
        let tasks: BTreeSet<TaskId> = self.tasks.keys().copied().collect();
        for &id in &tasks {
            self.finish_task(id, end, out);
        }
        for &id in &tasks {
            self.finish_process(id, end, out);
        }
    }

    /// The gaps that a gate has left since the last call.
    pub fn take_gaps(&mut self) -> impl Iterator<Item = Gap> {
        self.gate.iter_mut().flat_map(|gate| gate.gaps.drain(..))
    }

    /// Builds every stack anew in `tree`, which takes the place of the one so far.
    pub fn hang_on(&mut self, tree: &mut Tree) {
        self.selector.region.forget_nodes();
        self.tasks.values_mut().for_each(|task| task.hang_on(tree));
    }

    /// The function of every frame, many of them more than once.
    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        let running = self.tasks.values().flat_map(|task| task.stacks.functions());
        running.chain(self.suspended.values().flat_map(Suspended::functions))
    }
}
