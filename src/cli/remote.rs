//! `--control`: takes perf's commands from a FIFO or a descriptor, and acknowledges each once it has taken effect.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use super::output::say;
use crate::privilege::sys::path_of;
use crate::session::{Command, Control, duplicate_descriptor};
use crate::stream::printable;

const WORDS: [(&str, Option<Command>); 5] = [
    ("enable", Some(Command::Enable)),
    ("disable", Some(Command::Disable)),
    ("snapshot", Some(Command::Snapshot)),
    ("ping", Some(Command::Ping)),
    ("stop", None),
];
/// Whatever is longer is no command.
const MAX_LENGTH: usize = 64;

#[derive(Clone, Debug)]
enum Place {
    Fifo(PathBuf),
    Descriptor(i32),
}

/// Where commands come from, and where they are acknowledged, if anywhere.
#[derive(Clone, Debug)]
pub struct Places(Place, Option<Place>);

pub fn places(text: &str) -> Result<Places, &'static str> {
    let parse = || {
        let (kind, names) = text.split_once(':')?;
        let place = |name: &str| match kind {
            "fifo" if !name.is_empty() => Some(Place::Fifo(name.into())),
            "fd" => name.parse().ok().map(Place::Descriptor),
            _ => None,
        };
        match names.split_once(',') {
            Some((commands, acks)) => Some(Places(place(commands)?, Some(place(acks)?))),
            None => Some(Places(place(names)?, None)),
        }
    };
    parse().ok_or("expected fifo:CTL[,ACK] or fd:CTL[,ACK]")
}

impl Place {
    fn open(&self) -> Result<File> {
        match self {
            Place::Descriptor(fd) => duplicate_descriptor(*fd)
                .map(File::from)
                .with_context(|| format!("--control names descriptor {fd}; open that before ptscope starts")),
            Place::Fifo(path) => {
                // Root opens it, so the file that is checked must be the very one that is opened.
                let found = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok();
                let fifo = found.filter(|found| found.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()));
                let fifo = fifo.with_context(|| {
                    format!("--control names {}, which is no FIFO; make one with mkfifo", path.display())
                })?;
                // With both ends open, it neither waits for the other side nor ends when that goes.
                File::options()
                    .read(true)
                    .write(true)
                    .open(path_of(&fifo))
                    .with_context(|| format!("cannot open {}", path.display()))
            }
        }
    }
}

pub struct Remote {
    commands: File,
    acks: Arc<Acks>,
}

struct Acks {
    file: Option<File>,
    owes_stop: AtomicBool,
}

/// Dropping it acknowledges a `stop`, so that should wait until the recording is complete.
pub struct Listening(Arc<Acks>);

impl Remote {
    /// Must come before we open anything else, which could take the number of a descriptor that is not open.
    pub fn open(Places(commands, acks): &Places) -> Result<Remote> {
        let acks = Acks { file: acks.as_ref().map(Place::open).transpose()?, owes_stop: false.into() };
        Ok(Remote { commands: commands.open()?, acks: acks.into() })
    }

    pub fn listen(self, control: &Control) -> Listening {
        let (listening, control) = (Listening(Arc::clone(&self.acks)), control.clone());
        std::thread::spawn(move || self.run(&control));
        listening
    }

    fn run(mut self, control: &Control) {
        let mut pending = Vec::new();
        let mut buffer = [0; MAX_LENGTH];
        loop {
            let length = match self.commands.read(&mut buffer) {
                Ok(0) => return,
                Ok(length) => length,
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    let fd = std::os::fd::AsFd::as_fd(&self.commands);
                    let _ =
                        nix::poll::poll(&mut [nix::poll::PollFd::new(fd, nix::poll::PollFlags::POLLIN)], None::<u8>);
                    continue;
                }
                Err(error) => return say(format_args!("warning: cannot read the commands of --control: {error}")),
            };
            for &byte in &buffer[..length] {
                match byte {
                    b'\n' | 0 => self.obey(std::mem::take(&mut pending).trim_ascii(), control),
                    _ if pending.len() < MAX_LENGTH => pending.push(byte),
                    _ => {}
                }
            }
            // As for perf, a command needs no end if nothing follows it.
            if WORDS.iter().any(|(word, _)| word.as_bytes() == pending) {
                self.obey(&std::mem::take(&mut pending), control);
            }
        }
    }

    fn obey(&self, text: &[u8], control: &Control) {
        let refusal = match WORDS.iter().find(|(word, _)| word.as_bytes() == text) {
            _ if text.is_empty() => return,
            None => "is none of enable, disable, snapshot, stop and ping",
            Some((_, None)) => {
                self.acks.owes_stop.store(true, Ordering::SeqCst);
                return control.stop();
            }
            Some(&(_, Some(command))) if control.ask(command) => return self.acks.write(b"ack\n\0"),
            Some((_, Some(Command::Snapshot))) if !control.is_stopping() => "needs `record --snapshot`",
            Some(_) => "has not taken effect, since tracing has ended or the kernel refused",
        };
        say(format_args!("warning: the command `{}` of --control {refusal}", printable(text)));
        self.acks.write(b"nak\n\0");
    }
}

impl Acks {
    /// perf's acknowledgement ends with a zero byte, and programs read as many bytes as that has.
    fn write(&self, answer: &[u8]) {
        if let Some(Err(error)) = self.file.as_ref().map(|mut file| file.write_all(answer)) {
            say(format_args!("warning: cannot acknowledge a command of --control: {error}"));
        }
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        if self.0.owes_stop.load(Ordering::SeqCst) {
            self.0.write(b"ack\n\0");
        }
    }
}
