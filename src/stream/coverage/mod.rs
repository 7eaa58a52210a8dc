//! Works out from the side-band when each ring was meant to be tracing, and when it was not.
//!
//! The kernel flags a pause only when it next publishes, and gives neither times nor a reason. The
//! times come from the records around the flag, and the reason from who is known to have held VMX on.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::{Aux, Cause, Gap, Holder, Record, Ring, Setup, Sideband, SidebandKind, Switches};
use crate::units::{Cpu, Nanos};

/// VMX goes on before a VM is announced, and off after it is gone, by no more than this.
const SLACK: Nanos = Nanos(1_000_000_000);
/// By about this much as a rule.
const MARGIN: Nanos = Nanos(50_000_000);
/// How many holders a gap names.
const MAX_NAMED: usize = 8;

/// A span of time in which something held VMX on, on a processor that cannot trace under it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmxSpan {
    pub time: Range<Nanos>,
    /// `None` if it is not a process that can be named.
    pub holder: Option<Holder>,
    /// `qemu (pid 12) has a KVM virtual machine`.
    pub description: String,
    pub remedy: String,
}

#[derive(Debug, Default)]
struct RingState {
    /// From when on the time in which the target ran has yet to be added up.
    running_since: Option<Nanos>,
    /// From when on the ring is neither known to have traced nor reported as paused.
    unsettled_since: Option<Nanos>,
    last_record: Option<Nanos>,
    /// Pauses that wait for a reason.
    unexplained: VecDeque<Range<Nanos>>,
    /// The detail of the pause that has not been seen to end.
    pause: Option<String>,
}

#[derive(Debug)]
pub struct Coverage {
    setup: Setup,
    rings: BTreeMap<Ring, RingState>,
    has_started: bool,
    newest: Nanos,
    target_time: Nanos,
    pub vmx_spans: Vec<VmxSpan>,
    /// Whether the user has stopped tracing.
    pub is_stopped: bool,
    /// Those that have been found since they were last taken.
    pub gaps: Vec<Gap>,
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

    pub fn newest(&self) -> Nanos {
        self.newest
    }

    /// The records of one ring must come in order.
    pub fn observe(&mut self, sideband: &Sideband) {
        let (Some(ring), time) = (self.setup.ring_of(sideband), sideband.time) else { return };
        let (state, follows_tasks) = (self.rings.entry(ring).or_default(), self.setup.switches == Switches::PerTask);
        self.newest = self.newest.max(time);
        match sideband.kind {
            SidebandKind::TraceStart(_) => {
                self.has_started = true;
                state.running_since.get_or_insert(time);
                state.unsettled_since.get_or_insert(time);
            }
            SidebandKind::Switch { out: false, .. } if follows_tasks && self.has_started => {
                state.running_since.get_or_insert(time);
                state.unsettled_since.get_or_insert(time);
            }
            SidebandKind::Switch { out: true, .. } | SidebandKind::Exit(_) if follows_tasks => {
                self.target_time = self.target_time + state.running_since.take().map_or(Nanos(0), |since| time - since);
                // An event that is disabled writes nothing as its thread leaves.
                if let Some(since) = state.unsettled_since.take_if(|_| self.is_stopped) {
                    state.unexplained.push_back(since..time.max(since));
                    self.explain(ring, Nanos::NEVER);
                }
            }
            SidebandKind::Aux(aux) => {
                let since = state.unsettled_since;
                state.unsettled_since = state.running_since.map(|_| time).map(|time| time.max(since.unwrap_or(time)));
                match since.filter(|&since| since < time) {
                    _ if !aux.has(Aux::PARTIAL) => self.end_pause(ring),
                    Some(since) => state.unexplained.push_back(since..time),
                    None if self.setup.switches == Switches::None => state.unexplained.push_back(time..time),
                    None => {}
                }
                self.explain(ring, if self.is_stopped { Nanos::NEVER } else { Nanos(0) });
            }
            SidebandKind::Lost { records } => {
                let gap = lost_records().on(ring.cpu()).during(state.last_record, Some(time));
                self.gaps.push(Gap { count: records, ..gap });
            }
            _ => {}
        }
        self.rings.entry(ring).or_default().last_record = Some(time).filter(|&time| time != Nanos(0));
    }

