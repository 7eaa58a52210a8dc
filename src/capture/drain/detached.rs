//! Finds processes that the kernel has taken our events from.
//!
//! It does so at the exec of a program that gains privileges, or that its user may not read. The records then say that
//! the process has exited, while `/proc` says that it runs on.

use std::collections::BTreeMap;

use nix::time::{clock_getcpuclockid, clock_gettime};

use crate::stream::{Gap, Record, Sideband, SidebandKind};
use crate::units::{Nanos, Pid, Thread};

/// An exec by another thread than the first looks the same, until its COMM record comes.
const CONFIRMATION: Nanos = Nanos(200_000_000);
/// How often the gap of a process that runs on is continued.
const CONTINUATION_PERIOD: Nanos = Nanos(1_000_000_000);
/// In the flags of `/proc/PID/stat`. The kernel sets it before it writes the record of a true exit.
const PF_EXITING: u64 = 4;

#[derive(Debug, Default)]
pub struct Detached {
    processes: BTreeMap<Pid, Process>,
    /// Whether any has had its gap.
    pub has_reported: bool,
}

#[derive(Debug)]
struct Process {
    /// The start of the time that no gap has yet.
    since: Nanos,
    /// Its CPU time at that moment.
    cpu_time_then: Nanos,
    latest: Sighting,
    has_gap: bool,
    is_gone: bool,
}

#[derive(Debug)]
struct Sighting {
    name: Vec<u8>,
    cpu_time: Nanos,
}

/// `None` if the process has exited, or is about to.
fn sight(pid: Pid) -> Option<Sighting> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let name_end = stat.iter().rposition(|&byte| byte == b')')?;
    let name = stat.get(stat.iter().position(|&byte| byte == b'(')? + 1..name_end)?.to_vec();
    let flags: u64 = str::from_utf8(&stat[name_end + 1..]).ok()?.split_whitespace().nth(6)?.parse().ok()?;
    let clock = clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.0 as i32)).ok()?;
    let cpu_time = std::time::Duration::from(clock_gettime(clock).ok()?).into();
    (flags & PF_EXITING == 0).then_some(Sighting { name, cpu_time })
}

impl Detached {
    /// Takes in one round's records, which are in no order among CPUs.
    pub fn observe(&mut self, sidebands: &[Sideband], now: Nanos) {
        for sideband in sidebands {
            if let SidebandKind::Exit(thread) = sideband.kind
                && thread == Thread::leader(thread.pid)
                && let Some(latest) = sight(thread.pid)
            {
                let since = sideband.time;
                let cpu_time_then = latest.cpu_time - (now - since);
                let process = Process { since, cpu_time_then, latest, has_gap: false, is_gone: false };
                self.processes.insert(thread.pid, process);
            }
        }
        // A later record shows that the id is still traced, or is traced again.
        for sideband in sidebands {
            let pid = match sideband.kind {
                SidebandKind::Fork { child, .. } => child.pid,
                _ => sideband.thread.pid,
            };
            if self.processes.get(&pid).is_some_and(|process| !process.has_gap && process.since < sideband.time) {
                self.processes.remove(&pid);
            }
        }
    }

    /// Adds the gaps that are due. Their time is also the target's.
    pub fn report(&mut self, now: Nanos, is_last: bool, batch: &mut Vec<Record>) {
        self.processes.retain(|&pid, process| {
            // The round after its end has brought whatever records could clear it.
            let has_ended = process.is_gone || is_last;
            match sight(pid).filter(|_| !process.is_gone) {
                Some(latest) => process.latest = latest,
                None => process.is_gone = true,
            }
            let wait = if process.has_gap { CONTINUATION_PERIOD } else { CONFIRMATION };
            if has_ended || (process.since + wait <= now && !process.is_gone) {
                process.report(pid, now, batch);
                self.has_reported = true;
            }
            !has_ended
        });
    }
}

impl Process {
    fn report(&mut self, pid: Pid, now: Nanos, batch: &mut Vec<Record>) {
        let ran = self.latest.cpu_time - self.cpu_time_then;
        let gap = Gap::detached(&self.latest.name).during(Some(self.since), Some(now));
        let count = u64::from(!self.has_gap);
        batch.push(Record::TargetTime(ran));
        batch.push(Record::Gap(Gap { pid: Some(pid), duration_ns: Some(ran), count, ..gap }));
        self.since = now;
        self.cpu_time_then = self.latest.cpu_time;
        self.has_gap = true;
    }
}
