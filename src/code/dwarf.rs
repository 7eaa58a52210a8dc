//! Opens an object's DWARF, its supplementary file, and the `.dwo` or `.dwp` files that `-gsplit-dwarf` has moved parts
//! of it to.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gimli::{AttributeValue, Dwarf, DwarfPackage, DwoId, EndianArcSlice, LittleEndian, SectionId, Unit};
use rustc_hash::FxHashMap;

use super::discarded;
use super::elf::Headers;
use super::files::open_regular;
use super::supplement::SupplementLink;
use crate::stream::{ElfFiles, Resolver, Warning};

pub type Bytes = EndianArcSlice<LittleEndian>;

pub struct DebugInfo {
    pub main: Arc<Dwarf<Bytes>>,
    package: Option<DwarfPackage<Bytes>>,
    places: Places,
    /// What could not be read so far.
    pub flaws: RefCell<BTreeSet<Warning>>,
}

/// Where the split DWARF of an object is looked for.
struct Places {
    /// Where the object was when it ran.
    object: PathBuf,
    resolver: Option<Arc<dyn Resolver>>,
    cache_entries: Vec<PathBuf>,
}

/// The name of a package in a build-id cache.
const PACKAGE: &str = "dwp";

fn name_in_cache(id: DwoId) -> String {
    format!("{:016x}.dwo", id.0)
}

impl Places {
    fn of(files: &ElfFiles, object: &Path) -> Places {
        Places {
            object: object.to_owned(),
            resolver: files.resolver.clone(),
            cache_entries: files.cache_entries.clone(),
        }
    }

    /// The files that are called `name` in a cache, and those at `paths`.
    fn open(&self, name: String, paths: Vec<PathBuf>) -> impl Iterator<Item = File> {
        let cached = self.cache_entries.iter().map(move |entry| open_regular(&entry.join(&name)));
        let open = |path: PathBuf| self.resolver.as_ref().map_or_else(|| open_regular(&path), |each| each.open(&path));
        cached.chain(paths.into_iter().map(open)).flatten()
    }

    fn package(&self) -> Option<File> {
        self.open(PACKAGE.into(), vec![self.object.with_added_extension("dwp")]).next()
    }

    /// The rest of a unit of `main`: from where it was compiled, or from beside the object.
    fn part(&self, main: &Dwarf<Bytes>, id: DwoId, path: &Path) -> Option<(File, Dwarf<Bytes>)> {
        self.open(name_in_cache(id), vec![path.to_owned(), self.object.with_file_name(path.file_name()?)]).find_map(
            |file| {
                let mut part = Dwarf::load(sections(&file, SectionId::dwo_name)?).ok()?;
                part.make_dwo(main);
                // It may have been compiled again since.
                let found = units(&part).next()?.dwo_id;
                (found == Some(id)).then_some((file, part))
            },
        )
    }
}

fn dwo_path(directory: Option<&Bytes>, name: Option<&Bytes>) -> PathBuf {
    directory.into_iter().chain(name).map(|bytes| OsStr::from_bytes(bytes)).collect()
}

fn dwo_name(main: &Dwarf<Bytes>, unit: &Unit<Bytes>) -> Option<Bytes> {
    main.attr_string(unit, unit.dwo_name().ok()??).ok()
}

