//! Whether a function's callers can run again while a call of it is open, by what the target's files show.
//!
//! Only direct calls and jumps are followed. So a function that has a pointer to it can run at any time, as a callback
//! or as a signal handler. The exceptions are `main` and the start of a thread.

use std::cell::OnceCell;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::elf::{Headers, SymbolTable};
use super::image::Image;
use super::object::Object;
use crate::units::{Address, FileOffset, ObjectAddress};
use crate::x86::{self, Class, Mode};

/// These leave the process, or its program.
const SPAWNERS: [&[u8]; 18] = [
    b"fork",
    b"_Fork",
    b"vfork",
    b"forkpty",
    b"daemon",
    b"system",
    b"popen",
    b"posix_spawn",
    b"posix_spawnp",
    b"execl",
    b"execle",
    b"execlp",
    b"execv",
    b"execve",
    b"execveat",
    b"execvp",
    b"execvpe",
    b"fexecve",
];

/// How the functions of one object are reached. Each goes by its index in the image.
#[derive(Default)]
struct Graph {
    callers: FxHashMap<usize, Vec<usize>>,
    has_pointer: FxHashSet<usize>,
}

struct Linked<'a> {
    image: &'a Image,
    file: Arc<std::fs::File>,
    headers: Headers,
    dynamic: SymbolTable,
    graph: OnceCell<Graph>,
}

