//! What probes know of a call, and the trace may not.

use serde::{Deserialize, Serialize};

use crate::units::{Nanos, Pid, Tid};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbedCall {
    pub pid: Pid,
    /// The thread in which it began.
    pub tid: Tid,
    pub start_ns: Nanos,
    /// Unless it `has_ended`, the time until which it was watched.
    pub end_ns: Nanos,
    #[serde(rename = "ended")]
    pub has_ended: bool,
    /// The registers that hold the first six integer arguments, if the function has so many.
    pub arguments: [u64; 6],
}

impl ProbedCall {
    pub fn duration(&self) -> Nanos {
        self.end_ns - self.start_ns
    }
}
