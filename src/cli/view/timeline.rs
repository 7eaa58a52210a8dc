//! The bars of a window of time: from the summary, or by decoding the window where the summary is too coarse.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::overview::{Overview, Stage};
use super::viewer::{Viewer, lock};
use crate::analysis::timeline::{Axis, Bar, KeptSlice, Picture, Positions, Summary, Track, Viewport};
use crate::code::{FunctionId, Space};
use crate::pipeline::Work;
use crate::stacks::{Boundary, Grid, Peer, Reason, TaskId, Wait, Waker};
use crate::stream::Gap;
use crate::units::{InstructionNumber, Nanos, Thread, Ticks, Tid, Tsc};
use crate::view::format::duration;
use crate::view::table::gap_line;

/// A bar is at least so many pixels wide.
const LEAST_PIXELS: f64 = 2.0;
/// A window with no more calls gets each of them decoded. Where the summary would do, it must also have little trace.
const MAX_SINGLE_CALLS: u64 = 60_000;
const LITTLE_TRACE: u64 = 3 << 20;
/// A window with more trace is sampled from the summary, if decoding it would only halve the width of the shortest bars.
const MUCH_TRACE: u64 = 12 << 20;

/// Where the slices of a window come from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fineness {
    /// The summary has all that cross this grid.
    Sampled(Grid),
    Decoded(Grid),
    EveryCall,
}

#[derive(Deserialize)]
pub struct Window {
    from: f64,
    to: f64,
    pixels: u32,
    /// `ID:FIRST:END` for each track that is in sight, with the rows that are. Commas part them.
    tracks: String,
}

#[derive(Default, Serialize)]
pub struct Timeline {
    /// Whether calls that share a timestamp are spread by their instructions.
    is_by_instruction: bool,
    /// The width of a column of `density`.
    column: f64,
    /// For every track, how many rows it has in this window.
    depths: BTreeMap<u64, usize>,
    tracks: BTreeMap<u64, DrawnTrack>,
    functions: BTreeMap<u32, FunctionName>,
    gaps: Vec<DrawnGap>,
}

#[derive(Serialize)]
struct DrawnTrack {
    first_row: usize,
    rows: Vec<Vec<DrawnBar>>,
    density: Vec<(f64, u64)>,
    waits: Vec<DrawnWait>,
}

#[derive(Serialize)]
struct DrawnBar {
    from: f64,
    to: f64,
    function: Option<u32>,
    /// `None` for calls that are too short to draw.
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<CallFacts>,
}

#[derive(Serialize)]
pub struct CallFacts {
    /// The position of its timestamp. With its track, its depth and its first instruction, that names the call.
    start: f64,
    first: InstructionNumber,
    duration_ns: Nanos,
    instructions: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    opening: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    closing: Option<&'static str>,
    /// What lies between it and the frame beneath.
    #[serde(skip_serializing_if = "Option::is_none")]
    marker: Option<&'static str>,
}

#[derive(Serialize)]
pub struct FunctionName {
    label: String,
    pub name: Arc<str>,
    object: String,
    space: Space,
}

#[derive(Serialize)]
struct DrawnWait {
    from: f64,
    to: f64,
    text: String,
    /// When it could run again, and the track of the thread that woke it.
    woken: Option<f64>,
    waker: Option<u64>,
}

#[derive(Serialize)]
struct DrawnGap {
    from: f64,
    to: f64,
    cause: &'static str,
    text: String,
    remedy: String,
    track: Option<u64>,
}

impl CallFacts {
    pub fn new(slice: &KeptSlice, axis: &Axis) -> CallFacts {
        let in_words = |boundary, switch, unseen| match boundary {
            Boundary::Seen => None,
            Boundary::Switch => Some(switch),
            Boundary::Unseen => Some(unseen),
        };
        CallFacts {
            start: axis.of(slice.start),
            first: slice.first_instruction,
            duration_ns: axis.clock.span(slice.end - slice.start),
            instructions: slice.end_instruction.since(slice.first_instruction),
            opening: in_words(slice.opening, "resumed", "its start was not seen"),
            closing: in_words(slice.closing, "switched out", "its end was not seen"),
            marker: slice.marker.map(|marker| marker.name()),
        }
    }
}

