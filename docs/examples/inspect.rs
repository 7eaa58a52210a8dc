//! `cargo run --example inspect -- RECORDING FUNCTION` says where a function is called from, how long its slowest call
//! took, and which of its instructions ran most.

use std::num::NonZeroUsize;

use ptscope::{Call, Instruction, Recording, Stack};

#[derive(Debug, Default)]
struct Findings {
    stacks: Vec<Stack>,
    calls: Vec<Call>,
    instructions: Vec<Instruction>,
    has_gaps: bool,
}

fn inspect(path: &str, function: &str) -> Result<Findings, ptscope::Error> {
    let jobs = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let mut found = Findings::default();
    let recording = Recording::open(path)?;
    recording.stacks(jobs, |stack| {
        if stack.frames.last().is_some_and(|innermost| innermost == function) {
            found.stacks.push(stack);
        }
    });
    recording.calls(jobs, function, |call| found.calls.push(call));
    let report = recording.instructions(jobs, |instruction| {
        if instruction.function == function {
            found.instructions.push(instruction);
        }
    });
    Ok(Findings { has_gaps: !report.gaps.is_empty(), ..found })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, function] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: inspect RECORDING FUNCTION".into());
    };
    let found = inspect(path, function)?;
    for stack in &found.stacks {
        println!("{} calls from {}", stack.calls, stack.frames.join(" > "));
    }
    if let Some(slowest) = found.calls.iter().filter_map(|call| call.duration_ns).max() {
        println!("the slowest took {slowest} ns");
    }
    if let Some(hottest) = found.instructions.iter().max_by_key(|instruction| instruction.count) {
        println!("the instruction at {} ran {} times", hottest.address, hottest.count);
    }
    if found.has_gaps {
        println!("the trace has gaps, so there may have been more");
    }
    Ok(())
}

/// The right numbers are those that an earlier release reported for the recording.
#[test]
fn stacks_calls_and_instructions_agree_with_the_report() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/4f70e99/family");
    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(format!("{folder}/report.json")).unwrap()).unwrap();
    let busiest = &report["functions"][0];
    let found = inspect(&format!("{folder}/ptscope.data"), busiest["name"].as_str().unwrap()).unwrap();
    assert_eq!(found.stacks.iter().map(|stack| stack.instructions).sum::<u64>(), busiest["instructions"]);
    assert_eq!(found.instructions.iter().map(|instruction| instruction.count).sum::<u64>(), busiest["instructions"]);
    assert_eq!(found.calls.iter().filter(|call| call.duration_ns.is_some()).count(), busiest["calls"]);
    assert!(busiest["calls"] != 0 && !found.has_gaps);
}
