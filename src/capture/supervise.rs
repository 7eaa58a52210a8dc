//! Decides when a capture ends, and ends a launched command.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use super::control::{Control, Reason};
use super::sys::wait;
use crate::privilege::{self, Request};
use crate::stream::{CommandEnd, FatalSignal};
use crate::units::Pid;

/// Ctrl-C reaches the command too, which may end by itself.
const SIGNAL_GRACE: Duration = Duration::from_millis(200);
/// How long a command is traced after SIGTERM.
const TERM_GRACE: Duration = Duration::from_secs(3);

/// How long the processes that a command has left are traced without `--duration`. Many are about to end.
const DESCENDANTS_GRACE: Duration = Duration::from_millis(100);

/// How a capture ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The launched command ended, and not because we were done with it.
    Exited(ExitStatus),
    /// We were done, or the targets were gone.
    Detached,
    /// The launched command outlived SIGTERM.
    LeftRunning(Pid),
}

impl Ending {
    /// That by which the launched command has crashed, if it has.
    pub fn fatal_signal(self) -> Option<FatalSignal> {
        let Ending::Exited(status) = self else { return None };
        FatalSignal::new(status.signal()?, None)
    }

    /// For a capture of a launched command.
    pub fn of_command(self) -> CommandEnd {
        match self {
            Ending::Exited(status) if let Some(signal) = status.signal() => CommandEnd::Killed { signal },
            Ending::Exited(status) if let Some(status) = status.code() => CommandEnd::Exited { status },
            _ => CommandEnd::CutShort,
        }
    }

    /// As a shell would give it.
    pub fn exit_code(self) -> u8 {
        match self {
            Ending::Exited(status) => status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(0) as u8,
            Ending::Detached | Ending::LeftRunning(_) => 0,
        }
    }
}

#[derive(Debug)]
pub struct Supervisor {
    pub control: Control,
    deadline: Option<Instant>,
    child: Option<Pid>,
    terminated: Option<Instant>,
}

impl Supervisor {
    pub fn new(control: Control, duration: Option<Duration>, child: Option<Pid>) -> Supervisor {
        let deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
        Supervisor { control, deadline, child, terminated: None }
    }

    /// Whether to go on tracing the processes that a command has left, which `exited` at this time.
    pub fn waits_for_descendants(&mut self, exited: Instant) -> bool {
        self.child = None;
        (self.deadline.is_some() || exited.elapsed() < DESCENDANTS_GRACE) && self.check().is_none()
    }

    /// `Some` when it is time to end. Reaps the launched command, so a tracer uses `check` instead.
    pub fn poll(&mut self, targets_are_gone: bool) -> Option<Ending> {
        match self.child {
            Some(_) if self.control.is_held() => self.check(),
            Some(child) => match wait(Some(child), false) {
                Ok(Some((_, status))) => Some(self.exited(status)),
                // With SIGCHLD ignored, the kernel keeps no status.
                Err(nix::errno::Errno::ECHILD) => Some(Ending::Detached),
                _ => self.check(),
            },
            None if targets_are_gone => Some(Ending::Detached),
            None => self.check(),
        }
    }

    /// The launched command has ended with the raw `status`.
    pub fn exited(&self, status: i32) -> Ending {
        match (self.control.stop_request(), self.terminated) {
            (Some((Reason::Done, _)), Some(_)) => Ending::Detached,
            _ => Ending::Exited(ExitStatus::from_raw(status)),
        }
    }

    /// `Some` when it is time to end although the launched command, if any, has not.
    pub fn check(&mut self) -> Option<Ending> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.control.stop();
        }
        if privilege::has_lost_broker() {
            self.control
                .fail("tracing has ended early, since ptscope's broker was killed; what was recorded can be read");
        }
        let (reason, asked) = self.control.stop_request()?;
        let Some(child) = self.child else { return Some(Ending::Detached) };
        if self.terminated.is_none() && (reason == Reason::Done || asked.elapsed() >= SIGNAL_GRACE) {
            // It cannot be gone: we have yet to reap it.
            let attempt = kill(nix::unistd::Pid::from_raw(child.0 as i32), Signal::SIGTERM).map_err(Into::into);
            let _ = privilege::ask_if_denied(attempt, || Ok(Request::TerminateCommand), |_| Ok(()));
            self.terminated = Some(Instant::now());
        }
        (self.terminated?.elapsed() >= TERM_GRACE).then_some(Ending::LeftRunning(child))
    }
}
