//! From the flow to each thread's call stack. It tells an [`Observer`] of each call.
//!
//! A [`Tally`] sums up the runs of one piece without knowing what called them. [`Threads`] takes the runs of all pieces
//! in order, and hangs each on its thread's real stack.

mod call_timer;
mod called;
mod counts;
mod detail;
mod edge;
mod event;
mod gate;
mod grid;
mod guest_threads;
mod nodes;
mod observer;
mod packed;
mod region;
mod selection;
mod stack;
mod tally;
mod task;
mod threads;
mod tree;
mod vcpu;
mod wait;

pub use counts::Counts;
pub use detail::{Breakdown, Calls, Detail};
pub use edge::{Edge, Label, Marker};
pub use event::{Change, StreamEvent, unannounced_name};
pub use grid::Grid;
pub use nodes::Nodes;
pub use observer::{Activity, Boundary, Call, Observer, Outcome, Passage, Serial, Slice, ThreadInfo};
pub use packed::Packed;
pub use region::{Membership, Region, Within};
pub use selection::Selection;
pub use stack::{Callers, Completion, Finding, Link, StackEntry, StackId, StackTable, StretchId, Top};
pub use tally::{Item, LostFrames, Run, RunContext, Runs, Tally};
pub use task::{Between, Layer, Task, TaskId};
pub use threads::{Arrived, Outputs, Threads};
pub use tree::{Node, Tree};
pub use wait::{Peer, Reason, Wait, Waker};
