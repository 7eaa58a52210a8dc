//! Decodes a scenario's input in each of the product's ways, and writes the results as a scenario would.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::RwLock;
use std::time::Duration;

use serde::Serialize;

use super::input::Input;
use crate::analysis::{Latencies, Latency, Untimed, Weight};
use crate::code::Space;
use crate::profile::{FunctionTotals, IntervalObserver, Profile, Report};
use crate::pt::clock::Conversion;
use crate::session::{Control, Watching};
use crate::stacks::{Activity, Boundary, Call, Detail, Observer, Serial, Slice, ThreadInfo};
use crate::stream::Gap;
use crate::units::{Cpu, Nanos, Ticks, Tid};
use crate::view::export::folded;

/// The lines of each section.
pub type Outcome = BTreeMap<&'static str, Vec<String>>;

pub fn profile(input: &Input, jobs: NonZeroUsize) -> Outcome {
    let mut with_stacks = input.recording().decode(jobs, Detail::STACKS, &mut ());
    let [table, tree] = [input.recording().profile(jobs), with_stacks.report()].map(|report| json(&report));
    assert_eq!(table, tree, "the table needs no tree");
    describe(with_stacks)
}

/// The stacks without the callers that other flow shows, as a pipe gives them.
pub fn seen(input: &Input) -> Outcome {
    let profile = input.recording().without_callers().decode(NonZeroUsize::MIN, Detail::STACKS, &mut ());
    Outcome::from([("seen", describe(profile).remove("stacks").unwrap())])
}

fn json(value: &impl Serialize) -> serde_json::Value {
    serde_json::to_value(value).unwrap()
}

pub fn single_calls(input: &Input, jobs: NonZeroUsize) -> Outcome {
    let latencies = Latencies::new("*".into(), Conversion::IDENTITY);
    let mut log = CallLog { open: BTreeMap::new(), lines: Vec::new(), latencies };
    let mut outcome = describe(input.recording().decode(jobs, Detail::ALL_CALLS, &mut log));
    assert!(log.open.values().all(Vec::is_empty), "each slice that is entered is left");
    log.lines.sort();
    outcome.insert("timed", log.lines.into_iter().map(|(_, line)| line).collect());
    let latencies = log.latencies.summary();
    let names = latencies.iter().map(|latency| without_space(&latency.function));
    if input.selection.spaces.is_empty() {
        let line = |each: &Latency| format!("{} {}", without_space(&each.function), each.count + each.incomplete);
        let [mut reported, mut counted] = [latencies.iter().map(line).collect(), outcome["calls"].clone()];
        reported.sort();
        counted.sort();
        assert_eq!(reported, counted, "each call is reported once, timed or not");
    }
    for name in names.chain(["*"]) {
        let is_named = |latency: &&Latency| name == "*" || without_space(&latency.function) == name;
        let expected: Vec<_> = latencies.iter().filter(is_named).collect();
        assert_eq!(json(&latencies_of(name, input, jobs)), json(&expected), "{name} needs no other function's calls");
    }
    outcome.insert("latency", latencies.iter().map(latency_line).collect());
    outcome.insert("slowest", latencies.iter().filter(|latency| latency.count != 0).map(slowest_line).collect());
    outcome
}

fn without_space(label: &str) -> &str {
    label.split_once(" [").map_or(label, |(name, _)| name)
}

fn latencies_of(name: &str, input: &Input, jobs: NonZeroUsize) -> Vec<Latency> {
    let mut latencies = Latencies::new(name.into(), Conversion::IDENTITY);
    input.recording().decode(jobs, Detail::calls_of(&name.into()), &mut latencies);
    latencies.summary()
}

/// The way of listings, which has one thread and no stacks.
pub fn walk(input: &Input) -> Outcome {
    let mut tids = Vec::new();
    let gaps = input.recording().walk(|thread, address| {
        if input.selection.has_space(if address.is_kernel() { Space::Kernel } else { Space::User }) {
            tids.push(thread.known().map(|thread| thread.tid));
        }
        ControlFlow::Continue(())
    });
    let turns = || tids.chunk_by(|a, b| a == b).map(|turn| (turn[0], turn.len() as u64));
    Outcome::from([
        ("order", turns().map(|(tid, instructions)| format!("{} {instructions}", known(tid))).collect()),
        ("threads", thread_lines(turns())),
        ("gaps", gaps.iter().map(gap_line).collect()),
    ])
}

