//! The records that every source yields and everything downstream consumes.

pub mod bytes;
mod code;
mod coverage;
mod gap;
mod memory;
mod setup;
pub mod wire;

use std::path::PathBuf;
use std::sync::Arc;

pub use code::{BuildId, Code, Content};
pub use coverage::{Coverage, VmxSpan};
pub use gap::{Cause, Gap, Holder};
pub use memory::{
    Fidelity, KernelCopy, KernelMetadata, Memory, ModuleSection, Owner, Part, Patchable, RuntimeCode, Symbol, Whose,
};
pub use setup::{Setup, Source, Switches};

use crate::units::{Address, Cpu, FileOffset, Nanos, Thread, Tid, TraceOffset, Tsc};

/// One item of the stream.
#[derive(Clone, Debug)]
pub enum Record {
    Trace(Chunk),
    Sideband(Sideband),
    /// Comes before the first mapping that names it.
    Code(Code),
    /// Comes before any trace that needs it.
    Kernel(Whose, Arc<KernelCopy>),
    RuntimeCode(RuntimeCode),
    Section(ModuleSection),
    Gap(Gap),
    /// Something that the user should know, though nothing is missing.
    Warning(String),
    /// The target has been on a traced CPU for this much longer. It follows from the side-band, and is not stored.
    TargetTime(Nanos),
    /// Every ring's side-band has been read once. No later side-band record is older than the newest record of
    /// the round before this one.
    Round,
}

impl Record {
    /// Roughly how much memory it holds, in bytes. Code is shared, and does not count.
    pub fn footprint(&self) -> usize {
        size_of::<Record>() + if let Record::Trace(chunk) = self { chunk.bytes.len() } else { 0 }
    }
}

/// A record of a file, as `dump` lists it.
#[derive(Debug)]
pub struct FileRecord {
    /// Of the record; for one within a compressed record, of that.
    pub offset: FileOffset,
    /// As perf calls its type.
    pub name: &'static str,
    pub size: u64,
    /// What it means, unless decoding has no use for it.
    pub record: Option<Record>,
}

/// A trace buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ring {
    Cpu(Cpu),
    Thread(Tid),
}

impl Ring {
    pub fn cpu(self) -> Option<Cpu> {
        match self {
            Ring::Cpu(cpu) => Some(cpu),
            Ring::Thread(_) => None,
        }
    }
}

/// Trace bytes, up to a point at which the kernel published them.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub ring: Ring,
    pub offset: TraceOffset,
    /// The time-stamp counter, read after the bytes were. A raw trace has none.
    pub reference: Option<Tsc>,
    pub bytes: Vec<u8>,
    pub joint: Joint,
}

impl Chunk {
    pub fn end(&self) -> TraceOffset {
        TraceOffset(self.offset.0.saturating_add(self.bytes.len() as u64))
    }
}

/// How a chunk relates to the one before it on its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joint {
    Continues,
    /// What came before it was overwritten, and not saved.
    AfterUnsaved,
    /// What came before it lies outside the time that was asked for.
    AfterUnwanted,
}

/// A side-band record: what the kernel did beside the trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sideband {
    /// Zero for what was already so when tracing began.
    pub time: Nanos,
    pub cpu: Option<Cpu>,
    /// The thread that was running.
    pub thread: Thread,
    pub kind: SidebandKind,
}

