//! What signals ask of a capture or a replay.

use std::sync::Arc;

use crate::capture::{Control, ignore_hangup, is_hangup_ignored};

/// From now on, Ctrl-C, SIGTERM and a hang-up ask for a clean end instead of killing us, SIGUSR1 for a pause
/// and SIGUSR2 for a snapshot.
pub fn listen_to_signals(control: &Control) -> anyhow::Result<()> {
    signal_hook::flag::register(libc::SIGUSR1, Arc::clone(control.toggle()))?;
    signal_hook::flag::register(libc::SIGUSR2, Arc::clone(control.snapshot()))?;
    let is_nohup = is_hangup_ignored();
    let control = control.clone();
    ctrlc::set_handler(move || control.signal())?;
    if is_nohup {
        ignore_hangup();
    }
    Ok(())
}
