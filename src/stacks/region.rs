//! Decides, by its stack alone, whether flow lies within the calls that `--under` names.

use rustc_hash::FxHashMap;

use super::edge::{Edge, Marker};
use super::tree::{Node, Tree};
use crate::code::{Catalog, FunctionId, Pattern};

/// All that a region needs to know of a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Within {
    /// A bit for each pattern, set if a function that it names is on the stack.
    patterns: u8,
    hidden: Hidden,
    top: Top,
}

/// Which functions the stack's `[uncertain]` markers may stand for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Hidden {
    #[default]
    None,
    Kernel,
    Any,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Top {
    #[default]
    Root,
    Function,
    /// A marker above a function. The frame after it says in which space it lies.
    Marker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Inside,
    Outside,
    /// It is inside if one of its unknown callers is a function of the region.
    Undecided,
    /// The same, where those callers are all in the kernel.
    UndecidedInKernel,
}

impl Within {
    /// Whether a function of the first pattern is on the stack. That is the one that a recording was made with.
    pub fn is_in_first(self) -> bool {
        self.patterns & 1 != 0
    }

    /// That of the same stack with `edge` on top. `patterns` are those that name its function.
    pub fn above(self, edge: Edge, patterns: u8) -> Within {
        match (edge.function(), edge.as_marker()) {
            (Some(function), _) => {
                let hidden = match self.top {
                    Top::Marker if function.space().is_kernel() => Hidden::Kernel,
                    Top::Marker => Hidden::Any,
                    _ => Hidden::None,
                };
                Within { patterns: self.patterns | patterns, hidden: self.hidden.max(hidden), top: Top::Function }
            }
            (_, Some(Marker::Uncertain)) if self.top == Top::Root => Within { hidden: Hidden::Any, ..self },
            (_, Some(Marker::Uncertain)) => Within { top: Top::Marker, ..self },
            (_, None) if edge.as_site().is_none() => Within { top: Top::Root, ..self },
            _ => self,
        }
    }

    /// That of a guest's stack, on top of its `host`'s.
    pub fn over(self, host: Within) -> Within {
        Within { patterns: self.patterns | host.patterns, hidden: self.hidden.max(host.hidden), ..self }
    }

    /// In a region of so many `patterns`.
    #[inline]
    fn membership(self, patterns: usize) -> Membership {
        match self.hidden {
            _ if self.patterns.count_ones() as usize == patterns => Membership::Inside,
            Hidden::None => Membership::Outside,
            Hidden::Kernel => Membership::UndecidedInKernel,
            Hidden::Any => Membership::Undecided,
        }
    }
}

/// The flow that is under a function of each pattern. Without patterns, that is all of it.
#[derive(Debug, Default)]
pub struct Region {
    patterns: Vec<Pattern>,
    /// The bits of the patterns that name each function which has been met.
    by_function: FxHashMap<FunctionId, u8>,
    /// The functions among those that any pattern names.
    pub named: Vec<FunctionId>,
    /// For the first nodes of the tree.
    by_node: Vec<Within>,
}

impl Region {
    pub fn new(patterns: Vec<Pattern>) -> Region {
        Region { patterns, ..Region::default() }
    }

    #[inline]
    pub fn is_everything(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether some function of each pattern has been met.
    pub fn has_been_entered(&self) -> bool {
        let patterns = self.named.iter().fold(0, |all, function| all | self.by_function[function]);
        self.membership(Within { patterns, ..Within::default() }) == Membership::Inside
    }

    /// Only then can the unknown callers within the kernel be functions of the region.
    pub fn names_kernel_code(&self) -> bool {
        self.named.iter().any(|function| function.space().is_kernel())
    }

    pub fn membership(&self, within: Within) -> Membership {
        within.membership(self.patterns.len())
    }

    /// The bits of the patterns that name the function.
    pub fn patterns_of(&mut self, id: FunctionId, catalog: &mut Catalog) -> u8 {
        *self.by_function.entry(id).or_insert_with(|| {
            let bit = |(index, pattern): (usize, &Pattern)| u8::from(pattern.matches(catalog.function(id))) << index;
            let bits = self.patterns.iter().enumerate().map(bit).sum();
            self.named.extend((bits != 0).then_some(id));
            bits
        })
    }

    /// The same for a function that has been met.
    pub fn known_patterns_of(&self, id: FunctionId) -> u8 {
        self.by_function.get(&id).copied().unwrap_or(0)
    }

    pub fn within(&mut self, node: Node, tree: &Tree, catalog: &mut Catalog) -> Within {
        for new in tree.nodes_from(self.by_node.len()).take_while(|new| new.index() <= node.index()) {
            let edge = tree.edge(new);
            let patterns = edge.function().map_or(0, |function| self.patterns_of(function, catalog));
            let beneath = self.by_node.get(tree.parent(new).index()).copied();
            self.by_node.push(beneath.unwrap_or_default().above(edge, patterns));
        }
        self.by_node[node.index()]
    }

    #[inline]
    pub fn membership_of(&mut self, node: Node, tree: &Tree, catalog: &mut Catalog) -> Membership {
        if self.is_everything() {
            return Membership::Inside;
        }
        let within = self.within(node, tree, catalog);
        self.membership(within)
    }

    /// Nodes are those of another tree from now on.
    pub fn forget_nodes(&mut self) {
        self.by_node.clear();
    }
}
