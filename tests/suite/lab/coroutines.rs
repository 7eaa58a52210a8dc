//! Goroutines and fibers: stacks against the programs' code, and durations against their own clocks.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::support::{Scratch, probes};

fn with_go() -> Option<Scratch> {
    Scratch::with_lab().and(Scratch::with(&["go"]))
}

/// The durations that a program has printed for `function`, the longest first.
fn own_durations(output: &str, function: &str) -> Vec<u64> {
    let mut durations: Vec<u64> =
        output.lines().filter_map(|line| line.strip_prefix(function)?.trim().parse().ok()).collect();
    durations.sort_by(|a, b| b.cmp(a));
    durations
}

fn durations(latency: &Value) -> Vec<u64> {
    latency["slowest"].as_array().unwrap().iter().map(|call| call["duration_ns"].as_u64().unwrap()).collect()
}

/// The program reads its clock just outside each call, so it may count a preemption more.
#[track_caller]
fn assert_agree(ours: &[u64], own: &[u64], least: u64) {
    const CLOCK_ERROR: f64 = 1.002;
    assert_eq!(ours.len(), own.len());
    assert!(
        ours.iter().zip(own).all(|(&ours, &own)| least <= ours && ours as f64 <= own as f64 * CLOCK_ERROR),
        "{ours:?} {own:?}"
    );
    assert!(ours.iter().zip(own).any(|(&ours, &own)| ours as f64 * 1.01 >= own as f64), "{ours:?} {own:?}");
}

/// For each function of `program`, those that objdump says it can call or jump to. `*` stands for any.
fn call_graph(scratch: &Scratch, program: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut graph = BTreeMap::<String, BTreeSet<String>>::new();
    let mut function = String::new();
    for line in scratch.sh(&format!("objdump -d --no-show-raw-insn {program}")).succeeded().stdout.lines() {
        let symbol = line.split_once(" <").map(|(_, rest)| rest.trim_end_matches([':', '>']));
        let instruction = line.split('\t').nth(1).unwrap_or_default();
        if line.ends_with(">:") {
            function = symbol.unwrap().to_owned();
        } else if instruction.starts_with("call") || instruction.starts_with('j') {
            let is_indirect = instruction.split_whitespace().nth(1).is_some_and(|target| target.starts_with('*'));
            let target = symbol.filter(|_| !is_indirect).map_or("*", |symbol| symbol.split("+0x").next().unwrap());
            graph.entry(function.clone()).or_default().insert(target.to_owned());
        }
    }
    graph
}

#[test]
fn goroutines_with_the_same_frames_are_counted_and_never_timed_wrongly() {
    let Some(scratch) = with_go() else { return };
    scratch.build("sleepers", "sleepers.go", "").lab("", "ptscope record -- ./sleepers").succeeded();
    let report = scratch.report("--latency main.handle");
    assert_eq!(report.of("main.handle", "calls"), 16);
    assert!(durations(report.latency()).iter().all(|&duration| duration >= 200_000_000));
    assert_eq!(report.latency()["untimed"]["stack_switch"], report.latency()["incomplete"]);
    // It is parked among them all the time, and no other has its frames.
    assert!(durations(scratch.report("--latency main.main").latency())[0] >= 950_000_000);
}

#[test]
fn each_goroutine_has_a_stack_of_its_own_even_in_a_stripped_program() {
    let Some(scratch) = with_go() else { return };
    for flags in ["", "-ldflags='-s -w'", "-buildmode=pie -ldflags='-s -w'"] {
        scratch.build("parked", "parked.go", flags).lab("", "ptscope record -- ./parked").succeeded();
        let report = scratch.report("--latency main.worker");
        assert_eq!(report.latency()["untimed"]["open"], 300, "{flags}");
        let stacks = scratch.stacks("");
        let workers: Vec<&String> = stacks.keys().filter(|stack| stack.contains("main.worker")).collect();
        assert!(!workers.is_empty());
        for stack in workers {
            assert!(
                stack.starts_with("parked;main.main.func1;main.worker") && stack.matches("main.worker").count() == 1,
                "{stack}"
            );
        }
    }
}

