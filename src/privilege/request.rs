//! All that the worker can ask of the broker.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::sys::{AttrWords, RingSizes};
use crate::units::{Address, Cpu, FileOffset, Pid, Tid};

/// The reply is a descriptor, unless a variant says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// `perf_event_open`. The descriptor of its group's leader may come with it.
    OpenEvent {
        attr: AttrWords,
        thread: Option<Tid>,
        cpu: Option<Cpu>,
    },
    /// Allocates the rings of the event that comes with it, as locked memory of the broker. Gives a handle.
    MapRings(RingSizes),
    /// Gives the id of the new tracepoint.
    /// Gives the id of its tracepoint. Its samples carry the number `site`. Site 0 begins a new tracepoint, and any
    /// other joins the latest.
    DefineProbe {
        probe: Probe,
        site: u32,
    },
    /// Gives a link to a process that removes the probes' definitions once that link is closed.
    StartProbeRemover,
    OpenKernelFile(KernelFile),
    /// Gives a file of JSON with the text of each file in each directory.
    ReadKernelDirectories(KernelDirectories),
    /// Gives the value of the MSR IA32_VMX_MISC.
    ReadVmxMisc,
    /// Gives the bit of each [`Device`] that the process holds. It need not be the target: the diagnosis names
    /// whichever process keeps us from tracing.
    ListDevices(Pid),
    OpenInProc(Tid, ProcEntry),
    /// Gives a handle to the root directory and the rights of a thread, or else of the broker, and that directory.
    TakeRoot(Option<Tid>),
    /// Gives a link to a process that opens `path` beneath `root`, with its rights.
    OpenBeneath {
        root: Handle,
        path: OsString,
        lookup: Lookup,
    },
    Release(Handle),
    /// Gives a link to a process that holds the launched command from its exec until its libraries are mapped.
    HoldCommand,
    /// Sends it SIGTERM.
    TerminateCommand,
    /// For the single-stepper, which keeps a thread on its own CPU.
    SetAffinity(Tid, Vec<usize>),
    /// `path` is absolute, and is an input or lies beneath one.
    OpenInput {
        path: OsString,
        access: Access,
    },
    /// The paths are absolute, and name entries of the output's directory.
    ChangeOutput(OutputChange),
}

/// Names something that the broker keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Handle(pub(super) u64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Probe {
    /// In the file that comes with the request.
    User(FileOffset),
    Kernel(Address),
    /// On a system call that does next to nothing, to measure what a kprobe costs.
    Getppid,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum KernelFile {
    Kcore,
    /// This and `Modules` show addresses by the rights of whoever opens them.
    Kallsyms,
    Modules,
    Format(Tracepoint),
}

impl KernelFile {
    /// Relative to `/`, or for a format to tracefs.
    pub fn path(self) -> &'static str {
        match self {
            KernelFile::Kcore => "proc/kcore",
            KernelFile::Kallsyms => "proc/kallsyms",
            KernelFile::Modules => "proc/modules",
            KernelFile::Format(Tracepoint::ModuleLoad) => "events/module/module_load/format",
            KernelFile::Format(Tracepoint::ModuleFree) => "events/module/module_free/format",
            KernelFile::Format(Tracepoint::Waking) => "events/sched/sched_waking/format",
            KernelFile::Format(Tracepoint::Switch) => "events/sched/sched_switch/format",
            KernelFile::Format(Tracepoint::SignalDeliver) => "events/signal/signal_deliver/format",
        }
    }
}

/// The kernel's own tracepoints that `--kernel` listens to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tracepoint {
    ModuleLoad,
    ModuleFree,
    Waking,
    Switch,
    SignalDeliver,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum KernelDirectories {
    /// `/sys/module/NAME/sections`
    ModuleSections(String),
    /// `kvm/*/vcpu*` in debugfs.
    Vcpus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    KvmMachine,
    KvmVcpu,
    VirtualBox,
    Vmware,
    PerfEvent,
    /// A mapped AUX ring.
    TraceBuffer,
}

impl Device {
    pub fn bit(self) -> u64 {
        1 << self as u32
    }
}

/// An entry of `/proc/TID`. Each is opened for reading only.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProcEntry {
    Maps,
    Memory,
    Pagemap,
    Executable,
    /// The file that is mapped from one address to another.
    Mapping(Address, Address),
    /// The directory `fd`.
    Descriptors,
    Descriptor(u32),
    /// This and `WorkingDirectory` are opened with `O_PATH`.
    Root,
    WorkingDirectory,
}

impl ProcEntry {
    pub(super) fn path(self) -> PathBuf {
        match self {
            ProcEntry::Maps => "maps".into(),
            ProcEntry::Memory => "mem".into(),
            ProcEntry::Pagemap => "pagemap".into(),
            ProcEntry::Executable => "exe".into(),
            ProcEntry::Mapping(start, end) => format!("map_files/{:x}-{:x}", start.0, end.0).into(),
            ProcEntry::Descriptors => "fd".into(),
            ProcEntry::Descriptor(number) => format!("fd/{number}").into(),
            ProcEntry::Root => "root".into(),
            ProcEntry::WorkingDirectory => "cwd".into(),
        }
    }
}

/// Where a path comes from, which decides how far it is trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lookup {
    /// The process has named it, at any time.
    Named,
    /// A file has named it, which the process had mapped by the time that its root was taken.
    NamedByFile,
    /// A file has named it, which a descendant mapped that exited before it could be looked at.
    NamedByDescendant,
    /// The kernel has named it, so it has no symbolic link. The caller checks the file's build-id or inode.
    Mapped,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Access {
    Read,
    /// `O_PATH`, which serves for `fstat`.
    Stat,
    /// The same, without following a symbolic link at the end.
    StatLink,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum OutputChange {
    CreateFile(OsString),
    CreateDirectory(OsString),
    RemoveDirectory(OsString),
    Rename(OsString, OsString),
}
