//! Code that a program makes as it runs.

use super::lab_with_waits;
use crate::support::{Report, Scratch};

fn record(scratch: &Scratch, how: &str) -> Report {
    lab_with_waits(scratch, "", &format!("ptscope record -- ./generated {how}")).succeeded();
    scratch.report("")
}

#[test]
fn a_jitdumps_loads_apply_at_their_times_and_a_perf_map_names_a_snapshot() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let dumped = record(scratch.build("generated", "generated.c", ""), "dumped");
    assert_eq!(dumped.exact_instructions(), scratch.truth("instructions"));
    assert_eq!(
        ["first", "second"].map(|name| (dumped.of(name, "calls"), dumped.of(name, "instructions"))),
        [(100, 200), (50, 600)]
    );
    assert!(dumped.list("warnings").is_empty());

    let named = record(&scratch, "named");
    assert_eq!((named.exact_instructions(), named.of("looper", "instructions")), (scratch.truth("instructions"), 1200));
    assert!(named.list("warnings").is_empty());
}

#[test]
fn a_program_that_rewrites_its_code_is_never_profiled_in_silence() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let changed = record(scratch.build("generated", "generated.c", ""), "changed");
    assert!(!changed.gaps("code-mismatch").is_empty());
    let own = record(&scratch, "own");
    assert!(own.instructions() == scratch.truth("instructions") || !own.gaps("code-mismatch").is_empty(), "{own:?}");
}

#[test]
fn a_hot_javascript_function_shows_by_name() {
    let (Some(scratch), Some(_)) = (Scratch::with_lab(), Scratch::with(&["node"])) else { return };
    let program = "function collatz() {
        let steps = 0;
        for (let start = 1; start < 1000; start++) for (let n = start; n != 1; steps++) n = n & 1 ? 3 * n + 1 : n >> 1;
        return steps;
    }
    for (let round = 0; round < 100; round++) collatz();";
    std::fs::write(scratch.path("hot.js"), program).unwrap();
    scratch.lab("", "ptscope record -- env -i $(command -v node) --perf-prof --no-turbo-inlining hot.js").succeeded();
    let report = scratch.report("");
    assert!(report.hottest().contains("collatz"), "{}", report.hottest());
    assert!(report.instructions() > scratch.truth("instructions") / 100 * 99, "{:?}", report.list("gaps"));
}
