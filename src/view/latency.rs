//! The durations of a function's calls.

use std::collections::BTreeMap;

use super::format::{call_duration, columns, count, counted, duration, seconds};
use crate::analysis::{Latency, Percentiles, SingleCall, Untimed};
use crate::profile::ShortNames;
use crate::units::Nanos;

const BAR_WIDTH: u64 = 40;

/// The flags that cut a recording down to `call`. The range is half-open.
pub fn flags(call: &SingleCall) -> String {
    format!("--tid {} --time {},{}", call.tid, seconds(call.start_ns), seconds(call.end_ns + Nanos(1)))
}

/// `3 cut by a gap, 1 still open`; `oldest` is the greatest age among the latter.
pub fn reasons(Untimed { gap, edge, open, stack_switch }: Untimed, oldest: Option<Nanos>) -> String {
    let age = oldest.map(|age| format!(" after {}{}", if open == 1 { "" } else { "up to " }, duration(age)));
    let reasons = [
        (gap, "cut by a gap"),
        (edge, "cut by an edge of the trace"),
        (open, &format!("still open{}", age.unwrap_or_default())),
        (stack_switch, "across a stack switch that the trace does not settle"),
    ];
    let given = reasons.iter().filter(|&&(calls, _)| calls != 0);
    given.map(|&(calls, words)| format!("{} {words}", count(calls))).collect::<Vec<_>>().join(", ")
}

/// `20 calls`, or `20 calls, 16 timed; 4 cut by a gap`.
pub fn calls_and_reasons(timed: u64, untimed: Untimed, oldest: Option<Nanos>) -> String {
    let calls = counted(timed + untimed.total(), "call");
    match untimed.total() {
        0 => calls,
        _ => format!("{calls}, {} timed; {}", count(timed), reasons(untimed, oldest)),
    }
}

/// Each with what to call it. Functions of one name are told apart by where they are.
pub fn titled<'a>(all: &'a [Latency], names: &'a ShortNames<'_>) -> impl Iterator<Item = (String, &'a Latency)> {
    let mut namesakes = BTreeMap::<&str, usize>::new();
    for latency in all {
        *namesakes.entry(&latency.function).or_default() += 1;
    }
    all.iter().map(move |latency| match (names.of(&latency.function), namesakes[&*latency.function]) {
        (name, 1) => (name.to_owned(), latency),
        (name, _) => (format!("{name} at {} in {}", latency.address, latency.object), latency),
    })
}

/// The number of calls, their percentiles and a histogram. `name` is what to call the function.
pub fn spread_lines(latency: &Latency, name: &str, resolution: Option<Nanos>) -> Vec<String> {
    let oldest = latency.still_open.first().map(|call| call.duration_ns);
    let mut lines = vec![format!("{name}: {}", calls_and_reasons(latency.count, latency.untimed, oldest))];
    if latency.count + latency.incomplete == 0 {
        lines.push("it ran all the same: it was running before, or was entered by a jump into its middle".into());
    }
    if latency.count == 0 {
        lines.extend(
            latency
                .max_is_lower_bound
                .then(|| format!("the longest took at least {}", duration(latency.elapsed.max_ns))),
        );
        return lines;
    }
    let row = |name: &str, Percentiles { p50_ns, p90_ns, p99_ns, max_ns }, show: &dyn Fn(Nanos) -> String| {
        [p50_ns, p90_ns, p99_ns, max_ns].map(show).into_iter().chain([name.to_owned()]).collect()
    };
    let measured = |span| call_duration(span, resolution);
    let heading = ["p50", "p90", "p99", "max", ""].map(str::to_owned).to_vec();
    let mut rows: Vec<Vec<String>> = vec![heading, row("elapsed", latency.elapsed, &measured)];
    if latency.max_is_lower_bound {
        rows[1][3] = format!("≥{}", duration(latency.elapsed.max_ns));
    }
    rows.extend(latency.on_cpu.map(|times| row("on a CPU", times, &measured)));
    rows.extend(latency.off_cpu.map(|times| row("off the CPU", times, &time_away)));
    lines.extend(columns(&rows, &[9, 8, 8, 8]));
    if latency.off_cpu.is_none() {
        lines.push(
            "how much of that was on a CPU is not known: that needs the switches and the trace of all CPUs".into(),
        );
    }
    lines.push(String::new());
    let most = latency.histogram.iter().map(|bucket| bucket.count).max().unwrap_or(1);
    let bars = latency.histogram.iter().map(|bucket| {
        let bar = "#".repeat((bucket.count * BAR_WIDTH).div_ceil(most) as usize);
        let range = match bucket.from_ns {
            Nanos(0) => [String::new(), String::new(), measured(Nanos(0))],
            from => [duration(from), "to".into(), duration(bucket.to_ns)],
        };
        range.into_iter().chain([count(bucket.count), bar]).collect()
    });
    lines.extend(columns(&bars.collect::<Vec<_>>(), &[9]));
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}

/// Time off the CPU comes from the switch records, so zero is exact.
fn time_away(span: Nanos) -> String {
    if span == Nanos(0) { "none".into() } else { duration(span) }
}

/// A table of `calls`, whose durations have `title`. It is empty without any.
pub fn call_lines(title: &str, calls: &[SingleCall], resolution: Option<Nanos>) -> Vec<String> {
    let cells = |call: &SingleCall| {
        vec![
            call_duration(call.duration_ns, resolution),
            call.off_cpu_ns.map_or("-".into(), time_away),
            call.comm.clone(),
            flags(call),
        ]
    };
    let mut rows = vec![[title, "off CPU", "thread", "to see it"].map(str::to_owned).to_vec()];
    rows.extend(calls.iter().map(cells));
    if calls.is_empty() { Vec::new() } else { columns(&rows, &[9]) }
}
