//! Reads the names of a Go program's functions from `.gopclntab`, which its runtime needs and stripping leaves.

use std::fs::File;

use super::elf::{Headers, Symbol, SymbolTable};
use crate::stream::bytes::Fields;
use crate::units::ObjectAddress;
use crate::x86::Mode;

/// Where the table's parts are, which depends on the release that wrote it.
struct Layout {
    functions: usize,
    /// What the offsets of a function's record and of its name count from.
    records: usize,
    names: usize,
    /// The size of the fields that hold an address or the offset of a record.
    field: usize,
    /// What the addresses count from.
    text: u64,
}

pub fn is_go(headers: &Headers) -> bool {
    [".gopclntab", ".go.buildinfo", ".note.go.buildid"].iter().any(|name| headers.section(name).is_some())
}

/// `None` unless the file has a table that makes sense.
pub fn read(file: &File, headers: &Headers) -> Option<SymbolTable> {
    let pointer = if headers.mode == Mode::Bits64 { 8 } else { 4 };
    let text = headers.section(".text")?.extent.address;
    // An external linker merges the table into other data, so it is found by the end of its magic number.
    let sections = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
    sections.iter().filter_map(|name| headers.content(file, name)).find_map(|bytes| {
        let mark = [0xff, 0xff, 0xff, 0, 0, 1, pointer as u8];
        let starts = memchr::memmem::find_iter(&bytes, &mark).filter_map(|at| at.checked_sub(1));
        starts.take(MAX_TRIES).find_map(|start| parse(&bytes[start..], pointer, text))
    })
}

const MAX_TRIES: usize = 16;

fn parse(table: &[u8], pointer: usize, text: ObjectAddress) -> Option<SymbolTable> {
    let number = |at: usize, size: usize| {
        let bytes = table.get(at..at.checked_add(size)?)?;
        Some(bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    };
    let word = |index: usize| number(8 + index * pointer, pointer).map(|word| word as usize);
    let layout = match table[0] {
        // Go 1.2 to 1.15
        0xfb => Layout { functions: 8 + pointer, records: 0, names: 0, field: pointer, text: 0 },
        // Go 1.16 and 1.17
        0xfa => Layout { functions: word(6)?, records: word(6)?, names: word(2)?, field: pointer, text: 0 },
        // From Go 1.18 on. The start of the text is zero where a relocation gives it.
        0xf0 | 0xf1 => {
            let text = Some(word(2)? as u64).filter(|&start| start != 0).unwrap_or(text.0);
            Layout { functions: word(7)?, records: word(7)?, names: word(3)?, field: 4, text }
        }
        _ => return None,
    };
    // Each entry is an address and the offset of a record. One more address ends the last function.
    let field = |index: usize| number(layout.functions.checked_add(index * layout.field)?, layout.field);
    let mut symbols = SymbolTable::default();
    for index in 0..word(0)? {
        let start = field(2 * index)?;
        let size = field(2 * index + 2)?.checked_sub(start)?;
        let name_field = layout.records.checked_add(field(2 * index + 1)? as usize)?.checked_add(layout.field)?;
        let name = Fields(table.get(layout.names.checked_add(number(name_field, 4)? as usize)?..)?).text();
        // Names are stored once, so together they cannot be much longer than the table.
        if symbols.names.len() > 2 * table.len() {
            return None;
        }
        let address = ObjectAddress(layout.text.checked_add(start)?);
        symbols.push(
            Symbol { name: 0, address, size, global: true, is_code: true, is_ifunc: false, is_label: false },
            name,
        );
    }
    Some(symbols).filter(|symbols| !symbols.symbols.is_empty())
}
