//! Steps through the user code of one recorded process in both directions, for gdb.
//!
//! A [`Replay`] knows each thread's instructions and return addresses, and nothing else of the machine. The stub makes up
//! a stack that has those return addresses, and serves the files' read-only parts. All other state cannot be read.
//!
//! A piece is the part of a trace that is decoded on its own. A turn is what one thread runs within a piece, until a switch
//! or a gap. A block is straight-line code. A turn's `index` counts within its piece, and its `number` within its thread.

mod connection;
mod files;
mod flow;
mod hook;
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
pub use hook::Hook;
use process::Process;
use replay::Replay;
pub use stub::Options;

use crate::session::Recording;

/// Speaks gdb's remote protocol on the standard input and output, until gdb goes. `waiting` ends once that begins.
pub fn serve(recording: &Recording, options: &Options<'_>, waiting: KeepWaiting) -> Result<()> {
    let process = Process::find(recording, options.jobs)?;
    let stub = stub::Stub::new(Replay::new(process)?, options)?;
    drop(waiting);
    connection::run(stub)
}
