//! Opens the file behind each executable mapping, before it can vanish.
//!
//! What a traced process names is not trusted: a file counts only if it is regular, is ELF, and has
//! the identity that the kernel gave for the mapping.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use rustc_hash::FxHashMap;

use super::User;
use crate::code::{
    Extent, NamedFile, find_cached_debug_file, find_debug_file, first_available, identify, open_regular, own_vdso,
};
use crate::stream::{BuildId, Code, Content, ElfFiles, Identity, Map, Unavailable};
use crate::units::ObjectAddress;

/// So many of the files that were mapped last stay open, because a brief process may be gone before we can reach its
/// files again.
const KEPT_OPEN: usize = 64;
/// Past this many, the files that have been identified are forgotten.
const MAX_IDENTIFIED: usize = 1 << 16;

/// Changes when a file is replaced or written to.
type Version = (u64, u64, u64, i64, i64);

#[derive(Debug, Default)]
pub struct MappedFiles {
    /// Every file that has gone into the stream. It is open for as long as a mapping or `recent` holds it.
    collected: FxHashMap<BuildId, Weak<ElfFiles>>,
    /// The latest last.
    recent: VecDeque<Arc<ElfFiles>>,
    /// Saves hashing a file without a build-id once for every process that maps it.
    identified: FxHashMap<Version, Result<BuildId, Unavailable>>,
    /// That of 64-bit and of 32-bit processes, once it has been looked for.
    vdsos: [Option<Result<Code, Unavailable>>; 2],
}

impl MappedFiles {
    pub fn code(&mut self, map: &Map) -> Result<Code, Unavailable> {
        if map.is_vdso() {
            let is_32_bits = map.start.0 <= u32::MAX.into();
            return self.vdsos[usize::from(is_32_bits)].get_or_insert_with(|| own_vdso(map.start)).clone();
        }
        let (id, files) = self.files(map)?;
        self.collected.insert(id, Arc::downgrade(&files));
        self.recent.retain(|other| !Arc::ptr_eq(other, &files));
        if self.recent.len() == KEPT_OPEN {
            self.recent.pop_front();
        }
        self.recent.push_back(Arc::clone(&files));
        Ok(Code { id, path: map.path.as_path().into(), content: Content::Elf(files) })
    }

    /// Opens the file of `map`, without taking it into the stream.
    pub fn peek(map: &Map) -> Option<NamedFile> {
        candidates(map).filter_map(|candidate| NamedFile::open(candidate.path).ok()).find(|found| match map.identity {
            Identity::Build(wanted) => identify(&found.file) == Ok(wanted),
            Identity::Inode { .. } => is_mapped(&found.file, map),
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
        if let Identity::Build(id) = map.identity
            && let Some(files) = self.still_open(id)
        {
            return Ok((id, files));
        }
        if !map.is_file() {
            return Err(Unavailable::NotFound);
        }
        let (id, file) = first_available(candidates(map).map(|candidate| self.open(&candidate, map)))?;
        if let Some(files) = self.still_open(id) {
            return Ok((id, files));
        }
        let roots = [format!("/proc/{}/root", map.thread.tid).into(), "/".into()];
        let find_debug = || Ok(find_debug_file(&file, &map.path, &roots));
        // Without the process's rights there are no names from a debug file, but there is still the code.
        let debug = User::act(User::behind(map.thread.tid).as_ref(), find_debug).unwrap_or(Ok(None))?;
        let find_cached = || Ok(find_cached_debug_file(&file, &User::debuginfod_caches())?);
        let debug = debug.or_else(|| User::act(User::invoking().as_ref(), find_cached).ok()?);
        Ok((id, Arc::new(ElfFiles { code: file.into(), debug: debug.map(|debug| debug.file.into()) })))
    }

    fn open(&mut self, candidate: &Candidate, map: &Map) -> Result<(BuildId, File), Unavailable> {
        match self.verify(open_regular(&candidate.path), map) {
            // That a guess is wrong says nothing about the file.
            Err(why) if candidate.is_guess && why != Unavailable::TooFewDescriptors => Err(Unavailable::NotFound),
            outcome => outcome,
        }
    }

    fn verify(&mut self, file: Result<File, Unavailable>, map: &Map) -> Result<(BuildId, File), Unavailable> {
        let file = file?;
        let metadata = file.metadata()?;
        if self.identified.len() == MAX_IDENTIFIED {
            self.identified.clear();
        }
        let version = (metadata.dev(), metadata.ino(), metadata.size(), metadata.ctime(), metadata.ctime_nsec());
        let mut id = || *self.identified.entry(version).or_insert_with(|| identify(&file));
        match map.identity {
            Identity::Inode { .. } if is_mapped(&file, map) => Ok((id()?, file)),
            Identity::Build(wanted) if id() == Ok(wanted) => Ok((wanted, file)),
            _ => Err(Unavailable::Replaced),
        }
    }
}

/// Whether `file` is that of `map`, which gives an inode.
fn is_mapped(file: &File, map: &Map) -> bool {
    let (Identity::Inode { inode, .. }, Ok(metadata)) = (map.identity, file.metadata()) else { return false };
    // A file that overlayfs has copied up has another inode than its mappings, so its bytes have to tell.
    let has_same_bytes = || {
        let size = map.length.min(metadata.size().checked_sub(map.offset.0)?);
        let expected = Extent { offset: map.offset, address: ObjectAddress(0), size }.read(file)?;
        let mut found = vec![0; expected.len()];
        File::open(format!("/proc/{}/mem", map.thread.tid)).ok()?.read_exact_at(&mut found, map.start.0).ok()?;
        Some(size != 0 && found == expected)
    };
    let is_in_overlay = || fstatfs(file).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    // Overlay and btrfs files have another device than their mappings, so the inode has to do.
    inode == metadata.ino() || (is_in_overlay() && has_same_bytes() == Some(true))
}

struct Candidate {
    path: PathBuf,
    /// Whether it may well be another file, or out of our reach, although all is in order.
    is_guess: bool,
}

/// `map_files` needs privilege. The path may be in another mount namespace, or deleted. The process may be gone.
fn candidates(map: &Map) -> impl Iterator<Item = Candidate> + use<> {
    let guess = |path: PathBuf| Candidate { path, is_guess: true };
    let named = |path: PathBuf| Candidate { path, is_guess: false };
    let process = PathBuf::from(format!("/proc/{}", map.thread.tid));
    let mapping = format!("map_files/{:x}-{:x}", map.start.0, map.start.0.wrapping_add(map.length));
    let beneath_root = process.join("root").join(map.path.strip_prefix("/").unwrap_or(&map.path));
    let is_deleted = map.path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
    let descriptors = if is_deleted { process.join("fd").read_dir().ok() } else { None };
    let open_files = descriptors.into_iter().flatten().flatten().map(move |descriptor| guess(descriptor.path()));
    [guess(process.join(mapping)), guess(beneath_root), guess(process.join("exe")), named(map.path.clone())]
        .into_iter()
        .chain(open_files)
}
