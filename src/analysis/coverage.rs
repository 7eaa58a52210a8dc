//! Line and branch coverage, from the counts of instructions and the DWARF of the objects that ran.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::instructions::{InstructionCounts, counts_of, stretches_by_function};
use crate::code::{Catalog, FunctionId, Level, Place, SourceLine};
use crate::profile::{FunctionCounts, Profile};
use crate::x86::{self, Class, Reader};

#[derive(Debug, Default)]
pub struct FileCoverage {
    pub path: Arc<str>,
    /// By symbol: the first line, and the calls.
    pub functions: BTreeMap<String, (u32, u64)>,
    /// How often each line ran.
    pub lines: BTreeMap<u32, u64>,
    /// For each conditional branch of a line, how often it fell through, and how often it was taken.
    pub branches: BTreeMap<u32, Vec<[u64; 2]>>,
}

/// How often the instructions of one copy of a line ran.
#[derive(Clone, Copy, Default)]
struct LineCounts {
    /// The most of any of its own.
    most: Option<u64>,
    /// The least of those that ran of the code which was inlined there.
    least_inlined: Option<u64>,
}

#[derive(Default)]
struct Files(BTreeMap<Arc<str>, FileCoverage>);

impl Files {
    fn of(&mut self, line: &SourceLine) -> &mut FileCoverage {
        let new = || FileCoverage { path: Arc::clone(&line.file), ..FileCoverage::default() };
        self.0.entry(Arc::clone(&line.file)).or_insert_with(new)
    }

    /// A line counts once for each copy of it that inlining and templates have made.
    fn add_function(&mut self, id: FunctionId, counts: InstructionCounts, calls: u64, catalog: &mut Catalog) {
        let mut copies = FxHashMap::<Vec<Level>, LineCounts>::default();
        for ((offset, bytes), (mode, times)) in counts {
            // Padding has the line of whatever it follows.
            if times.ran == 0 && x86::is_padding(&bytes, mode) {
                continue;
            }
            let levels = catalog.levels(Place { function: id, offset });
            let function = catalog.function(id);
            if let Some(line) = levels[0].line.as_ref().filter(|_| offset == 0 && !function.is_cold_part) {
                let symbol = function.name.symbol.as_deref().unwrap_or(&function.name.text);
                self.of(line).functions.entry(symbol.to_owned()).or_insert((line.number, 0)).1 += calls;
            }
            let is_conditional = Reader::new(&bytes, mode).read().is_ok_and(|insn| insn.class == Class::Conditional);
            if let Some(line) = levels[levels.len() - 1].line.as_ref().filter(|_| is_conditional) {
                let ways = [times.ran.saturating_sub(times.taken), times.taken];
                self.of(line).branches.entry(line.number).or_default().push(ways);
            }
            for length in 1..levels.len() {
                let least = &mut copies.entry(levels[..length].to_vec()).or_default().least_inlined;
                *least = least.iter().copied().chain([times.ran]).filter(|&count| count != 0).min();
            }
            let most = &mut copies.entry(levels).or_default().most;
            *most = Some(times.ran).max(*most);
        }
        for (levels, LineCounts { most, least_inlined }) in copies {
            if let Some(line) = &levels[levels.len() - 1].line {
                *self.of(line).lines.entry(line.number).or_default() += most.max(least_inlined).unwrap_or(0);
            }
        }
    }
}

/// Every source file of the objects in which a function ran whose own file `is_wanted`, in order of their paths.
/// The workers must have counted instructions.
pub fn coverage(profile: &mut Profile, is_wanted: impl Fn(&str) -> bool) -> Vec<FileCoverage> {
    let mut calls = FxHashMap::<FunctionId, u64>::default();
    for FunctionCounts { key: (id, _), own, .. } in profile.by_function() {
        *calls.entry(id).or_default() += own.calls;
    }
    let ran = stretches_by_function(&profile.executions, &profile.selection);
    let mut functions = BTreeSet::new();
    for &id in ran.keys() {
        if !functions.contains(&id)
            && profile.catalog.has_lines(id)
            // A jitdump has only the code that was compiled, so it cannot tell which lines never ran.
            && !profile.catalog.function(id).is_script()
            && profile.catalog.levels(Place { function: id, offset: 0 })[0]
                .line
                .as_ref()
                .is_some_and(|line| is_wanted(&line.file))
        {
            functions.extend(profile.catalog.neighbours(id));
        }
    }
    // Ids depend on the order in which workers have met the objects.
    let mut functions = Vec::from_iter(functions);
    functions.sort_by_cached_key(|&id| profile.catalog.function(id).object.clone());

    let mut files = Files::default();
    for id in functions {
        let stretches = ran.get(&id).map_or(&[][..], Vec::as_slice);
        let counts = counts_of(id, stretches, &mut profile.catalog);
        files.add_function(id, counts, calls.get(&id).copied().unwrap_or(0), &mut profile.catalog);
    }
    files.0.into_values().collect()
}
