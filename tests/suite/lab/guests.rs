//! KVM guests that run their hypervisor's own code.

use serde_json::Value;

use crate::support::{Report, Scratch};

fn with_hypervisors() -> Option<Scratch> {
    let scratch = Scratch::with_lab()?;
    scratch.build("one", "guests.c", "-static -DPADDING=1").build("two", "guests.c", "-static -DPADDING=7");
    Some(scratch)
}

fn of_guest<'a>(report: &'a Report, name: &'a str) -> impl Iterator<Item = &'a Value> {
    report
        .list("functions")
        .iter()
        .filter(move |function| function["name"] == name && function["space"] == "guest-user")
}

#[test]
fn machines_and_virtual_cpus_are_kept_apart_beneath_their_hosts_stacks() {
    let Some(scratch) = with_hypervisors() else { return };
    let script =
        "ptscope record --kernel --guest-code --no-probe -- sh -c './one 1 & echo $!; ./two 2 & echo $!; wait'";
    let pids = scratch.lab("--kvm", script).succeeded().stdout;
    let report = scratch.report("");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    // The second has two virtual CPUs, of 10 and 20 rounds. An OUT that exits is not executed.
    for (pid, (calls, length)) in pids.lines().zip([(20, 3), (60, 9)]) {
        let inner = of_guest(&report, "inner").find(|function| function["vm"] == pid.parse::<u64>().unwrap()).unwrap();
        assert_eq!((&inner["calls"], &inner["instructions"]), (&calls.into(), &(calls * length).into()));
        assert!(inner["vm_exits"].as_u64() >= Some(calls) && inner["vm_exit_ns"].as_u64() > Some(0), "{inner}");
    }
    let stacks = scratch.stacks("");
    let innermost: Vec<(&String, &u64)> = stacks.iter().filter(|(stack, _)| stack.ends_with("inner_[g]")).collect();
    assert_eq!(innermost.iter().map(|(_, count)| **count).collect::<Vec<_>>(), [20 * 3, 20 * 9, 40 * 9]);
    for (stack, _) in innermost {
        assert!(
            stack.contains(";drive;ioctl;entry_SYSCALL_64_[k];") && stack.contains(";kvm_vcpu_ioctl_[k];"),
            "{stack}"
        );
        assert!(
            stack.ends_with("_[k];begin_[g];outer_[g];middle_[g];inner_[g]") && !stack.contains("uncertain"),
            "{stack}"
        );
    }
    assert!(scratch.report("--space guest-user").list("functions").iter().all(|function| function["vm"].is_u64()));
}

#[test]
fn live_counts_a_guest_exactly() {
    let Some(scratch) = with_hypervisors() else { return };
    let intervals = scratch
        .lab("--kvm", "ptscope live --json --kernel --guest-code --no-probe -- ./one 1")
        .succeeded()
        .json_lines();
    assert_eq!(intervals.iter().map(Report::exact_instructions).sum::<u64>(), scratch.truth("instructions"));
    assert_eq!(
        ["outer", "middle", "inner"]
            .map(|name| intervals.iter().map(|interval| interval.of(name, "calls")).sum::<u64>()),
        [10, 10, 20]
    );
}

#[test]
fn a_guest_is_never_decoded_against_the_host_by_accident() {
    let Some(scratch) = with_hypervisors() else { return };
    scratch.lab("--kvm", "ptscope record --kernel --no-probe -- ./one 1").succeeded();
    let (blind, sighted) = (scratch.report(""), scratch.report("--guest-code"));
    assert_eq!(blind.instructions(), scratch.report("--guest-code --space user,kernel").instructions());
    assert_eq!(sighted.exact_instructions(), scratch.truth("instructions"));
    let pid = &blind.list("threads")[0]["pid"];
    blind.only_missing_code(&[&format!("pid {pid}"), "--guest-code"]);

    scratch.lab("--kvm", "ptscope record --kernel --guest-code -- ./one 1 anonymous").succeeded();
    let report = scratch.report("");
    assert!(report.gaps("missing-code").iter().any(|gap| gap["remedy"].to_string().contains("anonymous or writable")));
    scratch.sh("ptscope record --guest-code -- true").exited(125).said("guests need --kernel");
}

#[test]
fn without_the_kernel_a_hypervisor_is_said_to_be_one_and_its_guest_is_left_out() {
    let Some(scratch) = with_hypervisors() else { return };
    scratch.build("user", "guests.c", "-static -DPADDING=1 -DUSER_MODE");
    scratch.lab("--kvm", "ptscope record -- ./user 1").succeeded().said("holds a virtual machine").said("--kernel");
    let report = scratch.report("");
    assert_eq!(["outer", "middle", "inner"].map(|name| report.of(name, "instructions")), [0; 3]);
    assert_eq!(report.of("drive", "calls"), 1);
    report.only_missing_code(&["--kernel"]);
}
