//! The words of every warning. The stage that sees the cause picks one, and `profile::warnings` gathers them.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;

use super::code::Unavailable;
use super::gap::IOCTL_REMEDY;
use super::map::Map;
use super::text::{printable, printable_path};
use crate::units::{Address, Cpu, FileOffset, Pid};

/// Past this many distinct warnings, further ones are dropped.
pub const MAX_WARNINGS: usize = 100;

/// A reason to doubt a result, where no stretch of trace is known to be missing. It is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Warning(String);

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What to call the guest of `hypervisor`.
pub fn guest_name(hypervisor: Option<Pid>) -> String {
    hypervisor.filter(|pid| pid.vm().is_none()).map_or("a guest".into(), |pid| format!("the guest of pid {pid}"))
}

impl Warning {
    /// One that a recording holds, or an error that decoding can go on without.
    pub fn verbatim(text: &str) -> Warning {
        Warning(printable(text.as_bytes()))
    }

    pub fn enable_failed(cpu: Cpu, errno: Errno) -> Warning {
        Warning::ioctl_failed("enable", cpu, errno, "trace may be missing")
    }

    pub fn disable_failed(cpu: Cpu, errno: Errno) -> Warning {
        Warning::ioctl_failed("disable", cpu, errno, "it may have gone on when it was meant to stop")
    }

    pub fn flush_failed(cpu: Cpu, errno: Errno) -> Warning {
        Warning::ioctl_failed("flush", cpu, errno, "trace may have come late, and the times of pauses may be too wide")
    }

    fn ioctl_failed(verb: &str, cpu: Cpu, errno: Errno, effect: &str) -> Warning {
        Warning(format!(
            "the kernel refused to {verb} tracing ({errno}), first on CPU {cpu}, so {effect}; {IOCTL_REMEDY}"
        ))
    }

    pub fn not_saved(path: &Path, why: Unavailable) -> Warning {
        Warning(format!("while tracing, {} {why}, so its file was not saved; {}", printable_path(path), why.remedy()))
    }

    /// `path` is a jitdump, or a recording's directory of guests.
    pub fn code_unavailable(path: &Path, why: Unavailable) -> Warning {
        Warning(format!("{} {why}, so the code in it is missing; {}", printable_path(path), why.remedy()))
    }

    pub fn made_writable(path: &Path) -> Warning {
        Warning(format!("{} has made its code writable, so what ran may differ from the file", printable_path(path)))
    }

    /// `object` is safe to print.
    pub fn decoded_from_snapshot(object: &str, hypervisor: Option<Pid>) -> Warning {
        let whose = hypervisor.map_or(String::new(), |pid| format!(" of {}", guest_name(Some(pid))));
        Warning(format!(
            "code{whose} in {object} was decoded from a snapshot of memory, which may differ from what ran"
        ))
    }

    pub fn may_run_guest(pid: Pid) -> Warning {
        Warning(format!(
            "pid {pid} holds a virtual machine, and without --kernel its guest's code cannot be told from its own; \
             whatever may be the guest's is left out"
        ))
    }

    /// The rates are in bytes a second.
    pub fn slow_disk(arrival: f64, departure: f64) -> Warning {
        Warning(format!(
            "the disk is the limit: trace came at {:.1} MB/s and was written at {:.1} MB/s, so the rings fill; \
             record to a tmpfs, or trace less with --filter, --under or --snapshot",
            arrival / 1e6,
            departure / 1e6
        ))
    }

    pub fn filter_matched_nothing() -> Warning {
        Warning::verbatim(
            "no code within the address filter was traced: it did not run, or the kernel could not match its file, \
             as on overlayfs before Linux 6.18; record without --filter to tell which",
        )
    }

    pub fn unread_jitdump(pid: Pid, offset: FileOffset) -> Warning {
        Warning(format!(
            "the jitdump of pid {pid} is damaged or too large from offset {offset} on, so its later code is missing"
        ))
    }

    pub fn guest_not_used(path: &Path, why: &str) -> Warning {
        Warning::verbatim(&format!("nothing is decoded against the guest's side-band {}: {why}", printable_path(path)))
    }

    pub fn of_guest_sideband(path: &Path, caveat: &str) -> Warning {
        Warning::verbatim(&format!("in the guest's side-band {}: {caveat}", printable_path(path)))
    }

    pub fn guest_code_unreadable(hypervisor: Option<Pid>) -> Warning {
        Warning(format!(
            "{} runs code in anonymous or writable memory, which --guest-code cannot read",
            guest_name(hypervisor)
        ))
    }

    pub fn guest_contradicts(hypervisor: Option<Pid>, path: &Path) -> Warning {
        let guest = guest_name(hypervisor);
        Warning(format!(
            "{guest} contradicts the code of {}, so what was decoded from it may be wrong too",
            printable_path(path)
        ))
    }

    pub fn kernel_from_cache(copy: &Path, distance: Duration, is_earlier: bool) -> Warning {
        let distance = humantime::format_duration(Duration::from_secs(distance.as_secs()));
        let when = if is_earlier { "before" } else { "after" };
        Warning(format!(
            "the kernel's code is from the copy {}, saved {distance} {when} the recording",
            printable_path(copy)
        ))
    }

    /// The addresses are those of `_text`.
    pub fn kernel_of_another_boot(copy: &Path, in_copy: Address, recorded: Address) -> Warning {
        Warning(format!(
            "the kernel copy {} is from another boot, and was not used: its relocation puts _text at {in_copy}, and the recording's at {recorded}",
            printable_path(copy)
        ))
    }

    pub fn kernel_lacks_module(copy: &Path, module: &Map) -> Warning {
        Warning(format!(
            "the kernel copy {} was not used: it has no module at {}, where {} was",
            printable_path(copy),
            module.start,
            printable_path(&module.path)
        ))
    }
}
