//! What is worked out from a finished [`Profile`](crate::profile::Profile), or by observing the calls on the way to
//! one.

mod account;
mod chain;
mod coverage;
mod diff;
mod explain;
mod explanation;
mod flame;
mod goroutines;
mod inlined;
mod inliner;
mod instructions;
mod latency;
mod line_tree;
mod probed;
mod scatter;
mod stack_views;
pub mod timeline;
mod trail;
mod verdict;
mod weight;

pub use account::Kind;
pub use chain::{Link, OtherThread, WaitKind};
pub use coverage::{FileCoverage, coverage};
pub use diff::{FunctionChange, Status, changes};
pub use explain::{Comparer, Comparison};
pub use explanation::{CallCost, Cost, Waiting};
pub use flame::{FlameBar, flame_graphs};
pub use goroutines::Goroutines;
pub use inlined::{busy_object_without_lines, inlined_report, mostly_inlined};
pub use inliner::Inliner;
pub use instructions::{
    AnnotatedInstruction, Annotation, LineTotals, annotation_of, annotations, for_each_instruction, lines,
};
pub use latency::{Latencies, Latency, Percentiles, SingleCall, Spread, Untimed};
pub use line_tree::{InlinedCode, LineTree, Position, inline_stacks, line_tree};
pub use probed::ProbedCalls;
pub use scatter::Scatter;
pub use stack_views::{Relative, Relatives, StackFrame, for_each_stack, relatives};
pub use trail::Trail;
pub use verdict::{Side, Verdict, verdict};
pub use weight::Weight;
