//! Sums up one piece, without knowing the stacks that its runs start on.
//!
//! For a view that needs stacks, each calling context is kept with its counts. Otherwise the counts are summed by
//! function. Contexts are then only for the merger to follow the stack by: those of the run's first frame, and those
//! that are open at its end.

mod context_index;
mod logged;
mod repeats;
mod runs;
mod thinning;

use std::ops::Range;

use context_index::{Context, ContextIndex};
use logged::Thinning;
use repeats::{Repeats, Row};
use runs::Moment;
pub use runs::{Item, LostFrames, Move, Run, RunContext, Runs, Summary};

use super::counts::Counts;
use super::detail::Detail;
use super::edge::Edge;
use crate::code::{CodeSite, FunctionId, Place, Space};
use crate::flow::{
    Arrival, FunctionSums, KernelEntry, Loss, MetFunction, MetFunctions, OpenCall, Opening, Outage, Path, PathSite,
    Pause, Sink, Summing, TailCall, Timeslice, Transfer,
};
use crate::gaps::describe;
use crate::pt::clock::{Conversion, Stamp};
use crate::pt::scan::PsbPeriod;
use crate::stream::Gap;
use crate::units::{Ticks, Tid, Tsc};

/// Each tail call in a run's first frame starts a new summary. After this many, as in a threaded interpreter, contexts
/// are the cheaper way.
const MAX_SUMMARIES: usize = 64;

#[derive(Debug)]
struct OpenRun {
    opening: Opening,
    first_context: usize,
    first_moment: usize,
    first_summary: usize,
    first_timed_call: usize,
}

/// The sink that makes [`Runs`].
#[derive(Debug)]
pub struct Tally {
    runs: Runs,
    conversion: Option<Conversion>,
    /// This and `detail` may change between pieces.
    pub window: Range<Tsc>,
    pub detail: Detail,
    /// By space, whether its calls count among those that are too short to draw.
    pub has_space: [bool; 4],
    /// The selected threads; empty stands for all. A run of another thread only has to leave its stack right, which takes
    /// the least detail.
    pub tids: Vec<Tid>,
    /// The window and the detail, while a run of another thread is open.
    set_aside: Option<(Range<Tsc>, Detail)>,
    thinning: Thinning,
    open_run: Option<OpenRun>,
    closed_runs: u32,
    /// Whether the open run goes into `sums`. `current` then stays in its first frame.
    is_summing: bool,
    sums: FunctionSums,
    /// Why tracing is off, if it is.
    pause: Option<Pause>,
    kernel_entry: Option<(KernelEntry, Option<Tsc>)>,
    current: Context,
    /// Those from 1 to `depth` are in use. The others let a call be pushed without branching.
    callers: Vec<Context>,
    depth: usize,
    index: ContextIndex,
    repeats: Repeats,
    /// The time up to which `current` has been charged.
    clock: Stamp,
    /// Since the latest moment.
    unlogged_instructions: u64,
    /// Those of the open run, before the window.
    earlier_instructions: u64,
    /// Where the current function would make a call now, if it has sites.
    call_site: Option<CodeSite>,
}

/// Charges `counts` with the instructions, and with the time since `clock`, which is never later than `now`.
#[inline]
fn charge(counts: &mut Counts, instructions: u64, clock: Stamp, now: Stamp) {
    counts.instructions += instructions;
    counts.ticks.0 = counts.ticks.0.wrapping_add(Tsc::bits(now.time).wrapping_sub(Tsc::bits(clock.time)));
    counts.cycles = counts.cycles.wrapping_add(now.cycles.wrapping_sub(clock.cycles));
}

impl Tally {
    pub fn new(conversion: Option<Conversion>, window: Range<Tsc>, detail: Detail) -> Tally {
        Tally {
            runs: Runs::default(),
            conversion,
            window,
            detail,
            has_space: [true; 4],
            tids: Vec::new(),
            set_aside: None,
            thinning: Thinning::default(),
            open_run: None,
            closed_runs: 0,
            is_summing: false,
            sums: FunctionSums::default(),
            pause: None,
            kernel_entry: None,
            current: Context::default(),
            callers: vec![Context::default()],
            depth: 0,
            index: ContextIndex::default(),
            repeats: Repeats::default(),
            clock: Stamp::default(),
            unlogged_instructions: 0,
            earlier_instructions: 0,
            call_site: None,
        }
    }

