//! Splits ptscope into a broker, which keeps the privilege, and a worker, which does everything else.
//!
//! The worker is the process that the user started. It forks the broker, gives up its own privilege, and from then on
//! asks the broker for descriptors. Without privilege there is no broker, and the worker answers its own requests.
//! Only `broker/`, `link.rs`, `request.rs`, `rights.rs`, `user.rs` and `sys.rs` run as root after the split.

mod broker;
mod files;
mod link;
mod request;
mod rights;
mod root;
pub mod sys;
mod user;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use broker::Broker;
pub use broker::{Grant, Target, field_of_status};
pub use files::{
    create_directory, create_file, devices_of, entries, is_dir, is_file, metadata, names_in, open_file, open_in_proc,
    read_kernel_directories, read_vmx_misc, remove_directory, rename, symlink_metadata,
};
pub use link::{Link, Reply};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
pub use request::{Device, Handle, KernelDirectories, KernelFile, Lookup, Probe, ProcEntry, Request, Tracepoint};
pub use rights::Rights;
pub use root::{Opened, Root};
pub use user::{User, give_up, give_up_user_zero, is_privileged};

use crate::units::Pid;

/// How long the worker waits for the broker to end. Removing probes can take seconds.
const PATIENCE: Duration = Duration::from_secs(10);

/// Privilege belongs to the process, so there is one of these.
static SERVER: OnceLock<Server> = OnceLock::new();

enum Server {
    Broker {
        pid: Pid,
        link: Link,
        /// Held from a request to its reply.
        turn: Mutex<()>,
    },
    Ourselves(Box<Mutex<Broker>>),
}

/// Forks the broker, if there is any privilege for it to keep. [`give_up`] must follow.
///
/// Must be called before the process has a second thread.
pub fn start_broker(grant: Grant) -> Result<()> {
    let server = if is_privileged() {
        if grant.target != Target::Nothing {
            // Where this is forbidden, processes of other users stay hidden and get no names.
            let _ = unhide_processes();
        }
        let (pid, link) = Broker::new(grant).spawn().context("cannot start the broker, the process that stays root")?;
        Server::Broker { pid, link, turn: Mutex::new(()) }
    } else {
        Server::Ourselves(Box::new(Mutex::new(Broker::new(grant))))
    };
    assert!(SERVER.set(server).is_ok(), "a command starts one broker");
    Ok(())
}

/// With `hidepid`, the worker could not even list the target's threads. It gets a `/proc` of its own instead.
fn unhide_processes() -> io::Result<()> {
    if memchr::memmem::find(&std::fs::read("/proc/self/mounts")?, b",hidepid=").is_some() {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("proc"), "/proc", Some("proc"), flags, None::<&str>)?;
    }
    Ok(())
}

/// `None` if the worker answers its own requests.
pub fn broker_pid() -> Option<Pid> {
    if let Server::Broker { pid, .. } = SERVER.get()? { Some(*pid) } else { None }
}

pub fn has_lost_broker() -> bool {
    matches!(SERVER.get(), Some(Server::Broker { link, .. }) if link.is_closed_within(Duration::ZERO))
}

/// Returns once the broker has cleaned up and exited. Every later request fails.
pub fn end_broker() {
    if let Some(Server::Broker { pid, link, .. }) = SERVER.get()
        && link.close_and_wait(PATIENCE)
    {
        // It has been reaped already if the single-stepper saw it die.
        let _ = sys::wait_for(crate::units::Tid(pid.0));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `file` is the descriptor that the request says it needs.
pub fn ask(request: &Request, file: Option<BorrowedFd<'_>>) -> io::Result<Reply> {
    match SERVER.get() {
        Some(Server::Broker { link, turn, .. }) => {
            let _turn = lock(turn);
            link.send(request, file.as_slice())?;
            link.receive_reply()
        }
        Some(Server::Ourselves(broker)) => lock(broker).serve(request, file),
        None => Err(io::Error::from_raw_os_error(libc::EPERM)),
    }
}

/// Makes `request` if our own attempt was refused for lack of rights. If the broker refuses too, our error stands.
pub fn ask_if_denied<T>(
    attempt: io::Result<T>,
    request: impl FnOnce() -> io::Result<Request>,
    answer: impl FnOnce(Reply) -> io::Result<T>,
) -> io::Result<T> {
    match attempt {
        Err(denial) if denial.kind() == io::ErrorKind::PermissionDenied && broker_pid().is_some() => {
            match ask(&request()?, None) {
                Ok(reply) => answer(reply),
                Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ECONNRESET)) => Err(denial),
                Err(error) => Err(error),
            }
        }
        outcome => outcome,
    }
}

/// Something that the broker keeps for us until this is dropped.
#[derive(Debug)]
pub struct Lease(Handle);

impl Lease {
    pub fn of(reply: &Reply) -> Lease {
        Lease(Handle(reply.number))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A broker that has gone keeps nothing.
        let _ = ask(&Request::Release(self.0), None);
    }
}
