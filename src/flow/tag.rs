//! What a stretch of code ends in, packed so that generated code can pass it in one register.

use super::functions::FunctionNumber;
use super::tail_call::TailCall;

/// A function's number above six flags. That of a plain call has no flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Tag(pub(super) u32);

impl Tag {
    pub(super) const FLAG_BITS: u32 = 6;
    pub(super) const FLAGS: u32 = (1 << Tag::FLAG_BITS) - 1;
    /// A jump or a fall into another function.
    pub(super) const IS_TAIL: u32 = 1;
    pub(super) const IS_COMPUTED: u32 = 2;
    /// Only without `IS_COMPUTED`, since it shares its bit with `IS_OUT_OF_THUNK`.
    const IS_INTO_MIDDLE: u32 = 4;
    const IS_OUT_OF_THUNK: u32 = Tag::IS_COMPUTED | 4;
    pub(super) const RETURNS: u32 = 8;
    /// Only in a frame: its call is being timed.
    pub(super) const IS_WATCHED: u32 = 16;
    /// No transfer, but blocks whose lines are followed. The number is that of their path.
    const IS_PATH: u32 = 32;

    pub(super) const RETURN: Tag = Tag(Tag::RETURNS);

    /// A call of `function`, or else a `tail_call`.
    #[inline]
    pub(super) fn entering(function: FunctionNumber, tail_call: Option<TailCall>) -> Tag {
        let flags = match tail_call {
            None => 0,
            Some(TailCall::Direct) => Tag::IS_TAIL,
            Some(TailCall::Computed) => Tag::IS_TAIL | Tag::IS_COMPUTED,
            Some(TailCall::OutOfThunk) => Tag::IS_TAIL | Tag::IS_OUT_OF_THUNK,
            Some(TailCall::IntoMiddle) => Tag::IS_TAIL | Tag::IS_INTO_MIDDLE,
        };
        Tag(function.0 << Tag::FLAG_BITS | flags)
    }

    pub(super) fn of_path(number: u32) -> Tag {
        Tag(number << Tag::FLAG_BITS | Tag::IS_PATH)
    }

    #[inline]
    pub(super) fn path(self) -> Option<u32> {
        (self.0 & Tag::IS_PATH != 0).then_some(self.0 >> Tag::FLAG_BITS)
    }

    /// The function that is entered, if any is.
    #[inline]
    pub fn function(self) -> FunctionNumber {
        FunctionNumber(self.0 >> Tag::FLAG_BITS)
    }

    /// `None` for a call or a return.
    #[inline]
    pub fn tail_call(self) -> Option<TailCall> {
        self.is_tail().then_some(match self.is_computed() {
            true if self.is_out_of_thunk() => TailCall::OutOfThunk,
            true => TailCall::Computed,
            false => TailCall::direct(self.counts_as_call()),
        })
    }

    #[inline]
    pub(super) fn is_call(self) -> bool {
        self.0 & Tag::FLAGS == 0
    }

    #[inline]
    pub fn is_tail(self) -> bool {
        self.0 & Tag::IS_TAIL != 0
    }

    #[inline]
    pub fn is_computed(self) -> bool {
        self.0 & Tag::IS_COMPUTED != 0
    }

    #[inline]
    pub fn is_out_of_thunk(self) -> bool {
        !self.0 & Tag::IS_OUT_OF_THUNK == 0
    }

    #[inline]
    pub fn is_return(self) -> bool {
        self.0 & Tag::RETURNS != 0
    }

    /// One for a call, minus one for a return, and zero for a tail call.
    #[inline]
    pub fn change_of_depth(self) -> i32 {
        i32::from(self.is_call()) - i32::from(self.is_return())
    }

    /// Whether it is a call, or a jump to a function's entry.
    #[inline]
    pub fn counts_as_call(self) -> bool {
        (self.0 & (Tag::RETURNS | Tag::IS_INTO_MIDDLE) == 0) | self.is_computed()
    }
}
