//! What the walker's rules remember from step to step.
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use crate::units::{Address, Tsc};

/// A slot, and the place of the instruction that it has a copy of.
#[derive(Clone, Copy, Debug)]
pub(super) struct Displaced {
    pub(super) slot: Address,
    pub(super) origin: Address,
}

/// What a trial walk knows of one period. A point in it goes by how many items have been taken.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SnapshotTrial {
    pub(super) period: usize,
    /// The first point known at which a snapshot ran.
    pub(super) first_snapshot: Option<u32>,
    /// The fast path enters a snapshot by a TIP, unseen by the walker. Those before this point have been looked up.
    pub(super) searched: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct StaleCode {
    /// `None` in the real walk.
    pub(super) trial: Option<SnapshotTrial>,
    /// By period, the points at which the flow is in doubt.
    pub(super) doubts: BTreeMap<usize, RangeInclusive<u32>>,
}

/// How the guesses to come are made.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lookahead {
    /// A bit for each, from the lowest on, that says to take the alternative.
    pub(super) alternatives: u32,
    /// For how many more starts that holds.
    pub(super) starts: u32,
    /// `None` in the real walk.
    pub(super) trial: Option<Trial>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trial {
    pub(super) starts: u32,
    /// The clock at the latest start.
    pub(super) started: Option<Tsc>,
    pub(super) last_start: LastStart,
    pub(super) guesses: u32,
    /// Those of them at which both threads had the same callers.
    pub(super) lookalikes: u32,
    /// Whether the running thread may have given way to an alternative unseen, since it began its timeslice.
    pub(super) has_alternative: bool,
    /// Whether the next timestamp, or the flow until then, contradicts a guessed thread.
    pub(super) is_refuted: bool,
    /// How often a thread resumed where it had not stopped. It may also have run on another ring meanwhile.
    pub(super) mismatches: usize,
    /// A timeslice can be over before any user code has run. These came while an alternative was about, which is
    /// suspect.
    pub(super) skipped_timeslices: usize,
    /// Whether it has come to where the clock alone says who runs.
    pub(super) is_anchored: bool,
}

/// A place in the trace of a piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    pub(super) period: usize,
    /// How many of the period's items have been taken.
    pub(super) item: u32,
}

/// Where the flow last starts in a trial.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LastStart {
    pub(super) point: Point,
    /// Known if the clock says whose flow that is.
    pub(super) timeslice: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Unsettled {
    /// The end of a trial that has settled nothing, until the real walk has come there.
    pub(super) last_start: Option<LastStart>,
    /// The timeslices to which the unknown thread's flow may belong, each with the time in question.
    pub(super) suspects: BTreeMap<usize, Range<Tsc>>,
}

/// So many of a thread's callers are compared.
pub(super) const MAX_CALLERS: usize = 6;

/// Where a thread has stopped.
#[derive(Clone, Copy, Debug)]
pub struct Stopped {
    pub at: Address,
    /// Its return addresses, the innermost first, as far as they are known.
    pub(super) callers: [Option<Address>; MAX_CALLERS],
}

impl Stopped {
    pub(super) fn at(at: Address) -> Stopped {
        Stopped { at, callers: [None; MAX_CALLERS] }
    }
}
