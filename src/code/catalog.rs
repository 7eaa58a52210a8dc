//! Finds what a function id stands for.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::image::{FunctionId, Object};
use crate::stream::{BuildId, printable, printable_path};
use crate::units::ObjectAddress;

/// A function as people know it. All text is safe to print.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Function {
    /// `object+offset` where there is no symbol.
    pub name: String,
    pub object: String,
    pub build_id: Option<BuildId>,
    pub address: ObjectAddress,
    pub section: Option<String>,
}

/// Describes functions on demand, since few of an object's ever run.
#[derive(Debug, Default)]
pub struct Catalog {
    unloaded: Vec<Arc<Object>>,
    by_first_function: BTreeMap<u32, Arc<Object>>,
    described: FxHashMap<FunctionId, Arc<Function>>,
}

impl Catalog {
    pub fn add(&mut self, object: Arc<Object>) {
        self.unloaded.push(object);
    }

    /// `id` must come from an object that has been added.
    pub fn function(&mut self, id: FunctionId) -> &Arc<Function> {
        if !self.described.contains_key(&id) {
            let function = self.describe(id).unwrap_or_else(|| {
                self.index_loaded();
                self.describe(id).expect("objects are announced before their code runs")
            });
            self.described.insert(id, Arc::new(function));
        }
        &self.described[&id]
    }

    fn index_loaded(&mut self) {
        self.unloaded.retain(|object| {
            let Some(image) = object.loaded_image() else { return true };
            self.by_first_function.insert(image.first_function, Arc::clone(object));
            false
        });
    }

    fn describe(&self, id: FunctionId) -> Option<Function> {
        let (first, object) = self.by_first_function.range(..=id.0).next_back()?;
        let (image, index) = (object.loaded_image()?, (id.0 - first) as usize);
        if index >= image.functions.len() {
            return None;
        }
        let address = image.functions.range(index).start;
        let file_name = object.path.file_name().unwrap_or_default().as_encoded_bytes();
        let mut sections = image.sections.iter().filter(|section| section.executable);
        let section = sections.find(|section| section.extent.addresses().contains(&address));
        Some(Function {
            name: image.functions.name(index).unwrap_or_else(|| format!("{}+{address}", printable(file_name))),
            object: printable_path(&object.path),
            build_id: image.build_id,
            address,
            section: section.map(|section| printable(&section.name)),
        })
    }
}
