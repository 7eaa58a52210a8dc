//! The threads that the work passes through, and the queues between them, which are measured in bytes.

mod backlog;
pub mod queue;

use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};
use std::time::Duration;

pub use backlog::{Backlog, Charge};
use nix::time::{ClockId, clock_gettime};

/// Runs `work` on this thread, in a span of the log, and logs the CPU time that it took.
pub fn run<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let _span = tracing::info_span!("stage", name = %name).entered();
    let spent = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from);
    let before = spent();
    let result = work();
    tracing::debug!("stage {name} took {:.6} s", (spent() - before).as_secs_f64());
    result
}

/// Runs `work` as a stage on the new thread `pt-NAME`.
pub fn spawn<T: Send + 'static>(name: &'static str, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    builder(name).spawn(move || run(name, work)).expect("a few threads can be started")
}

/// As [`spawn`], for work that borrows.
pub fn spawn_in<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    builder(name).spawn_scoped(scope, move || run(name, work)).expect("a few threads can be started")
}

fn builder(name: &str) -> Builder {
    Builder::new().name(format!("pt-{name}"))
}

/// What a thread that has been joined returned. If it panicked, so does the caller.
pub fn outcome<T>(joined: std::thread::Result<T>) -> T {
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
