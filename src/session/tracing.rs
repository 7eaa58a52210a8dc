//! A capture, with its recording and its live decoding if they are wanted.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::check::{blindness, explain, require_kernel_code};
use super::snapshot_sideband::SnapshotSideband;
use super::trigger::{OnHit, Trigger};
use super::{Archivist, Condition, Control, Ending, IfBlind, Request, User, Watched, Watching, listen_to_signals};
use crate::capture::{Capture, Running};
use crate::host::Host;
use crate::pipeline::{self, Cadence, Options, Pace, Workers};
use crate::profile::{Ledger, Matcher, Observer, Selection, Totals};
use crate::recording::{Destination, Writer, Written};
use crate::stream::{Aux, Cause, Gap, Record, Setup, Sideband, SidebandKind};

/// How much of the stream a trigger holds. It has to cover the slow call and the decoders' backlog.
const TRIGGER_HISTORY: usize = 192 << 20;

/// How a session went.
#[derive(Debug)]
pub struct Finished {
    pub ending: Ending,
    pub elapsed: Duration,
    pub recording: Option<(PathBuf, Written)>,
    /// Those that show without decoding.
    pub gaps: Vec<Gap>,
    pub totals: Totals,
    /// Why nothing at all was traced, if the trace unit was blind throughout.
    pub blindness: Option<Gap>,
}

/// Tracing is under way.
pub struct Session {
    pub setup: Setup,
    /// Why the trace unit was blind at the start, if it was.
    pub blindness: Option<Gap>,
    running: Running,
    has_command: bool,
    started: Instant,
    sinks: Sinks,
}

/// What sees every record before a decoder can skip any.
struct Sinks {
    control: Control,
    recording: Option<(PathBuf, Writer)>,
    snapshot_sideband: Option<SnapshotSideband>,
    failure: Option<anyhow::Error>,
    ledger: Ledger,
    totals: Totals,
    /// Whether anything but padding has come.
    has_trace: bool,
}

impl Session {
    /// Must be called before the process has a second thread.
    pub fn start(request: Request, output: Option<&Path>, control: &Control) -> Result<Session> {
        let blindness = (!request.software && request.if_blind != IfBlind::Ignore).then(blindness).flatten();
        if let Some(gap) = blindness.as_ref().filter(|_| request.if_blind == IfBlind::Fail) {
            bail!("nothing would be traced: {}\n  fix: {}", gap.detail, gap.remedy);
        }
        if request.kernel && Host::this_machine().pmu().is_some() {
            require_kernel_code().map_err(|cause| anyhow!("cannot trace: {cause}"))?;
        }
        let (demand, has_command) = (request.demand(), !request.command.is_empty());
        let capture = Capture::open(request).map_err(|error| explain(error, &demand))?;
        listen_to_signals(control)?;
        let (setup, owner) = (capture.setup.clone(), User::invoking());
        let create = |path: &Path| {
            let destination = Destination::prepare(path)?;
            let writer = Writer::create(&destination, &setup).map_err(|error| write_failure(path, &error))?;
            Ok((destination, writer))
        };
        let (destination, writer) = User::act(owner.as_ref(), || output.map(create).transpose())?.unzip();
        let recording = output.map(Path::to_owned).zip(writer);

        let (running, started) = (capture.start(control.clone()), Instant::now());
        let destination = destination.map(|destination| (destination, running.is_ok()));
        let committed = User::act(owner.as_ref(), || match destination {
            Some((destination, true)) => destination.commit(),
            _ => Ok(()),
        });
        let mut sinks = Sinks {
            control: control.clone(),
            recording,
            snapshot_sideband: setup.is_snapshot.then(SnapshotSideband::default),
            failure: None,
            ledger: Ledger::default(),
            totals: Totals::default(),
            has_trace: false,
        };
        committed.unwrap_or_else(|error| sinks.fail(error));
        Ok(Session { setup, blindness, running: running?, has_command, started, sinks })
    }

    /// Records without decoding, until the capture ends.
    pub fn record(mut self) -> Result<Finished> {
        self.running.records().for_each(|record| self.sinks.take(&record));
        self.finish()
    }

    /// Decodes until the capture ends. The last interval that `observer` gets is the final, partial one.
    pub fn watch(mut self, watching: Watching<'_>, observer: &mut dyn Observer) -> Result<Finished> {
        let Watching { jobs, interval, ref selection, follows_calls, mut archivist } = watching;
        let options = Options {
            workers: Workers { jobs, pace: Pace::Live },
            cadence: Cadence::Wall(interval),
            selection,
            follows_calls,
        };
        let records = self.running.records().inspect(|record| {
            self.sinks.take(record);
            archivist.iter_mut().for_each(|archivist| archivist.take(record));
        });
        let rest = pipeline::profile(&self.setup, records, options, observer).report();
        observer.interval(rest, None);
        self.finish()
    }

