//! Opens files that may hold code, and says which code they hold.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::elf;
use crate::stream::BuildId;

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

/// A copy of this process's vDSO, which is that of every 64-bit process on this kernel.
pub fn own_vdso() -> Option<File> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let (start, end) = maps.lines().find(|line| line.ends_with(" [vdso]"))?.split_once(' ')?.0.split_once('-')?;
    let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
    let mut bytes = vec![0; (end - start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
    let mut copy = File::from(memfd_create("vdso", MFdFlags::MFD_CLOEXEC).ok()?);
    copy.write_all(&bytes).ok()?;
    Some(copy)
}
