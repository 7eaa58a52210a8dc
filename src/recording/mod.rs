//! The stream to and from disk: a directory that Linux perf reads, with the code that was mapped.

mod destination;
mod facts;
mod finder;
mod format;
mod header;
mod reader;
mod writer;

pub use destination::Destination;
pub use reader::Reader;
pub use writer::{Writer, Written};
