//! What comes of decoding one piece: its runs, each summed up by calling context or by function, and its losses.

use std::ops::Range;

use crate::code::{FunctionId, Place};
use crate::flow::{KernelEntry, OpenCall, Opening, Pause, PieceNumber, Sum, TailCall, TimedCall, Timeslice};
use crate::gaps::GapList;
use crate::pt::scan::Guest;
use crate::stacks::counts::Counts;
use crate::stacks::detail::Breakdown;
use crate::stacks::edge::Edge;
use crate::stream::Gap;
use crate::units::{Thread, Tsc};

/// One calling context within one run, with its own counts. A run starts in its first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunContext {
    /// An index into [`Runs::contexts`].
    pub parent: u32,
    pub edge: Edge,
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Into the context by its own edge, with a call to time.
    Enter,
    /// The same, with no call to time.
    Jump,
    /// To the context's function. The context may be an earlier one of the chain.
    Tail(TailCall),
    Back,
    /// On after a pause, or to the end of the run.
    Pass,
    Pause(Pause),
    /// The context is a site, which has run.
    CodeSite,
}

impl Move {
    pub fn is_call(self) -> bool {
        matches!(self, Move::Enter | Move::Tail(TailCall::Direct | TailCall::Computed | TailCall::OutOfThunk))
    }
}

/// When the flow came to a context, or paused in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub time: Option<Tsc>,
    pub context: u32,
    pub how: Move,
    /// Those since the moment before, if all calls are being followed.
    pub instructions: u64,
}

/// The flow that began in a context, summed up by function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub context: u32,
    /// A range of [`Runs::sums`]. The first is that of the context's own function.
    pub sums: Range<usize>,
    /// Another such range, for the time in which tracing was off.
    pub paused: Range<usize>,
}

/// Its ranges index the arrays of [`Runs`] that have the same names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// It counts through the runs of its piece.
    pub number: u32,
    pub opening: Opening,
    pub contexts: Range<usize>,
    pub open_calls: Range<usize>,
    /// Empty unless calls are being followed.
    pub moments: Range<usize>,
    pub summaries: Range<usize>,
    pub timed_calls: Range<usize>,
    pub short_calls: Range<usize>,
    /// How many of its instructions ran before the selected time. No context or moment has those.
    pub earlier_instructions: u64,
    /// The context in which it ended.
    pub last: u32,
    /// The time of its last instruction.
    pub end: Option<Tsc>,
    /// Why tracing was off at its end, if it was.
    pub pause: Option<Pause>,
    /// Where the thread should go on, if that is known.
    pub left_at: Option<Place>,
    /// How and when it last left user code.
    pub kernel_entry: Option<(KernelEntry, Option<Tsc>)>,
}

/// How much of a thread's stack a loss makes unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LostFrames {
    All,
    /// The kernel's frames, above the user code that entered it.
    Kernel,
    Guest(Guest),
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly all items are runs")]
pub enum Item {
    Run(Run),
    /// Part of the thread's flow is missing, so that part of its stack is no longer known.
    Lost(Thread, LostFrames),
    /// Only when all calls are being followed, so that the gap is listed among them. Otherwise it is in the gap list.
    Gap(Box<Gap>),
}

/// Everything that came of one piece.
#[derive(Debug, Default, PartialEq)]
pub struct Runs {
    /// Each with the time by which it is ordered among those of other pieces.
    pub items: Vec<(Tsc, Item)>,
    pub contexts: Vec<RunContext>,
    /// The calls that were open at the end of each run.
    pub open_calls: Vec<OpenCall>,
    pub moments: Vec<Moment>,
    pub summaries: Vec<Summary>,
    pub sums: Vec<Sum>,
    /// The watched calls that have no moments, since they began and ended within a summary.
    pub timed_calls: Vec<TimedCall>,
    /// For each cell of a grid, how many calls have no moments since they lie within it.
    pub short_calls: Vec<(Tsc, u64)>,
    /// `None` if it stands for trace that is not decoded.
    pub piece: Option<PieceNumber>,
    /// Whether its piece is only followed for the sake of the stacks after it.
    pub is_run_up: bool,
    pub breakdown: Breakdown,
    /// Whether calls are timed.
    pub follows_calls: bool,
    /// Whether the observer is to be told of slices.
    pub has_slices: bool,
    pub gap_list: GapList,
}

impl Runs {
    /// The flow of `affected` is missing from `start` on.
    pub fn lost(gap: Option<Gap>, start: Tsc, affected: &[Timeslice]) -> Runs {
        let mut runs = Runs::default();
        runs.add_gap(gap, start, affected, LostFrames::All);
        runs
    }

    pub(super) fn add_gap(&mut self, gap: Option<Gap>, start: Tsc, affected: &[Timeslice], part: LostFrames) {
        if let Some(gap) = gap {
            self.gap_list.add(gap);
        }
        self.items.extend(affected.iter().map(|span| (start.max(span.start), Item::Lost(span.thread, part))));
    }

    /// The function in which `run` has ended.
    pub fn last_function(&self, run: &Run) -> Option<FunctionId> {
        self.contexts[run.last as usize].edge.function()
    }

    /// Each function that `run` has come to, with its calls. A function can come more than once.
    pub fn calls(&self, run: &Run) -> impl Iterator<Item = (FunctionId, u64)> {
        let contexts = self.contexts[run.contexts.clone()].iter();
        let in_contexts = contexts.filter_map(|context| Some((context.edge.function()?, context.counts.calls)));
        in_contexts.chain(self.sums_of(run).map(|sum| (sum.function, sum.calls.into())))
    }

    /// Those that `run` has in the selected time.
    pub fn instructions(&self, run: &Run) -> u64 {
        let in_contexts = self.contexts[run.contexts.clone()].iter().map(|context| context.counts.instructions);
        in_contexts.chain(self.sums_of(run).map(|sum| sum.instructions)).sum()
    }

    fn sums_of(&self, run: &Run) -> impl Iterator<Item = &Sum> {
        self.summaries[run.summaries.clone()].iter().flat_map(|summary| &self.sums[summary.sums.clone()])
    }

    /// When item `index` happened; `None` past the last.
    pub fn time(&self, index: usize) -> Option<Tsc> {
        self.items.get(index).map(|&(time, _)| time)
    }

    /// Roughly how much memory this holds, in bytes.
    pub fn footprint(&self) -> usize {
        size_of::<Runs>()
            + size_of_val(&self.items[..])
            + size_of_val(&self.contexts[..])
            + size_of_val(&self.open_calls[..])
            + size_of_val(&self.moments[..])
            + size_of_val(&self.summaries[..])
            + size_of_val(&self.sums[..])
            + size_of_val(&self.timed_calls[..])
            + size_of_val(&self.short_calls[..])
    }
}
