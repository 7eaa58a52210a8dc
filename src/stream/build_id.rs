//! The identity of an executable file.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Names an object's content: its build-id, or the SHA-1 of a file that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BuildId {
    pub(super) bytes: [u8; BuildId::MAX_LENGTH],
    pub(super) length: u8,
}

impl BuildId {
    pub const MAX_LENGTH: usize = 20;
    /// Stands for the lost content of a file that was overwritten.
    pub const OVERWRITTEN: BuildId = BuildId { bytes: *b"ptscope: overwritten", length: 20 };

    /// Keeps as much of a longer id as perf does. `None` for an empty one.
    pub fn new(id: &[u8]) -> Option<BuildId> {
        let length = id.len().min(BuildId::MAX_LENGTH);
        let mut bytes = [0; BuildId::MAX_LENGTH];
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

    /// Whether both name the same content. Old files pad a short id with zeros.
    pub fn matches(self, other: BuildId) -> bool {
        self.bytes == other.bytes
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
