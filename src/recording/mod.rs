//! The stream to and from disk: a directory that Linux perf reads, with the code that was mapped.

mod container;
mod copier;
mod destination;
mod entries;
mod excerpts;
mod facts;
mod finder;
mod format;
mod header;
pub mod kcore;
mod late;
pub mod raw;
mod reader;
mod sample;
mod seek;
mod writer;

pub use destination::Destination;
pub use finder::Places;
pub use reader::{Progress, Reader, open_input};
pub use writer::{Writer, Written};
