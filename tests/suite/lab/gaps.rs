//! Blind spots, and the causes of gaps that only a kernel can provoke.

use serde_json::Value;

use super::{START_PHASES, lab_with_waits};
use crate::support::{Report, Scratch};

const BROADWELL: &str = "--model=broadwell --kvm";
const START_VM: &str = "mkfifo /tmp/vm; $PTLAB_BIN/kvm-guest 200 >/tmp/vm & vm=$!; read line </tmp/vm";

fn number(gap: &Value, field: &str) -> u64 {
    gap[field].as_u64().unwrap()
}

/// The causes of the gaps, each once.
fn causes(report: &Report) -> Vec<&str> {
    let mut causes: Vec<&str> = report.lost().into_iter().map(|gap| gap["cause"].as_str().unwrap()).collect();
    causes.sort();
    causes.dedup();
    causes
}

#[test]
fn a_vm_in_the_middle_of_a_recording_is_a_gap_that_names_it_on_broadwell_alone() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("holder", "holder.c", "").build("calls", "calls.c", "").build("loop", "loop.S", "-DROUNDS=1000");
    // The sleeps are measured: each is longer than the error allowed below, so a gap that took one in would fail.
    let script = "ptscope record -a -- sh -c './calls; sleep 0.5; ./holder 1500; sleep 0.5; ./loop'";
    let output = scratch.lab(BROADWELL, script).succeeded().said("PAUSED, vmx: holder (pid");
    let truth: Vec<u64> = output.stdout.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let report = scratch.report("");
    assert_eq!((causes(&report), report.gaps("vmx").len()), (vec!["vmx"], 2), "{:?}", report.list("gaps"));
    for gap in report.gaps("vmx") {
        assert_eq!(gap["holders"], serde_json::json!([{"pid": truth[0], "comm": "holder"}]));
        // VMX goes on and off at some point within a system call.
        let error = |time: u64, call: &[u64]| time.abs_diff(time.clamp(call[0], call[1]));
        let errors = [error(number(gap, "start_ns"), &truth[1..3]), error(number(gap, "end_ns"), &truth[3..5])];
        assert!(errors.iter().all(|&error| error < 200_000_000), "{errors:?} in {gap}");
    }
    assert_eq!((report.of("counted", "calls"), report.of("spin", "instructions")), (49_380, 3001));
    scratch
        .sh("ptscope report | grep 'PAUSED, vmx'; ptscope script --show branches | grep '# gap PAUSED, vmx'")
        .succeeded();
    scratch
        .sh("perf --buildid-dir ptscope.data/buildid script -i ptscope.data --itrace=b | grep -q counted")
        .succeeded();

    scratch.lab("--kvm", script).succeeded();
    assert_eq!(scratch.report("").exact_instructions(), scratch.truth("instructions"));
}

#[test]
fn a_vm_that_lives_for_a_moment_is_named_too() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("holder", "holder.c", "");
    let script = "ptscope record -a -- sh -c '. ./waits; ./holder 30; await_gap'";
    let output = lab_with_waits(&scratch, BROADWELL, script).succeeded();
    let (report, pid) = (scratch.report(""), output.stdout.split(' ').next().unwrap());
    assert_eq!(causes(&report), ["vmx"], "{:?}", report.list("gaps"));
    assert!(report.gaps("vmx").iter().all(|gap| gap["holders"][0]["pid"] == pid.parse::<u64>().unwrap()));
}

