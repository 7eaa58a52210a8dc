//! Has the workers tally runs, and merges those into a profile that is reported interval by interval.

use std::sync::RwLock;
use std::time::{Duration, Instant};

use super::merge::{Merge, PieceResult, TraceBytes};
use super::sequence::Grain;
use super::workers::{PieceSink, Workers};
use crate::flow::{Decoder, Executions, Piece, ThreadSpan};
use crate::profile::{Builder, IntervalObserver, Profile};
use crate::stacks::{Detail, Notice, Observer, Runs, Selection, Tally};
use crate::stream::{Gap, Record, Ring, Setup};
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

/// Decodes `records`. Returns the profile of all of them, or of the last interval.
pub fn profile(
    setup: &Setup,
    records: impl Iterator<Item = Record> + Send,
    options: Options<'_>,
    audience: Audience<'_>,
) -> Profile {
    let Options { workers, selection, detail } = options;
    let new_tally = || Tally::new(setup.clock(), selection.window(setup), Detail::default());
    let needs_stacks = selection.needs_stacks(setup);
    let new_sink = || Tallying { tally: new_tally(), detail, needs_stacks };
    let mut builder = Builder::new(setup, selection);
    builder.keeps_code = current(detail).instructions;
    let mut profiling = Profiling { builder, audience, wall_deadline: None, recorded_deadline: None };
    let grain = if current(detail).has_all_calls() { Grain::FINE } else { Grain::COARSE };
    let executions = workers.run(setup, records, selection, grain, new_sink, &mut profiling);
    let mut profile = profiling.builder.finish(profiling.audience.observer());
    executions.into_iter().for_each(|executions| profile.executions.absorb(executions));
    if let Audience::Intervals(_, observer) = profiling.audience {
        observer.interval(&mut profile, None);
    }
    profile
}

fn current(detail: &RwLock<Detail>) -> Detail {
    detail.read().expect("nothing panics while it holds the lock").clone()
}

struct Tallying<'a> {
    tally: Tally,
    detail: &'a RwLock<Detail>,
    needs_stacks: bool,
}

impl PieceSink for Tallying<'_> {
    type Result = Runs;
    type Rest = Executions;

    fn decode(&mut self, piece: Piece, decoder: &mut Decoder) -> Runs {
        let detail = current(self.detail);
        self.tally.detail = if self.needs_stacks { detail.with_stacks() } else { detail };
        decoder.watch(self.tally.detail.watched(), self.tally.detail.has_lines());
        if self.tally.detail.instructions {
            decoder.count_instructions();
        }
        decoder.decode(piece, &mut self.tally);
        self.tally.take()
    }

    fn finish(self, decoder: Decoder) -> Executions {
        decoder.finish()
    }
}

impl PieceResult for Runs {
    fn lost(gap: Option<Gap>, start: Tsc, affected: &[ThreadSpan]) -> Runs {
        Runs::lost(gap, start, affected)
    }

    fn time(&self, index: usize) -> Option<Tsc> {
        Runs::time(self, index)
    }

    fn footprint(&self) -> usize {
        Runs::footprint(self)
    }
}

struct Profiling<'a> {
    builder: Builder,
    audience: Audience<'a>,
    wall_deadline: Option<Instant>,
    /// `None` until something has run.
    recorded_deadline: Option<Nanos>,
}

impl Profiling<'_> {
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

impl Merge for Profiling<'_> {
    type Result = Runs;

    fn notice(&mut self, time: Tsc, notice: Notice) {
        self.builder.reach(time);
        self.builder.notice(notice, self.audience.observer());
    }

    fn begin(&mut self, runs: &mut Runs, bytes: TraceBytes) {
        self.pass_time(runs.time(0));
        self.builder.begin(runs, bytes.traced, bytes.decoded, self.audience.observer());
    }

    fn apply(&mut self, runs: &Runs, index: usize, ring: Ring) {
        self.pass_time(runs.time(index));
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
