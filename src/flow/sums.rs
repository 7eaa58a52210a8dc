//! Sums the flow up by function, total time included, with no tree of contexts.
//!
//! When a function is entered, its frame notes how far the function's total time is behind the clock. While the frame
//! is on top, the total is the clock less that lag. In a recursion the outermost frame writes last, so the time
//! counts once, and nothing has to ask whether a function is on the stack already.

mod adder;

use super::functions::{FunctionNumber, MetFunction};
use super::tag::{Tag, Trap};
use super::tail_call::{Landing, TailCall};
use crate::code::FunctionId;
use crate::units::{Ticks, Tsc};

/// The index of the first frame. The one below stands for no function.
const FIRST: usize = 1;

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

/// What each step touches of a function. Two share a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
struct Row {
    instructions: u64,
    ticks: u64,
    total: u64,
    calls: u32,
    /// The ways of entering the function that need more than a plain frame.
    trap: Trap,
}

impl Row {
    /// Its trap catches the first entry, so that the row can be noted as used.
    const UNUSED: Row = Row { instructions: 0, ticks: 0, total: 0, calls: 0, trap: Trap::TRANSFERS };
}

/// The rest of a function's row.
#[derive(Clone, Copy, Debug, Default)]
struct ColdRow {
    /// `None` while the row is unused.
    function: Option<FunctionId>,
    cycles: u64,
}

/// One function on the stack. Unlike the processor's stack, this one grows at a tail call too.
#[derive(Clone, Copy, Debug, Default)]
struct Frame {
    function: FunctionNumber,
    /// The function that it counts for. For a thunk, that is the function which uses it.
    row: FunctionNumber,
    /// Catches the ways out that need more than a plain push or pop: any tail call but the first of a chain, and
    /// the return from a longer chain or from a watched function.
    trap: Trap,
    /// How many tail calls have led here since the last call.
    tails: u32,
    /// `elapsed` less the row's total time.
    lag: u64,
}

impl Frame {
    #[inline]
    fn entered_by(tag: Tag, lag: u64) -> Frame {
        let function = tag.function();
        let trap = Trap::TAILS.or(Trap::COMPUTED_TAILS).catching(tag);
        Frame { function, row: function, trap, tails: tag.is_caught_by(Trap::TAILS).into(), lag }
    }

    fn is_replaceable(&self) -> bool {
        self.trap.includes(Trap::COMPUTED_TAILS)
    }

    /// `None` if it was called.
    fn tail_call(&self) -> Option<TailCall> {
        (self.tails != 0).then_some(if self.is_replaceable() { TailCall::Computed } else { TailCall::Direct })
    }
}

/// The sums of the flow that starts in one function, until that function returns or makes a tail call.
#[derive(Debug)]
pub struct FunctionSums {
    /// By number.
    rows: Vec<Row>,
    cold_rows: Vec<ColdRow>,
    used: Vec<FunctionNumber>,
    /// Those up to `top` are in use. The others let a call be pushed without branching.
    frames: Vec<Frame>,
    top: usize,
    /// The outermost first.
    watched: Vec<Watched>,
    /// All the time that has been charged.
    elapsed: u64,
    /// In order of their ends. The owner empties it.
    pub timed_calls: Vec<TimedCall>,
}

impl Default for FunctionSums {
    fn default() -> FunctionSums {
        FunctionSums {
            // A return enters no function, so it looks at this row.
            rows: vec![Row { trap: Trap::NOTHING, ..Row::UNUSED }],
            cold_rows: vec![ColdRow::default()],
            used: Vec::new(),
            frames: vec![Frame::default(); FIRST + 1],
            top: FIRST,
            watched: Vec::new(),
            elapsed: 0,
            timed_calls: Vec::new(),
        }
    }
}

impl FunctionSums {
    /// Starts in `function`, whose entry and exit are the owner's business.
    pub fn begin(&mut self, function: MetFunction) {
        self.use_row(function);
        let number = function.number;
        self.frames[FIRST] = Frame { function: number, row: number, trap: Trap::TAILS, tails: 0, lag: self.elapsed };
    }

    #[inline]
    pub fn is_in_first_frame(&self) -> bool {
        self.top == FIRST
    }

