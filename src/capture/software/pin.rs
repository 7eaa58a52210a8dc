//! Keeps a stepped thread on the stepper's CPU. Waking another CPU twice for every instruction
//! would be most of the cost, above all in a virtual machine.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::tracee::nix_pid;
use crate::privilege::{Request, ask_if_denied};
use crate::units::Tid;

/// The CPU to which the calling thread has been bound.
#[derive(Clone, Copy, Debug)]
pub struct Home(usize);

impl Home {
    /// Binds the calling thread to the CPU that it is on.
    pub fn settle() -> Option<Home> {
        let home = Home(sched_getcpu().ok()?);
        sched_setaffinity(nix_pid(Tid(0)), &home.alone()?).ok().map(|()| home)
    }

    fn alone(self) -> Option<CpuSet> {
        let mut set = CpuSet::new();
        set.set(self.0).ok().map(|()| set)
    }

    /// `None` if the thread may not run here.
    pub fn pin(self, tid: Tid) -> Option<Pin> {
        let own = sched_getaffinity(nix_pid(tid)).ok().filter(|own| own.is_set(self.0) == Ok(true))?;
        set_affinity(tid, &self.alone()?).ok().map(|()| Pin { tid, own })
    }
}

fn set_affinity(tid: Tid, set: &CpuSet) -> std::io::Result<()> {
    let cpus = || (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect();
    let attempt = sched_setaffinity(nix_pid(tid), set).map_err(Into::into);
    ask_if_denied(attempt, || Ok(Request::SetAffinity(tid, cpus())), |_| Ok(()))
}

/// Restores the thread's affinity when dropped. That must happen before each system call of the thread, which could
/// read its affinity or pass it on to a child.
#[derive(Debug)]
pub struct Pin {
    tid: Tid,
    own: CpuSet,
}

impl Drop for Pin {
    fn drop(&mut self) {
        // It fails only for a thread that is gone.
        let _ = set_affinity(self.tid, &self.own);
    }
}
