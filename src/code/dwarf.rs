//! Opens an object's DWARF, and the `.dwo` or `.dwp` files that `-gsplit-dwarf` has moved parts of it to.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gimli::{AttributeValue, Dwarf, DwarfPackage, DwoId, EndianArcSlice, LittleEndian, SectionId, Unit};

use super::elf::Headers;
use super::files::open_regular;
use crate::stream::{ElfFiles, Resolver};

pub type Bytes = EndianArcSlice<LittleEndian>;

pub struct DebugInfo {
    pub main: Arc<Dwarf<Bytes>>,
    package: Option<DwarfPackage<Bytes>>,
    /// Where the object was when it ran.
    object: PathBuf,
    resolver: Option<Arc<dyn Resolver>>,
}

/// A function that the compiler has inlined somewhere.
pub struct Inlined {
    /// Without its scope.
    pub name: Bytes,
    pub symbol: Option<Bytes>,
}

/// Gives the sections of `file`, by the names that `name_of` says. One that it lacks is empty.
fn sections(
    file: &File,
    name_of: fn(SectionId) -> Option<&'static str>,
) -> Option<impl Fn(SectionId) -> Result<Bytes, gimli::Error>> {
    let headers = Headers::read(file)?;
    Some(move |id| {
        let content = name_of(id).and_then(|name| headers.content(file, name));
        Ok(Bytes::new(content.unwrap_or_default().into(), LittleEndian))
    })
}

impl DebugInfo {
    /// `files` are those of the object at `object`.
    pub fn read(files: &ElfFiles, object: &Path) -> Option<DebugInfo> {
        let file = files.debug.as_ref().unwrap_or(&files.code).open().ok()?;
        Headers::read(&file)?.section(".debug_line")?;
        let main = Dwarf::load(sections(&file, |id| Some(id.name()))?).ok()?.into();
        let mut info = DebugInfo { main, package: None, object: object.to_owned(), resolver: files.resolver.clone() };
        info.package = info.open(&object.with_added_extension("dwp")).and_then(|file| {
            DwarfPackage::load(sections(&file, SectionId::dwo_name)?, Bytes::new([].into(), LittleEndian)).ok()
        });
        Some(info)
    }

    fn open(&self, path: &Path) -> Option<File> {
        self.resolver.as_ref().map_or_else(|| open_regular(path), |resolver| resolver.open(path)).ok()
    }

    /// The rest of a unit: from the package, from where it was compiled, or from beside the object.
    pub fn split_part(&self, id: DwoId, directory: Option<&Bytes>, name: Option<&Bytes>) -> Option<Dwarf<Bytes>> {
        if let Some(found) = self.package.as_ref().and_then(|package| package.find_cu(id, &self.main).ok()?) {
            return Some(found);
        }
        let path = |bytes: &Bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let name = path(name?);
        let places =
            [directory.map(path).unwrap_or_default().join(&name), self.object.with_file_name(name.file_name()?)];
        places.iter().find_map(|place| {
            let mut part = Dwarf::load(sections(&self.open(place)?, SectionId::dwo_name)?).ok()?;
            part.make_dwo(&self.main);
            // It may have been compiled again since.
            let found = units(&part).next()?.dwo_id;
            (found == Some(id)).then_some(part)
        })
    }

    /// Whether any function that has been inlined is `wanted`.
    pub fn has_inlined(&self, wanted: impl Fn(Inlined) -> bool) -> bool {
        let has_any = |dwarf: &Dwarf<Bytes>, unit: &Unit<Bytes>| {
            let mut entries = unit.entries();
            while let Ok(Some(entry)) = entries.next_dfs() {
                if entry.has_attr(gimli::DW_AT_inline) && inlined(dwarf, unit, entry).is_some_and(&wanted) {
                    return true;
                }
            }
            false
        };
        units(&self.main).any(|unit| {
            let name = unit.dwo_name().ok().flatten().and_then(|name| self.main.attr_string(&unit, name).ok());
            match unit.dwo_id.and_then(|id| self.split_part(id, unit.comp_dir.as_ref(), name.as_ref())) {
                Some(part) => units(&part).any(|unit| has_any(&part, &unit)),
                None => has_any(&self.main, &unit),
            }
        })
    }
}

fn units(dwarf: &Dwarf<Bytes>) -> impl Iterator<Item = Unit<Bytes>> {
    dwarf.units().map_while(Result::ok).filter_map(|header| dwarf.unit(header).ok())
}

fn inlined(
    dwarf: &Dwarf<Bytes>,
    unit: &Unit<Bytes>,
    entry: &gimli::DebuggingInformationEntry<Bytes>,
) -> Option<Inlined> {
    // A method has its names where it is declared.
    let declaration = match entry.attr_value(gimli::DW_AT_specification) {
        Some(AttributeValue::UnitRef(offset)) => unit.entry(offset).ok(),
        _ => None,
    };
    let text = |attribute| {
        let value = entry.attr_value(attribute).or_else(|| declaration.as_ref()?.attr_value(attribute))?;
        dwarf.attr_string(unit, value).ok()
    };
    Some(Inlined { name: text(gimli::DW_AT_name)?, symbol: text(gimli::DW_AT_linkage_name) })
}
