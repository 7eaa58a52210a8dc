//! Sums over the tree: by function, by stack, and by caller and callee. A thunk counts for the function that uses it.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Profile;
use super::tree::{Counts, Label, Node, Tree};
use crate::code::{Catalog, Function, FunctionId, Pattern, Role};
use crate::units::{Nanos, Pid, Ticks};

/// A function, and the hypervisor in whose guest it ran.
pub(super) type Key = (FunctionId, Option<Pid>);

/// A frame as exports show it.
#[derive(Clone, Debug)]
pub struct StackFrame {
    /// With the suffix of its space, such as `_[k]`.
    pub name: Arc<str>,
    /// `None` for a thread's name or a marker.
    pub function: Option<Arc<Function>>,
}

/// A function that calls another, or is called by it, and what ran in those calls.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Relative {
    pub name: String,
    pub calls: u64,
    pub instructions: u64,
    pub total_ns: Option<Nanos>,
}

/// Each list has the busiest first.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Relatives {
    pub callers: Vec<Relative>,
    pub callees: Vec<Relative>,
}

impl StackFrame {
    /// `None` for a node that is not shown: a thunk, or the root of a guest's stack.
    pub fn of(node: Node, tree: &Tree, catalog: &mut Catalog) -> Option<StackFrame> {
        let other = |name: Arc<str>| Some(StackFrame { name, function: None });
        match tree.label(node) {
            Label::Thread(name) => other(name),
            Label::Marker(marker) => other(marker.name().into()),
            Label::Vm(_) => None,
            Label::Function(id) => {
                let function = Arc::clone(catalog.function(id));
                let name = match id.space().suffix() {
                    "" => Arc::clone(&function.name),
                    suffix => format!("{}{suffix}", function.name).into(),
                };
                (function.role != Role::Thunk).then_some(StackFrame { name, function: Some(function) })
            }
        }
    }
}

