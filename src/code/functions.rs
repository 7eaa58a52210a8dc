//! Divides an object's addresses into functions, so that each address lies in exactly one.

use std::cmp::Reverse;
use std::fs::File;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::elf::{Extent, Headers, Relocation, Symbol, SymbolTable, unpack};
use super::identify::memory_file;
use super::role::{Go, Role};
use crate::stream::{self, printable};
use crate::units::ObjectAddress;
use crate::x86;

/// Where a function's name is. The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    /// An offset into the names of `symbols`.
    Symbol(u32),
    /// A PLT stub, with an offset into the names of `imports`.
    Stub(u32),
    /// A PLT stub for the function that the resolver at this address picks.
    ResolvedStub(ObjectAddress),
    /// A part of a PLT that belongs to no symbol.
    Binder,
    None,
}

/// An address at which a function may start. Of several at one address, the first in this order wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Bound {
    address: ObjectAddress,
    name: Name,
    /// Zero unless a symbol gives the function's size.
    size: u64,
}

impl Bound {
    fn unnamed(address: ObjectAddress) -> Bound {
        Bound { address, name: Name::None, size: 0 }
    }
}

/// An object's functions. Code that no symbol covers is divided at the bounds of sections and of unwind entries.
#[derive(Debug)]
pub struct Functions {
    /// Ascending, from zero.
    starts: Vec<ObjectAddress>,
    names: Vec<Name>,
    /// The full symbol table, unless the file is stripped.
    symbols: Option<SymbolTable>,
    /// The dynamic symbol table.
    imports: SymbolTable,
}

impl Functions {
    pub fn read(file: &File, headers: &Headers, debug: Option<&File>) -> Functions {
        let imports = headers.symbols(file, true);
        let full =
            |file: &File| Some(Headers::read(file)?.symbols(file, false)).filter(|table| !table.symbols.is_empty());
        // MiniDebugInfo is a compressed ELF file with only those symbols that the dynamic table lacks.
        let mini = || {
            let bytes = unpack(&headers.content(file, ".gnu_debugdata")?)?;
            let mut table = full(&memory_file(&bytes).ok()?)?;
            for &symbol in &imports.symbols {
                table.push(symbol, imports.name(symbol.name));
            }
            Some(table)
        };
        let symbols = debug.and_then(full).or_else(|| full(file)).or_else(mini);
        let sections = headers.sections.iter().filter(|section| section.executable).map(|section| section.extent);
        let ranges = sections.chain(headers.segments.iter().copied()).map(|extent| extent.addresses());
        let stubs = stubs(file, headers, &imports).collect();
        Functions::divide(symbols, imports, ranges.chain(headers.unwind_ranges(file)), stubs)
    }

    pub fn of_memory(parts: &[Extent], symbols: &[stream::Symbol]) -> Functions {
        let mut table = SymbolTable::default();
        for stream::Symbol { offset, size, name } in symbols {
            let symbol = Symbol { name: 0, address: ObjectAddress(offset.0), size: *size, global: true, is_code: true };
            table.push(symbol, name.as_bytes());
        }
        Functions::divide(Some(table), SymbolTable::default(), parts.iter().map(|part| part.addresses()), Vec::new())
    }

    fn divide(
        symbols: Option<SymbolTable>,
        imports: SymbolTable,
        ranges: impl Iterator<Item = Range<ObjectAddress>>,
        stubs: Vec<(ObjectAddress, Name)>,
    ) -> Functions {
        let mut functions = Functions { starts: Vec::new(), names: Vec::new(), symbols, imports };
        let named = best_symbols(functions.table());
        let mut bounds = vec![Bound::unnamed(ObjectAddress(0))];
        bounds.extend(ranges.flat_map(|range| [range.start, range.end]).map(Bound::unnamed));
        bounds.extend(stubs.into_iter().map(|(address, name)| Bound { address, name, size: 0 }));
        for symbol in &named {
            bounds.push(Bound { address: symbol.address, name: Name::Symbol(symbol.name), size: symbol.size });
            bounds.push(Bound::unnamed(ObjectAddress(symbol.address.0.saturating_add(symbol.size))));
        }
        bounds.sort_unstable();
        bounds.dedup_by_key(|bound| bound.address);

        // Inside a symbol that has a size, only another such symbol starts a function.
        let mut covered_until = 0;
        bounds.retain(|&Bound { address, size, .. }| {
            let starts_function = size != 0 || address.0 >= covered_until;
            if size != 0 {
                covered_until = address.0.saturating_add(size);
            }
            starts_function
        });
        (functions.starts, functions.names) = bounds.into_iter().map(|bound| (bound.address, bound.name)).unzip();
        functions
    }

