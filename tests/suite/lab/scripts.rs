//! Functions in the user's own language: Python's, JavaScript's, and Rust's `async fn`.

use super::answers::{assert_has, screen, story};
use crate::support::{ROOT, Scratch};

#[test]
fn a_python_function_is_found_explained_and_profiled_by_its_own_name() {
    let (Some(scratch), Some(_)) = (Scratch::with_lab(), Scratch::with(&["python3.12"])) else { return };
    let script = format!(
        "cp '{ROOT}/tests/programs/requests.py' .; ptscope record -- python3.12 -S -X perf requests.py
        ptscope record -o nameless -- python3.12 -S -c pass"
    );
    scratch.lab("", &script).succeeded();
    let story = story(&scratch, "ptscope.data", "dedupe");
    assert_has(&story, &["py::dedupe:requests.py: 30 calls"]);
    // Only the 14th call has so many values.
    assert_has(&story, &[" 600 ", " 30 ", "list_contains"]);

    let report = scratch.report("--callers dedupe");
    let [caller] = report.list("callers") else { panic!("{}", report.0["callers"]) };
    assert!(caller["name"].as_str().unwrap().starts_with("py::handle:") && caller["calls"] == 30, "{caller}");
    assert_has(&screen(&scratch, "ptscope report --top 5"), &["note: --only 'py::*'"]);
    let own = scratch.report("--only 'py::*'");
    let rows = own.list("functions");
    assert!(rows.iter().all(|row| row["name"] == "[hidden]" || row["name"].as_str().unwrap().starts_with("py::")));
    assert_eq!(rows.iter().map(|row| row["instructions"].as_u64().unwrap()).sum::<u64>(), report.instructions());
    let dedupe = rows.iter().find(|row| row["short_name"] == "py::dedupe:requests.py").unwrap();
    assert_eq!((&dedupe["instructions"], &dedupe["calls"]), (&caller["instructions"], &30.into()));
    scratch.sh("ptscope explain -i nameless dedupe").exited(1).said("-X perf");
}

#[test]
fn the_tiers_of_a_javascript_function_are_one_function_with_lines() {
    let (Some(scratch), Some(_)) = (Scratch::with_lab(), Scratch::with(&["node"])) else { return };
    let program = "function collatz() {
        let steps = 0;
        for (let start = 1; start < 1000; start++) for (let n = start; n != 1; steps++) n = n & 1 ? 3 * n + 1 : n >> 1;
        return steps;
    }
    function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    for (let round = 0; round < 100; round++) collatz();
    fib(25);";
    std::fs::write(scratch.path("hot.js"), program).unwrap();
    let flags = "--perf-prof --interpreted-frames-native-stack --no-turbo-inlining";
    scratch.lab("", &format!("ptscope record -- env -i $(command -v node) {flags} hot.js")).succeeded();
    let report = scratch.report("--by line");
    assert!(report.hottest().starts_with("JS:collatz "), "{}", report.hottest());
    assert!(report.instructions() > scratch.truth("instructions") / 100 * 99, "{:?}", report.list("gaps"));
    let hottest = &report.list("lines")[0];
    assert!(hottest["line"] == 3 && hottest["file"].as_str().unwrap().ends_with("hot.js"), "{hottest}");

    // It is compiled again and again in the middle of its recursion. Each of its calls is made in one tier.
    let fib = |flags: &str| {
        let report = scratch.report(flags);
        let rows = Vec::from_iter(
            report.list("functions").iter().filter(|row| row["name"].as_str().unwrap().starts_with("JS:fib ")),
        );
        assert_eq!(rows.len(), 1);
        ["calls", "total_ns"].map(|field| rows[0][field].as_u64().unwrap())
    };
    assert_eq!(fib(""), fib("--callers fib"), "the table needs no stacks");
    assert_eq!(fib("")[0], 242_785);
}

#[test]
fn a_javascript_call_that_changes_tiers_in_its_loop_is_timed() {
    let (Some(scratch), Some(_)) = (Scratch::with_lab(), Scratch::with(&["node"])) else { return };
    let program = "function sum(n) { let all = 0; while (n--) all ^= n; return all; }
    function outer(n) { return sum(n); }
    [200000, 10, 10].forEach(outer);";
    std::fs::write(scratch.path("loop.js"), program).unwrap();
    // Optimised code would be thrown away where the loop ends.
    let flags = "--perf-prof --interpreted-frames-native-stack --no-opt --no-baseline-batch-compilation";
    scratch.lab("", &format!("ptscope record -- env -i $(command -v node) {flags} loop.js")).succeeded();
    assert!(scratch.report("").of("Builtin:InterpreterOnStackReplacement_ToBaseline", "calls") > 0);
    for function in ["JS:sum", "JS:outer"] {
        assert_eq!(scratch.report(&format!("--latency {function}")).latency()["count"], 3, "{function}");
    }
}

#[test]
fn an_async_fn_is_found_by_its_name_and_its_calls_are_polls() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("polled", "polled.rs", "-g").build("bare", "polled.rs", "");
    scratch.lab("", "ptscope record -o polled.data -- ./polled; ptscope record -o bare.data -- ./bare").succeeded();
    for (recording, words) in [("polled.data", "is an async fn"), ("bare.data", "is taken for an async fn")] {
        let report = scratch.report(&format!("-i {recording} --latency polled::serve"));
        assert_eq!(report.latency()["count"], 6);
        assert_has(&report.0["notes"].to_string(), &[words, "one poll"]);
    }
}
