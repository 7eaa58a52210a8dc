//! A recording that is opened once, and answers queries. This is the library's entry point.

use std::num::NonZeroUsize;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::{Arc, OnceLock, RwLock};
use std::time::Duration;

use super::history::History;
use super::source::StreamSource;
use crate::capture::Control;
use crate::code::{Library, Space};
use crate::flow::Executed;
use crate::pipeline::{
    self, Audience, Cadence, CallersFrom, Feed, Grain, Index, Listed, Listener, Names, Options, Pace, Work, Workers,
};
use crate::profile::{IntervalObserver, Profile, Report};
use crate::recording::{Places, Progress, Reader};
use crate::stacks::{Detail, Observer, Selection};
use crate::stream::{FileRecord, Gap, KernelCopy, Record, Setup, TraceMode, Whose};
use crate::units::{Address, Nanos, Thread, Tid, Tsc};
use crate::x86;

/// Why a recording cannot be opened. Its text names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Error(anyhow::Error);

/// A recording made by `ptscope record`, or a perf.data file with an Intel PT trace.
///
/// Damage further into the file is no error: it becomes a [`Gap`], and the rest is decoded.
///
/// [`during`](Recording::during), [`of_threads`](Recording::of_threads), [`in_spaces`](Recording::in_spaces) and
/// [`under`](Recording::under) each give a part of it, which is a `Recording` too. The first query of a part makes an
/// index, in one pass. Later ones decode only the pieces that they need.
///
/// ```no_run
/// let (recording, jobs) = (ptscope::Recording::open("ptscope.data")?, std::num::NonZeroUsize::MIN);
/// for function in recording.under("handle_request").profile(jobs).functions.iter().take(10) {
///     println!("{:>12} {}", function.instructions, function.name);
/// }
/// # Ok::<(), ptscope::Error>(())
/// ```
#[derive(Clone)]
pub struct Recording {
    pub(crate) setup: Setup,
    pub(crate) selection: Selection,
    plan: Plan,
    /// They take the place of any that the recording holds for the same guests.
    pub(crate) guest_kernels: Vec<(Whose, Arc<KernelCopy>)>,
    /// It follows the queries that use the index.
    pub(crate) work: Arc<Work>,
    shared: Arc<Shared>,
}

/// How a query gets its callers while there is no index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Plan {
    /// It is the only one, so it makes an index only if it cannot do without.
    OneQuery,
    /// More will follow, so it makes the index.
    ManyQueries,
    /// It needs none, so it reads only the trace of its own time.
    NoCallers,
}

