//! What the sequencer hands on.

use std::ops::Range;
use std::sync::Arc;

use super::cutter::{Cut, MAX_PIECE_SIZE};
use super::grain::Grain;
use super::skipper::Skipper;
use crate::code::{AddressSpace, Patches};
use crate::flow::{Piece, PieceNumber, Rules, Timeslice};
use crate::gaps::IdleTime;
use crate::pt::config::Term;
use crate::pt::errata::Errata;
use crate::pt::scan::Dialect;
use crate::stacks::StreamEvent;
use crate::stream::{Cause, Gap, Ring, Setup, Switches, TraceMode};
use crate::units::{Nanos, Pid, Thread, Tsc};

/// A timeslice takes a few microseconds at least, so few fit into this time.
const MAX_SHORT_LAG: Nanos = Nanos(10_000);

#[derive(Clone, Debug)]
pub enum Sequenced {
    Piece {
        ring: Ring,
        piece: Piece,
        /// How many of its bytes no other piece counts.
        new_bytes: u64,
        /// Its flow lies within this time, which is open at an end that is not known.
        time: Range<Tsc>,
        /// Where the stream's file has its bytes.
        in_file: Option<Vec<Range<u64>>>,
    },
    /// The flow of `affected` is not decoded from `start` on, so their stacks are no longer known.
    Lost {
        ring: Ring,
        start: Tsc,
        affected: Vec<Timeslice>,
        /// How many bytes were skipped, and their gap. Any other gap is an event of its own.
        skipped: Option<(u64, Gap)>,
    },
    /// With when it happened, if that is known and matters.
    StreamEvent(Option<Tsc>, StreamEvent),
    /// Everything that happened up to this time has been handed on.
    Settled(Tsc),
}

#[derive(Debug)]
pub struct Outlet<'a> {
    pub setup: &'a Setup,
    pub grain: Grain,
    pub rules: Arc<Rules>,
    pub patches: Arc<Patches>,
    /// `None` if the source can wait for the decoders.
    pub skipper: Option<Skipper>,
    /// ptscope itself, whose trace is not decoded while it is live.
    own_pid: Option<Pid>,
    /// In the recording of a trigger's hit: until when its calls were watched.
    pub watched_until: Option<Nanos>,
    /// The side-band up to this time has been applied.
    pub applied_until: Nanos,
    pub idle: IdleTime,
    next_piece: PieceNumber,
    pub sequenced: Vec<Sequenced>,
}

impl<'a> Outlet<'a> {
    pub fn new(setup: &'a Setup, grain: Grain, skipper: Option<Skipper>) -> Outlet<'a> {
        let dialect = Dialect {
            errata: Errata::of_cpu_id(&setup.cpu_id),
            lacks_branches: !setup.config.has_branches(),
            guests_pair_page_tables: !setup.guest_code,
        };
        let rules = Rules {
            dialect,
            filters: setup.filters.clone(),
            coarse_time: !setup.config.has(Term::MTC) || setup.sideband_clock().is_none(),
            lag: setup.mtc_period().unwrap_or_default(),
            is_lag_long: setup.resolution().is_some_and(|resolution| resolution > MAX_SHORT_LAG),
            traces_kernel: setup.traces_kernel,
            is_gated: setup.mode == TraceMode::Gated,
            guest_code: setup.guest_code,
            ..Rules::default()
        };
        let own_pid = skipper.is_some().then(|| Pid(std::process::id()));
        Outlet {
            setup,
            grain,
            rules: Arc::new(rules),
            patches: Arc::default(),
            skipper,
            own_pid,
            watched_until: None,
            applied_until: Nanos(0),
            idle: IdleTime::new(setup),
            next_piece: PieceNumber(0),
            sequenced: Vec::new(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.skipper.is_some()
    }

    /// All of time, in which `thread` runs in `space`.
    pub fn timeslice_of(&self, thread: Thread, space: Arc<AddressSpace>) -> Timeslice {
        Timeslice { is_ours: Some(thread.pid) == self.own_pid, ..Timeslice::of(thread, space) }
    }

    pub fn event(&mut self, time: Option<Tsc>, event: StreamEvent) {
        self.sequenced.push(Sequenced::StreamEvent(time, event));
    }

    pub fn gap(&mut self, time: Option<Tsc>, gap: Gap) {
        self.event(time, StreamEvent::Gap(self.idle.note_in(gap)));
    }

    pub fn ring_gap(&mut self, ring: Ring, gap: Gap, time: Range<Option<Tsc>>) {
        self.gap(time.start, self.with_ring_and_time(gap, ring, &time));
    }

    fn with_ring_and_time(&self, gap: Gap, ring: Ring, time: &Range<Option<Tsc>>) -> Gap {
        gap.on(ring.cpu()).during(self.setup.nanos(time.start), self.setup.nanos(time.end))
    }

    pub fn lost(&mut self, ring: Ring, start: Option<Tsc>, affected: Vec<Timeslice>) {
        self.sequenced.push(Sequenced::Lost { ring, start: Tsc::order(start), affected, skipped: None });
    }

    /// So many `bytes` are not decoded, because the decoders have fallen behind.
    pub fn skipped(&mut self, ring: Ring, time: Range<Option<Tsc>>, affected: Vec<Timeslice>, bytes: u64) {
        let mut gap = self.with_ring_and_time(Gap::skipped(), ring, &time);
        // A thread's time on the CPU is all that counts, as it is in the target's time.
        if let Some((start, end)) = time.start.zip(time.end)
            && let Some(clock) = self.setup.sideband_clock().filter(|_| self.setup.switches == Switches::PerTask)
        {
            let ran = |timeslice: &Timeslice| clock.span(timeslice.end.min(end) - timeslice.start.max(start));
            gap.duration_ns = Some(affected.iter().map(ran).fold(Nanos(0), |sum, ran| sum + ran));
        }
        let skipped = Some((bytes, self.idle.note_in(gap)));
        self.sequenced.push(Sequenced::Lost { ring, start: Tsc::order(time.start), affected, skipped });
    }

    /// Hands on `cut` as a piece, unless it is damaged or has to be skipped.
    pub fn piece(&mut self, ring: Ring, cut: Cut<'_>, schedule: &Arc<[Timeslice]>) {
        if cut.bytes.len() > MAX_PIECE_SIZE {
            let gap = Gap::new(Cause::Corrupt, "megabytes of the trace hold no PSB to decode from", "record again");
            return self.gap(cut.time.start, gap.on(ring.cpu()));
        }
        let number = self.next_piece;
        self.next_piece.0 += 1;
        let mut piece = Piece {
            number,
            is_run_up: false,
            cpu: ring.cpu(),
            bytes: Vec::new(),
            replay: cut.replay,
            clock: cut.clock,
            rules: Arc::clone(&self.rules),
            patches: Arc::clone(&self.patches),
            schedule: Arc::clone(schedule),
            breaks: cut.breaks,
        };
        let start = Tsc::order(cut.time.start);
        let end = Tsc::order(cut.time.end);
        if self.skipper.as_mut().is_some_and(|skipper| !skipper.admits(ring)) {
            return self.skipped(ring, cut.time, piece.timeslices_during(start, end).to_vec(), cut.new_bytes);
        }
        piece.bytes = cut.bytes.to_vec();
        let time = match self.setup.sideband_clock() {
            Some(_) if cut.is_tail => start..Tsc::NEVER,
            Some(_) => start.min(end)..end,
            None => Tsc::ALWAYS,
        };
        self.sequenced.push(Sequenced::Piece { ring, piece, new_bytes: cut.new_bytes, time, in_file: cut.in_file });
    }
}
