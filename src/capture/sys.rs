//! The system calls and instructions for which no safe wrapper exists.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use crate::privilege::sys::logged;
use crate::privilege::{self, Request};
use crate::units::{Address, Cpu, Nanos, Pid, Tid, Tsc};

/// As [`logged`], for a request that is made many times a second: its successes show only at the finest level.
fn logged_quietly(request: fmt::Arguments<'_>, outcome: nix::Result<()>) -> nix::Result<()> {
    if outcome.is_err() {
        return logged(request, outcome);
    }
    tracing::trace!("{request}: ok");
    outcome
}

/// An open perf event.
#[derive(Debug)]
pub struct PerfEvent {
    fd: OwnedFd,
    /// As given to `perf_event_open`, for the log.
    thread: libc::pid_t,
    cpu: libc::c_int,
}

impl PerfEvent {
    /// Without a `thread`, the event covers everything on `cpu`.
    pub fn open(attr: &perf_event_attr, thread: Option<Tid>, cpu: Option<Cpu>) -> nix::Result<PerfEvent> {
        PerfEvent::open_in_group(attr, thread, cpu, None)
    }

    pub fn open_in_group(
        attr: &perf_event_attr,
        thread: Option<Tid>,
        cpu: Option<Cpu>,
        leader: Option<&PerfEvent>,
    ) -> nix::Result<PerfEvent> {
        let request = Request::OpenEvent { attr: completed(attr).into(), thread, cpu };
        let outcome = privilege::ask(&request, leader.map(AsFd::as_fd)).and_then(|reply| reply.into_file());
        let outcome = outcome.map(OwnedFd::from).map_err(errno_of);
        let thread = thread.map_or(-1, |tid| tid.0 as i32);
        let cpu = cpu.map_or(-1, |cpu| cpu.0 as i32);
        let perf_event_attr { type_, config, .. } = attr;
        let request = format_args!("perf_event_open type={type_} config={config:#x} thread={thread} cpu={cpu}");
        match &outcome {
            Ok(fd) => tracing::debug!("{request}: fd={}", fd.as_raw_fd()),
            Err(errno) => tracing::debug!("{request}: {errno}"),
        }
        outcome.map(|fd| PerfEvent { fd, thread, cpu })
    }

    pub fn try_clone(&self) -> std::io::Result<PerfEvent> {
        Ok(PerfEvent { fd: self.fd.try_clone()?, ..*self })
    }

    /// What its samples carry, and those of the events that are inherited from it.
    pub fn id(&self) -> nix::Result<u64> {
        let mut id: u64 = 0;
        // SAFETY: this request writes one u64, which outlives the call.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::ID as _, &raw mut id) };
        Errno::result(status).map(|_| id)
    }

    /// Moves a breakpoint, and those that are inherited from it.
    pub fn modify(&self, attr: &perf_event_attr) -> nix::Result<()> {
        let mut attr = completed(attr);
        // SAFETY: `attr` is valid for the `size` bytes that the kernel may read or write.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::MODIFY_ATTRIBUTES as _, &raw mut attr) };
        logged(format_args!("ioctl MODIFY_ATTRIBUTES {self}"), Errno::result(status).map(drop))
    }

    /// Whether its thread has gone, with all that have inherited it. Polling a live event takes a wake-up of its rings.
    pub fn has_hung_up(&self) -> bool {
        let mut fds = [PollFd::new(self.as_fd(), PollFlags::empty())];
        poll(&mut fds, PollTimeout::ZERO) == Ok(1)
    }

    /// Reaches inherited events too, as `disable` does.
    pub fn enable(&self) -> nix::Result<()> {
        logged(format_args!("ioctl ENABLE {self}"), self.ioctl(abi::ENABLE, 0))
    }

    /// `enable`, for the calls that may follow every read of a ring.
    pub fn enable_again(&self) -> nix::Result<()> {
        logged_quietly(format_args!("ioctl ENABLE {self}"), self.ioctl(abi::ENABLE, 0))
    }

    pub fn disable(&self) -> nix::Result<()> {
        logged(format_args!("ioctl DISABLE {self}"), self.ioctl(abi::DISABLE, 0))
    }

