//! What leads from one calling context to the next: a call, a tail call, a site, a marker or a thread.
use std::sync::Arc;

use crate::code::{CodeSite, FunctionId};
use crate::flow::{Tag, TailCall};
use crate::units::Pid;

/// A frame that is not a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// Any number of frames that were not seen.
    Uncertain,
    /// The kernel started a signal handler.
    Signal,
    /// Frames that were left out to bound the tree.
    Folded,
    /// It has the time for which the thread was off the CPUs. It is only ever in the tree, and on no thread's stack.
    OffCpu,
}

impl Marker {
    const ALL: [Marker; 4] = [Marker::Uncertain, Marker::Signal, Marker::Folded, Marker::OffCpu];

    pub fn name(self) -> &'static str {
        match self {
            Marker::Uncertain => "[uncertain]",
            Marker::Signal => "[signal]",
            Marker::Folded => "[folded]",
            Marker::OffCpu => "[off CPU]",
        }
    }
}

/// How a context is reached from its parent, packed for use as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge(u32);

impl Edge {
    /// The edge leads to no function. Its low bits count through the markers, and then through the threads' names.
    const OTHER: u32 = 1 << 29;
    /// With `OTHER`: the low bits are a hypervisor's pid instead.
    const VM: u32 = 1 << 28;
    const TAIL: u32 = 1 << 30;
    /// With `OTHER`: the low bits are a site's offset, above the bits for its instructions.
    const SITE: u32 = 1 << 31;
    /// Without `OTHER`: a computed tail call replaces the frame.
    const REPLACEABLE: u32 = 1 << 31;
    /// Without `OTHER`: the computed tail call comes from a thunk.
    const OUT_OF_THUNK: u32 = 1 << 28;
    const FUNCTION: u32 = Edge::OUT_OF_THUNK - 1;
    const SITE_INSTRUCTION_BITS: u32 = 7;

    #[inline]
    pub fn call(function: FunctionId) -> Edge {
        Edge(function.0)
    }

    /// A call of `function`, or else a `tail_call`.
    #[inline]
    pub fn of(function: FunctionId, tail_call: Option<TailCall>) -> Edge {
        match tail_call {
            None => Edge::call(function),
            Some(TailCall::Computed) => Edge(function.0 | Edge::TAIL | Edge::REPLACEABLE),
            Some(TailCall::OutOfThunk) => Edge(function.0 | Edge::TAIL | Edge::REPLACEABLE | Edge::OUT_OF_THUNK),
            Some(_) => Edge(function.0 | Edge::TAIL),
        }
    }

    /// The same for a transfer of the fast path.
    #[inline]
    pub fn of_tag(function: FunctionId, tag: Tag) -> Edge {
        let flags = (u32::from(tag.is_tail()) * Edge::TAIL)
            | (u32::from(tag.is_computed()) * Edge::REPLACEABLE)
            | (u32::from(tag.is_out_of_thunk()) * Edge::OUT_OF_THUNK);
        Edge(function.0 | flags)
    }

    /// The edge of the frame that a tail call to `function` puts in place of this edge's frame.
    pub fn replaced_by(self, function: FunctionId) -> Edge {
        if self.function().is_some() { Edge(self.0 & !Edge::FUNCTION | function.0) } else { Edge::found(function) }
    }

    /// `function` was found running. It may have been jumped to, so it is not given what follows a computed jump.
    pub fn found(function: FunctionId) -> Edge {
        Edge(function.0 | Edge::REPLACEABLE)
    }

    /// The innermost chain, as [`TailCall::land`] takes it, of a stack whose `edges` start with the innermost.
    pub fn chain(edges: impl Iterator<Item = Edge>) -> impl Iterator<Item = (Option<FunctionId>, bool)> {
        let mut goes_on = true;
        let chain = edges.take_while(move |edge| std::mem::replace(&mut goes_on, edge.is_tail()));
        chain.map(|edge| (edge.function(), edge.is_replaceable()))
    }

