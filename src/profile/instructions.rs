//! Exact counts for single instructions and source lines, which only the walker gives.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::latency::Matcher;
use super::listing::{Listener, Names};
use crate::code::{Catalog, FunctionId, ObjectId, Pattern, Place};
use crate::flow::{Branch, BranchKind, Executed};
use crate::stream::Patchable;
use crate::units::{Address, FileOffset};
use crate::x86::{self, Class, Disassembler, Mode, Reader};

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
    pub instructions: u64,
}

#[derive(Debug)]
struct Stretch {
    bytes: Box<[u8]>,
    mode: Mode,
    count: u64,
}

/// The listener that counts them.
#[derive(Debug)]
pub struct Instructions {
    matcher: Matcher,
    /// By their start and their length. A patched instruction has a stretch for each of its forms, by its first bytes.
    stretches: FxHashMap<(Place, usize, u64), Stretch>,
    taken: FxHashMap<Place, u64>,
    patched: FxHashSet<(ObjectId, FileOffset)>,
}

impl Listener for Instructions {
    const NEEDS_CODE_AFTERWARDS: bool = true;

    fn execute(&mut self, Executed { place, bytes, mode, is_patched, .. }: Executed<'_>, names: &mut Names) {
        if self.matcher.matches(place.function, &mut names.catalog) {
            let form =
                if is_patched { bytes.iter().take(8).fold(0, |form, &byte| form << 8 | u64::from(byte)) } else { 0 };
            let first = || Stretch { bytes: bytes.into(), mode, count: 0 };
            self.stretches.entry((place, bytes.len(), form)).or_insert_with(first).count += 1;
        }
    }

    fn branch(&mut self, branch: Branch, names: &mut Names) {
        if branch.kind == BranchKind::Instruction(Class::Conditional)
            && let Some(place) = branch.from.and_then(|site| site.place)
            && self.matcher.matches(place.function, &mut names.catalog)
        {
            *self.taken.entry(place).or_default() += 1;
        }
    }

    fn patched(&mut self, object: ObjectId, offset: FileOffset) {
        self.patched.insert((object, offset));
    }
}

/// The count of each instruction of a function, by its offset and its bytes.
type Counts = BTreeMap<(u32, Vec<u8>), (Mode, u64)>;

/// Adds the instructions of a function's `bytes` that never ran, without overlapping those that did.
fn add_unexecuted(counts: &mut Counts, bytes: &[u8], default_mode: Mode) {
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
                counts.insert((offset as u32, bytes[offset..offset + length].to_vec()), (mode, 0));
                offset + length
            }
        };
    }
}

impl Instructions {
    pub fn new(pattern: Pattern) -> Instructions {
        Instructions {
            matcher: Matcher::new(pattern),
            stretches: FxHashMap::default(),
            taken: FxHashMap::default(),
            patched: FxHashSet::default(),
        }
    }

    fn by_function(&self) -> BTreeMap<FunctionId, Counts> {
        let mut functions = BTreeMap::<FunctionId, Counts>::new();
        for (&(place, ..), stretch) in &self.stretches {
            for (Address(offset), insn) in x86::instructions(Address(0), &stretch.bytes, stretch.mode) {
                let key = (
                    place.offset.wrapping_add(offset as u32),
                    stretch.bytes[offset as usize..][..insn.length.into()].to_vec(),
                );
                functions.entry(place.function).or_default().entry(key).or_insert((stretch.mode, 0)).1 += stretch.count;
            }
        }
        functions
    }

    /// Each function that ran, the busiest first.
    pub fn annotations(&self, catalog: &mut Catalog) -> Vec<Annotation> {
        let mut all: Vec<Annotation> =
            self.by_function().into_iter().map(|(id, counts)| self.annotate(id, counts, catalog)).collect();
        all.sort_by(|a, b| (b.total, &a.function).cmp(&(a.total, &b.function)));
        all
    }

    fn annotate(&self, id: FunctionId, mut counts: Counts, catalog: &mut Catalog) -> Annotation {
        let (bytes, mode) = catalog.text(id);
        add_unexecuted(&mut counts, bytes, mode);
        let function = std::sync::Arc::clone(catalog.function(id));
        let mut disassembler = Disassembler::default();
        let describe = |((offset, bytes), (mode, count)): ((u32, Vec<u8>), (Mode, u64))| {
            let place = Place { function: id, offset };
            let address = Address(function.address.0).plus(offset.into());
            let is_conditional = Reader::new(&bytes, mode).read().is_ok_and(|insn| insn.class == Class::Conditional);
            AnnotatedInstruction {
                address: address.to_string(),
                text: disassembler.text(address, &bytes, mode).to_owned(),
                count,
                taken: is_conditional.then(|| self.taken.get(&place).copied().unwrap_or(0)),
                patchable: catalog.patchable(place),
                patched: catalog.origin(place).is_some_and(|site| self.patched.contains(&site)),
                source: catalog.source(place).first().map(|frame| format!("{}:{}", frame.file, frame.line)),
            }
        };
        let instructions: Vec<AnnotatedInstruction> = counts.into_iter().map(describe).collect();
        let total = instructions.iter().map(|instruction| instruction.count).sum();
        Annotation { function: function.label(), object: function.object.clone(), total, instructions }
    }

    /// The busiest first.
    pub fn lines(&self, catalog: &mut Catalog) -> Vec<LineTotals> {
        let mut sums = BTreeMap::<(Option<String>, Option<u32>, String), u64>::new();
        for (function, counts) in self.by_function() {
            for ((offset, _), (_, count)) in counts {
                let frame = catalog.source(Place { function, offset }).into_iter().next();
                let name = frame
                    .as_ref()
                    .and_then(|frame| frame.function.clone())
                    .unwrap_or_else(|| catalog.function(function).label());
                let (file, line) = frame.map(|frame| (frame.file, frame.line)).unzip();
                *sums.entry((file, line, name)).or_default() += count;
            }
        }
        let mut lines: Vec<LineTotals> = sums
            .into_iter()
            .map(|((file, line, function), instructions)| LineTotals { file, line, function, instructions })
            .collect();
        lines.sort_by_key(|line| u64::MAX - line.instructions);
        lines
    }
}
