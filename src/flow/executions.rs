//! How often each instruction ran.
//!
//! Generated code and the walker count blocks. Those are expanded only at the end, or before a decoder forgets them.

use rustc_hash::FxHashMap;

use super::blocks::{BlockCounts, BlockId, Blocks, Times};
use crate::code::Place;
use crate::x86::Mode;

/// Instructions of one function that ran one after the other. Each form of a patched instruction has its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stretch {
    pub place: Place,
    pub bytes: Box<[u8]>,
    pub mode: Mode,
    pub instructions: u8,
}

impl Stretch {
    pub fn contains(&self, place: Place) -> bool {
        place.function == self.place.function
            && (place.offset.wrapping_sub(self.place.offset) as usize) < self.bytes.len()
    }
}

/// Stretches may overlap, since the flow can enter and leave straight-line code anywhere.
#[derive(Debug, Default)]
pub struct Executions(FxHashMap<Stretch, Times>);

impl Executions {
    pub fn iter(&self) -> impl Iterator<Item = (&Stretch, Times)> {
        self.0.iter().map(|(stretch, &times)| (stretch, times))
    }

    pub fn absorb(&mut self, mut other: Executions) {
        if other.0.len() > self.0.len() {
            std::mem::swap(self, &mut other);
        }
        for (stretch, times) in other.0 {
            *self.0.entry(stretch).or_default() += times;
        }
    }
}

impl BlockCounts {
    /// The code of the counted `blocks` must not have been let go.
    pub fn into_executions(self, blocks: &Blocks) -> Executions {
        let stretch = |id: BlockId, length: usize, instructions: u8| Stretch {
            place: blocks[id].place,
            bytes: blocks.bytes(id)[..length].into(),
            mode: blocks.mode(id),
            instructions,
        };
        let mut all = FxHashMap::<Stretch, Times>::default();
        all.reserve(self.whole.len());
        for (id, times) in (0..).map(BlockId).zip(self.whole).filter(|(_, times)| *times != Times::default()) {
            *all.entry(stretch(id, blocks[id].length.into(), blocks[id].instructions)).or_default() += times;
        }
        for ((id, length, instructions), ran) in self.parts {
            all.entry(stretch(id, length, instructions)).or_default().ran += ran;
        }
        Executions(all)
    }
}
