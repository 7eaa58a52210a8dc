//! The tree of stacks in the source's terms: each frame is a line of a function, real or inlined.
//!
//! It needs the detail of lines.

use rustc_hash::FxHashMap;

use super::stack_views::StackFrame;
use crate::code::{Catalog, Level, Place, SourceLine};
use crate::profile::Profile;
use crate::stacks::{Counts, Edge, Label, Node, Tree};

/// What to do with code that was inlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InlinedCode {
    /// It has frames of its own.
    Apart,
    /// Its lines count for the real function.
    InHost,
}

/// A line of a function; or a function without one, a thread or a marker.
#[derive(Debug)]
pub struct Position {
    edge: Edge,
    pub frame: StackFrame,
    pub line: Option<SourceLine>,
}

impl Position {
    pub fn is_inlined(&self) -> bool {
        self.edge.function().is_some_and(|id| id.is_inlined())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LineNode {
    /// The node of the line that made the call. Its index is lower.
    pub parent: Option<u32>,
    pub position: u32,
    /// A function's calls are counted at its first line.
    pub counts: Counts,
}

#[derive(Debug, Default)]
pub struct LineTree {
    pub positions: Vec<Position>,
    pub nodes: Vec<LineNode>,
}

struct LineTreeBuilder<'a> {
    built: LineTree,
    positions: FxHashMap<(Edge, Option<SourceLine>), u32>,
    nodes: FxHashMap<(Option<u32>, u32), u32>,
    /// `None` for what is not shown.
    frames: FxHashMap<Edge, Option<StackFrame>>,
    tree: &'a Tree,
    catalog: &'a mut Catalog,
    inlined_code: InlinedCode,
}

impl LineTreeBuilder<'_> {
    fn frame(&mut self, edge: Edge) -> Option<&StackFrame> {
        self.frames.entry(edge).or_insert_with(|| StackFrame::of(edge, self.tree, self.catalog)).as_ref()
    }

    /// `None` if `edge` leads to nothing that is shown.
    fn position(&mut self, edge: Edge, line: Option<SourceLine>) -> Option<u32> {
        let key = (edge, line);
        if let Some(&known) = self.positions.get(&key) {
            return Some(known);
        }
        let frame = self.frame(edge).cloned()?;
        self.built.positions.push(Position { edge, frame, line: key.1.clone() });
        Some(*self.positions.entry(key).or_insert(self.built.positions.len() as u32 - 1))
    }

    /// `parent` itself, if `edge` leads to nothing that is shown.
    fn child(&mut self, parent: Option<u32>, edge: Edge, line: Option<SourceLine>) -> Option<u32> {
        let Some(position) = self.position(edge, line) else { return parent };
        Some(*self.nodes.entry((parent, position)).or_insert_with(|| {
            self.built.nodes.push(LineNode { parent, position, counts: Counts::default() });
            self.built.nodes.len() as u32 - 1
        }))
    }

    fn descend(&mut self, parent: Option<u32>, levels: &[Level]) -> Option<u32> {
        match (self.inlined_code, levels) {
            (InlinedCode::InHost, [host, .., innermost]) => {
                self.child(parent, Edge::call(host.function), innermost.line.clone())
            }
            _ => levels
                .iter()
                .fold(parent, |node, level| self.child(node, Edge::call(level.function), level.line.clone())),
        }
    }

    fn add(&mut self, node: Option<u32>, counts: Counts) {
        if let Some(node) = node {
            self.built.nodes[node as usize].counts.add(counts);
        }
    }

    /// Adds a context that is no site, and was called at the line `caller`. Returns where a callee without a call site
    /// hangs.
    fn add_frame(&mut self, node: Node, caller: Option<u32>) -> Option<u32> {
        let (edge, mut counts) = (self.tree.edge(node).untailed(), self.tree.own(node));
        if self.frame(edge).is_none() {
            counts.calls = 0;
        } else if let Some(function) = edge.function().filter(|&id| self.catalog.has_lines(id)) {
            let first_line = self.catalog.levels(Place { function, offset: 0 }).swap_remove(0).line;
            let entry = self.child(caller, edge, first_line);
            self.add(entry, Counts { calls: std::mem::take(&mut counts.calls), ..Counts::default() });
        }
        let own = self.child(caller, edge, None);
        self.add(own, counts);
        own
    }

    fn build(mut self) -> LineTree {
        let tree = self.tree;
        // For each context, the node on which its callees hang.
        let mut sites: Vec<Option<u32>> = vec![None];
        for node in tree.nodes() {
            let parent = tree.parent(node);
            let (Label::CodeSite(site), Some(function)) = (tree.label(node), tree.function(parent)) else {
                sites.push(self.add_frame(node, sites[parent.index()]));
                continue;
            };
            let mut last = None;
            let mut left = (tree.own(node), site.instructions);
            for (levels, instructions) in self.catalog.levels_in(function, site).iter() {
                last = self.descend(sites[tree.parent(parent).index()], levels);
                self.add(last, left.0.take_share(*instructions, left.1));
                left.1 -= instructions;
            }
            sites.push(last);
        }
        self.built
    }
}

impl LineTree {
    /// Each node's counts together with those of all its descendants.
    pub fn inclusive(&self) -> Vec<Counts> {
        let mut inclusive: Vec<Counts> = self.nodes.iter().map(|node| node.counts).collect();
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let counts = inclusive[index];
            node.parent.into_iter().for_each(|parent| inclusive[parent as usize].add(counts));
        }
        inclusive
    }
}

pub fn line_tree(profile: &mut Profile, inlined_code: InlinedCode) -> LineTree {
    let builder = LineTreeBuilder {
        built: LineTree::default(),
        positions: FxHashMap::default(),
        nodes: FxHashMap::default(),
        frames: FxHashMap::default(),
        tree: &profile.tree,
        catalog: &mut profile.catalog,
        inlined_code,
    };
    builder.build()
}

/// Makes inlined functions frames of the stacks. The stream must have ended, and its report have been made.
pub fn inline_stacks(profile: &mut Profile) {
    let lines = line_tree(profile, InlinedCode::Apart);
    profile.tree = profile.tree.emptied();
    let mut nodes = Vec::with_capacity(lines.nodes.len());
    for &LineNode { parent, position, counts } in &lines.nodes {
        let parent = parent.map_or(Node::TOP, |parent| nodes[parent as usize]);
        let node = profile.tree.child(parent, lines.positions[position as usize].edge);
        profile.tree.counts(node).add(counts);
        nodes.push(node);
    }
}
