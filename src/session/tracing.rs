//! A capture, with its recording and its live decoding if they are wanted.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::check::{blindness, explain};
use super::{Control, Ending, IfBlind, Request, User, listen_to_signals};
use crate::capture::{Capture, Collector, Running};
use crate::pipeline::{self, Cadence, Options, Pace};
use crate::profile::{Ledger, Report, Totals};
use crate::recording::{Destination, Writer, Written};
use crate::stream::{Aux, Cause, Event, Gap, Record, Setup, Side};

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
    started: Instant,
    sinks: Sinks,
}

/// What sees every record before a decoder can skip any.
struct Sinks {
    control: Control,
    recording: Option<(PathBuf, Writer)>,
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
        let demand = request.demand();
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
            failure: None,
            ledger: Ledger::default(),
            totals: Totals::default(),
            has_trace: false,
        };
        committed.unwrap_or_else(|error| sinks.fail(error));
        Ok(Session { setup, blindness, running: running?, started, sinks })
    }

    /// Records without decoding, until the capture ends.
    pub fn record(mut self) -> Result<Finished> {
        self.sinks.tee(&self.running).for_each(drop);
        self.finish()
    }

    /// Decodes until the capture ends. The last call of `on_interval` has the final, partial interval.
    pub fn watch(
        mut self,
        jobs: NonZeroUsize,
        interval: Duration,
        mut on_interval: impl FnMut(Report),
    ) -> Result<Finished> {
        let options = Options { jobs, pace: Pace::Live, cadence: Cadence::Wall(interval) };
        let rest = pipeline::profile(&self.setup, self.sinks.tee(&self.running), options, &mut on_interval).report();
        on_interval(rest);
        self.finish()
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
    fn tee(&mut self, running: &Running) -> impl Iterator<Item = Record> + Send {
        let mut collector = Collector::default();
        running.records().flat_map(move |record| collector.process(record)).inspect(|record| self.take(record))
    }

    fn take(&mut self, record: &Record) {
        if let Some((path, writer)) = &mut self.recording
            && let Err(error) = writer.write(record)
        {
            let error = write_failure(path, &error);
            self.fail(error);
        }
        match record {
            Record::Side(Side { event: Event::Aux(aux), cpu, time, .. }) if aux.has(Aux::TRUNCATED) => {
                self.ledger.add(Gap::buffer_full().on(*cpu).during(Some(*time), None));
            }
            Record::Trace(chunk) => self.has_trace = self.has_trace || chunk.bytes.iter().any(|&byte| byte != 0),
            Record::Exposure(span) => self.totals.expose(*span),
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

fn write_failure(path: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write the recording {}: {error}; what was written so far can be read. Free some space, or choose another place with -o DIR",
        path.display()
    )
}
