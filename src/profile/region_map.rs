//! Says where the flow of each piece lies within a region, for a view that has no stacks of its own.

use super::starts::{RunStart, Starts};
use crate::code::Pattern;
use crate::flow::{Landing, MetFunction, Opening, PieceNumber, Sink, TailCall};
use crate::stacks::{Edge, Membership, Region, StackId, Top, Within};

/// How much of a piece's flow lies within the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    None,
    /// Also if some of it is undecided, or is left out by a join.
    Part,
    Whole,
}

#[derive(Debug)]
pub struct RegionMap<'a> {
    starts: &'a Starts,
    region: Region,
    /// By the id of the stack.
    within: Vec<Within>,
}

impl<'a> RegionMap<'a> {
    /// `None` without patterns.
    pub fn new(starts: &'a Starts, patterns: Vec<Pattern>) -> Option<RegionMap<'a>> {
        let mut region = Some(Region::new(patterns)).filter(|region| !region.is_everything())?;
        let mut catalog = starts.catalog();
        for &function in &starts.functions {
            region.patterns_of(function, &mut catalog);
        }
        let mut within = vec![Within::default()];
        for top in starts.table.tops() {
            let patterns = top.entry.edge.function().map_or(0, |function| region.patterns_of(function, &mut catalog));
            within.push(within[top.beneath.index()].above(top.entry.edge, patterns));
        }
        Some(RegionMap { starts, region, within })
    }

    fn membership(&self, within: Within) -> Membership {
        match self.region.membership(within) {
            Membership::UndecidedInKernel if self.region.names_kernel_code() => Membership::Undecided,
            Membership::UndecidedInKernel => Membership::Outside,
            membership => membership,
        }
    }

    fn of_stack(&self, stack: StackId, host: StackId) -> Within {
        self.within[stack.index()].over(self.within[host.index()])
    }

    /// The running function's chain of tail calls, from the top. A run never changes the frames beneath that.
    fn chain(&self, stack: StackId) -> impl Iterator<Item = (StackId, Top)> {
        let mut is_in_chain = true;
        self.starts
            .table
            .unwind(stack)
            .take_while(move |(_, top)| std::mem::replace(&mut is_in_chain, top.entry.edge.is_tail()))
    }

    fn beneath_chain(&self, start: &RunStart) -> Within {
        self.of_stack(self.chain(start.stack).last().map_or(StackId::EMPTY, |(_, top)| top.beneath), start.host)
    }

    pub fn overlap(&self, number: PieceNumber) -> Overlap {
        let Some(piece) = self.starts.pieces().get(number.0) else { return Overlap::Part };
        let starts_outside = |run: &RunStart| {
            !run.is_joined && self.membership(self.of_stack(run.stack, run.host)) == Membership::Outside
        };
        if piece.runs.iter().all(starts_outside) && !self.region.named.iter().any(|&function| piece.may_run(function)) {
            Overlap::None
        } else if piece.runs.iter().all(|run| self.membership(self.beneath_chain(run)) == Membership::Inside) {
            Overlap::Whole
        } else {
            Overlap::Part
        }
    }

    pub fn cursor(&'a self, piece: PieceNumber) -> RegionCursor<'a> {
        RegionCursor { map: self, piece, next_run: 0, beneath: Within::default(), frames: Vec::new(), is_joined: false }
    }
}

/// A sink that follows one piece, and knows whether its flow is in the region now.
#[derive(Debug)]
pub struct RegionCursor<'a> {
    map: &'a RegionMap<'a>,
    piece: PieceNumber,
    next_run: u32,
    /// That of the stack beneath `frames`.
    beneath: Within,
    frames: Vec<(Edge, Within)>,
    /// Whether the run's callers come from a join.
    pub is_joined: bool,
}

impl RegionCursor<'_> {
    fn within(&self) -> Within {
        self.frames.last().map_or(self.beneath, |&(_, within)| within)
    }

    #[inline]
    pub fn membership(&self) -> Membership {
        self.map.membership(self.within())
    }

    fn push(&mut self, edge: Edge) {
        let patterns = edge.function().map_or(0, |function| self.map.region.known_patterns_of(function));
        self.frames.push((edge, self.within().above(edge, patterns)));
    }
}

impl Sink for RegionCursor<'_> {
    fn open(&mut self, _: Opening, _: MetFunction) {
        let start = self.map.starts.of_run(self.piece, self.next_run).unwrap_or_default();
        self.next_run += 1;
        self.is_joined = start.is_joined;
        self.beneath = self.map.beneath_chain(&start);
        self.frames.clear();
        self.frames
            .extend(self.map.chain(start.stack).map(|(id, top)| (top.entry.edge, self.map.of_stack(id, start.host))));
        self.frames.reverse();
    }

    fn call(&mut self, callee: MetFunction) {
        self.push(Edge::call(callee.id));
    }

    fn tail(&mut self, to: MetFunction, how: TailCall) {
        let Landing { dropped, adds_frame } =
            how.land(Some(to.id), Edge::chain(self.frames.iter().rev().map(|&(edge, _)| edge)));
        let first_dropped = self.frames.drain(self.frames.len() - dropped..).next();
        if adds_frame {
            self.push(first_dropped.map_or(Edge::of(to.id, Some(how)), |(edge, _)| edge.replaced_by(to.id)));
        }
    }

    fn back(&mut self) {
        while self.frames.pop().is_some_and(|(edge, _)| edge.is_tail()) {}
    }
}
