//! The groups of arguments that several commands share.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;

use crate::host::parse_cpu_list;
use crate::pt::config::Terms;
use crate::session::{IfBlind, Recording, Request, Scope, Streams, User};
use crate::units::{Cpu, Pid, Tid, parse_number};

pub const DEFAULT_RECORDING: &str = "ptscope.data";

#[derive(Debug, Args)]
#[command(next_help_heading = "Target")]
#[group(id = "target")]
pub struct Target {
    /// Trace these running processes, and the threads and children that they start
    #[arg(short, long, value_name = "PID[,PID]", value_delimiter = ',', value_parser = id, conflicts_with_all = ["tid", "all_cpus", "cpu", "command"])]
    pid: Vec<u32>,

    /// Trace these running threads alone
    #[arg(short, long, value_name = "TID[,TID]", value_delimiter = ',', value_parser = id, conflicts_with_all = ["all_cpus", "cpu", "command"])]
    tid: Vec<u32>,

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

#[derive(Clone, Debug)]
struct CpuList(Vec<Cpu>);

#[derive(Debug, Args)]
#[command(next_help_heading = "Capture")]
#[group(id = "capture")]
pub struct Capture {
    /// Settings of the trace unit, as perf's terms: `cyc,noretcomp` or `intel_pt/cyc/u`
    #[arg(short, long, value_name = "TERMS")]
    event: Option<Terms>,

    /// The size of each CPU's trace buffer, such as 64M [default: 16M, or what may be locked]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    aux_size: Option<usize>,

    /// Stop after this long, such as 500ms; a command is ended with SIGTERM
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,

    /// Single-step the command instead: needs neither Intel PT nor root, but is very slow
    #[arg(long, conflicts_with_all = ["pid", "tid", "all_cpus", "cpu", "event", "aux_size"])]
    software: bool,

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
    pub fn request(self, target: Target, streams: Streams, interval: Option<Duration>) -> Result<Request> {
        let scope = match target {
            Target { ref pid, .. } if !pid.is_empty() => Scope::Processes(pid.iter().copied().map(Pid).collect()),
            Target { ref tid, .. } if !tid.is_empty() => Scope::Threads(tid.iter().copied().map(Tid).collect()),
            Target { cpu: Some(CpuList(cpus)), .. } => Scope::Cpus(Some(cpus)),
            Target { all_cpus: true, .. } => Scope::Cpus(None),
            Target { ref command, .. } if !command.is_empty() => Scope::Command,
            _ => bail!("there is nothing to trace; give `-- COMMAND`, -p PID, -t TID or -a (see --help)"),
        };
        if self.software {
            super::say(
                "--software single-steps the command, so it runs some 100,000 times slower: tens of thousands of instructions a second",
            );
        }
        Ok(Request {
            scope,
            command: target.command,
            terms: self.event.unwrap_or_default(),
            aux_size: self.aux_size,
            duration: self.duration,
            software: self.software,
            run_as: User::invoking().filter(|_| !self.as_root),
            streams,
            interval,
            if_blind: match (self.fail_if_blind, self.no_probe) {
                (true, _) => IfBlind::Fail,
                (_, true) => IfBlind::Ignore,
                _ => IfBlind::Warn,
            },
        })
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Input")]
#[group(id = "stored")]
pub struct Input {
    /// A recording, or a perf.data file with Intel PT [default: ptscope.data]
    #[arg(short, long, value_name = "PATH")]
    pub input: Option<PathBuf>,

    /// Look for code in this build-id cache too, as made by `perf --buildid-dir`
    #[arg(long, value_name = "DIR")]
    buildid_dir: Vec<PathBuf>,
}

impl Input {
    pub fn open(&self) -> Result<Recording> {
        Ok(Recording::open_with_caches(self.input.as_deref().unwrap_or(DEFAULT_RECORDING.as_ref()), &self.buildid_dir)?)
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Decoding")]
pub struct Decoding {
    /// How many threads decode [default: one for each CPU up to 16; half as many while tracing]
    #[arg(short, long, value_name = "N", value_parser = jobs)]
    jobs: Option<NonZeroUsize>,
}

impl Decoding {
    pub fn jobs(&self) -> NonZeroUsize {
        self.jobs_of_share(1)
    }

    /// Leaves CPUs for what is being traced.
    pub fn jobs_while_tracing(&self) -> NonZeroUsize {
        self.jobs_of_share(2)
    }

    fn jobs_of_share(&self, divisor: usize) -> NonZeroUsize {
        let cpus = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.jobs.or(NonZeroUsize::new((cpus / divisor).min(16))).unwrap_or(NonZeroUsize::MIN)
    }
}

pub fn id(text: &str) -> Result<u32, &'static str> {
    let id = parse_number(text).and_then(|id| i32::try_from(id).ok()).filter(|&id| id > 0);
    id.map(|id| id as u32).ok_or("expected the number of a process or thread")
}

fn cpus(text: &str) -> Result<CpuList, &'static str> {
    parse_cpu_list(text).map(CpuList).ok_or("expected numbers and ranges, such as 0-3,8")
}

fn jobs(text: &str) -> Result<NonZeroUsize, &'static str> {
    parse_number(text)
        .filter(|&jobs| jobs <= 256)
        .and_then(|jobs| NonZeroUsize::new(jobs as usize))
        .ok_or("expected a number from 1 to 256")
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let duration = humantime::parse_duration(text).ok().or_else(seconds).filter(|duration| !duration.is_zero());
    duration.ok_or("expected a time above zero, such as 10ms, 2.5s or 1m")
}

/// Rounds up to a power of two, as the kernel needs.
fn ring_size(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size from 4K to 1G, such as 64K or 16M";
    let size = parse_number(text).or_else(|| {
        let (number, unit) = text.split_at(text.find(|character: char| !character.is_ascii_digit())?);
        let shift = match unit.trim().to_ascii_lowercase().as_str() {
            "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            _ => return None,
        };
        parse_number(number)?.checked_mul(1 << shift)
    });
    size.filter(|size| (4 << 10..=1 << 30).contains(size)).map(|size| size.next_power_of_two() as usize).ok_or(EXPECTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_round_up() {
        assert_eq!(
            ["4096", "0x2000", "16K", "3MiB", "1g"].map(ring_size),
            [4096, 8192, 16 << 10, 4 << 20, 1 << 30].map(Ok)
        );
        assert!(["", "1", "2G", "K", "-4K", "4X"].map(ring_size).iter().all(Result::is_err));
    }

    #[test]
    fn durations_take_a_unit_or_are_seconds() {
        assert_eq!(
            ["10ms", "2.5s", "1m", "0.25", "3"].map(duration),
            [10, 2500, 60_000, 250, 3000].map(|ms| Ok(Duration::from_millis(ms)))
        );
        assert!(["0", "0s", "-1", "soon", "inf"].map(duration).iter().all(Result::is_err));
    }
}
