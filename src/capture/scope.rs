//! Whose code to trace.

use crate::units::{Cpu, Pid, Tid};

/// Whose code to trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// The launched command, its threads and its children.
    #[default]
    Command,
    /// These processes, with the threads and children that they go on to start.
    Processes(Vec<Pid>),
    Threads(Vec<Tid>),
    /// Everything that runs on these CPUs, or on all.
    Cpus(Option<Vec<Cpu>>),
}
