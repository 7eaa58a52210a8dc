//! The calling-context tree: one node for each distinct stack.
//!
//! A node's parent is its caller. The tree is bounded in two ways, by *folding* several stacks into one node:
//!
//! - Past [`MAX_DEPTH`], rounds of a recursion are left out. Every function stays on the stack, with its true caller.
//! - Past [`MAX_NODES`], a new stack keeps only its running function, and any that are pinned.
//!
//! Where lines are followed, a function's node has a child for each of its sites. The sites have its counts, and its
//! callees hang on those that are call sites.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::counts::Counts;
use super::edge::{Edge, Label, Marker};
use crate::code::{CodeSite, FunctionId};
use crate::flow::{Landing, TailCall};

/// A call that goes deeper than this comes after a `[folded]`, above which recursion is folded.
const MAX_DEPTH: u32 = 1024;
/// Once the tree has this many nodes, new stacks are folded.
const MAX_NODES: usize = 1 << 21;
/// Sites come on top of those. Once there are this many, a stack that needs a further one is folded.
const MAX_SITES: usize = 1 << 22;

/// The index of a context in its [`Tree`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node(u32);

impl Node {
    /// The parent of every thread's root.
    pub const TOP: Node = Node(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
struct Context {
    parent: Node,
    edge: Edge,
    depth: u32,
    /// How many distinct frames there are from `[folded]` up to here; zero without that marker.
    distinct: u32,
    /// The next context in the same hash bucket, or [`Node::TOP`] at the end.
    next: Node,
    /// A hash of the edges that lead here.
    path: u32,
    counts: Counts,
}

/// A parent always has a lower index than its children.
#[derive(Debug)]
pub struct Tree {
    contexts: Vec<Context>,
    /// A hash table of the contexts by their `path`: the first node of each bucket.
    buckets: Vec<Node>,
    /// For each parent and edge that got no node of its own, the node that is used instead.
    folds: FxHashMap<(Node, Edge), Node>,
    /// Whether a stack has lost its callers for lack of room.
    pub is_full: bool,
    /// These functions stay on a stack even then.
    pub pinned: Vec<FunctionId>,
    sites: usize,
    /// How many nodes have given up their counts. They do not count towards [`MAX_NODES`].
    vacated: usize,
    functions_with_sites: FxHashSet<FunctionId>,
    thread_names: Vec<Arc<str>>,
    roots: FxHashMap<Arc<str>, Node>,
}

impl Default for Tree {
    fn default() -> Tree {
        let edge = Edge::marker(Marker::Folded);
        Tree {
            contexts: vec![Context {
                parent: Node::TOP,
                edge,
                depth: 0,
                distinct: 0,
                next: Node::TOP,
                path: 0,
                counts: Counts::default(),
            }],
            buckets: vec![Node::TOP; 1 << 10],
            folds: FxHashMap::default(),
            is_full: false,
            pinned: Vec::new(),
            sites: 0,
            vacated: 0,
            functions_with_sites: FxHashSet::default(),
            thread_names: Vec::new(),
            roots: FxHashMap::default(),
        }
    }
}

impl Tree {
    pub fn len(&self) -> usize {
        self.contexts.len()
    }

    /// The counts of so many `nodes` are about to be added again, perhaps in new ones.
    pub fn vacate(&mut self, nodes: usize) {
        self.vacated += nodes;
    }

    /// A tree without contexts, in which the edges of this one mean the same.
    pub fn emptied(&self) -> Tree {
        Tree { thread_names: self.thread_names.clone(), ..Tree::default() }
    }

    /// All but [`Node::TOP`], each after its parent.
    pub fn nodes(&self) -> impl Iterator<Item = Node> + use<> {
        self.nodes_from(1)
    }

    pub fn nodes_from(&self, index: usize) -> impl Iterator<Item = Node> + use<> {
        (index as u32..self.len() as u32).map(Node)
    }

    /// The function of every context, many of them more than once.
    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.contexts.iter().filter_map(|context| context.edge.function())
    }

    /// The root that threads called `name` share.
    pub fn root(&mut self, name: &Arc<str>) -> Node {
        if let Some(&root) = self.roots.get(name) {
            return root;
        }
        let root = self.push(Node::TOP, Edge::thread(self.thread_names.len()));
        self.thread_names.push(Arc::clone(name));
        self.roots.insert(Arc::clone(name), root);
        root
    }

    /// The same for a thread of the guest that runs in `vm`.
    pub fn root_under(&mut self, vm: Node, name: &Arc<str>) -> Node {
        let root = self.root(name);
        self.child(vm, self.edge(root))
    }

    pub fn counts(&mut self, node: Node) -> &mut Counts {
        &mut self.contexts[node.index()].counts
    }

    /// The node's counts, without those of its callees.
    pub fn own(&self, node: Node) -> Counts {
        self.contexts[node.index()].counts
    }

    pub fn parent(&self, node: Node) -> Node {
        self.contexts[node.index()].parent
    }

    /// The nearest ancestor that is no site.
    pub fn caller(&self, node: Node) -> Node {
        let parent = self.parent(node);
        if self.edge(parent).as_site().is_some() { self.parent(parent) } else { parent }
    }

    /// The node on which a call from `caller` hangs, if it returns to the offset `returns_to`.
    pub fn call_site(&mut self, caller: Node, returns_to: u32) -> Node {
        let has_sites =
            self.sites != 0 && self.function(caller).is_some_and(|id| self.functions_with_sites.contains(&id));
        let edge = Edge::site(CodeSite::call_site(returns_to.wrapping_sub(1))).filter(|_| has_sites);
        edge.map_or(caller, |edge| self.child(caller, edge))
    }

    /// The distance from [`Node::TOP`]. A thread's root is at depth 1. Sites do not count.
    pub fn depth(&self, node: Node) -> usize {
        self.contexts[node.index()].depth as usize
    }

    pub fn edge(&self, node: Node) -> Edge {
        self.contexts[node.index()].edge
    }

    pub fn function(&self, node: Node) -> Option<FunctionId> {
        self.contexts[node.index()].edge.function()
    }

    pub fn label(&self, node: Node) -> Label {
        self.label_of(self.edge(node))
    }

    pub fn label_of(&self, edge: Edge) -> Label {
        edge.label(&self.thread_names)
    }

    /// The context reached from `parent` by `edge`, which is added if it is new. Even if the stack is folded, the
    /// context's function is the edge's.
    #[inline]
    pub fn child(&mut self, parent: Node, edge: Edge) -> Node {
        self.find(parent, edge).unwrap_or_else(|| self.new_child(parent, edge))
    }

    /// Like [`Tree::child`], but adds nothing.
    #[inline]
    fn find(&self, parent: Node, edge: Edge) -> Option<Node> {
        let mut node = self.first_on(edge.hash(self.path(parent)));
        while node != Node::TOP {
            let context = &self.contexts[node.index()];
            if (context.parent, context.edge) == (parent, edge) {
                return Some(node);
            }
            node = context.next;
        }
        self.folds.get(&(parent, edge)).copied()
    }

    /// A hash of the edges that lead to `node`.
    pub fn path(&self, node: Node) -> u32 {
        self.contexts[node.index()].path
    }

    /// A guess at the context whose hash is `path`, for [`Tree::child_or`] to check. A path can be computed before the
    /// parent's node is known, so the cache misses of many guesses overlap.
    #[inline]
    pub fn first_on(&self, path: u32) -> Node {
        self.buckets[self.bucket(path)]
    }

    /// Like [`Tree::child`], but faster if the answer is `guess`.
    #[inline]
    pub fn child_or(&mut self, guess: Node, parent: Node, edge: Edge) -> Node {
        let context = &self.contexts[guess.index()];
        if (context.parent, context.edge) == (parent, edge) { guess } else { self.child(parent, edge) }
    }

    #[inline]
    fn bucket(&self, path: u32) -> usize {
        (path as usize * self.buckets.len()) >> 32
    }

    /// Puts `node` first in its bucket.
    fn link(&mut self, node: Node) {
        let bucket = self.bucket(self.path(node));
        self.contexts[node.index()].next = std::mem::replace(&mut self.buckets[bucket], node);
    }

    /// Adds a child, or folds the stack if that would pass one of the limits.
    fn new_child(&mut self, parent: Node, edge: Edge) -> Node {
        let caller = self.contexts[parent.index()];
        if edge.as_site().is_some() {
            return self.new_site(parent, edge);
        }
        let folded = Edge::marker(Marker::Folded);
        if self.len() - self.sites + self.folds.len() >= MAX_NODES + self.vacated {
            return self.child_in_full_tree(parent, edge.untailed());
        }
        let child = match edge.tail_call() {
            Some(how) => self.landing(parent, edge, how),
            None if caller.distinct != 0 => self.earlier_round(parent, edge),
            None if caller.depth >= MAX_DEPTH && edge != folded => {
                let fold = self.child(parent, folded);
                Some(self.child(fold, edge))
            }
            None => None,
        };
        let Some(child) = child else { return self.push(parent, edge) };
        self.folds.insert((parent, edge), child);
        child
    }

    /// The stack becomes `[folded]`, its pinned functions and its running function.
    fn child_in_full_tree(&mut self, parent: Node, edge: Edge) -> Node {
        self.is_full = true;
        let is_beneath = |&function: &FunctionId| self.stack(parent).any(|node| self.function(node) == Some(function));
        let pinned: Vec<Edge> = self.pinned.iter().copied().filter(is_beneath).map(Edge::call).collect();
        let edges = [Edge::marker(Marker::Folded)].into_iter().chain(pinned).chain([edge]);
        edges.fold(Node::TOP, |node, edge| self.find(node, edge).unwrap_or_else(|| self.push(node, edge)))
    }

    /// A node beneath `parent` that the same caller has reached by `edge`, and that has the same frames beneath it.
    fn earlier_round(&self, parent: Node, edge: Edge) -> Option<Node> {
        let site = |node: Node| (self.edge(node), self.edge(node).as_site().map(|_| self.edge(self.parent(node))));
        let distinct = |node: Node| self.contexts[node.index()].distinct;
        let mut rounds = self.stack(parent).take_while(|&node| distinct(node) == distinct(parent));
        rounds.find(|&node| self.edge(node) == edge && site(self.parent(node)) == site(parent))
    }

    fn new_site(&mut self, mut parent: Node, edge: Edge) -> Node {
        let Some(function) = self.function(parent) else { return parent };
        if self.sites >= MAX_SITES {
            parent = self.child_in_full_tree(self.caller(parent), Edge::call(function));
            if let Some(site) = self.find(parent, edge) {
                return site;
            }
        }
        self.sites += 1;
        self.functions_with_sites.insert(function);
        self.push(parent, edge)
    }

    fn push(&mut self, parent: Node, edge: Edge) -> Node {
        let caller = self.contexts[parent.index()];
        let child = Node(self.contexts.len() as u32);
        let is_frame = edge.as_site().is_none();
        let mut above_fold = self.stack(parent).take_while(|node| self.contexts[node.index()].distinct != 0);
        let is_distinct = match caller.distinct {
            0 => edge == Edge::marker(Marker::Folded),
            _ => is_frame && above_fold.all(|node| self.edge(node).untailed() != edge.untailed()),
        };
        drop(above_fold);
        self.contexts.push(Context {
            parent,
            edge,
            depth: caller.depth + u32::from(is_frame),
            distinct: caller.distinct + u32::from(is_distinct),
            next: Node::TOP,
            path: edge.hash(caller.path),
            counts: Counts::default(),
        });
        self.link(child);
        if self.len() > self.buckets.len() / 2 {
            self.grow();
        }
        child
    }

    fn grow(&mut self) {
        // A large tree reserves all that it can ever need: untouched memory costs nothing, and doubling would copy.
        if self.len() > 1 << 13 {
            self.contexts.reserve(MAX_NODES.saturating_sub(self.len()));
        }
        self.buckets = vec![Node::TOP; 4 * self.buckets.len()];
        for index in 1..self.len() {
            self.link(Node(index as u32));
        }
    }

    /// `node`, and then its callers.
    pub fn stack(&self, node: Node) -> impl Iterator<Item = Node> {
        std::iter::successors(Some(node), |&node| Some(self.caller(node))).take_while(|&node| node != Node::TOP)
    }

    /// Where the tail call by `edge` leads from `parent`, unless that is a child of `parent`.
    fn landing(&mut self, parent: Node, edge: Edge, how: TailCall) -> Option<Node> {
        let chain = Edge::chain(self.stack(parent).map(|node| self.edge(node)));
        let Landing { dropped, adds_frame } = how.land(edge.function(), chain);
        if !adds_frame {
            return self.stack(parent).nth(dropped);
        }
        let replaced = self.stack(parent).nth(dropped.checked_sub(1)?)?;
        Some(self.child(self.parent(replaced), self.edge(replaced).replaced_by(edge.function()?)))
    }

    /// Sorts the nodes by parent, with a counting sort.
    pub fn children(&self) -> Children {
        let mut ends = vec![0; self.len()];
        for context in &self.contexts[1..] {
            ends[context.parent.index()] += 1;
        }
        // Each count becomes the start of its range, and moves to the end as the range is filled.
        let mut total = 0;
        for end in &mut ends {
            let count = *end;
            *end = total;
            total += count;
        }
        let mut nodes = vec![Node::TOP; self.len() - 1];
        for (index, context) in self.contexts.iter().enumerate().skip(1) {
            let end = &mut ends[context.parent.index()];
            nodes[*end as usize] = Node(index as u32);
            *end += 1;
        }
        Children { ends, nodes }
    }

    /// Each node's counts together with those of all its descendants, by the node's index.
    pub fn inclusive(&self) -> Vec<Counts> {
        let mut inclusive: Vec<Counts> = self.contexts.iter().map(|context| context.counts).collect();
        for (index, context) in self.contexts.iter().enumerate().skip(1).rev() {
            let counts = inclusive[index];
            inclusive[context.parent.index()].add(counts);
        }
        inclusive
    }
}

/// The children of every node.
pub struct Children {
    /// For each parent, where its children end in `nodes`.
    ends: Vec<u32>,
    nodes: Vec<Node>,
}

impl Children {
    pub fn of(&self, node: Node) -> &[Node] {
        let start = node.index().checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.nodes[start as usize..self.ends[node.index()] as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_recursion_and_tail_loops_make_a_finite_tree() {
        let mut tree = Tree::default();
        let root = tree.root(&"thread".into());
        let descend = |tree: &mut Tree, edge: fn(FunctionId) -> Edge, functions: u32| {
            let start = tree.child(root, Edge::call(FunctionId(0)));
            let end = (1..=100_000).fold(start, |node, n| tree.child(node, edge(FunctionId(n % functions))));
            assert_eq!(tree.function(end), Some(FunctionId(100_000 % functions)));
        };
        let tail = |function| Edge::of(function, Some(TailCall::Direct));
        descend(&mut tree, tail, 3);
        assert_eq!(tree.len(), 2 + 3);
        descend(&mut tree, tail, 30);
        assert_eq!(tree.len(), 2 + 30);
        descend(&mut tree, Edge::call, 3);
        // Above `[folded]`: one round that brings the three functions, and the two calls that close the next.
        assert_eq!(tree.len(), 2 + 30 + (MAX_DEPTH as usize - 2) + 1 + 3 + 2);
    }

    #[test]
    fn a_site_that_finds_no_room_costs_its_callers_and_not_its_line() {
        let mut tree = Tree { sites: MAX_SITES, vacated: MAX_NODES, ..Tree::default() };
        let root = tree.root(&"thread".into());
        let function = tree.push(root, Edge::call(FunctionId(7)));
        let site = Edge::site(CodeSite::call_site(5)).unwrap();
        let node = tree.child(function, site);
        let edges = Vec::from_iter(tree.stack(node).map(|node| tree.edge(node)));
        assert_eq!(edges, [site, Edge::call(FunctionId(7)), Edge::marker(Marker::Folded)]);
        assert!(tree.is_full && tree.child(function, site) == node);
    }

    #[test]
    fn a_full_tree_still_keeps_functions_apart() {
        let mut tree = Tree::default();
        let root = tree.root(&"thread".into());
        let callers: Vec<Node> = (0..3000).map(|n| tree.child(root, Edge::call(FunctionId(n)))).collect();
        for (caller, callee) in callers.into_iter().flat_map(|caller| (0..1000).map(move |callee| (caller, callee))) {
            let node = tree.child(caller, Edge::call(FunctionId(callee)));
            tree.counts(node).calls += 1;
        }
        assert!(tree.len() <= MAX_NODES + 1002);
        let calls =
            |callee| tree.contexts.iter().filter(move |context| context.edge.function() == Some(FunctionId(callee)));
        assert!(
            [0, 500, 999]
                .into_iter()
                .all(|callee| calls(callee).map(|context| context.counts.calls).sum::<u64>() == 3000)
        );
    }
}
