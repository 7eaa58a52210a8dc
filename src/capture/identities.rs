//! Gives each mapped file the id that it has in the stream. Two files that differ never share one.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{checksum, content_hash, identify};
use crate::stream::{BuildId, Unavailable};

/// Past this many, the files that have been identified are forgotten.
const MAX_FILES: usize = 1 << 16;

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
    /// The first file with each build-id, and its checksum once that has been needed.
    first: FxHashMap<BuildId, (Metadata, Option<u32>)>,
}

impl Identities {
    /// `collected` gives the file that has an id in the stream, if that is still open.
    pub fn of(&mut self, file: &File, collected: impl Fn(BuildId) -> Option<Arc<File>>) -> Result<Ids, Unavailable> {
        if self.by_version.len() == MAX_FILES {
            self.by_version.clear();
        }
        let metadata = file.metadata()?;
        *self.by_version.entry(version(&metadata)).or_insert_with(|| {
            let own = identify(file)?;
            let (first, its_checksum) = self.first.entry(own).or_insert_with(|| (metadata.clone(), None));
            let file_and_time = |each: &Metadata| (each.dev(), each.ino(), each.size(), each.modified().ok());
            let is_first = file_and_time(first) == file_and_time(&metadata);
            // Reading files holds up the trace, so that waits until a second one has the build-id, and the same size.
            let is_same = is_first
                || first.size() == metadata.size() && {
                    let is_unchanged =
                        |each: &Arc<File>| each.metadata().is_ok_and(|now| file_and_time(&now) == file_and_time(first));
                    *its_checksum = its_checksum.or_else(|| checksum(&*collected(own).filter(is_unchanged)?));
                    its_checksum.is_some() && *its_checksum == checksum(file)
                };
            Ok(Ids { own, in_stream: if is_same { own } else { content_hash(file)? } })
        })
    }
}
