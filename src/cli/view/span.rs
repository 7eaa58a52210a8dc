//! The table and the flame graph of a span of time, and the search among the functions of the whole.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::viewer::{Span, Viewer, lock};
use crate::analysis::{FlameBar, Weight, flame_graphs, inline_stacks};
use crate::cli::report::{Order, title};
use crate::code::Space;
use crate::pipeline::Work;
use crate::profile::{FunctionTotals, Profile};
use crate::stacks::Detail;
use crate::units::Nanos;
use crate::view::export::flame::amount;
use crate::view::format::percent;
use crate::view::table;

/// A flame graph has no bar that is narrower than its width divided by this.
const NARROWEST: u64 = 1000;
const MAX_MATCHES: usize = 30;

#[derive(Deserialize)]
pub struct TableQuestion {
    from: Option<f64>,
    to: Option<f64>,
    /// As `report --sort` takes it.
    sort: String,
    rows: usize,
}

#[derive(Serialize)]
pub struct Table {
    /// As `report` prints it.
    heading: String,
    /// Its line of totals.
    totals: String,
    /// Whether the heading tells of a crash, a gap or a warning.
    has_caveats: bool,
    columns: Vec<String>,
    rows: Vec<Row>,
    more_rows: usize,
}

#[derive(Serialize)]
struct Row {
    cells: Vec<String>,
    #[serde(flatten)]
    function: Match,
}

#[derive(Serialize)]
pub struct Match {
    /// `None` if it has no calls to look at.
    name: Option<String>,
    label: String,
    space: Space,
    calls: Option<u64>,
}

#[derive(Deserialize)]
pub struct FlameQuestion {
    from: Option<f64>,
    to: Option<f64>,
    weight: String,
    /// The index of the bar that is to fill the width.
    focus: usize,
}

#[derive(Serialize)]
pub struct Flame {
    weights: Vec<&'static str>,
    bars: Vec<FlameBox>,
}

#[derive(Serialize)]
struct FlameBox {
    index: usize,
    depth: usize,
    /// As shares of the width.
    left: f64,
    width: f64,
    label: Arc<str>,
    amount: String,
    name: Option<Arc<str>>,
    space: Option<Space>,
}

#[derive(Deserialize)]
pub struct Search {
    text: String,
}

impl Match {
    fn new(function: &FunctionTotals) -> Match {
        let name = function.calls.map(|_| function.name.clone());
        Match { name, label: function.short_name.clone(), space: function.space, calls: function.calls }
    }
}

impl Viewer {
    pub fn span_of(&self, mut profile: Profile, time: Option<Range<Nanos>>) -> Span {
        let report = self.naming.report(&mut profile, false);
        if self.naming.inline {
            inline_stacks(&mut profile);
        }
        let clock = profile.setup.clock().filter(|_| report.totals.elapsed_ns.is_some());
        let on_cpu = clock.filter(|_| profile.setup.knows_time_off_cpu()).map(Weight::Cpu);
        let all =
            [("instructions", Some(Weight::Instructions)), ("cpu", on_cpu), ("elapsed", clock.map(Weight::Elapsed))];
        let (names, weights): (Vec<_>, Vec<_>) =
            all.into_iter().filter_map(|(name, weight)| Some((name, weight?))).unzip();
        let graphs = flame_graphs(&mut profile, &report, &weights);
        let flames = names.into_iter().zip(weights).zip(graphs).map(|((name, weight), bars)| (name, weight, bars));
        Span { time, report, flames: flames.collect() }
    }

