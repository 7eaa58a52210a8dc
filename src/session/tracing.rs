//! A capture, with its recording and its live decoding if they are wanted.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::{Ending, Request, Stop, User, stop_on_signals};
use crate::capture::{Capture, Collector, Running};
use crate::pipeline::{self, Cadence, Options, Pace};
use crate::profile::{Ledger, Report};
use crate::recording::{Destination, Writer, Written};
use crate::stream::{Aux, Event, Gap, Record, Setup, Side};

/// How a session went.
#[derive(Debug)]
pub struct Finished {
    pub ending: Ending,
    pub elapsed: Duration,
    pub recording: Option<(PathBuf, Written)>,
    /// Those that show without decoding.
    pub gaps: Vec<Gap>,
}

/// Tracing is under way.
pub struct Session {
    pub setup: Setup,
    running: Running,
    started: Instant,
    sinks: Sinks,
}

/// What sees every record before a decoder can skip any.
struct Sinks {
    stop: Stop,
    recording: Option<(PathBuf, Writer)>,
    failure: Option<anyhow::Error>,
    ledger: Ledger,
}

impl Session {
    /// Must be called before the process has a second thread.
    pub fn start(request: Request, output: Option<&Path>, stop: &Stop) -> Result<Session> {
        let capture = Capture::open(request)?;
        stop_on_signals(stop)?;
        let (setup, owner) = (capture.setup.clone(), User::invoking());
        let create = |path: &Path| {
            let destination = Destination::prepare(path)?;
            let writer = Writer::create(&destination, &setup).map_err(|error| write_failure(path, &error))?;
            Ok((destination, writer))
        };
        let (destination, writer) = User::act(owner.as_ref(), || output.map(create).transpose())?.unzip();
        let recording = output.map(Path::to_owned).zip(writer);

        let (running, started) = (capture.start(stop.clone()), Instant::now());
        let destination = destination.map(|destination| (destination, running.is_ok()));
        let committed = User::act(owner.as_ref(), || match destination {
            Some((destination, true)) => destination.commit(),
            _ => Ok(()),
        });
        let mut sinks = Sinks { stop: stop.clone(), recording, failure: None, ledger: Ledger::default() };
        committed.unwrap_or_else(|error| sinks.fail(error));
        Ok(Session { setup, running: running?, started, sinks })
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

    fn finish(self) -> Result<Finished> {
        let (ending, elapsed) = (self.running.finish()?, self.started.elapsed());
        let finish = |(path, writer): (PathBuf, Writer)| match writer.finish() {
            Ok(written) => Ok((path, written)),
            Err(error) => Err(write_failure(&path, &error)),
        };
        let recording = self.sinks.recording.map(finish).transpose()?;
        self.sinks.failure.map_or(Ok(Finished { ending, elapsed, recording, gaps: self.sinks.ledger.gaps() }), Err)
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
            Record::Side(Side { event: Event::Lost { records }, cpu, time, .. }) => {
                self.ledger.add(Gap::lost_records(*records, *cpu, *time));
            }
            Record::Gap(gap) => self.ledger.add(gap.clone()),
            _ => {}
        }
    }

    /// Tracing on with nowhere to put the trace would lose it in silence.
    fn fail(&mut self, error: anyhow::Error) {
        (self.recording, self.failure) = (None, Some(error));
        self.stop.request();
    }
}

fn write_failure(path: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write the recording {}: {error}; what was written so far can be read. Free some space, or choose another place with -o DIR",
        path.display()
    )
}
