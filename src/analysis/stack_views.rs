//! Sums over the tree: by stack, and by caller and callee. A hidden function counts for its nearest shown caller.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::code::{Catalog, Function, Pattern, Space};
use crate::profile::{ByFunction, Matcher, Profile, ShortNames, titles};
use crate::stacks::{Counts, Edge, Label, Marker, Node, Tree};
use crate::units::{Nanos, Ticks};

const INLINED_SUFFIX: &str = "_[i]";

/// A frame as exports show it.
#[derive(Clone, Debug)]
pub struct StackFrame {
    /// With the suffix of its space, such as `_[k]`; or with `_[i]` if it was inlined.
    pub name: Arc<str>,
    /// `None` for a thread's name or a marker.
    pub function: Option<Arc<Function>>,
}

/// A function that calls another, or is called by it, and what ran in those calls.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Relative {
    /// The function that it is a caller or a callee of, among those that were asked for.
    pub function: String,
    pub name: String,
    /// `None` for calls of a function that was inlined.
    pub calls: Option<u64>,
    pub instructions: u64,
    pub total_ns: Option<Nanos>,
    /// `None` for a guest's function.
    pub elapsed_ns: Option<Nanos>,
    /// Whether those calls may have gone on in a gap, or in a suspended coroutine.
    pub elapsed_is_lower_bound: bool,
    /// Whether stacks that are `[folded]` may hold more of its calls, instructions and time.
    pub is_lower_bound: bool,
}

/// Each list goes by the function that was asked for, and then has the busiest first.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Relatives {
    pub callers: Vec<Relative>,
    pub callees: Vec<Relative>,
}

impl Relatives {
    pub fn sort_by_elapsed_time(&mut self) {
        for list in [&mut self.callers, &mut self.callees] {
            for of_one in list.chunk_by_mut(|a, b| a.function == b.function) {
                of_one.sort_by_key(|relative| std::cmp::Reverse(relative.elapsed_ns));
            }
        }
    }
}

impl StackFrame {
    pub fn is_plumbing(&self) -> bool {
        self.function.as_ref().is_some_and(|function| function.is_plumbing())
    }

    pub fn is_script(&self) -> bool {
        self.function.as_ref().is_some_and(|function| function.is_script())
    }

    pub fn is_off_cpu(&self) -> bool {
        self.function.is_none() && *self.name == *Marker::OffCpu.name()
    }

    /// `None` for a node that is not shown: a hidden function, a site, or the root of a guest's stack.
    pub fn of(edge: Edge, tree: &Tree, catalog: &mut Catalog) -> Option<StackFrame> {
        let other = |name: Arc<str>| Some(StackFrame { name, function: None });
        match tree.label_of(edge) {
            Label::Thread(name) => other(name),
            Label::Marker(marker) => other(marker.name().into()),
            Label::Vm(_) | Label::CodeSite(_) => None,
            Label::Function(id) => {
                let function = Arc::clone(catalog.function(id));
                let name = with_suffix(&function.name.text, &function);
                (!function.is_hidden).then_some(StackFrame { name, function: Some(function) })
            }
        }
    }

    fn shortened(self, names: &ShortNames<'_>) -> StackFrame {
        let short = |function: &Arc<Function>| Some(with_suffix(&names.get(&function.name.text)?.into(), function));
        StackFrame { name: self.function.as_ref().and_then(short).unwrap_or(self.name), ..self }
    }
}

fn with_suffix(name: &Arc<str>, function: &Function) -> Arc<str> {
    match if function.is_inlined { INLINED_SUFFIX } else { function.space.suffix() } {
        "" => Arc::clone(name),
        suffix => format!("{name}{suffix}").into(),
    }
}

