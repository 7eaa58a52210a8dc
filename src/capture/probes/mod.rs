//! Breakpoints, uprobes and kprobes as perf events, and the gate of `record --under` that is made of them.

pub mod attrs;
mod gate;
mod gate_thread;
mod hold;
mod tracefs;

pub(super) use gate::{Gate, GateEvents};
pub(super) use gate_thread::GateThread;
pub use hold::{Held, Launched};
pub use tracefs::Tracefs;
