//! A guest's own threads: on which vCPU each runs, what a VM exit means for its calls, and timeslices that went unseen.

use std::sync::Arc;

use super::edge::Edge;
use super::observer::Boundary;
use super::tally::LostFrames;
use super::task::{Task, TaskId};
use super::threads::{Outputs, Threads};
use super::vcpu::Exit;
use crate::flow::{Arrival, GuestThread, Opening, Pause};
use crate::units::Thread;

impl Threads {
    /// Makes the stack of a guest's thread ready for a run, beneath that of the host's task `vcpu`. Returns the opening
    /// as that of the thread itself.
    pub fn enter_guest_thread(
        &mut self,
        vcpu: TaskId,
        opening: &Opening,
        GuestThread { thread, or_still }: GuestThread,
        out: &mut Outputs<'_>,
    ) -> Opening {
        let host = self.tasks.get_mut(&vcpu).expect("it has been added");
        let thread = or_still.filter(|&still| host.vcpu.running == Some(still)).unwrap_or(thread);
        let goes_on = host.vcpu.running.replace(thread) == Some(thread);
        let exit = host.vcpu.exit.take().filter(|_| goes_on);
        let vm = out.tree.child(host.stacks.host.current(), Edge::vm(opening.thread.pid));

        let id = TaskId::new(thread, None);
        let task = self.tasks.entry(id).or_insert_with(|| Task::unannounced(thread, out.tree));
        task.cpu = opening.cpu;
        task.in_vm.hypervisor = Some(opening.thread.pid);
        let is_whole = match task.in_vm.unseen_timeslices {
            0 => goes_on,
            // All threads that have been reaped share one id.
            1 => opening.how == Arrival::Switch && thread.own().known().is_some(),
            _ => false,
        };
        if !(is_whole && task.in_vm.is_followed) {
            self.lose_guest_thread(thread, out);
        } else if let Some(exit) = exit {
            self.spend_in_host(id, exit, opening, out);
        }

        let task = self.tasks.get_mut(&id).expect("it has been added");
        (task.in_vm.is_followed, task.in_vm.unseen_timeslices) = (true, 0);
        let root = out.tree.root_under(vm, &Arc::clone(&task.name));
        if task.stacks.host.root() != root {
            task.stacks.host.move_to(root, out.tree);
        }
        Opening { thread, guest: None, guest_thread: None, ..*opening }
    }

    /// The time since `exit` is part of the calls of task `id`. It shows as a call of the exit's handler.
    fn spend_in_host(&mut self, id: TaskId, exit: Exit, entry: &Opening, out: &mut Outputs<'_>) {
        let Some((_, mut scene, _)) = self.stage(id, out) else { return };
        let timer = &mut scene.timer;
        let is_shown = timer.follows_slices && timer.is_in_region();
        let slice = is_shown.then(|| timer.open_slice(exit.handler(), None, None, Boundary::Seen)).flatten();
        timer.pause(Pause::VmExit);
        exit.waits.iter().for_each(|wait| timer.was_away(wait));
        timer.advance(entry.stamp.time);
        slice.into_iter().for_each(|slice| timer.close_slice(slice, Boundary::Seen));
    }

    /// The flow of task `vcpu` is not followed, so that of its guest's running thread may be missing.
    pub fn lose_vcpu(&mut self, vcpu: TaskId, out: &mut Outputs<'_>) {
        let running = self.tasks.get_mut(&vcpu).and_then(|task| std::mem::take(&mut task.vcpu).running);
        running.into_iter().for_each(|thread| self.lose_guest_thread(thread, out));
    }

    /// For anything that needs the stack of `thread` between its runs.
    pub fn account_for_unseen_timeslices(&mut self, id: TaskId, out: &mut Outputs<'_>) {
        if let Some(task) = self.tasks.get(&id).filter(|task| task.in_vm.unseen_timeslices != 0) {
            self.lose_guest_thread(task.thread, out);
        }
    }

    fn lose_guest_thread(&mut self, thread: Thread, out: &mut Outputs<'_>) {
        let id = TaskId::new(thread, None);
        self.forget_stacks(id, LostFrames::All, out);
        if let Some(task) = self.tasks.get_mut(&id) {
            task.in_vm.is_followed = false;
        }
    }
}
