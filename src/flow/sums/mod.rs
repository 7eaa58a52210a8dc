//! Sums the flow up by function, total time included, with no tree of contexts.
//!
//! When a function is entered, its frame notes how far the function's total time is behind the clock. While the frame
//! is on top, the total is the clock less that lag. In a recursion the outermost frame writes last, so the time
//! counts once, and nothing has to ask whether a function is on the stack already.

mod adder;

pub(super) use adder::Adder;

use super::functions::{FunctionNumber, MetFunction};
use super::tag::Trap;
use super::walk::MAX_OPEN_CALLS;
use crate::code::FunctionId;
use crate::units::{Ticks, Tsc};

/// In a chain of this many tail calls, a further one takes the place of the last.
pub const MAX_TAILS: u8 = 8;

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

/// How a watched function was entered.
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
    pub has_start: bool,
    pub start: Option<Tsc>,
    pub end: Option<Tsc>,
}

/// A function on the stack.
#[derive(Clone, Copy, Debug)]
pub struct OpenFunction {
    pub id: FunctionId,
    /// Whether it shares the frame of the one before.
    pub is_tail: bool,
    /// `None` unless it is watched.
    pub entry: Option<Entry>,
}

/// What each step touches of a function. Two share a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
struct Row {
    instructions: u64,
    ticks: u64,
    total: u64,
    calls: u32,
    /// The ways of entering the function that an [`Adder`] must hand back.
    trap: Trap,
}

impl Row {
    const UNUSED: Row = Row { instructions: 0, ticks: 0, total: 0, calls: 0, trap: Trap::TRANSFERS };
}

/// The rest of a function's row.
#[derive(Clone, Copy, Debug, Default)]
struct ColdRow {
    /// `None` while the row is unused.
    function: Option<FunctionId>,
    cycles: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Frame {
    /// The function that runs in it. For a thunk, that is the function which uses it.
    row: FunctionNumber,
    /// Catches the return, if the frame has links.
    trap: Trap,
    /// `elapsed` less the function's total time.
    lag: u64,
}

/// One function of a frame that needs more than a [`Frame`]: it has tail calls, a thunk or a watched function.
#[derive(Clone, Copy, Debug)]
struct Link {
    depth: usize,
    function: FunctionId,
    frame: Frame,
    entry: Option<Entry>,
}

/// The sums of the flow from one function on, for as long as that function's frame keeps it.
#[derive(Debug)]
pub struct FunctionSums {
    /// By number.
    rows: Vec<Row>,
    cold_rows: Vec<ColdRow>,
    used: Vec<FunctionNumber>,
    /// Those up to `depth` are in use.
    frames: Box<[Frame; MAX_OPEN_CALLS + 1]>,
    depth: usize,
    /// In order of depth. A frame's last link is the function that runs in it.
    links: Vec<Link>,
    /// All the time that has been charged.
    elapsed: u64,
    /// In order of their ends. The owner empties it.
    pub timed_calls: Vec<TimedCall>,
}

impl Default for FunctionSums {
    fn default() -> FunctionSums {
        FunctionSums {
            // A step that enters no function counts a call in this row, which nothing reads.
            rows: vec![Row { trap: Trap::NOTHING, ..Row::UNUSED }],
            cold_rows: vec![ColdRow::default()],
            used: Vec::new(),
            frames: vec![Frame::default(); MAX_OPEN_CALLS + 1].try_into().expect("the lengths agree"),
            depth: 0,
            links: Vec::new(),
            elapsed: 0,
            timed_calls: Vec::new(),
        }
    }
}

impl FunctionSums {
    /// Starts in `function`, whose entry and exit are the owner's business.
    pub fn begin(&mut self, function: MetFunction) {
        self.frames[0] = self.frame_of(function);
    }

    /// How many calls are open.
    #[inline]
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The running function has taken more.
    #[inline]
    pub fn charge(&mut self, instructions: u64, Ticks(ticks): Ticks, cycles: u64) {
        let index = self.frames[self.depth].row.index();
        self.rows[index].instructions += instructions;
        self.rows[index].ticks = self.rows[index].ticks.wrapping_add(ticks);
        self.cold_rows[index].cycles = self.cold_rows[index].cycles.wrapping_add(cycles);
        self.elapsed = self.elapsed.wrapping_add(ticks);
    }

    pub fn call(&mut self, callee: MetFunction, is_counted: bool, time: Option<Tsc>) {
        self.depth += 1;
        self.enter(callee, self.frames[self.depth - 1], is_counted);
        if callee.is_thunk || callee.is_watched {
            self.link(callee.id, callee.is_watched.then_some(Entry { time, is_at_start: true }));
        }
    }

    /// A jump `to` another function, in any frame but the first. Chains of them fold as they do in the tree.
    pub fn tail(&mut self, to: MetFunction, entry: Entry, is_counted: bool) {
        if self.frames[self.depth].trap == Trap::NOTHING {
            self.link(self.function_in(self.frames[self.depth]), None);
        }
        let chain = self.links.iter().rev().take_while(|link| link.depth == self.depth);
        let length = chain.clone().count();
        let first = self.links.len() - length;
        if let Some(earlier) = self.links[first..].iter().position(|link| link.function == to.id) {
            // A loop of tail calls, or a jump back from a function's cold part.
            self.unlink_from(first + earlier + 1, entry.time);
            if !entry.is_at_start {
                return;
            }
            self.unlink_from(first + earlier, entry.time);
        } else if length > MAX_TAILS.into() {
            self.unlink_from(self.links.len() - 1, entry.time);
        }
        let beneath = self.frames[self.depth - usize::from(self.links.len() == first)];
        self.enter(to, beneath, is_counted);
        self.link(to.id, to.is_watched.then_some(entry));
    }

