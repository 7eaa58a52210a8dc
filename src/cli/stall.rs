//! Lets a signal end the program even while nobody reads its output.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

use super::output::{TRACING_FAILED, say};
use crate::session::Control;

/// For how long, after a signal, a reader may leave the output full before the rest is dropped.
const PATIENCE_MILLISECONDS: u16 = 3000;
const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// From now on only output is left to lose, so a signal ends the program with `status` if that is stuck.
/// `last_words` says what would have been said at the end.
pub fn exit_if_stuck(control: &Control, status: u8, last_words: impl FnOnce() + Send + 'static) {
    exit_unless(control, || has_room(io::stdout().as_fd()), status, last_words);
}

/// The same for the `pipe` into which `guest` streams.
pub fn exit_if_pipe_is_stuck(control: &Control, pipe: File) {
    exit_unless(control, move || has_room(pipe.as_fd()), TRACING_FAILED, || {});
}

fn exit_unless(
    control: &Control,
    is_read: impl Fn() -> bool + Send + 'static,
    status: u8,
    last_words: impl FnOnce() + Send + 'static,
) {
    let control = control.clone();
    std::thread::spawn(move || {
        control.wait_for_signal();
        while is_read() && has_room(io::stderr().as_fd()) {
            std::thread::sleep(CHECK_PERIOD);
        }
        // The standard error may be the very pipe that is full, so nothing waits for these words.
        let (said, has_said) = crossbeam::channel::bounded::<()>(0);
        std::thread::spawn(move || {
            say("nobody is reading the output, so the rest of it is dropped");
            last_words();
            drop(said);
        });
        let _ = has_said.recv_timeout(5 * CHECK_PERIOD);
        // The thread that writes cannot be interrupted.
        std::process::exit(status.into());
    });
}

/// Waits up to [`PATIENCE_MILLISECONDS`] for `output` to become writable.
/// A pipe whose reader has gone counts as writable, since a write fails at once.
fn has_room(output: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(output, PollFlags::POLLOUT)], PATIENCE_MILLISECONDS) != Ok(0)
}
