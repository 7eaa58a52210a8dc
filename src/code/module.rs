//! Reads a kernel module's file: its sections and symbols, and the init code that the kernel frees after loading.

use std::io::Read;

use object::read::elf::{ElfFile64, ElfSection64};
use object::{
    LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionKind, SymbolKind,
};

use super::elf::unpack;
use crate::stream::{BuildId, Fidelity, Memory, ModuleSection, Symbol};
use crate::units::{Address, FileOffset};

const MAX_SIZE: u64 = 1 << 30;
const CALL: u8 = 0xe8;
const JMP: u8 = 0xe9;
const RET: u8 = 0xc3;
const INT3: u8 = 0xcc;
/// In rebuilt code, two zeros stand for an instruction that is not known.
const HOLE: [u8; 2] = [0; 2];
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
    /// `None` unless the file, which may be compressed, has `build_id`.
    pub fn read(file: std::fs::File, build_id: BuildId) -> Option<ModuleFile> {
        let mut bytes = Vec::new();
        file.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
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
        let mut symbols: Vec<Symbol> = named.collect();
        drop_aliases(&mut symbols);
        symbols
    }

    /// Relocates `section` and patches it as loading does. An instruction that cannot be known becomes a hole.
    pub fn rebuild(&self, section: &ModuleSection, loaded: &impl Loaded) -> Option<Memory> {
        let file = self.parse()?;
        let own = file.section_by_name(&section.section)?;
        let mut bytes = own.data().ok()?.to_vec();
        let mut put = |address: Address, new: &[u8]| {
            let rest = bytes.get_mut(address.0.wrapping_sub(section.address.0) as usize..).unwrap_or_default();
            let length = rest.len().min(new.len());
            rest[..length].copy_from_slice(&new[..length]);
        };
        for Relocation { offset, kind, target } in relocations(&file, &own, loaded) {
            let at = section.address.plus(offset);
            // Only relative addresses steer the flow.
            match target {
                Some(target) if matches!(kind, RelocationKind::Relative | RelocationKind::PltRelative) => {
                    put(at, &(target.0.wrapping_sub(at.0) as u32).to_le_bytes());
                }
                // Left as it is, a branch to an unknown symbol would lead to the next instruction.
                None if matches!(own.data().ok()?.get((offset as usize).wrapping_sub(1)), Some(&(CALL | JMP))) => {
                    put(Address(at.0.wrapping_sub(1)), &[0; 5]);
                }
                _ => {}
            }
        }
        // The sites that a table lists.
        // Each of its entries has `addresses` relocations, of which the site is the first.
        let sites = |table: &str, addresses: usize| -> Vec<Address> {
            let Some(table) = file.section_by_name(table) else { return Vec::new() };
            let entries = relocations(&file, &table, loaded).into_iter().step_by(addresses);
            entries.filter_map(|relocation| relocation.target).collect()
        };
        for site in sites("__mcount_loc", 1) {
            put(site, &NOP5);
        }
        // A return in another section, which is still loaded, shows how the kernel patches returns. Against indirect
        // target selection, only those in the lower half of a cache line get a thunk.
        let returns = sites(".return_sites", 1);
        let is_own = |site: &Address| site.0.wrapping_sub(section.address.0) < section.size;
        let is_upper = |site: Address| site.0 & 0x20 != 0;
        let models = returns.iter().filter(|site| !is_own(site)).filter_map(|&site| Some((site, loaded.bytes(site)?)));
        let [lower, upper] = [false, true].map(|half| models.clone().find(|&(site, _)| is_upper(site) == half));
        let its_thunk = loaded.symbol("its_return_thunk");
        let leads_to_its_thunk = |(site, [opcode, a, b, c, d]): (Address, [u8; 5])| {
            opcode == JMP && Some(site.plus(5).plus(i32::from_le_bytes([a, b, c, d]) as u64)) == its_thunk
        };
        for &site in &returns {
            let model = match is_upper(site) {
                true if lower.is_some_and(leads_to_its_thunk) => Some((site, [RET; 5])),
                true => upper.or(lower),
                false => lower.or(upper.filter(|&(_, [opcode, ..])| opcode != RET || its_thunk.is_none())),
            };
            match model {
                Some((_, [RET, ..])) => put(site, &[RET, INT3, INT3, INT3, INT3]),
                Some((other, [JMP, a, b, c, d])) => {
                    let distance = u32::from_le_bytes([a, b, c, d]).wrapping_add(other.0.wrapping_sub(site.0) as u32);
                    put(site, &[&[JMP][..], &distance.to_le_bytes()].concat());
                }
                _ => put(site, &HOLE),
            }
        }
        // What the kernel writes at these sites depends on the processor and on its own state.
        for (table, addresses) in [
            (".retpoline_sites", 1),
            (".static_call_sites", 1),
            (".parainstructions", 1),
            (".altinstructions", 2),
            ("__jump_table", 3),
        ] {
            for site in sites(table, addresses) {
                put(site, &HOLE);
            }
        }
        Some(Memory { symbols: self.symbols(&section.section), fidelity: Fidelity::Rebuilt, ..Memory::of(bytes) })
    }
}

/// Drops `init_module` and `cleanup_module`, which every module has, wherever the function has a name of its own too.
pub fn drop_aliases(symbols: &mut Vec<Symbol>) {
    let is_alias = |symbol: &Symbol| symbol.name == "init_module" || symbol.name == "cleanup_module";
    let named: rustc_hash::FxHashSet<FileOffset> =
        symbols.iter().filter(|symbol| !is_alias(symbol)).map(|symbol| symbol.offset).collect();
    symbols.retain(|symbol| !is_alias(symbol) || !named.contains(&symbol.offset));
}

struct Relocation {
    /// Where in its section it applies.
    offset: u64,
    kind: RelocationKind,
    /// The symbol's address plus the addend; `None` if the address is not known.
    target: Option<Address>,
}

fn relocations(file: &File<'_>, section: &Section<'_, '_>, loaded: &impl Loaded) -> Vec<Relocation> {
    let target = |relocation: &object::Relocation| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let symbol = file.symbol_by_index(index).ok()?;
        let address = match symbol.section_index() {
            Some(index) => loaded.section(file.section_by_index(index).ok()?.name().ok()?)?.plus(symbol.address()),
            None => loaded.symbol(symbol.name().ok()?)?,
        };
        Some(address.plus(relocation.addend() as u64))
    };
    section
        .relocations()
        .map(|(offset, relocation)| Relocation { offset, kind: relocation.kind(), target: target(&relocation) })
        .collect()
}
