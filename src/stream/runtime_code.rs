//! Code that was copied from memory, as a mapping holds it.

use std::path::PathBuf;
use std::sync::Arc;

use super::build_id::BuildId;
use super::code::{Code, Content, Unavailable};
use super::map::{Identity, Map};
use super::memory::Memory;
use crate::units::{Address, Nanos, Pid, Thread};

impl Code {
    /// Its build-id is the hash of its path, its bytes, its symbols and what is unsettled.
    pub fn of_memory(path: PathBuf, memory: Memory) -> Code {
        let mut hash = sha1_smol::Sha1::from(path.as_os_str().as_encoded_bytes());
        for part in &memory.parts {
            hash.update(&part.owner.as_ref().map_or(0, |owner| owner.address.0).to_le_bytes());
            hash.update(&part.offset.0.to_le_bytes());
            hash.update(&part.bytes);
        }
        for symbol in &memory.symbols {
            hash.update(&symbol.offset.0.to_le_bytes());
            hash.update(symbol.name.as_bytes());
        }
        for range in memory.unsettled.iter().flatten() {
            hash.update(&range.start.0.to_le_bytes());
            hash.update(&range.end.0.to_le_bytes());
        }
        Code {
            id: BuildId::of_digest(hash.digest().bytes()),
            path: path.into(),
            content: Content::Memory(Arc::new(memory)),
        }
    }

    /// The same code under another build-id, so that patches to one load of it do not apply to another.
    pub(super) fn made_unique(self, salt: u64) -> Code {
        let mut hash = sha1_smol::Sha1::from(self.id.as_bytes());
        hash.update(&salt.to_le_bytes());
        Code { id: BuildId::of_digest(hash.digest().bytes()), ..self }
    }
}

/// Code that was made or loaded while tracing. It may have run before it was copied, so it is valid from `since`,
/// wherever it comes in the stream.
#[derive(Clone, Debug)]
pub struct RuntimeCode {
    pub since: Nanos,
    /// Ignored for the kernel's addresses.
    pub pid: Pid,
    pub start: Address,
    pub length: u64,
    pub path: PathBuf,
    /// `None` where it is only known that what was there before has gone.
    pub code: Option<Code>,
}

impl RuntimeCode {
    pub fn of(since: Nanos, pid: Pid, start: Address, path: PathBuf, memory: Memory) -> RuntimeCode {
        let length = memory.parts.last().map_or(0, |part| part.offset.0 + part.bytes.len() as u64);
        let code = Code::of_memory(path.clone(), memory);
        RuntimeCode {
            since,
            pid,
            start,
            length,
            code: Some(if start.is_kernel() { code.made_unique(since.0) } else { code }),
            path,
        }
    }

    /// From `since` on, the file of `map` has these `edits` in the process `pid`, and no others.
    /// It maps nothing itself, so it has no length.
    pub fn of_edits(since: Nanos, pid: Pid, map: &Map, edits: Memory) -> RuntimeCode {
        RuntimeCode { length: 0, ..RuntimeCode::of(since, pid, Address(map.file_start()), map.path.clone(), edits) }
    }

    pub fn has_unsettled_bytes(&self) -> bool {
        let Some(Code { content: Content::Memory(memory), .. }) = &self.code else { return false };
        memory.unsettled.as_ref().is_some_and(|ranges| !ranges.is_empty())
    }

    pub fn map(&self) -> Map {
        let mut map = Map::new(Thread::leader(self.pid), self.start, self.length, Identity::UNKNOWN, self.path.clone());
        map.is_runtime_code = true;
        map.set_code(self.code.clone().ok_or(Unavailable::NotFound));
        map
    }
}
