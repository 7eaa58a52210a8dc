//! What probes know of a call, and the trace may not.

use serde::{Deserialize, Serialize};

use super::bytes::Fields;
use crate::units::{Address, Nanos, Pid, Tid};

/// What a thread held when it came to a probe.
#[derive(Clone, Debug)]
pub struct ProbeSample {
    /// The id of the probe's event.
    pub event: u64,
    /// Which of that event's probes it is. A breakpoint has only one.
    pub site: u32,
    pub ip: Address,
    /// Zero in the kernel, where it is not sampled.
    pub top_of_stack: u64,
    is_32_bit: bool,
    /// RAX, RBX, RCX, RDX, RSI, RDI, RSP, R8, R9 and R14.
    registers: [u64; 10],
}

impl ProbeSample {
    /// Those registers, by perf's numbers.
    pub const REGISTERS: u64 = 0b11_1111 | 1 << 7 | 1 << 16 | 1 << 17 | 1 << 22;

    /// `fields` start at the registers' ABI. `None` if that is none.
    pub(super) fn read(event: u64, site: u32, ip: Address, mut fields: Fields<'_>) -> Option<ProbeSample> {
        let is_32_bit = fields.u64().filter(|abi| (1..=2).contains(abi))? == 1;
        let mut registers = [0; 10];
        for register in &mut registers {
            *register = fields.u64()?;
        }
        let word = fields.u64().filter(|&size| size != 0).and_then(|_| fields.u64()).unwrap_or(0);
        let top_of_stack = if is_32_bit { word & 0xffff_ffff } else { word };
        Some(ProbeSample { event, site, ip, top_of_stack, is_32_bit, registers })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers[6]
    }

    /// Go keeps it in R14. Its 32-bit code has no such register.
    pub fn goroutine(&self) -> u64 {
        if self.is_32_bit { self.stack_pointer() } else { self.registers[9] }
    }

    pub fn word_size(&self) -> u64 {
        if self.is_32_bit { 4 } else { 8 }
    }

    /// At a function's entry. There are none in 32-bit code, which passes them on the stack.
    pub fn arguments(&self, is_go: bool) -> Vec<u64> {
        let [ax, bx, cx, dx, si, di, _, r8, r9, _] = self.registers;
        match (self.is_32_bit, is_go) {
            (true, _) => Vec::new(),
            (false, true) => vec![ax, bx, cx, di, si, r8],
            (false, false) => vec![di, si, dx, cx, r8, r9],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbedCall {
    /// As a report labels it.
    pub function: String,
    pub pid: Pid,
    /// The thread in which it began.
    pub tid: Tid,
    pub start_ns: Nanos,
    /// Unless it `has_ended`, the time until which it was watched.
    pub end_ns: Nanos,
    #[serde(rename = "ended")]
    pub has_ended: bool,
    /// The registers that hold the first six integer arguments, if the function has so many.
    pub arguments: Vec<u64>,
}

impl ProbedCall {
    pub fn duration(&self) -> Nanos {
        self.end_ns - self.start_ns
    }
}
