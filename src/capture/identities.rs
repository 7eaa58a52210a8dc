//! Gives each mapped file the id that it has in the stream. Two files that differ never share one.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;

use rustc_hash::FxHashMap;

use crate::code::{checksum, content_hash, identify};
use crate::stream::{BuildId, Unavailable};

/// Past this many, the files that have been identified are forgotten.
const MAX_FILES: usize = 1 << 16;

/// Reading a larger file would hold up the trace. A copy of one is taken to differ.
const MAX_SUMMED: u64 = 4 << 20;

/// Changes when a file is replaced or written to.
type Version = (u64, u64, u64, i64, i64);

fn version(metadata: &Metadata) -> Version {
    (metadata.dev(), metadata.ino(), metadata.size(), metadata.ctime(), metadata.ctime_nsec())
}

#[derive(Clone, Copy, Debug)]
pub struct Ids {
    /// Its build-id, or the hash of a file that has none.
    pub own: BuildId,
    /// The hash of its content, if an earlier file may have other content under that build-id.
    pub in_stream: BuildId,
}

#[derive(Debug, Default)]
pub struct Identities {
    /// Saves reading a file once for every process that maps it.
    by_version: FxHashMap<Version, Result<Ids, Unavailable>>,
    /// The first file with each build-id, and its checksum unless it is large.
    first: FxHashMap<BuildId, (Metadata, Option<u32>)>,
}

impl Identities {
    pub fn of(&mut self, file: &File) -> Result<Ids, Unavailable> {
        if self.by_version.len() == MAX_FILES {
            self.by_version.clear();
        }
        let metadata = file.metadata()?;
        *self.by_version.entry(version(&metadata)).or_insert_with(|| {
            let (own, checksum) = (identify(file)?, (metadata.len() <= MAX_SUMMED).then(|| checksum(file)).flatten());
            let (first, its_checksum) = self.first.entry(own).or_insert_with(|| (metadata.clone(), checksum));
            let file_and_time = |each: &Metadata| (each.dev(), each.ino(), each.size(), each.modified().ok());
            let is_same =
                checksum.map_or(file_and_time(first) == file_and_time(&metadata), |_| checksum == *its_checksum);
            Ok(Ids { own, in_stream: if is_same { own } else { content_hash(file)? } })
        })
    }
}
