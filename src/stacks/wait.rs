//! A time for which a thread was off the CPUs, and why.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::units::{Pid, Ticks, Tid, Tsc};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub since: Tsc,
    pub span: Ticks,
    pub reason: Reason,
    /// When it could run again, if it had blocked and that is known.
    pub woken: Option<Tsc>,
}

impl Wait {
    pub fn time(&self) -> std::ops::Range<Tsc> {
        self.since..self.since.saturating_add(self.span)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reason {
    /// The records do not tell the other two apart.
    Unknown,
    /// It could have run on, and lost its CPU.
    Preempted(Option<Peer>),
    Blocked(Option<Waker>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Waker {
    /// Such as that of a timer or a device.
    Interrupt,
    Thread(Peer),
}

/// Another thread, which may not be traced.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Peer {
    pub tid: Tid,
    pub pid: Option<Pid>,
    pub name: Option<Arc<str>>,
}
