//! Divides an object's addresses into functions, so that each address lies in exactly one.

use std::cmp::Reverse;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::elf::{Extent, Headers, Symbol, SymbolTable, unpack};
use super::function::Alias;
use super::go_symbols;
use super::identify::memory_file;
use super::kernel_names::{PADDING, TYPE_CHECK};
use super::language::Language;
use super::name::Name;
use super::plt::{Stub, stubs};
use super::role::{Go, Role};
use super::spelling::{RESOLVER_SUFFIX, STUB_SUFFIX};
use crate::stream;
use crate::units::ObjectAddress;

/// A linker can fold very many functions into one. Further names of it are not known.
const MAX_ALIASES: usize = 4096;

/// Where a function's name is. The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// An offset into the names of `symbols`.
    Symbol(u32),
    /// The same, for an IFUNC whose resolver this is.
    Resolver(u32),
    Stub(Stub),
    None,
}

/// A further name of the function at an address.
#[derive(Clone, Copy, Debug)]
struct OtherName {
    address: ObjectAddress,
    /// An offset into the names of `symbols`.
    name: u32,
    is_ifunc: bool,
}

/// An address at which a function may start. Of several at one address, the first in this order wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Bound {
    address: ObjectAddress,
    name: Origin,
    /// Zero unless a symbol gives the function's size.
    size: u64,
}

impl Bound {
    fn unnamed(address: ObjectAddress) -> Bound {
        Bound { address, name: Origin::None, size: 0 }
    }
}

