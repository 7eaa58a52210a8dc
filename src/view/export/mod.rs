//! A profile or a timeline in the formats of other tools.

pub mod callgrind;
pub mod flame;
pub mod folded;
pub mod lcov;
pub mod perfetto;
pub mod pprof;
pub mod size;
