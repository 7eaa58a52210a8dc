//! The records that every source yields and everything downstream consumes.

pub mod bytes;
mod coverage;
mod gap;
pub mod wire;

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use coverage::{Coverage, Tenure};
pub use gap::{Cause, Gap, Holder};

use crate::pt::clock::{Conversion, Rates};
use crate::pt::config::{Config, Term};
use crate::units::{Address, Cpu, FileOffset, Nanos, Thread, Tid, TraceOffset, Tsc};

/// What wrote a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The processor's trace unit.
    Hardware,
    /// The single-stepper. Its counts are exact, but its times are those of stepping.
    Software,
}

/// Which records say when threads are scheduled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switches {
    None,
    /// Only the traced threads' own.
    PerTask,
    CpuWide,
}

/// What holds for a whole stream.
#[derive(Clone, Debug)]
pub struct Setup {
    pub source: Source,
    pub pmu_type: u32,
    pub config: Config,
    /// `None` where the kernel's clock does not follow the time-stamp counter.
    pub conversion: Option<Conversion>,
    pub rates: Rates,
    pub switches: Switches,
    /// False where each ring follows one thread.
    pub per_cpu: bool,
    /// As perf writes it: `GenuineIntel,6,85,4`.
    pub cpu_id: String,
    /// What was traced, for people to read.
    pub target: String,
}

impl Setup {
    /// How times in the trace map to those of side-band records, if it has times and they do.
    pub fn clock(&self) -> Option<Conversion> {
        self.conversion.filter(|_| self.config.has(Term::TSC))
    }

    /// The ring on whose CPU or in whose thread `side` happened.
    pub fn ring_of(&self, side: &Side) -> Option<Ring> {
        if self.per_cpu { side.cpu.map(Ring::Cpu) } else { Some(Ring::Thread(side.thread.tid)) }
    }

    /// `time` as the trace would stamp it; unknown without a [`Setup::clock`].
    pub fn tsc(&self, time: Nanos) -> Tsc {
        self.clock().map_or(Tsc(0), |clock| clock.tsc(time))
    }
}

/// One item of the stream.
#[derive(Debug)]
pub enum Record {
    Trace(Chunk),
    Side(Side),
    /// Comes before the first mapping that names it.
    Code(Code),
    Gap(Gap),
    /// The target has been on a traced CPU for this much longer. It follows from the side-band, and is not stored.
    Exposure(Nanos),
    /// Every ring has been read once. No later side-band record is older than the newest record of
    /// the round before this one.
    Round,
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
#[derive(Debug)]
pub struct Chunk {
    pub ring: Ring,
    pub offset: TraceOffset,
    /// The time-stamp counter, read after the bytes were.
    pub reference: Tsc,
    pub bytes: Vec<u8>,
}

/// A side-band record: what the kernel did beside the trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Side {
    /// Zero for what was already so when tracing began.
    pub time: Nanos,
    pub cpu: Option<Cpu>,
    /// The thread that was running.
    pub thread: Thread,
    pub event: Event,
}

impl Side {
    /// A fact about a thread that ran before tracing began.
    pub fn existing(thread: Thread, event: Event) -> Side {
        Side { time: Nanos(0), cpu: None, thread, event }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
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

    /// Of `code` from its first byte on.
    pub fn of(code: &Code, thread: Thread, start: Address, length: u64) -> Map {
        let (offset, identity, path) = (FileOffset(0), Identity::Build(code.id), code.path.clone());
        Map {
            thread,
            start,
            length,
            offset,
            identity,
            protection: (libc::PROT_READ | libc::PROT_EXEC) as u32,
            flags: libc::MAP_PRIVATE as u32,
            path,
        }
    }

    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == Map::VDSO
    }

    /// Whether the path names a file, or did before the file was deleted.
    pub fn is_file(&self) -> bool {
        self.path.is_absolute() && self.path.as_os_str() != Map::ANONYMOUS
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

/// The file behind the mappings that carry `id`.
#[derive(Clone, Debug)]
pub struct Code {
    pub id: BuildId,
    /// The path under which it was first mapped.
    pub path: PathBuf,
    pub content: Content,
}

impl Code {
    /// It goes by the hash of its name and its bytes.
    pub fn of_memory(path: PathBuf, memory: Memory) -> Code {
        let mut hash = sha1_smol::Sha1::from(path.as_os_str().as_encoded_bytes());
        hash.update(&memory.bytes);
        let id = BuildId { bytes: hash.digest().bytes(), length: BuildId::MAX_LENGTH as u8 };
        Code { id, path, content: Content::Memory(Arc::new(memory)) }
    }
}

#[derive(Clone, Debug)]
pub enum Content {
    Elf(Arc<File>),
    /// Bytes that are in no ELF file. A mapping's offset counts from the first of them.
    Memory(Arc<Memory>),
    /// The only file to be found is another build.
    WrongBuild,
}

#[derive(Debug, Default)]
pub struct Memory {
    pub bytes: Vec<u8>,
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