/// An object's functions. Code that no symbol covers is divided at the bounds of sections and of unwind entries.
#[derive(Debug)]
pub struct Functions {
    /// Ascending, from zero.
    starts: Vec<ObjectAddress>,
    names: Vec<Origin>,
    /// In order of address, and then of preference.
    other_names: Vec<OtherName>,
    /// Every IFUNC, in the same order.
    ifuncs: Vec<Symbol>,
    is_go: bool,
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
        let mini = || full(&memory_file(&unpack(&headers.content(file, ".gnu_debugdata")?)?).ok()?);
        let is_go = go_symbols::is_go(headers);
        let partial = || {
            let mut table = mini().or_else(|| is_go.then(|| go_symbols::read(file, headers))?)?;
            table.extend(&imports);
            Some(table)
        };
        let symbols = debug.and_then(full).or_else(|| full(file)).or_else(partial);
        let sections = headers.sections.iter().filter(|section| section.executable).map(|section| section.extent);
        let ranges = sections.chain(headers.segments.iter().copied()).map(|extent| extent.addresses());
        let stubs = stubs(file, headers, &imports);
        Functions { is_go, ..Functions::divide(symbols, imports, ranges.chain(headers.unwind_ranges(file)), stubs) }
    }

    pub fn of_memory(parts: &[Extent], symbols: &[stream::Symbol]) -> Functions {
        let mut table = SymbolTable::default();
        for stream::Symbol { offset, size, name } in symbols {
            let address = ObjectAddress(offset.0);
            let symbol =
                Symbol { name: 0, address, size: *size, global: true, is_code: true, is_ifunc: false, is_label: false };
            table.push(symbol, name.as_bytes());
        }
        let is_go = symbols.iter().any(|symbol| symbol.name == "runtime.mcall");
        let ranges = parts.iter().map(|part| part.addresses());
        Functions { is_go, ..Functions::divide(Some(table), SymbolTable::default(), ranges, Vec::new()) }
    }

    fn divide(
        symbols: Option<SymbolTable>,
        imports: SymbolTable,
        ranges: impl Iterator<Item = Range<ObjectAddress>>,
        stubs: Vec<(ObjectAddress, Option<Stub>)>,
    ) -> Functions {
        let named = ranked_symbols(symbols.as_ref().unwrap_or(&imports));
        let mut other_names = Vec::new();
        let mut bounds = vec![Bound::unnamed(ObjectAddress(0))];
        bounds.extend(ranges.flat_map(|range| [range.start, range.end]).map(Bound::unnamed));
        let stub = |(address, stub): (_, Option<Stub>)| Bound {
            address,
            name: stub.map_or(Origin::None, Origin::Stub),
            size: 0,
        };
        bounds.extend(stubs.into_iter().map(stub));
        let mut edges = Vec::from_iter(bounds.iter().map(|bound| bound.address));
        edges.sort_unstable();
        // Up to here, the flow is in a function that has a type but no size.
        let mut open_until = ObjectAddress(0);
        for same in named.chunk_by(|a, b| a.address == b.address) {
            let Symbol { address, name, size, is_ifunc, .. } = same[0];
            let is_label = same.iter().all(|symbol| symbol.is_label && symbol.size == 0);
            if is_label && address < open_until && same.iter().all(|symbol| !symbol.global) {
                continue;
            }
            let next_edge = edges.get(edges.partition_point(|&edge| edge <= address)).copied();
            open_until = next_edge.filter(|_| size == 0 && !is_label).unwrap_or(address);
            bounds.push(Bound {
                address,
                name: if is_ifunc { Origin::Resolver(name) } else { Origin::Symbol(name) },
                size,
            });
            bounds.push(Bound::unnamed(ObjectAddress(address.0.saturating_add(size))));
            let aliases = same[1..].iter().filter(|alias| !alias.is_ifunc);
            other_names.extend(aliases.map(|alias| OtherName { address, name: alias.name, is_ifunc: false }));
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
        let (starts, names) = bounds.into_iter().map(|bound| (bound.address, bound.name)).unzip();
        let ifuncs = named.into_iter().filter(|symbol| symbol.is_ifunc).collect();
        Functions { starts, names, other_names, ifuncs, is_go: false, symbols, imports }
    }

    /// Gives the name of each IFUNC to the functions that its resolver can choose.
    /// `addresses_in` gives the addresses that the code in a range computes.
    pub fn name_implementations(&mut self, addresses_in: impl Fn(Range<ObjectAddress>) -> Vec<ObjectAddress>) {
        for same in self.ifuncs.chunk_by(|a, b| a.address == b.address) {
            let mut chosen = addresses_in(self.range(self.index_of(same[0].address)));
            chosen.retain(|address| self.starts.binary_search(address).is_ok());
            for address in chosen {
                self.other_names.extend(same.iter().map(|ifunc| OtherName {
                    address,
                    name: ifunc.name,
                    is_ifunc: true,
                }));
            }
        }
        self.other_names.sort_by_key(|other| other.address);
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

    pub(super) fn symbol_name(&self, index: usize) -> Option<&[u8]> {
        match self.names[index] {
            Origin::Symbol(offset) => Some(self.table().name(offset)),
            _ => None,
        }
    }

    /// If this is a PLT stub: the symbol that it leads to.
    pub(super) fn import_name(&self, index: usize) -> Option<&[u8]> {
        if let Origin::Stub(Stub::Import(offset)) = self.names[index] { Some(self.imports.name(offset)) } else { None }
    }

    /// If this is the padding that the kernel keeps before a function: that function.
    pub fn owner_of_padding(&self, index: usize) -> Option<usize> {
        let name = self.symbol_name(index)?;
        let is_padding = [PADDING, TYPE_CHECK].iter().any(|start| name.starts_with(start.as_bytes()));
        (is_padding && index + 1 < self.len()).then_some(index + 1)
    }

    /// Whether the compiler split this off another function, which jumps to it without calling it.
    pub fn is_cold_part(&self, index: usize) -> bool {
        let is_cold = |name: &[u8]| name.split(|&byte| byte == b'.').skip(1).any(|part| part == b"cold");
        !self.is_go && self.symbol_name(index).is_some_and(is_cold)
    }

    pub fn role(&self, index: usize) -> Role {
        match self.symbol_name(index) {
            // The assembly function that jumps is local, and so has no package in its name.
            Some(b"gogo") if self.is_go => Role::Go(Go::Gogo),
            Some(name) => Role::of_symbol(name),
            None if self.names[index] == Origin::Stub(Stub::Binder) => Role::Binder,
            None if matches!(self.names[index], Origin::Stub(_)) => Role::Stub,
            None => Role::Ordinary,
        }
    }

    fn name_at(&self, offset: u32) -> Name {
        let name = Name::of_symbol(self.table().name(offset));
        if self.is_go && name.language == Language::Other { Name { language: Language::Go, ..name } } else { name }
    }

    /// The name to show, and the others. An implementation that has no symbol goes by the name of its IFUNC.
    pub fn names(&self, index: usize) -> (Option<Name>, Vec<Alias>) {
        let first = self.other_names.partition_point(|other| other.address < self.starts[index]);
        let others = self.other_names[first..].iter().take_while(|other| other.address == self.starts[index]);
        let others =
            others.take(MAX_ALIASES).map(|other| Alias { name: self.name_at(other.name), is_ifunc: other.is_ifunc });
        let mut aliases: Vec<Alias> = others.collect();
        let name = match self.names[index] {
            Origin::Symbol(offset) => Some(self.name_at(offset)),
            Origin::Resolver(offset) => Some(self.name_at(offset).with_suffix(RESOLVER_SUFFIX)),
            Origin::Stub(Stub::Import(offset)) => {
                Some(Name::of_symbol(self.imports.name(offset)).with_suffix(STUB_SUFFIX))
            }
            Origin::Stub(Stub::Resolved(resolver)) => {
                let ifunc = self.ifuncs.get(self.ifuncs.partition_point(|ifunc| ifunc.address < resolver));
                let name = match (ifunc.filter(|ifunc| ifunc.address == resolver), self.names[self.index_of(resolver)])
                {
                    (Some(&Symbol { name, .. }), _) | (None, Origin::Symbol(name)) => self.name_at(name),
                    _ => Name::plain(format!("*ABS*+{resolver}")),
                };
                Some(name.with_suffix(STUB_SUFFIX))
            }
            Origin::Stub(Stub::Binder) | Origin::None => aliases.first().map(|alias| alias.name.clone()),
        };
        // Versions of one symbol, and a constructor's variants, read the same.
        let mut seen: FxHashSet<Arc<str>> = name.iter().map(|name| Arc::clone(&name.text)).collect();
        aliases.retain(|alias| seen.insert(Arc::clone(&alias.name.text)));
        (name, aliases)
    }
}

/// The symbols of code, by address. Among aliases, the name that people know the function by comes first.
fn ranked_symbols(table: &SymbolTable) -> Vec<Symbol> {
    // Go's linker gives each section of a C object a symbol like a function's.
    let is_section = |symbol: &Symbol| {
        let name = table.name(symbol.name);
        name.ends_with(b")") && memchr::memmem::find(name, b"(.text").is_some()
    };
    let mut symbols: Vec<Symbol> =
        table.symbols.iter().filter(|symbol| symbol.is_code && !is_section(symbol)).copied().collect();
    let rank = |symbol: &Symbol| {
        let name = table.name(symbol.name);
        let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
        (symbol.is_ifunc, symbol.size == 0, underscores, Reverse(symbol.global), name.len(), name)
    };
    symbols.sort_unstable_by(|a, b| a.address.cmp(&b.address).then_with(|| rank(a).cmp(&rank(b))));
    symbols
}
