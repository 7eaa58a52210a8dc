//! Opens files. It blocks on no FIFO, opens no device, and interprets no file's content.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, PROC_SUPER_MAGIC, fstatfs};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::CapabilitySet;

use super::grant::Task;
use super::raw_descriptors;
use crate::privilege::link::{Link, Reply};
use crate::privilege::request::{Access, Device, Lookup, OutputChange, ProcEntry};
use crate::privilege::rights::Rights;
use crate::privilege::sys::{logged, path_of};
use crate::privilege::user::User;

/// Where the link of a perf event's descriptor points.
pub(super) const PERF_EVENT: &str = "anon_inode:[perf_event]";
/// The largest file that is copied out of a FUSE mount.
const MAX_COPY: u64 = 1 << 30;
/// An opener that hangs is ended after this many seconds. The worker has given up on it by then.
const OPENER_LIFETIME: u32 = 10;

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
        ProcEntry::Maps | ProcEntry::Memory | ProcEntry::Descriptors => File::open(path),
        ProcEntry::Root | ProcEntry::WorkingDirectory => open_path(path),
        ProcEntry::Executable | ProcEntry::Mapping(..) | ProcEntry::Descriptor(_) => open_located(&open_path(path)?),
    }
}

/// A thread's root directory and rights, as they were last seen.
pub(super) struct TaskRoot {
    task: File,
    pub directory: File,
    rights: Rights,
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
    fn locate_own_file(&self, path: &Path) -> Option<File> {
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

fn in_memory(write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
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
