//! The side-band events of each CPU, which wake the drain.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::capture::sys::PerfEvent;
use crate::units::Cpu;

/// The side-band events of one CPU. They share its rings, so polling one of them waits for both rings.
pub struct Trackers {
    pub cpu: Cpu,
    /// One for each thread, or one for the whole CPU.
    pub of_target: Vec<PerfEvent>,
    pub of_kernel: Vec<PerfEvent>,
    /// The index of the one to poll. Those before it have hung up: their threads and all descendants have exited.
    polled: usize,
}

impl Trackers {
    pub fn new(cpu: Cpu, of_target: Vec<PerfEvent>, of_kernel: Vec<PerfEvent>) -> Trackers {
        Trackers { cpu, of_target, of_kernel, polled: 0 }
    }

    pub fn to_poll(&self) -> Option<&PerfEvent> {
        self.of_target.get(self.polled)
    }
}

/// Sleeps until a ring wants draining, a tracker hangs up, one of `commands` comes, or the time is up.
pub fn wait(trackers: &mut [Trackers], commands: BorrowedFd<'_>, timeout: Duration) {
    let polled = trackers.iter().filter_map(Trackers::to_poll).map(AsFd::as_fd).chain([commands]);
    let mut fds: Vec<PollFd<'_>> = polled.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    // Being interrupted only makes the next pass come sooner.
    let _ = poll(&mut fds, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO));
    let hung_up: Vec<bool> =
        fds.iter().map(|fd| fd.revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))).collect();
    for (cpu, has_hung_up) in trackers.iter_mut().filter(|cpu| cpu.to_poll().is_some()).zip(hung_up) {
        cpu.polled += usize::from(has_hung_up);
    }
}
