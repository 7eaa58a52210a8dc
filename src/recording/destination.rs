//! Where a recording goes, and what happens to whatever was there.
//!
//! A recording starts under a hidden name and takes its own only once tracing has begun, so a
//! failed start disturbs nothing.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{Mode, mkdirat};

use super::format::{CODE_DIR, DATA_FILE, MAGIC, RECORDING_PARTS};
use crate::code::open_regular;
use crate::privilege::{self, User};

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

/// A new, empty recording directory. Dropped without [`Destination::commit`], it is removed.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    /// The hidden path, until the recording has its own.
    staging: Option<PathBuf>,
    directory: OwnedFd,
    /// Whether a recording of that name is kept as `NAME.old`.
    keeps_old: bool,
}

impl Destination {
    pub fn prepare(path: &Path) -> Result<Destination> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("{} cannot be a new recording; name one with -o DIR", path.display());
        };
        // This drops a trailing slash, which would follow a symbolic link.
        let path = parent.join(name);
        check_replaceable(&path)?;
        let staging = parent.join(format!(".ptscope-{:x}", RandomState::new().hash_one(name)));
        let directory = privilege::create_directory(&staging).map_err(|error| {
            anyhow!(
                "cannot create {}: {error}; name a place that {} can write to with -o DIR",
                path.display(),
                User::writer()
            )
        })?;
        Ok(Destination { path, staging: Some(staging), directory: directory.into(), keeps_old: true })
    }

    /// For a fuller form of the recording at `path`, which must not push an older one out of `NAME.old`.
    pub fn in_place_of(path: &Path) -> Result<Destination> {
        let mut destination = Destination::prepare(path)?;
        destination.keeps_old = false;
        Ok(destination)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn directory(&self) -> io::Result<OwnedFd> {
        self.directory.try_clone()
    }

    /// Gives the recording its name. An older recording of that name becomes `NAME.old`.
    pub fn commit(mut self) -> Result<()> {
        let (path, old) = (&self.path, old_path(&self.path));
        // One that is not kept still stays whole until the new one has its name.
        let old = self.staging.as_deref().filter(|_| !self.keeps_old).map_or(old, old_path);
        if check_replaceable(path)? {
            if exists(&old) {
                privilege::remove_directory(&old).with_context(|| format!("cannot remove {}", old.display()))?;
            }
            privilege::rename(path, &old).with_context(|| format!("cannot keep {} as .old", path.display()))?;
        }
        if let Some(staging) = &self.staging {
            privilege::rename(staging, path).with_context(|| format!("cannot create {}", path.display()))?;
        }
        self.staging = None;
        if !self.keeps_old && exists(&old) {
            privilege::remove_directory(&old).with_context(|| format!("cannot remove {}", old.display()))?;
        }
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if let Some(staging) = &self.staging {
            // Whatever made us give up is the error worth reporting.
            let _ = privilege::remove_directory(staging);
        }
    }
}

fn old_path(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

fn exists(path: &Path) -> bool {
    privilege::symlink_metadata(path).is_ok()
}

/// Whether a recording is there already. Fails if taking the name would touch anything else.
fn check_replaceable(path: &Path) -> Result<bool> {
    let old = old_path(path);
    if !exists(path) {
        return Ok(false);
    }
    if !is_recording(path) {
        bail!("{} exists and is not a recording; move it away, or choose another place with -o DIR", path.display());
    }
    let is_ours = |entry: &PathBuf| RECORDING_PARTS.iter().any(|name| entry.ends_with(name));
    let can_go = || is_recording(&old) && privilege::entries(&old).is_ok_and(|entries| entries.iter().all(is_ours));
    if exists(&old) && !can_go() {
        bail!(
            "{} would be kept as {}, which holds something other than a recording; move that away, or choose another place with -o DIR",
            path.display(),
            old.display()
        );
    }
    Ok(true)
}

fn is_recording(path: &Path) -> bool {
    let is_directory = |path: &Path| privilege::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir());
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
