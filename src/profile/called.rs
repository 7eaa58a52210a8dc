//! Tells a function that is called in the ordinary way from a signal handler.

use crate::code::{Catalog, FunctionId};

/// The functions that the flow has called, by the index of their ids.
#[derive(Debug, Default)]
pub struct Called(Vec<bool>);

impl Called {
    #[inline]
    pub fn note(&mut self, function: FunctionId, calls: u64) {
        let index = function.index() as usize;
        if self.0.len() <= index {
            self.0.resize(index + 1, false);
        }
        self.0[index] |= calls != 0;
    }

    /// Whether `callee` has been called, and `caller` has an instruction that could have done it.
    pub fn is_ordinary(&self, caller: FunctionId, callee: FunctionId, catalog: &mut Catalog) -> bool {
        self.0.get(callee.index() as usize) == Some(&true) && catalog.may_call(caller, callee)
    }
}
