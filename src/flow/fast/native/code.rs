//! Appends templates to executable memory.

use std::io;
use std::mem::offset_of;
use std::num::NonZeroUsize;

use super::layout::{MAX_NUMBER, TargetKey};
use super::memory::TwoViews;
use super::routines::Routine;
use super::templates::{Displacement, MAX_LENGTH, OTHER_CASES, TEMPLATES, Template, Templates};
use crate::flow::blocks::{BlockId, Times};
use crate::flow::functions::MetFunction;
use crate::flow::tag::Tag;
use crate::flow::tail_call::TailCall;

/// Blocks take the memory up to here, and stubs the rest.
const STUBS: usize = 48 << 20;
const MAX_STUBS: usize = 1 << 21;
/// A stub is a call, whose return address says which one it is.
const STUB_LENGTH: usize = 5;
/// Stubs are written so many at a time, since a write near code that has just run clears the processor's pipeline.
const STUB_BATCH: usize = 512;
/// More than the compiler adds before it asks again whether the code is full.
const SPARE_BYTES: usize = 64 << 10;
const SPARE_STUBS: usize = 4 << 10;

/// An offset in the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label(pub(super) u32);

#[derive(Debug)]
pub struct Code {
    memory: TwoViews,
    templates: &'static Templates,
    end: usize,
    stubs: usize,
    /// It is full once `end` has passed this.
    limit: usize,
    /// No function that it enters, and no block that it counts, has so great a number.
    pub(super) function_limit: usize,
    pub(super) block_limit: usize,
    /// Whether new code is to be quickest at summing, or else at logging. All code can do both.
    pub(super) is_for_sums: bool,
}

impl Code {
    /// It will be full after about so many `bytes`, if not before.
    pub fn new(bytes: usize) -> io::Result<Code> {
        if !is_x86_feature_detected!("popcnt") {
            return Err(io::Error::other("this processor has no POPCNT"));
        }
        let mut memory = TwoViews::new(NonZeroUsize::MIN.saturating_add(STUBS + MAX_STUBS * STUB_LENGTH + MAX_LENGTH))?;
        let routines = &TEMPLATES.routine_code.inner.code_buffer;
        memory.bytes_mut()[..routines.len()].copy_from_slice(routines);
        let end = routines.len().next_multiple_of(4096);
        Ok(Code {
            memory,
            templates: &TEMPLATES,
            end,
            stubs: 0,
            limit: end.saturating_add(bytes).min(STUBS - SPARE_BYTES),
            function_limit: 0,
            block_limit: 0,
            is_for_sums: true,
        })
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.end > self.limit || self.stubs + SPARE_STUBS > MAX_STUBS
    }

    #[inline]
    pub fn here(&self) -> Label {
        Label(self.end as u32)
    }

    #[inline]
    pub(super) fn address(&self, label: Label) -> usize {
        self.memory.address() + label.0 as usize
    }

    #[inline]
    pub(super) fn label_at(&self, address: usize) -> Label {
        Label((address - self.memory.address()) as u32)
    }

    pub(super) fn resume_address(&self) -> usize {
        self.address(self.routine(self.templates.routines.resume))
    }

    /// The number of the stub that ends at `label`, if one does. They count from zero.
    #[inline]
    pub(super) fn stub_before(label: Label) -> Option<usize> {
        Some((label.0 as usize).checked_sub(STUBS + STUB_LENGTH)? / STUB_LENGTH)
    }

    pub fn stub_numbered(number: usize) -> Label {
        Label((STUBS + number * STUB_LENGTH) as u32)
    }

    /// A new place at which the machine stops.
    #[inline]
    pub fn stub(&mut self) -> Label {
        if self.stubs.is_multiple_of(STUB_BATCH) {
            let end = std::mem::replace(&mut self.end, Code::stub_numbered(self.stubs).0 as usize);
            (0..STUB_BATCH).for_each(|_| self.call_routine(self.templates.routines.leave));
            self.end = end;
        }
        self.stubs += 1;
        Code::stub_numbered(self.stubs - 1)
    }

    #[inline(always)]
    fn put<T, const N: usize>(&mut self, template: &Template<T>, operand: [u8; N]) {
        const { assert!(N == size_of::<T>()) };
        let room = &mut self.memory.bytes_mut()[self.end..][..MAX_LENGTH];
        // A copy of a fixed size needs no call.
        let length = if template.length <= 16 { 16 } else { MAX_LENGTH };
        room[..length].copy_from_slice(&template.bytes[..length]);
        room[template.length - N..template.length].copy_from_slice(&operand);
        self.end += template.length;
    }

    #[inline(always)]
    fn branch(&mut self, template: &Template<Displacement>, to: Label) {
        self.put(template, to.0.wrapping_sub((self.end + template.length) as u32).to_le_bytes());
    }

    #[inline]
    fn routine(&self, routine: Routine) -> Label {
        Label(self.templates.routine_code.label_ip(&routine).expect("each label has been set") as u32)
    }

    #[inline]
    fn call_routine(&mut self, routine: Routine) {
        self.branch(&self.templates.call, self.routine(routine));
    }

    /// Makes the branch that ends at `end` lead `to` another place.
    pub fn redirect(&mut self, end: Label, to: Label) {
        self.memory.bytes_mut()[end.0 as usize - 4..][..4].copy_from_slice(&to.0.wrapping_sub(end.0).to_le_bytes());
    }

    #[inline]
    pub fn jump(&mut self, to: Label) {
        self.branch(&self.templates.jump, to);
    }

    #[inline]
    pub fn advance(&mut self, tokens: i8, instructions: i8) {
        if tokens != 0 {
            self.put(&self.templates.add_tokens, tokens.to_le_bytes());
        }
        if instructions != 0 {
            self.put(&self.templates.add_instructions, instructions.to_le_bytes());
        }
    }

