//! `ptscope export`

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use super::input::{Input, Spaces, clock};
use super::names::Naming;
use super::output::{say, tell_caveats};
use super::values;
use crate::analysis::{FileCoverage, InlinedCode, Weight, coverage, inline_stacks, line_tree};
use crate::privilege::{User, create_file};
use crate::profile::{Profile, Report};
use crate::session::Recording;
use crate::stacks::Detail;
use crate::units::Nanos;
use crate::view::export::perfetto::{Dropped, PerfettoTrace};
use crate::view::export::{callgrind, flame, folded, lcov, pprof, size};
use crate::view::format::{bytes, counted, duration};
use crate::view::source_label;
use crate::view::table::{gap_line, totals_line};

/// Write a recording's profile or timeline for another tool
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope export --format svg -o flame.svg
  ptscope export --format svg --weight elapsed -o waits.svg
  ptscope export --format perfetto --min-duration 1us -o trace.pftrace
  ptscope export --format pprof -o profile.pb.gz
  ptscope export --format callgrind -o callgrind.out && kcachegrind callgrind.out
  ptscope export --format lcov -o trace.info && genhtml --branch-coverage -o coverage trace.info")]
pub struct Arguments {
    /// The format to write
    #[arg(long)]
    format: Format,

    /// The file to write, or - for standard output [default: -]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// What the stacks of a flame graph are weighted by, and what pprof shows first [default: instructions]
    #[arg(long, value_name = "WHAT")]
    weight: Option<Measure>,

    /// Leave calls shorter than this out of a timeline
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = values::span)]
    min_duration: Nanos,

    /// Keep a timeline within this size, by dropping its shortest calls
    #[arg(long, value_name = "SIZE", default_value = "100MB", value_parser = values::file_size)]
    max_size: u64,

    /// Cover the source files that are not on this machine too, such as those of libraries
    #[arg(long)]
    all_sources: bool,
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
    /// A profile of instructions, calls and time for `go tool pprof`, with lines and inlined functions
    Pprof,
    /// A line for each stack, with its weight, as flame graph tools read it
    Folded,
    /// A flame graph that a browser can zoom and search
    Svg,
    /// Instructions and time by line and by call, for KCachegrind
    Callgrind,
    /// Line and branch coverage, for genhtml
    Lcov,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Measure {
    Instructions,
    /// Nanoseconds on a CPU, with the time in untraced code such as system calls
    Cpu,
    /// Nanoseconds on and off the CPUs
    Elapsed,
}

