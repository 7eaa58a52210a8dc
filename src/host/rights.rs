//! What this process is allowed, through its broker if it has one.

use super::Host;

#[derive(Clone, Copy, Debug)]
pub(super) enum Capability {
    IpcLock = 14,
    SysRawIo = 17,
    SysPtrace = 19,
    SysAdmin = 21,
    Perfmon = 38,
}

impl Host {
    /// False inside a user namespace, since perf events need the capability in the initial one.
    pub(super) fn has_capability(&self, capability: Capability) -> bool {
        let is_nested = self.read("proc/self/uid_map").is_some_and(|map| !map.ends_with(" 4294967295"));
        let task = crate::privilege::broker_pid().map_or("self".to_owned(), |pid| pid.to_string());
        let set = self.status_field(task, "CapEff:").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        !is_nested && set.is_some_and(|set| set >> capability as u32 & 1 != 0)
    }

    pub(super) fn paranoid(&self) -> Option<i32> {
        self.number("proc/sys/kernel/perf_event_paranoid")
    }

    /// Some distributions refuse all perf events from a level of `perf_event_paranoid` on. Gives the name and level.
    pub(super) fn paranoid_ceiling(&self) -> Option<(&'static str, i32)> {
        let version = self.read("proc/version")?;
        [("Ubuntu", 4), ("Debian", 3)].into_iter().find(|(maker, _)| version.contains(maker))
    }

    pub(super) fn has_seccomp_filter(&self) -> bool {
        self.status_field("self", "Seccomp:").is_some_and(|mode| mode != "0")
    }

    pub(super) fn is_container(&self) -> bool {
        [".dockerenv", "run/.containerenv", "run/systemd/container"].iter().any(|marker| self.has(marker))
    }

    /// The soft limit called `name` in `/proc/self/limits`; `None` if there is none.
    pub(super) fn limit(&self, name: &str) -> Option<u64> {
        let limits = self.read("proc/self/limits")?;
        limits.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    }

    /// `None` where the kernel has no lockdown, or securityfs is not mounted.
    pub(super) fn lockdown(&self) -> Option<String> {
        let modes = self.read("sys/kernel/security/lockdown")?;
        Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned())
    }
}
