//! A crash, as a report gives it.

use serde::Serialize;

use crate::units::{Nanos, Pid, Tid};
use crate::x86::Class;

/// How the thread came to the signal. Of several threads, the one with the earliest kind is the likeliest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CrashKind {
    /// Its instruction has branched to an address without code.
    Nowhere,
    /// It was sending a signal.
    Raised,
    /// Its instruction can raise the signal.
    Fault,
    /// The signal came from elsewhere, or the thread's instruction does not explain it.
    Stopped,
}

/// A process that a signal has ended. What the trace does not show is `None` or empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Crash {
    /// `None` if the trace shows only that some signal has ended the process.
    pub signal: Option<&'static str>,
    pub pid: Pid,
    pub tid: Option<Tid>,
    pub comm: Option<String>,
    pub kind: Option<CrashKind>,
    /// The instruction pointer, which for a jump to nowhere is where that led.
    pub address: Option<String>,
    /// When the thread left its own code there.
    pub time_ns: Option<Nanos>,
    /// The last one with code that the thread was in.
    pub function: Option<String>,
    pub object: Option<String>,
    /// Where the instruction is in that function, and its text.
    pub offset: Option<u32>,
    pub instruction: Option<String>,
    #[serde(skip)]
    pub class: Option<Class>,
    /// The functions that the instruction was inlined from, the outermost first.
    pub inlined: Vec<String>,
    /// The instruction's own line, within the last of those.
    pub inlined_line: Option<String>,
    /// The innermost first, as the calls in the trace have built it.
    pub stack: Vec<String>,
    /// The source line of each of those.
    pub lines: Vec<Option<String>>,
    /// The oldest first.
    pub last_calls: Vec<String>,
    /// The last calls come after this.
    #[serde(skip)]
    pub calls_since: Option<Nanos>,
    /// Other threads that may have been the one.
    pub other_tids: Vec<Tid>,
    /// How many other processes crashed before it.
    pub earlier_crashes: u64,
}