    /// Every ring has been read up to `now`. Returns the exposure since the last call, if there is any.
    pub fn advance(&mut self, now: Nanos) -> Option<Record> {
        self.vmx_spans.retain(|vmx_span| vmx_span.time.end + Nanos(30 * SLACK.0) > now);
        let held_since = self
            .vmx_spans
            .iter()
            .filter(|vmx_span| vmx_span.time.end == Nanos::NEVER)
            .map(|vmx_span| vmx_span.time.start)
            .min();
        for ring in self.rings.keys().copied().collect::<Vec<_>>() {
            let state = self.rings.entry(ring).or_default();
            if let Some(since) = &mut state.running_since {
                self.target_time = self.target_time + (now - *since);
                *since = now.max(*since);
                // No flush reaches an inherited event, so its flag may be long in coming.
                if let (Some(held), Some(unsettled)) = (held_since, &mut state.unsettled_since)
                    && held.max(*unsettled) + MARGIN + MARGIN < now
                {
                    state.unexplained.push_back(held.max(std::mem::replace(unsettled, now))..now);
                }
            }
            self.explain(ring, now - SLACK);
        }
        (self.target_time != Nanos(0)).then(|| Record::TargetTime(std::mem::take(&mut self.target_time)))
    }

    /// No more evidence will come.
    pub fn finish(&mut self) {
        self.rings.keys().copied().collect::<Vec<_>>().into_iter().for_each(|ring| self.explain(ring, Nanos::NEVER));
    }

    fn end_pause(&mut self, ring: Ring) {
        // An empty span stands for the end, since those before it may still be waiting.
        let state = self.rings.entry(ring).or_default();
        match state.unexplained.back() {
            None => state.pause = None,
            Some(last) if last.start != Nanos::NEVER => state.unexplained.push_back(Nanos::NEVER..Nanos(0)),
            Some(_) => {}
        }
    }

    /// Makes gaps of the pauses that have a reason, and of those that were flagged before `deadline` and have none.
    fn explain(&mut self, ring: Ring, deadline: Nanos) {
        let state = self.rings.entry(ring).or_default();
        while let Some(span) = state.unexplained.front().cloned() {
            let gap = match vmx(&self.vmx_spans, &span, ring.cpu()) {
                _ if span.start == Nanos::NEVER => None,
                _ if self.is_stopped => Some(stopped().on(ring.cpu()).during(Some(span.start), Some(span.end))),
                Some(gap) => Some(gap),
                None if span.end > deadline && state.pause.is_none() => return,
                None => Some(Gap::paused().on(ring.cpu()).during(Some(span.start), Some(span.end))),
            };
            state.unexplained.pop_front();
            let earlier = std::mem::replace(&mut state.pause, gap.as_ref().map(|gap| gap.detail.clone()));
            self.gaps.extend(gap.map(|gap| Gap { count: u64::from(earlier != state.pause), ..gap }));
        }
    }
}

/// The part of `span` that `vmx_spans` account for.
fn vmx(vmx_spans: &[VmxSpan], span: &Range<Nanos>, cpu: Option<Cpu>) -> Option<Gap> {
    let within = |slack: Nanos| {
        let overlaps =
            |vmx_span: &&VmxSpan| vmx_span.time.start - slack <= span.end && span.start <= vmx_span.time.end + slack;
        Some(vmx_spans.iter().filter(overlaps).collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    let found = within(Nanos(0)).or_else(|| within(SLACK))?;
    let (first, last) = (found.iter().map(|t| t.time.start).min()?, found.iter().map(|t| t.time.end).max()?);
    let start = span.start.max((first - MARGIN).min(span.end - MARGIN));
    let end = span.end.min((last + MARGIN).max(start + MARGIN));
    Some(Gap::vmx(&found).on(cpu).during(Some(start), Some(end)))
}

impl Gap {
    /// `vmx_spans` is not empty.
    pub(crate) fn vmx(vmx_spans: &[&VmxSpan]) -> Gap {
        let mut named: Vec<&str> = vmx_spans.iter().map(|vmx_span| vmx_span.description.as_str()).collect();
        named.dedup();
        let more = if named.len() > MAX_NAMED { ", and so do others" } else { "" };
        named.truncate(MAX_NAMED);
        let detail = format!("{}{more}, and this processor cannot trace while VMX is on", named.join(", "));
        let mut holders: Vec<Holder> =
            vmx_spans.iter().filter_map(|vmx_span| vmx_span.holder.clone()).take(100).collect();
        holders.dedup();
        Gap { holders, ..Gap::new(Cause::Vmx, detail, vmx_spans.first().map_or("", |vmx_span| &vmx_span.remedy)) }
    }

    pub(crate) fn paused() -> Gap {
        Gap::new(
            Cause::Paused,
            "the trace unit was off, reason unknown",
            "run `sudo ptscope check` while it lasts; on some processors any hypervisor stops the trace",
        )
    }
}

fn stopped() -> Gap {
    Gap::new(Cause::Stopped, "tracing was stopped by the user", "send ptscope SIGUSR1 again to go on")
}

fn lost_records() -> Gap {
    Gap::new(
        Cause::LostRecords,
        "the kernel dropped side-band records, so mappings and thread switches may be wrong after this",
        "trace fewer processes, or give ptscope more CPU time (run it with `nice -n -10`)",
    )
}
