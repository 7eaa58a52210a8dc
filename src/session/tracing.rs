//! A capture, with its recording and its live decoding if they are wanted.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::check::{blindness, explain, require_kernel_code};
use super::guests::{GuestPipe, LiveGuests};
use super::kernel;
use super::reading::output_directories;
use super::recorder::{Recorder, write_failure};
use super::signals::listen_to_signals;
use super::stored::Watching;
use crate::capture::{
    Batch, Capture, Control, Ending, IfBlind, Keep, Request, Retainer, Running, Unprivileged, read_tsc,
};
use crate::host::Host;
use crate::pipeline::{self, Audience, Cadence, Feed, Handoff, Options, Pace, Workers};
use crate::profile::{IntervalObserver, Report};
use crate::recording::{Destination, StreamWriter, Writer, Written};
use crate::stage;
use crate::stream::{CommandEnd, Fact, FatalSignal, Gap, Record, Setup};
use crate::units::{Nanos, Pid};

/// As the output, this has the trace taken from the rings and dropped.
const NULL_SINK: &str = "/dev/null";

/// How much of the stream a history holds once that has side-band alone.
const SIDEBAND_HISTORY: usize = 64 << 20;

/// How a session went.
#[derive(Clone, Debug)]
pub struct Finished {
    pub ending: Ending,
    pub crash: Option<FatalSignal>,
    pub elapsed: Duration,
    pub recording: Option<(PathBuf, Written)>,
    /// Only what shows without decoding: gaps, warnings and the target's time.
    pub caveats: Report,
    /// Why nothing at all was traced, if the trace unit was blind throughout.
    pub blindness: Option<Gap>,
}

/// Tracing is under way.
pub struct Session {
    pub setup: Setup,
    /// What the user should know of how the request was understood.
    pub notes: Vec<String>,
    /// Why the trace unit was blind at the start, if it was.
    pub blindness: Option<Gap>,
    control: Control,
    has_command: bool,
    running: Running,
    started: Instant,
    recorder: Recorder,
    /// With the time before which there is no trace.
    guests: (LiveGuests, Nanos),
}

/// The events are open, and a launched command has yet to run.
pub struct Opened {
    capture: Capture,
    blindness: Option<Gap>,
    control: Control,
    has_command: bool,
    destination: Option<Destination>,
    guests: LiveGuests,
    recorder: Recorder,
}

impl Opened {
    pub fn setup(&self) -> &Setup {
        &self.capture.setup
    }

    /// Waits for the start of each guest's stream. [`Session::watch`] will then follow their programs.
    pub fn follow_guests(mut self, pipes: Vec<GuestPipe>, traced: &[Pid]) -> Result<Opened> {
        self.guests = LiveGuests::open(pipes, &mut self.capture.setup, traced, &self.control)?;
        Ok(self)
    }

    pub fn start(self, retainer: Option<Box<dyn Retainer>>) -> Result<Session> {
        let Opened { capture, blindness, control, has_command, destination, mut guests, mut recorder } = self;
        let (setup, notes) = (capture.setup.clone(), capture.notes.clone());
        let start = setup.nanos(read_tsc()).unwrap_or_default();
        let running = capture.start(control.clone(), retainer);
        let started = Instant::now();
        // The recording takes its name only if tracing has begun. Otherwise dropping it removes it.
        let commit = |destination: Destination| {
            let path = destination.path().to_owned();
            destination.commit().and_then(|()| guests.keep_in(&path))
        };
        if let Some(Err(error)) = destination.filter(|_| running.is_ok()).map(commit) {
            recorder.fail(error);
        }
        Ok(Session {
            setup,
            notes,
            blindness,
            control,
            has_command,
            running: running?,
            started,
            recorder,
            guests: (guests, start),
        })
    }
}

impl Session {
    /// Gives up root, and starts tracing. The stream is recorded at `output`.
    /// `further_output` is a path beside which further recordings may be saved.
    ///
    /// Must be called before the process has a second thread.
    pub fn start(
        request: Request,
        output: Option<&Path>,
        further_output: Option<&Path>,
        control: &Control,
    ) -> Result<Session> {
        Session::open(request, output, further_output, control)?.start(None)
    }

    /// The first half of [`Session::start`].
    pub fn open(
        request: Request,
        output: Option<&Path>,
        further_output: Option<&Path>,
        control: &Control,
    ) -> Result<Opened> {
        let outputs = output.filter(|&path| path != NULL_SINK).into_iter().chain(further_output);
        let unprivileged = Unprivileged::begin(request, output_directories(outputs))?;
        let request = &unprivileged.request;
        let guest_kernels = kernel::read_guests(&request.guest_kernels)?;
        let blindness = (!request.software && request.if_blind != IfBlind::Ignore).then(blindness).flatten();
        if let Some(gap) = blindness.as_ref().filter(|_| request.if_blind == IfBlind::Fail) {
            bail!("nothing would be traced: {}\n  fix: {}", gap.detail, gap.remedy);
        }
        let is_in_guest = request.keep == Keep::GuestSideband;
        if request.kernel && (is_in_guest || Host::this_machine().pmu().is_some()) {
            require_kernel_code().map_err(|cause| anyhow!("cannot trace: {cause}"))?;
        }
        let demand = request.demand();
        let (has_command, max_size) = (!request.command.is_empty() && !is_in_guest, request.max_size);
        let capture = Capture::open(unprivileged, guest_kernels)
            .map_err(|error| if is_in_guest { error } else { explain(error, &demand) })?;
        listen_to_signals(control)?;

        let setup = &capture.setup;
        let create = |path: &Path| {
            let destination = Destination::prepare(path)?;
            let writer = Writer::create(&destination, setup).map_err(|error| write_failure(path, &error))?;
            anyhow::Ok((destination, writer))
        };
        let directory = output.filter(|&path| path != NULL_SINK);
        let (destination, writer) = directory.map(create).transpose()?.unzip();
        let recorder = Recorder::new(setup, output.map(|path| (path.to_owned(), writer)), max_size, control.clone());
        Ok(Opened {
            capture,
            blindness,
            control: control.clone(),
            has_command,
            destination,
            guests: LiveGuests::default(),
            recorder,
        })
    }

