//! Gives up root in a command that does not trace.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::{AccessFlags, Uid, access};

use crate::privilege::{self, Grant, User};
use crate::recording::DATA_FILE;

/// The directories of `outputs`, if the broker may write there. Under sudo it may not: the user writes, or nobody does.
///
/// Plain root does need it, since without capabilities uid 0 cannot write to a directory that is another user's.
pub fn output_directories<'a>(outputs: impl IntoIterator<Item = &'a Path>) -> Vec<PathBuf> {
    let directory = |output: &Path| Some(Path::new(".").join(output.parent()?));
    outputs.into_iter().filter(|_| User::invoking().is_none()).filter_map(directory).collect()
}

/// A broker stays only if the user's own rights do not reach the `inputs` or the `outputs` that the command line names.
///
/// Plain root keeps a broker for all of `/`, since a recording may name programs in any user's home.
pub fn begin_reading(inputs: Vec<&Path>, outputs: &[&Path]) -> Result<()> {
    begin(inputs, outputs, privilege::give_up)
}

/// The same for a command that listens on a port.
pub fn begin_serving(inputs: Vec<&Path>) -> Result<()> {
    begin(inputs, &[], privilege::give_up_user_zero)
}

fn begin(mut inputs: Vec<&Path>, outputs: &[&Path], give_up: fn() -> Result<()>) -> Result<()> {
    if !privilege::is_privileged() {
        return give_up();
    }
    inputs.extend((User::invoking().is_none() && Uid::effective().is_root()).then_some(Path::new("/")));
    // A recording can be named by its file of records, and has its code beside that.
    let whole = |input: &Path| {
        if input.ends_with(DATA_FILE) { Path::new(".").join(input).with_file_name("") } else { input.into() }
    };
    let inputs: Vec<PathBuf> = inputs.into_iter().filter(|&input| input != "-").map(whole).collect();
    let directories = output_directories(outputs.iter().copied());
    // If no broker can be started, the user's own rights may still be enough. If they are not, the input says so.
    let _ = privilege::start_broker(Grant { inputs: inputs.clone(), outputs: directories.clone(), ..Grant::default() });
    give_up()?;
    let is_allowed = |path: &Path, wish| {
        access(path, wish).is_ok() || path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
    };
    // What is beneath another user's directory, or beneath `/`, may be closed to us although the directory is open.
    let is_foreign_tree = |path: &Path| {
        path.metadata().is_ok_and(|found| found.is_dir() && (found.uid() != Uid::effective().as_raw() || path == "/"))
    };
    let can_read = inputs.iter().all(|input| is_allowed(input, AccessFlags::R_OK) && !is_foreign_tree(input));
    let can_write = directories
        .iter()
        .map(PathBuf::as_path)
        .chain(outputs.iter().copied())
        .all(|path| is_allowed(path, AccessFlags::W_OK));
    if can_read && (can_write || directories.is_empty()) {
        privilege::end_broker();
    }
    Ok(())
}
