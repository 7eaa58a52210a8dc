//! The slices, waits and numbers of calls that are kept of one thread.

use std::ops::RangeInclusive;

use crate::code::FunctionId;
use crate::stacks::{Boundary, Grid, Marker, Slice, Wait};
use crate::units::{InstructionNumber, Thread, Tsc};

/// A [`Slice`] in less memory, and with times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeptSlice {
    pub function: FunctionId,
    pub marker: Option<Marker>,
    pub opening: Boundary,
    pub closing: Boundary,
    pub start: Tsc,
    pub end: Tsc,
    pub first_instruction: InstructionNumber,
    pub end_instruction: InstructionNumber,
}

impl KeptSlice {
    /// `None` if it ends before the trace's first timestamp. One that only starts before that is cut at `earliest`.
    pub fn new(slice: &Slice, earliest: Option<Tsc>) -> Option<KeptSlice> {
        let &Slice { function, marker, closing, first_instruction, end_instruction, .. } = slice;
        let end = slice.end?;
        let start = slice.start.or(earliest).map_or(end, |start| start.min(end));
        let opening = if slice.start.is_some() { slice.opening } else { Boundary::Unseen };
        Some(KeptSlice { function, marker, opening, closing, start, end, first_instruction, end_instruction })
    }

    pub fn is_whole(&self) -> bool {
        self.opening == Boundary::Seen && self.closing == Boundary::Seen
    }

    /// Whether `other` ran within it.
    pub fn contains(&self, other: &KeptSlice) -> bool {
        let by_time = self.start <= other.start && other.end <= self.end;
        by_time && self.first_instruction <= other.first_instruction && other.end_instruction <= self.end_instruction
    }

    /// Whether `part` of the same depth is this very slice, as far as a shorter time shows it.
    ///
    /// Slices of one depth never overlap, so any time in common settles it. A part that has no length may also be a
    /// neighbour in the same tick, which its instructions tell apart; or if it has none, its having been seen whole.
    fn is_shown_by(&self, part: &KeptSlice) -> bool {
        let by_time = self.start <= part.start && part.end <= self.end;
        let is_neighbour = part.is_whole() && part.first_instruction == part.end_instruction && part != self;
        self.function == part.function && by_time && (part.start < part.end || self.contains(part) && !is_neighbour)
    }
}

trait Timed {
    fn ends(&self) -> (Tsc, Tsc);

    fn crosses(&self, grid: Grid) -> bool {
        let (start, end) = self.ends();
        grid.is_crossed(start, end)
    }
}

impl Timed for KeptSlice {
    fn ends(&self) -> (Tsc, Tsc) {
        (self.start, self.end)
    }
}

impl Timed for Wait {
    fn ends(&self) -> (Tsc, Tsc) {
        (self.since, self.time().end)
    }
}

/// Those of `items` that overlap `time`, and cross a line of `grid` if there is one. They must follow one another.
fn sample<T: Timed + Clone>(items: &[T], time: &RangeInclusive<Tsc>, grid: Option<Grid>) -> Vec<T> {
    let mut rest = &items[items.partition_point(|item| item.ends().1 < *time.start())..];
    let mut found = Vec::new();
    while let [item, later @ ..] = rest
        && item.ends().0 <= *time.end()
    {
        rest = later;
        match grid.filter(|&grid| !item.crosses(grid)) {
            None => found.push(item.clone()),
            Some(grid) => {
                let line = grid.line_after(item.ends().0);
                rest = &later[later.partition_point(|item| item.ends().1 < line)..];
            }
        }
    }
    found
}

/// Each of its lists is in order of time.
#[derive(Clone, Debug, Default)]
pub struct Track {
    pub thread: Thread,
    /// Its latest.
    pub name: String,
    /// By depth.
    pub rows: Vec<Vec<KeptSlice>>,
    pub waits: Vec<Wait>,
    /// For each cell in which calls begin: a time in it, and how many there are. That includes those in `rows`.
    pub calls: Vec<(Tsc, u64)>,
    pub all_calls: u64,
    /// The slices that have yet to end, each with its depth.
    pub(super) open: Vec<(usize, KeptSlice)>,
    /// The latest time that has been seen of it.
    pub(super) reached: Option<Tsc>,
    /// What an earlier pass has found in place of `calls`. It stands in for what this pass has yet to reach.
    earlier_calls: Vec<(Tsc, u64)>,
}

