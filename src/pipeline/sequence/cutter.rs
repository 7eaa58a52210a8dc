//! Cuts one ring's bytes into pieces that can be decoded on their own.
//!
//! ```text
//! ring     PSB+ ········ PSB+ ········ PSB+ ····|···· PSB+
//! piece 1  [────────────────]                   |
//! piece 2                [────────────────]     | the ring falls quiet here
//! tail                                 [────────]
//! piece 3                              [ replay ─────────]
//! ```

use std::ops::Range;

use super::extents::Extents;
use crate::flow::{Breaks, Loss};
use crate::pt::clock::{Clock, Rates, whole_tsc};
use crate::pt::config::Term;
use crate::pt::scan::{Dialect, Engine, Scanner};
use crate::pt::sync::PsbPlus;
use crate::stream::{Chunk, Setup};
use crate::units::{FileOffset, Tsc};

/// No processor goes this long without a PSB.
pub const MAX_PIECE_SIZE: usize = 8 << 20;

/// The bytes of a piece, with what is known of them. They are copied only if they are to be decoded.
pub struct Cut<'a> {
    pub bytes: &'a [u8],
    pub in_file: Option<Vec<Range<u64>>>,
    /// How many of them an earlier piece has covered.
    pub replay: usize,
    /// How many of them no other piece counts.
    pub new_bytes: u64,
    pub clock: Clock,
    pub breaks: Breaks,
    /// When the new bytes were written. A tail's may reach past the end.
    pub time: Range<Option<Tsc>>,
    pub is_tail: bool,
}

/// Asks for the bytes after the last PSB too.
pub struct Tail {
    /// When they end, as far as is known.
    pub until: Option<Tsc>,
    /// The loss that follows them, and when it was noticed.
    pub loss: Option<(Loss, Option<Tsc>)>,
}

#[derive(Debug)]
pub struct Cutter {
    rates: Rates,
    mtc_period: u32,
    dialect: Dialect,
    piece_bytes: usize,
    /// The time-stamp counter when the latest bytes were read.
    pub reference: Option<Tsc>,
    /// Whether trace may be missing among the bytes that are cut from now on.
    pub may_have_holes: bool,
    /// From the start of the next piece on.
    bytes: Vec<u8>,
    extents: Extents,
    /// How many of `bytes` have been handed out in a tail.
    replay: usize,
    /// The time at which the bytes that have been handed out end.
    pub handed_out_until: Option<Tsc>,
    /// The loss that `bytes` follow, and up to when it has been reported.
    loss_before: Option<(Loss, Option<Tsc>)>,
    /// The clock at the start of `bytes` if that is in a guest, whose TSC packets do not give the host's time.
    carried_clock: Option<Clock>,
}

impl Cutter {
    pub fn new(setup: &Setup, dialect: Dialect, piece_bytes: usize) -> Cutter {
        Cutter {
            rates: setup.rates,
            mtc_period: setup.config.get(Term::MTC_PERIOD) as u32,
            dialect,
            piece_bytes,
            reference: None,
            may_have_holes: false,
            bytes: Vec::new(),
            extents: Extents::default(),
            replay: 0,
            handed_out_until: None,
            loss_before: None,
            carried_clock: None,
        }
    }

    pub fn extend(&mut self, chunk: &Chunk, range: Range<usize>) {
        self.extents.push(range.len(), chunk.in_file.map(|start| FileOffset(start.0 + range.start as u64)));
        self.bytes.extend_from_slice(&chunk.bytes[range]);
    }

    /// How many bytes no piece has covered yet.
    pub fn new_bytes(&self) -> usize {
        self.bytes.len() - self.replay
    }

    /// The loss that no byte has followed so far, if there is one.
    pub fn open_loss(&self) -> Option<&(Loss, Option<Tsc>)> {
        self.loss_before.as_ref().filter(|_| self.bytes.is_empty())
    }

    /// The bytes to come do not continue those that have been cut.
    pub fn restart(&mut self, loss_before: Option<(Loss, Option<Tsc>)>) {
        self.clear();
        self.may_have_holes = false;
        self.loss_before = loss_before;
        self.carried_clock = None;
    }

    /// Gives `emit` each whole piece, and the `tail` if that is asked for. Returns the time of the PSB at
    /// which the next piece starts, if that has changed.
    pub fn cut(&mut self, tail: Option<Tail>, mut emit: impl FnMut(Cut<'_>)) -> Option<Tsc> {
        let mut start = 0;
        let mut start_time = None;
        while let Some(psb) = PsbPlus::first(&self.bytes, start + self.replay + self.piece_bytes) {
            let carried_clock = self.clock_to_carry(start, psb);
            start_time = self.time_of(psb, carried_clock);
            let until = start_time.or(self.handed_out_until);
            let new_bytes = (psb.start - start - self.replay) as u64;
            emit(Cut { new_bytes, ..self.describe(start..psb.end, until) });
            self.handed_out_until = until;
            self.start_at_psb(carried_clock);
            start = psb.start;
        }
        if let Some(Tail { until, loss }) = tail {
            let mut cut = Cut { is_tail: true, ..self.describe(start..self.bytes.len(), until) };
            cut.breaks.after = loss;
            emit(cut);
            self.handed_out_until = until;
            // The next piece needs to replay only from the last PSB.
            let last_psb = PsbPlus::backwards(&self.bytes).next();
            if let Some(psb) = last_psb.filter(|psb| psb.start > start) {
                let carried_clock = self.clock_to_carry(start, psb);
                start_time = self.time_of(psb, carried_clock);
                self.start_at_psb(carried_clock);
                start = psb.start;
            }
            self.replay = self.bytes.len() - start;
        }
        self.bytes.drain(..start);
        self.extents.drain(start);
        if self.replay > MAX_PIECE_SIZE {
            self.clear();
        }
        start_time
    }

    fn clear(&mut self) {
        (self.bytes, self.extents, self.replay) = Default::default();
    }

    fn describe(&self, range: Range<usize>, until: Option<Tsc>) -> Cut<'_> {
        Cut {
            new_bytes: (range.len() - self.replay) as u64,
            in_file: self.extents.of(range.clone()),
            bytes: &self.bytes[range],
            replay: self.replay,
            clock: self.clock(),
            breaks: Breaks { before: self.loss_before.clone(), after: None, within: self.may_have_holes },
            time: self.handed_out_until..until,
            is_tail: false,
        }
    }

    fn start_at_psb(&mut self, carried_clock: Option<Clock>) {
        self.replay = 0;
        self.loss_before = None;
        self.carried_clock = carried_clock;
    }

    /// The clock at the start of the next piece.
    fn clock(&self) -> Clock {
        match self.carried_clock {
            Some(clock) => clock.with_reference(self.reference),
            None => Clock::new(self.rates, self.mtc_period, self.reference),
        }
    }

    /// If `psb` is in a guest, the clock there, from scanning the piece that begins at `start`.
    fn clock_to_carry(&self, start: usize, psb: PsbPlus) -> Option<Clock> {
        let scanner = || Scanner::new(Engine::best(), self.dialect, self.clock(), None);
        psb.in_guest.then(|| scanner().clock_after(&self.bytes[start..psb.start]))
    }

    fn time_of(&self, psb: PsbPlus, carried_clock: Option<Clock>) -> Option<Tsc> {
        match carried_clock {
            Some(clock) => clock.now().time,
            None => whole_tsc(psb.tsc?, self.reference),
        }
    }
}
