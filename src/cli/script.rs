//! `ptscope script`

use std::io::{self, Write};
use std::num::NonZeroUsize;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::input::{Input, Spaces, clock};
use super::output::{say, stdout, tell_caveats};
use super::progress::Bar;
use super::values;
use crate::profile::Report;
use crate::session::Recording;
use crate::stacks::{Detail, Selection};
use crate::units::Nanos;
use crate::view::listing::{self, Calls, LastItems, Limits, Listed, Listing, Sieve};

/// List what was executed, in order of time
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope script --show calls --tid 4711 --time 812.5,812.6 | less -S
  ptscope script --depth 3 --min-duration 100us --space user
  ptscope script --show insns --last 50
  ptscope script --show insns --source | less -S
  ptscope script --show addresses --raw trace.pt --map a.out:0x1000:0x27:0x401000")]
pub struct Arguments {
    /// What to list [default: calls, or insns with --source]
    #[arg(long, value_name = "WHAT")]
    show: Option<Show>,

    /// Among instructions, name the source lines and the inlined functions that they come from
    #[arg(long = "source")]
    with_source: bool,

    /// List only the outermost N levels of calls
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// List only calls that take at least this long
    #[arg(long, value_name = "DURATION", value_parser = values::span)]
    min_duration: Option<Nanos>,
    /// List only the last N items
    #[arg(long, value_name = "N")]
    last: Option<NonZeroUsize>,
    #[command(flatten)]
    spaces: Spaces,
    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Show {
    /// Each call, indented, with its duration
    Calls,
    /// Each transfer of control, with its thread, CPU and time
    Branches,
    /// Each instruction, disassembled
    Insns,
    /// The address of each instruction, and nothing else
    Addresses,
    /// The address and the value of each PTWRITE, in hexadecimal
    Ptwrite,
}

fn why_nothing(selection: &Selection, min_duration: Option<Nanos>) -> String {
    let limits = [
        ("--time", selection.time.is_some()),
        ("--tid", !selection.tids.is_empty()),
        ("--space", !selection.spaces.is_empty()),
        ("--under", selection.under.is_some()),
        ("--hide or --only", selection.visibility.is_some()),
        ("--min-duration", min_duration.is_some()),
    ];
    let flags: Vec<&str> = limits.into_iter().filter(|&(_, is_given)| is_given).map(|(flag, _)| flag).collect();
    match flags.join(" and ").as_str() {
        "" => "note: the trace has nothing of this kind to list".into(),
        flags => format!("note: nothing to list passes {flags}; widen the selection"),
    }
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    arguments.input.spaces = std::mem::take(&mut arguments.spaces.space);
    let Arguments { show, with_source, depth, min_duration, last, ref input, .. } = arguments;
    let show = show.unwrap_or(if with_source { Show::Insns } else { Show::Calls });
    anyhow::ensure!(!with_source || show == Show::Insns, "--source goes with --show insns; leave one of them out");
    anyhow::ensure!(
        show == Show::Calls || (depth.is_none() && min_duration.is_none()),
        "--depth and --min-duration go with --show calls; leave them out"
    );
    if show != Show::Calls {
        input.hiding.refuse("a listing of instructions or branches")?;
    }
    input.begin_reading()?;
    let recording = if show == Show::Ptwrite { input.open()? } else { input.open_flow()? };
    if min_duration.is_some() {
        clock(&recording, "--min-duration")?;
    }
    let bar = Bar::beside_output(&recording);
    let (outcome, caveats) = match last {
        Some(limit) => arguments.list_last(show, &recording, limit)?,
        None => arguments.list(show, &recording, stdout())?,
    };
    drop(bar);
    if outcome == Listed::Nothing {
        say(why_nothing(&recording.selection, min_duration));
    }
    tell_caveats(&caveats);
    Ok(())
}

impl Arguments {
    /// Also returns the gaps and the warnings that the listing has no place for.
    fn list(&self, show: Show, recording: &Recording, out: impl Write) -> io::Result<(Listed, Report)> {
        let &Arguments { with_source, depth, min_duration, ref input, .. } = self;
        let (mut caveats, clock) = (Report::empty(recording.setup.source), recording.setup.clock());
        let flow = match show {
            Show::Calls => None,
            Show::Branches => Some(listing::Show::Branches),
            Show::Insns => Some(listing::Show::Instructions { with_source }),
            Show::Addresses => Some(listing::Show::Addresses),
            Show::Ptwrite => Some(listing::Show::Writes),
        };
        let outcome = if let Some(show) = flow {
            let mut listing = Listing::new(out, show, clock);
            listing.spaces.clone_from(&input.spaces);
            let listed = recording.list(input.decoding.jobs(), &mut listing);
            if !show.has_remarks() {
                caveats.gaps = listed.gaps;
                caveats.warnings = listed.warnings;
            }
            listing.finish()?
        } else {
            let mut calls = Calls::new(out, clock, recording.setup.resolution());
            let limits = Limits { depth, min_duration: min_duration.zip(clock) };
            let mut profile =
                recording.decode(input.decoding.jobs(), Detail::ALL_CALLS, &mut Sieve::new(limits, &mut calls));
            input.tell_unused(&mut profile);
            caveats.warnings = profile.report().warnings;
            calls.finish()?
        };
        Ok((outcome, caveats))
    }

    /// Listing all instructions would take minutes, so ever longer ends are tried until one has enough. A call's
    /// duration needs its start, however early that is.
    fn list_last(&self, show: Show, recording: &Recording, limit: NonZeroUsize) -> Result<(Listed, Report)> {
        const FIRST_TRY: Nanos = Nanos(100_000);
        let can_seek = !matches!(show, Show::Calls | Show::Ptwrite) && recording.setup.sideband_clock().is_some();
        let extent = can_seek.then(|| recording.extent(self.input.decoding.jobs())).flatten().unwrap_or_default();
        let selected = recording.selection.time.clone().unwrap_or(Nanos(0)..Nanos::NEVER);
        let spans = std::iter::successors(Some(FIRST_TRY), |span| Some(Nanos(span.0.checked_mul(4)?)));
        let mut starts = spans.map(|span| extent.end.min(selected.end) - span);
        loop {
            let start = starts.next().filter(|&start| start > extent.start.max(selected.start));
            let part = start.map_or(Ok(recording.clone()), |start| recording.during(start..selected.end))?;
            let mut last = LastItems::new(limit);
            let listed = self.list(show, &part, &mut last)?;
            if last.has_dropped || start.is_none() {
                last.copy_to(&mut stdout())?;
                return Ok(listed);
            }
        }
    }
}
