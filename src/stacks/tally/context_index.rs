//! Finds the context that a call or a jump leads to, by a hash of its path from the start of the run.

use rustc_hash::FxHashMap;

use super::runs::RunContext;
use crate::code::FunctionId;
use crate::flow::{Landing, LastJumps, TailCall};
use crate::stacks::counts::Counts;
use crate::stacks::edge::Edge;

const BUCKET_BITS: u32 = 15;
const NO_CONTEXT: u32 = u32::MAX;
/// Once the [`LastJumps`] of one piece hold so many jumps, each further one in a first chain gets a context of its own.
const MAX_KEPT_JUMPS: usize = 1 << 20;

/// A context, and a hash of the edges that lead to it. A child's hash follows from its parent's without reading memory,
/// so the processor can overlap the look-ups of successive calls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Context {
    pub context: u32,
    pub path: u32,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    next_in_bucket: u32,
    path: u32,
}

/// The first context of each bucket.
#[derive(Debug)]
pub(super) struct Buckets([u32; 1 << BUCKET_BITS]);

impl Buckets {
    /// The context that was last used among those whose paths hash alike. It need not exist, nor be the one for `path`.
    #[inline]
    pub fn first(&self, path: u32) -> u32 {
        self.0[bucket(path)]
    }
}

#[inline]
fn bucket(path: u32) -> usize {
    (path >> (32 - BUCKET_BITS)) as usize
}

/// A chained hash table over the contexts of one piece, which only it may add to.
#[derive(Debug)]
pub(super) struct ContextIndex {
    buckets: Box<Buckets>,
    /// By context.
    links: Vec<Link>,
    /// The first context of the open run.
    root: u32,
    /// By context and tail call, the context to which that leads, unless it is a child of the first.
    landings: FxHashMap<(u32, Edge), u32>,
    /// The contexts that direct jumps alone have led to from the open run's first. Earlier runs may have begun their
    /// chain.
    first_chain: FxHashMap<u32, Option<LastJumps>>,
    by_last_jumps: FxHashMap<(FunctionId, LastJumps), u32>,
    kept_jumps: usize,
}

impl Default for ContextIndex {
    fn default() -> ContextIndex {
        let buckets = Box::new(Buckets([NO_CONTEXT; 1 << BUCKET_BITS]));
        let (landings, first_chain, by_last_jumps) = Default::default();
        ContextIndex { buckets, links: Vec::new(), root: 0, landings, first_chain, by_last_jumps, kept_jumps: 0 }
    }
}

impl ContextIndex {
    #[inline]
    pub fn buckets(&self) -> &Buckets {
        &self.buckets
    }

    pub fn clear(&mut self) {
        for link in self.links.drain(..) {
            self.buckets.0[bucket(link.path)] = NO_CONTEXT;
        }
        self.landings.clear();
        self.kept_jumps = 0;
    }

    /// Adds the first context of a run, which is its own parent.
    pub fn begin_run(&mut self, edge: Edge, contexts: &mut Vec<RunContext>) -> Context {
        self.root = contexts.len() as u32;
        if !self.first_chain.is_empty() {
            (self.first_chain, self.by_last_jumps) = Default::default();
        }
        let path = edge.hash(self.root);
        Context { context: self.push(self.root, edge, path, contexts), path }
    }

    fn push(&mut self, parent: u32, edge: Edge, path: u32, contexts: &mut Vec<RunContext>) -> u32 {
        contexts.push(RunContext { parent, edge, counts: Counts::default() });
        self.links.push(Link { next_in_bucket: NO_CONTEXT, path });
        self.links.len() as u32 - 1
    }

    /// The context of a `site` of `parent`. That is nearly always at the front of its bucket.
    #[inline(always)]
    pub fn site(&mut self, parent: Context, site: Edge, contexts: &mut Vec<RunContext>) -> Context {
        let path = site.hash(parent.path);
        let first = self.buckets.first(path);
        match contexts.get(first as usize) {
            Some(context) if context.parent == parent.context && context.edge == site => {
                Context { context: first, path }
            }
            _ => self.child(parent, site, contexts),
        }
    }

