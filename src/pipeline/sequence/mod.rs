//! Puts side-band records in order of time, and holds each chunk of trace back until those that
//! concern it have been applied.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::processes::Processes;
use super::ring_sequencer::RingSequencer;
use super::skipper::{Backlog, Skipper};
use crate::code::{Library, Patches, kernel};
use crate::flow::{Piece, Rules, ThreadSpan};
use crate::profile::{Notice, Selection};
use crate::pt::config::Term;
use crate::pt::errata::Errata;
use crate::pt::scan::Dialect;
use crate::stream::{Chunk, Gap, Identity, Record, Ring, Setup, Sideband, SidebandKind};
use crate::units::{Address, Nanos, Pid, Thread, Tid, Tsc};

mod apply;

/// A file without rounds has one made up after this many side-band records, to bound memory.
const MAX_SIDEBANDS: usize = 1 << 21;
/// How much of a file is handed out before quiet rings are brought up to date. It bounds what the merger holds.
const SETTLE_BYTES: usize = 8 << 20;
/// While trace keeps coming, a live view gets the tails of the rings no more often than this. Each costs a replay.
const LIVE_SETTLE_PERIOD: Nanos = Nanos(10_000_000);
/// How long a live view waits for a ring that owes it trace.
const MAX_LIVE_LAG: Nanos = Nanos(500_000_000);

/// What the sequencer hands on.
#[derive(Debug)]
pub enum Sequenced {
    Piece {
        ring: Ring,
        piece: Piece,
        /// Those that no other piece counts.
        new_bytes: u64,
    },
    /// These may have run untraced from `start` on.
    Lost {
        ring: Ring,
        start: Tsc,
        affected: Vec<ThreadSpan>,
        /// How many bytes were skipped, and their gap. Any other gap is noticed on its own.
        skipped: Option<(u64, Gap)>,
    },
    /// Changes to threads come in order of their times.
    Notice(Tsc, Notice),
    /// Everything that happened up to this time has been handed on.
    Settled(Tsc),
}

/// What all lanes share.
#[derive(Debug)]
pub struct Common<'a> {
    pub rules: Arc<Rules>,
    pub selection: Selection,
    pub patches: RefCell<Arc<Patches>>,
    /// The process whose trace is not to be decoded.
    pub ours: Option<Pid>,
    /// `None` if the source can wait for the decoders.
    pub skipper: Option<Skipper<'a>>,
}

impl<'a> Common<'a> {
    fn new(setup: &Setup, selection: &Selection, backlog: Option<&'a Backlog>) -> Common<'a> {
        let dialect = Dialect {
            errata: Errata::of_cpu_id(&setup.cpu_id),
            lacks_branches: !setup.config.has_branches(),
            guests_pair_page_tables: !setup.guest_code,
        };
        let rules = Rules {
            dialect,
            filters: setup.filters.clone(),
            coarse_time: !setup.config.has(Term::MTC) || setup.sideband_clock().is_none(),
            traces_kernel: setup.traces_kernel,
            guest_code: setup.guest_code,
            window: selection.window(setup),
        };
        let (ours, skipper) = backlog.map(|backlog| (Pid(std::process::id()), Skipper::new(backlog))).unzip();
        Common { rules: Arc::new(rules), selection: selection.clone(), patches: RefCell::default(), ours, skipper }
    }
}

/// Calls `consume` with each unit, for as long as it returns true. A live source comes with a `backlog`.
pub fn run(
    setup: &Setup,
    records: impl Iterator<Item = Record>,
    selection: &Selection,
    backlog: Option<&Backlog>,
    mut consume: impl FnMut(Sequenced) -> bool,
) {
    let common = Common::new(setup, selection, backlog);
    let mut sequencer = Sequencer::new(setup, &common);
    for record in records {
        sequencer.push(record);
        if !sequencer.out.drain(..).all(&mut consume) {
            return;
        }
    }
    sequencer.finish();
    sequencer.out.into_iter().all(consume);
}

struct Sequencer<'a> {
    setup: &'a Setup,
    common: &'a Common<'a>,
    library: Library,
    processes: Processes,
    rings: BTreeMap<Ring, RingSequencer<'a>>,
    sidebands: Vec<Sideband>,
    /// The chunks of this round and of the one before.
    chunks: [Vec<Chunk>; 2],
    newest: Nanos,
    /// The newest time as of the end of the last round. Once this round ends, nothing older can come.
    limit: Nanos,
    unsettled_bytes: usize,
    /// The limit when the rings were last brought up to date.
    settled_at: Nanos,
    /// When each thread that is off the CPUs left.
    away: FxHashMap<Tid, Nanos>,
    /// Threads that have exited but may still run in the kernel, with the time by which they cannot.
    dying: VecDeque<(Nanos, Thread)>,
    /// The names of the kernel's pages of trampolines, by their end.
    trampolines: BTreeMap<Address, String>,
    out: Vec<Sequenced>,
}

