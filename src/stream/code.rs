//! Code, and what it goes by.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Memory;

/// Names an object's content: its build-id, or the SHA-1 of a file that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BuildId {
    bytes: [u8; BuildId::MAX_LENGTH],
    length: u8,
}

impl BuildId {
    pub const MAX_LENGTH: usize = 20;

    /// Keeps as much of a longer id as perf does. `None` for an empty one.
    pub fn new(id: &[u8]) -> Option<BuildId> {
        let (mut bytes, length) = ([0; BuildId::MAX_LENGTH], id.len().min(BuildId::MAX_LENGTH));
        bytes[..length].copy_from_slice(&id[..length]);
        (length != 0).then_some(BuildId { bytes, length: length as u8 })
    }

    pub fn of_digest(bytes: [u8; BuildId::MAX_LENGTH]) -> BuildId {
        BuildId { bytes, length: BuildId::MAX_LENGTH as u8 }
    }

    pub fn from_hex(text: &str) -> Option<BuildId> {
        let pairs = text.as_bytes().chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok());
        BuildId::new(&pairs.collect::<Option<Vec<u8>>>()?)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    /// The bytes, followed by zeros.
    pub fn padded(&self) -> [u8; BuildId::MAX_LENGTH] {
        self.bytes
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Serialize for BuildId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for BuildId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<BuildId, D::Error> {
        BuildId::from_hex(&String::deserialize(deserializer)?).ok_or_else(|| serde::de::Error::custom("not a build-id"))
    }
}

/// The file behind the mappings that carry `id`.
#[derive(Clone, Debug)]
pub struct Code {
    pub id: BuildId,
    /// The path under which it was first mapped.
    pub path: PathBuf,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Elf {
        file: Arc<File>,
        debug: Option<Arc<File>>,
    },
    /// Bytes that are in no ELF file. A mapping's offset counts from the first of them.
    Memory(Arc<Memory>),
    /// The only file to be found is another build.
    WrongBuild,
}

impl Content {
    /// `debug` is the separate file with its symbols and lines.
    pub fn elf(file: File, debug: Option<File>) -> Content {
        Content::Elf { file: Arc::new(file), debug: debug.map(Arc::new) }
    }
}
