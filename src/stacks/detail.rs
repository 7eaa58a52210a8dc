//! What a view needs of the flow. Each asks for the least that will do, since the rest costs time.

use std::sync::Arc;

use super::grid::Grid;
use crate::code::Pattern;
use crate::flow::Interest;

#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub breakdown: Breakdown,
    pub calls: Calls,
    /// Whether each instruction is counted too.
    pub instructions: bool,
    /// Whether only the observer is served. The profile then lacks the calls that a timeline does not draw.
    pub is_observed_only: bool,
}

/// How finely the counts are kept apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breakdown {
    #[default]
    Functions,
    Stacks,
    /// Stacks, in which each block and each call site of a function with DWARF is a site.
    Lines,
}

/// What the observer is told of single calls.
#[derive(Clone, Debug, Default)]
pub enum Calls {
    #[default]
    None,
    /// The end of each call of these functions. It may hear of other calls too, but their times mean nothing.
    Of(Arc<Pattern>),
    /// The end of every call, and every slice.
    All,
    /// The slices that cross a line of the grid, and how many calls there are besides. It may hear of other slices too.
    /// Without a grid, these are all slices in the selected time.
    Drawn(Option<Grid>),
}

impl Detail {
    pub const FUNCTIONS: Detail = Detail::new(Breakdown::Functions, Calls::None);
    pub const STACKS: Detail = Detail::new(Breakdown::Stacks, Calls::None);
    pub const LINES: Detail = Detail::new(Breakdown::Lines, Calls::None);
    pub const ALL_CALLS: Detail = Detail::new(Breakdown::Stacks, Calls::All);

    const fn new(breakdown: Breakdown, calls: Calls) -> Detail {
        Detail { breakdown, calls, instructions: false, is_observed_only: false }
    }

    pub fn calls_of(pattern: &Pattern) -> Detail {
        Detail { calls: Calls::Of(Arc::new(pattern.clone())), ..Detail::default() }
    }

    pub fn drawn(grid: Option<Grid>) -> Detail {
        Detail { calls: Calls::Drawn(grid), ..Detail::STACKS }
    }

    pub fn with_stacks(self) -> Detail {
        Detail { breakdown: self.breakdown.max(Breakdown::Stacks), ..self }
    }

    pub fn with_lines(self) -> Detail {
        Detail { breakdown: Breakdown::Lines, ..self }
    }

    pub fn with_instructions(self) -> Detail {
        Detail { instructions: true, ..self }
    }

    pub fn observed_only(self) -> Detail {
        Detail { is_observed_only: true, ..self }
    }

    pub fn has_stacks(&self) -> bool {
        self.breakdown != Breakdown::Functions
    }

    pub fn has_lines(&self) -> bool {
        self.breakdown == Breakdown::Lines
    }

    pub fn has_slices(&self) -> bool {
        matches!(self.calls, Calls::All | Calls::Drawn(_))
    }

    pub fn is_drawn(&self) -> bool {
        matches!(self.calls, Calls::Drawn(_))
    }

    pub fn has_all_calls(&self) -> bool {
        matches!(self.calls, Calls::All | Calls::Drawn(None))
    }

    pub fn follows_calls(&self) -> bool {
        !matches!(self.calls, Calls::None)
    }

    /// Whether a worker can change to [`Detail::FUNCTIONS`] and back. Lines and watched functions are compiled into its
    /// generated code, so with those it cannot.
    pub fn can_be_lowered(&self) -> bool {
        !self.has_lines() && self.watched().is_none()
    }

    /// With every function shown.
    pub fn interest(&self) -> Interest {
        Interest { watched: self.watched().cloned(), visibility: None, follows_lines: self.has_lines() }
    }

    /// The functions whose calls the workers time themselves. With stacks, they log every call for the merger instead.
    pub fn watched(&self) -> Option<&Arc<Pattern>> {
        match &self.calls {
            Calls::Of(pattern) if !self.has_stacks() => Some(pattern),
            _ => None,
        }
    }
}
