//! What a kernel module's file says about its sections, and its init code as it must have been.

use std::io::Read;
use std::path::Path;

use object::read::elf::{ElfFile64, ElfSection64};
use object::{
    LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionKind, SymbolKind,
};

use super::elf::unpack;
use super::files::open_regular;
use crate::stream::{BuildId, Fidelity, Memory, ModuleSection, Symbol};
use crate::units::{Address, FileOffset};

const MAX_SIZE: u64 = 1 << 30;
const NOP5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

type File<'a> = ElfFile64<'a, LittleEndian>;
type Section<'a, 'b> = ElfSection64<'a, 'b, LittleEndian>;

#[derive(Debug)]
pub struct ModuleFile(Vec<u8>);

/// How the running kernel has loaded a module.
pub trait Loaded {
    fn section(&self, name: &str) -> Option<Address>;
    /// A symbol of the kernel or of another module.
    fn symbol(&self, name: &str) -> Option<Address>;
    fn bytes(&self, address: Address) -> Option<[u8; 5]>;
}

impl ModuleFile {
    /// `None` unless it is the build that is loaded.
    pub fn open(path: &Path, build_id: BuildId) -> Option<ModuleFile> {
        let mut bytes = Vec::new();
        open_regular(path).ok()?.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
        let file = ModuleFile(if bytes.starts_with(b"\x7fELF") { bytes } else { unpack(&bytes)? });
        (BuildId::new(file.parse()?.build_id().ok()??) == Some(build_id)).then_some(file)
    }

    fn parse(&self) -> Option<File<'_>> {
        File::parse(&self.0[..]).ok()
    }

    /// The name, the size and the offset of each executable section.
    pub fn sections(&self) -> Vec<(String, u64, FileOffset)> {
        let describe = |section: Section<'_, '_>| {
            Some((section.name().ok()?.to_owned(), section.size(), FileOffset(section.file_range()?.0)))
        };
        self.parse().map_or_else(Vec::new, |file| {
            file.sections().filter(|section| section.kind() == SectionKind::Text).filter_map(describe).collect()
        })
    }

    /// The functions of a section, by their offset in it.
    pub fn symbols(&self, section: &str) -> Vec<Symbol> {
        let Some(file) = self.parse() else { return Vec::new() };
        let index = file.section_by_name(section).map(|section| section.index());
        let own = file.symbols().filter(|symbol| symbol.section_index() == index && symbol.kind() == SymbolKind::Text);
        let named = own.filter_map(|symbol| {
            Some(Symbol { offset: FileOffset(symbol.address()), size: 0, name: symbol.name().ok()?.to_owned() })
        });
        let mut symbols: Vec<Symbol> = named.filter(|symbol| !symbol.name.starts_with("__pfx_")).collect();
        drop_aliases(&mut symbols);
        symbols
    }

    /// Relocates `section` and patches it as loading does. Where the outcome cannot be known, it leaves zeros.
    pub fn rebuild(&self, section: &ModuleSection, loaded: &impl Loaded) -> Option<Memory> {
        let file = self.parse()?;
        let own = file.section_by_name(&section.section)?;
        let mut bytes = own.data().ok()?.to_vec();
        let mut put = |address: Address, new: &[u8]| {
            let rest = bytes.get_mut(address.0.wrapping_sub(section.address.0) as usize..).unwrap_or_default();
            rest.iter_mut().zip(new).for_each(|(byte, &new)| *byte = new);
        };
        for (offset, kind, target) in relocations(&file, &own, loaded) {
            let at = section.address.plus(offset);
            // Other addresses do not steer the flow. A branch whose target is not known must not be taken for a call of itself.
            match target {
                Some(target) if matches!(kind, RelocationKind::Relative | RelocationKind::PltRelative) => {
                    put(at, &(target.0.wrapping_sub(at.0) as u32).to_le_bytes());
                }
                None if matches!(own.data().ok()?.get((offset as usize).wrapping_sub(1)), Some(0xe8 | 0xe9)) => {
                    put(at.plus(u64::MAX), &[0; 5])
                }
                _ => {}
            }
        }
        let sites = |table: &str| -> Vec<Address> {
            file.section_by_name(table).map_or_else(Vec::new, |table| {
                relocations(&file, &table, loaded).into_iter().filter_map(|(.., target)| target).collect()
            })
        };
        let is_own = |site: &Address| site.0.wrapping_sub(section.address.0) < section.size;
        sites("__mcount_loc").into_iter().for_each(|site| put(site, &NOP5));
        // The kernel makes the same of every return, so one that is still there shows what.
        let returns = sites(".return_sites");
        let model = returns.iter().filter(|site| !is_own(site)).find_map(|&site| Some((site, loaded.bytes(site)?)));
        for &site in &returns {
            match model {
                Some((_, [0xc3, ..])) => put(site, &[0xc3, 0xcc, 0xcc, 0xcc, 0xcc]),
                Some((other, [0xe9, a, b, c, d])) => {
                    let distance = u32::from_le_bytes([a, b, c, d]).wrapping_add(other.0.wrapping_sub(site.0) as u32);
                    put(site, &[&[0xe9][..], &distance.to_le_bytes()].concat());
                }
                _ => put(site, &[0; 2]),
            }
        }
        for table in [".retpoline_sites", ".static_call_sites", ".parainstructions"] {
            sites(table).into_iter().for_each(|site| put(site, &[0; 2]));
        }
        // Each entry's first address is its site. The second lies elsewhere, or is an ordinary target.
        for (table, addresses) in [(".altinstructions", 2), ("__jump_table", 3)] {
            let entries = file.section_by_name(table).into_iter().flat_map(|table| relocations(&file, &table, loaded));
            entries.step_by(addresses).filter_map(|(.., site)| site).for_each(|site| put(site, &[0; 2]));
        }
        Some(Memory { symbols: self.symbols(&section.section), fidelity: Fidelity::Rebuilt, ..Memory::of(bytes) })
    }
}

/// Every module's entry and exit go by the same two names, beside their own.
pub fn drop_aliases(symbols: &mut Vec<Symbol>) {
    let is_alias = |symbol: &Symbol| symbol.name == "init_module" || symbol.name == "cleanup_module";
    let named: rustc_hash::FxHashSet<FileOffset> =
        symbols.iter().filter(|symbol| !is_alias(symbol)).map(|symbol| symbol.offset).collect();
    symbols.retain(|symbol| !is_alias(symbol) || !named.contains(&symbol.offset));
}

/// The offset, the kind and the target, with its addend, of each.
fn relocations(
    file: &File<'_>,
    section: &Section<'_, '_>,
    loaded: &impl Loaded,
) -> Vec<(u64, RelocationKind, Option<Address>)> {
    section
        .relocations()
        .map(|(offset, relocation)| {
            let target = || {
                let RelocationTarget::Symbol(index) = relocation.target() else { return None };
                let symbol = file.symbol_by_index(index).ok()?;
                let address = match symbol.section_index() {
                    Some(index) => {
                        loaded.section(file.section_by_index(index).ok()?.name().ok()?)?.plus(symbol.address())
                    }
                    None => loaded.symbol(symbol.name().ok()?)?,
                };
                Some(address.plus(relocation.addend() as u64))
            };
            (offset, relocation.kind(), target())
        })
        .collect()
}
