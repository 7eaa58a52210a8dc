//! Waits for a slow call by probes, with the trace left in the rings.

use std::collections::VecDeque;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cpu::CpuDrain;
use super::events::Ioctls;
use super::reserve::Slice;
use super::run_out::RunOut;
use super::slow::{Progress, Slow, Span};
use crate::capture::batches::{Batch, Candidate};
use crate::capture::probes::{End, News, OpenCall, OpenCalls, Site, Update};
use crate::code::Function;
use crate::stream::{Setup, Sideband, SidebandKind};
use crate::units::{Nanos, Pid, Thread, Tid};

const SECOND: Nanos = Nanos(1_000_000_000);
/// How much trace is kept for open calls once the rings have no room for it.
const MAX_SAVED: u64 = 128 << 20;
/// So many ordinary calls are kept to compare a slow one with. One is replaced after each period.
const ORDINARY_CALLS: usize = 3;
const ORDINARY_PERIOD: Nanos = Nanos(5 * SECOND.0);
/// How often the open calls are gone through.
const REVIEW_PERIOD: Nanos = Nanos(20_000_000);
/// No more slow calls than this wait for their trace. The others are only counted.
const MAX_SLOW: usize = 64;
/// Probes that take more than this share of one CPU get a warning.
const HOT_SHARE: f64 = 0.05;

pub struct Waiting {
    limit: Nanos,
    news: Sender<News>,
    updates: Receiver<Update>,
    sites: FxHashMap<u64, Arc<Site>>,
    /// Calls that began earlier have no trace.
    pub traced_since: Nanos,
    calls: OpenCalls,
    /// Those that another ring's may still come before.
    unordered: Vec<Sideband>,
    ordinary: VecDeque<OpenCall>,
    slow: Vec<Slow>,
    /// Whether the decoders get the trace too.
    pub is_decoded: bool,
    /// When that is to end. `None` until probes are set.
    decodes_until: Option<Nanos>,
    /// Calls that began earlier are the decoders'.
    armed_since: Nanos,
    next_review: Nanos,
    cost: Nanos,
    /// How often probes have fired, and since when. `None` after the warning.
    heat: Option<(u64, Nanos)>,
    /// How much more trace may be saved.
    room: u64,
    /// The calls that have ended since the last review, and are no hits.
    others: Vec<(Arc<Function>, End, Nanos)>,
    findings: Vec<Batch>,
}

impl Waiting {
    pub fn new(limit: Option<Nanos>, news: Sender<News>, updates: Receiver<Update>, now: Nanos) -> Waiting {
        Waiting {
            limit: limit.unwrap_or_default(),
            news,
            updates,
            sites: FxHashMap::default(),
            traced_since: Nanos(0),
            is_decoded: true,
            calls: OpenCalls::default(),
            unordered: Vec::new(),
            ordinary: VecDeque::new(),
            slow: Vec::new(),
            decodes_until: None,
            armed_since: Nanos::NEVER,
            next_review: now,
            cost: Nanos(0),
            heat: Some((0, now)),
            room: MAX_SAVED,
            others: Vec::new(),
            findings: Vec::new(),
        }
    }

    /// A call that is open for this long is a hit already.
    fn longest(&self) -> Nanos {
        (self.limit + self.limit).max(SECOND)
    }

    fn update(&mut self, update: Update) {
        match update {
            Update::Sites(sites) => self.sites.extend(sites),
            Update::Closed(ids) => ids.iter().for_each(|id| drop(self.sites.remove(id))),
            Update::Armed { since, is_late } if self.decodes_until.is_none() => {
                // The decoders see through the calls that began before there were probes.
                self.decodes_until = Some(if is_late { since + self.longest() } else { since });
                self.armed_since = since;
                self.findings.push(Batch::Armed(since));
            }
            Update::Armed { .. } => {}
            Update::Unwatched(why) => self.findings.push(Batch::Unwatched(why)),
            Update::Cost(cost) => self.cost = self.cost.max(cost),
        }
    }