impl Profile {
    /// For each function: its own counts, and the time for which it was on a stack.
    pub(super) fn by_function(&mut self) -> Vec<(Key, Counts, Ticks)> {
        struct Sum {
            key: Key,
            is_thunk: bool,
            own: Counts,
            total: Ticks,
            /// How many of its frames the walk is inside.
            open: u32,
        }
        /// A step of a depth-first walk.
        enum Step {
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
        let mut pending = vec![Step::Enter { node: Node::TOP, vm: None, caller: None }];
        while let Some(step) = pending.pop() {
            let (node, mut vm, mut caller) = match step {
                Step::Enter { node, vm, caller } => (node, vm, caller),
                Step::Leave { index, entered } => {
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
                    pending.push(Step::Leave { index, entered: elapsed });
                    caller = Some(index);
                }
            } else if let Label::Vm(hypervisor) = tree.label(node) {
                vm = Some(hypervisor);
                caller = None;
            }
            elapsed.0 = elapsed.0.wrapping_add(tree.own(node).ticks.0);
            pending.extend(children.of(node).iter().map(|&node| Step::Enter { node, vm, caller }));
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

    /// Calls `visit` with each distinct stack, outermost frame first, and the counts of its innermost frame. A stack
    /// comes before the stacks that extend it.
    pub fn for_each_stack<E>(
        &mut self,
        mut visit: impl FnMut(&[StackFrame], Counts) -> Result<(), E>,
    ) -> Result<(), E> {
        /// The nodes that show as one stack. There can be several, as for a function that is both called and jumped to.
        struct Group {
            depth: usize,
            frame: StackFrame,
            nodes: Vec<Node>,
        }
        let children = self.tree.children();
        let top = StackFrame { name: "".into(), function: None };
        let mut pending = vec![Group { depth: 0, frame: top, nodes: vec![Node::TOP] }];
        let mut path: Vec<StackFrame> = Vec::new();
        while let Some(Group { depth, frame, mut nodes }) = pending.pop() {
            path.truncate(depth);
            path.push(frame);
            let mut counts = Counts::default();
            for &node in &nodes {
                counts.add(self.tree.own(node));
            }
            let mut callees = BTreeMap::<Arc<str>, Group>::new();
            while let Some(node) = nodes.pop() {
                for &child in children.of(node) {
                    if let Some(frame) = StackFrame::of(child, &self.tree, &mut self.catalog) {
                        let group = callees.entry(Arc::clone(&frame.name));
                        group.or_insert(Group { depth: depth + 1, frame, nodes: Vec::new() }).nodes.push(child);
                    } else {
                        // A node that is not shown joins its parent's group.
                        counts.add(Counts { calls: 0, ..self.tree.own(child) });
                        nodes.push(child);
                    }
                }
            }
            if counts.instructions != 0 {
                visit(&path[1..], counts)?;
            }
            pending.extend(callees.into_values().rev());
        }
        Ok(())
    }

    /// The functions that `pattern` names, among those that have run or been on a stack.
    pub fn functions_named(&mut self, pattern: &Pattern) -> Vec<FunctionId> {
        let all = self.by_function().into_iter().map(|((id, _), ..)| id);
        all.filter(|&id| pattern.matches(self.catalog.function(id))).collect()
    }

    pub fn has_function(&mut self, pattern: &Pattern) -> bool {
        !self.functions_named(pattern).is_empty()
    }

    /// The callers and callees of the functions that `pattern` names. Within a recursion every call counts, but
    /// instructions and time count only once.
    pub fn relatives(&mut self, pattern: &Pattern) -> Relatives {
        /// What lies beneath a node.
        #[derive(Clone)]
        struct Beneath {
            /// The name of the nearest frame that is shown.
            caller: Arc<str>,
            caller_matches: bool,
            /// How many of all the frames match.
            matches: u32,
        }
        let children = self.tree.children();
        let inclusive = self.tree.inclusive();
        let mut callers = BTreeMap::<Arc<str>, Counts>::new();
        let mut callees = BTreeMap::<Arc<str>, Counts>::new();
        let mut matches = FxHashMap::default();
        let mut pending = vec![(Node::TOP, Beneath { caller: "".into(), caller_matches: false, matches: 0 })];
        while let Some((node, mut beneath)) = pending.pop() {
            if let Some(frame) = StackFrame::of(node, &self.tree, &mut self.catalog).filter(|_| node != Node::TOP) {
                let function = self.tree.function(node).zip(frame.function);
                let is_match = function
                    .is_some_and(|(id, function)| *matches.entry(id).or_insert_with(|| pattern.matches(&function)));
                let calls = self.tree.own(node).calls;
                let counts = |is_outermost: bool| Counts {
                    calls,
                    ..if is_outermost { inclusive[node.index()] } else { Counts::default() }
                };
                if is_match {
                    callers.entry(Arc::clone(&beneath.caller)).or_default().add(counts(beneath.matches == 0));
                }
                if beneath.caller_matches {
                    callees.entry(Arc::clone(&frame.name)).or_default().add(counts(beneath.matches == 1));
                }
                let matches = beneath.matches + u32::from(is_match);
                beneath = Beneath { caller: frame.name, caller_matches: is_match, matches };
            }
            pending.extend(children.of(node).iter().map(|&child| (child, beneath.clone())));
        }
        let list = |sums: BTreeMap<Arc<str>, Counts>| {
            let relative = |(name, counts): (Arc<str>, Counts)| {
                let total_ns = self.setup.clock().map(|clock| clock.span(counts.ticks));
                Relative { name: name.to_string(), calls: counts.calls, instructions: counts.instructions, total_ns }
            };
            let mut list: Vec<Relative> =
                sums.into_iter().filter(|(_, counts)| *counts != Counts::default()).map(relative).collect();
            list.sort_by_key(|relative| std::cmp::Reverse(relative.instructions));
            list
        };
        Relatives { callers: list(callers), callees: list(callees) }
    }
}
