//! What this machine offers and allows, read from `/proc` and `/sys` under a root that tests can replace,
//! and the diagnosis drawn from that.

mod cpu;
mod diagnosis;
mod pmu;
mod processes;
mod rights;
mod vmx;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use diagnosis::{Demand, Diagnosis, Finding, Proof, Refusal, Status, Trial};
pub use pmu::Pmu;
pub use processes::Process;
pub use vmx::VmxUser;

use crate::privilege::{self, KernelFile, Request};
use crate::units::Cpu;

#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn this_machine() -> Host {
        Host { root: "/".into() }
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    /// Opens it with the broker's rights, if there is a broker.
    pub fn open(&self, which: KernelFile) -> io::Result<File> {
        match privilege::broker_pid() {
            Some(_) => privilege::ask(&Request::OpenKernelFile(which), None)?.into_file(),
            None => File::open(self.path(which.path())),
        }
    }

    /// The text of a file, without its final newline.
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&std::fs::read(self.path(path)).ok()?).trim_end().to_owned())
    }

    fn number<T: std::str::FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.read(path)?.parse().ok()
    }

    fn has(&self, path: impl AsRef<Path>) -> bool {
        self.path(path).exists()
    }

    /// The CPUs that are online, or could be brought online.
    pub fn present_cpus(&self) -> Option<Vec<Cpu>> {
        parse_cpu_list(&self.read("sys/devices/system/cpu/present")?)
    }

    pub fn online_cpus(&self) -> Option<Vec<Cpu>> {
        parse_cpu_list(&self.read("sys/devices/system/cpu/online")?)
    }

    /// The CPUs that the kernel has been told to keep from disturbance, by `isolcpus` or `nohz_full`.
    pub fn isolated_cpus(&self) -> Vec<Cpu> {
        let list = |name| parse_cpu_list(&self.read(format!("sys/devices/system/cpu/{name}"))?);
        ["isolated", "nohz_full"].into_iter().filter_map(list).flatten().collect()
    }

    /// Asking does not wake the CPU.
    pub fn cpu_inodes(&self, cpu: Cpu) -> CpuInodes {
        let inode = |name| Some(self.path(format!("sys/devices/system/cpu/cpu{cpu}/{name}")).metadata().ok()?.ino());
        CpuInodes(["topology", "cache"].map(inode))
    }

    pub fn clock_source(&self) -> Option<String> {
        self.read("sys/devices/system/clocksource/clocksource0/current_clocksource")
    }
}

/// Those of two directories in sysfs that are made anew each time that a CPU comes online, after a suspend too.
/// Only `cache` is also made anew after a failed attempt to take it offline, but not every CPU has that.
#[derive(Clone, Copy, Debug)]
pub struct CpuInodes([Option<u64>; 2]);

impl CpuInodes {
    /// Takes in a `later` reading. False if the CPU has been down since.
    pub fn has_stayed(&mut self, later: CpuInodes) -> bool {
        let mut pairs = self.0.iter_mut().zip(later.0);
        pairs.all(|(own, later)| later.is_none_or(|later| *own.get_or_insert(later) == later))
    }
}

/// Reads the kernel's notation for sets of CPUs: `0-3,8`.
pub fn parse_cpu_list(text: &str) -> Option<Vec<Cpu>> {
    const MAX_CPU: u64 = 1 << 16;
    let mut cpus = std::collections::BTreeSet::new();
    for item in text.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let [first, last] = [first, last].map(|number| crate::units::parse_number(number.trim()));
        let range = Some(first?..=last?).filter(|range| !range.is_empty() && *range.end() < MAX_CPU)?;
        cpus.extend(range.map(|cpu| Cpu(cpu as u32)));
    }
    Some(cpus.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_hold_numbers_and_ranges() {
        assert_eq!(parse_cpu_list("8,0-2,1"), Some([0, 1, 2, 8].map(Cpu).to_vec()));
        for bad in ["", "2-1", "1-", "one", "0-99999999"] {
            assert_eq!(parse_cpu_list(bad), None, "{bad}");
        }
    }
}
