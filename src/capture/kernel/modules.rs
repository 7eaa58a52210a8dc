//! A loaded module, from /sys/module, its file if that can be found, and the kernel's own memory.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::{Core, PAGE, build_id};
use crate::code::module::ModuleFile;
use crate::stream::bytes::Fields;
use crate::stream::{BuildId, ModuleSection, Patchable, Symbol};
use crate::units::{Address, FileOffset};

/// Whether a section is freed once the module has started.
pub fn is_init(section: &str) -> bool {
    section.starts_with(".init") || section == ".symtab" || section == ".strtab"
}

/// Where the files of modules are, by name.
#[derive(Debug, Default)]
pub struct ModuleFiles {
    installed: OnceCell<FxHashMap<String, PathBuf>>,
    /// The latest that have been seen on a command line.
    mentioned: Vec<PathBuf>,
}

impl ModuleFiles {
    fn installed() -> Option<FxHashMap<String, PathBuf>> {
        let directory = Path::new("/lib/modules").join(nix::sys::utsname::uname().ok()?.release());
        let list = std::fs::read_to_string(directory.join("modules.dep")).ok()?;
        let paths = list.lines().filter_map(|line| Some(line.split_once(':')?.0));
        Some(
            paths
                .filter_map(|path| {
                    Some((path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"), directory.join(path)))
                })
                .collect(),
        )
    }

    /// Takes note of the modules that a command line names, even within a script.
    pub fn mention(&mut self, command_line: &[u8], directory: &Path) {
        const MAX_MENTIONED: usize = 64;
        let words = command_line
            .split(|byte| b"\0 \t\n;&|'\"".contains(byte))
            .filter(|word| memchr::memmem::find(word, b".ko").is_some());
        self.mentioned.splice(..0, words.map(|word| directory.join(OsStr::from_bytes(word))));
        self.mentioned.truncate(MAX_MENTIONED);
    }

    /// Among those installed or mentioned, or else in the current directory, where a developer's would be.
    fn open(&self, name: &str, id: BuildId) -> Option<ModuleFile> {
        let installed = self.installed.get_or_init(|| ModuleFiles::installed().unwrap_or_default()).get(name).cloned();
        let here = ["", ".xz", ".zst", ".gz"]
            .into_iter()
            .flat_map(|end| [name.to_owned(), name.replace('_', "-")].map(|name| format!("{name}.ko{end}").into()));
        installed
            .into_iter()
            .chain(self.mentioned.iter().cloned())
            .chain(here)
            .find_map(|path: PathBuf| ModuleFile::open(&path, id))
    }
}

#[derive(Debug)]
pub struct Module {
    pub name: String,
    build_id: Option<BuildId>,
    /// All of them, in order of address.
    sections: Vec<(Address, String)>,
    pub file: Option<ModuleFile>,
    /// The executable ones.
    pub code: Vec<ModuleSection>,
}

impl Module {
    /// `None` if it is not loaded.
    pub fn find(name: &str, files: &ModuleFiles) -> Option<Module> {
        let directory = Path::new("/sys/module").join(name);
        let section = |entry: std::fs::DirEntry| {
            let address = crate::units::parse_number(std::fs::read_to_string(entry.path()).ok()?.trim())?;
            Some((Address(address), entry.file_name().into_string().ok()?))
        };
        let mut sections: Vec<(Address, String)> =
            directory.join("sections").read_dir().ok()?.flatten().filter_map(section).collect();
        sections.sort();
        let build_id = build_id(directory.join("notes/.note.gnu.build-id"));
        let file = build_id.and_then(|id| files.open(name, id));
        (!sections.is_empty()).then(|| Module { name: name.to_owned(), build_id, sections, file, code: Vec::new() })
    }

    pub fn is_starting(&self) -> bool {
        std::fs::read(format!("/sys/module/{}/initstate", self.name)).is_ok_and(|state| state.starts_with(b"coming"))
    }

    pub fn is_loaded(&self) -> bool {
        let (address, section) = &self.sections[0];
        std::fs::read_to_string(format!("/sys/module/{}/sections/{section}", self.name))
            .is_ok_and(|text| crate::units::parse_number(text.trim()) == Some(address.0))
    }

    pub fn address_of(&self, section: &str) -> Option<Address> {
        self.sections.iter().find(|(_, name)| name == section).map(|&(address, _)| address)
    }

    /// How far it is from `start` to the next section of the same lifetime, or to the end of the memory around it.
    fn room(&self, start: Address, is_freed: bool) -> Option<u64> {
        let next = self.sections.iter().find(|(address, name)| *address > start && is_init(name) == is_freed)?;
        Some(next.0.0 - start.0)
    }

    /// Without the file, a section is executable by its name or by holding one of `functions`.
    pub fn find_code(&mut self, functions: &[Address], core: &Core) {
        const MAX_SIZE: u64 = 256 << 20;
        let guess = |(address, name): &(Address, String)| {
            let room = self.room(*address, is_init(name)).unwrap_or(MAX_SIZE).min(MAX_SIZE);
            let holds_function =
                !is_init(name) && functions.iter().any(|function| function.0.wrapping_sub(address.0) < room.min(PAGE));
            // Freed memory cannot be measured, and only its first page is sure to have been this module's.
            let size =
                || if is_init(name) { room.min(PAGE - address.0 % PAGE) } else { core.code_length(*address, room) };
            (holds_function || name.contains(".text")).then(|| (name.clone(), size(), None))
        };
        let found: Vec<(String, u64, Option<FileOffset>)> = match &self.file {
            Some(file) => file.sections().into_iter().map(|(name, size, offset)| (name, size, Some(offset))).collect(),
            None => self.sections.iter().filter_map(guess).collect(),
        };
        let describe = |(section, size, file_offset): (String, u64, Option<FileOffset>)| {
            let address = self.address_of(&section).filter(|_| size != 0)?;
            Some(ModuleSection {
                module: self.name.clone(),
                section,
                address,
                size,
                file_offset,
                build_id: self.build_id,
            })
        };
        self.code = found.into_iter().filter_map(describe).collect();
    }

    /// Its functions, with addresses for offsets, from its own table. Reading kallsyms takes longer than many a module lives.
    pub fn functions(&self, core: &Core) -> Option<Vec<Symbol>> {
        const FUNCTION: u8 = 2;
        let start = self.address_of(".gnu.linkonce.this_module")?;
        let module = core.read(start, PAGE)?;
        // Whatever the layout of `struct module`, a started one points to its table from just before it.
        let (_, at) = module
            .chunks_exact(8)
            .zip((8..).step_by(8))
            .find(|&(word, at)| Fields(word).u64() == Some(start.plus(at).0))?;
        let mut fields = Fields(&module[at as usize..]);
        let (table, count, names) = (Address(fields.u64()?), fields.u64()? as u32, Address(fields.u64()?));
        let entries = core.read(table, 24 * u64::from(count.min(1 << 20)))?;
        let functions = entries.chunks_exact(24).filter(|entry| entry[4] & 15 == FUNCTION);
        let functions: Vec<(u32, u64)> =
            functions.filter_map(|entry| Fields(entry).u32().zip(Fields(&entry[8..]).u64())).collect();
        let names = core.read(names, u64::from(functions.iter().map(|&(name, _)| name).max()?.min(64 << 20)) + 512)?;
        let symbol = |(name, address): (u32, u64)| {
            let name = str::from_utf8(Fields(names.get(name as usize..)?).text())
                .ok()
                .filter(|name| !name.starts_with("__pfx_"))?;
            Some(Symbol { offset: FileOffset(address), size: 0, name: name.to_owned() })
        };
        Some(functions.into_iter().filter_map(symbol).collect())
    }

    pub fn patchable(&self, core: &Core) -> Vec<(Address, Patchable)> {
        let is_own =
            |site: &Address| self.code.iter().any(|section| site.0.wrapping_sub(section.address.0) < section.size);
        let table = |name: &str, entry_size: u64| {
            let start = self.address_of(name)?;
            let sites = core.sites(start..start.plus(self.room(start, false).unwrap_or(PAGE)), entry_size);
            Some(sites.into_iter().take_while(is_own).collect::<Vec<_>>())
        };
        // The entries for alternatives grew in Linux 6.3. The right size finds the most.
        let alternatives = [12, 14].into_iter().filter_map(|size| table(".altinstructions", size)).max_by_key(Vec::len);
        let tables = [
            (table("__jump_table", 16), Patchable::JumpLabel),
            (table(".static_call_sites", 8), Patchable::StaticCall),
            (alternatives, Patchable::Alternative),
        ];
        tables.into_iter().flat_map(|(sites, why)| sites.into_iter().flatten().map(move |site| (site, why))).collect()
    }
}
