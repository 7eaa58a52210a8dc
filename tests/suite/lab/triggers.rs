//! `record --when` by probes, held to programs whose slow calls are known.

use crate::support::{AS_NOBODY, Output, Scratch};

const MS: u64 = 1_000_000;

/// Runs `command` as a user without privilege, in a copy of the scratch folder, and brings back what is new there.
fn as_nobody(scratch: &Scratch, options: &str, command: &str) -> Output {
    let script = format!(
        "shared=$PWD; cp -r . /tmp/own; cp $(command -v ptscope) /tmp/own; cd /tmp/own; chmod -R a+rwx .
        echo 2 >/proc/sys/kernel/perf_event_paranoid
        {AS_NOBODY} env HOME=/tmp ./{command}; rm ptscope; cp -rn . $shared"
    );
    scratch.lab(options, &script).succeeded()
}

/// What `explain` says of the slowest call: its duration, whether it is still open, and the largest difference.
fn explained(scratch: &Scratch, recording: &str, function: &str) -> (u64, bool, serde_json::Value) {
    let lines = scratch.sh(&format!("ptscope explain --json -i {recording} {function}")).succeeded().json_lines();
    let comparison = &lines[0].0;
    let duration = comparison["slowest"]["duration_ns"].as_u64().unwrap();
    (duration, comparison["slowest_is_open"] == true, comparison["differences"][0].clone())
}

/// The first integer argument of each hit.
fn first_arguments(output: &Output) -> Vec<&str> {
    output.stderr.lines().filter_map(|line| line.split_once("its integer arguments: ")?.1.split(',').next()).collect()
}

#[test]
#[ignore = "a test of load; scripts/check-kernels runs it"]
fn under_a_flood_an_ordinary_user_catches_every_slow_call_whole() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let command = "ptscope record --aux-size 2M --when 'handle > 1500ms' --hits 20 -o hit -- ./flood";
    let output = as_nobody(scratch.build("flood", "flood.c", ""), "--cpus=2", command);
    let slow = Vec::from_iter((0..20).map(|hit| (5 * hit + 4).to_string()));
    assert_eq!(first_arguments(&output), slow, "{}", output.stderr);
    assert!(!output.stderr.contains("not in its trace"), "{}", output.stderr);
    output.said("by 2 breakpoints").said(": 4, 2, 3, 4, 5, 6\n").said("handle: 100 calls; p50");
    for hit in 1..=20 {
        let input = if hit == 1 { "-i hit".to_owned() } else { format!("-i hit.{hit}") };
        let report = scratch.report(&format!("{input} --latency handle"));
        assert!(report.latency()["max_ns"].as_u64() > Some(1600 * MS), "{hit}: {}", report.0);
        let slowest = &report.latency()["slowest"][0];
        let seconds = |field: &str, more| format!("{:.9}", (slowest[field].as_u64().unwrap() + more) as f64 / 1e9);
        let call = format!("--tid {} --time {},{}", slowest["tid"], seconds("start_ns", 0), seconds("end_ns", 1000));
        let report = scratch.report(&format!("{input} {call}"));
        assert_eq!(["early", "busy", "late"].map(|name| report.of(name, "calls")), [1000, 200_000, 1000], "{hit}");
    }
}

#[test]
fn a_slow_a_hanging_and_a_deep_call_are_caught_and_explained() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script =
        "for depth in 3 1100; do ptscope record -o $depth --when 'handle > 250ms' -- ./handler 0 $depth slow; done
        ./handler 4 3 hang & ptscope record -o hang --when 'handle > 250ms' --require-hit -p $!; kill $!";
    let output = scratch.build("handler", "handler.c", "").lab("", script).succeeded();
    assert_eq!(first_arguments(&output), ["10"; 3]);
    output.said("caught handle still open after 1.").said("11 calls, 10 timed; 1 still open");
    for (recording, least, is_open) in [("3", 300, false), ("1100", 300, false), ("hang", 1000, true)] {
        let (duration, was_open, difference) = explained(&scratch, recording, "handle");
        assert!(duration >= least * MS && was_open == is_open, "{recording}");
        assert!(difference["kinds"]["off-cpu"].as_u64() >= Some((least - 50) * MS), "{difference}");
    }

    // An open call does not last until the end of a selected time that outlasts the recording.
    let longest = |time: &str| scratch.report(&format!("-i hang --latency handle {time}")).latency()["max_ns"].as_u64();
    assert!(longest("") >= Some(1000 * MS));
    assert_eq!([longest("--time 1,"), longest("--time 1,9999")], [longest(""); 2]);

    let report = scratch.sh("ptscope report -i 3").succeeded().stdout;
    assert!(report.matches("only the stretch around a hit").count() == 1 && !report.contains("PAUSED"), "{report}");

    // `descend` hangs too, but what the probes saw of `handle` must not pass for a call of that.
    assert!(explained(&scratch, "hang", "descend").0 >= explained(&scratch, "hang", "handle").0 + 20 * MS);
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn the_calls_of_fibers_and_goroutines_are_timed_by_their_own_returns() {
    let Some(scratch) = Scratch::with_lab().and(Scratch::with(&["go"])) else { return };
    scratch.build("fibers", "fibers.c", "").build("sleepers", "sleepers.go", "");
    let script = "ptscope record -o f --hits 99 --when 'handle > 79ms' -- ./fibers
        ptscope record -o g --hits 99 --when 'main.handle > 199ms' -- ./sleepers";
    let output = scratch.lab("", script).succeeded();
    // Every call that ends is a hit, so none was paired with another's return.
    for function in ["handle", "main.handle"] {
        assert_eq!(output.stderr.matches(&format!("caught {function} taking ")).count(), 16, "{}", output.stderr);
    }
    output.said("handle: 20 calls, 16 timed; 4 still open").said("main.handle: 16 calls; p50");
    assert!(explained(&scratch, "f", "handle").0 >= 80 * MS && explained(&scratch, "g.9", "main.handle").0 >= 200 * MS);
}

