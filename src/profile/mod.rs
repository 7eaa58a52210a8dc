//! The totals of a stream, by thread, by function and by stack.
//!
//! A [`Builder`] adds up the selected flow, and leaves a [`Profile`]. That is plain data, of which a [`Report`] is
//! made.

mod absences;
mod builder;
mod by_function;
mod crash;
mod crashes;
mod deferred;
mod elapsed;
mod named;
mod region_map;
mod report;
mod reporting;
mod result;
mod starts;
mod table;
mod unproved;
mod vm_exits;

pub use builder::{Builder, Hindsight, IntervalObserver};
pub use by_function::FunctionCounts;
pub use crash::{Crash, CrashKind};
pub use named::{ByFunction, Matcher, ShortNames, titles};
pub use region_map::{Overlap, RegionCursor, RegionMap};
pub use report::{FunctionTotals, HIDDEN, Inlining, MAX_HOSTS, Report, ThreadTotals, Totals, as_text};
pub use result::Profile;
pub use starts::{PieceStarts, Starts, StartsRecorder, Turn};
