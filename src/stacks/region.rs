//! Decides what lies within the calls that `--under` names.

use rustc_hash::FxHashMap;

use super::stack::Stack;
use crate::code::{Catalog, FunctionId, Pattern};

/// A bit for each pattern, set if a function that it names is on the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Within(u8);

impl std::ops::BitOr for Within {
    type Output = Within;

    fn bitor(self, other: Within) -> Within {
        Within(self.0 | other.0)
    }
}

/// The flow that is under a function of each pattern. Without patterns, that is all of it.
#[derive(Debug, Default)]
pub struct Region {
    patterns: Vec<Pattern>,
    known: FxHashMap<FunctionId, Within>,
    /// Those of the known functions that a pattern names.
    named: Vec<(FunctionId, Within)>,
}

impl Region {
    pub fn new(patterns: Vec<Pattern>) -> Region {
        Region { patterns, ..Region::default() }
    }

    #[inline]
    pub fn is_everything(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether some function of each pattern has run.
    pub fn has_been_entered(&self) -> bool {
        self.holds(self.named.iter().fold(Within(0), |all, &(_, within)| all | within))
    }

    #[inline]
    pub fn holds(&self, Within(bits): Within) -> bool {
        bits.count_ones() as usize == self.patterns.len()
    }

    /// Whether the first pattern is among them, which is the one that a recording was made with.
    pub fn is_in_first(Within(bits): Within) -> bool {
        bits & 1 != 0
    }

    pub fn of_function(&mut self, id: FunctionId, catalog: &mut Catalog) -> Within {
        *self.known.entry(id).or_insert_with(|| {
            let bit = |(index, pattern): (usize, &Pattern)| u8::from(pattern.matches(catalog.function(id))) << index;
            let within = Within(self.patterns.iter().enumerate().map(bit).sum());
            self.named.extend((within != Within(0)).then_some((id, within)));
            within
        })
    }

    /// Each of its functions must have been through [`Region::of_function`].
    pub fn of_stack(&self, stack: &mut Stack) -> Within {
        self.named.iter().filter(|&&(id, _)| stack.has_frame_of(id)).fold(Within(0), |all, &(_, within)| all | within)
    }
}