impl<'a> Linked<'a> {
    fn read(object: &'a Object) -> Option<Linked<'a>> {
        let (image, file) = (object.image().ok()?, object.file()?);
        let headers = Headers::read(&file).filter(|headers| headers.mode == Mode::Bits64)?;
        headers.section(".text")?;
        let dynamic = headers.symbols(&file, true);
        Some(Linked { image, file, headers, dynamic, graph: OnceCell::new() })
    }

    /// Each dynamic symbol's name and address. That of an import is zero.
    fn symbols(&self) -> impl Iterator<Item = (&[u8], ObjectAddress)> {
        self.dynamic.symbols.iter().map(|symbol| (self.dynamic.name(symbol.name), symbol.address))
    }

    /// Whether the loader gives it the address of the symbol `name`.
    fn has_pointer_to(&self, name: &[u8]) -> bool {
        let relocations = self.headers.relocations(&self.file, ".rela.dyn");
        let mut symbols = relocations.iter().filter_map(|relocation| self.dynamic.symbols.get(relocation.symbol));
        symbols.any(|symbol| self.dynamic.name(symbol.name) == name)
    }

    fn can_spawn(&self) -> bool {
        let functions = &self.image.functions;
        let is_spawner = |&index: &usize| functions.symbol_name(index).is_some_and(|name| SPAWNERS.contains(&name));
        // A static program has only the parts of libc that it may call.
        let is_static = self.symbols().all(|(name, _)| name.is_empty());
        self.symbols().any(|(name, address)| address.0 == 0 && SPAWNERS.contains(&name))
            || (is_static && (0..functions.len()).any(|index| is_spawner(&index)))
    }

    fn graph(&self) -> &Graph {
        self.graph.get_or_init(|| {
            let mut graph = Graph::default();
            (0..self.image.functions.len()).for_each(|index| self.add_code(index, &mut graph));
            // A symbol's own entry is no pointer. Addends are, and so are the words that packed relocations apply to.
            let holds_pointers = |name: &[u8]| name != b".dynsym" && name != b".dynamic" && name != b".eh_frame";
            let data = self.headers.sections.iter().filter(|each| !each.executable && each.extent.address.0 != 0);
            for section in data.filter(|section| holds_pointers(&section.name)) {
                let bytes = section.extent.read(&self.file).filter(|_| !section.name.ends_with(b"bss"));
                let words = bytes.iter().flat_map(|bytes| bytes.as_chunks().0).map(|&word| u64::from_le_bytes(word));
                graph.has_pointer.extend(words.filter_map(|word| self.function_at(word)));
            }
            graph
        })
    }

    /// The function that starts at `address`.
    fn function_at(&self, address: u64) -> Option<usize> {
        let index = self.image.offset_of(ObjectAddress(address)).map(|_| self.index_of(address))?;
        (self.image.functions.range(index).start.0 == address).then_some(index)
    }

    fn index_of(&self, address: u64) -> usize {
        self.image.functions.index_of(ObjectAddress(address))
    }

    fn add_code(&self, index: usize, graph: &mut Graph) {
        let functions = &self.image.functions;
        let start = functions.range(index).start;
        let Some(text) = self.image.offset_of(start).and_then(|offset| self.image.text(offset)) else { return };
        let bytes = &text.bytes[..text.function_bytes.min(text.bytes.len())];
        let loaded = |from: usize, to: usize| -> Vec<usize> {
            let addresses = x86::loaded_addresses(&bytes[from..to], start.0 + from as u64, Mode::Bits64);
            addresses.filter_map(|address| self.function_at(address)).collect()
        };
        let mut after_call = 0;
        for (at, insn) in x86::instructions(Address(start.0), bytes, Mode::Bits64) {
            let next = at.plus(insn.length.into());
            let callee = self.index_of(next.plus(insn.displacement as u64).0);
            if matches!(insn.class, Class::Call | Class::Jump | Class::Conditional) && callee != index {
                graph.callers.entry(callee).or_default().push(index);
            }
            if insn.class == Class::Call {
                let end = (next.0 - start.0) as usize;
                let pointers = loaded(std::mem::replace(&mut after_call, end), end);
                let name = functions.import_name(callee).or(functions.symbol_name(callee));
                let starts_thread = pointers.len() == 1 && name == Some(b"pthread_create");
                graph.has_pointer.extend(pointers.into_iter().filter(|_| !starts_thread));
            }
        }
        // The program's entry point hands `main` to libc.
        if start != self.headers.entry {
            graph.has_pointer.extend(loaded(after_call, bytes.len()));
        }
    }
}

/// Why a breakpoint after a call of the function at `entry` in `objects[home]` may not mark the end of all its calls.
pub fn reentry_hazard(objects: &[Arc<Object>], home: usize, entry: FileOffset) -> Option<&'static str> {
    let Some(all) = objects.iter().map(|object| Linked::read(object)).collect::<Option<Vec<_>>>() else {
        return Some("not all of the target's files are 64-bit ones with section headers");
    };
    if all.iter().any(Linked::can_spawn) {
        return Some("the target can fork or start another program");
    }
    let image = all[home].image;
    let own = (home, (image.text(entry)?.place.function.index() - image.first_function) as usize);
    let (mut pending, mut seen) = (vec![own], FxHashSet::default());
    while let Some((object, function)) = pending.pop() {
        let graph = all[object].graph();
        let start = all[object].image.functions.range(function).start;
        let exported = || all[object].symbols().filter(move |&(_, address)| address == start).map(|(name, _)| name);
        let is_imported_as_pointer = |name| all.iter().any(|other| other.has_pointer_to(name));
        if graph.has_pointer.contains(&function) || exported().any(is_imported_as_pointer) {
            return Some("the function or one of its callers can be called through a pointer, or as a signal handler");
        }
        let mut callers =
            Vec::from_iter(graph.callers.get(&function).into_iter().flatten().map(|&each| (object, each)));
        for name in exported() {
            for (index, other) in all.iter().enumerate() {
                let functions = &other.image.functions;
                let stubs = (0..functions.len()).filter(|&stub| functions.import_name(stub) == Some(name));
                callers.extend(stubs.map(|stub| (index, stub)));
            }
        }
        pending.extend(callers.into_iter().filter(|&caller| seen.insert(caller)));
    }
    // A gate leaves out the places that the function reaches directly, but does not follow a PLT.
    let has_stub = seen.iter().any(|&(object, function)| all[object].image.functions.import_name(function).is_some());
    (has_stub && seen.contains(&own)).then_some("the function can come back to itself through a library")
}