    /// What has been reported since the last call.
    pub fn take(&mut self) -> Runs {
        self.index.clear();
        self.closed_runs = 0;
        self.forget_paths();
        let mut runs = std::mem::take(&mut self.runs);
        // The result gets a copy of the contexts, which has no spare room. The original stays here, warm in the cache.
        let copy = runs.contexts.clone();
        self.runs.contexts = std::mem::replace(&mut runs.contexts, copy);
        self.runs.contexts.clear();
        (runs.breakdown, runs.has_slices) = (self.detail.breakdown, self.detail.has_slices());
        runs.follows_calls = self.detail.follows_calls();
        runs.timed_calls = std::mem::take(&mut self.sums.timed_calls);
        runs
    }

    #[inline]
    fn is_in_window(&self, stamp: Stamp) -> bool {
        self.window.contains(&Tsc::order(stamp.time))
    }

    fn counts(&mut self) -> &mut Counts {
        &mut self.runs.contexts[self.current.context as usize].counts
    }

    /// Goes on to the context of `site`, unless that lies too far into its function.
    #[inline(always)]
    fn enter_site(&mut self, site: CodeSite) -> bool {
        let Some(edge) = Edge::site(site) else { return false };
        self.current = self.index.site(self.current, edge, &mut self.runs.contexts);
        true
    }

    /// A cache miss: looks up the nodes of `sites`, and inserts a row.
    #[inline(never)]
    fn begin_row(&mut self, key: (u32, u32), sites: &[PathSite]) {
        let function = self.current;
        let mut row = Row { key, times: 1, ..Row::NONE };
        for (index, &PathSite { site, .. }) in sites.iter().enumerate() {
            self.enter_site(site);
            row.contexts[index] = std::mem::replace(&mut self.current, function).context;
            row.instructions[index] = site.instructions;
        }
        self.repeats.insert(row, &mut self.runs.contexts);
    }

    /// A call of `function`, or else a `tail_call`.
    fn descend(&mut self, function: FunctionId, tail_call: Option<TailCall>) {
        self.enter_context(function, tail_call);
        self.log(tail_call.map_or(Move::Enter, Move::Tail));
    }

    /// The same without a moment.
    fn enter_context(&mut self, function: FunctionId, tail_call: Option<TailCall>) {
        self.call_site = None;
        self.current = self.index.child(self.current, Edge::of(function, tail_call), &mut self.runs.contexts);
        let is_call = tail_call.is_none_or(TailCall::is_call);
        self.counts().calls += u64::from(is_call && self.is_in_window(self.clock));
    }

    #[inline]
    fn log(&mut self, how: Move) {
        if self.detail.follows_calls() {
            let instructions = std::mem::take(&mut self.unlogged_instructions);
            self.runs.moments.push(Moment { time: self.clock.time, context: self.current.context, how, instructions });
        }
    }

    /// Keeps the sums of the flow that began in `context`.
    fn end_summary(&mut self, context: u32) {
        let first_paused = self.runs.sums.len();
        self.sums.for_each_paused(|sum| self.runs.sums.push(sum));
        let first = self.runs.sums.len();
        self.sums.finish(|sum| self.runs.sums.push(sum));
        self.runs.summaries.push(Summary { context, sums: first..self.runs.sums.len(), paused: first_paused..first });
    }

    /// Makes contexts for the functions that are open in the sums, and goes on in the last.
    fn enter_open_functions(&mut self) {
        let follows_calls = self.detail.follows_calls();
        self.sums.for_each_open(|function| {
            let edge = Edge::of(function.id, function.tail_call);
            self.current = self.index.child(self.current, edge, &mut self.runs.contexts);
            if follows_calls {
                let (how, time) = function.timed_since.map_or((Move::Jump, None), |time| (Move::Enter, time));
                self.runs.moments.push(Moment { time, context: self.current.context, how, instructions: 0 });
            }
        });
    }

