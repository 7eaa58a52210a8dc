//! Carries what keys, signals and other threads ask of a capture or a replay.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use crossbeam::channel::{Sender, bounded};

/// Why a capture is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Signal,
    /// The user quit, the time is up, or the output has failed.
    Done,
}

/// What the drain can be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Enable,
    Disable,
    Snapshot,
    Ping,
    /// Disables tracing for good, and removes the probes.
    Disarm,
}

/// A command, and where to say whether it has taken effect.
pub(super) type Asked = (Command, Sender<bool>);

/// Clones share it, and any thread may use one.
#[derive(Clone, Debug, Default)]
pub struct Control(Arc<Requests>);

#[derive(Debug, Default)]
struct Requests {
    /// The first request counts.
    stop: OnceLock<(Reason, Instant)>,
    /// Set by a signal that asks us to end, whether or not that was the first request.
    signalled: OnceLock<()>,
    failure: OnceLock<&'static str>,
    toggle: Arc<AtomicBool>,
    snapshot: Arc<AtomicBool>,
    is_held: AtomicBool,
    inbox: Mutex<Inbox>,
}

#[derive(Debug, Default)]
struct Inbox {
    waiting: VecDeque<Asked>,
    /// Wakes the drain, once that listens.
    bell: Option<PipeWriter>,
    is_closed: bool,
}

impl Control {
    /// Setting this stops tracing, or lets it go on again.
    pub fn toggle(&self) -> &Arc<AtomicBool> {
        &self.0.toggle
    }

    /// Setting this saves what the rings of a flight recorder hold.
    pub fn snapshot(&self) -> &Arc<AtomicBool> {
        &self.0.snapshot
    }

    pub fn stop(&self) {
        self.0.stop.get_or_init(|| (Reason::Done, Instant::now()));
    }

    /// Ends the capture with an error.
    pub(super) fn fail(&self, message: &'static str) {
        self.0.failure.get_or_init(|| message);
        self.stop();
    }

    pub(super) fn failure(&self) -> Option<&'static str> {
        self.0.failure.get().copied()
    }

    /// We were sent a signal that asks us to end.
    pub fn signal(&self) {
        self.0.stop.get_or_init(|| (Reason::Signal, Instant::now()));
        self.0.signalled.get_or_init(|| ());
    }

    pub fn wait_for_signal(&self) {
        self.0.signalled.wait();
    }

    pub fn was_signalled(&self) -> bool {
        self.0.signalled.get().is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.stop_request().is_some()
    }

    pub(super) fn stop_request(&self) -> Option<(Reason, Instant)> {
        self.0.stop.get().copied()
    }

    /// While the launched command is held by ptrace, a wait for it would take its stops from the thread that holds it.
    pub fn set_held(&self, is_held: bool) {
        self.0.is_held.store(is_held, Ordering::SeqCst);
    }

    pub fn is_held(&self) -> bool {
        self.0.is_held.load(Ordering::SeqCst)
    }

    /// Returns once `command` has taken effect; false if it cannot.
    pub fn ask(&self, command: Command) -> bool {
        let (reply, answer) = bounded(1);
        self.send((command, reply));
        answer.recv().unwrap_or(false)
    }

    /// As [`Control::ask`], without waiting.
    pub fn post(&self, command: Command) {
        self.send((command, bounded(1).0));
    }

    fn send(&self, asked: Asked) {
        let mut inbox = self.inbox();
        if inbox.is_closed {
            return;
        }
        if let Some(mut bell) = inbox.bell.as_ref().filter(|_| inbox.waiting.is_empty()) {
            // The drain looks now and then anyway.
            let _ = bell.write(&[0]);
        }
        inbox.waiting.push_back(asked);
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.inbox.lock().expect("nothing panics with the lock held")
    }

    pub(super) fn listen(&self) -> io::Result<Commands> {
        let (ringing, mut bell) = io::pipe()?;
        let mut inbox = self.inbox();
        if !inbox.waiting.is_empty() {
            bell.write_all(&[0])?;
        }
        inbox.bell = Some(bell);
        Ok(Commands { control: self.clone(), ringing })
    }
}

/// The drain's end of a [`Control`]. Once it is dropped, every command fails.
pub(super) struct Commands {
    control: Control,
    /// Holds one byte while any command waits.
    ringing: PipeReader,
}

impl Commands {
    pub fn is_empty(&self) -> bool {
        self.control.inbox().waiting.is_empty()
    }

    pub fn take(&mut self) -> VecDeque<Asked> {
        let mut inbox = self.control.inbox();
        if !inbox.waiting.is_empty() {
            let _ = self.ringing.read(&mut [0]);
        }
        std::mem::take(&mut inbox.waiting)
    }
}

impl AsFd for Commands {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ringing.as_fd()
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        *self.control.inbox() = Inbox { is_closed: true, ..Inbox::default() };
    }
}
