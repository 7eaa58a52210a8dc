//! Waits for a slow call by probes, with the trace left in the rings.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender};
use rustc_hash::FxHashMap;

use super::cpu::CpuDrain;
use super::events::Ioctls;
use super::reserve::Slice;
use crate::capture::batches::{Batch, Candidate};
use crate::capture::probes::{End, News, OpenCall, OpenCalls, Site, Update};
use crate::code::Function;
use crate::stream::{ProbedCall, Setup, Sideband, SidebandKind};
use crate::units::{Nanos, Pid, Thread};

const SECOND: Nanos = Nanos(1_000_000_000);
/// How much trace is kept for open calls once the rings have no room for it.
const MAX_SAVED: u64 = 128 << 20;
/// So many ordinary calls are kept to compare a slow one with. One is replaced after each period.
const ORDINARY_CALLS: usize = 3;
const ORDINARY_PERIOD: Nanos = Nanos(5 * SECOND.0);
/// How often the open calls are gone through.
const REVIEW_PERIOD: Nanos = Nanos(20_000_000);
/// If a call's last trace has not been published after this long, its event is stopped for a moment.
const PATIENCE: Nanos = SECOND;
/// No more slow calls than this wait for their trace. The others are only counted.
const MAX_SLOW: usize = 64;
/// Probes that take more than this share of one CPU get a warning.
const HOT_SHARE: f64 = 0.05;

/// The trace that a call needs.
#[derive(Clone)]
struct Span {
    thread: Thread,
    is_whole_process: bool,
    time: Range<Nanos>,
}

impl Span {
    fn of(open: &OpenCall, end: Nanos) -> Span {
        let ProbedCall { pid, tid, start_ns, .. } = open.call;
        Span { thread: Thread { pid, tid }, is_whole_process: open.can_move, time: start_ns..end }
    }

    fn has(&self, thread: &Thread) -> bool {
        *thread == self.thread || (self.is_whole_process && thread.pid == self.thread.pid)
    }

    fn needs(&self, slice: &Slice) -> bool {
        self.time.start <= slice.time.end
            && slice.time.start <= self.time.end
            && slice.threads.iter().any(|each| self.has(each))
    }
}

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
    /// Calls that have passed the limit, until their trace is published. Each has the time at which to force that,
    /// unless it has been forced.
    slow: Vec<(OpenCall, End, Option<Nanos>)>,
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
        use SidebandKind::{Comm, Exit, Lost, Map, Probe};
        while let Ok(update) = self.updates.try_recv() {
            self.update(update);
        }
        self.unordered.extend(sidebands.extract_if(.., |sideband| matches!(sideband.kind, Probe(_))));
        let ends_calls =
            |sideband: &&Sideband| matches!(sideband.kind, Exit(_) | Comm { exec: true, .. } | Map(_) | Lost { .. });
        self.unordered.extend(sidebands.iter().filter(ends_calls).cloned());
        self.unordered.sort_by_key(|sideband| sideband.time);
        let due = self.unordered.partition_point(|sideband| sideband.time <= now);
        for Sideband { time, cpu, thread, kind } in self.unordered.drain(..due) {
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
        }
    }

    /// Sorts the calls that have ended, hands on the slow ones whose trace is there, and makes room in the rings.
    /// If this `is_last`, tracing has been off since `now`.
    pub fn advance<E: Ioctls>(&mut self, cpus: &mut [CpuDrain<E>], setup: &Setup, now: Nanos, is_last: bool) {
        if is_last {
            self.calls.end_all(|_| true, End::Open, now);
            self.traced_since = Nanos::NEVER;
        }
        let slow_before = self.slow.len();
        self.sort_ended(now);
        if now >= self.next_review || is_last {
            self.next_review = now + REVIEW_PERIOD;
            self.review(cpus, now);
        }
        for (index, (open, end, deadline)) in std::mem::take(&mut self.slow).into_iter().enumerate() {
            let span = Span::of(&open, open.call.end_ns);
            let mut lacking =
                cpus.iter_mut().filter(|cpu| cpu.lacks(|thread| span.has(thread), span.time.end)).peekable();
            // An event that could not even be stopped is given up on.
            if lacking.peek().is_none() || is_last || (deadline.is_none() && now > span.time.end + PATIENCE + SECOND) {
                self.hand_on(open, end, cpus, setup);
                continue;
            }
            let is_forced = deadline.is_some_and(|deadline| now >= deadline);
            lacking.for_each(|cpu| match is_forced {
                true => cpu.restart(),
                false if index >= slow_before => cpu.publish(),
                false => {}
            });
            self.slow.push((open, end, deadline.filter(|_| !is_forced)));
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

    fn sort_ended(&mut self, now: Nanos) {
        for (open, end) in std::mem::take(&mut self.calls.ended) {
            let duration = open.call.duration();
            // A call that was left unseen is seldom slow, and must not take the place of one that is known to be.
            let has_room = self.slow.len() < if end == End::Unseen { MAX_SLOW / 2 } else { MAX_SLOW };
            if duration > self.limit && end != End::Lost && !open.is_reported && has_room {
                self.slow.push((open, end, Some(now + PATIENCE)));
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
            self.slow.push((open.clone(), End::Open, Some(now + PATIENCE)));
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
        let mut ended = self.ordinary.iter().chain(self.slow.iter().map(|(open, ..)| open));
        ended.any(|open| Span::of(open, open.call.end_ns).needs(slice))
            || self.calls.iter().any(|open| !open.is_reported && Span::of(open, Nanos::NEVER).needs(slice))
    }

    fn hand_on<E: Ioctls>(&mut self, open: OpenCall, end: End, cpus: &mut [CpuDrain<E>], setup: &Setup) {
        let ordinary: Vec<&OpenCall> =
            self.ordinary.iter().filter(|other| other.function() == open.function()).collect();
        let spans: Vec<Span> = ordinary.iter().chain([&&open]).map(|each| Span::of(each, each.call.end_ns)).collect();
        let since = spans.iter().map(|span| span.time.start).min().unwrap_or_default();
        let is_wanted = |slice: &Slice| spans.iter().any(|span| span.needs(slice));
        let reserves = cpus.iter_mut().filter_map(CpuDrain::reserve);
        let chunks = reserves.flat_map(|(reserve, rings)| reserve.cut(rings, is_wanted, since, setup)).collect();
        let ordinary = ordinary.iter().map(|other| other.call.clone()).collect();
        let function = Arc::clone(open.function());
        self.findings.push(Batch::Candidate(Box::new(Candidate { function, call: open.call, end, ordinary, chunks })));
    }
}
