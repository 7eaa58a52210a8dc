//! Has a launched command held until its libraries are mapped, since a breakpoint needs an address.

use std::time::Duration;

use crate::privilege::{Link, Request, ask};
use crate::units::Pid;

/// How long the command's release is waited for.
const PATIENCE: Duration = Duration::from_secs(10);

/// A command that is traced with ptrace until this is dropped. Without a broker a thread of ours does that, so nothing
/// else may wait for the command meanwhile.
pub struct Held(Link);

impl Held {
    /// `None` if that is forbidden, or if the command's program `is_set_id` and would lose its privilege by it.
    pub fn seize(is_set_id: bool) -> Option<Held> {
        let holder = (!is_set_id).then(|| ask(&Request::HoldCommand, None))?.ok()?.into_link().ok()?;
        holder.receive_reply().ok().map(|_| Held(holder))
    }

    /// Lets it run until the program and its libraries are mapped, and none has run. False if it ends before that.
    pub fn run_until_mapped(&self) -> bool {
        self.0.receive_reply().is_ok_and(|reply| reply.number != 0)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.close_and_wait(PATIENCE);
    }
}

/// The launched command, which has yet to exec.
#[derive(Clone, Copy, Debug)]
pub struct Launched {
    pub pid: Pid,
    /// Whether its program is setuid or setgid.
    pub is_set_id: bool,
}
