//! Opens files. It blocks on no FIFO, opens no device, and interprets no file's content.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::privilege::link::Reply;
use crate::privilege::request::{Access, Device, Lookup, OutputChange, ProcEntry};
use crate::privilege::sys::{logged, path_of};

/// Where the link of a perf event's descriptor points.
pub(super) const PERF_EVENT: &str = "anon_inode:[perf_event]";
fn open_with(path: impl AsRef<Path>, flags: libc::c_int) -> io::Result<File> {
    File::options().read(true).custom_flags(flags).open(path)
}

/// Finds a file without opening it, which has no effect on a FIFO or a device.
pub fn open_path(path: impl AsRef<Path>) -> io::Result<File> {
    open_with(path, libc::O_PATH)
}

pub fn open_directory(path: &Path) -> io::Result<File> {
    open_with(path, libc::O_DIRECTORY)
}

/// As [`open_path`], with `root` as the root directory.
pub fn locate_beneath(root: &File, path: &Path, lookup: Lookup) -> io::Result<File> {
    let links = if lookup == Lookup::Mapped { ResolveFlag::RESOLVE_NO_SYMLINKS } else { ResolveFlag::empty() };
    locate(root, path, OFlag::empty(), links)
}

fn locate(root: &File, path: &Path, flags: OFlag, links: ResolveFlag) -> io::Result<File> {
    /// The kernel gives up on `..` whenever anything on the machine is renamed or mounted meanwhile.
    const MAX_TRIES: usize = 64;
    let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS | links;
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags).resolve(resolve);
    let mut tries = (0..MAX_TRIES).map(|_| openat2(root, path, how));
    Ok(tries.find(|outcome| !matches!(outcome, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN))?.into())
}

/// Opens a file that has been found, if it is a regular one. A file in `/proc` is refused, since
/// `/proc/self` would give the opener's own data.
pub fn open_located(located: &File) -> io::Result<File> {
    if !located.metadata()?.is_file() || fstatfs(located)?.filesystem_type() == PROC_SUPER_MAGIC {
        return Err(Errno::ENOENT.into());
    }
    // A lease on the file would block otherwise.
    open_with(path_of(located), libc::O_NONBLOCK)
}

/// `task` is a thread's directory in `/proc`.
pub fn open_entry(task: &File, entry: ProcEntry) -> io::Result<File> {
    let path = path_of(task).join(entry.path());
    match entry {
        ProcEntry::Maps | ProcEntry::Memory | ProcEntry::Pagemap | ProcEntry::Descriptors => File::open(path),
        ProcEntry::Root | ProcEntry::WorkingDirectory => open_path(path),
        ProcEntry::Executable | ProcEntry::Mapping(..) | ProcEntry::Descriptor(_) => open_located(&open_path(path)?),
    }
}

pub(super) fn in_memory(write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
    let mut file = File::from(memfd_create("ptscope", MFdFlags::MFD_CLOEXEC)?);
    write(&mut file).and_then(|()| file.rewind()).map(|()| file)
}

/// `rest` is empty for the `input` itself, which may be a pipe.
pub(super) fn open_input(input: &File, rest: &Path, access: Access) -> io::Result<File> {
    let is_whole = rest.as_os_str().is_empty();
    let flags = if matches!(access, Access::StatLink) { OFlag::O_NOFOLLOW } else { OFlag::empty() };
    let located = if is_whole { input.try_clone()? } else { locate(input, rest, flags, ResolveFlag::empty())? };
    match access {
        Access::Stat | Access::StatLink => Ok(located),
        Access::Read if is_whole || located.metadata()?.is_dir() => File::open(path_of(&located)),
        Access::Read => open_located(&located),
    }
}

pub fn create_directory(path: &Path) -> io::Result<File> {
    DirBuilder::new().mode(0o700).create(path)?;
    open_with(path, libc::O_DIRECTORY | libc::O_NOFOLLOW)
}

pub(super) fn change_output(change: &OutputChange, admit: impl Fn(&Path) -> io::Result<()>) -> io::Result<Reply> {
    let admitted = |path: &std::ffi::OsString| admit(path.as_ref()).map(|()| PathBuf::from(path));
    match change {
        OutputChange::CreateFile(path) => {
            let mut options = File::options();
            options.write(true).create(true).truncate(true).custom_flags(libc::O_NOFOLLOW);
            options.open(admitted(path)?).map(Reply::file)
        }
        OutputChange::CreateDirectory(path) => create_directory(&admitted(path)?).map(Reply::file),
        OutputChange::RemoveDirectory(path) => fs::remove_dir_all(admitted(path)?).map(|()| Reply::default()),
        OutputChange::Rename(from, to) => fs::rename(admitted(from)?, admitted(to)?).map(|()| Reply::default()),
    }
}

/// A mount of tracefs or debugfs that is attached nowhere, and goes when it is closed.
pub(super) fn mount_privately(filesystem: &str) -> io::Result<OwnedFd> {
    let mount = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    });
    Ok(logged(format_args!("fsmount {filesystem}"), mount)?)
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(super) fn vcpu_directories(debugfs: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(&debugfs.join("kvm")).flat_map(|machine| entries(&machine)).filter(|path| path.is_dir())
}

/// A file of JSON that has each directory with the text of its files, by name.
pub(super) fn read_directories(directories: impl IntoIterator<Item = PathBuf>) -> io::Result<File> {
    let text = |path: PathBuf| Some((path.file_name()?.to_str()?.to_owned(), fs::read_to_string(path).ok()?));
    let read = |directory: PathBuf| {
        let files: BTreeMap<String, String> = entries(&directory).filter_map(text).collect();
        (directory, files)
    };
    let json = serde_json::to_vec(&directories.into_iter().map(read).collect::<Vec<_>>())?;
    in_memory(|file| io::Write::write_all(file, &json))
}

pub fn read_vmx_misc(device: &Path) -> io::Result<u64> {
    const IA32_VMX_MISC: u64 = 0x485;
    let mut value = [0; 8];
    File::open(device)?.read_exact_at(&mut value, IA32_VMX_MISC).map(|()| u64::from_le_bytes(value))
}

/// The bit of each [`Device`] that a process holds, by its `directory` in `/proc`.
pub fn devices(directory: &Path) -> io::Result<u64> {
    let mut bits = 0;
    for descriptor in directory.join("fd").read_dir()?.flatten() {
        let target = match descriptor.path().read_link() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            outcome => outcome.unwrap_or_default(),
        };
        bits |= match target.to_str().unwrap_or_default() {
            "anon_inode:kvm-vm" => Device::KvmMachine.bit(),
            "/dev/vboxdrv" => Device::VirtualBox.bit(),
            "/dev/vmmon" => Device::Vmware.bit(),
            PERF_EVENT => Device::PerfEvent.bit(),
            other if other.starts_with("anon_inode:kvm-vcpu") => Device::KvmVcpu.bit(),
            _ => 0,
        };
    }
    // Only an AUX ring maps a perf event at an offset other than zero.
    let is_aux =
        |line: &str| line.ends_with(PERF_EVENT) && line.split(' ').nth(2).is_some_and(|offset| offset != "00000000");
    let has_aux =
        || fs::read(directory.join("maps")).is_ok_and(|maps| String::from_utf8_lossy(&maps).lines().any(is_aux));
    Ok(if bits & Device::PerfEvent.bit() != 0 && has_aux() { bits | Device::TraceBuffer.bit() } else { bits })
}
