//! What a profile or a listing needs to know beside the flow.

use std::sync::Arc;

use super::wait::Wait;
use crate::code::{Object, ObjectId};
use crate::stream::{CommandEnd, FatalSignal, Gap, ProbedCall, Warning};
use crate::units::{FileOffset, Nanos, Thread, Tid};

#[derive(Clone, Debug)]
pub enum StreamEvent {
    /// Comes before any of its code runs.
    Object(Arc<Object>),
    Change(Thread, Change),
    Gap(Gap),
    Warning(Warning),
    Call(Box<ProbedCall>),
    /// The kernel rewrote the code there.
    Patched(ObjectId, FileOffset),
    /// The target has been on a traced CPU for this much longer.
    TargetTime(Nanos),
    /// No thread has been traced until now, so no stack is known.
    Unpaused,
    /// From now on, flow can come before earlier flow of another ring.
    Unordered,
    Command(CommandEnd),
    /// It has the time of the stream's last record.
    End,
}

/// A change in a thread's life that concerns its stack, its name or its time. Names are safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Born {
        parent: Thread,
        name: Arc<str>,
    },
    /// It was running before tracing began.
    Found,
    Named(Arc<str>),
    Execed(Arc<str>),
    /// It is back on a CPU.
    WasOffCpu(Wait),
    /// The stream has ended before it was back.
    IsOffCpu(Wait),
    /// A guest is switching to it.
    Scheduled,
    Crashed(FatalSignal),
    Exited,
}

/// What to call a thread that no record has named.
pub fn unannounced_name(thread: Thread) -> &'static str {
    if thread.tid.own() == Tid(0) { "swapper" } else { "[unknown]" }
}
