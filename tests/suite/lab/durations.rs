//! Single calls that are deep, in the kernel, or shorter than the clock's step.

use crate::support::Scratch;

const MILLISECOND: u64 = 1_000_000;

#[test]
fn a_task_s_kernel_calls_last_across_its_sleep() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("handler", "handler.c", "").lab("", "ptscope record --kernel -- ./handler 0 0 slow").succeeded();
    let report = scratch.report("--latency do_nanosleep");
    let latency = report.latency();
    assert_eq!((&latency["count"], &latency["incomplete"]), (&21.into(), &0.into()));
    let slowest = &latency["slowest"][0];
    assert!(slowest["duration_ns"].as_u64().unwrap() >= 300 * MILLISECOND, "{slowest}");
    assert!(slowest["off_cpu_ns"].as_u64().unwrap() >= 280 * MILLISECOND, "{slowest}");

    let explained = scratch.sh("ptscope explain handle --json").succeeded().json_lines().remove(0);
    let path = explained.list("differences")[0]["path"].as_array().unwrap();
    assert_eq!(path[path.len() - 3..], ["do_nanosleep_[k]", "schedule_[k]", "__schedule_[k]"]);
    // The driver's own calls are cut where it stops the trace.
    assert_eq!(scratch.report("--latency pt_event_stop").latency()["count"], 0);
}

#[test]
fn calls_are_timed_at_any_depth() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("handler", "handler.c", "").lab("", "ptscope record -- ./handler 0 1100 slow").succeeded();
    for flags in ["", "--callers leaf"] {
        let report = scratch.report(&format!("--latency handle {flags}"));
        let latency = report.latency();
        assert_eq!(latency["count"], 20);
        assert!(latency["max_ns"].as_u64().unwrap() >= 300 * MILLISECOND, "{latency}");
        assert!(latency["histogram"][0]["from_ns"].as_u64().unwrap() >= 2 * MILLISECOND, "{latency}");
    }
    assert_eq!(scratch.report("--latency descend").latency()["count"], 1101);
    assert!(scratch.sh("ptscope explain handle").succeeded().stdout.contains("   usleep\n"));

    // Most calls of `leaf` have no timing packet in them.
    let text = scratch.sh("ptscope report --latency leaf").succeeded().stdout;
    let elapsed = text.lines().find(|line| line.ends_with("elapsed")).unwrap();
    assert!(elapsed.trim_start().starts_with('<') && !text.contains(" 0 ns"), "{text}");
}

#[test]
fn a_call_that_never_returns_is_still_open_and_has_its_age() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record -- timeout 3 ./handler 0 0 hang || [ $? = 124 ]";
    scratch.build("handler", "handler.c", "").lab("", script).succeeded();
    let report = scratch.report("--latency handle");
    let latency = report.latency();
    assert_eq!((&latency["count"], &latency["untimed"]["open"]), (&10.into(), &1.into()));
    assert!(latency["still_open"][0]["duration_ns"].as_u64().unwrap() >= 1000 * MILLISECOND, "{latency}");
    assert!(latency["max_ns"] == latency["still_open"][0]["duration_ns"] && latency["max_is_lower_bound"] == true);
    let explained = scratch.sh("ptscope explain --json handle").succeeded().json_lines().remove(0).0;
    assert!(explained["slowest"]["duration_ns"] == latency["max_ns"] && explained["slowest_is_lower_bound"] == true);
}

#[test]
fn time_whose_place_is_not_known_gets_no_cause() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "perf='perf --buildid-dir cache record -q --no-bpf-event -e intel_pt//u'
        ptscope record -o ours -C 0 -- taskset 1 ./hopper; $perf -o perfs -C 0 -- taskset 1 ./hopper
        $perf -o naps.data --per-thread --timestamp -- ./naps";
    scratch.build("hopper", "hopper.c", "").build("naps", "naps.c", "").lab("", script).succeeded();
    for recording in ["ours", "perfs"] {
        let explain = format!("ptscope explain --json -i {recording} --buildid-dir cache whole");
        let explained = scratch.sh(&explain).succeeded().json_lines().remove(0);
        let duration = explained.0["slowest"]["duration_ns"].as_u64().unwrap();
        let [running, missing]: [u64; 2] = ["running", "missing"]
            .map(|kind| explained.list("differences").iter().filter_map(|each| each["kinds"][kind].as_u64()).sum());
        // How long the traced part runs depends on the load of the lab's host.
        assert!(missing > (duration - running) / 2 && explained.list("waits").is_empty(), "{}", explained.0);
    }
    let report = scratch.report("-i naps.data --buildid-dir cache --latency nap");
    let latency = report.latency();
    assert!(latency["count"] == 10 && latency["p50_ns"].as_u64() >= Some(50 * MILLISECOND), "{latency}");
    let unknown = [&latency["on_cpu"], &latency["slowest"][0]["off_cpu_ns"], &report.0["totals"]["covered"]];
    assert!(unknown.iter().all(|figure| figure.is_null()), "{unknown:?}");
}

#[test]
fn idle_cpus_are_none_of_the_targets_time() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // /proc/stat has the kernel's own sum of busy time, in hundredths of a second.
    let script = "busy() { awk '$1 == \"cpu\" { print $2 + $3 + $4 + $7 + $8 }' /proc/stat; }
        before=$(busy); ptscope record -a -- sleep 2; echo $(($(busy) - before))";
    let busy: u64 = scratch.lab("--cpus=4", script).succeeded().stdout.trim().parse().unwrap();
    let report = scratch.report("");
    let decoded: u64 = report.list("functions").iter().map(|function| function["self_ns"].as_u64().unwrap()).sum();
    let target = report.0["totals"]["target_ns"].as_u64().unwrap();
    assert!(decoded <= target && target <= (busy + 50) * 10_000_000 && busy < 600, "{decoded} {target} {busy}");
}
