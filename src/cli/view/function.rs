//! The calls of one function: their durations, and the slowest beside a typical one.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::call::Sought;
use super::viewer::Viewer;
use crate::analysis::{Latencies, Latency, Scatter};
use crate::cli::explain::Explained;
use crate::code::Pattern;
use crate::pipeline::Work;
use crate::stacks::Detail;
use crate::units::Nanos;
use crate::view::latency::{spread_lines, titled};

#[derive(Deserialize)]
pub struct Named {
    name: String,
}

#[derive(Serialize)]
pub struct Durations {
    /// For each function of that name: its calls and percentiles, as `report --latency` prints them.
    summaries: Vec<String>,
    /// This and `points` have the calls of all those functions together.
    histogram: Vec<Bucket>,
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Bucket {
    from_ns: Nanos,
    to_ns: Nanos,
    calls: u64,
}

#[derive(Serialize)]
struct Point {
    /// The longest of its calls.
    call: Sought,
    duration_ns: Nanos,
    /// If not, they have taken at least so long.
    is_timed: bool,
    calls: u64,
}

#[derive(Serialize)]
pub struct Explanation {
    /// As `explain` prints it.
    text: String,
    slowest: Sought,
    typical: Option<Sought>,
}

fn histogram(latencies: &[Latency]) -> Vec<Bucket> {
    let mut all = Vec::from_iter(latencies.iter().flat_map(|latency| &latency.histogram));
    all.sort_by_key(|bucket| bucket.from_ns);
    let same = all.chunk_by(|a, b| a.from_ns == b.from_ns);
    same.map(|same| Bucket {
        from_ns: same[0].from_ns,
        to_ns: same[0].to_ns,
        calls: same.iter().map(|each| each.count).sum(),
    })
    .collect()
}

impl Viewer {
    pub fn function(&self, Named { name }: Named, work: &Arc<Work>) -> Result<Durations> {
        let (functions, axis, pattern) = (self.functions_called(&name), self.axis()?, Pattern::exact(&name));
        ensure!(!functions.is_empty(), "no function called {name} has run; search for one by a part of its name");
        let mut scatter = Scatter::new(Latencies::new(pattern.clone(), axis.clock), self.extent());
        let mut profile = self.at_length(work, self.extent(), || {
            Ok(self.recording.doing(work).decode(self.jobs(), Detail::calls_of(&pattern), &mut scatter))
        })?;
        for function in profile.functions_named(&pattern) {
            scatter.latencies.include(function, &mut profile.catalog);
        }
        let (latencies, report) = (scatter.latencies.summary(), &self.wait_for_overview().report);
        let names = report.short_names();
        let summary = |(title, latency): (String, &Latency)| {
            let lines = spread_lines(latency, &title, report.resolution_ns).into_iter();
            // The histogram follows an empty line.
            Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n")
        };
        let points = scatter.points().map(|point| Point {
            call: Sought::of(&point.longest, &axis),
            duration_ns: point.longest.duration_ns,
            is_timed: point.is_timed,
            calls: point.calls,
        });
        let summaries = titled(&latencies, &names).map(summary).collect();
        Ok(Durations { summaries, histogram: histogram(&latencies), points: points.collect() })
    }

    pub fn explain(&self, Named { name }: Named, work: &Arc<Work>) -> Result<Explanation> {
        self.wait_for_overview();
        let explain = || Explained::new(&self.recording.doing(work), &Pattern::exact(&name), self.naming, &self.input);
        let (explained, axis) = (self.at_length(work, self.extent(), explain)?, self.axis()?);
        Ok(Explanation {
            text: [explained.lines(&self.input), explained.notes].concat().join("\n"),
            slowest: Sought::of(&explained.comparison.slowest, &axis),
            typical: explained.comparison.typical.map(|call| Sought::of(&call, &axis)),
        })
    }
}
