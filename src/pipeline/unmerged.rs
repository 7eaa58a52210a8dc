//! Back-pressure: every byte counts from when the sequencer hands it on until it has been merged.

use crate::stage::Backlog;

/// How many bytes of a live trace may be unmerged. From half of this on, pieces are skipped.
pub const MAX_LIVE_BACKLOG: usize = 64 << 20;
/// A smaller piece counts as this much, which bounds their number too.
pub const MIN_PIECE_WEIGHT: usize = 8 << 10;

/// Where those bytes are. Clones share the counts.
#[derive(Clone, Debug, Default)]
pub struct Unmerged {
    /// Pieces that have yet to be decoded, and events. The sequencer waits when there are too many.
    pub queued: Backlog,
    /// Results that the merger has yet to come to. The workers wait when there are too many.
    pub decoded: Backlog,
    /// Results that the merger holds until every ring has reached their time. Nobody may wait for
    /// these, since only more trace sets them free, so the merger bounds them itself.
    pub held: Backlog,
}

impl Unmerged {
    pub fn bytes(&self) -> usize {
        self.queued.bytes() + self.decoded.bytes() + self.held.bytes()
    }
}
