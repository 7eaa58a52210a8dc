//! A single call: its facts and its stack, and the ways to come to one.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::timeline::{CallFacts, FunctionName, time_around};
use super::viewer::{Viewer, lock};
use crate::analysis::SingleCall;
use crate::analysis::timeline::{Axis, KeptSlice, Positions, Track};
use crate::code::FunctionId;
use crate::pipeline::Work;
use crate::stacks::{Boundary, Detail, Observer, Slice, TaskId, ThreadInfo};
use crate::units::{InstructionNumber, Nanos, Ticks, Tid, Tsc};
use crate::view::format::{duration, seconds};

/// A stack lists no more of its innermost frames.
const MAX_FRAMES: usize = 1000;

/// Names one slice. Calls are in the order of these.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct CallId {
    /// The position of its timestamp.
    start: f64,
    track: u64,
    first: InstructionNumber,
    depth: usize,
}

/// A call as another analysis or a probe has it. Without a start, it is the innermost that is open at `end`.
#[derive(Serialize, Deserialize)]
pub struct Sought {
    /// The function's name, or its label.
    pub name: String,
    pub tid: Tid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<f64>,
    pub end: f64,
}

impl Sought {
    pub fn of(call: &SingleCall, axis: &Axis) -> Sought {
        let (start, end) = (Some(axis.of_nanos(call.start_ns)), axis.of_nanos(call.end_ns));
        Sought { name: call.function.clone(), tid: call.tid, start, end }
    }
}

/// A step starts at a call, given by the fields of its [`CallId`]. With `start` alone, it starts at that position.
#[derive(Deserialize)]
pub struct Step {
    name: String,
    is_forward: bool,
    start: f64,
    track: Option<u64>,
    first: Option<InstructionNumber>,
    depth: Option<usize>,
}

#[derive(Serialize)]
pub struct Frame {
    id: CallId,
    function: FunctionName,
    call: CallFacts,
}

#[derive(Serialize)]
pub struct CallAnswer {
    /// Where its bar is.
    from: f64,
    to: f64,
    thread: String,
    /// The flags that select it in other commands.
    flags: String,
    /// For how long its thread was off the CPU meanwhile, if that is known and not zero.
    off_cpu: Option<String>,
    /// The call itself, and then its callers.
    stack: Vec<Frame>,
    more_frames: usize,
}

fn id_of(task: TaskId, depth: usize, slice: &KeptSlice, axis: &Axis) -> CallId {
    CallId { start: axis.of(slice.start), track: task.number(), first: slice.first_instruction, depth }
}

/// The observer that finds the call of `functions` which is nearest to `from`, on one side of it.
struct Nearest<'a> {
    functions: &'a [FunctionId],
    from: CallId,
    is_forward: bool,
    axis: Axis,
    found: Option<CallId>,
}

impl Observer for Nearest<'_> {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let is_call = slice.opening == Boundary::Seen && self.functions.binary_search(&slice.function).is_ok();
        let Some(kept) = KeptSlice::new(slice, None).filter(|_| is_call) else { return };
        let id = id_of(TaskId::new(info.thread, info.cpu), slice.depth, &kept, &self.axis);
        let precedes = |a: CallId, b: CallId| if self.is_forward { a < b } else { a > b };
        if precedes(self.from, id) && self.found.is_none_or(|found| precedes(id, found)) {
            self.found = Some(id);
        }
    }
}

impl Viewer {
    /// All slices of `task` around `position`.
    fn track_at(&self, task: TaskId, position: f64, work: &Arc<Work>) -> Result<Track> {
        Ok(self.decode_window(&[task], &time_around(&self.axis()?, position, position), None, work)?.remove(0))
    }

    /// With the track around its start.
    pub fn slice(&self, id: CallId, work: &Arc<Work>) -> Result<(TaskId, KeptSlice, Track)> {
        const NO_SUCH_CALL: &str = "this recording has no such call; click on one in the timeline";
        self.wait_for_overview();
        let task = self.overview().summary.tracks.keys().copied().find(|task| task.number() == id.track);
        let (task, axis) = (task.context(NO_SUCH_CALL)?, self.axis()?);
        let track = self.track_at(task, id.start, work)?;
        let row = track.rows.get(id.depth).context(NO_SUCH_CALL)?;
        let slice = *row.iter().rfind(|slice| id_of(task, id.depth, slice, &axis) == id).context(NO_SUCH_CALL)?;
        Ok((task, slice, track))
    }

