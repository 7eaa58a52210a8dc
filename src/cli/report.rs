//! `ptscope report`

use std::cmp::Reverse;
use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::input::{Input, Spaces, clock};
use super::look_up::{follow_to_async_body, look_up};
use super::names::{Naming, function_help};
use super::output::stdout;
use crate::analysis::{
    Annotation, Latencies, Latency, LineTotals, Relative, annotations, inline_stacks, lines, mostly_inlined, relatives,
};
use crate::code::Pattern;
use crate::profile::{FunctionTotals, Report};
use crate::pt::config::Term;
use crate::session::Recording;
use crate::stacks::Detail;
use crate::stream::printable;
use crate::view::format::{counted, fit};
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

    /// What to order functions or objects by [default: instructions]
    #[arg(long, value_name = "KEY")]
    sort: Option<Order>,
    /// Show how long its calls take: percentiles, a histogram and the slowest
    #[arg(long, value_name = "FUNCTION")]
    latency: Option<Pattern>,

    /// Disassemble it, with a count for each instruction and a taken rate for each branch
    #[arg(long, value_name = "FUNCTION")]
    annotate: Option<Pattern>,

    /// Show what calls it; can be given more than once
    #[arg(long, value_name = "FUNCTION")]
    callers: Vec<Pattern>,
    /// Show what it calls; can be given more than once
    #[arg(long, value_name = "FUNCTION")]
    callees: Vec<Pattern>,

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Order {
    Instructions,
    Calls,
    /// Self time
    #[value(name = "self")]
    SelfTime,
    /// Total time
    Total,
    /// Total time, with the time off the CPU and in untraced code
    Elapsed,
    Cycles,
    /// Instructions with those of the code inlined there, for --inline
    Inlined,
    Name,
}

impl Order {
    /// The largest first, and what is not known last.
    pub fn sort(self, rows: &mut [FunctionTotals]) {
        let size = |row: &FunctionTotals| match self {
            Order::Instructions => Some(row.instructions),
            Order::Calls => row.calls,
            Order::SelfTime => row.self_ns.map(|span| span.0),
            Order::Total => row.total_ns.map(|span| span.0),
            Order::Elapsed => row.elapsed_ns.map(|span| span.0),
            Order::Cycles => row.cycles,
            Order::Inlined => row.inlining.as_ref().map(|inlining| inlining.instructions),
            Order::Name => None,
        };
        match self {
            Order::Name => rows.sort_by(|a, b| a.short_name.cmp(&b.short_name)),
            _ => rows.sort_by_key(|row| Reverse(size(row))),
        }
    }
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
    ensure!(
        arguments.sort.is_none() || !matches!(arguments.by, Some(Grouping::Thread | Grouping::Line)),
        "threads and lines have only instructions to be sorted by; leave --sort out"
    );
    ensure!(
        !matches!(arguments.sort, Some(Order::Inlined)) || arguments.naming.inline,
        "--sort inlined needs --inline; add it"
    );
    ensure!(
        !matches!((arguments.sort, arguments.by), (Some(Order::Elapsed), Some(Grouping::Object))),
        "an object has no elapsed time, since calls within it would count twice; leave --sort out"
    );
    arguments.input.begin_reading()?;
    let recording = arguments.input.open_flow()?;
    report(arguments, recording, Vec::new())
}

