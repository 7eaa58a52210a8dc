//! `ptscope record`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;

use super::arguments::{Capture, DEFAULT_RECORDING, Decoding, Target, Under};
use super::input::Input;
use super::output::{TRACING_FAILED, say, tell_caveats};
use super::stall::exit_if_stuck;
use super::trigger::{tell_hit, tell_news, tell_watched};
use super::values;
use super::view::WaitingViewer;
use crate::capture::Request;
use crate::session::{Control, Ending, Finished, Keep, Session, Streams};
use crate::stacks::Detail;
use crate::stream::FatalSignal;
use crate::trigger::{Condition, Trigger};
use crate::view::crash;
use crate::view::format::{bytes, counted, duration};
use crate::view::table::gap_line;

/// As `timeout` gives when its time is up.
const NO_HIT: u8 = 124;

/// Trace into a recording that holds its own code and that perf can read
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope record -- gzip big.txt
  sudo ptscope record -a --duration 100ms -o system.data
  sudo ptscope record --kernel -- cat /etc/passwd
  ptscope record --snapshot -- ./crashes-now-and-then
  ptscope record --when 'handle_request > 2ms' -p $(pidof server)
  ptscope record --under parse -- ./compiler big.c
  ptscope record --software --view -- ls")]
pub struct Arguments {
    /// The directory to create; a recording that is already there is kept as DIR.old, and /dev/null takes none
    #[arg(short, long, value_name = "DIR", default_value = DEFAULT_RECORDING)]
    output: PathBuf,

    /// Keep only the last stretch, and save it on SIGUSR2, at the end and on a crash; --aux-size says how much
    /// [default: 4M]
    #[arg(long, conflicts_with_all = ["when", "software"])]
    snapshot: bool,

    /// Save only the trace around a call of FUNCTION, or one that takes longer than DURATION
    #[arg(long, value_name = "FUNCTION [> DURATION]", value_parser = values::condition)]
    when: Option<Condition>,

    /// How many such calls to save, the second and later at DIR.2, DIR.3 and so on
    #[arg(long, value_name = "N", default_value = "1", requires = "when", value_parser = clap::value_parser!(u32).range(1..))]
    hits: u32,

    /// Exit with status 124 if there was no such call
    #[arg(long, requires = "when")]
    require_hit: bool,

    /// Stop before the trace and its side-band pass this size, such as 2GB; a command is ended with SIGTERM
    #[arg(long, value_name = "SIZE", value_parser = values::recording_size, conflicts_with_all = ["when", "snapshot"])]
    max_size: Option<u64>,

    /// Open the recording in a browser afterwards, as `ptscope view` does; with --when, the first hit
    #[arg(long)]
    view: bool,

