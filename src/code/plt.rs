//! Finds the stubs of an object's PLT, and what each of them leads to.

use std::fs::File;

use rustc_hash::FxHashMap;

use super::elf::{Headers, Relocation, SymbolTable};
use crate::units::ObjectAddress;
use crate::x86;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stub {
    /// With an offset into the names of the dynamic symbols.
    Import(u32),
    /// For the function that the resolver at this address picks.
    Resolved(ObjectAddress),
    /// It belongs to no symbol, so it is on the way to the dynamic linker.
    Binder,
}

/// A stub leads to the symbol whose slot it jumps through.
pub fn stubs(file: &File, headers: &Headers, imports: &SymbolTable) -> Vec<(ObjectAddress, Option<Stub>)> {
    let mut found = Vec::new();
    let got = headers.section(".got.plt").or(headers.section(".got")).map_or(0, |got| got.extent.address.0);
    for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
        let Some(section) = headers.section(name) else { continue };
        let bytes = section.extent.read(file).unwrap_or_default();
        let jumps_at =
            |offset: usize| bytes.get(offset..offset + 2).is_some_and(|op| op == [0xff, 0x25] || op == [0xff, 0xa3]);
        // Not every linker sets the entry size. Two indirect jumps eight bytes apart also mean short stubs.
        let size = if section.entry_size == 8 || (jumps_at(0) && jumps_at(8)) { 8 } else { 16 };
        for (index, stub) in bytes.chunks(size).enumerate() {
            let address = section.extent.address.0.wrapping_add((index * size) as u64);
            found.push((ObjectAddress(address), x86::stub_slot(stub, address, headers.mode, got)));
        }
    }

    let mut slots: FxHashMap<u64, Option<Stub>> = found.iter().filter_map(|&(_, slot)| Some((slot?, None))).collect();
    let tables = [".rela.plt", ".rela.iplt", ".rela.dyn", ".rel.plt", ".rel.dyn"];
    for Relocation { slot, symbol, addend } in tables.into_iter().flat_map(|table| headers.relocations(file, table)) {
        slots.entry(slot).and_modify(|stub| match imports.symbols.get(symbol) {
            Some(import) if symbol != 0 => *stub = Some(Stub::Import(import.name)),
            _ if addend.0 != 0 => *stub = Some(Stub::Resolved(addend)),
            _ => {}
        });
    }
    let nameless = headers.section(".dynamic").map(|_| Stub::Binder);
    found.into_iter().map(|(address, slot)| (address, slot.and_then(|slot| slots[&slot]).or(nameless))).collect()
}
