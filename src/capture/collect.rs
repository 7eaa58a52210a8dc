//! Opens the file behind each executable mapping as soon as it is announced, and puts it into the stream.
//!
//! What a traced process names is not trusted: a file counts only if it is regular, is ELF, and has
//! the identity that the kernel gave for the mapping.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::code::{identify, open_regular, own_vdso};
use crate::stream::{BuildId, Code, Content, Event, Identity, Map, Record, Side};

/// Changes when a file is replaced or written to.
type Version = (u64, u64, u64, i64, i64);

#[derive(Debug, Default)]
pub struct Collector {
    collected: FxHashSet<BuildId>,
    /// Saves hashing a file without a build-id once for every process that maps it.
    identified: FxHashMap<Version, Option<BuildId>>,
    vdso: Option<BuildId>,
}

impl Collector {
    /// Gives a mapping the id of its code, and puts the code before the first mapping of it.
    pub fn process(&mut self, mut record: Record) -> impl Iterator<Item = Record> + use<> {
        let code = match &mut record {
            Record::Side(Side { event: Event::Map(map), .. }) => self.collect(map),
            _ => None,
        };
        code.map(Record::Code).into_iter().chain([record])
    }

    fn collect(&mut self, map: &mut Map) -> Option<Code> {
        // A process whose vDSO lies this low is a 32-bit one, and has another.
        let has_our_vdso = map.is_vdso() && map.start.0 > u32::MAX.into();
        if let Some(id) = self.vdso.filter(|_| has_our_vdso) {
            map.identity = Identity::Build(id);
        }
        if matches!(map.identity, Identity::Build(id) if self.collected.contains(&id)) {
            return None;
        }
        let (id, file) = if has_our_vdso {
            let file = own_vdso()?;
            (*self.vdso.insert(identify(&file)?), file)
        } else if map.is_file() {
            candidates(map).iter().find_map(|path| self.verify(open_regular(path)?, map.identity))?
        } else {
            return None;
        };
        map.identity = Identity::Build(id);
        self.collected.insert(id).then(|| Code { id, path: map.path.clone(), content: Content::Elf(Arc::new(file)) })
    }

    fn verify(&mut self, file: File, identity: Identity) -> Option<(BuildId, File)> {
        let metadata = file.metadata().ok()?;
        // Overlay and btrfs files have another device than their mappings, so the inode has to do.
        if matches!(identity, Identity::Inode { inode, .. } if inode != metadata.ino()) {
            return None;
        }
        let version = (metadata.dev(), metadata.ino(), metadata.size(), metadata.ctime(), metadata.ctime_nsec());
        let id = (*self.identified.entry(version).or_insert_with(|| identify(&file)))?;
        (!matches!(identity, Identity::Build(wanted) if wanted != id)).then_some((id, file))
    }
}

/// The mapping itself needs privilege; the path may be in another mount namespace, or deleted; the process may be gone.
fn candidates(map: &Map) -> [PathBuf; 4] {
    let process = PathBuf::from(format!("/proc/{}", map.thread.tid));
    let mapping = format!("map_files/{:x}-{:x}", map.start.0, map.start.0.wrapping_add(map.length));
    let beneath_root = process.join("root").join(map.path.strip_prefix("/").unwrap_or(&map.path));
    [process.join(mapping), beneath_root, process.join("exe"), map.path.clone()]
}
