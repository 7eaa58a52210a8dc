//! What is known of a vCPU between the runs of its guest, and which of KVM's functions handles each VM exit.

use super::tally::{Run, Runs};
use super::wait::Wait;
use crate::code::kernel_names::{Vector, is_exit_dispatcher, is_exit_fast_path, is_exit_handler, vector_of};
use crate::code::{Catalog, FunctionId};
use crate::units::{Pid, Thread};

/// An exit keeps no more of its vCPU's waits.
const MAX_WAITS: usize = 1024;

/// What a host's thread knows of the guest that it runs.
#[derive(Debug, Default)]
pub struct Vcpu {
    /// `None` unless its flow has been followed up to now.
    pub running: Option<Thread>,
    pub exit: Option<Exit>,
}

/// From a VM exit until the next entry.
#[derive(Debug)]
pub struct Exit {
    handler: (Clue, FunctionId),
    /// The times for which the vCPU's thread was off the host's CPUs.
    pub waits: Vec<Wait>,
}

impl Exit {
    pub fn handler(&self) -> FunctionId {
        self.handler.1
    }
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
    /// `run` is one of the host's own.
    pub fn follow_exit(&mut self, runs: &Runs, run: &Run, catalog: &mut Catalog) {
        if self.running.is_none() {
            return;
        }
        let handler = (Clue::Arrival, run.opening.at.function);
        let exit = self.exit.get_or_insert_with(|| Exit { handler, waits: Vec::new() });
        for moment in runs.moments[run.moments.clone()].iter().filter(|moment| moment.how.is_call()) {
            // A call site may lie between the two.
            let contexts =
                std::iter::successors(Some(moment.context), |&context| Some(runs.contexts[context as usize].parent));
            let mut functions = contexts.take(3).filter_map(|context| runs.contexts[context as usize].edge.function());
            let Some((callee, caller)) = functions.next().zip(functions.next()) else { continue };
            let is_dispatched = is_exit_dispatcher(&catalog.function(caller).name.text);
            let clue = match &*catalog.function(callee).name.text {
                name if is_exit_dispatcher(name) => Clue::Dispatcher,
                name if is_dispatched && is_exit_handler(name) => Clue::Dispatched,
                name if vector_of(name) == Some(Vector::Interrupt) || is_exit_fast_path(name) => Clue::Undispatched,
                _ => continue,
            };
            if clue > exit.handler.0 {
                exit.handler = (clue, callee);
            }
        }
    }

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
    /// Whether its stack is as it left it in its last timeslice that was seen.
    pub is_followed: bool,
    /// How often the guest has switched to it since its last run.
    pub unseen_timeslices: u32,
}
