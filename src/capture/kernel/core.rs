//! Reads the running kernel's memory, and its build-ids.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::code::{Extent, Headers};
use crate::host::Host;
use crate::privilege::KernelFile;
use crate::stream::BuildId;
use crate::stream::bytes::Fields;
use crate::units::{Address, ObjectAddress};

pub(super) const PAGE: u64 = 4096;

/// /proc/kcore.
#[derive(Debug)]
pub(super) struct Core {
    pub(super) file: File,
    pub(super) segments: Vec<Extent>,
}

impl Core {
    pub(super) fn open() -> Option<Core> {
        let file = Host::this_machine().open(KernelFile::Kcore).ok()?;
        Some(Core { segments: Headers::read(&file)?.segments, file })
    }

    /// What is not mapped reads as zeros.
    pub(super) fn read(&self, address: Address, length: u64) -> Option<Vec<u8>> {
        let segment = self.segments.iter().find(|segment| segment.addresses().contains(&ObjectAddress(address.0)))?;
        let mut bytes = vec![0; length.min(1 << 30) as usize];
        self.file.read_exact_at(&mut bytes, segment.offset.0 + (address.0 - segment.address.0)).ok().map(|()| bytes)
    }

    /// The length of the code at `start`, at most `limit`. It ends at a page of zeros or a long run of INT3 padding.
    pub(super) fn code_length(&self, start: Address, limit: u64) -> u64 {
        let mut length = 0;
        while length < limit {
            let step = PAGE - start.plus(length).0 % PAGE;
            let bytes = self.read(start.plus(length), step.min(limit - length)).unwrap_or_default();
            if bytes.iter().all(|&byte| byte == 0) {
                break;
            } else if let Some(padding) = memchr::memmem::find(&bytes, &[0xcc; 256]) {
                return length + padding as u64 + 1;
            }
            length += bytes.len() as u64;
        }
        length
    }

    /// The addresses that a table of patch sites lists. Each entry starts with a 32-bit offset from itself to its site.
    pub(super) fn sites(&self, table: Range<Address>, entry_size: u64) -> Vec<Address> {
        let bytes = self.read(table.start, table.end.0.saturating_sub(table.start.0).min(16 << 20)).unwrap_or_default();
        let site = |(entry, index): (&[u8], u64)| {
            Some(table.start.plus(index * entry_size).plus(Fields(entry).u32()? as i32 as u64))
        };
        bytes.chunks_exact(entry_size as usize).zip(0..).filter_map(site).collect()
    }
}

/// The GNU build-id among the ELF notes in the file at `path`.
pub(super) fn build_id(path: impl AsRef<Path>) -> Option<BuildId> {
    const NT_GNU_BUILD_ID: u32 = 3;
    let notes = std::fs::read(path).ok()?;
    let mut fields = Fields(&notes);
    loop {
        let name_size = fields.u32()? as usize;
        let size = fields.u32()? as usize;
        let kind = fields.u32()?;
        let name = fields.take(name_size.next_multiple_of(4))?;
        let content = fields.take(size.next_multiple_of(4))?;
        if name == b"GNU\0" && kind == NT_GNU_BUILD_ID {
            return BuildId::new(&content[..size]);
        }
    }
}
