//! The threads of a profile, and what their births, names, gaps and exits do to their stacks.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::call_timer::CallTimer;
use super::called::Called;
use super::notice::Change;
use super::observer::{Fate, Observer, ThreadInfo};
use super::region::Region;
use super::stack::{Parked, ParkedByProcess, Scene};
use super::tally::Part;
use super::task::{Stacks, Task, TaskId};
use super::tree::Tree;
use super::wait::Reason;
use crate::profile::Profile;
use crate::pt::config::Term;
use crate::stream::{Setup, Source, Warning};
use crate::units::{Cpu, Nanos, Thread, Tsc};

/// Whether timestamps are fine enough to show that one CPU parked a stack before another took it up.
pub fn can_order_cpus(setup: &Setup) -> bool {
    const MAX_RESOLUTION: Nanos = Nanos(5_000);
    let is_fine = setup.resolution().map_or(setup.config.has(Term::MTC), |resolution| resolution <= MAX_RESOLUTION);
    is_fine || setup.source == Source::Software
}

impl Profile {
    /// The task of `thread`, and the tree that its stacks are in.
    fn task(&mut self, thread: Thread) -> (&mut Task, &mut Tree) {
        let id = TaskId::new(thread, None);
        (self.tasks.entry(id).or_insert_with(|| Task::unannounced(thread, &mut self.tree)), &mut self.tree)
    }

