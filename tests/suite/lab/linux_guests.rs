//! A Linux guest inside the lab, whose own programs are followed by its side-band.

use serde_json::Value;

use super::privilege::assert_only_the_broker_is_privileged;
use crate::support::{ROOT, Report, Scratch};

const WORK: &str = "/handler 0 3 slow
    /left & /right; wait
    insmod /late.ko; echo 100 >/sys/module/late/parameters/run
    /timed";

fn with_guest() -> Option<Scratch> {
    Scratch::with(&["busybox", "cpio"])?;
    let scratch = Scratch::with_lab()?;
    scratch.build("handler", "handler.c", "").build("timed", "timed.c", "");
    scratch.build("left", "twins.c", "-static -DNAME=left -DLENGTH=3");
    scratch.build("right", "twins.c", "-static -DNAME=right -DLENGTH=7");
    std::fs::write(scratch.path("work"), WORK).unwrap();
    let build = format!(
        "kernel=$('{ROOT}/tests/ptlab/ptlab' kernel)
        printf '#define PREFIX late\\n#include \"{ROOT}/tests/programs/module.c\"\\n' >late.c
        echo 'obj-m := late.o' >Kbuild; make -s -C \"$kernel/headers\" M=$PWD
        '{ROOT}/tests/programs/make-guest' \"$kernel\" work handler timed left right late.ko"
    );
    scratch.sh(&build).succeeded();
    Some(scratch)
}

/// Returns the flags that name both recordings.
fn trace_guest(scratch: &Scratch, name: &str, vcpus: u32, arguments: &str) -> String {
    let script = format!("'{ROOT}/tests/programs/trace-guest' {name} {vcpus} '{arguments}'");
    scratch.lab("--kvm --cpus=1 --timeout=400", &script).succeeded();
    format!("-i {name}/host --guest {name}/sideband")
}

fn warns(report: &Report, words: &str) -> bool {
    report.list("warnings").iter().any(|warning| warning.as_str().unwrap().contains(words))
}

fn has_guest_code(report: &Report) -> bool {
    report.list("functions").iter().any(|function| function["vm"].is_u64())
}

fn assert_counts_are_true(scratch: &Scratch, input: &str) {
    let report = scratch.report(input);
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert_eq!(report.list("warnings"), [] as [Value; 0]);
    assert_eq!(report.0, scratch.report(&format!("{input} --jobs 1")).0);

    let user = scratch.report(&format!("{input} --space guest-user"));
    assert_eq!(["handle", "left", "right"].map(|name| user.of(name, "calls")), [20, 900, 900]);
    assert_eq!(["left", "right"].map(|name| user.of(name, "instructions")), [900 * 4, 900 * 8]);
    let kernel = scratch.report(&format!("{input} --space guest-kernel"));
    assert_eq!(["late_hot", "late_rare", "late_apart"].map(|name| kernel.of(name, "calls")), [101, 200, 300]);

    for (thread, function, calls) in [("left", "left", 300), ("right-second", "right", 600)] {
        let thread = report.list("threads").iter().find(|row| row["comm"] == thread && row["vm"].is_u64()).unwrap();
        assert_eq!(scratch.report(&format!("{input} --tid {}", thread["tid"])).of(function, "calls"), calls);
    }
}

fn assert_stacks_are_true(scratch: &Scratch, input: &str) {
    let stacks = scratch.stacks(input);
    let in_guest = |innermost: &str| -> Vec<(&str, u64)> {
        let ending = stacks.iter().filter(|(stack, _)| stack.ends_with(innermost));
        ending.map(|(stack, &count)| (stack.rsplit_once("_[k];").unwrap().1, count)).collect()
    };
    let chain = ["ioctl;", ";handler;_start_[g];", ";main_[g];descend_[g];", ";handle_[g];", ";do_nanosleep_[g]"];
    assert!(
        stacks.keys().any(|stack| chain.iter().map(|part| stack.find(part)).is_sorted_by(|a, b| a.is_some() && a < b))
    );
    assert!(in_guest(";handle_[g]").iter().all(|(stack, _)| stack.matches("descend_[g]").count() == 4));

    let mut instructions = [0; 2];
    for (stack, count) in in_guest(";left_[g]") {
        let is_second = stack.starts_with("left-second;");
        let callers = if is_second { ";second_[g];turn_[g];left_[g]" } else { ";main_[g];turn_[g];left_[g]" };
        assert!(stack.ends_with(callers) && !stack.contains("uncertain"), "{stack}");
        instructions[usize::from(is_second)] += count;
    }
    assert_eq!(instructions, [300 * 4, 600 * 4]);
}

