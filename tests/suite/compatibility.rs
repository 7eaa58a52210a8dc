//! Recordings that earlier versions made must still read the same. See tests/recordings/README.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{ROOT, Report, Scratch};

/// A folder with a recording and what its own version made of it.
struct Case(PathBuf);

impl Case {
    fn named(name: &str) -> Case {
        Case(Path::new(ROOT).join("tests/recordings/4f70e99").join(name))
    }

    /// Those of every version.
    fn all() -> Vec<Case> {
        let folders = |parent: PathBuf| {
            parent.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir())
        };
        let cases: Vec<Case> = folders(Path::new(ROOT).join("tests/recordings")).flat_map(folders).map(Case).collect();
        assert!(!cases.is_empty());
        cases
    }

    fn all_with(file: &str) -> Vec<Case> {
        let mut cases = Case::all();
        cases.retain(|case| case.0.join(file).exists());
        assert!(!cases.is_empty());
        cases
    }

    fn name(&self) -> String {
        self.0.strip_prefix(ROOT).unwrap().display().to_string()
    }

    fn input(&self) -> String {
        format!("-i '{}'", self.0.join("ptscope.data").display())
    }

    fn open(&self) -> ptscope::Recording {
        ptscope::Recording::open(self.0.join("ptscope.data")).unwrap()
    }

    fn expected(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file)).unwrap()
    }

    fn expected_report(&self) -> Report {
        let mut report: Value = serde_json::from_str(&self.expected("report.json")).unwrap();
        if self.0.join("corrections.json").exists() {
            let corrections: BTreeMap<String, Value> =
                serde_json::from_str(&self.expected("corrections.json")).unwrap();
            for (pointer, value) in corrections {
                *report.pointer_mut(&pointer).unwrap() = value;
            }
        }
        Report(report)
    }

    /// The true stack of each function whose callers the old version did not know.
    fn callers(&self) -> BTreeMap<String, String> {
        fs::read(self.0.join("callers.json")).map(|text| serde_json::from_slice(&text).unwrap()).unwrap_or_default()
    }

    fn expected_stacks(&self) -> String {
        if self.callers().is_empty() {
            return self.expected("stacks.folded");
        }
        let mut stacks = BTreeMap::<String, u64>::new();
        for (stack, count) in self.expected("stacks.folded").lines().filter_map(|line| line.rsplit_once(' ')) {
            let complete = |stack: String, (function, callers): (String, String)| {
                stack.replace(&format!("[uncertain];{function}"), &callers)
            };
            *stacks.entry(self.callers().into_iter().fold(stack.into(), complete)).or_default() +=
                count.parse::<u64>().unwrap();
        }
        stacks.iter().map(|(stack, count)| format!("{stack} {count}\n")).collect()
    }

    #[track_caller]
    fn assert_report(&self, report: &Value) {
        assert_eq!(differences(&self.expected_report().0, report, "report"), [""; 0], "{}", self.name());
    }
}

/// Where `new` departs from `old`. Fields that only `new` has do not count.
fn differences(old: &Value, new: &Value, path: &str) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old
            .iter()
            .flat_map(|(key, old)| match new.get(key) {
                Some(new) => differences(old, new, &format!("{path}.{key}")),
                None => vec![format!("{path}.{key} is missing")],
            })
            .collect(),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => (0..old.len())
            .flat_map(|index| differences(&old[index], &new[index], &format!("{path}[{index}]")))
            .collect(),
        _ if old == new => Vec::new(),
        _ => vec![format!("{path} was {old}, and is {new}")],
    }
}

/// The counts that add up over the intervals of `live`, each under a name. Zeros are left out.
fn sums(reports: &[Report]) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    let mut add = |name: String, item: &Value, fields: &[&str]| {
        for field in fields {
            *sums.entry(format!("{field} of {name}")).or_default() += item[field].as_u64().unwrap_or(0);
        }
    };
    for report in reports {
        add(
            "all".into(),
            &report.0["totals"],
            &["instructions", "trace_bytes", "decoded_bytes", "target_ns", "cycles"],
        );
        for thread in report.list("threads") {
            add(format!("thread {}", thread["tid"]), thread, &["instructions"]);
        }
        for function in report.list("functions") {
            let name = format!("{} in {}", function["name"], function["object"]);
            add(name, function, &["instructions", "calls", "cycles"]);
        }
        for gap in report.list("gaps") {
            add(format!("{} gaps", gap["cause"]), gap, &["count", "duration_ns"]);
        }
    }
    sums.retain(|_, sum| *sum != 0);
    sums
}

