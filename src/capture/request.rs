//! What the user asks a capture for.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::launch::Streams;
use super::scope::Scope;
use super::synthesize;
use crate::code::Pattern;
use crate::host::{Demand, Host};
use crate::privilege::{Grant, Root, Target, User};
use crate::pt::config::Terms;
use crate::stream::printable;
use crate::units::{Pid, Tid};

#[derive(Debug, Default)]
pub struct Request {
    pub scope: Scope,
    /// Processes with whose end tracing ends, although the scope is CPUs.
    pub ends_with: Vec<Pid>,
    /// Empty if there is none to launch.
    pub command: Vec<OsString>,
    pub terms: Terms,
    pub kernel: bool,
    /// The names of functions and objects to limit the trace to.
    pub filters: Vec<String>,
    pub keep: Keep,
    /// The function in whose calls alone the flow is wanted.
    pub under: Option<Pattern>,
    /// Whether to trace outside of those calls too, even if a gate could be had.
    pub is_ungated: bool,
    /// Whether tracing is off until it is asked for.
    pub is_paused: bool,
    /// Whether another program sends commands.
    pub has_remote: bool,
    /// The size at which a recording's trace and side-band end.
    pub max_size: Option<u64>,
    pub guest_code: bool,
    /// The directory of each guest's kernel, with its hypervisor if that is given.
    pub guest_kernels: Vec<(Option<Pid>, PathBuf)>,
    pub aux_size: Option<usize>,
    pub duration: Option<Duration>,
    pub software: bool,
    pub run_as: Option<&'static User>,
    /// Whether the command runs without address randomisation.
    pub no_aslr: bool,
    pub streams: Streams,
    /// How often a live view is redrawn; `None` if there is none.
    pub interval: Option<Duration>,
    pub if_blind: IfBlind,
    /// The root directories of the target, once the broker has started.
    pub roots: Vec<Arc<Root>>,
}

impl Request {
    pub fn demand(&self) -> Demand {
        let processes = match &self.scope {
            Scope::Processes(pids) => pids.clone(),
            Scope::Threads(tids) => tids.iter().filter_map(|&tid| synthesize::process_of(tid)).collect(),
            Scope::Command | Scope::Cpus(_) => Vec::new(),
        };
        Demand {
            all_cpus: matches!(self.scope, Scope::Cpus(_)),
            kernel: self.kernel,
            processes,
            aux_size: self.aux_size,
        }
    }

    /// What the broker may do for it, apart from a launched command and the output.
    pub fn grant(&self) -> Grant {
        let target = match &self.scope {
            Scope::Cpus(cpus) => Target::Cpus(cpus.clone()),
            _ => Target::Processes(self.demand().processes),
        };
        Grant {
            target,
            pmu: Host::this_machine()
                .pmu()
                .filter(|_| !self.software && self.keep != Keep::GuestSideband)
                .map(|pmu| pmu.kind),
            kernel: self.kernel,
            probes: !self.software && (self.keep == Keep::Retained || self.under.is_some()),
            is_stepped: self.software,
            inputs: self.guest_kernels.iter().map(|(_, path)| path.clone()).collect(),
            ..Grant::default()
        }
    }

    pub(super) fn describe_target(&self) -> String {
        const MAX_LENGTH: usize = 200;
        fn list<T: ToString>(items: &[T]) -> String {
            items.iter().map(T::to_string).collect::<Vec<_>>().join(",")
        }
        let text = match &self.scope {
            Scope::Command => printable(self.command.join(" ".as_ref()).as_encoded_bytes()),
            Scope::Processes(pids) => format!("pid {}", list(pids)),
            Scope::Threads(tids) => format!("tid {}", list(tids)),
            Scope::Cpus(Some(cpus)) => format!("CPU {}", list(cpus)),
            Scope::Cpus(None) => "all CPUs".to_owned(),
        };
        text.chars().take(MAX_LENGTH).collect()
    }

    /// Whether the kernel is copied once tracing has begun. A command can be held until then, a trigger needs the copy
    /// for its probes, and whole CPUs would have the copying in their trace.
    pub(super) fn copies_kernel_late(&self) -> bool {
        let is_attached = matches!(self.scope, Scope::Processes(_) | Scope::Threads(_)) && self.command.is_empty();
        self.kernel && is_attached && self.keep == Keep::Everything
    }

    /// How long trace may sit unpublished.
    pub(super) fn flush_period(&self) -> Duration {
        const LONGEST: Duration = Duration::from_millis(50);
        self.interval.map_or(LONGEST, |interval| interval.min(LONGEST))
    }
}

/// What is taken out of the rings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keep {
    #[default]
    Everything,
    /// The last stretch, when it is asked for. The rings overwrite themselves.
    Snapshots,
    /// What a `Retainer` cuts out.
    Retained,
    /// No trace, but the side-band for a host that traces this machine.
    GuestSideband,
}

/// What to do if the trace unit is blind from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfBlind {
    #[default]
    Warn,
    Fail,
    /// Do not look.
    Ignore,
}

impl Scope {
    /// Checks that the targets exist, and names each once. A thread's id given for a process stands for that process.
    pub fn resolve(&mut self) -> Result<()> {
        let process_of = |id: u32, kind: &str| {
            synthesize::process_of(Tid(id))
                .with_context(|| format!("there is no {kind} {id}; see `ps -eL` for those that run"))
        };
        match self {
            Scope::Processes(pids) => {
                let unique: BTreeSet<Pid> =
                    pids.iter().map(|pid| process_of(pid.0, "process")).collect::<Result<_>>()?;
                *pids = unique.into_iter().collect();
            }
            Scope::Threads(tids) => {
                tids.sort();
                tids.dedup();
                tids.iter().try_for_each(|tid| process_of(tid.0, "thread").map(drop))?;
            }
            Scope::Command | Scope::Cpus(_) => {}
        }
        Ok(())
    }
}
