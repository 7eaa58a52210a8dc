//! Source lines and inlined calls, from DWARF.

use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult};
use rustc_hash::FxHashMap;

use super::dwarf::{Bytes, DebugInfo};
use super::name::Name;
use crate::stream::printable;
use crate::units::ObjectAddress;

/// A line of a function, which may have been inlined. All text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: Option<Name>,
    pub file: String,
    pub line: u32,
}

/// A [`SourceFrame`] as the DWARF has it. Making its text safe and demangling it costs more than finding it.
#[derive(PartialEq, Eq, Hash)]
struct RawFrame<'a> {
    function: Option<Bytes>,
    file: &'a str,
    line: u32,
}

impl RawFrame<'_> {
    fn describe(self) -> SourceFrame {
        let function = self.function.map(|name| Name::of_symbol(&name));
        SourceFrame { function, file: printable(self.file.as_bytes()), line: self.line }
    }
}

pub struct Lines {
    context: addr2line::Context<Bytes>,
    info: DebugInfo,
}

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Lines")
    }
}

impl Lines {
    pub fn new(info: DebugInfo) -> Option<Lines> {
        Some(Lines { context: addr2line::Context::from_arc_dwarf(Arc::clone(&info.main)).ok()?, info })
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
        let mut lookup = self.context.find_frames(address.0);
        let mut frames = loop {
            match lookup {
                LookupResult::Load { load, continuation } => {
                    let part = self.info.split_part(load.dwo_id, load.comp_dir.as_ref(), load.path.as_ref());
                    lookup = continuation.resume(part.map(Arc::new));
                }
                LookupResult::Output(frames) => break frames.ok(),
            }
        };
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