fn warnings(reports: &[Report]) -> BTreeSet<&str> {
    reports.iter().flat_map(|report| report.list("warnings")).map(|warning| warning.as_str().unwrap()).collect()
}

fn causes(report: &Report) -> Vec<&str> {
    report.list("gaps").iter().map(|gap| gap["cause"].as_str().unwrap()).collect()
}

#[test]
fn only_a_new_field_is_no_difference() {
    let old = json!({"list": [{"count": 1, "time": null}]});
    assert!(differences(&old, &json!({"list": [{"count": 1, "time": null, "new": 2}]}), "").is_empty());
    for changed in [json!([{"count": 2, "time": null}]), json!([{"count": 1}]), json!([])] {
        assert_eq!(differences(&old, &json!({"list": changed}), "").len(), 1, "{changed}");
    }
}

#[test]
fn reports_keep_every_field_for_any_number_of_jobs() {
    let scratch = Scratch::new();
    for case in Case::all() {
        for jobs in [1, 3] {
            case.assert_report(&scratch.report(&format!("--jobs {jobs} {}", case.input())).0);
        }
    }
}

#[test]
fn stacks_stay_the_same() {
    let scratch = Scratch::new();
    for case in Case::all_with("stacks.folded") {
        scratch.sh(&format!("ptscope export --format folded -o stacks {}", case.input())).succeeded();
        assert_eq!(scratch.read("stacks"), case.expected_stacks(), "{}", case.name());
    }
}

#[test]
fn listings_of_calls_stay_the_same() {
    let scratch = Scratch::new();
    for case in Case::all_with("calls.txt") {
        let expected = std::fs::read_to_string(case.0.join("calls.txt")).unwrap();
        let listing = scratch.sh(&format!("ptscope script --show calls {}", case.input())).succeeded().stdout;
        // Callers that were not known add lines, and indent the others. The timed calls stay.
        let timed_calls = |listing: &str| {
            let timed = listing.lines().filter_map(|line| line.split_once(" µs "));
            timed.map(|(times, call)| format!("{times} µs {}\n", call.trim())).collect()
        };
        let [expected, listing] =
            [expected, listing].map(|text| if case.callers().is_empty() { text } else { timed_calls(&text) });
        assert_eq!(listing.lines().count(), expected.lines().count(), "{}", case.name());
        for (old, new) in expected.lines().zip(listing.lines()) {
            assert!(old == new || is_correction(old, new), "{}:\n{old}\n{new}", case.name());
        }
    }
}

/// Whether a line of a listing differs only where the old one was wrong: it gave a call within one step of the clock
/// no time, or missed the return from a signal handler or into unseen callers.
fn is_correction(old: &str, new: &str) -> bool {
    const DURATION_WIDTH: usize = 16;
    let split = |line: &str| {
        let (start, rest) = line.split_once(':').unwrap();
        let (duration, call) = rest.split_at(rest.char_indices().nth(DURATION_WIDTH).unwrap().0);
        [start, duration.trim(), call].map(str::to_owned)
    };
    let ([start, duration, call], [new_start, new_duration, new_call]) = (split(old), split(new));
    let is_short = duration == "0.000 µs" && (new_duration.starts_with('<') || new_duration == "unknown");
    start == new_start && ((is_short && call == new_call) || call == new_call + "  (its end was not seen)")
}

#[test]
fn the_intervals_of_a_replay_add_up_to_the_old_report() {
    let scratch = Scratch::new();
    for case in Case::all() {
        let script = format!("ptscope live --json --interval 10ms {}", case.input());
        let intervals = scratch.sh(&script).succeeded().json_lines();
        let expected = [case.expected_report()];
        assert_eq!(sums(&intervals), sums(&expected), "{}", case.name());
        assert_eq!(warnings(&intervals), warnings(&expected), "{}", case.name());
    }
}

