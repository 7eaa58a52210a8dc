//! An object's code and functions, in memory.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use super::elf::{Extent, Headers};
use super::functions::Functions;
use super::identify::goes_by;
use super::place::{FunctionId, Place};
use super::role::Role;
use crate::stream::{
    BuildId, CodeFile, ElfFiles, Fidelity, Memory, Owner, Part, Unavailable, printable, printable_path,
};
use crate::units::{FileOffset, ObjectAddress};
use crate::x86::{self, Mode};

/// The code of one object, from one point to the end of its segment.
pub struct Text<'a> {
    pub bytes: &'a [u8],
    pub place: Place,
    /// How many of the bytes belong to the function at `place`.
    pub function_bytes: usize,
    /// Whether arriving here enters a function, as opposed to a part of one.
    pub is_entry: bool,
    pub role: Role,
}

#[derive(Debug)]
enum Bytes {
    /// The bytes of each segment, read from a file.
    Read(Vec<Vec<u8>>),
    Memory(Arc<Memory>),
}

/// An object's code and functions.
#[derive(Debug)]
pub struct Image {
    /// In order of offset.
    pub(super) segments: Vec<Extent>,
    bytes: Bytes,
    /// The object and the section that each range of addresses belongs to.
    pub(super) owners: Vec<(Extent, Owner)>,
    pub(super) functions: Functions,
    /// The id of the function at index 0. The others follow it.
    pub first_function: u32,
    pub(super) build_id: Option<BuildId>,
    /// Whether there is DWARF for it, which has yet to be read.
    pub has_lines: bool,
    /// Whether its file lacks the end, and with it the symbols.
    pub(super) is_cut_short: bool,
    pub(super) mode: Mode,
    /// Where a program starts.
    pub(super) entry: Option<FileOffset>,
}

impl Image {
    pub(super) fn read(path: &Path, build: BuildId, files: &ElfFiles, ids: &FunctionIds) -> Result<Image, Unavailable> {
        let file = files.code.open()?;
        let mut headers = Headers::read(&file).ok_or(Unavailable::Damaged)?;
        // A file that has stayed open may still have been overwritten.
        if headers.build_id.is_some_and(|found| !found.matches(build)) && !goes_by(&file, build)? {
            return Err(Unavailable::Replaced);
        }
        headers.segments.sort_by_key(|extent| extent.offset);
        // Overlapping segments must not multiply the size of a file.
        let mut budget = file.metadata()?.len();
        let mut bytes = Vec::new();
        for &extent in &headers.segments {
            budget = budget.checked_sub(extent.size).ok_or(Unavailable::Damaged)?;
            bytes.push(extent.read(&file).ok_or(Unavailable::Damaged)?);
        }
        let debug = files.debug.as_ref().map(CodeFile::open).transpose()?;
        let mut functions = Functions::read(&file, &headers, debug.as_deref());
        functions.name_implementations(|resolver| computed_addresses(resolver, &headers, &bytes));
        let has_lines = debug.is_some() || headers.section(".debug_line").is_some();
        let Headers { build_id, mode, segments, sections, entry, is_cut_short, .. } = headers;
        let owners = sections.iter().filter(|section| section.executable).map(|section| {
            let owner = Owner {
                object: printable_path(path),
                section: Some(printable(&section.name)),
                build_id,
                address: section.extent.address,
            };
            (section.extent, owner)
        });
        Ok(Image {
            entry: offset_among(&segments, entry),
            segments,
            bytes: Bytes::Read(bytes),
            owners: owners.collect(),
            first_function: ids.reserve(functions.len())?,
            functions,
            build_id,
            has_lines,
            is_cut_short: is_cut_short && debug.is_none(),
            mode,
        })
    }

    /// The image of code that has no file. Its addresses are the same as its offsets.
    pub(super) fn of_memory(memory: &Arc<Memory>, ids: &FunctionIds) -> Result<Image, Unavailable> {
        let extent = |part: &Part| Extent {
            offset: part.offset,
            address: ObjectAddress(part.offset.0),
            size: part.bytes.len() as u64,
        };
        let segments: Vec<Extent> = memory.parts.iter().map(extent).collect();
        let owners = memory.parts.iter().filter_map(|part| Some((extent(part), part.owner.clone()?))).collect();
        let functions = Functions::of_memory(&segments, &memory.symbols);
        let first_function = ids.reserve(functions.len())?;
        let bytes = Bytes::Memory(Arc::clone(memory));
        Ok(Image {
            segments,
            bytes,
            owners,
            functions,
            first_function,
            build_id: None,
            has_lines: !memory.lines.is_empty(),
            is_cut_short: false,
            mode: Mode::Bits64,
            entry: None,
        })
    }

