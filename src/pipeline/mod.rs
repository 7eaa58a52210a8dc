//! Threads, ordering and back-pressure: records in, a profile or an ordered flow out.
//!
//! ```text
//!                        ┌─► workers ─► merge ─► a profile
//! records ─► sequence ───┤
//!                        └─► list ─────────────► a listing
//! ```

mod epoch;
mod list;
mod merge;
mod order;
mod processes;
mod profiling;
mod sequence;
mod unmerged;
mod workers;

pub use list::list;
pub use order::SidebandOrder;
pub use processes::Processes;
pub use profiling::{Cadence, Options, profile};
pub use workers::{Pace, Workers};
