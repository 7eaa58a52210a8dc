//! Assembles the `code` sections of a scenario.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::text::{Scenario, number};
use crate::stream::{Code, KernelCopy, Map, Memory, Record, Symbol, Whose};
use crate::units::{Address, FileOffset, Thread};

const KERNEL_START: u64 = 0xffff_ffff_8100_0000;
const GUEST_KERNEL_START: u64 = 0xffff_ffff_8200_0000;
/// The distance between objects that are given no address.
const OBJECT_SPACING: u64 = 0x10_0000;

/// A file, or a kernel.
struct Object {
    start: u64,
    bytes: Vec<u8>,
    symbols: Vec<Symbol>,
}

#[derive(Default)]
pub struct Program {
    objects: BTreeMap<String, Object>,
    /// The address of each instruction of each function, and then that of the function's end.
    functions: BTreeMap<String, Vec<u64>>,
}

/// The opcode, and the target if a 32-bit displacement follows it.
fn encode(instruction: &str) -> (&'static [u8], Option<&str>) {
    match instruction.split(' ').collect::<Vec<_>>()[..] {
        ["nop"] => (b"\x90", None),
        ["int3"] => (b"\xcc", None),
        ["ret"] => (b"\xc3", None),
        ["call", "*"] => (b"\xff\xd0", None),
        ["jmp", "*"] => (b"\xff\xe0", None),
        ["call", target] => (b"\xe8", Some(target)),
        ["jmp", target] => (b"\xe9", Some(target)),
        ["jcc", target] => (b"\x0f\x85", Some(target)),
        ["syscall"] => (b"\x0f\x05", None),
        ["sysret"] => (b"\x48\x0f\x07", None),
        ["iret"] => (b"\x48\xcf", None),
        ["vmresume"] => (b"\x0f\x01\xc3", None),
        ["mov", "cr3"] => (b"\x0f\x22\xd8", None),
        ["mov", "rsp"] => (b"\x48\x8b\x27", None),
        ["mov", "(rsp)"] => (b"\x48\x89\x04\x24", None),
        ["push"] => (b"\x50", None),
        ["rseq-signature"] => (b"\x0f\xb9\x3d\x53\x30\x05\x53", None),
        _ => panic!("`{instruction}` is no instruction of a scenario"),
    }
}

/// The name and the instructions in `name: first; second`.
fn split_function(line: &str) -> (&str, impl Iterator<Item = &str>) {
    let (name, body) = line.split_once(": ").unwrap_or_else(|| panic!("`{line}` names no function"));
    (name, body.split("; "))
}

impl Program {
    pub fn assemble(scenario: &Scenario) -> Program {
        let mut program = Program::default();
        let mut placed = Vec::new();
        for ((heading, lines), index) in scenario.code.iter().zip(1..) {
            let (name, start) = match heading.split_once(" at ") {
                Some((name, address)) => (name, number(address)),
                None if heading == "kernel" => ("kernel", KERNEL_START),
                None if heading == "guest-kernel" => ("guest-kernel", GUEST_KERNEL_START),
                None => (heading.as_str(), index * OBJECT_SPACING),
            };
            program.lay_out(start, lines);
            placed.push((name, start, lines));
        }
        for (name, start, lines) in placed {
            let object = program.emit(start, lines);
            program.objects.insert(name.into(), object);
        }
        program
    }

    fn lay_out(&mut self, mut next: u64, lines: &[String]) {
        for line in lines {
            let (name, instructions) = split_function(line);
            let mut addresses = vec![next];
            for (opcode, target) in instructions.map(encode) {
                next += (opcode.len() + target.map_or(0, |_| size_of::<i32>())) as u64;
                addresses.push(next);
            }
            assert!(self.functions.insert(name.into(), addresses).is_none(), "two functions are called `{name}`");
        }
    }

    fn emit(&self, start: u64, lines: &[String]) -> Object {
        let mut object = Object { start, bytes: Vec::new(), symbols: Vec::new() };
        for line in lines {
            let (name, instructions) = split_function(line);
            object.symbols.push(Symbol { offset: FileOffset(object.bytes.len() as u64), size: 0, name: name.into() });
            for (opcode, target) in instructions.map(encode) {
                object.bytes.extend(opcode);
                if let Some(target) = target {
                    let end = start + (object.bytes.len() + size_of::<i32>()) as u64;
                    object.bytes.extend((self.address(target).wrapping_sub(end) as i32).to_le_bytes());
                }
            }
        }
        object
    }

    /// Of `function`, of `function[index of an instruction]`, or as a number.
    pub fn address(&self, word: &str) -> u64 {
        if word.starts_with("0x") {
            return number(word);
        }
        let (name, index) = word.strip_suffix(']').and_then(|word| word.split_once('[')).unwrap_or((word, "0"));
        self.function(name)[number(index) as usize]
    }

    pub fn range(&self, function: &str) -> Range<u64> {
        let addresses = self.function(function);
        addresses[0]..addresses[addresses.len() - 1]
    }

    fn function(&self, name: &str) -> &[u64] {
        self.functions.get(name).unwrap_or_else(|| panic!("there is no function `{name}`"))
    }

    pub fn kernel_records(&self) -> Vec<Record> {
        let record = |(name, whose)| Some(Record::Kernel(whose, self.objects.get(name)?.kernel_copy()));
        [("kernel", Whose::Host), ("guest-kernel", Whose::Guest(None))].into_iter().filter_map(record).collect()
    }

    pub fn map(&self, name: &str, thread: Thread) -> Box<Map> {
        let object = self.objects.get(name).unwrap_or_else(|| panic!("there is no code `{name}`"));
        Box::new(Map::of(&object.file(name), thread, Address(object.start), object.bytes.len() as u64))
    }
}

impl Object {
    fn file(&self, name: &str) -> Code {
        let memory = Memory { symbols: self.symbols.clone(), ..Memory::of(self.bytes.clone()) };
        Code::of_memory(format!("/{name}").into(), memory)
    }

    fn kernel_copy(&self) -> Arc<KernelCopy> {
        let line = |symbol: &Symbol| format!("{:x} T {}\n", self.start + symbol.offset.0, symbol.name);
        let kallsyms = self.symbols.iter().map(line).collect::<String>().into_bytes();
        Arc::new(KernelCopy { kallsyms, text: vec![(Address(self.start), self.bytes.clone())], ..Default::default() })
    }
}
