//! `ptscope record`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;

use super::arguments::{Capture, DEFAULT_RECORDING, Decoding, Target};
use super::names::absence_words;
use super::stall::exit_if_stuck;
use super::{TRACING_FAILED, say, tell_caveats, values};
use crate::code::{Absence, Pattern};
use crate::session::{Condition, Control, Ending, Finished, Hit, Request, Seen, Session, Streams, Watched, Written};
use crate::view::format::{bytes, call_duration, counted, duration, percent};
use crate::view::latency::{calls_and_reasons, flags};
use crate::view::table::gap_line;

/// Trace into a recording that holds its own code and that perf can read
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope record -- gzip big.txt
  sudo ptscope record -a --duration 100ms -o system.data
  sudo ptscope record --kernel -- cat /etc/passwd
  ptscope record --snapshot -- ./crashes-now-and-then
  ptscope record --when 'handle_request > 2ms' -p $(pidof server)
  ptscope record --software -- ls")]
pub struct Arguments {
    /// The directory to create; a recording that is already there is kept as DIR.old
    #[arg(short, long, value_name = "DIR", default_value = DEFAULT_RECORDING)]
    output: PathBuf,

    /// Keep only the last stretch, and save it on SIGUSR2, at the end and on a crash; --aux-size says how much [default: 4M]
    #[arg(long, conflicts_with_all = ["when", "software"])]
    snapshot: bool,

    /// Decode while tracing, and save only the trace around a call of FUNCTION, or one that takes longer than DURATION
    #[arg(long, value_name = "FUNCTION [> DURATION]", value_parser = values::condition)]
    when: Option<Condition>,

    /// How many such calls to save, the second and later at DIR.2, DIR.3 and so on
    #[arg(long, value_name = "N", default_value = "1", requires = "when", value_parser = clap::value_parser!(u32).range(1..))]
    hits: u32,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    capture: Capture,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(Arguments { output, snapshot, when, hits, target, capture, decoding }: Arguments) -> Result<u8> {
    // A trigger decodes as the trace comes, as a live view does.
    let interval = when.as_ref().map(|_| Duration::from_secs(1));
    let request = Request { snapshot, ..capture.request(target, &decoding, Streams::default(), interval)? };
    let runs_until_stopped = request.command.is_empty() && request.duration.is_none();
    if when.is_some() {
        Session::check_output(&output)?;
    }
    let control = Control::default();
    let session = Session::start(request, Some(&*output).filter(|_| when.is_none()), &control)?;
    tell_start(&session);
    if snapshot {
        say(format_args!(
            "keeping the last stretch of {}; `kill -USR2 {}` saves it",
            session.setup.target,
            std::process::id()
        ));
    } else if runs_until_stopped {
        say(format_args!("recording {}; press Ctrl-C to stop", session.setup.target));
    }
    let finished = match when {
        None => session.record()?,
        Some(condition) => {
            let pattern = condition.function.clone();
            let (finished, watched) =
                session.catch(decoding.jobs_while_tracing(), condition, hits, &output, &tell_hit)?;
            tell_watched(&pattern, &watched);
            anyhow::ensure!(!watched.has_failed, "a hit could not be saved; see above");
            finished
        }
    };
    exit_if_stuck(&control, exit_code(&finished).unwrap_or(TRACING_FAILED), || {});
    tell_ending(&finished);
    tell_caveats(&finished.caveats);
    exit_code(&finished)
}

fn tell_hit(Hit { call, is_timed, resolution }: &Hit, saved: &Result<(PathBuf, Written)>) {
    let span = match is_timed {
        true => call_duration(call.duration_ns, *resolution),
        false => format!("at least {}", duration(call.duration_ns)),
    };
    let caught = format!("caught {} taking {span} in {}", call.function, call.comm);
    match saved {
        Ok((path, written)) => {
            say(format_args!("{caught}; saved {} of trace to {}", bytes(written.trace_bytes), path.display()));
            say(format_args!("see it with: ptscope script -i {} --show calls {}", path.display(), flags(call)));
        }
        Err(error) => say(format_args!("{caught}, but {error:#}")),
    }
}

fn tell_watched(pattern: &Pattern, Watched { hits, functions, totals, resolution, objects, is_whole, .. }: &Watched) {
    const MAX_FUNCTIONS: usize = 10;
    let share = percent(totals.decoded_bytes.max(1), totals.trace_bytes);
    let examined = format!("examined {share} of {} of trace", bytes(totals.trace_bytes));
    let mut all: Vec<_> = functions.all.iter().collect();
    all.sort_by_key(|(function, seen)| (std::cmp::Reverse(seen.slowest), function.label()));
    let calls = |seen: &Seen| seen.timed + seen.untimed.total();
    match all[..] {
        [] => say(format_args!("{examined}, with 0 calls of {}", pattern.text)),
        [(function, seen)] => {
            say(format_args!("{examined}, with {} of {}", counted(calls(seen), "call"), function.label()))
        }
        _ => say(format_args!("{examined}, with calls of {}", counted(all.len() as u64, "function"))),
    }
    for (function, seen) in
        all.iter().take(MAX_FUNCTIONS).filter(|(_, seen)| all.len() > 1 || seen.untimed.total() != 0)
    {
        say(format_args!("{}: {}", function.label(), calls_and_reasons(seen.timed, seen.untimed, None)));
    }
    all.iter().take(MAX_FUNCTIONS).filter_map(|(function, _)| function.note()).for_each(say);
    if *hits != 0 {
        return;
    }
    let Some((_, worst)) = all.first() else {
        return say(format_args!(
            "nothing was saved: {}",
            absence_words(pattern, &Absence::of(pattern, objects), *is_whole)
        ));
    };
    if all.iter().any(|(_, seen)| seen.untimed.total() != 0) {
        say("nothing was saved, since no call is known to have passed the limit; one that was not timed may have");
    } else {
        say(format_args!("nothing was saved, since the slowest took {}", call_duration(worst.slowest, *resolution)));
    }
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
            say("the trace is empty, because the target did not run in that time");
        }
    }
}
