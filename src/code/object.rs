//! Executable files. Each is read when its code first runs, and let go when nothing maps it any more.

use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::dwarf::DebugInfo;
use super::image::{FunctionIds, Image};
use crate::stream::{BuildId, Code, Content, ElfFiles, Fidelity, Unavailable, Vm};

/// Tells objects apart within one stream. An object that is let go and mapped again keeps its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u32);

/// An executable file, shared by every process that maps the same content.
#[derive(Debug)]
pub struct Object {
    pub id: ObjectId,
    /// The path under which it was first mapped.
    pub path: Arc<Path>,
    build: BuildId,
    content: Content,
    image: OnceLock<Result<Arc<Image>, Unavailable>>,
    function_ids: Arc<FunctionIds>,
}

impl Object {
    /// Reads the file on first use.
    pub fn image(&self) -> Result<&Arc<Image>, Unavailable> {
        self.image.get_or_init(|| self.load().map(Arc::new)).as_ref().map_err(|&why| why)
    }

    fn load(&self) -> Result<Image, Unavailable> {
        match &self.content {
            Content::Elf(files) => Image::read(&self.path, self.build, files, &self.function_ids),
            Content::Memory(memory) => Image::of_memory(memory, &self.function_ids),
        }
    }

    pub(super) fn is_snapshot(&self) -> bool {
        matches!(&self.content, Content::Memory(memory) if memory.fidelity == Fidelity::Snapshot)
    }

    /// `None` unless its code has run.
    pub(super) fn loaded_image(&self) -> Option<&Image> {
        self.image.get()?.as_deref().ok()
    }

    pub(super) fn file(&self) -> Option<Arc<std::fs::File>> {
        self.files()?.code.open().ok()
    }

    /// `None` for code that is in no file.
    pub fn files(&self) -> Option<&ElfFiles> {
        if let Content::Elf(files) = &self.content { Some(files) } else { None }
    }

    /// Reads its DWARF, if it has any.
    pub(super) fn debug_info(&self) -> Option<DebugInfo> {
        DebugInfo::read(self.files()?, &self.path)
    }
}

/// What outlasts an object, so that its functions are the same ones if it is mapped again.
#[derive(Debug)]
struct Known {
    id: ObjectId,
    path: Arc<Path>,
    function_ids: Arc<FunctionIds>,
    object: Weak<Object>,
}

#[derive(Debug, Default)]
struct Registry {
    /// A guest has its own objects, since it can patch them, and can claim any build-id.
    known: FxHashMap<(BuildId, Option<Vm>), Known>,
    next_function_id: Arc<AtomicU32>,
}

/// The objects of one pass over a stream. It keeps none alive: the mappings do.
#[derive(Debug, Default)]
pub struct Library {
    registry: Arc<Mutex<Registry>>,
    /// The objects that have been among the `new` ones.
    announced: FxHashMap<ObjectId, Weak<Object>>,
    new: Vec<Arc<Object>>,
}

impl Library {
    /// One for another pass over the same stream. Both have the same objects, with the same function ids.
    pub fn for_another_pass(&self) -> Library {
        Library { registry: Arc::clone(&self.registry), ..Library::default() }
    }

    pub fn object(&mut self, code: &Code) -> Arc<Object> {
        self.object_in(code, None)
    }

    pub(super) fn object_in(&mut self, code: &Code, vm: Option<Vm>) -> Arc<Object> {
        let object = self.registry.lock().expect("nothing panics while it holds the lock").object(code, vm);
        let earlier = self.announced.insert(object.id, Arc::downgrade(&object));
        if earlier.is_none_or(|earlier| earlier.as_ptr() != Arc::as_ptr(&object)) {
            self.new.push(Arc::clone(&object));
        }
        object
    }

    /// The objects that have been mapped anew since the last call. A catalog must get them before their code runs.
    pub fn take_new(&mut self) -> Vec<Arc<Object>> {
        std::mem::take(&mut self.new)
    }
}

impl Registry {
    fn object(&mut self, code: &Code, vm: Option<Vm>) -> Arc<Object> {
        let next_id = ObjectId(self.known.len() as u32);
        let known = self.known.entry((code.id, vm)).or_insert_with(|| Known {
            id: next_id,
            path: Arc::clone(&code.path),
            function_ids: Arc::new(FunctionIds::new(Arc::clone(&self.next_function_id))),
            object: Weak::new(),
        });
        if let Some(object) = known.object.upgrade() {
            return object;
        }
        let object = Arc::new(Object {
            id: known.id,
            path: Arc::clone(&known.path),
            build: code.id,
            content: code.content.clone(),
            image: OnceLock::new(),
            function_ids: Arc::clone(&known.function_ids),
        });
        known.object = Arc::downgrade(&object);
        object
    }
}
