//! Decodes a recording. This is the library's entry point.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Control;
use crate::capture::raise_descriptor_limit;
use crate::flow::{Outage, Sink, Slice};
use crate::pipeline::{self, Cadence, Options, Pace};
use crate::profile::{Ledger, Listener, Notice, Profile, Report, describe};
use crate::recording::Reader;
use crate::stream::{Gap, Setup};
use crate::units::{Address, Thread};
use crate::x86::{self, Mode};

/// Why a recording cannot be opened. Its text names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Error(anyhow::Error);

/// A recording made by `ptscope record`, or a perf.data file with an Intel PT trace.
///
/// Damage further into the file is no error: it becomes a [`Gap`], and the rest is decoded.
///
/// ```no_run
/// let report = ptscope::Recording::open("ptscope.data")?.profile(std::num::NonZeroUsize::MIN);
/// for function in report.functions.iter().take(10) {
///     println!("{:>12} {}", function.instructions, function.name);
/// }
/// # Ok::<(), ptscope::Error>(())
/// ```
#[derive(Debug)]
pub struct Recording {
    pub(crate) setup: Setup,
    reader: Reader,
}

impl Recording {
    /// Opens the recording at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Recording, Error> {
        Recording::open_with_caches(path.as_ref(), &[])
    }

    pub(crate) fn open_with_caches(path: &Path, caches: &[PathBuf]) -> Result<Recording, Error> {
        // Each object that was mapped stays open.
        raise_descriptor_limit();
        let (setup, reader) = Reader::open(path, caches).map_err(Error)?;
        Ok(Recording { setup, reader })
    }

    /// Decodes all of it on `jobs` threads. The result is the same for any number.
    pub fn profile(self, jobs: NonZeroUsize) -> Report {
        self.decode(jobs).report()
    }

    /// Calls `visit` with each instruction that was executed, in order of time, until it breaks.
    /// Returns the gaps up to there.
    pub fn walk(self, visit: impl FnMut(Thread, Address) -> ControlFlow<()>) -> Vec<Gap> {
        let setup = self.setup.clone();
        let mut visitor = Visitor { setup, visit, flow: ControlFlow::Continue(()), ledger: Ledger::default() };
        self.list(&mut visitor);
        visitor.ledger.gaps()
    }

    pub(crate) fn decode(self, jobs: NonZeroUsize) -> Profile {
        pipeline::profile(&self.setup, self.reader, Options { jobs, pace: Pace::File, cadence: Cadence::Never }, drop)
    }

    /// Calls `on_interval` for each `interval` of the recording in which something ran, and for the rest.
    pub(crate) fn replay(
        self,
        jobs: NonZeroUsize,
        interval: Duration,
        control: &Control,
        mut on_interval: impl FnMut(Report),
    ) {
        let options = Options { jobs, pace: Pace::File, cadence: Cadence::Recorded(interval) };
        let records = self.reader.take_while(|_| !control.is_stopping());
        let rest = pipeline::profile(&self.setup, records, options, &mut on_interval).report();
        on_interval(rest);
    }

    pub(crate) fn list(self, listener: &mut impl Listener) {
        pipeline::list(&self.setup, self.reader, listener);
    }
}

struct Visitor<F> {
    setup: Setup,
    visit: F,
    flow: ControlFlow<()>,
    ledger: Ledger,
}

impl<F: FnMut(Thread, Address) -> ControlFlow<()>> Sink for Visitor<F> {
    const LISTS: bool = true;

    fn execute(&mut self, thread: Thread, start: Address, bytes: &[u8], mode: Mode) {
        if self.flow.is_continue() {
            self.flow = x86::addresses(start, bytes, mode).try_for_each(|address| (self.visit)(thread, address));
        }
    }

    fn lose(&mut self, outage: Outage, affected: &[Slice]) {
        describe(&outage, affected, self.setup.clock()).into_iter().for_each(|gap| self.ledger.add(gap));
    }
}

impl<F: FnMut(Thread, Address) -> ControlFlow<()>> Listener for Visitor<F> {
    fn notice(&mut self, notice: Notice) {
        if let Notice::Gap(gap) = notice {
            self.ledger.add(gap);
        }
    }

    fn wants_more(&self) -> bool {
        self.flow.is_continue()
    }
}
