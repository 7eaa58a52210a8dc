//! Opens the file behind each executable mapping, before it can vanish.
//!
//! What a traced process names is not trusted: a file counts only if it is regular, is ELF, and has
//! the identity that the kernel gave for the mapping.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use rustc_hash::FxHashMap;

use super::embedded;
use super::identities::{Identities, Ids};
use super::roots::{Beneath, root_of};
use crate::code::{
    Extent, SupplementLink, find_debug_file_by, find_debug_file_in_stores, find_in_stores, first_available, goes_by,
    open_regular, own_vdso,
};
use crate::privilege::{Lookup, Opened, ProcEntry, Root, User, names_in, open_in_proc};
use crate::stream::{BuildId, Code, Content, ElfFiles, Identity, Map, Resolver, Unavailable};
use crate::units::{FileOffset, ObjectAddress};

/// So many of the files that were mapped last stay open, because a brief process may be gone before we can reach its
/// files again.
const KEPT_OPEN: usize = 64;
/// For so long, a path and a build-id are taken to lead to the same file again. That spares a crowd of brief processes.
const TRUSTED_FOR: Duration = Duration::from_millis(10);
const MAX_PATHS: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct MappedFiles {
    /// They stand in for the root of a process that has exited.
    target_roots: Vec<Arc<Root>>,
    /// Every file that has gone into the stream. It is open for as long as a mapping or `recent` holds it.
    collected: FxHashMap<BuildId, Weak<ElfFiles>>,
    /// The latest last.
    recent: VecDeque<Arc<ElfFiles>>,
    identities: Identities,
    /// The id of the file that each path and build-id last led to, and when.
    last_found: FxHashMap<(PathBuf, Identity), (BuildId, Instant)>,
    /// That of 64-bit and of 32-bit processes, once it has been looked for.
    vdsos: [Option<Result<Code, Unavailable>>; 2],
}

/// A file of the traced side.
#[derive(Debug)]
pub struct Found {
    pub opened: Opened,
    /// It opens the paths that the file names. `None` if it is not known whose file it is.
    pub beneath: Option<Beneath>,
}

impl Found {
    /// Adds its debug file, if it has one. It is the file that was mapped from `path`.
    pub fn with_debug_file(&self, path: &Path) -> Result<ElfFiles, Unavailable> {
        with_debug_file(self.opened.file.try_clone()?, self.beneath.clone(), path)
    }
}

fn with_debug_file(file: File, beneath: Option<Beneath>, path: &Path) -> Result<ElfFiles, Unavailable> {
    let mut debug = beneath.as_ref().map(|root| find_debug_file_by(&file, path, root)).transpose()?.flatten();
    if debug.is_none() {
        debug = find_debug_file_in_stores(&file, &User::debuginfod_caches())?;
    }
    let supplement = SupplementLink::of(debug.as_ref().map_or(&file, |debug| &debug.file)).and_then(|link| {
        let places = link.places(path).into_iter().map(|place| Path::new("/").join(place));
        let in_root = places.filter_map(|place| beneath.open(&place).ok());
        let found = in_root.chain(find_in_stores(link.id, &User::debuginfod_caches())).find(|file| link.leads_to(file));
        Some((link.id, found?.into()))
    });
    let resolver: Arc<dyn Resolver> = Arc::new(beneath);
    Ok(ElfFiles {
        resolver: Some(resolver),
        supplement,
        ..ElfFiles::new(file.into(), debug.map(|debug| debug.file.into()))
    })
}

impl MappedFiles {
    pub fn new(target_roots: Vec<Arc<Root>>) -> MappedFiles {
        MappedFiles { target_roots, ..MappedFiles::default() }
    }

    pub fn code(&mut self, map: &Map) -> Result<Code, Unavailable> {
        if map.is_vdso() {
            let is_32_bits = map.start.0 <= u32::MAX.into();
            return self.vdsos[usize::from(is_32_bits)].get_or_insert_with(|| own_vdso(map.start)).clone();
        }
        let (id, files) = self.files(map)?;
        Ok(self.collect(id, files, map))
    }

