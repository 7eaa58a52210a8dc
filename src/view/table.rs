//! A report as lines of plain text, which the live screen shares.

use std::io::{self, Write};

use super::format::{bytes, call_duration, columns, count, counted, duration, percent, seconds};
use super::{crash, source_label};
use crate::analysis::{LineTotals, Relative};
use crate::code::Space;
use crate::gaps::Shares;
use crate::profile::{FunctionTotals, Report, ThreadTotals};
use crate::stream::{Gap, Source};
use crate::units::Nanos;

/// What to say wherever inlined functions are shown with times.
pub const INLINED_NOTE: &str = "inlined functions have exact instructions; their times (~) are apportioned by \
                                instructions, and their calls are not known";
/// How many gaps with one cause and remedy get a line each.
const MAX_LIKE_GAPS: usize = 4;
/// How many such groups are shown.
const MAX_GROUPS: usize = 12;

/// The totals, in one line.
pub fn totals_line(report: &Report) -> String {
    let totals = report.totals;
    let decoded = if totals.trace_bytes == 0 {
        String::new()
    } else {
        format!(", {} decoded", percent(totals.decoded_bytes, totals.trace_bytes))
    };
    let gaps = match report.gaps.iter().map(|gap| gap.count).fold(0, u64::saturating_add) {
        0 => "no gaps".to_owned(),
        gaps => counted(gaps, "gap"),
    };
    format!(
        "{} in {}; {} of trace{decoded}; {gaps}",
        counted(totals.instructions, "instruction"),
        counted(report.threads.len() as u64, "thread"),
        bytes(totals.trace_bytes),
    )
}

/// How the threads' time divides.
fn time_line(report: &Report) -> Option<String> {
    let elapsed = report.totals.elapsed_ns.filter(|&elapsed| elapsed != Nanos(0))?;
    let (traced, off_cpu) = (report.totals.traced_ns?, report.totals.off_cpu_ns);
    let rest = if off_cpu.is_some() { "on a CPU, not traced" } else { "not traced, on or off the CPU" };
    let parts = [(traced, "traced"), (elapsed - traced - off_cpu.unwrap_or_default(), rest)];
    let parts = parts.into_iter().chain(off_cpu.map(|span| (span, "off the CPU")));
    let parts = Vec::from_iter(parts.map(|(span, words)| format!("{} {words}", duration(span))));
    let threads = if report.threads.len() > 1 { ", summed over threads" } else { "" };
    Some(format!("{} elapsed{threads}: {}", duration(elapsed), parts.join("; ")))
}

/// What the report's unknown callers leave open.
pub fn doubt_lines(report: &Report) -> Vec<String> {
    let undecided = Some(report.totals.undecided_instructions).filter(|&undecided| undecided != 0);
    let undecided = undecided.map(|undecided| {
        format!("undecided: {} more may be under the function, since not all their callers are known", count(undecided))
    });
    let joined = Some(report.totals.joined_instructions).filter(|&joined| joined != 0).map(|joined| {
        format!("joined: the callers of {} are those seen on both sides of a gap", counted(joined, "instruction"))
    });
    joined.into_iter().chain(undecided).collect()
}

/// Time in which the clock has not moved is not known to be zero.
fn time(span: Option<Nanos>, resolution: Option<Nanos>) -> String {
    span.filter(|&span| span != Nanos(0) || resolution.is_some())
        .map_or("-".into(), |span| call_duration(span, resolution))
}

/// The heading, and a line for each of `functions`. `noun` heads the column of names.
pub fn function_lines<'a>(
    report: &Report,
    functions: impl Iterator<Item = &'a FunctionTotals> + Clone,
    noun: &str,
) -> Vec<String> {
    // Minimum widths keep the columns of a live view still.
    columns(&function_cells(report, functions, noun), &[6, 12, 8, 7, 7])
}

