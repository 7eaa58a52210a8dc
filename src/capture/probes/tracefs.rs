//! The uprobes and kprobes that the broker has defined for us.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::privilege::{Link, Probe, Request, ask};

/// How long the removal of the definitions is waited for.
const PATIENCE: Duration = Duration::from_secs(10);

/// Dropping it removes the definitions, whose events must be closed by then.
#[derive(Debug)]
pub struct Tracefs {
    remover: Link,
}

impl Tracefs {
    pub fn open() -> io::Result<Tracefs> {
        Ok(Tracefs { remover: ask(&Request::StartProbeRemover, None)?.into_link()? })
    }

    /// Returns the id of a new tracepoint, whose samples say which of `probes` has fired. Uprobes go into `file`.
    pub fn define(&self, probes: impl IntoIterator<Item = Probe>, file: Option<BorrowedFd<'_>>) -> io::Result<u64> {
        probes
            .into_iter()
            .zip(0..)
            .try_fold(0, |_, (probe, site)| Ok(ask(&Request::DefineProbe { probe, site }, file)?.number))
    }
}

impl Drop for Tracefs {
    fn drop(&mut self) {
        self.remover.close_and_wait(PATIENCE);
    }
}