    /// Fails if a recording could not be made at `path`.
    pub fn check_output(path: &Path) -> Result<()> {
        User::act(User::invoking().as_ref(), || Destination::prepare(path).map(drop))
    }

    /// Decodes until `hits` calls have met `condition`, and saves the trace around each.
    pub fn catch(
        self,
        jobs: NonZeroUsize,
        condition: Condition,
        hits: u32,
        output: &Path,
        on_hit: &OnHit,
    ) -> Result<(Finished, Watched)> {
        let (control, has_command) = (self.sinks.control.clone(), self.has_command);
        let Some(clock) = self.setup.clock() else {
            control.stop();
            self.record()?;
            bail!("--when needs the time of each call, and this trace has none; see the clock in `ptscope check`");
        };
        let (mut archivist, archive) = Archivist::new(&self.setup, TRIGGER_HISTORY);
        std::thread::scope(|scope| {
            let (matcher, longer_than, watched) =
                (Matcher::new(condition.function), condition.longer_than, Watched::default());
            let mut trigger = Trigger {
                scope,
                matcher,
                longer_than,
                wanted: hits,
                output,
                on_hit,
                clock,
                archive,
                control,
                has_command,
                watched,
                savers: Vec::new(),
            };
            let (interval, selection, follows_calls) =
                (Duration::from_secs(1), Selection::default(), &AtomicBool::new(true));
            let finished = self.watch(
                Watching { jobs, interval, selection, follows_calls, archivist: Some(&mut archivist) },
                &mut trigger,
            );
            archivist.serve();
            let has_failed = trigger.savers.into_iter().any(|saver| !saver.join().unwrap_or_default());
            // The trigger itself stops tracing after its last hit.
            let mut finished = finished?;
            finished.gaps.retain(|gap| gap.cause != Cause::Stopped);
            Ok((finished, Watched { has_failed, ..trigger.watched }))
        })
    }

    fn finish(mut self) -> Result<Finished> {
        let (ending, elapsed) = (self.running.finish()?, self.started.elapsed());
        let paused =
            || self.sinks.ledger.gaps().into_iter().filter(|gap| gap.cause.is_pause()).min_by_key(|gap| gap.cause);
        let mut blindness = paused().filter(|gap| !self.sinks.has_trace && gap.cause != Cause::Stopped);
        // Only KVM has the kernel flag the pause, and only when the target runs.
        if !self.sinks.has_trace && blindness.is_none() && self.blindness.is_some() {
            blindness = super::check::blindness();
            blindness.iter().for_each(|gap| self.sinks.take(&Record::Gap(gap.clone())));
        }
        let finish = |(path, writer): (PathBuf, Writer)| match writer.finish() {
            Ok(written) => Ok((path, written)),
            Err(error) => Err(write_failure(&path, &error)),
        };
        let recording = self.sinks.recording.map(finish).transpose()?;
        let (gaps, totals) = (self.sinks.ledger.gaps(), self.sinks.totals);
        self.sinks.failure.map_or(Ok(Finished { ending, elapsed, recording, gaps, totals, blindness }), Err)
    }
}

impl Sinks {
    fn take(&mut self, record: &Record) {
        if let Some((path, writer)) = &mut self.recording
            && let Err(error) = write(writer, self.snapshot_sideband.as_mut(), record)
        {
            let error = write_failure(path, &error);
            self.fail(error);
        }
        match record {
            Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), cpu, time, .. }) if aux.has(Aux::TRUNCATED) => {
                self.ledger.add(Gap::buffer_full().on(*cpu).during(Some(*time), None));
            }
            Record::Trace(chunk) => self.has_trace = self.has_trace || chunk.bytes.iter().any(|&byte| byte != 0),
            Record::TargetTime(span) => self.totals.add_target_time(*span),
            Record::Gap(gap) => self.ledger.add(gap.clone()),
            _ => {}
        }
    }

    /// Tracing on with nowhere to put the trace would lose it in silence.
    fn fail(&mut self, error: anyhow::Error) {
        (self.recording, self.failure) = (None, Some(error));
        self.control.stop();
    }
}

fn write(
    writer: &mut Writer,
    snapshot_sideband: Option<&mut SnapshotSideband>,
    record: &Record,
) -> std::io::Result<()> {
    let Some(snapshot_sideband) = snapshot_sideband else { return writer.write(record) };
    let due = snapshot_sideband.pass(record);
    due.iter().try_for_each(|record| writer.write(record))?;
    // Each snapshot can be read at once.
    if matches!(due.last(), Some(Record::Round)) { writer.seal() } else { Ok(()) }
}

pub(super) fn write_failure(path: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write the recording {}: {error}; what was written so far can be read. Free some space, or choose another place with -o DIR",
        path.display()
    )
}
