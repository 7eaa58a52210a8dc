//! Finds the code behind a recorded mapping. A file with another build-id is never used.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::format::cache_path;
use super::header::FileHeader;
use crate::code::{Headers, find_debug_file, identify, open_regular, own_vdso};
use crate::stream::{BuildId, Code, Content, Identity, Map};
use crate::units::Address;

/// Where to look for code.
#[derive(Clone, Debug, Default)]
pub struct Places {
    /// Build-id caches, in order of preference.
    pub caches: Vec<PathBuf>,
    /// What stands for the traced machine's root, before our own is tried.
    pub symfs: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Finder {
    pub places: Places,
    /// The outcome of each search so far, by the id, the path and whether the process has 32 bits.
    searched: FxHashMap<(Option<BuildId>, PathBuf, bool), Option<BuildId>>,
}

impl Finder {
    pub fn new(places: Places) -> Finder {
        Finder { places, searched: FxHashMap::default() }
    }

    /// Gives `map` the id of its code, and returns that code the first time it is needed.
    pub fn resolve(&mut self, map: &mut Map, header: &FileHeader) -> Option<Code> {
        let is_vdso32 = map.is_vdso() && map.start.0 <= u32::MAX.into();
        let wanted = match map.identity {
            Identity::Build(id) => Some(id),
            Identity::Inode { .. } => {
                header.build_ids.get(if is_vdso32 { Path::new("[vdso32]") } else { &map.path }).copied()
            }
        };
        let (key, mut code) = ((wanted, map.path.clone(), is_vdso32), None);
        if !self.searched.contains_key(&key) {
            code = self.search(wanted, map, header);
            self.searched.insert(key.clone(), code.as_ref().map(|code| code.id));
        }
        map.identity = self.searched[&key].map_or(map.identity, Identity::Build);
        code
    }

    fn roots(&self) -> Vec<PathBuf> {
        self.places.symfs.iter().cloned().chain(["/".into()]).collect()
    }

    /// The files at the mapping's path.
    pub fn at_path(&self, map: &Map) -> impl Iterator<Item = File> {
        let path = map.path.strip_prefix("/").ok().filter(|_| map.is_file());
        self.roots().into_iter().filter_map(move |root| open_regular(&root.join(path?)))
    }

    fn search(&self, wanted: Option<BuildId>, map: &Map, header: &FileHeader) -> Option<Code> {
        let ours = std::iter::once_with(|| map.is_vdso().then(|| own_vdso(map.start)).flatten()).flatten();
        let Some(id) = wanted else {
            // Another kernel's vDSO would decode to nonsense.
            let file = self
                .at_path(map)
                .chain(ours.take((map.is_vdso() && is_this_kernel(header)).into()))
                .find(|file| Headers::read(file).is_some())?;
            return Some(self.found(identify(&file)?, file, map));
        };
        // Old files pad a short id with zeros.
        let matches = |file: &File| identify(file).is_some_and(|other| other.padded() == id.padded());
        let entries = self.places.caches.iter().map(|cache| cache.join(cache_path(id)));
        let cached = entries
            .flat_map(|entry| [entry.join("elf"), entry.join("vdso"), entry])
            .filter_map(|path| open_regular(&path));
        match cached.chain(ours).chain(self.at_path(map)).find(matches) {
            Some(file) => Some(self.found(id, file, map)),
            None => self.at_path(map).next().map(|_| Code { id, path: map.path.clone(), content: Content::WrongBuild }),
        }
    }

    fn found(&self, id: BuildId, file: File, map: &Map) -> Code {
        let mut cached =
            self.places.caches.iter().filter_map(|cache| open_regular(&cache.join(cache_path(id)).join("debug")));
        let belongs = |debug: &File| {
            Headers::read(debug).is_some_and(|headers| headers.build_id.is_none_or(|own| own.padded() == id.padded()))
        };
        let debug = cached.find(belongs).or_else(|| find_debug_file(&file, &map.path, &self.roots()));
        Code { id, path: map.path.clone(), content: Content::elf(file, debug) }
    }
}

/// Whether the file was recorded on the kernel that we run on.
fn is_this_kernel(header: &FileHeader) -> bool {
    match header.build_ids.get(Path::new(Map::VDSO)) {
        Some(&id) => own_vdso(Address(u64::MAX)).and_then(|file| identify(&file)) == Some(id),
        None => nix::sys::utsname::uname()
            .is_ok_and(|ours| [ours.nodename().as_bytes(), ours.release().as_bytes()] == header.system),
    }
}
