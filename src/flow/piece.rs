//! A stretch of one ring's trace, with all that is needed to decode it on its own.

use std::ops::Range;
use std::sync::Arc;

use super::loss::Loss;
use crate::code::{AddressSpace, Patches};
use crate::pt::clock::{Clock, Rates};
use crate::pt::config::Filter;
use crate::pt::scan::Dialect;
use crate::units::{Cpu, Thread, Ticks, Tid, Tsc};

/// What holds for every piece of a stream.
#[derive(Clone, Debug)]
pub struct Rules {
    pub dialect: Dialect,
    pub filters: Vec<Filter>,
    /// Whether timestamps are too far apart to tell by them alone which thread runs.
    pub coarse_time: bool,
    /// Otherwise, by how much a timestamp can lag.
    pub lag: Ticks,
    /// Whether many context switches can fit into `lag`.
    pub is_lag_long: bool,
    pub traces_kernel: bool,
    /// Whether the trace unit pauses between the calls of some function.
    pub is_gated: bool,
    /// Whether guests run their hypervisor's own code.
    pub guest_code: bool,
    /// Only what happens in this time is to be reported.
    pub window: Range<Tsc>,
    /// Only the instructions of these threads are to be listed and counted. Empty stands for all.
    pub tids: Vec<Tid>,
}

impl Rules {
    #[inline]
    pub fn selects(&self, thread: Thread) -> bool {
        self.tids.is_empty() || self.tids.contains(&thread.tid.own())
    }
}

impl Default for Rules {
    fn default() -> Rules {
        Rules {
            dialect: Dialect::default(),
            filters: Vec::new(),
            coarse_time: false,
            lag: Ticks(0),
            is_lag_long: false,
            traces_kernel: false,
            is_gated: false,
            guest_code: false,
            window: Tsc::ALWAYS,
            tids: Vec::new(),
        }
    }
}

/// A stretch of time in which one thread had the ring to itself, and its mappings did not change.
#[derive(Clone, Debug)]
pub struct Timeslice {
    pub thread: Thread,
    pub space: Arc<AddressSpace>,
    pub kernel: Arc<AddressSpace>,
    pub guest_kernel: Option<Arc<AddressSpace>>,
    /// In order of time. It is empty unless the thread runs a vCPU whose side-band is known.
    pub in_guest: Vec<GuestTimeslice>,
    pub start: Tsc,
    pub end: Tsc,
    /// Whether the thread's timeslice before this one was on another ring.
    pub has_moved: bool,
    /// Whether the thread is one of ptscope's decoders. Decoding their trace would only make more of it.
    pub is_ours: bool,
}

/// A stretch of time in which one of a guest's threads had a vCPU, and its mappings did not change. It lasts until the
/// next.
#[derive(Clone, Debug)]
pub struct GuestTimeslice {
    /// `None` where the guest's side-band does not say.
    pub thread: Option<Thread>,
    pub space: Arc<AddressSpace>,
    pub kernel: Arc<AddressSpace>,
    pub start: Tsc,
    /// Until this time, the switch from the thread `before` may have been under way.
    pub settled: Tsc,
    pub before: Option<Thread>,
}

impl GuestTimeslice {
    pub fn is_selected(&self, rules: &Rules) -> bool {
        self.thread.is_none_or(|thread| rules.selects(thread))
    }
}

impl Timeslice {
    /// Whether the user has asked about the thread, or about one in its guest.
    pub fn has_selected(&self, rules: &Rules) -> bool {
        rules.selects(self.thread) || self.in_guest.iter().any(|timeslice| timeslice.is_selected(rules))
    }

    /// All of time, in which `thread` runs user code in `space`.
    pub fn of(thread: Thread, space: Arc<AddressSpace>) -> Timeslice {
        Timeslice {
            thread,
            space,
            kernel: Arc::default(),
            guest_kernel: None,
            in_guest: Vec::new(),
            start: Tsc::EARLIEST,
            end: Tsc::NEVER,
            has_moved: false,
            is_ours: false,
        }
    }
}

/// Counts through the pieces of a stream. Each pass over it at the same grain gives the same numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PieceNumber(pub usize);

#[derive(Clone, Debug)]
pub struct Piece {
    pub number: PieceNumber,
    /// Whether it lies before the selected time, and is only followed for the sake of the stacks.
    pub is_run_up: bool,
    /// `None` for a ring that follows one thread.
    pub cpu: Option<Cpu>,
    /// The trace starts at a packet, as a rule a PSB. It ends where tracing stopped or after the next piece's PSB+.
    pub bytes: Vec<u8>,
    /// How many of the bytes an earlier piece has covered. They are decoded again only to restore the
    /// decoder's state, so that no piece has to wait for another.
    pub replay: usize,
    pub clock: Clock,
    pub rules: Arc<Rules>,
    pub patches: Arc<Patches>,
    /// Who ran on the ring, in order of time. It is never empty, and the last timeslice has no end.
    pub schedule: Arc<[Timeslice]>,
    pub breaks: Breaks,
}

/// Where the ring's trace is known not to be continuous.
#[derive(Clone, Debug, Default)]
pub struct Breaks {
    /// A loss just before the piece's bytes, and the time up to which it has been reported.
    pub before: Option<(Loss, Option<Tsc>)>,
    /// A loss just after the piece's bytes, and the time at which it was noticed.
    pub after: Option<(Loss, Option<Tsc>)>,
    /// Trace may be missing within the piece, at any point where tracing starts or synchronises anew.
    pub within: bool,
}

impl Piece {
    /// A trace in which one unknown thread runs in `space`.
    pub fn whole(bytes: Vec<u8>, space: Arc<AddressSpace>) -> Piece {
        let timeslice = Timeslice::of(Thread::UNKNOWN, space);
        let clock = Clock::new(Rates::default(), 0, None);
        Piece {
            number: PieceNumber::default(),
            is_run_up: false,
            cpu: None,
            bytes,
            replay: 0,
            clock,
            rules: Arc::default(),
            patches: Arc::default(),
            schedule: [timeslice].into(),
            breaks: Breaks::default(),
        }
    }

    /// The index of the timeslice to which trace with the timestamp `time` belongs. Timestamps lag, so the time between
    /// two timeslices goes to the later one.
    pub fn timeslice_at(&self, time: Tsc) -> usize {
        self.schedule.partition_point(|timeslice| timeslice.end <= time).min(self.schedule.len() - 1)
    }

    /// The timeslices that overlap the time from `start` to `end`.
    pub fn timeslices_during(&self, start: Tsc, end: Tsc) -> &[Timeslice] {
        let later = &self.schedule[self.timeslice_at(start)..];
        &later[..later.partition_point(|timeslice| timeslice.start <= end)]
    }
}
