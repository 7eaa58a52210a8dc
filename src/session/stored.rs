//! Decodes a recording. This is the library's entry point.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use super::guests::{self, GuestPath};
use super::history::History;
use crate::capture::Control;
use crate::flow::Executed;
use crate::pipeline::{self, Audience, Cadence, Listed, Listener, Names, Options, Pace, Workers};
use crate::privilege::{self, User};
use crate::profile::{IntervalObserver, Profile, Report};
use crate::recording::raw::{self, Supplied};
use crate::recording::{Places, Progress, Reader, open_input};
use crate::stacks::{Detail, Observer, Selection};
use crate::stream::{FileRecord, Gap, KernelCopy, Record, Setup, Whose};
use crate::units::{Address, Thread};
use crate::x86;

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
pub struct Recording {
    pub(crate) setup: Setup,
    pub(crate) selection: Selection,
    pub(crate) progress: Option<Arc<Progress>>,
    records: Box<dyn Iterator<Item = Record> + Send>,
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recording").field("setup", &self.setup).finish_non_exhaustive()
    }
}

/// The records of a file as it has them, and its setup.
pub fn file_records(path: &Path) -> anyhow::Result<(Setup, impl Iterator<Item = FileRecord> + use<>)> {
    Reader::open(path, Places::default()).map(|reader| (reader.setup.clone(), reader.file_records()))
}

impl Recording {
    /// Opens the recording at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Recording, Error> {
        Recording::open_with(path.as_ref(), Places::default(), Selection::default(), &[]).map_err(Error)
    }

    pub(crate) fn open_with(
        path: &Path,
        mut places: Places,
        selection: Selection,
        guests: &[GuestPath],
    ) -> anyhow::Result<Recording> {
        places.caches.extend(User::cache());
        places.debuginfod_caches = User::debuginfod_caches();
        let mut reader = Reader::open(path, places.clone())?;
        anyhow::ensure!(
            !reader.setup.is_of_guest,
            "{0} is a guest's side-band, and holds no trace; name the host's recording with -i, and give --guest {0}",
            path.display()
        );
        if selection.time.is_some() {
            reader.seek(selection.window(&reader.setup));
        }
        let progress = Some(Arc::clone(&reader.progress));
        let (setup, records) = guests::join(path, reader, guests, &places)?;
        let selection = Selection { runners: setup.vcpus.iter().map(|&(runner, _)| runner).collect(), ..selection };
        Ok(Recording { setup, selection, progress, records })
    }

    pub(crate) fn open_raw(path: &Path, setup: Setup, code: &[Supplied]) -> anyhow::Result<Recording> {
        anyhow::ensure!(
            path == "-" || privilege::metadata(path).is_ok_and(|found| !found.is_dir()),
            "{} is not a file; name a raw trace with --raw",
            path.display()
        );
        Ok(Recording::of(setup, raw::read(path, open_input(path, path)?, code)?))
    }

    pub(crate) fn of(setup: Setup, records: impl Iterator<Item = Record> + Send + 'static) -> Recording {
        Recording { setup, selection: Selection::default(), progress: None, records: Box::new(records) }
    }

    pub(crate) fn selecting(self, selection: Selection) -> Recording {
        Recording { selection, ..self }
    }

    /// They take the place of any that the recording holds for the same guests.
    pub(crate) fn add_guest_kernels(self, kernels: Vec<(Whose, Arc<KernelCopy>)>) -> Recording {
        let given: Vec<Whose> = kernels.iter().map(|&(whose, _)| whose).collect();
        let rest =
            self.records.filter(move |record| !matches!(record, Record::Kernel(whose, _) if given.contains(whose)));
        Recording {
            records: Box::new(kernels.into_iter().map(|(whose, copy)| Record::Kernel(whose, copy)).chain(rest)),
            ..self
        }
    }

    /// Decodes all of it on `jobs` threads. The result is the same for any number.
    pub fn profile(self, jobs: NonZeroUsize) -> Report {
        self.decode(jobs, Detail::FUNCTIONS, &mut ()).report()
    }

    /// Calls `visit` with each instruction that was executed, in order of time, until it breaks.
    /// Returns the gaps up to there.
    pub fn walk(self, visit: impl FnMut(Thread, Address) -> ControlFlow<()>) -> Vec<Gap> {
        self.list(&mut Visitor { visit, flow: ControlFlow::Continue(()) }).gaps
    }

    /// `observer` hears of the single calls that `detail` asks for.
    pub(crate) fn decode(self, jobs: NonZeroUsize, detail: Detail, observer: &mut dyn Observer) -> Profile {
        let options = Options {
            workers: Workers { jobs, pace: Pace::File },
            selection: &self.selection,
            detail: &RwLock::new(detail),
        };
        pipeline::profile(&self.setup, pipeline::read_ahead(self.records, |_| {}), options, Audience::Calls(observer))
    }

    /// Gives `observer` each `interval` of the recording in which something ran, and the rest.
    pub(crate) fn replay(self, watching: Watching<'_>, control: &Control, observer: &mut dyn IntervalObserver) {
        let Watching { jobs, interval, detail, history, .. } = watching;
        let options = Options { workers: Workers { jobs, pace: Pace::File }, selection: &self.selection, detail };
        let has_guests = !self.setup.vcpus.is_empty();
        let keep = move |records: &[Record]| match &history {
            // What is saved from the history is a host's recording like any other.
            Some(history) if has_guests => {
                history.push(&Vec::from_iter(records.iter().filter(|record| !record.is_of_guest()).cloned()));
            }
            Some(history) => history.push(records),
            None => {}
        };
        let records = pipeline::read_ahead(self.records, keep).take_while(|_| !control.is_stopping());
        pipeline::profile(&self.setup, records, options, Audience::Intervals(Cadence::Recorded(interval), observer));
    }

    pub(crate) fn records(self) -> impl Iterator<Item = Record> {
        self.records
    }

    pub(crate) fn list(self, listener: &mut impl Listener) -> Listed {
        pipeline::list(&self.setup, pipeline::read_ahead(self.records, |_| {}), &self.selection, listener)
    }
}

/// How to decode interval by interval.
pub struct Watching<'a> {
    pub jobs: NonZeroUsize,
    pub interval: Duration,
    pub selection: Selection,
    /// It may change on the way.
    pub detail: &'a RwLock<Detail>,
    /// It gets every record before the decoders do.
    pub history: Option<History>,
}

/// About how many bytes a replay reads ahead of the interval that is being shown.
pub fn replay_lookahead(jobs: NonZeroUsize) -> usize {
    pipeline::MAX_READ_AHEAD + Workers { jobs, pace: Pace::File }.lookahead()
}

struct Visitor<F> {
    visit: F,
    flow: ControlFlow<()>,
}

impl<F: FnMut(Thread, Address) -> ControlFlow<()>> Listener for Visitor<F> {
    fn execute(&mut self, Executed { who, address, bytes, mode, .. }: Executed<'_>, _: &mut Names) {
        if self.flow.is_continue() {
            self.flow = x86::instructions(address, bytes, mode)
                .try_for_each(|(address, _)| (self.visit)(who.thread.own(), address));
        }
    }

    fn wants_more(&self) -> bool {
        self.flow.is_continue()
    }
}
