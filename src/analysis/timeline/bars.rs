//! Turns the slices of a track into no more bars than a screen can show.

use std::collections::BTreeMap;

use super::positions::{Axis, Positions};
use super::track::{KeptSlice, Track};
use crate::code::FunctionId;
use crate::stacks::{Boundary, Grid};
use crate::units::Tsc;

/// The positions that a screen shows.
#[derive(Clone, Copy, Debug)]
pub struct Viewport {
    pub from: f64,
    pub to: f64,
    /// What is shorter than this cannot be drawn by itself. It is also the width of a column of `density`.
    pub least: f64,
    /// The position at which some column begins.
    pub phase: f64,
}

impl Viewport {
    /// One whose columns are the cells of `grid`.
    pub fn on_grid(from: f64, to: f64, grid: Grid, axis: &Axis) -> Viewport {
        // Positions are rounded down to nanoseconds, which must not put a time on a line into the column before.
        let phase = axis.of(grid.line_before(axis.tsc_at(from.max(0.0)))) - 1.0;
        Viewport { from, to, least: grid.step().0 as f64 * axis.nanos_for_each_tick(), phase }
    }

    fn column(&self, position: f64) -> i64 {
        ((position - self.phase) / self.least).floor() as i64
    }

    fn start_of(&self, column: i64) -> f64 {
        self.phase + column as f64 * self.least
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bar {
    pub from: f64,
    pub to: f64,
    /// `None` if it stands for any number of calls that are too short to draw.
    pub slice: Option<KeptSlice>,
    /// That of the slice, or else that of one of those calls if any is known.
    pub function: Option<FunctionId>,
}

#[derive(Debug, Default)]
pub struct Picture {
    /// By depth, each in order.
    pub rows: Vec<Vec<Bar>>,
    /// Each column in which calls begin: where it starts, and how many there are.
    pub density: Vec<(f64, u64)>,
}

fn add_short(row: &mut Vec<Bar>, (from, to): (f64, f64), function: Option<FunctionId>, least: f64) {
    match row.last_mut().filter(|last| last.slice.is_none()) {
        Some(last) if last.function == function && from <= last.to + least / 2.0 => last.to = to.max(from + least),
        Some(last) if from + least / 2.0 < last.to => last.to = last.to.max(to),
        _ => row.push(Bar { from, to: to.max(from + least), slice: None, function }),
    }
}

impl Picture {
    /// Each call that `track` counts is in some bar, whether or not it has a slice for it.
    pub fn new(track: &Track, positions: &Positions, viewport: Viewport) -> Picture {
        // For each column, how many calls begin there without a slice, and how many with one.
        let mut columns = BTreeMap::<i64, (u64, u64)>::new();
        let mut with_slices = BTreeMap::<Tsc, u64>::new();
        let mut rows = vec![Vec::new(); track.rows.len()];
        for (row, slices) in rows.iter_mut().zip(&track.rows) {
            for slice in slices {
                let (from, to) = (positions.start(slice), positions.end(slice));
                let counted = track.calls.partition_point(|&(time, _)| time <= slice.start).checked_sub(1);
                if let Some(counted) = counted.filter(|_| slice.opening == Boundary::Seen) {
                    *with_slices.entry(track.calls[counted].0).or_default() += 1;
                    columns.entry(viewport.column(from)).or_default().1 += 1;
                }
                if to < viewport.from || from > viewport.to {
                    continue;
                }
                match to - from < viewport.least {
                    true => add_short(row, (from, to), Some(slice.function), viewport.least),
                    false => row.push(Bar { from, to, slice: Some(*slice), function: Some(slice.function) }),
                }
            }
        }
        for &(time, calls) in &track.calls {
            let without_slices = calls.saturating_sub(with_slices.get(&time).copied().unwrap_or(0));
            columns.entry(viewport.column(positions.axis.of(time))).or_default().0 += without_slices;
        }
        let shown = viewport.column(viewport.from)..=viewport.column(viewport.to);
        columns.retain(|column, (without, with)| shown.contains(column) && *without + *with != 0);
        let density = columns.iter().map(|(&column, (without, with))| (viewport.start_of(column), without + with));
        let mut picture = Picture { rows, density: density.collect() };
        picture
            .add_unnamed(columns.iter().filter(|(_, (without, _))| *without != 0).map(|(&column, _)| column), viewport);
        picture.rows.truncate(picture.rows.iter().rposition(|row| !row.is_empty()).map_or(0, |last| last + 1));
        picture
    }

    /// Gives each of `columns` a bar of short calls above its stack, unless it ends in one already.
    fn add_unnamed(&mut self, columns: impl Iterator<Item = i64>, viewport: Viewport) {
        let mut unnamed = vec![Vec::new(); self.rows.len() + 1];
        for from in columns.map(|column| viewport.start_of(column)) {
            let middle = from + viewport.least / 2.0;
            let at_middle = |row: &Vec<Bar>| {
                row.get(row.partition_point(|bar| bar.to < middle)).filter(|bar| bar.from <= middle).copied()
            };
            let stack: Vec<Bar> = self.rows.iter().map_while(at_middle).collect();
            if stack.last().is_none_or(|top| top.slice.is_some()) {
                add_short(&mut unnamed[stack.len()], (from, from), None, viewport.least);
            }
        }
        self.rows.push(Vec::new());
        for (row, more) in self.rows.iter_mut().zip(unnamed).filter(|(_, more)| !more.is_empty()) {
            row.extend(more);
            row.sort_by(|a, b| a.from.total_cmp(&b.from));
        }
    }
}
