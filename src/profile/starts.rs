//! The stack on which each run of a stream starts, with all the callers that the whole stream shows.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::absences::Absence;
use super::result::Profile;
use crate::code::{Catalog, FunctionId, Object};
use crate::flow::PieceNumber;
use crate::stacks::{
    Arrived, Between, Completion, Finding, Item, Layer, Packed, Run, Runs, StackId, StackTable, StreamEvent, StretchId,
    TaskId, Threads,
};
use crate::units::{InstructionNumber, Thread, Ticks, Tsc};

#[derive(Clone, Copy, Debug, Default)]
pub struct RunStart {
    pub stack: StackId,
    /// That of the vCPU's thread, beneath a guest's. Otherwise it is empty.
    pub host: StackId,
    pub is_call: bool,
    /// Whether some of its callers come from a join.
    pub is_joined: bool,
}

/// Runs of one task that follow one another, both in their piece and in the task's own flow.
#[derive(Clone, Debug)]
pub struct Turn {
    pub task: TaskId,
    pub thread: Thread,
    pub time: Option<Tsc>,
    /// The time of its last instruction.
    pub end: Option<Tsc>,
    /// What lies between it and its task's turn before.
    pub after: Between,
    pub instructions: Range<InstructionNumber>,
    /// The number of its first run.
    pub run: u32,
    /// Whether the task's turn before it is in another piece.
    pub is_checkpoint: bool,
}

/// What is kept of one piece.
#[derive(Debug, Default)]
pub struct PieceStarts {
    pub runs: Vec<RunStart>,
    pub turns: Vec<Turn>,
    /// The gaps and the warnings that decoding it gives.
    pub events: Vec<StreamEvent>,
    /// A bit for each function that runs in it, and another for each that is called. Several share each bit.
    functions: Vec<u64>,
}

impl PieceStarts {
    /// The turn whose first run has this number.
    pub fn turn_from(&self, run: u32) -> Option<&Turn> {
        self.turns.binary_search_by_key(&run, |turn| turn.run).ok().map(|index| &self.turns[index])
    }

    /// Its word in `functions`, and its mask there.
    fn bit_of(&self, function: FunctionId, is_called: bool) -> (usize, u64) {
        let key = function.0 << 1 | u32::from(is_called);
        let bit = (key.wrapping_mul(0x9e37_79b1) as usize * 64 * self.functions.len()) >> 32;
        (bit / 64, 1 << (bit % 64))
    }

    fn note(&mut self, function: FunctionId, is_called: bool) {
        let (word, mask) = self.bit_of(function, is_called);
        self.functions[word] |= mask;
    }

    fn may_have(&self, function: FunctionId, is_called: bool) -> bool {
        let (word, mask) = self.bit_of(function, is_called);
        self.functions.get(word).is_some_and(|word| word & mask != 0)
    }

    pub fn may_run(&self, function: FunctionId) -> bool {
        self.may_have(function, false)
    }

    pub fn may_call(&self, function: FunctionId) -> bool {
        self.may_have(function, true)
    }
}

#[derive(Debug, Default)]
pub struct Starts {
    pub table: StackTable,
    pieces: Vec<PieceStarts>,
    /// Each function that has run or been on a stack.
    pub functions: Vec<FunctionId>,
    pub lower_bounds: FxHashSet<FunctionId>,
    /// Each with its thread's name, and the index of its stack.
    absences: Packed<(Absence, Arc<str>, usize)>,
    stacks_of_absences: Vec<StackId>,
    pub(super) elapsed_lower_bounds: FxHashSet<FunctionId>,
    pub objects: Vec<Arc<Object>>,
    pub has_crash: bool,
    /// From the first instruction that has a time to the last.
    pub time: Option<RangeInclusive<Tsc>>,
}

impl Starts {
    pub fn pieces(&self) -> &[PieceStarts] {
        &self.pieces
    }

    /// `None` only if the file has changed between two passes.
    pub fn of_run(&self, piece: PieceNumber, run: u32) -> Option<RunStart> {
        self.pieces.get(piece.0)?.runs.get(run as usize).copied()
    }

    /// Those that overlap `time`, each with its thread's name and stack.
    pub(super) fn absences(&self, time: Range<Tsc>) -> impl Iterator<Item = (Absence, Arc<str>, StackId)> {
        self.absences.during(time).map(|(absence, name, index)| (absence, name, self.stacks_of_absences[index]))
    }

    /// For how much of `time` the records have `task` off the CPUs.
    pub fn time_off_cpu(&self, task: TaskId, time: &Range<Tsc>) -> Ticks {
        let own = self.absences(time.clone()).filter(|(absence, ..)| absence.task == task);
        own.fold(Ticks(0), |sum, (absence, ..)| absence.waits_in(time).fold(sum, |sum, (part, _)| sum + part))
    }

    pub fn catalog(&self) -> Catalog {
        let mut catalog = Catalog::default();
        self.objects.iter().for_each(|object| catalog.add(Arc::clone(object)));
        catalog
    }
}

/// Makes [`Starts`] in the course of one pass.
#[derive(Debug, Default)]
pub struct StartsRecorder {
    starts: Starts,
    completion: Completion,
    /// The runs whose stacks start unknown: by their piece and their numbers, with the stack's layer and stretch.
    incomplete: Vec<(PieceNumber, Range<u32>, Layer, StretchId)>,
    /// The same for absences, each by its index.
    incomplete_absences: Vec<(usize, StretchId)>,
    /// The piece of each task's latest run, and the instruction that comes after that.
    latest: FxHashMap<TaskId, (PieceNumber, InstructionNumber)>,
    functions: FxHashSet<FunctionId>,
}

