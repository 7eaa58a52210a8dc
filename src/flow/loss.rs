//! Why the flow could not be followed, and for how long.

use std::path::Path;
use std::sync::Arc;

use crate::code::Space;
use crate::pt::scan::Guest;
use crate::stream::Unavailable;
use crate::units::{Address, Cpu, FileOffset, Tsc};

/// Why the flow could not be followed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Nothing is known to be mapped in this page.
    Unmapped(Address, Space),
    /// No code at all is known for this space.
    NoImage(Space),
    /// The mapping of this file has no code, or none at the address.
    NoBytes(Arc<Path>),
    /// The file is there, but cannot be used.
    Unusable(Arc<Path>, Unavailable),
    /// The packets contradict the code of this file.
    Mismatch(Arc<Path>),
    /// The packets contradict the code in or after a snapshot of the program's memory.
    StaleSnapshot,
    /// The code at this path changed between two readings, and ran meanwhile.
    Rewritten(Arc<Path>),
    UnknownInstruction(Arc<Path>, FileOffset),
    /// The kernel has stepped the copy of some probed instruction.
    Uprobe,
    /// A debugger has stepped the copy of some instruction, written over other code.
    Breakpoint,
    /// Nothing says whether this is a hypervisor's flow or its guest's.
    MaybeGuest,
    /// Nothing says which of several threads ran.
    UnknownThread,
    /// The thread is one of the decoder's own.
    Ours,
    /// An OVF packet: the processor has dropped packets.
    Overflow,
    /// The bytes are no valid packets.
    Corrupt,
    /// The ring was full, so the kernel stopped tracing.
    BufferFull,
    /// The same, where the audit gives the gap for the time until tracing went on.
    AuditedBufferFull,
    /// The stream has a gap for this loss already, so it only ends the run and adds none.
    Announced,
}

impl Loss {
    /// Whether the loss can hide a switch to another thread.
    pub fn spans_threads(&self) -> bool {
        matches!(self, Loss::Overflow | Loss::Corrupt | Loss::BufferFull | Loss::AuditedBufferFull | Loss::Announced)
    }
}

/// A span of time in which the flow was not followed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    pub loss: Loss,
    pub cpu: Option<Cpu>,
    /// The guest whose flow was lost, if not the host's.
    pub guest: Option<Guest>,
    pub in_kernel: bool,
    pub start: Option<Tsc>,
    pub end: Option<Tsc>,
    /// False if the outage only continues one that has been reported.
    pub is_new: bool,
}
