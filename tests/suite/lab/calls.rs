//! Single calls: their latency, the flight recorder and the filter.

use super::{START_PHASES, lab_with_waits};
use crate::support::Scratch;

const MS: u64 = 1_000_000;

fn with_server() -> Option<Scratch> {
    let scratch = Scratch::with_lab()?;
    scratch.build("server", "server.c", "");
    Some(scratch)
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn the_one_slow_call_is_caught_on_its_worker_and_explained() {
    let Some(scratch) = with_server() else { return };
    for flags in ["", "--kernel"] {
        let output =
            scratch.lab("", &format!("ptscope record {flags} --when 'handle > 700ms' -- ./server 2000")).succeeded();
        output.said("caught handle taking").said("watched by probes");
        let report = scratch.report("--latency handle");
        let remedies: Vec<&str> = report.gaps("stopped").iter().map(|gap| gap["remedy"].as_str().unwrap()).collect();
        assert!(!remedies.is_empty() && remedies.iter().all(|remedy| remedy.starts_with("none")), "{remedies:?}");
        let slowest = &report.list("latency")[0]["slowest"][0];
        assert!(slowest["tid"] != slowest["pid"] && slowest["off_cpu_ns"].as_u64() >= Some(890 * MS), "{slowest}");
        let explanation = scratch.sh("ptscope explain handle").succeeded().stdout;
        let first = explanation.lines().skip_while(|line| !line.ends_with("where")).nth(2).unwrap();
        assert!(first.ends_with(" -   slow_path") && explanation.contains("\nblocked "), "{explanation}");

        // The flags that it prints cut the recording down to that call.
        let flags = &explanation.lines().nth(1).unwrap()[explanation.lines().nth(1).unwrap().find("--tid").unwrap()..];
        assert_eq!(scratch.report(flags).of("slow_path", "calls"), 1);
        assert!(scratch.sh(&format!("ptscope script --show calls {flags}")).succeeded().stdout.contains("} slow_path"));
    }
}

#[test]
fn further_hits_get_recordings_of_their_own_and_no_hit_gets_none() {
    let Some(scratch) = with_server() else { return };
    scratch.lab("", "ptscope record --when 'timed > 300ms' --hits 3 -o hit -- ./server spread").succeeded();
    for recording in ["hit", "hit.2", "hit.3"] {
        assert!(
            scratch.report(&format!("-i {recording} --latency timed")).list("latency")[0]["max_ns"].as_u64()
                > Some(400 * MS)
        );
    }
    scratch.lab("", "ptscope record --when absent -o miss -- ./server 0").succeeded().said("no such symbol");
    assert!(!scratch.path("hit.4").exists() && !scratch.path("miss").exists());
}

#[test]
fn a_snapshot_shows_the_calls_that_led_to_a_crash_after_the_ring_has_wrapped() {
    let Some(scratch) = with_server() else { return };
    for machine in ["", "--model=broadwell"] {
        scratch.lab(machine, "ptscope record --snapshot --aux-size 64K -- ./server crash").exited(128 + 11);
        let report = scratch.report("");
        assert!(scratch.truth("bytes") > 1_000_000 && report.0["totals"]["trace_bytes"].as_u64() <= Some(2 << 16));
        assert_eq!(report.gaps("stopped").len(), report.list("gaps").len());
        let end = scratch
            .sh("ptscope script --show calls | grep -v '^#' | tail -n 7 | cut -d: -f2 | tr -s ' '")
            .succeeded()
            .stdout;
        assert!(end.contains(" work\n doomed {\n fatal {\n } fatal (its end was not seen)\n"), "{end}");
    }
}

#[test]
fn sigusr2_saves_a_snapshot_that_can_be_read_at_once() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "{START_PHASES}
        ptscope record --snapshot --aux-size 64K -p $target 2>/tmp/ready & exec 3</tmp/ready; read line <&3
        await_running $target 10; kill -USR2 $!; await_function first_phase; cp -r ptscope.data early
        kill -USR1 $target; await_running $target 10; kill -INT $!; wait $!"
    );
    lab_with_waits(scratch.build("phases", "phases.c", ""), "", &script).succeeded();
    let (early, whole) = (scratch.report("-i early"), scratch.report(""));
    assert!(early.gaps("corrupt").is_empty() && early.of("second_phase", "instructions") == 0);
    assert!(
        whole.of("first_phase", "instructions") >= early.of("first_phase", "instructions")
            && whole.of("second_phase", "instructions") > 0
    );
    scratch
        .sh("perf --buildid-dir ptscope.data/buildid script -f -i ptscope.data --itrace=b | grep -q second_phase")
        .succeeded();
}

#[test]
fn a_known_spread_of_durations_gives_its_percentiles_with_a_filter_too() {
    let Some(scratch) = with_server() else { return };
    for filter in ["", "--filter timed"] {
        scratch.lab("", &format!("ptscope record --no-probe {filter} -- ./server spread")).succeeded();
        let report = scratch.report("--latency 'tim?d'");
        let latency = &report.list("latency")[0];
        assert_eq!((&latency["count"], &latency["incomplete"]), (&100.into(), &0.into()), "{filter}");
        // A sleep is never too short, and each class lies far below the next.
        for (field, range) in [("p50_ns", 1..100), ("p90_ns", 100..400), ("p99_ns", 400..1200), ("max_ns", 1200..5000)]
        {
            assert!(range.contains(&(latency[field].as_u64().unwrap() / MS)), "{field} in {latency}");
        }
        assert!(latency["off_cpu"]["max_ns"].as_u64() > Some(1190 * MS));
        assert_eq!((report.exact_instructions(), report.of("timed", "calls")), (scratch.truth("instructions"), 100));
        assert_eq!(report.list("functions").len() == 1, !filter.is_empty());
    }
    scratch.lab("", "ptscope record --filter absent -- ./server 0").exited(125).said("no function of the target");
}

#[test]
fn spans_of_time_add_up_to_the_whole_and_agree_with_the_listing() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "").lab("", "ptscope record -- ./calls 5000000").succeeded();
    let times = scratch.sh("ptscope dump | grep ' AUX ' | cut -d' ' -f6 | sort -n").succeeded().stdout;
    let times: Vec<&str> = times.lines().collect();
    let [early, late] = [times[times.len() / 2], times[times.len() * 3 / 4]];
    let parts = [format!(",{early}"), format!("{early},{late}"), format!("{late},")]
        .map(|span| scratch.report(&format!("--time {span}")));
    assert_eq!(parts.iter().map(|part| part.exact_instructions()).sum::<u64>(), scratch.truth("instructions"));
    assert_eq!(parts.iter().map(|part| part.of("counted", "calls")).sum::<u64>(), 20_000_000);
    let thread = &parts[1].list("threads")[0];
    let listed = scratch
        .sh(&format!("ptscope script --show addresses --time {early},{late} --tid {} | wc -l", thread["tid"]))
        .stdout;
    assert_eq!(listed.trim(), thread["instructions"].to_string());
}
