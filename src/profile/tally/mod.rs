//! Sums up one piece by calling context, without knowing the stacks that it starts on.

use std::collections::BTreeSet;
use std::hint::select_unpredictable as select;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::ledger::{Ledger, describe};
use super::tree::{Counts, Edge, MAX_TAILS};
use super::warnings::warning_of_outage;
use crate::code::{FunctionId, Place, Space};
use crate::flow::{Loss, OpenCall, Opening, Outage, Pause, Sink, ThreadSpan, Transfer};
use crate::pt::clock::{Conversion, Stamp};
use crate::pt::scan::{Guest, PsbPeriod};
use crate::stream::{Gap, Warning};
use crate::units::{Thread, Tsc};

/// What one context earned in one run. A run's first visit is the context that it starts in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Visit {
    pub parent: u32,
    pub edge: Edge,
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Move {
    Enter,
    /// To a caller, or to a function by another way than its start.
    Pass,
    Pause(Pause),
}

/// The flow came to a visit, or stopped in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Moment {
    pub time: Option<Tsc>,
    pub visit: u32,
    pub how: Move,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub opening: Opening,
    pub visits: Range<usize>,
    pub open_calls: Range<usize>,
    /// Empty unless calls are being followed.
    pub moments: Range<usize>,
    /// The visit in which it ended.
    pub last: u32,
    pub left_at: Option<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    All,
    /// What lies above the user code that entered the kernel.
    Kernel,
    Guest(Guest),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Item {
    Run(Run),
    /// Part of the thread's flow is missing, so that part of its stack is no longer known.
    Lost(Thread, Part),
    /// Among single calls, each gap has its own place.
    Gap(Box<Gap>),
}

/// Everything that came of one piece.
#[derive(Debug, Default, PartialEq)]
pub struct Runs {
    /// Each with the time by which it is ordered among those of other pieces.
    pub(super) items: Vec<(Tsc, Item)>,
    pub(super) visits: Vec<Visit>,
    /// The caller's visit and the return address.
    pub(super) open_calls: Vec<(u32, OpenCall)>,
    pub(super) moments: Vec<Moment>,
    pub(super) ledger: Ledger,
    pub(super) warnings: BTreeSet<Warning>,
}

impl Runs {
    /// The flow of `affected` is missing from `start` on.
    pub fn lost(gap: Option<Gap>, start: Tsc, affected: &[ThreadSpan]) -> Runs {
        let mut runs = Runs::default();
        runs.add_gap(gap, start, affected, Part::All);
        runs
    }

    fn add_gap(&mut self, gap: Option<Gap>, start: Tsc, affected: &[ThreadSpan], part: Part) {
        gap.into_iter().for_each(|gap| self.ledger.add(gap));
        self.items.extend(affected.iter().map(|span| (start.max(span.start), Item::Lost(span.thread, part))));
    }

    /// When item `index` happened; `None` past the last.
    pub fn time(&self, index: usize) -> Option<Tsc> {
        self.items.get(index).map(|&(time, _)| time)
    }

    /// Roughly how much memory this holds, in bytes.
    pub fn footprint(&self) -> usize {
        size_of::<Runs>()
            + size_of_val(&self.items[..])
            + size_of_val(&self.visits[..])
            + size_of_val(&self.open_calls[..])
            + size_of_val(&self.moments[..])
    }
}

const BUCKET_BITS: u32 = 15;
const NO_VISIT: u32 = u32::MAX;

/// A visit, and a hash of the edges that lead to it. Paths need no look-up, so many look-ups can be under way at once.
#[derive(Clone, Copy, Debug, Default)]
struct Context {
    visit: u32,
    path: u32,
}

/// The sink that makes [`Runs`].
#[derive(Debug)]
pub struct Tally {
    runs: Runs,
    conversion: Option<Conversion>,
    window: Range<Tsc>,
    /// Whether to note each move with its time.
    pub follows_calls: bool,
    /// With its first visit and its first moment.
    opening: Option<(Opening, usize, usize)>,
    current: Context,
    /// Those from 1 to `depth` are in use.
    callers: Vec<Context>,
    depth: usize,
    /// Visits by their path, the last one used first, and for each visit its path and the next in its bucket.
    buckets: Box<[u32; 1 << BUCKET_BITS]>,
    links: Vec<Context>,
    /// Where the tail edges lead that close a loop.
    loops: FxHashMap<(u32, Edge), u32>,
    clock: Stamp,
}

#[inline]
fn bucket(path: u32) -> usize {
    (path >> (32 - BUCKET_BITS)) as usize
}

/// Charges `counts` with the instructions, and with the time since `clock`, which is never later than `now`.
#[inline]
fn charge(counts: &mut Counts, instructions: u64, clock: &mut Stamp, now: Stamp) {
    counts.instructions += instructions;
    counts.ticks.0 = counts.ticks.0.wrapping_add(Tsc::bits(now.time).wrapping_sub(Tsc::bits(clock.time)));
    counts.cycles = counts.cycles.wrapping_add(now.cycles.wrapping_sub(clock.cycles));
    *clock = now;
}