impl StartsRecorder {
    fn piece(&mut self, PieceNumber(number): PieceNumber) -> &mut PieceStarts {
        let pieces = &mut self.starts.pieces;
        pieces.resize_with(pieces.len().max(number + 1), PieceStarts::default);
        &mut pieces[number]
    }

    pub fn add_piece(&mut self, number: PieceNumber, runs: &Runs) {
        let in_contexts =
            runs.contexts.iter().filter_map(|context| Some((context.edge.function()?, context.counts.calls)));
        let mut functions = FxHashMap::<FunctionId, bool>::default();
        for (function, calls) in in_contexts.chain(runs.sums.iter().map(|sum| (sum.function, sum.calls.into()))) {
            *functions.entry(function).or_default() |= calls != 0;
        }
        let piece = self.piece(number);
        piece.runs.reserve_exact(runs.items.iter().filter(|(_, item)| matches!(item, Item::Run(_))).count());
        piece.functions = vec![0; functions.len().div_ceil(2)];
        for (&function, &is_called) in &functions {
            piece.note(function, false);
            piece.note(function, is_called);
        }
        piece.events = runs.gap_list.entries().iter().cloned().map(StreamEvent::Gap).collect();
        self.functions.extend(functions.into_keys());
    }

    /// `run` has `arrived`. Returns the number of its first instruction.
    pub fn add_run(&mut self, runs: &Runs, run: &Run, arrived: Arrived, threads: &mut Threads) -> InstructionNumber {
        let piece = runs.piece.unwrap_or_default();
        if let Some((start, end)) = run.opening.stamp.time.or(run.end).zip(run.end) {
            let (first, last) = self.starts.time.take().map_or((start, end), RangeInclusive::into_inner);
            self.starts.time = Some(first.min(start)..=last.max(end));
        }
        let mut keep = |task: TaskId, layer: Layer| {
            let stack = threads.stack(task, layer)?;
            match (stack.stretch(), self.incomplete.last_mut()) {
                (None, _) => {}
                (Some(stretch), Some(last))
                    if (last.0, last.1.end, last.2, last.3) == (piece, run.number, layer, stretch) =>
                {
                    last.1.end += 1;
                }
                (Some(stretch), _) => self.incomplete.push((piece, run.number..run.number + 1, layer, stretch)),
            }
            Some(stack.keep(&mut self.starts.table))
        };
        let stack = keep(arrived.task, Layer::Running).unwrap_or_default();
        let host = arrived.host.and_then(|host| keep(host, Layer::Host)).unwrap_or_default();
        self.piece(piece).runs.push(RunStart { stack, host, is_call: arrived.is_call, is_joined: false });
        self.piece(piece).note(run.opening.at.function, arrived.is_call);

        let Arrived { task, thread, .. } = arrived;
        let latest = self.latest.entry(task).or_insert((PieceNumber(usize::MAX), InstructionNumber(0)));
        let (is_checkpoint, first) = (latest.0 != piece, latest.1);
        let end = first.plus(runs.instructions(run));
        *latest = (piece, end);
        let after = threads.take_between(task);
        let (turns, time) = (&mut self.piece(piece).turns, run.opening.stamp.time);
        match turns.last_mut().filter(|turn| turn.task == task && !is_checkpoint && after == Between::Nothing) {
            Some(turn) => (turn.instructions.end, turn.end) = (end, turn.end.max(run.end)),
            None => turns.push(Turn {
                task,
                thread,
                time,
                end: run.end,
                after,
                instructions: first..end,
                run: run.number,
                is_checkpoint,
            }),
        }
        first
    }

    pub(super) fn add_absence(&mut self, absence: Absence, threads: &mut Threads) {
        let Some(name) = threads.get(absence.task).map(|task| Arc::clone(&task.name)) else { return };
        let Some(stack) = threads.stack(absence.task, Layer::Host) else { return };
        let Starts { absences, stacks_of_absences: stacks, table, .. } = &mut self.starts;
        self.incomplete_absences.extend(stack.stretch().map(|stretch| (stacks.len(), stretch)));
        absences.push(absence.time.clone(), (absence, name, stacks.len()));
        stacks.push(stack.keep(table));
    }

    pub fn add_finding(&mut self, finding: &Finding) {
        self.completion.add(finding);
    }

    /// `profile` is that of the pass.
    pub fn finish(self, profile: &Profile) -> Starts {
        let StartsRecorder { mut starts, mut completion, incomplete, incomplete_absences, functions, .. } = self;
        let each_run = incomplete
            .into_iter()
            .flat_map(|(piece, runs, layer, stretch)| runs.map(move |run| (piece, run, layer, stretch)));
        for (piece, run, layer, stretch) in each_run {
            let start = &mut starts.pieces[piece.0].runs[run as usize];
            let stack = if layer == Layer::Host { &mut start.host } else { &mut start.stack };
            let (completed, is_joined) = completion.complete(*stack, stretch, &mut starts.table);
            *stack = completed;
            start.is_joined |= is_joined;
        }
        for (index, stretch) in incomplete_absences {
            let stack = &mut starts.stacks_of_absences[index];
            *stack = completion.complete(*stack, stretch, &mut starts.table).0;
        }
        starts.table.finish();
        starts.pieces.iter_mut().for_each(|piece| piece.turns.shrink_to_fit());
        Starts {
            elapsed_lower_bounds: profile.elapsed.iter().flat_map(|elapsed| elapsed.lower_bounds.clone()).collect(),
            functions: functions.into_iter().collect(),
            lower_bounds: profile.lower_bounds.clone(),
            objects: profile.catalog.objects(),
            has_crash: profile.crash.is_some(),
            ..starts
        }
    }
}
