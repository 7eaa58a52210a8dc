//! How much the workers keep of the flow. Each view asks for the least that it needs, since the rest costs time.

use std::sync::Arc;

use crate::code::Pattern;

#[derive(Clone, Debug, Default)]
pub enum Detail {
    /// The table by function.
    #[default]
    Functions,
    /// The table, and the end of each call of these functions. An observer hears of some other calls too, but their
    /// times mean nothing.
    CallsOf(Arc<Pattern>),
    /// The table, and the counts of each stack.
    Stacks,
    /// All of that, and the start and the end of every call.
    AllCalls,
    /// Stacks, in which each block and each call site of a function with DWARF is a spot.
    Lines,
    /// All calls, and each spot as it runs.
    AllLines,
}

impl Detail {
    pub fn calls_of(pattern: &Pattern) -> Detail {
        Detail::CallsOf(Arc::new(pattern.clone()))
    }

    /// The same, and the counts of each stack.
    pub fn with_stacks(self) -> Detail {
        match self {
            Detail::Functions => Detail::Stacks,
            Detail::CallsOf(_) => Detail::AllCalls,
            _ => self,
        }
    }

    /// The same, and the spots.
    pub fn with_lines(self) -> Detail {
        if self.follows_calls() { Detail::AllLines } else { Detail::Lines }
    }

    pub fn has_stacks(&self) -> bool {
        !matches!(self, Detail::Functions | Detail::CallsOf(_))
    }

    pub fn has_lines(&self) -> bool {
        matches!(self, Detail::Lines | Detail::AllLines)
    }

    pub fn has_all_calls(&self) -> bool {
        matches!(self, Detail::AllCalls | Detail::AllLines)
    }

    pub fn follows_calls(&self) -> bool {
        matches!(self, Detail::CallsOf(_) | Detail::AllCalls | Detail::AllLines)
    }

    pub fn watched(&self) -> Option<&Arc<Pattern>> {
        if let Detail::CallsOf(pattern) = self { Some(pattern) } else { None }
    }
}