    /// Counts calls, returns and tail calls. Stops after the first whose context is not at the front of its bucket.
    #[inline(always)]
    fn count_transfers(
        &mut self,
        transfers: &mut std::slice::Iter<'_, Transfer>,
        period: &PsbPeriod,
        functions: &MetFunctions,
    ) {
        // Local copies stay in registers.
        let contexts = &mut self.runs.contexts[..];
        let callers = &mut self.callers[..];
        let buckets = self.index.buckets();
        let stamps = period.stamps();
        let Tally { mut current, mut depth, mut clock, .. } = *self;
        let mut next_mark = 0;
        let missed = loop {
            let Some(&Transfer { instructions, ordinal, tag }) = transfers.next() else { break None };
            let counts = &mut contexts[current.context as usize].counts;
            counts.instructions += instructions;
            if ordinal >= next_mark {
                let now = stamps.at(ordinal);
                charge(counts, 0, clock, now);
                (clock, next_mark) = (now, stamps.next_mark(ordinal));
            }
            if tag.is_return() {
                (current, depth) = (callers[depth], depth - 1);
                continue;
            }
            // It is always written, and kept only if this is a call.
            callers[depth + 1] = current;
            depth += usize::from(!tag.is_tail());

            let function = functions[tag.function()].id;
            let edge = Edge::of_tag(function, tag);
            let path = edge.hash(current.path);
            let next = buckets.first(path);
            match contexts.get_mut(next as usize) {
                Some(context) if context.parent == current.context && context.edge == edge => {
                    context.counts.calls += u64::from(tag.counts_as_call());
                    current = Context { context: next, path };
                }
                _ => break Some((function, tag)),
            }
        };
        self.current = current;
        self.depth = depth;
        self.clock = clock;
        if let Some((function, tag)) = missed {
            self.enter_context(function, tag.tail_call());
        }
    }

    #[inline(always)]
    fn count_all_transfers(&mut self, transfers: &[Transfer], period: &PsbPeriod, functions: &MetFunctions) {
        self.reserve_callers(transfers.len());
        let mut transfers = transfers.iter();
        while transfers.len() != 0 {
            self.count_transfers(&mut transfers, period, functions);
        }
    }

    /// Gives `callee` a frame among the contexts.
    #[inline]
    fn push_frame(&mut self, callee: MetFunction, is_counted: bool) {
        self.reserve_callers(1);
        self.depth += 1;
        self.callers[self.depth] = self.current;
        if self.detail.is_drawn() {
            self.open_logged_frame();
            self.note_logged_call(callee, is_counted);
        }
        if self.call_site.is_some_and(|site| self.enter_site(site)) {
            self.log(Move::CodeSite);
        }
        self.descend(callee.id, None);
    }

    fn reserve_callers(&mut self, calls: usize) {
        self.callers.resize(self.callers.len().max(self.depth + calls + 2), Context::default());
    }
}

impl Sink for Tally {
    fn open(&mut self, opening: Opening, function: MetFunction) {
        self.open_run = Some(OpenRun {
            opening,
            first_context: self.runs.contexts.len(),
            first_moment: self.runs.moments.len(),
            first_summary: self.runs.summaries.len(),
            first_timed_call: self.sums.timed_calls.len(),
        });
        if !self.tids.is_empty() && !self.tids.contains(&opening.thread.tid.own()) && self.detail.can_be_lowered() {
            let window = std::mem::replace(&mut self.window, Tsc::ALWAYS);
            self.set_aside = Some((window, std::mem::replace(&mut self.detail, Detail::FUNCTIONS)));
        }
        self.begin_thinning();
        self.is_summing = !self.detail.has_stacks();
        if self.is_summing {
            self.sums.begin(function);
        }
        self.current = self.index.begin_run(Edge::call(opening.at.function), &mut self.runs.contexts);
        self.clock = opening.stamp;
        self.call_site = None;
    }

