//! Works out from the side-band how long the target ran, and during which of that time a ring was not tracing.
//!
//! The kernel flags a pause only in its next AUX record (PARTIAL), and gives neither times nor a reason. The
//! times come from the records around the flag, and the reason from who is known to have held VMX on.

#[cfg(test)]
mod tests;
mod vmx;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

pub use vmx::VmxSpan;

use super::{Aux, Gap, Record, Ring, Setup, Sideband, SidebandKind, Switches};
use crate::units::{Cpu, Nanos};
use vmx::{MAX_LAG, USUAL_LAG};

/// How long after its end a VMX span can still be blamed for a pause.
const VMX_SPANS_KEPT: Nanos = Nanos(30_000_000_000);

#[derive(Debug)]
pub struct Coverage {
    setup: Setup,
    rings: BTreeMap<Ring, RingCoverage>,
    /// Whether tracing has begun on any ring. Before that, the target's time does not count.
    has_started: bool,
    newest: Nanos,
    /// How long the target has run since `advance` last said.
    target_time: Nanos,
    pub vmx_spans: Vec<VmxSpan>,
    /// Whether the user has stopped tracing.
    pub is_stopped: bool,
    /// The gaps found so far, for the caller to take.
    pub gaps: Vec<Gap>,
}

#[derive(Debug, Default)]
struct RingCoverage {
    cpu: Option<Cpu>,
    /// While the target runs here: the start of the time that is not yet in `target_time`.
    running_since: Option<Nanos>,
    /// The start of the time for which no AUX record has said yet whether it was traced.
    unsettled_since: Option<Nanos>,
    last_record: Option<Nanos>,
    /// What has yet to become gaps, because the first pause in it waits for a reason.
    waiting: VecDeque<Stretch>,
    /// The detail of the last gap, until tracing resumes. A further gap with that detail continues it.
    open_gap: Option<String>,
}

/// What a ring did between two AUX records.
#[derive(Debug, PartialEq, Eq)]
enum Stretch {
    Paused(Range<Nanos>),
    Traced,
}

/// Which pauses that have no reason go on waiting for one. The others become gaps of unknown reason.
#[derive(Clone, Copy)]
enum Wait {
    All,
    EndedAfter(Nanos),
    None,
}

impl Wait {
    fn includes(self, pause: &Range<Nanos>) -> bool {
        match self {
            Wait::All => true,
            Wait::EndedAfter(time) => pause.end > time,
            Wait::None => false,
        }
    }
}

impl Coverage {
    pub fn new(setup: Setup) -> Coverage {
        Coverage {
            setup,
            rings: BTreeMap::new(),
            has_started: false,
            newest: Nanos(0),
            target_time: Nanos(0),
            vmx_spans: Vec::new(),
            is_stopped: false,
            gaps: Vec::new(),
        }
    }

    /// The time of the newest record so far.
    pub fn newest(&self) -> Nanos {
        self.newest
    }

    /// The records of one ring must come in order.
    pub fn observe(&mut self, sideband: &Sideband) {
        let Some(id) = self.setup.ring_of(sideband) else { return };
        let ring = self.rings.entry(id).or_insert_with(|| RingCoverage::new(id));
        let time = sideband.time;
        let is_per_task = self.setup.switches == Switches::PerTask;
        self.newest = self.newest.max(time);
        match sideband.kind {
            SidebandKind::TraceStart(_) => {
                self.has_started = true;
                ring.start_running(time);
            }
            SidebandKind::Switch { out: false, .. } if is_per_task && self.has_started => ring.start_running(time),
            SidebandKind::Switch { out: true, .. } | SidebandKind::Exit(_) if is_per_task => {
                if let Some(since) = ring.running_since.take() {
                    self.target_time = self.target_time + (time - since);
                }
                // A disabled event writes no AUX record when its thread leaves the CPU.
                if self.is_stopped
                    && let Some(since) = ring.unsettled_since.take()
                {
                    ring.waiting.push_back(Stretch::Paused(since..time.max(since)));
                    ring.make_gaps(self.is_stopped, &self.vmx_spans, Wait::None, &mut self.gaps);
                }
            }
            SidebandKind::Aux(aux) => {
                ring.settle(aux, time, self.setup.switches);
                ring.make_gaps(self.is_stopped, &self.vmx_spans, Wait::All, &mut self.gaps);
            }
            SidebandKind::Lost { records } => {
                let gap = Gap::lost_records().on(ring.cpu).during(ring.last_record, Some(time));
                self.gaps.push(Gap { count: records, ..gap });
            }
            _ => {}
        }
        // Synthesized records have time zero.
        ring.last_record = (time != Nanos(0)).then_some(time);
    }