impl DrawnWait {
    fn new(wait: &Wait, axis: &Axis) -> DrawnWait {
        let named = |Peer { tid, name, .. }: &Peer| format!("{} {}", name.as_deref().unwrap_or("thread"), tid.own());
        let (how, waker) = match &wait.reason {
            Reason::Unknown => ("the recording does not say why".into(), None),
            Reason::Preempted(None) => ("preempted".into(), None),
            Reason::Preempted(Some(peer)) => (format!("preempted by {}", named(peer)), None),
            Reason::Blocked(None) => ("blocked".into(), None),
            Reason::Blocked(Some(Waker::Interrupt)) => ("blocked, and woken by an interrupt".into(), None),
            Reason::Blocked(Some(Waker::Thread(peer))) => {
                (format!("blocked, and woken by {}", named(peer)), Some(track_of(peer.tid)))
            }
        };
        DrawnWait {
            from: axis.of(wait.since),
            to: axis.of(wait.time().end),
            text: format!("Off the CPU for {}: {how}", duration(axis.clock.span(wait.span))),
            woken: wait.woken.map(|time| axis.of(time)),
            waker,
        }
    }
}

impl DrawnGap {
    fn new(gap: Gap, axis: &Axis) -> DrawnGap {
        let [from, to] = [gap.start_ns, gap.end_ns].map(|time| axis.of_nanos(time.unwrap_or(axis.origin)));
        DrawnGap {
            from,
            to,
            cause: gap.cause.name(),
            text: gap_line(&gap),
            track: gap.tid.map(track_of),
            remedy: gap.remedy,
        }
    }
}

fn track_of(tid: Tid) -> u64 {
    TaskId::new(Thread { tid, ..Thread::default() }, None).number()
}

fn parse_rows(text: &str) -> Option<BTreeMap<u64, (usize, usize)>> {
    let of_track = |text: &str| {
        let (track, rows) = text.split_once(':')?;
        let (first, end) = rows.split_once(':')?;
        Some((track.parse().ok()?, (first.parse().ok()?, end.parse().ok()?)))
    };
    text.split_terminator(',').map(of_track).collect()
}

/// The positions from `from` to `to`, and the timestamps whose calls may be spread as far as those.
pub fn time_around(axis: &Axis, from: f64, to: f64) -> RangeInclusive<Tsc> {
    let margin = axis.step.0 as f64 + 1.0;
    axis.tsc_at(from - margin)..=axis.tsc_at(to + margin)
}

fn whole_cells(time: &RangeInclusive<Tsc>, grid: Grid) -> RangeInclusive<Tsc> {
    grid.line_before(*time.start())..=grid.line_after(*time.end()).just_before()
}

impl Viewer {
    /// Each of `tasks` during `time`, with the slices that cross `grid`, or with all. The summary must be complete.
    pub fn decode_window(
        &self,
        tasks: &[TaskId],
        time: &RangeInclusive<Tsc>,
        grid: Option<Grid>,
        work: &Arc<Work>,
    ) -> Result<Vec<Track>> {
        let (axis, overview) = (self.axis()?, self.overview());
        let coarse = overview.summary.grid.expect("the overview has a grid");
        let time = whole_cells(time, coarse);
        let mut tracks = Vec::from_iter(tasks.iter().map(|id| overview.summary.tracks[id].excerpt(&time, None)));
        drop(overview);
        if tracks.is_empty() {
            return Ok(tracks);
        }

        // A nanosecond has several ticks of the counter, so this reaches a little further than the cells.
        let [start, end] = [time.start(), time.end()].map(|&time| axis.clock.nanos(time).unwrap_or(Nanos::NEVER));
        let part = self.during(start..end + Nanos(1), work)?;
        let part = part.of_threads(&Vec::from_iter(tracks.iter().map(|track| track.thread.tid.own())));
        let mut finer = Summary::new(grid);
        let alone = lock(&self.window_decode);
        part.decode(self.jobs(), self.detail_for(grid).observed_only(), &mut finer);
        drop(alone);
        ensure!(!work.is_abandoned(), "abandoned");
        finer.finish();
        for (id, track) in tasks.iter().zip(&mut tracks) {
            track.refine(finer.tracks.get(id).map(|finer| finer.excerpt(&time, None)).unwrap_or_default(), coarse);
        }
        Ok(tracks)
    }

    pub fn name_of(&self, id: FunctionId) -> FunctionName {
        let function = Arc::clone(self.overview().catalog.function(id));
        let (name, object) = (Arc::clone(&function.name.text), function.object.clone());
        FunctionName { label: self.label(&function), name, object, space: function.space }
    }

    fn trace_bytes(&self, time: &RangeInclusive<Tsc>) -> u64 {
        let pieces = self.recording.index_if_made().into_iter().flat_map(|index| index.pieces());
        let during = pieces.filter(|piece| piece.time.start <= *time.end() && *time.start() <= piece.time.end);
        during.map(|piece| piece.trace_bytes).sum()
    }

