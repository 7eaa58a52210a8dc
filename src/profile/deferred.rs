//! Holds back the contexts of flow whose callers may yet be found, so that one pass can hang them on their true stacks.

use rustc_hash::FxHashMap;

use super::starts::Starts;
use crate::flow::PieceNumber;
use crate::stacks::{
    Completion, Counts, Edge, Finding, Node, Run, RunContext, Runs, StackId, StackTable, StretchId, Tree,
};

/// Past this many contexts and findings, a second pass takes less memory.
const CAPACITY: usize = if cfg!(test) { 40 } else { 1 << 19 };

/// A stack on which runs have started, above unknown callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Start {
    /// The thread's own, in the tree.
    pub root: Node,
    /// That of its running function, above the marker.
    pub node: Node,
    pub stretch: StretchId,
    /// In [`Deferred::stacks`].
    pub stack: StackId,
}

#[derive(Debug, Default)]
pub struct Deferred {
    pub stacks: StackTable,
    completion: Completion,
    findings: usize,
    /// The runs of each start are merged. The start's context is its own parent, and any other comes after its parent.
    contexts: Vec<RunContext>,
    children: FxHashMap<(u32, Edge), u32>,
    /// For each start: the index of its context, and the piece and the number of its first run.
    starts: FxHashMap<Start, (u32, PieceNumber, u32)>,
    /// The index of each context of the latest run. It is a field only to keep its allocation.
    of_run: Vec<u32>,
}

impl Deferred {
    pub fn is_full(&self) -> bool {
        self.contexts.len() + self.findings >= CAPACITY
    }

    pub fn add_finding(&mut self, finding: &Finding) {
        self.findings += usize::from(matches!(finding, Finding::Callers(..) | Finding::End { .. }));
        self.completion.add(finding);
    }

    /// Returns the run's instructions. `on_new` gets the index of each of its contexts that `start` has not had yet.
    pub fn add(&mut self, start: Start, runs: &Runs, run: &Run, is_call: bool, mut on_new: impl FnMut(u32)) -> u64 {
        let Deferred { contexts, children, starts, of_run, .. } = self;
        let mut instructions = 0;
        of_run.clear();
        for (index, &RunContext { parent, edge, counts }) in
            run.contexts.clone().zip(&runs.contexts[run.contexts.clone()])
        {
            let next = contexts.len() as u32;
            let parent = of_run.get(parent as usize - run.contexts.start).copied();
            let merged = match parent {
                Some(parent) => *children.entry((parent, edge)).or_insert(next),
                None => starts.entry(start).or_insert((next, runs.piece.unwrap_or_default(), run.number)).0,
            };
            if merged == next {
                contexts.push(RunContext { parent: parent.unwrap_or(next), edge, counts: Counts::default() });
                on_new(index as u32);
            }
            contexts[merged as usize].counts.add(counts);
            instructions += counts.instructions;
            of_run.push(merged);
        }
        contexts[of_run[0] as usize].counts.calls += u64::from(is_call);
        instructions
    }

    /// Adds all that is held to `tree`, with the callers from `index`, or else from the findings of the whole stream.
    /// Returns how many of its instructions rest on a join.
    pub fn hang_on(mut self, tree: &mut Tree, index: Option<&Starts>) -> u64 {
        let mut places = vec![(Node::TOP, false); self.contexts.len()];
        let mut nodes = FxHashMap::default();
        let mut starts = Vec::from_iter(self.starts);
        starts.sort_by_key(|&(_, (context, ..))| context);
        for (Start { root, node, stretch, stack }, (context, piece, run)) in starts {
            let ((stack, is_joined), table) = match index.and_then(|index| Some((index.of_run(piece, run)?, index))) {
                Some((start, index)) => ((start.stack, start.is_joined), &index.table),
                None => (self.completion.complete(stack, stretch, &mut self.stacks), &self.stacks),
            };
            let new = Vec::from_iter(table.unwind(stack).take_while(|&(id, _)| !nodes.contains_key(&(root, id))));
            // A call that ends its function returns to no place in that, so only the tree has its site.
            let old = std::iter::successors(Some(node), |&node| Some(tree.caller(node))).zip(&new);
            let old = old.take_while(|&(node, (_, top))| tree.edge(node) == top.entry.edge);
            let sites = Vec::from_iter(old.map(|(node, _)| tree.edge(tree.parent(node))));
            for (index, &(id, top)) in new.iter().enumerate().rev() {
                let caller = nodes.get(&(root, top.beneath)).copied().unwrap_or(root);
                let site =
                    sites.get(index).filter(|edge| edge.as_site().is_some()).map(|&edge| tree.child(caller, edge));
                let node = match site {
                    Some(site) => tree.child(site, top.entry.edge),
                    None => top.entry.node_under(caller, tree),
                };
                nodes.insert((root, id), node);
            }
            places[context as usize] = (nodes.get(&(root, stack)).copied().unwrap_or(root), is_joined);
        }
        let mut joined = 0;
        for (index, RunContext { parent, edge, counts }) in self.contexts.into_iter().enumerate() {
            let (caller, is_joined) = places[parent as usize];
            let node = if parent as usize == index { caller } else { tree.child(caller, edge) };
            places[index] = (node, is_joined);
            tree.counts(node).add(counts);
            joined += if is_joined { counts.instructions } else { 0 };
        }
        joined
    }
}
