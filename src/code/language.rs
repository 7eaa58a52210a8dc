//! The languages whose names have rules of their own.

/// Says how a name is built, and so how it can be shortened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Language {
    Cpp,
    Rust,
    Go,
    Python,
    JavaScript,
    #[default]
    Other,
}

impl Language {
    /// The pattern that names all of a script's functions, and what the language is called.
    pub fn of_script(self) -> Option<(&'static str, &'static str)> {
        match self {
            Language::Python => Some(("py::*", "Python")),
            Language::JavaScript => Some(("JS:*", "JavaScript")),
            _ => None,
        }
    }

    pub fn is_script(self) -> bool {
        self.of_script().is_some()
    }
}
