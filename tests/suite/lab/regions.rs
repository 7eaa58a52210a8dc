//! Tracing only a part: `--under`, `--paused`, `--control` and `--max-size`.

use crate::support::{Report, Scratch};

fn with_regions() -> Option<Scratch> {
    let scratch = Scratch::with_lab()?;
    scratch.build("regions", "regions.c", "-Wl,-z,now");
    Some(scratch)
}

fn calls(report: &Report) -> [u64; 3] {
    ["region", "inside", "outside"].map(|name| report.of(name, "calls"))
}

fn trace_bytes(report: &Report) -> u64 {
    report.0["totals"]["trace_bytes"].as_u64().unwrap()
}

/// This is also run on other kernels, where there may be no gate.
#[test]
fn under_gives_one_count_gated_ungated_live_and_afterwards() {
    let Some(scratch) = with_regions() else { return };
    let script = "ptscope record -o gated --under region -- ./regions; ptscope record -o whole -- ./regions
        ptscope record -o ungated --under region --no-gate -- ./regions; uname -r >release
        ptscope live --json --under region -- ./regions";
    let output = scratch.lab("", script).succeeded();
    let [gated, ungated, whole] =
        ["gated", "ungated", "whole --under region"].map(|input| scratch.report(&format!("-i {input}")));
    for report in [&gated, &ungated, &whole] {
        assert_eq!((calls(report), report.exact_instructions()), ([150, 15_000, 0], whole.instructions()));
        assert_eq!(report.list("warnings"), [] as [&str; 0]);
    }
    assert_eq!(output.json_lines().iter().map(Report::exact_instructions).sum::<u64>(), whole.instructions());
    let listed = scratch.sh("ptscope script -i whole --under region --show addresses | wc -l").succeeded().stdout;
    let folded: u64 = scratch.stacks("-i gated").values().sum();
    assert_eq!([listed.trim().parse().unwrap(), folded], [whole.instructions(); 2]);

    let has_gate = !["5.", "6.1."].iter().any(|old| scratch.read("release").starts_with(old));
    output.said(if has_gate { "--under pauses the trace unit" } else { "has no aux_pause" });
    assert_eq!(2 * trace_bytes(&gated) < trace_bytes(&ungated), has_gate);
}

#[test]
fn a_gate_can_be_in_a_library_and_in_a_running_process() {
    let Some(scratch) = with_regions() else { return };
    let script = "ptscope record -o library --under usleep -- ./regions
        ./handler 4 3 slow & ptscope record -o running --under handle -p $!";
    let output = scratch.build("handler", "handler.c", "").lab("", script).succeeded();
    assert_eq!(output.stderr.matches("--under pauses").count(), 2, "{}", output.stderr);
    assert_eq!(scratch.report("-i library").of("clock_nanosleep", "calls"), 150);
    assert_eq!(["handle", "leaf", "descend"].map(|name| scratch.report("-i running").of(name, "calls")), [20, 20, 0]);
}

#[test]
fn there_is_no_gate_that_could_lose_a_call_and_one_that_does_leaves_a_gap() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let ways = ["callback", "fork", "pointer", "signal", "exec", "plain", "raw-fork"];
    for how in ways {
        scratch.build(how, "gate-escapes.c", &format!("-DHOW='\"{how}\"'"));
    }
    let record = "ptscope record --no-probe -o $how.data --under region -- ./$how 2>$how.log";
    scratch.lab("", &format!("for how in {}; do {record}; done", ways.join(" "))).succeeded();
    for how in ways {
        let (report, log) = (scratch.report(&format!("-i {how}.data")), scratch.read(&format!("{how}.log")));
        assert_eq!(log.contains("--under pauses"), matches!(how, "plain" | "raw-fork"), "{how}: {log}");
        // Each gap is a child with five calls, forked before the gate stopped pausing.
        let lost: u64 = report.list("gaps").iter().map(|gap| gap["count"].as_u64().unwrap()).sum();
        assert_eq!(lost > 0, how == "raw-fork", "{how}");
        assert!((100 - 5 * lost..=100).contains(&report.of("work", "calls")), "{how}");
    }
    // Only a gate that has stopped pausing lets the calls outside the function into the trace.
    let traced = |how| scratch.sh(&format!("ptscope dump --stats -i {how}.data | grep -i '^tnt'")).succeeded().stdout;
    let tnts = |how| traced(how).split_whitespace().filter_map(|word| word.parse::<u64>().ok()).sum::<u64>();
    assert!(tnts("raw-fork") > tnts("plain") * 6 / 5, "{} {}", traced("raw-fork"), traced("plain"));
}

#[test]
fn a_program_that_drives_control_has_exactly_its_region_traced() {
    let Some(scratch) = with_regions() else { return };
    for control in ["fifo:/tmp/ctl,/tmp/ack", "fd:7,8"] {
        let script = format!(
            "mkfifo /tmp/ctl /tmp/ack; exec 7<>/tmp/ctl 8<>/tmp/ack
            ptscope record --paused --control {control} -- ./regions control /tmp/ctl /tmp/ack"
        );
        scratch.lab("", &script).succeeded();
        let report = scratch.report("");
        assert_eq!((calls(&report), report.instructions()), ([30, 3030, 600_000], scratch.truth("instructions")));
        assert_eq!(report.gaps("stopped").len(), report.list("gaps").len());
    }
}

#[test]
fn a_snapshot_and_a_stop_are_acknowledged_once_the_recording_can_be_read() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = r#"mkfifo /tmp/ctl /tmp/ack; exec 7<>/tmp/ctl 8<>/tmp/ack; ./flood 9999 & target=$!
        ptscope record -o /tmp/r --snapshot --aux-size 64K --control fd:7,8 -p $target &
        ask() { printf "$1" >&7; head -c 5 <&8 | tr -d '\0'; }
        ask 'ping\r\n'; ask 'frobnicate\n'; sleep 1; ask 'snapshot\0'; cp -r /tmp/r early; ask stop; cp -r /tmp/r whole
        wait $!; kill $target"#;
    let output = scratch.build("flood", "flood.c", "").lab("", script).succeeded();
    assert_eq!(output.said("`frobnicate`").stdout, "ack\nnak\nack\nack\n");
    for recording in ["early", "whole"] {
        let report = scratch.report(&format!("-i {recording}"));
        assert!(report.of("busy", "calls") > 0 && report.gaps("corrupt").is_empty());
    }
}

#[test]
fn max_size_ends_a_recording_cleanly_and_the_null_sink_takes_none() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record --max-size 3MB -- ./flood; ptscope record -o /dev/null --duration 1s -- ./flood";
    scratch.build("flood", "flood.c", "").lab("", script).succeeded().said("its --max-size").said("to /dev/null");
    assert!((2_500_000..=3_000_000).contains(&scratch.path("ptscope.data/data").metadata().unwrap().len()));
    let report = scratch.report("");
    assert_eq!((report.gaps("stopped").len(), report.list("gaps").len()), (1, 1), "{:?}", report.list("gaps"));
    assert!(report.of("busy", "calls") > 100_000);
}
