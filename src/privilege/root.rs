//! The file system as a traced process sees it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::broker::{locate_beneath, open_located, open_path};
use super::request::{Lookup, ProcEntry, Request};
use super::sys::path_of;
use super::{Lease, ask, broker_pid, lock, open_in_proc};
use crate::units::Tid;

/// A process can put its files on a FUSE mount that never answers.
const PATIENCE: Duration = Duration::from_secs(5);
/// For so long after that, no file is opened for that user. Each attempt would hold up the recording again.
const PENALTY: Duration = Duration::from_secs(60);
/// A `chroot` is noticed within this time.
const REFRESH_PERIOD: Duration = Duration::from_millis(250);

/// When opening a file last timed out, by the uid of the process.
static STALLS: Mutex<BTreeMap<u32, Instant>> = Mutex::new(BTreeMap::new());

/// A process's root directory, with its rights. It lasts beyond the process.
#[derive(Debug)]
pub struct Root {
    /// `None` for our own root, which never changes.
    thread: Option<Tid>,
    /// With the time at which it was opened.
    directory: Mutex<(File, Instant)>,
    /// The rights that the broker keeps, and their uid. `None` if ours are used.
    rights: Option<(Lease, u32)>,
}

/// A regular file, open for reading.
#[derive(Debug)]
pub struct Opened {
    pub file: File,
    /// The inode of the original file, even if `file` is a copy.
    pub inode: u64,
    /// `None` unless `file` is a copy, which is made of a file on another user's FUSE mount.
    original: Option<OwnedFd>,
}

impl Opened {
    pub fn of(file: File) -> io::Result<Opened> {
        Ok(Opened { inode: file.metadata()?.ino(), file, original: None })
    }

    /// For the kernel, which matches an address filter or a uprobe by inode.
    pub fn original(&self) -> BorrowedFd<'_> {
        self.original.as_ref().map_or(self.file.as_fd(), AsFd::as_fd)
    }
}

impl Root {
    /// Our own, with our own rights.
    pub fn own() -> io::Result<Root> {
        Ok(Root::new(None, open_path("/")?, None))
    }

    /// Our own, with the broker's rights.
    pub fn of_broker() -> io::Result<Root> {
        if broker_pid().is_some() { Root::take(None) } else { Root::own() }
    }

    pub fn of(thread: Tid) -> io::Result<Root> {
        match broker_pid().map(|_| Root::take(Some(thread))) {
            // A broker without CAP_SYS_PTRACE cannot look into the user's own processes, but we can.
            Some(Err(error)) if error.raw_os_error() == Some(libc::EACCES) => {}
            Some(outcome) => return outcome,
            None => {}
        }
        Ok(Root::new(Some(thread), open_in_proc(thread, ProcEntry::Root)?, None))
    }

    fn take(thread: Option<Tid>) -> io::Result<Root> {
        let reply = ask(&Request::TakeRoot(thread), None)?;
        let uid = thread.map_or(Ok(0), |tid| std::fs::metadata(format!("/proc/{tid}")).map(|found| found.uid()));
        let rights = (Lease::of(&reply), uid.unwrap_or_default());
        Ok(Root::new(thread, reply.into_file()?, Some(rights)))
    }

    fn new(thread: Option<Tid>, directory: File, rights: Option<(Lease, u32)>) -> Root {
        Root { thread, directory: Mutex::new((directory, Instant::now())), rights }
    }

    /// `/proc` gives the paths of a process in a `chroot` as they are outside of it. This gives them as they are
    /// inside.
    pub fn inside(&self, path: &Path) -> PathBuf {
        let outside = path_of(&lock(&self.directory).0).read_link().unwrap_or_default();
        Path::new("/").join(path.strip_prefix(outside).unwrap_or(path))
    }

    /// Finds `path` with our own rights, which takes no request.
    fn locate(&self, path: &Path, lookup: Lookup) -> io::Result<File> {
        let (directory, opened_at) = &mut *lock(&self.directory);
        if let Some(thread) = self.thread.filter(|_| opened_at.elapsed() > REFRESH_PERIOD) {
            *opened_at = Instant::now();
            if let Ok(current) = open_in_proc(thread, ProcEntry::Root) {
                *directory = current;
            }
        }
        locate_beneath(directory, path, lookup)
    }

    /// What is at `path`, as far as our own rights show. It only tells whether [`Root::open`] is worth its cost.
    pub fn peek(&self, path: &Path) -> io::Result<Metadata> {
        self.locate(path, Lookup::Named)?.metadata()
    }

    /// Neither `..` nor a symbolic link leads out of the root.
    pub fn open(&self, path: &Path, lookup: Lookup) -> io::Result<Opened> {
        let located = self.locate(path, lookup);
        let Some((Lease(root), uid)) = &self.rights else { return Opened::of(open_located(&located?)?) };
        // Most paths are guesses at a file that is not there, and each request starts a process.
        match located {
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            _ if lock(&STALLS).get(uid).is_some_and(|time| time.elapsed() < PENALTY) => {
                return Err(Errno::ETIMEDOUT.into());
            }
            _ => {}
        }
        let opener = ask(&Request::OpenBeneath { root: *root, path: path.into(), lookup }, None)?.into_link()?;
        if !opener.has_message_within(PATIENCE) {
            lock(&STALLS).insert(*uid, Instant::now());
            return Err(Errno::ETIMEDOUT.into());
        }
        let mut reply = opener.receive_reply()?;
        let original = (reply.files.len() > 1).then(|| reply.files.remove(0));
        Ok(Opened { inode: reply.number, original, file: reply.into_file()? })
    }
}
