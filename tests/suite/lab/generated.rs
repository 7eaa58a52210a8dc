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