    /// The running function has taken more.
    #[inline]
    pub fn charge(&mut self, instructions: u64, Ticks(ticks): Ticks, cycles: u64) {
        let index = self.frames[self.top].row.index();
        self.rows[index].instructions += instructions;
        self.rows[index].ticks = self.rows[index].ticks.wrapping_add(ticks);
        self.cold_rows[index].cycles = self.cold_rows[index].cycles.wrapping_add(cycles);
        self.elapsed = self.elapsed.wrapping_add(ticks);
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
            how.land(to.number, chain.map(|frame| (frame.function, frame.is_replaceable())));
        self.pop_from(self.top + 1 - dropped, time);
        let mut entered_by = Some(how);
        if !adds_frame {
            if !how.is_call() {
                return;
            }
            // The function's earlier call ends, and the new one takes over its frame.
            entered_by = self.frames[self.top].tail_call();
            self.pop_from(self.top, time);
        }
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
            take(OpenFunction { id: self.function_in(frame), tail_call: frame.tail_call(), timed_since });
        }
    }

    /// Gives `take` the sum of each function, in the order of their first entries, and forgets all.
    pub fn finish(&mut self, mut take: impl FnMut(Sum)) {
        for index in (FIRST..=self.top).rev() {
            self.update_total(self.frames[index]);
        }
        self.top = FIRST;
        self.watched.clear();
        for number in self.used.drain(..) {
            let Row { instructions, ticks, total, calls, .. } =
                std::mem::replace(&mut self.rows[number.index()], Row::UNUSED);
            let ColdRow { function, cycles } = std::mem::take(&mut self.cold_rows[number.index()]);
            let function = function.expect("the row is in use");
            take(Sum { function, calls, instructions, ticks: Ticks(ticks), cycles, total: Ticks(total) });
        }
    }

    /// Makes room for the numbers below `limit`, and for so many more `calls`.
    #[inline(always)]
    fn reserve(&mut self, limit: usize, calls: usize) {
        if self.rows.len() < limit || self.frames.len() <= self.top + calls {
            self.grow(limit, calls);
        }
    }

    #[cold]
    fn grow(&mut self, limit: usize, calls: usize) {
        if self.rows.len() < limit {
            self.rows.resize(limit, Row::UNUSED);
            self.cold_rows.resize(limit, ColdRow::default());
        }
        if self.frames.len() <= self.top + calls {
            self.frames.resize(self.top + calls + 1, Frame::default());
        }
    }

    #[inline(always)]
    fn use_row(&mut self, function: MetFunction) {
        let index = function.number.index();
        self.reserve(index + 1, 1);
        if self.cold_rows[index].function.is_none() {
            self.cold_rows[index].function = Some(function.id);
            self.used.push(function.number);
            if !function.is_thunk && !function.is_watched {
                self.rows[index].trap = Trap::NOTHING;
            }
        }
    }

    /// Gives `function` a frame. It has been called, unless there is a `tail_call`.
    #[inline(always)]
    fn push(&mut self, function: MetFunction, tail_call: Option<TailCall>, is_counted: bool) {
        self.use_row(function);
        let row = if function.is_thunk { self.frames[self.top].row } else { function.number };
        let Row { calls, total, .. } = &mut self.rows[row.index()];
        *calls = calls.wrapping_add(u32::from(is_counted && !function.is_thunk));
        let tails = tail_call.map_or(0, |_| self.frames[self.top].tails + 1);
        let trap = match tail_call {
            Some(TailCall::Computed) => Trap::RETURNS.or(Trap::TAILS).or(Trap::COMPUTED_TAILS),
            None if !function.is_watched => Trap::NOTHING,
            _ => Trap::RETURNS.or(Trap::TAILS),
        };
        self.top += 1;
        self.frames[self.top] =
            Frame { function: function.number, row, trap, tails, lag: self.elapsed.wrapping_sub(*total) };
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
        self.top - self.frames[self.top].tails as usize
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
        self.cold_rows[frame.function.index()].function.expect("the row of a frame's function is in use")
    }

    #[inline]
    fn update_total(&mut self, frame: Frame) {
        self.rows[frame.row.index()].total = self.elapsed.wrapping_sub(frame.lag);
    }
}
