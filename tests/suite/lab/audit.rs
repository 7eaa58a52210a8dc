//! Whatever the target ran is decoded or lies in a gap, and a clean run has none.

use serde_json::Value;

use crate::support::{AS_NOBODY, PTSCOPE, ROOT, Report, Scratch};

fn covered(report: &Report) -> f64 {
    report.0["totals"]["covered"].as_f64().unwrap()
}

#[track_caller]
fn only_gaps<'a>(report: &'a Report, cause: &str) -> Vec<&'a Value> {
    let gaps = report.gaps(cause);
    assert!(!gaps.is_empty() && gaps.len() == report.list("gaps").len(), "{:?}", report.list("gaps"));
    gaps
}

fn coverage_line(text: &str) -> &str {
    text.lines().find(|line| line.contains("of the target's time")).unwrap()
}

#[test]
fn every_thread_comes_back_after_a_full_ring() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "mkfifo /tmp/said; nice -n 19 ./burst & target=$!
        until [ $(ls /proc/$target/task | wc -l) = 17 ]; do sleep 0.1; done
        ptscope record --aux-size 1M -p $target 2>/tmp/said & exec 3</tmp/said; read line <&3
        kill -STOP $!; touch /tmp/go; until [ -e /tmp/flooded ]; do sleep 0.1; done
        kill -CONT $!; wait $!; cat <&3 >&2";
    scratch.build("burst", "burst.c", "").lab_with_aslr("", script).succeeded().said("buffer-full");
    let report = scratch.report("");
    only_gaps(&report, "buffer-full");
    assert_eq!(report.of("calm", "calls"), 1600, "{:?} {:?}", report.list("gaps"), report.list("warnings"));
}

#[test]
fn the_covered_share_is_that_of_the_calls_seen_and_the_same_in_record_and_report() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record --aux-size 128K -- ./rounds 300 10000 &
        until target=$(pgrep -x rounds); do sleep 0.1; done
        naps() { awk '/^voluntary/ { print $2 }' /proc/$target/status; }
        kill -STOP $!; goal=$(($(naps) + 60)); while [ $(naps) -lt $goal ]; do sleep 0.1; done; kill -CONT $!; wait $!";
    let recorded = scratch.build("rounds", "rounds.c", "").lab("", script).succeeded();
    let report = scratch.report("");
    only_gaps(&report, "buffer-full");
    let seen = report.of("leaf", "calls") as f64 / (300.0 * 20_000.0);
    // The lab runs untraced code some three times faster, so lost calls take less than their share of the time.
    let (lost_calls, lost_time) = (1.0 - seen, 1.0 - covered(&report));
    assert!(lost_calls > 0.02 && (0.1..2.0).contains(&(lost_time / lost_calls)), "{lost_calls}, {lost_time}");
    assert_eq!(coverage_line(&recorded.stderr), coverage_line(&scratch.sh("ptscope report").stdout));
}

#[test]
fn live_and_report_agree_on_a_full_ring_and_its_remedy_works() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let command = "sh -c 'kill -STOP $PPID; ./rounds 30; kill -CONT $PPID; sleep 0.3; ./rounds 1'";
    let script = format!(
        "ptscope record --aux-size 16M -o remedied -- {command}
        ptscope live --json --interval 1h --aux-size 64K -o full -- {command}"
    );
    let live = scratch.build("rounds", "rounds.c", "").lab("", &script).succeeded().json_lines().remove(0);
    let report = scratch.report("-i full");
    assert!(only_gaps(&report, "buffer-full")[0]["remedy"].as_str().unwrap().contains("a larger --aux-size"));
    assert_eq!((live.instructions(), covered(&live)), (report.instructions(), covered(&report)));
    let remedied = scratch.report("-i remedied");
    assert_eq!((remedied.of("leaf", "calls"), covered(&remedied)), (31 * 20_000, 1.0));
}

#[test]
fn a_cpu_that_comes_back_or_comes_for_the_first_time_is_traced() {
    let Some(scratch) = Scratch::with_lab() else { return };
    const ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";
    scratch.build("hotplug", "hotplug.c", "");
    for before in [String::new(), format!("echo 0 >{ONLINE};")] {
        // The broker forks to open files. A fork on CPU 1 while that has no events would leave a child without
        // mappings.
        scratch
            .lab("", &format!("{before} taskset -c 0 ptscope record -a -- ./hotplug"))
            .succeeded()
            .said("came online");
        let report = scratch.report("");
        assert!(only_gaps(&report, "untraced").iter().all(|gap| gap["cpu"] == 1));
        assert_eq!(report.of("leaf", "calls"), 100_000);

        // The gap's remedy.
        scratch.lab("", &format!("{before} ptscope record -- ./hotplug")).succeeded();
        let report = scratch.report("");
        assert_eq!((report.of("leaf", "calls"), report.exact_instructions()), (100_000, scratch.truth("instructions")));
    }
}

