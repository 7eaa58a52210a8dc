//! Turns a symbol into a name that people can read, within bounds on size and time.

use std::fmt::{self, Write};
use std::sync::Arc;

use super::language::Language;
use super::script;
use super::spelling::Spelling;
use crate::stream::printable;

/// No name has more bytes than this.
const MAX_LENGTH: usize = 4000;
/// Demangling stops after so many bytes. A symbol of 256 can stand for a name of 100 MB.
const MAX_DEMANGLED: usize = 128 << 10;
/// Comes before the checksum that ends an abridged name.
const ABRIDGED: &str = "… #";

/// All text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub text: Arc<str>,
    pub language: Language,
    /// As the symbol table has it, if that differs.
    pub symbol: Option<String>,
}

/// Fails the writing once it is full.
#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_DEMANGLED { Err(fmt::Error) } else { Ok(()) }
    }
}

impl Name {
    pub fn plain(text: String) -> Name {
        Name { text: text.into(), language: Language::Other, symbol: None }
    }

    pub fn of_symbol(symbol: &[u8]) -> Name {
        // A full symbol table may append the version: `memcpy@@GLIBC_2.14`.
        let is_plain = |name: &&[u8]| !name.is_empty() && !name.contains(&b' ');
        let unversioned = symbol.split(|&byte| byte == b'@').next().filter(is_plain).unwrap_or(symbol);
        let of_script = str::from_utf8(symbol).ok().and_then(script::read);
        let (text, language) = match of_script.or_else(|| str::from_utf8(unversioned).ok().and_then(demangle)) {
            Some((text, language)) => (printable(text.as_bytes()), language),
            None => (printable(unversioned), Language::Other),
        };
        let text = if text.len() > MAX_LENGTH { abridge(&text, language, symbol) } else { text };
        let symbol = (text.as_bytes() != symbol && symbol.len() <= MAX_DEMANGLED).then(|| printable(symbol));
        Name { text: text.into(), language, symbol }
    }

    /// One that DWARF spells out, for lack of a symbol.
    pub fn of_source(source: &[u8], language: Language) -> Name {
        let text = printable(&source[..source.len().min(MAX_DEMANGLED)]);
        let text = if text.len() > MAX_LENGTH { abridge(&text, language, source) } else { text };
        Name { text: text.into(), language, symbol: None }
    }

    /// As short as it can be spelled, even if other functions read the same.
    pub fn shortest(&self) -> String {
        Spelling { templates: 0, has_parameters: false, has_clone_suffix: true }.apply(&self.text, self.language)
    }

    /// The text, less what marks it as abridged.
    pub fn without_checksum(&self) -> &str {
        self.text.rsplit_once(ABRIDGED).map_or(&self.text, |(text, _)| text)
    }

    /// The name of something that stands for the function, such as its PLT stub.
    pub fn with_suffix(self, suffix: &str) -> Name {
        Name { text: format!("{}{suffix}", self.text).into(), symbol: None, ..self }
    }
}

fn demangle(symbol: &str) -> Option<(String, Language)> {
    let mut out = Bounded::default();
    let (written, language) = match rustc_demangle::try_demangle(symbol) {
        // A C++ name in a namespace looks like a Rust one until its parameters follow.
        Ok(rust) => (write!(out, "{rust:#}"), Language::Rust),
        Err(_) if symbol.starts_with("_Z") => {
            (cpp_demangle::Symbol::new(symbol).ok()?.structured_demangle(&mut out, &Default::default()), Language::Cpp)
        }
        Err(_) => return None,
    };
    (written.is_ok() || out.0.len() > MAX_DEMANGLED).then_some((out.0, language))
}

/// Leaves out the deepest template arguments, and then the end. A checksum keeps two such names apart.
fn abridge(text: &str, language: Language, symbol: &[u8]) -> String {
    let suffix = format!("{ABRIDGED}{:08x}", crc32fast::hash(symbol));
    let room = MAX_LENGTH - suffix.len();
    let spell = |templates| Spelling { templates, has_parameters: true, has_clone_suffix: true }.apply(text, language);
    let shorter = [3, 2, 1].into_iter().map(spell).find(|shorter| shorter.len() <= room).unwrap_or_else(|| spell(0));
    format!("{}{suffix}", &shorter[..shorter.floor_char_boundary(room)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_the_source() {
        let demangle = |symbol: &[u8]| Name::of_symbol(symbol).text.to_string();
        // The right sides are what c++filt prints, less Rust's hash.
        assert_eq!(demangle(b"_ZN5shape4areaEii"), "shape::area(int, int)");
        assert_eq!(demangle(b"_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle(b"_RNvCs15kBYyAo9fc_7mycrate7example"), "mycrate::example");
        assert_eq!(demangle(b"memcpy@@GLIBC_2.14"), "memcpy");
        assert_eq!(demangle(b"f"), "f");
    }

    #[test]
    fn long_names_are_cut_and_stay_apart() {
        let [a, b] = ["a", "b"].map(|end| Name::of_symbol(("é".repeat(MAX_LENGTH) + end).as_bytes()).text);
        assert!(a.len() <= MAX_LENGTH && a.starts_with("éé") && a != b);
    }
}
