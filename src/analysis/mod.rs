//! What is worked out from a finished [`Profile`](crate::profile::Profile), or by observing the calls on the way to one.

mod changes;
mod comparison;
mod coverage;
mod inlined;
mod inliner;
mod instructions;
mod latency;
mod line_tree;
mod probed;
mod story;
mod sums;

pub use changes::{FunctionChange, Status, changes};
pub use comparison::{Comparer, Comparison, Kind};
pub use coverage::FileCoverage;
pub use inlined::Inlined;
pub use inliner::Inliner;
pub use instructions::{AnnotatedInstruction, Annotation, Instructions, LineTotals};
pub use latency::{Latencies, Latency, Percentiles, SingleCall, Spread, Untimed};
pub use line_tree::{InlinedCode, LineTree, Position};
pub use probed::Finder;
pub use story::{Counterpart, Effort, Meanwhile, Step, WaitKind, Waiting};
pub use sums::{Key, Relative, Relatives, StackFrame};
