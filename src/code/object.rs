//! Executable files, each loaded once, when its code first runs.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::image::Image;
use crate::stream::{BuildId, Code, Content};

/// Tells objects apart within one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u32);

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
            Content::Elf { file, debug } => {
                Image::read(&self.path, self.build, file, debug.as_deref(), &self.function_ids)
            }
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
