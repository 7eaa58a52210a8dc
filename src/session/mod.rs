//! Wires a source, the pipeline and the sinks together.

mod check;
mod guests;
mod history;
pub mod kernel;
mod library;
mod reading;
mod recorder;
mod signals;
mod size_limit;
mod snapshot_sideband;
mod source;
mod stored;
mod tracing;

pub use check::check;
pub use guests::{GuestPath, GuestPipe, store as store_guest};
pub use history::{History, HistoryCut};
pub use library::{Call, Checkpoint, Instruction, Stack};
pub use reading::{begin_reading, begin_serving};
pub use signals::listen_to_signals;
pub use source::StreamSource;
pub use stored::{Error, Recording, Watching, file_records, replay_lookahead};
pub use tracing::{Finished, Session};

pub use crate::capture::{
    CannotRun, Command, Control, Ending, IfBlind, Keep, NoSuchFilter, Scope, Streams, duplicate_descriptor,
};
pub use crate::recording::raw::Supplied;
pub use crate::recording::{Fetcher, GUEST_SIDEBAND_DIR, Places, RECORDING_PARTS, Written};
