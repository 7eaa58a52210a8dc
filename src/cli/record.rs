//! `ptscope record`

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;

use super::arguments::{Capture, DEFAULT_RECORDING, Decoding, Target};
use super::{say, tell_caveats};
use crate::session::{Control, Ending, Finished, Session, Streams};
use crate::view::format::{bytes, counted, duration};
use crate::view::table::gap_line;

/// Trace into a recording that holds its own code and that perf can read
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope record -- gzip big.txt
  sudo ptscope record -a --duration 100ms -o system.data
  ptscope record --software -- ls")]
pub struct Arguments {
    /// The directory to create; a recording that is already there is kept as DIR.old
    #[arg(short, long, value_name = "DIR", default_value = DEFAULT_RECORDING)]
    output: PathBuf,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    capture: Capture,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let request = arguments.capture.request(arguments.target, Streams::default(), None)?;
    let runs_until_stopped = request.command.is_empty() && request.duration.is_none();
    let session = Session::start(request, Some(&arguments.output), &Control::default())?;
    tell_start(&session);
    if runs_until_stopped {
        say(format_args!("recording {}; press Ctrl-C to stop", session.setup.target));
    }
    let source = session.setup.source;
    let finished = session.record()?;
    tell_ending(&finished);
    tell_caveats(source, &finished.gaps, finished.totals.target_ns);
    exit_code(&finished)
}

pub fn tell_start(session: &Session) {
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
        if written.trace_bytes == 0 && finished.gaps.is_empty() {
            say("the trace is empty, because the target did not run in that time");
        }
    }
}
