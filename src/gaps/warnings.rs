//! The warnings of a profile or a listing. Both gather them here, so that they give the same ones.

use std::collections::BTreeSet;

use crate::code::Function;
use crate::stream::{MAX_WARNINGS, Warning};
use crate::units::Pid;

/// Lets each warning through once.
#[derive(Debug, Default)]
pub struct Warnings {
    seen: BTreeSet<Warning>,
    /// Those that have come since they were last cleared.
    new: BTreeSet<Warning>,
}

impl Warnings {
    /// False if it has come before, or too many others have.
    pub fn add(&mut self, warning: &Warning) -> bool {
        let is_new = self.seen.len() < MAX_WARNINGS && self.seen.insert(warning.clone());
        if is_new {
            self.new.insert(warning.clone());
        }
        is_new
    }

    pub fn texts(&self) -> Vec<String> {
        self.new.iter().map(Warning::to_string).collect()
    }

    /// They have been reported, and will not come again.
    pub fn mark_reported(&mut self) {
        self.new.clear();
    }
}

/// What follows from `function` having run, in the guest of `hypervisor` if there is one.
pub fn warning_of_function(function: &Function, hypervisor: Option<Pid>) -> Option<Warning> {
    function.is_unwatched.then(|| Warning::decoded_from_snapshot(&function.object, hypervisor))
}
