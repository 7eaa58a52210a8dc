//! The thread that single-steps the command.
//!
//! Attaching to a command that stays root takes root's capabilities, so the thread attaches before the worker gives
//! those up. A seccomp filter then keeps it from changing that command, which would be a way back to root.

use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use crossbeam::channel::{Sender, bounded};
use nix::sys::ptrace::{self, Options};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::tracee::nix_pid;
use crate::capture::supervise::Ending;
use crate::privilege::sys::logged;
use crate::privilege::{self};
use crate::stage;
use crate::units::{Pid, Tid};

type Job = Box<dyn FnOnce() -> Result<Ending> + Send>;

/// Only the thread that has attached can make ptrace requests. If this is dropped unused, the command is killed.
pub struct Tracer {
    job: Sender<Job>,
    thread: JoinHandle<Result<Ending>>,
}

impl Tracer {
    pub fn attach(command: Pid) -> Result<Tracer> {
        let (job, jobs) = bounded::<Job>(1);
        let (attached, has_attached) = bounded(1);
        let thread = stage::spawn("drain", move || {
            let _ = attached.send(seize(Tid(command.0)).and_then(|()| confine()));
            jobs.recv().map_or(Ok(Ending::Detached), |job| job())
        });
        has_attached.recv()?.map(|()| Tracer { job, thread })
    }

    pub fn run(self, job: impl FnOnce() -> Result<Ending> + Send + 'static) -> JoinHandle<Result<Ending>> {
        self.job.send(Box::new(job)).expect("the thread waits for its job");
        self.thread
    }
}

fn seize(tid: Tid) -> Result<()> {
    let follow = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    // Were we killed, a thread left stepping would die of SIGTRAP anyway.
    let seized = ptrace::seize(nix_pid(tid), follow | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_EXITKILL);
    logged(format_args!("ptrace SEIZE thread={tid}"), seized).map_err(|errno| {
        anyhow!("--software needs ptrace, which was refused ({errno}); check kernel.yama.ptrace_scope, any seccomp profile, and that ptscope is not itself being debugged")
    })
}

fn confine() -> Result<()> {
    if !privilege::is_privileged() {
        return Ok(());
    }
    privilege::give_up()?;
    forbid_changes().context("--software as root needs seccomp, which was refused; run it as an ordinary user")
}

/// From now on this thread may read and resume its tracees, and nothing else.
fn forbid_changes() -> Result<()> {
    /// `ptrace` as an x32 program calls it.
    const X32_PTRACE: i64 = 0x4000_0000 | 521;
    const ALLOWED: [libc::c_uint; 9] = [
        libc::PTRACE_PEEKDATA,
        libc::PTRACE_GETREGS,
        libc::PTRACE_GETSIGINFO,
        libc::PTRACE_GETEVENTMSG,
        libc::PTRACE_SINGLESTEP,
        libc::PTRACE_CONT,
        libc::PTRACE_LISTEN,
        libc::PTRACE_INTERRUPT,
        libc::PTRACE_DETACH,
    ];
    let is_not = |request: u32| SeccompCondition::new(0, SeccompCmpArgLen::Qword, SeccompCmpOp::Ne, request.into());
    let is_none_of_them = SeccompRule::new(ALLOWED.into_iter().map(is_not).collect::<Result<_, _>>()?)?;
    let refused = [(libc::SYS_ptrace, vec![is_none_of_them]), (X32_PTRACE, Vec::new())].into();
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(refused, SeccompAction::Allow, refusal, seccompiler::TargetArch::x86_64)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn a_confined_thread_reads_its_tracee_and_cannot_change_it() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let (tid, pid) = (Tid(child.id()), nix_pid(Tid(child.id())));
        let outcomes = std::thread::spawn(move || {
            seize(tid).unwrap();
            ptrace::interrupt(pid).unwrap();
            privilege::sys::wait_for(tid).unwrap();
            forbid_changes().unwrap();
            let registers = ptrace::getregs(pid).unwrap();
            let word = ptrace::read(pid, registers.rip as _).unwrap();
            [ptrace::setregs(pid, registers), ptrace::write(pid, registers.rip as _, word)]
        });
        assert_eq!(outcomes.join().unwrap(), [Err(Errno::EPERM); 2]);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
}