    pub fn memory(&self) -> Option<&Memory> {
        if let Bytes::Memory(memory) = &self.bytes { Some(memory) } else { None }
    }

    /// Whether zeros stand for bytes that are not known.
    pub fn has_holes(&self) -> bool {
        self.memory().is_some_and(|memory| memory.fidelity != Fidelity::Exact)
    }

    /// Whether it is a snapshot that was not compared with the next, as in the recordings of commit 97c5467.
    pub(super) fn is_unwatched(&self) -> bool {
        self.memory().is_some_and(|memory| memory.fidelity == Fidelity::Snapshot && memory.unsettled.is_none())
    }

    fn segment(&self, offset: FileOffset) -> Option<usize> {
        let index = self.segments.partition_point(|extent| extent.offset <= offset).checked_sub(1)?;
        (offset.0 - self.segments[index].offset.0 < self.segments[index].size).then_some(index)
    }

    /// Whether both offsets are in code, and are as far apart in memory as they are here.
    pub fn holds_together(&self, a: FileOffset, b: FileOffset) -> bool {
        self.segment(a).zip(self.segment(b)).is_some_and(|(a, b)| a == b || self.memory().is_some())
    }

    pub(super) fn offset_of(&self, address: ObjectAddress) -> Option<FileOffset> {
        offset_among(&self.segments, address)
    }

    /// `None` outside the executable segments.
    pub fn text(&self, offset: FileOffset) -> Option<Text<'_>> {
        let segment = self.segment(offset)?;
        let extent = self.segments[segment];
        let bytes = match &self.bytes {
            Bytes::Read(bytes) => &bytes[segment],
            Bytes::Memory(memory) => &memory.parts[segment].bytes,
        };
        let into_segment = offset.0 - extent.offset.0;
        let address = ObjectAddress(extent.address.0.checked_add(into_segment)?);
        let index = self.functions.index_of(address);
        let end = self.functions.range(index).end;
        let index = self.functions.owner_of_padding(index).unwrap_or(index);
        let range = self.functions.range(index);
        let function = FunctionId(self.first_function + index as u32);
        Some(Text {
            bytes: &bytes[into_segment as usize..],
            place: Place { function, offset: address.0.wrapping_sub(range.start.0) as u32 },
            function_bytes: (end.0 - address.0) as usize,
            is_entry: address <= range.start && !self.functions.is_cold_part(index),
            role: self.functions.role(index),
        })
    }
}

fn offset_among(segments: &[Extent], address: ObjectAddress) -> Option<FileOffset> {
    let extent = segments.iter().find(|extent| extent.addresses().contains(&address))?;
    Some(FileOffset(extent.offset.0 + (address.0 - extent.address.0)))
}

/// The addresses of code that the instructions in `range` put into a register. `bytes` are those of each segment.
fn computed_addresses(range: Range<ObjectAddress>, headers: &Headers, bytes: &[Vec<u8>]) -> Vec<ObjectAddress> {
    const MAX_BYTES: u64 = 4096;
    let segment_of =
        |address: ObjectAddress| headers.segments.iter().position(|each| each.addresses().contains(&address));
    let Some(segment) = segment_of(range.start) else { return Vec::new() };
    let code = &bytes[segment][(range.start.0 - headers.segments[segment].address.0) as usize..];
    let code = &code[..code.len().min((range.end.0 - range.start.0).min(MAX_BYTES) as usize)];
    let addresses = x86::loaded_addresses(code, range.start.0, headers.mode).map(ObjectAddress);
    addresses.filter(|&address| address.0 != 0 && segment_of(address).is_some()).collect()
}

/// Hands out the ids of one object's functions: the same ones each time that it is read.
#[derive(Debug)]
pub(super) struct FunctionIds {
    /// Shared by all objects of a stream.
    next: Arc<AtomicU32>,
    reserved: OnceLock<Range<u32>>,
}

impl FunctionIds {
    pub fn new(next: Arc<AtomicU32>) -> FunctionIds {
        FunctionIds { next, reserved: OnceLock::new() }
    }

    /// The first of `count` ids.
    fn reserve(&self, count: usize) -> Result<u32, Unavailable> {
        // The count differs if a debug file has come or gone since the last time.
        if let Some(reserved) = self.reserved.get().filter(|reserved| reserved.len() == count) {
            return Ok(reserved.start);
        }
        let count = u32::try_from(count).map_err(|_| Unavailable::TooManyFunctions)?;
        let after = |first: u32| first.checked_add(count).filter(|&end| end <= 1 << FunctionId::INDEX_BITS);
        let first = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, after);
        let first = first.map_err(|_| Unavailable::TooManyFunctions)?;
        self.reserved.get_or_init(|| first..first + count);
        Ok(first)
    }
}
