//! Numbers the functions that a decoder meets, so that arrays by function are small and stay in the cache.

use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{FunctionId, Pattern, Role};

/// Means something only to the decoder that gave it, and only within one piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FunctionNumber(pub(super) u32);

impl FunctionNumber {
    /// Stands for no function.
    pub(super) const NONE: FunctionNumber = FunctionNumber(0);

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A function whose code has been reached.
#[derive(Clone, Copy, Debug, Default)]
pub struct MetFunction {
    pub id: FunctionId,
    pub(super) number: FunctionNumber,
    pub(super) is_thunk: bool,
    /// Whether its single calls are to be timed.
    pub(super) is_watched: bool,
    /// Whether the sink is to hear of each of its blocks.
    pub(super) has_sites: bool,
}

#[derive(Debug)]
pub struct MetFunctions {
    by_number: Vec<MetFunction>,
    numbers: FxHashMap<FunctionId, FunctionNumber>,
    pub(super) watched: Option<Arc<Pattern>>,
    /// Whether functions with DWARF have sites.
    pub(super) follows_lines: bool,
}

impl MetFunctions {
    pub(super) fn new(watched: Option<Arc<Pattern>>, follows_lines: bool) -> MetFunctions {
        MetFunctions { by_number: vec![MetFunction::default()], numbers: FxHashMap::default(), watched, follows_lines }
    }

    /// `matches` says whether a pattern names the function.
    pub(super) fn meet(
        &mut self,
        id: FunctionId,
        role: Role,
        has_lines: bool,
        matches: impl FnOnce(&Pattern) -> bool,
    ) -> FunctionNumber {
        *self.numbers.entry(id).or_insert_with(|| {
            let number = FunctionNumber(self.by_number.len() as u32);
            let is_thunk = role == Role::Thunk;
            let is_watched = !is_thunk && self.watched.as_deref().is_some_and(matches);
            // The property tests decode their own program, which CI builds without DWARF.
            #[cfg(test)]
            let has_lines = has_lines || !id.0.is_multiple_of(4);
            let has_sites = has_lines && self.follows_lines && !is_thunk;
            self.by_number.push(MetFunction { id, number, is_thunk, is_watched, has_sites });
            number
        })
    }
}

impl Index<FunctionNumber> for MetFunctions {
    type Output = MetFunction;

    #[inline]
    fn index(&self, number: FunctionNumber) -> &MetFunction {
        &self.by_number[number.index()]
    }
}