/// Calls `visit` with each distinct stack, outermost frame first, and the counts of its innermost frame. A stack
/// comes before the stacks that extend it.
pub fn for_each_stack<E>(
    profile: &mut Profile,
    names: &ShortNames<'_>,
    mut visit: impl FnMut(&[StackFrame], Counts) -> Result<(), E>,
) -> Result<(), E> {
    /// The nodes that show as one stack. There can be several, as for a function that is both called and jumped to.
    struct Group {
        depth: usize,
        frame: StackFrame,
        nodes: Vec<Node>,
    }
    let children = profile.tree.children();
    let top = StackFrame { name: "".into(), function: None };
    let mut pending = vec![Group { depth: 0, frame: top, nodes: vec![Node::TOP] }];
    let mut path: Vec<StackFrame> = Vec::new();
    let mut frames = FxHashMap::<Edge, Option<StackFrame>>::default();
    while let Some(Group { depth, frame, mut nodes }) = pending.pop() {
        path.truncate(depth);
        path.push(frame);
        let mut counts = Counts::default();
        for &node in &nodes {
            counts.add(profile.tree.own(node));
        }
        let mut callees = BTreeMap::<Arc<str>, Group>::new();
        while let Some(node) = nodes.pop() {
            for &child in children.of(node) {
                let describe = || {
                    Some(
                        StackFrame::of(profile.tree.edge(child), &profile.tree, &mut profile.catalog)?.shortened(names),
                    )
                };
                if let Some(frame) = frames.entry(profile.tree.edge(child)).or_insert_with(describe).clone() {
                    let group = callees.entry(Arc::clone(&frame.name));
                    group.or_insert(Group { depth: depth + 1, frame, nodes: Vec::new() }).nodes.push(child);
                } else {
                    // A node that is not shown joins its parent's group.
                    counts.add(Counts { calls: 0, ..profile.tree.own(child) });
                    nodes.push(child);
                }
            }
        }
        if counts.instructions != 0 || counts.elapsed() != Ticks(0) {
            visit(&path[1..], counts)?;
        }
        pending.extend(callees.into_values().rev());
    }
    Ok(())
}

