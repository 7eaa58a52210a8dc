//! Threads, ordering and back-pressure: records in, a profile or an ordered flow out.
//!
//! ```text
//! a capture ─► handoff ─┬─► sequence ─┬─► picker ─┬─► workers ─► merge ─► a profile
//! a file ────► read ────┘    an index ─┘           └─► list ─────────────► a listing
//! ```

mod counting;
mod epoch;
mod feed;
mod handoff;
mod index;
mod indexing;
mod listing;
mod merge;
mod order;
mod picker;
mod processes;
mod profiling;
mod read;
mod sequence;
#[cfg(test)]
mod tests;
mod traces;
mod unmerged;
mod work;
mod workers;

pub use feed::{CallersFrom, Feed};
pub use handoff::Handoff;
pub use index::{Index, IndexedPiece};
pub use listing::{Listed, Listener, Names, list};
pub use order::SidebandOrder;
pub use processes::Processes;
pub use profiling::{Audience, Cadence, Options, profile};
pub use read::{MAX_READ_AHEAD, Records, read_ahead};
pub use sequence::Grain;
pub use work::Work;
pub use workers::{Pace, Workers};
