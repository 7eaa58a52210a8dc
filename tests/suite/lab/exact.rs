//! Counts and branches, against the lab's truth and perf.

use super::{PERF_RECORD, assert_branches_are_true};
use crate::support::Scratch;

const WORKLOADS: [&str; 4] =
    ["ls /", "$PTLAB_BIN/threads", "sh -c 'ls /etc | sort -r | wc -l'", "$PTLAB_BIN/hard-cases"];

#[test]
fn our_recordings_decode_to_the_truth_here_and_in_perf() {
    let Some(scratch) = Scratch::with_lab() else { return };
    for workload in WORKLOADS {
        scratch
            .lab_with_aslr("--branches=branches.txt", &format!("ptscope record --no-probe -- {workload}"))
            .succeeded();
        let report = scratch.report("");
        assert_eq!(report.exact_instructions(), scratch.truth("instructions"), "{workload}");
        assert_eq!(report.0["source"], "hardware");
        assert_eq!(report.0["totals"]["decoded_bytes"], scratch.truth("bytes"));
        assert_eq!(scratch.perf_count("ptscope.data"), scratch.truth("instructions"), "{workload}");
        assert_branches_are_true(&scratch, "");
    }
}

#[test]
fn perfs_recordings_decode_to_the_truth() {
    let Some(scratch) = Scratch::with_lab() else { return };
    for workload in WORKLOADS {
        let record = format!("{PERF_RECORD} -o perf.data -e intel_pt//u -- {workload}");
        scratch.lab_with_aslr("--branches=branches.txt", &record).succeeded();
        let input = "-i perf.data --buildid-dir cache";
        assert_eq!(scratch.report(input).exact_instructions(), scratch.truth("instructions"), "{workload}");
        assert_branches_are_true(&scratch, input);
    }
}

#[test]
fn each_model_and_setting_decodes_to_the_truth() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let cases = [
        ("--model=broadwell --early-fup", ""),
        ("--model=geminilake", ""),
        ("", "-e cyc"),
        ("", "-e intel_pt/noretcomp,psb_period=0/u"),
    ];
    for (machine, terms) in cases {
        scratch.lab(machine, &format!("ptscope record {terms} -- sh -c '$PTLAB_BIN/threads; ls /'")).succeeded();
        assert_eq!(scratch.report("").exact_instructions(), scratch.truth("instructions"), "{machine} {terms}");
    }
}

#[test]
fn terms_are_checked_against_the_processor() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.lab("", "ptscope record -e ptw -- touch ran").exited(125).said("does not support `ptw`");
    scratch.lab("", "ptscope record -e mtc_period=4 -- touch ran").exited(125).said("use one of [0, 3, 6, 9]");
    assert!(!scratch.path("ran").exists() && !scratch.path("ptscope.data").exists());
}

#[test]
fn calls_from_four_threads_are_all_counted_on_any_number_of_workers() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "");
    scratch.lab("", "ptscope record -o short -- ./calls; ptscope record -o long -- ./calls 2000000").succeeded();
    let report = scratch.report("-i short");
    assert_eq!((report.of("counted", "calls"), report.of("worker", "calls")), (49_380, 4));
    assert_eq!(report.of("pthread_create@plt", "calls"), 4);
    assert_eq!(report.list("threads").len(), 5);

    let long = scratch.report("-i long --jobs 1");
    assert_eq!(long.of("counted", "calls"), 8_000_000);
    assert_eq!(long.exact_instructions() + report.instructions(), scratch.truth("instructions"));
    assert_eq!(scratch.report("-i long --jobs 7"), long);
    let stacks = scratch.stacks("-i long");
    assert_eq!(stacks.keys().filter(|stack| stack.ends_with(";counted")).count(), 1);
    assert!(stacks.keys().all(|stack| !stack.contains("[uncertain]")));
}

#[test]
fn a_recording_outlives_its_program_and_libraries() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.sh("mkdir app").succeeded();
    scratch.build("app/loader", "loader.c", "");
    scratch.build("app/one.so", "plugin.c", "-shared -fPIC -DNAME=one -DPADDING=1");
    scratch.build("app/two.so", "plugin.c", "-shared -fPIC -DNAME=two -DPADDING=5 -Wl,--build-id=none");
    scratch.lab_with_aslr("", "ptscope record -- app/loader app/one.so one app/two.so two app/one.so one").succeeded();
    let before = scratch.report("");
    scratch.sh("rm -r app; mv ptscope.data moved").succeeded();

    let after = scratch.report("-i moved");
    assert_eq!(after, before);
    assert_eq!(after.exact_instructions(), scratch.truth("instructions"));
    assert_eq!((after.of("one", "calls"), after.of("two", "calls")), (200, 100));
    assert!(after.list("functions").iter().any(|function| function["object"] == "[vdso]"));
    assert_eq!(scratch.perf_count("moved"), scratch.truth("instructions"));
}

#[test]
fn a_tiny_ring_gives_gaps_and_tracing_goes_on_after_each() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "");
    for machine in ["--model=skylake", "--model=broadwell"] {
        scratch.lab(machine, "ptscope record --aux-size 8K -- ./calls 3000000").succeeded().said("buffer-full");
        let report = scratch.report("");
        let gaps = report.gaps("buffer-full");
        assert_eq!(gaps, report.lost());
        assert!(gaps.iter().map(|gap| gap["count"].as_u64().unwrap()).sum::<u64>() >= 5);
        assert!(gaps[0]["remedy"].as_str().unwrap().contains("--aux-size"));
        assert!(report.instructions() <= scratch.truth("instructions"));

        let listing = scratch.sh("ptscope script --show branches").succeeded().stdout;
        let resumed = listing.split("# gap buffer-full").skip(1).filter(|after| after.contains("counted+0x0")).count();
        assert!(resumed >= 4, "{machine}: tracing went on after {resumed} gaps");
        // Whatever was seen after a gap either has its true callers or says that they are not known.
        for stack in scratch.stacks("").keys().filter(|stack| stack.ends_with(";counted")) {
            assert!(stack.ends_with(";worker;counted") || stack.ends_with("[uncertain];counted"), "{stack}");
        }
    }
}
