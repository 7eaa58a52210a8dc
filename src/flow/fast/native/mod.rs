//! Machine code: the memory that holds it, the templates that it is made of, and the way in and out.
//!
//! Generated code is sound because of these rules.
//!
//! - **It is made of fixed templates.** Their operands are labels, the decoder's own numbers for blocks, functions and
//!   paths, and lags of one byte. No address, byte or operand of the trace or of the traced program gets there.
//! - **It is written through one mapping and run through another.** Neither allows both. The SDM asks for a serializing
//!   instruction between the two, but CPUID would exit a virtual machine, and processors snoop by physical address.
//! - **It reads a token only once those before it have matched**, and the last token of a period matches nothing. It
//!   passes an item only with that item's token.
//! - **Its arrays are long enough.** [`Code`] knows the greatest number that it holds, and the [`Machine`] checks the
//!   arrays against that. Each call checks a limit on the stack, and on the frames or the log.
//! - **Each of its loops uses a token**, since the compiler leaves endless blocks to the walker.

mod code;
mod layout;
mod machine;
mod memory;
mod routines;
mod stack;
mod templates;

pub(super) use code::{Code, Label};
pub(super) use layout::{MAX_CONTEXTS, MAX_NUMBER, TargetKey};
pub(super) use machine::{Machine, Stop, Trace};
pub(super) use stack::MAX_DEPTH;