    /// If `map` is text of an ELF file within its own file: the same mapping of that inner file alone.
    pub fn embedded(&mut self, map: &Map) -> Option<Map> {
        let is_within = |code: &Code| matches!(&code.content, Content::Elf(files) if files.code.open().is_ok_and(|file| embedded::has_text(&file, map)));
        if !map.is_file() || map.is_jitdump() || map.code.as_ref().is_ok_and(is_within) {
            return None;
        }
        let found = self.peek(map)?;
        let (inner, start) = embedded::elf_in(&found.opened.file, map)?;
        let id = self.identities.of(&inner, |id| open_file(&self.collected, id)).ok()?.in_stream;
        let files =
            self.still_open(id).or_else(|| Some(with_debug_file(inner, found.beneath, &map.path).ok()?.into()))?;
        let mut inner = Map { offset: FileOffset(map.offset.0 - start.0), ..map.clone() };
        inner.set_code(Ok(self.collect(id, files, map)));
        Some(inner)
    }

    fn collect(&mut self, id: BuildId, files: Arc<ElfFiles>, map: &Map) -> Code {
        self.collected.insert(id, Arc::downgrade(&files));
        self.recent.retain(|other| !Arc::ptr_eq(other, &files));
        if self.recent.len() == KEPT_OPEN {
            self.recent.pop_front();
        }
        self.recent.push_back(Arc::clone(&files));
        Code { id, path: map.path.as_path().into(), content: Content::Elf(files) }
    }

    /// Opens the file of `map`, without taking it into the stream.
    pub fn peek(&self, map: &Map) -> Option<Found> {
        candidates(map, &self.target_roots).flatten().find(|Found { opened, .. }| match map.identity {
            Identity::Build(wanted) => goes_by(&opened.file, wanted) == Ok(true),
            Identity::Inode { .. } => is_mapped(opened, map),
        })
    }

    /// Whether an earlier mapping has brought the code of `map` into the stream.
    pub fn was_collected(&self, map: &Map) -> bool {
        matches!(map.identity, Identity::Build(id) if self.collected.contains_key(&id))
    }

    fn still_open(&self, id: BuildId) -> Option<Arc<ElfFiles>> {
        self.collected.get(&id)?.upgrade()
    }

    fn files(&mut self, map: &Map) -> Result<(BuildId, Arc<ElfFiles>), Unavailable> {
        let key = (map.path.clone(), map.identity);
        let last = self.last_found.get(&key).filter(|_| matches!(map.identity, Identity::Build(_))).copied();
        if let Some((id, _)) = last.filter(|(_, found)| found.elapsed() < TRUSTED_FOR)
            && let Some(files) = self.still_open(id)
        {
            return Ok((id, files));
        }
        if !map.is_file() {
            return Err(Unavailable::NotFound);
        }
        let mut identities = |file: &File| self.identities.of(file, |id| open_file(&self.collected, id));
        let mut last_resort = Unavailable::NotFound;
        let attempts = candidates(map, &self.target_roots).map(|found| {
            let outcome = found.and_then(|found| Ok((verify(&mut identities, &found.opened, map)?, found)));
            // That a guess is wrong says nothing about the file. Only the last candidate is no guess.
            outcome.map_err(|why| {
                last_resort = why;
                if why == Unavailable::TooFewDescriptors { why } else { Unavailable::NotFound }
            })
        });
        let (id, found) = match (first_available(attempts).map_err(|why| why.max(last_resort)), map.identity) {
            (Ok(found), _) => found,
            (Err(why), Identity::Build(build)) => {
                let id = last.map_or(build, |(id, _)| id);
                return self.still_open(id).map(|files| (id, files)).ok_or(why);
            }
            (Err(why), Identity::Inode { .. }) => return Err(why),
        };
        if self.last_found.len() == MAX_PATHS {
            self.last_found.clear();
        }
        self.last_found.insert(key, (id, Instant::now()));
        match self.still_open(id) {
            Some(files) => Ok((id, files)),
            None => Ok((id, Arc::new(found.with_debug_file(&map.path)?))),
        }
    }
}