/// The `.dwp` or the `.dwo` files of the object at `object`, each with its name in a build-id cache.
pub fn split_files(files: &ElfFiles, object: &Path) -> impl Iterator<Item = (String, File)> + use<> {
    let places = Places::of(files, object);
    // Only with this section can the addresses of a unit stay behind when the rest moves out.
    let has_addresses =
        |file: &Arc<File>| Headers::read(file).is_some_and(|each| each.section(".debug_addr").is_some());
    let file = files.debug.as_ref().unwrap_or(&files.code).open().ok().filter(has_addresses);
    let package = file.as_ref().and_then(|_| places.package());
    let load = |file: Arc<File>| Dwarf::load(sections(&file, |id| SKELETON.contains(&id).then(|| id.name()))?).ok();
    let main = file.filter(|_| package.is_none()).and_then(load);
    let skeleton = |main: &Dwarf<Bytes>, unit: Unit<Bytes>| {
        Some((unit.dwo_id?, dwo_path(unit.comp_dir.as_ref(), dwo_name(main, &unit).as_ref())))
    };
    let skeletons =
        Vec::from_iter(main.iter().flat_map(|main| units(main).filter_map(move |unit| skeleton(main, unit))));
    let parts = skeletons
        .into_iter()
        .filter_map(move |(id, path)| Some((name_in_cache(id), places.part(main.as_ref()?, id, &path)?.0)));
    package.map(|file| (PACKAGE.into(), file)).into_iter().chain(parts)
}

/// The sections that say where the rest of each unit is.
const SKELETON: [SectionId; 7] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// The others that lines and inlined functions need.
const RANGES: [SectionId; 3] = [SectionId::DebugAranges, SectionId::DebugRanges, SectionId::DebugRngLists];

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
    /// `files` are those of the object at `object`. `None` if it has no DWARF.
    pub fn read(files: &ElfFiles, object: &Path) -> Option<DebugInfo> {
        let file = files.debug.as_ref().unwrap_or(&files.code).open().ok()?;
        let headers = Headers::read(&file).filter(|headers| headers.section(".debug_line").is_some())?;
        let (mut contents, mut flaws) = (FxHashMap::default(), BTreeSet::new());
        for id in SKELETON.into_iter().chain(RANGES).filter(|id| headers.section(id.name()).is_some()) {
            match headers.content(&file, id.name()) {
                Some(content) => drop(contents.insert(id, content)),
                None => drop(flaws.insert(Warning::damaged_dwarf(object))),
            }
        }
        discarded::bury(&headers, &mut contents);
        let mut take = |id| Ok::<_, ()>(Bytes::new(contents.remove(&id).unwrap_or_default().into(), LittleEndian));
        let mut main = Dwarf::load(&mut take).ok()?;
        if let Some(link) = SupplementLink::of(&file) {
            let file = files.supplement.as_ref().and_then(|(_, file)| file.open().ok());
            let loaded = file.as_deref().and_then(|file| main.load_sup(sections(file, |id| Some(id.name()))?).ok());
            flaws.extend(loaded.is_none().then(|| Warning::missing_dwarf(object, &link.path)));
        }
        let places = Places::of(files, object);
        let package = places.package().and_then(|file| {
            DwarfPackage::load(sections(&file, SectionId::dwo_name)?, Bytes::new([].into(), LittleEndian)).ok()
        });
        Some(DebugInfo { main: main.into(), package, places, flaws: flaws.into() })
    }

    /// A missing file makes look-ups fail too, and is then the better reason.
    pub fn note_damage(&self) {
        if self.flaws.borrow().is_empty() {
            self.flaws.borrow_mut().insert(Warning::damaged_dwarf(&self.places.object));
        }
    }

    /// The rest of a unit, from the package or from its own file.
    pub fn split_part(&self, id: DwoId, directory: Option<&Bytes>, name: Option<&Bytes>) -> Option<Dwarf<Bytes>> {
        let packaged = self.package.as_ref().and_then(|package| package.find_cu(id, &self.main).ok()?);
        let path = dwo_path(directory, name);
        let found = packaged.or_else(|| Some(self.places.part(&self.main, id, &path)?.1));
        // One of them says enough.
        if found.is_none() && self.flaws.borrow().is_empty() {
            self.flaws.borrow_mut().insert(Warning::missing_dwarf(&self.places.object, &path));
        }
        found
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
        let is_in_supplement = || self.main.sup().is_some_and(|sup| units(sup).any(|unit| has_any(sup, &unit)));
        is_in_supplement()
            || units(&self.main).any(|unit| {
                let name = dwo_name(&self.main, &unit);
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
