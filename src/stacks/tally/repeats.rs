//! Counts how often the same sites run again in the same context, which is far cheaper than charging each of them.

use super::runs::RunContext;
use crate::flow::Path;

const SLOT_BITS: u32 = 12;

/// A few sites that have run one after the other.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// The context of their function, and the key of their path.
    pub key: (u32, u32),
    pub times: u64,
    /// The context of each site, and its instructions. Those that are not needed have none.
    pub contexts: [u32; Row::LENGTH],
    pub instructions: [u8; Row::LENGTH],
}

impl Row {
    const LENGTH: usize = Path::MAX_LENGTH;
    pub const NONE: Row = Row { key: (u32::MAX, 0), times: 0, contexts: [0; _], instructions: [0; _] };

    fn charge(&self, contexts: &mut [RunContext]) {
        for (&context, &instructions) in
            self.contexts.iter().zip(&self.instructions).take_while(|&(_, &count)| count != 0)
        {
            contexts[context as usize].counts.instructions += self.times * u64::from(instructions);
        }
    }
}

/// A direct-mapped cache. A row is charged to its contexts when it leaves.
#[derive(Debug)]
pub(super) struct Repeats(Box<[Row; 1 << SLOT_BITS]>);

impl Default for Repeats {
    fn default() -> Repeats {
        Repeats(vec![Row::NONE; 1 << SLOT_BITS].try_into().expect("the lengths agree"))
    }
}

impl Repeats {
    #[inline]
    fn slot(&mut self, (context, site): (u32, u32)) -> &mut Row {
        let hash = context.wrapping_mul(0x9e37_79b1).wrapping_add(site.wrapping_mul(0x85eb_ca6b));
        &mut self.0[(hash >> (32 - SLOT_BITS)) as usize]
    }

    /// False if the row is not here.
    #[inline]
    pub fn count(&mut self, key: (u32, u32)) -> bool {
        let row = self.slot(key);
        row.times += u64::from(row.key == key);
        row.key == key
    }

    pub fn insert(&mut self, row: Row, contexts: &mut [RunContext]) {
        std::mem::replace(self.slot(row.key), row).charge(contexts);
    }

    pub fn drain(&mut self, contexts: &mut [RunContext]) {
        self.0.iter_mut().for_each(|row| std::mem::replace(row, Row::NONE).charge(contexts));
    }
}
