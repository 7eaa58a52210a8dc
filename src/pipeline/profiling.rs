//! Has the workers tally runs, and merges those into a profile that is reported interval by interval.

use std::ops::Range;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use super::feed::Feed;
use super::merge::{Merge, PieceResult, TraceBytes};
use super::sequence::{Grain, Sequenced, Skipper};
use super::workers::{Decoders, PieceSink, Workers};
use crate::code::{Space, Visibility};
use crate::flow::{Decoder, Interest, Piece, Timeslice};
use crate::profile::{
    Builder, Hindsight, IntervalObserver, Overlap, Profile, RegionCursor, RegionMap, Starts, StartsRecorder,
};
use crate::stacks::{Detail, Membership, Observer, Runs, Selection, StreamEvent, Tally};
use crate::stream::{Gap, Ring, Setup, TraceMode};
use crate::units::{Nanos, Tsc};

/// When to report an interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cadence {
    /// By the clock on the wall, with whatever has been decoded by then.
    Wall(Duration),
    /// By the times in the trace. Intervals in which nothing ran are left out.
    Recorded(Duration),
}

/// Who is told what while a profile is built.
pub enum Audience<'a> {
    Calls(&'a mut dyn Observer),
    /// The last interval is the partial one at the end.
    Intervals(Cadence, &'a mut dyn IntervalObserver),
}

impl Audience<'_> {
    fn observer(&mut self) -> &mut dyn Observer {
        match self {
            Audience::Calls(observer) => *observer,
            Audience::Intervals(_, observer) => *observer,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    pub workers: Workers,
    pub selection: &'a Selection,
    /// It may change on the way, but for whether instructions are counted.
    pub detail: &'a RwLock<Detail>,
}

/// Returns the profile of all that is selected, or of the last interval.
///
/// Only with an index do the counts of single instructions keep to a region.
pub fn profile(setup: &Setup, feed: Feed<'_>, options: Options<'_>, audience: Audience<'_>) -> Profile {
    let Options { workers, selection, detail } = options;
    let (index, first_detail) = (feed.index(), current(detail));
    let region = index.and_then(|index| RegionMap::new(&index.starts, selection.patterns_under(setup)));
    let (region, needs_stacks) = (region.as_ref(), selection.needs_stacks(setup));
    let new_sink = || Tallying { needs_stacks, region, ..Tallying::new(setup, selection, detail) };
    let mut builder = Builder::new(setup, selection, feed.hindsight());
    builder.keeps_code |= first_detail.instructions;
    if first_detail.has_stacks() && !first_detail.follows_calls() {
        builder.defer_stacks();
    }
    if matches!(audience, Audience::Calls(_)) && !first_detail.is_observed_only {
        builder.count_elapsed_time();
    }
    let mut profiling = Profiling::new(builder, audience);

    // Calls, gates, VM exits and crashes are followed through the flow outside a region too.
    let needs_all_flow = first_detail.follows_calls()
        || setup.mode == TraceMode::Gated
        || setup.traces_kernel
        || index.is_some_and(|index| index.starts.has_crash);
    let outside = region.filter(|_| !needs_all_flow);
    let source = |skipper, consume: &mut dyn FnMut(Sequenced) -> bool| {
        feed.run((setup, selection), (Grain::of(&first_detail), skipper), outside, consume);
    };
    let cold = Decoders::default();
    // A decoder that is given functions to watch forgets its code, which the next query would miss.
    let decoders = index.filter(|_| first_detail.watched().is_none()).map_or(&cold, |index| &index.decoders);
    let executions = workers.run(source, decoders, new_sink, &mut profiling);
    let mut profile = profiling.builder.finish(profiling.audience.observer());
    executions.into_iter().for_each(|executions| profile.executions.absorb(executions));
    if let Audience::Intervals(_, observer) = profiling.audience {
        observer.interval(&mut profile, None);
    }
    profile
}

/// Follows the stacks through all that `source` hands on. The profile lacks the callers that are found late, and unless
/// `detail` has stacks, the time between runs.
pub(super) fn find_starts(
    setup: &Setup,
    (workers, detail, observer): (Workers, &RwLock<Detail>, &mut dyn Observer),
    source: impl FnOnce(Option<Skipper>, &mut dyn FnMut(Sequenced) -> bool) + Send,
    decoders: &Decoders,
) -> (Starts, Profile) {
    let everything = Selection::default();
    let mut recorder = StartsRecorder::default();
    let mut builder = Builder::new(setup, &everything, Hindsight::Recording(&mut recorder));
    builder.count_elapsed_time();
    let mut profiling = Profiling::new(builder, Audience::Calls(observer));
    workers.run(source, decoders, || Tallying::new(setup, &everything, detail), &mut profiling);
    let profile = profiling.builder.finish(profiling.audience.observer());
    (recorder.finish(&profile), profile)
}

fn current(detail: &RwLock<Detail>) -> Detail {
    detail.read().expect("nothing panics while it holds the lock").clone()
}

struct Tallying<'a> {
    tally: Tally,
    detail: &'a RwLock<Detail>,
    window: Range<Tsc>,
    visibility: Option<Arc<Visibility>>,
    needs_stacks: bool,
    region: Option<&'a RegionMap<'a>>,
}

impl<'a> Tallying<'a> {
    fn new(setup: &Setup, selection: &Selection, detail: &'a RwLock<Detail>) -> Tallying<'a> {
        let mut tally = Tally::new(setup.clock(), Tsc::ALWAYS, Detail::default());
        tally.has_space = Space::ALL.map(|space| selection.has_space(space));
        // A guest's thread hangs on the stack of its vCPU's thread, so that one is needed although it is not selected.
        tally.tids = if setup.vcpus.is_empty() { selection.tids.clone() } else { Vec::new() };
        let visibility = selection.visibility.clone();
        Tallying { tally, detail, window: selection.window(setup), visibility, needs_stacks: false, region: None }
    }
}

impl PieceSink for Tallying<'_> {
    type Result = Runs;

    fn decode(&mut self, piece: Piece, decoder: &mut Decoder) -> Runs {
        let (number, is_run_up) = (piece.number, piece.is_run_up);
        let detail = if self.needs_stacks { current(self.detail).with_stacks() } else { current(self.detail) };
        decoder.watch(Interest { visibility: self.visibility.clone(), ..detail.interest() });
        let overlap = match self.region {
            _ if is_run_up || !detail.instructions => Overlap::None,
            Some(region) => region.overlap(number),
            None => Overlap::Whole,
        };
        if let Some(region) = self.region.filter(|_| overlap == Overlap::Part) {
            let is_inside = |cursor: &RegionCursor<'_>| cursor.membership() == Membership::Inside;
            decoder.count_where(piece.clone(), &mut region.cursor(number), is_inside);
        }
        decoder.count_instructions(overlap == Overlap::Whole);
        // A run-up only has to leave the stacks right, which takes the least detail.
        (self.tally.detail, self.tally.window) = match is_run_up {
            true if detail.can_be_lowered() => (Detail::FUNCTIONS, Tsc::ALWAYS),
            _ => (detail, self.window.clone()),
        };
        // An index leaves out the trace of a piece outside the region.
        if !piece.bytes.is_empty() || piece.breaks.after.is_some() {
            decoder.decode(piece, &mut self.tally);
        }
        Runs { piece: Some(number), is_run_up, ..self.tally.take() }
    }
}

impl PieceResult for Runs {
    fn lost(gap: Option<Gap>, start: Tsc, affected: &[Timeslice]) -> Runs {
        Runs::lost(gap, start, affected)
    }

    fn time(&self, index: usize) -> Option<Tsc> {
        Runs::time(self, index)
    }

    fn footprint(&self) -> usize {
        Runs::footprint(self)
    }
}

struct Profiling<'a, 'b> {
    builder: Builder<'b>,
    audience: Audience<'a>,
    wall_deadline: Option<Instant>,
    /// `None` until something has run.
    recorded_deadline: Option<Nanos>,
}

impl<'a, 'b> Profiling<'a, 'b> {
    fn new(builder: Builder<'b>, audience: Audience<'a>) -> Profiling<'a, 'b> {
        Profiling { builder, audience, wall_deadline: None, recorded_deadline: None }
    }

    /// What is applied next happened at `time`, which may lie past the end of a recorded interval.
    fn pass_time(&mut self, time: Option<Tsc>) {
        let Audience::Intervals(Cadence::Recorded(interval), observer) = &mut self.audience else { return };
        let Some(now) = self.builder.profile.setup.nanos(time.filter(|&time| time != Tsc::EARLIEST)) else { return };
        if self.recorded_deadline.is_some_and(|deadline| now < deadline) {
            return;
        }
        if let Some(end) = self.recorded_deadline.replace(now + (*interval).into()) {
            self.builder.end_interval(Some(end), *observer);
        }
    }
}

impl Merge for Profiling<'_, '_> {
    type Result = Runs;

    fn event(&mut self, time: Tsc, event: StreamEvent) {
        self.builder.reach(time);
        self.builder.event(event, self.audience.observer());
    }

    fn begin(&mut self, runs: &mut Runs, bytes: TraceBytes) {
        self.pass_time(runs.time(0).filter(|_| !runs.is_run_up));
        self.builder.begin(runs, bytes.traced, bytes.decoded, self.audience.observer());
    }

    fn apply(&mut self, runs: &Runs, index: usize, ring: Ring) {
        self.pass_time(runs.time(index).filter(|_| !runs.is_run_up));
        self.builder.apply(runs, index, ring.cpu(), self.audience.observer());
    }

    fn tick(&mut self) -> Option<Instant> {
        let &mut Audience::Intervals(Cadence::Wall(interval), ref mut observer) = &mut self.audience else {
            return None;
        };
        self.wall_deadline = self.wall_deadline.or_else(|| Instant::now().checked_add(interval));
        let deadline = self.wall_deadline.as_mut()?;
        if Instant::now() >= *deadline {
            self.builder.end_interval(None, *observer);
            // Reporting must leave time for merging, however short the interval.
            *deadline = (*deadline + interval).max(Instant::now() + interval / 2);
        }
        Some(*deadline)
    }

    fn wants_more(&mut self) -> bool {
        self.audience.observer().wants_more()
    }
}
