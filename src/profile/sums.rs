//! Sums over the tree: by function, by stack, and by caller and callee. Thunks are folded into their users.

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
    /// With the suffix of its space.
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

/// The busiest first.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Relatives {
    pub callers: Vec<Relative>,
    pub callees: Vec<Relative>,
}

impl StackFrame {
    /// `None` for a node that is not shown.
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
    /// For each function: what it earned itself, and the time for which it was on a stack.
    pub(super) fn by_function(&mut self) -> Vec<(Key, Counts, Ticks)> {
        struct Sum {
            key: Key,
            is_thunk: bool,
            own: Counts,
            total: Ticks,
            open: u32,
        }
        enum Step {
            /// With the VM and the sum of the function beneath.
            Enter(Node, Option<Pid>, Option<usize>),
            /// With the sum, and what had elapsed on entering.
            Leave(usize, Ticks),
        }
        // The time of all the nodes that have been entered.
        let (tree, children, mut elapsed) = (&self.tree, self.tree.children(), Ticks(0));
        let (mut sums, mut indices) = (Vec::<Sum>::new(), FxHashMap::<Key, usize>::default());
        let mut pending = vec![Step::Enter(Node::TOP, None, None)];
        while let Some(step) = pending.pop() {
            let (node, mut vm, mut user) = match step {
                Step::Enter(node, vm, user) => (node, vm, user),
                Step::Leave(index, entered) => {
                    let sum = &mut sums[index];
                    sum.open -= 1;
                    // Only the outermost frame of a recursive function adds to its total.
                    sum.total += if sum.open == 0 { Ticks(elapsed.0.wrapping_sub(entered.0)) } else { Ticks(0) };
                    continue;
                }
            };
            if let Some(id) = tree.function(node) {
                let index = *indices.entry((id, vm)).or_insert_with(|| {
                    let is_thunk = self.catalog.function(id).role == Role::Thunk;
                    sums.push(Sum { key: (id, vm), is_thunk, own: Counts::default(), total: Ticks(0), open: 0 });
                    sums.len() - 1
                });
                if let Some(user) = user.filter(|_| sums[index].is_thunk) {
                    sums[user].own.add(Counts { calls: 0, ..tree.own(node) });
                } else {
                    sums[index].own.add(tree.own(node));
                    sums[index].open += 1;
                    pending.push(Step::Leave(index, elapsed));
                    user = Some(index);
                }
            } else if let Label::Vm(hypervisor) = tree.label(node) {
                (vm, user) = (Some(hypervisor), None);
            }
            elapsed.0 = elapsed.0.wrapping_add(tree.own(node).ticks.0);
            pending.extend(children.of(node).iter().map(|&child| Step::Enter(child, vm, user)));
        }
        sums.into_iter().map(|sum| (sum.key, sum.own, sum.total)).collect()
    }

    /// Calls `visit` with each distinct stack, outermost frame first, and what ran on top of it. A stack comes before those that extend it.
    pub fn for_each_stack<E>(
        &mut self,
        mut visit: impl FnMut(&[StackFrame], Counts) -> Result<(), E>,
    ) -> Result<(), E> {
        let children = self.tree.children();
        // Several nodes can have one name, such as a function that is both called and jumped to.
        let mut pending = vec![(0, StackFrame { name: "".into(), function: None }, vec![Node::TOP])];
        let mut path: Vec<StackFrame> = Vec::new();
        while let Some((depth, frame, mut nodes)) = pending.pop() {
            path.truncate(depth);
            path.push(frame);
            let (mut counts, mut by_name) = (Counts::default(), BTreeMap::<Arc<str>, (StackFrame, Vec<Node>)>::new());
            nodes.iter().for_each(|&node| counts.add(self.tree.own(node)));
            while let Some(node) = nodes.pop() {
                for &child in children.of(node) {
                    match StackFrame::of(child, &self.tree, &mut self.catalog) {
                        Some(frame) => {
                            by_name.entry(Arc::clone(&frame.name)).or_insert((frame, Vec::new())).1.push(child)
                        }
                        None => {
                            counts.add(Counts { calls: 0, ..self.tree.own(child) });
                            nodes.push(child);
                        }
                    }
                }
            }
            if counts.instructions != 0 {
                visit(&path[1..], counts)?;
            }
            pending.extend(by_name.into_values().rev().map(|(frame, nodes)| (depth + 1, frame, nodes)));
        }
        Ok(())
    }

    pub fn has_function(&mut self, pattern: &Pattern) -> bool {
        self.by_function().into_iter().any(|((id, _), ..)| pattern.matches(self.catalog.function(id)))
    }

    /// Of the functions that `pattern` names. Within a recursion, calls count but instructions and time only once.
    pub fn relatives(&mut self, pattern: &Pattern) -> Relatives {
        let (children, inclusive) = (self.tree.children(), self.tree.inclusive());
        let (mut callers, mut callees) = (BTreeMap::<Arc<str>, Counts>::new(), BTreeMap::<Arc<str>, Counts>::new());
        let mut matches = FxHashMap::default();
        // With the shown frame beneath, whether that is a match, and how many matches there are in all.
        let mut pending = vec![(Node::TOP, Arc::<str>::from(""), false, 0)];
        while let Some((node, mut beneath, mut is_on_match, mut open)) = pending.pop() {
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
                    callers.entry(Arc::clone(&beneath)).or_default().add(counts(open == 0));
                }
                if is_on_match {
                    callees.entry(Arc::clone(&frame.name)).or_default().add(counts(open == 1));
                }
                (beneath, is_on_match, open) = (frame.name, is_match, open + u32::from(is_match));
            }
            pending.extend(children.of(node).iter().map(|&child| (child, Arc::clone(&beneath), is_on_match, open)));
        }
        let list = |sums: BTreeMap<Arc<str>, Counts>| {
            let relative = |(name, counts): (Arc<str>, Counts)| {
                let total_ns = self.setup.clock().map(|clock| clock.span(counts.ticks));
                Relative { name: name.to_string(), calls: counts.calls, instructions: counts.instructions, total_ns }
            };
            let mut list: Vec<Relative> =
                sums.into_iter().filter(|(_, counts)| *counts != Counts::default()).map(relative).collect();
            list.sort_by_key(|relative| u64::MAX - relative.instructions);
            list
        };
        Relatives { callers: list(callers), callees: list(callees) }
    }
}
