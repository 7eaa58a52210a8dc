//! Chooses the pieces of a live trace to decode, when there are more than the decoders can take.
//!
//! Every ring has the same share of its pieces decoded, evenly spaced. Taking pieces until a queue is
//! full would favour the CPUs that are read first, and a random choice for each piece would leave a
//! CPU's share to luck.

use std::hash::{BuildHasher, RandomState};

use rustc_hash::FxHashMap;

use crate::pipeline::unmerged::{MAX_LIVE_BACKLOG, Unmerged};
use crate::stream::Ring;

#[derive(Debug)]
pub struct Skipper {
    unmerged: Unmerged,
    /// The share of pieces to decode, from 0 to 1.
    share: f64,
    /// How far each ring has come towards its next decoded piece, from 0 to 1.
    credits: FxHashMap<Ring, f64>,
}

impl Skipper {
    pub fn new(unmerged: Unmerged) -> Skipper {
        Skipper { unmerged, share: 1.0, credits: FxHashMap::default() }
    }

    /// About so many bytes are to come, in one go.
    /// Nothing is skipped while they and the backlog each fit in half the limit.
    pub fn set_share_for(&mut self, bytes: usize) {
        let room = MAX_LIVE_BACKLOG.saturating_sub(self.unmerged.bytes());
        self.share = (room as f64 / bytes.max(MAX_LIVE_BACKLOG / 2) as f64).min(1.0);
    }

    /// Whether the next piece of `ring` is to be decoded.
    pub fn admits(&mut self, ring: Ring) -> bool {
        // Rings start at random, so that they do not all take their turn at once.
        let random = || RandomState::new().hash_one(ring) as f64 / u64::MAX as f64;
        let credit = self.credits.entry(ring).or_insert_with(random);
        *credit += self.share;
        let is_admitted = *credit >= 1.0;
        *credit = credit.fract();
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::unmerged::MIN_PIECE_WEIGHT;
    use crate::units::Cpu;

    #[test]
    fn every_ring_gets_its_share_of_a_flood_however_late_its_pieces_come() {
        let mut skipper = Skipper::new(Unmerged::default());
        skipper.set_share_for(4 * MAX_LIVE_BACKLOG);
        for ring in (0..64).map(|cpu| Ring::Cpu(Cpu(cpu))) {
            assert_eq!((0..400).filter(|_| skipper.admits(ring)).count(), 100);
        }
    }

    #[test]
    fn nothing_is_skipped_while_the_backlog_is_half_empty() {
        let unmerged = Unmerged::default();
        let mut skipper = Skipper::new(unmerged.clone());
        let mut charges = Vec::new();
        for _ in 0..MAX_LIVE_BACKLOG / 2 / MIN_PIECE_WEIGHT {
            skipper.set_share_for(MIN_PIECE_WEIGHT);
            assert!(skipper.admits(Ring::Cpu(Cpu(0))));
            charges.push(unmerged.queued.charge(MIN_PIECE_WEIGHT));
        }
    }

    #[test]
    fn what_has_been_decoded_counts_until_it_is_merged() {
        let unmerged = Unmerged::default();
        let mut skipper = Skipper::new(unmerged.clone());
        let charges = [&unmerged.decoded, &unmerged.held].map(|backlog| backlog.charge(MAX_LIVE_BACKLOG / 2));
        skipper.set_share_for(MIN_PIECE_WEIGHT);
        assert!(!skipper.admits(Ring::Cpu(Cpu(0))));
        drop(charges);
        skipper.set_share_for(MIN_PIECE_WEIGHT);
        assert!(skipper.admits(Ring::Cpu(Cpu(0))));
    }
}
