//! Source lines and inlined calls, from DWARF.

use std::fs::File;
use std::sync::Arc;

use gimli::{Dwarf, EndianArcSlice, LittleEndian, SectionId};
use rustc_hash::FxHashMap;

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

type Bytes = EndianArcSlice<LittleEndian>;

/// A [`SourceFrame`] as the DWARF has it. Making its text safe and demangling it costs more than finding it.
#[derive(PartialEq, Eq, Hash)]
struct RawFrame<'a> {
    function: Option<Bytes>,
    file: &'a str,
    line: u32,
}

impl RawFrame<'_> {
    fn describe(self) -> SourceFrame {
        let function = self.function.map(|name| demangle(&name));
        SourceFrame { function, file: printable(self.file.as_bytes()), line: self.line }
    }
}

pub struct Lines(addr2line::Context<Bytes>);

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
        self.raw_frames(address).map(RawFrame::describe).collect()
    }

    /// Sums `counts` by the line at their address. Leaves out those without one.
    pub fn sum(&self, counts: impl Iterator<Item = (ObjectAddress, u64)>) -> Vec<(SourceFrame, u64)> {
        let mut sums = FxHashMap::<RawFrame<'_>, u64>::default();
        for (address, count) in counts {
            if let Some(frame) = self.raw_frames(address).next() {
                *sums.entry(frame).or_default() += count;
            }
        }
        sums.into_iter().map(|(frame, sum)| (frame.describe(), sum)).collect()
    }

    fn raw_frames(&self, address: ObjectAddress) -> impl Iterator<Item = RawFrame<'_>> {
        let mut frames = self.0.find_frames(address.0).skip_all_loads().ok();
        std::iter::from_fn(move || frames.as_mut()?.next().ok().flatten()).filter_map(|frame| {
            let location = frame.location?;
            Some(RawFrame {
                function: frame.function.map(|name| name.name),
                file: location.file?,
                line: location.line?,
            })
        })
    }
}
