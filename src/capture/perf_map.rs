//! Follows a process's `/tmp/perf-PID.map`, which may grow, be rewritten or be replaced.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use crate::code::jit;
use crate::stream::Symbol;

/// A file's inode, size and time.
type Version = (u64, u64, Option<SystemTime>);

fn version(metadata: &Metadata) -> Version {
    (metadata.ino(), metadata.len(), metadata.modified().ok())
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

    pub fn is_behind(&self, metadata: &Metadata) -> bool {
        self.version != Some(version(metadata))
    }

    /// Reads the file if its `metadata` is new. Returns whether it was rewritten, and not only added to.
    pub fn update(&mut self, metadata: &Metadata, open: impl FnOnce() -> Option<File>) -> bool {
        if !self.is_behind(metadata) {
            return false;
        }
        self.version = Some(version(metadata));
        let mut text = Vec::new();
        if open().is_none_or(|file| file.take(jit::MAX_FILE).read_to_end(&mut text).is_err()) {
            return false;
        }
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
