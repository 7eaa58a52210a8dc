//! What perf records, in each of its forms and settings.

use super::{PERF_RECORD, assert_branches_are_true, assert_same, branches};
use crate::support::Scratch;

const INPUT: &str = "-i perf.data --buildid-dir cache";
const SCRIPT: &str = "perf --buildid-dir cache script -f -i perf.data";

/// `from to` of each branch in perf's listing and in ours.
fn both_lists(scratch: &Scratch) -> [Vec<String>; 2] {
    let perfs = scratch.sh(&format!("{SCRIPT} --itrace=b -Fip,addr")).succeeded().stdout;
    let ours = branches(scratch, INPUT).into_iter().map(|line| line.splitn(3, ' ').last().unwrap().to_owned());
    [
        ours.collect(),
        perfs.lines().map(|line| line.replace("=>", "").split_whitespace().collect::<Vec<_>>().join(" ")).collect(),
    ]
}

#[test]
#[ignore = "it repeats a test on other machines; scripts/check-kernels runs it"]
fn each_setting_and_model_gives_the_true_branches_at_perfs_times() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let cases = [("", "cyc"), ("", "noretcomp"), ("--model=geminilake", ""), ("--model=broadwell", ""), ("", "tsc=0")];
    for (machine, terms) in cases {
        let script = format!("{PERF_RECORD} -o perf.data -e intel_pt/{terms}/u -- $PTLAB_BIN/hard-cases");
        scratch.lab(&format!("--cpus=1 --branches=branches.txt {machine}"), &script).succeeded();
        let report = scratch.report(INPUT);
        assert_eq!(report.exact_instructions(), scratch.truth("instructions"), "{machine} {terms}");
        assert_eq!(report.list("functions")[0]["ipc"].is_f64(), terms == "cyc");
        if terms == "tsc=0" {
            assert!(report.list("functions")[0]["self_ns"].is_null());
            continue;
        }
        assert_branches_are_true(&scratch, INPUT);
        if machine == "--model=broadwell" {
            continue;
        }
        // The lab's MTC period is 8 crystal ticks of half a microsecond.
        let period = if terms == "cyc" { 4000 } else { report.0["resolution_ns"].as_u64().unwrap() };
        let times = |command: String| -> Vec<u64> {
            let listing =
                scratch.sh(&format!("{command} | grep -oE '[0-9]+\\.[0-9]{{9}}:' | tr -d .:")).succeeded().stdout;
            listing.lines().map(|time| time.parse().unwrap()).collect()
        };
        let (ours, perfs) = (
            times(format!("ptscope script --show branches {INPUT}")),
            times(format!("{SCRIPT} --itrace=b --ns -Ftime")),
        );
        assert!(ours.len() == perfs.len() && ours.is_sorted() && period <= 4000);
        let worst = ours
            .iter()
            .zip(&perfs)
            .map(|(ours, perfs)| ours.abs_diff(*perfs))
            .enumerate()
            .max_by_key(|&(_, error)| error)
            .unwrap();
        assert!(worst.1 <= period + 2, "{machine} {terms}: {worst:?}");
    }
}

#[test]
fn each_form_of_file_gives_the_true_branches() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let forms =
        ["--per-thread -o perf.data", "-z -o perf.data", "-o - >perf.data", "-z -o - >perf.data", "-Se -o perf.data"];
    for form in forms {
        let script = format!("rm -f perf.data; {PERF_RECORD} -e intel_pt//u {form} -- sh -c 'exec ls / >/dev/null'");
        scratch.lab("--cpus=1 --branches=branches.txt", &script).succeeded();
        assert_branches_are_true(&scratch, INPUT);
        let piped =
            scratch.sh("cat perf.data | ptscope report --json -i - --buildid-dir cache").succeeded().json_lines();
        assert_eq!(piped[0].exact_instructions(), scratch.truth("instructions"), "{form}");
    }
}

#[test]
fn a_filter_gives_the_true_branches() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!("{PERF_RECORD} -o perf.data -e intel_pt//u --filter 'filter handle @ server' -- ./server 50");
    scratch.build("server", "server.c", "").lab("--branches=branches.txt", &script).succeeded();
    assert_branches_are_true(&scratch, INPUT);
    assert_eq!(scratch.report(INPUT).of("handle", "calls"), 200);
}

#[test]
fn where_trace_is_lost_our_branches_are_perfs() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("loop", "loop.S", "-DROUNDS=3000000").build("calls", "calls.c", "");
    let wrapped = "-Se -m,16 -e intel_pt//u -- ./loop";
    let sampled = "--aux-sample=8192 -e '{intel_pt//u,cpu-clock/period=20000000/u}' -- ./loop";
    for (machine, arguments, cause) in [
        ("--overflow=5000", "-e intel_pt//u -- ./calls", "overflow"),
        ("", wrapped, "stopped"),
        ("", sampled, "stopped"),
    ] {
        scratch.lab(&format!("--cpus=1 {machine}"), &format!("{PERF_RECORD} -o perf.data {arguments}")).succeeded();
        let report = scratch.report(INPUT);
        assert!(
            report.gaps(cause).len() == report.list("gaps").len() && !report.gaps(cause).is_empty(),
            "{:?}",
            report.list("gaps")
        );
        // Where decoding starts in the middle of the flow, perf makes up a branch from nowhere.
        let [ours, perfs] = both_lists(&scratch)
            .map(|list| list.into_iter().filter(|line| !line.starts_with("0 ")).collect::<Vec<_>>());
        assert_same(&ours, &perfs, arguments);
    }
}

#[test]
fn ptwrite_values_are_listed_with_their_addresses_however_those_are_known() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let list = |terms: &str| {
        scratch
            .lab("--model=geminilake", &format!("setarch -R ptscope record -e {terms} -- $PTLAB_BIN/ptwrite"))
            .succeeded();
        scratch.sh("ptscope script --show ptwrite").succeeded().stdout
    };
    let by_packet = list("ptw,fup_on_ptw,branch=0");
    let values: Vec<&str> = by_packet.lines().map(|line| line.split(' ').nth(1).unwrap()).collect();
    assert_eq!(values, ["1", "2", "3", "4", "1122334455667788"]);
    for terms in ["ptw", "ptw,fup_on_ptw"] {
        assert_eq!(list(terms), by_packet);
        assert_eq!(scratch.report("").exact_instructions(), scratch.truth("instructions"));
    }
}

#[test]
fn a_file_without_a_trace_says_what_it_holds() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.lab("", &format!("{PERF_RECORD} -o perf.data -e cpu-clock:u -- true")).succeeded();
    scratch.sh("ptscope report -i perf.data").exited(1).said("no Intel PT trace, only the events cpu-clock:u");
}