#[test]
fn a_setuid_program_is_a_gap_that_names_it_and_whole_cpus_see_it() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "sysctl -q kernel.perf_event_paranoid=2
        mount -t tmpfs none /mnt; install '{PTSCOPE}' /mnt; install -m 4755 rounds /mnt/raised; cd /mnt
        {AS_NOBODY} ./ptscope record -o shell -- sh -c './raised 50; true'
        {AS_NOBODY} ./ptscope record -o alone -- ./raised 0
        ./ptscope record -a -o cpus -- {AS_NOBODY} ./raised 2; cp -r shell alone cpus $OLDPWD"
    );
    scratch.build("rounds", "rounds.c", "").lab_with_aslr("", &script).succeeded();
    for recording in ["shell", "alone"] {
        let report = scratch.report(&format!("-i {recording}"));
        let gap = only_gaps(&report, "untraced")[0];
        assert!(gap["detail"].as_str().unwrap().contains("the exec of raised"), "{gap}");
        assert!(gap["remedy"].as_str().unwrap().contains("record -a"), "{gap}");
        assert!(report.0["totals"]["covered"].is_null(), "its children may have run for any time");
    }
    assert_eq!(scratch.report("-i cpus").of("leaf", "calls"), 40_000);
}

#[test]
fn a_clean_run_is_covered_whole() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // Short switches, sleeping threads and an idle CPU.
    let busy = "sh -c './calls & ./rounds 20 100; wait'";
    let script = format!(
        "ptscope record -o task -- {busy}; ptscope record -o cpus -a -- {busy}
        ptscope record -o filter --filter round_of_work -- ./rounds 20 100"
    );
    scratch.build("rounds", "rounds.c", "").build("calls", "calls.c", "").lab("", &script).succeeded();
    for recording in ["task", "cpus", "filter"] {
        let report = scratch.report(&format!("-i {recording}"));
        assert_eq!((report.list("gaps"), covered(&report)), (&[][..], 1.0), "{recording}");
    }
}

#[test]
#[ignore = "a test of load; scripts/check-kernels runs it"]
fn a_few_seeds_of_the_soak_lose_nothing_in_silence() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.sh(&format!("'{ROOT}/scripts/soak' --ptscope '{PTSCOPE}' 10 18 36 >&2")).succeeded().said("buffer-full");
}

#[test]
fn jit_memory_is_followed_across_a_fork() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("jit", "forked-jit.c", "").lab("", "ptscope record -- ./jit").succeeded();
    let report = scratch.report("");
    assert_eq!([report.of("first", "instructions"), report.of("second", "instructions")], [11_000, 31_000]);
}

#[test]
fn jit_memory_is_followed_after_the_main_thread_has_left_and_across_a_new_perf_map() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("jit", "orphaned-jit.c", "").lab("", "ptscope record -- ./jit").succeeded();
    let report = scratch.report("");
    assert_eq!([report.of("first", "instructions"), report.of("other", "instructions")], [11_000, 31_000]);
}

#[test]
fn stale_jit_code_is_never_counted_under_the_name_of_what_replaced_it() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // The recorder sees nothing of the second function until the process has gone.
    let script = "ptscope record -- ./jit replace & until [ -e /tmp/copied ]; do sleep 0.1; done
        kill -STOP $!; >/tmp/go; while ps -o stat= -C jit | grep -qv Z; do sleep 0.1; done; kill -CONT $!; wait $!";
    scratch.build("jit", "orphaned-jit.c", "").lab("", script).succeeded();
    let report = scratch.report("");
    assert_eq!(report.of("other", "instructions"), 0);
    only_gaps(&report, "missing-code");
}

#[test]
fn a_stale_snapshot_takes_the_blame_and_the_calls_that_it_invents_are_not_counted() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("jit", "rewritten-jit.c", "");
    // The second model defers TIPs.
    for model in ["--model skylake", "--model geminilake"] {
        scratch.lab(model, "ptscope record -- ./jit").succeeded();
        let report = scratch.report("");
        assert!(
            only_gaps(&report, "code-mismatch").iter().all(|gap| gap["detail"].as_str().unwrap().contains("//anon"))
        );
        assert_eq!([report.of("decoy", "calls"), report.of("afterwards", "calls")], [0, 100], "{model}");
        assert_eq!(scratch.sh("ptscope script --show branches | grep -c decoy").stdout, "0\n");
    }
}

#[test]
fn the_remedy_for_vanished_code_brings_back_the_calls_after_it() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // The recorder is stopped meanwhile, so that it cannot copy the stub.
    let command = "sh -c 'kill -STOP $PPID; ./stub; kill -CONT $PPID'";
    let script = format!("ptscope record -- {command}; ptscope record -e noretcomp -o remedied -- {command}");
    scratch.build("stub", "vanishing-stub.c", "").lab("", &script).succeeded();
    assert!(only_gaps(&scratch.report(""), "missing-code")[0]["remedy"].as_str().unwrap().contains("-e noretcomp"));
    let report = scratch.report("-i remedied --latency after");
    assert_eq!(report.of("after", "calls"), 20);

    // A gap comes before each call, so a span of time has as many of the one as of the other, give or take one.
    // An interrupt in the stub makes two gaps of one.
    let gaps_of =
        |report: &Report| -> u64 { report.gaps("missing-code").iter().map(|gap| gap["count"].as_u64().unwrap()).sum() };
    let interrupts = gaps_of(&report) - 20;
    let slowest = report.latency()["slowest"].as_array().unwrap();
    let mut starts: Vec<u64> = slowest.iter().map(|call| call["start_ns"].as_u64().unwrap()).collect();
    starts.sort();
    let middle = format!("{:.9}", starts[starts.len() / 2] as f64 / 1e9);
    for span in [format!(",{middle}"), format!("{middle},")] {
        let part = scratch.report(&format!("-i remedied --time {span}"));
        let calls = part.of("after", "calls");
        assert!((calls - 1..=calls + 1 + interrupts).contains(&gaps_of(&part)), "{span}: {}", part.0);
    }
}
