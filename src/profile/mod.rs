//! The totals of a stream, by thread, by function and by stack.
//!
//! A [`Builder`] adds up the selected flow, and leaves a [`Profile`]. That is plain data, of which a [`Report`] is made.

mod builder;
mod by_function;
mod crash;
mod crashes;
mod named;
mod report;
mod reporting;
mod result;
mod table;
mod vm_exits;

pub use builder::{Builder, IntervalObserver};
pub use crash::{Crash, CrashKind};
pub use named::{ByFunction, Matcher, ShortNames, titles};
pub use report::{FunctionTotals, Inlining, MAX_HOSTS, Report, ThreadTotals, Totals, as_text};
pub use result::Profile;
