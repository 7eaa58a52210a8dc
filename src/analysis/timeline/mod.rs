//! What a timeline draws, at any fineness.
//!
//! A [`Summary`] keeps the slices that cross the lines of a grid. That is the exact stack of each thread at each line.
//! Any other slice lies within one cell, so decoding whole cells gives it whole, and the two never overlap.

mod bars;
mod gaps;
mod positions;
mod summary;
mod track;

pub use bars::{Bar, Picture, Viewport};
pub use gaps::TimedGaps;
pub use positions::{Axis, Positions};
pub use summary::Summary;
pub use track::{KeptSlice, Track};
