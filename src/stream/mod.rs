//! The records that every source yields and everything downstream consumes.

mod build_id;
pub mod bytes;
mod code;
mod gap;
mod guest;
mod map;
mod memory;
mod probed;
mod runtime_code;
mod setup;
mod task_event;
mod text;
mod warning;
pub mod wire;

use std::sync::Arc;

pub use build_id::BuildId;
pub use code::{Code, CodeFile, Content, ElfFiles, FileVersion, Resolver, Unavailable};
pub use gap::{Cause, Gap, Holder};
pub use guest::{CommandEnd, Fact, GuestCounter, Runner, Vcpu, Vm};
pub use map::{Identity, Map};
pub use memory::{
    Fidelity, KernelCopy, KernelMetadata, LinesOfFile, Memory, ModuleSection, Owner, Part, Patchable, Symbol, Whose,
};
pub use probed::{ProbeSample, ProbedCall};
pub use runtime_code::RuntimeCode;
pub use setup::{Cpus, Setup, Source, Switches, TraceMode};
pub use task_event::{FatalSignal, TaskEvent};
pub use text::{printable, printable_path};
pub use warning::{MAX_WARNINGS, Warning, guest_name};

use crate::units::{Address, Cpu, FileOffset, Nanos, Thread, Tid, TraceOffset, Tsc};

/// One item of the stream.
#[derive(Clone, Debug)]
pub enum Record {
    Trace(Chunk),
    Sideband(Sideband),
    /// Comes before any trace that needs it.
    Kernel(Whose, Arc<KernelCopy>),
    RuntimeCode(RuntimeCode),
    Section(ModuleSection),
    Fact(Fact),
    Gap(Gap),
    Warning(Warning),
    /// Comes before the trace of the call.
    Call(Box<ProbedCall>),
    /// The target has been on a traced CPU for this much longer.
    TargetTime(Nanos),
    /// Every ring's side-band has been read once. No later side-band record is older than the newest record of
    /// the round before this one.
    Round,
}

impl Record {
    pub fn sideband(&self) -> Option<&Sideband> {
        if let Record::Sideband(sideband) = self { Some(sideband) } else { None }
    }

    /// Roughly how much memory it holds, in bytes. The code of files and of the kernel is shared, and does not count.
    pub fn footprint(&self) -> usize {
        let payload = match self {
            Record::Trace(chunk) => chunk.bytes.len(),
            Record::Sideband(Sideband { kind: SidebandKind::Map(map), .. }) => size_of::<Map>() + map.path.capacity(),
            Record::RuntimeCode(RuntimeCode { code: Some(Code { content: Content::Memory(memory), .. }), .. }) => {
                memory.parts.iter().map(|part| part.bytes.len()).sum()
            }
            _ => 0,
        };
        size_of::<Record>() + payload
    }
}

/// See [`Record::footprint`].
pub fn footprint(records: &[Record]) -> usize {
    records.iter().map(Record::footprint).sum()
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
    /// The history shares them with the sequencer.
    pub bytes: ::bytes::Bytes,
    pub joint: Joint,
    /// Where the stream's file has the bytes, if they can be read from it again.
    pub in_file: Option<FileOffset>,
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
    /// So many bytes before it were dropped, because the sequencer had fallen behind. It may be empty.
    AfterSkipped(u64),
}

/// A side-band record: what the kernel did beside the trace.
#[derive(Clone, Debug)]
pub struct Sideband {
    /// Zero for what was already so when tracing began.
    pub time: Nanos,
    pub cpu: Option<Cpu>,
    /// The thread that was running.
    pub thread: Thread,
    pub kind: SidebandKind,
}

impl Sideband {
    /// From `time` until the next switch record, it is not known who runs on `cpu`.
    pub fn end_of_switches(cpu: Cpu, unknown: Thread, time: Nanos) -> Sideband {
        let kind = SidebandKind::Switch { out: true, other: None, is_preempted: false };
        Sideband { time, cpu: Some(cpu), thread: unknown, kind }
    }

    /// Undoes [`Sideband::mapping`], if that made it.
    pub fn into_record(self) -> Record {
        match self.kind {
            SidebandKind::Map(map) if map.is_runtime_code => {
                let Map { thread, start, length, path, code, .. } = *map;
                Record::RuntimeCode(RuntimeCode {
                    since: self.time,
                    pid: thread.pid,
                    start,
                    length,
                    path,
                    code: code.ok(),
                })
            }
            _ => Record::Sideband(self),
        }
    }

    /// Puts `code` into its address space at `time`.
    pub fn mapping(code: &RuntimeCode, time: Nanos) -> Sideband {
        let map = code.map();
        Sideband { time, cpu: None, thread: map.thread, kind: SidebandKind::Map(map.into()) }
    }
    /// Side-band for a thread that ran before tracing began.
    pub fn existing(thread: Thread, kind: SidebandKind) -> Sideband {
        Sideband { time: Nanos(0), cpu: None, thread, kind }
    }
}

#[derive(Clone, Debug)]
pub enum SidebandKind {
    Map(Box<Map>),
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
        /// Whether the thread goes out although it could run on.
        is_preempted: bool,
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
    Task(Box<TaskEvent>),
    /// The raw data of a tracepoint's sample. The collector makes another kind of it.
    Tracepoint(Box<[u8]>),
    /// A module has come or gone. The recorder acts on that, and does not store it.
    Module {
        name: Vec<u8>,
        is_gone: bool,
    },
    /// A probe fired. That is not stored either.
    Probe(Box<ProbeSample>),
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

impl Record {
    /// Whether it has come from a guest's side-band.
    pub fn is_of_guest(&self) -> bool {
        match self {
            Record::Sideband(sideband) => sideband.thread.pid.vm().is_some(),
            Record::RuntimeCode(code) => code.pid.vm().is_some(),
            Record::Kernel(Whose::Guest(Some(pid)), _) => pid.vm().is_some(),
            _ => false,
        }
    }
}
