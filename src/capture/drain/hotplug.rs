//! Follows CPUs as they go offline and come online.
//!
//! A CPU that goes offline loses its CPU-wide events for good, and no record says so. Reading an event would
//! show it, but interrupts its CPU. So sysfs is asked, which also shows a CPU that was back before we looked. Events
//! that follow a thread last, and need nothing here.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cpu::CpuDrain;
use super::rounds::Drain;
use super::trackers::Trackers;
use crate::capture::events::{CpuEvents, Opener};
use crate::capture::sys::PerfEvent;
use crate::host::{CpuInodes, Host};
use crate::units::{Cpu, Nanos};

const PERIOD: Duration = Duration::from_millis(100);

pub struct Hotplug {
    opener: Opener,
    last_look: Instant,
    /// When the last look began, on perf's clock.
    last_look_at: Nanos,
    /// The CPUs whose events were alive at the last look.
    alive: BTreeMap<Cpu, CpuInodes>,
}

impl Hotplug {
    pub fn new(opener: Opener, alive: BTreeMap<Cpu, CpuInodes>, now: Nanos) -> Hotplug {
        Hotplug { opener, last_look: Instant::now(), last_look_at: now, alive }
    }

    /// Gives each CPU that is online its CPU-wide events, if it is time to look.
    pub fn look(&mut self, trackers: &mut Vec<Trackers>, drain: &mut Drain<PerfEvent>) {
        if self.last_look.elapsed() < PERIOD || !self.opener.has_cpu_wide_events() {
            return;
        }
        self.last_look = Instant::now();
        let since = std::mem::replace(&mut self.last_look_at, drain.now());
        let host = Host::this_machine();
        let Some(online) = host.online_cpus() else { return };
        for offline in trackers.iter().filter(|trackers| online.binary_search(&trackers.cpu).is_err()) {
            self.alive.remove(&offline.cpu);
            if self.opener.traces_whole(offline.cpu) {
                drain.note_offline(offline.cpu);
            }
        }
        for cpu in online {
            let inodes = host.cpu_inodes(cpu);
            if self.alive.get_mut(&cpu).is_some_and(|known| known.has_stayed(inodes)) {
                continue;
            }
            if self.opener.traces_whole(cpu) {
                drain.note_online(cpu, since);
            }
            // A CPU that is still coming up refuses events. Its gap goes on, and the next look tries again.
            let outcome = match trackers.iter().position(|trackers| trackers.cpu == cpu) {
                Some(index) => self.renew(&mut trackers[index], drain),
                None => self.add(cpu, trackers, drain),
            };
            match outcome {
                Ok(()) => drop(self.alive.insert(cpu, inodes)),
                Err(error) => tracing::debug!("CPU {cpu} is online, but cannot be traced: {error:#}"),
            }
        }
    }

    /// The new events write to the old rings, so offsets go on where they stopped.
    fn renew(&mut self, trackers: &mut Trackers, drain: &mut Drain<PerfEvent>) -> Result<()> {
        let cpu = trackers.cpu;
        let of_kernel = self.opener.reopen_kernel_trackers(cpu, &trackers.of_target[0])?;
        if self.opener.is_cpu_wide() {
            let (trace, tracker) = self.opener.reopen(cpu, &trackers.of_target[0])?;
            tracker.enable()?;
            trackers.of_target = vec![tracker];
            drain.replace_event(cpu, trace);
        }
        of_kernel.iter().try_for_each(PerfEvent::enable)?;
        trackers.of_kernel = of_kernel;
        Ok(())
    }

    fn add(&mut self, cpu: Cpu, all: &mut Vec<Trackers>, drain: &mut Drain<PerfEvent>) -> Result<()> {
        let Some(CpuEvents { rings, mut traces, trackers, kernel_trackers, .. }) = self.opener.open_cpu(cpu)? else {
            return Ok(());
        };
        trackers.iter().chain(&kernel_trackers).try_for_each(PerfEvent::enable)?;
        all.push(Trackers::new(cpu, trackers, kernel_trackers));
        drain.add_cpu(CpuDrain::new(cpu, rings, Vec::new()));
        drain.replace_event(cpu, traces.pop().map(|(_, trace)| trace));
        Ok(())
    }
}
