//! Exact counts for single instructions and source lines. They need the detail of instructions.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::line_tree::{InlinedCode, Position, line_tree};
use crate::code::{
    Catalog, Function, FunctionId, Language, ObjectId, Pattern, Place, SourceFrame, SourceLine, short_names,
};
use crate::flow::{Executions, Stretch, Times};
use crate::profile::{HIDDEN, Profile};
use crate::stacks::Selection;
use crate::stream::Patchable;
use crate::units::{Address, FileOffset, ObjectAddress};
use crate::x86::{self, Class, Disassembler, Insn, Mode, Reader};

#[derive(Clone, Debug, Serialize)]
pub struct AnnotatedInstruction {
    /// As the object's symbols give addresses.
    pub address: String,
    pub text: String,
    pub count: u64,
    /// For a conditional branch, how often it was taken.
    pub taken: Option<u64>,
    pub patchable: Option<Patchable>,
    /// Whether the kernel rewrote it during the recording. Each form that ran is then listed.
    pub patched: bool,
    pub source: Option<String>,
    /// The line of the function itself. For inlined code, that is the one which calls it.
    #[serde(skip)]
    pub own_line: Option<SourceLine>,
    /// The functions that it was inlined from, the outermost first.
    pub inlined: Vec<String>,
    /// Where it calls or jumps to, if that is known and in another function.
    pub target: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Annotation {
    pub function: String,
    pub object: String,
    pub total: u64,
    pub instructions: Vec<AnnotatedInstruction>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LineTotals {
    /// `None` for all of a function's code that has no line information.
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The innermost, which may have been inlined.
    pub function: String,
    pub short_name: String,
    pub instructions: u64,
}

/// The counts of each instruction of a function, by its offset and its bytes.
pub type InstructionCounts = BTreeMap<(u32, Vec<u8>), (Mode, Times)>;

/// Each instruction of `stretch`, with its offset in the function.
fn instructions_of(stretch: &Stretch, times: Times) -> impl Iterator<Item = (u32, &[u8], Times)> {
    x86::instructions(Address(0), &stretch.bytes, stretch.mode).map(move |(Address(start), insn)| {
        let end = start as usize + usize::from(insn.length);
        let taken = if end == stretch.bytes.len() { times.taken } else { 0 };
        (stretch.place.offset.wrapping_add(start as u32), &stretch.bytes[start as usize..end], Times { taken, ..times })
    })
}

/// Adds the instructions of a function's `bytes` that never ran, without overlapping those that did.
fn add_unexecuted(counts: &mut InstructionCounts, bytes: &[u8], default_mode: Mode) {
    // Code without symbols can be one function of any size.
    const MAX_BYTES: usize = 256 << 10;
    let mode = counts.values().next().map_or(default_mode, |&(mode, _)| mode);
    // What follows the last instruction is padding.
    let end = bytes.iter().rposition(|&byte| ![0, 0x90, 0xcc].contains(&byte)).map_or(0, |last| last + 1);
    let mut offset = 0;
    while offset < end.min(MAX_BYTES) {
        let next_executed = counts.range((offset as u32, Vec::new())..).next();
        let next_executed = next_executed.map(|((start, bytes), _)| (*start as usize, bytes.len()));
        let length = Reader::new(&bytes[offset..], mode).read().map_or(1, |insn| insn.length.into());
        offset = match next_executed {
            Some((start, length)) if start == offset => offset + length,
            Some((start, _)) if start < offset + length => start,
            _ => {
                counts.insert((offset as u32, bytes[offset..offset + length].to_vec()), (mode, Times::default()));
                offset + length
            }
        };
    }
}

/// Every instruction of the function `id`, of which `stretches` have run.
pub fn counts_of(id: FunctionId, stretches: &[(&Stretch, Times)], catalog: &mut Catalog) -> InstructionCounts {
    let mut counts = InstructionCounts::new();
    for &(stretch, times) in stretches {
        for (offset, bytes, times) in instructions_of(stretch, times) {
            counts.entry((offset, bytes.to_vec())).or_insert((stretch.mode, Times::default())).1 += times;
        }
    }
    let (bytes, mode) = catalog.text(id);
    add_unexecuted(&mut counts, bytes, mode);
    counts
}

/// The name of the other function to which `insn` at `place` branches directly.
pub fn target_of(insn: Insn, place: Place, catalog: &mut Catalog) -> Option<String> {
    let is_direct = matches!(insn.class, Class::Call | Class::Jump | Class::Conditional);
    let to = catalog.place_after(place, i64::from(insn.length) + i64::from(insn.displacement)).filter(|_| is_direct)?;
    let name = catalog.function(to.function).name.shortest();
    match to.is_entry() {
        true if to.function != place.function || insn.class == Class::Call => Some(name),
        _ => (to.function != place.function).then(|| format!("{name}+{:#x}", to.offset)),
    }
}

/// What ran of each function in the selected spaces.
pub fn stretches_by_function<'a>(
    executions: &'a Executions,
    selection: &Selection,
) -> BTreeMap<FunctionId, Vec<(&'a Stretch, Times)>> {
    let mut functions = FxHashMap::<FunctionId, Vec<_>>::default();
    for (stretch, times) in executions.iter() {
        functions.entry(stretch.place.function).or_default().push((stretch, times));
    }
    functions.into_iter().filter(|(id, _)| selection.has_space(id.space())).collect()
}

fn annotate(
    id: FunctionId,
    stretches: &[(&Stretch, Times)],
    patched: &FxHashSet<(ObjectId, FileOffset)>,
    catalog: &mut Catalog,
) -> Annotation {
    let mut counts = counts_of(id, stretches, catalog);
    let function = Arc::clone(catalog.function(id));
    let mut disassembler = Disassembler::default();
    let describe = |((offset, bytes), (mode, times)): ((u32, Vec<u8>), (Mode, Times))| {
        let place = Place { function: id, offset };
        let address = Address(function.address.0).plus(place.signed_offset() as u64);
        let insn = Reader::new(&bytes, mode).read().ok();
        let is_conditional = insn.is_some_and(|insn| insn.class == Class::Conditional);
        let levels = catalog.levels(place);
        AnnotatedInstruction {
            address: address.to_string(),
            text: disassembler.text(address, &bytes, mode).to_owned(),
            count: times.ran,
            taken: is_conditional.then_some(times.taken),
            patchable: catalog.patchable(place),
            patched: catalog.origin(place).is_some_and(|site| patched.contains(&site)),
            source: levels.last().and_then(|level| Some(level.line.as_ref()?.to_string())),
            own_line: levels[0].line.clone(),
            inlined: levels[1..].iter().map(|level| catalog.function(level.function).name.shortest()).collect(),
            target: insn.and_then(|insn| target_of(insn, place, catalog)),
        }
    };
    let in_padding = counts.split_off(&(1 << 31, Vec::new()));
    let instructions: Vec<AnnotatedInstruction> = in_padding.into_iter().chain(counts).map(describe).collect();
    let total = instructions.iter().map(|instruction| instruction.count).sum();
    Annotation { function: function.label(), object: function.object.clone(), total, instructions }
}

/// The function `id`, with the counts that `executions` have of it.
pub fn annotation_of(
    id: FunctionId,
    executions: &Executions,
    patched: &FxHashSet<(ObjectId, FileOffset)>,
    catalog: &mut Catalog,
) -> Annotation {
    let stretches = Vec::from_iter(executions.iter().filter(|(stretch, _)| stretch.place.function == id));
    annotate(id, &stretches, patched, catalog)
}

/// Each function that `pattern` names and that ran, the busiest first.
pub fn annotations(profile: &mut Profile, pattern: &Pattern) -> Vec<Annotation> {
    let mut all = Vec::new();
    for (id, stretches) in stretches_by_function(&profile.executions, &profile.selection) {
        if pattern.matches(profile.catalog.function(id)) {
            all.push(annotate(id, &stretches, &profile.patched, &mut profile.catalog));
        }
    }
    all.sort_by(|a, b| (b.total, &a.function).cmp(&(a.total, &b.function)));
    all
}

/// Calls `visit` with the function, the address and the count of each instruction that ran, and with how often it
/// was taken if it is a conditional branch.
pub fn for_each_instruction(profile: &mut Profile, mut visit: impl FnMut(&Function, ObjectAddress, u64, Option<u64>)) {
    let mut all = Vec::from_iter(stretches_by_function(&profile.executions, &profile.selection));
    all.sort_by_cached_key(|&(id, _)| profile.catalog.function(id).object.clone());
    for (id, stretches) in all {
        for ((offset, bytes), (mode, times)) in counts_of(id, &stretches, &mut profile.catalog) {
            let function = profile.catalog.function(id);
            let address = function.address.0.wrapping_add_signed(Place { function: id, offset }.signed_offset());
            let is_conditional = Reader::new(&bytes, mode).read().is_ok_and(|insn| insn.class == Class::Conditional);
            if times.ran != 0 {
                visit(function, ObjectAddress(address), times.ran, is_conditional.then_some(times.taken));
            }
        }
    }
}

/// The instructions by line and by the function's name, and the language of each name.
type LineSums = (BTreeMap<(Option<SourceLine>, Arc<str>), u64>, FxHashMap<Arc<str>, Language>);

/// A hidden function's work goes to the line that has called it, so this needs the detail of lines.
fn lines_of_stacks(profile: &mut Profile) -> LineSums {
    let (mut sums, mut languages) = LineSums::default();
    let tree = line_tree(profile, InlinedCode::Apart);
    for node in tree.nodes.iter().filter(|node| node.counts.instructions != 0) {
        let Position { frame, line, .. } = &tree.positions[node.position as usize];
        let (name, language): (Arc<str>, _) = match &frame.function {
            Some(function) if function.is_inlined => (Arc::clone(&function.name.text), function.name.language),
            Some(function) => (function.label().into(), function.name.language),
            None => (HIDDEN.into(), Language::Other),
        };
        languages.insert(Arc::clone(&name), language);
        *sums.entry((line.clone(), name)).or_default() += node.counts.instructions;
    }
    (sums, languages)
}

fn lines_of_counters(profile: &mut Profile) -> LineSums {
    let (mut sums, mut languages) = LineSums::default();
    for (id, stretches) in stretches_by_function(&profile.executions, &profile.selection) {
        let label: Arc<str> = profile.catalog.function(id).label().into();
        languages.insert(Arc::clone(&label), profile.catalog.function(id).name.language);
        let mut without_line: u64 =
            stretches.iter().map(|(stretch, times)| u64::from(stretch.instructions) * times.ran).sum();
        let with_lines = if profile.catalog.has_lines(id) { &stretches[..] } else { &[] };
        for (offset, _, times) in with_lines.iter().flat_map(|&(stretch, times)| instructions_of(stretch, times)) {
            let innermost = profile.catalog.source(Place { function: id, offset }).into_iter().next();
            let Some(SourceFrame { function, line: line @ Some(_) }) = innermost else { continue };
            let name = Arc::clone(function.as_ref().map_or(&label, |name| &name.text));
            languages.extend(function.map(|function| (Arc::clone(&name), function.language)));
            *sums.entry((line, name)).or_default() += times.ran;
            without_line -= times.ran;
        }
        if without_line != 0 {
            *sums.entry((None, label)).or_default() += without_line;
        }
    }
    (sums, languages)
}

/// The busiest first.
pub fn lines(profile: &mut Profile) -> Vec<LineTotals> {
    let (sums, languages) =
        if profile.selection.visibility.is_some() { lines_of_stacks(profile) } else { lines_of_counters(profile) };
    let names = short_names(sums.keys().map(|(_, name)| (&**name, languages[name])));
    let mut lines = Vec::new();
    for (((line, function), instructions), short_name) in sums.into_iter().zip(names) {
        let (file, line) = line.map(|line| (line.file.to_string(), line.number)).unzip();
        lines.push(LineTotals { file, line, function: function.to_string(), short_name, instructions });
    }
    lines.sort_by_key(|line| u64::MAX - line.instructions);
    lines
}
