//! Opens files that may hold code, and says which code they hold.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::elf;
use crate::stream::BuildId;
use crate::stream::bytes::Put;
use crate::units::Address;

/// Opens a path that someone else named. A FIFO or a device there is neither waited for nor kept.
pub fn open_regular(path: &Path) -> Option<File> {
    let is_regular = |metadata: io::Result<std::fs::Metadata>| metadata.is_ok_and(|metadata| metadata.is_file());
    if !is_regular(path.metadata()) {
        return None;
    }
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    is_regular(file.metadata()).then_some(file)
}

/// The id of an ELF file's content; `None` for any other file.
pub fn identify(file: &File) -> Option<BuildId> {
    elf::Headers::read(file)?.build_id.or_else(|| content_hash(file).ok().flatten())
}

fn content_hash(file: &File) -> io::Result<Option<BuildId>> {
    let (mut hash, mut buffer, mut offset) = (sha1_smol::Sha1::new(), vec![0; 1 << 16], 0);
    loop {
        match file.read_at(&mut buffer, offset)? {
            0 => return Ok(BuildId::new(&hash.digest().bytes())),
            length => {
                hash.update(&buffer[..length]);
                offset += length as u64;
            }
        }
    }
}

/// A file that holds `bytes`, and has no name.
pub fn memory_file(bytes: &[u8]) -> Option<File> {
    let mut file = File::from(memfd_create("ptscope", MFdFlags::MFD_CLOEXEC).ok()?);
    file.write_all(bytes).ok().map(|()| file)
}

/// A copy of the vDSO that this kernel gives to the kind of process in which it would lie at `start`.
pub fn own_vdso(start: Address) -> Option<File> {
    if start.0 > u32::MAX.into() { vdso_of("self") } else { vdso32() }
}

fn vdso_of(process: &str) -> Option<File> {
    let maps = std::fs::read(format!("/proc/{process}/maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let (start, end) = maps.lines().find(|line| line.ends_with(" [vdso]"))?.split_once(' ')?.0.split_once('-')?;
    let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
    let mut bytes = vec![0; (end - start) as usize];
    File::open(format!("/proc/{process}/mem")).ok()?.read_exact_at(&mut bytes, start).ok()?;
    memory_file(&bytes)
}

/// Only a 32-bit process has it, and a traced one may be gone or may have changed it. So we start one that waits.
fn vdso32() -> Option<File> {
    const BASE: u32 = 0x0804_8000;
    const HEADERS: u32 = 52 + 32;
    /// `read(0, %esp, 1)`, then `exit(0)`.
    const CODE: [u8; 15] = [0xb0, 3, 0x31, 0xdb, 0x89, 0xe1, 0xb2, 1, 0xcd, 0x80, 0x6a, 1, 0x58, 0xcd, 0x80];
    let (mut program, size) = (b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(), HEADERS + CODE.len() as u32);
    program.u16(2).u16(3).u32(1).u32(BASE + HEADERS).u32(52).u64(0).u16(52).u16(32).u16(1).put(&[0; 6]);
    program.u32(1).u32(0).u32(BASE).u32(BASE).u32(size).u32(size).u32(5).u32(4096).put(&CODE);
    let program = memory_file(&program)?;
    let mut child =
        Command::new(format!("/proc/self/fd/{}", program.as_raw_fd())).stdin(Stdio::piped()).spawn().ok()?;
    // It counts as started before the kernel has mapped everything.
    let vdso = (0..1000).find_map(|_| {
        std::thread::sleep(Duration::from_millis(1));
        vdso_of(&child.id().to_string())
    });
    // This closes its input. The supervisor of a command may reap it first.
    let _ = child.wait();
    vdso
}
