//! Works out from the side-band how long the target ran, and during which of that time a ring was not tracing.
//!
//! The kernel flags a pause only in its next AUX record (PARTIAL), and gives neither times nor a reason. The
//! times come from the records around the flag, and the reason from who is known to have held VMX on.
//! While the recorder knows an event to be off, it writes such records itself, and gives the reason.
//! What the kernel does not flag at all is found by the [`audit`].

mod audit;
#[cfg(test)]
mod audit_tests;
mod followed;
#[cfg(test)]
mod tests;
mod timestamps;
mod vmx;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use audit::Audit;
pub use audit::Depth;
pub use followed::FollowedThreads;
use nix::errno::Errno;
pub use vmx::VmxSpan;
use vmx::{MAX_LAG, USUAL_LAG};

use crate::stream::{Aux, Chunk, Gap, Record, Ring, Setup, Sideband, SidebandKind, Switches};
use crate::units::{Cpu, Nanos, Tid};

/// How long after its end a VMX span can still be blamed for a pause.
const VMX_SPANS_KEPT: Nanos = Nanos(30_000_000_000);

/// How often the gap of a failed enable is continued in the stream.
const CONTINUATION_PERIOD: Nanos = Nanos(1_000_000_000);

/// How long after its events are turned on again a hole is still put down to the reason for which they were off.
const ENABLING: Nanos = Nanos(100_000_000);

/// A file does not say when all events were on. Within this of its start and its end, some may not have been, unless
/// they are a command's.
const FILE_EDGE: Nanos = Nanos(500_000_000);

/// Why the recorder knows a ring's events to be off.
#[derive(Clone, Copy, Debug)]
pub enum Off {
    ByUser,
    EnableFailed { errno: Errno, thread: Option<Tid>, since: Nanos },
}