/// The cells of those lines.
pub fn function_cells<'a>(
    report: &Report,
    functions: impl Iterator<Item = &'a FunctionTotals> + Clone,
    noun: &str,
) -> Vec<Vec<String>> {
    let has_cycles = report.totals.cycles.is_some();
    let has_guests = report.functions.iter().any(|function| function.vm.is_some());
    let has_inlined = functions.clone().any(|function| function.inlining.is_some());
    let has_elapsed = functions.clone().any(|function| function.elapsed_ns.is_some());
    let row = |cells: [String; 12]| {
        let is_shown = [
            true,
            true,
            has_inlined,
            true,
            true,
            true,
            has_elapsed,
            has_cycles,
            has_cycles,
            has_guests,
            has_guests,
            true,
        ];
        cells.into_iter().zip(is_shown).filter_map(|(cell, is_shown)| is_shown.then_some(cell)).collect()
    };
    let cells = |function: &FunctionTotals| {
        row([
            percent(function.instructions, report.totals.instructions),
            count(function.instructions),
            percent(function.inlining.as_ref().map_or(0, |inlining| inlining.instructions), report.totals.instructions),
            function.calls.map_or("-".into(), count),
            self_time(function, report.resolution_ns),
            at_least(function.total_ns, function.total_is_lower_bound, report.resolution_ns),
            at_least(function.elapsed_ns, function.elapsed_is_lower_bound, report.resolution_ns),
            function.cycles.map_or("-".into(), count),
            function.ipc.map_or("-".into(), |ipc| format!("{ipc:.2}")),
            function.vm_exits.map_or("-".into(), count),
            time(function.vm_exit_ns, None),
            name(function, report),
        ])
    };
    let heading = [
        "share",
        "instructions",
        "+inlined",
        "calls",
        "self",
        "total",
        "elapsed",
        "cycles",
        "IPC",
        "exits",
        "in host",
        noun,
    ]
    .map(str::to_owned);
    [row(heading)].into_iter().chain(functions.map(cells)).collect()
}

/// One that has been shared out by instructions is marked.
fn self_time(function: &FunctionTotals, resolution: Option<Nanos>) -> String {
    let is_shared = function.inlining.as_ref().is_some_and(|inlining| inlining.instructions != function.instructions);
    match function.self_ns {
        Some(span @ Nanos(1..)) if is_shared || function.is_inlined() => format!("~{}", duration(span)),
        span => time(span, resolution),
    }
}

fn at_least(span: Option<Nanos>, is_lower_bound: bool, resolution: Option<Nanos>) -> String {
    match span {
        Some(span) if is_lower_bound => format!("≥{}", duration(span)),
        span => time(span, resolution),
    }
}

/// The function's name, followed by where it is, unless that is plain from the name.
fn name(function: &FunctionTotals, report: &Report) -> String {
    if let Some([host, others @ ..]) = function.inlining.as_ref().map(|inlining| &inlining.hosts[..]) {
        let host = report.functions.iter().find(|row| row.name == *host).map_or(host, |row| &row.short_name);
        return format!("{}  (inlined in {host}{})", function.short_name, if others.is_empty() { "" } else { ", …" });
    }
    let file = function.object.rsplit('/').next().unwrap_or_default();
    // A function without a symbol is named after its object already.
    let is_named = function.name != function.object
        && !function.name.strip_prefix(file).is_some_and(|rest| rest.starts_with("+0x"));
    let is_module = function.space.is_kernel() && !file.ends_with("kallsyms]");
    let details = [
        (is_named && (is_module || !function.space.is_kernel())).then(|| file.to_owned()),
        (function.space != Space::User).then(|| function.space.name().to_owned()),
        function.section.as_ref().filter(|_| is_module).map(|section| format!("section {section}")),
        function.vm.map(|vm| format!("guest of {vm}")),
        function.entered_from.as_ref().map(|from| format!("jumped into from {}", report.short_names().of(from))),
    ];
    match details.into_iter().flatten().collect::<Vec<_>>().join(", ") {
        details if details.is_empty() => function.short_name.clone(),
        details => format!("{}  ({details})", function.short_name),
    }
}

pub fn thread_lines<'a>(report: &Report, threads: impl Iterator<Item = &'a ThreadTotals>) -> Vec<String> {
    let cells = |ThreadTotals { pid, tid, vm, comm, instructions }: &ThreadTotals| {
        let name = vm.map_or(comm.clone(), |vm| format!("{comm}  [guest of {vm}]"));
        let pid = pid.map_or("-".into(), |pid| pid.to_string());
        let tid = tid.map_or("-".into(), |tid| tid.to_string());
        vec![percent(*instructions, report.totals.instructions), count(*instructions), pid, tid, name]
    };
    table(&["share", "instructions", "pid", "tid", "thread"], threads.map(cells))
}

