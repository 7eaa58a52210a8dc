//! Keeps track of the calls that probes have seen: which are slow, and whose trace must be retained.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use crossbeam::channel::{Receiver, Sender};
use rustc_hash::{FxHashMap, FxHashSet};

use super::arming::{EventSites, Update};
use super::calls::{End, OpenCall, OpenCalls, Reported};
use super::hits::{COMPLETION_WAIT, Candidate};
use super::news::News;
use super::tail::Tail;
use super::watched::Watched;
use crate::capture::{CutStage, PassTime, Retained, Wanted};
use crate::stream::{Chunk, Record, Sideband, SidebandKind};
use crate::units::{Nanos, Pid, Thread, Tid};

const SECOND: Nanos = Nanos(1_000_000_000);
/// So many ordinary calls are kept to compare a slow one with. One is replaced after each period.
const ORDINARY_CALLS: usize = 3;
const ORDINARY_PERIOD: Nanos = Nanos(5 * SECOND.0);
/// How often the open calls are gone through.
const REVIEW_PERIOD: Nanos = Nanos(20_000_000);
/// No more slow calls than this wait for their trace. The others are only counted.
const MAX_SLOW: usize = 64;
/// Probes that take more than this share of one CPU get a warning.
const HOT_SHARE: f64 = 0.05;

/// A call that has passed the limit, until its trace is published.
struct Slow {
    open: OpenCall,
    end: End,
    /// While its last instructions may be yet to run.
    tail: Option<Tail>,
    /// Where its trace ends, once there is no tail.
    until: Nanos,
    stage: CutStage,
    /// Whether it is still among the open calls.
    may_end: bool,
}

impl Slow {
    fn new(open: OpenCall, end: End, tail: Option<Tail>) -> Slow {
        Slow {
            until: if tail.is_some() { Nanos::NEVER } else { open.call.end_ns },
            open,
            end,
            tail,
            stage: CutStage::default(),
            may_end: false,
        }
    }

    /// Whether the end of its trace is known by `now`. A thread that stays preempted is waited for a second.
    fn has_run_out(&mut self, now: Nanos) -> bool {
        let overdue = (now > self.open.call.end_ns + SECOND).then_some(now);
        if let Some(until) = self.tail.and_then(|tail| tail.end(now).or(overdue)) {
            (self.tail, self.until) = (None, until);
        }
        self.tail.is_none()
    }
}

/// The trace of `open` up to `until`. Only a call that is or may become slow comes `with_others`.
fn trace_of(open: &OpenCall, until: Nanos, with_others: bool) -> Wanted {
    let thread = Thread { pid: open.call.pid, tid: open.call.tid };
    Wanted { thread, is_whole_process: open.can_move, time: open.call.start_ns..until, with_others }
}

pub struct Waiting {
    limit: Nanos,
    news: Sender<News>,
    updates: Receiver<Update>,
    /// By the ids of their events.
    sites: FxHashMap<u64, Arc<EventSites>>,
    /// The events that have been closed. Their last samples may come with the next pass.
    closed: Vec<u64>,
    calls: OpenCalls,
    /// Records that another ring's may still come before.
    unordered: Vec<Sideband>,
    ordinary: VecDeque<OpenCall>,
    slow: Vec<Slow>,
    /// Until when the decoders need the trace. `None` until probes are set.
    decodes_until: Option<Nanos>,
    /// Calls that began earlier are the decoders'.
    armed_since: Arc<OnceLock<Nanos>>,
    next_review: Nanos,
    /// What one probe adds to a call.
    cost: Nanos,
    /// How often probes have fired, and since when. `None` after the warning.
    heat: Option<(u64, Nanos)>,
    /// The calls that are no candidates.
    pub watched: Watched,
}

impl Waiting {
    pub fn new(
        limit: Nanos,
        news: Sender<News>,
        updates: Receiver<Update>,
        armed_since: Arc<OnceLock<Nanos>>,
    ) -> Waiting {
        Waiting {
            limit,
            news,
            updates,
            sites: FxHashMap::default(),
            closed: Vec::new(),
            calls: OpenCalls::default(),
            unordered: Vec::new(),
            ordinary: VecDeque::new(),
            slow: Vec::new(),
            decodes_until: None,
            armed_since,
            next_review: Nanos(0),
            cost: Nanos(0),
            heat: Some((0, Nanos(0))),
            watched: Watched::default(),
        }
    }

    /// A call that is open for this long is a hit already.
    fn longest(&self) -> Nanos {
        (self.limit + self.limit).max(SECOND)
    }

