//! Opens files that may hold code, and says why when that fails.

use std::fs::{File, Metadata, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::privilege;
use crate::stream::{CodeFile, FileVersion, Unavailable};

/// Opens a path that someone else named. A FIFO or a device there is neither waited for nor kept.
pub fn open_regular(path: &Path) -> Result<File, Unavailable> {
    if !privilege::metadata(path)?.is_file() {
        return Err(Unavailable::NotFound);
    }
    let attempt = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let file = privilege::open_file(path, attempt)?;
    // The path may name something else by now.
    if file.metadata()?.is_file() { Ok(file) } else { Err(Unavailable::NotFound) }
}

/// The first of `attempts` that succeeds, or else the failure that says the most.
pub fn first_available<T>(attempts: impl IntoIterator<Item = Result<T, Unavailable>>) -> Result<T, Unavailable> {
    let mut why = Unavailable::NotFound;
    for attempt in attempts {
        match attempt {
            Ok(found) => return Ok(found),
            Err(failure) => why = why.max(failure),
        }
    }
    Err(why)
}

/// An open file, and the path by which it can be opened again, if there is one.
#[derive(Debug)]
pub struct NamedFile {
    path: Option<PathBuf>,
    pub file: File,
}

impl NamedFile {
    pub fn open(path: PathBuf) -> Result<NamedFile, Unavailable> {
        Ok(NamedFile { file: open_regular(&path)?, path: Some(path) })
    }

    pub fn without_path(file: File) -> NamedFile {
        NamedFile { path: None, file }
    }

    /// Gives up the descriptor, since a recording can have more objects than we may have descriptors.
    pub fn close(self) -> Result<CodeFile, Unavailable> {
        let Some(path) = self.path else { return Ok(self.file.into()) };
        Ok(CodeFile::Closed { version: version(&self.file.metadata()?), path })
    }
}

fn version(metadata: &Metadata) -> FileVersion {
    FileVersion {
        device: metadata.dev(),
        inode: metadata.ino(),
        size: metadata.size(),
        modified: metadata.modified().ok(),
    }
}

impl CodeFile {
    pub fn open(&self) -> Result<Arc<File>, Unavailable> {
        match self {
            CodeFile::Open(file) => Ok(Arc::clone(file)),
            CodeFile::Closed { path, version: expected } => {
                let file = open_regular(path)?;
                if version(&file.metadata()?) == *expected { Ok(Arc::new(file)) } else { Err(Unavailable::Replaced) }
            }
        }
    }
}
