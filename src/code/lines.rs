//! Source lines and inlined calls, from DWARF.

use std::sync::Arc;

use addr2line::{FunctionName, LookupContinuation, LookupResult};
use gimli::{DwoId, UnitOffset, UnitSectionOffset};
use rustc_hash::FxHashMap;

use super::dwarf::{Bytes, DebugInfo};
use super::language::Language;
use super::name::Name;
use super::scopes::Scopes;
use crate::stream::printable;
use crate::units::ObjectAddress;

/// All text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceLine {
    pub file: Arc<str>,
    pub number: u32,
}

impl std::fmt::Display for SourceLine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.number)
    }
}

/// A place in a function, which may have been inlined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: Option<Arc<Name>>,
    /// `None` for code that the compiler could not give one line.
    pub line: Option<SourceLine>,
}

type UnitId = (Option<DwoId>, UnitSectionOffset);

/// Making text safe and demangling it costs more than finding it, so each is done once.
#[derive(Default)]
struct Texts {
    files: FxHashMap<String, Arc<str>>,
    by_symbol: FxHashMap<Bytes, Arc<Name>>,
    by_entry: FxHashMap<(UnitId, UnitOffset), Option<Arc<Name>>>,
    scopes: FxHashMap<UnitId, Scopes>,
}

pub struct Lines {
    /// `None` if the DWARF is too damaged for any look-up.
    context: Option<addr2line::Context<Bytes>>,
    pub(super) info: DebugInfo,
    texts: Texts,
}

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Lines")
    }
}

/// Finishes a look-up, with whatever `.dwo` files it asks for.
fn finish<L: LookupContinuation<Buf = Bytes>>(mut lookup: LookupResult<L>, info: &DebugInfo) -> L::Output {
    loop {
        match lookup {
            LookupResult::Load { load, continuation } => {
                let part = info.split_part(load.dwo_id, load.comp_dir.as_ref(), load.path.as_ref());
                lookup = continuation.resume(part.map(Arc::new));
            }
            LookupResult::Output(output) => return output,
        }
    }
}

/// Whether it is a C++ function without a symbol, or with one that cannot be demangled and so is `name` as it stands.
fn lacks_scopes(function: &FunctionName<Bytes>, name: &Name) -> bool {
    use gimli::{DW_LANG_C_plus_plus, DW_LANG_C_plus_plus_03, DW_LANG_C_plus_plus_11, DW_LANG_C_plus_plus_14};
    let dialects = [DW_LANG_C_plus_plus, DW_LANG_C_plus_plus_03, DW_LANG_C_plus_plus_11, DW_LANG_C_plus_plus_14];
    function.language.is_some_and(|language| dialects.contains(&language)) && name.language != Language::Cpp
}

impl Texts {
    fn file(&mut self, path: &str) -> Arc<str> {
        if !self.files.contains_key(path) {
            self.files.insert(path.to_owned(), printable(path.as_bytes()).into());
        }
        Arc::clone(&self.files[path])
    }

    fn symbol(&mut self, symbol: Bytes) -> Arc<Name> {
        Arc::clone(self.by_symbol.entry(symbol).or_insert_with_key(|symbol| Name::of_symbol(symbol).into()))
    }

    fn qualified(&mut self, unit: gimli::UnitRef<'_, Bytes>, entry: UnitOffset) -> Option<Arc<Name>> {
        let id = (unit.dwo_id, unit.header.offset());
        let spell = || {
            let text = self.scopes.entry(id).or_insert_with(|| Scopes::of(unit)).qualified_name(unit, entry)?;
            Some(Name::of_source(&text, Language::Cpp).into())
        };
        self.by_entry.entry((id, entry)).or_insert_with(spell).clone()
    }
}

impl Lines {
    pub fn new(info: DebugInfo) -> Lines {
        let context = addr2line::Context::from_arc_dwarf(Arc::clone(&info.main)).inspect_err(|_| info.note_damage());
        Lines { context: context.ok(), info, texts: Texts::default() }
    }

    /// Whether the function at `address` is the body of a Rust `async fn`. `None` if the DWARF does not say.
    pub fn is_async_body(&self, address: ObjectAddress) -> Option<bool> {
        let context = self.context.as_ref()?;
        let (mut frames, mut outermost) = (finish(context.find_frames(address.0), &self.info).ok()?, None);
        while let Some(frame) = frames.next().ok()? {
            outermost = frame.dw_die_offset;
        }
        let unit = finish(context.find_dwarf_and_unit(address.0), &self.info)?;
        let mut entry = unit.entry(outermost?).ok()?;
        if let Some(gimli::AttributeValue::UnitRef(origin)) = entry.attr_value(gimli::DW_AT_abstract_origin) {
            entry = unit.entry(origin).ok()?;
        }
        Some(unit.attr_string(entry.attr_value(gimli::DW_AT_name)?).ok()?.starts_with(b"{async_fn"))
    }

    /// The place of `address`, and then that of each call by which it was inlined.
    pub fn frames(&mut self, address: ObjectAddress) -> Vec<SourceFrame> {
        let Lines { context: Some(context), info, texts } = self else { return Vec::new() };
        let note = |_: &gimli::Error| info.note_damage();
        let Ok(mut found) = finish(context.find_frames(address.0), info).inspect_err(note) else { return Vec::new() };
        let mut frames = Vec::new();
        while let Ok(Some(frame)) = found.next().inspect_err(note) {
            let named = frame.function.map(|function| (texts.symbol(function.name.clone()), function));
            let is_bare = named.as_ref().is_some_and(|(name, function)| lacks_scopes(function, name));
            let entry = frame.dw_die_offset.filter(|_| is_bare);
            let qualified =
                entry.and_then(|entry| texts.qualified(finish(context.find_dwarf_and_unit(address.0), info)?, entry));
            let function = qualified.or(named.map(|(name, _)| name));
            let place = frame.location.and_then(|location| location.file.zip(location.line));
            let line = place.map(|(path, number)| SourceLine { file: texts.file(path), number });
            frames.push(SourceFrame { function, line });
        }
        frames
    }
}
