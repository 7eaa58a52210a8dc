//! Which functions have been called, by any thread. That tells an ordinary function from a signal handler.

use rustc_hash::FxHashMap;

use crate::code::{Catalog, FunctionId, Place};

/// The functions that the flow has called, by the index of their ids.
#[derive(Debug, Default)]
pub struct Called {
    functions: Vec<bool>,
    /// For each function, how many threads were interrupted between a call of it and its first instruction.
    interrupted: FxHashMap<FunctionId, u32>,
}

impl Called {
    #[inline]
    pub fn note(&mut self, function: FunctionId, calls: u64) {
        let index = function.index() as usize;
        if self.functions.len() <= index {
            self.functions.resize(index + 1, false);
        }
        self.functions[index] |= calls != 0;
    }

    /// Whether a run that starts `at` resumes a call that was interrupted before its first instruction, and so has been
    /// counted. This is for traces without MTC, in which threads that run the same code can be taken for each other.
    pub fn resumes_counted_call(&mut self, at: Place, left_at: Option<Place>) -> bool {
        let waiting = self.interrupted.get_mut(&at.function).filter(|waiting| at.is_entry() && **waiting != 0);
        let was_counted = waiting.map(|waiting| *waiting -= 1).is_some();
        if let Some(left_at) = left_at.filter(|left_at| left_at.is_entry()) {
            *self.interrupted.entry(left_at.function).or_default() += 1;
        }
        was_counted
    }

    /// Whether `callee` has been called, and `caller` has an instruction that could have done it.
    pub fn is_ordinary(&self, caller: FunctionId, callee: FunctionId, catalog: &mut Catalog) -> bool {
        self.functions.get(callee.index() as usize) == Some(&true) && catalog.may_call(caller, callee)
    }
}
