//! The broker: the one process that stays root. It checks each request against its grant, and hands over descriptors.
//!
//! It has one thread. Whatever has to wait for a traced process is left to a child, which answers the worker itself.

mod descriptors;
mod grant;
mod hold;
mod open;
mod task_root;
#[cfg(test)]
mod tests;
mod tracefs;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

pub use grant::{Grant, Target, field_of_status};
use grant::{Guard, Task, require};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
pub(super) use open::{
    create_directory, devices, locate_beneath, open_directory, open_entry, open_located, open_path, read_vmx_misc,
};
use task_root::TaskRoot;
use tracefs::Tracefs;

use super::link::{Link, Reply};
use super::request::{Handle, KernelDirectories, KernelFile, Probe, ProcEntry, Request};
use super::sys;
use crate::units::{Pid, Tid};

pub(super) struct Broker {
    guard: Guard,
    /// False if it runs within the worker, for lack of any privilege.
    is_own_process: bool,
    last_handle: u64,
    /// The kernel charges locked memory to whoever maps a ring first, and refunds whoever unmaps it last. So both must
    /// be the broker, which never reads them.
    rings: BTreeMap<Handle, (MmapRaw, Option<MmapRaw>)>,
    roots: BTreeMap<Handle, TaskRoot>,
    debugfs: Option<OwnedFd>,
    tracefs: Option<Tracefs>,
}

impl Broker {
    /// The calling process is the worker.
    pub fn new(grant: Grant) -> Broker {
        let (rings, roots) = (BTreeMap::new(), BTreeMap::new());
        Broker {
            guard: Guard::new(grant),
            is_own_process: false,
            last_handle: 0,
            rings,
            roots,
            debugfs: None,
            tracefs: None,
        }
    }

    /// The new process serves until the worker closes the link or dies.
    pub fn spawn(mut self) -> io::Result<(Pid, Link)> {
        Link::to_new_process(&self.guard.descriptors(), move |link| {
            self.is_own_process = true;
            // In a session of its own, it is left to clean up when the worker's process group is killed.
            let _ = nix::unistd::setsid();
            let _ = nix::sys::prctl::set_name(c"ptscope-broker");
            let _ = sys::leave_signals_to(self.guard.worker);
            loop {
                let outcome = match link.receive() {
                    Ok((request, files)) => self.serve(&request, files.first().map(AsFd::as_fd)),
                    Err(error) if error.raw_os_error() == Some(libc::ECONNRESET) => break,
                    Err(error) => Err(error),
                };
                if link.send_reply(outcome).is_err() {
                    break;
                }
            }
            // The worker waits for the link to close, and expects the probes to be gone by then.
            drop(self);
        })
    }

