//! File operations that the worker tries with its own rights, and asks of the broker if those are not enough.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf, absolute};

use nix::dir::Dir;

use super::broker::{self, open_path};
use super::request::{Access, KernelDirectories, OutputChange, ProcEntry, Request};
use super::{Reply, ask, ask_if_denied};
use crate::units::{Pid, Tid};

pub fn open_in_proc(thread: Tid, entry: ProcEntry) -> io::Result<File> {
    let attempt = open_path(format!("/proc/{thread}")).and_then(|task| broker::open_entry(&task, entry));
    ask_if_denied(attempt, || Ok(Request::OpenInProc(thread, entry)), Reply::into_file)
}

/// The bits of the devices that `pid` holds. `directory` is its directory in `/proc`.
pub fn devices_of(pid: Pid, directory: &Path) -> io::Result<u64> {
    ask_if_denied(broker::devices(directory), || Ok(Request::ListDevices(pid)), |reply| Ok(reply.number))
}

/// `device` is the `msr` driver's file for any CPU.
pub fn read_vmx_misc(device: &Path) -> io::Result<u64> {
    ask_if_denied(broker::read_vmx_misc(device), || Ok(Request::ReadVmxMisc), |reply| Ok(reply.number))
}

/// Each directory, with the text of its files by name. What vanishes meanwhile is left out.
pub fn read_kernel_directories(which: KernelDirectories) -> io::Result<Vec<(PathBuf, BTreeMap<String, String>)>> {
    let file = ask(&Request::ReadKernelDirectories(which), None)?.into_file()?;
    Ok(serde_json::from_reader(BufReader::new(file))?)
}

fn input(path: &Path, access: Access) -> io::Result<Request> {
    Ok(Request::OpenInput { path: absolute(path)?.into(), access })
}

/// `attempt` is our own at opening `path` for reading.
pub fn open_file(path: &Path, attempt: io::Result<File>) -> io::Result<File> {
    ask_if_denied(attempt, || input(path, Access::Read), Reply::into_file)
}

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    ask_if_denied(path.metadata(), || input(path, Access::Stat), |reply| reply.into_file()?.metadata())
}

pub fn is_file(path: &Path) -> bool {
    metadata(path).is_ok_and(|found| found.is_file())
}

pub fn is_dir(path: &Path) -> bool {
    metadata(path).is_ok_and(|found| found.is_dir())
}

pub fn symlink_metadata(path: &Path) -> io::Result<Metadata> {
    ask_if_denied(path.symlink_metadata(), || input(path, Access::StatLink), |reply| reply.into_file()?.metadata())
}

/// The paths of what is in `directory`.
pub fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let attempt = broker::open_directory(directory);
    Ok(names_in(open_file(directory, attempt)?)?.iter().map(|name| directory.join(name)).collect())
}

/// The names in an open `directory`.
pub fn names_in(directory: File) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::from_fd(directory.into())? {
        names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
    }
    names.retain(|name| name != "." && name != "..");
    Ok(names)
}

fn output(change: fn(OsString) -> OutputChange, path: &Path) -> io::Result<Request> {
    Ok(Request::ChangeOutput(change(absolute(path)?.into())))
}

pub fn create_file(path: &Path) -> io::Result<File> {
    ask_if_denied(File::create(path), || output(OutputChange::CreateFile, path), Reply::into_file)
}

/// Makes a directory for its owner alone, and opens it.
pub fn create_directory(path: &Path) -> io::Result<File> {
    ask_if_denied(broker::create_directory(path), || output(OutputChange::CreateDirectory, path), Reply::into_file)
}

/// With all that is in it.
pub fn remove_directory(path: &Path) -> io::Result<()> {
    ask_if_denied(fs::remove_dir_all(path), || output(OutputChange::RemoveDirectory, path), |_| Ok(()))
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let request = || Ok(Request::ChangeOutput(OutputChange::Rename(absolute(from)?.into(), absolute(to)?.into())));
    ask_if_denied(fs::rename(from, to), request, |_| Ok(()))
}
