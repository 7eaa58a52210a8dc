//! The kernel's own code, its modules and its patches.

use super::{assert_branches_are_true, lab_with_waits};
use crate::support::{AS_NOBODY, HAZARD_FLAGS, HAZARD_STACKS, PTSCOPE, ROOT, Report, Scratch, probes};

const FILES: &str = "sh -c 'ls /usr/lib >/tmp/list; cat /tmp/list | wc >/dev/null'";
const PERF: &str = "perf --buildid-dir ptscope.data/buildid script -f -i ptscope.data";

fn assert_a_command_is_true(scratch: &Scratch, machine: &str) {
    let script = format!("ptscope record --kernel --no-probe -- {FILES}");
    scratch.lab(&format!("--branches=branches.txt {machine}"), &script).succeeded();
    assert_eq!(scratch.report("").exact_instructions(), scratch.truth("instructions"), "{machine}");
    assert_branches_are_true(scratch, "");
    let is_thunk = |stack: &String| stack.contains("__x86_indirect") || stack.contains("return_thunk");
    assert!(!scratch.stacks("").keys().any(is_thunk), "{machine}");
}

#[test]
#[ignore = "it repeats a test on other machines; scripts/check-kernels runs it"]
fn a_command_decodes_to_the_truth_with_mitigations_and_on_broadwell() {
    let Some(scratch) = Scratch::with_lab() else { return };
    for machine in ["--mitigations", "--model=broadwell"] {
        assert_a_command_is_true(&scratch, machine);
    }
}

#[test]
fn a_command_decodes_to_the_truth_here_in_perf_and_for_an_ordinary_user() {
    let Some(scratch) = Scratch::with_lab() else { return };
    assert_a_command_is_true(&scratch, "");
    assert_eq!(scratch.perf_count("ptscope.data"), scratch.truth("instructions"));
    let script = format!(
        "install '{PTSCOPE}' .; chmod -R a+rX ptscope.data; [ $(id -u) != 0 ] || user='{AS_NOBODY}'; $user ./ptscope report --json"
    );
    assert_eq!(scratch.sh(&script).succeeded().json_lines()[0], scratch.report(""));
    let [user, kernel] = ["user", "kernel"].map(|space| scratch.report(&format!("--space {space}")));
    assert_eq!(user.instructions() + kernel.instructions(), scratch.truth("instructions"));
    assert!(kernel.list("functions").iter().all(|function| function["space"] == "kernel"));
}

fn assert_each_stack_stays_with_its_thread(machine: &str) {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("hazards", "hazards.cc", HAZARD_FLAGS).build("calls", "calls.c", "");
    scratch
        .lab(machine, &format!("ptscope record -a --kernel --no-probe -- sh -c \"./calls & ./hazards; {FILES}; wait\""))
        .succeeded();
    let (report, stacks) = (scratch.report(""), scratch.stacks(""));
    assert_eq!((report.exact_instructions(), report.of("counted", "calls")), (scratch.truth("instructions"), 49_380));
    assert_eq!(scratch.sh(&format!("{PERF} --itrace=e")).succeeded().stdout, "");
    assert_eq!(probes(&stacks, "main"), HAZARD_STACKS, "{machine}");
    let ending = |end: &'static str| stacks.keys().filter(move |stack| stack.ends_with(end));
    assert_eq!(ending(";counted").collect::<Vec<_>>(), ["calls;clone3;start_thread;worker;counted"]);
    let is_whole = |stack: &String| {
        stack.starts_with("cat;cat+0x") && stack.contains("read;entry_SYSCALL_64_[k];") && !stack.contains("uncertain")
    };
    assert!(ending(";ksys_read_[k];vfs_read_[k]").any(is_whole), "{machine}");
    assert!(
        ending(";handle_mm_fault_[k]")
            .any(|stack| stack.starts_with("cat;cat+0x") && stack.contains("asm_exc_page_fault_[k]"))
    );
}

#[test]
fn in_the_whole_system_each_stack_stays_with_its_thread() {
    assert_each_stack_stays_with_its_thread("--mitigations --returns=pop");
}

