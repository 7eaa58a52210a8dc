//! Recording through the kernel's own PT driver, held to the lab's truth.

mod answers;
mod audit;
mod awkward;
mod calls;
mod check;
mod code_that_ran;
mod coroutines;
mod debugger;
mod durations;
mod exact;
mod gaps;
mod generated;
mod guests;
mod hosts;
mod kernel;
mod kernels;
mod linux_guests;
mod live;
mod names;
mod perf;
mod privilege;
mod regions;
mod running;
mod scripts;
mod selections;
mod stacks;
mod triggers;
mod viewer;
mod waits;

use crate::support::{Output, Scratch};

/// Runs `perf record` of user code. It does without the kernel's symbols, which take seconds to read in the lab.
const PERF_RECORD: &str = "mount --bind /dev/null /proc/kallsyms; perf --buildid-dir cache record -q --no-bpf-event";

/// Starts tests/programs/phases.c as `$target`, and waits until it spins.
const START_PHASES: &str = "mkfifo /tmp/ready; ./phases >/tmp/ready & target=$!; read line </tmp/ready";

/// Shell functions that wait for a condition. If it never comes, the lab's timeout fails the test.
const WAITS: &str = r#"
    # Until the report of the growing recording has the function $1.
    await_function() { until ptscope report --json | grep -q "\"name\":\"$1\""; do sleep 0.1; done; }
    # Until the recording has stored a gap.
    await_gap() { until grep -qs '"kind":"gap"' ptscope.data/data; do sleep 0.1; done; }
    user_ticks() { cut -d' ' -f14 /proc/$1/stat; }
    # Until the process $1 has run its own code for $2 more hundredths of a second.
    await_running() { goal=$(($(user_ticks $1) + $2)); until [ $(user_ticks $1) -ge $goal ]; do sleep 0.1; done; }
"#;

/// Runs a script in the lab that reads `ptscope.data` while it grows. It has `WAITS`, also as the file `./waits`.
fn lab_with_waits(scratch: &Scratch, options: &str, script: &str) -> Output {
    std::fs::write(scratch.path("waits"), WAITS).unwrap();
    scratch.lab_with_aslr(options, &format!("rm -rf ptscope.data; . ./waits\n{script}"))
}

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

/// Holds our list to that in `branches.txt`, one CPU after the other.
/// Nothing in a trace tells its end from an interrupt.
#[track_caller]
fn assert_branches_are_true(scratch: &Scratch, input: &str) {
    let truth = scratch.read("branches.txt").replace(" end ", " interrupt ");
    let mut lists = [branches(scratch, input), truth.lines().map(String::from).collect()];
    lists.iter_mut().for_each(|list| list.sort_by_key(|line| line.as_bytes()[0]));
    assert_same(&lists[0], &lists[1], input);
}
