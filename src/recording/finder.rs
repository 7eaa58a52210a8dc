//! Finds the code behind a recorded mapping. A file with another build-id is never used.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::format::cache_path;
use super::header::FileHeader;
use crate::code::{
    Headers, NamedFile, SupplementLink, find_cached_debug_file, find_debug_file, first_available, first_that_belongs,
    goes_by, identify, lacks_debug_info, own_vdso,
};
use crate::privilege;
use crate::stream::{BuildId, Code, CodeFile, Content, ElfFiles, Identity, Map, Unavailable};
use crate::units::Address;

/// Where to look for code.
#[derive(Clone, Debug, Default)]
pub struct Places {
    /// Build-id caches, in order of preference.
    pub caches: Vec<PathBuf>,
    /// A copy of the traced machine's root, which is tried before our own root.
    pub symfs: Option<PathBuf>,
    /// Whether the paths are a guest's, and so say nothing about the files of this machine.
    pub is_of_guest: bool,
    /// Those of debuginfod's clients.
    pub debuginfod_caches: Vec<PathBuf>,
    /// It is asked for whatever is nowhere else.
    pub fetcher: Option<Arc<dyn Fetcher>>,
}

/// Gets files from elsewhere.
pub trait Fetcher: std::fmt::Debug + Send + Sync {
    /// `kind` is `executable` or `debuginfo`. The build `id` was mapped from `object`.
    fn fetch(&self, kind: &str, id: BuildId, object: &Path) -> Option<NamedFile>;
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Search {
    wanted: Option<BuildId>,
    path: PathBuf,
    is_vdso32: bool,
}

#[derive(Debug)]
pub struct Finder {
    pub places: Places,
    outcomes: FxHashMap<Search, Result<Code, Unavailable>>,
}

impl Finder {
    pub fn new(places: Places) -> Finder {
        Finder { places, outcomes: FxHashMap::default() }
    }

    /// Gives `map` its code, or the reason that there is none.
    pub fn resolve(&mut self, map: &mut Map, header: &FileHeader) {
        let is_vdso32 = map.is_vdso() && map.start.0 <= u32::MAX.into();
        let wanted = match map.identity {
            Identity::Build(id) => Some(id),
            Identity::Inode { .. } => {
                header.build_ids.get(if is_vdso32 { Path::new("[vdso32]") } else { &map.path }).copied()
            }
        };
        let search = Search { wanted, path: map.path.clone(), is_vdso32 };
        if let Some(outcome) = self.outcomes.get(&search) {
            map.set_code(outcome.clone());
            return;
        }
        let outcome = match wanted {
            Some(BuildId::OVERWRITTEN) => Err(Unavailable::Overwritten),
            Some(id) => self.find_build(id, map),
            None => self.find_any(map, header),
        };
        // There may be descriptors again by the next mapping.
        if !matches!(outcome, Err(Unavailable::TooFewDescriptors)) {
            self.outcomes.insert(search, outcome.clone());
        }
        map.set_code(outcome);
    }

    fn roots(&self) -> Vec<PathBuf> {
        match &self.places.symfs {
            _ if self.places.is_of_guest => Vec::new(),
            Some(symfs) => vec![symfs.clone(), "/".into()],
            None => vec!["/".into()],
        }
    }

    /// Tries the mapping's path beneath each root.
    pub fn at_path(&self, map: &Map) -> impl Iterator<Item = Result<NamedFile, Unavailable>> {
        let path = map.path.strip_prefix("/").ok().filter(|_| map.is_file());
        self.roots().into_iter().filter_map(move |root| Some(NamedFile::open(root.join(path?))))
    }

    /// The recording does not say which build ran, so whatever is at the path has to do.
    fn find_any(&self, map: &Map, header: &FileHeader) -> Result<Code, Unavailable> {
        // Another kernel's vDSO would decode to nonsense.
        if map.is_vdso() && !self.places.is_of_guest && is_this_kernel(header) {
            return own_vdso(map.start);
        }
        first_available(self.at_path(map).map(|found| {
            let found = found?;
            self.code(identify(&found.file)?, found, map)
        }))
    }

    fn fetch(&self, kind: &str, id: BuildId, map: &Map) -> Option<NamedFile> {
        self.places.fetcher.as_ref().filter(|_| map.is_file())?.fetch(kind, id, &map.path)
    }

