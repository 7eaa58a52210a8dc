//! Wires a source, the pipeline and the sinks together.

mod stored;
mod tracing;

pub use stored::{Error, Recording};
pub use tracing::{Finished, Session};

pub use crate::capture::{CannotRun, Ending, Request, Scope, Stop, Streams, User};

use crate::capture::{ignore_hangup, is_hangup_ignored};

/// From now on, Ctrl-C, SIGTERM and a hang-up ask for a clean end instead of killing us.
pub fn stop_on_signals(stop: &Stop) -> anyhow::Result<()> {
    let (stop, is_nohup) = (stop.clone(), is_hangup_ignored());
    ctrlc::set_handler(move || stop.signal())?;
    if is_nohup {
        ignore_hangup();
    }
    Ok(())
}