    pub fn take_findings(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.findings)
    }

    /// Takes the samples out of `sidebands`. All rings have been read since `now`.
    pub fn observe(&mut self, sidebands: &mut Vec<Sideband>, now: Nanos) {
        use SidebandKind::{Comm, Exit, Lost, Map, Probe, Switch};
        while let Ok(update) = self.updates.try_recv() {
            self.update(update);
        }
        self.unordered.extend(sidebands.extract_if(.., |sideband| matches!(sideband.kind, Probe(_))));
        let running_out = self.slow.iter_mut().filter_map(|slow| Some(slow.run_out()?.tid));
        let probed: FxHashSet<Tid> = running_out.chain(self.unordered.iter().map(|each| each.thread.tid)).collect();
        let matters = |sideband: &&Sideband| match sideband.kind {
            Exit(_) | Comm { exec: true, .. } | Map(_) | Lost { .. } => true,
            Switch { .. } => probed.contains(&sideband.thread.tid),
            _ => false,
        };
        self.unordered.extend(sidebands.iter().filter(matters).cloned());
        self.unordered.sort_by_key(|sideband| sideband.time);
        let due = self.unordered.partition_point(|sideband| sideband.time <= now);
        let later = self.unordered.split_off(due);
        for sideband in std::mem::replace(&mut self.unordered, later) {
            self.slow.iter_mut().filter_map(Slow::run_out).for_each(|run_out| run_out.observe(&sideband));
            let Sideband { time, cpu, thread, kind } = sideband;
            match kind {
                Probe(sample)
                    if thread.pid != Pid(std::process::id()) && time >= self.traced_since.max(self.armed_since) =>
                {
                    self.heat.iter_mut().for_each(|(samples, _)| *samples += 1);
                    if let Some(site) = self.sites.get(&sample.event) {
                        self.calls.sample(site, &sample, thread, cpu, time);
                    }
                }
                Exit(gone) => {
                    let is_own = |open: &OpenCall| open.call.tid == gone.tid && !open.can_move;
                    let is_last = |open: &OpenCall| {
                        open.call.pid == gone.pid && open.can_move && gone == Thread::leader(gone.pid)
                    };
                    self.calls.end_all(|open| is_own(open) || is_last(open), End::Open, time);
                }
                Comm { thread, .. } => self.calls.end_all(|open| open.call.pid == thread.pid, End::Open, time),
                Map(new) => self.sites.retain(|_, site| site.map.as_ref().is_none_or(|map| !new.replaces(map))),
                Lost { .. } => self.calls.end_all(|_| true, End::Lost, time),
                _ => {}
            }
            self.sort_ended(Some(thread.tid), now);
        }
    }

    /// Hands on the slow calls whose trace is there, and makes room in the rings.
    /// If this `is_last`, tracing has been off since `now`.
    pub fn advance<E: Ioctls>(&mut self, cpus: &mut [CpuDrain<E>], setup: &Setup, now: Nanos, is_last: bool) {
        if is_last {
            self.calls.end_all(|_| true, End::Open, now);
            self.sort_ended(None, now);
            self.traced_since = Nanos::NEVER;
        }
        if now >= self.next_review || is_last {
            self.next_review = now + REVIEW_PERIOD;
            self.review(cpus, now);
        }
        for mut slow in std::mem::take(&mut self.slow) {
            if is_last || slow.pursue(cpus, now) { self.hand_on(slow, cpus, setup) } else { self.slow.push(slow) }
        }
        if self.is_decoded && self.decodes_until.is_some_and(|until| now >= until) {
            self.is_decoded = false;
            self.findings.push(Batch::Undecoded);
        }
        let mut room = self.room;
        for (reserve, rings) in cpus.iter_mut().filter_map(CpuDrain::reserve) {
            reserve.make_room(rings, rings.aux_size() / 8, |slice| self.needs(slice), &mut room);
        }
        self.room = room;
    }

    pub fn is_busy(&self) -> bool {
        !self.slow.is_empty()
    }

    /// Takes the calls that a record of the thread `by` has ended.
    fn sort_ended(&mut self, by: Option<Tid>, now: Nanos) {
        for (open, end) in self.calls.ended.drain(..) {
            let duration = open.call.duration();
            // A call that was left unseen is seldom slow, and must not take the place of one that is known to be.
            let has_room = self.slow.len() < if end == End::Unseen { MAX_SLOW / 2 } else { MAX_SLOW };
            if duration > self.limit && end != End::Lost && !open.is_reported && has_room {
                let progress = match by.filter(|_| end == End::Returned) {
                    Some(tid) => Progress::RunningOut(RunOut::after_probe(tid, open.call.end_ns)),
                    None => Progress::Ended(open.call.end_ns),
                };
                self.slow.push(Slow { open, end, progress });
                continue;
            }
            if !open.is_reported || end == End::Returned {
                let end = if open.is_reported { End::ReturnedLate } else { end };
                self.others.push((Arc::clone(open.function()), end, duration));
            }
            let is_due =
                |last: &OpenCall| self.ordinary.len() < ORDINARY_CALLS || last.call.end_ns + ORDINARY_PERIOD < now;
            if end == End::Returned && duration <= self.limit && self.ordinary.back().is_none_or(is_due) {
                self.ordinary.push_back(open);
                self.ordinary.drain(..self.ordinary.len().saturating_sub(ORDINARY_CALLS));
            }
        }
    }

    fn review<E: Ioctls>(&mut self, cpus: &mut [CpuDrain<E>], now: Nanos) {
        if !self.others.is_empty() {
            self.findings.push(Batch::Calls(std::mem::take(&mut self.others)));
        }
        let longest = self.longest();
        let overdue = self.calls.iter_mut().filter(|open| !open.is_reported && open.call.start_ns + longest <= now);
        for open in overdue.take(MAX_SLOW.saturating_sub(self.slow.len())) {
            open.call.end_ns = now;
            self.slow.push(Slow { open: open.clone(), end: End::Open, progress: Progress::Ended(now) });
            open.is_reported = true;
        }
        let mut saved = 0;
        for (reserve, _) in cpus.iter_mut().filter_map(CpuDrain::reserve) {
            reserve.drop_unwanted(|slice| self.needs(slice));
            saved += reserve.saved_bytes();
        }
        self.room = MAX_SAVED.saturating_sub(saved);
        if let Some((samples, since)) = self.heat.filter(|&(_, since)| now >= since + SECOND) {
            let per_second = (samples as f64 * SECOND.0 as f64 / (now - since).0 as f64) as u64;
            let share = per_second as f64 * self.cost.0 as f64 / SECOND.0 as f64;
            self.heat = (share <= HOT_SHARE).then_some((0, now));
            if share > HOT_SHARE {
                let _ = self.news.send(News::TooHot { per_second, share });
            }
        }
    }

    fn needs(&self, slice: &Slice) -> bool {
        self.ordinary.iter().any(|open| Span::of(open, open.call.end_ns).needs(slice))
            || self.slow.iter().any(|slow| slow.span().needs(slice))
            || self.calls.iter().any(|open| !open.is_reported && Span::of(open, Nanos::NEVER).needs(slice))
    }

    fn hand_on<E: Ioctls>(&mut self, slow: Slow, cpus: &mut [CpuDrain<E>], setup: &Setup) {
        let own_span = slow.span();
        let Slow { open, end, .. } = slow;
        let ordinary: Vec<&OpenCall> =
            self.ordinary.iter().filter(|other| other.function() == open.function()).collect();
        let spans: Vec<Span> = ordinary.iter().map(|each| Span::of(each, each.call.end_ns)).chain([own_span]).collect();
        let since = spans.iter().map(|span| span.time.start).min().unwrap_or_default();
        let is_wanted = |slice: &Slice| spans.iter().any(|span| span.needs(slice));
        let reserves = cpus.iter_mut().filter_map(CpuDrain::reserve);
        let chunks = reserves.flat_map(|(reserve, rings)| reserve.cut(rings, is_wanted, since, setup)).collect();
        let ordinary = ordinary.iter().map(|other| other.call.clone()).collect();
        let function = Arc::clone(open.function());
        self.findings.push(Batch::Candidate(Box::new(Candidate { function, call: open.call, end, ordinary, chunks })));
    }
}