impl<'a> Sequencer<'a> {
    fn new(setup: &'a Setup, common: &'a Common<'a>) -> Sequencer<'a> {
        Sequencer {
            setup,
            common,
            away: FxHashMap::default(),
            dying: VecDeque::new(),
            trampolines: BTreeMap::new(),

            library: Library::default(),
            processes: Processes::default(),
            rings: BTreeMap::new(),
            sidebands: Vec::new(),
            chunks: Default::default(),
            newest: Nanos(0),
            limit: Nanos(0),
            unsettled_bytes: 0,
            settled_at: Nanos(0),
            out: Vec::new(),
        }
    }

    fn push(&mut self, record: Record) {
        match record {
            Record::Trace(chunk) => {
                let read_at = self
                    .setup
                    .conversion
                    .filter(|_| self.setup.has_sideband_times)
                    .and_then(|conversion| conversion.nanos(chunk.reference));
                self.newest = self.newest.max(read_at.unwrap_or_default());
                self.chunks[0].push(chunk);
            }
            Record::Sideband(mut sideband) => {
                // Where records have no times, their order stands in.
                sideband.time = if self.setup.has_sideband_times { sideband.time } else { self.newest + Nanos(1) };
                self.newest = self.newest.max(sideband.time);
                match (&sideband.kind, self.setup.ring_of(&sideband)) {
                    (&SidebandKind::Aux(aux), Some(ring)) => self.ring_sequencer(ring).announce(aux, sideband.time),
                    (SidebandKind::Map(map), _)
                        if map.start.is_kernel() && !matches!(map.identity, Identity::Build(_)) => {}
                    _ => self.sidebands.push(sideband),
                }
                if self.sidebands.len() >= MAX_SIDEBANDS {
                    self.release(self.newest);
                }
            }
            Record::Kernel(whose, copy) => {
                for map in kernel::load(&copy, whose) {
                    self.processes.map_kernel(whose, &map, &mut self.library);
                }
                self.announce_objects();
            }
            Record::RuntimeCode(runtime_code) => {
                let (map, time) =
                    (runtime_code.map(), if self.setup.has_sideband_times { runtime_code.since } else { self.newest });
                self.sidebands.push(Sideband {
                    time,
                    cpu: None,
                    thread: map.thread,
                    kind: SidebandKind::Map(map.into()),
                });
            }
            Record::Section(_) => {}
            Record::Warning(text) => self.notice(Nanos(0), Notice::Warning(text.to_string())),
            Record::Gap(gap) => self.notice(gap.start_ns.unwrap_or_default(), Notice::Gap(gap)),
            Record::TargetTime(span) => self.notice(Nanos(0), Notice::TargetTime(span)),
            Record::Round => {
                let limit = std::mem::replace(&mut self.limit, self.newest);
                self.release(limit);
                let is_due = self.chunks[1].is_empty() || self.settled_at + LIVE_SETTLE_PERIOD <= limit;
                if self.common.skipper.as_ref().map_or(self.unsettled_bytes >= SETTLE_BYTES, |_| is_due) {
                    self.settle(limit);
                }
            }
        }
    }

    fn announce_objects(&mut self) {
        let object = self.library.take_new().into_iter();
        self.out.extend(object.map(|object| Sequenced::Notice(Tsc::EARLIEST, Notice::Object(object))));
    }

    /// Applies the side-band records up to `limit`, and then the chunks of the round before this one.
    fn release(&mut self, limit: Nanos) {
        self.sidebands.sort_by_key(|sideband| sideband.time);
        let later = self.sidebands.split_off(self.sidebands.partition_point(|sideband| sideband.time <= limit));
        for sideband in std::mem::replace(&mut self.sidebands, later) {
            self.apply(sideband);
        }
        let mut out = std::mem::take(&mut self.out);
        self.unsettled_bytes += self.chunks[1].iter().map(|chunk| chunk.bytes.len()).sum::<usize>();
        self.common.skipper.iter().for_each(|skipper| skipper.expect(self.unsettled_bytes));
        for chunk in std::mem::take(&mut self.chunks[1]) {
            self.ring_sequencer(chunk.ring).receive(&chunk, &mut out);
        }
        self.out = out;
        self.chunks.swap(0, 1);
    }

    fn settle(&mut self, limit: Nanos) {
        let mut settled =
            self.rings.values_mut().map(|ring_sequencer| ring_sequencer.settle(&mut self.out)).fold(limit, Ord::min);
        if self.common.skipper.is_some() {
            settled = settled.max(limit - MAX_LIVE_LAG);
        }
        (self.unsettled_bytes, self.settled_at) = (0, limit);
        self.out.push(Sequenced::Settled(
            self.setup.sideband_clock().map_or(Tsc::NEVER, |clock| Tsc::order(clock.tsc(settled))),
        ));
    }

    fn finish(&mut self) {
        self.release(Nanos::NEVER);
        self.release(Nanos::NEVER);
        self.rings.values_mut().for_each(|ring_sequencer| ring_sequencer.finish(self.newest, &mut self.out));
        self.out.push(Sequenced::Settled(Tsc::NEVER));
    }

    fn ring_sequencer(&mut self, ring: Ring) -> &mut RingSequencer<'a> {
        self.rings.entry(ring).or_insert_with(|| RingSequencer::new(self.setup, self.common, ring))
    }

    fn notice(&mut self, time: Nanos, notice: Notice) {
        self.out.push(Sequenced::Notice(Tsc::order(self.setup.tsc(time)), notice));
    }
}
