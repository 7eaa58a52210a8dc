//! Which processes hold what.

use std::fmt;

use super::Host;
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

/// The processes that have certain files open.
#[derive(Debug, Default)]
pub(super) struct Census {
    /// In order of pid.
    pub found: Vec<(Process, &'static str)>,
    /// How many processes' descriptors could not be read.
    pub hidden: usize,
}

impl Host {
    /// The value after `label` in the `status` file of `task`, which is a number or `self`.
    pub fn status_field(&self, task: impl fmt::Display, label: &str) -> Option<String> {
        let status = self.read(format!("proc/{task}/status"))?;
        status.lines().find_map(|line| line.strip_prefix(label)).map(|value| value.trim().to_owned())
    }

    pub fn process_of(&self, tid: Tid) -> Option<Process> {
        let pid = Pid(self.status_field(tid, "Tgid:")?.parse().ok()?);
        Some(Process { pid, name: printable(self.read(format!("proc/{pid}/comm"))?.as_bytes()) })
    }

    /// The entries of a directory of `/proc` that are numbers.
    pub fn numbered_entries(&self, directory: &str) -> impl Iterator<Item = u32> + use<> {
        let entries = self.path("proc").join(directory).read_dir().into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
    }

    /// Every other process that has a descriptor for one of `files`.
    pub(super) fn census(&self, files: &[&'static str]) -> Census {
        let mut census = Census::default();
        for pid in self.numbered_entries("").filter(|&pid| pid != std::process::id()) {
            let Ok(descriptors) = self.path(format!("proc/{pid}/fd")).read_dir() else {
                census.hidden += 1;
                continue;
            };
            let mut targets = descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok());
            let file = targets.find_map(|target| files.iter().copied().find(|&file| target.as_os_str() == file));
            if let Some(file) = file
                && let Some(process) = self.process_of(Tid(pid))
            {
                census.found.push((process, file));
            }
        }
        census.found.sort_by_key(|(process, _)| process.pid);
        census
    }

    /// Whether `pid` has mapped an AUX ring: only that maps a perf event at an offset other than zero.
    pub(super) fn has_trace_buffer(&self, pid: Pid) -> bool {
        let is_aux = |line: &str| {
            line.ends_with("[perf_event]") && line.split(' ').nth(2).is_some_and(|offset| offset != "00000000")
        };
        self.read(format!("proc/{pid}/maps")).is_some_and(|maps| maps.lines().any(is_aux))
    }
}