#[test]
fn blind_from_the_start_warns_goes_on_and_fails_only_if_it_stays_so() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "");
    // The VM ends only once the view has shown it.
    let script = format!(
        "{START_VM}
        ptscope live -o kept -- sh -c \"until grep -q 'PAUSED, vmx: kvm-guest' frames; do sleep 0.2; done
            kill $vm; while ps -o stat= -p $vm | grep -qv Z; do sleep 0.1; done; ./calls\" >frames"
    );
    scratch.lab(BROADWELL, &script).succeeded().said("warning: PAUSED, vmx: kvm-guest (pid");
    let report = scratch.report("-i kept");
    assert_eq!((causes(&report), report.of("counted", "calls")), (vec!["vmx"], 49_380));

    let blind = scratch.lab(BROADWELL, &format!("{START_VM}; ptscope record -- ./calls")).exited(125);
    blind.said("nothing was traced").said("kvm-guest (pid");
    assert_eq!(causes(&scratch.report("")), ["vmx"]);
    scratch.lab(BROADWELL, &format!("{START_VM}; ptscope record --fail-if-blind -- touch ran")).exited(125);
    assert!(!scratch.path("ran").exists());
}

#[test]
fn a_pause_without_evidence_blames_nobody() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let command = "sh -c 'vmx=/sys/module/ptlab/parameters/vmx; echo 1 >$vmx; sleep 1; echo 0 >$vmx; ls'";
    scratch
        .lab_with_aslr("--model=broadwell", &format!("ptscope record -a -- {command}"))
        .succeeded()
        .said("reason unknown");
    let report = scratch.report("");
    assert_eq!(causes(&report), ["paused"]);
    assert!(report.gaps("paused").iter().all(|gap| number(gap, "duration_ns") >= 1_000_000_000));
    // The command sleeps for a second, in which ptscope alone has something to do.
    let idle: u64 = report.gaps("paused").iter().map(|gap| gap["idle_ns"].as_u64().unwrap_or(0)).sum();
    assert!(idle >= 100_000_000, "{:?}", report.list("gaps"));
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn sigusr1_stops_tracing_and_no_call_is_timed_across_the_stop() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "{START_PHASES}; ptscope record -p $target 2>/tmp/ready & exec 3</tmp/ready; read line <&3
        traced() {{ ptscope report --json | grep -o '\"trace_bytes\":[0-9]*' | cut -d: -f2; }}
        await_function first_phase; kill -USR1 $!; await_gap; await_running $target 150
        before=$(traced); kill -USR1 $!; until [ $(traced) -gt $before ]; do sleep 0.1; done
        kill -INT $!; wait $!; kill $target; cat <&3 >&2"
    );
    lab_with_waits(scratch.build("phases", "phases.c", ""), "", &script).succeeded().said("PAUSED, stopped");
    let report = scratch.report("");
    assert_eq!((causes(&report), report.instructions()), (vec!["stopped"], scratch.truth("instructions")));
    let stopped: u64 = report.gaps("stopped").iter().map(|gap| number(gap, "duration_ns")).sum();
    let (timed, target) = (report.of("first_phase", "total_ns"), number(&report.0["totals"], "target_ns"));
    assert!(stopped > 1_000_000_000 && timed + stopped <= target + 100_000_000, "{timed} + {stopped} of {target}");
}

#[test]
fn decoding_goes_on_after_each_overflow() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "").lab("--overflow=3000", "ptscope record --no-probe -- ./calls").succeeded();
    let report = scratch.report("");
    assert_eq!(causes(&report), ["overflow"]);
    assert!(report.of("counted", "calls") > 49_380 / 2 && report.instructions() < scratch.truth("instructions"));
    let text = scratch.sh("ptscope report").stdout;
    assert!(text.contains("of the target's time; lost to overflow") && text.contains("remedy: "), "{text}");
}

#[test]
fn records_that_the_kernel_drops_are_reported() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // The target renames itself more often than the ring can hold while we are stopped.
    let script = "ptscope record --aux-size 128K -- sh -c '. ./waits; kill -STOP $PPID
        for n in $(seq 4000); do echo name >/proc/$$/comm; done; kill -CONT $PPID; await_gap'";
    lab_with_waits(&scratch, "--cpus=1", script).succeeded().said("lost-records");
    assert!(number(scratch.report("").gaps("lost-records")[0], "count") > 100);
}
