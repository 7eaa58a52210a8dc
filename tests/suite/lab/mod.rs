//! Recording through the kernel's own PT driver, held to the lab's truth.

mod awkward;
mod calls;
mod check;
mod exact;
mod gaps;
mod generated;
mod guests;
mod kernel;
mod live;
mod perf;
mod running;
mod stacks;

use crate::support::Scratch;

/// Starts tests/programs/phases.c as `$target`, and waits until it spins.
const START_PHASES: &str = "mkfifo /tmp/ready; ./phases >/tmp/ready & target=$!; read line </tmp/ready";

/// Our listing as the lab writes its own: `cpu kind from to`. A trace that follows a thread has no CPUs.
fn branches(scratch: &Scratch, input: &str) -> Vec<String> {
    let listing = scratch.sh(&format!("ptscope script --show branches {input}")).succeeded().stdout;
    let reduce = |line: &str| {
        assert!(!line.trim_start().starts_with("[unknown]"), "the thread has no name: {line}");
        let ((before, rest), cpu) =
            (line.split_once(": ").unwrap(), line.split_once(" [").map(|(_, rest)| rest[..3].parse::<u32>()));
        let (from, to) = rest.split_once(" => ").unwrap_or_else(|| panic!("{before}: {rest}"));
        let from: Vec<&str> = from.split_whitespace().collect();
        format!("{} {} {} {}", cpu.and_then(Result::ok).unwrap_or(0), from[0], from[1], to.split(' ').next().unwrap())
    };
    listing.lines().filter(|line| !line.starts_with('#')).map(reduce).collect()
}

#[track_caller]
fn assert_same(ours: &[String], theirs: &[String], what: &str) {
    assert_eq!(ours.iter().zip(theirs).enumerate().find(|(_, (ours, theirs))| ours != theirs), None, "{what}");
    assert!(ours.len() == theirs.len() && !ours.is_empty(), "{what}: {} and {}", ours.len(), theirs.len());
}

/// Holds our list to that in `branches.txt`, one CPU after the other. Nothing in a trace tells its end from an interrupt.
#[track_caller]
fn assert_branches_are_true(scratch: &Scratch, input: &str) {
    let truth = scratch.read("branches.txt").replace(" end ", " interrupt ");
    let mut lists = [branches(scratch, input), truth.lines().map(String::from).collect()];
    lists.iter_mut().for_each(|list| list.sort_by_key(|line| line.as_bytes()[0]));
    assert_same(&lists[0], &lists[1], input);
}