#[test]
fn a_goroutine_that_is_preempted_at_a_probe_neither_gains_a_call_nor_ends_one() {
    let Some(scratch) = Scratch::with_lab().and(Scratch::with(&["go"])) else { return };
    let script = "ptscope record --hits 9 --when 'main.nest > 3s' -- ./preempted";
    let output = scratch.build("preempted", "preempted.go", "").lab("", script).succeeded();
    let mut depths = first_arguments(&output);
    depths.sort();
    assert_eq!(depths, ["1", "2"], "{}", output.stderr);
    output.said("by 2 breakpoints").said("main.nest: 20,002 calls; p50").said("taken for Go's preemption");
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn many_exits_exceptions_tail_calls_recursion_and_late_libraries_give_the_one_slow_call() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("exits", "exits.cc", "").build("later.so", "exits.cc", "-shared -fPIC");
    let cases = [("ten", "ten"), ("throws", "throws"), ("tail", "tail"), ("recursion", "recursion")];
    for (how, function) in cases.into_iter().chain([("library", "later")]) {
        let script = format!("ptscope record -o {how} --hits 9 --when '{function} > 250ms' -- ./exits {how}");
        let output = scratch.lab("", &script).succeeded();
        assert_eq!(first_arguments(&output), ["12"], "{}", output.stderr);
        let calls = if how == "recursion" { 60 } else { 20 };
        output.said(&format!("by probes, with {calls} calls")).said(if how == "ten" {
            "11 uprobes"
        } else {
            "breakpoints"
        });
        let (duration, is_open, _) = explained(&scratch, how, function);
        assert!((300 * MS..1300 * MS).contains(&duration) && !is_open, "{how}");
    }
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn a_probe_that_fires_for_other_code_gives_no_hit_and_what_was_not_watched_is_said() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("exits", "exits.cc", "").build("later.so", "exits.cc", "-shared -fPIC");
    scratch.build("other.so", "exits.cc", "-shared -fPIC -Dlater=other");
    let record = |arguments: &str| scratch.lab("", &format!("ptscope record --require-hit {arguments}")).exited(124);
    record("--when 'shared > 250ms' -- ./exits shared").said("shared: 1 call; p50");
    record("--when 'later > 250ms' -- ./exits reload").said("before it had its probes").said("not watched may have");
    record("--when 'ten > 250ms' --paused -- ./exits ten").said("tracing began paused").said("it may have in the rest");
    record("--when 'ten > 250ms' -- sh -c 'sleep 9 &'").said("has left processes behind");
}

#[test]
fn a_kernel_function_is_caught_and_explained() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record --kernel --when 'do_nanosleep > 250ms' -- ./handler 0 3 slow
        cat /sys/kernel/tracing/kprobe_events";
    let output = scratch.build("handler", "handler.c", "").lab("", script).succeeded().said("kprobes");
    assert_eq!(output.stdout, "");
    assert!(!output.stderr.contains("not in its trace"), "{}", output.stderr);
    let (duration, _, difference) = explained(&scratch, "ptscope.data", "do_nanosleep");
    assert!(duration >= 299 * MS && difference["kinds"]["off-cpu"].as_u64() >= Some(250 * MS), "{difference}");
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn a_script_is_told_how_it_is_armed_and_whether_there_was_a_hit() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("exits", "exits.cc", "").build("handler", "handler.c", "").build("flood", "flood.c", "");
    let output = as_nobody(&scratch, "", "ptscope record --when 'ten > 250ms' -- ./exits ten");
    output.said("by decoding").said("uprobes need root; calls may be missed").said("caught ten taking");
    let output = scratch.lab("", "ptscope record -o no --require-hit --when hnadle -- sh -c 'exec ./handler 0 3 slow'");
    output.exited(124).said("did you mean handle");
    let output = scratch.lab("", "ptscope record -o no --require-hit --when 'handle > 9s' -- ./handler 0 3 slow");
    output.exited(124).said("handle: 20 calls; p50").said("since the slowest took");
    scratch.lab("", "ptscope record -o no --duration 4s --when 'busy > 9s' -- ./flood").said("busy is too hot");
    assert!(!scratch.path("no").exists());
}

#[test]
fn the_one_slow_call_of_a_hot_function_is_caught_among_sixteen_threads() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record --require-hit --when 'handle > 1500ms' -- ./often";
    scratch.build("often", "often.c", "").lab("", script).succeeded();
    let (duration, _, difference) = explained(&scratch, "ptscope.data", "handle");
    assert!(duration >= 2000 * MS && difference["path"][1] == "culprit", "{difference}");
}