    /// Tries the caches, then our own vDSO, then the mapping's path, then debuginfod.
    fn find_build(&self, id: BuildId, map: &Map) -> Result<Code, Unavailable> {
        let accept = |found: Result<NamedFile, Unavailable>| {
            let found = found?;
            match goes_by(&found.file, id) {
                Ok(true) => self.code(id, found, map),
                Err(Unavailable::Damaged) => Err(Unavailable::Damaged),
                _ => Err(Unavailable::WrongBuild),
            }
        };
        let entries = self.places.caches.iter().map(|cache| cache.join(cache_path(id)));
        let copies = entries.flat_map(|entry| [entry.join("elf"), entry.join("vdso"), entry]);
        let cached = copies.filter(|path| privilege::is_file(path)).map(|path| {
            let found = NamedFile::open(path)?;
            // A cache holds only ELF files, so anything else there has been damaged.
            if Headers::read(&found.file).is_none() { Err(Unavailable::Damaged) } else { accept(Ok(found)) }
        });
        let ours = std::iter::once_with(|| own_vdso_if_same(id, map));
        let originals = self.at_path(map).map(accept);
        let kept = self.places.debuginfod_caches.iter().map(|cache| cache.join(id.to_string()).join("executable"));
        let fetched = std::iter::once_with(|| self.fetch("executable", id, map)).flatten();
        let remote = kept.filter_map(|path| NamedFile::open(path).ok()).chain(fetched).map(|found| accept(Ok(found)));
        first_available(cached.chain(ours).chain(originals).chain(remote))
    }

    /// Adds the debug file, if there is one, to the ELF file that was found.
    fn code(&self, id: BuildId, found: NamedFile, map: &Map) -> Result<Code, Unavailable> {
        let cached = self.places.caches.iter().map(|cache| cache.join(cache_path(id)).join("debug"));
        let build = Headers::read(&found.file).and_then(|headers| headers.build_id).unwrap_or(id);
        let belongs = |debug: &File| {
            Headers::read(debug).is_some_and(|headers| headers.build_id.is_none_or(|own| own.matches(build)))
        };
        let mut debug = first_that_belongs(cached.map(NamedFile::open), belongs)?;
        if debug.is_none() {
            debug = find_debug_file(&found.file, &map.path, &self.roots())?;
        }
        if debug.is_none() {
            debug = find_cached_debug_file(&found.file, &self.places.debuginfod_caches)?;
        }
        if debug.is_none() && self.places.fetcher.is_some() {
            let fetched = lacks_debug_info(&found.file).and_then(|id| self.fetch("debuginfo", id, map));
            debug = first_that_belongs(fetched.map(Ok), belongs)?;
        }
        let link = SupplementLink::of(&debug.as_ref().unwrap_or(&found).file);
        let files = ElfFiles {
            supplement: link.map(|link| self.supplement(&link, map)).transpose()?.flatten(),
            cache_entries: self.places.caches.iter().map(|cache| cache.join(cache_path(id))).collect(),
            ..ElfFiles::new(found.close()?, debug.map(NamedFile::close).transpose()?)
        };
        Ok(Code { id, path: map.path.as_path().into(), content: Content::Elf(files.into()) })
    }

    fn supplement(&self, link: &SupplementLink, map: &Map) -> Result<Option<(BuildId, CodeFile)>, Unavailable> {
        let cached = self.places.caches.iter().map(|cache| cache.join(cache_path(link.id)).join("debug"));
        let places = link.places(&map.path);
        let installed = self.roots().into_iter().flat_map(|root| places.iter().map(move |place| root.join(place)));
        let kept = self.places.debuginfod_caches.iter().map(|cache| cache.join(link.id.to_string()).join("debuginfo"));
        let fetched = std::iter::once_with(|| self.fetch("debuginfo", link.id, map)).flatten().map(Ok);
        let attempts = cached.chain(installed).chain(kept).map(NamedFile::open).chain(fetched);
        first_that_belongs(attempts, |file| link.leads_to(file))?.map(|found| Ok((link.id, found.close()?))).transpose()
    }
}

/// Our own vDSO, if `map` is a vDSO and ours is the build `id`.
fn own_vdso_if_same(id: BuildId, map: &Map) -> Result<Code, Unavailable> {
    if !map.is_vdso() {
        return Err(Unavailable::NotFound);
    }
    let code = own_vdso(map.start)?;
    if code.id.matches(id) { Ok(Code { id, ..code }) } else { Err(Unavailable::NotFound) }
}

/// Whether the file was recorded on the kernel that we run on.
fn is_this_kernel(header: &FileHeader) -> bool {
    match header.build_ids.get(Path::new(Map::VDSO)) {
        Some(&id) => own_vdso(Address(u64::MAX)).is_ok_and(|code| code.id == id),
        None => nix::sys::utsname::uname().is_ok_and(|ours| {
            ours.nodename().as_bytes() == header.hostname && ours.release().as_bytes() == header.os_release
        }),
    }
}
