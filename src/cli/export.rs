//! `ptscope export`

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use super::input::{Input, Spaces, clock};
use super::names::Naming;
use super::{say, tell_caveats, values};
use crate::profile::Detail;
use crate::units::Nanos;
use crate::view::export::perfetto::{Dropped, PerfettoTrace};
use crate::view::export::{flame, folded, pprof};
use crate::view::format::{bytes, counted, duration};
use crate::view::source_label;
use crate::view::table::{gap_line, totals_line};

/// Write a recording's profile or timeline for another tool
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope export --format svg -o flame.svg
  ptscope export --format perfetto --min-duration 1us -o trace.pftrace
  ptscope export --format pprof -o profile.pb.gz")]
pub struct Arguments {
    /// The format to write
    #[arg(long)]
    format: Format,

    /// The file to write, or - for standard output [default: -]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Leave calls shorter than this out of a timeline
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = values::span)]
    min_duration: Nanos,

    /// Keep a timeline within this size, by dropping its shortest calls
    #[arg(long, value_name = "SIZE", default_value = "100MB", value_parser = values::file_size)]
    max_size: u64,

    #[command(flatten)]
    naming: Naming,

    #[command(flatten)]
    spaces: Spaces,

    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A timeline for ui.perfetto.dev: a track for each thread, with calls and gaps as slices
    Perfetto,
    /// A profile of instructions, calls and time for `go tool pprof`
    Pprof,
    /// A line for each stack, with its instructions, as flame graph tools read it
    Folded,
    /// A flame graph of instructions that a browser can zoom and search
    Svg,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    arguments.input.spaces = std::mem::take(&mut arguments.spaces.space);
    if let Some(output) = &arguments.output {
        arguments.input.source.refuse_as_output(output)?;
    }
    let recording = arguments.input.open_flow()?;
    let mut perfetto = None;
    if arguments.format == Format::Perfetto {
        let clock = clock(&recording, "a timeline")?;
        perfetto = Some(PerfettoTrace::new(clock, arguments.min_duration, arguments.max_size));
    }
    let mut profile = match &mut perfetto {
        Some(trace) => arguments.input.decode(recording, Detail::AllCalls, trace),
        None => arguments.input.decode(recording, Detail::Stacks, &mut ()),
    };
    let mut report = profile.report();
    arguments.naming.apply(&mut report);
    let summary = format!("source: {}; {}", source_label(report.source), totals_line(&report));
    let write = |out: &mut dyn Write| -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match (perfetto, arguments.format) {
            (Some(trace), _) => tell_dropped(trace.write(&mut out)?, &arguments),
            (_, Format::Pprof) => {
                let mut comments = vec![summary];
                comments.extend(report.gaps.iter().map(gap_line));
                pprof::write(&mut out, &mut profile, &comments)?;
            }
            (_, Format::Svg) => flame::write(&mut out, &mut profile, &report, &summary)?,
            _ => folded::write(&mut out, &mut profile, &report.short_names())?,
        }
        out.flush()
    };
    match arguments.output.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => File::create(path)
            .and_then(|mut file| write(&mut file))
            .with_context(|| format!("cannot write {} (choose another place with -o FILE)", path.display()))?,
        None => write(&mut io::stdout().lock())?,
    }
    tell_caveats(&report);
    Ok(())
}

fn tell_dropped(Dropped { too_short, for_size, longest }: Dropped, arguments: &Arguments) {
    if too_short != 0 {
        say(format_args!("dropped {} shorter than {}", counted(too_short, "call"), duration(arguments.min_duration)));
    }
    if for_size != 0 {
        let calls = counted(for_size, "call");
        let size = bytes(arguments.max_size);
        say(format_args!(
            "dropped the shortest {calls}, of up to {}, to keep within {size}; narrow it with --time or --tid to see them",
            duration(longest)
        ));
    }
}
