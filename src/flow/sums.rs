//! Sums the flow up by function, total time included, with no tree of contexts.
//!
//! When a function is entered, its frame notes how far the function's total time is behind the clock. When the frame
//! ends, the total is the clock less that much. In a recursion the outermost frame writes last, so the time counts once,
//! and nothing has to ask whether a function is on the stack already.
//!
//! Generated code pushes and pops plain frames in these very arrays, and leaves all other cases to the methods here.

use super::functions::{FunctionNumber, MetFunction, MetFunctions};
use super::tag::Tag;
use super::tail_call::{Landing, TailCall};
use crate::code::FunctionId;
use crate::units::{Ticks, Tsc};

/// The index of the first frame.
const FIRST: usize = 0;

/// What one function ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sum {
    pub function: FunctionId,
    pub calls: u32,
    pub instructions: u64,
    pub ticks: Ticks,
    pub cycles: u64,
    /// The time for which it was on the stack.
    pub total: Ticks,
}

impl Sum {
    pub fn of_time(function: FunctionId, ticks: Ticks, total: Ticks) -> Sum {
        Sum { function, calls: 0, instructions: 0, ticks, cycles: 0, total }
    }
}

/// A call of a watched function that began and ended in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedCall {
    pub function: FunctionId,
    pub start: Option<Tsc>,
    pub end: Option<Tsc>,
}

/// A function on the stack.
#[derive(Clone, Copy, Debug)]
pub struct OpenFunction {
    pub id: FunctionId,
    /// How it was jumped to; `None` if it was called.
    pub tail_call: Option<TailCall>,
    /// The start of its call, if that is being timed.
    pub timed_since: Option<Option<Tsc>>,
}

/// An open call of a watched function.
#[derive(Clone, Copy, Debug)]
struct Watched {
    /// The index of its frame.
    frame: usize,
    function: FunctionId,
    start: Option<Tsc>,
}

/// The sums of one function. Its size makes the tag of a call the offset of the callee's row.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub(super) struct Row {
    pub instructions: u64,
    pub ticks: u64,
    pub cycles: u64,
    pub total: u64,
    pub calls: u32,
    pub is_used: bool,
    function: FunctionId,
    /// The number of the last pause that `paused` includes.
    last_pause: u32,
    /// The time for which it was on the stack while tracing was off.
    paused: Ticks,
}

const _: () = assert!(size_of::<Row>() == 1 << Tag::FLAG_BITS);

/// One function on the stack. Unlike the processor's stack, this one grows at a tail call too.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Frame {
    /// When it was entered: `elapsed` less the row's total time.
    pub elapsed_less_total: u64,
    /// A call of the function that it counts for. For a hidden one, that is the function which uses it.
    pub row: Tag,
    /// How it was entered. The first frame has the flag of a return, which keeps generated code from ending it.
    pub tag: Tag,
}

/// The sums of the flow that starts in one function, until that function returns or makes a tail call.
#[derive(Debug)]
pub struct FunctionSums {
    /// By number.
    pub(super) rows: Vec<Row>,
    /// A call of each of the first `used_count` functions whose rows are in use. It is as long as `rows`.
    pub(super) used: Vec<Tag>,
    pub(super) used_count: usize,
    /// Those up to `top` are in use.
    pub(super) frames: Vec<Frame>,
    pub(super) top: usize,
    /// The outermost first.
    watched: Vec<Watched>,
    /// All the time that has been charged.
    pub(super) elapsed: u64,
    /// How often tracing has been off since the first frame began.
    pauses: u32,
    /// In order of their ends. The owner empties it.
    pub timed_calls: Vec<TimedCall>,
}

impl Default for FunctionSums {
    fn default() -> FunctionSums {
        FunctionSums {
            rows: vec![Row::default()],
            used: vec![Tag::default()],
            used_count: 0,
            frames: vec![Frame { tag: Tag::RETURN, ..Frame::default() }; 256],
            top: FIRST,
            watched: Vec::new(),
            elapsed: 0,
            pauses: 0,
            timed_calls: Vec::new(),
        }
    }
}

