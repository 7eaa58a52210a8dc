//! Takes out the DWARF of code that the linker has discarded.
//!
//! GNU ld and lld leave it at address 0, where it overlaps the live code of a position-independent file. Each such
//! address becomes the tombstone -1, which gimli and addr2line pass over.

use gimli::{AttributeValue, DebugAbbrev, DebugInfo, LittleEndian, SectionId};
use rustc_hash::FxHashMap;

use super::elf::Headers;
use crate::x86::Mode;

/// No discarded function is taken to be longer. That spares large programs, whose code starts later, the search.
const MAX_FUNCTION: u64 = 256 << 10;

const ZERO: [u8; 8] = [0; 8];
const TOMBSTONE: [u8; 8] = [0xff; 8];

/// Replaces each zero address that follows `opcode`. False if there is none.
fn bury_after(opcode: &[u8], section: &mut [u8]) -> bool {
    let found = Vec::from_iter(memchr::memmem::find_iter(section, &[opcode, &ZERO].concat()));
    found.iter().for_each(|at| section[at + opcode.len()..][..8].copy_from_slice(&TOMBSTONE));
    !found.is_empty()
}

/// `sections` are those of the file with `headers`.
pub fn bury(headers: &Headers, sections: &mut FxHashMap<SectionId, Vec<u8>>) {
    let can_overlap = headers.sections.iter().any(|each| each.executable && each.extent.address.0 < MAX_FUNCTION);
    let set_address = [0, 9, gimli::DW_LNE_set_address.0];
    let lines = sections.entry(SectionId::DebugLine).or_default();
    if !can_overlap || headers.mode != Mode::Bits64 || !bury_after(&set_address, lines) {
        return;
    }
    for kind in [gimli::DW_RLE_start_length, gimli::DW_RLE_base_address] {
        bury_after(&[kind.0], sections.entry(SectionId::DebugRngLists).or_default());
    }
    let addresses = sections.entry(SectionId::DebugAddr).or_default().as_chunks_mut().0;
    addresses.iter_mut().filter(|address| **address == ZERO).for_each(|address| *address = TOMBSTONE);
    let mut info = sections.remove(&SectionId::DebugInfo).unwrap_or_default();
    let mut found = Vec::new();
    // What comes before any damage can still be mended.
    let _ = find_functions_at_zero(&info, sections.entry(SectionId::DebugAbbrev).or_default(), &mut found);
    found.into_iter().for_each(|at| info[at..][..8].copy_from_slice(&TOMBSTONE));
    sections.insert(SectionId::DebugInfo, info);
}

/// Adds the offsets in `info` of their `DW_AT_low_pc`.
fn find_functions_at_zero(info: &[u8], abbreviations: &[u8], found: &mut Vec<usize>) -> gimli::Result<()> {
    for unit in DebugInfo::new(info, LittleEndian).units() {
        let unit = unit?;
        let abbreviations = unit.abbreviations(&DebugAbbrev::new(abbreviations, LittleEndian))?;
        let mut entries = unit.entries_raw(&abbreviations, None)?;
        while !entries.is_empty() && unit.address_size() == 8 {
            let Some(entry) = entries.read_abbreviation()? else { continue };
            if entry.tag() != gimli::DW_TAG_subprogram {
                entries.skip_attributes(entry.attributes())?;
                continue;
            }
            for &attribute in entry.attributes() {
                let at = unit.offset().0 + entries.next_offset().0;
                let value = entries.read_attribute(attribute)?.raw_value();
                let is_low_pc = attribute.name() == gimli::DW_AT_low_pc && attribute.form() == gimli::DW_FORM_addr;
                found.extend((is_low_pc && value == AttributeValue::Addr(0)).then_some(at));
            }
        }
    }
    Ok(())
}
