//! Takes idle time out of the target's time and out of gaps, where whole CPUs are traced.
//!
//! The stream's own figures are times on the clock. An idle CPU would count as covered, or as lost in a gap.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::stream::{Gap, Setup, Sideband, SidebandKind, Switches};
use crate::units::{Cpu, Nanos, Thread, Tid};

/// So many idle times of each CPU are kept. Where a gap is older than those, all of its time counts as lost.
const MAX_SPANS: usize = 1 << 14;

#[derive(Debug, Default)]
struct CpuTimes {
    /// While a thread runs: the start of the time that has not been counted yet.
    busy_since: Option<Nanos>,
    /// The last has no end while the CPU is idle.
    idle: VecDeque<Range<Nanos>>,
}

#[derive(Debug)]
pub struct IdleTime {
    sees_whole_cpus: bool,
    cpus: BTreeMap<Cpu, CpuTimes>,
    newest: Nanos,
    /// For how long threads have run since the last [`IdleTime::target_time`].
    busy: Nanos,
}

impl IdleTime {
    pub fn new(setup: &Setup) -> IdleTime {
        let sees_whole_cpus = setup.switches == Switches::CpuWide && setup.has_sideband_times;
        IdleTime { sees_whole_cpus, cpus: BTreeMap::new(), newest: Nanos(0), busy: Nanos(0) }
    }

    /// The records of one CPU must come in order.
    pub fn observe(&mut self, sideband: &Sideband) {
        let Sideband { time, thread, .. } = *sideband;
        let Some(cpu) = sideband.cpu.filter(|_| self.sees_whole_cpus && thread.pid.vm().is_none()) else { return };
        self.newest = self.newest.max(time);
        let next: Thread = match sideband.kind {
            SidebandKind::TraceStart(next) | SidebandKind::Switch { out: true, other: Some(next), .. } => next,
            SidebandKind::Switch { out: false, .. } => thread,
            _ => return,
        };
        let CpuTimes { busy_since, idle } = self.cpus.entry(cpu).or_default();
        let open = idle.back_mut().filter(|last| last.end == Nanos::NEVER);
        if next.tid != Tid(0) {
            busy_since.get_or_insert(time);
            open.into_iter().for_each(|open| open.end = time);
        } else if open.is_none() {
            self.busy += busy_since.take().map_or(Nanos(0), |since| time - since);
            idle.drain(..(idle.len() + 1).saturating_sub(MAX_SPANS));
            idle.push_back(time..Nanos::NEVER);
        }
    }

    /// For how long the target has run since the last call. Unless whole CPUs are seen, that is the stream's own
    /// `span`.
    pub fn target_time(&mut self, span: Nanos) -> Nanos {
        if self.cpus.is_empty() {
            return span;
        }
        for since in self.cpus.values_mut().filter_map(|cpu| cpu.busy_since.as_mut()) {
            self.busy += self.newest - std::mem::replace(since, self.newest);
        }
        std::mem::take(&mut self.busy)
    }

    /// Adds to `gap` for how much of it its CPU was idle.
    pub fn note_in(&self, gap: Gap) -> Gap {
        let Some(((cpu, start), end)) = gap.cpu.and_then(|cpu| self.cpus.get(&cpu)).zip(gap.start_ns).zip(gap.end_ns)
        else {
            return gap;
        };
        let spans = cpu.idle.iter().rev().take_while(|span| span.end > start);
        let idle = spans.fold(Nanos(0), |sum, span| sum + (span.end.min(end) - span.start.max(start)));
        Gap { idle_ns: gap.duration_ns.min(Some(idle)).filter(|&idle| idle != Nanos(0)), ..gap }
    }
}
