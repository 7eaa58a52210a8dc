//! Starts a command, and holds it before its exec until tracing is ready.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::personality::{self, Persona};
use nix::unistd::{ForkResult, Gid, Uid, fork, setgid, setgroups, setuid};

use crate::privilege::User;
use crate::stream::printable;
use crate::units::Pid;

/// What replaces the command's standard streams. It shares ours where there is `None`.
#[derive(Debug, Default)]
pub struct Streams {
    pub input: Option<OwnedFd>,
    pub output: Option<OwnedFd>,
    pub error: Option<OwnedFd>,
}

/// The command could not be executed.
#[derive(Debug, thiserror::Error)]
#[error("cannot run `{program}`: {cause}; {}", if self.is_missing() { "check its name and PATH" } else { "check that it is a program that you may execute" })]
pub struct CannotRun {
    program: String,
    cause: io::Error,
}

impl CannotRun {
    fn is_missing(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }

    /// As a shell would give it.
    pub fn exit_code(&self) -> u8 {
        if self.is_missing() { 127 } else { 126 }
    }
}

/// A forked process that waits to exec the command. If this is dropped before `release`, it exits instead.
#[derive(Debug)]
pub struct Child {
    pid: Pid,
    program: String,
    go: PipeWriter,
    /// Closes at the exec, or carries its errno.
    failure: PipeReader,
}

impl Child {
    /// Must be called before the process has a second thread.
    pub fn hold(arguments: &[OsString], user: Option<&User>, streams: Streams) -> Result<Child> {
        let (program, rest) = arguments.split_first().context("there is no command to run")?;
        let mut command = Command::new(program);
        command.args(rest);
        if let Some(user) = user {
            command.envs(user.environment.clone());
        }
        if let Some(fd) = streams.input {
            command.stdin(fd);
        }
        if let Some(fd) = streams.output {
            command.stdout(fd);
        }
        if let Some(fd) = streams.error {
            command.stderr(fd);
        }

        let (wait, go) = io::pipe()?;
        let (failure, report) = io::pipe()?;
        // SAFETY: the process has one thread, so no lock is held that the child could wait for.
        match unsafe { fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => Ok(Child {
                pid: Pid(child.as_raw() as u32),
                program: printable(program.as_encoded_bytes()),
                go,
                failure,
            }),
            ForkResult::Child => {
                drop(go);
                drop(failure);
                let error = become_command(command, user, wait);
                let _ = (&report).write_all(&error.raw_os_error().unwrap_or(libc::EINVAL).to_le_bytes());
                // SAFETY: it only ends the process, without running the parent's exit handlers.
                unsafe { libc::_exit(127) }
            }
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Lets the command run, and returns once it does.
    pub fn release(mut self) -> Result<()> {
        // A child that has been killed closes both pipes, and is reaped like any other.
        let _ = self.go.write_all(&[0]);
        let mut errno = [0; 4];
        match self.failure.read_exact(&mut errno) {
            Ok(()) => {
                Err(CannotRun { program: self.program, cause: io::Error::from_raw_os_error(i32::from_le_bytes(errno)) }
                    .into())
            }
            Err(_) => Ok(()),
        }
    }
}

/// Turns address randomisation off for every program that is started from now on.
pub fn stop_randomising() -> Result<()> {
    let set = personality::get().and_then(|persona| personality::set(persona | Persona::ADDR_NO_RANDOMIZE));
    set.map(drop).context("--no-aslr needs personality(2), which a container's seccomp profile may forbid")
}

/// Returns only if it fails. Every descriptor of ours closes at the exec.
fn become_command(mut command: Command, user: Option<&User>, mut wait: PipeReader) -> io::Error {
    let released = wait.read_exact(&mut [0]).and_then(|()| {
        // Unlike the worker, the command may regain privilege as any of the user's programs may, by a setuid one.
        let Some(User { rights, .. }) = user else { return Ok(()) };
        setgroups(&rights.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        Ok(setgid(Gid::from_raw(rights.gid)).and_then(|()| setuid(Uid::from_raw(rights.uid)))?)
    });
    released.err().unwrap_or_else(|| command.exec())
}