impl FunctionSums {
    /// Starts in `function`, whose entry and exit are the owner's business.
    pub fn begin(&mut self, function: MetFunction) {
        self.use_row(function);
        let tag = Tag(Tag::entering(function.number, None).0 | Tag::RETURNS);
        self.frames[FIRST] = Frame { elapsed_less_total: self.elapsed, row: Tag::entering(function.row, None), tag };
    }

    #[inline]
    pub fn is_in_first_frame(&self) -> bool {
        self.top == FIRST
    }

    /// The running function has taken more.
    #[inline]
    pub fn charge(&mut self, instructions: u64, Ticks(ticks): Ticks, cycles: u64) {
        let row = &mut self.rows[self.frames[self.top].row.function().index()];
        row.instructions += instructions;
        row.ticks = row.ticks.wrapping_add(ticks);
        row.cycles = row.cycles.wrapping_add(cycles);
        self.elapsed = self.elapsed.wrapping_add(ticks);
    }

    /// Tracing has been off for so long. That is rare, so it can afford to visit each frame.
    pub fn charge_pause(&mut self, span: Ticks) {
        self.pauses += 1;
        for frame in &self.frames[FIRST..=self.top] {
            let row = &mut self.rows[frame.row.function().index()];
            if std::mem::replace(&mut row.last_pause, self.pauses) != self.pauses {
                row.paused += span;
            }
        }
    }

    /// Gives `take` the sums of the pauses, if there have been any. The first function has all of their time as its own.
    pub fn for_each_paused(&self, mut take: impl FnMut(Sum)) {
        let used = if self.pauses == 0 { &[] } else { &self.used[..self.used_count] };
        for (index, row) in used.iter().map(|tag| &self.rows[tag.function().index()]).enumerate() {
            if row.paused != Ticks(0) {
                let ticks = if index == 0 { row.paused } else { Ticks(0) };
                take(Sum::of_time(row.function, ticks, row.paused));
            }
        }
    }

    #[inline(always)]
    pub fn call(&mut self, callee: MetFunction, is_counted: bool, time: Option<Tsc>) {
        self.push(callee, None, is_counted);
        self.begin_call(callee, time);
    }

    /// A tail call in any frame but the first.
    #[inline(always)]
    pub fn tail(&mut self, to: MetFunction, how: TailCall, is_in_window: bool, time: Option<Tsc>) {
        let chain = self.frames[self.start_of_chain()..=self.top].iter().rev();
        let Landing { dropped, adds_frame } =
            how.land(to.number, chain.map(|frame| (frame.tag.function(), frame.tag.is_computed())));
        if !adds_frame && !how.is_call() {
            return self.pop_from(self.top + 1 - dropped, time);
        }
        // Where no frame is added, the function's earlier call ends, and the new one replaces its frame.
        let index = self.top + usize::from(adds_frame) - dropped;
        let entered_by = if index > self.top { Some(how) } else { self.frames[index].tag.tail_call() };
        self.pop_from(index, time);
        self.push(to, entered_by, is_in_window && how.is_call());
        if how.is_call() {
            self.begin_call(to, time);
        }
    }

    #[inline(always)]
    pub fn back(&mut self, time: Option<Tsc>) {
        self.pop_from(self.start_of_chain(), time);
    }

    /// Gives `take` the functions above the first, the outermost first.
    pub fn for_each_open(&self, mut take: impl FnMut(OpenFunction)) {
        let mut watched = self.watched.iter().peekable();
        for index in FIRST + 1..=self.top {
            let frame = self.frames[index];
            let timed_since = watched.next_if(|call| call.frame == index).map(|call| call.start);
            take(OpenFunction { id: self.function_in(frame), tail_call: frame.tag.tail_call(), timed_since });
        }
    }