/// The way of a replay on the live screen.
pub fn intervals(input: &Input, interval: Duration) -> Outcome {
    let watching = Watching {
        jobs: NonZeroUsize::MIN,
        interval,
        selection: input.selection.clone(),
        detail: &RwLock::default(),
        history: None,
    };
    let mut reports = Reports(Vec::new());
    input.recording().replay(watching, &Control::default(), &mut reports);
    let mut lines = Vec::new();
    for (report, number) in reports.0.iter().zip(1..) {
        lines.extend(report.functions.iter().map(|function| format!("{number}: {}", time_line(function))));
    }
    let threads = reports.0.iter().flat_map(|report| &report.threads);
    Outcome::from([
        ("intervals", lines),
        ("threads", thread_lines(threads.map(|thread| (thread.tid, thread.instructions)))),
    ])
}

struct Reports(Vec<Report>);

impl Observer for Reports {}

impl IntervalObserver for Reports {
    fn interval(&mut self, profile: &mut Profile, _: Option<Nanos>) {
        self.0.push(profile.report());
    }
}

/// The slices that a task has entered and not left, with their time off the CPU.
type OpenSlices = Vec<(Serial, Ticks)>;

struct CallLog {
    open: BTreeMap<(Tid, Option<Cpu>), OpenSlices>,
    /// Each after its thread, its start and its serial number.
    lines: Vec<((Tid, Nanos, Serial), String)>,
    latencies: Latencies,
}

impl CallLog {
    fn open(&mut self, info: &ThreadInfo<'_>) -> &mut OpenSlices {
        // The idle tasks share an id.
        self.open.entry((info.thread.tid, info.cpu.filter(|_| info.thread.tid == Tid(0)))).or_default()
    }
}

impl Observer for CallLog {
    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        self.latencies.call(call, info);
    }

    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        self.open(info).push((slice.serial, Ticks(0)));
    }

    fn spend(&mut self, activity: Activity, ticks: Ticks, _: u64, info: &mut ThreadInfo<'_>) {
        for (_, off_cpu) in self.open(info).iter_mut().filter(|_| activity == Activity::OffCpu) {
            *off_cpu += ticks;
        }
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let entered = self.open(info).pop_if(|(serial, _)| *serial == slice.serial);
        assert!(entered.is_some() || slice.opening == Boundary::Unseen, "stays nest");
        let [start, end] = [slice.start, slice.end].map(|time| Conversion::IDENTITY.nanos(time).unwrap_or_default());
        let [opening, closing] = [slice.opening, slice.closing].map(|boundary| match boundary {
            Boundary::Seen => "",
            Boundary::Switch => "~",
            Boundary::Unseen => "?",
        });
        let tid = info.thread.tid;
        let indent = if slice.depth < 16 { ". ".repeat(slice.depth) } else { format!(".*{} ", slice.depth) };
        let function = info.catalog.function(slice.function).label();
        let mut line = format!("{tid} {indent}{function} {opening}{start}..{end}{closing}");
        if let Some((_, Ticks(off_cpu @ 1..))) = entered {
            line += &format!(" off-cpu {off_cpu}");
        }
        self.lines.push(((tid, start, slice.serial), line));
    }
}

fn describe(mut profile: Profile) -> Outcome {
    let mut stacks = Vec::new();
    folded::write(&mut stacks, &mut profile, &Default::default(), Weight::Instructions).unwrap();
    let report = profile.report();
    let functions = || report.functions.iter();
    let instructions: u64 = functions().map(|function| function.instructions).sum();
    assert_eq!(instructions, report.totals.instructions, "the functions add up to the total");

    let called = functions().filter(|function| function.calls != Some(0));
    Outcome::from([
        ("stacks", stack_lines(str::from_utf8(&stacks).unwrap())),
        ("calls", called.map(|function| format!("{} {}", function.name, known(function.calls))).collect()),
        ("times", functions().map(time_line).collect()),
        ("elapsed", functions().map(elapsed_line).chain(division_line(&report)).collect()),
        ("exits", functions().filter_map(exit_line).collect()),
        ("threads", thread_lines(report.threads.iter().map(|thread| (thread.tid, thread.instructions)))),
        ("gaps", report.gaps.iter().map(gap_line).collect()),
        ("warnings", report.warnings.clone()),
        ("doubts", doubt_lines(&report)),
    ])
}

fn doubt_lines(report: &Report) -> Vec<String> {
    let counts = [("joined", report.totals.joined_instructions), ("undecided", report.totals.undecided_instructions)];
    let counts = counts.into_iter().filter(|&(_, count)| count != 0).map(|(name, count)| format!("{name} {count}"));
    let bounded = report.functions.iter().filter(|function| function.total_is_lower_bound);
    counts.chain(bounded.map(|function| format!("at least {}", function.name))).collect()
}

