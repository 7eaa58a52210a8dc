//! What a user types to name functions. Every flag and command that takes a FUNCTION goes through this.

use wildmatch::WildMatch;

use super::function::Function;
use super::language::Language;
use super::name::Name;
use super::script;
use super::spelling::Spelling;

#[derive(Clone, Debug)]
pub struct Pattern {
    pub text: String,
    kind: Kind,
}

#[derive(Clone, Debug)]
enum Kind {
    /// One function's name, as a report has it.
    Exact,
    /// Any spelling of any name. Spaces do not count.
    Typed {
        glob: WildMatch,
        /// The longest word, which a name must hold for its spellings to be worth trying.
        word: String,
    },
}

/// Stands for a star that is part of a name, and no wildcard.
const STAR: &str = "\u{1}";

/// Spaces do not count, and nor does Rust's `::` before type arguments.
fn normalised(text: &str) -> String {
    text.replace(' ', "").replace("::<", "<")
}

/// Tells the stars of pointers and operators from wildcards, and puts `const` after its type, as demanglers do.
fn as_glob(typed: &str) -> String {
    let mut glob = String::new();
    let mut depth = 0;
    let mut owes_const = false;
    let mut rest = typed;
    while let Some(character) = rest.chars().next() {
        if depth != 0
            && glob.trim_end().ends_with(['(', '<', ','])
            && let Some(after) = rest.strip_prefix("const ")
        {
            (owes_const, rest) = (true, after);
            continue;
        }
        if matches!(character, '*' | '&' | ',' | ')' | '>') && std::mem::take(&mut owes_const) {
            glob.push_str("const");
        }
        rest = &rest[character.len_utf8()..];
        let is_whole_argument = glob.ends_with(['(', '<']) && rest.starts_with([')', '>']);
        match character {
            '*' if glob.ends_with("operator") || (depth != 0 && !is_whole_argument && !rest.is_empty()) => {
                glob.push_str(STAR)
            }
            _ => glob.push(character),
        }
        depth = match character {
            '(' | '<' => depth + 1,
            ')' | '>' => usize::saturating_sub(depth, 1),
            _ => depth,
        };
    }
    normalised(&glob)
}

impl From<&str> for Pattern {
    fn from(text: &str) -> Pattern {
        let words = text.split(|character: char| !character.is_alphanumeric() && character != '_');
        let word = words.max_by_key(|word| word.len()).unwrap_or_default().to_owned();
        Pattern { text: text.to_owned(), kind: Kind::Typed { glob: WildMatch::new(&as_glob(text)), word } }
    }
}

impl Pattern {
    pub fn exact(name: &str) -> Pattern {
        Pattern { text: name.to_owned(), kind: Kind::Exact }
    }

    pub fn matches(&self, function: &Function) -> bool {
        let aliases = function.aliases.iter().filter(|_| !matches!(self.kind, Kind::Exact));
        self.matches_name(&function.name) || aliases.into_iter().any(|alias| self.matches_name(&alias.name))
    }

    pub fn matches_name(&self, name: &Name) -> bool {
        let Kind::Typed { glob, word } = &self.kind else { return *name.text == self.text };
        let mut written = [Some(&*name.text), name.symbol.as_deref()].into_iter().flatten();
        if !written.clone().any(|text| text.contains(word)) {
            return false;
        }
        let fits = |text: &str| text == self.text || glob.matches(&normalised(text).replace('*', STAR));
        written.any(fits) || spellings(name).any(|spelled| fits(&spelled))
    }

    /// Whether it gives the object at `path`: by that, by its file's name, or by the part of that before `.so`.
    /// A glob must look like a file's name, or one that is meant for functions could take a whole program.
    pub fn matches_object(&self, path: &str) -> bool {
        let file = path.rsplit('/').next().unwrap_or_default();
        let names = [path, file, file.split(".so").next().unwrap_or_default()];
        let is_like_file = ["/", ".so", ".ko", "["].iter().any(|part| self.text.contains(part));
        match &self.kind {
            Kind::Typed { glob, .. } if is_like_file => names.iter().any(|name| glob.matches(&normalised(name))),
            _ => names.contains(&&*self.text),
        }
    }

    /// Whether it gives `name` whole, and not only what a compiler's clone of that has in common with it.
    pub fn is_whole_name_of(&self, name: &Name) -> bool {
        let bare = name.text.rsplit_once('(').map(|(bare, _)| bare).filter(|_| !name.text.ends_with(']'));
        [Some(&*name.text), name.symbol.as_deref(), bare].contains(&Some(&self.text))
    }
}

