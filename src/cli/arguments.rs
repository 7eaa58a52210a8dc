//! The groups of arguments that several commands share.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::look_up::absence_words;
use super::output::{quoted, say};
use super::remote::{self, Remote};
use super::values::{CpuList, cpus, duration, guest_path, id, jobs, ring_size};
use crate::capture::Request;
use crate::code::{Absence, Pattern, Visibility};
use crate::privilege::User;
use crate::profile::Profile;
use crate::pt::config::Terms;
use crate::session::{GuestPath, IfBlind, Keep, Scope, Streams};
use crate::stream::printable;
use crate::units::{Pid, Tid};

pub const DEFAULT_RECORDING: &str = "ptscope.data";

#[derive(Debug, Args)]
#[command(next_help_heading = "Target")]
#[group(skip)]
pub struct Target {
    /// Trace these running processes, and the threads and children that they start
    #[arg(short, long, value_name = "PID[,PID]", value_delimiter = ',', value_parser = id, conflicts_with_all = ["tid", "all_cpus", "cpu", "command"])]
    pid: Vec<u32>,

    /// Trace these running threads alone; with -i, show them alone
    #[arg(short, long, value_name = "TID[,TID]", value_delimiter = ',', value_parser = id, conflicts_with_all = ["all_cpus", "cpu", "command"])]
    pub tid: Vec<u32>,

    /// Trace every process; with a command, for as long as it runs
    #[arg(short, long)]
    all_cpus: bool,

    /// Trace every process, but only on these CPUs, such as 0-3,8
    #[arg(short = 'C', long, value_name = "CPUS", value_parser = cpus)]
    cpu: Option<CpuList>,

    /// The command to run and trace, with its threads and children
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Capture")]
#[group(id = "capture")]
pub struct Capture {
    /// Trace the kernel too, and any guests; needs root
    #[arg(long)]
    kernel: bool,

    /// Trace only this function or executable file, by the processor's address filters; FUNCTION@LIBRARY names one in a
    /// library
    #[arg(long, value_name = "FUNCTION|OBJECT")]
    filter: Vec<String>,

    /// The size of each CPU's trace buffer, such as 64M [default: 16M, 8M above 32 CPUs, or what may be locked]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    aux_size: Option<usize>,

    /// Stop after this long, such as 500ms; a command is ended with SIGTERM
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,

    /// With --under, trace everything and leave out the rest when decoding, even if the trace unit could be paused
    #[arg(long, requires = "under")]
    no_gate: bool,

    /// Start with tracing off, until SIGUSR1 or `enable`
    #[arg(long, conflicts_with = "software")]
    paused: bool,

    /// Take enable, disable, snapshot, stop and ping from CTL, as perf does, and acknowledge each on ACK
    #[arg(long, value_name = "fifo:CTL[,ACK]|fd:CTL[,ACK]", value_parser = remote::places, conflicts_with = "software")]
    control: Option<remote::Places>,

    /// Single-step the command instead: needs neither Intel PT nor root, but is very slow
    #[arg(long, conflicts_with_all = ["pid", "tid", "all_cpus", "cpu", "event", "aux_size", "kernel", "filter"])]
    software: bool,

    /// Run the command without address randomisation, which can change its counts from run to run
    #[arg(long, requires = "command")]
    no_aslr: bool,
    /// Under sudo, run the command as root instead of as the invoking user
    #[arg(long)]
    as_root: bool,

    /// Refuse to start if the trace unit is blind, as a virtual machine makes it on Broadwell
    #[arg(long, conflicts_with = "software")]
    fail_if_blind: bool,

    /// Do not test at the start whether the trace unit is blind
    #[arg(long, conflicts_with = "fail_if_blind")]
    no_probe: bool,
}

impl Capture {
    pub fn open_remote(&self) -> Result<Option<Remote>> {
        self.control.as_ref().map(Remote::open).transpose()
    }

    pub fn request(
        self,
        target: Target,
        Under { under }: Under,
        decoding: &Decoding,
        streams: Streams,
        interval: Option<Duration>,
    ) -> Result<Request> {
        let scope = match target {
            Target { ref pid, .. } if !pid.is_empty() => Scope::Processes(pid.iter().copied().map(Pid).collect()),
            Target { ref tid, .. } if !tid.is_empty() => Scope::Threads(tid.iter().copied().map(Tid).collect()),
            Target { cpu: Some(CpuList(cpus)), .. } => Scope::Cpus(Some(cpus)),
            Target { all_cpus: true, .. } => Scope::Cpus(None),
            Target { ref command, .. } if !command.is_empty() => Scope::Command,
            _ => bail!("there is nothing to trace; give `-- COMMAND`, -p PID, -t TID or -a (see --help)"),
        };
        if self.software {
            say(
                "--software single-steps the command, so it runs some 100,000 times slower: tens of thousands of instructions a second",
            );
        }
        let terms = decoding.event.clone().unwrap_or_default();
        let kernel = self.kernel || terms.kernel;
        ensure!(
            kernel || (!decoding.guest_code && decoding.guest_kernel.is_empty()),
            "guests need --kernel, without which the trace does not say whether host or guest runs; add it, and use sudo"
        );
        ensure!(
            decoding.guest.is_empty(),
            "a guest's side-band is complete only afterwards; record without --guest, and give it to `report` or `store`, or use `live -o DIR`"
        );
        let if_blind = if self.fail_if_blind {
            IfBlind::Fail
        } else if self.no_probe {
            IfBlind::Ignore
        } else {
            IfBlind::Warn
        };
        Ok(Request {
            scope,
            ends_with: Vec::new(),
            command: target.command,
            terms,
            kernel,
            filters: self.filter,
            keep: Keep::Everything,
            under,
            is_ungated: self.no_gate,
            is_paused: self.paused,
            has_remote: self.control.is_some(),
            max_size: None,
            guest_code: decoding.guest_code,
            guest_kernels: decoding.guest_kernel.clone(),
            aux_size: self.aux_size,
            duration: self.duration,
            software: self.software,
            run_as: User::invoking().filter(|_| !self.as_root),
            no_aslr: self.no_aslr,
            streams,
            interval,
            if_blind,
            roots: Vec::new(),
        })
    }
}

#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Under {
    /// Keep only what ran in the calls of FUNCTION, callees included
    #[arg(long, value_name = "FUNCTION")]
    pub under: Option<Pattern>,
}