    /// Records without decoding, until the capture ends.
    pub fn record(self) -> Result<Finished> {
        stage::run("collect", || self.collect(drop))
    }

    /// Sends a guest's side-band to `out` until the capture ends, or nobody reads it any more.
    pub fn stream(self, out: impl Write) -> Result<Finished> {
        let (control, mut writer) = (self.control.clone(), StreamWriter::new(out, &self.setup));
        let send = |batch| {
            if let (Batch::Round(round), Ok(open)) = (batch, &mut writer)
                && let Err(error) = round.iter().try_for_each(|record| open.write(record))
            {
                writer = Err(error);
                control.stop();
            }
        };
        let finished = stage::run("collect", || self.collect(send));
        match writer {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot send the side-band: {error}"),
            _ => finished,
        }
    }

    /// Decodes until the capture ends. The last interval that `observer` gets is the final, partial one.
    ///
    /// Decoding also ends when the rounds have no more trace.
    /// The recording is written and completed on the thread `pt-collect`, whatever the decoders and `observer` do.
    pub fn watch(mut self, watching: Watching<'_>, observer: &mut dyn IntervalObserver) -> Result<Finished> {
        let Watching { jobs, interval, selection, detail, history } = watching;
        let setup = self.setup.clone();
        let control = self.control.clone();
        let (handoff, records) = Handoff::new(&setup);
        let mut handoff = Some(handoff);
        // Decoding ends before a command's status is known. The signal with which we end it is no crash.
        let records =
            self.has_command.then_some(Record::Fact(Fact::Command(CommandEnd::CutShort))).into_iter().chain(records);
        let (guests, start) = std::mem::take(&mut self.guests);
        let (records, _code_of_guests) = guests.join(&setup, Box::new(records), start);
        let pass_on = move |batch| match (batch, &mut handoff, &history) {
            (Batch::Round(round), Some(handoff), _) => {
                history.iter().for_each(|history| history.push(&round));
                if !handoff.send(round) {
                    control.stop();
                }
            }
            (Batch::Round(round), None, Some(history)) => history.push_sideband(round),
            (Batch::EndOfStreaming, handoff, history) => {
                *handoff = None;
                history.iter().for_each(|history| history.shrink(SIDEBAND_HISTORY));
            }
            (Batch::Task { run, .. }, ..) => run(),
            (Batch::Round(_), None, None) => {}
        };
        std::thread::scope(|scope| {
            let collector = stage::spawn_in(scope, "collect", move || self.collect(pass_on));
            let workers = Workers { jobs, pace: Pace::Live };
            let options = Options { workers, selection: &selection, detail };
            pipeline::profile(
                &setup,
                Feed::once(records),
                options,
                Audience::Intervals(Cadence::Wall(interval), observer),
            );
            stage::outcome(collector.join())
        })
    }

    /// Adds the code to each round, records it, and passes it on to `downstream`, which must not wait.
    fn collect(mut self, mut downstream: impl FnMut(Batch)) -> Result<Finished> {
        for batch in self.running.batches() {
            match &batch {
                Batch::Round(round) => self.recorder.take_round(round),
                Batch::EndOfStreaming => self.recorder.gets_trace = false,
                Batch::Task { .. } => {}
            }
            downstream(batch);
        }
        // That ends the stream, so that decoding can finish beside the recording.
        drop(downstream);

        let ending = self.running.finish();
        let elapsed = self.started.elapsed();
        if self.has_command {
            // A command may well exit with 0 after Ctrl-C.
            let by_itself = ending.as_ref().ok().filter(|_| !self.control.was_signalled());
            let end = by_itself.map_or(CommandEnd::CutShort, |ending| ending.of_command());
            self.recorder.take(&Record::Fact(Fact::Command(end)));
        }
        let blindness = lasting_blindness(&mut self.recorder, self.blindness.is_some());
        let crash = self.recorder.crash;
        let (recording, caveats) = self.recorder.finish()?;
        // A capture that has failed still leaves a complete recording.
        Ok(Finished { ending: ending?, crash, elapsed, recording, caveats, blindness })
    }
}

/// Why there is no trace at all, if a blind trace unit is to blame. No events of ours may be open.
fn lasting_blindness(recorder: &mut Recorder, was_blind_at_start: bool) -> Option<Gap> {
    if recorder.has_trace {
        return None;
    }
    if let Some(pause) = recorder.unwanted_pause() {
        return Some(pause);
    }
    // Only KVM has the kernel flag the pause, and only when the target runs.
    let gap = was_blind_at_start.then(blindness)??;
    recorder.take(&Record::Gap(gap.clone()));
    Some(gap)
}
