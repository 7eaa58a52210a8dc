//! Why a name has found no function that ran.

use std::sync::Arc;

use super::dwarf::Inlined;
use super::name::Name;
use super::object::Object;
use super::pattern::Pattern;
use super::spelling::Spelling;
use crate::stream::printable_path;

const MAX_NEAREST: usize = 5;

/// Objects are given by their paths.
#[derive(Debug, PartialEq, Eq)]
pub enum Absence {
    /// There is such a function, and the debug information has no inlined copy of it.
    NotRun { object: String },
    /// It may have run as a part of other functions.
    Inlined { object: String, has_own_code: bool },
    NoSymbol {
        nearest: Vec<String>,
        /// A program in which it could have been inlined without our knowing. Libraries lack debug information as a
        /// rule, and seldom hold what is looked for.
        without_debug_info: Option<String>,
        /// How to get names for the scripts of an interpreter that has run.
        for_scripts: Option<&'static str>,
    },
}

impl Absence {
    /// This reads the symbols and the DWARF of all `objects`.
    pub fn of(pattern: &Pattern, objects: &[Arc<Object>]) -> Absence {
        let path = |object: &Object| printable_path(&object.path);
        let owner = objects.iter().find(|object| !object.search(pattern).is_empty());
        let mut without_debug_info = None;
        for object in owner.map_or(objects, std::slice::from_ref) {
            match object.debug_info() {
                Some(info) if info.has_inlined(|inlined| names_inlined(pattern, inlined)) => {
                    return Absence::Inlined { object: path(object), has_own_code: owner.is_some() };
                }
                None if is_program(object) => drop(without_debug_info.get_or_insert_with(|| path(object))),
                _ => {}
            }
        }
        match owner {
            Some(owner) => Absence::NotRun { object: path(owner) },
            None => Absence::NoSymbol {
                nearest: nearest(pattern, objects),
                without_debug_info,
                for_scripts: for_scripts(objects),
            },
        }
    }
}

fn file_name(object: &Object) -> String {
    printable_path(object.path.file_name().unwrap_or_default().as_ref())
}

fn is_program(object: &Object) -> bool {
    object.path.is_absolute() && !file_name(object).contains(".so") && object.file().is_some()
}

/// `None` without an interpreter, or if it has named some of its functions.
fn for_scripts(objects: &[Arc<Object>]) -> Option<&'static str> {
    let advice = objects.iter().find_map(|object| match file_name(object).trim_start_matches("lib") {
        name if name.starts_with("python") => Some("Python's own functions have names from 3.12 on, with `-X perf`"),
        name if name.starts_with("node") => {
            Some("JavaScript's functions have names with `--perf-prof --interpreted-frames-native-stack`")
        }
        name if name.starts_with("jvm.") => Some("Java's methods have names with perf's `-agentpath:libperf-jvmti.so`"),
        _ => None,
    })?;
    let mut generated = objects.iter().filter(|object| object.file().is_none());
    (!generated.any(|object| object.functions().any(|function| function.is_script()))).then_some(advice)
}

fn names_inlined(pattern: &Pattern, Inlined { name, symbol }: Inlined) -> bool {
    match symbol {
        Some(symbol) => pattern.matches_name(&Name::of_symbol(&symbol)),
        // A function without linkage has no symbol to give its scope.
        None => {
            let name = Name::of_symbol(name.split(|&byte| byte == b'<').next().unwrap_or_default());
            pattern.matches_name(&name) || pattern.text.rsplit_once("::").is_some_and(|(_, last)| *last == *name.text)
        }
    }
}

/// The names most like `pattern`: those that end with it, those that hold it, and those a few letters from it.
fn nearest(pattern: &Pattern, objects: &[Arc<Object>]) -> Vec<String> {
    let shortest = Spelling { templates: 0, has_parameters: false, has_clone_suffix: false };
    let wanted = pattern.text.split(['<', '(']).next().unwrap_or_default().trim_matches('*').to_lowercase();
    let max_distance = (wanted.len() / 4).clamp(1, 3);
    let rank = |name: &str| {
        let name = name.to_lowercase();
        let last = name.rsplit([':', '.']).next().unwrap_or_default();
        let is_close = |text: &&str| text.len().abs_diff(wanted.len()) <= max_distance;
        let distances = [&name, last].into_iter().filter(is_close).map(|text| strsim::osa_distance(text, &wanted));
        let distance = distances.min().filter(|&distance| distance <= max_distance);
        let has_other_scope = wanted.rsplit("::").next() == Some(last);
        distance.or_else(|| {
            (has_other_scope || name.contains(&wanted)).then_some(max_distance + 1 + usize::from(!has_other_scope))
        })
    };
    let mut ranked = Vec::new();
    for function in objects.iter().flat_map(|object| object.functions()) {
        for name in function.aliases.iter().map(|alias| &alias.name).chain([&function.name]) {
            let short = shortest.apply(&name.text, name.language);
            ranked.extend(rank(&short).map(|rank| (rank, short.len(), short)));
        }
    }
    ranked.sort();
    ranked.dedup();
    // Names that merely hold it are noise beside a near miss.
    let limit = ranked.first().map_or(0, |&(best, ..)| if best <= max_distance { max_distance } else { best });
    ranked.into_iter().take_while(|&(rank, ..)| rank <= limit).map(|(.., name)| name).take(MAX_NEAREST).collect()
}
