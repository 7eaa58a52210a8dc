//! `ptscope report`

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::input::{Input, Spaces, clock};
use super::names::{Naming, function_help, look_up};
use crate::code::Pattern;
use crate::profile::{Annotation, Detail, FunctionTotals, Latencies, Latency, LineTotals, Relative, Report};
use crate::stream::printable;
use crate::view::format::counted;
use crate::view::{annotation, latency, table, write_json};

/// Show exact instructions, calls and time for each function of a recording
#[derive(Debug, Args)]
#[command(after_help = concat!(function_help!(), "\
Examples:
  ptscope report | less -S
  ptscope report -i perf.data --json | jq '.functions[0]'
  ptscope report --latency 'handle_*'
  ptscope report --annotate crc32 --callers crc32
  ptscope report --raw trace.pt --elf a.out"))]
pub struct Arguments {
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,

    /// Show only the N busiest rows of each table
    #[arg(long, value_name = "N", conflicts_with = "json")]
    top: Option<usize>,

    /// What to add up by [default: function]
    #[arg(long, value_name = "WHAT")]
    by: Option<Grouping>,

    /// Show how long its calls take: percentiles, a histogram and the slowest
    #[arg(long, value_name = "FUNCTION")]
    latency: Option<Pattern>,

    /// Disassemble it, with a count for each instruction and a taken rate for each branch
    #[arg(long, value_name = "FUNCTION")]
    annotate: Option<Pattern>,

    /// Show what calls it
    #[arg(long, value_name = "FUNCTION")]
    callers: Option<Pattern>,

    /// Show what it calls
    #[arg(long, value_name = "FUNCTION")]
    callees: Option<Pattern>,

    #[command(flatten)]
    naming: Naming,

    #[command(flatten)]
    spaces: Spaces,

    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Grouping {
    Function,
    Object,
    Thread,
    /// Source lines, which take debug information
    Line,
}

/// The report, and whatever else was asked for.
#[derive(Serialize)]
struct Findings {
    #[serde(flatten)]
    report: Report,
    /// What there is to know about the functions that were named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    objects: Option<Vec<FunctionTotals>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lines: Option<Vec<LineTotals>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    latency: Option<Vec<Latency>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Option<Vec<Annotation>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    callers: Option<Vec<Relative>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    callees: Option<Vec<Relative>>,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    arguments.input.spaces = std::mem::take(&mut arguments.spaces.space);
    let input = &arguments.input;
    let mut recording = input.open_flow()?;
    recording.counts_instructions = arguments.annotate.is_some() || arguments.by == Some(Grouping::Line);
    let under = recording.selection.patterns_under(&recording.setup);
    if recording.counts_instructions && !under.is_empty() {
        super::say("warning: --annotate and --by line count all that was traced, outside of --under's calls too");
    }
    let under: String = under.iter().map(|pattern| format!(", under {}", printable(pattern.text.as_bytes()))).collect();
    let title = format!("target: {}{under}", recording.setup.target);
    let latencies = arguments
        .latency
        .clone()
        .map(|pattern| clock(&recording, "--latency").map(|clock| Latencies::new(pattern, clock)));
    let mut latencies = latencies.transpose()?;
    let mut detail = arguments.latency.as_ref().map_or(Detail::Functions, Detail::calls_of);
    if arguments.callers.is_some() || arguments.callees.is_some() {
        detail = detail.with_stacks();
    }
    let mut profile = match &mut latencies {
        Some(latencies) => input.decode(recording, detail, latencies),
        None => input.decode(recording, detail, &mut ()),
    };
    let mut report = profile.report();
    if !arguments.json {
        arguments.naming.apply(&mut report);
    }
    let mut notes = Vec::new();
    for pattern in
        [&arguments.latency, &arguments.annotate, &arguments.callers, &arguments.callees].into_iter().flatten()
    {
        notes.extend(look_up(pattern, &mut profile, &report)?);
    }
    notes.sort();
    notes.dedup();
    if let Some(latencies) = &mut latencies {
        for function in profile.functions_named(&latencies.matcher.pattern) {
            latencies.include(function, &mut profile.catalog);
        }
    }
    let findings = Findings {
        objects: (arguments.by == Some(Grouping::Object)).then(|| report.objects()),
        lines: (arguments.by == Some(Grouping::Line)).then(|| profile.lines()),
        latency: latencies.map(|latencies| latencies.summary()),
        annotations: arguments.annotate.as_ref().map(|pattern| profile.annotations(pattern)),
        callers: arguments.callers.as_ref().map(|pattern| profile.relatives(pattern).callers),
        callees: arguments.callees.as_ref().map(|pattern| profile.relatives(pattern).callees),
        report,
        notes,
    };
    // Freeing a large profile piece by piece takes longer than printing it.
    std::mem::forget(profile);
    let mut out = super::stdout();
    if arguments.json { write_json(&mut out, &findings) } else { write(&mut out, &title, &findings, &arguments) }?;
    Ok(out.flush()?)
}

fn write(out: &mut impl Write, title: &str, findings: &Findings, arguments: &Arguments) -> io::Result<()> {
    let Findings { report, notes, objects, lines, latency, annotations, callers, callees } = findings;
    let names = report.short_names();
    let limit = arguments.top.unwrap_or(usize::MAX);
    table::write_heading(out, title, report)?;
    for note in notes {
        writeln!(out, "note: {note}")?;
    }
    let has_focus = latency.is_some() || annotations.is_some() || callers.is_some() || callees.is_some();
    let rows = match arguments.by {
        None if has_focus => Vec::new(),
        None | Some(Grouping::Function) => table::function_lines(report, report.functions.iter(), "function"),
        Some(Grouping::Object) => table::function_lines(report, objects.iter().flatten(), "object"),
        Some(Grouping::Thread) => table::thread_lines(report, report.threads.iter()),
        Some(Grouping::Line) => {
            table::source_lines(report, lines.as_deref().unwrap_or_default(), arguments.naming.full_names)
        }
    };
    table::write_lines(out, &rows, limit)?;
    for (relatives, noun) in [(callers, "caller"), (callees, "callee")] {
        match relatives.as_deref() {
            None => {}
            Some([]) => writeln!(out, "\nit has no {noun}s")?,
            Some(relatives) => {
                for of_one in relatives.chunk_by(|a, b| a.function == b.function) {
                    let heading = format!("{noun} of {}", names.of(&of_one[0].function));
                    table::write_lines(out, &table::relative_lines(of_one, &heading, report), limit)?;
                }
            }
        }
    }
    for (title, latency) in latency::titled(latency.as_deref().unwrap_or_default(), &names).take(limit) {
        let resolution = report.resolution_ns;
        writeln!(out, "\n{}", latency::spread_lines(latency, &title, resolution).join("\n"))?;
        table::write_lines(out, &latency::call_lines("slowest", &latency.slowest, resolution), limit)?;
        table::write_lines(out, &latency::call_lines("open for", &latency.still_open, resolution), limit)?;
    }
    for annotation in annotations.iter().flatten() {
        write!(
            out,
            "\n{} in {}: {}",
            names.of(&annotation.function),
            annotation.object,
            counted(annotation.total, "instruction")
        )?;
        table::write_lines(out, &annotation::lines(annotation, annotation.instructions.iter()), usize::MAX)?;
    }
    Ok(())
}