    fn table(&self) -> &SymbolTable {
        self.symbols.as_ref().unwrap_or(&self.imports)
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn index_of(&self, address: ObjectAddress) -> usize {
        self.starts.partition_point(|&start| start <= address) - 1
    }

    pub fn range(&self, index: usize) -> Range<ObjectAddress> {
        self.starts[index]..self.starts.get(index + 1).copied().unwrap_or(ObjectAddress(u64::MAX))
    }

    fn symbol_name(&self, index: usize) -> Option<&[u8]> {
        match self.names[index] {
            Name::Symbol(offset) => Some(self.table().name(offset)),
            _ => None,
        }
    }

    /// Whether the compiler split this off another function, which jumps to it without calling it.
    pub fn is_cold_part(&self, index: usize) -> bool {
        self.symbol_name(index).is_some_and(|name| name.split(|&byte| byte == b'.').skip(1).any(|part| part == b"cold"))
    }

    pub fn role(&self, index: usize) -> Role {
        match self.symbol_name(index) {
            // The assembly function that jumps is local, and so has no package in its name.
            Some(b"gogo") if self.table().has_name(b"runtime.mcall") => Role::Go(Go::Gogo),
            Some(name) => Role::of_symbol(name),
            None if self.names[index] == Name::Binder => Role::Binder,
            None => Role::Ordinary,
        }
    }

    /// The name as the symbol table has it, still mangled.
    pub fn raw_name(&self, index: usize) -> Option<String> {
        self.symbol_name(index).map(printable)
    }

    /// Demangled and safe to print.
    pub fn name(&self, index: usize) -> Option<String> {
        match self.names[index] {
            Name::Symbol(offset) => Some(demangle(self.table().name(offset))),
            Name::Stub(offset) => Some(demangle(self.imports.name(offset)) + "@plt"),
            Name::ResolvedStub(resolver) => Some(match self.symbol_name(self.index_of(resolver)) {
                Some(name) => demangle(name) + "@plt",
                None => format!("*ABS*+{resolver}@plt"),
            }),
            Name::Binder | Name::None => None,
        }
    }
}

/// One symbol for each address. Among aliases, it prefers the name that people know the function by.
fn best_symbols(table: &SymbolTable) -> Vec<Symbol> {
    let mut symbols: Vec<Symbol> = table.symbols.iter().filter(|symbol| symbol.is_code).copied().collect();
    let rank = |symbol: &Symbol| {
        let name = table.name(symbol.name);
        let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
        (symbol.size == 0, underscores, Reverse(symbol.global), name.len(), name)
    };
    symbols.sort_unstable_by(|a, b| a.address.cmp(&b.address).then_with(|| rank(a).cmp(&rank(b))));
    symbols.dedup_by_key(|symbol| symbol.address);
    symbols
}

/// Names each PLT stub after the symbol whose slot it jumps through.
fn stubs(file: &File, headers: &Headers, imports: &SymbolTable) -> impl Iterator<Item = (ObjectAddress, Name)> {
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

    let mut slots: FxHashMap<u64, Name> = found.iter().filter_map(|&(_, slot)| Some((slot?, Name::None))).collect();
    let tables = [".rela.plt", ".rela.iplt", ".rela.dyn", ".rel.plt", ".rel.dyn"];
    for Relocation { slot, symbol, addend } in tables.into_iter().flat_map(|table| headers.relocations(file, table)) {
        slots.entry(slot).and_modify(|name| match imports.symbols.get(symbol) {
            Some(import) if symbol != 0 => *name = Name::Stub(import.name),
            _ if addend.0 != 0 => *name = Name::ResolvedStub(addend),
            _ => {}
        });
    }
    let name = move |slot: Option<u64>| slot.map(|slot| slots[&slot]).filter(|&name| name != Name::None);
    let unnamed = if headers.section(".dynamic").is_some() { Name::Binder } else { Name::None };
    found.into_iter().map(move |(address, slot)| (address, name(slot).unwrap_or(unnamed)))
}

pub(super) fn demangle(symbol: &[u8]) -> String {
    // A full symbol table may append the version: `memcpy@@GLIBC_2.14`.
    let is_plain = |name: &&[u8]| !name.is_empty() && !name.contains(&b' ');
    let symbol = symbol.split(|&byte| byte == b'@').next().filter(is_plain).unwrap_or(symbol);
    let demangled = str::from_utf8(symbol).ok().and_then(|text| match rustc_demangle::try_demangle(text) {
        // A C++ name in a namespace looks like a Rust one until its parameters follow.
        Ok(rust) => Some(format!("{rust:#}")),
        Err(_) if text.starts_with("_Z") => cpp_demangle::Symbol::new(text).ok()?.demangle().ok(),
        Err(_) => None,
    });
    printable(demangled.as_ref().map_or(symbol, |name| name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_read_as_in_the_source() {
        // The right sides are what c++filt prints, less Rust's hash.
        assert_eq!(demangle(b"_ZN5shape4areaEii"), "shape::area(int, int)");
        assert_eq!(demangle(b"_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle(b"_RNvCs15kBYyAo9fc_7mycrate7example"), "mycrate::example");
        assert_eq!(demangle(b"memcpy@@GLIBC_2.14"), "memcpy");
        assert_eq!(demangle(b"f"), "f");
    }
}
