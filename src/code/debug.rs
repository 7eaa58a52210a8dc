//! Finds the separate file that holds an object's symbols and lines.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::elf::Headers;
use super::files::NamedFile;
use crate::stream::bytes::Fields;
use crate::stream::{BuildId, Unavailable};

const DEBUG_DIR: &str = "usr/lib/debug";

/// Looks beneath each of `roots`, by build-id and then by debuglink. `file` was mapped from `path`.
///
/// Most objects have no such file, so only running out of descriptors is an error.
pub fn find_debug_file(file: &File, path: &Path, roots: &[PathBuf]) -> Result<Option<NamedFile>, Unavailable> {
    let Some(headers) = Headers::read(file).filter(|headers| headers.section(".debug_info").is_none()) else {
        return Ok(None);
    };
    let link = headers.content(file, ".gnu_debuglink").unwrap_or_default();
    let belongs = |debug: &File| match (headers.build_id, Headers::read(debug)) {
        (_, None) => false,
        (Some(id), Some(found)) => found.build_id == Some(id) && found.section(".symtab").is_some(),
        (None, Some(_)) => checksum(debug) == link.last_chunk().map(|&sum| u32::from_le_bytes(sum)),
    };
    let paths = candidates(path, headers.build_id, &link).unwrap_or_default();
    first_that_belongs(roots.iter().flat_map(|root| paths.iter().map(|path| root.join(path))), belongs)
}

/// The build-id of `file`, if it has one and no DWARF.
pub fn lacks_debug_info(file: &File) -> Option<BuildId> {
    Headers::read(file).filter(|headers| headers.section(".debug_info").is_none())?.build_id
}

/// Looks among what debuginfod's clients have fetched into `caches`.
pub fn find_cached_debug_file(file: &File, caches: &[PathBuf]) -> Result<Option<NamedFile>, Unavailable> {
    let Some(id) = lacks_debug_info(file) else { return Ok(None) };
    let paths = caches.iter().map(|cache| cache.join(id.to_string()).join("debuginfo"));
    first_that_belongs(paths, |debug| Headers::read(debug).is_some_and(|headers| headers.build_id == Some(id)))
}

/// The first of the debug files at `paths` that `belongs` to an object.
pub fn first_that_belongs(
    paths: impl Iterator<Item = PathBuf>,
    belongs: impl Fn(&File) -> bool,
) -> Result<Option<NamedFile>, Unavailable> {
    for path in paths {
        match NamedFile::open(path) {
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
    let mut paths = Vec::new();
    if let Some(hex) = build_id.map(|id| id.to_string()) {
        paths.push(Path::new(DEBUG_DIR).join(format!(".build-id/{}/{}.debug", &hex[..2], &hex[2..])));
    }
    if let Some(name) = Path::new(OsStr::from_bytes(Fields(link).text())).file_name() {
        let places = [directory.to_owned(), directory.join(".debug"), Path::new(DEBUG_DIR).join(directory)];
        paths.extend(places.map(|place| place.join(name)));
    }
    Some(paths)
}

/// The CRC-32 with which `.gnu_debuglink` ends.
fn checksum(mut file: &File) -> Option<u32> {
    let mut sum = crc32fast::Hasher::new();
    let mut buffer = vec![0; 1 << 16];
    loop {
        match file.read(&mut buffer).ok()? {
            0 => return Some(sum.finalize()),
            length => sum.update(&buffer[..length]),
        }
    }
}
