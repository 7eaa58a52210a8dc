//! Numbers the functions that a decoder meets, so that arrays by function are small and stay in the cache.

use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::tail_call::TailCall;
use crate::code::{Function, FunctionId, Pattern, Role, Visibility};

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
    /// The number under which its time is summed. The tiers of a function share one, so that a recursion through
    /// several counts once. Only such a function has another than `number`.
    pub(super) row: FunctionNumber,
    /// Whether it is summed with the function that uses it, as a thunk is.
    pub is_hidden: bool,
    /// Whether its single calls are to be timed.
    pub(super) is_watched: bool,
    /// Whether the sink is to hear of each of its blocks.
    pub(super) has_sites: bool,
}

impl MetFunction {
    /// What an indirect jump to the start of `to` is. V8 has no tail calls, but starts a call over in any tier.
    pub(super) fn jump_to(self, to: MetFunction, role: Role) -> TailCall {
        if self.row == to.row && to.row != to.number { TailCall::IntoMiddle } else { TailCall::indirect_from(role) }
    }

    /// Whether generated code must leave its entry to the sums' own methods.
    pub(super) fn is_special(self) -> bool {
        self.is_watched || self.row != self.number
    }
}

/// What a decoder is to make of some functions. Its generated code depends on that.
#[derive(Clone, Debug, Default)]
pub struct Interest {
    /// [`FunctionSums`](super::FunctionSums) time each call of these.
    pub watched: Option<Arc<Pattern>>,
    pub visibility: Option<Arc<Visibility>>,
    /// Whether sinks hear of each block of the functions that have lines.
    pub follows_lines: bool,
}

impl PartialEq for Interest {
    fn eq(&self, other: &Interest) -> bool {
        self.watched.as_ref().map(Arc::as_ptr) == other.watched.as_ref().map(Arc::as_ptr)
            && self.visibility.as_ref().map(Arc::as_ptr) == other.visibility.as_ref().map(Arc::as_ptr)
            && self.follows_lines == other.follows_lines
    }
}

#[derive(Debug)]
pub struct MetFunctions {
    by_number: Vec<MetFunction>,
    numbers: FxHashMap<FunctionId, FunctionNumber>,
    /// By the name of their function.
    rows_of_tiers: FxHashMap<Arc<str>, FunctionNumber>,
    pub(super) interest: Interest,
}

impl MetFunctions {
    pub(super) fn new(interest: Interest) -> MetFunctions {
        let (numbers, rows_of_tiers) = Default::default();
        MetFunctions { by_number: vec![MetFunction::default()], numbers, rows_of_tiers, interest }
    }

    /// `describe` demangles names, so it is called only if there is a pattern to match, or the code `is_generated`.
    pub(super) fn meet(
        &mut self,
        id: FunctionId,
        role: Role,
        has_lines: bool,
        is_generated: bool,
        describe: impl FnOnce() -> Option<Function>,
    ) -> FunctionNumber {
        if let Some(&number) = self.numbers.get(&id) {
            return number;
        }
        let Interest { watched, visibility, follows_lines } = &self.interest;
        let function = (is_generated || watched.is_some() || visibility.is_some()).then(describe).flatten();
        let is_hidden = role == Role::Thunk
            || visibility
                .as_ref()
                .zip(function.as_ref())
                .is_some_and(|(visibility, function)| visibility.hides(function));
        let is_watched = !is_hidden
            && watched.as_ref().zip(function.as_ref()).is_some_and(|(pattern, function)| pattern.matches(function));
        // The property tests decode their own program, which CI builds without DWARF.
        #[cfg(test)]
        let has_lines = has_lines || !id.0.is_multiple_of(4);
        let has_sites = has_lines && *follows_lines && !is_hidden;
        let number = FunctionNumber(self.by_number.len() as u32);
        self.by_number.push(MetFunction { id, number, row: number, is_hidden, is_watched, has_sites });
        if let Some(function) = function.filter(|function| function.has_tiers() && !is_hidden) {
            self.by_number[number.index()].row = *self.rows_of_tiers.entry(function.name.text).or_insert_with(|| {
                self.by_number.push(MetFunction::default());
                FunctionNumber(number.0 + 1)
            });
        }
        self.numbers.insert(id, number);
        number
    }
}

impl Index<FunctionNumber> for MetFunctions {
    type Output = MetFunction;

    #[inline]
    fn index(&self, number: FunctionNumber) -> &MetFunction {
        &self.by_number[number.index()]
    }
}
