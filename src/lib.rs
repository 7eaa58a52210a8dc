//! Reads Intel Processor Trace recordings, exactly.
//!
//! Open a [`Recording`], then [`profile`](Recording::profile) it, [`walk`](Recording::walk) through its flow, or visit
//! its [`stacks`](Recording::stacks), its single [`calls`](Recording::calls) or the counts of its
//! [`instructions`](Recording::instructions). `docs/examples/inspect.rs` does the last three. Each of
//! these also works on a part: a time, some threads, or the calls of a function. Recording itself is done
//! by the `ptscope` program.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("ptscope runs on x86-64 Linux only");

mod analysis;
mod capture;
mod cli;
mod code;
mod debugger;
mod flow;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;
mod gaps;
mod host;
mod pipeline;
mod privilege;
mod profile;
mod pt;
mod recording;
#[cfg(test)]
mod scenarios;
mod session;
mod stacks;
mod stage;
mod stream;
#[cfg(test)]
mod testing;
mod trigger;
mod units;
mod view;
mod x86;

#[doc(hidden)]
pub use cli::main;
pub use code::Space;
pub use gaps::Share;
pub use profile::{FunctionTotals, Report, ThreadTotals, Totals};
pub use session::{Call, Checkpoint, Error, Instruction, Recording, Stack};
pub use stream::{Cause, Gap, Holder, Source};
pub use units::{Address, Cpu, Nanos, ObjectAddress, Pid, Thread, Tid};