/// The ways in which a programmer may write `name`.
fn spellings(name: &Name) -> impl Iterator<Item = String> {
    let rungs = if matches!(name.language, Language::Cpp | Language::Rust) { usize::MAX } else { 1 };
    let both = |spelling| [spelling, Spelling { has_clone_suffix: false, ..spelling }];
    let text = name.without_checksum();
    let spelled = Spelling::ladder().take(rungs).flat_map(both).map(|spelling| spelling.apply(text, name.language));
    spelled.flat_map(move |spelled| {
        let mut all = match name.language {
            Language::Cpp => {
                let visible = spelled.replace("(anonymous namespace)::", "");
                vec![visible.trim_end_matches([' ', '&']).trim_end_matches(" const").to_owned(), visible]
            }
            Language::Go => go_spellings(&spelled),
            Language::Python | Language::JavaScript => script::spellings(text, name.language),
            Language::Rust | Language::Other => Vec::new(),
        };
        all.push(spelled);
        all
    })
}

/// `net/http.(*conn).serve` is also `http.(*conn).serve`, and either can have `conn.serve`. Type arguments can go.
fn go_spellings(name: &str) -> Vec<String> {
    let generic = name.find('[').zip(name.rfind(']')).filter(|(open, close)| open < close);
    let name = generic.map_or(name.to_owned(), |(open, close)| [&name[..open], &name[close + 1..]].concat());
    let local = name.rsplit('/').next().unwrap_or_default().to_owned();
    [name, local].into_iter().flat_map(|name| [name.replace("(*", "").replace(')', ""), name]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(typed: &str, symbol: &str) -> bool {
        Pattern::from(typed).matches_name(&Name::of_symbol(symbol.as_bytes()))
    }

    #[test]
    fn what_a_programmer_types_finds_the_function() {
        // c++filt: int shape::twice<int>(int), and shape::box<int>::name[abi:cxx11](char const*) const
        let [twice, name] = ["_ZN5shape5twiceIiEET_S1_", "_ZNK5shape3boxIiE4nameB5cxx11EPKc"];
        for (typed, symbol) in [
            ("shape::twice", twice),
            ("shape::twice<int>", twice),
            ("shape::twice(int)", twice),
            ("int shape::twice<int>(int)", twice),
            (twice, twice),
            ("shape::tw*", twice),
            ("shape::box::name", name),
            ("shape::box<int>::name(char const *)", name),
            ("shape::box::name(const char*)", name),
            ("shape::box::name(*)", name),
            ("hidden", "_ZN12_GLOBAL__N_16hiddenEv"),
            ("shape::area", "_ZN5shape4areaEii.isra.0"),
            ("cloned", "cloned.constprop.0.isra.0"),
            ("cloned", "cloned.part.12"),
            ("cloned", "cloned.llvm.1234567"),
            ("core::fmt::write", "_ZN4core3fmt5write17h0123456789abcdefE.llvm.42"),
        ] {
            assert!(finds(typed, symbol), "{typed}");
        }
    }

    #[test]
    fn it_finds_no_other_function() {
        for (typed, symbol) in [
            ("twice", "_ZN5shape5twiceIiEET_S1_"),
            ("shape::twice<long>", "_ZN5shape5twiceIiEET_S1_"),
            ("cloned.part.1", "cloned.part.12"),
            ("clone", "cloned.part.12"),
            ("main", "main.handle"),
            ("p(char*)", "_Z1pc"),
            ("W::operator*", "_ZN1WmLEi"),
            ("multi", "_Z5multii.resolver"),
            ("f", "_ZZ1fvENKUlvE_clEv"),
        ] {
            assert!(!finds(typed, symbol), "{typed}");
        }
    }

    #[test]
    fn a_go_method_needs_no_path_and_no_star() {
        let go = |text: &str| Name { language: Language::Go, ..Name::plain(text.into()) };
        assert!(Pattern::from("http.conn.serve").matches_name(&go("net/http.(*conn).serve")));
        assert!(Pattern::from("main.Map").matches_name(&go("main.Map[go.shape.int_0]")));
        assert!(Pattern::from("runtime.futex").matches_name(&go("runtime.futex.abi0")));
        assert!(!Pattern::from("main").matches_name(&go("main.cold")));
    }
}