fn open_file(collected: &FxHashMap<BuildId, Weak<ElfFiles>>, id: BuildId) -> Option<Arc<File>> {
    collected.get(&id)?.upgrade()?.code.open().ok()
}

/// The id of `opened`, if it is the file of `map`.
fn verify(
    mut identify: impl FnMut(&File) -> Result<Ids, Unavailable>,
    opened: &Opened,
    map: &Map,
) -> Result<BuildId, Unavailable> {
    match map.identity {
        Identity::Inode { .. } if is_mapped(opened, map) => Ok(identify(&opened.file)?.in_stream),
        Identity::Inode { .. } => Err(Unavailable::Replaced),
        Identity::Build(wanted) => identify(&opened.file)
            .ok()
            .filter(|ids| ids.own == wanted)
            .map(|ids| ids.in_stream)
            .ok_or(Unavailable::Replaced),
    }
}

/// Whether `opened` is the file of `map`, which gives an inode.
fn is_mapped(opened: &Opened, map: &Map) -> bool {
    let (Identity::Inode { inode, .. }, file) = (map.identity, &opened.file) else { return false };
    // A file that overlayfs has copied up has another inode than its mappings, so its bytes have to tell.
    let has_same_bytes = || {
        let size = map.length.min(file.metadata().ok()?.size().checked_sub(map.offset.0)?);
        let expected = Extent { offset: map.offset, address: ObjectAddress(0), size }.read(file)?;
        let mut found = vec![0; expected.len()];
        open_in_proc(map.thread.tid, ProcEntry::Memory).ok()?.read_exact_at(&mut found, map.start.0).ok()?;
        Some(size != 0 && found == expected)
    };
    let is_in_overlay = || fstatfs(file).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    // Overlay and btrfs files have another device than their mappings, so the inode has to do.
    inode == opened.inode || (is_in_overlay() && has_same_bytes() == Some(true))
}

/// Where the file of `map` may be.
///
/// `map_files` needs privilege, and fails on a FUSE mount. The path may be in another mount namespace, or deleted. The
/// process may be gone. The last candidate is what we ourselves find at the path.
fn candidates<'a>(map: &'a Map, target_roots: &'a [Arc<Root>]) -> impl Iterator<Item = Result<Found, Unavailable>> {
    let (tid, own_root) = (map.thread.tid, root_of(map.thread));
    let is_deleted = map.path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
    let descriptors = is_deleted.then(|| open_in_proc(tid, ProcEntry::Descriptors).and_then(names_in).ok()).flatten();
    let descriptors = descriptors.into_iter().flatten().filter_map(|name| name.to_str()?.parse().ok());
    let mapping = ProcEntry::Mapping(map.start, map.start.plus(map.length));
    let entries = [mapping, ProcEntry::Executable].into_iter().chain(descriptors.map(ProcEntry::Descriptor));
    let in_proc = entries.map(move |entry| (open_in_proc(tid, entry).and_then(Opened::of), None));
    let in_roots = own_root.clone().into_iter().chain(target_roots.iter().cloned());
    let in_roots = in_roots.map(|root| (root.open(&root.inside(&map.path), Lookup::Mapped), Some(root)));
    let guesses = in_proc.chain(in_roots).map(|(opened, root)| Ok((opened?, root)));
    let at_path = std::iter::once_with(|| Ok((Opened::of(open_regular(&map.path)?)?, None)));
    guesses.chain(at_path).map(move |candidate: Result<_, Unavailable>| {
        let (opened, found_in) = candidate?;
        let own = own_root.clone().map(|root| Beneath { root, lookup: Lookup::NamedByFile });
        let beneath = own.or_else(|| Some(Beneath { root: found_in?, lookup: Lookup::NamedByDescendant }));
        Ok(Found { opened, beneath })
    })
}
