//! What the command line allows the worker to ask for, and the checks that hold it to that.

use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf, absolute};

use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::descriptors::raw_descriptors;
use super::open::open_path;
use crate::privilege::sys::{self, path_of};
use crate::units::{Cpu, Pid, Tid};

/// It is fixed before the worker has read anything.
#[derive(Debug, Default)]
pub struct Grant {
    pub target: Target,
    /// The launched command, which waits to exec.
    pub command: Option<Pid>,
    /// The type of Intel PT's events, if there are to be any.
    pub pmu: Option<u32>,
    /// Whether the target has so many threads that it must be traced by events on whole CPUs.
    pub by_cpu: bool,
    pub kernel: bool,
    /// Breakpoints, uprobes and, with `kernel`, kprobes.
    pub probes: bool,
    /// Whether the worker single-steps the target.
    pub is_stepped: bool,
    /// Files and directories to read.
    pub inputs: Vec<PathBuf>,
    /// Directories in which to make recordings and exports.
    pub outputs: Vec<PathBuf>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Nothing,
    /// These and their descendants.
    Processes(Vec<Pid>),
    /// Every process. It may be traced on these CPUs, or on all.
    Cpus(Option<Vec<Cpu>>),
}

pub(super) fn require(is_granted: bool) -> io::Result<()> {
    if is_granted { Ok(()) } else { Err(Errno::EPERM.into()) }
}

/// The value after `label` in the text of a `/proc/TID/status`. The kernel escapes the thread's name there.
pub fn field_of_status<'a>(status: &'a str, label: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(label)).map(str::trim)
}

/// A thread's directory in `/proc`, which stays that thread's even if its id is used again.
pub(super) struct Task {
    pub directory: File,
    status: String,
}

impl Task {
    pub fn open(thread: Tid) -> io::Result<Task> {
        let task = open_path(format!("/proc/{thread}")).and_then(Task::of);
        task.map_err(|error| if error.kind() == io::ErrorKind::NotFound { Errno::ESRCH.into() } else { error })
    }

    pub fn of(directory: File) -> io::Result<Task> {
        Ok(Task { status: read(&directory, "status")?, directory })
    }

    pub fn field(&self, label: &str) -> &str {
        field_of_status(&self.status, label).unwrap_or_default()
    }

    fn id(&self, label: &str) -> u32 {
        self.field(label).parse().unwrap_or(0)
    }

    /// In ticks since the boot.
    fn start_time(&self) -> Option<u64> {
        read(&self.directory, "stat").ok()?.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
    }
}

fn read(directory: &File, name: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path_of(directory).join(name))?).into_owned())
}

pub(super) struct Guard {
    pub grant: Grant,
    pub worker: Pid,
    /// The processes of the target and the command.
    named: Vec<(Pid, Task)>,
    /// Opened while `/dev/stdin` and its like still mean what they do in the worker.
    inputs: Vec<(PathBuf, Result<File, Errno>)>,
    /// The ids of the kernel's tracepoints whose formats the worker has read.
    pub tracepoint_ids: Vec<u64>,
    /// The ids of the probes that have been defined for the worker.
    pub probe_ids: Vec<u64>,
}

impl Guard {
    pub fn new(grant: Grant) -> Guard {
        let pids = if let Target::Processes(pids) = &grant.target { &pids[..] } else { &[] };
        let named = pids.iter().chain(&grant.command).filter_map(|&pid| Some((pid, Task::open(Tid(pid.0)).ok()?)));
        let open = |path: PathBuf| {
            let file = open_path(&path).map_err(|error| Errno::try_from(error).unwrap_or(Errno::EINVAL));
            (path, file)
        };
        let inputs = grant.inputs.iter().chain(&grant.outputs).flat_map(absolute).map(open).collect();
        let (worker, named) = (Pid(std::process::id()), named.collect());
        Guard { grant, worker, named, inputs, tracepoint_ids: Vec::new(), probe_ids: Vec::new() }
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let inputs = self.inputs.iter().filter_map(|(_, file)| file.as_ref().ok());
        raw_descriptors(self.named.iter().map(|(_, task)| &task.directory).chain(inputs))
    }

    pub fn is_whole_machine(&self) -> bool {
        matches!(self.grant.target, Target::Cpus(_))
    }

    fn is_named(&self, pid: Pid) -> bool {
        let still_exists = |task: &Task| path_of(&task.directory).join("stat").exists();
        self.named.iter().any(|(named, task)| *named == pid && still_exists(task))
    }

    /// Fails unless `thread` is the target's or the worker's own.
    pub fn admit(&self, thread: Tid) -> io::Result<Task> {
        let task = Task::open(thread)?;
        let is_own = task.id("Tgid:") == self.worker.0;
        require(is_own || self.is_whole_machine() || self.descends(&task) || self.is_traced_orphan(thread, &task))?;
        Ok(task)
    }

