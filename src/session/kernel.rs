//! Saves the running kernel's code, for decoding traces that were made without it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::check::require_kernel_code;
use crate::capture::{Survey, User};
use crate::recording::kcore;
use crate::stream::KernelCopy;

pub use crate::recording::kcore::{Saved, list, read};

fn copy() -> Result<KernelCopy> {
    require_kernel_code()?;
    Survey::take()?.copy_as_if_tracing()
}

fn write(copy: &KernelCopy, directory: &Path, path: &Path) -> Result<()> {
    let written = fs::create_dir_all(directory)
        .and_then(|()| File::open(directory))
        .and_then(|directory| kcore::write(copy, directory, path));
    written
        .map(drop)
        .with_context(|| format!("cannot write to {} (choose another place with -o DIR)", directory.display()))
}

pub fn save_to(directory: &Path) -> Result<()> {
    let taken = kcore::NAMES.map(|name| directory.join(name)).into_iter().find(|path| path.symlink_metadata().is_ok());
    ensure!(
        taken.is_none(),
        "{} exists, and a copy is never replaced; name a new directory with -o",
        taken.unwrap_or_default().display()
    );
    let copy = copy()?;
    User::act(User::invoking().as_ref(), || write(&copy, directory, Path::new("")))
}

/// Where `cache` has the kernel, and whether that copy is new.
pub fn save_in(cache: &Path) -> Result<(PathBuf, bool)> {
    let copy = copy()?;
    let build_id =
        copy.metadata.build_id.context("this kernel has no build-id, by which a cache would know it; use -o DIR")?;
    User::act(User::invoking().as_ref(), || {
        if let Some(path) = kcore::find_same(&copy, cache) {
            return Ok((path, false));
        }
        let path = kcore::new_path(build_id);
        write(&copy, cache, &path).inspect_err(|_| _ = fs::remove_dir_all(cache.join(&path)))?;
        Ok((cache.join(path), true))
    })
}