    pub fn call(&self, id: CallId, work: &Arc<Work>) -> Result<CallAnswer> {
        let ((task, slice, track), axis) = (self.slice(id, work)?, self.axis()?);
        let at_start = Positions::by_instruction(axis, &track);
        let to = match slice.start == slice.end {
            true => at_start.end(&slice),
            false => Positions::by_instruction(axis, &self.track_at(task, axis.of(slice.end), work)?).end(&slice),
        };
        let frame = |depth: usize| {
            let found =
                if depth == id.depth { &slice } else { track.rows[depth].iter().find(|it| it.contains(&slice))? };
            let id = id_of(task, depth, found, &axis);
            Some(Frame { id, function: self.name_of(found.function), call: CallFacts::new(found, &axis) })
        };
        let [start, end] = [slice.start, slice.end].map(|time| axis.clock.nanos(time).unwrap_or_default());
        let off_cpu = self.index().starts.time_off_cpu(task, &(slice.start..slice.end));
        let stack = Vec::from_iter((0..=id.depth).rev().take(MAX_FRAMES).map_while(frame));
        Ok(CallAnswer {
            from: at_start.start(&slice),
            to,
            thread: track.name.clone(),
            flags: format!("--tid {} --time {},{}", track.thread.tid.own(), seconds(start), seconds(end + Nanos(1))),
            off_cpu: (off_cpu != Ticks(0)).then(|| duration(axis.clock.span(off_cpu))),
            more_frames: id.depth + 1 - stack.len(),
            stack,
        })
    }

    /// The functions with this name that have run, sorted by id.
    pub fn functions_called(&self, name: &str) -> Vec<FunctionId> {
        let all = &self.index().starts.functions;
        let catalog = &mut self.overview().catalog;
        let has_name = |id: &FunctionId| {
            let function = catalog.function(*id);
            name.starts_with(&*function.name.text) && (*function.name.text == *name || function.label() == name)
        };
        let mut found = Vec::from_iter(all.iter().copied().filter(has_name));
        found.sort_unstable();
        found
    }

    pub fn find_call(&self, Sought { name, tid, start, end }: Sought, work: &Arc<Work>) -> Result<CallId> {
        let (functions, axis) = (self.functions_called(&name), self.axis()?);
        let tasks =
            Vec::from_iter(self.overview().summary.tracks.iter().map(|(&id, track)| (id, track.thread.tid.own())));
        let own = Vec::from_iter(tasks.iter().filter(|&&(_, own)| own == tid).map(|&(id, _)| id));
        // A probe's times differ a little from the trace's, so the middle is tried first. A coroutine may be suspended
        // there, and may have begun in another thread.
        let (middle, all) =
            (start.map_or(end, |start| start.midpoint(end)), Vec::from_iter(tasks.iter().map(|&(id, _)| id)));
        for (tasks, position) in [(&own, middle), (&own, start.unwrap_or(end)), (&all, start.unwrap_or(end))] {
            let tracks = self.decode_window(tasks, &time_around(&axis, position, position), None, work)?;
            let mut candidates = Vec::new();
            for (&task, track) in tasks.iter().zip(&tracks) {
                for (depth, row) in track.rows.iter().enumerate() {
                    let named = row.iter().filter(|slice| functions.binary_search(&slice.function).is_ok());
                    candidates.extend(named.map(|slice| (id_of(task, depth, slice, &axis), axis.of(slice.end))));
                }
            }
            // The distance in time. Without a start, a tie goes to the call that began last.
            let error = |&(id, its_end): &(CallId, f64)| match start {
                Some(start) => (((id.start - start).abs() + (its_end - end).abs()) as u64, Reverse(None)),
                None => ((id.start - end).max(end - its_end).max(0.0) as u64, Reverse(Some(id.first))),
            };
            if let Some((id, _)) = candidates.into_iter().min_by_key(error) {
                return Ok(id);
            }
        }
        anyhow::bail!("the timeline has no call of {name} at that time; it may be in a gap, hidden, or not selected")
    }

    /// Decodes only the pieces in which the function may be called, the nearest first.
    pub fn step(
        &self,
        Step { name, is_forward, start, track, first, depth }: Step,
        work: &Arc<Work>,
    ) -> Result<CallId> {
        let (functions, axis) = (self.functions_called(&name), self.axis()?);
        let from =
            CallId { start, track: track.unwrap_or(0), first: first.unwrap_or_default(), depth: depth.unwrap_or(0) };
        let pieces =
            self.index().pieces().filter(|piece| functions.iter().any(|&function| piece.starts.may_call(function)));
        let nanos =
            |time: Tsc| if time == Tsc::EARLIEST { Nanos(0) } else { axis.clock.nanos(time).unwrap_or(Nanos::NEVER) };
        let mut times = Vec::from_iter(pieces.map(|piece| nanos(piece.time.start)..nanos(piece.time.end) + Nanos(1)));
        let now = axis.nanos_at(start);
        let mut left = if is_forward { now..Nanos::NEVER } else { Nanos(0)..now + Nanos(1) };
        times.sort_by_key(|time| if is_forward { time.start } else { Nanos::NEVER - time.end });

        let mut nearest = Nearest { functions: &functions, from, is_forward, axis, found: None };
        for time in times {
            let time = time.start.max(left.start)..time.end.min(left.end);
            if !time.is_empty() && nearest.found.is_none() && !work.is_abandoned() {
                let _alone = lock(&self.window_decode);
                self.during(time.clone(), work)?.decode(self.jobs(), Detail::drawn(None).observed_only(), &mut nearest);
                left = if is_forward { time.end..left.end } else { left.start..time.start };
            }
        }
        nearest
            .found
            .with_context(|| format!("there is no {} call of {name}", if is_forward { "later" } else { "earlier" }))
    }
}