impl Arguments {
    fn weight(&self, recording: &Recording) -> Result<Weight> {
        ensure!(
            self.weight.is_none() || matches!(self.format, Format::Folded | Format::Svg | Format::Pprof),
            "--weight goes with the formats folded, svg and pprof; leave it out"
        );
        ensure!(
            self.weight != Some(Measure::Cpu) || recording.setup.knows_time_off_cpu(),
            "--weight cpu needs the context switches of all CPUs, and this recording lacks them; use --weight elapsed"
        );
        Ok(match self.weight {
            None | Some(Measure::Instructions) => Weight::Instructions,
            Some(Measure::Cpu) => Weight::Cpu(clock(recording, "--weight cpu")?),
            Some(Measure::Elapsed) => Weight::Elapsed(clock(recording, "--weight elapsed")?),
        })
    }
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    arguments.input.spaces = std::mem::take(&mut arguments.spaces.space);
    if let Some(output) = &arguments.output {
        arguments.input.source.refuse_as_output(output)?;
    }
    let Arguments { format, naming, ref input, .. } = arguments;
    if format == Format::Lcov {
        input.hiding.refuse("coverage")?;
    }
    let output = arguments.output.as_deref().filter(|&path| path != "-" && path != "/dev/stdout");
    input.source.begin_reading(&input.decoding, output)?;
    let recording = input.open_flow()?;
    let weight = arguments.weight(&recording)?;
    let mut perfetto = None;
    if arguments.format == Format::Perfetto {
        let clock = clock(&recording, "a timeline")?;
        perfetto = Some(PerfettoTrace::new(clock, arguments.min_duration, arguments.max_size));
    }
    let detail = match format {
        Format::Pprof | Format::Callgrind => Detail::LINES,
        Format::Folded | Format::Svg => naming.prepare(&recording, Detail::STACKS),
        Format::Lcov => Detail::FUNCTIONS.with_instructions(),
        Format::Perfetto => Detail::ALL_CALLS,
    };
    let mut profile = match &mut perfetto {
        Some(trace) => naming.follow_slices(input, &recording, trace),
        None => input.decode(&recording, detail, &mut ()),
    };
    let report = naming.report(&mut profile, false);
    let summary = format!("source: {}; {}", source_label(report.source), totals_line(&report));
    let comments: Vec<String> = [summary.clone()].into_iter().chain(report.gaps.iter().map(gap_line)).collect();
    let files = if format == Format::Lcov { covered_files(&mut profile, arguments.all_sources)? } else { Vec::new() };
    if naming.inline && matches!(format, Format::Folded | Format::Svg) {
        inline_stacks(&mut profile);
    }
    tell_if_large(match format {
        Format::Folded => size::folded(&mut profile, &report.short_names(), weight),
        Format::Pprof => size::pprof(&mut profile),
        Format::Perfetto => perfetto.as_ref().map_or(0, PerfettoTrace::least_size),
        Format::Svg | Format::Callgrind | Format::Lcov => 0,
    });
    let clock = profile.setup.clock();
    let write = |out: &mut dyn Write| -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match (perfetto, arguments.format) {
            (Some(trace), _) => tell_dropped(trace.write(&mut out)?, &arguments),
            (_, Format::Pprof) => pprof::write(
                &mut out,
                &line_tree(&mut profile, InlinedCode::Apart),
                &recording.setup,
                weight,
                &comments,
            )?,
            (_, Format::Callgrind) => {
                let tree =
                    line_tree(&mut profile, if naming.inline { InlinedCode::Apart } else { InlinedCode::InHost });
                callgrind::write(&mut out, &tree, &profile.setup.target, clock, &comments)?;
            }
            (_, Format::Lcov) => lcov::write(&mut out, &files)?,
            (_, Format::Svg) => flame::write(&mut out, &mut profile, &report, &summary, weight)?,
            _ => folded::write(&mut out, &mut profile, &report.short_names(), weight)?,
        }
        out.flush()
    };
    match output {
        Some(path) => create_file(path).and_then(|mut file| write(&mut file)).with_context(|| {
            format!("cannot write {} (name a file that {} can write with -o FILE)", path.display(), User::writer())
        })?,
        None => write(&mut io::stdout().lock())?,
    }
    if naming.inline && matches!(format, Format::Perfetto | Format::Pprof | Format::Callgrind) {
        say("the times of inlined functions are apportioned by instructions, and their calls are not known");
    }
    tell_caveats(&Report { warnings: profile.warnings(), ..report });
    Ok(())
}

/// genhtml stops at a source that it cannot read, as a rule one of a library with a debug package.
fn covered_files(profile: &mut Profile, keeps_all: bool) -> Result<Vec<FileCoverage>> {
    let is_wanted = |path: &str| keeps_all || Path::new(path).is_file();
    let mut files = coverage(profile, is_wanted);
    ensure!(
        !files.is_empty(),
        "no code that ran has lines{}; build it with -g, and record again",
        if keeps_all { "" } else { " in a source on this machine (--all-sources takes any)" }
    );
    let absent = files.extract_if(.., |file| !is_wanted(&file.path)).count() as u64;
    if absent != 0 {
        say(format_args!("left out {} not on this machine, which --all-sources keeps", counted(absent, "source file")));
    }
    Ok(files)
}

fn tell_if_large(size: u64) {
    const LARGE: u64 = 1_000_000_000;
    if size > LARGE {
        say(format_args!(
            "this export will take about {} uncompressed; Ctrl-C stops it, and --under, --time, --tid or --hide narrows it",
            bytes(size)
        ));
    }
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