impl Under {
    /// Says why nothing is left, if the function did not run.
    pub fn explain_absence(&self, profile: &mut Profile) {
        for pattern in self.under.iter().cloned().chain(profile.setup.under.as_deref().map(Pattern::from)).take(1) {
            if !profile.has_entered_region {
                let absence = Absence::of(&pattern, &profile.catalog.objects());
                say(format_args!("warning: nothing is left: {}", absence_words(&pattern, &absence, false)));
            }
        }
    }
}

#[derive(Clone, Debug, Default, Args)]
#[group(skip)]
pub struct Hiding {
    /// Give the work of these functions, or of this object, to the nearest caller that is shown; can be given more
    /// than once
    #[arg(long, value_name = "PATTERN")]
    hide: Vec<Pattern>,

    /// Hide all but these functions or this object, such as 'py::*'; can be given more than once
    #[arg(long, value_name = "PATTERN")]
    only: Vec<Pattern>,
}

impl Hiding {
    pub fn visibility(&self) -> Option<Arc<Visibility>> {
        let Hiding { hide, only } = self.clone();
        (!hide.is_empty() || !only.is_empty()).then(|| Arc::new(Visibility { hide, only }))
    }

    /// Warns of each pattern that names nothing in `profile`. It may still name inlined code.
    pub fn tell_unused(&self, profile: &mut Profile) {
        let patterns = Vec::from_iter(self.hide.iter().chain(&self.only));
        let functions = if patterns.is_empty() { Vec::new() } else { profile.by_function() };
        for pattern in patterns {
            if !functions.iter().any(|counts| Visibility::names(pattern, profile.catalog.function(counts.key.0))) {
                say(format_args!(
                    "warning: {} names no object or function that ran, inlined ones apart",
                    printable(pattern.text.as_bytes())
                ));
            }
        }
    }

    /// For `view`, which has instructions and no frames.
    pub fn refuse(&self, view: &str) -> Result<()> {
        ensure!(
            self.visibility().is_none(),
            "--hide and --only choose among frames, and {view} has none; leave them out"
        );
        Ok(())
    }

    /// The same flags, each after a space.
    pub fn flags(&self) -> String {
        let all = [("hide", &self.hide), ("only", &self.only)].into_iter();
        let each = all.flat_map(|(flag, patterns)| patterns.iter().map(move |pattern| (flag, pattern)));
        each.map(|(flag, pattern)| format!(" --{flag} {}", quoted(&printable(pattern.text.as_bytes())))).collect()
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Decoding")]
pub struct Decoding {
    /// How many threads decode [default: one for each CPU up to 16; half as many while tracing]
    #[arg(short, long, value_name = "N", value_parser = jobs)]
    jobs: Option<NonZeroUsize>,

    /// Settings of the trace unit, or those that a raw trace was made with, as perf's terms: `cyc,noretcomp` or
    /// `intel_pt/cyc/u`
    #[arg(short, long, value_name = "TERMS")]
    pub event: Option<Terms>,

    /// Follow a guest's programs and threads, by what `ptscope guest -o DIR` wrote there, or in `live` by the pipe that
    /// it writes to; PID is the hypervisor's
    #[arg(long, value_name = "[PID=]DIR", value_parser = guest_path)]
    pub guest: Vec<GuestPath>,
    /// Guests run their hypervisor's own functions, at the same addresses; needs --kernel when tracing
    #[arg(long)]
    pub guest_code: bool,

    /// A guest's kernel, as `ptscope kcore save -o DIR` wrote it there; PID is the hypervisor's; needs --kernel when
    /// tracing
    #[arg(long, value_name = "[PID=]DIR", value_parser = guest_path)]
    pub guest_kernel: Vec<GuestPath>,
}

impl Decoding {
    /// The directories that it names.
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.guest.iter().chain(&self.guest_kernel).map(|(_, path)| path.as_path())
    }

    /// For the recording that was made with these, which holds them.
    pub fn for_reading(self) -> Decoding {
        Decoding { event: None, guest_code: false, guest_kernel: Vec::new(), ..self }
    }

    pub fn jobs(&self) -> NonZeroUsize {
        self.jobs_of_share(1)
    }

    /// By default, leaves half of the CPUs to what is being traced.
    pub fn jobs_while_tracing(&self) -> NonZeroUsize {
        self.jobs_of_share(2)
    }

    fn jobs_of_share(&self, divisor: usize) -> NonZeroUsize {
        let cpus = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.jobs.or(NonZeroUsize::new((cpus / divisor).min(16))).unwrap_or(NonZeroUsize::MIN)
    }
}
