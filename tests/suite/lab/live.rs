//! `live`, as programs read it.

use super::START_PHASES;
use crate::support::{Report, Scratch};

fn sum(intervals: &[Report], count: impl Fn(&Report) -> u64) -> u64 {
    intervals.iter().map(count).sum()
}

#[test]
fn the_intervals_add_up_to_the_whole_run_live_and_replayed() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // Three more lines take two whole intervals, so the replay has more than one too, wherever its own begin.
    let script = "ptscope live --json --interval 50ms -o kept -- sh -c 'echo chatter; ./calls
            goal=$(($(wc -l </tmp/live) + 3)); until [ $(wc -l </tmp/live) -ge $goal ]; do sleep 0.1; done' >/tmp/live
        cat /tmp/live";
    let live = scratch.build("calls", "calls.c", "").lab("", script).succeeded().said("chatter").json_lines();
    let replayed = scratch.sh("ptscope live --json --interval 50ms -i kept").succeeded().json_lines();
    for intervals in [live, replayed] {
        assert!(intervals.len() > 1);
        assert_eq!(sum(&intervals, |interval| interval.of("counted", "calls")), 49_380);
        assert_eq!(sum(&intervals, Report::exact_instructions), scratch.truth("instructions"));
    }
    assert_eq!(scratch.report("-i kept").exact_instructions(), scratch.truth("instructions"));
}

#[test]
fn flushing_every_10ms_loses_no_instruction_of_a_pinned_loop() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("loop", "loop.S", "-DROUNDS=20000000");
    let intervals =
        scratch.lab("", "ptscope live --json --interval 10ms -- taskset -c 1 ./loop").succeeded().json_lines();
    assert_eq!(sum(&intervals, |interval| interval.of("spin", "instructions")), 3 * 20_000_000 + 1);
    assert_eq!(sum(&intervals, Report::exact_instructions), scratch.truth("instructions"));
    assert!(intervals.iter().filter(|interval| interval.hottest() == "spin").count() > 5);
}

#[test]
fn an_attached_view_follows_each_phase_down_to_a_nearly_idle_one() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // Each phase ends only once the view has shown it, so a view that stalls times out.
    let script = format!(
        "{START_PHASES}
        ptscope live --json --interval 200ms -p $target >/tmp/live & viewer=$!
        shown() {{ until [ $(grep -c $1 /tmp/live) -ge $2 ]; do sleep 0.2; done; kill -USR1 $target; }}
        shown first_phase 2; shown second_phase 2; shown idle_tick 4
        wait $viewer; cat /tmp/live"
    );
    let intervals = scratch.build("phases", "phases.c", "").lab("", &script).succeeded().json_lines();
    let mut phases: Vec<&str> = intervals.iter().map(Report::hottest).filter(|name| name.ends_with("_phase")).collect();
    phases.dedup();
    assert_eq!(phases, ["first_phase", "second_phase"]);
    assert!(
        intervals
            .iter()
            .filter(|interval| interval.of("idle_tick", "calls") > 0 && interval.instructions() < 1000)
            .count()
            >= 2
    );
    assert_eq!(sum(&intervals, Report::exact_instructions), scratch.truth("instructions"));
}

#[test]
#[ignore = "a test of load; scripts/check-kernels runs it"]
fn the_whole_system_can_be_watched_without_decoding_ourselves() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("phases", "phases.c", "").build("calls", "calls.c", "");
    let intervals =
        scratch.lab("", &format!("{START_PHASES}; ptscope live --json -a -- ./calls")).succeeded().json_lines();
    assert_eq!(sum(&intervals, |interval| interval.of("counted", "calls")), 49_380);
    assert!(sum(&intervals, |interval| interval.of("first_phase", "instructions")) > 0);
    assert!(intervals.iter().any(|interval| !interval.gaps("skipped").is_empty()));
    let with_kernel = scratch.lab("", "ptscope live --json -a --kernel -- ./calls").succeeded().json_lines();
    for gap in intervals.iter().chain(&with_kernel).flat_map(|interval| interval.list("gaps")) {
        assert!(gap["cause"] == "skipped" && gap["detail"].as_str().unwrap().contains("own threads"), "{gap}");
    }
}
