//! Has the workers tally runs, and merges those into a profile that is reported interval by interval.

use std::sync::RwLock;
use std::time::{Duration, Instant};

use super::merge::{Merge, PieceResult, TraceBytes};
use super::sequence::Grain;
use super::workers::{PieceSink, Workers};
use crate::flow::{Decoder, Executions, Piece, ThreadSpan};
use crate::profile::Profile;
use crate::stacks::{Detail, Notice, Observer, Runs, Selection, Tally};
use crate::stream::{Gap, Record, Ring, Setup};
use crate::units::{Nanos, Tsc};

/// When to report an interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cadence {
    Never,
    /// By the clock on the wall, with whatever has been decoded by then.
    Wall(Duration),
    /// By the times in the trace. Intervals in which nothing ran are left out.
    Recorded(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    pub workers: Workers,
    pub cadence: Cadence,
    pub selection: &'a Selection,
    /// It may change on the way.
    pub detail: &'a RwLock<Detail>,
    /// Whether the profile gets the count of each instruction too, at the end.
    pub counts_instructions: bool,
}

/// Decodes `records`, and gives `observer` intervals as the cadence says. Returns what came after the last interval.
pub fn profile(
    setup: &Setup,
    records: impl Iterator<Item = Record> + Send,
    options: Options<'_>,
    observer: &mut dyn Observer,
) -> Profile {
    let Options { workers, cadence, selection, detail, counts_instructions } = options;
    let new_tally = || Tally::new(setup.clock(), selection.window(setup), Detail::default());
    let needs_stacks = selection.needs_stacks(setup);
    let new_sink = || Tallying { tally: new_tally(), detail, needs_stacks, counts_instructions };
    let wall_deadline = if let Cadence::Wall(interval) = cadence { Instant::now().checked_add(interval) } else { None };
    let mut profile = Profile::new(setup.clone(), selection.clone());
    if counts_instructions {
        profile.keep_code();
    }
    let mut profiling = Profiling { profile, observer, cadence, wall_deadline, recorded_deadline: None };
    let grain = if current(detail).has_all_calls() { Grain::FINE } else { Grain::COARSE };
    for executions in workers.run(setup, records, selection, grain, new_sink, &mut profiling) {
        profiling.profile.add_executions(executions);
    }
    profiling.profile.finish(profiling.observer);
    profiling.profile
}

fn current(detail: &RwLock<Detail>) -> Detail {
    detail.read().expect("nothing panics while it holds the lock").clone()
}

struct Tallying<'a> {
    tally: Tally,
    detail: &'a RwLock<Detail>,
    needs_stacks: bool,
    counts_instructions: bool,
}

impl PieceSink for Tallying<'_> {
    type Result = Runs;
    type Rest = Executions;

    fn decode(&mut self, piece: Piece, decoder: &mut Decoder) -> Runs {
        let detail = current(self.detail);
        self.tally.detail = if self.needs_stacks { detail.with_stacks() } else { detail };
        decoder.watch(self.tally.detail.watched(), self.tally.detail.has_lines());
        if self.counts_instructions {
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
    profile: Profile,
    observer: &'a mut dyn Observer,
    cadence: Cadence,
    wall_deadline: Option<Instant>,
    /// `None` until something has run.
    recorded_deadline: Option<Nanos>,
}

impl Profiling<'_> {
    /// What is applied next happened at `time`, which may lie past the end of a recorded interval.
    fn pass_time(&mut self, time: Option<Tsc>) {
        let Cadence::Recorded(interval) = self.cadence else { return };
        let Some(now) = self.profile.setup.nanos(time.filter(|&time| time != Tsc::EARLIEST)) else { return };
        if self.recorded_deadline.is_some_and(|deadline| now < deadline) {
            return;
        }
        if let Some(end) = self.recorded_deadline.replace(now + interval.into()) {
            self.profile.end_interval(Some(end), self.observer);
        }
    }
}

impl Merge for Profiling<'_> {
    type Result = Runs;

    fn notice(&mut self, time: Tsc, notice: Notice) {
        self.profile.reach(time);
        self.profile.notice(notice, self.observer);
    }

    fn begin(&mut self, runs: &mut Runs, bytes: TraceBytes) {
        self.pass_time(runs.time(0));
        self.profile.begin(runs, bytes.traced, bytes.decoded, self.observer);
    }

    fn apply(&mut self, runs: &Runs, index: usize, ring: Ring) {
        self.pass_time(runs.time(index));
        self.profile.apply(runs, index, ring.cpu(), self.observer);
    }

    fn tick(&mut self) -> Option<Instant> {
        let Cadence::Wall(interval) = self.cadence else { return None };
        let deadline = self.wall_deadline.as_mut()?;
        if Instant::now() >= *deadline {
            self.profile.end_interval(None, self.observer);
            // Reporting must leave time for merging, however short the interval.
            *deadline = (*deadline + interval).max(Instant::now() + interval / 2);
        }
        Some(*deadline)
    }

    fn wants_more(&self) -> bool {
        self.observer.wants_more()
    }
}