/// `notes` are those of an earlier attempt, which has changed the functions that `arguments` name.
fn report(mut arguments: Arguments, mut recording: Recording, mut notes: Vec<String>) -> Result<()> {
    let input = &arguments.input;
    ensure!(
        !matches!(arguments.sort, Some(Order::Cycles)) || recording.setup.config.has(Term::CYC),
        "--sort cycles needs CYC packets; record with -e cyc, or use --sort self"
    );
    let instructions = arguments.annotate.is_some() || arguments.by == Some(Grouping::Line);
    let title = title(&recording);
    let latencies = arguments
        .latency
        .clone()
        .map(|pattern| clock(&recording, "--latency").map(|clock| Latencies::new(pattern, clock)));
    let mut latencies = latencies.transpose()?;
    let mut detail = Detail { instructions, ..arguments.latency.as_ref().map_or(Detail::FUNCTIONS, Detail::calls_of) };
    let wants_relatives = !arguments.callers.is_empty() || !arguments.callees.is_empty();
    if wants_relatives {
        detail = detail.with_stacks();
    }
    if arguments.by == Some(Grouping::Line) && recording.selection.visibility.is_some() {
        detail = detail.with_lines();
    }
    let detail = arguments.naming.prepare(&recording, detail);
    let mut profile = match &mut latencies {
        Some(latencies) => input.decode_quietly(&recording, detail, latencies),
        None => input.decode_quietly(&recording, detail, &mut ()),
    };
    if notes.is_empty() && recording.can_be_read_again() {
        let Arguments { latency, annotate, callers, callees, input, .. } = &mut arguments;
        let patterns = latency.iter_mut().chain(annotate).chain(callers).chain(callees).chain(&mut input.under.under);
        notes.extend(patterns.filter_map(|pattern| follow_to_async_body(pattern, &mut profile)));
        if !notes.is_empty() {
            recording.selection.under.clone_from(&arguments.input.under.under);
            return report(arguments, recording, notes);
        }
    }
    arguments.input.tell_unused(&mut profile);
    let mut report = arguments.naming.report(&mut profile, arguments.json);
    super::crash::add_last_calls(&mut report, &recording, arguments.input.decoding.jobs());
    for pattern in arguments.latency.iter().chain(&arguments.annotate) {
        notes.extend(look_up(pattern, &mut profile, &report)?);
    }
    if let Some(latencies) = &mut latencies {
        for function in profile.functions_named(&latencies.matcher.pattern) {
            latencies.include(function, &mut profile.catalog);
        }
    }
    if arguments.naming.inline {
        notes.push(table::INLINED_NOTE.into());
        if wants_relatives {
            inline_stacks(&mut profile);
        }
    } else if let Some(host) = arguments.shows_functions().then(|| mostly_inlined(&mut profile, &report)).flatten() {
        notes.push(format!("most of {} is inlined code; --inline shows those functions", host.short_name));
    }
    for pattern in arguments.callers.iter().chain(&arguments.callees) {
        notes.extend(look_up(pattern, &mut profile, &report)?);
    }
    notes.extend(suggestion(&report).filter(|_| arguments.shows_functions() && profile.selection.visibility.is_none()));
    notes.sort();
    notes.dedup();

    let mut objects = (arguments.by == Some(Grouping::Object)).then(|| report.objects());
    if let Some(order) = arguments.sort {
        objects.iter_mut().chain([&mut report.functions]).for_each(|rows| order.sort(rows));
    }
    let mut find_relatives = |pattern: &Pattern| {
        let mut found = relatives(&mut profile, pattern);
        if matches!(arguments.sort, Some(Order::Elapsed)) {
            found.sort_by_elapsed_time();
        }
        found
    };
    let callers = relatives_of_all(&arguments.callers, |pattern| find_relatives(pattern).callers);
    let callees = relatives_of_all(&arguments.callees, |pattern| find_relatives(pattern).callees);
    let mut findings = Findings {
        objects,
        lines: (arguments.by == Some(Grouping::Line)).then(|| lines(&mut profile)),
        latency: latencies.map(|latencies| latencies.summary()),
        annotations: arguments.annotate.as_ref().map(|pattern| annotations(&mut profile, pattern)),
        callers,
        callees,
        report,
        notes,
    };
    findings.report.warnings = profile.warnings();
    // Freeing a large profile piece by piece takes longer than printing it.
    std::mem::forget(profile);
    let mut out = stdout();
    if arguments.json { write_json(&mut out, &findings) } else { write(&mut out, &title, &findings, &arguments) }?;
    Ok(out.flush()?)
}

impl Arguments {
    /// Whether the table of functions is printed for people to read.
    fn shows_functions(&self) -> bool {
        let has_focus =
            self.latency.is_some() || self.annotate.is_some() || !self.callers.is_empty() || !self.callees.is_empty();
        !self.json && self.by.map_or(!has_focus, |by| by == Grouping::Function)
    }
}

pub(super) fn title(recording: &Recording) -> String {
    let under = recording.selection.patterns_under(&recording.setup);
    let under: String = under.iter().map(|pattern| format!(", under {}", printable(pattern.text.as_bytes()))).collect();
    format!("target: {}{under}", recording.setup.target)
}

/// How to see a script's own profile, if one has run.
fn suggestion(report: &Report) -> Option<String> {
    let (pattern, language) = report.functions.iter().find_map(|function| function.language.of_script())?;
    Some(format!("--only '{pattern}' shows the {language} functions alone, each with the interpreter's work for it"))
}

/// Those of each function that any of `patterns` names, once.
fn relatives_of_all(patterns: &[Pattern], mut find: impl FnMut(&Pattern) -> Vec<Relative>) -> Option<Vec<Relative>> {
    let mut all = Vec::<Relative>::new();
    for pattern in patterns {
        let mut found = find(pattern);
        found.retain(|new| all.iter().all(|earlier| earlier.function != new.function));
        all.extend(found);
    }
    (!patterns.is_empty()).then_some(all)
}

fn write(out: &mut impl Write, title: &str, findings: &Findings, arguments: &Arguments) -> io::Result<()> {
    let Findings { report, notes, objects, lines, latency, annotations, callers, callees } = findings;
    let names = report.short_names();
    let limit = arguments.top.unwrap_or(usize::MAX);
    table::write_heading(out, title, report)?;
    for note in notes {
        writeln!(out, "note: {note}")?;
    }
    let mut rows = match arguments.by {
        None if !arguments.shows_functions() => Vec::new(),
        None | Some(Grouping::Function) => table::function_lines(report, report.functions.iter(), "function"),
        Some(Grouping::Object) => table::function_lines(report, objects.iter().flatten(), "object"),
        Some(Grouping::Thread) => table::thread_lines(report, report.threads.iter()),
        Some(Grouping::Line) => {
            table::source_lines(report, lines.as_deref().unwrap_or_default(), arguments.naming.full_names)
        }
    };
    if matches!(arguments.by, Some(Grouping::Object | Grouping::Line))
        && io::stdout().is_terminal()
        && let Ok((width @ 1.., _)) = ratatui::crossterm::terminal::size()
    {
        fit(&mut rows, width.into());
    }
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
        table::write_lines(out, &latency::call_lines("at least", &latency.longest_untimed, resolution), limit)?;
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