    pub fn back(&mut self, time: Option<Tsc>) {
        self.update_total(self.frames[self.depth]);
        self.unlink_from(self.first_link_at_depth(), time);
        self.depth -= 1;
    }

    /// The functions above the first, the outermost first.
    pub fn open_functions(&self) -> impl Iterator<Item = OpenFunction> {
        let mut links = self.links.chunk_by(|a, b| a.depth == b.depth);
        self.frames[1..=self.depth].iter().flat_map(move |&frame| {
            let is_plain = frame.trap == Trap::NOTHING;
            let plain = is_plain.then(|| OpenFunction { id: self.function_in(frame), is_tail: false, entry: None });
            let chain = if is_plain { &[] } else { links.next().expect("a frame with a trap has links") };
            let describe = |(index, link): (usize, &Link)| OpenFunction {
                id: link.function,
                is_tail: index != 0,
                entry: link.entry,
            };
            plain.into_iter().chain(chain.iter().enumerate().map(describe))
        })
    }

    /// Gives `take` the sum of each function, in the order of their first entries, and forgets all.
    pub fn finish(&mut self, mut take: impl FnMut(Sum)) {
        for depth in (0..=self.depth).rev() {
            self.update_total(self.frames[depth]);
            while let Some(link) = self.links.pop_if(|link| link.depth == depth) {
                self.update_total(link.frame);
            }
        }
        self.depth = 0;
        for number in self.used.drain(..) {
            let Row { instructions, ticks, total, calls, .. } =
                std::mem::replace(&mut self.rows[number.index()], Row::UNUSED);
            let ColdRow { function, cycles } = std::mem::take(&mut self.cold_rows[number.index()]);
            let function = function.expect("the row is in use");
            take(Sum { function, calls, instructions, ticks: Ticks(ticks), cycles, total: Ticks(total) });
        }
    }

    /// Makes room for the numbers below `limit`.
    #[inline]
    fn reserve(&mut self, limit: usize) {
        if self.rows.len() < limit {
            self.rows.resize(limit, Row::UNUSED);
            self.cold_rows.resize(limit, ColdRow::default());
        }
    }

    /// A new frame for `function`, whose row is put to use.
    #[inline]
    fn frame_of(&mut self, function: MetFunction) -> Frame {
        let index = function.number.index();
        self.reserve(index + 1);
        if self.cold_rows[index].function.is_none() {
            self.cold_rows[index].function = Some(function.id);
            self.used.push(function.number);
            if !function.is_thunk && !function.is_watched {
                self.rows[index].trap = Trap::TAILS;
            }
        }
        self.frame_in(function.number)
    }

    #[inline]
    fn frame_in(&self, row: FunctionNumber) -> Frame {
        Frame { row, trap: Trap::NOTHING, lag: self.elapsed.wrapping_sub(self.rows[row.index()].total) }
    }

    /// Has `function` run in the top frame. A thunk counts for the function `beneath` it.
    #[inline]
    fn enter(&mut self, function: MetFunction, beneath: Frame, is_counted: bool) {
        self.frames[self.depth] = if function.is_thunk { self.frame_in(beneath.row) } else { self.frame_of(function) };
        if is_counted && !function.is_thunk {
            let calls = &mut self.rows[function.number.index()].calls;
            *calls = calls.wrapping_add(1);
        }
    }

    fn function_in(&self, frame: Frame) -> FunctionId {
        self.cold_rows[frame.row.index()].function.expect("a frame's row is in use")
    }

    /// Adds the top frame, in which `function` runs, to the links.
    #[inline]
    fn link(&mut self, function: FunctionId, entry: Option<Entry>) {
        let frame = &mut self.frames[self.depth];
        frame.trap = Trap::RETURNS;
        self.links.push(Link { depth: self.depth, function, frame: *frame, entry });
    }

    #[inline]
    fn first_link_at_depth(&self) -> usize {
        self.links.iter().rposition(|link| link.depth != self.depth).map_or(0, |index| index + 1)
    }

    /// The functions of the top frame's links from `first` on have ended. The one before them runs, if there is one.
    #[inline]
    fn unlink_from(&mut self, first: usize, end: Option<Tsc>) {
        while self.links.len() > first
            && let Some(Link { function, frame, entry, .. }) = self.links.pop()
        {
            self.update_total(frame);
            if let Some(Entry { time: start, is_at_start: has_start }) = entry {
                self.timed_calls.push(TimedCall { function, has_start, start, end });
            }
        }
        if let Some(link) = self.links.last().filter(|link| link.depth == self.depth) {
            self.frames[self.depth] = link.frame;
        }
    }

    #[inline]
    fn update_total(&mut self, frame: Frame) {
        self.rows[frame.row.index()].total = self.elapsed.wrapping_sub(frame.lag);
    }
}
