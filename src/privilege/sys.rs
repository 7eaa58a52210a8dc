//! The system calls of the broker for which no safe wrapper exists, and the log of requests to the kernel.
#![allow(unsafe_code)]

use std::mem::{offset_of, transmute};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::unistd::{ForkResult, getppid};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr, perf_event_mmap_page};
use serde::{Deserialize, Serialize};

use crate::units::{Cpu, Pid, Tid};

pub const PAGE_SIZE: usize = 4096;

/// Logs a request to the kernel with its outcome, which it passes on.
pub fn logged<T, E: fmt::Display>(request: fmt::Arguments<'_>, outcome: Result<T, E>) -> Result<T, E> {
    match &outcome {
        Ok(_) => tracing::debug!("{request}: ok"),
        Err(error) => tracing::debug!("{request}: {error}"),
    }
    outcome
}

/// A path that leads to `file` in this process, even if the file has no name.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// A `perf_event_attr`, in a form that can be sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AttrWords([u64; size_of::<perf_event_attr>() / 8]);

impl From<perf_event_attr> for AttrWords {
    fn from(attr: perf_event_attr) -> AttrWords {
        // SAFETY: the structure is integers without padding, and its `Default` has zeroed the unions.
        AttrWords(unsafe { transmute::<perf_event_attr, [u64; _]>(attr) })
    }
}

impl From<AttrWords> for perf_event_attr {
    /// The kernel reads as far as `size` says, so the sender has no say in that.
    fn from(AttrWords(words): AttrWords) -> perf_event_attr {
        // SAFETY: the structure is integers, for which any bits are valid.
        let attr = unsafe { transmute::<[u64; _], perf_event_attr>(words) };
        perf_event_attr { size: size_of::<perf_event_attr>() as u32, ..attr }
    }
}

/// Without a `thread`, the event covers everything on `cpu`.
pub(super) fn perf_event_open(
    attr: AttrWords,
    thread: Option<Tid>,
    cpu: Option<Cpu>,
    leader: Option<BorrowedFd<'_>>,
) -> nix::Result<OwnedFd> {
    let number = |id: Option<u32>| id.map_or(Ok(-1), |id| i32::try_from(id).map_err(|_| Errno::EINVAL));
    let (thread, cpu) = (number(thread.map(|tid| tid.0))?, number(cpu.map(|cpu| cpu.0))?);
    let (mut attr, leader) = (attr.into(), leader.map_or(-1, |leader| leader.as_raw_fd()));
    // SAFETY: `attr` is valid for the `size` bytes that the kernel may read or write. The descriptor is new, so
    // nothing else owns it.
    unsafe {
        let fd = perf_event_open_sys::perf_event_open(&mut attr, thread, cpu, leader, abi::PERF_FLAG_FD_CLOEXEC.into());
        Errno::result(fd).map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

/// Maps the control page with the data ring, and the AUX ring. The first process to do so allocates them.
pub fn map_rings(
    event: BorrowedFd<'_>,
    sizes: RingSizes,
    options: &MmapOptions,
) -> io::Result<(MmapRaw, Option<MmapRaw>)> {
    let data = options.clone().len(PAGE_SIZE.saturating_add(sizes.data)).map_raw(&event)?;
    let Some(aux_size) = sizes.aux else { return Ok((data, None)) };
    let fields = [
        (offset_of!(perf_event_mmap_page, aux_offset), data.len()),
        (offset_of!(perf_event_mmap_page, aux_size), aux_size),
    ];
    for (offset, value) in fields {
        // SAFETY: the field is aligned and lies in the control page, which stays mapped for as long as `data`.
        unsafe { AtomicU64::from_ptr(data.as_mut_ptr().add(offset).cast()) }.store(value as u64, Ordering::Relaxed);
    }
    let mut options = options.clone();
    options.offset(data.len() as u64).len(aux_size);
    // A writable mapping tells the kernel not to overwrite what has yet to be read.
    let aux = if sizes.overwrites { options.map_raw_read_only(&event) } else { options.map_raw(&event) }?;
    Ok((data, Some(aux)))
}

/// Runs `work` in a new process, in which every descriptor is closed but the standard error and those in `kept`.
///
/// The caller must have only one thread, and `work` must use no descriptor that is closed.
pub(super) fn fork(kept: &[RawFd], work: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: the process has one thread, so no lock is held that the child could wait for.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        return Ok(Pid(child.as_raw() as u32));
    }
    // Unwinding would run the parent's destructors.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| -> io::Result<()> {
        let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
        let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for fd in open.into_iter().filter(|fd| *fd > libc::STDERR_FILENO && !kept.contains(fd)) {
            // SAFETY: the owner of the descriptor is never dropped or used in this process.
            unsafe { libc::close(fd) };
        }
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        nix::unistd::dup2_stdin(&null).and_then(|()| nix::unistd::dup2_stdout(&null))?;
        drop(null);
        work();
        Ok(())
    }));
    // SAFETY: it only ends the process, without running the parent's exit handlers.
    unsafe { libc::_exit(0) }
}

/// `pkill ptscope` reaches the broker too. It has to outlive the worker, so it passes on a request to end and ignores
/// the other signals. Nobody waits for its children.
pub(super) fn leave_signals_to(worker: Pid) -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGCHLD] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let worker = nix::unistd::Pid::from_raw(worker.0 as i32);
    for signal in [nix::sys::signal::SIGINT, nix::sys::signal::SIGTERM] {
        let pass_on = move || _ = (getppid() == worker).then(|| nix::sys::signal::kill(worker, signal));
        // SAFETY: the handler makes two system calls, both of which are async-signal-safe.
        unsafe { signal_hook::low_level::register(signal as i32, pass_on) }?;
    }
    Ok(())
}

/// Waits for the next state change of the child or tracee `tid`. Real-time signals make nix's `waitpid` fail, so this
/// gives the raw status.
pub fn wait_for(tid: Tid) -> nix::Result<libc::c_int> {
    let mut status = 0;
    // SAFETY: the kernel writes one int to `status`.
    Errno::result(unsafe { libc::waitpid(tid.0 as i32, &mut status, libc::__WALL) }).map(|_| status)
}

/// How a stopped tracee is to go on.
#[derive(Clone, Copy, Debug)]
pub enum Resume {
    Step,
    Continue,
    /// Run up to the next entry to or exit from a system call.
    SystemCall,
    /// Stay in a job-control stop until a signal ends it.
    Listen,
    Detach,
}

/// Resumes a tracee and delivers `signal`, which may be a real-time one, or zero for none.
pub fn resume(tid: Tid, how: Resume, signal: libc::c_int) -> nix::Result<()> {
    let request = match how {
        Resume::Step => libc::PTRACE_SINGLESTEP,
        Resume::Continue => libc::PTRACE_CONT,
        Resume::SystemCall => libc::PTRACE_SYSCALL,
        Resume::Listen => libc::PTRACE_LISTEN,
        Resume::Detach => libc::PTRACE_DETACH,
    };
    // SAFETY: these requests take a signal number and touch none of our memory.
    let outcome = Errno::result(unsafe { libc::ptrace(request, tid.0, 0_usize, signal as usize) }).map(drop);
    match how {
        Resume::Detach => logged(format_args!("ptrace DETACH thread={tid} signal={signal}"), outcome),
        Resume::Step | Resume::Continue | Resume::SystemCall | Resume::Listen => outcome,
    }
}

/// In bytes. Both sizes are powers of two, and a page or more.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RingSizes {
    pub data: usize,
    pub aux: Option<usize>,
    /// Whether the AUX ring is in overwrite mode.
    pub overwrites: bool,
}
