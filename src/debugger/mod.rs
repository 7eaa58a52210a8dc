//! Steps through the user code of one recorded process in both directions, for gdb.
//!
//! A [`Replay`] knows each thread's instructions and return addresses, and nothing else of the machine. The stub makes up
//! a stack that has those return addresses, and serves the files' read-only parts. All other state cannot be read.

mod connection;
mod files;
mod flow;
mod landmarks;
mod layout;
mod memory;
mod monitor;
mod process;
mod registers;
mod replay;
mod search;
mod stack;
mod stub;
mod target;
mod unwinding;

use anyhow::Result;
pub use connection::KeepWaiting;
use process::Process;
use replay::Replay;
pub use stub::Options;
pub use target::RUNS_NOW;

use crate::session::Recording;

/// Speaks gdb's remote protocol on the standard input and output, until gdb goes. `waiting` ends once that begins.
pub fn serve(recording: &Recording, options: &Options<'_>, waiting: KeepWaiting) -> Result<()> {
    let process = Process::find(recording, options.jobs)?;
    let stub = stub::Stub::new(Replay::new(process)?, options)?;
    drop(waiting);
    connection::run(stub)
}
