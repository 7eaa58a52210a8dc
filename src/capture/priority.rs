//! Lets the drain run ahead of a crowd of busy threads, which would otherwise starve it until the rings are full.

use nix::sys::resource::{Resource, setrlimit};

/// The nice value of the highest priority.
const HIGHEST: i32 = -20;

/// Keeps the right to [`raise`] for when the privilege is gone. Without privilege it does nothing.
pub fn keep_right() {
    let limit = (20 - HIGHEST) as u64;
    let _ = setrlimit(Resource::RLIMIT_NICE, limit, limit);
}

/// Gives the calling thread the highest priority, if it may have that.
pub fn raise() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), HIGHEST);
}
