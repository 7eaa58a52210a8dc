//! Whether this user may have what tracing takes.

use std::io::{BufRead, BufReader};

use nix::errno::Errno;

use super::{Case, Finding, Refusal, Status, Trial};
use crate::host::rights::Capability;
use crate::privilege::KernelFile;
use crate::units::Tid;

/// Smaller trace buffers fill between two drains.
const SMALL_BUFFER: usize = 1 << 20;

fn sysctl(setting: &str) -> String {
    format!("sudo sysctl -w kernel.{setting}")
}

impl Case<'_> {
    pub(super) fn permission(&self) -> Option<Finding> {
        let host = self.host;
        let level = host.paranoid().unwrap_or(2);
        let is_admin = host.has_capability(Capability::SysAdmin);
        let is_privileged = is_admin || host.has_capability(Capability::Perfmon);
        let held = match (is_admin, is_privileged) {
            (true, _) => "CAP_SYS_ADMIN",
            (_, true) => "CAP_PERFMON, but not CAP_SYS_ADMIN",
            _ => "neither CAP_PERFMON nor CAP_SYS_ADMIN",
        };
        let evidence = format!("kernel.perf_event_paranoid is {level}, and this process has {held}");
        let (needed, wanted) = match self.demand {
            demand if demand.all_cpus => (0, "tracing whole CPUs"),
            demand if demand.kernel => (0, "tracing the kernel"),
            _ => (2, "tracing your own code"),
        };
        let lower = sysctl(&format!("perf_event_paranoid={needed}  # or run ptscope with sudo"));
        let fail =
            |summary: String, evidence: String, fix: &str| Some(Finding::fail("permission", summary, evidence, fix));

        let errno = match self.refusal() {
            Some(Refusal::Open(errno @ (Errno::EACCES | Errno::EPERM | Errno::ENOSYS))) => errno,
            _ => {
                let allowed = if is_privileged || level <= 0 {
                    "any process, and whole CPUs"
                } else {
                    "your own processes, but not whole CPUs (-a)"
                };
                return Some(Finding::ok("permission", format!("you may trace {allowed}"), evidence));
            }
        };
        let refusal = Refusal::Open(errno);
        if errno != Errno::EACCES && host.has_seccomp_filter() {
            let fix = match host.is_container() {
                true => "start the container with `--cap-add PERFMON`, or with `--security-opt seccomp=unconfined`",
                false => {
                    "run ptscope outside the sandbox, or allow perf_event_open in it (systemd: SystemCallFilter=@debug)"
                }
            };
            return fail(
                "a seccomp filter forbids perf_event_open".into(),
                format!("{refusal}, and /proc/self/status shows a filter"),
                fix,
            );
        }
        let ceiling = host.paranoid_ceiling();
        if !is_admin && level >= ceiling.map_or(3, |(_, ceiling)| ceiling) && (ceiling.is_some() || needed == 2) {
            let whose = ceiling.map_or("this".to_owned(), |(maker, _)| format!("{maker}'s"));
            let summary =
                format!("at perf_event_paranoid {level}, {whose} kernel allows perf events only with CAP_SYS_ADMIN");
            return fail(summary, evidence, &lower);
        }
        if !is_privileged && needed < level.min(2) {
            return fail(
                format!("{wanted} needs perf_event_paranoid {needed} or lower, or CAP_PERFMON"),
                evidence,
                &lower,
            );
        }
        let owner = |task: &dyn std::fmt::Display| host.status_field(task, "Uid:");
        let foreign = self
            .demand
            .processes
            .iter()
            .find(|pid| host.path(format!("proc/{pid}/exe")).read_link().is_err() || owner(pid) != owner(&"self"));
        if let Some(process) = foreign.and_then(|pid| host.process_of(Tid(pid.0)))
            && !is_privileged
            && !host.has_capability(Capability::SysPtrace)
        {
            let summary =
                format!("{process} is another user's, or has made itself undumpable, so you may not trace it");
            return fail(
                summary,
                format!("{refusal}; {evidence}"),
                &format!("sudo ptscope check -p {}  # and trace it with sudo", process.pid),
            );
        }
        let modules = host.read("sys/kernel/security/lsm").unwrap_or_else(|| "not readable".into());
        fail(
            "a security module or a sandbox refuses perf events".into(),
            format!("{refusal}, though {evidence}; security modules: {modules}"),
            "sudo dmesg | grep -iE 'avc|apparmor|denied'  # names the policy, which must allow perf_event",
        )
    }

    pub(super) fn descriptors(&self) -> Option<Finding> {
        let refusal =
            self.refusal().filter(|refusal| matches!(refusal, Refusal::Open(Errno::EMFILE | Errno::ENFILE)))?;
        let threads =
            self.demand.processes.iter().map(|pid| self.host.numbered_entries(&format!("{pid}/task")).count());
        let needed = 2 * self.cpus() * threads.sum::<usize>().max(1);
        let limit = self.host.limit("Max open files").map_or("unlimited".into(), |limit| limit.to_string());
        Some(Finding::fail(
            "descriptors",
            format!(
                "too few files may be open: tracing this takes {needed} descriptors, two for each thread on each CPU"
            ),
            format!("{refusal}; the limit is {limit}"),
            format!("sudo prlimit --pid $$ --nofile={}", (needed + 1024).next_power_of_two()),
        ))
    }

    pub(super) fn memlock(&self) -> Option<Finding> {
        let host = self.host;
        let cpus = self.cpus();
        let allowance = host.number::<u64>("proc/sys/kernel/perf_event_mlock_kb").unwrap_or(0);
        let limit = host.limit("Max locked memory").map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
        let evidence = match host.has_capability(Capability::IpcLock) {
            true => "this process has CAP_IPC_LOCK".to_owned(),
            false => format!(
                "kernel.perf_event_mlock_kb is {allowance} for each of {cpus} CPUs, shared by all your perf events, and `ulimit -l` is {limit}"
            ),
        };
        // The data ring and its control page, 1028 KiB, come on top of the trace buffer.
        let wanted = self.demand.aux_size.unwrap_or(16 << 20) >> 10;
        let fix = sysctl(&format!("perf_event_mlock_kb={}", (allowance + wanted as u64 + 1028).next_multiple_of(1024)));
        Some(match self.trial {
            Trial::Refused(Refusal::Map(Errno::EPERM)) => {
                let smaller = if self.demand.aux_size.is_some() { "  # or give a smaller --aux-size" } else { "" };
                Finding::fail(
                    "memlock",
                    "too little memory may be locked for the trace buffers",
                    evidence,
                    fix + smaller,
                )
            }
            Trial::Refused(refusal @ Refusal::Map(Errno::ENOMEM)) => Finding::fail(
                "memlock",
                "the kernel found no memory for the trace buffers",
                refusal.to_string(),
                "give a smaller --aux-size; Broadwell needs a snapshot's buffer in one block of 4M at most",
            ),
            Trial::Refused(_) => return None,
            Trial::Opened { aux_size, .. } if aux_size < SMALL_BUFFER => {
                let summary = format!(
                    "the locked-memory limit shrinks each trace buffer to {} KiB, so expect buffer-full gaps",
                    aux_size >> 10
                );
                Finding::warn("memlock", summary, evidence, fix)
            }
            Trial::Opened { aux_size, .. } => {
                Finding::ok("memlock", format!("each CPU gets a trace buffer of {} MiB", aux_size >> 20), evidence)
            }
        })
    }

    /// Runs before the `permission` check: the fix for this one is to be root, which fixes that one too.
    pub(super) fn kernel_code_if_wanted(&self) -> Option<Finding> {
        self.demand.kernel.then(|| self.kernel_code())
    }

    /// Without `--kernel`, unreadable kernel code is only a warning.
    pub(super) fn kernel_code_otherwise(&self) -> Option<Finding> {
        let finding = (!self.demand.kernel).then(|| self.kernel_code())?;
        Some(Finding { status: finding.status.max(Status::Warn), ..finding })
    }

    pub(super) fn kernel_code(&self) -> Finding {
        let host = self.host;
        let fail = |why: &str, evidence: String, fix: &str| {
            Finding::fail("kcore", format!("ptscope cannot read the kernel's code: {why}"), evidence, fix)
        };
        if host.lockdown().is_some_and(|mode| mode == "confidentiality") {
            let fix = "boot with lockdown=integrity or without lockdown; under Secure Boot that may mean turning Secure Boot off";
            return fail(
                "the kernel is locked down",
                "/sys/kernel/security/lockdown is at confidentiality".into(),
                fix,
            );
        }
        if !host.has("proc/kcore") {
            return fail(
                "there is no /proc/kcore",
                "/proc/kcore does not exist".into(),
                "boot a kernel with CONFIG_PROC_KCORE",
            );
        }
        match host.open(KernelFile::Kcore).and_then(|file| file.metadata()) {
            Err(error) if !host.has_capability(Capability::SysRawIo) => {
                let evidence =
                    format!("/proc/kcore: {error}; whether lockdown or kptr_restrict would stop root was not tried");
                return fail("that needs root", evidence, "sudo ptscope check --kernel  # and trace with sudo");
            }
            Err(error) => {
                let fix = "sudo dmesg | grep -iE 'lockdown|avc|apparmor'  # names what refuses it";
                return fail("lockdown or a security module refuses it", format!("/proc/kcore: {error}"), fix);
            }
            Ok(metadata) if !metadata.is_file() => {
                return fail(
                    "the container masks it",
                    "/proc/kcore is a device".into(),
                    "start the container with `--privileged`",
                );
            }
            Ok(_) => {}
        }
        // Look at the first text symbol. The per-CPU symbols before it are offsets, which can be zero anyway.
        let first = host.open(KernelFile::Kallsyms).ok().and_then(|file| {
            BufReader::new(file).lines().map_while(Result::ok).find(|line| line.contains(" T ") || line.contains(" t "))
        });
        match first.filter(|line| !line.starts_with("0000")) {
            Some(_) => Finding::ok(
                "kcore",
                "--kernel can read the kernel's code",
                "/proc/kcore opens, and /proc/kallsyms shows addresses",
            ),
            None => {
                let restrict = host.read("proc/sys/kernel/kptr_restrict").unwrap_or_default();
                let evidence = format!("/proc/kallsyms shows no addresses, and kernel.kptr_restrict is {restrict}");
                fail("its addresses are hidden", evidence, &sysctl("kptr_restrict=1"))
            }
        }
    }
}
