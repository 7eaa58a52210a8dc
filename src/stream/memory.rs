//! Code that is in no executable file: the kernel's, a JIT compiler's, or whatever was copied from memory.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BuildId, Code, Content, Identity, Map, Unavailable};
use crate::units::{Address, FileOffset, Nanos, ObjectAddress, Pid, Thread};

/// How far bytes can be trusted to be those that ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fidelity {
    #[default]
    Exact,
    /// Copied at some other time than they ran. Zeros are bytes that had yet to be written.
    Snapshot,
    /// Worked out from a file. Zeros are bytes that could not be.
    Rebuilt,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Memory {
    /// In order of offset, and disjoint.
    pub parts: Vec<Part>,
    pub symbols: Vec<Symbol>,
    pub fidelity: Fidelity,
    pub patchable: Vec<(FileOffset, Patchable)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    pub offset: FileOffset,
    #[serde(skip)]
    pub bytes: Vec<u8>,
    pub owner: Option<Owner>,
}

/// The object and section that a part of memory belongs to, as reports name them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    pub object: String,
    pub section: Option<String>,
    pub build_id: Option<BuildId>,
    /// The address in that object of the part's first byte.
    pub address: ObjectAddress,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Symbol {
    pub offset: FileOffset,
    /// Zero if it reaches to the next symbol.
    pub size: u64,
    pub name: String,
}

/// Why the kernel may rewrite an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Patchable {
    JumpLabel,
    StaticCall,
    Ftrace,
    Alternative,
}

impl Patchable {
    pub fn name(self) -> &'static str {
        match self {
            Patchable::JumpLabel => "jump label",
            Patchable::StaticCall => "static call",
            Patchable::Ftrace => "ftrace",
            Patchable::Alternative => "alternative",
        }
    }
}

impl Memory {
    pub fn of(bytes: Vec<u8>) -> Memory {
        Memory { parts: vec![Part { bytes, ..Part::default() }], ..Memory::default() }
    }

    /// The bytes of one function called `name`.
    pub fn named(bytes: Vec<u8>, name: String) -> Memory {
        Memory { symbols: vec![Symbol { offset: FileOffset(0), size: 0, name }], ..Memory::of(bytes) }
    }
}

impl Code {
    /// Its build-id is the hash of its path, its bytes and its symbols.
    pub fn of_memory(path: PathBuf, memory: Memory) -> Code {
        let mut hash = sha1_smol::Sha1::from(path.as_os_str().as_encoded_bytes());
        for part in &memory.parts {
            hash.update(&part.owner.as_ref().map_or(0, |owner| owner.address.0).to_le_bytes());
            hash.update(&part.bytes);
        }
        for symbol in &memory.symbols {
            hash.update(&symbol.offset.0.to_le_bytes());
            hash.update(symbol.name.as_bytes());
        }
        Code {
            id: BuildId::of_digest(hash.digest().bytes()),
            path: path.into(),
            content: Content::Memory(Arc::new(memory)),
        }
    }

    /// The same code under another build-id, so that patches to one load of it do not apply to another.
    fn made_unique(self, salt: u64) -> Code {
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

    pub fn map(&self) -> Map {
        let mut map = Map::new(Thread::leader(self.pid), self.start, self.length, Identity::UNKNOWN, self.path.clone());
        map.is_runtime_code = true;
        map.set_code(self.code.clone().ok_or(Unavailable::NotFound));
        map
    }
}

/// An executable section of a kernel module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleSection {
    pub module: String,
    pub section: String,
    pub address: Address,
    /// Without the module's file, the distance to what follows it.
    pub size: u64,
    pub file_offset: Option<FileOffset>,
    pub build_id: Option<BuildId>,
}

/// The text of a running kernel, as perf keeps it in a `kcore_dir`.
#[derive(Clone, Debug, Default)]
pub struct KernelCopy {
    pub kallsyms: Vec<u8>,
    pub modules: Vec<u8>,
    /// In order of address, and disjoint.
    pub text: Vec<(Address, Vec<u8>)>,
    pub metadata: KernelMetadata,
}

/// What ptscope saves of a kernel that perf's `kcore_dir` lacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelMetadata {
    pub build_id: Option<BuildId>,
    pub sections: Vec<ModuleSection>,
    pub patchable: Vec<(Address, Patchable)>,
    /// The bytes that differ from the copy while no perf event is open, as in a guest that its host traces.
    pub untraced: Vec<(Address, u8)>,
    /// How many lines `kallsyms` and `modules` had when they were written.
    pub lines: Option<[usize; 2]>,
}

/// Whose kernel a copy is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Whose {
    Host,
    /// The guest of the hypervisor with this pid. Without a pid, every guest that has no copy of its own.
    Guest(Option<Pid>),
}