    /// `grid` is as fine as the pixels.
    fn fineness(&self, overview: &Overview, tasks: &[TaskId], time: &RangeInclusive<Tsc>, grid: Grid) -> Fineness {
        let (summary, coarse) = (&overview.summary, overview.summary.grid.expect("the overview has a grid"));
        if overview.stage < Stage::Summing {
            return Fineness::Sampled(grid.max(coarse));
        }
        let calls: u64 = tasks.iter().map(|id| summary.tracks[id].count_calls(&whole_cells(time, coarse))).sum();
        // However many calls a cell has, there must be a way to each.
        let is_within_two_cells = coarse.cell(*time.end()) - coarse.cell(*time.start()) < 2;
        let is_few = calls <= MAX_SINGLE_CALLS && (grid < coarse || self.trace_bytes(time) <= LITTLE_TRACE);
        match (is_few || is_within_two_cells, grid < coarse) {
            (true, _) => Fineness::EveryCall,
            (false, true) if grid.coarser() == coarse && self.trace_bytes(time) > MUCH_TRACE => {
                Fineness::Sampled(coarse)
            }
            (false, true) => Fineness::Decoded(grid),
            (false, false) => Fineness::Sampled(grid),
        }
    }

    pub fn timeline(&self, Window { from, to, pixels, tracks }: Window, work: &Arc<Work>) -> Result<Timeline> {
        ensure!((to - from).is_finite() && from < to && pixels != 0, "the window must have a length and a width");
        let (axis, wanted) = (self.axis()?, parse_rows(&tracks).context("the list of tracks is damaged")?);
        let (time, least) = (time_around(&axis, from, to), LEAST_PIXELS * (to - from) / f64::from(pixels));

        let overview = self.overview();
        let all = &overview.summary.tracks;
        let tasks = Vec::from_iter(all.keys().copied().filter(|id| wanted.contains_key(&id.number())));
        let fineness =
            self.fineness(&overview, &tasks, &time, Grid::of(Ticks((least / axis.nanos_for_each_tick()) as u64)));
        let depths = all.iter().map(|(id, track)| (id.number(), track.depth(&time))).collect();
        let gaps = overview.gaps.during(&(axis.nanos_at(from)..=axis.nanos_at(to)), Nanos(least as u64));
        drop(overview);

        let sample = |id: &TaskId, grid| {
            Some(self.overview().summary.tracks.get(id)?.excerpt(&whole_cells(&time, grid), Some(grid)))
        };
        let (tracks, viewport) = match fineness {
            Fineness::Sampled(grid) => (
                tasks.iter().map(|id| sample(id, grid).unwrap_or_default()).collect(),
                Viewport::on_grid(from, to, grid, &axis),
            ),
            Fineness::Decoded(grid) => {
                (self.decode_window(&tasks, &time, Some(grid), work)?, Viewport::on_grid(from, to, grid, &axis))
            }
            Fineness::EveryCall => {
                (self.decode_window(&tasks, &time, None, work)?, Viewport { from, to, least, phase: 0.0 })
            }
        };
        let mut timeline = Timeline {
            is_by_instruction: fineness == Fineness::EveryCall,
            column: viewport.least,
            depths,
            gaps: gaps.into_iter().map(|gap| DrawnGap::new(gap, &axis)).collect(),
            ..Timeline::default()
        };
        for (id, track) in tasks.iter().zip(tracks) {
            let positions = if timeline.is_by_instruction {
                Positions::by_instruction(axis, &track)
            } else {
                Positions::by_time(axis)
            };
            let (picture, rows) = (Picture::new(&track, &positions, viewport), wanted[&id.number()]);
            timeline.depths.insert(id.number(), picture.rows.len());
            let drawn = self.draw_track(picture, rows, &track.waits, &axis, &mut timeline.functions);
            timeline.tracks.insert(id.number(), drawn);
        }
        Ok(timeline)
    }

    fn draw_track(
        &self,
        Picture { rows, density }: Picture,
        (first_row, end_row): (usize, usize),
        waits: &[Wait],
        axis: &Axis,
        functions: &mut BTreeMap<u32, FunctionName>,
    ) -> DrawnTrack {
        let mut draw = |Bar { from, to, slice, function }| {
            if let Some(id) = function {
                functions.entry(id.0).or_insert_with(|| self.name_of(id));
            }
            DrawnBar {
                from,
                to,
                function: function.map(|id| id.0),
                call: slice.map(|slice| CallFacts::new(&slice, axis)),
            }
        };
        let rows = rows.into_iter().take(end_row).skip(first_row).map(|row| row.into_iter().map(&mut draw).collect());
        DrawnTrack {
            first_row,
            rows: rows.collect(),
            density,
            waits: waits.iter().map(|wait| DrawnWait::new(wait, axis)).collect(),
        }
    }
}
