//! Reads a piece's TNT bits, TIPs and events in order, scanning one PSB period at a time.

use std::sync::Arc;

use crate::flow::piece::Piece;
use crate::pt::clock::Stamp;
use crate::pt::scan::{Cursor, Engine, NonBranch, PsbPeriod, ScanItem, Scanner, TraceEvent};
use crate::units::{Address, Tsc};

/// How far to follow a loop that needs no packet before concluding that the code is not what ran.
const MAX_IDLE_BLOCKS: u32 = 1000;

/// There is always a next item: taking the last of a period scans the next period.
#[derive(Clone, Debug)]
pub struct Reader {
    piece: Arc<Piece>,
    scanner: Scanner,
    period: PsbPeriod,
    period_number: usize,
    cursor: Cursor,
    is_at_window_edge: bool,
    /// Where the cursor stood at the last call of `may_idle`, and at how many calls before that it stood there too.
    idle_at: Cursor,
    idle_blocks: u32,
}

impl Reader {
    pub(super) fn new(piece: Arc<Piece>, engine: Engine) -> Reader {
        let cut = (piece.replay != 0).then_some(piece.replay);
        let mut reader = Reader {
            scanner: Scanner::new(engine, piece.rules.dialect, piece.clock, cut),
            piece,
            period: PsbPeriod::default(),
            period_number: 0,
            cursor: Cursor::default(),
            is_at_window_edge: false,
            idle_at: Cursor::default(),
            idle_blocks: 0,
        };
        reader.scan();
        reader
    }

    fn scan(&mut self) {
        self.scanner.scan(&self.piece.bytes, &mut self.period);
        self.period_number += 1;
        self.cursor = Cursor::default();
        self.idle_at = Cursor::default();
        self.idle_blocks = 0;

        let times = self.period.times();
        let window = &self.piece.rules.window;
        let is_crossed = |edge: Tsc| *times.start() < Some(edge) && Some(edge) <= *times.end();
        self.is_at_window_edge = [Tsc::EARLIEST, window.start, window.end].into_iter().any(is_crossed);
    }

    pub(super) fn engine(&self) -> Engine {
        self.scanner.engine()
    }

    #[inline]
    pub fn period(&self) -> &PsbPeriod {
        &self.period
    }

    /// Tells the periods of the piece apart.
    #[inline]
    pub fn period_number(&self) -> usize {
        self.period_number
    }

    #[inline]
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Whether the period holds the trace's first timestamp, or an end of the time window that is to be reported.
    /// Only part of such a period counts, so the time of each block matters.
    #[inline]
    pub fn is_at_window_edge(&self) -> bool {
        self.is_at_window_edge
    }

    #[inline]
    fn item(&self) -> ScanItem {
        self.period.item(self.cursor).expect("the next period is scanned when the last item is taken")
    }

    /// The next TNT bit, unless a TIP or an event comes before it.
    #[inline]
    pub(super) fn due_tnt(&self) -> Option<bool> {
        self.period.due_tnt(self.cursor)
    }

    /// The next item, if it is a TIP. TNT bits may come before it.
    #[inline]
    pub(super) fn next_tip(&self) -> Option<Address> {
        self.item().tip()
    }

    /// The next item, if it is an event. TNT bits may come before it.
    #[inline]
    pub(super) fn next_event(&self) -> Option<(TraceEvent, Stamp)> {
        self.period.event(self.item())
    }

    /// The next item, if it is an event and no TNT bit comes before it.
    #[inline]
    pub(super) fn due_event(&self) -> Option<(TraceEvent, Stamp)> {
        self.next_event().filter(|_| self.item().bit == self.cursor.bit)
    }

    /// Whether the last item that was taken is a PTWRITE.
    pub(super) fn is_after_ptwrite(&self) -> bool {
        let last = self.period.items()[..self.cursor.item as usize].last().and_then(|&item| self.period.event(item));
        matches!(last, Some((TraceEvent::NonBranch(NonBranch::Ptwrite { .. }), _)))
    }

    #[inline]
    pub(super) fn take_tnt(&mut self) {
        self.cursor.bit += 1;
    }

    /// Drops the TNT bits that come before the next item.
    #[inline]
    pub(super) fn skip_tnt(&mut self) {
        self.cursor.bit = self.item().bit;
    }

    /// Moves past the next item, which must not be [`TraceEvent::End`].
    #[inline]
    pub(super) fn take_item(&mut self) {
        self.cursor.item += 1;
        if self.period.item(self.cursor).is_none() {
            self.scan();
        }
    }

    /// Moves ahead to `cursor`, past TNT bits and TIPs only. Returns the last of those TIPs.
    #[inline]
    pub(super) fn skip_to(&mut self, cursor: Cursor) -> Option<Address> {
        let skipped = &self.period.items()[self.cursor.item as usize..cursor.item as usize];
        self.cursor = cursor;
        skipped.last()?.tip()
    }

    /// Counts a block that might be part of an endless loop. False once too many have run without using a packet.
    pub(super) fn may_idle(&mut self) -> bool {
        self.idle_blocks = if self.idle_at == self.cursor { self.idle_blocks + 1 } else { 0 };
        self.idle_at = self.cursor;
        self.idle_blocks < MAX_IDLE_BLOCKS
    }

    /// The clock at the last TNT bit or item that was taken.
    #[inline]
    pub(super) fn stamp(&self) -> Stamp {
        self.period.stamp(self.cursor.ordinal())
    }

    /// The time of [`Reader::stamp`], for comparing with timeslices and patches.
    #[inline]
    pub(super) fn now(&self) -> Tsc {
        Tsc::order(self.stamp().time)
    }

    /// The period's next timestamp that is later than now.
    pub(super) fn next_time(&self) -> Option<Tsc> {
        self.period.next_time(self.cursor)
    }
}
