//! A report as lines of plain text, which the live screen shares.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::format::{bytes, count, counted, duration, percent, seconds};
use super::source_label;
use crate::profile::{FunctionTotals, Report};
use crate::stream::{Cause, Gap};
use crate::units::Nanos;

/// More gaps than this are left to the JSON.
const MAX_GAPS: usize = 20;

/// The totals, in one line.
pub fn totals_line(report: &Report) -> String {
    let totals = report.totals;
    let decoded = if totals.trace_bytes == 0 {
        String::new()
    } else {
        format!(", {} decoded", percent(totals.decoded_bytes, totals.trace_bytes))
    };
    format!(
        "{} in {}; {} of trace{decoded}; {}",
        counted(totals.instructions, "instruction"),
        counted(report.threads.len() as u64, "thread"),
        bytes(totals.trace_bytes),
        match report.gaps.iter().fold(0, |sum: u64, gap| sum.saturating_add(gap.count)) {
            0 => "no gaps".to_owned(),
            gaps => counted(gaps, "gap"),
        },
    )
}

/// The heading and a line for each of the `limit` busiest functions.
pub fn function_lines(report: &Report, limit: usize) -> Vec<String> {
    let time = |span: Option<_>| span.map_or("-".to_owned(), duration);
    let cells = |function: &FunctionTotals| {
        let share = percent(function.instructions, report.totals.instructions);
        [share, count(function.instructions), count(function.calls), time(function.self_ns), time(function.total_ns)]
    };
    let shown = &report.functions[..limit.min(report.functions.len())];
    let heading = ["share", "instructions", "calls", "self", "total"].map(str::to_owned);
    let rows: Vec<[String; 5]> = [heading].into_iter().chain(shown.iter().map(cells)).collect();
    // Minimum widths keep the columns of a live view still.
    let widths = rows.iter().fold([6, 12, 9, 7, 7], |widths, row| {
        std::array::from_fn(|column| widths[column].max(row[column].chars().count()))
    });
    let names = ["function".to_owned()].into_iter().chain(shown.iter().map(name));
    let line = |(row, name): (&[String; 5], String)| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}  ")).chain([name]).collect()
    };
    rows.iter().zip(names).map(line).collect()
}

fn name(function: &FunctionTotals) -> String {
    let file = function.object.rsplit('/').next().unwrap_or_default();
    // A function without a symbol is named after its object already.
    match function.name.strip_prefix(file).is_some_and(|rest| rest.starts_with("+0x")) {
        true => function.name.clone(),
        false => format!("{}  ({file})", function.name),
    }
}

/// What a gap is, where and when, in one line.
pub fn gap_line(gap: &Gap) -> String {
    let facts = [
        (gap.count > 1).then(|| format!("{} times", count(gap.count))),
        gap.cpu.map(|cpu| format!("CPU {cpu}")),
        gap.pid.map(|pid| format!("pid {pid}")),
        gap.duration_ns.map(duration),
        gap.start_ns.map(|start| match gap.end_ns.filter(|_| gap.cause.is_pause()) {
            Some(end) => format!("from {} to {}", seconds(start), seconds(end)),
            None => format!("from {}", seconds(start)),
        }),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let label = if gap.cause.is_pause() { format!("PAUSED, {}", gap.cause) } else { gap.cause.to_string() };
    match facts.is_empty() {
        true => format!("{label}: {}", gap.detail),
        false => format!("{label}: {} ({facts})", gap.detail),
    }
}

/// What share of the target's time lies outside the gaps, and what each cause took. `None` if that is not known.
pub fn coverage_line(gaps: &[Gap], target: Option<Nanos>) -> Option<String> {
    let mut by_cause = BTreeMap::<Cause, u64>::new();
    for gap in gaps {
        let lost = by_cause.entry(gap.cause).or_default();
        *lost = lost.saturating_add(gap.duration_ns?.0);
    }
    let (target, lost) =
        (target.filter(|_| !gaps.is_empty())?.0, by_cause.values().fold(0, |sum: u64, &lost| sum.saturating_add(lost)));
    let causes = by_cause.iter().map(|(cause, &lost)| format!("{cause} {}", percent(lost.min(target), target)));
    let covered = percent(target.saturating_sub(lost.max(1)), target);
    Some(format!("covered {covered} of the target's time; lost to {}", causes.collect::<Vec<_>>().join(", ")))
}

/// Each gap, and each remedy once.
pub fn write_gaps(out: &mut impl Write, gaps: &[Gap], target: Option<Nanos>) -> io::Result<()> {
    coverage_line(gaps, target).into_iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    let mut shown: Vec<&Gap> = gaps.iter().take(MAX_GAPS).collect();
    shown.sort_by_key(|gap| (gap.cause, &gap.remedy));
    for group in shown.chunk_by(|a, b| a.remedy == b.remedy) {
        group.iter().try_for_each(|gap| writeln!(out, "  {}", gap_line(gap)))?;
        writeln!(out, "    remedy: {}", group[0].remedy)?;
    }
    if gaps.len() > MAX_GAPS {
        writeln!(out, "  and {} more, which `ptscope report --json` lists", gaps.len() - MAX_GAPS)?;
    }
    Ok(())
}

/// The whole of `report`, with its `limit` busiest functions. Gaps come before the table that they qualify.
pub fn write(out: &mut impl Write, title: &str, report: &Report, limit: usize) -> io::Result<()> {
    writeln!(out, "{title}\nsource: {}\n{}", source_label(report.source), totals_line(report))?;
    write_gaps(out, &report.gaps, report.totals.target_ns)?;
    if !report.functions.is_empty() {
        writeln!(out)?;
        function_lines(report, limit).iter().try_for_each(|line| writeln!(out, "{line}"))?;
    }
    if report.functions.len() > limit {
        writeln!(out, "and {}", counted((report.functions.len() - limit) as u64, "more function"))?;
    }
    Ok(())
}
