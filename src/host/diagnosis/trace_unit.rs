//! Whether the trace unit is free, and does trace.

use nix::errno::Errno;

use super::{Case, Finding, Proof, Refusal, Trial};
use crate::host::{Process, VmxUser};
use crate::privilege::Device;

fn list<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

impl Case<'_> {
    fn proof(&self) -> Option<Proof> {
        if let Trial::Opened { proof, .. } = self.trial { Some(proof) } else { None }
    }

    pub(super) fn busy(&self) -> Option<Finding> {
        let refusal = match self.refusal() {
            Some(refusal @ Refusal::Open(Errno::EBUSY)) => refusal,
            Some(_) => return None,
            None => return Some(Finding::ok("busy", "nothing else has taken the trace unit", "the events opened")),
        };
        let census = self.host.census();
        let tracers: Vec<Process> = census.holders_of(Device::TraceBuffer).cloned().collect();
        let others: Vec<Process> = census.holders_of(Device::PerfEvent).cloned().collect();
        let unread = match census.hidden {
            0 => String::new(),
            hidden => format!("; the descriptors of {hidden} processes could not be read without root"),
        };
        let stop = |users: &[Process]| {
            format!("kill -INT {}  # or wait for it to end", list(users.iter().map(|user| user.pid), " "))
        };
        let (summary, evidence, fix) = if !tracers.is_empty() {
            (
                format!("the trace unit is taken by {}", list(&tracers, ", ")),
                "that process has mapped a PT or BTS trace buffer",
                stop(&tracers),
            )
        } else if !others.is_empty() && census.hidden == 0 {
            (
                format!("a user of the LBR or BTS shuts out Intel PT, most likely {}", list(&others, " or ")),
                "no trace buffer is mapped, and no other process has a perf event",
                stop(&others),
            )
        } else {
            let fix = if census.hidden == 0 {
                "stop the tracer, which is outside this container or in the kernel"
            } else {
                "sudo ptscope check  # names the process"
            };
            (
                "another user of Intel PT, the LBR or BTS has taken the trace unit".to_owned(),
                "no tracer was found",
                fix.to_owned(),
            )
        };
        Some(Finding::fail("busy", summary, format!("{refusal}; {evidence}{unread}"), fix))
    }

    pub(super) fn other_refusal(&self) -> Option<Finding> {
        let refusal = self.refusal()?;
        let (summary, fix) = match refusal {
            Refusal::Open(Errno::ESRCH) => {
                ("the target ended before tracing could start", "name one that runs; see `ps -eL`")
            }
            Refusal::Open(Errno::ENODEV) => ("a CPU went offline while tracing started", "try again"),
            Refusal::Open(Errno::ENOMEM) => ("the kernel is out of memory", "free some, and try again"),
            Refusal::Open(Errno::EINVAL | Errno::E2BIG | Errno::EOPNOTSUPP) => (
                "the kernel's driver refused the settings of the trace unit",
                "try without -e (Broadwell cannot turn `branch` off); without it, this needs Linux 4.12 or later",
            ),
            _ => (
                "the kernel refused to trace, for a reason that ptscope does not know",
                "see `sudo dmesg`, and report this as a bug in ptscope",
            ),
        };
        Some(Finding::fail("open", summary, refusal.to_string(), fix))
    }

    pub(super) fn vmx(&self) -> Option<Finding> {
        let (is_affected, evidence) = self.host.is_blind_under_vmx();
        if !is_affected {
            return Some(Finding::ok("vmx", "this processor traces while VMX is on", evidence));
        }
        if self.proof()? != Proof::Blind {
            let summary = "VMX is off now, but any virtual machine will stop the trace on this processor";
            return Some(Finding::warn("vmx", summary, evidence, "run no virtual machine while you trace"));
        }
        let users = self.host.vmx_users();
        let pids = users.iter().filter_map(VmxUser::pid);
        let (who, fix) = match (&users[..], list(pids, " ")) {
            ([], _) => (
                "no holder of it was found".to_owned(),
                "stop whatever has turned VMX on; `lsmod` may show a hypervisor's module".to_owned(),
            ),
            ([first, .., last @ VmxUser::Module(_)], pids) if pids.is_empty() => {
                (list([first, last], ", "), first.fix())
            }
            ([_, .., module @ VmxUser::Module(_)], pids) => {
                (list(&users, ", "), format!("kill {pids} && sleep 2 && {}", module.fix()))
            }
            ([first, ..], pids) if pids.is_empty() || users.len() == 1 => (list(&users, ", "), first.fix()),
            (_, pids) => (list(&users, ", "), format!("kill {pids}  # or shut those virtual machines down")),
        };
        let summary = format!("this processor cannot trace while VMX is on, and {who}");
        Some(Finding::fail("vmx", summary, format!("a traced loop came back empty; {evidence}"), fix))
    }

    pub(super) fn probe(&self) -> Option<Finding> {
        let report = "run scripts/selftest-hardware from ptscope's source, and report its output as a bug";
        Some(match self.proof()? {
            Proof::NotTried => Finding::warn(
                "probe",
                "no loop was traced as proof",
                "another user of the trace unit shuts out the probe",
                "",
            ),
            Proof::Blind => Finding::fail(
                "probe",
                "the trace unit opens but writes nothing, reason unknown",
                "a traced loop came back empty",
                report,
            ),
            Proof::Decoded { executed, decoded, bytes } => {
                let evidence = format!("{executed} instructions ran, and {bytes} bytes of trace decoded to {decoded}");
                match decoded == executed {
                    true => Finding::ok("probe", "a short loop was traced and decoded exactly", evidence),
                    false => Finding::fail("probe", "a short loop was traced, but not exactly", evidence, report),
                }
            }
        })
    }

    pub(super) fn clock(&self) -> Option<Finding> {
        let Trial::Opened { has_clock, .. } = self.trial else { return None };
        let source = self.host.clock_source().unwrap_or_else(|| "unknown".into());
        let evidence = format!("cap_user_time_zero is {}, and the clock source is {source}", u8::from(has_clock));
        Some(match has_clock {
            true => Finding::ok("clock", "times in the trace convert to perf's clock", evidence),
            false => Finding::warn(
                "clock",
                "times in the trace cannot be converted, so there are no durations, and threads that share a CPU may be mixed up",
                evidence,
                "boot with tsc=reliable, or in a guest with no-kvmclock",
            ),
        })
    }
}
