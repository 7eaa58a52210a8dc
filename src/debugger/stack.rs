//! A thread's frames as the machine had them: one for each call and each signal, and none for a tail call.

use anyhow::Result;

use super::flow::Frame;
use super::replay::{Position, Replay};
use crate::stacks::{Link, Marker, StackId};
use crate::units::Address;

/// Where a frame goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resumption {
    /// At the instruction that runs next, as in the innermost frame or one that a signal has interrupted.
    At(Address),
    /// After a call. That may be past the end of the function.
    AfterCall(Address),
}

impl Resumption {
    pub fn address(self) -> Address {
        let (Resumption::At(address) | Resumption::AfterCall(address)) = self;
        address
    }
}

impl Replay<'_> {
    /// The innermost first. They end where callers are not known.
    pub fn frames(&mut self, position: Position) -> Result<Vec<Resumption>> {
        let turn = self.turn(position.thread, position.turn)?;
        let mut frames = vec![Resumption::At(turn.addresses(position.block)[position.instruction])];
        let mut frame = turn.blocks()[position.block].frame;
        loop {
            match turn.flow.frames[frame as usize] {
                Frame::Call { caller, returns_to } => {
                    frames.push(Resumption::AfterCall(returns_to));
                    frame = caller;
                }
                Frame::Start(stack) => {
                    self.add_callers(stack, &mut frames);
                    return Ok(frames);
                }
            }
        }
    }

    /// Adds those of the innermost function of `stack`, as far as they are known.
    pub fn add_callers(&mut self, stack: StackId, frames: &mut Vec<Resumption>) -> Option<()> {
        let mut entries = self.process.index.starts.table.unwind(stack).map(|(_, top)| top.entry).peekable();
        while let Some(entry) = entries.next() {
            let beneath = entries.peek().and_then(|beneath| beneath.edge.as_marker());
            match entry.link {
                Link::Call { returns_to } => frames.push(Resumption::AfterCall(self.memory.address_of(returns_to)?)),
                Link::Signal { interrupted, returning } => {
                    // Once the handler has returned, the function above is that very code.
                    if !returning {
                        frames.push(Resumption::At(self.memory.sigreturn()?));
                    }
                    frames.push(Resumption::At(self.memory.address_of(interrupted?)?));
                }
                // What was jumped from is unknown, but has left no frame.
                Link::Tail if beneath == Some(Marker::Uncertain) => drop(entries.next()),
                Link::Tail => {}
                Link::Unseen if beneath == Some(Marker::Signal) => {}
                Link::Unseen | Link::Suspended | Link::System { .. } => return None,
            }
        }
        Some(())
    }
}