    #[inline]
    fn retire(&mut self, instructions: u64, now: Stamp) {
        if self.is_in_window(now) {
            // Until the first timestamp of a trace there is nothing to measure from.
            let since = self.clock.time.or(now.time).map(|time| time.max(self.window.start));
            let since = Stamp { time: since, ..self.clock };
            if self.is_summing {
                let mut counts = Counts::default();
                charge(&mut counts, instructions, since, now);
                self.sums.charge(instructions, counts.ticks, counts.cycles);
            } else {
                charge(self.counts(), instructions, since, now);
                self.unlogged_instructions += if self.detail.follows_calls() { instructions } else { 0 };
            }
        } else if Tsc::order(now.time) < self.window.start {
            self.earlier_instructions += instructions;
        }
        self.clock = now;
    }

    #[inline(always)]
    fn retire_site(&mut self, site: CodeSite, exit: CodeSite, now: Stamp) {
        let function = self.current;
        let is_in_site = self.enter_site(site);
        self.retire(site.instructions.into(), now);
        if is_in_site {
            self.log(Move::CodeSite);
        }
        self.current = function;
        self.call_site = Some(exit);
    }

    #[inline(always)]
    fn retire_path(&mut self, path: Path<'_>, period: &PsbPeriod) {
        let is_plain = period.stamp(path.ordinal) == self.clock && !self.detail.follows_calls();
        if !is_plain || !self.is_in_window(self.clock) {
            return path.tell(period, self);
        }
        let key = (self.current.context, path.key);
        if !self.repeats.count(key) {
            self.begin_row(key, path.sites);
        }
        self.call_site = path.sites.last().map(|last| CodeSite::call_site(last.exit));
    }

    #[inline(always)]
    fn repeat_path(&mut self, key: u32) -> bool {
        self.is_in_window(self.clock) && self.repeats.count((self.current.context, key))
    }

    fn forget_paths(&mut self) {
        if self.detail.has_lines() {
            self.repeats.drain(&mut self.runs.contexts);
        }
    }

    fn enter_kernel(&mut self, kernel_entry: KernelEntry) {
        self.kernel_entry = Some((kernel_entry, self.clock.time));
    }

    fn pause(&mut self, why: Pause) {
        self.pause = Some(why);
        if !self.is_summing {
            self.log(Move::Pause(why));
        }
    }

    fn resume(&mut self, now: Stamp) {
        match self.clock.time.zip(now.time).map(|(start, end)| Ticks::shared(&(start..end), &self.window)) {
            None | Some(Ticks(0)) => {}
            Some(span) if self.is_summing => self.sums.charge_pause(span),
            Some(span) => self.counts().untraced += span,
        }
        self.clock = now;
        // A PSB resumes a run too, and can come while the kernel handles a fault.
        if self.pause.take().is_some() {
            self.kernel_entry = None;
        }
        if !self.is_summing {
            self.log(Move::Pass);
        }
    }

    #[inline(always)]
    fn transfers(&mut self, transfers: &[Transfer], period: &PsbPeriod, functions: &MetFunctions) {
        if self.detail.is_drawn() {
            return self.thin_transfers(transfers, period, functions);
        }
        if self.is_summing || self.detail.follows_calls() || !self.is_in_window(self.clock) {
            return transfers.iter().for_each(|transfer| transfer.tell(period, functions, self));
        }
        self.count_all_transfers(transfers, period, functions);
    }

