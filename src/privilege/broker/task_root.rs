//! A traced task's root directory, and the rights with which paths beneath it are opened.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::statfs::{FUSE_SUPER_MAGIC, fstatfs};
use rustix::thread::CapabilitySet;

use super::descriptors::raw_descriptors;
use super::grant::Task;
use super::open::{in_memory, locate_beneath, open_entry, open_located};
use crate::privilege::link::{Link, Reply};
use crate::privilege::request::{Lookup, ProcEntry};
use crate::privilege::rights::Rights;
use crate::privilege::sys::path_of;
use crate::privilege::user::User;

/// A thread's root directory and rights, as they were last seen.
pub(super) struct TaskRoot {
    pub(super) task: File,
    pub directory: File,
    pub(super) rights: Rights,
}

impl TaskRoot {
    pub fn of(task: Task) -> io::Result<TaskRoot> {
        let ids =
            |label: &str| task.field(label).split_whitespace().filter_map(|id| id.parse().ok()).collect::<Vec<u32>>();
        // The last id of each line is the one that file systems check.
        let (uid, gid) = ids("Uid:").pop().zip(ids("Gid:").pop()).ok_or(Errno::ESRCH)?;
        let capabilities = CapabilitySet::from_bits_retain(u64::from_str_radix(task.field("CapEff:"), 16).unwrap_or(0));
        let is_foreign = |namespace: &File| {
            namespace.metadata().ok().map(|theirs| theirs.ino())
                != fs::metadata("/proc/self/ns/user").ok().map(|ours| ours.ino())
        };
        let namespace = match File::open(path_of(&task.directory).join("ns/user")) {
            // The kernel may be built without user namespaces. If the thread has exited, opening its root fails below.
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            outcome => Some(outcome?).filter(is_foreign),
        };
        let rights = Rights { uid, gid, groups: ids("Groups:"), capabilities, namespace };
        Ok(TaskRoot { directory: open_entry(&task.directory, ProcEntry::Root)?, task: task.directory, rights })
    }

    /// Starts a process that takes on the thread's rights, opens `path`, and replies on the link.
    ///
    /// It must be a process: FUSE checks the real and saved ids, `setns` into a user namespace refuses a
    /// process with several threads, and an open may hang.
    pub fn start_opener(&mut self, path: &Path, lookup: Lookup) -> io::Result<Link> {
        let current = Task::of(self.task.try_clone()?).and_then(TaskRoot::of);
        let is_alive = current.map(|current| *self = current).is_ok();
        let is_seen_since_naming = match lookup {
            Lookup::Named => is_alive,
            Lookup::NamedByFile | Lookup::Mapped => true,
            Lookup::NamedByDescendant => false,
        };
        // A privileged process may have become anybody before it named the path and exited.
        let is_safe = is_seen_since_naming || !self.rights.is_privileged();
        let worker = User::invoking().map_or(nix::unistd::getuid().as_raw(), |user| user.rights.uid);
        let open = || {
            let own = (!is_safe && lookup == Lookup::Named).then(|| self.locate_own_file(path)).flatten();
            let rights = if is_safe || own.is_some() { &self.rights } else { &Rights::of_nobody() };
            rights.assume()?;
            let located = own.map_or_else(|| locate_beneath(&self.directory, path, lookup), Ok)?;
            let (file, inode) = (open_located(&located)?, located.metadata()?.ino());
            // FUSE would refuse the worker even `fstat`, and its server could keep the worker waiting for ever.
            let is_closed_to_worker = rights.uid != worker || rights.namespace.is_some();
            if is_closed_to_worker && fstatfs(&file)?.filesystem_type() == FUSE_SUPER_MAGIC {
                return Ok(Reply { number: inode, files: vec![located.into(), copy(&file)?.into()] });
            }
            Ok(Reply { number: inode, files: vec![file.into()] })
        };
        let opener = Link::to_new_process(
            &raw_descriptors([&self.directory].into_iter().chain(&self.rights.namespace)),
            |link| {
                nix::unistd::alarm::set(OPENER_LIFETIME);
                let _ = link.send_reply(open());
            },
        );
        Ok(opener?.1)
    }

    /// The file at `path`, if the process's last known user owns it and no link of either kind leads there.
    pub(super) fn locate_own_file(&self, path: &Path) -> Option<File> {
        let is_own =
            |file: &File| file.metadata().is_ok_and(|found| found.uid() == self.rights.uid && found.nlink() == 1);
        locate_beneath(&self.directory, path, Lookup::Mapped).ok().filter(is_own)
    }
}

fn copy(file: &File) -> io::Result<File> {
    if file.metadata()?.len() > MAX_COPY {
        return Err(Errno::EFBIG.into());
    }
    in_memory(|copy| io::copy(&mut file.take(MAX_COPY), copy).map(drop))
}

/// An opener that hangs is ended after this many seconds. The worker has given up on it by then.
const OPENER_LIFETIME: u32 = 10;

/// The largest file that is copied out of a FUSE mount.
const MAX_COPY: u64 = 1 << 30;
