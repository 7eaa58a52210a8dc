//! Which processes hold what.

use std::fmt;

use super::Host;
use crate::privilege::{self, Device};
use crate::stream::printable;
use crate::units::{Pid, Tid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    /// Safe to print.
    pub name: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

/// The processes that hold any [`Device`].
#[derive(Debug, Default)]
pub(super) struct Census {
    /// In order of pid, each with the bits of its devices.
    found: Vec<(Process, u64)>,
    /// How many processes' descriptors could not be read.
    pub hidden: usize,
}

impl Census {
    pub fn holders_of(&self, device: Device) -> impl Iterator<Item = &Process> {
        self.found.iter().filter(move |(_, bits)| bits & device.bit() != 0).map(|(process, _)| process)
    }
}

impl Host {
    /// The value after `label` in the `status` file of `task`, which is a number or `self`.
    pub fn status_field(&self, task: impl fmt::Display, label: &str) -> Option<String> {
        let status = self.read(format!("proc/{task}/status"))?;
        privilege::field_of_status(&status, label).map(str::to_owned)
    }

    pub fn pid_of(&self, tid: Tid) -> Option<Pid> {
        self.status_field(tid, "Tgid:")?.parse().ok().map(Pid)
    }

    pub fn process_of(&self, tid: Tid) -> Option<Process> {
        let pid = self.pid_of(tid)?;
        Some(Process { pid, name: printable(self.read(format!("proc/{pid}/comm"))?.as_bytes()) })
    }

    /// The entries of a directory of `/proc` that are numbers.
    pub fn numbered_entries(&self, directory: &str) -> impl Iterator<Item = u32> + use<> {
        let entries = self.path("proc").join(directory).read_dir().into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
    }

    /// The bit of each [`Device`] that `pid` holds. `None` if its descriptors cannot be read.
    pub(super) fn devices_of(&self, pid: Pid) -> Option<u64> {
        privilege::devices_of(pid, &self.path(format!("proc/{pid}"))).ok()
    }

    /// It leaves out this process.
    pub(super) fn census(&self) -> Census {
        let mut census = Census::default();
        for pid in self.numbered_entries("").filter(|&pid| pid != std::process::id()) {
            match self.devices_of(Pid(pid)) {
                None => census.hidden += 1,
                Some(0) => {}
                Some(bits) => census.found.extend(self.process_of(Tid(pid)).map(|process| (process, bits))),
            }
        }
        census.found.sort_by_key(|(process, _)| process.pid);
        census
    }
}
