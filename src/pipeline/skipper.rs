//! Chooses the pieces of a live trace to decode, when there are more than the decoders can take.
//!
//! All pieces of a round have the same odds. Taking them until a queue is full would favour the
//! CPUs that come first, and a draw for each piece would leave a CPU's share to luck. So each ring
//! has one draw, which says where its evenly spaced winners start.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustc_hash::FxHashMap;

use crate::stream::Ring;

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
pub struct Skipper<'a> {
    backlog: &'a Backlog,
    /// From 0 to 1.
    odds: Cell<f64>,
    /// How far each ring has come towards its next win, from 0 to 1.
    credits: RefCell<FxHashMap<Ring, f64>>,
}

impl Skipper<'_> {
    pub fn new(backlog: &Backlog) -> Skipper<'_> {
        Skipper { backlog, odds: Cell::new(1.0), credits: RefCell::default() }
    }

    /// About so many bytes are to come, in one go.
    pub fn expect(&self, bytes: usize) {
        let room = MAX_BACKLOG.saturating_sub(self.backlog.0.load(Ordering::Relaxed));
        self.odds.set((room as f64 / bytes.max(MAX_BACKLOG / 2) as f64).min(1.0));
    }

    /// Whether the next piece of `ring`, of so many bytes, is to be decoded.
    pub fn draw(&self, ring: Ring, bytes: usize) -> bool {
        let mut credits = self.credits.borrow_mut();
        let credit = credits.entry(ring).or_insert_with(|| RandomState::new().hash_one(ring) as f64 / u64::MAX as f64);
        *credit += self.odds.get();
        let has_won = *credit >= 1.0;
        *credit = credit.fract();
        self.backlog.0.fetch_add(if has_won { bytes.max(MIN_WEIGHT) } else { 0 }, Ordering::Relaxed);
        has_won
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Cpu;

    #[test]
    fn every_ring_gets_its_share_of_a_flood_however_late_its_pieces_come() {
        let backlog = Backlog::default();
        let skipper = Skipper::new(&backlog);
        skipper.expect(4 * MAX_BACKLOG);
        for ring in (0..64).map(|cpu| Ring::Cpu(Cpu(cpu))) {
            assert_eq!((0..400).filter(|_| skipper.draw(ring, MIN_WEIGHT)).count(), 100);
        }
    }

    #[test]
    fn nothing_is_skipped_while_the_backlog_is_half_empty() {
        let backlog = Backlog::default();
        let skipper = Skipper::new(&backlog);
        for _ in 0..MAX_BACKLOG / 2 / MIN_WEIGHT {
            skipper.expect(MIN_WEIGHT);
            assert!(skipper.draw(Ring::Cpu(Cpu(0)), MIN_WEIGHT));
        }
    }
}