#[test]
#[ignore = "it repeats a test on other machines; scripts/check-kernels runs it"]
fn each_stack_stays_with_its_thread_without_mitigations_too() {
    assert_each_stack_stays_with_its_thread("");
}

#[test]
fn a_cut_list_of_symbols_is_said_to_be_cut_and_names_nothing() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.lab("", "ptscope record --kernel --no-probe -- true").succeeded();
    for file in ["modules", "kallsyms"] {
        scratch.sh(&format!("sed -i '$d' ptscope.data/kcore_dir/{file}")).succeeded();
        let report = scratch.report("");
        let is_told = |warning: &serde_json::Value| warning.as_str().unwrap().contains(&format!("{file} is cut short"));
        assert!(report.list("warnings").iter().any(is_told), "{:?}", report.list("warnings"));
        assert!(report.list("functions").iter().all(|function| function["space"] == "user"));
    }
}

#[test]
fn live_follows_the_kernel_too() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let intervals =
        scratch.lab("", &format!("ptscope live --json --kernel --no-probe -- {FILES}")).succeeded().json_lines();
    assert_eq!(intervals.iter().map(Report::exact_instructions).sum::<u64>(), scratch.truth("instructions"));
    assert_eq!(intervals.iter().map(|interval| interval.of("__x64_sys_exit_group", "calls")).sum::<u64>(), 4);
    let script = format!(
        "install '{PTSCOPE}' /tmp; sysctl -q kernel.perf_event_paranoid=0; {AS_NOBODY} /tmp/ptscope live --kernel -- true"
    );
    scratch.lab("", &script).exited(125).said("cannot read the kernel's code: that needs root");
}

#[test]
fn patches_apply_at_their_times_and_are_marked() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "cd /sys/kernel/tracing; echo 'vfs_*' >set_ftrace_filter; cd - >/dev/null
        ptscope record --kernel --no-probe -- sh -ec 'cd /sys/kernel/tracing; read line </etc/passwd
            echo 1 >events/kmem/kfree/enable; echo function >current_tracer; echo p:probe ksys_read >kprobe_events
            echo 1 >events/kprobes/enable; read line </etc/passwd
            echo nop >current_tracer; echo 0 >events/enable; read line </etc/passwd'";
    scratch.lab("", script).succeeded();
    let report = scratch.report("--annotate vfs_read");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert!(report.of("ftrace_trampoline", "calls") > 0);
    let annotation = &report.list("annotations")[0];
    assert_eq!(annotation["total"], report.of("vfs_read", "instructions"));
    let forms: Vec<_> = annotation["instructions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|insn| insn["patched"] == true && insn["patchable"] == "ftrace")
        .collect();
    assert_eq!(forms.iter().map(|form| &form["text"].as_str().unwrap()[..3]).collect::<Vec<_>>(), ["nop", "cal"]);
    assert!(scratch.sh("ptscope report --annotate kfree").succeeded().stdout.contains("[jump label]  [patched]"));
    scratch.sh("ptscope script --show insns | grep -m1 'vfs_read+.* call .*\\[ftrace\\]  \\[patched\\]'").succeeded();
}

