//! How finely a trace is handed on. That bounds how much of what it decodes into is in memory at once.

use crate::stacks::Detail;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grain {
    /// A piece ends at the first PSB after so many bytes.
    pub piece_bytes: usize,
}

impl Grain {
    const MAX_PIECES_TO_SETTLE: usize = 16;
    /// Larger pieces would mean less merging; these keep a worker's input and its contexts in its cache.
    pub const COARSE: Grain = Grain { piece_bytes: 512 << 10 };
    /// For a log of every call, which can be a hundred times the size of its trace.
    pub const FINE: Grain = Grain { piece_bytes: 64 << 10 };
    pub const MAX_SETTLE_BYTES: usize = Grain::MAX_PIECES_TO_SETTLE * Grain::COARSE.piece_bytes;

    pub fn of(detail: &Detail) -> Grain {
        if detail.has_all_calls() { Grain::FINE } else { Grain::COARSE }
    }

    /// How much of a file is handed out before all `rings` are brought up to date. The merger holds the results until
    /// then. Doing it sooner would cut pieces short.
    pub fn settle_bytes(self, rings: usize) -> usize {
        self.piece_bytes * rings.clamp(2, Grain::MAX_PIECES_TO_SETTLE)
    }
}
