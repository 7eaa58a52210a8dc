//! Turns a copy of a kernel into code that can be followed.

use std::ops::Range;
use std::path::Path;

use super::kernel_names::PADDING;
use super::module::drop_aliases;
use crate::stream::{BuildId, Code, Content, KernelCopy, Map, Memory, Owner, Part, Symbol, Whose};
use crate::units::{Address, FileOffset, ObjectAddress, Thread};

/// The kernel and its modules lie in the last two gigabytes, and offsets count from there.
const BASE: u64 = 0xffff_ffff_8000_0000;

/// A line of kallsyms.
#[derive(Clone, Copy, Debug)]
pub struct KernelSymbol<'a> {
    pub address: Address,
    pub is_code: bool,
    pub is_global: bool,
    pub name: &'a str,
    /// Without its brackets; `bpf` and `__builtin__ftrace` are among them.
    pub module: Option<&'a str>,
}

/// Parses kallsyms. It leaves out the `__pfx_` symbols, which name the padding before functions.
pub fn symbols(kallsyms: &[u8]) -> impl Iterator<Item = KernelSymbol<'_>> {
    with_padding(kallsyms).filter(|symbol| !symbol.name.starts_with(PADDING))
}

fn with_padding(kallsyms: &[u8]) -> impl Iterator<Item = KernelSymbol<'_>> {
    fn parse(line: &[u8]) -> Option<KernelSymbol<'_>> {
        let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
        let address = Address(u64::from_str_radix(words.next()?, 16).ok()?);
        let kind = words.next()?;
        let name = words.next()?;
        let is_code = matches!(kind, "t" | "T" | "w" | "W");
        let is_global = matches!(kind, "T" | "W");
        let module = words.next().map(|module| module.trim_matches(['[', ']']));
        Some(KernelSymbol { address, is_code, is_global, name, module })
    }
    kallsyms.split(|&byte| byte == b'\n').filter_map(parse)
}

/// The address of a symbol of the kernel itself.
pub fn address_of(kallsyms: &[u8], name: &str) -> Option<Address> {
    let end = memchr::memmem::find(kallsyms, format!(" {name}\n").as_bytes())?;
    let start = memchr::memrchr(b'\n', &kallsyms[..end]).map_or(0, |newline| newline + 1);
    symbols(&kallsyms[start..]).next().map(|symbol| symbol.address)
}

/// The address by which perf tells one relocation of a kernel from another.
pub fn reference(kallsyms: &[u8]) -> Option<Address> {
    address_of(kallsyms, "_text").or_else(|| address_of(kallsyms, "_stext"))
}

/// A line of /proc/modules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Module {
    /// Where its text starts.
    pub address: Address,
    pub name: String,
    /// The size of its text and data together, which need not be adjacent.
    pub size: u64,
}

/// Parses /proc/modules, and sorts the modules by address.
pub fn modules(text: &[u8]) -> Vec<Module> {
    let parse = |line: &str| {
        let words: Vec<&str> = line.split_ascii_whitespace().collect();
        let address = Address(u64::from_str_radix(words.get(5)?.strip_prefix("0x")?, 16).ok()?);
        Some(Module { address, name: words[0].to_owned(), size: words[1].parse().ok()? })
    };
    let mut modules: Vec<Module> = String::from_utf8_lossy(text).lines().filter_map(parse).collect();
    modules.sort();
    modules
}

/// The maps that perf expects: the kernel's, and one for each module.
pub fn perf_maps(copy: &KernelCopy) -> Vec<Map> {
    let map = |start: Address, end: u64, path: String| {
        Map::new(Thread::UNKNOWN, start, end.saturating_sub(start.0), crate::stream::Identity::UNKNOWN, path.into())
    };
    let start = reference(&copy.kallsyms).unwrap_or_default();
    let end = address_of(&copy.kallsyms, "_etext").unwrap_or_default();
    let mut maps = vec![Map { offset: FileOffset(start.0), ..map(start, end.0, format!("{}_text", Map::KERNEL)) }];
    let modules = modules(&copy.modules);
    for (index, module) in modules.iter().enumerate() {
        let next = modules.get(index + 1).map_or(u64::MAX, |next| next.address.0);
        let end = next.min(module.address.0.saturating_add(module.size));
        maps.push(map(module.address, end, format!("[{}]", module.name)));
    }
    maps
}