#[test]
fn modules_that_share_addresses_keep_their_own_names_sections_and_counts() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let build = format!(
        "for name in first second resident; do printf '#define PREFIX %s\\n#include \"{ROOT}/tests/programs/module.c\"\\n' $name >$name.c; done
        echo 'obj-m := first.o second.o resident.o' >Kbuild
        make -s -C \"$('{ROOT}/tests/ptlab/ptlab' kernel)/headers\" M=$PWD; xz first.ko"
    );
    scratch.sh(&build).succeeded();
    // Only the first has a file that can be found.
    let script = "mkdir /tmp/away; mv second.ko resident.ko /tmp/away; xz -dc first.ko.xz >/tmp/away/first.ko; insmod /tmp/away/resident.ko
        echo 'run() { echo $2 >/sys/module/$1/parameters/run; }; run resident 7
            for name in first second; do
                cp /tmp/away/$name.ko /tmp/it; insmod /tmp/it; grep ^$name /proc/modules | cut -d\\  -f6; run $name 100
                until grep -qs ${name}_apart ptscope.data/late-code; do sleep 0.1; done; run $name 10; rmmod $name
            done' >/tmp/script
        ptscope record --kernel -- sh -e /tmp/script";
    let addresses = lab_with_waits(&scratch, "", script).succeeded().stdout;
    assert_eq!(addresses.lines().next(), addresses.lines().nth(1));
    let report = scratch.report("");
    // The call from the second's init code is in a gap. It is seen only if an interrupt comes right at its entry.
    let hot = report.of("second_hot", "calls").clamp(110, 111);
    for (module, calls) in [("resident", [7, 14, 21]), ("first", [111, 221, 330]), ("second", [hot, 221, 330])] {
        for ((name, section), calls) in
            [("hot", ".text"), ("rare", ".text.unlikely"), ("apart", ".mine")].into_iter().zip(calls)
        {
            let function = report
                .list("functions")
                .iter()
                .find(|function| function["name"] == format!("{module}_{name}"))
                .unwrap();
            assert_eq!(
                (&function["object"], &function["section"], &function["calls"]),
                (&format!("[{module}]").into(), &section.into(), &calls.into()),
                "{function}"
            );
        }
    }
    report.only_missing_code(&["[second] section .init.text"]);
    scratch.sh("ptscope dump | grep 'MODULE_SECTION.* module first section .mine address 0xffff.* file offset 0x.* build-id'").succeeded();
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn the_cache_keeps_one_copy_of_each_state_and_serves_perfs_files() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "export HOME=$PWD; ptscope kcore save; ptscope kcore save; ptscope kcore save -o plain
        perf record -q --no-bpf-event -o perf.data -e intel_pt// -- true
        echo 1 >/sys/kernel/tracing/events/kmem/kfree/enable; HOME=$PWD/other ptscope kcore save --buildid-dir .debug";
    let saves = scratch.lab("", script).succeeded().stdout;
    let saves: Vec<&str> = saves.lines().collect();
    assert!(
        saves[0] == saves[1] && !saves[0].ends_with(saves[3]) && saves[0].contains("/.debug/[kernel.kcore]/"),
        "{saves:?}"
    );
    assert_eq!(scratch.sh("ls plain; HOME=$PWD ptscope kcore list | wc -l").stdout, "kallsyms\nkcore\nmodules\n2\n");
    scratch.sh(&format!("mv '{}' flipped", saves[3])).succeeded();
    let report = scratch.report("-i perf.data --buildid-dir .debug");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert!(report.list("warnings")[0].as_str().unwrap().contains("before the recording"));
    let perf = "perf --buildid-dir .debug script -f -i perf.data";
    assert_eq!(
        scratch.sh(&format!("{perf} --itrace=e; {perf} --itrace=i1i -Fip | wc -l")).stdout.trim(),
        scratch.truth("instructions").to_string()
    );

    // Each kind of machine has had a boot of its own.
    scratch
        .lab("--cpus=1", "ptscope kcore save --buildid-dir .debug; ptscope kcore save --buildid-dir rebooted")
        .succeeded();
    assert_eq!(scratch.sh("ptscope kcore list --buildid-dir .debug | wc -l").stdout, "2\n");
    let refused = scratch.report("-i perf.data --buildid-dir rebooted");
    assert!(
        refused.list("warnings")[0].as_str().unwrap().contains("relocation")
            && !refused.gaps("missing-code").is_empty()
    );
}

#[test]
fn socket_filters_that_take_each_others_places_keep_their_own_code() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("filters", "filters.c", "").lab("", "ptscope record --kernel --no-probe -- ./filters").succeeded();
    let report = scratch.report("");
    let filters =
        report.list("functions").iter().filter(|each| each["name"].as_str().unwrap().starts_with("classic_bpf"));
    let calls: Vec<u64> = filters.map(|filter| filter["calls"].as_u64().unwrap()).collect();
    // On a busy machine, a place can be reused between two looks.
    if report.list("gaps").is_empty() {
        assert_eq!((calls, report.instructions()), (vec![5; 8], scratch.truth("instructions")));
    } else {
        assert!(calls.iter().all(|&calls| calls == 5) && calls.len() >= 4, "{calls:?} {:?}", report.list("gaps"));
    }
}