    /// Goes `elsewhere` unless the token that lies so far `ahead` says that a branch `is_taken`.
    #[inline]
    pub fn expect_tnt(&mut self, ahead: i8, is_taken: bool, elsewhere: Label) {
        self.put(&self.templates.compare_tnt[usize::from(is_taken)], ahead.to_le_bytes());
        self.branch(&self.templates.jump_unless_equal, elsewhere);
    }

    /// Stands where [`Code::expect_tnt`] leads if it fails, and lets only the other TNT bit pass.
    pub fn expect_other_tnt(&mut self, expected_taken: bool, elsewhere: Label) {
        self.branch(&self.templates.jump_unless_tnt[usize::from(expected_taken)], elsewhere);
    }

    /// Goes `elsewhere` unless the token that lies so far `ahead` is that of a TIP, perhaps a deferred one, whose
    /// target is known. Then [`Code::call_target`] or [`Code::jump_to_target`] must follow.
    pub fn expect_tip(&mut self, ahead: i8, key: TargetKey, elsewhere: Label) {
        self.put(&self.templates.load_key, key.0.to_le_bytes());
        self.branch(&self.templates.find_target, elsewhere);
        self.put(&self.templates.address_of_token, ahead.to_le_bytes());
        self.branch(&self.templates.call_unless_tip, self.routine(self.templates.routines.take_deferred_tip));
        self.branch(&self.templates.jump_unless_equal, elsewhere);
    }

    /// Goes `elsewhere` unless the token that lies so far `ahead` is that of a TIP to where the latest call returns.
    pub fn expect_return_by_tip(&mut self, ahead: i8, elsewhere: Label) {
        self.put(&self.templates.address_of_token, ahead.to_le_bytes());
        self.call_routine(self.templates.routines.return_by_tip);
        self.branch(&self.templates.jump_unless_equal, elsewhere);
    }

    /// Goes `elsewhere` if only the walker can return from the latest call.
    pub fn expect_plain_return(&mut self, elsewhere: Label) {
        self.branch(&self.templates.jump_if_walkers_return, elsewhere);
    }

    /// `back` is the block that the call returns to, whose code must come next.
    #[inline]
    pub fn call(&mut self, to: Label, back: BlockId) {
        self.put(&self.templates.push_block, back.0.to_le_bytes());
        self.branch(&self.templates.call, to);
    }

    pub fn call_target(&mut self, back: BlockId) {
        self.put(&self.templates.push_block, back.0.to_le_bytes());
        self.put(&self.templates.call_target, []);
    }

    pub fn jump_to_target(&mut self) {
        self.put(&self.templates.jump_to_target, []);
    }

    pub fn go_back(&mut self) {
        let Templates { plain_return, jump, routines, .. } = self.templates;
        let (template, routine) =
            if self.is_for_sums { (plain_return, routines.go_back) } else { (jump, routines.log_return) };
        self.branch(template, self.routine(routine));
    }

    /// Begins the code that a call of `function` leads to. Returns its start, and where the machine resumes if it stops
    /// in there.
    pub fn callee(&mut self, function: MetFunction) -> (Label, Label) {
        let first = self.here();
        if !self.is_for_sums || function.is_hidden || function.is_special() {
            self.enter(function, None);
            return (first, self.here());
        }
        self.call_routine(self.templates.routines.call);
        let resumes = self.here();
        self.jump(first);
        let start = self.here();
        self.load_tag(function, None);
        assert_eq!(self.end - first.0 as usize, OTHER_CASES);
        self.put(&self.templates.plain_call, []);
        self.redirect(start, self.here());
        (start, resumes)
    }

    /// Gives `function` a frame. It has been called, unless there is a `tail_call`.
    pub fn enter(&mut self, function: MetFunction, tail_call: Option<TailCall>) {
        let routines = &self.templates.routines;
        self.load_tag(function, tail_call);
        self.call_routine(match (tail_call, function.is_hidden) {
            _ if function.is_special() => routines.only_log,
            (None, false) => routines.log_call,
            (None, true) => routines.call_thunk,
            (Some(TailCall::OutOfThunk), true) => routines.only_log,
            (Some(TailCall::OutOfThunk), false) => routines.out_of_thunk,
            (Some(_), true) => routines.tail_call_thunk,
            (Some(TailCall::IntoMiddle), false) => routines.fall_into,
            (Some(_), false) => routines.tail_call,
        });
    }

    fn load_tag(&mut self, function: MetFunction, tail_call: Option<TailCall>) {
        assert!(function.number.0 < MAX_NUMBER);
        self.function_limit = self.function_limit.max(function.number.index() + 1);
        self.put(&self.templates.load_tag, Tag::entering(function.number, tail_call).0.to_le_bytes());
    }

    /// Logs that the path of this number has run.
    pub fn pass_path(&mut self, number: u32) {
        self.put(&self.templates.load_tag, Tag::of_path(number).0.to_le_bytes());
        self.call_routine(self.templates.routines.only_log);
    }

    /// Counts a run of `block`, and whether its conditional branch `is_taken`.
    pub fn count(&mut self, block: BlockId, is_taken: bool) {
        assert!(block.0 < MAX_NUMBER);
        self.block_limit = self.block_limit.max(block.0 as usize + 1);
        for field in [Some(offset_of!(Times, ran)), is_taken.then_some(offset_of!(Times, taken))].into_iter().flatten()
        {
            self.put(&self.templates.count, ((block.0 as usize * size_of::<Times>() + field) as u32).to_le_bytes());
        }
    }
}
