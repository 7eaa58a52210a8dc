//! Finds the supplementary file into which `dwz` has moved the DWARF that several debug files share.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::debug::{DEBUG_DIR, path_by_build_id};
use super::elf::Headers;
use crate::stream::BuildId;
use crate::stream::bytes::Fields;

/// What a debug file says of its supplementary file.
#[derive(Clone, Debug)]
pub struct SupplementLink {
    pub path: PathBuf,
    /// Its build-id, or the checksum of DWARF 5.
    pub id: BuildId,
}

/// The name and the checksum in a `.debug_sup`. They follow a version and a flag, and one byte has the checksum's
/// length.
fn parse_debug_sup(section: &[u8]) -> Option<(&[u8], &[u8])> {
    let name = Fields(section.get(3..)?).text();
    Some((name, section.get(3 + name.len() + 2..)?))
}

impl SupplementLink {
    /// `file` has the DWARF of an object.
    pub fn of(file: &File) -> Option<SupplementLink> {
        let headers = Headers::read(file)?;
        let link = |(name, id): (&[u8], &[u8])| {
            Some(SupplementLink { path: OsStr::from_bytes(name).into(), id: BuildId::new(id)? })
        };
        if let Some(section) = headers.content(file, ".gnu_debugaltlink") {
            let name = Fields(&section).text();
            return link((name, section.get(name.len() + 1..)?));
        }
        link(parse_debug_sup(&headers.content(file, ".debug_sup")?)?)
    }

    /// Where it may be, relative to a root. A relative path starts wherever the debug file of `object` is.
    pub fn places(&self, object: &Path) -> Vec<PathBuf> {
        let directory = object.parent().and_then(|parent| parent.strip_prefix("/").ok()).unwrap_or(Path::new(""));
        let by_id = path_by_build_id(self.id);
        let starts = [directory.to_owned(), directory.join(".debug"), Path::new(DEBUG_DIR).join(directory)];
        match self.path.strip_prefix("/") {
            Ok(path) => vec![path.to_owned(), by_id],
            Err(_) => starts.iter().map(|start| start.join(&self.path)).chain([by_id]).collect(),
        }
    }

    pub fn leads_to(&self, file: &File) -> bool {
        const NOTE_HEADER: usize = 16;
        let Some(headers) = Headers::read(file) else { return false };
        let note = headers.content(file, ".note.gnu.build-id").and_then(|note| BuildId::new(note.get(NOTE_HEADER..)?));
        let checksum = || BuildId::new(parse_debug_sup(&headers.content(file, ".debug_sup")?)?.1);
        note.or_else(checksum) == Some(self.id)
    }
}
