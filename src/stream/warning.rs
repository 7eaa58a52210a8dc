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

/// A fact that the user can act on. It never stands in for a gap or for the mark on a figure. It is safe to print.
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

    /// Trace that is missing for this reason has a gap too.
    pub fn ioctl_failed(verb: &str, cpu: Cpu, errno: Errno) -> Warning {
        Warning(format!("the kernel refused to {verb} tracing ({errno}), first on CPU {cpu}; {IOCTL_REMEDY}"))
    }

    pub fn not_saved(path: &Path, why: Unavailable) -> Warning {
        Warning(format!("while tracing, {} {why}, so its file was not saved; {}", printable_path(path), why.remedy()))
    }

    /// `path` is a jitdump, or a recording's directory of guests.
    pub fn code_unavailable(path: &Path, why: Unavailable) -> Warning {
        Warning(format!("{} {why}, so the code in it is missing; {}", printable_path(path), why.remedy()))
    }

    pub fn cut_short(object: &Path) -> Warning {
        let object = printable_path(object);
        Warning(format!(
            "{object} is cut short, so its functions have no names or lines; supply the whole file with --buildid-dir"
        ))
    }

    pub fn damaged_dwarf(object: &Path) -> Warning {
        Warning(format!(
            "the debug information of {} is damaged, so it lacks lines and inlined functions; supply an intact debug file",
            printable_path(object)
        ))
    }

    pub fn missing_dwarf(object: &Path, file: &Path) -> Warning {
        Warning(format!(
            "{} has debug information in {}, which was not found, so it lacks inlined functions; put that file there",
            printable_path(object),
            printable_path(file)
        ))
    }

    /// For a recording of commit 97c5467, which did not compare its snapshots. `object` is safe to print.
    pub fn decoded_from_snapshot(object: &str, hypervisor: Option<Pid>) -> Warning {
        let whose = hypervisor.map_or(String::new(), |pid| format!(" of {}", guest_name(Some(pid))));
        Warning(format!(
            "code{whose} in {object} was decoded from a snapshot of memory, which may differ from what ran"
        ))
    }

    pub fn holds_vm(pid: Pid) -> Warning {
        Warning(format!(
            "pid {pid} holds a virtual machine, whose flow will be a gap; record with --kernel to follow it"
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

    pub fn clock_stepped() -> Warning {
        Warning::verbatim(
            "the guest's clock has jumped against its time-stamp counter, so what its threads ran around then is a gap",
        )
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
