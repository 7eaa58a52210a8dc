//! The one rule for what a jump to another function does to the call stack.
//!
//! A *chain* is a called frame and the frames that tail calls have put on top of it. One return ends them all.
//!
//! - A direct jump adds a frame, however long the chain is. If its function is in the chain already, the chain is cut
//!   back to that frame, so a cycle does not grow it.
//! - A computed jump adds a frame that is *replaceable*. The next computed jump replaces it, with all above it. So an op
//!   of a threaded interpreter ends when the next one starts.
//! - A thunk stands for an indirect call if it was called, and for a computed jump if it was jumped to. So the jump out
//!   of a called thunk replaces the thunk's own frame.
//!
//! A frame that replaces another counts as entered in the same way as that one.
//!
//! A direct jump never cuts back past a replaceable frame. A worker can then follow the rule from any computed jump on,
//! without knowing the frames beneath.

use crate::code::{FunctionId, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TailCall {
    /// A direct jump or a fall to the start of a function. It counts as a call.
    Direct,
    /// A jump through a pointer to the start of a function, be it the running one. It counts as a call.
    Computed,
    /// A thunk's jump to the start of a function. It counts as a call.
    OutOfThunk,
    /// Any way into the middle of a function, or into a cold part. It is no call.
    IntoMiddle,
}

/// What a tail call does to its chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Landing {
    /// How many frames end, from the top.
    pub dropped: usize,
    /// False if the function goes on in the frame that is then on top.
    pub adds_frame: bool,
}

impl TailCall {
    /// An indirect jump to the start of a function, from one whose role is `from`. A PLT always leads to the same.
    pub fn indirect_from(from: Role) -> TailCall {
        match from {
            Role::Stub | Role::Binder => TailCall::Direct,
            Role::Thunk => TailCall::OutOfThunk,
            _ => TailCall::Computed,
        }
    }

    pub fn direct(is_to_start: bool) -> TailCall {
        if is_to_start { TailCall::Direct } else { TailCall::IntoMiddle }
    }

    pub fn is_call(self) -> bool {
        self != TailCall::IntoMiddle
    }

    /// `chain` has each frame's function and whether the frame is replaceable, the innermost first.
    #[inline]
    pub fn land<F: PartialEq>(self, to: F, chain: impl Iterator<Item = (F, bool)>) -> Landing {
        let mut length = 0;
        for (above, (function, is_replaceable)) in chain.enumerate() {
            length += 1;
            match self {
                TailCall::Computed | TailCall::OutOfThunk if is_replaceable => {
                    return Landing { dropped: length, adds_frame: true };
                }
                TailCall::Computed | TailCall::OutOfThunk => {}
                _ if function == to => return Landing { dropped: above, adds_frame: false },
                _ if is_replaceable => break,
                _ => {}
            }
        }
        let is_called_thunk = self == TailCall::OutOfThunk && length == 1;
        Landing { dropped: usize::from(is_called_thunk), adds_frame: true }
    }
}

/// Stands for the direct tail calls that have extended a chain whose earlier frames are not known.
///
/// Cutting cycles back leaves the path that goes from each function to the one that it jumped to last. So two histories
/// with the same last jumps end in the same chain, whatever those earlier frames are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LastJumps(Vec<(FunctionId, FunctionId)>);

impl LastJumps {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn after(&self, from: FunctionId, to: FunctionId) -> LastJumps {
        let mut jumps: Vec<_> = self.0.iter().copied().filter(|&(source, _)| source != to).collect();
        jumps.insert(jumps.partition_point(|&(source, _)| source < from), (from, to));
        LastJumps(jumps)
    }
}
