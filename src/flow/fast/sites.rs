//! The blocks of each step through a function whose lines are followed, as the walker would tell of them.

use std::ops::Range;

use crate::code::CodeSite;
use crate::flow::blocks::{Block, Exit};
use crate::flow::sink::{StepSite, StepThrough};
use crate::x86::Class;

/// Where the sites of one step are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Path {
    first: u32,
    length: u8,
}

impl Path {
    /// That of a step through a function without sites.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }
}

#[derive(Debug, Default)]
pub(super) struct StepSites {
    /// By step.
    pub paths: Vec<Path>,
    sites: Vec<StepSite>,
}

impl StepSites {
    pub fn len(&self) -> usize {
        self.sites.len()
    }

    /// Each of the `steps` runs through `blocks`.
    pub fn set(&mut self, steps: Range<usize>, blocks: &[Block]) {
        let uses_packet = |block: &Block| {
            matches!(
                block.exit,
                Exit::By(Class::Conditional | Class::Return | Class::IndirectJump | Class::IndirectCall)
            )
        };
        let path = Path { first: self.sites.len() as u32, length: blocks.len() as u8 };
        let mut packets_after = blocks.iter().filter(|block| uses_packet(block)).count() as u32;
        for block in blocks {
            packets_after -= u32::from(uses_packet(block));
            let site = CodeSite { offset: block.place.offset, instructions: block.instructions };
            let exit = site.offset.wrapping_add(u32::from(block.length) - 1);
            self.sites.push(StepSite { site, exit, packets_after });
        }
        self.paths.resize(self.paths.len().max(steps.end), Path::default());
        self.paths[steps].fill(path);
    }

    /// The step along `path` that has ended at `ordinal`.
    #[inline]
    pub fn step(&self, path: Path, ordinal: u32) -> StepThrough<'_> {
        StepThrough { sites: &self.sites[path.first as usize..][..path.length.into()], key: path.first, ordinal }
    }
}