#[derive(Debug)]
pub struct Coverage {
    setup: Setup,
    rings: BTreeMap<Ring, RingCoverage>,
    /// When tracing began on any ring. Before that, the target's time does not count.
    started: Option<Nanos>,
    /// `None` without an audit.
    depth: Option<Depth>,
    audits: BTreeMap<Ring, Audit>,
    /// `None` unless the target is threads, and the switch records are those of whole CPUs.
    followed: Option<FollowedThreads>,
    /// The latest exit among a launched command's threads, when its events were still on. `None` without a command.
    command_ran_until: Option<Nanos>,
    /// When all events had been enabled, if that is known.
    enabled: Option<Nanos>,
    /// When the first event was disabled, unless they have been enabled again since.
    disabled: Option<Nanos>,
    newest: Nanos,
    /// The time of the round before this one.
    last_round: Nanos,
    /// How long the target has run since `advance` last said.
    target_time: Nanos,
    pub vmx_spans: Vec<VmxSpan>,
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
    off: Option<Off>,
    /// The continuations of a failed enable's gap, joined into one so that they do not flood the stream.
    continuation: Option<Gap>,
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
            started: None,
            depth: None,
            audits: BTreeMap::new(),
            followed: None,
            command_ran_until: None,
            enabled: None,
            disabled: None,
            last_round: Nanos(0),
            newest: Nanos(0),
            target_time: Nanos(0),
            vmx_spans: Vec::new(),
            gaps: Vec::new(),
        }
    }

    /// Also holds the target's time to the trace. `enabled` is when all events had been enabled, if that is known.
    pub fn audited(self, depth: Depth, enabled: Option<Nanos>) -> Coverage {
        // Without TSC packets, a short run may write nothing at all.
        let depth = if self.setup.clock().is_some() { depth } else { Depth::FullRings };
        Coverage { depth: Some(depth), enabled, ..self }
    }

    /// The audit keeps to the `followed` threads, although the switch records are those of whole CPUs.
    pub fn keep_to(&mut self, followed: FollowedThreads) {
        self.followed = Some(followed);
    }

    /// All events go on at once, at a command's exec.
    pub fn note_enable_on_exec(&mut self) {
        self.command_ran_until = Some(Nanos(0));
    }

    fn audit(&mut self, ring: Ring) -> Option<&mut Audit> {
        let depth = self.depth?;
        let audit = self.audits.entry(ring).or_insert_with(|| Audit::new(ring.cpu(), depth, &self.setup));
        let edge = if self.command_ran_until.is_some() { Nanos(0) } else { FILE_EDGE };
        let start = self.enabled.or(self.started.map(|started| started + edge)).unwrap_or_default();
        audit.window = start..self.disabled.unwrap_or(Nanos::NEVER);
        Some(audit)
    }

    /// The events are disabled, one after the other, from `now` on.
    pub fn note_disabling(&mut self, now: Nanos) {
        self.disabled = Some(now);
    }

    /// The events that were disabled are all on again by `now`.
    pub fn note_enabled(&mut self, now: Nanos) {
        self.disabled = None;
        self.newest = self.newest.max(now);
    }

    /// The events have been off from the start, and are enabled from `now` on.
    pub fn note_first_enable(&mut self, now: Nanos) {
        self.enabled = Some(now);
    }

    /// Ends the audit, without findings on what it has yet to settle.
    pub fn drop_audit(&mut self) {
        self.depth = None;
        self.audits.clear();
    }

    /// The gaps that the audit has found since the last call.
    pub fn take_audit_gaps(&mut self) -> impl Iterator<Item = Gap> {
        let had_events = |thread, time| self.followed.as_ref().is_none_or(|followed| followed.has(thread, time));
        self.audits.values_mut().flat_map(move |audit| audit.take_gaps(had_events))
    }

    /// `chunk` has `size` bytes, which may have been left unread. It should come after its AUX records.
    pub fn observe_trace(&mut self, chunk: &Chunk, size: u64) {
        if let Some(audit) = self.audit(chunk.ring) {
            audit.receive(chunk, size);
        }
    }

    /// The CPU of `id` is offline. It went at some time after its last trace.
    pub fn note_offline(&mut self, id: Ring, now: Nanos) {
        let Some(since) = self.rings.get_mut(&id).and_then(|ring| ring.running_since.take()) else { return };
        self.target_time += now - since;
        if let Some(audit) = self.audit(id) {
            audit.explain(Gap::hotplugged(), now);
            audit.stop(now);
        }
    }

    /// The CPU of `id` is online and has no events. If it was offline, it came back after `since`.
    pub fn note_online(&mut self, id: Ring, since: Nanos, now: Nanos) {
        self.rings.entry(id).or_insert_with(|| RingCoverage::new(id)).start_running(since);
        if let Some(audit) = self.audit(id) {
            audit.explain(Gap::hotplugged(), now);
            audit.start(since, false);
        }
    }

    /// Ends the audit. `disabled` is when the first event was disabled, if that is known.
    pub fn end_audit(&mut self, disabled: Option<Nanos>) {
        for audit in self.audits.values_mut() {
            let edge = if audit.is_full() { Nanos(0) } else { FILE_EDGE };
            audit.finish(disabled.unwrap_or((self.newest - edge).max(self.command_ran_until.unwrap_or_default())));
        }
    }

    /// Whether tracing has begun on any ring.
    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    /// The time of the newest record so far.
    pub fn newest(&self) -> Nanos {
        self.newest
    }

    /// Says why `ring` is off from now on, or that it is not. A failed enable keeps its first errno and time.
    pub fn set_off(&mut self, id: Ring, off: Option<Off>) {
        // Threads run on between the last record of a pause and the enable that ends it.
        if let Some(ended) = self.rings.get(&id).and_then(|ring| ring.off).filter(|_| off.is_none()) {
            let until = self.newest + ENABLING;
            if let Some(audit) = self.audit(id) {
                audit.explain(Gap { count: 0, ..ended.gap(&(until..until)) }, until);
            }
        }
        let ring = self.rings.entry(id).or_insert_with(|| RingCoverage::new(id));
        let fails = matches!(off, Some(Off::EnableFailed { .. }));
        if fails && ring.has_failed_enable() {
            return;
        }
        if fails || ring.has_failed_enable() {
            // The pauses before and after it are other gaps.
            ring.finish(&self.vmx_spans, &mut self.gaps);
            ring.open_gap = None;
        }
        ring.off = off;
    }

    pub fn is_off(&self, ring: Ring) -> bool {
        self.rings.get(&ring).is_some_and(|ring| ring.off.is_some())
    }

    /// If the target is running on `ring`, the time up to which AUX records account for it.
    pub fn unpublished_since(&self, ring: Ring) -> Option<Nanos> {
        self.rings.get(&ring).filter(|ring| ring.running_since.is_some())?.unsettled_since
    }

    /// The records of one ring must come in order.
    pub fn observe(&mut self, sideband: &Sideband) {
        let Some(id) = self.setup.ring_of(sideband) else { return };
        if matches!(sideband.kind, SidebandKind::TraceStart(_)) {
            self.started = Some(self.started.map_or(sideband.time, |started| started.min(sideband.time)));
        }
        self.tell_audit(id, sideband);
        let ring = self.rings.entry(id).or_insert_with(|| RingCoverage::new(id));
        let time = sideband.time;
        let is_per_task = self.setup.switches == Switches::PerTask;
        self.newest = self.newest.max(time);
        match sideband.kind {
            SidebandKind::TraceStart(_) => ring.start_running(time),
            SidebandKind::Switch { out: false, .. } if is_per_task && self.started.is_some() => {
                ring.start_running(time)
            }
            SidebandKind::Switch { out: true, .. } | SidebandKind::Exit(_) if is_per_task => {
                if let Some(since) = ring.running_since.take() {
                    self.target_time += time - since;
                }
                // A disabled event writes no AUX record when its thread leaves the CPU.
                if ring.off.is_some()
                    && let Some(since) = ring.unsettled_since.take()
                {
                    ring.waiting.push_back(Stretch::Paused(since..time.max(since)));
                    ring.make_gaps(&self.vmx_spans, Wait::None, &mut self.gaps);
                }
            }
            SidebandKind::Aux(aux) => {
                ring.settle(aux, time, self.setup.switches);
                ring.make_gaps(&self.vmx_spans, Wait::All, &mut self.gaps);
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

    fn tell_audit(&mut self, id: Ring, sideband: &Sideband) {
        // A round gives one ring after the other, so an earlier record may come after tracing has begun.
        let has_started = self.started.is_some_and(|started| started <= sideband.time);
        let time = sideband.time;
        self.followed.iter_mut().for_each(|followed| followed.observe(sideband));
        let is_per_task = self.setup.switches == Switches::PerTask;
        let is_target = |tid: Tid| self.followed.as_ref().map_or(is_per_task, |followed| followed.has(tid, time));
        let (is_of_target, has_threads) = (is_target(sideband.thread.tid), is_per_task || self.followed.is_some());
        if let (SidebandKind::Exit(_), Some(until), true) = (&sideband.kind, &mut self.command_ran_until, is_of_target)
        {
            *until = time.max(*until);
        }
        let Some(audit) = self.audit(id) else { return };
        match sideband.kind {
            SidebandKind::TraceStart(_) => audit.start(time, true),
            SidebandKind::Switch { out: false, .. } if is_of_target && has_started => {
                audit.start_presumed(time, sideband.thread.tid)
            }
            SidebandKind::Switch { out: true, .. } if has_threads => audit.stop(time),
            SidebandKind::Exit(_) if has_threads => audit.exit(time),
            SidebandKind::Aux(aux) => audit.announce(aux, time),
            SidebandKind::Lost { .. } => audit.excuse(time, !has_threads),
            _ => {}
        }
    }

    /// Every ring has been read up to `now`. Returns how long the target has run since the last call, if at all.
    pub fn advance(&mut self, now: Nanos) -> Option<Record> {
        // A file's rounds do not end at one time for all rings, but each has passed the end of the round before.
        let last_round = std::mem::replace(&mut self.last_round, now);
        for audit in self.audits.values_mut() {
            audit.advance(last_round);
        }
        self.vmx_spans.retain(|span| span.time.end + VMX_SPANS_KEPT > now);
        let vmx_on_since = self.vmx_spans.iter().filter(|span| span.is_open()).map(|span| span.time.start).min();
        for ring in self.rings.values_mut() {
            if let Some(since) = ring.running_since {
                self.target_time += now - since;
                ring.running_since = Some(now.max(since));
                if let Some(vmx_on_since) = vmx_on_since {
                    ring.presume_paused(vmx_on_since, now);
                }
            }
            ring.make_gaps(&self.vmx_spans, Wait::EndedAfter(now - MAX_LAG), &mut self.gaps);
            let is_due = |gap: &mut Gap| gap.start_ns <= Some(now - CONTINUATION_PERIOD);
            self.gaps.extend(ring.continuation.take_if(is_due));
        }
        // Without switch records, a thread that sleeps seems to run.
        let is_known = self.target_time != Nanos(0) && self.setup.switches != Switches::None;
        is_known.then(|| Record::TargetTime(std::mem::take(&mut self.target_time)))
    }

    /// Makes gaps of all pauses so far, without waiting for reasons.
    pub fn finish(&mut self) {
        for ring in self.rings.values_mut() {
            ring.finish(&self.vmx_spans, &mut self.gaps);
        }
    }
}

impl RingCoverage {
    fn new(ring: Ring) -> RingCoverage {
        RingCoverage { cpu: ring.cpu(), ..RingCoverage::default() }
    }

    fn has_failed_enable(&self) -> bool {
        matches!(self.off, Some(Off::EnableFailed { .. }))
    }

    fn finish(&mut self, vmx_spans: &[VmxSpan], gaps: &mut Vec<Gap>) {
        self.make_gaps(vmx_spans, Wait::None, gaps);
        gaps.extend(self.continuation.take());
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
            // Another thread's trace does not end the gap of an event that cannot be enabled.
            if self.waiting.back() != Some(&Stretch::Traced) && !self.has_failed_enable() {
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
    fn make_gaps(&mut self, vmx_spans: &[VmxSpan], wait: Wait, gaps: &mut Vec<Gap>) {
        while let Some(stretch) = self.waiting.pop_front() {
            let Stretch::Paused(pause) = stretch else {
                self.open_gap = None;
                continue;
            };
            let gap = if let Some(off) = self.off {
                off.gap(&pause)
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
            let gap = Gap { count: u64::from(is_new), ..gap.on(self.cpu) };
            if is_new || !self.has_failed_enable() {
                gaps.push(gap);
            } else if let Some(joined) = &mut self.continuation {
                joined.end_ns = gap.end_ns;
                joined.duration_ns = joined.duration_ns.zip(gap.duration_ns).map(|(sum, more)| sum + more);
            } else {
                self.continuation = Some(gap);
            }
        }
    }
}

impl Off {
    fn gap(self, pause: &Range<Nanos>) -> Gap {
        match self {
            Off::ByUser => Gap::stopped_by_user().during(Some(pause.start), Some(pause.end)),
            Off::EnableFailed { errno, thread, since } => {
                Gap::enable_failed(errno, thread).during(Some(pause.start.max(since)), Some(pause.end))
            }
        }
    }
}
