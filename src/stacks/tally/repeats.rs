//! Counts how often the same spots run again in the same visit, which is far cheaper than charging each of them.

use super::runs::Visit;

const SLOT_BITS: u32 = 10;

/// A few spots that have run one after the other.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// The visit of their function, and the key of the first.
    pub key: (u32, u32),
    pub times: u64,
    /// The visit of each spot, and its instructions. Those that are not needed have none.
    pub visits: [u32; Row::LENGTH],
    pub instructions: [u8; Row::LENGTH],
}

impl Row {
    pub const LENGTH: usize = 8;
    pub const NONE: Row = Row { key: (u32::MAX, 0), times: 0, visits: [0; _], instructions: [0; _] };

    fn charge(&self, visits: &mut [Visit]) {
        for (&visit, &instructions) in self.visits.iter().zip(&self.instructions).take_while(|&(_, &count)| count != 0)
        {
            visits[visit as usize].counts.instructions += self.times * u64::from(instructions);
        }
    }
}

/// A direct-mapped cache. A row is charged to its visits when it leaves.
#[derive(Debug)]
pub(super) struct Repeats(Box<[Row; 1 << SLOT_BITS]>);

impl Default for Repeats {
    fn default() -> Repeats {
        Repeats(Box::new([Row::NONE; _]))
    }
}

impl Repeats {
    #[inline]
    fn slot(&mut self, (visit, spot): (u32, u32)) -> &mut Row {
        let hash = visit.wrapping_mul(0x9e37_79b1).wrapping_add(spot.wrapping_mul(0x85eb_ca6b));
        &mut self.0[(hash >> (32 - SLOT_BITS)) as usize]
    }

    /// False if the row is not here.
    #[inline]
    pub fn count(&mut self, key: (u32, u32)) -> bool {
        let row = self.slot(key);
        row.times += u64::from(row.key == key);
        row.key == key
    }

    pub fn insert(&mut self, row: Row, visits: &mut [Visit]) {
        std::mem::replace(self.slot(row.key), row).charge(visits);
    }

    pub fn drain(&mut self, visits: &mut [Visit]) {
        self.0.iter_mut().for_each(|row| std::mem::replace(row, Row::NONE).charge(visits));
    }
}