    #[inline]
    fn summing(&mut self, period: &PsbPeriod) -> Option<Summing<'_>> {
        let now = period.last_stamp();
        let is_plain = self.is_in_window(self.clock) && self.is_in_window(now);
        let is_measured = self.clock.time.is_some() == now.time.is_some();
        (self.is_summing && is_plain && is_measured).then_some(Summing { sums: &mut self.sums, clock: &mut self.clock })
    }

    #[inline]
    fn call(&mut self, callee: MetFunction) {
        if self.is_summing {
            return self.sums.call(callee, self.is_in_window(self.clock), self.clock.time);
        }
        self.push_frame(callee, true);
    }

    fn reenter(&mut self, function: MetFunction) {
        if self.is_summing {
            return self.sums.call(function, false, self.clock.time);
        }
        self.push_frame(function, false);
        let was_counted = self.is_in_window(self.clock);
        self.counts().calls -= u64::from(was_counted);
    }

    #[inline]
    fn tail(&mut self, to: MetFunction, how: TailCall) {
        if self.is_summing && !self.sums.is_in_first_frame() {
            return self.sums.tail(to, how, self.is_in_window(self.clock), self.clock.time);
        }
        // The first frame may hold tail calls of earlier runs, so only the merger can tell where this one leads.
        if self.is_summing {
            self.end_summary(self.current.context);
            let summaries = self.open_run.as_ref().map_or(0, |run| self.runs.summaries.len() - run.first_summary);
            self.is_summing = summaries < MAX_SUMMARIES;
            if self.is_summing {
                self.sums.begin(to);
            }
        }
        self.note_logged_call(to, how.is_call());
        self.descend(to.id, Some(how));
    }

    #[inline]
    fn back(&mut self) {
        if self.is_summing {
            return self.sums.back(self.clock.time);
        }
        self.current = self.callers[self.depth];
        self.depth -= 1;
        self.call_site = None;
        if !self.leave_out_call() {
            self.log(Move::Back);
        }
    }

    fn close(&mut self, at: Option<Place>, calls: impl Iterator<Item = OpenCall>) {
        let Some(OpenRun { opening, first_context, first_moment, first_summary, first_timed_call }) =
            self.open_run.take()
        else {
            return;
        };
        // The last moment gives the time at which the run ended.
        let pause = self.pause.take();
        if std::mem::take(&mut self.is_summing) {
            let first_frame = self.current.context;
            self.enter_open_functions();
            self.end_summary(first_frame);
            self.log(pause.map_or(Move::Pass, Move::Pause));
        } else if pause.is_none() {
            self.log(Move::Pass);
        }
        if let Some(set_aside) = self.set_aside.take() {
            (self.window, self.detail) = set_aside;
        }
        let first_call = self.runs.open_calls.len();
        self.runs.open_calls.extend(calls);
        self.depth = 0;
        self.closed_runs += 1;
        let run = Run {
            number: self.closed_runs - 1,
            opening,
            contexts: first_context..self.runs.contexts.len(),
            open_calls: first_call..self.runs.open_calls.len(),
            moments: first_moment..self.runs.moments.len(),
            summaries: first_summary..self.runs.summaries.len(),
            timed_calls: first_timed_call..self.sums.timed_calls.len(),
            short_calls: self.thinning.first_count..self.runs.short_calls.len(),
            earlier_instructions: std::mem::take(&mut self.earlier_instructions),
            last: self.current.context,
            end: self.clock.time,
            pause,
            left_at: at,
            kernel_entry: self.kernel_entry.take(),
        };
        // A goroutine must be suspended before another thread resumes it, which may be within the same timing period.
        // So that goes with the run before.
        let earlier = self.runs.items.last().filter(|_| opening.how == Arrival::Yield).map(|&(order, _)| order);
        self.runs.items.push((earlier.unwrap_or(opening.order), Item::Run(run)));
    }

    fn uncounted_loop(&mut self) {
        self.runs.gap_list.add(Gap::uncounted_loop());
    }

    fn lose(&mut self, outage: Outage, affected: &[Timeslice]) {
        let start = Tsc::order(outage.start);
        let part = match outage.guest {
            _ if outage.loss.spans_threads() => LostFrames::All,
            Some(guest) => LostFrames::Guest(guest),
            None if outage.in_kernel => LostFrames::Kernel,
            None => LostFrames::All,
        };
        // The gap list makes one entry of gaps that repeat, so those outside the window cannot be taken out later.
        let is_outside = start >= self.window.end || outage.end.is_some_and(|end| end < self.window.start);
        let mut gap = describe(&outage, affected, self.conversion).filter(|_| !is_outside);
        if self.detail.has_slices()
            && let Some(gap) = gap.take()
        {
            self.runs.items.push((start, Item::Gap(gap.into())));
        }
        // The kernel leaves the stack of user code as it found it.
        let affected = if outage.loss == Loss::NoImage(Space::Kernel) { &[] } else { affected };
        self.runs.add_gap(gap, start, affected, part);
    }
}
