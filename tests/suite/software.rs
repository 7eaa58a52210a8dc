//! `--software`, which needs neither a trace unit nor privilege.

use crate::support::{AS_NOBODY, HAZARD_FLAGS, HAZARD_STACKS, PTSCOPE, Scratch, probes};

#[test]
fn an_ordinary_user_gets_a_programs_exact_length_and_perf_agrees() {
    let Some(scratch) = Scratch::with(&["perf", "setpriv"]) else { return };
    scratch.build("loop", "loop.S", "-DROUNDS=12000");
    let script = format!(
        "install '{PTSCOPE}' .; [ $(id -u) != 0 ] || user='{AS_NOBODY}'; $user ./ptscope record --software -- ./loop"
    );
    scratch.sh(&script).succeeded().said("times slower").said("source: software");
    let report = scratch.report("");
    assert_eq!(report.exact_instructions(), 3 * 12_000 + 9);
    assert_eq!(report.0["source"], "software");
    assert_eq!(scratch.perf_count("ptscope.data"), 3 * 12_000 + 9);

    let perf =
        scratch.sh("perf --buildid-dir ptscope.data/buildid script -f -i ptscope.data --itrace=i1i -Fip | tr -d ' '");
    assert!(scratch.sh("ptscope script --show addresses").succeeded().said("source: software").stdout == perf.stdout);
    assert!(scratch.sh("ptscope report").succeeded().stdout.contains("source: software"));
}

#[test]
fn threads_and_children_are_followed() {
    let Some(scratch) = Scratch::with(&["perf"]) else { return };
    scratch.build("calls", "calls.c", "-static").build("loop", "loop.S", "-DROUNDS=100");
    scratch.sh("ptscope record --software -- sh -c './calls 500 | ./loop; exit 3'").exited(3);
    let report = scratch.report("");
    assert_eq!((report.of("counted", "calls"), report.of("spin", "instructions")), (2000, 301));
    assert_eq!(report.list("threads").iter().filter(|thread| thread["comm"] == "calls").count(), 5);
    assert_eq!(report.exact_instructions(), scratch.perf_count("ptscope.data"));
}

#[test]
fn stacks_hold_through_signals_jumps_and_forks() {
    let Some(scratch) = Scratch::with(&["g++", "perf"]) else { return };
    scratch.build("hazards", "hazards.cc", HAZARD_FLAGS).sh("ptscope record --software -- ./hazards").succeeded();
    assert_eq!(probes(&scratch.stacks(""), "main"), HAZARD_STACKS);
    assert_eq!(scratch.report("").exact_instructions(), scratch.perf_count("ptscope.data"));
}

#[test]
fn a_command_that_outlives_sigterm_is_let_go_unharmed() {
    let scratch = Scratch::new();
    let script = "trap '' TERM; mkfifo go done
        ptscope record --software --duration 100ms -- sh -c 'read line <go; echo alive >done' >/dev/null
        timeout -s KILL 60 sh -c 'echo >go; cat done'";
    let output = scratch.sh(script);
    assert_eq!(output.succeeded().said("runs on untraced").stdout, "alive\n");
}

#[test]
fn thunks_change_neither_stacks_nor_calls() {
    let scratch = Scratch::new();
    for kind in ["keep", "thunk", "thunk-inline"] {
        let thunks = format!("-mindirect-branch={kind} -mfunction-return={kind} -fcf-protection=none");
        scratch.build("app", "through-pointers.c", &format!("-O2 -static -nostdlib {thunks}"));
        scratch.sh("ptscope record --software -- ./app").succeeded();
        let names = ["calls", "jumps_on", "goes_cold", "rare", "last"];
        let report = scratch.report("");
        assert_eq!(names.map(|name| report.of(name, "calls")), [3, 3, 3, 3, 6], "{kind}");
        let stacks = Vec::from_iter(scratch.stacks("").into_keys().filter(|stack| stack.ends_with(";last")));
        assert_eq!(stacks, ["app;_start;calls;jumps_on;last", "app;_start;goes_cold;goes_cold.cold;last"], "{kind}");
    }
}
