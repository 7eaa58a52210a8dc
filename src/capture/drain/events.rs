//! Turns one CPU's PT events on and off, and keeps track of what the kernel refused.
//!
//! No errno is harmless here. These ioctls succeed even for a thread that has exited. They fail only if a security
//! module or a seccomp filter forbids them (EACCES, EPERM), or if the driver has gone (ENODEV).

use std::collections::BTreeSet;
use std::sync::Arc;

use nix::errno::Errno;

use crate::capture::sys::PerfEvent;
use crate::units::{Nanos, Tid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Enable,
    /// Enables an event that a full ring may have disabled.
    Reenable,
    Disable,
    /// Disables an event that is about to be enabled again.
    Halt,
    Flush,
}

/// The ioctls of a PT event. Tests put in one that fails.
pub trait Ioctls {
    fn request(&self, request: Request) -> nix::Result<()>;

    /// For how long it has been on, if the kernel says.
    fn time_on(&self) -> Option<Nanos> {
        None
    }
}

impl Ioctls for PerfEvent {
    fn request(&self, request: Request) -> nix::Result<()> {
        match request {
            Request::Enable => self.enable(),
            Request::Reenable => self.enable_again(),
            Request::Disable | Request::Halt => self.disable(),
            Request::Flush => self.flush(),
        }
    }

    fn time_on(&self) -> Option<Nanos> {
        self.time_running().ok()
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
    ioctls: Arc<E>,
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
        let events = events.into_iter().map(|(thread, ioctls)| TraceEvent {
            thread,
            ioctls: Arc::new(ioctls),
            is_off: false,
            failed: None,
        });
        TraceEvents { events: events.collect(), failures: Vec::new() }
    }

    /// Enables or disables every event.
    pub fn switch(&mut self, request: Request) {
        for event in &mut self.events {
            event.switch(request);
            self.failures.extend(event.failed);
        }
    }

    /// Disables every event, for an enable that follows at once. If that fails too, it is the one to be reported.
    pub fn halt(&mut self) {
        for event in &self.events {
            let _ = event.ioctls.request(Request::Halt);
        }
    }

    /// Enables the events that `threads` may have. A thread without one of its own has inherited any of them.
    pub fn reenable_those_of(&mut self, threads: &BTreeSet<Tid>) {
        let is_own = |event: &TraceEvent<E>| event.thread.is_some_and(|tid| threads.contains(&tid));
        let has_heirs = self.events.iter().filter(|event| is_own(event)).count() < threads.len();
        for event in self.events.iter_mut().filter(|event| has_heirs || is_own(event)) {
            event.switch(Request::Reenable);
            self.failures.extend(event.failed);
        }
    }

    pub fn follows_threads(&self) -> bool {
        self.events.first().is_some_and(|event| event.thread.is_some())
    }

    pub fn is_inherited_by(&self, thread: Tid) -> bool {
        self.follows_threads() && self.events.iter().all(|event| event.thread != Some(thread))
    }

    /// Whether the last enable or disable of any event failed.
    pub fn has_failed(&self) -> bool {
        self.events.iter().any(|event| event.failed.is_some())
    }

    /// The sum over all events.
    pub fn time_on(&self) -> Option<Nanos> {
        self.events.iter().try_fold(Nanos(0), |sum, event| Some(sum + event.ioctls.time_on()?))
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

    /// The event of `thread`, or else that of the whole CPU. One that has been inherited cannot be reached, so a thread
    /// that was born while tracing publishes only at the watermark and when it leaves the CPU.
    pub fn of(&self, thread: Option<Tid>) -> Option<Arc<E>> {
        self.events.iter().find(|event| event.thread == thread).map(|event| Arc::clone(&event.ioctls))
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
