//! Holds a launched command until its libraries are mapped, since a breakpoint needs an address.

use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::privilege::link::{Link, Reply};
use crate::privilege::sys::{self, Resume, logged};
use crate::units::Tid;

/// How a stop at a system call is reported.
const SYSTEM_CALL: libc::c_int = libc::SIGTRAP | 0x80;
/// No dynamic linker is larger.
const LINKER_SIZE: u64 = 1 << 20;

/// Replies once `command` is attached, and again with whether it has stopped with its libraries mapped. Lets it go
/// when the link is closed.
pub(super) fn hold(command: Pid, link: &Link) {
    let options = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD;
    if let Err(errno) = logged(format_args!("ptrace SEIZE thread={command}"), ptrace::seize(command, options)) {
        return drop(link.send_reply(Err(errno.into())));
    }
    // If the worker has gone, the wait below ends at once.
    let _ = link.send_reply(Ok(Reply::default()));
    let _ = link.send_reply(Ok(Reply::number(Held(command).run_until_mapped().into())));
    link.wait();
    let _ = sys::resume(Tid(command.as_raw() as u32), Resume::Detach, 0);
}

/// A command that this thread traces with ptrace.
struct Held(Pid);

impl Held {
    /// Lets it run until the program and its libraries are mapped, and none has run. False if it ends before that.
    fn run_until_mapped(&self) -> bool {
        let tid = Tid(self.0.as_raw() as u32);
        let mut linker = None;
        // An exit is left for the supervisor to reap.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
        while !matches!(waitid(Id::Pid(self.0), flags), Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..))) {
            let Ok(status) = sys::wait_for(tid) else { return false };
            let signal = match (status >> 16, libc::WSTOPSIG(status)) {
                (libc::PTRACE_EVENT_EXEC, _) => {
                    linker = self.linker();
                    if linker.is_none() {
                        return true;
                    }
                    0
                }
                (0, SYSTEM_CALL) if linker.is_some_and(|linker| self.has_mapped_all(linker)) => return true,
                (0, signal) if signal != SYSTEM_CALL => signal,
                _ => 0,
            };
            let _ = sys::resume(tid, if linker.is_some() { Resume::SystemCall } else { Resume::Continue }, signal);
        }
        false
    }

    /// Where the dynamic linker is, if there is one.
    fn linker(&self) -> Option<u64> {
        let vector = std::fs::read(format!("/proc/{}/auxv", self.0)).ok()?;
        let words: Vec<u64> = match self.is_32_bit()? {
            true => vector.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word).into()).collect(),
            false => vector.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect(),
        };
        words.as_chunks().0.iter().find(|&&[kind, value]| kind == libc::AT_BASE && value != 0).map(|&[_, value]| value)
    }

    fn is_32_bit(&self) -> Option<bool> {
        const USER32_CS: u64 = 0x23;
        Some(self.register(libc::CS)? == USER32_CS)
    }

    /// The linker makes memory read-only once it has relocated that, which it does after it has mapped everything.
    fn has_mapped_all(&self, linker: u64) -> bool {
        let mprotect = if self.is_32_bit() == Some(true) { 125 } else { libc::SYS_mprotect as u64 };
        let is_in_linker = self.register(libc::RIP).is_some_and(|ip| ip.wrapping_sub(linker) < LINKER_SIZE);
        let call = self.register(libc::ORIG_RAX).zip(self.register(libc::RDX));
        !is_in_linker || call == Some((mprotect, libc::PROT_READ as u64))
    }

    fn register(&self, index: libc::c_int) -> Option<u64> {
        ptrace::read_user(self.0, std::ptr::without_provenance_mut(8 * index as usize)).ok().map(|value| value as u64)
    }
}
