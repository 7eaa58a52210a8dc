//! Keeps apart the functions that one pattern names, and says what to call each.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{Catalog, Function, FunctionId, Pattern};

/// Remembers which functions a pattern names.
#[derive(Debug)]
pub struct Matcher {
    pub pattern: Pattern,
    known: FxHashMap<FunctionId, bool>,
}

impl Matcher {
    pub fn new(pattern: Pattern) -> Matcher {
        Matcher { pattern, known: FxHashMap::default() }
    }

    pub fn matches(&mut self, id: FunctionId, catalog: &mut Catalog) -> bool {
        *self.known.entry(id).or_insert_with(|| self.pattern.matches(catalog.function(id)))
    }
}

/// Keeps a `T` for each function. Code that is loaded or copied twice is still one function, as in a report.
#[derive(Debug, Default)]
pub struct ByFunction<T> {
    indices: FxHashMap<FunctionId, usize>,
    by_description: FxHashMap<Arc<Function>, usize>,
    pub all: Vec<(Arc<Function>, T)>,
}

impl<T: Default> ByFunction<T> {
    pub fn index_of(&mut self, id: FunctionId, catalog: &mut Catalog) -> usize {
        *self.indices.entry(id).or_insert_with(|| {
            let first = catalog.first_tier(id);
            *self.by_description.entry(Arc::clone(catalog.function(first))).or_insert_with_key(|function| {
                self.all.push((Arc::clone(function), T::default()));
                self.all.len() - 1
            })
        })
    }

    pub fn of(&mut self, id: FunctionId, catalog: &mut Catalog) -> &mut T {
        let index = self.index_of(id, catalog);
        &mut self.all[index].1
    }
}

/// The label of each of `functions`, with its place if another has the same.
pub fn titles<'a>(functions: impl Iterator<Item = &'a Function> + Clone) -> Vec<String> {
    let mut namesakes = FxHashMap::<String, usize>::default();
    for function in functions.clone() {
        *namesakes.entry(function.label()).or_default() += 1;
    }
    let title = |function: &Function| match function.label() {
        label if namesakes[&label] == 1 => label,
        label => format!("{label} at {} in {}", function.address, function.object),
    };
    functions.map(title).collect()
}

/// The names of a report that have a shorter form, each with that.
#[derive(Debug, Default)]
pub struct ShortNames<'a>(FxHashMap<&'a str, &'a str>);

impl<'a> FromIterator<(&'a str, &'a str)> for ShortNames<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> ShortNames<'a> {
        ShortNames(pairs.into_iter().filter(|(name, short)| name != short).collect())
    }
}

impl ShortNames<'_> {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).copied()
    }

    pub fn of<'n>(&'n self, name: &'n str) -> &'n str {
        self.get(name).unwrap_or(name)
    }
}
