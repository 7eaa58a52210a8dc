//! The observer that keeps what crosses a grid, and makes the grid coarser to stay small.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::track::{KeptSlice, Track};
use crate::stacks::{Boundary, Grid, Observer, Slice, TaskId, ThreadInfo, Wait};
use crate::units::{Tid, Tsc};

/// It keeps one item for so many calls, within these bounds. An item takes 40 bytes, as a rule.
const CALLS_FOR_EACH_ITEM: u64 = 128;
const MIN_ITEMS: usize = 300_000;
const MAX_ITEMS: usize = 1_000_000;
/// A stack that is deeper than the bounds allow crosses any grid, so the grid stops at this many cells in all.
const MIN_CELLS: u64 = 1024;

#[derive(Debug, Default)]
pub struct Summary {
    /// Without one, it keeps everything.
    pub grid: Option<Grid>,
    pub tracks: FxHashMap<TaskId, Track>,
    /// From the first time that it has heard of to the last.
    pub time: Option<RangeInclusive<Tsc>>,
    items: usize,
    /// How many items were left when the grid could get no coarser.
    lasting_items: usize,
    calls: u64,
}

impl Summary {
    pub fn new(grid: Option<Grid>) -> Summary {
        Summary { grid, ..Summary::default() }
    }

    /// For a second pass over the same time. The tracks stay, and so do their numbers of calls until it comes to them.
    pub fn begin_again(&mut self, grid: Grid) {
        self.tracks.values_mut().for_each(Track::begin_again);
        (self.grid, self.items, self.lasting_items, self.calls) = (Some(grid), 0, 0, 0);
    }

    pub fn finish(&mut self) {
        self.tracks.values_mut().for_each(Track::finish);
    }

    /// Makes the grid coarser if it has too much. Returns the grid if so.
    pub fn make_room(&mut self) -> Option<Grid> {
        let limit = ((self.calls / CALLS_FOR_EACH_ITEM) as usize).clamp(MIN_ITEMS, MAX_ITEMS) + self.lasting_items;
        if self.items <= limit {
            return None;
        }
        let (mut grid, length) = (self.grid?, self.time.as_ref().map(|time| *time.end() - *time.start())?);
        while self.items > limit / 4 * 3 {
            if grid.step().0 > length.0 / MIN_CELLS {
                self.lasting_items = self.items;
                break;
            }
            grid = grid.coarser();
            self.tracks.values_mut().for_each(|track| track.coarsen(grid));
            self.items = self.tracks.values().map(Track::size).sum();
        }
        self.grid = Some(grid);
        self.grid
    }

    fn track(&mut self, time: Tsc, info: &ThreadInfo<'_>) -> &mut Track {
        let (first, last) = self.time.take().map_or((time, time), RangeInclusive::into_inner);
        self.time = Some(first.min(time)..=last.max(time));
        let track = self.tracks.entry(TaskId::new(info.thread, info.cpu)).or_default();
        if track.name != info.name {
            info.name.clone_into(&mut track.name);
        }
        (track.thread, track.reached) = (info.thread, track.reached.max(Some(time)));
        track
    }

    fn keep(&self, slice: &Slice) -> Option<KeptSlice> {
        KeptSlice::new(slice, self.time.as_ref().map(|time| *time.start()))
    }
}

impl Observer for Summary {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let Some(kept) = self.keep(slice) else { return };
        self.track(kept.start, info).open.push((slice.depth, kept));
        if slice.opening == Boundary::Seen {
            self.count_calls(kept.start, 1, info);
        }
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let Some(kept) = self.keep(slice) else { return };
        let is_kept = self.grid.is_none_or(|grid| grid.is_crossed(kept.start, kept.end));
        self.items += usize::from(is_kept);
        if slice.opening != Boundary::Seen {
            // It may have begun before the selected time, and then has not been entered.
            self.track(kept.start, info);
        }
        let track = self.track(kept.end, info);
        track.open.pop_if(|(depth, _)| *depth == slice.depth);
        if is_kept {
            track.add_slice(slice.depth, kept);
        }
    }

    fn count_calls(&mut self, time: Tsc, calls: u64, info: &mut ThreadInfo<'_>) {
        let grid = self.grid;
        self.items += usize::from(self.track(time, info).add_calls(time, calls, grid));
        self.calls += calls;
    }

    fn wait(&mut self, wait: &Wait, info: &mut ThreadInfo<'_>) {
        // An idle task does not wait while others run.
        if self.grid.is_none_or(|grid| grid.is_crossed(wait.since, wait.time().end)) && info.thread.tid.own() != Tid(0)
        {
            self.track(wait.time().end, info).waits.push(wait.clone());
            self.items += 1;
        }
    }
}
