//! What the page asks again and again: how far the work is, and what there is to show.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::call::Sought;
use super::overview::{Overview, Stage};
use super::viewer::{Viewer, lock};
use crate::analysis::timeline::{Axis, Track};
use crate::pipeline::Work;
use crate::profile::Crash;
use crate::stacks::TaskId;
use crate::stream::{ProbedCall, Source, printable};
use crate::units::{Nanos, Pid, Thread, Tid, Tsc};
use crate::view::format::{duration, seconds};
use crate::view::source_label;

#[derive(Deserialize)]
pub struct Nothing {}

#[derive(Serialize)]
pub struct Status {
    target: String,
    /// What qualifies every time on the page.
    caveat: Option<&'static str>,
    stage: Stage,
    /// From 0 to 1: that of the stage, or once that is complete, that of the long work.
    progress: Option<f64>,
    /// Why there is no timeline.
    problem: Option<String>,
    /// The time of position 0, as `--time` takes it.
    origin: Option<String>,
    extent: Option<[f64; 2]>,
    resolution_ns: Option<Nanos>,
    processes: Vec<Process>,
    marks: Vec<Mark>,
}

#[derive(Serialize)]
struct Process {
    name: String,
    tracks: Vec<TrackName>,
}

#[derive(Serialize)]
struct TrackName {
    id: u64,
    name: String,
    calls: u64,
}

/// The crash, or a trigger's hit.
#[derive(Serialize)]
struct Mark {
    kind: &'static str,
    text: String,
    from: f64,
    to: f64,
    call: Option<Sought>,
}

impl Mark {
    fn of_crash(crash: &Crash, axis: &Axis, end: f64) -> Mark {
        let at = crash.time_ns.map_or(end, |time| axis.of_nanos(time));
        let place = crash.function.as_ref().map_or(String::new(), |function| format!(" in {function}"));
        let call = crash.function.clone().zip(crash.tid).map(|(name, tid)| Sought { name, tid, start: None, end: at });
        Mark { kind: "crash", text: format!("{}{place}", crash.signal.unwrap_or("A signal")), from: at, to: at, call }
    }

    fn of_hit(hit: &ProbedCall, axis: &Axis) -> Mark {
        let (from, to, name) =
            (axis.of_nanos(hit.start_ns), axis.of_nanos(hit.end_ns), printable(hit.function.as_bytes()));
        let text =
            format!("{name} {} {}", if hit.has_ended { "took" } else { "was open for" }, duration(hit.duration()));
        Mark { kind: "hit", text, from, to, call: Some(Sought { name, tid: hit.tid, start: Some(from), end: to }) }
    }
}

/// The busiest process first, and the threads of each by their ids.
fn processes(overview: &Overview) -> Vec<Process> {
    let mut tracks = Vec::from_iter(&overview.summary.tracks);
    tracks.sort_by_key(|&(id, track)| (track.thread.pid, track.thread != Thread::leader(track.thread.pid), id));
    let mut calls = FxHashMap::<Pid, u64>::default();
    tracks.iter().for_each(|(_, track)| *calls.entry(track.thread.pid).or_default() += track.all_calls);
    tracks.sort_by_key(|(_, track)| std::cmp::Reverse(calls[&track.thread.pid]));

    let describe = |of_one: &[(&TaskId, &Track)]| {
        let (_, first) = of_one[0];
        let guest = if first.thread.pid.vm().is_some() { "guest's " } else { "" };
        let name = match first.thread.own().known() {
            None => "unknown threads".into(),
            Some(Thread { tid: Tid(0), .. }) => format!("{guest}idle tasks"),
            Some(thread) => format!("{} ({guest}pid {})", first.name, thread.pid),
        };
        let tracks = of_one.iter().map(|&(&id, track)| {
            let which = match (id.cpu(), track.thread.own().known()) {
                (Some(cpu), _) => format!(" on CPU {cpu}"),
                (None, thread) => thread.map_or(String::new(), |thread| format!(" {}", thread.tid)),
            };
            TrackName { id: id.number(), name: format!("{}{which}", track.name), calls: track.all_calls }
        });
        Process { name, tracks: tracks.collect() }
    };
    tracks.chunk_by(|(_, a), (_, b)| a.thread.pid == b.thread.pid).map(describe).collect()
}

fn share(reached: Option<Tsc>, time: &Range<Tsc>) -> f64 {
    ((reached.unwrap_or(time.start) - time.start).0 as f64 / ((time.end - time.start).0 as f64 + 1.0)).min(1.0)
}

impl Viewer {
    fn progress(&self, stage: Stage) -> Option<f64> {
        match stage {
            Stage::Decoding | Stage::FindingCallers => {
                let read = self.recording.progress()?;
                Some(read.done.load(Ordering::Relaxed) as f64 / read.total?.max(1) as f64)
            }
            Stage::DecodingAgain => {
                let time = self.recording.index_if_made()?.starts.time.as_ref()?;
                Some(share(self.recording.work.reached(), &(*time.start()..*time.end())))
            }
            Stage::Summing => None,
            Stage::Complete => lock(&self.long_work).as_ref().map(|(work, time)| share(work.reached(), time)),
        }
    }

    pub fn status(&self, _: Nothing, _: &Arc<Work>) -> Result<Status> {
        let (axis, setup) = (self.axis(), &self.recording.setup);
        let overview = self.overview();
        let (stage, mut extent, mut marks) = (overview.stage, None, Vec::new());
        if let Ok(axis) = &axis {
            let of_flow = overview.summary.time.as_ref().map(|time| [axis.of(*time.start()), axis.of(*time.end())]);
            let of_gaps = overview.gaps.time().map(|time| [axis.of_nanos(*time.start()), axis.of_nanos(*time.end())]);
            // A recording that was cut from a longer one has gaps of any length beside it.
            let [from, to] = of_flow.or(of_gaps).unwrap_or_default();
            let [early, late] = of_gaps.unwrap_or([from, to]);
            let margin = (to - from) / 20.0;
            extent = Some([early.clamp(from - margin, from), late.clamp(to, to + margin) + axis.step.0 as f64]);
            let crash = self.whole.get().and_then(|whole| whole.report.crash.as_deref());
            marks.extend(crash.map(|crash| Mark::of_crash(crash, axis, to)));
            marks.extend(overview.hit.as_ref().map(|hit| Mark::of_hit(hit, axis)));
        }
        let is_empty = self.whole.get().is_some_and(|whole| whole.report.totals.instructions == 0);
        let problem = match &axis {
            _ if is_empty && extent.is_none() => Some(
                "Nothing was decoded of this recording, or of the part that is selected. The summary below says what is known.".into(),
            ),
            Err(error) if stage == Stage::Complete => Some(format!("There is no timeline: {error}.")),
            _ => None,
        };
        Ok(Status {
            target: setup.target.clone(),
            caveat: (setup.source == Source::Software).then(|| source_label(setup.source)),
            stage,
            progress: self.progress(stage),
            problem,
            origin: overview.origin.map(seconds),
            extent,
            resolution_ns: setup.resolution(),
            processes: if extent.is_some() { processes(&overview) } else { Vec::new() },
            marks,
        })
    }
}
