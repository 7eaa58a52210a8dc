//! Lays the stacks of a profile out as the bars of a flame graph.

use std::convert::Infallible;

use super::stack_views::{StackFrame, for_each_stack};
use super::weight::Weight;
use crate::profile::{Profile, Report};

/// A bar narrower than the whole divided by this is left out, which bounds their number.
const NARROWEST: u64 = 20_000;

/// `start` and `width` are weights.
#[derive(Clone, Debug)]
pub struct FlameBar {
    pub frame: StackFrame,
    pub depth: usize,
    pub start: u64,
    pub width: u64,
}

struct Graph {
    weight: Weight,
    /// The first is that of the whole.
    bars: Vec<FlameBar>,
    /// Where each frame of the latest stack starts.
    starts: Vec<u64>,
    at: u64,
}

impl Graph {
    fn new(weight: Weight, report: &Report) -> Graph {
        let elapsed = report.totals.elapsed_ns.unwrap_or_default();
        let width = match weight {
            Weight::Instructions => report.totals.instructions,
            Weight::Cpu(_) => (elapsed - report.totals.off_cpu_ns.unwrap_or_default()).0,
            Weight::Elapsed(_) => elapsed.0,
        };
        let all = FlameBar { frame: StackFrame { name: "all".into(), function: None }, depth: 0, start: 0, width };
        Graph { weight, bars: vec![all], starts: Vec::new(), at: 0 }
    }

    /// Ends the bars of all but the first `kept` frames of the `latest` stack.
    fn close(&mut self, latest: &[StackFrame], kept: usize) {
        for (start, index) in self.starts.drain(kept..).zip(kept..) {
            let width = self.at - start;
            if width != 0 && width.saturating_mul(NARROWEST) >= self.bars[0].width {
                self.bars.push(FlameBar { frame: latest[index].clone(), depth: index + 1, start, width });
            }
        }
    }
}

/// One graph for each of `weights`. Each bar comes after the one beneath it, and the first is that of the whole.
pub fn flame_graphs(profile: &mut Profile, report: &Report, weights: &[Weight]) -> Vec<Vec<FlameBar>> {
    let mut graphs = Vec::from_iter(weights.iter().map(|&weight| Graph::new(weight, report)));
    let mut latest = Vec::<StackFrame>::new();
    let Ok(()) = for_each_stack(profile, &report.short_names(), |stack, counts| {
        let shared = latest.iter().zip(stack).take_while(|(earlier, frame)| earlier.name == frame.name).count();
        for graph in &mut graphs {
            graph.close(&latest, shared);
            graph.starts.resize(stack.len(), graph.at);
            graph.at += stack.last().map_or(0, |top| graph.weight.of(top, counts));
        }
        latest.truncate(shared);
        latest.extend_from_slice(&stack[shared..]);
        Ok::<(), Infallible>(())
    });
    let finish = |mut graph: Graph| {
        graph.close(&latest, 0);
        graph.bars.sort_by_key(|bar| (bar.start, bar.depth));
        graph.bars
    };
    graphs.into_iter().map(finish).collect()
}
