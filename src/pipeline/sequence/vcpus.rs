//! Which of a guest's threads runs on each of its CPUs, by the guest's own switch records.
//!
//! A guest switches only while its vCPU's thread is on a ring. So only the present is kept here, and each change goes
//! into that ring's schedule.

use rustc_hash::FxHashMap;

use super::schedule::OpenGuestTimeslice;
use crate::stream::{Runner, Setup};
use crate::units::{Cpu, Thread};

#[derive(Debug)]
pub struct Vcpus {
    pub(super) by_runner: FxHashMap<Runner, Cpu>,
    pub(super) all: FxHashMap<Cpu, Vcpu>,
}

#[derive(Debug, Default)]
pub(super) struct Vcpu {
    /// The host's thread that has last come onto a ring to run it.
    pub(super) runner: Option<Thread>,
    pub(super) timeslice: OpenGuestTimeslice,
}

impl Vcpus {
    pub fn new(setup: &Setup) -> Vcpus {
        let all = setup.vcpus.iter().map(|&(_, cpu)| (cpu, Vcpu::default())).collect();
        Vcpus { by_runner: setup.vcpus.iter().copied().collect(), all }
    }

    /// What runs in the guest of `thread`, which comes onto a ring. `None` unless it runs a CPU that has side-band.
    pub fn enter(&mut self, thread: Thread) -> Option<OpenGuestTimeslice> {
        let of = |runner| self.by_runner.get(&runner);
        let vcpu = self.all.get_mut(of(Runner::Thread(thread.tid)).or_else(|| of(Runner::Process(thread.pid)))?)?;
        vcpu.runner = Some(thread);
        Some(vcpu.timeslice.clone())
    }

    pub(super) fn running(&self, cpu: Cpu) -> Option<Thread> {
        self.all.get(&cpu)?.timeslice.thread()
    }
}
