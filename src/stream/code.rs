//! Code, and what it goes by.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use super::Memory;
use super::build_id::BuildId;

/// The bytes behind a mapping. Copies share them, and the last one to go lets them go.
#[derive(Clone, Debug)]
pub struct Code {
    pub id: BuildId,
    /// A path under which it was mapped.
    pub path: Arc<Path>,
    pub content: Content,
}

impl Code {
    /// `debug` is the separate file with its symbols and lines.
    pub fn of_elf(id: BuildId, path: &Path, code: CodeFile, debug: Option<CodeFile>) -> Code {
        Code { id, path: path.into(), content: Content::Elf(Arc::new(ElfFiles::new(code, debug))) }
    }
}

#[derive(Clone, Debug)]
pub enum Content {
    Elf(Arc<ElfFiles>),
    /// Bytes that are in no ELF file. A mapping's offset counts from the first of them.
    Memory(Arc<Memory>),
}

#[derive(Debug)]
pub struct ElfFiles {
    pub code: CodeFile,
    pub debug: Option<CodeFile>,
    /// `None` for a stored trace, whose paths are opened on this machine, with our own rights.
    pub resolver: Option<Arc<dyn Resolver>>,
    /// The supplementary file that its DWARF refers to, with the id that this has there.
    pub supplement: Option<(BuildId, CodeFile)>,
    /// Its entries in build-id caches, which may hold its split DWARF.
    pub cache_entries: Vec<PathBuf>,
}

impl ElfFiles {
    pub fn new(code: CodeFile, debug: Option<CodeFile>) -> ElfFiles {
        ElfFiles { code, debug, resolver: None, supplement: None, cache_entries: Vec::new() }
    }
}

/// Opens the paths that an ELF file names, such as those of its debug file and its split DWARF.
pub trait Resolver: fmt::Debug + Send + Sync {
    fn open(&self, path: &Path) -> Result<File, Unavailable>;
}

/// `None` finds nothing.
impl<R: Resolver> Resolver for Option<R> {
    fn open(&self, path: &Path) -> Result<File, Unavailable> {
        self.as_ref().ok_or(Unavailable::NotFound)?.open(path)
    }
}

#[derive(Debug)]
pub enum CodeFile {
    /// Held open, since it has no path or may lose it.
    Open(Arc<File>),
    /// To be opened when it is needed, if it is still the same.
    Closed { path: PathBuf, version: FileVersion },
}

impl From<File> for CodeFile {
    fn from(file: File) -> CodeFile {
        CodeFile::Open(Arc::new(file))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct FileVersion {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified: Option<SystemTime>,
}

/// Why there are no bytes for a mapping. Where several places were tried, the greatest reason says the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unavailable {
    #[error("was not found")]
    NotFound,
    #[error("cannot be read ({0})")]
    Unreadable(io::ErrorKind),
    #[error("has another build-id than the file that ran")]
    WrongBuild,
    #[error("was replaced before it could be read")]
    Replaced,
    #[error("was overwritten before it could be read")]
    Overwritten,
    #[error("is a damaged ELF file")]
    Damaged,
    #[error("has more functions than ptscope can still number")]
    TooManyFunctions,
    #[error("cannot be opened, because too many files are open")]
    TooFewDescriptors,
}

impl Unavailable {
    pub fn remedy(self) -> &'static str {
        match self {
            Unavailable::NotFound | Unavailable::WrongBuild | Unavailable::Replaced | Unavailable::Damaged => {
                "put the build that ran into a build-id cache and name that with --buildid-dir, or its root with --symfs"
            }
            Unavailable::Overwritten => "write each new build to a new file, or leave a tenth of a second between them",
            Unavailable::Unreadable(_) => "run ptscope as a user who may read it; as root, give `--symfs /`",
            Unavailable::TooManyFunctions => "trace fewer programs at a time",
            Unavailable::TooFewDescriptors => "allow more open files, with `ulimit -n`",
        }
    }
}

impl From<io::Error> for Unavailable {
    fn from(error: io::Error) -> Unavailable {
        match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Unavailable::TooFewDescriptors,
            Some(libc::ENOENT | libc::ENOTDIR | libc::ESRCH | libc::ENAMETOOLONG) => Unavailable::NotFound,
            _ => Unavailable::Unreadable(error.kind()),
        }
    }
}
