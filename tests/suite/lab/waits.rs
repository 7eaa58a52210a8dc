//! Elapsed time, and the chain of a wait.

use super::answers::{assert_has, screen, story};
use crate::support::Scratch;

#[test]
fn ten_naps_of_50_ms_have_half_a_second_elapsed_in_every_view() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record -- ./naps; ptscope record --kernel -o kernel -- ./naps";
    scratch.build("naps", "naps.c", "-g").lab("", script).succeeded();
    for input in ["", "-i kernel"] {
        let report = scratch.report(&format!("{input} --callers usleep --latency nap"));
        let (elapsed, totals) = (report.of("nap", "elapsed_ns"), &report.0["totals"]);
        assert!((500_000_000..900_000_000).contains(&elapsed) && report.of("nap", "total_ns") < 100_000_000);
        let off_cpu = totals["off_cpu_ns"].as_u64().unwrap();
        assert!(
            off_cpu > 490_000_000
                && off_cpu + totals["traced_ns"].as_u64().unwrap() <= totals["elapsed_ns"].as_u64().unwrap()
        );
        let [caller] = report.list("callers") else { panic!("{}", report.0["callers"]) };
        assert!(caller["name"] == "nap" && caller["calls"] == 10 && caller["elapsed_ns"].as_u64() >= Some(500_000_000));
        assert_eq!(scratch.report(input).of("nap", "elapsed_ns"), elapsed, "the table needs no stacks");

        let weight = |weight: &str, frame: &str| -> u64 {
            let stacks = scratch.stacks(&format!("{input} --weight {weight}"));
            stacks.iter().filter(|(stack, _)| stack.contains(frame)).map(|(_, weight)| weight).sum()
        };
        assert!(weight("elapsed", ";nap").abs_diff(elapsed) < 100_000);
        assert!(weight("cpu", ";nap") < 100_000_000 && weight("elapsed", "[off CPU]").abs_diff(off_cpu) < 1000);
    }
    let table = screen(&scratch, "ptscope report --sort elapsed --top 10");
    assert_has(&table, &["elapsed:", "off the CPU"]);
    assert_has(&table, &[" nap "]);
    scratch
        .sh("ptscope export --format perfetto >timeline; grep -q blocked timeline; grep -q 'naps off the CPU' timeline")
        .succeeded();
    let top = "ptscope export --format pprof --weight elapsed -o profile; go tool pprof -top -cum -unit=ms profile";
    assert_has(&scratch.sh(top).succeeded().stdout, &["Type: elapsed"]);

    // `busy` comes after the naps, and only the exit after that.
    let (start, end) = (scratch.report("--time ,+1ms"), scratch.report("--time -200ms,"));
    assert_eq!([start.of("busy", "calls"), end.of("busy", "calls"), end.of("_dl_start", "calls")], [0, 1, 0]);
    assert_eq!(start.of("_dl_start", "calls") + scratch.report("--time +1ms,").of("_dl_start", "calls"), 1);
    for show in ["insns", "branches", "calls"] {
        let listing = |more: &str| scratch.sh(&format!("ptscope script --show {show} {more}")).succeeded().stdout;
        assert_eq!(listing("--last 3000"), listing("| tail -n 3000"));
    }

    let (whole, hidden) = (scratch.report(""), scratch.report("--hide libc --hide ld-linux-x86-64.so.2"));
    assert!(hidden.list("functions").iter().all(|function| !function["object"].as_str().unwrap().contains(".so")));
    assert_eq!(
        hidden.list("functions").iter().map(|row| row["instructions"].as_u64().unwrap()).sum::<u64>(),
        whole.instructions()
    );
    assert_eq!(hidden.of("nap", "self_ns"), whole.of("nap", "total_ns"));
    let lines = scratch.report("--only naps --by line");
    assert_eq!(
        lines.list("lines").iter().map(|row| row["instructions"].as_u64().unwrap()).sum::<u64>(),
        whole.instructions()
    );
    scratch.sh("ptscope report --hide nap --latency nap").exited(1).said("nap is hidden");
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn a_wait_is_followed_through_two_threads_in_a_recording_and_in_a_hit() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record --kernel -o whole -- ./lock-chain
        ptscope record --kernel -o hit --when 'handle > 20ms' -- ./lock-chain";
    scratch.build("lock-chain", "lock-chain.c", "").lab("", script).succeeded();
    for recording in ["whole", "hit"] {
        let story = story(&scratch, recording, "handle");
        assert_has(&story, &["woken by holder", "pthread_mutex_unlock"]);
        assert_has(&story, &["which was blocked", "flush_log > sem_wait"]);
        assert_has(&story, &["woken by shipper", "sem_post"]);
        assert_has(&story, &["which ran", "shipper > compress"]);
    }
}

#[test]
fn a_hit_that_was_saved_while_open_is_completed_and_leaves_the_older_recording() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record -- true; ptscope record --when 'linger > 10ms' -- ./linger 2>/tmp/said &
        until grep -q 'still open' /tmp/said; do sleep 0.2; done; touch saved; wait $!; cat /tmp/said >&2";
    scratch.build("linger", "linger.c", "").lab("", script).succeeded().said("still open").said("linger has ended");
    let comparison = scratch.sh("ptscope explain --json linger").succeeded().json_lines().remove(0).0;
    assert!(
        comparison["slowest"]["duration_ns"].as_u64() > Some(2_500_000_000) && comparison["slowest_is_open"] == false
    );
    scratch.sh("ptscope report -i ptscope.data.old | grep -q 'target: true'").succeeded();
}

#[test]
fn a_goroutines_wait_is_followed_through_two_others() {
    let (Some(scratch), Some(_)) = (Scratch::with_lab(), Scratch::with(&["go"])) else { return };
    scratch.build("relay", "relay.go", "").lab("", "GOMAXPROCS=1 ptscope record -- ./relay").succeeded();
    for flags in ["", "--under main.handle", "--only 'main.*'"] {
        let story = scratch.sh(&format!("ptscope explain main.handle {flags}")).succeeded().stdout;
        assert_has(&story, &["readied by the goroutine main.holder"]);
        assert_has(&story, &["which was parked", "main.flushLog"]);
        assert_has(&story, &["readied by the goroutine main.shipper"]);
        assert_has(&story, &["which ran", "main.compress"]);
    }
    let report = scratch.report("");
    let handle = report.list("functions").iter().find(|function| function["name"] == "main.handle").unwrap();
    assert_eq!(handle["elapsed_is_lower_bound"], true);
}