/// What all the parts of a recording share.
struct Shared {
    source: StreamSource,
    library: Library,
    index: OnceLock<Index>,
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
        let (setup, source) = StreamSource::open(path.as_ref(), Places::default(), &[]).map_err(Error)?;
        let plan = if source.is_pipe() { Plan::ManyQueries } else { Plan::OneQuery };
        Ok(Recording { plan, ..Recording::new(setup, source) })
    }

    pub(crate) fn new(setup: Setup, source: StreamSource) -> Recording {
        let shared = Arc::new(Shared { source, library: Library::default(), index: OnceLock::new() });
        let recording = Recording {
            setup,
            selection: Selection::default(),
            plan: Plan::OneQuery,
            guest_kernels: Vec::new(),
            work: Arc::default(),
            shared,
        };
        recording.selecting(Selection::default())
    }

    pub(crate) fn of(setup: Setup, records: Vec<Record>) -> Recording {
        Recording::new(setup, StreamSource::of(move || records.clone().into_iter()))
    }

    pub(crate) fn selecting(self, selection: Selection) -> Recording {
        let runners = self.setup.vcpus.iter().map(|&(runner, _)| runner).collect();
        Recording { selection: Selection { runners, ..selection }, ..self }
    }

    fn part(&self, change: impl FnOnce(&mut Selection)) -> Recording {
        let mut part = Recording { plan: Plan::ManyQueries, ..self.clone() };
        change(&mut part.selection);
        part
    }

    /// The part in this time on perf's clock, in place of any time chosen before. It fails if the trace has no times.
    pub fn during(&self, time: Range<Nanos>) -> Result<Recording, Error> {
        match self.setup.clock() {
            Some(_) => Ok(self.part(|selection| selection.time = Some(time))),
            None => Err(Error(anyhow::anyhow!("this trace has no times on perf's clock; record with `tsc`"))),
        }
    }

    /// The part that these threads ran, in place of any chosen before. An empty list stands for all.
    pub fn of_threads(&self, tids: &[Tid]) -> Recording {
        self.part(|selection| selection.tids = tids.to_vec())
    }

    /// The part that ran in these spaces, in place of any chosen before. An empty list stands for all.
    pub fn in_spaces(&self, spaces: &[Space]) -> Recording {
        self.part(|selection| selection.spaces = spaces.to_vec())
    }

    /// The part in the calls of `function`, in place of any chosen before. That is a name, a symbol or a glob.
    pub fn under(&self, function: &str) -> Recording {
        self.part(|selection| selection.under = Some(function.into()))
    }

    /// One thread's flow in a span of time, in or out of any region, with its callers.
    /// `None` if the trace cannot be read again, or has no times.
    pub(crate) fn of_one_thread(&self, tid: Tid, spaces: &[Space], time: Range<Nanos>) -> Option<Recording> {
        let mut part =
            self.during(time).ok().filter(|_| self.can_be_read_again())?.of_threads(&[tid]).in_spaces(spaces);
        part.selection.under = None;
        part.setup.under.take_if(|_| self.setup.mode != TraceMode::Gated);
        Some(part)
    }

    /// From its first instruction until just after its last, whatever is selected. This makes the index.
    pub(crate) fn extent(&self, jobs: NonZeroUsize) -> Option<Range<Nanos>> {
        let time = self.index(jobs, Grain::COARSE).starts.time.as_ref()?;
        Some(self.setup.nanos(*time.start())?..self.setup.nanos(*time.end())? + Nanos(1))
    }

    /// Whether the records themselves are still to be had, as a replay needs them. Indexing a pipe uses those up.
    pub(crate) fn has_records(&self) -> bool {
        !self.shared.source.is_pipe() || self.shared.index.get().is_none()
    }

    /// Whether another query can follow the first. That of a pipe needs its index.
    pub(crate) fn can_be_read_again(&self) -> bool {
        !self.shared.source.is_pipe() || self.shared.index.get().is_some()
    }

    pub(crate) fn without_callers(self) -> Recording {
        Recording { plan: Plan::NoCallers, ..self }
    }

    pub(crate) fn doing(&self, work: &Arc<Work>) -> Recording {
        Recording { work: Arc::clone(work), ..self.clone() }
    }

    pub(crate) fn progress(&self) -> Option<Arc<Progress>> {
        self.shared.source.progress.clone()
    }

    /// Decodes it on `jobs` threads. The result is the same for any number.
    pub fn profile(&self, jobs: NonZeroUsize) -> Report {
        self.decode(jobs, Detail::FUNCTIONS, &mut ()).report()
    }

    /// Calls `visit` with each instruction that was executed, in order of time, until it breaks.
    /// Returns the gaps up to there.
    pub fn walk(&self, visit: impl FnMut(Thread, Address) -> ControlFlow<()>) -> Vec<Gap> {
        self.list(NonZeroUsize::MIN, &mut Visitor { visit, flow: ControlFlow::Continue(()) }).gaps
    }

    /// `observer` hears of the single calls that `detail` asks for.
    pub(crate) fn decode(&self, jobs: NonZeroUsize, detail: Detail, observer: &mut dyn Observer) -> Profile {
        self.decode_changing(jobs, &RwLock::new(detail), observer)
    }

    /// The same for an observer that changes the detail on the way.
    pub(crate) fn decode_changing(
        &self,
        jobs: NonZeroUsize,
        changing: &RwLock<Detail>,
        observer: &mut dyn Observer,
    ) -> Profile {
        let detail = changing.read().expect("nothing panics while it holds the lock").clone();
        let (grain, is_pipe) = (Grain::of(&detail), self.shared.source.is_pipe());
        let indexed = || Feed::Index(self.index(jobs, grain), &self.work);
        let find_starts = || &self.index(jobs, grain).starts;
        // Only the table of all the flow can give the callers that it finds late their due, without an index.
        let is_whole_table = !detail.has_stacks()
            && !self.selection.needs_stacks(&self.setup)
            && self.selection.is_everything()
            && self.setup.vcpus.is_empty();
        let feed = match self.plan {
            _ if self.shared.index.get().is_some() => indexed(),
            Plan::NoCallers => self.pass(CallersFrom::Selection),
            Plan::ManyQueries => indexed(),
            Plan::OneQuery if self.has_region() && (detail.instructions || is_pipe) => indexed(),
            Plan::OneQuery if is_pipe || is_whole_table => self.pass(CallersFrom::EarlierFlow),
            Plan::OneQuery => self.pass(CallersFrom::Index(&find_starts)),
        };
        let options =
            Options { workers: Workers { jobs, pace: Pace::File }, selection: &self.selection, detail: changing };
        pipeline::profile(&self.setup, feed, options, Audience::Calls(observer))
    }

    /// The listing itself runs on this thread. `jobs` is for an index that it may need.
    pub(crate) fn list(&self, jobs: NonZeroUsize, listener: &mut impl Listener) -> Listed {
        let is_indexed = self.shared.index.get().is_some() || self.plan == Plan::ManyQueries || self.has_region();
        let feed = if is_indexed {
            Feed::Index(self.index(jobs, Grain::COARSE), &self.work)
        } else {
            self.pass(CallersFrom::Selection)
        };
        pipeline::list(&self.setup, feed, &self.selection, listener)
    }

    pub(crate) fn has_region(&self) -> bool {
        !self.selection.patterns_under(&self.setup).is_empty()
    }

    /// Makes it if there is none yet.
    pub(crate) fn index(&self, jobs: NonZeroUsize, grain: Grain) -> &Index {
        self.shared.index.get_or_init(|| self.build_index(jobs, grain, &RwLock::new(Detail::FUNCTIONS), &mut ()).0)
    }

    pub(crate) fn index_if_made(&self) -> Option<&Index> {
        self.shared.index.get()
    }

    /// Makes the index, and on the way decodes all of the flow, whatever is selected. `None` if there is an index
    /// already. If `observer` has had enough before the end, there is neither a profile nor an index.
    ///
    /// With stacks, both hold only if there are no unknown callers, so `observer` must stop at the first.
    pub(crate) fn decode_and_index(
        &self,
        jobs: NonZeroUsize,
        grain: Grain,
        detail: &RwLock<Detail>,
        observer: &mut dyn Observer,
    ) -> Option<Profile> {
        if self.index_if_made().is_some() {
            return None;
        }
        let (index, profile) = self.build_index(jobs, grain, detail, observer);
        (observer.wants_more() && self.shared.index.set(index).is_ok()).then_some(profile)
    }

    fn build_index(
        &self,
        jobs: NonZeroUsize,
        grain: Grain,
        detail: &RwLock<Detail>,
        observer: &mut dyn Observer,
    ) -> (Index, Profile) {
        let Shared { source, library, .. } = &*self.shared;
        let records = Box::new(pipeline::read_ahead(self.records(None), |_| {}));
        let workers = Workers { jobs, pace: Pace::File };
        let file = source.file.clone();
        Index::build(&self.setup, (records, library.for_another_pass()), file, (workers, detail, observer), grain)
    }

    fn pass<'a>(&self, callers: CallersFrom<'a>) -> Feed<'a> {
        let is_seeking = matches!(callers, CallersFrom::Selection) && self.selection.time.is_some();
        let records = self.records(is_seeking.then(|| self.selection.window(&self.setup)));
        let library = self.shared.library.for_another_pass();
        Feed::Records { records: Box::new(pipeline::read_ahead(records, |_| {})), library, callers }
    }

    /// Gives `observer` each `interval` of the recording in which something ran, and the rest.
    pub(crate) fn replay(&self, watching: Watching<'_>, control: &Control, observer: &mut dyn IntervalObserver) {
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
        let records = pipeline::read_ahead(self.records(None), keep).take_while(|_| !control.is_stopping());
        pipeline::profile(
            &self.setup,
            Feed::once(records),
            options,
            Audience::Intervals(Cadence::Recorded(interval), observer),
        );
    }

    /// Trace that lies outside `time` may be left out.
    pub(crate) fn records(&self, time: Option<Range<Tsc>>) -> impl Iterator<Item = Record> + Send + use<> {
        let given: Vec<Whose> = self.guest_kernels.iter().map(|&(whose, _)| whose).collect();
        let is_replaced = move |record: &Record| matches!(record, Record::Kernel(whose, _) if given.contains(whose));
        let kernels = self.guest_kernels.clone().into_iter().map(|(whose, copy)| Record::Kernel(whose, copy));
        kernels.chain(self.shared.source.records(time).filter(move |record| !is_replaced(record)))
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