fn assert_durations_are_true(scratch: &Scratch, name: &str, input: &str) {
    let story = scratch.sh(&format!("ptscope explain {input} handle")).succeeded().stdout;
    assert!(story.contains("20 calls") && story.contains("in do_nanosleep"), "{story}");
    for function in ["handle", "turn", "serve"] {
        for latency in scratch.report(&format!("{input} --latency {function}")).list("latency") {
            assert_eq!(latency["incomplete"], 0, "{latency}");
        }
    }

    for call in scratch.report(&format!("{input} --latency turn")).list("latency")[0]["slowest"].as_array().unwrap() {
        let [start, end] = ["start_ns", "end_ns"].map(|time| call[time].as_f64().unwrap() / 1e9);
        assert!(scratch.report(&format!("{input} --time {start:.9},{end:.9}")).exact_instructions() > 0);
    }

    let console = scratch.read(&format!("{name}/console"));
    let own: f64 = console.split_once("slowest: ").unwrap().1.lines().next().unwrap().trim().parse().unwrap();
    let ours = scratch.report(&format!("{input} --latency serve")).list("latency")[0]["max_ns"].as_f64().unwrap();
    // The guest reads its clock outside of the call, and can lose its CPU in between.
    assert!((own * 0.9..own * 1.001).contains(&ours), "{ours} and {own}");
    let story = scratch.sh(&format!("ptscope explain --json {input} serve")).succeeded().json_lines().remove(0);
    let handler = story.list("tree").iter().find(|step| step["function"] == "kvm_emulate_cpuid");
    let is_true = |step: &Value| step["slowest"]["calls"] == 500 && step["kinds"]["in-host"].is_u64();
    assert!(handler.is_some_and(is_true), "{}", story.0);
    scratch.sh(&format!("ptscope export {input} --format perfetto | grep -qa 'handler .guest tid'")).succeeded();
}

/// Traces a guest, and holds all that is decoded of it to the truth.
fn follow_guest(scratch: &Scratch, name: &str, vcpus: u32, arguments: &str) {
    let input = trace_guest(scratch, name, vcpus, arguments);
    assert_only_the_broker_is_privileged(&scratch.read(&format!("{name}/console")), 1000);
    assert!(scratch.read(&format!("{name}/console")).contains("clock: kvm-clock"));
    assert_counts_are_true(scratch, &input);
    assert_stacks_are_true(scratch, &input);
    assert_durations_are_true(scratch, name, &input);
}

fn assert_is_refused(scratch: &Scratch, guest: &str, words: &str) {
    let report = scratch.report(&format!("-i one/host --guest {guest}"));
    assert!(warns(&report, words) && !has_guest_code(&report), "{:?}", report.list("warnings"));
    scratch.sh(&format!("ptscope store -i one/host --guest {guest}")).exited(1).said(words);
}

#[test]
#[ignore = "it boots two guests; scripts/check-kernels runs it"]
fn a_guest_with_two_vcpus_and_pti_is_followed_and_its_sideband_fits_no_other_boot() {
    let Some(scratch) = with_guest() else { return };
    follow_guest(&scratch, "two", 2, "pti=on");
    trace_guest(&scratch, "one", 2, "no-kvmclock nokaslr mitigations=off");
    assert_is_refused(&scratch, "two/sideband", "is from another boot");
}

#[test]
#[ignore = "it boots a further guest, and decodes in the lab; scripts/check-kernels runs it"]
fn live_follows_a_guests_programs_by_the_sideband_that_it_streams() {
    let Some(scratch) = with_guest() else { return };
    trace_guest(&scratch, "live", 1, "streams mitigations=off");
    assert!(scratch.read("live/console").contains("clock: kvm-clock"));
    let intervals = Report::lines(&scratch.read("live/live.json"));
    assert_eq!(intervals.iter().map(Report::exact_instructions).sum::<u64>(), scratch.truth("instructions"));
    let in_live = |name| intervals.iter().map(|interval| interval.of(name, "calls")).sum::<u64>();
    assert_eq!(["handle", "left", "right", "late_hot"].map(in_live), [20, 900, 900, 101]);
    // The recording has the side-band too.
    assert_counts_are_true(&scratch, "-i live/host");
    assert_stacks_are_true(&scratch, "-i live/host");
}

#[test]
fn a_guests_programs_are_followed_by_its_own_sideband() {
    let Some(scratch) = with_guest() else { return };
    follow_guest(&scratch, "one", 1, "mitigations=off");

    let cut = "cp -r one/sideband half
        truncate --size=$(($(ptscope dump -i half | grep -F 'right (exec)' | cut -d' ' -f1))) half/data
        cp -r one/sideband bare; truncate --size=1M bare/kcore_dir/kcore";
    scratch.sh(cut).succeeded();
    assert_is_refused(&scratch, "bare", "damaged or cut short");
    let none = scratch.report("-i one/host");
    assert!(!has_guest_code(&none) && none.gaps("missing-code")[0]["remedy"].as_str().unwrap().contains("--guest DIR"));

    let (half, whole) =
        (scratch.report("-i one/host --guest half"), scratch.report("-i one/host --guest one/sideband"));
    assert!(warns(&half, "it is cut short") && !half.list("gaps").is_empty());
    let late = whole.list("threads").iter().find(|thread| thread["comm"] == "timed").unwrap();
    assert!(!scratch.report(&format!("-i one/host --guest half --tid {}", late["tid"])).list("gaps").is_empty());
    for function in half.list("functions").iter().filter(|function| function["vm"].is_u64()) {
        let name = function["name"].as_str().unwrap();
        assert!(function["instructions"].as_u64() <= Some(whole.of(name, "instructions")), "{function}");
    }

    scratch.sh("ptscope store -i one/host --guest one/sideband; rm -r one/sideband").succeeded();
    assert_eq!(scratch.report("-i one/host").0, whole.0);
}
