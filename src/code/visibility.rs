//! Which frames are shown: `--hide` and `--only`. A hidden frame's work goes to its nearest shown caller.

use super::function::Function;
use super::pattern::Pattern;
use super::place::Space;

#[derive(Debug)]
pub struct Visibility {
    pub hide: Vec<Pattern>,
    /// An empty list leaves nothing out.
    pub only: Vec<Pattern>,
}

impl Visibility {
    /// Whether `pattern` gives `function`, its object, or its space if that is not the host's user space.
    pub fn names(pattern: &Pattern, function: &Function) -> bool {
        let is_space = function.space != Space::User && pattern.text == function.space.name();
        is_space || pattern.matches(function) || pattern.matches_object(&function.object)
    }

    /// Plumbing is hidden too. A PLT stub would otherwise get all the work of a hidden library.
    pub fn hides(&self, function: &Function) -> bool {
        let names = |pattern| Visibility::names(pattern, function);
        function.is_plumbing() || self.hide.iter().any(names) || !(self.only.is_empty() || self.only.iter().any(names))
    }
}
