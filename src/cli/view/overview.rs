//! What the first pass has found so far.

use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::analysis::timeline::{Summary, TimedGaps};
use crate::code::{Catalog, ObjectId};
use crate::session::Recording;
use crate::stacks::Grid;
use crate::stream::{ProbedCall, Setup};
use crate::units::{FileOffset, Nanos, Ticks};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The index is being made, and the summary with it.
    Decoding,
    /// The index is being made, and the summary gets only the numbers of calls, since it needs the index's callers.
    FindingCallers,
    DecodingAgain,
    /// The summary is complete, and the table is being made.
    Summing,
    Complete,
}

pub struct Overview {
    pub stage: Stage,
    pub summary: Summary,
    pub gaps: TimedGaps,
    /// The call for which a trigger has saved the recording.
    pub hit: Option<ProbedCall>,
    /// The first time that was seen. It stays, so that positions do.
    pub origin: Option<Nanos>,
    pub catalog: Catalog,
    pub patched: FxHashSet<(ObjectId, FileOffset)>,
}

/// A grid that is finer than the clock would keep no more.
pub fn finest_grid(setup: &Setup) -> Grid {
    const LEAST_STEP: Ticks = Ticks(256);
    Grid::of(setup.mtc_period().unwrap_or_default().max(LEAST_STEP))
}

impl Overview {
    pub fn new(recording: &Recording) -> Overview {
        let mut catalog = Catalog::default();
        catalog.visibility.clone_from(&recording.selection.visibility);
        Overview {
            stage: Stage::Decoding,
            summary: Summary::new(Some(finest_grid(&recording.setup))),
            gaps: TimedGaps::default(),
            hit: None,
            origin: None,
            catalog,
            patched: FxHashSet::default(),
        }
    }
}