/// A deep recursion would fill a file, so stacks that differ only in its depth are summed as one: `main;f*5..900`.
fn stack_lines(folded: &str) -> Vec<String> {
    const MAX_SPELLED_OUT: usize = 4;
    // The least and the greatest depth, and the instructions, by the frames with `*` in place of the depth.
    let mut stacks = BTreeMap::<String, (usize, usize, u64)>::new();
    for line in folded.lines() {
        let (frames, instructions) = line.rsplit_once(' ').unwrap();
        let frames: Vec<&str> = frames.split(';').collect();
        let mut depth = 0;
        let mut shortened = Vec::new();
        for repeats in frames.chunk_by(|a, b| a == b) {
            if repeats.len() > MAX_SPELLED_OUT {
                depth += repeats.len();
                shortened.push(format!("{}*", repeats[0]));
            } else {
                shortened.push(repeats.join(";"));
            }
        }
        let (least, greatest, sum) = stacks.entry(shortened.join(";")).or_insert((depth, depth, 0));
        *least = depth.min(*least);
        *greatest = depth.max(*greatest);
        *sum += instructions.parse::<u64>().unwrap();
    }
    let line = |(frames, (least, greatest, sum)): (String, (usize, usize, u64))| {
        let depths = if least == greatest { format!("*{least}") } else { format!("*{least}..{greatest}") };
        format!("{} {sum}", frames.replace('*', &depths))
    };
    stacks.into_iter().map(line).collect()
}

fn known(value: Option<impl Display>) -> String {
    value.map_or("?".into(), |value| value.to_string())
}

fn thread_lines(parts: impl Iterator<Item = (Option<Tid>, u64)>) -> Vec<String> {
    let mut sums = BTreeMap::<_, u64>::new();
    for (tid, instructions) in parts {
        *sums.entry(tid).or_default() += instructions;
    }
    sums.into_iter().map(|(tid, instructions)| format!("{} {instructions}", known(tid))).collect()
}

fn time_line(function: &FunctionTotals) -> String {
    format!("{} self {} total {}", function.name, known(function.self_ns), known(function.total_ns))
}

fn elapsed_line(function: &FunctionTotals) -> String {
    let bound = if function.elapsed_is_lower_bound { "at least " } else { "" };
    format!("{} {bound}{}", function.name, known(function.elapsed_ns))
}

fn division_line(Report { totals, .. }: &Report) -> Option<String> {
    Some(format!("all {} traced {} off-cpu {}", totals.elapsed_ns?, known(totals.traced_ns), known(totals.off_cpu_ns)))
}

fn exit_line(function: &FunctionTotals) -> Option<String> {
    let exits = function.vm_exits.filter(|&exits| exits != 0)?;
    Some(format!("{} {exits} lasting {}", function.name, known(function.vm_exit_ns)))
}

fn latency_line(latency: &Latency) -> String {
    let Latency { function, count, untimed, elapsed, on_cpu, off_cpu, still_open, .. } = latency;
    let Untimed { gap, edge, open, stack_switch } = *untimed;
    let mut line = format!("{function} timed {count}");
    for (reason, calls) in [("gap", gap), ("edge", edge), ("switch", stack_switch), ("open", open)] {
        line.extend((calls != 0).then(|| format!(" {reason} {calls}")));
    }
    line.extend(still_open.first().map(|call| format!(" for {}", call.duration_ns)));
    if *count != 0 {
        line += &format!(" median {} max {}", elapsed.p50_ns, latency.slowest[0].duration_ns);
        line.extend(
            (elapsed.max_ns != latency.slowest[0].duration_ns).then(|| format!(" at-least {}", elapsed.max_ns)),
        );
        line.extend(on_cpu.zip(*off_cpu).map(|(on, off)| format!(" on-cpu {} off-cpu {}", on.max_ns, off.max_ns)));
    }
    line
}

fn slowest_line(latency: &Latency) -> String {
    let durations: Vec<String> = latency.slowest.iter().map(|call| call.duration_ns.to_string()).collect();
    format!("{} {}", latency.function, durations.join(" "))
}

fn gap_line(gap: &Gap) -> String {
    let mut words = vec![gap.cause.to_string()];
    words.extend(gap.cpu.map(|cpu| format!("cpu{cpu}")));
    words.extend(gap.tid.map(|tid| format!("thread{tid}")));
    words.push(format!("{}..{}", known(gap.start_ns), known(gap.end_ns)));
    if gap.count != 1 {
        words.push(format!("count {}", gap.count));
    }
    if gap.duration_ns != gap.start_ns.zip(gap.end_ns).map(|(start, end)| end - start) {
        words.push(format!("lasting {}", known(gap.duration_ns)));
    }
    words.join(" ")
}
