//! What a stretch of code ends in, packed so that the hot loops can act on it without branching.

use super::functions::FunctionNumber;
use super::tail_call::TailCall;

/// A function's number beneath eight flags. The fast path finds one in each step, and hands it on to the sink in a
/// transfer.
///
/// The fast path's unchecked loop relies on a tag changing the depth of the stack by at most one, and on
/// [`Tag::RETURN`] taking no TIP. No method can break that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Tag(u32);

/// The function that runs next. An indirect jump has the one that it is in, and a return has none.
const FUNCTION: u32 = IS_COMPUTED - 1;
/// An indirect jump that is a [`TailCall::Computed`] if it leads to a function's entry.
const IS_COMPUTED: u32 = 1 << 24;
/// A jump or a fall into another function.
const IS_TAIL: u32 = 1 << 25;
/// The sink must hear of it.
const IS_TRANSFER: u32 = 1 << 26;
const TAKES_TIP: u32 = 1 << 27;
/// It leads to its function's entry, so that even a jump counts as a call.
const ENTERS: u32 = 1 << 28;
/// No transfer has this.
const JUMPS_INDIRECTLY: u32 = 1 << 29;
/// A call, or with `RETURNS` a return. As a signed number, these two bits are the change in the stack's depth.
const NESTS: u32 = 1 << 30;
const RETURNS: u32 = 1 << 31;

/// Picks out some kinds of tag, with one test.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Trap(u32);

impl Trap {
    pub const NOTHING: Trap = Trap(0);
    pub const TAILS: Trap = Trap(IS_TAIL);
    /// It catches nothing that `TAILS` does not, so it can mark a replaceable frame at no cost.
    pub const COMPUTED_TAILS: Trap = Trap(IS_COMPUTED);
    pub const RETURNS: Trap = Trap(RETURNS);
    pub const TRANSFERS: Trap = Trap(IS_TRANSFER);

    #[inline]
    pub fn or(self, other: Trap) -> Trap {
        Trap(self.0 | other.0)
    }

    #[inline]
    pub fn includes(self, other: Trap) -> bool {
        self.0 & other.0 != 0
    }

    /// The part of it that catches `tag`.
    #[inline]
    pub fn catching(self, tag: Tag) -> Trap {
        Trap(self.0 & tag.0)
    }
}

/// The part of a [`Tag`] that depends on where a branch leads: the function, and whether at its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Destination(u32);

impl Destination {
    /// Leaves a tag as it is.
    pub const NONE: Destination = Destination(0);

    pub fn new(function: FunctionNumber, is_entry: bool) -> Destination {
        Destination(function.0 & FUNCTION | if is_entry { ENTERS } else { 0 })
    }
}

/// For the sink.
impl Tag {
    /// The function that is entered, if any is.
    #[inline]
    pub fn function(self) -> FunctionNumber {
        FunctionNumber(self.0 & FUNCTION)
    }

    /// Which kind it is, if it is a tail call.
    #[inline]
    pub fn tail_call(self) -> TailCall {
        if self.is_computed() { TailCall::Computed } else { TailCall::direct(self.counts_as_call()) }
    }

    #[inline]
    pub fn is_computed(self) -> bool {
        self.0 & IS_COMPUTED != 0
    }

    #[inline]
    pub(super) fn is_caught_by(self, trap: Trap) -> bool {
        self.0 & trap.0 != 0
    }

    /// 1 for a call, -1 for a return, and otherwise 0.
    #[inline]
    pub fn depth_change(self) -> isize {
        (self.0 as i32 >> 30) as isize
    }

    #[inline]
    pub fn is_return(self) -> bool {
        self.0 & RETURNS != 0
    }

    #[inline]
    pub fn is_call_or_return(self) -> bool {
        self.0 & NESTS != 0
    }

    /// Whether it is a call, or a jump to a function's entry.
    #[inline]
    pub fn counts_as_call(self) -> bool {
        // A return is negative.
        self.0 as i32 >= ENTERS as i32
    }
}

/// For the fast path.
impl Tag {
    /// The flow stays in its function.
    pub(super) const SAME_FUNCTION: Tag = Tag(0);
    pub(super) const RETURN: Tag = Tag(IS_TRANSFER | NESTS | RETURNS);
    pub(super) const INDIRECT_CALL: Tag = Tag(IS_TRANSFER | NESTS | TAKES_TIP);

    pub(super) fn call(to: Destination) -> Tag {
        Tag(IS_TRANSFER | NESTS | to.0)
    }

    #[inline]
    pub(super) fn tail(to: Destination) -> Tag {
        Tag(IS_TRANSFER | IS_TAIL | to.0)
    }

    /// `how` is what it is if it leads to a function's entry.
    pub(super) fn indirect_jump(from: FunctionNumber, how: TailCall) -> Tag {
        Tag(JUMPS_INDIRECTLY | TAKES_TIP | if how == TailCall::Computed { IS_COMPUTED } else { 0 } | from.0 & FUNCTION)
    }

    /// The tail call that an indirect jump `to` a function's entry is.
    #[inline]
    pub(super) fn into_tail(self, to: Destination) -> Tag {
        Tag(Tag::tail(to).0 | self.0 & IS_COMPUTED)
    }

    /// Fills in where an indirect branch's TIP leads. For a jump, the function cancels out if it stays the same.
    #[inline]
    pub(super) fn leading_to(self, to: Destination) -> Tag {
        Tag(self.0 ^ to.0)
    }

    /// After [`Tag::leading_to`]: whether it is an indirect jump to another function, or to the entry of its own.
    #[inline]
    pub(super) fn jumps_out_of_function(self) -> bool {
        self.0 & (JUMPS_INDIRECTLY | ENTERS | FUNCTION) > JUMPS_INDIRECTLY
    }

    #[inline]
    pub(super) fn leads_to_entry(self) -> bool {
        self.0 & ENTERS != 0
    }

    /// Whether it is a return, although the highest of `tnt_bits`, which would be its own, is clear.
    #[inline]
    pub(super) fn is_return_not_taken(self, tnt_bits: u64) -> bool {
        i64::from(self.0 as i32) & !tnt_bits as i64 & i64::MIN != 0
    }

    #[inline]
    pub(super) fn is_transfer(self) -> bool {
        self.0 & IS_TRANSFER != 0
    }

    #[inline]
    pub(super) fn takes_tip(self) -> bool {
        self.0 & TAKES_TIP != 0
    }
}