    pub fn admit_command(&self, command: Option<Pid>) -> io::Result<nix::unistd::Pid> {
        let command = command.filter(|&command| self.is_named(command)).ok_or(Errno::EPERM)?;
        Ok(nix::unistd::Pid::from_raw(command.0 as i32))
    }

    fn descends(&self, task: &Task) -> bool {
        let parent = |&pid: &u32| Some(Task::open(Tid(pid)).ok()?.id("PPid:"));
        let ancestors = std::iter::successors(Some(task.id("PPid:")), parent);
        [task.id("Tgid:")].into_iter().chain(ancestors).any(|pid| self.is_named(Pid(pid)))
    }

    /// A daemon has lost its ancestors, but not the tracing that it has inherited from them.
    fn is_traced_orphan(&self, thread: Tid, task: &Task) -> bool {
        let start_of = |pid: Pid| Task::open(Tid(pid.0)).ok()?.start_time();
        if self.grant.is_stepped {
            return Task::open(Tid(task.id("TracerPid:"))).is_ok_and(|tracer| tracer.id("Tgid:") == self.worker.0);
        }
        // A thread can have only one PT event for each CPU. A process that is older than us cannot have inherited ours.
        let has_event = |pmu: u32| {
            let mut attr = perf_event_attr { type_: pmu, ..Default::default() };
            attr.set_disabled(1);
            attr.set_exclude_kernel(1);
            sys::perf_event_open(attr.into(), Some(thread), None, None).err() == Some(Errno::EBUSY)
        };
        let is_newer = task.start_time().zip(start_of(self.worker)).is_some_and(|(theirs, ours)| theirs >= ours);
        is_newer && self.grant.pmu.is_some_and(has_event)
    }

    pub fn admit_event(&self, attr: &perf_event_attr, thread: Option<Tid>, cpu: Option<Cpu>) -> io::Result<()> {
        /// The instruction pointer, the thread, the time, the CPU and the event's id.
        const PLAIN_SAMPLE: u32 = abi::PERF_SAMPLE_IP
            | abi::PERF_SAMPLE_TID
            | abi::PERF_SAMPLE_TIME
            | abi::PERF_SAMPLE_CPU
            | abi::PERF_SAMPLE_IDENTIFIER;
        let Grant { ref target, pmu, kernel, probes, .. } = self.grant;
        let may_see = attr.exclude_kernel() != 0 || kernel;
        let is_of_target = thread.is_some() || self.is_whole_machine() || self.grant.by_cpu;
        let is_software = |config: u32| attr.type_ == abi::PERF_TYPE_SOFTWARE && attr.config == u64::from(config);
        let is_among = |ids: &[u64]| attr.type_ == abi::PERF_TYPE_TRACEPOINT && ids.contains(&attr.config);
        let samples_only = |fields: u32| attr.sample_type & !u64::from(fields) == 0;
        let is_granted = if Some(attr.type_) == pmu {
            let is_on_target = !matches!(target, Target::Cpus(Some(cpus)) if thread.is_none() && cpu.is_none_or(|cpu| !cpus.contains(&cpu)));
            may_see && is_of_target && is_on_target && samples_only(PLAIN_SAMPLE)
        } else if is_software(abi::PERF_COUNT_SW_DUMMY) {
            may_see && (is_of_target || kernel)
        } else if is_software(abi::PERF_COUNT_SW_CPU_MIGRATIONS) {
            // This event cannot exclude the kernel, so a sample with an address would give a kernel address away.
            probes && thread.is_some() && samples_only(abi::PERF_SAMPLE_READ | abi::PERF_SAMPLE_TID)
        } else if attr.type_ == abi::PERF_TYPE_BREAKPOINT || is_among(&self.probe_ids) {
            probes && may_see && is_of_target
        } else {
            is_among(&self.tracepoint_ids)
        };
        // `sigtrap` would have the kernel send signals for the worker.
        require(is_granted && attr.sigtrap() == 0)?;
        thread.map_or(Ok(()), |thread| self.admit(thread).map(drop))
    }

    /// The input that `path` lies in, and the rest of the path.
    pub fn admit_input<'a>(&self, path: &'a Path) -> io::Result<(&File, &'a Path)> {
        let holders = self.inputs.iter().filter_map(|(input, file)| Some((file, path.strip_prefix(input).ok()?)));
        let (file, rest) = holders.min_by_key(|(_, rest)| rest.as_os_str().len()).ok_or(Errno::EPERM)?;
        Ok((file.as_ref().map_err(|&errno| errno)?, rest))
    }

    pub fn admit_output(&self, path: &Path) -> io::Result<()> {
        let mut directories = self.grant.outputs.iter().flat_map(absolute);
        require(path.file_name().is_some() && directories.any(|directory| path.parent() == Some(&directory)))
    }
}