    /// Gives `take` the sum of each function, in the order of their first entries, and forgets all.
    pub fn finish(&mut self, mut take: impl FnMut(Sum)) {
        for index in (FIRST..=self.top).rev() {
            self.update_total(self.frames[index]);
        }
        (self.top, self.pauses) = (FIRST, 0);
        self.watched.clear();
        for tag in &self.used[..std::mem::take(&mut self.used_count)] {
            let Row { instructions, ticks, cycles, total, calls, function, .. } =
                std::mem::take(&mut self.rows[tag.function().index()]);
            take(Sum { function, calls, instructions, ticks: Ticks(ticks), cycles, total: Ticks(total) });
        }
    }

    /// Makes room for the numbers below `limit`.
    #[inline]
    pub(super) fn reserve_rows(&mut self, limit: usize) {
        if self.rows.len() < limit {
            self.rows.resize(limit, Row::default());
            self.used.resize(limit, Tag::default());
        }
    }

    /// Generated code has brought the number of rows in use to `count`.
    #[inline]
    pub(super) fn name_rows(&mut self, count: usize, functions: &MetFunctions) {
        for tag in &self.used[std::mem::replace(&mut self.used_count, count)..count] {
            self.rows[tag.function().index()].function = functions[tag.function()].id;
        }
    }

    #[inline(always)]
    fn use_row(&mut self, function: MetFunction) {
        if function.row != function.number {
            self.use_number(function.row, function.id);
        }
        self.use_number(function.number, function.id);
    }

    #[inline(always)]
    fn use_number(&mut self, number: FunctionNumber, function: FunctionId) {
        self.reserve_rows(number.index() + 1);
        let row = &mut self.rows[number.index()];
        if !std::mem::replace(&mut row.is_used, true) {
            row.function = function;
            self.used[self.used_count] = Tag::entering(number, None);
            self.used_count += 1;
        }
    }

    /// Gives `function` a frame. It has been called, unless there is a `tail_call`.
    #[inline(always)]
    fn push(&mut self, function: MetFunction, tail_call: Option<TailCall>, is_counted: bool) {
        self.use_row(function);
        let row = if function.is_hidden { self.frames[self.top].row } else { Tag::entering(function.row, None) };
        let total = self.rows[row.function().index()].total;
        let calls = &mut self.rows[function.number.index()].calls;
        *calls = calls.wrapping_add(u32::from(is_counted && !function.is_hidden));
        let tag = Tag(Tag::entering(function.number, tail_call).0 | (u32::from(function.is_watched) * Tag::IS_WATCHED));
        self.top += 1;
        if self.top == self.frames.len() {
            self.frames.resize(2 * self.top, Frame::default());
        }
        self.frames[self.top] = Frame { elapsed_less_total: self.elapsed.wrapping_sub(total), row, tag };
    }

    /// `function` is in the top frame.
    #[inline(always)]
    fn begin_call(&mut self, function: MetFunction, start: Option<Tsc>) {
        if function.is_watched {
            self.watched.push(Watched { frame: self.top, function: function.id, start });
        }
    }

    /// The index of the frame that was called last. Those above it are its tail calls.
    #[inline]
    fn start_of_chain(&self) -> usize {
        self.frames[..=self.top].iter().rposition(|frame| !frame.tag.is_tail()).unwrap_or(FIRST)
    }

    /// The functions of the frames from index `first` on have ended.
    #[inline(always)]
    fn pop_from(&mut self, first: usize, end: Option<Tsc>) {
        while self.top >= first {
            self.update_total(self.frames[self.top]);
            self.top -= 1;
        }
        while let Some(call) = self.watched.pop_if(|call| call.frame >= first) {
            self.timed_calls.push(TimedCall { function: call.function, start: call.start, end });
        }
    }

    fn function_in(&self, frame: Frame) -> FunctionId {
        self.rows[frame.tag.function().index()].function
    }

    #[inline]
    fn update_total(&mut self, frame: Frame) {
        self.rows[frame.row.function().index()].total = self.elapsed.wrapping_sub(frame.elapsed_less_total);
    }
}
