//! Sums up one piece by calling context, without knowing the stacks that it starts on.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::ledger::{Ledger, describe};
use super::tree::{Counts, Edge, MAX_TAILS};
use crate::code::{FunctionId, Place};
use crate::flow::{Opening, Outage, Sink, Slice};
use crate::pt::clock::Conversion;
use crate::stream::Gap;
use crate::units::{Thread, Tsc};

/// What one context earned in one run. A run's first visit is the context that it starts in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Visit {
    pub parent: u32,
    pub edge: Edge,
    /// Saves a look-up when a caller calls the same function again.
    last_child: (Edge, u32),
    pub counts: Counts,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub opening: Opening,
    pub visits: Range<usize>,
    pub open_calls: Range<usize>,
    /// The visit in which it ended.
    pub last: u32,
    pub left_at: Option<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Item {
    Run(Run),
    /// Part of the thread's flow is missing, so its stack is no longer known.
    Lost(Thread),
}

/// Everything that came of one piece.
#[derive(Debug, Default, PartialEq)]
pub struct Runs {
    /// Each with the time by which it is ordered among those of other pieces.
    pub(super) items: Vec<(Tsc, Item)>,
    pub(super) visits: Vec<Visit>,
    /// The caller's visit and the return address.
    pub(super) open_calls: Vec<(u32, Place)>,
    pub ledger: Ledger,
}

impl Runs {
    /// A gap in place of the flow of `affected` from `start` on.
    pub fn lost(gap: Gap, start: Tsc, affected: &[Slice]) -> Runs {
        let mut runs = Runs::default();
        runs.add_gap(gap, start, affected);
        runs
    }

    fn add_gap(&mut self, gap: Gap, start: Tsc, affected: &[Slice]) {
        self.ledger.add(gap);
        self.items.extend(affected.iter().map(|slice| (start.max(slice.start), Item::Lost(slice.thread))));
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
    }
}

/// The sink that makes [`Runs`].
#[derive(Debug, Default)]
pub struct Tally {
    runs: Runs,
    conversion: Option<Conversion>,
    opening: Option<(Opening, usize)>,
    current: u32,
    callers: Vec<u32>,
    children: FxHashMap<(u32, Edge), u32>,
    clock: Tsc,
}

impl Tally {
    pub fn new(conversion: Option<Conversion>) -> Tally {
        Tally { conversion, ..Tally::default() }
    }

    /// What has been reported since the last call.
    pub fn take(&mut self) -> Runs {
        self.children.clear();
        let visits = Vec::with_capacity(self.runs.visits.len());
        let mut runs = std::mem::replace(&mut self.runs, Runs { visits, ..Runs::default() });
        runs.visits.shrink_to(2 * runs.visits.len());
        runs
    }

    fn push_visit(&mut self, edge: Edge) -> u32 {
        let last_child = (Edge::marker(super::tree::Marker::Folded), 0);
        self.runs.visits.push(Visit { parent: self.current, edge, last_child, counts: Counts::default() });
        self.runs.visits.len() as u32 - 1
    }

    #[inline]
    fn descend(&mut self, edge: Edge, is_call: bool) {
        self.current = match self.runs.visits[self.current as usize].last_child {
            (last, child) if last == edge => child,
            _ => {
                let child = match self.children.get(&(self.current, edge)) {
                    Some(&child) => child,
                    None => self.new_child(edge),
                };
                self.runs.visits[self.current as usize].last_child = (edge, child);
                child
            }
        };
        self.runs.visits[self.current as usize].counts.calls += u64::from(is_call);
    }

    #[cold]
    fn new_child(&mut self, edge: Edge) -> u32 {
        let child = self.closed_loop(edge).unwrap_or_else(|| self.push_visit(edge));
        self.children.insert((self.current, edge), child);
        child
    }

    /// The tree folds loops of tail calls. Once one has plainly settled, so can we, and save a visit a turn.
    fn closed_loop(&self, edge: Edge) -> Option<u32> {
        const SETTLED: usize = 4 * MAX_TAILS as usize;
        let visits = &self.runs.visits;
        let chain = || {
            let ancestors = std::iter::successors(Some(self.current), |&visit| Some(visits[visit as usize].parent));
            ancestors.take_while(|&visit| visits[visit as usize].edge.is_tail()).take(SETTLED)
        };
        let has_settled = edge.is_tail() && chain().count() == SETTLED;
        has_settled.then(|| chain().find(|&visit| visits[visit as usize].edge == edge))?
    }
}

impl Sink for Tally {
    fn open(&mut self, opening: Opening) {
        self.opening = Some((opening, self.runs.visits.len()));
        // The first visit is its own parent.
        self.current = self.runs.visits.len() as u32;
        self.push_visit(Edge::call(opening.at.function));
        self.clock = opening.time;
    }

    #[inline]
    fn retire(&mut self, instructions: u64, now: Tsc) {
        let counts = &mut self.runs.visits[self.current as usize].counts;
        counts.instructions += instructions;
        // Until the first timestamp of a trace there is nothing to measure from.
        if self.clock != Tsc(0) {
            counts.ticks += now - self.clock;
        }
        self.clock = now;
    }

    fn resume(&mut self, now: Tsc) {
        self.clock = now;
    }

    #[inline]
    fn call(&mut self, callee: FunctionId) {
        self.callers.push(self.current);
        self.descend(Edge::call(callee), true);
    }

    #[inline]
    fn tail(&mut self, to: FunctionId, enters: bool) {
        self.descend(Edge::tail(to), enters);
    }

    #[inline]
    fn back(&mut self, to: FunctionId) {
        self.current = self.callers.pop().unwrap_or(self.current);
        // The call was its function's last instruction.
        if self.runs.visits[self.current as usize].edge.function() != Some(to) {
            self.tail(to, false);
        }
    }

    fn close(&mut self, at: Option<Place>, returns: impl Iterator<Item = Place>) {
        let Some((opening, first_visit)) = self.opening.take() else { return };
        let Runs { items, visits, open_calls, .. } = &mut self.runs;
        let first_call = open_calls.len();
        open_calls.extend(self.callers.drain(..).zip(returns));
        let (visits, open_calls) = (first_visit..visits.len(), first_call..open_calls.len());
        items.push((opening.order, Item::Run(Run { opening, visits, open_calls, last: self.current, left_at: at })));
    }

    fn lose(&mut self, outage: Outage, affected: &[Slice]) {
        self.runs.add_gap(describe(&outage, affected, self.conversion), outage.start, affected);
    }
}
