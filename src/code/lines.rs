//! Source lines and inlined calls, from DWARF.

use std::fs::File;
use std::sync::Arc;

use gimli::{Dwarf, EndianArcSlice, LittleEndian, SectionId};

use super::elf::Headers;
use super::functions::demangle;
use crate::stream::printable;
use crate::units::ObjectAddress;

/// A line of a function, which may have been inlined. All text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: Option<String>,
    pub file: String,
    pub line: u32,
}

pub struct Lines(addr2line::Context<EndianArcSlice<LittleEndian>>);

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Lines")
    }
}

impl Lines {
    pub fn read(file: &File) -> Option<Lines> {
        let headers = Headers::read(file).filter(|headers| headers.section(".debug_line").is_some())?;
        let section = |id: SectionId| {
            let bytes: Arc<[u8]> = headers.content(file, id.name()).unwrap_or_default().into();
            Ok::<_, gimli::Error>(EndianArcSlice::new(bytes, LittleEndian))
        };
        addr2line::Context::from_dwarf(Dwarf::load(section).ok()?).ok().map(Lines)
    }

    /// The line at `address`, and then the line of each call by which it was inlined.
    pub fn frames(&self, address: ObjectAddress) -> Vec<SourceFrame> {
        let Ok(mut frames) = self.0.find_frames(address.0).skip_all_loads() else { return Vec::new() };
        let describe = |frame: addr2line::Frame<'_, EndianArcSlice<LittleEndian>>| {
            let location = frame.location?;
            let raw_name = frame.function.as_ref().and_then(|name| name.raw_name().ok());
            let function = raw_name.map(|name| demangle(name.as_bytes()));
            Some(SourceFrame { function, file: printable(location.file?.as_bytes()), line: location.line? })
        };
        std::iter::from_fn(|| frames.next().ok().flatten()).filter_map(describe).collect()
    }
}