    /// Finds or adds the context that `edge` leads to from `parent`, and moves it to the front of its bucket.
    #[inline(never)]
    pub fn child(&mut self, parent: Context, edge: Edge, contexts: &mut Vec<RunContext>) -> Context {
        let path = edge.hash(parent.path);
        // The contexts of earlier runs come last in each bucket, so the search ends at the first of them.
        let this_run = self.root..NO_CONTEXT;
        let is_match = |child: usize| {
            self.links[child].path == path && contexts[child].parent == parent.context && contexts[child].edge == edge
        };
        let first = self.buckets.first(path);
        let mut previous = NO_CONTEXT;
        let mut child = first;
        while this_run.contains(&child) && !is_match(child as usize) {
            previous = child;
            child = self.links[child as usize].next_in_bucket;
        }
        if !this_run.contains(&child) {
            if let Some(context) = edge.tail_call().and_then(|how| self.landing(parent.context, edge, how, contexts)) {
                return self.context(context);
            }
            child = self.push(parent.context, edge, path, contexts);
        } else if previous == NO_CONTEXT {
            return Context { context: child, path };
        } else {
            self.links[previous as usize].next_in_bucket = self.links[child as usize].next_in_bucket;
        }
        self.buckets.0[bucket(path)] = child;
        self.links[child as usize].next_in_bucket = first;
        Context { context: child, path }
    }

    fn context(&self, context: u32) -> Context {
        Context { context, path: self.links[context as usize].path }
    }

    /// Where the tail call by `edge` leads from `parent`. `None` if that is a new child of `parent`, which must be the
    /// next context to be added.
    fn landing(&mut self, parent: u32, edge: Edge, how: TailCall, contexts: &mut Vec<RunContext>) -> Option<u32> {
        if let Some(&context) = self.landings.get(&(parent, edge)) {
            return Some(context);
        }
        if parent == self.root && how == TailCall::OutOfThunk {
            // Only the merger knows whether the thunk was called, and so whether the new frame is replaceable.
            self.first_chain.insert(contexts.len() as u32, Some(LastJumps::default()));
            return None;
        }
        let context = if parent == self.root || self.first_chain.contains_key(&parent) {
            // What a computed jump replaces there is for the merger to say.
            (how == TailCall::Direct).then(|| self.same_in_first_chain(parent, edge.function()?, contexts))??
        } else {
            let ancestors = || std::iter::successors(Some(parent), |&context| Some(contexts[context as usize].parent));
            let chain = Edge::chain(ancestors().map(|context| contexts[context as usize].edge));
            let Landing { dropped, adds_frame } = how.land(edge.function(), chain);
            let kept = ancestors().nth(dropped).filter(|_| dropped != 0 || !adds_frame)?;
            if adds_frame {
                let replaced = contexts[ancestors().nth(dropped - 1)? as usize].edge;
                self.child(self.context(kept), replaced.replaced_by(edge.function()?), contexts).context
            } else {
                kept
            }
        };
        self.landings.insert((parent, edge), context);
        Some(context)
    }

    /// An earlier context that is sure to have the same stack as a direct jump from `parent` leads `to`.
    fn same_in_first_chain(&mut self, parent: u32, to: FunctionId, contexts: &[RunContext]) -> Option<u32> {
        let from = contexts[parent as usize].edge.function()?;
        let none = Some(LastJumps::default());
        let before = self.first_chain.get(&parent).unwrap_or(&none).as_ref();
        let jumps = before.filter(|_| self.kept_jumps < MAX_KEPT_JUMPS).map(|jumps| jumps.after(from, to));
        let new = contexts.len() as u32;
        if let Some(jumps) = &jumps {
            let context = *self.by_last_jumps.entry((to, jumps.clone())).or_insert(new);
            if context != new {
                return Some(context);
            }
            self.kept_jumps += jumps.len();
        }
        self.first_chain.insert(new, jumps);
        None
    }
}
