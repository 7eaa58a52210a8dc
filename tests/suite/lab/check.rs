//! `check`, and the fixes that it prints.

use serde_json::Value;

use crate::support::{AS_NOBODY, PTSCOPE, Report, Scratch};

/// Sets up shell functions: `nobody` runs ptscope without privilege, and `mend` runs the fix that the last check
/// printed.
fn prelude() -> String {
    format!(
        r#"install '{PTSCOPE}' /tmp/ptscope; mkfifo /tmp/ready
        nobody() {{ {AS_NOBODY} /tmp/ptscope "$@"; }}
        ask() {{ status=0; "$@" --json >/tmp/verdict || status=$?; cat /tmp/verdict; test $status -le 1; }}
        sudo() {{ "$@"; }}
        mend() {{ eval "$(grep -o '"fix":"[^"]*' /tmp/verdict | head -n 1 | cut -c 8-)" >&2; }}"#
    )
}

/// The root cause of each check that `script` makes, or `usable`.
fn verdicts(scratch: &Scratch, machine: &str, script: &str) -> (Vec<String>, Vec<Value>) {
    let checks = scratch.lab(machine, &format!("{}\n{script}", prelude())).succeeded().json_lines();
    let verdict = |check: &Report| {
        let failures = check.list("findings").iter().filter(|finding| finding["status"] == "fail").count();
        assert_eq!(failures, usize::from(check.0["usable"] == false));
        if failures == 0 { "usable" } else { check.list("findings")[0]["id"].as_str().unwrap() }.to_owned()
    };
    (checks.iter().map(verdict).collect(), checks.iter().map(|check| check.list("findings")[0].clone()).collect())
}

#[track_caller]
fn assert_says(finding: &Value, words: &str) {
    assert!(finding["summary"].as_str().unwrap().contains(words), "{finding}");
}

#[test]
fn where_pt_works_a_loop_is_traced_as_proof() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let text = scratch.lab("", "ptscope check").succeeded().stdout;
    assert!(text.starts_with("Intel PT works here") && text.contains("mtc_period is one of [0, 3, 6, 9]"), "{text}");
    assert!(text.contains(&format!("decoded to {}\n", scratch.truth("instructions"))), "{text}");
    let text = scratch.lab("--model=none", "ptscope check").exited(1).stdout;
    assert!(text.starts_with("Cannot trace your own code: this is a virtual machine"), "{text}");
}

#[test]
fn each_paranoid_level_allows_what_check_says_and_the_fix_lifts_it() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = r#"for level in 3 2 1 0 -1; do for scope in '' -a; do
        sysctl -q kernel.perf_event_paranoid=$level
        ask nobody check $scope; if [ $status = 1 ]; then mend; nobody check $scope >&2; fi
    done; done"#;
    let (verdicts, causes) = verdicts(&scratch, "", script);
    let [no, yes] = ["permission", "usable"];
    assert_eq!(verdicts, [no, no, yes, no, yes, no, yes, yes, yes, yes]);
    assert_says(&causes[0], "Debian's kernel");
    assert_says(&causes[3], "tracing whole CPUs needs perf_event_paranoid 0");
}

#[test]
fn a_low_memlock_limit_is_named_by_check_and_by_record() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "sysctl -q kernel.perf_event_paranoid=2 kernel.perf_event_mlock_kb=8; ulimit -l 0
        nobody record -o /tmp/data -- true 2>&1 | grep -q 'too little memory may be locked'
        ask nobody check; mend; ask nobody check";
    assert_eq!(verdicts(&scratch, "", script).0, ["memlock", "usable"]);
}

#[test]
fn another_tracer_is_named() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "perf record -q --no-bpf-event -B -N -o /tmp/perf.data -a -e intel_pt//u \
            -- sh -c 'echo $PPID >pid; echo >/tmp/ready; exec sleep 200' &
        read line </tmp/ready
        ptscope record -- true 2>&1 | grep -q 'taken by perf'
        ask ptscope check; mend; wait; ask ptscope check";
    let (verdicts, causes) = verdicts(&scratch, "", script);
    assert_eq!(verdicts, ["busy", "usable"]);
    assert_says(&causes[0], &format!("perf (pid {})", scratch.read("pid").trim()));
}

#[test]
fn whoever_keeps_vmx_on_is_named_where_it_blinds() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let with_vm = "$PTLAB_BIN/kvm-guest 200 >/tmp/ready & echo $! >pid; read line </tmp/ready; ask ptscope check";
    let (found, causes) =
        verdicts(&scratch, "--model=broadwell --kvm", &format!("{with_vm}; mend; wait; ask ptscope check"));
    assert_eq!(found, ["vmx", "usable"]);
    assert_says(&causes[0], &format!("kvm-guest (pid {})", scratch.read("pid").trim()));
    assert_eq!(verdicts(&scratch, "--kvm", with_vm).0, ["usable"]);

    let eager = "--model=broadwell --kvm --append=kvm.enable_virt_at_load=1";
    let (found, causes) = verdicts(&scratch, eager, "ask ptscope check");
    assert_eq!(found, ["vmx"]);
    assert_says(&causes[0], "enable_virt_at_load");
}

#[test]
#[ignore = "it repeats other tests, for over a minute; scripts/check-kernels runs it"]
fn the_hardware_selftest_passes() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!("{}/scripts/selftest-hardware --ptscope '{PTSCOPE}' --rounds 100000", crate::support::ROOT);
    let report = scratch.lab("--timeout=900", &script).succeeded().stdout;
    assert!(report.ends_with("Result: passed\n"), "{report}");
}