    #[command(flatten)]
    under: Under,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    capture: Capture,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let Arguments { output, snapshot, when, hits, require_hit, max_size, view, under, target, capture, decoding } =
        arguments;
    let viewer = view.then(|| WaitingViewer::start(&output, &decoding)).transpose()?;
    let remote = capture.open_remote()?;
    let request = capture.request(target, under, &decoding, Streams::default(), None)?;
    let request = Request { keep: if snapshot { Keep::Snapshots } else { Keep::Everything }, max_size, ..request };
    let is_attached = request.command.is_empty();
    let runs_until_stopped = is_attached && request.duration.is_none();
    let control = Control::default();
    let announce = |session: &Session| {
        let listening = remote.map(|remote| remote.listen(&control));
        tell_start(session);
        let target = &session.setup.target;
        if snapshot {
            say(format_args!("keeping the last stretch of {target}; `kill -USR2 {}` saves it", std::process::id()));
        } else if runs_until_stopped {
            say(format_args!("recording {target}; press Ctrl-C to stop"));
        }
        listening
    };
    let _listening;
    let (finished, is_saved, is_missed) = match when {
        None => {
            let session = Session::start(request, Some(&output), None, &control)?;
            _listening = announce(&session);
            let finished = session.record()?;
            let is_saved = finished.recording.is_some();
            (finished, is_saved, false)
        }
        Some(condition) => {
            let (news, all_news) = crossbeam::channel::unbounded();
            let trigger = Trigger::start(request, &condition, &output, news, &control)?;
            _listening = announce(&trigger.session);
            let (pattern, pending) = (condition.function.clone(), all_news.clone());
            std::thread::spawn(move || all_news.iter().for_each(|news| tell_news(&pattern, news)));
            let (finished, watched) = trigger.catch(decoding.jobs_while_tracing(), hits, &tell_hit)?;
            pending.try_iter().for_each(|news| tell_news(&condition.function, news));
            tell_watched(&condition.function, condition.longer_than, &watched);
            anyhow::ensure!(!watched.has_failed, "a hit could not be saved; see above");
            (finished, watched.hits != 0, require_hit && watched.hits == 0)
        }
    };
    let status = exit_code(&finished).map(|status| if is_missed { NO_HIT } else { status });
    exit_if_stuck(&control, *status.as_ref().unwrap_or(&TRACING_FAILED), || {});
    // Only its trace shows the crash of an attached process. A snapshot is quick to decode.
    let may_have_crashed = snapshot && is_attached && !control.is_stopping();
    if let Some((path, _)) = finished.recording.as_ref().filter(|_| finished.crash.is_some() || may_have_crashed) {
        tell_crash(finished.crash, path, decoding);
    }
    tell_ending(&finished);
    tell_caveats(&finished.caveats);
    if let Some(viewer) = viewer.filter(|_| is_saved && status.is_ok()) {
        viewer.show(*status.as_ref().unwrap_or(&TRACING_FAILED))?;
    }
    status
}

/// Decodes the recording at `path`, in which a process may have crashed. It has if there is a `signal`.
fn tell_crash(signal: Option<FatalSignal>, path: &Path, decoding: Decoding) {
    let input = Input::of(path, Under { under: None }, decoding.for_reading(), Vec::new());
    let decode = |recording| (input.decode(&recording, Detail::FUNCTIONS, &mut ()).report(), recording);
    let Some((mut report, recording)) = input.open().ok().map(decode).filter(|(report, _)| report.crash.is_some())
    else {
        return signal.into_iter().for_each(|signal| say(format_args!("CRASH: {} has ended a process", signal.name())));
    };
    super::crash::add_last_calls(&mut report, &recording, input.decoding.jobs());
    report.crash.iter().for_each(|crash| say(crash::lines(crash, &report.short_names()).join("\n")));
}

pub fn tell_start(session: &Session) {
    session.notes.iter().for_each(say);
    if let Some(gap) = &session.blindness {
        say(format_args!("warning: {}\n  trace will appear when that ends; remedy: {}", gap_line(gap), gap.remedy));
    }
}

/// The command's, unless nothing could be traced.
pub fn exit_code(finished: &Finished) -> Result<u8> {
    match &finished.blindness {
        Some(gap) => bail!("nothing was traced, from start to end: {}\n  fix: {}", gap.detail, gap.remedy),
        None => Ok(finished.ending.exit_code()),
    }
}

/// Says what was recorded, and what was left behind.
pub fn tell_ending(finished: &Finished) {
    if let Ending::LeftRunning(pid) = finished.ending {
        say(format_args!("the command did not end on SIGTERM, and runs on untraced as pid {pid}"));
    }
    if let Some((path, written)) = &finished.recording {
        say(format_args!(
            "recorded {} of trace in {} to {}, with the code of {} ({})",
            bytes(written.trace_bytes),
            duration(finished.elapsed.into()),
            path.display(),
            counted(written.objects as u64, "object"),
            bytes(written.code_bytes),
        ));
        if written.trace_bytes == 0 && finished.caveats.gaps.is_empty() {
            say("the trace is empty, because nothing that was to be traced ran in that time");
        }
    }
}
