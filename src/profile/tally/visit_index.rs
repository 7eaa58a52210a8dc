//! Finds the visit that a call or a jump leads to, by a hash of its path from the start of the run.

use rustc_hash::FxHashMap;

use super::runs::Visit;
use crate::flow::MAX_TAILS;
use crate::profile::tree::{Counts, Edge};

const BUCKET_BITS: u32 = 15;
const NO_VISIT: u32 = u32::MAX;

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
    /// By visit and tail call, the earlier visit to which that call leads back.
    loops: FxHashMap<(u32, Edge), u32>,
}

impl Default for VisitIndex {
    fn default() -> VisitIndex {
        let buckets = Box::new(Buckets([NO_VISIT; 1 << BUCKET_BITS]));
        VisitIndex { buckets, links: Vec::new(), root: 0, loops: FxHashMap::default() }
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
        self.loops.clear();
    }

    /// Adds the first visit of a run, which is its own parent.
    pub fn begin_run(&mut self, edge: Edge, visits: &mut Vec<Visit>) -> Context {
        self.root = visits.len() as u32;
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
            if let Some(visit) = self.close_loop(parent.visit, edge, visits) {
                return Context { visit, path: self.links[visit as usize].path };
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

    /// The earlier visit to use again, if `edge` continues a long loop of tail calls, as in a threaded interpreter.
    ///
    /// The tree folds such a loop anyway. Once the chain is so long that its nodes must be repeating, using a visit
    /// again changes no total, and saves adding one for every tail call.
    fn close_loop(&mut self, parent: u32, edge: Edge, visits: &[Visit]) -> Option<u32> {
        const LONG_CHAIN: usize = 4 * MAX_TAILS as usize;
        if !edge.is_tail() {
            return None;
        }
        if let Some(&visit) = self.loops.get(&(parent, edge)) {
            return Some(visit);
        }
        let ancestors = std::iter::successors(Some(parent), |&visit| Some(visits[visit as usize].parent));
        let mut chain = ancestors.take_while(|&visit| visits[visit as usize].edge.is_tail()).take(LONG_CHAIN);
        if chain.clone().count() < LONG_CHAIN {
            return None;
        }
        let visit = chain.find(|&visit| visits[visit as usize].edge == edge)?;
        self.loops.insert((parent, edge), visit);
        Some(visit)
    }
}
