//! Takes out an ELF file that is mapped from within another file, such as an archive or a self-extracting program.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::elf::ELFMAG;

use crate::code::{Extent, Headers, memory_file};
use crate::stream::Map;
use crate::units::{FileOffset, ObjectAddress};

const PAGE: u64 = 4096;
/// Its text is looked for no further from its start.
const MAX_DISTANCE: u64 = 64 << 20;
const MAX_SIZE: u64 = 1 << 30;

/// Whether `file` is an ELF file with code in the part that `map` has mapped.
pub fn has_text(file: &File, map: &Map) -> bool {
    let overlaps = |segment: &Extent| {
        segment.offset.0 < map.offset.0.saturating_add(map.length)
            && map.offset.0 < segment.offset.0.saturating_add(segment.size)
    };
    Headers::read(file).is_some_and(|headers| headers.segments.iter().any(overlaps))
}

/// A copy of the ELF file whose text `map` has mapped from `outer`, and where that file starts.
pub fn elf_in(outer: &File, map: &Map) -> Option<(File, FileOffset)> {
    let mut header = [0; 64];
    let mut starts = (map.offset.0.saturating_sub(MAX_DISTANCE).max(PAGE) / PAGE..=map.offset.0 / PAGE)
        .rev()
        .map(|page| page * PAGE);
    let start = starts.find(|&start| outer.read_exact_at(&mut header, start).is_ok() && header.starts_with(&ELFMAG))?;
    // Linkers put the section headers last. Without them, the text has to do.
    let (elf, _) = object::from_bytes::<object::elf::FileHeader64<object::LittleEndian>>(&header).ok()?;
    let sections =
        u64::from(elf.e_shnum.get(object::LittleEndian)) * u64::from(elf.e_shentsize.get(object::LittleEndian));
    let size = elf.e_shoff.get(object::LittleEndian).saturating_add(sections).max(map.offset.0 - start + map.length);
    let size = size.min(outer.metadata().ok()?.len().checked_sub(start)?).min(MAX_SIZE);
    let inner =
        memory_file(&Extent { offset: FileOffset(start), address: ObjectAddress(0), size }.read(outer)?).ok()?;
    has_text(&inner, &Map { offset: FileOffset(map.offset.0 - start), ..map.clone() })
        .then_some((inner, FileOffset(start)))
}