impl Tally {
    pub fn new(conversion: Option<Conversion>, window: Range<Tsc>, follows_calls: bool) -> Tally {
        Tally {
            runs: Runs::default(),
            conversion,
            window,
            follows_calls,
            opening: None,
            current: Context::default(),
            callers: vec![Context::default()],
            depth: 0,
            buckets: vec![NO_VISIT; 1 << BUCKET_BITS].try_into().expect("the lengths agree"),
            links: Vec::new(),
            loops: FxHashMap::default(),
            clock: Stamp::default(),
        }
    }

    /// What has been reported since the last call.
    pub fn take(&mut self) -> Runs {
        self.links.drain(..).for_each(|link| self.buckets[bucket(link.path)] = NO_VISIT);
        self.loops.clear();
        // The copy fits, and the original stays warm.
        let mut visits = std::mem::take(&mut self.runs.visits);
        let copy = visits.clone();
        visits.clear();
        Runs { visits: copy, ..std::mem::replace(&mut self.runs, Runs { visits, ..Runs::default() }) }
    }

    fn push_visit(&mut self, edge: Edge, path: u32) -> u32 {
        self.runs.visits.push(Visit { parent: self.current.visit, edge, counts: Counts::default() });
        self.links.push(Context { visit: NO_VISIT, path });
        self.links.len() as u32 - 1
    }

    #[inline]
    fn is_wanted(&self, stamp: Stamp) -> bool {
        self.window.contains(&Tsc::order(stamp.time))
    }

    fn counts(&mut self) -> &mut Counts {
        &mut self.runs.visits[self.current.visit as usize].counts
    }

    fn descend(&mut self, edge: Edge, is_call: bool) {
        self.current = self.child(edge);
        self.counts().calls += u64::from(is_call && self.is_wanted(self.clock));
        self.log(if is_call { Move::Enter } else { Move::Pass });
    }

    #[inline]
    fn log(&mut self, how: Move) {
        if self.follows_calls {
            self.runs.moments.push(Moment { time: self.clock.time, visit: self.current.visit, how });
        }
    }

    #[inline(never)]
    fn child(&mut self, edge: Edge) -> Context {
        let (parent, path) = (self.current.visit, edge.hash(self.current.path));
        // The visits of earlier runs come last in each bucket, and are of no use.
        let own = self.opening.as_ref().map_or(0, |&(_, first, _)| first as u32)..NO_VISIT;
        let (first, mut before) = (self.buckets[bucket(path)], NO_VISIT);
        let is_wanted = |visit: &Visit| (visit.parent, visit.edge) == (parent, edge);
        let mut child = first;
        while own.contains(&child)
            && !(self.links[child as usize].path == path && is_wanted(&self.runs.visits[child as usize]))
        {
            (before, child) = (child, self.links[child as usize].visit);
        }
        if !own.contains(&child) {
            if edge.is_tail()
                && let Some(visit) = self.loops.get(&(parent, edge)).copied().or_else(|| self.closed_loop(edge))
            {
                self.loops.insert((parent, edge), visit);
                return Context { visit, path: self.links[visit as usize].path };
            }
            child = self.push_visit(edge, path);
        } else if before == NO_VISIT {
            return Context { visit: child, path };
        } else {
            self.links[before as usize].visit = self.links[child as usize].visit;
        }
        (self.buckets[bucket(path)], self.links[child as usize].visit) = (child, first);
        Context { visit: child, path }
    }

    /// Takes turns without branching on their kind, up to and with the first whose visit is not first in its bucket.
    #[inline(always)]
    fn count_transfers(
        &mut self,
        transfers: &mut std::slice::Iter<'_, Transfer>,
        retired: &mut u64,
        period: &PsbPeriod,
    ) {
        let (visits, callers, buckets) = (&mut self.runs.visits[..], &mut self.callers[..], &*self.buckets);
        let (mut current, mut depth, mut clock, stamps) = (self.current, self.depth, self.clock, period.stamps());
        let missed = loop {
            let Some(transfer) = transfers.next() else { break None };
            let instructions = transfer.instructions - std::mem::replace(retired, transfer.instructions);
            charge(&mut visits[current.visit as usize].counts, instructions, &mut clock, stamps.at(transfer.ordinal));
            let [caller, above] = &mut callers[depth..depth + 2] else { unreachable!("there are two") };
            (*above, depth) = (current, depth.wrapping_add_signed(transfer.tag.depth_change()));
            let returns = transfer.tag.is_return();
            let edge = select(
                transfer.tag.is_call_or_return(),
                Edge::call(transfer.tag.function()),
                Edge::tail(transfer.tag.function()),
            );
            let enters = transfer.tag.counts_as_call();
            let path = select(returns, caller.path, edge.hash(current.path));
            let next = select(returns, caller.visit, buckets[bucket(path)]);
            match visits.get_mut(next as usize) {
                Some(visit)
                    if select(returns, 0, (visit.parent ^ current.visit) | (visit.edge.bits() ^ edge.bits())) == 0 =>
                {
                    visit.counts.calls += u64::from(enters);
                    current = Context { visit: next, path };
                }
                _ => break Some((edge, enters)),
            }
        };
        (self.current, self.depth, self.clock) = (current, depth, clock);
        if let Some((edge, enters)) = missed {
            self.descend(edge, enters);
        }
    }

