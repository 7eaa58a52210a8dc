//! A guest's own threads: on which vCPU each runs, what a VM exit means for its calls, and turns that went unseen.

use std::sync::Arc;

use super::observer::{Boundary, Observer};
use super::region::Within;
use super::tally::{Part, Run, Runs};
use super::task::{Task, TaskId};
use super::tree::Edge;
use super::wait::Wait;
use crate::code::FunctionId;
use crate::flow::{Arrival, GuestThread, Opening, Pause};
use crate::profile::Profile;
use crate::units::{Pid, Thread};

/// KVM calls the handler for an exit's reason from one of these.
const DISPATCHERS: [&str; 4] = ["vmx_handle_exit", "__vmx_handle_exit", "svm_handle_exit", "svm_invoke_exit_handler"];
/// How handlers are named. A dispatcher also calls helpers, its own and those of handlers that were inlined.
fn is_handler(name: &str) -> bool {
    ["handle_", "kvm_emulate_", "vmx_handle_"].iter().any(|start| name.starts_with(start))
        || name.contains("_interception")
}

/// An exit that KVM does not dispatch is one for an interrupt, or takes a fast path. Their names start so.
const UNDISPATCHED: [&str; 3] = ["asm_sysvec_", "asm_common_interrupt", "handle_fastpath_"];
/// An exit keeps no more of its vCPU's waits.
const MAX_WAITS: usize = 1024;

/// What a host's thread knows of the guest that it runs.
#[derive(Debug, Default)]
pub struct Vcpu {
    /// `None` unless its flow has been followed up to now.
    running: Option<Thread>,
    exit: Option<Exit>,
}

/// From a VM exit until the next entry.
#[derive(Debug)]
struct Exit {
    handler: (Clue, FunctionId),
    /// The times for which the vCPU's thread was off the host's CPUs.
    waits: Vec<Wait>,
}

/// Why a function is taken for an exit's handler. A later kind says more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Clue {
    /// The host has arrived in it.
    Arrival,
    Dispatcher,
    Undispatched,
    Dispatched,
}

impl Vcpu {
    pub fn was_away(&mut self, wait: &Wait) {
        let Some(Exit { waits, .. }) = &mut self.exit else { return };
        if let Some(last) = waits.get_mut(MAX_WAITS - 1) {
            last.span += wait.span;
        } else {
            waits.push(wait.clone());
        }
    }
}

/// What is known of one of a guest's threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct InGuest {
    pub hypervisor: Option<Pid>,
    /// Whether its stack is as it left it in its last turn that was seen.
    pub is_followed: bool,
    /// How often the guest has switched to it since its last run.
    pub unseen_turns: u32,
}

impl Profile {
    /// Makes the stack of a guest's thread ready for a run, beneath that of the host's task `vcpu`. Returns the opening
    /// as that of the thread itself, and what holds in the host's frames.
    pub fn enter_guest_thread(
        &mut self,
        vcpu: TaskId,
        opening: &Opening,
        GuestThread { thread, or_still }: GuestThread,
        observer: &mut dyn Observer,
    ) -> (Opening, Within) {
        let host = self.tasks.get_mut(&vcpu).expect("it has been added");
        let thread = or_still.filter(|&still| host.vcpu.running == Some(still)).unwrap_or(thread);
        let goes_on = host.vcpu.running.replace(thread) == Some(thread);
        let exit = host.vcpu.exit.take().filter(|_| goes_on);
        let within = self.region.of_stack(&mut host.stacks.host);
        let vm = self.tree.child(host.stacks.host.current(), Edge::vm(opening.thread.pid));

        let id = TaskId::new(thread, None);
        let task = self.tasks.entry(id).or_insert_with(|| Task::unannounced(thread, &mut self.tree));
        task.cpu = opening.cpu;
        task.in_vm.hypervisor = Some(opening.thread.pid);
        let is_whole = match task.in_vm.unseen_turns {
            0 => goes_on,
            // All threads that have been reaped share one id.
            1 => opening.how == Arrival::Switch && thread.own().known().is_some(),
            _ => false,
        };
        if !(is_whole && task.in_vm.is_followed) {
            self.lose_guest_thread(thread, observer);
        } else if let Some(exit) = exit {
            self.spend_in_host(id, exit, opening, observer);
        }

        let task = self.tasks.get_mut(&id).expect("it has been added");
        (task.in_vm.is_followed, task.in_vm.unseen_turns) = (true, 0);
        let root = self.tree.root_under(vm, &Arc::clone(&task.name));
        if task.stacks.host.root() != root {
            task.stacks.host.move_to(root, &mut self.tree);
        }
        (Opening { thread, guest: None, guest_thread: None, ..*opening }, within)
    }