    fn span(&self, positions: Option<(f64, f64)>, work: &Arc<Work>) -> Result<Arc<Span>> {
        let whole = self.wait_for_overview();
        let Some((from, to)) = positions else { return Ok(Arc::clone(whole)) };
        let axis = self.axis()?;
        let time = axis.nanos_at(from)..axis.nanos_at(to.ceil());
        self.at_length(work, axis.tsc_at(from)..axis.tsc_at(to), || {
            if let Some(last) = lock(&self.last_span).clone().filter(|last| last.time.as_ref() == Some(&time)) {
                return Ok(last);
            }
            let part = self.during(time.clone(), work)?;
            let profile = part.decode(self.jobs(), self.naming.prepare(&part, Detail::STACKS), &mut ());
            let span = Arc::new(self.span_of(profile, Some(time)));
            *lock(&self.last_span) = Some(Arc::clone(&span)).filter(|_| !work.is_abandoned());
            Ok(span)
        })
    }

    pub fn table(&self, TableQuestion { from, to, sort, rows }: TableQuestion, work: &Arc<Work>) -> Result<Table> {
        let span = self.span(from.zip(to), work)?;
        let (report, mut functions) = (&span.report, span.report.functions.clone());
        Order::from_str(&sort, false).map_err(anyhow::Error::msg)?.sort(&mut functions);
        functions.truncate(rows);
        let mut cells = table::function_cells(report, functions.iter(), "function");

        let mut heading = Vec::new();
        table::write_heading(&mut heading, &title(&self.recording), report)?;
        if self.naming.inline {
            heading.extend(format!("note: {}", table::INLINED_NOTE).bytes());
        }
        Ok(Table {
            heading: String::from_utf8_lossy(&heading).trim_end().to_owned(),
            totals: table::totals_line(report),
            has_caveats: report.crash.is_some() || !report.gaps.is_empty() || !report.warnings.is_empty(),
            columns: cells.remove(0),
            more_rows: report.functions.len() - functions.len(),
            rows: cells
                .into_iter()
                .zip(&functions)
                .map(|(cells, each)| Row { cells, function: Match::new(each) })
                .collect(),
        })
    }

    pub fn flame(&self, FlameQuestion { from, to, weight, focus }: FlameQuestion, work: &Arc<Work>) -> Result<Flame> {
        let span = self.span(from.zip(to), work)?;
        let (_, weight, bars) = span.flames.iter().find(|(name, ..)| *name == weight).unwrap_or(&span.flames[0]);
        let &FlameBar { start, width, depth, .. } = bars.get(focus).unwrap_or(&bars[0]);
        let draw = |(index, bar): (usize, &FlameBar)| {
            let shown = bar.start.max(start)..(bar.start + bar.width).min(start + width);
            let is_wide = bar.depth <= depth || bar.width.saturating_mul(NARROWEST) >= width;
            let function = bar.frame.function.as_ref();
            (!shown.is_empty() && is_wide).then(|| FlameBox {
                index,
                depth: bar.depth,
                left: (shown.start - start) as f64 / width as f64,
                width: (shown.end - shown.start) as f64 / width as f64,
                label: Arc::clone(&bar.frame.name),
                amount: format!("{}, {}", amount(bar.width, *weight), percent(bar.width, bars[0].width)),
                name: function.filter(|function| !function.is_inlined).map(|function| Arc::clone(&function.name.text)),
                space: function.map(|function| function.space),
            })
        };
        let weights = span.flames.iter().map(|&(name, ..)| name).collect();
        Ok(Flame { weights, bars: bars.iter().enumerate().filter_map(draw).collect() })
    }

    /// The functions whose names have each word of the text, in any case. Whole names come first, and then the busiest.
    pub fn search(&self, Search { text }: Search, _: &Arc<Work>) -> Result<Vec<Match>> {
        let text = text.trim().to_lowercase();
        let has_words = |name: &String| text.split([' ', '*']).all(|word| name.to_lowercase().contains(word));
        let is_found = |function: &&FunctionTotals| {
            function.calls.is_some() && [&function.name].into_iter().chain(&function.aliases).any(has_words)
        };
        let mut found = Vec::from_iter(self.wait_for_overview().report.functions.iter().filter(is_found));
        found.sort_by_cached_key(|function| function.short_name.to_lowercase() != text);
        Ok(found.into_iter().take(MAX_MATCHES).map(Match::new).collect())
    }
}
