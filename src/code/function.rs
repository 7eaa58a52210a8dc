//! A function as people know it.

use super::language::Language;
use super::name::Name;
use super::place::Space;
use super::role::Role;
use crate::stream::BuildId;
use crate::units::ObjectAddress;

/// All text is safe to print.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// `object+offset` where there is no symbol.
    pub name: Name,
    pub aliases: Vec<Alias>,
    pub object: String,
    pub build_id: Option<BuildId>,
    pub address: ObjectAddress,
    pub section: Option<String>,
    pub space: Space,
    pub role: Role,
    /// Whether the compiler split it off another function, which jumps to it without calling it.
    pub is_cold_part: bool,
    /// Whether it stands for the copies of a function within others. It then has no address, and no calls.
    pub is_inlined: bool,
    /// Whether its code may have changed without a gap to say so.
    pub is_unwatched: bool,
    /// Whether its work counts for its nearest shown caller. That of a thunk always does.
    pub is_hidden: bool,
}

/// Another name by which a function is called.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Alias {
    pub name: Name,
    /// Whether it is an IFUNC whose resolver can choose the function. If not, it is a symbol at the same address.
    pub is_ifunc: bool,
}

impl Function {
    /// The name, with the space unless that is the host's user space.
    pub fn label(&self) -> String {
        match self.space {
            _ if self.is_inlined => format!("{} [inlined]", self.name.text),
            Space::User => self.name.text.to_string(),
            space => format!("{} [{}]", self.name.text, space.name()),
        }
    }

    pub fn is_plt_stub(&self) -> bool {
        self.name.text.ends_with(super::spelling::STUB_SUFFIX)
    }

    pub fn is_script(&self) -> bool {
        self.name.language.is_script()
    }

    /// Whether V8 has other code for it, in other tiers. All of those have the same name, and are one function.
    pub fn has_tiers(&self) -> bool {
        self.name.language == Language::JavaScript
    }

    /// Whether it only leads from a caller to a callee, as a PLT stub does.
    pub fn is_plumbing(&self) -> bool {
        const V8_PLUMBING: [&str; 3] = ["Trampoline", "Call_Receiver", "CallFunction_Receiver"];
        matches!(self.role, Role::Thunk | Role::Stub | Role::Binder)
            || self.is_plt_stub()
            || *self.name.text == *"py_trampoline_evaluator"
            || self.name.text.starts_with("_dl_runtime_resolve")
            || (self.name.text.starts_with("Builtin") && V8_PLUMBING.iter().any(|part| self.name.text.contains(part)))
    }

    pub fn alias_names(&self) -> Vec<String> {
        self.aliases.iter().map(|alias| alias.name.text.to_string()).collect()
    }

    /// Says why its calls may be more or fewer than the source's name suggests.
    pub fn note(&self) -> Option<String> {
        const MAX_NAMES: usize = 6;
        if self.name.language != Language::Go && !self.is_script() && self.name.text.contains(".part.") {
            return Some(format!(
                "{} is a part of a function; calls that end in the rest, which may be inlined, are not its own",
                self.label()
            ));
        }
        let list = |is_ifunc: bool| {
            let names: Vec<&str> =
                self.aliases.iter().filter(|alias| alias.is_ifunc == is_ifunc).map(|alias| &*alias.name.text).collect();
            let more = (names.len() > MAX_NAMES).then(|| format!(" and {} more", names.len() - MAX_NAMES));
            (!names.is_empty()).then(|| names[..names.len().min(MAX_NAMES)].join(", ") + &more.unwrap_or_default())
        };
        let same =
            list(false).map(|names| format!("is one function with {names}, folded or aliased to the same address"));
        let chosen = list(true).map(|names| format!("is the implementation of the IFUNC {names}"));
        let facts: Vec<String> = same.into_iter().chain(chosen).collect();
        (!facts.is_empty())
            .then(|| format!("{} {}; calls by any of these names count", self.label(), facts.join(", and ")))
    }
}
