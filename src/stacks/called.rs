//! Tells a function that is called in the ordinary way from a signal handler.

use crate::code::{Catalog, FunctionId, Space};

/// The functions that the flow has called, by the index of their ids.
#[derive(Debug, Default)]
pub struct Called {
    functions: Vec<bool>,
    /// How many calls of user code there have been since this was last taken.
    pub in_user_code: u64,
}

impl Called {
    #[inline]
    pub fn note(&mut self, function: FunctionId, calls: u64) {
        let index = function.index() as usize;
        if self.functions.len() <= index {
            self.functions.resize(index + 1, false);
        }
        self.functions[index] |= calls != 0;
        self.in_user_code += if function.space() == Space::User { calls } else { 0 };
    }

    /// Whether `callee` has been called, and `caller` has an instruction that could have done it.
    pub fn is_ordinary(&self, caller: FunctionId, callee: FunctionId, catalog: &mut Catalog) -> bool {
        self.functions.get(callee.index() as usize) == Some(&true) && catalog.may_call(caller, callee)
    }
}
