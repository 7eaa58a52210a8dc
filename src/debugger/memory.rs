//! What is known of the process's memory: its code, and the other parts of its files that cannot be written.

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use super::process::Process;
use crate::code::{Catalog, Extent, Mapping, Object, Place};
use crate::units::{Address, FileOffset, ObjectAddress};

/// The program headers lie within so many bytes of a file's start.
const HEADERS_SIZE: u64 = 64 << 10;

/// An ELF file where the process has loaded it.
pub struct LoadedFile {
    pub object: Arc<Object>,
    pub file: Arc<File>,
    /// What loading has added to its addresses.
    pub bias: u64,
    pub entry: Address,
    pub dynamic: Option<Address>,
    /// Where its program headers are, and how many.
    pub headers: (Address, usize),
    read_only: Vec<Extent>,
}

impl LoadedFile {
    /// `None` for code that is in no 64-bit ELF file.
    fn of(mapping: &Mapping) -> Option<LoadedFile> {
        let (object, _) = mapping.code.as_ref().ok()?;
        let file = object.files()?.code.open().ok()?;
        let start = Extent {
            offset: FileOffset(0),
            address: ObjectAddress(0),
            size: file.metadata().ok()?.len().min(HEADERS_SIZE),
        };
        let bytes = start.read(&file)?;
        let header = FileHeader64::<LE>::parse(&bytes[..]).ok()?;
        let all = header.program_headers(LE, &bytes[..]).ok()?;
        let loads = all.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
        let extent = |segment: &elf::ProgramHeader64<LE>| Extent {
            offset: FileOffset(segment.p_offset(LE)),
            address: ObjectAddress(segment.p_vaddr(LE)),
            size: segment.p_filesz(LE),
        };
        let mapped = mapping.offset_of(mapping.addresses().start);
        let mut code = loads.clone().filter(|segment| segment.p_flags(LE).contains(elf::PF_X)).map(extent);
        let code = code.find(|code| mapped.0 < code.offset.0.saturating_add(code.size))?;
        let bias = mapping.base().plus(code.offset.0).0.wrapping_sub(code.address.0);
        let (first, at) = (extent(loads.clone().next()?), |address: u64| Address(address).plus(bias));
        Some(LoadedFile {
            object: Arc::clone(object),
            bias,
            entry: at(header.e_entry(LE)),
            dynamic: all
                .iter()
                .find(|segment| segment.p_type(LE) == elf::PT_DYNAMIC)
                .map(|segment| at(segment.p_vaddr(LE))),
            headers: (at(first.address.0.wrapping_sub(first.offset.0)).plus(header.e_phoff(LE)), all.len()),
            read_only: loads.filter(|segment| !segment.p_flags(LE).contains(elf::PF_W)).map(extent).collect(),
            file,
        })
    }

    pub fn own_address(&self, address: Address) -> ObjectAddress {
        ObjectAddress(address.0.wrapping_sub(self.bias))
    }

    /// Where the file has the bytes from `address` on, and how many.
    fn locate(&self, address: Address) -> Option<(FileOffset, u64)> {
        let own = self.own_address(address);
        let extent = self.read_only.iter().find(|extent| extent.addresses().contains(&own))?;
        let skipped = own.0 - extent.address.0;
        Some((FileOffset(extent.offset.0.saturating_add(skipped)), extent.size - skipped))
    }

    fn overlaps(&self, other: &LoadedFile) -> bool {
        let starts_in = |a: &LoadedFile, b: &LoadedFile| {
            a.read_only.iter().any(|own| b.locate(Address(own.address.0).plus(a.bias)).is_some())
        };
        starts_in(self, other) || starts_in(other, self)
    }
}

pub struct Memory {
    /// The program comes first.
    pub files: Vec<LoadedFile>,
    /// The paths of those that are left out, since one has taken the place of another.
    pub displaced: Vec<String>,
    mappings: Vec<Mapping>,
    pub catalog: Catalog,
    sigreturn: OnceCell<Option<Address>>,
}

