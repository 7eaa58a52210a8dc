//! Finds the separate file that holds an object's symbols and lines.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::elf::Headers;
use super::identify::open_regular;
use crate::stream::bytes::Fields;

const DEBUG_DIR: &str = "usr/lib/debug";

/// Looks beneath each of `roots`, by build-id and then by debuglink. `file` was mapped from `path`.
pub fn find_debug_file(file: &File, path: &Path, roots: &[PathBuf]) -> Option<File> {
    let headers = Headers::read(file).filter(|headers| headers.section(".debug_info").is_none())?;
    let link = headers.content(file, ".gnu_debuglink").unwrap_or_default();
    let name = Path::new(OsStr::from_bytes(Fields(&link).text())).file_name();
    let directory = path.parent()?.strip_prefix("/").ok()?;

    let hex = headers.build_id.map(|id| id.to_string());
    let by_id = hex.map(|hex| Path::new(DEBUG_DIR).join(format!(".build-id/{}/{}.debug", &hex[..2], &hex[2..])));
    let places = [directory.to_owned(), directory.join(".debug"), Path::new(DEBUG_DIR).join(directory)];
    let paths: Vec<PathBuf> =
        by_id.into_iter().chain(places.iter().filter_map(|place| Some(place.join(name?)))).collect();
    let belongs = |debug: &File| match (headers.build_id, Headers::read(debug)) {
        (_, None) => false,
        (Some(id), Some(found)) => found.build_id == Some(id) && found.section(".symtab").is_some(),
        (None, Some(_)) => checksum(debug) == link.last_chunk().map(|&sum| u32::from_le_bytes(sum)),
    };
    roots.iter().flat_map(|root| paths.iter().filter_map(|path| open_regular(&root.join(path)))).find(belongs)
}

fn checksum(mut file: &File) -> Option<u32> {
    let (mut sum, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
    loop {
        match file.read(&mut buffer).ok()? {
            0 => return Some(sum.finalize()),
            length => sum.update(&buffer[..length]),
        }
    }
}
