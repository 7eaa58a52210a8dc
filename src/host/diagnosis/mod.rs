//! Answers "can I trace here, and if not, what do I do?" with one root cause.
//!
//! One fault can make several checks fail. So the checks run from the most basic to the least, and stop at
//! the first that fails.

mod access;
mod machine;
#[cfg(test)]
mod tests;
mod trace_unit;

use std::fmt;

use nix::errno::Errno;
use serde::Serialize;

use super::Host;
use crate::units::Pid;

/// What the user wants to trace, beyond their own user code.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub all_cpus: bool,
    pub kernel: bool,
    pub processes: Vec<Pid>,
    /// The size that they chose for each trace buffer.
    pub aux_size: Option<usize>,
}

/// The kernel refused a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the kernel has no intel_pt device")]
    NoDevice,
    #[error("perf_event_open failed with {0}")]
    Open(Errno),
    #[error("mapping the trace buffers failed with {0}")]
    Map(Errno),
}

/// What came of opening the events.
#[derive(Clone, Copy, Debug)]
pub enum Trial {
    Refused(Refusal),
    Opened { aux_size: usize, has_clock: bool, proof: Proof },
}

/// What came of tracing a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The target's events opened, but another user of the trace unit shut out the probe's.
    NotTried,
    Blind,
    Decoded {
        executed: u64,
        decoded: u64,
        bytes: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Fail,
    Warn,
    Ok,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub id: &'static str,
    pub status: Status,
    pub summary: String,
    pub evidence: String,
    /// A shell command wherever one can do it. Empty if there is nothing to fix.
    pub fix: String,
}

impl Finding {
    fn ok(id: &'static str, summary: impl Into<String>, evidence: impl Into<String>) -> Finding {
        Finding { id, status: Status::Ok, summary: summary.into(), evidence: evidence.into(), fix: String::new() }
    }

    fn fail(
        id: &'static str,
        summary: impl Into<String>,
        evidence: impl Into<String>,
        fix: impl Into<String>,
    ) -> Finding {
        Finding { status: Status::Fail, fix: fix.into(), ..Finding::ok(id, summary, evidence) }
    }

    fn warn(
        id: &'static str,
        summary: impl Into<String>,
        evidence: impl Into<String>,
        fix: impl Into<String>,
    ) -> Finding {
        Finding { status: Status::Warn, ..Finding::fail(id, summary, evidence, fix) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  evidence: {}", self.summary, self.evidence)?;
        if self.fix.is_empty() { Ok(()) } else { write!(f, "\n  fix: {}", self.fix) }
    }
}

/// This is the JSON of `check`.
#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    version: u32,
    pub usable: bool,
    /// The root cause, if there is one, is the first and the only one that fails.
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    pub fn root_cause(&self) -> Option<&Finding> {
        self.findings.first().filter(|_| !self.usable)
    }

    /// Generated code cannot run here, for this `reason`. That matters to those who only read recordings too.
    pub fn lacks_generated_code(&mut self, reason: &std::io::Error) {
        self.findings.push(Finding::warn(
            "generated-code",
            "this host forbids generated code, so decoding is exact but several times slower",
            format!("making memory executable failed: {reason}"),
            "run ptscope without MemoryDenyWriteExecute=, or let its SELinux domain use execmem",
        ));
        self.findings.sort_by_key(|finding| finding.status);
    }
}

/// What every check looks at.
struct Case<'a> {
    host: &'a Host,
    demand: &'a Demand,
    trial: Trial,
}

impl Case<'_> {
    fn refusal(&self) -> Option<Refusal> {
        if let Trial::Refused(refusal) = self.trial { Some(refusal) } else { None }
    }

    fn cpus(&self) -> usize {
        self.host.online_cpus().map_or(1, |cpus| cpus.len())
    }
}

impl Host {
    /// Why the kernel's code cannot be copied, if it cannot.
    pub fn kernel_code_obstacle(&self) -> Option<Finding> {
        let case = Case { host: self, demand: &Demand::default(), trial: Trial::Refused(Refusal::NoDevice) };
        Some(case.kernel_code()).filter(|finding| finding.status == Status::Fail)
    }

    pub fn diagnose(&self, demand: &Demand, trial: Trial) -> Diagnosis {
        let case = Case { host: self, demand, trial };
        let checks = [
            Case::cpu,
            Case::pmu,
            Case::kernel_code_if_wanted,
            Case::permission,
            Case::descriptors,
            Case::busy,
            Case::memlock,
            Case::other_refusal,
            Case::vmx,
            Case::probe,
            Case::clock,
            Case::features,
            Case::kernel_code_otherwise,
        ];
        let mut findings: Vec<Finding> = Vec::new();
        let mut usable = true;
        for finding in checks.into_iter().filter_map(|check| check(&case)) {
            usable = finding.status != Status::Fail;
            findings.push(finding);
            if !usable {
                break;
            }
        }
        findings.sort_by_key(|finding| finding.status);
        Diagnosis { version: 1, usable, findings }
    }
}
