//! A socket between two of our processes, which carries messages with descriptors.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sys;
use crate::units::Pid;

/// Room for two paths of `PATH_MAX`, at four characters of JSON for each byte.
const MAX_MESSAGE: usize = 36 << 10;
const MAX_DESCRIPTORS: usize = 2;

#[derive(Debug)]
pub struct Link(OwnedFd);

/// What a request has yielded.
#[derive(Debug, Default)]
pub struct Reply {
    pub number: u64,
    pub files: Vec<OwnedFd>,
}

impl Reply {
    pub fn number(number: u64) -> Reply {
        Reply { number, files: Vec::new() }
    }

    pub fn file(file: impl Into<OwnedFd>) -> Reply {
        Reply { number: 0, files: vec![file.into()] }
    }

    /// The last of its descriptors.
    pub fn into_file(mut self) -> io::Result<File> {
        Ok(self.files.pop().ok_or(Errno::EBADF)?.into())
    }

    pub fn into_link(self) -> io::Result<Link> {
        Ok(Link(self.into_file()?.into()))
    }
}

impl From<Link> for OwnedFd {
    fn from(link: Link) -> OwnedFd {
        link.0
    }
}

impl Link {
    pub(super) fn pair() -> io::Result<(Link, Link)> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Link(ours), Link(theirs)))
    }

    /// Forks a process that runs `work` with the other end. It has no further descriptors but those in `kept`.
    ///
    /// The caller must have only one thread.
    pub fn to_new_process(kept: &[RawFd], work: impl FnOnce(Link)) -> io::Result<(Pid, Link)> {
        let (ours, theirs) = Link::pair()?;
        let kept = [kept, &[theirs.0.as_raw_fd()]].concat();
        Ok((sys::fork(&kept, move || work(theirs))?, ours))
    }

    /// Fails with ECONNRESET if the other end is closed, as `receive` does.
    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if bytes.len() > MAX_MESSAGE || !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(Errno::ENAMETOOLONG.into());
        }
        match retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
        }) {
            // A broken pipe would pass for a reader of our output that has had enough.
            Err(rustix::io::Errno::PIPE) => Err(Errno::ECONNRESET.into()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                files.extend(descriptors);
            }
        }
        if received.bytes == 0 {
            return Err(Errno::ECONNRESET.into());
        }
        // The kernel drops the descriptors for which our table has no room.
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::EMFILE.into());
        }
        Ok((serde_json::from_slice(&bytes[..received.bytes])?, files))
    }

    /// An error travels as its errno.
    pub fn send_reply(&self, outcome: io::Result<Reply>) -> io::Result<()> {
        let (message, files) = match outcome {
            Ok(Reply { number, files }) => (Ok(number), files),
            Err(error) => (Err(error.raw_os_error().unwrap_or(libc::EINVAL)), Vec::new()),
        };
        self.send(&message, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    }

    pub fn receive_reply(&self) -> io::Result<Reply> {
        let (message, files): (Result<u64, i32>, _) = self.receive()?;
        Ok(Reply { number: message.map_err(io::Error::from_raw_os_error)?, files })
    }

    /// Returns once the other end has closed or has sent anything.
    pub(super) fn wait(&self) {
        let _ = self.receive::<()>();
    }

    pub(super) fn has_message_within(&self, time: Duration) -> bool {
        self.poll(PollFlags::POLLIN, time)
    }

    pub(super) fn is_closed_within(&self, time: Duration) -> bool {
        self.poll(PollFlags::empty(), time)
    }

    /// Tells the other end that we are done. Returns whether it has closed within `time`.
    pub fn close_and_wait(&self, time: Duration) -> bool {
        let _ = rustix::net::shutdown(&self.0, Shutdown::Write);
        self.is_closed_within(time)
    }

    fn poll(&self, events: PollFlags, time: Duration) -> bool {
        let start = Instant::now();
        loop {
            let left = PollTimeout::try_from(time.saturating_sub(start.elapsed())).unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.0.as_fd(), events)], left) {
                Err(Errno::EINTR) => {}
                outcome => return outcome == Ok(1),
            }
        }
    }
}
