//! Threads, ordering and back-pressure: records in, a profile or an ordered flow out.
//!
//! ```text
//! a capture ─► handoff ─┐               ┌─► workers ─► merge ─► a profile
//!                       ├─► sequence ───┤
//! a file ────► read ────┘               └─► list ─────────────► a listing
//! ```

mod epoch;
mod handoff;
mod listing;
mod merge;
mod order;
mod processes;
mod profiling;
mod read;
mod sequence;
#[cfg(test)]
mod tests;
mod unmerged;
mod workers;

pub use handoff::Handoff;
pub use listing::{Listed, Listener, Names, list};
pub use order::SidebandOrder;
pub use processes::Processes;
pub use profiling::{Audience, Cadence, Options, profile};
pub use read::{MAX_READ_AHEAD, read_ahead};
#[cfg(test)]
pub use sequence::Grain;
pub use workers::{Pace, Workers};