#[test]
fn the_library_gives_the_old_report() {
    for case in Case::all() {
        let report = case.open().profile(NonZeroUsize::MIN);
        // Through text, so that both sides' floats are rounded by the same parser.
        case.assert_report(&serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap());
    }
}

#[test]
fn the_library_walks_the_instructions_and_gaps_of_the_old_report() {
    for case in Case::all() {
        let mut walked = BTreeMap::<u64, u64>::new();
        let gaps = case.open().walk(|thread, _| {
            *walked.entry(thread.tid.0.into()).or_default() += 1;
            ControlFlow::Continue(())
        });
        let expected = case.expected_report();
        let count = |thread: &Value| (thread["tid"].as_u64().unwrap(), thread["instructions"].as_u64().unwrap());
        assert_eq!(walked, expected.list("threads").iter().map(count).collect(), "{}", case.name());
        assert_eq!(differences(&expected.0["gaps"], &json!(gaps), "gaps"), [""; 0], "{}", case.name());
    }
}

// The numbers below come from tests/programs/freestanding.c and loop.S, and from no version's output.

#[test]
fn threads_signals_and_a_child_have_the_counts_of_their_source() {
    let scratch = Scratch::new();
    for (name, source) in [("family", "hardware"), ("family-cyc", "hardware"), ("family-software", "software")] {
        let input = Case::named(name).input();
        let report = scratch.report(&input);
        assert_eq!(report.0["source"], source);
        assert_eq!(report.0["totals"]["cycles"].is_u64(), name == "family-cyc");
        assert_eq!(report.list("threads").len(), 5, "{name}");
        assert_eq!(["worker", "counted", "on_signal"].map(|name| report.of(name, "calls")), [3, 60, 3], "{name}");

        let stacks = scratch.stacks(&input);
        assert_eq!(stacks.values().sum::<u64>(), report.exact_instructions());
        assert_eq!(stacks["freestanding;start_thread;worker;repeat;counted"], 60, "{name}");
        assert_eq!(stacks["freestanding;_start;run;signals;[signal];on_signal;handled"], 3, "{name}");
        assert_eq!(stacks["loop;_start;spin"], 3 * 500 + 1, "{name}");
    }
    assert_eq!(scratch.report(&Case::named("broadwell").input()).exact_instructions(), 3 * 500 + 9);
}

#[test]
fn generated_code_has_the_counts_of_its_source() {
    let scratch = Scratch::new();
    for (name, function, calls, length) in
        [("perf-map", "looper", 100, 12), ("jitdump", "first", 100, 2), ("jitdump", "second", 50, 12)]
    {
        let report = scratch.report(&Case::named(name).input());
        assert_eq!(report.of(function, "calls"), calls, "{function}");
        assert_eq!(report.of(function, "instructions"), calls * length, "{function}");
        assert!(causes(&report).is_empty(), "{name}");
    }
}

#[test]
fn gaps_hide_what_the_source_runs_in_them() {
    let scratch = Scratch::new();
    let stopped = scratch.report(&Case::named("stopped").input());
    assert_eq!(["before", "hidden", "after"].map(|name| stopped.of(name, "calls")), [100, 0, 100]);
    assert_eq!(BTreeSet::from_iter(causes(&stopped)), ["stopped"].into());

    let full = scratch.report(&Case::named("buffer-full").input());
    assert_eq!(full.of("before", "calls"), 100);
    assert!((1..1_000_000).contains(&full.of("counted", "calls")));
    assert_eq!(causes(&full), ["buffer-full"]);

    let input = Case::named("snapshot").input();
    let snapshot = scratch.report(&input);
    assert_eq!(["before", "after", "fatal"].map(|name| snapshot.of(name, "calls")), [0, 100, 1]);
    assert_eq!(causes(&snapshot), ["stopped"]);
    assert!(
        scratch.stacks(&input).iter().any(|(stack, &count)| stack.ends_with(";crash;repeat;after") && count == 100)
    );
}