    fn reserve_callers(&mut self, calls: usize) {
        self.callers.resize(self.callers.len().max(self.depth + calls + 2), Context::default());
    }

    /// The tree folds loops of tail calls. Once one has plainly settled, so can we, and save a visit a turn.
    fn closed_loop(&self, edge: Edge) -> Option<u32> {
        const SETTLED: usize = 4 * MAX_TAILS as usize;
        let visits = &self.runs.visits;
        let chain = || {
            let ancestors =
                std::iter::successors(Some(self.current.visit), |&visit| Some(visits[visit as usize].parent));
            ancestors.take_while(|&visit| visits[visit as usize].edge.is_tail()).take(SETTLED)
        };
        let has_settled = edge.is_tail() && chain().count() == SETTLED;
        has_settled.then(|| chain().find(|&visit| visits[visit as usize].edge == edge))?
    }
}

impl Sink for Tally {
    fn open(&mut self, opening: Opening) {
        self.opening = Some((opening, self.runs.visits.len(), self.runs.moments.len()));
        // The first visit is its own parent.
        let (visit, edge) = (self.runs.visits.len() as u32, Edge::call(opening.at.function));
        self.current = Context { visit, path: edge.hash(visit) };
        self.push_visit(edge, self.current.path);
        self.clock = opening.stamp;
    }

    fn retire(&mut self, instructions: u64, now: Stamp) {
        // Until the first timestamp of a trace there is nothing to measure from.
        self.clock.time = self.clock.time.or(now.time);
        if self.is_wanted(now) {
            self.clock.time = self.clock.time.map(|time| time.max(self.window.start));
            let mut clock = self.clock;
            charge(self.counts(), instructions, &mut clock, now);
        }
        self.clock = now;
    }

    fn pause(&mut self, why: Pause) {
        self.log(Move::Pause(why));
    }

    fn resume(&mut self, now: Stamp) {
        self.clock = now;
        self.log(Move::Pass);
    }

    #[inline(always)]
    fn transfers(&mut self, transfers: &[Transfer], period: &PsbPeriod) {
        if self.follows_calls || !self.is_wanted(self.clock) {
            return Transfer::tell(transfers, period, self);
        }
        self.reserve_callers(transfers.len());
        let (mut transfers, mut retired) = (transfers.iter(), 0);
        while transfers.len() != 0 {
            self.count_transfers(&mut transfers, &mut retired, period);
        }
    }

    fn call(&mut self, callee: FunctionId) {
        self.reserve_callers(1);
        self.depth += 1;
        self.callers[self.depth] = self.current;
        self.descend(Edge::call(callee), true);
    }

    fn tail(&mut self, to: FunctionId, enters: bool) {
        self.descend(Edge::tail(to), enters);
    }

    fn back(&mut self) {
        (self.current, self.depth) = (self.callers[self.depth], self.depth - 1);
        self.log(Move::Pass);
    }

    fn close(&mut self, at: Option<Place>, calls: impl Iterator<Item = OpenCall>) {
        let Some((opening, first_visit, first_moment)) = self.opening.take() else { return };
        if !self.runs.moments[first_moment..].last().is_some_and(|moment| matches!(moment.how, Move::Pause(_))) {
            self.log(Move::Pass);
        }
        let Runs { items, visits, open_calls, moments, .. } = &mut self.runs;
        let first_call = open_calls.len();
        open_calls
            .extend(self.callers[1..=std::mem::take(&mut self.depth)].iter().map(|caller| caller.visit).zip(calls));
        let (visits, open_calls, moments) =
            (first_visit..visits.len(), first_call..open_calls.len(), first_moment..moments.len());
        items.push((
            opening.order,
            Item::Run(Run { opening, visits, open_calls, moments, last: self.current.visit, left_at: at }),
        ));
    }

    fn lose(&mut self, outage: Outage, affected: &[ThreadSpan]) {
        let mut gap = describe(&outage, affected, self.conversion);
        let part = match outage.guest {
            _ if outage.loss.spans_threads() => Part::All,
            Some(guest) => Part::Guest(guest),
            None if outage.in_kernel => Part::Kernel,
            None => Part::All,
        };
        self.runs.warnings.extend(warning_of_outage(&outage, affected));
        self.runs
            .items
            .extend(gap.take_if(|_| self.follows_calls).map(|gap| (Tsc::order(outage.start), Item::Gap(gap.into()))));
        // The kernel leaves the stack of user code as it found it.
        let affected = if outage.loss == Loss::NoImage(Space::Kernel) { &[] } else { affected };
        self.runs.add_gap(gap, Tsc::order(outage.start), affected, part);
    }
}
