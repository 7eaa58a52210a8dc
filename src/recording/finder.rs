//! Finds the code behind a recorded mapping. A file with another build-id is never used.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::format::cache_path;
use crate::code::{identify, open_regular, own_vdso};
use crate::stream::{BuildId, Code, Content, Identity, Map};

#[derive(Debug)]
pub struct Finder {
    /// Build-id caches, in order of preference.
    caches: Vec<PathBuf>,
    /// The ids that the file's header gives.
    listed: FxHashMap<PathBuf, BuildId>,
    /// The outcome of each search so far.
    searched: FxHashMap<(Option<BuildId>, PathBuf), Option<BuildId>>,
}

impl Finder {
    pub fn new(caches: Vec<PathBuf>, listed: FxHashMap<PathBuf, BuildId>) -> Finder {
        Finder { caches, listed, searched: FxHashMap::default() }
    }

    /// Gives `map` the id of its code, and returns that code the first time it is needed.
    pub fn resolve(&mut self, map: &mut Map) -> Option<Code> {
        let wanted = match map.identity {
            Identity::Build(id) => Some(id),
            Identity::Inode { .. } => self.listed.get(&map.path).copied(),
        };
        let (key, mut code) = ((wanted, map.path.clone()), None);
        if !self.searched.contains_key(&key) {
            code = self.search(wanted, map);
            self.searched.insert(key.clone(), code.as_ref().map(|code| code.id));
        }
        map.identity = self.searched[&key].map_or(map.identity, Identity::Build);
        code
    }

    fn search(&self, wanted: Option<BuildId>, map: &Map) -> Option<Code> {
        let found = |id: BuildId, file: Option<File>| Code {
            id,
            path: map.path.clone(),
            content: file.map_or(Content::WrongBuild, |file| Content::Elf(Arc::new(file))),
        };
        let at_path = || map.is_file().then(|| open_regular(&map.path)).flatten();
        let Some(id) = wanted else {
            // Nothing says which vDSO ran, and another kernel's would decode to nonsense.
            let file = at_path()?;
            return Some(found(identify(&file)?, Some(file)));
        };
        // Old files pad a short id with zeros.
        let matches = |file: &File| identify(file).is_some_and(|other| other.padded() == id.padded());
        let cached = self.caches.iter().filter_map(|cache| open_regular(&cache.join(cache_path(id, map.is_vdso()))));
        let ours = std::iter::once_with(|| map.is_vdso().then(own_vdso).flatten()).flatten();
        if let Some(file) = cached.chain(ours).find(matches) {
            return Some(found(id, Some(file)));
        }
        at_path().map(|file| found(id, Some(file).filter(matches)))
    }
}
