//! Code that is in no executable file: the kernel's, a JIT compiler's, or whatever was copied from memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::BuildId;
use crate::units::{Address, FileOffset, ObjectAddress, Pid};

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
    /// The bytes that changed at some point of the time for which this copy holds, in order.
    /// `None` unless the memory was watched for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsettled: Option<Vec<Range<FileOffset>>>,
    /// As a jitdump gives them, in order of offset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<LinesOfFile>,
}

/// Consecutive code from one source file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinesOfFile {
    pub file: String,
    /// Each line holds from its offset on. Zero stands for one that is not known.
    pub lines: Vec<(FileOffset, u32)>,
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

    /// How many bytes from `offset` on are not unsettled.
    pub fn settled_from(&self, offset: FileOffset) -> u64 {
        let ranges = self.unsettled.as_deref().unwrap_or_default();
        let next = ranges.get(ranges.partition_point(|range| range.end <= offset));
        next.map_or(u64::MAX, |range| range.start.0.saturating_sub(offset.0))
    }

    /// The file and the line of the code at `offset`. The first line holds for the prologue too.
    pub fn line_at(&self, offset: FileOffset) -> Option<(&str, u32)> {
        let starts_before = |each: &LinesOfFile| each.lines.first().is_some_and(|&(start, _)| start <= offset);
        let LinesOfFile { file, lines } =
            self.lines.get(self.lines.partition_point(starts_before).saturating_sub(1))?;
        Some((file, lines.get(lines.partition_point(|&(start, _)| start <= offset).saturating_sub(1))?.1))
    }

    /// The parts that end after `offset`.
    pub fn parts_from(&self, offset: FileOffset) -> &[Part] {
        &self.parts[self.parts.partition_point(|part| part.offset.0 + part.bytes.len() as u64 <= offset.0)..]
    }

    /// The bytes of one function called `name`.
    pub fn named(bytes: Vec<u8>, name: String) -> Memory {
        Memory { symbols: vec![Symbol { offset: FileOffset(0), size: 0, name }], ..Memory::of(bytes) }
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