impl Sideband {
    /// A fact about a thread that ran before tracing began.
    pub fn existing(thread: Thread, kind: SidebandKind) -> Sideband {
        Sideband { time: Nanos(0), cpu: None, thread, kind }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SidebandKind {
    Map(Map),
    Comm {
        thread: Thread,
        name: Vec<u8>,
        exec: bool,
    },
    /// `existing` means that the thread was found running, so it inherits nothing from `parent`.
    Fork {
        child: Thread,
        parent: Thread,
        existing: bool,
    },
    Exit(Thread),
    /// `other` is the thread on the other side of the switch, which only CPU-wide records give.
    Switch {
        out: bool,
        other: Option<Thread>,
    },
    TraceStart(Thread),
    Aux(Aux),
    Lost {
        records: u64,
    },
    /// The kernel rewrote its own text. New code has no `old` bytes, and freed code no `new` ones.
    Poke {
        address: Address,
        old: Vec<u8>,
        new: Vec<u8>,
    },
    /// The kernel made or freed code of its own: a BPF program, or else a page of trampolines.
    KernelSymbol {
        address: Address,
        length: u32,
        is_bpf: bool,
        is_gone: bool,
        name: Vec<u8>,
    },
    /// A tracepoint fired. The recorder acts on it, and does not store it.
    Module {
        name: Vec<u8>,
        is_gone: bool,
    },
}

/// The kernel published a range of a trace buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aux {
    pub offset: TraceOffset,
    pub size: u64,
    pub flags: u64,
}

impl Aux {
    /// The buffer was full, and tracing stopped at the end of the range.
    pub const TRUNCATED: u64 = 1;
    /// Tracing was off for some or all of the time since the record before.
    pub const PARTIAL: u64 = 4;

    pub fn end(self) -> TraceOffset {
        TraceOffset(self.offset.0.saturating_add(self.size))
    }

    pub fn has(self, flag: u64) -> bool {
        self.flags & flag != 0
    }
}

/// An executable mapping. It replaces whatever it overlaps; nothing reports an unmapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map {
    pub thread: Thread,
    pub start: Address,
    pub length: u64,
    pub offset: FileOffset,
    pub identity: Identity,
    pub protection: u32,
    pub flags: u32,
    pub path: PathBuf,
}

impl Map {
    pub const ANONYMOUS: &str = "//anon";
    pub const VDSO: &str = "[vdso]";

    pub const KERNEL: &str = "[kernel.kallsyms]";
    pub const JIT: &str = "[jit]";

    /// From the first byte on.
    pub fn new(thread: Thread, start: Address, length: u64, identity: Identity, path: PathBuf) -> Map {
        let (protection, flags) = ((libc::PROT_READ | libc::PROT_EXEC) as u32, libc::MAP_PRIVATE as u32);
        Map { thread, start, length, offset: FileOffset(0), identity, protection, flags, path }
    }

    pub fn of(code: &Code, thread: Thread, start: Address, length: u64) -> Map {
        Map::new(thread, start, length, Identity::Build(code.id), code.path.clone())
    }

    /// Whether it only announces a JIT compiler's dump of its code.
    pub fn is_jitdump(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == Map::VDSO
    }

    /// Whether the path names a file, or did before the file was deleted.
    pub fn is_file(&self) -> bool {
        self.path.is_absolute() && self.path.as_os_str() != Map::ANONYMOUS && !self.start.is_kernel()
    }
}

/// How a mapping says which file it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Identity {
    /// All zero where there is no file or the record does not say.
    Inode {
        major: u32,
        minor: u32,
        inode: u64,
        generation: u64,
    },
    Build(BuildId),
}

impl Identity {
    pub const UNKNOWN: Identity = Identity::Inode { major: 0, minor: 0, inode: 0, generation: 0 };
}

/// Text from the traced side, made safe to print: control characters and stray bytes are escaped.
pub fn printable(text: &[u8]) -> String {
    let mut safe = String::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character.is_control() {
                true => safe.extend(character.escape_default()),
                false => safe.push(character),
            }
        }
        safe.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    safe
}

/// See [`printable`].
pub fn printable_path(path: &std::path::Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_text_cannot_drive_a_terminal() {
        assert_eq!(printable("naïve name".as_bytes()), "naïve name");
        assert_eq!(printable(b"a\x1b[2J\n\xff\xc2\x9b"), r"a\u{1b}[2J\n\xff\u{9b}");
    }
}
