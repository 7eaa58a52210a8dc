//! A thread's frames, which can be searched in a time that does not grow with their number.
//!
//! Only `longjmp`, exceptions and coroutines search. So frames are indexed by the first search that finds them open.

use std::collections::hash_map::Entry;
use std::ops::Deref;

use rustc_hash::FxHashMap;

use super::entry::{Link, StackEntry, in_kernel};
use super::table::StackId;
use crate::code::{FunctionId, Place};
use crate::flow::OpenCall;
use crate::stacks::edge::{Edge, Marker};
use crate::stacks::tree::{Node, Tree};

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub entry: StackEntry,
    /// Its context, which may be a folded one.
    pub node: Node,
}

impl Frame {
    pub fn function(&self) -> Option<FunctionId> {
        self.entry.edge.function()
    }

    pub fn is_unknown(&self) -> bool {
        self.entry.edge == Edge::marker(Marker::Uncertain)
    }

    /// Whether it was entered by a system call or an interrupt: from the kernel if `kernel`, or else from user code.
    pub fn is_system_from(&self, kernel: bool) -> bool {
        matches!(self.entry.link, Link::System { returns_to } if in_kernel(returns_to) == kernel)
    }
}

/// What a frame can be searched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wanted {
    Function(FunctionId),
    ReturningTo(Place),
    Unknown,
}

/// The indices of the first and the last frame that a search has found.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub outermost: usize,
    pub innermost: usize,
}

/// How to take one frame out of one search's result.
#[derive(Clone, Copy, Debug)]
struct Undo {
    frame: usize,
    wanted: Wanted,
    innermost_before: Option<usize>,
}

#[derive(Debug, Default)]
struct Index {
    /// It holds so many of the outermost frames.
    length: usize,
    found: FxHashMap<Wanted, Found>,
    /// In the order of the frames.
    undos: Vec<Undo>,
}

impl Index {
    fn push(&mut self, new: Frame) {
        let by_link = match new.entry.link {
            Link::Call { returns_to } => Some(Wanted::ReturningTo(returns_to)),
            _ => None,
        };
        let by_edge = new.function().map(Wanted::Function).or(new.is_unknown().then_some(Wanted::Unknown));
        let frame = self.length;
        for wanted in by_link.into_iter().chain(by_edge) {
            let innermost_before = match self.found.entry(wanted) {
                Entry::Occupied(mut found) => Some(std::mem::replace(&mut found.get_mut().innermost, frame)),
                Entry::Vacant(vacant) => {
                    vacant.insert(Found { outermost: frame, innermost: frame });
                    None
                }
            };
            self.undos.push(Undo { frame, wanted, innermost_before });
        }
        self.length += 1;
    }

    fn truncate(&mut self, length: usize) {
        self.length = length;
        while let Some(Undo { wanted, innermost_before, .. }) = self.undos.pop_if(|undo| undo.frame >= length) {
            match (self.found.get_mut(&wanted), innermost_before) {
                (Some(found), Some(innermost)) => found.innermost = innermost,
                _ => drop(self.found.remove(&wanted)),
            }
        }
    }
}

/// The outermost first. A *chain* is a frame and the tail calls that follow it.
#[derive(Debug, Default)]
pub(super) struct Frames {
    frames: Vec<Frame>,
    kernel_entry: Option<usize>,
    index: Index,
    /// For as many of the outermost frames as is known, the id of the stack up to there.
    pub ids: Vec<StackId>,
}

impl Deref for Frames {
    type Target = [Frame];

    fn deref(&self) -> &[Frame] {
        &self.frames
    }
}

impl FromIterator<Frame> for Frames {
    fn from_iter<I: IntoIterator<Item = Frame>>(all: I) -> Frames {
        let mut frames = Frames::default();
        for frame in all {
            frames.push(frame);
        }
        frames
    }
}

impl Frames {
    #[inline]
    pub fn push(&mut self, frame: Frame) {
        if frame.is_system_from(false) {
            self.kernel_entry.get_or_insert(self.frames.len());
        }
        self.frames.push(frame);
    }

    #[inline]
    pub fn truncate(&mut self, length: usize) {
        self.frames.truncate(length);
        self.kernel_entry.take_if(|entry| *entry >= length);
        self.unindex(length);
    }

    #[inline]
    fn unindex(&mut self, length: usize) {
        self.ids.truncate(length);
        if length < self.index.length {
            self.index.truncate(length);
        }
    }

    /// Gives the innermost chains the return addresses of `calls`, which a run tells only at its end.
    pub fn link_latest(&mut self, calls: &[OpenCall]) {
        let mut index = self.frames.len();
        for &OpenCall { returns_to, is_system } in calls.iter().rev() {
            index = self.chain_start_of(index - 1);
            let frame = &mut self.frames[index];
            frame.entry.link = if is_system { Link::System { returns_to } } else { Link::Call { returns_to } };
            if frame.is_system_from(false) && self.kernel_entry.is_none_or(|entry| index < entry) {
                self.kernel_entry = Some(index);
            }
        }
        self.unindex(index);
    }

    /// The index of the frame by which user code entered the kernel.
    pub fn kernel_entry(&self) -> Option<usize> {
        self.kernel_entry
    }

    /// The index of the first frame of the innermost chain.
    #[inline]
    pub fn chain_start(&self) -> usize {
        self.frames.len().checked_sub(1).map_or(0, |top| self.chain_start_of(top))
    }

    #[inline]
    pub fn chain_start_of(&self, index: usize) -> usize {
        self.frames[..=index].iter().rposition(|frame| frame.entry.link != Link::Tail).unwrap_or(0)
    }

    pub fn find_in_chain(&self, function: FunctionId) -> Option<usize> {
        (self.chain_start()..self.frames.len()).find(|&index| self.frames[index].function() == Some(function))
    }

    /// What a return from the running function undoes.
    pub fn top_link(&self) -> Link {
        self.frames.get(self.chain_start()).map_or(Link::Unseen, |frame| frame.entry.link)
    }

    /// The frame beneath the innermost chain, with its index.
    pub fn caller(&self) -> Option<(usize, Frame)> {
        let index = self.chain_start().checked_sub(1)?;
        Some((index, self.frames[index]))
    }

    pub fn find(&mut self, wanted: Wanted) -> Option<Found> {
        for &frame in &self.frames[self.index.length..] {
            self.index.push(frame);
        }
        self.index.found.get(&wanted).copied()
    }

    pub fn hang_on(&mut self, root: Node, tree: &mut Tree) {
        let mut parent = root;
        for frame in &mut self.frames {
            frame.node = frame.entry.node_under(parent, tree);
            parent = frame.node;
        }
    }
}
