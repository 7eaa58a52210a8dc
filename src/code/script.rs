//! The names that CPython and V8 give to the code of a script's functions.
//!
//! CPython writes `py::QUALNAME:PATH`. V8 writes `JS:*NAME PATH:LINE:COLUMN`, with a sign for the compiler's tier.

use super::language::Language;

const PYTHON: &str = "py::";
const JAVASCRIPT: &str = "JS:";
/// Those of Node 20 and later, and of earlier releases.
const V8_TAGS: [&str; 6] = [JAVASCRIPT, "LazyCompile:", "Function:", "InterpretedFunction:", "Script:", "Eval:"];
/// Ignition, Sparkplug, Maglev and TurboFan.
const V8_TIERS: [char; 4] = ['~', '^', '+', '*'];

/// The name that `symbol` stands for, if it is a script's function. All of V8's tiers get the same.
pub fn read(symbol: &str) -> Option<(String, Language)> {
    if symbol.starts_with(PYTHON) {
        return Some((symbol.to_owned(), Language::Python));
    }
    let (tag, rest) = V8_TAGS.into_iter().find_map(|tag| Some((tag, symbol.strip_prefix(tag)?)))?;
    let rest = rest.strip_prefix(V8_TIERS).or((tag == "InterpretedFunction:").then_some(rest))?;
    // A quote marks code that is specialised for one closure.
    Some((format!("{JAVASCRIPT}{}", rest.strip_prefix('\'').unwrap_or(rest)), Language::JavaScript))
}

/// A name as `read` gives it, in parts.
struct Parts<'a> {
    prefix: &'static str,
    function: &'a str,
    separator: char,
    place: &'a str,
}

impl Parts<'_> {
    fn of(name: &str, language: Language) -> Parts<'_> {
        let (prefix, separator) = if language == Language::Python { (PYTHON, ':') } else { (JAVASCRIPT, ' ') };
        let rest = name.strip_prefix(prefix).unwrap_or(name);
        // A getter's name has a space, and so can a path.
        let end = match language {
            Language::Python => rest.find(separator),
            _ => rest.find(" /").or_else(|| rest.find(" file:")).or_else(|| rest.rfind(separator)),
        };
        let (function, place) = end.map_or((rest, ""), |end| (&rest[..end], &rest[end + 1..]));
        Parts { prefix, function, separator, place }
    }

    fn without_directory(&self) -> String {
        let Parts { function, separator, place, .. } = self;
        let is_path = is_place(place) && !place.starts_with("node:");
        let file = place.rsplit('/').next().filter(|_| is_path).unwrap_or(place);
        if file.is_empty() { function.to_string() } else { format!("{function}{separator}{file}") }
    }
}

/// `name` with its file's name in place of the path.
pub fn shortened(name: &str, language: Language) -> String {
    let parts = Parts::of(name, language);
    format!("{}{}", parts.prefix, parts.without_directory())
}

/// The file of the function that V8 has called `symbol`.
pub fn file_of_v8(symbol: &str) -> Option<String> {
    let (name, language) = read(symbol).filter(|&(_, language)| language == Language::JavaScript)?;
    Parts::of(&name, language).place.rsplitn(3, ':').nth(2).map(str::to_owned)
}

/// Whether it looks like a script's path or URL.
pub fn is_place(text: &str) -> bool {
    ["/", "file:", "node:"].iter().any(|start| text.starts_with(start))
}

/// The other ways in which a programmer may write `name`.
pub fn spellings(name: &str, language: Language) -> Vec<String> {
    let parts = Parts::of(name, language);
    let bare = [parts.function.to_owned(), parts.without_directory()];
    bare.into_iter().flat_map(|bare| [format!("{}{bare}", parts.prefix), bare]).collect()
}

#[cfg(test)]
mod tests {
    use crate::code::{Name, Pattern};

    fn name(symbol: &str) -> Name {
        Name::of_symbol(symbol.as_bytes())
    }

    #[test]
    fn the_tiers_of_a_function_have_one_name() {
        for tier in ["JS:~", "JS:^", "JS:+", "JS:*", "JS:*'", "LazyCompile:*", "InterpretedFunction:"] {
            assert_eq!(&*name(&format!("{tier}hot /srv/a.js:1:13")).text, "JS:hot /srv/a.js:1:13");
        }
        assert_eq!(name("JS:*get size /my apps/a.js:4:2").shortest(), "JS:get size a.js:4:2");
        assert_eq!(name("py::Cache.get:/srv/@team/app.py").shortest(), "py::Cache.get:app.py");
    }

    #[test]
    fn a_function_is_found_as_its_source_names_it() {
        let finds = |typed: &str, symbol: &str| Pattern::from(typed).matches_name(&name(symbol));
        for typed in ["dedupe", "py::dedupe", "dedupe:app.py", "py::dedupe:app.py", "py::dedupe:/srv/app.py", "py::*"] {
            assert!(finds(typed, "py::dedupe:/srv/app.py"), "{typed}");
        }
        for typed in ["hot", "JS:hot", "JS:*", "JS:*hot /srv/a.js:1:13"] {
            assert!(finds(typed, "JS:*hot /srv/a.js:1:13"), "{typed}");
        }
        assert!(!finds("app.py", "py::dedupe:/srv/app.py") && !finds("dedupe:b.py", "py::dedupe:/srv/app.py"));
    }
}
