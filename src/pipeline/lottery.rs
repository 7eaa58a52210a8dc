//! Chooses the pieces of a live trace to decode, when there are more than the decoders can take.
//!
//! All pieces of a round have the same odds. Taking them until a queue is full would favour the
//! CPUs that come first.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many bytes may wait for a decoder. Up to half of this, nothing is skipped.
const MAX_BACKLOG: usize = 64 << 20;
/// A smaller piece counts as this much, which bounds their number too.
const MIN_WEIGHT: usize = 8 << 10;
/// Twice as many as can be expected to wait.
pub const MAX_PIECES: usize = 2 * MAX_BACKLOG / MIN_WEIGHT;

/// The pieces that have been chosen and not yet decoded.
#[derive(Debug, Default)]
pub struct Backlog(AtomicUsize);

impl Backlog {
    pub fn remove(&self, bytes: usize) {
        self.0.fetch_sub(bytes.max(MIN_WEIGHT), Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub struct Lottery<'a> {
    backlog: &'a Backlog,
    /// A piece has a chance of the first in the second.
    odds: Cell<(usize, usize)>,
    draws: Cell<u64>,
    chance: RandomState,
}

impl Lottery<'_> {
    pub fn new(backlog: &Backlog) -> Lottery<'_> {
        Lottery { backlog, odds: Cell::new((1, 1)), draws: Cell::new(0), chance: RandomState::new() }
    }

    /// About so many bytes are to come, in one go.
    pub fn expect(&self, bytes: usize) {
        let room = MAX_BACKLOG.saturating_sub(self.backlog.0.load(Ordering::Relaxed));
        self.odds.set((room, bytes.max(MAX_BACKLOG / 2)));
    }

    /// Whether a piece of so many bytes is to be decoded.
    pub fn draw(&self, bytes: usize) -> bool {
        let (wins, lots) = self.odds.get();
        let has_won = self.chance.hash_one(self.draws.replace(self.draws.get() + 1)) as usize % lots < wins;
        self.backlog.0.fetch_add(if has_won { bytes.max(MIN_WEIGHT) } else { 0 }, Ordering::Relaxed);
        has_won
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_pieces_of_a_flood_fare_as_well_as_the_first() {
        let backlog = Backlog::default();
        let lottery = Lottery::new(&backlog);
        lottery.expect(4 * MAX_BACKLOG);
        let [first, last] = [(); 2].map(|()| (0..MAX_PIECES).filter(|_| lottery.draw(MIN_WEIGHT)).count());
        // A quarter of each half, to within seven standard deviations.
        assert!([first, last].iter().all(|won| won.abs_diff(MAX_PIECES / 4) < 400), "{first} and {last}");
    }
}
