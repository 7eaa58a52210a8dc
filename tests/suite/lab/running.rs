//! Targets, users and endings.

use std::os::unix::fs::MetadataExt;

use super::{START_PHASES, lab_with_waits};
use crate::support::{AS_NOBODY, PTSCOPE, Scratch};

#[test]
fn the_whole_system_decodes_to_the_truth_here_and_in_perf() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "").lab("", "ptscope record -a -- sh -c './calls; ls / | wc'").succeeded();
    let report = scratch.report("");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert_eq!(report.of("counted", "calls"), 49_380);
    assert_eq!(
        scratch.sh("perf --buildid-dir ptscope.data/buildid script -i ptscope.data --itrace=e").succeeded().stdout,
        ""
    );
}

#[test]
fn one_cpu_is_traced_with_the_mappings_made_on_another() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "ptscope record -C 1 -- taskset -c 0 sh -c '{START_PHASES}; taskset -cp 1 $target
        . ./waits; await_running $target 5; ./calls; kill $target'"
    );
    lab_with_waits(scratch.build("phases", "phases.c", "").build("calls", "calls.c", ""), "", &script).succeeded();
    let report = scratch.report("");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert!(report.of("first_phase", "instructions") > 0 && report.of("counted", "calls") == 0);
    scratch.lab("", "ptscope record -C 7 -- true").exited(125).said("CPU 7 is not online");
}

#[test]
fn attaching_takes_every_thread_of_a_process_or_just_one() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "./calls 100000000000 & target=$!
        until [ $(ls /proc/$target/task | wc -l) = 5 ]; do sleep 0.1; done
        ptscope record -o all -p $target --duration 500ms
        tid=$(ls /proc/$target/task | tail -n 1); echo $tid
        ptscope record -o one -t $tid --duration 500ms";
    let tid: u64 = scratch.build("calls", "calls.c", "").lab("", script).succeeded().stdout.trim().parse().unwrap();
    let (all, one) = (scratch.report("-i all"), scratch.report("-i one"));
    assert_eq!((all.list("threads").len(), one.list("threads").len()), (4, 1));
    assert_eq!((&one.list("threads")[0]["tid"], &one.list("threads")[0]["comm"]), (&tid.into(), &"calls".into()));
    assert_eq!(all.exact_instructions() + one.exact_instructions(), scratch.truth("instructions"));
}

#[test]
fn every_way_of_ending_leaves_a_complete_recording() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let launched = "mkfifo /tmp/ready; ptscope record -- ./phases >/tmp/ready & read line </tmp/ready";
    let attached = format!("{START_PHASES}; ptscope record -p $target 2>/tmp/ready & read line </tmp/ready");
    let cases = [
        (format!("{launched}; await_running $(pgrep -x phases) 20; kill -TERM $!; wait $!"), 143),
        (format!("{attached}; await_running $target 20; kill -INT $!; wait $!"), 0),
        ("ptscope record --duration 1s -- ./phases".to_owned(), 0),
    ];
    scratch.build("phases", "phases.c", "");
    for (script, status) in cases {
        lab_with_waits(&scratch, "", &script).exited(status);
        let report = scratch.report("");
        assert_eq!(report.exact_instructions(), scratch.truth("instructions"), "{script}");
        assert_eq!(report.hottest(), "first_phase");
    }
    scratch.lab("", "ptscope record -- sh -c 'exit 7'").exited(7);
}

#[test]
fn under_sudo_the_command_and_the_recording_are_the_invoking_users() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "export SUDO_UID=65534 SUDO_GID=65534; cd /tmp
        ptscope record -o dropped -- sh -c 'id -u; id -G; ls /proc/$$/fd'
        ptscope record -o kept --as-root -- id -u
        stat -c %u:%g:%a dropped kept; find dropped kept ! -uid 65534
        mkdir -m 755 roots; ptscope record -o roots/data -- true || echo $?";
    let output = scratch.lab("", script).succeeded().said("Permission denied");
    let expected = ["65534", "65534", "0", "1", "2", "0", "65534:65534:700", "65534:65534:700", "125"];
    assert_eq!(output.stdout.split_whitespace().collect::<Vec<_>>(), expected);
}

#[test]
fn an_ordinary_user_records_within_the_locked_memory_limit() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "sysctl -q kernel.perf_event_paranoid=2; install '{PTSCOPE}' /tmp/ptscope; ulimit -l 64
        {AS_NOBODY} /tmp/ptscope record -o /tmp/data -- true; cp -r /tmp/data ptscope.data"
    );
    scratch.lab("", &script).succeeded();
    assert_eq!(scratch.report("").exact_instructions(), scratch.truth("instructions"));
    assert_eq!(scratch.path("ptscope.data").metadata().unwrap().mode() & 0o777, 0o700);
}

#[test]
fn without_pt_nothing_runs_and_the_stepper_is_suggested() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.lab("--model=none", "ptscope live -- touch ran").exited(125).said("virtual machine").said("--software");
    assert!(!scratch.path("ran").exists());
}

#[test]
fn a_daemon_is_named_in_a_gap_or_traced_for_the_duration() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record -o brief -- ./daemon; ptscope record -o whole --duration 100s -- ./daemon";
    scratch.build("daemon", "daemon.c", "").lab("", script).succeeded().said("has left these running: daemon (pid ");
    let (brief, whole) = (scratch.report("-i brief"), scratch.report("-i whole"));
    assert!(brief.gaps("stopped").len() == 1 && brief.0["totals"]["covered"].is_null(), "{}", brief.0);
    assert_eq!((whole.of("handle", "calls"), whole.list("gaps").len()), (50, 0));
}
