//! The stream to and from disk: a directory that Linux perf reads, with the code that was mapped.

mod container;
mod copier;
mod destination;
mod file_records;
mod finder;
mod format;
mod header;
mod input;
pub mod kcore;
mod ptscope_record;
pub mod raw;
mod reader;
mod runtime_code;
mod sample;
mod seek;
mod snapshots;
mod streamed;
mod writer;

pub use destination::Destination;
pub use finder::{Fetcher, Places};
pub use format::{DATA_FILE, GUEST_SIDEBAND_DIR, RECORDING_PARTS};
pub use input::InputFile;
pub use reader::{Progress, Reader, open_input};
pub use snapshots::join_snapshots;
pub use streamed::{StreamReader, StreamWriter};
pub use writer::{Writer, Written};