    /// The time since `exit` is part of the calls of task `id`. It shows as a call of the exit's handler.
    fn spend_in_host(&mut self, id: TaskId, exit: Exit, entry: &Opening, observer: &mut dyn Observer) {
        let Some((_, mut scene, _)) = self.stage(id, observer) else { return };
        let timer = &mut scene.timer;
        let (_, handler) = exit.handler;
        let stay = timer.follows_stays.then(|| timer.open_stay(handler, None, None, Boundary::Seen)).flatten();
        timer.pause(Pause::VmExit);
        exit.waits.iter().for_each(|wait| timer.was_away(wait));
        timer.advance(entry.stamp.time);
        stay.into_iter().for_each(|stay| timer.close_stay(stay, Boundary::Seen));
    }

    /// `run` is one of the host's own, by task `id`.
    pub fn follow_exit(&mut self, id: TaskId, runs: &Runs, run: &Run) {
        let Some(Task { vcpu: vcpu @ Vcpu { running: Some(_), .. }, .. }) = self.tasks.get_mut(&id) else { return };
        let handler = (Clue::Arrival, run.opening.at.function);
        let exit = vcpu.exit.get_or_insert_with(|| Exit { handler, waits: Vec::new() });
        for moment in runs.moments[run.moments.clone()].iter().filter(|moment| moment.how.is_call()) {
            // A call site may lie between the two.
            let visits = std::iter::successors(Some(moment.visit), |&visit| Some(runs.visits[visit as usize].parent));
            let mut functions = visits.take(3).filter_map(|visit| runs.visits[visit as usize].edge.function());
            let Some((callee, caller)) = functions.next().zip(functions.next()) else { continue };
            let is_dispatched = DISPATCHERS.contains(&&*self.catalog.function(caller).name.text);
            let clue = match &*self.catalog.function(callee).name.text {
                name if DISPATCHERS.contains(&name) => Clue::Dispatcher,
                name if is_dispatched && is_handler(name) => Clue::Dispatched,
                name if UNDISPATCHED.iter().any(|start| name.starts_with(start)) => Clue::Undispatched,
                _ => continue,
            };
            if clue > exit.handler.0 {
                exit.handler = (clue, callee);
            }
        }
    }

    /// The flow of task `vcpu` is not followed, so that of its guest's running thread may be missing.
    pub fn lose_vcpu(&mut self, vcpu: TaskId, observer: &mut dyn Observer) {
        let running = self.tasks.get_mut(&vcpu).and_then(|task| std::mem::take(&mut task.vcpu).running);
        running.into_iter().for_each(|thread| self.lose_guest_thread(thread, observer));
    }

    /// For anything that needs the stack of `thread` between its runs.
    pub fn account_for_unseen_turns(&mut self, id: TaskId, observer: &mut dyn Observer) {
        if let Some(task) = self.tasks.get(&id).filter(|task| task.in_vm.unseen_turns != 0) {
            self.lose_guest_thread(task.thread, observer);
        }
    }

    fn lose_guest_thread(&mut self, thread: Thread, observer: &mut dyn Observer) {
        let id = TaskId::new(thread, None);
        self.forget_stacks(id, Part::All, observer);
        if let Some(task) = self.tasks.get_mut(&id) {
            task.in_vm.is_followed = false;
        }
    }
}