#[test]
#[ignore = "a test of load; scripts/check-kernels runs it"]
fn a_go_server_under_load_has_true_stacks_and_durations() {
    let Some(scratch) = with_go() else { return };
    let script = "ip link set lo up; ptscope record -- ./server 8 30";
    let output = scratch.build("server", "http-server.go", "").lab("--cpus=2", script).succeeded().stdout;
    let report = scratch.report("--latency main.audit");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert_eq!([report.of("main.handle", "calls"), report.of("main.recovers", "calls")], [240, 240]);
    assert_agree(&durations(report.latency()), &own_durations(&output, "audit"), 40_000_000);
    let handles = durations(scratch.report("--latency main.handle").latency());
    let mut pairs = handles.iter().zip(own_durations(&output, "handle"));
    assert!(pairs.all(|(&ours, own)| (5_000_000..=own + own / 500).contains(&ours)), "{handles:?}");

    let stacks = scratch.stacks("");
    let uncertain: u64 = stacks.iter().filter(|(stack, _)| stack.contains("[uncertain]")).map(|(_, count)| count).sum();
    assert!(2 * uncertain < report.instructions(), "{uncertain}");
    let graph = call_graph(&scratch, "server");
    for stack in stacks.keys() {
        let frames: Vec<&str> = stack.split(';').skip(1).collect();
        for [caller, callee] in frames.array_windows() {
            let is_injected = callee.starts_with("runtime.asyncPreempt.") || callee.starts_with("runtime.sigpanic");
            let can_call = graph.get(*caller).is_none_or(|callees| callees.contains(*callee) || callees.contains("*"));
            assert!(
                can_call || is_injected || callee.starts_with('[') || !graph.contains_key(*callee),
                "{caller} {callee} in {stack}"
            );
        }
        // Indirect calls could join any two stacks, so these are held to where the source has them.
        for (function, root) in [
            ("main.handle", "net/http.(*Server).Serve.func3"),
            ("main.audit", "runtime.main"),
            ("main.client", "main.main.func3"),
        ] {
            let count = frames.iter().filter(|&&frame| frame == function).count();
            assert!(count == 0 || (count == 1 && [root, "[uncertain]"].contains(&frames[0])), "{stack}");
        }
        let is_scheduler = |root: &str| {
            ["mcall", "morestack", "clone", "[uncertain]", "start", "rt0"].iter().any(|word| root.contains(word))
        };
        assert!(!frames.contains(&"runtime.schedule") || is_scheduler(frames[0]), "{stack}");
    }
}

#[test]
fn fibers_with_the_same_frames_are_counted_and_never_timed_wrongly() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("fibers", "fibers.c", "").lab("", "ptscope record -- ./fibers").succeeded();
    let output = scratch.sh("ptscope record --software -o none --when 'handle > 100s' -- ./fibers").succeeded();
    assert!(!output.stderr.contains("the slowest took"), "{}", output.stderr);
    output.said("calls may be missed").said("handle: 20 calls, 0 timed");
    let report = scratch.report("--latency handle");
    assert_eq!((report.of("handle", "calls"), &report.latency()["count"]), (20, &0.into()));
    let stacks = scratch.stacks("");
    assert!(
        stacks
            .keys()
            .all(|stack| !stack.split(';').any(|frame| frame == "handle") || stack.starts_with("fibers;fiber;handle")),
        "{stacks:#?}"
    );
}

#[test]
fn thousands_of_boost_fibers_have_true_stacks_and_durations() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("fibers", "boost-fibers.cc", "-lboost_context");
    let output = scratch.lab("", "ptscope record -- ./fibers").succeeded().stdout;
    assert_agree(&durations(scratch.report("--latency audit").latency()), &own_durations(&output, "audit"), 1);
    let report = scratch.report("--latency handle");
    assert_eq!((report.of("handle", "calls"), &report.latency()["count"]), (1980 * 3 + 20 * 4 + 3, &3.into()));

    let stacks = scratch.stacks("");
    let fiber = "fibers;make_fcontext;boost::context::detail::fiber_entry";
    let expected = [
        "at_scheduler 8004".to_owned(),
        format!("{fiber};auditor;audit;at_auditor 3"),
        format!("{fiber};reader;at_reader 5940"),
        format!("{fiber};writer;at_writer 60"),
    ];
    assert_eq!(probes(&stacks, "main"), expected);
    for stack in stacks.keys().filter(|stack| stack.split(';').any(|frame| frame == "handle" || frame == "yield")) {
        assert!(!stack.contains(";main;") && stack.matches(";handle").count() <= 1, "{stack}");
    }
}