impl Track {
    pub(super) fn size(&self) -> usize {
        self.rows.iter().map(Vec::len).sum::<usize>() + self.waits.len() + self.calls.len()
    }

    pub(super) fn add_slice(&mut self, depth: usize, slice: KeptSlice) {
        self.rows.resize_with(self.rows.len().max(depth + 1), Vec::new);
        self.rows[depth].push(slice);
    }

    /// Returns whether that has taken another entry.
    pub(super) fn add_calls(&mut self, time: Tsc, calls: u64, grid: Option<Grid>) -> bool {
        self.all_calls += calls;
        let is_with = |last: Tsc| time <= last || grid.is_some_and(|grid| !grid.is_crossed(last, time));
        let last = self.calls.last_mut().filter(|(last, _)| is_with(*last));
        let is_new = last.map(|(_, count)| *count += calls).is_none();
        self.calls.extend(is_new.then_some((time, calls)));
        is_new
    }

    pub(super) fn coarsen(&mut self, grid: Grid) {
        for row in &mut self.rows {
            row.retain(|slice| slice.crosses(grid));
            row.shrink_to_fit();
        }
        self.waits.retain(|wait| wait.crosses(grid));
        self.calls.dedup_by(|(time, more), (first, count)| {
            let is_same_cell = !grid.is_crossed(*first, *time);
            *count += if is_same_cell { *more } else { 0 };
            is_same_cell
        });
    }

    pub(super) fn begin_again(&mut self) {
        let Track { thread, name, calls, .. } = std::mem::take(self);
        *self = Track { thread, name, earlier_calls: calls, ..Track::default() };
    }

    pub(super) fn finish(&mut self) {
        (self.open, self.earlier_calls) = Default::default();
    }

    fn calls_during(&self, time: &RangeInclusive<Tsc>) -> impl Iterator<Item = (Tsc, u64)> {
        let during = |calls: &[(Tsc, u64)]| {
            calls.partition_point(|(at, _)| at < time.start())..calls.partition_point(|(at, _)| at <= time.end())
        };
        let ahead = self.earlier_calls[during(&self.earlier_calls)].iter().filter(|(at, _)| Some(*at) > self.reached);
        self.calls[during(&self.calls)].iter().chain(ahead).copied()
    }

    pub fn count_calls(&self, time: &RangeInclusive<Tsc>) -> u64 {
        self.calls_during(time).map(|(_, calls)| calls).sum()
    }

    /// How many rows have anything during `time`.
    pub fn depth(&self, time: &RangeInclusive<Tsc>) -> usize {
        let has_any = |row: &Vec<KeptSlice>| {
            row.get(row.partition_point(|slice| slice.end < *time.start()))
                .is_some_and(|slice| slice.start <= *time.end())
        };
        self.rows.iter().rposition(has_any).map_or(0, |last| last + 1)
    }

    /// The part that overlaps `time`, with only what crosses `grid` if there is one.
    pub fn excerpt(&self, time: &RangeInclusive<Tsc>, grid: Option<Grid>) -> Track {
        let mut part = Track {
            thread: self.thread,
            name: self.name.clone(),
            rows: self.rows[..self.depth(time)].iter().map(|row| sample(row, time, grid)).collect(),
            waits: sample(&self.waits, time, grid),
            calls: self.calls_during(time).collect(),
            ..Track::default()
        };
        for &(depth, slice) in self.open.iter().filter(|(_, slice)| slice.start <= *time.end()) {
            part.add_slice(depth, KeptSlice { end: self.reached.unwrap_or(slice.end), ..slice });
        }
        part
    }

    /// Adds what lies between the lines of its `grid`. `finer` must be of the same whole cells.
    pub fn refine(&mut self, finer: Track, grid: Grid) {
        self.rows.resize_with(self.rows.len().max(finer.rows.len()), Vec::new);
        for (row, mut new) in self.rows.iter_mut().zip(finer.rows) {
            new.retain(|slice| {
                let later = &row[row.partition_point(|kept| kept.end < slice.start)..];
                // One slice can end in the very tick in which the next begins.
                !slice.crosses(grid) && !later.iter().take(2).any(|kept| kept.is_shown_by(slice))
            });
            row.extend(new);
            row.sort_by_key(|slice| (slice.start, slice.first_instruction, slice.end_instruction));
        }
        self.waits.extend(finer.waits.into_iter().filter(|wait| !wait.crosses(grid)));
        self.waits.sort_by_key(|wait| wait.since);
        self.calls = finer.calls;
    }
}
