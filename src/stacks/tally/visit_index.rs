//! Finds the visit that a call or a jump leads to, by a hash of its path from the start of the run.

use rustc_hash::FxHashMap;

use super::runs::Visit;
use crate::code::FunctionId;
use crate::flow::{Landing, LastJumps, TailCall};
use crate::stacks::tree::{Counts, Edge};

const BUCKET_BITS: u32 = 15;
const NO_VISIT: u32 = u32::MAX;
/// Once the [`LastJumps`] of one piece hold so many jumps, each further one in a first chain gets a visit of its own.
const MAX_KEPT_JUMPS: usize = 1 << 20;

/// A visit, and a hash of the edges that lead to it. A child's hash follows from its parent's without reading memory,
/// so the processor can overlap the look-ups of successive calls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Context {
    pub visit: u32,
    pub path: u32,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    next_in_bucket: u32,
    path: u32,
}

/// The first visit of each bucket.
#[derive(Debug)]
pub(super) struct Buckets([u32; 1 << BUCKET_BITS]);

impl Buckets {
    /// The visit that was last used among those whose paths hash alike. It need not exist, nor be the one for `path`.
    #[inline]
    pub fn first(&self, path: u32) -> u32 {
        self.0[bucket(path)]
    }
}

#[inline]
fn bucket(path: u32) -> usize {
    (path >> (32 - BUCKET_BITS)) as usize
}

/// A chained hash table over the visits of one piece, which only it may add to.
#[derive(Debug)]
pub(super) struct VisitIndex {
    buckets: Box<Buckets>,
    /// By visit.
    links: Vec<Link>,
    /// The first visit of the open run.
    root: u32,
    /// By visit and tail call, the visit to which that leads, unless it is a child of the first.
    landings: FxHashMap<(u32, Edge), u32>,
    /// The visits that direct jumps alone have led to from the open run's first. Earlier runs may have begun their chain.
    first_chain: FxHashMap<u32, Option<LastJumps>>,
    by_last_jumps: FxHashMap<(FunctionId, LastJumps), u32>,
    kept_jumps: usize,
}

impl Default for VisitIndex {
    fn default() -> VisitIndex {
        let buckets = Box::new(Buckets([NO_VISIT; 1 << BUCKET_BITS]));
        let (landings, first_chain, by_last_jumps) = Default::default();
        VisitIndex { buckets, links: Vec::new(), root: 0, landings, first_chain, by_last_jumps, kept_jumps: 0 }
    }
}

impl VisitIndex {
    #[inline]
    pub fn buckets(&self) -> &Buckets {
        &self.buckets
    }

    pub fn clear(&mut self) {
        for link in self.links.drain(..) {
            self.buckets.0[bucket(link.path)] = NO_VISIT;
        }
        self.landings.clear();
        self.kept_jumps = 0;
    }

    /// Adds the first visit of a run, which is its own parent.
    pub fn begin_run(&mut self, edge: Edge, visits: &mut Vec<Visit>) -> Context {
        self.root = visits.len() as u32;
        if !self.first_chain.is_empty() {
            (self.first_chain, self.by_last_jumps) = Default::default();
        }
        let path = edge.hash(self.root);
        Context { visit: self.push(self.root, edge, path, visits), path }
    }

    fn push(&mut self, parent: u32, edge: Edge, path: u32, visits: &mut Vec<Visit>) -> u32 {
        visits.push(Visit { parent, edge, counts: Counts::default() });
        self.links.push(Link { next_in_bucket: NO_VISIT, path });
        self.links.len() as u32 - 1
    }

    /// The visit of a `spot` of `parent`. That is nearly always at the front of its bucket.
    #[inline(always)]
    pub fn spot(&mut self, parent: Context, spot: Edge, visits: &mut Vec<Visit>) -> Context {
        let path = spot.hash(parent.path);
        let first = self.buckets.first(path);
        match visits.get(first as usize) {
            Some(visit) if visit.parent == parent.visit && visit.edge == spot => Context { visit: first, path },
            _ => self.child(parent, spot, visits),
        }
    }

    /// Finds or adds the visit that `edge` leads to from `parent`, and moves it to the front of its bucket.
    #[inline(never)]
    pub fn child(&mut self, parent: Context, edge: Edge, visits: &mut Vec<Visit>) -> Context {
        let path = edge.hash(parent.path);
        // The visits of earlier runs come last in each bucket, so the search ends at the first of them.
        let this_run = self.root..NO_VISIT;
        let is_match = |child: usize| {
            self.links[child].path == path && visits[child].parent == parent.visit && visits[child].edge == edge
        };
        let first = self.buckets.first(path);
        let mut previous = NO_VISIT;
        let mut child = first;
        while this_run.contains(&child) && !is_match(child as usize) {
            previous = child;
            child = self.links[child as usize].next_in_bucket;
        }
        if !this_run.contains(&child) {
            if let Some(visit) = edge.tail_call().and_then(|how| self.landing(parent.visit, edge, how, visits)) {
                return self.context(visit);
            }
            child = self.push(parent.visit, edge, path, visits);
        } else if previous == NO_VISIT {
            return Context { visit: child, path };
        } else {
            self.links[previous as usize].next_in_bucket = self.links[child as usize].next_in_bucket;
        }
        self.buckets.0[bucket(path)] = child;
        self.links[child as usize].next_in_bucket = first;
        Context { visit: child, path }
    }

    fn context(&self, visit: u32) -> Context {
        Context { visit, path: self.links[visit as usize].path }
    }

    /// Where the tail call by `edge` leads from `parent`. `None` if that is a new child of `parent`, which must be the
    /// next visit to be added.
    fn landing(&mut self, parent: u32, edge: Edge, how: TailCall, visits: &mut Vec<Visit>) -> Option<u32> {
        if let Some(&visit) = self.landings.get(&(parent, edge)) {
            return Some(visit);
        }
        let visit = if parent == self.root || self.first_chain.contains_key(&parent) {
            // What a computed jump replaces there is for the merger to say.
            (how != TailCall::Computed).then(|| self.same_in_first_chain(parent, edge.function()?, visits))??
        } else {
            let ancestors = || std::iter::successors(Some(parent), |&visit| Some(visits[visit as usize].parent));
            let chain = Edge::chain(ancestors().map(|visit| visits[visit as usize].edge));
            let Landing { dropped, adds_frame } = how.land(edge.function(), chain);
            let kept = ancestors().nth(dropped).filter(|_| dropped != 0 || !adds_frame)?;
            if adds_frame { self.child(self.context(kept), edge, visits).visit } else { kept }
        };
        self.landings.insert((parent, edge), visit);
        Some(visit)
    }

    /// An earlier visit that is sure to have the same stack as a direct jump from `parent` leads `to`.
    fn same_in_first_chain(&mut self, parent: u32, to: FunctionId, visits: &[Visit]) -> Option<u32> {
        let from = visits[parent as usize].edge.function()?;
        let none = Some(LastJumps::default());
        let before = self.first_chain.get(&parent).unwrap_or(&none).as_ref();
        let jumps = before.filter(|_| self.kept_jumps < MAX_KEPT_JUMPS).map(|jumps| jumps.after(from, to));
        let new = visits.len() as u32;
        if let Some(jumps) = &jumps {
            let visit = *self.by_last_jumps.entry((to, jumps.clone())).or_insert(new);
            if visit != new {
                return Some(visit);
            }
            self.kept_jumps += jumps.len();
        }
        self.first_chain.insert(new, jumps);
        None
    }
}
