//! The durations of a function's calls, and why the slowest was slow.

use std::collections::BTreeMap;

use super::format::{columns, count, counted, duration, percent, seconds};
use crate::profile::{Comparison, Latency, Percentiles, SingleCall};
use crate::units::Nanos;

const BAR_WIDTH: u64 = 40;
const MAX_DIFFERENCES: usize = 12;

/// The flags that cut a recording down to `call`. The range is half-open.
pub fn flags(call: &SingleCall) -> String {
    format!("--tid {} --time {},{}", call.tid, seconds(call.start_ns), seconds(call.end_ns + Nanos(1)))
}

/// The number of calls, their percentiles and a histogram.
pub fn spread_lines(latency: &Latency) -> Vec<String> {
    let cut = match latency.incomplete {
        0 => String::new(),
        cut => format!(", and {} more that a gap or an edge of the trace cuts", count(cut)),
    };
    let mut lines = vec![format!("{}: {}{cut}", latency.function, counted(latency.count, "call"))];
    if latency.count == 0 {
        return lines;
    }
    let row = |name: &str, Percentiles { p50_ns, p90_ns, p99_ns, max_ns }| {
        [p50_ns, p90_ns, p99_ns, max_ns].map(duration).into_iter().chain([name.to_owned()]).collect()
    };
    let rows = [
        ["p50", "p90", "p99", "max", ""].map(str::to_owned).to_vec(),
        row("elapsed", latency.elapsed),
        row("on a CPU", latency.on_cpu),
        row("off the CPU", latency.off_cpu),
    ];
    lines.extend(columns(&rows, &[9, 8, 8, 8]));
    lines.push(String::new());
    let most = latency.histogram.iter().map(|bucket| bucket.count).max().unwrap_or(1);
    let bars = latency.histogram.iter().map(|bucket| {
        let bar = "#".repeat((bucket.count * BAR_WIDTH).div_ceil(most) as usize);
        vec![duration(bucket.from_ns), "to".into(), duration(bucket.to_ns), count(bucket.count), bar]
    });
    lines.extend(columns(&bars.collect::<Vec<_>>(), &[9]));
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}

pub fn slowest_lines(latency: &Latency) -> Vec<String> {
    let cells =
        |call: &SingleCall| vec![duration(call.duration_ns), duration(call.off_cpu_ns), call.comm.clone(), flags(call)];
    let mut rows = vec![["slowest", "off CPU", "thread", "to see it"].map(str::to_owned).to_vec()];
    rows.extend(latency.slowest.iter().map(cells));
    columns(&rows, &[9])
}

pub fn comparison_lines(Comparison { calls, slowest, typical, differences }: &Comparison) -> Vec<String> {
    let describe = |kind: &str, call: &SingleCall| {
        format!("{kind} {:>8}  in {}  {}", duration(call.duration_ns), call.comm, flags(call))
    };
    let mut lines = vec![format!("{}: {}", slowest.function, counted(*calls, "call")), describe("slowest", slowest)];
    lines.push(match typical {
        Some(typical) => describe("typical", typical),
        None => "there is no other call to compare it with".into(),
    });
    if differences.is_empty() {
        return lines;
    }
    let kinds = |spent: Vec<(&'static str, Nanos)>| {
        let mut spent: Vec<_> = spent.into_iter().filter(|&(_, span)| span != Nanos(0)).collect();
        spent.sort_by_key(|&(_, span)| std::cmp::Reverse(span));
        spent.iter().map(|&(words, span)| format!("{words} {}", duration(span))).collect::<Vec<_>>().join(", ")
    };
    let whole = differences.iter().map(|row| (row.slow_ns - row.typical_ns).0).sum();
    let mut rows = vec![["extra", "share", "slowest", "typical", "where"].map(str::to_owned).to_vec()];
    let mut totals = BTreeMap::new();
    for row in differences {
        let Some((function, callers)) = row.path.split_last() else { continue };
        let spent: Vec<_> = row.kinds.iter().map(|(kind, &span)| (kind.words(), span - row.typical_ns)).collect();
        for &(words, span) in &spent {
            totals.entry(words).and_modify(|sum| *sum = *sum + span).or_insert(span);
        }
        let from = if callers.is_empty() { String::new() } else { format!(", from {}", callers.join(" > ")) };
        let extra = row.slow_ns - row.typical_ns;
        let typical = if row.is_new { "never".into() } else { duration(row.typical_ns) };
        rows.push(vec![
            duration(extra),
            percent(extra.0, whole),
            duration(row.slow_ns),
            typical,
            format!("{function}{from}: {}", kinds(spent)),
        ]);
    }
    lines.push(String::new());
    lines.extend(columns(&rows[..rows.len().min(1 + MAX_DIFFERENCES)], &[8, 6, 8, 8]));
    lines.extend([String::new(), format!("in all: {}", kinds(totals.into_iter().collect()))]);
    lines
}
