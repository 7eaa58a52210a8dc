//! Spells a demangled name with more or less of its detail.

use super::language::Language;

/// After the name of the function that an IFUNC's resolver chooses.
pub const RESOLVER_SUFFIX: &str = " [resolver]";
pub const STUB_SUFFIX: &str = "@plt";
const ANONYMOUS: &str = "anonymous namespace";
/// Brackets that nest deeper are left as they are.
const MAX_NESTING: usize = 64;

/// No spelling has a return type or an ABI tag.
#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    /// How many levels of template arguments it has.
    pub templates: usize,
    pub has_parameters: bool,
    /// Whether it says which of the compiler's copies of the function this is, as in `.constprop.0`.
    pub has_clone_suffix: bool,
}

/// A stretch of a name outside any brackets, or all that one pair of them holds.
#[derive(Clone, Copy, Debug)]
enum Component<'a> {
    Text(&'a str),
    Group(char, &'a str),
}

impl Spelling {
    /// From the shortest on.
    pub fn ladder() -> impl Iterator<Item = Spelling> {
        let both = |templates| {
            [false, true].map(|has_parameters| Spelling { templates, has_parameters, has_clone_suffix: true })
        };
        [0, 1, 2, MAX_NESTING].into_iter().flat_map(both)
    }

    pub fn apply(self, name: &str, language: Language) -> String {
        let suffix = [STUB_SUFFIX, RESOLVER_SUFFIX].into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or("");
        let name = &name[..name.len() - suffix.len()];
        let mut out = String::new();
        match language {
            Language::Cpp => self.write_cpp(&without_return_type(parts(name)), 0, 0, &mut out),
            Language::Rust => self.write_rust(self.unclone(name), 0, 0, &mut out),
            Language::Go if !self.has_clone_suffix => out.push_str(name.strip_suffix(".abi0").unwrap_or(name)),
            Language::Go => out.push_str(name),
            Language::Python | Language::JavaScript if self.has_parameters => out.push_str(name),
            Language::Python | Language::JavaScript => out.push_str(&super::script::shortened(name, language)),
            Language::Other => out.push_str(self.unclone(name)),
        }
        out + suffix
    }

    fn unclone(self, name: &str) -> &str {
        const KINDS: [&str; 9] =
            ["constprop", "isra", "part", "cold", "llvm", "lto_priv", "localalias", "specialized", "__uniq"];
        let is_suffix = |word: &str| KINDS.contains(&word) || word.bytes().all(|byte| byte.is_ascii_digit());
        let mut rest = name;
        while !self.has_clone_suffix
            && let Some((before, _)) =
                rest.rsplit_once('.').filter(|(before, last)| !before.is_empty() && is_suffix(last))
        {
            rest = before;
        }
        rest
    }

    /// `level` counts the template arguments that `parts` lie in, and `nesting` all brackets.
    fn write_cpp(self, all: &[Component<'_>], level: usize, nesting: usize, out: &mut String) {
        let mut follows_dropped_parameters = false;
        for &part in all {
            let nest = |spelling: Spelling, open: char, inner: &str, level: usize, out: &mut String| {
                out.push(open);
                match nesting < MAX_NESTING {
                    true => spelling.write_cpp(&parts(inner), level, nesting + 1, out),
                    false => out.push_str(inner),
                }
                out.truncate(out.trim_end().len());
                out.push(closer(open));
            };
            let whole = Spelling { has_parameters: true, ..self };
            match part {
                // Qualifiers go with the parameters. A local name or a lambda's number may follow.
                Component::Text(text) if std::mem::take(&mut follows_dropped_parameters) => {
                    out.push_str(text.find([':', '#']).map_or("", |start| &text[start..]));
                }
                Component::Text(text) => out.push_str(text),
                Component::Group('[', inner) if inner.starts_with("abi:") => {}
                Component::Group('[', inner) if let Some(suffix) = inner.strip_prefix("clone ") => {
                    out.truncate(out.trim_end().len());
                    out.push_str(if self.has_clone_suffix || suffix == ".resolver" { suffix } else { "" });
                }
                Component::Group('(', inner) if !self.has_parameters && inner != ANONYMOUS => {
                    follows_dropped_parameters = true
                }
                Component::Group('<', _) if self.templates == 0 => out.truncate(out.trim_end().len()),
                Component::Group('<', _) if level == self.templates => out.push_str("<…>"),
                Component::Group('<', inner) => nest(whole, '<', inner, level + 1, out),
                Component::Group('{', inner) if inner.starts_with("lambda") => nest(self, '{', inner, level, out),
                Component::Group(open, inner) => nest(whole, open, inner, level, out),
            }
        }
    }

    fn write_rust(self, name: &str, level: usize, nesting: usize, out: &mut String) {
        if nesting == MAX_NESTING {
            return out.push_str(name);
        }
        for (index, part) in parts(name).into_iter().enumerate() {
            match part {
                Component::Text(text) => out.push_str(text),
                // The type that a method is of: `<Type as Trait>::method` or `module::<impl Trait for Type>::method`.
                Component::Group('<', inner) if index == 0 || inner.starts_with("impl ") => {
                    let is_bare = !self.has_parameters;
                    out.extend((!is_bare).then_some('<'));
                    self.write_rust(if is_bare { self_type(inner) } else { inner }, level, nesting + 1, out);
                    out.extend((!is_bare).then_some('>'));
                }
                Component::Group('<', _) if self.templates == 0 => out.truncate(out.trim_end_matches("::").len()),
                Component::Group('<', _) if level == self.templates => out.push_str("<…>"),
                Component::Group(open, inner) => {
                    out.push(open);
                    self.write_rust(inner, level + usize::from(open == '<'), nesting + 1, out);
                    out.push(closer(open));
                }
            }
        }
    }
}

/// `Type` in `Type as Trait`, in `impl Trait for Type` and in `impl Type`.
fn self_type(path: &str) -> &str {
    let position = |word: &str| {
        let is_outside = |&(at, _): &(usize, &str)| {
            let before = path[..at].replace("->", "");
            before.matches('<').count() == before.matches('>').count()
        };
        path.match_indices(word).find(is_outside).map(|(at, _)| at)
    };
    match path.strip_prefix("impl ") {
        Some(rest) => position(" for ").map_or(rest, |at| &path[at + " for ".len()..]),
        None => &path[..position(" as ").unwrap_or(path.len())],
    }
}

/// Only a template's name has one. It ends at the last space before the function's own name.
fn without_return_type(mut parts: Vec<Component<'_>>) -> Vec<Component<'_>> {
    let mut name_start = None;
    for (index, &part) in parts.iter().enumerate() {
        match part {
            Component::Text(text) => {
                let operator = operator_at(text);
                let space = text[..operator.unwrap_or(text.len())].rfind(' ');
                name_start = space.map(|space| (index, &text[space + 1..])).or(name_start);
                if operator.is_some() {
                    break;
                }
            }
            Component::Group('(', inner) => {
                let is_decltype = matches!(parts[..index].last(), Some(Component::Text(text)) if text.trim_end().ends_with("decltype"));
                if inner != ANONYMOUS && !is_decltype {
                    break;
                }
            }
            Component::Group(..) => {}
        }
    }
    if let Some((index, rest)) = name_start {
        parts.splice(..=index, [Component::Text(rest)]);
    }
    parts
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Where the keyword `operator` is in `text`.
fn operator_at(text: &str) -> Option<usize> {
    let is_keyword =
        |&at: &usize| !text[..at].ends_with(is_in_word) && !text[at + "operator".len()..].starts_with(is_in_word);
    text.match_indices("operator").map(|(at, _)| at).find(is_keyword)
}

fn closer(open: char) -> char {
    match open {
        '<' => '>',
        '(' => ')',
        '[' => ']',
        _ => '}',
    }
}

/// A group that is never closed, as in a name that has been cut, holds all the rest.
fn parts(text: &str) -> Vec<Component<'_>> {
    /// The operators that look like brackets, the longest first.
    const OPERATORS: [&str; 14] =
        [" delete[]", " new[]", "<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "()", "[]", "<", ">"];
    let mut parts = Vec::new();
    let mut open = Vec::<char>::new();
    let mut start = 0;
    let mut skipped_until = 0;
    for (at, character) in text.char_indices() {
        let (before, rest) = text.split_at(at);
        if at < skipped_until {
            continue;
        }
        match character {
            'o' if let Some(after) = rest.strip_prefix("operator").filter(|_| !before.ends_with(is_in_word)) => {
                let sign = OPERATORS.iter().find(|&sign| after.starts_with(sign));
                skipped_until = at + "operator".len() + sign.map_or(0, |sign| sign.len());
            }
            '<' | '(' | '[' | '{' => {
                if open.is_empty() {
                    parts.extend((start < at).then(|| Component::Text(&text[start..at])));
                    start = at + 1;
                }
                open.push(character);
            }
            // Comparisons in a template's arguments are in parentheses, and `->` is an arrow.
            '>' if open.last() != Some(&'<') || before.ends_with('-') => {}
            '>' | ')' | ']' | '}' if let Some(depth) = open.iter().rposition(|&open| closer(open) == character) => {
                if depth == 0 {
                    parts.push(Component::Group(open[0], &text[start..at]));
                    start = at + 1;
                }
                open.truncate(depth);
            }
            _ => {}
        }
    }
    parts.extend(match open.first() {
        Some(&open) => Some(Component::Group(open, &text[start..])),
        None => (start < text.len()).then(|| Component::Text(&text[start..])),
    });
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shortest(name: &str, language: Language) -> String {
        Spelling::ladder().next().unwrap().apply(name, language)
    }

    #[test]
    fn the_shortest_cpp_name_is_that_of_the_source() {
        for (name, short) in [
            ("shape::area(int, int) const", "shape::area"),
            ("std::vector<int, std::allocator<int> > make<int>(int)", "make"),
            ("unsigned long const* a::b<char>::c<int>(int) const &", "a::b::c"),
            ("decltype ((a)>(b)) max<int>(int)", "max"),
            ("text::name[abi:cxx11](int) [clone .constprop.0] [clone .cold]", "text::name.constprop.0.cold"),
            ("(anonymous namespace)::f(int)", "(anonymous namespace)::f"),
            ("bool operator< <int>(a<int>, a<int>)", "operator<"),
            ("a<int>::operator>>=(int)", "a::operator>>="),
            ("a::operator->() const", "a::operator->"),
            ("a::operator unsigned long() const", "a::operator unsigned long"),
            ("operator new[](unsigned long)@plt", "operator new[]@plt"),
            ("f(int) const::{lambda(int)#2}::operator()(int) const", "f::{lambda#2}::operator()"),
            ("my_operator<int>::run(int)", "my_operator::run"),
            ("{virtual override thunk({offset(-16)}, a::f())}", "{virtual override thunk({offset(-16)}, a::f())}"),
            ("a<b<c", "a"),
        ] {
            assert_eq!(shortest(name, Language::Cpp), short);
        }
    }

    #[test]
    fn the_shortest_rust_name_is_a_plain_path() {
        for (name, short) in [
            ("<alloc::vec::Vec<T,A> as core::ops::drop::Drop>::drop", "alloc::vec::Vec::drop"),
            ("core::ptr::drop_in_place<alloc::boxed::Box<dyn Fn() -> u8>>", "core::ptr::drop_in_place"),
            ("core::fmt::num::<impl core::fmt::Debug for u32>::fmt", "core::fmt::num::u32::fmt"),
            ("app::parse::<u8>::{closure#0}", "app::parse::{closure#0}"),
            ("<app::Queue<u8>>::push", "app::Queue::push"),
            ("app::main::{{closure}}", "app::main::{{closure}}"),
        ] {
            assert_eq!(shortest(name, Language::Rust), short);
        }
    }
}
