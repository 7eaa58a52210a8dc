//! Records for threads and mappings that were there before tracing began, from `/proc`.
//!
//! Tasks can vanish at any moment, so what cannot be read is passed over.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use super::Scope;
use crate::host::Host;
use crate::privilege::{ProcEntry, open_in_proc};
use crate::stream::{Identity, Map, Sideband, SidebandKind, Unavailable};
use crate::units::{Address, FileOffset, Pid, Thread, Tid};

/// Everything in `scope` as it is now. A launched command announces itself at its exec.
pub fn existing(scope: &Scope) -> Vec<Sideband> {
    let whole = |pid: Pid| (pid, threads_of(pid));
    let processes: Vec<(Pid, Vec<Tid>)> = match scope {
        Scope::Command => Vec::new(),
        Scope::Processes(pids) => pids.iter().copied().map(whole).collect(),
        Scope::Threads(tids) => tids.iter().filter_map(|&tid| Some((process_of(tid)?, vec![tid]))).collect(),
        Scope::Cpus(_) => Host::this_machine().numbered_entries("").map(Pid).map(whole).collect(),
    };
    let mut sidebands = Vec::new();
    for (pid, tids) in processes {
        for thread in tids.iter().map(|&tid| Thread { pid, tid }) {
            let leader = Thread::leader(pid);
            let parent_pid = || status_field(thread.tid, "PPid:").and_then(|pid| pid.parse().ok()).unwrap_or(0);
            let parent = if thread == leader { Thread::leader(Pid(parent_pid())) } else { leader };
            sidebands.push(Sideband::existing(thread, SidebandKind::Fork { child: thread, parent, existing: true }));
            sidebands.push(Sideband::existing(
                thread,
                SidebandKind::Comm { thread, name: name_of(thread.tid), exec: false },
            ));
        }
        for map in executable_maps_through(pid, &tids) {
            sidebands.push(Sideband::existing(map.thread, SidebandKind::Map(map.into())));
        }
    }
    sidebands
}

/// A leader that has exited before its threads shows no mappings, so this tries a second of `tids`.
pub fn executable_maps_through(pid: Pid, tids: &[Tid]) -> Vec<Map> {
    let mut maps = tids.iter().take(2).map(|&tid| executable_maps(Thread { pid, tid }));
    maps.find(|maps| !maps.is_empty()).unwrap_or_default()
}

pub fn threads_of(pid: Pid) -> Vec<Tid> {
    Host::this_machine().numbered_entries(&format!("{pid}/task")).map(Tid).collect()
}

/// True for a process that waits to be reaped, too.
pub fn has_exited(pid: Pid) -> bool {
    let field = |label| status_field(Tid(pid.0), label);
    field("State:").is_none_or(|state| state.starts_with('Z')) && field("Threads:").is_none_or(|threads| threads == "1")
}

/// It is a child of kthreadd that has no memory of its own.
pub fn is_kernel_thread(tid: Tid) -> bool {
    (tid == Tid(2) || status_field(tid, "PPid:").as_deref() == Some("2")) && status_field(tid, "VmSize:").is_none()
}

pub fn process_of(tid: Tid) -> Option<Pid> {
    Host::this_machine().pid_of(tid)
}

pub fn name_of(tid: Tid) -> Vec<u8> {
    let mut name = std::fs::read(format!("/proc/{tid}/comm")).unwrap_or_default();
    name.pop();
    name
}

pub fn status_field(tid: Tid, label: &str) -> Option<String> {
    Host::this_machine().status_field(tid, label)
}

pub fn executable_maps(thread: Thread) -> Vec<Map> {
    maps(thread).into_iter().filter(Map::is_executable).collect()
}

/// In order of address.
pub fn maps(thread: Thread) -> Vec<Map> {
    let mut text = Vec::new();
    let _ = open_in_proc(thread.tid, ProcEntry::Maps).and_then(|mut file| file.read_to_end(&mut text));
    text.split(|&byte| byte == b'\n').filter_map(|line| parse_map(line, thread)).collect()
}

/// The path is the rest of the line, whatever its bytes.
fn parse_map(line: &[u8], thread: Thread) -> Option<Map> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let range = field()?;
    let permissions = field()?;
    let offset = field()?;
    let device = field()?;
    let inode = field()?;
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let pair = |text: &str, separator: char| text.split_once(separator).and_then(|(a, b)| hex(a).zip(hex(b)));
    let (start, end) = pair(range, '-')?;
    let (major, minor) = pair(device, ':')?;
    let bit = |letter: char, bit: i32| if permissions.contains(letter) { bit as u32 } else { 0 };

    // The kernel escapes a newline, and nothing else.
    let mut path = fields.next().unwrap_or_default().trim_ascii_start().to_vec();
    while let Some(at) = memchr::memmem::find(&path, br"\012") {
        path.splice(at..at + 4, *b"\n");
    }
    let is_anonymous = path.is_empty() || path.starts_with(b"[anon");
    Some(Map {
        thread,
        start: Address(start),
        length: end.checked_sub(start)?,
        offset: FileOffset(hex(offset)?),
        identity: Identity::Inode {
            major: major as u32,
            minor: minor as u32,
            inode: inode.parse().ok()?,
            generation: 0,
        },
        protection: bit('r', libc::PROT_READ) | bit('w', libc::PROT_WRITE) | bit('x', libc::PROT_EXEC),
        flags: bit('p', libc::MAP_PRIVATE) | bit('s', libc::MAP_SHARED),
        path: if is_anonymous { Map::ANONYMOUS.into() } else { OsString::from_vec(path).into() },
        code: Err(Unavailable::NotFound),
        is_runtime_code: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_the_rest_of_its_line() {
        let line = b"7f00a000-7f00c000 r-xp 00003000 fd:01 1234                       /a b/\xff\\012c (deleted)";
        let map = parse_map(line, Thread::UNKNOWN).unwrap();
        assert_eq!(map.path.as_os_str().as_encoded_bytes(), b"/a b/\xff\nc (deleted)");
        assert_eq!((map.start, map.length, map.offset), (Address(0x7f00a000), 0x2000, FileOffset(0x3000)));
        assert_eq!(map.identity, Identity::Inode { major: 0xfd, minor: 1, inode: 1234, generation: 0 });
    }

    #[test]
    fn a_mapping_without_a_path_is_anonymous() {
        let anonymous = parse_map(b"1000-2000 rwxp 00000000 00:00 0 ", Thread::UNKNOWN).unwrap();
        assert_eq!(anonymous.path.to_str(), Some("//anon"));
    }
}
