//! Call stacks, against what the test programs' sources say they are.

use super::{START_PHASES, lab_with_waits};
use crate::support::{HAZARD_FLAGS, HAZARD_STACKS, Scratch, probes};

#[test]
fn stacks_hold_through_every_hazard() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("hazards", "hazards.cc", HAZARD_FLAGS).lab("", "ptscope record -- ./hazards").succeeded();
    let stacks = scratch.stacks("");
    assert_eq!(probes(&stacks, "main"), HAZARD_STACKS);
    assert_eq!(stacks.values().sum::<u64>(), scratch.truth("instructions"));
    let endings = |name: &str| stacks.keys().filter(|stack| stack.ends_with(name)).count();
    assert_eq!((endings(";ping"), endings(";pong"), endings(";[folded];dive;dive")), (1, 1, 1));

    let report = scratch.report("");
    let calls = ["tail_second", "ping", "pong", "dive", "on_signal", "hazard::thrower(int)"]
        .map(|name| report.of(name, "calls"));
    assert_eq!(calls, [1, 1501, 1500, 3001, 1, 1]);
    // It calls only itself, so 3,001 frames deep its total is still its own time.
    assert_eq!(report.of("dive", "total_ns"), report.of("dive", "self_ns"));
    assert!(report.of("dive", "self_ns") > 0 && report.of("recursion", "total_ns") >= report.of("dive", "total_ns"));
}

#[test]
fn a_rust_panic_unwinds_to_where_it_is_caught() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("panics", "panics.rs", "").lab("", "ptscope record -- ./panics").succeeded();
    let found = probes(&scratch.stacks(""), "panics::main");
    let stacks: Vec<&str> = found.iter().map(|probe| probe.split(' ').next().unwrap()).collect();
    assert_eq!(stacks, ["panics::catcher;panics::at_caught", "panics::catcher;panics::unwound;panics::at_cleanup"]);
}

#[test]
fn after_attaching_mid_call_the_unseen_callers_are_proved_by_their_returns() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "{START_PHASES}
        ptscope record -p $target 2>/tmp/ready & read line </tmp/ready
        for phase in first_phase second_phase idle_tick; do await_function $phase; kill -USR1 $target; done; wait"
    );
    lab_with_waits(scratch.build("phases", "phases.c", ""), "", &script).succeeded();
    let stacks = scratch.stacks("");
    for expected in ["first_phase", "first_phase;[signal];advance", "second_phase", "idle_tick"] {
        let expected = format!("__libc_start_call_main;main;{expected}");
        assert!(stacks.contains_key(&format!("phases;[uncertain];{expected}")), "{expected} is not in {stacks:#?}");
    }
    let report = scratch.report("");
    assert_eq!((report.of("first_phase", "calls"), report.of("second_phase", "calls")), (0, 1));
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
}

#[test]
fn code_in_no_file_is_a_gap_across_which_the_stack_is_joined() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch
        .build("generated", "generated.c", "")
        .lab("--branches=branches.txt", "ptscope record -e noretcomp -- ./generated gone")
        .succeeded();
    let report = scratch.report("");
    let gaps = report.only_missing_code(&["anonymous memory"]);
    // Three calls enter the code, and so does the return from any interrupt in it, maybe on another CPU.
    let entries = scratch
        .read("branches.txt")
        .lines()
        .filter(|line| line.ends_with(" 10000000000") || line.ends_with(" 10000000001"))
        .count();
    assert!(entries >= 3);
    assert_eq!(gaps.iter().map(|gap| gap["count"].as_u64().unwrap()).sum::<u64>(), entries as u64, "{gaps:?}");
    assert_eq!(report.instructions(), scratch.truth("instructions") - 3 * 2);
    assert_eq!(scratch.stacks("")["generated;_start;__libc_start_main;__libc_start_call_main;main;run;afterwards"], 3);
    assert!(report.0["totals"]["joined_instructions"].as_u64() > Some(3), "{}", report.0["totals"]);
}

#[test]
fn returns_that_jump_keep_their_callers_and_lazy_binding_leaves_no_frames() {
    let Some(scratch) = Scratch::with_lab().and(Scratch::with(&["ld.lld"])) else { return };
    for flags in ["", "-Wl,-z,ibtplt", "-fuse-ld=lld -Wl,-z,retpolineplt"] {
        scratch.build("jumps", "jumps.c", &format!("-Wl,-z,lazy {flags}"));
        scratch.lab("", "ptscope record -- ./jumps").succeeded();
        let stacks = scratch.stacks("");
        let expected = ["outer;at_after 1", "outer;hook;at_hook 1", "outer;pushes;target;at_target 1"];
        assert_eq!(probes(&stacks, "main"), expected, "{flags}");
        let called: Vec<&String> = stacks.keys().filter(|stack| stack.ends_with(";getppid")).collect();
        assert!(
            matches!(called[..], [only] if only.ends_with(";main;outer;getppid@plt;getppid")),
            "{flags}: {called:?}"
        );
        assert!(
            stacks.keys().all(|stack| stack.matches(";_start").count() <= 1 && !stack.contains("[uncertain]")),
            "{flags}"
        );
    }
}
