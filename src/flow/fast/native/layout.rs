//! Where generated code keeps its state.
//!
//! | Register | Holds |
//! |---|---|
//! | `rsi`, `rdi` | the next token, less its lag; the next item |
//! | `rbx` | the instructions since the last transfer, less their lag |
//! | `dl`, `dh` | the tokens of a branch that is not taken, and of one that is |
//! | `r8` | the token from which on the clock must be read again |
//! | `r9` | the time that the sums have been charged |
//! | `r10` | the part of a [`TargetKey`] that stands for the address space |
//! | `r12` | the [`Registers`] |
//! | `r15`, `r13` | the rows of the sums; the offset of the running function's |
//! | `r14` | the top frame of the sums, or the end of the log |
//! | `rbp` | the counts of the blocks |
//! | `r11` | the label that an indirect branch is about to go to |
//! | `rax`, `rcx` | nothing that lasts |

use crate::flow::functions::FunctionNumber;

/// Generated code holds only blocks and functions whose numbers are below this.
pub const MAX_NUMBER: u32 = (1 << 21) - 1;
/// So many address spaces can be told apart among the targets.
pub const MAX_CONTEXTS: usize = (1 << 11) - 1;
pub(super) const TARGET_BITS: u32 = 14;
pub(super) const MIX: u32 = 0x9e37_79b1;

/// The kind of an indirect branch. The same address leads to other code for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetKey(pub(super) u32);

impl TargetKey {
    pub const CALL: TargetKey = TargetKey(0);
    pub const RETURN: TargetKey = TargetKey(MAX_NUMBER);

    pub fn jump_from(function: FunctionNumber) -> TargetKey {
        TargetKey(function.0)
    }
}

/// Where a TIP has led before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Target {
    pub address: u64,
    /// A [`TargetKey`] plus the context, which is never zero.
    pub key: u32,
    /// A label, or for a return a block.
    pub value: u32,
}

impl Target {
    pub fn slot(&self) -> usize {
        ((self.address as u32).wrapping_add(self.key).wrapping_mul(MIX) >> (32 - TARGET_BITS)) as usize
    }
}

/// The registers while generated code is stopped, and what else it reads.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Registers {
    pub token: usize,
    pub item: usize,
    pub instructions: u64,
    pub next_mark: usize,
    pub elapsed: u64,
    pub context: u64,
    pub row: u64,
    pub frame: usize,
    pub rows: usize,
    pub counts: usize,
    pub stack: usize,
    pub target: u64,
    /// `rax`, which holds the tag of a transfer.
    pub tag: u64,
    pub host_stack: usize,
    /// The last frame, or the last entry of the log, that may be written.
    pub frame_limit: usize,
    /// The lowest that `rsp` may be while logging.
    pub stack_limit: usize,
    pub is_logging: u64,
    /// The end of the list of rows that are in use.
    pub used: usize,
    /// What labels count from.
    pub code: usize,
    pub targets: usize,
    pub first_token: usize,
    pub marks: usize,
    pub mark_index: usize,
    /// The time less `elapsed`.
    pub time_at_zero: u64,
    pub cycles: u64,
}

/// One call on the stack of generated code.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Slot {
    pub returns_to: u64,
    /// The block there. Generated code pushes it as a whole word, which makes `owner` zero.
    pub block: u32,
    pub owner: u32,
}

impl Slot {
    /// The walker has yet to hear of the call.
    pub const NEW: u32 = 0;
    pub const SHARED: u32 = 1;
    /// Only the walker can take the return.
    pub const WALKER_ONLY: u32 = 2;
}
