//! An object's code and functions, in memory.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::elf::{Extent, Headers};
use super::functions::Functions;
use super::place::{FunctionId, Place, Role};
use crate::stream::{BuildId, Fidelity, Memory, Owner, Part, printable, printable_path};
use crate::units::{FileOffset, ObjectAddress};
use crate::x86::Mode;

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
    /// By segment.
    Read(Vec<Vec<u8>>),
    Memory(Arc<Memory>),
}

/// An object's code and functions.
#[derive(Debug)]
pub struct Image {
    /// In order of offset.
    segments: Vec<Extent>,
    bytes: Bytes,
    /// What each range of addresses is known as.
    pub(super) owners: Vec<(Extent, Owner)>,
    pub(super) functions: Functions,
    pub(super) first_function: u32,
    pub(super) build_id: Option<BuildId>,
    pub(super) mode: Mode,
}

impl Image {
    pub(super) fn read(
        path: &Path,
        build: BuildId,
        file: &File,
        debug: Option<&File>,
        ids: &AtomicU32,
    ) -> Option<Image> {
        // The file may have been overwritten since it was opened.
        let is_same = |headers: &Headers| headers.build_id.is_none_or(|found| found.padded() == build.padded());
        let mut headers = Headers::read(file).filter(is_same)?;
        headers.segments.sort_by_key(|extent| extent.offset);
        // Overlapping segments must not multiply the size of a file.
        let mut budget = file.metadata().ok()?.len();
        let mut bytes = Vec::new();
        for &extent in &headers.segments {
            budget = budget.checked_sub(extent.size)?;
            bytes.push(extent.read(file)?);
        }
        let functions = Functions::read(file, &headers, debug);
        let Headers { build_id, mode, segments, sections, .. } = headers;
        let owners = sections.iter().filter(|section| section.executable).map(|section| {
            let (object, name) = (printable_path(path), Some(printable(&section.name)));
            (section.extent, Owner { object, section: name, build_id, address: section.extent.address })
        });
        let first_function = reserve(ids, &functions)?;
        Some(Image {
            segments,
            bytes: Bytes::Read(bytes),
            owners: owners.collect(),
            functions,
            first_function,
            build_id,
            mode,
        })
    }

    /// Its addresses are its offsets.
    pub(super) fn of_memory(memory: &Arc<Memory>, ids: &AtomicU32) -> Option<Image> {
        let extent = |part: &Part| Extent {
            offset: part.offset,
            address: ObjectAddress(part.offset.0),
            size: part.bytes.len() as u64,
        };
        let segments: Vec<Extent> = memory.parts.iter().map(extent).collect();
        let owners = memory.parts.iter().filter_map(|part| Some((extent(part), part.owner.clone()?))).collect();
        let functions = Functions::of_memory(&segments, &memory.symbols);
        let (first_function, bytes) = (reserve(ids, &functions)?, Bytes::Memory(Arc::clone(memory)));
        Some(Image { segments, bytes, owners, functions, first_function, build_id: None, mode: Mode::Bits64 })
    }

    pub(super) fn memory(&self) -> Option<&Memory> {
        if let Bytes::Memory(memory) = &self.bytes { Some(memory) } else { None }
    }

    /// Whether zeros stand for bytes that are not known.
    pub fn has_holes(&self) -> bool {
        self.fidelity() != Fidelity::Exact
    }

    pub(super) fn fidelity(&self) -> Fidelity {
        self.memory().map_or(Fidelity::Exact, |memory| memory.fidelity)
    }

    fn segment(&self, offset: FileOffset) -> Option<usize> {
        let index = self.segments.partition_point(|extent| extent.offset <= offset).checked_sub(1)?;
        (offset.0 - self.segments[index].offset.0 < self.segments[index].size).then_some(index)
    }

    /// Whether both are code, and loading keeps their distance.
    pub fn holds_together(&self, a: FileOffset, b: FileOffset) -> bool {
        self.segment(a).zip(self.segment(b)).is_some_and(|(a, b)| a == b || self.memory().is_some())
    }

    pub(super) fn offset_of(&self, address: ObjectAddress) -> Option<FileOffset> {
        let extent = self.segments.iter().find(|extent| extent.addresses().contains(&address))?;
        Some(FileOffset(extent.offset.0 + (address.0 - extent.address.0)))
    }

    /// `None` outside the executable segments.
    pub fn text(&self, offset: FileOffset) -> Option<Text<'_>> {
        let segment = self.segment(offset)?;
        let (extent, bytes) = match &self.bytes {
            Bytes::Read(bytes) => (self.segments[segment], &bytes[segment]),
            Bytes::Memory(memory) => (self.segments[segment], &memory.parts[segment].bytes),
        };
        let into_segment = offset.0 - extent.offset.0;
        let address = ObjectAddress(extent.address.0.checked_add(into_segment)?);
        let index = self.functions.index_of(address);
        let range = self.functions.range(index);
        let function = FunctionId(self.first_function + index as u32);
        Some(Text {
            bytes: &bytes[into_segment as usize..],
            place: Place { function, offset: (address.0 - range.start.0) as u32 },
            function_bytes: (range.end.0 - address.0) as usize,
            is_entry: address == range.start && !self.functions.is_cold_part(index),
            role: self.functions.role(index),
        })
    }
}

/// The first of as many new ids as there are `functions`.
fn reserve(ids: &AtomicU32, functions: &Functions) -> Option<u32> {
    let count = u32::try_from(functions.len()).ok()?;
    let after = |first: u32| first.checked_add(count).filter(|&end| end <= 1 << FunctionId::INDEX_BITS);
    ids.fetch_update(Ordering::Relaxed, Ordering::Relaxed, after).ok()
}