    /// Every ring has been read up to `now`. Returns how long the target has run since the last call, if at all.
    pub fn advance(&mut self, now: Nanos) -> Option<Record> {
        self.vmx_spans.retain(|span| span.time.end + VMX_SPANS_KEPT > now);
        let vmx_on_since = self.vmx_spans.iter().filter(|span| span.is_open()).map(|span| span.time.start).min();
        for ring in self.rings.values_mut() {
            if let Some(since) = ring.running_since {
                self.target_time = self.target_time + (now - since);
                ring.running_since = Some(now.max(since));
                if let Some(vmx_on_since) = vmx_on_since {
                    ring.presume_paused(vmx_on_since, now);
                }
            }
            ring.make_gaps(self.is_stopped, &self.vmx_spans, Wait::EndedAfter(now - MAX_LAG), &mut self.gaps);
        }
        (self.target_time != Nanos(0)).then(|| Record::TargetTime(std::mem::take(&mut self.target_time)))
    }

    /// Makes gaps of all pauses so far, without waiting for reasons.
    pub fn finish(&mut self) {
        for ring in self.rings.values_mut() {
            ring.make_gaps(self.is_stopped, &self.vmx_spans, Wait::None, &mut self.gaps);
        }
    }
}

impl RingCoverage {
    fn new(ring: Ring) -> RingCoverage {
        RingCoverage { cpu: ring.cpu(), ..RingCoverage::default() }
    }

    fn start_running(&mut self, time: Nanos) {
        self.running_since.get_or_insert(time);
        self.unsettled_since.get_or_insert(time);
    }

    /// An AUX record says whether the time since the one before was traced.
    fn settle(&mut self, aux: Aux, time: Nanos, switches: Switches) {
        let since = self.unsettled_since.take();
        if self.running_since.is_some() {
            self.unsettled_since = since.max(Some(time));
        }
        if !aux.has(Aux::PARTIAL) {
            if self.waiting.back() != Some(&Stretch::Traced) {
                self.waiting.push_back(Stretch::Traced);
            }
        } else if let Some(since) = since.filter(|&since| since < time) {
            self.waiting.push_back(Stretch::Paused(since..time));
        } else if switches == Switches::None {
            // Without switch records, the target may have run although nothing says since when.
            self.waiting.push_back(Stretch::Paused(time..time));
        }
    }

    /// VMX is on while the target runs, so it is not being traced. A flush does not reach inherited events, and the
    /// kernel's flag could take arbitrarily long.
    fn presume_paused(&mut self, vmx_on_since: Nanos, now: Nanos) {
        let Some(unsettled_since) = self.unsettled_since else { return };
        let start = vmx_on_since.max(unsettled_since);
        if start + USUAL_LAG + USUAL_LAG < now {
            self.waiting.push_back(Stretch::Paused(start..now));
            self.unsettled_since = Some(now);
        }
    }

    /// Turns the waiting pauses into gaps, in order, up to the first that is to go on waiting.
    fn make_gaps(&mut self, is_stopped: bool, vmx_spans: &[VmxSpan], wait: Wait, gaps: &mut Vec<Gap>) {
        while let Some(stretch) = self.waiting.pop_front() {
            let Stretch::Paused(pause) = stretch else {
                self.open_gap = None;
                continue;
            };
            let gap = if is_stopped {
                Gap::stopped_by_user().during(Some(pause.start), Some(pause.end))
            } else if let Some(gap) = vmx::blame(vmx_spans, &pause) {
                gap
            } else if self.open_gap.is_none() && wait.includes(&pause) {
                self.waiting.push_front(Stretch::Paused(pause));
                return;
            } else {
                Gap::paused().during(Some(pause.start), Some(pause.end))
            };
            let is_new = self.open_gap.as_ref() != Some(&gap.detail);
            self.open_gap = Some(gap.detail.clone());
            gaps.push(Gap { count: u64::from(is_new), ..gap.on(self.cpu) });
        }
    }
}
