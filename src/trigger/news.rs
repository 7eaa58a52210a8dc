//! What the user is told while a trigger waits.

use std::sync::Arc;

use super::budget::ThreadEvents;
use crate::code::{Function, Object};
use crate::units::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Breakpoints,
    Uprobes,
    Kprobes,
}

impl Method {
    pub fn noun(self) -> &'static str {
        match self {
            Method::Breakpoints => "breakpoint",
            Method::Uprobes => "uprobe",
            Method::Kprobes => "kprobe",
        }
    }
}

/// Why some calls may have been seen neither by probes nor by the decoders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unwatched {
    /// Code that came later could have no probes.
    Refused,
    /// Code that came later ran for a moment before it had its probes.
    BeforeProbes,
    /// The launched command has ended, and has left processes behind.
    Descendants,
}

/// What the user should hear at once.
#[derive(Debug)]
pub enum News {
    Armed {
        functions: Vec<Arc<Function>>,
        method: Method,
        sites: usize,
        /// What one probe adds to a call.
        cost: Option<Nanos>,
        /// `None` if whole CPUs are traced.
        events: Option<ThreadEvents>,
    },
    /// Probes cannot serve. If none have been set, the trace `is_decoded` instead.
    Refused { reason: String, is_decoded: bool },
    /// The name finds nothing in these, the code that is there at the start.
    NoMatch(Vec<Arc<Object>>),
    /// Probes fire so often that they take this share of one CPU.
    TooHot { per_second: u64, share: f64 },
}
