//! A thread's caller frames, which can be searched in a time that does not grow with their number.
//!
//! Only `longjmp`, exceptions and coroutines search. So frames are indexed by the first search that finds them open.

use std::collections::hash_map::Entry;
use std::ops::Deref;

use rustc_hash::FxHashMap;

use super::{CallerFrame, FrameKind};
use crate::code::{FunctionId, Place};
use crate::profile::tree::{Node, Tree};

/// What a frame can be searched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wanted {
    /// The function made the call.
    Caller(FunctionId),
    /// The function made the call, or led to the one that did by tail calls.
    Holding(FunctionId),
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

#[derive(Clone, Debug, Default)]
struct Index {
    /// It holds so many of the outermost frames.
    length: usize,
    found: FxHashMap<Wanted, Found>,
    /// In the order of the frames.
    undos: Vec<Undo>,
}

impl Index {
    fn push(&mut self, caller: CallerFrame, tree: &Tree) {
        let by_kind = match caller.kind {
            FrameKind::Call { returns_to } => Some(Wanted::ReturningTo(returns_to)),
            FrameKind::Unknown => Some(Wanted::Unknown),
            FrameKind::System { .. } | FrameKind::Signal { .. } => None,
        };
        let by_caller = tree.function(caller.context).map(Wanted::Caller);
        let by_chain = tree.tail_chain(caller.context).filter_map(|node| tree.function(node)).map(Wanted::Holding);
        let frame = self.length;
        for wanted in by_kind.into_iter().chain(by_caller).chain(by_chain) {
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
        self.length = self.length.min(length);
        while let Some(Undo { wanted, innermost_before, .. }) = self.undos.pop_if(|undo| undo.frame >= length) {
            match (self.found.get_mut(&wanted), innermost_before) {
                (Some(found), Some(innermost)) => found.innermost = innermost,
                _ => drop(self.found.remove(&wanted)),
            }
        }
    }
}

/// The outermost first.
#[derive(Clone, Debug, Default)]
pub(super) struct Frames {
    frames: Vec<CallerFrame>,
    kernel_entry: Option<usize>,
    index: Index,
}

impl Deref for Frames {
    type Target = [CallerFrame];

    fn deref(&self) -> &[CallerFrame] {
        &self.frames
    }
}

impl FromIterator<CallerFrame> for Frames {
    fn from_iter<I: IntoIterator<Item = CallerFrame>>(callers: I) -> Frames {
        let mut frames = Frames::default();
        for frame in callers {
            frames.push(frame);
        }
        frames
    }
}

impl Frames {
    pub fn push(&mut self, frame: CallerFrame) {
        if frame.is_system_from(false) {
            self.kernel_entry.get_or_insert(self.frames.len());
        }
        self.frames.push(frame);
    }

    pub fn truncate(&mut self, length: usize) {
        self.frames.truncate(length);
        self.kernel_entry.take_if(|entry| *entry >= length);
        self.index.truncate(length);
    }

    /// The index of the system call or interrupt by which user code entered the kernel.
    pub fn kernel_entry(&self) -> Option<usize> {
        self.kernel_entry
    }

    /// A copy of the frames up to and including that one.
    pub fn through_kernel_entry(&self) -> Option<Frames> {
        Some(self.frames[..=self.kernel_entry?].iter().copied().collect())
    }

    pub fn find(&mut self, wanted: Wanted, tree: &Tree) -> Option<Found> {
        for &frame in &self.frames[self.index.length..] {
            self.index.push(frame, tree);
        }
        self.index.found.get(&wanted).copied()
    }

    pub fn map_nodes(&mut self, mut map: impl FnMut(Node) -> Node) {
        for frame in &mut self.frames {
            frame.context = map(frame.context);
        }
        // A stack may fold differently in its new place.
        self.index = Index::default();
    }
}