pub fn source_lines(report: &Report, lines: &[LineTotals], has_full_names: bool) -> Vec<String> {
    let cells = |LineTotals { file, line, function, short_name, instructions }: &LineTotals| {
        let function = if has_full_names { function } else { short_name };
        let place =
            file.as_ref().zip(*line).map_or("no line information".into(), |(file, line)| format!("{file}:{line}"));
        vec![percent(*instructions, report.totals.instructions), count(*instructions), format!("{place}  ({function})")]
    };
    table(&["share", "instructions", "line"], lines.iter().map(cells))
}

/// `noun` is `caller` or `callee`.
/// Each row counts the calls between the two functions, and all that ran in those calls.
pub fn relative_lines(relatives: &[Relative], noun: &str, report: &Report) -> Vec<String> {
    let names = report.short_names();
    let whole = relatives.iter().map(|relative| relative.instructions).sum();
    let cells =
        |Relative {
             name, calls, instructions, total_ns, elapsed_ns, elapsed_is_lower_bound, is_lower_bound, ..
         }: &Relative| {
            let marked = |figure: String| if *is_lower_bound { format!("≥{figure}") } else { figure };
            let name = names.of(name).to_owned();
            vec![
                percent(*instructions, whole),
                marked(count(*instructions)),
                calls.map_or("-".into(), |calls| marked(count(calls))),
                marked(time(*total_ns, report.resolution_ns)),
                at_least(*elapsed_ns, *elapsed_is_lower_bound, report.resolution_ns),
                name,
            ]
        };
    table(&["share", "instructions", "calls", "total", "elapsed", noun], relatives.iter().map(cells))
}

fn table(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let heading: Vec<String> = heading.iter().map(|&cell| cell.to_owned()).collect();
    columns(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), &[6, 12, 7, 7])
}

/// What a gap is, where and when, in one line.
pub fn gap_line(gap: &Gap) -> String {
    let details = [
        (gap.count > 1).then(|| format!("{} times", count(gap.count))),
        gap.cpu.map(|cpu| format!("CPU {cpu}")),
        gap.pid.map(|pid| format!("pid {pid}")),
        gap.duration_ns.map(duration),
        gap.start_ns.map(|start| match gap.end_ns.filter(|_| gap.cause.is_pause()) {
            Some(end) => format!("from {} to {}", seconds(start), seconds(end)),
            None => format!("from {}", seconds(start)),
        }),
    ];
    let details = details.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let label = if gap.cause.is_pause() && !gap.is_beside_cut() {
        format!("PAUSED, {}", gap.cause)
    } else {
        gap.cause.to_string()
    };
    if details.is_empty() { format!("{label}: {}", gap.detail) } else { format!("{label}: {} ({details})", gap.detail) }
}

/// What share of the target's time lies outside the gaps, and what each cause took. `None` if that is not known.
pub fn coverage_line(gaps: &[Gap], target: Option<Nanos>) -> Option<String> {
    const WHOLE: u64 = 1000;
    let shares = Shares::of(gaps, target.filter(|_| !gaps.is_empty()), WHOLE)?;
    let causes: Vec<String> =
        shares.lost.iter().map(|(cause, &lost)| format!("{cause} {}", percent(lost, WHOLE))).collect();
    Some(format!("covered {} of the target's time; lost to {}", percent(shares.covered, WHOLE), causes.join(", ")))
}

/// One gap that stands for all of `like`, in the words of the longest.
fn fold(like: &[&Gap]) -> Gap {
    let longest = like.iter().copied().max_by_key(|gap| gap.duration_ns).expect("a group is never empty");
    let others = like.iter().filter(|gap| gap.detail != longest.detail).count();
    let mut folded = Gap {
        cpu: longest.cpu.filter(|_| like.iter().all(|gap| gap.cpu == longest.cpu)),
        pid: longest.pid.filter(|_| like.iter().all(|gap| gap.pid == longest.pid)),
        start_ns: like.iter().filter_map(|gap| gap.start_ns).min(),
        end_ns: like.iter().filter_map(|gap| gap.end_ns).max(),
        duration_ns: like.iter().try_fold(Nanos(0), |sum, gap| Some(sum + gap.duration_ns?)),
        count: like.iter().fold(0, |sum, gap| gap.count.saturating_add(sum)),
        ..longest.clone()
    };
    if others != 0 {
        folded.detail += &format!(", and {others} more like it, which `ptscope report --json` lists");
    }
    folded
}

