//! Sums the tree and the table up by function. A hidden function counts for its nearest shown caller.

use rustc_hash::FxHashMap;

use super::result::Profile;
use super::table::Key;
use crate::code::{FunctionId, Pattern};
use crate::stacks::{Counts, Label, Node};
use crate::units::{Pid, Ticks};

/// What one function ran.
#[derive(Clone, Copy, Debug)]
pub struct FunctionCounts {
    pub key: Key,
    pub own: Counts,
    /// The traced time for which it was on a stack.
    pub total: Ticks,
    /// The same with the untraced time.
    pub elapsed: Ticks,
}

impl FunctionCounts {
    fn none(key: Key) -> FunctionCounts {
        FunctionCounts { key, own: Counts::default(), total: Ticks(0), elapsed: Ticks(0) }
    }
}

impl Profile {
    pub fn by_function(&mut self) -> Vec<FunctionCounts> {
        struct Sum {
            counts: FunctionCounts,
            is_hidden: bool,
            /// How many of its frames the walk is inside.
            open: u32,
        }
        /// A step of a depth-first walk.
        enum WalkStep {
            /// `caller` is the index of the sum of the nearest function beneath `node`.
            Enter { node: Node, vm: Option<Pid>, caller: Option<usize> },
            /// `entered` is what `passed` was on entering the node.
            Leave { index: usize, entered: [Ticks; 2] },
        }
        let tree = &self.tree;
        let children = tree.children();
        // The traced and the elapsed time of all nodes so far. Each grows by a node's total while the walk is in it.
        let mut passed = [Ticks(0); 2];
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
                        sum.counts.total += Ticks(passed[0].0.wrapping_sub(entered[0].0));
                        sum.counts.elapsed += Ticks(passed[1].0.wrapping_sub(entered[1].0));
                    }
                    continue;
                }
            };
            if let Some(id) = tree.function(node) {
                let index = indices.get(&(id, vm)).copied().unwrap_or_else(|| {
                    let (key, is_hidden) = ((self.catalog.first_tier(id), vm), self.catalog.function(id).is_hidden);
                    let index = *indices.entry(key).or_insert(sums.len());
                    sums.extend((index == sums.len()).then(|| Sum {
                        counts: FunctionCounts::none(key),
                        is_hidden,
                        open: 0,
                    }));
                    *indices.entry((id, vm)).or_insert(index)
                });
                if let Some(caller) = caller.filter(|_| sums[index].is_hidden) {
                    sums[caller].counts.own.add(Counts { calls: 0, ..tree.own(node) });
                } else {
                    sums[index].counts.own.add(tree.own(node));
                    sums[index].open += 1;
                    pending.push(WalkStep::Leave { index, entered: passed });
                    caller = Some(index);
                }
            } else if let Label::Vm(hypervisor) = tree.label(node) {
                vm = Some(hypervisor);
                caller = None;
            } else if let Some(caller) = caller {
                sums[caller].counts.own.add(tree.own(node));
            }
            passed[0].0 = passed[0].0.wrapping_add(tree.own(node).ticks.0);
            passed[1].0 = passed[1].0.wrapping_add(tree.own(node).elapsed().0);
            pending.extend(children.of(node).iter().map(|&node| WalkStep::Enter { node, vm, caller }));
        }
        let mut all: Vec<FunctionCounts> = sums.into_iter().map(|sum| sum.counts).collect();
        let traced = self.table.traced.by_function().map(|(key, own, total)| (key, own, total, total));
        let untraced =
            self.table.untraced.by_function().map(|(key, _, total)| (key, Counts::default(), Ticks(0), total));
        for (key, own, total, elapsed) in traced.chain(untraced) {
            let index = *indices.entry(key).or_insert(all.len());
            all.extend((index == all.len()).then(|| FunctionCounts::none(key)));
            all[index].own.add(own);
            all[index].total += total;
            all[index].elapsed += elapsed;
        }
        all
    }

    /// The traced and the untraced time of all threads.
    pub fn times(&self) -> [Ticks; 2] {
        let in_tables = [self.table.traced.ticks(), self.table.untraced.ticks()];
        let in_tree = self.tree.nodes().map(|node| self.tree.own(node));
        in_tree.fold(in_tables, |[traced, untraced], own| [traced + own.ticks, untraced + own.untraced])
    }

    /// The functions that `pattern` names, among those that have run or been on a stack.
    pub fn functions_named(&mut self, pattern: &Pattern) -> Vec<FunctionId> {
        let all = self.by_function().into_iter().map(|counts| counts.key.0);
        all.filter(|&id| pattern.matches(self.catalog.function(id))).collect()
    }
}
