//! Sums the flow up by function, total time included, with no tree of contexts.
//!
//! When a function is entered, its frame notes how far the function's total time is behind the clock. While the frame
//! is on top, the total is the clock less that lag. In a recursion the outermost frame writes last, so the time
//! counts once, and nothing has to ask whether a function is on the stack already.

mod adder;

use super::functions::{FunctionNumber, MetFunction};
use super::tag::{Tag, Trap};
use crate::code::FunctionId;
use crate::units::{Ticks, Tsc};

/// In a chain of this many tail calls, a further one takes the place of the last.
pub const MAX_TAILS: u8 = 8;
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

/// How a function was entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub time: Option<Tsc>,
    /// False for a jump into its middle.
    pub is_at_start: bool,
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
    /// Whether it shares the frame of the one before.
    pub is_tail: bool,
    /// `None` unless it is watched, and was called.
    pub entry: Option<Entry>,
}

/// An open call of a watched function.
#[derive(Clone, Copy, Debug)]
struct Watched {
    /// The index of the frame with which it ends. In too long a chain of tail calls, that may be another function's.
    frame: usize,
    function: FunctionId,
    entry: Entry,
}

impl Watched {
    fn ending_at(self, end: Option<Tsc>) -> TimedCall {
        TimedCall { function: self.function, start: self.entry.time, end }
    }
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
        let is_tail = tag.is_caught_by(Trap::TAILS);
        Frame {
            function,
            row: function,
            trap: if is_tail { Trap::TAILS } else { Trap::NOTHING },
            tails: is_tail.into(),
            lag,
        }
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
    /// Whether a chain of tail calls has been too long to keep whole. The owner clears it.
    pub has_dropped_tails: bool,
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
            has_dropped_tails: false,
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
        self.push(callee, 0, Entry { time, is_at_start: true }, is_counted);
    }

    /// A jump `to` another function, in any frame but the first. Chains of them fold as they do in the tree.
    #[inline(always)]
    pub fn tail(&mut self, to: MetFunction, entry: Entry, is_counted: bool) {
        let first = self.start_of_chain();
        if let Some(earlier) = self.frames[first..=self.top].iter().position(|frame| frame.function == to.number) {
            // A loop of tail calls, or a jump back from a function's cold part.
            self.pop_from(first + earlier + 1, entry.time);
            if !entry.is_at_start {
                return;
            }
            self.pop_from(first + earlier, entry.time);
        } else if self.top - first == usize::from(MAX_TAILS) {
            self.drop_last_tail(to, entry);
        }
        self.push(to, (self.top + 1 - first) as u32, entry, is_counted);
    }

    /// Makes room for `to` in a full chain. The calls that have had the last place go on until the chain returns, or
    /// until their function is entered again.
    #[inline]
    fn drop_last_tail(&mut self, to: MetFunction, entry: Entry) {
        self.has_dropped_tails = true;
        if to.is_watched && entry.is_at_start {
            let first = self.watched.partition_point(|call| call.frame < self.top);
            let earlier = self.watched.extract_if(first.., |call| call.function == to.id);
            self.timed_calls.extend(earlier.map(|call| call.ending_at(entry.time)));
        }
        self.update_total(self.frames[self.top]);
        self.top -= 1;
    }

    #[inline(always)]
    pub fn back(&mut self, time: Option<Tsc>) {
        self.pop_from(self.start_of_chain(), time);
    }

    /// Gives `take` the functions above the first, the outermost first.
    pub fn for_each_open(&self, mut take: impl FnMut(OpenFunction)) {
        let mut watched = self.watched.iter().peekable();
        for index in FIRST + 1..=self.top {
            let (id, is_tail) = (self.function_in(self.frames[index]), self.frames[index].tails != 0);
            let mut latest = None;
            while let Some(call) = watched.next_if(|call| call.frame == index) {
                take(OpenFunction { id: call.function, is_tail, entry: Some(call.entry) });
                latest = Some(call.function);
            }
            if latest != Some(id) {
                take(OpenFunction { id, is_tail, entry: None });
            }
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

    /// Enters `function`, to which so many `tails` have led.
    #[inline(always)]
    fn push(&mut self, function: MetFunction, tails: u32, entry: Entry, is_counted: bool) {
        self.use_row(function);
        let row = if function.is_thunk { self.frames[self.top].row } else { function.number };
        let Row { calls, total, .. } = &mut self.rows[row.index()];
        *calls = calls.wrapping_add(u32::from(is_counted && !function.is_thunk));
        let trap = if tails != 0 || function.is_watched { Trap::RETURNS.or(Trap::TAILS) } else { Trap::NOTHING };
        self.top += 1;
        self.frames[self.top] =
            Frame { function: function.number, row, trap, tails, lag: self.elapsed.wrapping_sub(*total) };
        if function.is_watched && entry.is_at_start {
            self.watched.push(Watched { frame: self.top, function: function.id, entry });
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
            self.timed_calls.push(call.ending_at(end));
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
