//! Stacks that a thread has left and may come back to, as with `swapcontext` or any other coroutines.
//!
//! The trace does not show the stack pointer. A parked stack is recognised by where one of its calls returns to.

use std::collections::VecDeque;

use super::CallerFrame;
use super::frames::Frames;
use crate::code::Place;
use crate::profile::tree::Node;

const MAX_STACKS: usize = 256;
/// A deeper stack is dropped instead of parked.
const MAX_FRAMES: usize = 1024;

/// One thread's parked stacks, the oldest first.
#[derive(Clone, Debug, Default)]
pub(super) struct ParkedStacks(VecDeque<Frames>);

/// What a search of the parked stacks has found.
pub(super) enum Unparked {
    Nothing,
    /// A stack that is no longer parked, cut so that the matching call is its top frame.
    Stack(Frames),
    /// Several stacks match, with different callers. They all stay parked.
    Ambiguous,
}

impl ParkedStacks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn map_nodes(&mut self, mut map: impl FnMut(Node) -> Node) {
        for frames in &mut self.0 {
            frames.map_nodes(&mut map);
        }
    }

    /// Keeps `frames`, unless they are too many or none of them is known. The oldest stack makes room.
    pub fn park(&mut self, frames: Frames) {
        if frames.len() <= MAX_FRAMES && !frames.iter().all(CallerFrame::is_unknown) {
            if self.0.len() == MAX_STACKS {
                self.0.pop_front();
            }
            self.0.push_back(frames);
        }
    }

    /// Takes the oldest stack that has, among its top `reach` frames, a call that returns to `at`.
    pub fn unpark(&mut self, at: Place, reach: usize) -> Unparked {
        let mut matches = self.0.iter().enumerate().filter_map(|(stack, frames)| {
            let (depth, frame) = frames.iter().enumerate().rev().take(reach).find(|(_, frame)| frame.returns_to(at))?;
            Some(Match { stack, depth, frame })
        });
        let Some(Match { stack, depth, frame }) = matches.next() else { return Unparked::Nothing };
        if matches.any(|other| other.frame.context != frame.context) {
            return Unparked::Ambiguous;
        }
        let mut frames = self.0.remove(stack).expect("the index is that of a match");
        frames.truncate(depth + 1);
        Unparked::Stack(frames)
    }
}

/// A frame, with the index of its stack and its index in that stack.
struct Match<'a> {
    stack: usize,
    depth: usize,
    frame: &'a CallerFrame,
}
