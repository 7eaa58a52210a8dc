//! Follows a process's `/tmp/perf-PID.map`, which may grow, be rewritten or be replaced.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use super::synthesize::status_field;
use crate::code::jit;
use crate::privilege::{Lookup, Root};
use crate::stream::Symbol;
use crate::units::{Pid, Tid};

/// A file's inode, size and time.
type Version = (u64, u64, Option<SystemTime>);

fn version(metadata: &Metadata) -> Version {
    (metadata.ino(), metadata.len(), metadata.modified().ok())
}

/// Where a process has its perf map, if it writes one.
#[derive(Debug)]
pub struct PerfMapFile {
    root: Root,
    path: PathBuf,
    /// It stays open, since the process's rights may be gone by the last reading.
    file: Option<File>,
}

impl PerfMapFile {
    /// That of the process of `thread`. `None` if it has exited.
    pub fn of(thread: Tid) -> Option<PerfMapFile> {
        // The last is its id in its own namespace.
        let own_pid = status_field(thread, "NStgid:").or_else(|| status_field(thread, "Tgid:"))?;
        let path = format!("/tmp/perf-{}.map", own_pid.split_whitespace().last()?).into();
        Some(PerfMapFile { root: Root::of(thread).ok()?, path, file: None })
    }

    /// That of a process which has exited, and which was forked by the process of `parent`.
    pub fn of_child(parent: Tid, child: Pid) -> Option<PerfMapFile> {
        // In another namespace, its id there is no longer known.
        let ids = status_field(parent, "NStgid:").unwrap_or_default();
        let root = Root::of(parent).ok().filter(|_| ids.split_whitespace().count() <= 1)?;
        Some(PerfMapFile { root, path: format!("/tmp/perf-{child}.map").into(), file: None })
    }

    /// The thread by which the process was known has exited, and `thread` lives on.
    pub fn reach_through(&mut self, thread: Tid) {
        if let Ok(root) = Root::of(thread) {
            self.root = root;
        }
    }

    fn held(&self) -> Option<Metadata> {
        self.file.as_ref()?.metadata().ok()
    }

    /// What the file is now, as far as that shows without the process's rights. Most processes never have one.
    fn peek(&self) -> Option<Metadata> {
        self.root.peek(&self.path).ok().or_else(|| self.held())
    }

    /// Opens whatever has come to be at the path, unless that is the version that was `last_read`.
    fn follow(&mut self, last_read: Option<Version>) {
        let identity = |metadata: &Metadata| (metadata.dev(), metadata.ino());
        let is_new = match self.root.peek(&self.path) {
            Ok(found) => {
                Some(version(&found)) != last_read && self.held().as_ref().map(identity) != Some(identity(&found))
            }
            Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
        };
        if is_new && let Ok(opened) = self.root.open(&self.path, Lookup::Named) {
            self.file = Some(opened.file);
        }
    }

    fn read(&self) -> Option<Vec<u8>> {
        let (mut file, mut text) = (self.file.as_ref()?, Vec::new());
        file.rewind().and_then(|()| file.take(jit::MAX_FILE).read_to_end(&mut text)).ok().map(|_| text)
    }
}

#[derive(Clone, Debug, Default)]
pub struct PerfMap {
    /// Of the file when it was last read.
    version: Option<Version>,
    text: Vec<u8>,
    /// The names from before the file was last rewritten, and from the parent. The file's own come first.
    earlier: Vec<Symbol>,
    /// In order of address.
    pub symbols: Vec<Symbol>,
}

impl PerfMap {
    /// A forked child has its parent's code, and a file of its own.
    pub fn inherited(&self) -> PerfMap {
        PerfMap { earlier: self.symbols.clone(), symbols: self.symbols.clone(), ..PerfMap::default() }
    }

    pub fn is_behind(&self, file: &PerfMapFile) -> bool {
        file.peek().is_some_and(|metadata| self.version != Some(version(&metadata)))
    }

    /// Reads `file` if it has changed. Returns whether it was rewritten, and not only added to.
    pub fn update(&mut self, file: &mut PerfMapFile) -> bool {
        // The version comes first, so that what is added during the reading counts as a change.
        let seen = file.peek();
        file.follow(self.version);
        let current = seen.or_else(|| file.held()).as_ref().map(version);
        if current.is_none() || std::mem::replace(&mut self.version, current) == current {
            return false;
        }
        let Some(text) = file.read() else { return false };
        let was_rewritten = !text.starts_with(&self.text);
        if was_rewritten {
            self.earlier = std::mem::take(&mut self.symbols);
        }
        let own = jit::parse_perf_map(&text);
        let end = |symbol: &Symbol| symbol.offset.0.saturating_add(symbol.size);
        let is_overlaid = |old: &Symbol| {
            own[..own.partition_point(|new| new.offset.0 < end(old))].last().is_some_and(|new| end(new) > old.offset.0)
        };
        self.symbols = self.earlier.iter().filter(|old| !is_overlaid(old)).cloned().collect();
        self.symbols.extend(own);
        self.symbols.sort_by_key(|symbol| symbol.offset);
        self.text = text;
        was_rewritten
    }
}