/// Each gap, and each remedy once. Many gaps with one cause and remedy take one line.
pub fn write_gaps(out: &mut impl Write, gaps: &[Gap], target: Option<Nanos>) -> io::Result<()> {
    if let Some(line) = coverage_line(gaps, target) {
        writeln!(out, "  {line}")?;
    }
    let mut sorted: Vec<&Gap> = gaps.iter().collect();
    sorted.sort_by_key(|gap| (gap.cause, &gap.remedy));
    let mut groups = sorted.chunk_by(|a, b| (a.cause, &a.remedy) == (b.cause, &b.remedy));
    for group in groups.by_ref().take(MAX_GROUPS) {
        if group.len() > MAX_LIKE_GAPS || group[0].is_beside_cut() {
            writeln!(out, "  {}", gap_line(&fold(group)))?;
        } else {
            for gap in group {
                writeln!(out, "  {}", gap_line(gap))?;
            }
        }
        writeln!(out, "    remedy: {}", group[0].remedy)?;
    }
    let rest: usize = groups.map(<[_]>::len).sum();
    if rest != 0 {
        writeln!(out, "  and {rest} more, which `ptscope report --json` lists")?;
    }
    Ok(())
}

/// A crash, the source, the totals, the warnings and the gaps. They come before any table, since they qualify every
/// number.
pub fn write_heading(out: &mut impl Write, title: &str, report: &Report) -> io::Result<()> {
    if let Some(crash) = &report.crash {
        writeln!(out, "{}\n", crash::lines(crash, &report.short_names()).join("\n"))?;
    }
    let resolution = match report.resolution_ns {
        Some(step) => format!("; times resolve to {}", duration(step)),
        None if report.source == Source::Hardware
            && report.functions.iter().any(|function| function.self_ns.is_some()) =>
        {
            "; times come only from occasional TSC packets".into()
        }
        None => String::new(),
    };
    writeln!(out, "{title}\nsource: {}{resolution}\n{}", source_label(report.source), totals_line(report))?;
    if let Some(line) = time_line(report) {
        writeln!(out, "{line}")?;
    }
    for line in doubt_lines(report) {
        writeln!(out, "  {line}")?;
    }
    for warning in &report.warnings {
        writeln!(out, "  warning: {warning}")?;
    }
    write_gaps(out, &report.gaps, report.totals.target_ns)
}

/// A table, cut to its heading and `limit` rows.
pub fn write_lines(out: &mut impl Write, lines: &[String], limit: usize) -> io::Result<()> {
    if lines.len() > 1 {
        writeln!(out)?;
        for line in lines.iter().take(limit.saturating_add(1)) {
            writeln!(out, "{line}")?;
        }
    }
    match lines.len().saturating_sub(1).saturating_sub(limit) {
        0 => Ok(()),
        more => writeln!(out, "and {} more", count(more as u64)),
    }
}

/// The whole of `report`, with its `limit` busiest functions.
pub fn write(out: &mut impl Write, title: &str, report: &Report, limit: usize) -> io::Result<()> {
    write_heading(out, title, report)?;
    write_lines(out, &function_lines(report, report.functions.iter(), "function"), limit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Cpu;

    #[test]
    fn twenty_like_gaps_take_one_line_and_one_remedy() {
        let on = |cpu| Gap::buffer_full().on(Some(Cpu(cpu))).during(Some(Nanos(1000)), Some(Nanos(1010)));
        let mut text = Vec::new();
        write_gaps(&mut text, &(0..20).map(on).collect::<Vec<_>>(), None).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert!(text.lines().count() == 2 && text.contains("(20 times, 200 ns, from"), "{text}");
    }
}
