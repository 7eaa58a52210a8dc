//! Runs the scenarios in `tests/scenarios`: records in; stacks, calls and gaps out. Its README gives the format.

mod input;
mod outcome;
mod packets;
mod program;
mod properties;
pub mod stream;
mod text;

use std::fs;
use std::num::NonZeroUsize;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use input::{Cuts, Input};
use outcome::Outcome;
use text::Scenario;

/// The sections in which the order of lines means something.
const ORDERED: [&str; 2] = ["timed", "order"];

#[test]
fn each_scenario_gives_what_it_expects() {
    let failures: Vec<String> = std::thread::scope(|scope| {
        let threads = Vec::from_iter(files().into_iter().map(|path| scope.spawn(move || failures_in(&path))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{} failed (- expected, + found)\n\n{}", failures.len(), failures.join("\n"));
}

fn failures_in(path: &Path) -> Vec<String> {
    let file = path.file_name().unwrap().display();
    let scenarios = text::parse(&fs::read_to_string(path).unwrap());
    assert!(!scenarios.is_empty(), "{file} holds no scenario");
    let mut failures = Vec::new();
    for scenario in scenarios {
        let result = catch_unwind(|| check(&scenario)).unwrap_or_else(|_| Err("it panicked, see above".into()));
        if let Err(why) = result {
            failures.push(format!("{file}:{}: {}\n{why}", scenario.line, scenario.name));
        }
    }
    failures
}

fn files() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios");
    let mut paths: Vec<PathBuf> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "txt"));
    assert!(!paths.is_empty(), "{} holds no scenarios", folder.display());
    paths.sort();
    paths
}

/// Decodes `scenario` in every way, none of which may change the answer.
fn check(scenario: &Scenario) -> Result<(), String> {
    assert!(scenario.expected.contains_key("stacks"), "every scenario gives its stacks");
    for cuts in [Cuts::AsWritten, Cuts::AtEveryPsb] {
        let input = Input::new(scenario, cuts);
        let mut outcomes = Vec::new();
        for jobs in [1, 3].map(|jobs| NonZeroUsize::new(jobs).unwrap()) {
            outcomes.push((format!("profile, {jobs} jobs"), outcome::profile(&input, jobs)));
            outcomes.push((format!("single calls, {jobs} jobs"), outcome::single_calls(&input, jobs)));
        }
        // Which pieces lie outside a selection depends on the cuts, and so does what is seen without them.
        if input.selection.is_everything() || scenario.expected.contains_key("seen") {
            outcomes.push(("as seen".into(), outcome::seen(&input)));
        }
        outcomes.push(("walk".into(), outcome::walk(&input)));
        if let Some(interval) = input.interval {
            outcomes.push(("intervals".into(), outcome::intervals(&input, interval)));
        }

        for section in scenario.expected.keys() {
            let is_checked = outcomes.iter().any(|(_, outcome)| outcome.contains_key(section.as_str()));
            assert!(is_checked, "nothing checks the section `{section}`");
        }
        for (way, outcome) in &outcomes {
            let differences = compare(scenario, outcome, &outcomes[0].1);
            if !differences.is_empty() {
                return Err(format!("  ({way}; cuts {cuts:?})\n{differences}"));
            }
        }
    }
    Ok(())
}

/// Holds each section of `outcome` to the scenario, or to `first` where the scenario does not give it.
fn compare(scenario: &Scenario, outcome: &Outcome, first: &Outcome) -> String {
    let mut differences = String::new();
    for (&section, found) in outcome {
        let fallback = first.get(if section == "seen" { "stacks" } else { section });
        let Some(expected) = scenario.expected.get(section).or(fallback) else { continue };
        let mut expected = expected.clone();
        let mut found: Vec<String> = found.iter().map(|line| abridged(line, &expected).clone()).collect();
        if !ORDERED.contains(&section) {
            expected.sort();
            found.sort();
        }
        if found != expected {
            differences += &format!("  {section}\n{}", diff(&expected, &found));
        }
    }
    differences
}

/// An expected line that ends in `...` stands for any with the same start.
fn abridged<'a>(line: &'a String, expected: &'a [String]) -> &'a String {
    let stands_for_it = |other: &&String| other.strip_suffix("...").is_some_and(|start| line.starts_with(start));
    expected.iter().find(stands_for_it).unwrap_or(line)
}

fn diff(mut expected: &[String], mut found: &[String]) -> String {
    let mut text = String::new();
    loop {
        let (sign, line) = match (expected.first(), found.first()) {
            (None, None) => return text,
            (Some(line), Some(other)) if line == other => (' ', line),
            (Some(line), _) if !found.contains(line) => ('-', line),
            (Some(line), None) => ('-', line),
            (_, Some(line)) => ('+', line),
        };
        text += &format!("  {sign} {line}\n");
        if sign != '+' {
            expected = &expected[1..];
        }
        if sign != '-' {
            found = &found[1..];
        }
    }
}