    /// The stacks of a task, with all that they work with. `None` if there is no such task.
    #[inline]
    pub fn stage<'a>(
        &'a mut self,
        id: TaskId,
        observer: &'a mut dyn Observer,
    ) -> Option<(&'a mut Stacks, Scene<'a>, &'a Called)> {
        let Task { thread, cpu, name, stacks, clock, .. } = self.tasks.get_mut(&id)?;
        let times_calls = self.times_calls && self.selection.has_thread(*thread);
        let timer = CallTimer {
            clock,
            next_serial: &mut self.next_serial,
            window: &self.window,
            info: ThreadInfo { thread: *thread, name, cpu: *cpu, catalog: &mut self.catalog },
            times_calls,
            follows_stays: times_calls && (observer.follows_stays() || !self.region.is_everything()),
            region: &mut self.region,
            observer,
        };
        let can_order_cpus = self.can_order_cpus;
        let parked = ParkedByProcess { all: &mut self.parked, pid: Some(thread.pid), can_order_cpus };
        Some((stacks, Scene { tree: &mut self.tree, parked, timer }, &self.called))
    }

    pub fn change(&mut self, thread: Thread, change: Change, observer: &mut dyn Observer) {
        let id = TaskId::new(thread, None);
        match change {
            Change::Scheduled => {
                let turns = &mut self.task(thread).0.in_vm.unseen_turns;
                *turns = turns.saturating_add(1);
            }
            Change::Born { parent, name } => self.bear(thread, parent, name, observer),
            Change::Found => {
                self.task(thread);
            }
            Change::Named(name) => {
                let (task, tree) = self.task(thread);
                task.rename(name, tree);
            }
            Change::Execed(name) => {
                self.crashes.forget(thread.pid);
                // With the kernel's trace, the calls stay open until the system call returns.
                if !self.setup.traces_kernel {
                    self.finish_task(id, self.now, observer);
                }
                self.finish_process(id, self.now, observer);
                // Threads that are not selected are not all decoded.
                if self.selection.tids.is_empty() && !self.setup.is_of_some_cpus() {
                    self.parked.insert(Some(thread.pid), Parked::complete());
                }
                let (task, tree) = self.task(thread);
                task.rename(name, tree);
                task.stacks.host.is_execing = true;
            }
            Change::WasOffCpu(wait) => {
                self.task(thread).0.vcpu.was_away(&wait);
                if let Some(last) = &mut self.task(thread).0.departure {
                    last.was_preempted |= matches!(wait.reason, Reason::Preempted(_));
                }
                self.stage(id, observer).into_iter().for_each(|(_, mut scene, _)| scene.timer.was_away(&wait));
            }
            Change::Crashed(signal) => self.note_crash(thread, signal),
            Change::Exited => {
                self.note_exit(id);
                self.finish_task(id, self.now, observer);
                // Finding the last thread takes a search, which only a process with coroutines is worth.
                let is_last = match self.parked.get(&Some(thread.pid)).is_some_and(Parked::has_switched) {
                    true => self.tasks.values().all(|task| task.thread.pid != thread.pid || task.thread == thread),
                    false => thread == Thread::leader(thread.pid),
                };
                if is_last {
                    self.finish_process(id, self.now, observer);
                }
                self.tasks.remove(&id);
            }
        }
    }

    fn bear(&mut self, thread: Thread, parent: Thread, name: Arc<str>, observer: &mut dyn Observer) {
        let id = TaskId::new(thread, None);
        let is_thread = parent.pid == thread.pid;
        self.account_for_unseen_turns(TaskId::new(parent, None), observer);
        // An earlier thread with this id may have ended unseen.
        self.finish_task(id, None, observer);
        if !is_thread {
            self.finish_process(id, None, observer);
            let inherited = self.parked.get(&Some(parent.pid)).map(Parked::offspring);
            self.parked.extend(inherited.map(|parked| (Some(thread.pid), parked)));
        }
        let parent_stack = self.tasks.get_mut(&TaskId::new(parent, None)).map(|task| &mut task.stacks.host);
        if let Some(stack) = parent_stack.filter(|_| self.setup.is_gated && !is_thread)
            && Region::is_in_first(self.region.of_stack(stack))
        {
            self.warnings.add(&Warning::fork_behind_gate());
        }
        let (parent_task, tree) = self.task(parent);
        let stack = parent_task.stacks.host.offspring(is_thread, tree);
        let mut child = Task::new(thread, Arc::clone(&parent_task.name), stack);
        child.in_vm = parent_task.in_vm;
        child.in_vm.unseen_turns = 0;
        if child.name != name {
            child.rename(name, tree);
        }
        self.tasks.insert(id, child);
    }

    /// `part` of the flow of `thread` is missing from `time` on.
    pub fn lose(&mut self, thread: Thread, cpu: Option<Cpu>, part: Part, time: Tsc, observer: &mut dyn Observer) {
        let id = TaskId::new(thread, cpu);
        let Some(task) = self.tasks.get_mut(&id) else { return };
        task.in_guest = None;
        task.departure.take_if(|_| part == Part::All);
        if let Some((function, since)) = task.exited.take().filter(|_| matches!(part, Part::Guest(_))) {
            self.exits.entry((function, thread.pid)).or_default().time += time - since;
        }
        if part != Part::Kernel {
            self.lose_vcpu(id, observer);
        }
        self.forget_stacks(id, part, observer);
    }

    pub fn forget_stacks(&mut self, id: TaskId, part: Part, observer: &mut dyn Observer) {
        let Some((stacks, mut scene, _)) = self.stage(id, observer) else { return };
        stacks.forget(part, &mut scene);
        if part == Part::All {
            scene.parked.get().forget(Fate::Gap, &mut scene.timer);
        }
    }

    /// Reports a task's open calls, which are known to have lasted until `end`.
    fn finish_task(&mut self, id: TaskId, end: Option<Tsc>, observer: &mut dyn Observer) {
        self.account_for_unseen_turns(id, observer);
        let is_hit = self.is_hit;
        if let Some((stacks, mut scene, _)) = self.stage(id, observer) {
            if is_hit {
                scene.timer.spend_time_away();
            }
            stacks.finish(end, &mut scene);
        }
    }

    /// The same for the parked stacks of the task's process.
    fn finish_process(&mut self, id: TaskId, end: Option<Tsc>, observer: &mut dyn Observer) {
        let Some((_, Scene { parked, mut timer, .. }, _)) = self.stage(id, observer) else { return };
        for call in parked.all.remove(&parked.pid).iter_mut().flat_map(Parked::drain) {
            timer.abandon_at(call, end);
        }
    }

    /// The stream has ended.
    pub fn finish(&mut self, observer: &mut dyn Observer) {
        if !self.has_run && !self.setup.filters.is_empty() && self.selection.is_everything() {
            self.warnings.add(&Warning::filter_matched_nothing());
        }
        if !self.at_gate.is_empty() && self.selection.time.is_none() {
            self.warnings.add(&Warning::gate_closed_early());
        }
        self.finish_crashes();
        // What comes after the selected time has not all been read.
        let end = if self.selection.time.is_some() { Some(self.window.end) } else { self.now };
        let tasks: BTreeSet<TaskId> = self.tasks.keys().copied().collect();
        for &id in &tasks {
            self.finish_task(id, end, observer);
        }
        for &id in &tasks {
            self.finish_process(id, end, observer);
        }
    }

    /// Lets go of the code that nothing maps, and of the names that nothing here can ask for.
    pub fn release_code(&mut self) {
        let running = self
            .tasks
            .values()
            .flat_map(|task| task.stacks.functions().chain(task.departure.map(|last| last.departure.place.function)));
        let on_stacks = running.chain(self.parked.values().flat_map(Parked::functions));
        let in_use =
            self.tree.functions().chain(self.table.functions()).chain(on_stacks).chain(self.crashes.functions());
        self.catalog.release_unmapped(in_use);
    }
}
