//! Keeps apart what each stretch has added to the tree above `[uncertain]`, so that one pass can move that onto the
//! callers which are found for it.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::starts::Starts;
use crate::flow::PieceNumber;
use crate::stacks::{Completion, Counts, Finding, Marker, Node, StackEntry, StackId, StackTable, StretchId, Top, Tree};

/// Past this many findings and shared nodes, a second pass takes less memory.
const CAPACITY: usize = if cfg!(test) { 40 } else { 1 << 20 };

/// The first run of a stretch.
#[derive(Clone, Copy, Debug)]
pub struct FirstRun {
    pub piece: PieceNumber,
    pub number: u32,
    pub outermost: StackEntry,
    /// How many frames its stack has above the marker.
    pub frames: usize,
}

#[derive(Debug, Default)]
pub struct Deferred {
    completion: Completion,
    findings: usize,
    first_runs: FxHashMap<StretchId, FirstRun>,
    /// By node, whose counts the tree has: those of the first stretch that came there.
    owners: Vec<Option<Owner>>,
    /// The counts of any others.
    shared: FxHashMap<(Owner, Node), Counts>,
}

/// `None` for flow whose callers no rule can find.
pub type Owner = Option<StretchId>;

impl Deferred {
    pub fn is_full(&self) -> bool {
        self.shared.len() + self.findings >= CAPACITY
    }

    pub fn add_finding(&mut self, finding: &Finding) {
        self.findings += usize::from(matches!(finding, Finding::Callers(..) | Finding::End { .. }));
        self.completion.add(finding);
    }

    pub fn add_run(&mut self, stretch: StretchId, run: FirstRun) {
        self.first_runs.entry(stretch).or_insert(run);
    }

    /// Adds the `counts` of `owner` in `node`. True if it has not been there before.
    #[inline]
    pub fn add(&mut self, owner: Owner, node: Node, counts: Counts, tree: &mut Tree) -> bool {
        if self.owners.len() <= node.index() {
            self.owners.resize(tree.len(), None);
        }
        let first = &mut self.owners[node.index()];
        let is_new = first.is_none();
        if *first.get_or_insert(owner) == owner {
            tree.counts(node).add(counts);
            return is_new;
        }
        let shared = self.shared.entry((owner, node));
        let is_new = matches!(shared, Entry::Vacant(_));
        shared.or_default().add(counts);
        is_new
    }

    /// Moves all counts onto the callers from `index`, or else from the findings of the whole stream.
    /// Returns how many of the instructions rest on a join.
    pub fn finish(mut self, tree: &mut Tree, index: Option<&Starts>) -> u64 {
        let owned = tree.nodes().zip(self.owners.iter().skip(1)).filter_map(|(node, &owner)| Some((owner?, node)));
        let mut all = Vec::from_iter(owned.map(|key| (key, std::mem::take(tree.counts(key.1)))));
        tree.vacate(all.len());
        all.extend(self.shared);
        all.sort_unstable_by_key(|&((owner, node), _)| (owner, node.index()));
        let (mut own_table, mut joined) = (StackTable::default(), 0);
        for of_one in all.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
            let stretch = of_one[0].0.0.and_then(|stretch| Some((stretch, *self.first_runs.get(&stretch)?)));
            let found = stretch.and_then(|(stretch, run)| match index {
                Some(index) => {
                    let start = index.of_run(run.piece, run.number)?;
                    Some((index.table.unwind(start.stack).nth(run.frames - 1)?.1, start.is_joined, &index.table))
                }
                None => {
                    let marker = own_table.push(StackId::EMPTY, StackEntry::UNKNOWN);
                    let stack = own_table.push(marker, run.outermost);
                    let (stack, is_joined) = self.completion.complete(stack, stretch, &mut own_table);
                    Some((own_table.get(stack)?, is_joined, &own_table))
                }
            });
            let mut moved = FxHashMap::default();
            for &((_, node), counts) in of_one {
                let to =
                    found.map_or(node, |(outermost, _, table)| move_node(node, outermost, table, &mut moved, tree));
                tree.counts(to).add(counts);
                joined += if found.is_some_and(|(_, is_joined, _)| is_joined) { counts.instructions } else { 0 };
            }
        }
        joined
    }
}

/// Where `node` belongs if its first frame has the link and the callers of `outermost`. `moved` has the earlier
/// answers.
fn move_node(
    node: Node,
    outermost: Top,
    table: &StackTable,
    moved: &mut FxHashMap<Node, Node>,
    tree: &mut Tree,
) -> Node {
    let path = std::iter::successors(Some(node), |&node| Some(tree.parent(node)));
    let new = Vec::from_iter(path.take_while(|node| *node != Node::TOP && !moved.contains_key(node)));
    for &node in new.iter().rev() {
        let (parent, edge) = (tree.parent(node), tree.edge(node));
        let is_first_frame = tree.depth(parent) == 2 && tree.edge(parent) == StackEntry::UNKNOWN.edge;
        let to = match moved.get(&parent).copied() {
            _ if is_first_frame && edge.function().is_some() => {
                let callers = Vec::from_iter(table.unwind(outermost.beneath));
                let root = tree.parent(parent);
                let caller = callers.iter().rev().fold(root, |caller, (_, top)| top.entry.node_under(caller, tree));
                StackEntry { edge, ..outermost.entry }.linked_by(outermost.entry.link).node_under(caller, tree)
            }
            // The tree folds the stack anew, at its new depth.
            Some(to) if to != parent && edge.as_marker() == Some(Marker::Folded) => to,
            Some(to) if to != parent => tree.child(to, edge),
            _ => node,
        };
        moved.insert(node, to);
    }
    moved[&node]
}