    /// Sends this event's output to the rings of `owner`.
    pub fn share_rings(&self, owner: &PerfEvent) -> nix::Result<()> {
        let owner = owner.fd.as_raw_fd();
        logged(format_args!("ioctl SET_OUTPUT {self} to fd={owner}"), self.ioctl(abi::SET_OUTPUT, owner))
    }

    /// Limits the trace to the ranges of `filters`, in the kernel's notation.
    pub fn set_filter(&self, filters: &CStr) -> nix::Result<()> {
        // SAFETY: this request reads one string, which outlives the call.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::SET_FILTER as _, filters.as_ptr()) };
        logged(format_args!("ioctl SET_FILTER {self} {filters:?}"), Errno::result(status).map(drop))
    }

    /// Publishes what the trace unit has written. Setting the period stops and restarts the event
    /// in one call on its own CPU, so, unlike disabling and enabling, it loses no instruction.
    pub fn flush(&self) -> nix::Result<()> {
        let period: u64 = 1;
        // SAFETY: this request reads one u64, which outlives the call.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::PERIOD as _, &raw const period) };
        logged_quietly(format_args!("ioctl PERIOD {self}"), Errno::result(status).map(drop))
    }

    /// For how long the event and those inherited from it have been on, with their threads on their CPU.
    pub fn time_running(&self) -> nix::Result<Nanos> {
        // The event's count comes first.
        let mut words = [[0; 8]; 2];
        logged_quietly(format_args!("read {self}"), nix::unistd::read(&self.fd, words.as_flattened_mut()).map(drop))?;
        Ok(Nanos(u64::from_ne_bytes(words[1])))
    }

    fn ioctl(&self, request: abi::perf_event_ioctls, argument: libc::c_int) -> nix::Result<()> {
        // SAFETY: the requests made through here take an integer and touch none of our memory.
        Errno::result(unsafe { libc::ioctl(self.fd.as_raw_fd(), request as _, libc::c_long::from(argument)) }).map(drop)
    }
}

/// The kernel reads no further than `size`, and takes zero to mean its oldest layout.
fn completed(attr: &perf_event_attr) -> perf_event_attr {
    let size = size_of::<perf_event_attr>() as u32;
    perf_event_attr { size, read_format: abi::PERF_FORMAT_TOTAL_TIME_RUNNING.into(), ..*attr }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl fmt::Display for PerfEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fd={} thread={} cpu={}", self.fd.as_raw_fd(), self.thread, self.cpu)
    }
}

pub fn errno_of(error: std::io::Error) -> Errno {
    Errno::try_from(error).unwrap_or(Errno::EINVAL)
}

/// The calling thread.
pub fn this_thread() -> Tid {
    Tid(nix::unistd::gettid().as_raw() as u32)
}

pub fn read_tsc() -> Tsc {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    Tsc::order(Tsc::new(unsafe { std::arch::x86_64::_rdtsc() }))
}

/// Where `name` leads in our own libraries. For an IFUNC, that is the implementation for this processor.
pub fn own_symbol(name: &std::ffi::CStr) -> Option<Address> {
    // SAFETY: `name` ends with a zero, and the address is only compared, never called or read.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    (!address.is_null()).then_some(Address(address as u64))
}

/// A descriptor of our own for the number that the user has given.
pub fn duplicate_descriptor(number: i32) -> nix::Result<OwnedFd> {
    /// Above the numbers that a shell gives out, so that it cannot be taken for another that the user names.
    const LOWEST: libc::c_int = 64;
    // SAFETY: the call touches no memory, and fails if `number` is not open. The new descriptor has no other owner.
    unsafe { Errno::result(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, LOWEST)).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Whether we were started by something like `nohup`.
pub fn is_hangup_ignored() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn ignore_hangup() {
    // SAFETY: no handler is installed, so no code of ours runs in a signal's context.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}

/// The next state change of `child`, or else of any child or tracee. Real-time signals make nix's `waitpid` fail, so
/// this is the raw status.
pub fn wait(child: Option<Pid>, block: bool) -> nix::Result<Option<(Tid, libc::c_int)>> {
    let flags = libc::__WALL | if block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    // SAFETY: the kernel writes one int to `status`.
    let tid = Errno::result(unsafe { libc::waitpid(child.map_or(-1, |pid| pid.0 as i32), &mut status, flags) })?;
    Ok((tid != 0).then_some((Tid(tid as u32), status)))
}
