//! Which frames are shown: `--hide` and `--only`. A hidden frame's work goes to its nearest shown caller.

use super::function::Function;
use super::pattern::Pattern;

#[derive(Debug)]
pub struct Visibility {
    pub hide: Vec<Pattern>,
    /// An empty list leaves nothing out.
    pub only: Vec<Pattern>,
}

impl Visibility {
    /// Plumbing is hidden too. A PLT stub would otherwise get all the work of a hidden library.
    pub fn hides(&self, function: &Function) -> bool {
        let names = |pattern: &Pattern| pattern.matches(function) || pattern.matches_object(&function.object);
        function.is_plumbing() || self.hide.iter().any(names) || !(self.only.is_empty() || self.only.iter().any(names))
    }
}
