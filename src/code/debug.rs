//! Finds the separate file that holds an object's symbols and lines.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::elf::Headers;
use super::files::NamedFile;
use crate::stream::bytes::Fields;
use crate::stream::{BuildId, Resolver, Unavailable};

pub(super) const DEBUG_DIR: &str = "usr/lib/debug";

/// Looks beneath each of `roots`, by build-id and then by debuglink. `file` was mapped from `path`.
///
/// Most objects have no such file, so only running out of descriptors is an error.
pub fn find_debug_file(file: &File, path: &Path, roots: &[PathBuf]) -> Result<Option<NamedFile>, Unavailable> {
    let beneath = |root: &PathBuf| search(file, path, |place| NamedFile::open(root.join(place))).transpose();
    roots.iter().find_map(beneath).transpose()
}

/// As [`find_debug_file`], in the file system of a traced process.
pub fn find_debug_file_by(file: &File, path: &Path, resolver: &dyn Resolver) -> Result<Option<NamedFile>, Unavailable> {
    search(file, path, |place| resolver.open(&Path::new("/").join(place)).map(NamedFile::without_path))
}

/// Looks by build-id alone, among this machine's debug packages and in debuginfod's `caches`.
pub fn find_debug_file_in_stores(file: &File, caches: &[PathBuf]) -> Result<Option<NamedFile>, Unavailable> {
    let Some(id) = lacks_debug_info(file) else { return Ok(None) };
    let installed = Path::new("/").join(path_by_build_id(id));
    match first_that_belongs([NamedFile::open(installed)], |debug| has_symbols_of(debug, id))? {
        None => find_cached_debug_file(file, caches),
        found => Ok(found),
    }
}

/// Whatever those places have under `id`.
pub fn find_in_stores(id: BuildId, caches: &[PathBuf]) -> impl Iterator<Item = File> + use<> {
    let cached = caches.iter().map(|cache| cache.join(id.to_string()).join("debuginfo"));
    let paths = Vec::from_iter([Path::new("/").join(path_by_build_id(id))].into_iter().chain(cached));
    paths.into_iter().filter_map(|path| Some(NamedFile::open(path).ok()?.file))
}

/// `open` takes a path that is relative to a root.
fn search(
    file: &File,
    path: &Path,
    open: impl Fn(&PathBuf) -> Result<NamedFile, Unavailable>,
) -> Result<Option<NamedFile>, Unavailable> {
    let Some(headers) = Headers::read(file).filter(|headers| headers.section(".debug_info").is_none()) else {
        return Ok(None);
    };
    let link = headers.content(file, ".gnu_debuglink").unwrap_or_default();
    let belongs = |debug: &File| match headers.build_id {
        Some(id) => has_symbols_of(debug, id),
        None => {
            Headers::read(debug).is_some() && checksum(debug) == link.last_chunk().map(|&sum| u32::from_le_bytes(sum))
        }
    };
    first_that_belongs(candidates(path, headers.build_id, &link).unwrap_or_default().iter().map(open), belongs)
}

fn has_symbols_of(debug: &File, id: BuildId) -> bool {
    Headers::read(debug).is_some_and(|found| found.build_id == Some(id) && found.section(".symtab").is_some())
}

/// The build-id of `file`, if it has one and no DWARF.
pub fn lacks_debug_info(file: &File) -> Option<BuildId> {
    Headers::read(file).filter(|headers| headers.section(".debug_info").is_none())?.build_id
}

/// Looks among what debuginfod's clients have fetched into `caches`.
pub fn find_cached_debug_file(file: &File, caches: &[PathBuf]) -> Result<Option<NamedFile>, Unavailable> {
    let Some(id) = lacks_debug_info(file) else { return Ok(None) };
    let paths = caches.iter().map(|cache| cache.join(id.to_string()).join("debuginfo"));
    first_that_belongs(paths.map(NamedFile::open), |debug| {
        Headers::read(debug).is_some_and(|headers| headers.build_id == Some(id))
    })
}

/// The first of the debug files in `attempts` that `belongs` to an object.
pub fn first_that_belongs(
    attempts: impl IntoIterator<Item = Result<NamedFile, Unavailable>>,
    belongs: impl Fn(&File) -> bool,
) -> Result<Option<NamedFile>, Unavailable> {
    for attempt in attempts {
        match attempt {
            Ok(debug) if belongs(&debug.file) => return Ok(Some(debug)),
            Err(Unavailable::TooFewDescriptors) => return Err(Unavailable::TooFewDescriptors),
            _ => {}
        }
    }
    Ok(None)
}

/// Where gdb would look, relative to a root. `link` is the content of `.gnu_debuglink`.
fn candidates(path: &Path, build_id: Option<BuildId>, link: &[u8]) -> Option<Vec<PathBuf>> {
    let directory = path.parent()?.strip_prefix("/").ok()?;
    let mut paths = Vec::from_iter(build_id.map(path_by_build_id));
    if let Some(name) = Path::new(OsStr::from_bytes(Fields(link).text())).file_name() {
        let places = [directory.to_owned(), directory.join(".debug"), Path::new(DEBUG_DIR).join(directory)];
        paths.extend(places.map(|place| place.join(name)));
    }
    Some(paths)
}

pub fn path_by_build_id(id: BuildId) -> PathBuf {
    let hex = id.to_string();
    Path::new(DEBUG_DIR).join(format!(".build-id/{}/{}.debug", &hex[..2], &hex[2..]))
}

/// The CRC-32 with which `.gnu_debuglink` ends.
pub fn checksum(file: &File) -> Option<u32> {
    let mut sum = crc32fast::Hasher::new();
    let (mut buffer, mut offset) = (vec![0; 1 << 16], 0);
    loop {
        match file.read_at(&mut buffer, offset).ok()? {
            0 => return Some(sum.finalize()),
            length => {
                sum.update(&buffer[..length]);
                offset += length as u64;
            }
        }
    }
}