    pub fn serve(&mut self, request: &Request, file: Option<BorrowedFd<'_>>) -> io::Result<Reply> {
        let Grant { kernel, probes, command, is_stepped, .. } = self.guard.grant;
        let is_tracing = self.guard.grant.target != Target::Nothing;
        match *request {
            Request::OpenEvent { attr, thread, cpu } => {
                self.guard.admit_event(&attr.into(), thread, cpu)?;
                Ok(Reply::file(sys::perf_event_open(attr, thread, cpu, file)?))
            }
            Request::MapRings(sizes) => {
                let event = file.ok_or(Errno::EBADF)?;
                require(is_tracing && sys::path_of(event).read_link()? == Path::new(open::PERF_EVENT))?;
                let (handle, rings) = (self.new_handle(), sys::map_rings(event, sizes, &MmapOptions::new())?);
                self.rings.insert(handle, rings);
                Ok(Reply::number(handle.0))
            }
            Request::DefineProbe { probe, site } => {
                require(probes && (kernel || matches!(probe, Probe::User(_))))?;
                let id = self.tracefs()?.define(probe, site, file)?;
                self.guard.probe_ids.push(id);
                Ok(Reply::number(id))
            }
            Request::StartProbeRemover => {
                require(probes)?;
                let definitions = self.tracefs()?.definitions()?;
                self.delegate(&definitions.descriptors(), move |link| definitions.remove_once_closed(&link))
            }
            Request::OpenKernelFile(format @ KernelFile::Format(_)) => {
                require(kernel)?;
                let (file, id) = self.tracefs()?.open_format(format.path())?;
                self.guard.tracepoint_ids.push(id);
                Ok(Reply::file(file))
            }
            Request::OpenKernelFile(which) => {
                require(kernel)?;
                Ok(Reply::file(File::open(Path::new("/").join(which.path()))?))
            }
            Request::ReadKernelDirectories(KernelDirectories::ModuleSections(ref name)) => {
                require(kernel && Path::new(name).file_name() == Some(name.as_ref()))?;
                open::read_directories([Path::new("/sys/module").join(name).join("sections")]).map(Reply::file)
            }
            Request::ReadKernelDirectories(KernelDirectories::Vcpus) => {
                require(kernel)?;
                let debugfs = self.debugfs.take().map_or_else(|| open::mount_privately("debugfs"), Ok)?;
                open::read_directories(open::vcpu_directories(&sys::path_of(self.debugfs.insert(debugfs))))
                    .map(Reply::file)
            }
            Request::ReadVmxMisc => {
                require(is_tracing)?;
                read_vmx_misc(Path::new("/dev/cpu/0/msr")).map(Reply::number)
            }
            Request::ListDevices(pid) => {
                require(is_tracing)?;
                devices(format!("/proc/{pid}").as_ref()).map(Reply::number)
            }
            // Any process can load a module that the target then runs, by a path that is relative to this.
            Request::OpenInProc(thread, entry @ ProcEntry::WorkingDirectory) if kernel => {
                open_entry(&Task::open(thread)?.directory, entry).map(Reply::file)
            }
            Request::OpenInProc(thread, entry) => {
                open_entry(&self.guard.admit(thread)?.directory, entry).map(Reply::file)
            }
            Request::TakeRoot(thread) => {
                let task = match thread {
                    Some(thread) => self.guard.admit(thread)?,
                    None if kernel || self.guard.is_whole_machine() => Task::open(Tid(std::process::id()))?,
                    None => return Err(Errno::EPERM.into()),
                };
                let (handle, root) = (self.new_handle(), TaskRoot::of(task)?);
                let files = vec![root.directory.try_clone()?.into()];
                self.roots.insert(handle, root);
                Ok(Reply { number: handle.0, files })
            }
            Request::OpenBeneath { root, ref path, lookup } => {
                self.roots.get_mut(&root).ok_or(Errno::EBADF)?.start_opener(path.as_ref(), lookup).map(Reply::file)
            }
            Request::Release(handle) => {
                self.rings.remove(&handle);
                self.roots.remove(&handle);
                Ok(Reply::default())
            }
            Request::HoldCommand => {
                let command = self.guard.admit_command(command.filter(|_| probes))?;
                self.delegate(&[], move |link| hold::hold(command, &link))
            }
            Request::TerminateCommand => {
                kill(self.guard.admit_command(command)?, Signal::SIGTERM)?;
                Ok(Reply::default())
            }
            Request::SetAffinity(thread, ref cpus) => {
                require(is_stepped)?;
                self.guard.admit(thread)?;
                let mut set = CpuSet::new();
                cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
                sched_setaffinity(nix::unistd::Pid::from_raw(thread.0 as i32), &set)?;
                Ok(Reply::default())
            }
            Request::OpenInput { ref path, access } => {
                let (input, rest) = self.guard.admit_input(path.as_ref())?;
                open::open_input(input, rest, access).map(Reply::file)
            }
            Request::ChangeOutput(ref change) => open::change_output(change, |path| self.guard.admit_output(path)),
        }
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        Handle(self.last_handle)
    }

    fn tracefs(&mut self) -> io::Result<&mut Tracefs> {
        let tracefs = self.tracefs.take().map_or_else(|| Tracefs::open(self.guard.worker), Ok)?;
        Ok(self.tracefs.insert(tracefs))
    }

    /// Runs `work`, which uses the descriptors in `kept`, beside the broker. The reply is the link to it.
    fn delegate(&self, kept: &[RawFd], work: impl FnOnce(Link) + Send + 'static) -> io::Result<Reply> {
        if self.is_own_process {
            return Ok(Reply::file(Link::to_new_process(kept, work)?.1));
        }
        let (ours, theirs) = Link::pair()?;
        std::thread::Builder::new().spawn(move || work(theirs))?;
        Ok(Reply::file(ours))
    }
}