/// The mappings of a kernel and its modules, with their code. They share one object, so that
/// calls between modules and the kernel stay on the fast path.
pub fn load(copy: &KernelCopy, whose: Whose) -> Vec<Map> {
    let offset = |address: Address| FileOffset(address.0.wrapping_sub(BASE));
    let mut named: Vec<KernelSymbol<'_>> =
        with_padding(&copy.kallsyms).filter(|symbol| symbol.is_code && symbol.address.0 >= BASE).collect();
    // Padding is a run of NOPs that nothing reaches, unless a mitigation has put an instruction at its end.
    named.retain(|symbol| !symbol.name.starts_with(PADDING) || is_used_padding(copy, symbol.address));
    named.sort_by_key(|symbol| symbol.address);
    let mut memory = Memory::default();
    let owners = owners(copy, &named, whose);
    for (start, bytes) in copy.text.iter().filter(|(start, _)| start.0 >= BASE) {
        let end = start.0.saturating_add(bytes.len() as u64);
        for (range, owner) in &owners {
            let from = range.start.max(start.0);
            let to = range.end.min(end);
            if from >= to {
                continue;
            }
            let owner = Owner { address: ObjectAddress(owner.address.0 + (from - range.start)), ..owner.clone() };
            let mut bytes = bytes[(from - start.0) as usize..(to - start.0) as usize].to_vec();
            // No perf event is open inside a guest, and some of the code differs then.
            if whose != Whose::Host {
                for &(address, byte) in &copy.metadata.untraced {
                    if (from..to).contains(&address.0) {
                        bytes[(address.0 - from) as usize] = byte;
                    }
                }
            }
            memory.parts.push(Part { offset: offset(Address(from)), bytes, owner: Some(owner) });
        }
    }
    memory.symbols = named
        .iter()
        .map(|symbol| Symbol { offset: offset(symbol.address), size: 0, name: symbol.name.into() })
        .collect();
    drop_aliases(&mut memory.symbols);
    memory.patchable = copy.metadata.patchable.iter().map(|&(address, why)| (offset(address), why)).collect();
    memory.patchable.sort();
    let ranges: Vec<(FileOffset, u64)> =
        memory.parts.iter().map(|part| (part.offset, part.bytes.len() as u64)).collect();
    // A stream has only one copy of the host's kernel and of each guest's, so there is no need to hash the bytes.
    let id = BuildId::of_digest(sha1_smol::Sha1::from(format!("{whose:?}")).digest().bytes());
    let code = Code { id, path: Path::new(kernel_name(whose)).into(), content: Content::Memory(memory.into()) };
    let map = |(offset, length): (FileOffset, u64)| Map {
        offset,
        ..Map::of(&code, Thread::UNKNOWN, Address(BASE + offset.0), length)
    };
    ranges.into_iter().map(map).collect()
}

fn is_used_padding(copy: &KernelCopy, start: Address) -> bool {
    const SIZE: usize = 16;
    let part = copy.text[..copy.text.partition_point(|(first, _)| *first <= start)].last();
    let padding = part.and_then(|(first, bytes)| bytes.get((start.0 - first.0) as usize..)?.first_chunk::<SIZE>());
    padding.is_some_and(|padding| padding.iter().any(|&byte| byte != 0x90 && byte != 0xcc))
}

fn kernel_name(whose: Whose) -> &'static str {
    if whose == Whose::Host { Map::KERNEL } else { "[guest.kernel.kallsyms]" }
}

/// Divides the addresses among the kernel, the sections of modules, and whatever else has symbols, in ascending order.
fn owners(copy: &KernelCopy, named: &[KernelSymbol<'_>], whose: Whose) -> Vec<(Range<u64>, Owner)> {
    let owner = |object: String, section: Option<&str>, build_id: Option<BuildId>| Owner {
        object,
        section: section.map(str::to_owned),
        build_id,
        address: ObjectAddress(0),
    };
    let sections = &copy.metadata.sections;
    let mut owners = Vec::new();
    for section in sections {
        let range = section.address.0..section.address.0.saturating_add(section.size);
        owners.push((range, owner(format!("[{}]", section.module), Some(&section.section), section.build_id)));
    }
    let with_sections: rustc_hash::FxHashSet<&str> = sections.iter().map(|section| section.module.as_str()).collect();
    for group in named.chunk_by(|a, b| a.module == b.module) {
        let owner = match group[0].module {
            Some(module) if with_sections.contains(module) => continue,
            Some(module) => owner(format!("[{module}]"), None, None),
            None => owner(kernel_name(whose).into(), Some(".text"), copy.metadata.build_id),
        };
        owners.push((group[0].address.0..u64::MAX, owner));
    }
    // Each range ends where the next starts, if not before.
    owners.sort_by_key(|(range, _)| range.start);
    let mut next_start = u64::MAX;
    for (range, _) in owners.iter_mut().rev() {
        range.end = range.end.min(next_start);
        next_start = range.start;
    }
    owners
}