impl Memory {
    pub fn new(process: &Process<'_>) -> Result<Memory> {
        let mut all = Vec::<LoadedFile>::new();
        for file in process.mappings.iter().filter_map(LoadedFile::of) {
            all.extend(
                all.iter().all(|known| (known.object.id, known.bias) != (file.object.id, file.bias)).then_some(file),
            );
        }
        let is_alone =
            Vec::from_iter(all.iter().map(|file| all.iter().filter(|other| file.overlaps(other)).count() <= 1));
        let (alone, displaced): (Vec<_>, Vec<_>) = all.into_iter().zip(is_alone).partition(|&(_, is_alone)| is_alone);
        let files = Vec::from_iter(alone.into_iter().map(|(file, _)| file));
        ensure!(
            !files.is_empty(),
            "process {} has run no 64-bit program whose file is at hand; choose another with --tid, or see `ptscope report` for what is missing",
            process.pid
        );
        Ok(Memory {
            files,
            displaced: displaced.iter().map(|(file, _)| file.object.path.display().to_string()).collect(),
            mappings: process.mappings.clone(),
            catalog: process.index.starts.catalog(),
            sigreturn: OnceCell::new(),
        })
    }

    pub fn file_at(&self, address: Address) -> Option<usize> {
        self.files.iter().position(|file| file.locate(address).is_some())
    }

    fn mappings_at(&self, address: Address) -> impl Iterator<Item = &Mapping> {
        self.mappings.iter().filter(move |mapping| mapping.addresses().contains(&address))
    }

    /// There are several if one code has taken the place of another.
    pub fn places_at(&self, address: Address) -> impl Iterator<Item = Place> {
        self.mappings_at(address).filter_map(move |mapping| {
            Some(mapping.code.as_ref().ok()?.0.image().ok()?.text(mapping.offset_of(address))?.place)
        })
    }

    /// `None` unless the process has had its code at exactly one address.
    pub fn address_of(&mut self, place: Place) -> Option<Address> {
        let (object, offset) = self.catalog.origin(place)?;
        let own =
            self.mappings.iter().filter(|mapping| mapping.code.as_ref().is_ok_and(|(found, _)| found.id == object));
        let mut all = own.map(|mapping| mapping.base().plus(offset.0));
        let first = all.next()?;
        all.all(|other| other == first).then_some(first)
    }

    /// Fills as much of `buffer` as is known from `address` on, and returns how much that is.
    pub fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        let Some(file) = self.file_at(address).map(|index| &self.files[index]) else {
            return self.read_generated(address, buffer).unwrap_or(0);
        };
        let Some((offset, available)) = file.locate(address) else { return 0 };
        let length = buffer.len().min(available as usize);
        // Text that was patched has had two values.
        let edits =
            self.mappings_at(address).filter_map(Mapping::edits).filter_map(|edits| edits.parts_from(offset).first());
        let unchanged = edits.map(|part| part.offset.0.saturating_sub(offset.0) as usize).fold(length, usize::min);
        file.file.read_at(&mut buffer[..unchanged], offset.0).unwrap_or(0)
    }

    fn read_generated(&self, address: Address, buffer: &mut [u8]) -> Option<usize> {
        let [mapping] = Vec::from_iter(self.mappings_at(address))[..] else { return None };
        let bytes = mapping.code.as_ref().ok()?.0.image().ok()?.text(mapping.offset_of(address))?.bytes;
        let length = bytes.len().min(buffer.len());
        buffer[..length].copy_from_slice(&bytes[..length]);
        Some(length)
    }

    /// The code to which signal handlers return: `mov $15, %rax; syscall`. gdb knows a signal's frame by it.
    pub fn sigreturn(&self) -> Option<Address> {
        *self.sigreturn.get_or_init(|| self.find_sigreturn())
    }

    fn find_sigreturn(&self) -> Option<Address> {
        const CODE: &[u8] = b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
        // The dynamic loader has a copy that nothing uses, and is mapped before libc.
        self.mappings.iter().rev().filter(|mapping| self.file_at(mapping.addresses().start).is_some()).find_map(
            |mapping| {
                let (image, start) = (mapping.code.as_ref().ok()?.0.image().ok()?, mapping.addresses().start);
                let (skipped, text) = (0..4096)
                    .find_map(|skipped| Some((skipped, image.text(mapping.offset_of(start.plus(skipped)))?)))?;
                Some(start.plus(skipped + memchr::memmem::find(text.bytes, CODE)? as u64))
            },
        )
    }
}
