//! Trace that is left in the rings: a `Retainer` says what to retain, and cuts out what it wants.

use std::ops::Range;

use super::cpu::CpuDrain;
use super::window::Segment;
use crate::capture::sys::PerfEvent;
use crate::stream::{Chunk, Setup};
use crate::units::{Nanos, Thread, Tid};

/// How much retained trace is copied once the rings have no room for it.
const MAX_SAVED: u64 = 256 << 20;
/// How often the copies are searched for those that are no longer wanted.
const REVIEW_PERIOD: Nanos = Nanos(20_000_000);
/// How long each [`CutStage`] of a cut is waited for.
const PATIENCE: Nanos = Nanos(1_000_000_000);
/// The same for the trace of other threads.
const OTHERS_PATIENCE: Nanos = Nanos(100_000_000);

/// The trace of one thread, or of its whole process, in a span of time.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub thread: Thread,
    pub is_whole_process: bool,
    pub time: Range<Nanos>,
    /// Whether the trace of all other threads is wanted too, as far as there is room. The thread may wait for them.
    pub with_others: bool,
}

impl Wanted {
    fn has(&self, thread: &Thread) -> bool {
        *thread == self.thread || (self.is_whole_process && thread.pid == self.thread.pid)
    }

    fn overlaps(&self, segment: &Segment) -> bool {
        self.time.start <= segment.time.end && segment.time.start <= self.time.end
    }

    fn needs(&self, segment: &Segment) -> bool {
        self.overlaps(segment) && segment.threads.iter().any(|each| self.has(each))
    }

    /// Whether `segment` may show what the thread has waited for.
    fn can_use(&self, segment: &Segment) -> bool {
        self.with_others && self.overlaps(segment)
    }
}

/// How far the rings have been pressed to publish the trace of one cut.
#[derive(Clone, Copy, Debug, Default)]
pub enum CutStage {
    #[default]
    Waiting,
    Flushed,
    /// Their events have been stopped and started again, which leaves a small gap.
    Restarted,
}

/// When a pass over the rings was made.
#[derive(Clone, Copy, Debug)]
pub struct PassTime {
    /// All rings have been read since this time.
    pub now: Nanos,
    /// There is no trace from before this time.
    pub traced_since: Nanos,
    /// Whether tracing was turned off at `now`.
    pub has_stopped: bool,
}

/// What the drain remembers between passes.
#[derive(Debug)]
pub(super) struct Retention {
    /// Whether the rounds get a copy of all trace too.
    pub is_streamed: bool,
    /// How much more trace may be copied out of the rings.
    room: u64,
    next_review: Nanos,
}

impl Retention {
    pub fn new() -> Retention {
        Retention { is_streamed: true, room: MAX_SAVED, next_review: Nanos(0) }
    }
}

/// The rings, just after a pass.
pub struct Retained<'a> {
    pub time: PassTime,
    pub(super) cpus: &'a mut [CpuDrain<PerfEvent>],
    pub(super) retention: &'a mut Retention,
    pub(super) setup: &'a Setup,
}

impl Retained<'_> {
    /// From now on, the rounds have no trace.
    pub fn stop_streaming(&mut self) {
        self.retention.is_streamed = false;
    }

    /// Makes room in the rings, and keeps `wanted`. It must be called after every pass.
    pub fn retain(&mut self, wanted: impl Iterator<Item = Wanted> + Clone) {
        let is_wanted = |segment: &Segment| wanted.clone().any(|each| each.needs(segment));
        let is_useful = |segment: &Segment| wanted.clone().any(|each| each.needs(segment) || each.can_use(segment));
        let Retention { room, next_review, .. } = self.retention;
        if self.time.now >= *next_review {
            *next_review = self.time.now + REVIEW_PERIOD;
            *room = MAX_SAVED;
            for (window, _) in self.cpus.iter_mut().filter_map(CpuDrain::window) {
                window.drop_unwanted(is_useful);
                *room = room.saturating_sub(window.saved_bytes());
            }
        }
        for (window, rings) in self.cpus.iter_mut().filter_map(CpuDrain::window) {
            // Other threads' trace must not take the room that the calls' own needs.
            let has_spare_room = *room > MAX_SAVED / 2;
            let is_kept = |segment: &Segment| if has_spare_room { is_useful(segment) } else { is_wanted(segment) };
            window.make_room(rings, rings.aux_size() / 8, is_kept, room);
        }
    }

    /// Copies the trace of `latest` and of `earlier`, each chunk with the time at which it starts.
    ///
    /// `None` while part of `latest` has yet to be published. Ask again after the next pass, with the same `stage`.
    pub fn cut(&mut self, latest: &Wanted, earlier: &[Wanted], stage: &mut CutStage) -> Option<Vec<(Nanos, Chunk)>> {
        if !self.time.has_stopped && !self.publish(latest, stage) {
            return None;
        }
        let all = || earlier.iter().chain([latest]);
        let since = all().map(|wanted| wanted.time.start).min().unwrap_or_default();
        let is_wanted = |segment: &Segment| all().any(|wanted| wanted.needs(segment) || wanted.can_use(segment));
        let windows = self.cpus.iter_mut().filter_map(CpuDrain::window);
        Some(windows.flat_map(|(window, rings)| window.cut(rings, is_wanted, since, self.setup)).collect())
    }

    /// Takes the next step that is due to get `wanted` published. True if there is nothing more to wait for.
    fn publish(&mut self, wanted: &Wanted, stage: &mut CutStage) -> bool {
        let (now, end) = (self.time.now, wanted.time.end);
        // The others' rings are flushed too, but not waited for at length, and never restarted.
        let with_others = wanted.with_others && (matches!(stage, CutStage::Waiting) || now < end + OTHERS_PATIENCE);
        let is_awaited = |thread: &Thread| wanted.has(thread) || (with_others && thread.tid != Tid(0));
        let mut lacking = self.cpus.iter_mut().filter(|cpu| cpu.lacks(is_awaited, end)).peekable();
        if lacking.peek().is_none() {
            return true;
        }
        match stage {
            CutStage::Waiting => {
                lacking.for_each(CpuDrain::publish);
                *stage = CutStage::Flushed;
            }
            CutStage::Flushed if now >= end + PATIENCE => {
                lacking.for_each(CpuDrain::restart);
                *stage = CutStage::Restarted;
            }
            CutStage::Flushed => {}
            // An event that could not even be stopped is given up on.
            CutStage::Restarted => return now > end + PATIENCE + PATIENCE,
        }
        false
    }
}
