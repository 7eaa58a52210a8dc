//! Wires a source, the pipeline and the sinks together.

mod check;
mod stored;
mod tracing;

pub use check::check;
pub use stored::{Error, Recording};
pub use tracing::{Finished, Session};

pub use crate::capture::{CannotRun, Control, Ending, IfBlind, Request, Scope, Streams, User};

use crate::capture::{ignore_hangup, is_hangup_ignored};

/// From now on, Ctrl-C, SIGTERM and a hang-up ask for a clean end instead of killing us, and SIGUSR1 for a pause.
pub fn listen_to_signals(control: &Control) -> anyhow::Result<()> {
    signal_hook::flag::register(libc::SIGUSR1, std::sync::Arc::clone(control.toggle()))?;
    let (control, is_nohup) = (control.clone(), is_hangup_ignored());
    ctrlc::set_handler(move || control.signal())?;
    if is_nohup {
        ignore_hangup();
    }
    Ok(())
}
