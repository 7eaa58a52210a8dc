//! Where a recording goes, and what happens to whatever was there.
//!
//! A recording starts under a hidden name and takes its own only once tracing has begun, so a
//! failed start disturbs nothing.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat, renameat};
use nix::sys::stat::{Mode, mkdirat};

use super::format::{CODE_DIR, DATA_FILE, MAGIC, RECORDING_PARTS};
use crate::code::open_regular;

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

/// A new, empty recording directory. Dropped without [`Destination::commit`], it is removed.
#[derive(Debug)]
pub struct Destination {
    parent: OwnedFd,
    parent_path: PathBuf,
    name: OsString,
    /// The hidden name, until the recording has its own.
    staging: Option<OsString>,
    directory: OwnedFd,
}

impl Destination {
    pub fn prepare(path: &Path) -> Result<Destination> {
        let (Some(parent_path), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("{} cannot be a new recording; name one with -o DIR", path.display());
        };
        check_replaceable(parent_path, name)?;

        let staging = OsString::from(format!(".ptscope-{:x}", RandomState::new().hash_one(name)));
        let create = || -> io::Result<(OwnedFd, OwnedFd)> {
            let parent = open(&Path::new(".").join(parent_path), DIRECTORY | OFlag::O_PATH, Mode::empty())?;
            mkdirat(&parent, staging.as_os_str(), Mode::S_IRWXU)?;
            let directory = openat(&parent, staging.as_os_str(), DIRECTORY | OFlag::O_NOFOLLOW, Mode::empty())?;
            Ok((parent, directory))
        };
        let (parent, directory) = create().map_err(|error| {
            anyhow::anyhow!("cannot create {}: {error}; name a place that you can write to with -o DIR", path.display())
        })?;
        Ok(Destination {
            parent,
            parent_path: parent_path.to_owned(),
            name: name.to_owned(),
            staging: Some(staging),
            directory,
        })
    }

    fn path(&self) -> PathBuf {
        self.parent_path.join(&self.name)
    }

    pub(super) fn directory(&self) -> io::Result<OwnedFd> {
        self.directory.try_clone()
    }

    /// Gives the recording its name. An older recording of that name becomes `NAME.old`.
    pub fn commit(mut self) -> Result<()> {
        let path = self.path();
        let old = old_name(&self.name);
        let rename = |from: &OsStr, to: &OsStr| renameat(&self.parent, from, &self.parent, to);
        if check_replaceable(&self.parent_path, &self.name)? {
            let old_path = self.parent_path.join(&old);
            if old_path.symlink_metadata().is_ok() {
                fs::remove_dir_all(&old_path).with_context(|| format!("cannot remove {}", old_path.display()))?;
            }
            rename(&self.name, &old).with_context(|| format!("cannot keep {} as .old", path.display()))?;
        }
        if let Some(staging) = &self.staging {
            rename(staging, &self.name).with_context(|| format!("cannot create {}", path.display()))?;
        }
        self.staging = None;
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if let Some(staging) = &self.staging {
            // Whatever made us give up is the error worth reporting.
            let _ = fs::remove_dir_all(self.parent_path.join(staging));
        }
    }
}

fn old_name(name: &OsStr) -> OsString {
    [name, ".old".as_ref()].into_iter().collect()
}

/// Whether a recording is there already. Fails if taking the name would touch anything else.
fn check_replaceable(parent: &Path, name: &OsStr) -> Result<bool> {
    let path = parent.join(name);
    let old = parent.join(old_name(name));
    if path.symlink_metadata().is_err() {
        return Ok(false);
    }
    if !is_recording(&path) {
        bail!("{} exists and is not a recording; move it away, or choose another place with -o DIR", path.display());
    }
    let is_ours = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| RECORDING_PARTS.iter().any(|&name| entry.file_name() == name))
    };
    let can_go = || is_recording(&old) && fs::read_dir(&old).is_ok_and(|mut entries| entries.all(is_ours));
    if old.symlink_metadata().is_ok() && !can_go() {
        bail!(
            "{} would be kept as {}, which holds something other than a recording; move that away, or choose another place with -o DIR",
            path.display(),
            old.display()
        );
    }
    Ok(true)
}

fn is_recording(path: &Path) -> bool {
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    let mut magic = [0; MAGIC.len()];
    is_directory(path)
        && is_directory(&path.join(CODE_DIR))
        && open_regular(&path.join(DATA_FILE)).is_ok_and(|mut file| file.read_exact(&mut magic).is_ok())
        && &magic == MAGIC
}

/// Makes the directories of `path` beneath `directory` as needed, following no link.
pub(super) fn make_directories(directory: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let mut parent = directory.as_fd().try_clone_to_owned()?;
    for name in path {
        match mkdirat(&parent, name, Mode::S_IRWXU) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        parent = openat(&parent, name, DIRECTORY | OFlag::O_NOFOLLOW, Mode::empty())?;
    }
    Ok(parent)
}

/// Creates the new file `path` beneath `directory`, for its owner alone.
pub(super) fn create_file(directory: impl AsFd, path: &Path) -> io::Result<File> {
    let parent = make_directories(directory, path.parent().unwrap_or(Path::new("")))?;
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    Ok(openat(parent, path.file_name().unwrap_or_default(), flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
}
