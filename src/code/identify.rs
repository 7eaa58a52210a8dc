//! Says which code a file holds, and copies the vDSO, which is in none.

use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::elf;
use super::files::first_available;
use crate::stream::bytes::Put;
use crate::stream::{BuildId, Code, Map, Unavailable};
use crate::units::Address;

/// The id of an ELF file's content. A file of another kind is as good as none.
pub fn identify(file: &File) -> Result<BuildId, Unavailable> {
    match elf::Headers::read(file) {
        Some(elf::Headers { build_id: Some(id), .. }) => Ok(id),
        Some(_) => Ok(content_hash(file)?),
        None => {
            let mut magic = [0; 4];
            file.read_at(&mut magic, 0)?;
            Err(if magic == object::elf::ELFMAG { Unavailable::Damaged } else { Unavailable::NotFound })
        }
    }
}

/// Whether `file` is the one that goes by `id`. The second of two files with one build-id goes by its content.
pub fn goes_by(file: &File, id: BuildId) -> Result<bool, Unavailable> {
    Ok(identify(file)?.matches(id) || (id.as_bytes().len() == BuildId::MAX_LENGTH && content_hash(file)? == id))
}

pub fn content_hash(file: &File) -> io::Result<BuildId> {
    let mut hash = sha1_smol::Sha1::new();
    let mut buffer = vec![0; 1 << 16];
    let mut offset = 0;
    loop {
        match file.read_at(&mut buffer, offset)? {
            0 => return Ok(BuildId::of_digest(hash.digest().bytes())),
            length => {
                hash.update(&buffer[..length]);
                offset += length as u64;
            }
        }
    }
}

/// A file that holds `bytes`, and has no name.
pub fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("ptscope", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes)?;
    Ok(file)
}

/// A copy of the vDSO that this kernel gives to the kind of process in which it would lie at `start`.
pub fn own_vdso(start: Address) -> Result<Code, Unavailable> {
    let file = if start.0 > u32::MAX.into() { vdso_of(std::process::id()) } else { vdso32() }?;
    Ok(Code::of_elf(identify(&file)?, Map::VDSO.as_ref(), file.into(), None))
}

fn vdso_of(process: u32) -> Result<File, Unavailable> {
    let maps = std::fs::read(format!("/proc/{process}/maps"))?;
    let range = vdso_range(&String::from_utf8_lossy(&maps)).ok_or(Unavailable::NotFound)?;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    // A process that has given up its privilege may not open its own `/proc/PID/mem`.
    let source = [RemoteIoVec { base: range.start as usize, len: bytes.len() }];
    process_vm_readv(Pid::from_raw(process as i32), &mut [IoSliceMut::new(&mut bytes)], &source)
        .map_err(io::Error::from)?;
    Ok(memory_file(&bytes)?)
}

fn vdso_range(maps: &str) -> Option<std::ops::Range<u64>> {
    let line = maps.lines().find(|line| line.ends_with(" [vdso]"))?;
    let (start, end) = line.split_once(' ')?.0.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Only a 32-bit process has it, and a traced one may be gone or may have changed it. So we start one that waits.
fn vdso32() -> Result<File, Unavailable> {
    const BASE: u32 = 0x0804_8000;
    const HEADERS: u32 = 52 + 32;
    /// `read(0, %esp, 1)`, then `exit(0)`.
    const CODE: [u8; 15] = [0xb0, 3, 0x31, 0xdb, 0x89, 0xe1, 0xb2, 1, 0xcd, 0x80, 0x6a, 1, 0x58, 0xcd, 0x80];
    let size = HEADERS + CODE.len() as u32;
    let mut program = b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    program.u16(2).u16(3).u32(1).u32(BASE + HEADERS).u32(52).u64(0).u16(52).u16(32).u16(1).put(&[0; 6]);
    program.u32(1).u32(0).u32(BASE).u32(BASE).u32(size).u32(size).u32(5).u32(4096).put(&CODE);
    let program = memory_file(&program)?;
    let mut child = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd())).stdin(Stdio::piped()).spawn()?;
    // It counts as started before the kernel has mapped everything.
    let vdso = first_available((0..1000).map(|_| {
        std::thread::sleep(Duration::from_millis(1));
        vdso_of(child.id())
    }));
    // This closes its input. The single-stepper may reap it first.
    let _ = child.wait();
    vdso
}
