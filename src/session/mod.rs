//! Wires a source, the pipeline and the sinks together.

mod archive;
mod check;
mod history;
pub mod kernel;
mod snapshot_sideband;
mod stored;
mod tracing;
mod trigger;

pub use archive::{Archive, Archivist};
pub use check::check;
pub use stored::{Error, Recording, Watching, file_records};
pub use tracing::{Finished, Session};
pub use trigger::{Condition, Watched};

pub use crate::capture::{CannotRun, Control, Ending, IfBlind, Request, Scope, Streams, User};

pub use crate::recording::raw::Supplied;
pub use crate::recording::{Places, Progress, Written};

use crate::capture::{ignore_hangup, is_hangup_ignored};

/// From now on, Ctrl-C, SIGTERM and a hang-up ask for a clean end instead of killing us, SIGUSR1 for a pause
/// and SIGUSR2 for a snapshot.
pub fn listen_to_signals(control: &Control) -> anyhow::Result<()> {
    signal_hook::flag::register(libc::SIGUSR1, std::sync::Arc::clone(control.toggle()))?;
    signal_hook::flag::register(libc::SIGUSR2, std::sync::Arc::clone(control.snapshot()))?;
    let (control, is_nohup) = (control.clone(), is_hangup_ignored());
    ctrlc::set_handler(move || control.signal())?;
    if is_nohup {
        ignore_hangup();
    }
    Ok(())
}
