//! Executable files, each loaded once, when its code first runs.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use serde::Serialize;

use super::elf::{Extent, Headers};
use super::functions::Functions;
use crate::stream::{BuildId, Code, Content, Fidelity, Memory, Owner, Part, printable, printable_path};
use crate::units::{FileOffset, ObjectAddress};
use crate::x86::Mode;

/// The privilege at which code ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Space {
    /// A program's own code.
    User,
    /// The kernel's code.
    Kernel,
    /// A guest's code in the lower half of its addresses.
    GuestUser,
    /// A guest's code in the upper half.
    GuestKernel,
}

impl Space {
    pub(crate) const ALL: [Space; 4] = [Space::User, Space::Kernel, Space::GuestUser, Space::GuestKernel];

    pub(crate) fn of(is_kernel: bool, is_guest: bool) -> Space {
        Space::ALL[usize::from(is_kernel) + 2 * usize::from(is_guest)]
    }

    pub(crate) fn is_kernel(self) -> bool {
        matches!(self, Space::Kernel | Space::GuestKernel)
    }

    pub(crate) fn is_guest(self) -> bool {
        matches!(self, Space::GuestUser | Space::GuestKernel)
    }

    /// The name in JSON.
    pub fn name(self) -> &'static str {
        ["user", "kernel", "guest-user", "guest-kernel"][self as usize]
    }

    /// What flame graph tools expect after the name of a frame.
    pub(crate) fn suffix(self) -> &'static str {
        ["", "_[k]", "_[g]", "_[g]"][self as usize]
    }
}

/// Tells objects apart within one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u32);

/// Tells functions apart within one stream. Ids are handed out as objects are loaded, so their
/// order means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub u32);

impl FunctionId {
    /// Users of ids may put the bits from here up to other use.
    pub const LIMIT: u32 = 1 << 26;
    /// The bits beneath those of the space.
    const INDEX_BITS: u32 = 24;

    /// The same code is another function in each space.
    pub fn in_space(self, space: Space) -> FunctionId {
        FunctionId(self.index() | (space as u32) << FunctionId::INDEX_BITS)
    }

    pub fn space(self) -> Space {
        Space::ALL[(self.0 >> FunctionId::INDEX_BITS) as usize % 4]
    }

    pub(super) fn index(self) -> u32 {
        self.0 & ((1 << FunctionId::INDEX_BITS) - 1)
    }
}

/// What a function does that following the flow must know of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// It stands in for one indirect branch or return, to steer speculation.
    Thunk,
    /// With it the kernel begins to leave a thread, and records that.
    SwitchOut,
    /// In it the kernel leaves one thread for another.
    Switch,
}

impl Role {
    /// Whether it matters only on entry, in the host's kernel, and only the walker knows what to do then.
    pub fn is_scheduling(self) -> bool {
        matches!(self, Role::SwitchOut | Role::Switch)
    }
}

/// A point in the code, wherever it is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
    fn read(object: &Object, file: &File, debug: Option<&File>) -> Option<Image> {
        // The file may have been overwritten since it was opened.
        let is_same = |headers: &Headers| headers.build_id.is_none_or(|found| found.padded() == object.build.padded());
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
            let (object, name) = (printable_path(&object.path), Some(printable(&section.name)));
            (section.extent, Owner { object, section: name, build_id, address: section.extent.address })
        });
        let first_function = reserve(&object.function_ids, &functions)?;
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
    fn of_memory(memory: &Arc<Memory>, ids: &AtomicU32) -> Option<Image> {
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
            Content::Elf { file, debug } => Image::read(self, file, debug.as_deref()),
            Content::Memory(memory) => Image::of_memory(memory, &self.function_ids),
            Content::WrongBuild => None,
        };
        self.image.get_or_init(load).as_ref()
    }

    pub(super) fn loaded_image(&self) -> Option<&Image> {
        self.image.get()?.as_ref()
    }

    /// The file that has its lines, if any does.
    pub(super) fn debug_file(&self) -> Option<&File> {
        if let Content::Elf { file, debug } = &self.content { Some(debug.as_ref().unwrap_or(file)) } else { None }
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
