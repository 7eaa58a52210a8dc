//! Executable files, each loaded once, when its code first runs.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::elf::{Extent, Headers, Section};
use super::functions::Functions;
use crate::stream::{BuildId, Code, Content, Memory};
use crate::units::{FileOffset, ObjectAddress};

/// Tells objects apart within one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId(u32);

/// Tells functions apart within one stream. Ids are handed out as objects are loaded, so their
/// order means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub u32);

impl FunctionId {
    /// Users of ids may put the bits from here up to other use.
    pub const LIMIT: u32 = 1 << 26;
}

/// A point in the code, wherever it is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub function: FunctionId,
    /// Bytes from the function's start.
    pub offset: u32,
}

impl Place {
    pub fn is_entry(self) -> bool {
        self.offset == 0
    }
}

/// The code of one object, from one point to the end of its segment.
pub struct Text<'a> {
    pub bytes: &'a [u8],
    pub place: Place,
    /// How many of the bytes belong to the function at `place`.
    pub function_bytes: usize,
    /// Whether arriving here enters a function, as opposed to a part of one.
    pub is_entry: bool,
}

/// An object's code and functions.
#[derive(Debug)]
pub struct Image {
    segments: Vec<(Extent, Vec<u8>)>,
    pub(super) sections: Vec<Section>,
    pub(super) functions: Functions,
    pub(super) first_function: u32,
    pub(super) build_id: Option<BuildId>,
}

impl Image {
    fn read(file: &File, id: BuildId, ids: &AtomicU32) -> Option<Image> {
        // The file may have been overwritten since it was opened.
        let headers =
            Headers::read(file).filter(|headers| headers.build_id.is_none_or(|found| found.padded() == id.padded()))?;
        // Overlapping segments must not multiply the size of a file.
        let mut budget = file.metadata().ok()?.len();
        let mut segments = Vec::new();
        for &extent in &headers.segments {
            budget = budget.checked_sub(extent.size)?;
            segments.push((extent, extent.read(file)?));
        }
        let functions = Functions::read(file, &headers);
        let first_function = reserve(ids, &functions)?;
        Some(Image { segments, sections: headers.sections, functions, first_function, build_id: headers.build_id })
    }

    fn of_memory(memory: &Memory, ids: &AtomicU32) -> Option<Image> {
        let extent = Extent { offset: FileOffset(0), address: ObjectAddress(0), size: memory.bytes.len() as u64 };
        let functions = Functions::unknown();
        let first_function = reserve(ids, &functions)?;
        Some(Image {
            segments: vec![(extent, memory.bytes.clone())],
            sections: Vec::new(),
            functions,
            first_function,
            build_id: None,
        })
    }

    fn segment(&self, offset: FileOffset) -> Option<&(Extent, Vec<u8>)> {
        self.segments.iter().find(|(extent, _)| offset.0.wrapping_sub(extent.offset.0) < extent.size)
    }

    /// Whether both lie in one executable segment, so that loading keeps their distance.
    pub fn holds_together(&self, a: FileOffset, b: FileOffset) -> bool {
        self.segment(a).is_some_and(|(extent, _)| b.0.wrapping_sub(extent.offset.0) < extent.size)
    }

    /// `None` outside the executable segments.
    pub fn text(&self, offset: FileOffset) -> Option<Text<'_>> {
        let (extent, bytes) = self.segment(offset)?;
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
        })
    }
}

/// The first of as many new ids as there are `functions`.
fn reserve(ids: &AtomicU32, functions: &Functions) -> Option<u32> {
    let count = u32::try_from(functions.len()).ok()?;
    let after = |first: u32| first.checked_add(count).filter(|&end| end <= FunctionId::LIMIT);
    ids.fetch_update(Ordering::Relaxed, Ordering::Relaxed, after).ok()
}

/// An executable file, shared by every process that maps the same content.
#[derive(Debug)]
pub struct Object {
    pub id: ObjectId,
    /// The path under which it was first mapped.
    pub path: PathBuf,
    build: BuildId,
    content: Content,
    image: OnceLock<Option<Image>>,
    function_ids: Arc<AtomicU32>,
}

impl Object {
    /// Reads the file on first use. `None` if it is damaged or another build.
    pub fn image(&self) -> Option<&Image> {
        let load = || match &self.content {
            Content::Elf(file) => Image::read(file, self.build, &self.function_ids),
            Content::Memory(memory) => Image::of_memory(memory, &self.function_ids),
            Content::WrongBuild => None,
        };
        self.image.get_or_init(load).as_ref()
    }

    pub(super) fn loaded_image(&self) -> Option<&Image> {
        self.image.get()?.as_ref()
    }

    pub fn is_wrong_build(&self) -> bool {
        matches!(self.content, Content::WrongBuild)
    }
}

/// The objects of one stream.
#[derive(Debug, Default)]
pub struct Library {
    objects: FxHashMap<BuildId, Arc<Object>>,
    function_ids: Arc<AtomicU32>,
}

impl Library {
    /// `None` if the object is known already.
    pub fn add(&mut self, code: Code) -> Option<Arc<Object>> {
        if self.objects.contains_key(&code.id) {
            return None;
        }
        let object = Arc::new(Object {
            id: ObjectId(self.objects.len() as u32),
            path: code.path,
            build: code.id,
            content: code.content,
            image: OnceLock::new(),
            function_ids: Arc::clone(&self.function_ids),
        });
        self.objects.insert(code.id, Arc::clone(&object));
        Some(object)
    }

    pub fn get(&self, id: BuildId) -> Option<Arc<Object>> {
        self.objects.get(&id).cloned()
    }
}
