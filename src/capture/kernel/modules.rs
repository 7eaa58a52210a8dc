//! A loaded module, from /sys/module, its file if that can be found, and the kernel's own memory.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::core::{Core, PAGE, build_id};
use crate::code::kernel_names::PADDING;
use crate::code::module::ModuleFile;
use crate::code::open_regular;
use crate::privilege::{KernelDirectories, Lookup, Root, read_kernel_directories};
use crate::stream::bytes::Fields;
use crate::stream::{BuildId, ModuleSection, Patchable, Symbol, Unavailable};
use crate::units::{Address, FileOffset};

/// Whether a section is freed once the module has started.
pub fn is_init(section: &str) -> bool {
    section.starts_with(".init") || section == ".symtab" || section == ".strtab"
}

/// Where the files of modules are, by name.
#[derive(Debug, Default)]
pub struct ModuleFiles {
    installed: OnceCell<FxHashMap<String, PathBuf>>,
    /// The `.ko` paths that have been seen on command lines, the latest first.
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

    /// Remembers the `.ko` files that a command line names, even within a script.
    pub fn mention(&mut self, command_line: &[u8], directory: &Path) {
        const MAX_MENTIONED: usize = 64;
        let words = command_line
            .split(|byte| b"\0 \t\n;&|'\"".contains(byte))
            .filter(|word| memchr::memmem::find(word, b".ko").is_some());
        self.mentioned.splice(..0, words.map(|word| directory.join(OsStr::from_bytes(word))));
        self.mentioned.truncate(MAX_MENTIONED);
    }

    /// Looks for the file with build-id `id` among those installed or mentioned, and then in the current directory.
    fn open(&self, name: &str, id: BuildId) -> Option<ModuleFile> {
        let installed = self.installed.get_or_init(|| ModuleFiles::installed().unwrap_or_default()).get(name).cloned();
        let here = ["", ".xz", ".zst", ".gz"]
            .into_iter()
            .flat_map(|end| [name.to_owned(), name.replace('_', "-")].map(|name| format!("{name}.ko{end}").into()));
        installed
            .into_iter()
            .chain(self.mentioned.iter().cloned())
            .chain(here)
            .find_map(|path: PathBuf| ModuleFile::read(open_module_file(&path)?, id))
    }
}

/// Only root can load a module, and a file counts only if it has the module's build-id. So root's rights may be used.
fn open_module_file(path: &Path) -> Option<std::fs::File> {
    match open_regular(path) {
        Err(Unavailable::Unreadable(_)) => {
            Some(Root::of_broker().ok()?.open(&std::path::absolute(path).ok()?, Lookup::Named).ok()?.file)
        }
        outcome => outcome.ok(),
    }
}

/// The inode of the module's directory of sections, which is new each time that it is loaded.
fn instance_of(name: &str) -> Option<u64> {
    Some(std::fs::metadata(format!("/sys/module/{name}/sections")).ok()?.ino())
}

#[derive(Debug)]
pub struct Module {
    pub name: String,
    instance: u64,
    build_id: Option<BuildId>,
    /// The address and name of every section, in order of address.
    sections: Vec<(Address, String)>,
    pub file: Option<ModuleFile>,
    /// The executable sections.
    pub code: Vec<ModuleSection>,
}

impl Module {
    /// `None` if it is not loaded.
    pub fn find(name: &str, files: &ModuleFiles) -> Option<Module> {
        let directory = Path::new("/sys/module").join(name);
        let instance = instance_of(name)?;
        let (_, texts) = read_kernel_directories(KernelDirectories::ModuleSections(name.to_owned())).ok()?.pop()?;
        let section = |(name, text): (String, String)| Some((Address(crate::units::parse_number(text.trim())?), name));
        let mut sections: Vec<(Address, String)> = texts.into_iter().filter_map(section).collect();
        sections.sort();
        let build_id = build_id(directory.join("notes/.note.gnu.build-id"));
        let file = build_id.and_then(|id| files.open(name, id));
        (!sections.is_empty()).then(|| Module {
            name: name.to_owned(),
            instance,
            build_id,
            sections,
            file,
            code: Vec::new(),
        })
    }

    pub fn is_starting(&self) -> bool {
        std::fs::read(format!("/sys/module/{}/initstate", self.name)).is_ok_and(|state| state.starts_with(b"coming"))
    }

    pub fn is_loaded(&self) -> bool {
        instance_of(&self.name) == Some(self.instance)
    }

    pub fn address_of(&self, section: &str) -> Option<Address> {
        self.sections.iter().find(|(_, name)| name == section).map(|&(address, _)| address)
    }

    /// The distance from `start` to the next init section if `among_init`, and else to the next lasting section.
    fn room(&self, start: Address, among_init: bool) -> Option<u64> {
        let (next, _) = self.sections.iter().find(|(address, name)| *address > start && is_init(name) == among_init)?;
        Some(next.0 - start.0)
    }

    /// Fills in `code`. Without the module's file, a section counts as executable if its name has `.text` in it or
    /// one of `functions` lies in its first page.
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

    /// Its functions, from its symbol table in kernel memory: a module may be gone before /proc/kallsyms is read.
    /// Each symbol's `offset` is its address.
    pub fn functions(&self, core: &Core) -> Option<Vec<Symbol>> {
        const FUNCTION: u8 = 2;
        let start = self.address_of(".gnu.linkonce.this_module")?;
        let module = core.read(start, PAGE)?;
        // The layout of `struct module` varies. Once a module has started, its `kallsyms` field points to
        // `core_kallsyms`, the next field, so look for a word that holds the address just after itself.
        let (_, at) = module
            .chunks_exact(8)
            .zip((8..).step_by(8))
            .find(|&(word, at)| Fields(word).u64() == Some(start.plus(at).0))?;
        let mut fields = Fields(&module[at as usize..]);
        let table = Address(fields.u64()?);
        let count = fields.u64()? as u32;
        let names = Address(fields.u64()?);
        // Each entry is an Elf64_Sym: the offset of its name at 0, its type at 4 and its address at 8.
        let entries = core.read(table, 24 * u64::from(count.min(1 << 20)))?;
        let functions = entries.chunks_exact(24).filter(|entry| entry[4] & 15 == FUNCTION);
        let functions: Vec<(u32, u64)> =
            functions.filter_map(|entry| Fields(entry).u32().zip(Fields(&entry[8..]).u64())).collect();
        let names = core.read(names, u64::from(functions.iter().map(|&(name, _)| name).max()?.min(64 << 20)) + 512)?;
        let symbol = |(name, address): (u32, u64)| {
            let name = str::from_utf8(Fields(names.get(name as usize..)?).text())
                .ok()
                .filter(|name| !name.starts_with(PADDING))?;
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
        // The entries for alternatives grew in Linux 6.3. The size that yields more sites is the right one.
        let alternatives = [12, 14].into_iter().filter_map(|size| table(".altinstructions", size)).max_by_key(Vec::len);
        let tables = [
            (table("__jump_table", 16), Patchable::JumpLabel),
            (table(".static_call_sites", 8), Patchable::StaticCall),
            (alternatives, Patchable::Alternative),
        ];
        let mut patchable = Vec::new();
        for (sites, why) in tables {
            patchable.extend(sites.unwrap_or_default().into_iter().map(|site| (site, why)));
        }
        patchable
    }
}
