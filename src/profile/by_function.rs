//! Sums the tree and the table up by function. A thunk counts for the function that uses it.

use rustc_hash::FxHashMap;

use super::result::Profile;
use super::table::Key;
use crate::code::{FunctionId, Pattern, Role};
use crate::stacks::{Counts, Label, Node};
use crate::units::{Pid, Ticks};

impl Profile {
    /// For each function: its own counts, and the time for which it was on a stack.
    pub fn by_function(&mut self) -> Vec<(Key, Counts, Ticks)> {
        struct Sum {
            key: Key,
            is_thunk: bool,
            own: Counts,
            total: Ticks,
            /// How many of its frames the walk is inside.
            open: u32,
        }
        /// A step of a depth-first walk.
        enum WalkStep {
            /// `caller` is the index of the sum of the nearest function beneath `node`.
            Enter { node: Node, vm: Option<Pid>, caller: Option<usize> },
            /// `entered` is what `elapsed` was on entering the node.
            Leave { index: usize, entered: Ticks },
        }
        let tree = &self.tree;
        let children = tree.children();
        // The own time of all nodes so far. It grows by a node's total time between entering and leaving the node.
        let mut elapsed = Ticks(0);
        let mut sums = Vec::<Sum>::new();
        let mut indices = FxHashMap::<Key, usize>::default();
        let mut pending = vec![WalkStep::Enter { node: Node::TOP, vm: None, caller: None }];
        while let Some(step) = pending.pop() {
            let (node, mut vm, mut caller) = match step {
                WalkStep::Enter { node, vm, caller } => (node, vm, caller),
                WalkStep::Leave { index, entered } => {
                    let sum = &mut sums[index];
                    sum.open -= 1;
                    // Only the outermost frame of a recursive function adds to its total.
                    if sum.open == 0 {
                        sum.total += Ticks(elapsed.0.wrapping_sub(entered.0));
                    }
                    continue;
                }
            };
            if let Some(id) = tree.function(node) {
                let index = *indices.entry((id, vm)).or_insert_with(|| {
                    let is_thunk = self.catalog.function(id).role == Role::Thunk;
                    sums.push(Sum { key: (id, vm), is_thunk, own: Counts::default(), total: Ticks(0), open: 0 });
                    sums.len() - 1
                });
                if let Some(caller) = caller.filter(|_| sums[index].is_thunk) {
                    sums[caller].own.add(Counts { calls: 0, ..tree.own(node) });
                } else {
                    sums[index].own.add(tree.own(node));
                    sums[index].open += 1;
                    pending.push(WalkStep::Leave { index, entered: elapsed });
                    caller = Some(index);
                }
            } else if let Label::Vm(hypervisor) = tree.label(node) {
                vm = Some(hypervisor);
                caller = None;
            } else if let Some(caller) = caller.filter(|_| tree.edge(node).as_site().is_some()) {
                sums[caller].own.add(tree.own(node));
            }
            elapsed.0 = elapsed.0.wrapping_add(tree.own(node).ticks.0);
            pending.extend(children.of(node).iter().map(|&node| WalkStep::Enter { node, vm, caller }));
        }
        let mut all: Vec<_> = sums.into_iter().map(|sum| (sum.key, sum.own, sum.total)).collect();
        for (key, own, total) in self.table.by_function() {
            match indices.get(&key) {
                Some(&index) => {
                    all[index].1.add(own);
                    all[index].2 += total;
                }
                None => all.push((key, own, total)),
            }
        }
        all
    }

    /// The functions that `pattern` names, among those that have run or been on a stack.
    pub fn functions_named(&mut self, pattern: &Pattern) -> Vec<FunctionId> {
        let all = self.by_function().into_iter().map(|((id, _), ..)| id);
        all.filter(|&id| pattern.matches(self.catalog.function(id))).collect()
    }
}
