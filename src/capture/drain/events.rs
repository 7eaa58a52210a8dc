//! Turns one CPU's PT events on and off, and keeps track of what the kernel refused.
//!
//! No errno is harmless here. These ioctls succeed even for a thread that has exited. They fail only if a security
//! module or a seccomp filter forbids them (EACCES, EPERM), or if the driver has gone (ENODEV).

use nix::errno::Errno;

use crate::capture::sys::PerfEvent;
use crate::units::Tid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Enable,
    /// Enables an event that a full ring may have disabled.
    Reenable,
    Disable,
    Flush,
}

/// The ioctls of a PT event. Tests put in one that fails.
pub trait Ioctls {
    fn request(&self, request: Request) -> nix::Result<()>;
}

impl Ioctls for PerfEvent {
    fn request(&self, request: Request) -> nix::Result<()> {
        match request {
            Request::Enable => self.enable(),
            Request::Reenable => self.enable_again(),
            Request::Disable => self.disable(),
            Request::Flush => self.flush(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub request: Request,
    pub errno: Errno,
}

struct TraceEvent<E> {
    /// `None` if the event covers the whole CPU.
    thread: Option<Tid>,
    ioctls: E,
    /// Whether we or a full ring have disabled it, and no enable has succeeded since.
    is_off: bool,
    /// The last enable or disable, if it failed. It is tried again in every pass.
    failed: Option<Failure>,
}

/// The PT events of one CPU: one for each traced thread, or one for the whole CPU.
pub struct TraceEvents<E> {
    events: Vec<TraceEvent<E>>,
    /// The failures since they were last taken.
    pub failures: Vec<Failure>,
}

impl<E: Ioctls> TraceEvents<E> {
    /// The events are on, or will go on at the exec.
    pub fn new(events: Vec<(Option<Tid>, E)>) -> TraceEvents<E> {
        let events =
            events.into_iter().map(|(thread, ioctls)| TraceEvent { thread, ioctls, is_off: false, failed: None });
        TraceEvents { events: events.collect(), failures: Vec::new() }
    }

    pub fn count(&self) -> usize {
        self.events.len()
    }

    /// Enables or disables every event.
    pub fn switch(&mut self, request: Request) {
        for event in &mut self.events {
            event.switch(request);
            self.failures.extend(event.failed);
        }
    }

    /// Repeats each enable or disable that failed.
    pub fn retry(&mut self) {
        for event in &mut self.events {
            if let Some(failed) = event.failed {
                event.switch(failed.request);
                self.failures.extend(event.failed);
            }
        }
    }

    /// Of several threads' events, only that of the `running` one has unpublished trace.
    pub fn flush(&mut self, running: Option<Tid>) {
        let is_only_one = self.events.len() == 1;
        if let Some(event) = self.events.iter().find(|event| is_only_one || event.thread == running)
            && let Err(errno) = event.ioctls.request(Request::Flush)
        {
            self.failures.push(Failure { request: Request::Flush, errno });
        }
    }

    /// The ring filled. The kernel does not say which events it disabled, so all count as off.
    pub fn note_full_ring(&mut self) {
        for event in &mut self.events {
            event.is_off = true;
        }
    }

    pub fn is_any_off(&self) -> bool {
        self.events.iter().any(|event| event.is_off)
    }

    /// Why trace is being lost, if an event is off and cannot be enabled. Names the thread if there is only one such.
    pub fn stuck_off(&self) -> Option<(Errno, Option<Tid>)> {
        let mut stuck = self.events.iter().filter(|event| event.is_off).filter_map(|event| {
            let failed = event.failed.filter(|failed| failed.request != Request::Disable)?;
            Some((failed.errno, event.thread))
        });
        let (errno, thread) = stuck.next()?;
        Some((errno, thread.filter(|_| stuck.next().is_none())))
    }

    /// Why the ring is still being written, if an event is on and cannot be disabled.
    pub fn stuck_on(&self) -> Option<Errno> {
        let mut failures = self.events.iter().filter(|event| !event.is_off).filter_map(|event| event.failed);
        failures.find(|failed| failed.request == Request::Disable).map(|failed| failed.errno)
    }
}

impl<E: Ioctls> TraceEvent<E> {
    fn switch(&mut self, request: Request) {
        self.failed = self.ioctls.request(request).err().map(|errno| Failure { request, errno });
        if self.failed.is_none() {
            self.is_off = request == Request::Disable;
        }
    }
}
