//! A profile or a timeline in the formats of other tools.

pub mod flame;
pub mod folded;
pub mod perfetto;
pub mod pprof;