    /// Hashes this edge together with `parent`, a hash of the context that it leaves. The high bits are mixed best.
    #[inline]
    pub fn hash(self, parent: u32) -> u32 {
        self.0.wrapping_mul(0x85eb_ca6b).wrapping_add(parent.rotate_left(5).wrapping_mul(0x9e37_79b1))
    }

    /// To the root of the thread whose name has this `index` in its tree.
    pub(super) fn thread(index: usize) -> Edge {
        Edge(Edge::OTHER + (Marker::ALL.len() + index) as u32)
    }

    /// What the edge leads to. `thread_names` are those of its tree.
    pub(super) fn label(self, thread_names: &[Arc<str>]) -> Label {
        let index = (self.0 & !Edge::OTHER) as usize;
        match (self.function(), Marker::ALL.get(index)) {
            (Some(function), _) => Label::Function(function),
            _ if let Some(site) = self.as_site() => Label::CodeSite(site),
            (None, Some(&marker)) => Label::Marker(marker),
            (None, None) if self.0 & Edge::VM != 0 => Label::Vm(Pid(self.0 % Edge::VM)),
            (None, None) => Label::Thread(Arc::clone(&thread_names[index - Marker::ALL.len()])),
        }
    }

    pub fn vm(hypervisor: Pid) -> Edge {
        Edge(Edge::OTHER | Edge::VM | (hypervisor.0 % Edge::VM))
    }

    /// `None` if the offset is too large.
    #[inline]
    pub fn site(CodeSite { offset, instructions }: CodeSite) -> Option<Edge> {
        let bits = offset << Edge::SITE_INSTRUCTION_BITS | u32::from(instructions);
        (offset < Edge::OTHER >> Edge::SITE_INSTRUCTION_BITS).then_some(Edge(Edge::SITE | Edge::OTHER | bits))
    }

    #[inline]
    pub fn as_site(self) -> Option<CodeSite> {
        let bits = self.0 % Edge::OTHER;
        let instructions = (bits % (1 << Edge::SITE_INSTRUCTION_BITS)) as u8;
        (!self.0 & (Edge::SITE | Edge::OTHER) == 0)
            .then_some(CodeSite { offset: bits >> Edge::SITE_INSTRUCTION_BITS, instructions })
    }

    pub const fn marker(marker: Marker) -> Edge {
        Edge(Edge::OTHER | marker as u32)
    }

    #[inline]
    pub fn function(self) -> Option<FunctionId> {
        (self.0 & Edge::OTHER == 0).then_some(FunctionId(self.0 & Edge::FUNCTION))
    }

    /// The call of the same function.
    pub fn untailed(self) -> Edge {
        self.function().map_or(self, Edge::call)
    }

    pub fn as_marker(self) -> Option<Marker> {
        Marker::ALL.into_iter().find(|&marker| self == Edge::marker(marker))
    }

    pub fn is_tail(self) -> bool {
        self.0 & Edge::TAIL != 0
    }

    pub fn with_tail(self, is_tail: bool) -> Edge {
        Edge(if is_tail { self.0 | Edge::TAIL } else { self.0 & !Edge::TAIL })
    }

    pub fn is_replaceable(self) -> bool {
        self.0 & (Edge::REPLACEABLE | Edge::OTHER) == Edge::REPLACEABLE
    }

    /// The kind of tail call that adds a frame like this. `None` for any other edge.
    pub fn tail_call(self) -> Option<TailCall> {
        self.is_tail().then_some(match self.is_replaceable() {
            true if self.0 & Edge::OUT_OF_THUNK != 0 => TailCall::OutOfThunk,
            true => TailCall::Computed,
            false => TailCall::Direct,
        })
    }
}

/// What a node stands for.
pub enum Label {
    Function(FunctionId),
    Marker(Marker),
    Thread(Arc<str>),
    /// The node's descendants ran in this process's guest.
    Vm(Pid),
    /// A part of its parent's function.
    CodeSite(CodeSite),
}
