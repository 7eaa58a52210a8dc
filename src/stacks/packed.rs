//! A long list of things that happened, compressed in blocks, and read by time.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::units::Tsc;

/// Any query within a long wait has to unpack the whole block of that wait, so a block has few items.
const BLOCK_LENGTH: usize = 256;
const FASTEST_LEVEL: i32 = 1;

#[derive(Debug)]
pub struct Packed<T> {
    /// Each with the time from the earliest start among its items to the latest end.
    blocks: Vec<(Range<Tsc>, Box<[u8]>)>,
    /// Those that do not fill a block yet.
    latest: Vec<(Range<Tsc>, T)>,
}

impl<T> Default for Packed<T> {
    fn default() -> Packed<T> {
        Packed { blocks: Vec::new(), latest: Vec::new() }
    }
}

impl<T: Clone + Serialize + DeserializeOwned> Packed<T> {
    pub fn push(&mut self, time: Range<Tsc>, item: T) {
        self.latest.push((time, item));
        if self.latest.len() == BLOCK_LENGTH {
            let times = self.latest.iter().map(|(time, _)| time.clone());
            let time = times.fold(Tsc::NEVER..Tsc::EARLIEST, |a, b| a.start.min(b.start)..a.end.max(b.end));
            let bytes = postcard::to_allocvec(&self.latest).expect("a list has a length");
            self.blocks.push((time, zstd::bulk::compress(&bytes, FASTEST_LEVEL).expect("it does no I/O")[..].into()));
            self.latest.clear();
        }
    }

    /// The items that overlap `window` or end at its start, in the order in which they came.
    pub fn during(&self, window: Range<Tsc>) -> impl Iterator<Item = T> {
        let overlaps = move |time: &Range<Tsc>| time.start < window.end && window.start <= time.end;
        let unpack = |(_, packed): &(_, Box<[u8]>)| -> Vec<(Range<Tsc>, T)> {
            let bytes = zstd::decode_all(&packed[..]).expect("`push` has compressed it");
            postcard::from_bytes(&bytes).expect("`push` has written it")
        };
        let unpacked = self.blocks.iter().filter(move |(time, _)| overlaps(time)).flat_map(unpack);
        unpacked.chain(self.latest.iter().cloned()).filter_map(move |(time, item)| overlaps(&time).then_some(item))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_item_is_found_among_the_short_ones_of_much_later() {
        let (mut packed, at) = (Packed::default(), |time| Tsc::order(Tsc::new(time)));
        for number in 1..=1000 {
            packed.push(at(10 * number)..at(if number == 7 { 9000 } else { 10 * number + 5 }), number);
        }
        assert_eq!(Vec::from_iter(packed.during(at(7675)..at(7700))), [7, 767, 768, 769]);
        assert_eq!(Vec::from_iter(packed.during(Tsc::ALWAYS)), Vec::from_iter(1..=1000));
    }
}