    fn update(&mut self, update: Update) {
        match update {
            Update::Sites(sites) => self.sites.extend(sites),
            Update::Closed(ids) => self.closed.extend(ids),
            Update::Armed { since, is_late } if self.armed_since.set(since).is_ok() => {
                // The decoders follow the calls that began before there were probes to their end.
                self.decodes_until = Some(if is_late { since + self.longest() } else { since });
            }
            Update::Armed { .. } => {}
            Update::Unwatched(why) => drop(self.watched.unwatched.insert(why)),
            Update::Cost(cost) => self.cost = self.cost.max(cost),
        }
    }

    /// Takes the samples out of `round`.
    pub fn observe(&mut self, round: &mut Vec<Record>, PassTime { now, traced_since, .. }: PassTime) {
        use SidebandKind::{Comm, Exit, Lost, Map, Probe, Switch};
        let closed = std::mem::take(&mut self.closed);
        while let Ok(update) = self.updates.try_recv() {
            self.update(update);
        }
        let is_sample = |record: &mut Record| matches!(record, Record::Sideband(Sideband { kind: Probe(_), .. }));
        self.unordered.extend(round.extract_if(.., is_sample).filter_map(|record| record.sideband().cloned()));
        let in_tails = self.slow.iter().filter_map(|slow| Some(slow.tail?.tid));
        let probed: FxHashSet<Tid> = in_tails.chain(self.unordered.iter().map(|each| each.thread.tid)).collect();
        let matters = |sideband: &&Sideband| match sideband.kind {
            Exit(_) | Comm { exec: true, .. } | Map(_) | Lost { .. } => true,
            Switch { .. } => probed.contains(&sideband.thread.tid),
            _ => false,
        };
        self.unordered.extend(round.iter().filter_map(Record::sideband).filter(matters).cloned());
        self.unordered.sort_by_key(|sideband| sideband.time);
        let due = self.unordered.partition_point(|sideband| sideband.time <= now);
        let later = self.unordered.split_off(due);
        let watched_since = traced_since.max(self.armed_since.get().copied().unwrap_or(Nanos::NEVER));
        for sideband in std::mem::replace(&mut self.unordered, later) {
            self.slow.iter_mut().flat_map(|slow| &mut slow.tail).for_each(|tail| tail.observe(&sideband));
            let Sideband { time, cpu, thread, kind } = sideband;
            match kind {
                Probe(sample) if thread.pid != Pid(std::process::id()) && time >= watched_since => {
                    self.heat.iter_mut().for_each(|(samples, _)| *samples += 1);
                    let sites = self.sites.get(&sample.event).filter(|sites| time >= sites.since);
                    if let Some(site) = sites.and_then(|sites| sites.sites.get(sample.site as usize)) {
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
                Map(new) => self.sites.retain(|_, sites| sites.map.as_ref().is_none_or(|map| !new.replaces(map))),
                Lost { .. } => self.calls.iter_mut().for_each(|open| open.is_in_doubt = true),
                _ => {}
            }
            self.sort_ended(Some(thread.tid), now);
        }
        closed.iter().for_each(|id| drop(self.sites.remove(id)));
    }

    /// Returns the slow calls whose trace is there, and retains the trace of the others.
    pub fn advance(&mut self, rings: &mut Retained<'_>) -> Vec<(Candidate, Vec<(Nanos, Chunk)>)> {
        let PassTime { now, has_stopped, .. } = rings.time;
        if has_stopped {
            self.calls.end_all(|_| true, End::Open, now);
            self.sort_ended(None, now);
        }
        if now >= self.next_review {
            self.next_review = now + REVIEW_PERIOD;
            self.report_overdue(now);
            self.check_heat(now);
        }
        let mut cuts = Vec::new();
        let mut held_up = FxHashSet::default();
        self.slow.retain_mut(|slow| {
            // A sequel must not overtake the candidate that it follows.
            let key = (slow.open.call.tid, slow.open.call.start_ns);
            let is_due = (slow.has_run_out(now) || has_stopped) && !held_up.contains(&key);
            let cut = is_due.then(|| cut(slow, &self.ordinary, rings)).flatten();
            held_up.extend(cut.is_none().then_some(key));
            cut.map(|cut| cuts.push(cut)).is_none()
        });
        if self.decodes_until.is_some_and(|until| now >= until) {
            rings.stop_streaming();
        }
        let ordinary = self.ordinary.iter().map(|open| trace_of(open, open.call.end_ns, false));
        let slow = self.slow.iter().map(|slow| trace_of(&slow.open, slow.until, true));
        let open = self
            .calls
            .iter()
            .filter(|open| open.reported != Reported::GivenUp)
            .map(|open| trace_of(open, Nanos::NEVER, true));
        rings.retain(ordinary.chain(slow).chain(open));
        cuts
    }

    pub fn has_slow_calls(&self) -> bool {
        !self.slow.is_empty()
    }

    /// Takes the calls that a record of the thread `by` has ended.
    fn sort_ended(&mut self, by: Option<Tid>, now: Nanos) {
        for (open, end) in self.calls.ended.drain(..) {
            let (duration, has_tail) = (open.call.duration(), end == End::Returned);
            // A call within the limit is within it whatever was lost.
            let end = if open.is_in_doubt && duration > self.limit { End::Lost } else { end };
            // A call that was left unseen is seldom slow, and must not take the place of one that is known to be.
            let has_room =
                self.slow.len() < if matches!(end, End::Unseen | End::Lost) { MAX_SLOW / 2 } else { MAX_SLOW };
            let is_reported = open.reported != Reported::No;
            if open.reported == Reported::AwaitingEnd || (duration > self.limit && !is_reported && has_room) {
                let tail = by.filter(|_| has_tail).map(|tid| Tail::after_probe(tid, open.call.end_ns));
                self.slow.push(Slow::new(open, end, tail));
                continue;
            }
            if !is_reported || end == End::Returned {
                let end = if is_reported { End::ReturnedLate } else { end };
                self.watched.count_unsaved(open.function(), end, duration, self.limit);
            }
            let is_due =
                |last: &OpenCall| self.ordinary.len() < ORDINARY_CALLS || last.call.end_ns + ORDINARY_PERIOD < now;
            if end == End::Returned && duration <= self.limit && self.ordinary.back().is_none_or(is_due) {
                self.ordinary.push_back(open);
                self.ordinary.drain(..self.ordinary.len().saturating_sub(ORDINARY_CALLS));
            }
        }
    }

    /// A call that has been open for too long is a candidate, although it has not ended.
    fn report_overdue(&mut self, now: Nanos) {
        let longest = self.longest();
        let mut room = MAX_SLOW.saturating_sub(self.slow.len());
        for open in self.calls.iter_mut() {
            let next = match open.reported {
                Reported::No if room != 0 && open.call.start_ns + longest <= now => Reported::AwaitingEnd,
                Reported::AwaitingEnd if open.call.end_ns + COMPLETION_WAIT <= now => Reported::GivenUp,
                _ => continue,
            };
            open.call.end_ns = now;
            let slow = Slow::new(open.clone(), if open.is_in_doubt { End::Lost } else { End::Open }, None);
            self.slow.push(Slow { may_end: next == Reported::AwaitingEnd, ..slow });
            (open.reported, room) = (next, room.saturating_sub(1));
        }
    }

    fn check_heat(&mut self, now: Nanos) {
        if let Some((samples, since)) = self.heat.filter(|&(_, since)| now >= since + SECOND) {
            let per_second = (samples as f64 * SECOND.0 as f64 / (now - since).0 as f64) as u64;
            let share = per_second as f64 * self.cost.0 as f64 / SECOND.0 as f64;
            self.heat = (share <= HOT_SHARE).then_some((0, now));
            if share > HOT_SHARE {
                let _ = self.news.send(News::TooHot { per_second, share });
            }
        }
    }
}

/// `slow` with the ordinary calls of its function, and the trace of all these. `None` until that is published.
fn cut(
    slow: &mut Slow,
    ordinary: &VecDeque<OpenCall>,
    rings: &mut Retained<'_>,
) -> Option<(Candidate, Vec<(Nanos, Chunk)>)> {
    let ordinary = || ordinary.iter().filter(|other| other.function() == slow.open.function());
    let earlier: Vec<Wanted> = ordinary().map(|other| trace_of(other, other.call.end_ns, false)).collect();
    let is_sequel = slow.open.reported != Reported::No;
    let chunks = match is_sequel && slow.end != End::Returned {
        true => Vec::new(),
        false => rings.cut(&trace_of(&slow.open, slow.until, true), &earlier, &mut slow.stage)?,
    };
    let (function, ordinary) = (Arc::clone(slow.open.function()), ordinary().map(|other| other.call.clone()).collect());
    let Slow { open: OpenCall { ref call, can_move, .. }, end, may_end, .. } = *slow;
    Some((Candidate { function, call: call.clone(), end, can_move, ordinary, is_sequel, may_end }, chunks))
}
