//! Saves the running kernel's code, for decoding traces that were made without it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::check::require_kernel_code;
use super::reading::output_directories;
use crate::capture::Survey;
use crate::privilege::{self, Grant, Target};
use crate::recording::kcore;
pub use crate::recording::kcore::{Saved, list, read};
use crate::stream::{KernelCopy, Whose};
use crate::units::Pid;

/// Each of `directories` has the kernel of a guest, and that guest's hypervisor if it is given.
pub fn read_guests(directories: &[(Option<Pid>, PathBuf)]) -> Result<Vec<(Whose, Arc<KernelCopy>)>> {
    directories.iter().map(|(pid, path)| Ok((Whose::Guest(*pid), read(path)?.into()))).collect()
}

/// Gives up root, and copies the kernel through the broker. The copy will go to `output`.
fn copy(output: &Path) -> Result<KernelCopy> {
    let (target, outputs) = (Target::Processes(Vec::new()), output_directories([output]));
    privilege::start_broker(Grant { target, kernel: true, outputs, ..Grant::default() })?;
    privilege::give_up()?;
    require_kernel_code()?;
    Survey::take()?.copy_as_if_tracing()
}

fn write(copy: &KernelCopy, directory: &Path, path: &Path) -> Result<()> {
    let opened = match fs::create_dir_all(directory) {
        Err(_) if !privilege::is_dir(directory) => privilege::create_directory(directory),
        Err(_) => Err(std::io::ErrorKind::PermissionDenied.into()),
        Ok(()) => File::open(directory),
    };
    opened
        .and_then(|directory| kcore::write(copy, directory, path))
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
    write(&copy(directory)?, directory, Path::new(""))
}

/// Where `cache` has the kernel, and whether that copy is new.
pub fn save_in(cache: &Path) -> Result<(PathBuf, bool)> {
    let copy = copy(cache)?;
    let build_id =
        copy.metadata.build_id.context("this kernel has no build-id, by which a cache would know it; use -o DIR")?;
    if let Some(path) = kcore::find_same(&copy, cache) {
        return Ok((path, false));
    }
    let path = kcore::new_path(build_id);
    write(&copy, cache, &path).inspect_err(|_| _ = fs::remove_dir_all(cache.join(&path)))?;
    Ok((cache.join(path), true))
}
