//! Defines uprobes and kprobes as tracepoints, and removes them.
//!
//! The `uprobe` PMU would do without tracefs, but its events cannot be inherited, and each has only one probe. A
//! tracepoint can have many, so that a thread needs only one event for each CPU.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;

use super::descriptors::raw_descriptors;
use super::open::mount_privately;
use crate::privilege::link::Link;
use crate::privilege::request::Probe;
use crate::privilege::sys::{logged, path_of};
use crate::privilege::user::give_up;
use crate::units::Pid;

/// The worker's pid follows.
const GROUP: &str = "ptscope_";
const UPROBES: &str = "uprobe_events";
const KPROBES: &str = "kprobe_events";

/// Dropping it removes the definitions.
pub(super) struct Tracefs {
    root: PathBuf,
    _mount: Option<OwnedFd>,
    worker: Pid,
    defined: usize,
}

/// The lists of uprobes and kprobes, open for removing those of one worker.
pub(super) struct Definitions {
    lists: Vec<File>,
    worker: Pid,
}

impl Tracefs {
    pub fn open(worker: Pid) -> io::Result<Tracefs> {
        let usual = Path::new("/sys/kernel/tracing");
        let mount = if usual.join("events").exists() { None } else { Some(mount_privately("tracefs")?) };
        Ok(Tracefs { root: mount.as_ref().map_or(usual.into(), path_of), _mount: mount, worker, defined: 0 })
    }

    /// Also returns the id of the tracepoint.
    pub fn open_format(&self, path: &str) -> io::Result<(File, u64)> {
        let path = self.root.join(path);
        Ok((File::open(&path)?, read_id(&path.with_file_name("id"))?))
    }

    /// See [`Request::DefineProbe`](crate::privilege::Request::DefineProbe). A uprobe goes into `file`.
    pub fn define(&mut self, probe: Probe, site: u32, file: Option<BorrowedFd<'_>>) -> io::Result<u64> {
        let (list, place) = match probe {
            Probe::User(offset) => (UPROBES, format!("{}:{offset}", path_of(file.ok_or(Errno::EBADF)?).display())),
            Probe::Kernel(address) => (KPROBES, address.to_string()),
            Probe::Getppid => (KPROBES, "__x64_sys_getppid".to_owned()),
        };
        self.defined += usize::from(site == 0);
        let name = format!("{GROUP}{}/probes{}", self.worker, self.defined);
        write(&self.open_list(list)?, &format!("p:{name} {place} site=\\{site}:u32"))?;
        read_id(&self.root.join("events").join(name).join("id"))
    }

    /// Truncating a list would remove everybody's probes.
    fn open_list(&self, list: &str) -> io::Result<File> {
        File::options().read(true).append(true).open(self.root.join(list))
    }

    /// This also removes what an earlier ptscope has left, if all of its processes were killed at once.
    pub fn definitions(&self) -> io::Result<Definitions> {
        let lists = match [UPROBES, KPROBES].map(|list| self.open_list(list)) {
            [Err(error), Err(_)] => return Err(error),
            lists => lists.into_iter().flatten().collect(),
        };
        let definitions = Definitions { lists, worker: self.worker };
        definitions.remove_those_of(|pid| !Path::new("/proc").join(pid).exists());
        Ok(definitions)
    }
}

impl Drop for Tracefs {
    fn drop(&mut self) {
        if self.defined != 0 {
            self.definitions().iter().for_each(Definitions::remove);
        }
    }
}

impl Definitions {
    pub fn descriptors(&self) -> Vec<RawFd> {
        raw_descriptors(&self.lists)
    }

    /// The work of a process that outlives a broker that is killed. The worker could not be trusted with the lists,
    /// since whoever can remove a probe can also define one.
    pub fn remove_once_closed(&self, link: &Link) {
        if give_up().is_ok() {
            link.wait();
            self.remove();
        }
    }

    /// A probe cannot be removed while it has events, and the kernel takes a while to close those of a killed worker.
    fn remove(&self) {
        const MAX_TRIES: usize = 160;
        for _ in 0..MAX_TRIES {
            if self.remove_those_of(|pid| pid == self.worker.to_string()) {
                break;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Returns whether they are all gone.
    fn remove_those_of(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let mut are_gone = true;
        for mut list in &self.lists {
            let mut lines = Vec::new();
            let _ = list.rewind().and_then(|()| io::copy(&mut list, &mut lines));
            let lines = String::from_utf8_lossy(&lines);
            for name in BTreeSet::from_iter(lines.lines().filter_map(|line| line.strip_prefix("p:")?.split(' ').next()))
            {
                if name.strip_prefix(GROUP).and_then(|rest| rest.split('/').next()).is_some_and(&is_wanted) {
                    are_gone &= write(list, &format!("-:{name}")).is_ok();
                }
            }
        }
        are_gone
    }
}

fn write(mut list: &File, line: &str) -> io::Result<()> {
    logged(format_args!("tracefs {line}"), list.write_all(format!("{line}\n").as_bytes()))
}

fn read_id(path: &Path) -> io::Result<u64> {
    fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
}
