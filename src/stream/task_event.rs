//! What the scheduler's and the signals' tracepoints say of a thread, or its exit status does.

use serde::{Deserialize, Serialize};

use super::text::printable;
use crate::units::Tid;

/// It concerns the thread of its side-band record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "event")]
pub enum TaskEvent {
    /// It has woken `woken`, unless an interrupt on its CPU did. It need not be traced, so its name is given.
    Woke {
        woken: Tid,
        name: Option<String>,
        in_interrupt: bool,
    },
    /// It is about to lose its CPU to the thread `by`, which is called `name`.
    Preempted {
        by: Tid,
        name: String,
    },
    Crashed(FatalSignal),
    /// A kind that a later release added.
    #[serde(other)]
    Unknown,
}

/// A signal that has ended a process, and that a program's own fault can raise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FatalSignal {
    pub number: i32,
    /// Its `si_code`, if the thread that took it is known. Otherwise the record has only the process.
    pub code: Option<i32>,
}

impl FatalSignal {
    /// `None` for a signal that is no crash.
    pub fn new(number: i32, code: Option<i32>) -> Option<FatalSignal> {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS]
            .contains(&number)
            .then_some(FatalSignal { number, code })
    }

    pub fn name(self) -> &'static str {
        nix::sys::signal::Signal::try_from(self.number).map_or("an unknown signal", |signal| signal.as_str())
    }

    /// Whether the thread of its record is the one that took it.
    pub fn names_thread(self) -> bool {
        self.code.is_some()
    }

    /// Whether it is known to have come from `kill` or the like.
    pub fn was_sent(self) -> bool {
        self.code.is_some_and(|code| code <= 0)
    }
}

impl TaskEvent {
    /// For one that has been read from a file.
    pub fn made_printable(mut self) -> TaskEvent {
        if let TaskEvent::Woke { name: Some(name), .. } | TaskEvent::Preempted { name, .. } = &mut self {
            *name = printable(name.as_bytes());
        }
        self
    }
}