/// The callers and callees of each function that `pattern` names, without plumbing. Within a recursion every call counts, but
/// instructions and time count once: for the caller of its outermost frame, and for the callee of its innermost.
pub fn relatives(profile: &mut Profile, pattern: &Pattern) -> Relatives {
    /// A step of a depth-first walk.
    enum WalkStep {
        Enter {
            node: Node,
            /// The nearest frame that is listed.
            caller: Caller,
            /// The nearest of a script's functions.
            in_script: Option<Caller>,
        },
        Leave(usize),
        LeaveCallee(usize),
    }
    #[derive(Clone, Default)]
    struct Caller {
        name: Arc<str>,
        /// Its index among the named functions, if it is one.
        named: Option<usize>,
        is_script: bool,
    }
    #[derive(Default)]
    struct Sums {
        /// How many of its frames the walk is inside.
        open: u32,
        callers: BTreeMap<Arc<str>, Counts>,
        callees: BTreeMap<Arc<str>, Counts>,
        /// The callee of each of those frames that the walk is inside, the outermost first.
        calling: Vec<Arc<str>>,
    }
    let children = profile.tree.children();
    let inclusive = profile.tree.inclusive();
    // The frames on both sides of a folded recursion are true caller and callee.
    let is_transparent = |node: Node| {
        let marker = profile.tree.edge(node).as_marker();
        marker == Some(Marker::OffCpu)
            || (marker == Some(Marker::Folded) && (node == Node::TOP || profile.tree.depth(node) > 1))
    };
    let mut matcher = Matcher::new(pattern.clone());
    let mut sums = ByFunction::<Sums>::default();
    let mut pending = vec![WalkStep::Enter { node: Node::TOP, caller: Caller::default(), in_script: None }];
    while let Some(step) = pending.pop() {
        let (node, mut caller, mut in_script) = match step {
            WalkStep::Enter { node, caller, in_script } => (node, caller, in_script),
            WalkStep::Leave(index) => {
                sums.all[index].1.open -= 1;
                continue;
            }
            WalkStep::LeaveCallee(index) => {
                sums.all[index].1.calling.pop();
                continue;
            }
        };
        let function = profile.tree.function(node).filter(|&id| matcher.matches(id, &mut profile.catalog));
        if let Some(frame) = StackFrame::of(profile.tree.edge(node), &profile.tree, &mut profile.catalog)
            .filter(|frame| !is_transparent(node) && (function.is_some() || !frame.is_plumbing()))
        {
            // A script's functions call each other through the interpreter, whose frames are passed over.
            let is_script = frame.is_script();
            let in_script_before = in_script.clone().filter(|_| is_script);
            let native = Some(&caller).filter(|caller| !caller.is_script);
            let calls = profile.tree.own(node).calls;
            let counts = |is_outermost: bool| Counts {
                calls,
                ..if is_outermost { inclusive[node.index()] } else { Counts::default() }
            };
            for index in native.into_iter().chain(&in_script_before).filter_map(|caller| caller.named) {
                let Sums { callees, calling, .. } = &mut sums.all[index].1;
                callees.entry(Arc::clone(&frame.name)).or_default().add(counts(true));
                calling.push(Arc::clone(&frame.name));
                pending.push(WalkStep::LeaveCallee(index));
            }
            let named = function.map(|id| sums.index_of(id, &mut profile.catalog));
            if let Some(index) = named {
                let Sums { open, callers, callees, calling } = &mut sums.all[index].1;
                if let Some(outer) = calling.last().and_then(|callee| callees.get_mut(callee)) {
                    outer.instructions -= inclusive[node.index()].instructions;
                    outer.ticks = outer.ticks - inclusive[node.index()].ticks;
                    outer.untraced = outer.untraced - inclusive[node.index()].untraced;
                }
                callers.entry(in_script_before.unwrap_or(caller).name).or_default().add(counts(*open == 0));
                *open += 1;
                pending.push(WalkStep::Leave(index));
            }
            caller = Caller { name: frame.name, named, is_script };
            in_script = is_script.then(|| caller.clone()).or(in_script);
        }
        let enter = |&node| WalkStep::Enter { node, caller: caller.clone(), in_script: in_script.clone() };
        pending.extend(children.of(node).iter().map(enter));
    }
    let mut all = sums.all;
    // A cold part is entered by its own function alone, which lists it as a callee.
    if all.iter().any(|(function, _)| !function.is_cold_part) {
        all.retain(|(function, _)| !function.is_cold_part);
    }
    all.sort_by_key(|(function, _)| (function.label(), function.object.clone(), function.address));
    let titles = titles(all.iter().map(|(function, _)| &**function));
    let clock = profile.setup.clock();
    // A row has the time of its inner function. Which caller's share of that has gone on uncounted is not known.
    let gone_on = profile.elapsed.iter().flat_map(|elapsed| &elapsed.lower_bounds).chain(&profile.lower_bounds);
    let gone_on = gone_on.filter_map(|&id| StackFrame::of(Edge::call(id), &profile.tree, &mut profile.catalog));
    let gone_on = FxHashSet::from_iter(gone_on.map(|frame| frame.name));
    let has_missed_time = profile.has_missed_time();
    let is_short = |inner: &str| has_missed_time || gone_on.contains(inner);
    let list = |function: &str, space: Space, sums: BTreeMap<Arc<str>, Counts>, inner: Option<&str>| {
        let relative = |(name, counts @ Counts { calls, instructions, ticks, .. }): (Arc<str>, Counts)| {
            let total_ns = clock.map(|clock| clock.span(ticks));
            let elapsed_ns = clock.filter(|_| !space.is_guest()).map(|clock| clock.span(counts.elapsed()));
            let is_lower_bound = profile.tree.is_full;
            let inner = inner.unwrap_or(&name);
            let calls = Some(calls).filter(|_| !inner.ends_with(INLINED_SUFFIX));
            Relative {
                function: function.to_owned(),
                name: name.to_string(),
                calls,
                instructions,
                total_ns,
                elapsed_ns,
                elapsed_is_lower_bound: elapsed_ns.is_some() && (is_short(inner) || is_lower_bound),
                is_lower_bound,
            }
        };
        let mut list: Vec<Relative> =
            sums.into_iter().filter(|(_, counts)| *counts != Counts::default()).map(relative).collect();
        list.sort_by_key(|relative| std::cmp::Reverse(relative.instructions));
        list
    };
    let mut relatives = Relatives::default();
    for (title, (function, Sums { callers, callees, .. })) in titles.iter().zip(all) {
        relatives.callers.extend(list(
            title,
            function.space,
            callers,
            Some(&with_suffix(&function.name.text, &function)),
        ));
        relatives.callees.extend(list(title, function.space, callees, None));
    }
    relatives
}
