//! What the library gives beyond a report: stacks, single calls and the counts of instructions.

use std::convert::Infallible;
use std::num::NonZeroUsize;

use super::Recording;
use crate::analysis::{for_each_instruction, for_each_stack};
use crate::code::Pattern;
use crate::pipeline::Grain;
use crate::profile::{Matcher, Report, ShortNames};
use crate::pt::clock::Conversion;
use crate::stacks;
use crate::stacks::{Detail, Edge, Observer, Outcome, ThreadInfo};
use crate::units::{Nanos, ObjectAddress, Thread, Tsc};

/// A distinct call stack, and what ran in its innermost function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stack {
    /// The thread's name and then the functions, the outermost first, as `export --format folded` has them.
    /// `[uncertain]` stands for frames that were not seen.
    pub frames: Vec<String>,
    /// Those of the innermost function itself.
    pub instructions: u64,
    /// How often that function was entered with this stack.
    pub calls: u64,
    /// The traced time in that function itself; `None` if the trace has no usable clock.
    pub self_ns: Option<Nanos>,
}

/// One call of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// As a report names it.
    pub function: String,
    /// The thread in which it was last seen.
    pub thread: Thread,
    /// On perf's clock, if the trace has a time for it.
    pub start_ns: Option<Nanos>,
    /// `None` unless it was seen from entry to exit. It is no finer than [`Report::resolution_ns`].
    pub duration_ns: Option<Nanos>,
    /// The part of the duration for which its thread was off the CPU.
    pub off_cpu_ns: Option<Nanos>,
}

/// An instruction that ran.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instruction {
    /// As a report names it.
    pub function: String,
    /// The path of the file that holds it.
    pub object: String,
    /// As that file's symbols give addresses.
    pub address: ObjectAddress,
    /// How often it ran.
    pub count: u64,
    /// For a conditional branch, how often it was taken.
    pub taken: Option<u64>,
}

/// A place in a thread's flow from which a query can start to decode.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The thread that runs on from there.
    pub thread: Thread,
    /// On perf's clock, if the trace has a time for it.
    pub time_ns: Option<Nanos>,
    /// How many of the thread's instructions the trace has before it.
    pub instruction: u64,
    /// The thread's stack, the outermost function first. `[uncertain]` stands for frames that are not known.
    pub frames: Vec<String>,
}

struct Calls<F> {
    matcher: Matcher,
    clock: Option<Conversion>,
    visit: F,
}

impl<F: FnMut(Call)> Observer for Calls<F> {
    fn call(&mut self, call: &stacks::Call, info: &mut ThreadInfo<'_>) {
        if self.matcher.matches(call.function, info.catalog) {
            let timed = self.clock.zip(call.age()).filter(|_| call.outcome == Outcome::Ended);
            (self.visit)(Call {
                function: info.catalog.function(call.function).name.text.to_string(),
                thread: info.thread.own(),
                start_ns: self.clock.and_then(|clock| clock.nanos(call.start)),
                duration_ns: timed.map(|(clock, age)| clock.span(age)),
                off_cpu_ns: timed.zip(call.off_cpu).map(|((clock, _), off_cpu)| clock.span(off_cpu)),
            });
        }
    }
}

/// Each of these decodes it on `jobs` threads, and returns the report, whose gaps say what is missing.
impl Recording {
    /// Calls `visit` with each stack in which an instruction ran.
    pub fn stacks(&self, jobs: NonZeroUsize, mut visit: impl FnMut(Stack)) -> Report {
        let clock = self.setup.clock();
        let mut profile = self.decode(jobs, Detail::STACKS, &mut ());
        let Ok(()) = for_each_stack(&mut profile, &ShortNames::default(), |frames, counts| {
            if counts.instructions == 0 {
                return Ok(());
            }
            visit(Stack {
                frames: frames.iter().map(|frame| frame.name.to_string()).collect(),
                instructions: counts.instructions,
                calls: counts.calls,
                self_ns: clock.map(|clock| clock.span(counts.ticks)),
            });
            Ok::<(), Infallible>(())
        });
        profile.report()
    }

    /// Calls `visit` once with each call of `function`, as it ends. That is a name, a symbol or a glob, as the
    /// program's flags take it.
    pub fn calls(&self, jobs: NonZeroUsize, function: &str, visit: impl FnMut(Call)) -> Report {
        let pattern = Pattern::from(function);
        let detail = Detail::calls_of(&pattern);
        let mut calls = Calls { matcher: Matcher::new(pattern), clock: self.setup.clock(), visit };
        self.decode(jobs, detail, &mut calls).report()
    }

    /// Calls `visit` with each instruction that ran. Each form of one that the kernel has patched comes by itself.
    pub fn instructions(&self, jobs: NonZeroUsize, mut visit: impl FnMut(Instruction)) -> Report {
        let mut profile = self.decode(jobs, Detail::FUNCTIONS.with_instructions(), &mut ());
        for_each_instruction(&mut profile, |function, address, count, taken| {
            visit(Instruction {
                function: function.name.text.to_string(),
                object: function.object.clone(),
                address,
                count,
                taken,
            });
        });
        profile.report()
    }
}

impl Recording {
    /// Those of the chosen threads in the chosen time: one for each piece of trace in which a thread runs.
    /// Each thread's are in the order of its flow. This makes the index, on `jobs` threads, if there is none yet.
    pub fn checkpoints(&self, jobs: NonZeroUsize) -> Vec<Checkpoint> {
        let starts = &self.index(jobs, Grain::COARSE).starts;
        let (mut catalog, window) = (starts.catalog(), self.selection.window(&self.setup));
        let mut checkpoints = Vec::new();
        for (piece, start) in
            starts.pieces().iter().flat_map(|piece| piece.turns.iter().map(move |start| (piece, start)))
        {
            let is_selected = self.selection.has_thread(start.thread) && window.contains(&Tsc::order(start.time));
            if !start.is_checkpoint || !is_selected {
                continue;
            }
            let name = |edge: Edge| match edge.function() {
                Some(function) => Some(catalog.function(function).name.text.to_string()),
                None => edge.as_marker().map(|marker| marker.name().into()),
            };
            let edges = starts.table.unwind(piece.runs[start.run as usize].stack).map(|(_, top)| top.entry.edge);
            let mut frames: Vec<String> = edges.filter_map(name).collect();
            frames.reverse();
            let (thread, time_ns) = (start.thread.own(), self.setup.nanos(start.time));
            checkpoints.push(Checkpoint { thread, time_ns, instruction: start.instructions.start.0, frames });
        }
        checkpoints.sort_by_key(|checkpoint| (checkpoint.thread, checkpoint.instruction));
        checkpoints
    }
}
