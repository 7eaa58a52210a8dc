//! The fast path: compiles the control flow of the traced program, and runs that on the trace.
//!
//! The walker takes whatever is rare, one block at a time. Where the host forbids generated code, it takes everything.

mod compiler;
mod native;
mod paths;
mod program;
mod stops;
mod stubs;
mod tokens;

use std::io;

use compiler::{Compiler, Entry, Lag, class_of, is_numbered};
use native::{MAX_CONTEXTS, MAX_DEPTH, Machine, Stop, Trace};
use paths::PathEnd;
use program::Program;
use stops::{Cause, Stops};
use stubs::Served;
use tokens::{Token, Tokens};

use super::blocks::{BlockId, Blocks, IpContext};
use super::sink::{Discard, Sink, Transfer};
use super::walk::Walk;
use crate::pt::scan::Engine;

/// Fails where the host forbids generated code.
pub fn try_generated_code() -> io::Result<()> {
    Machine::new(0).map(drop)
}

#[derive(Debug, Default)]
pub(super) struct FastPath {
    /// `None` until it is needed.
    program: Option<Program>,
    is_forbidden: bool,
    /// A lower limit on the size of the code. It starts afresh when that is reached.
    pub code_bytes: Option<usize>,
    tokens: Tokens,
    /// The number of the period that they are of. Periods can be told apart only within one walk.
    expanded: Option<usize>,
    stops: Stops,
}

impl FastPath {
    /// Call this when blocks have changed.
    pub fn forget(&mut self) {
        self.program = None;
    }

    pub fn log_stops(&mut self) {
        self.stops.log();
    }

    /// Takes `walk` to its end.
    pub fn finish(&mut self, mut walk: Walk, engine: Engine, blocks: &mut Blocks, sink: &mut impl Sink) {
        // Code that counts is kept for pieces that do not, since both kinds may well alternate.
        self.program.take_if(|program| blocks.counts.is_some() && !program.compiled.counts_blocks);
        walk.try_out(|trial| {
            self.expanded = None;
            while self.advance(trial, engine, blocks, &mut Discard) {}
        });
        self.expanded = None;
        while walk.is_replaying() && self.advance(&mut walk, engine, blocks, &mut Discard) {}
        while self.advance(&mut walk, engine, blocks, sink) {}
    }

    /// Goes as far as generated code can, and has the walker take what stopped it. False once the piece is done.
    #[inline]
    fn advance(&mut self, walk: &mut Walk, engine: Engine, blocks: &mut Blocks, sink: &mut impl Sink) -> bool {
        if let Some(start) = self.start_of(walk, blocks) {
            if self.program.is_none() {
                self.program = Program::new(blocks, self.code_bytes.unwrap_or(usize::MAX))
                    .inspect_err(|error| tracing::debug!("no generated code: {error}"))
                    .ok();
                self.is_forbidden = self.program.is_none();
            }
            if let Some(program) = &mut self.program {
                program.take_over(start, walk, &self.tokens, blocks);
                engine.with_features(
                    #[inline(always)]
                    || program.run(walk, &mut self.tokens, blocks, &mut self.stops, sink),
                );
                if self.program.take_if(|program| program.compiler(blocks).is_full()).is_some() {
                    sink.forget_paths();
                }
            }
        }
        walk.step(blocks, sink)
    }

    /// The block that runs next, unless the walker must take it.
    #[inline]
    fn start_of(&mut self, walk: &mut Walk, blocks: &Blocks) -> Option<BlockId> {
        let start = walk.next_block().filter(|&id| class_of(id, &blocks[id]).is_some() && !self.is_forbidden)?;
        let reader = walk.reader();
        if self.expanded.replace(reader.period_number()) != Some(reader.period_number()) {
            self.tokens.expand(reader.period());
        }
        let is_in_step = !reader.period().is_ahead_of_tnt(reader.cursor());
        let has_token = is_in_step && self.tokens.starting_at(reader.cursor().ordinal())[0] != Token::NearEvent;
        (has_token && walk.returns().open().len() < MAX_DEPTH).then_some(start)
    }
}

impl Program {
    /// Prepares to go on from where `walk` is, which is at `start`.
    fn take_over(&mut self, start: BlockId, walk: &mut Walk, tokens: &Tokens, blocks: &mut Blocks) {
        let cursor = walk.reader().cursor();
        let label = self.compiler(blocks).entry(start, Entry::Plain, tokens.starting_at(cursor.ordinal()));
        self.machine.take_calls(walk.returns(), |back, code| {
            let is_numbered = is_numbered(back, &blocks[back]);
            let mut compiler = Compiler { compiled: &mut self.compiled, code, blocks };
            (is_numbered && !compiler.is_full()).then(|| compiler.entry(back, Entry::Plain, &[]))
        });
        if self.contexts.len() == MAX_CONTEXTS {
            self.contexts.clear();
            self.machine.forget_targets();
        }
        let (running, unused) = (walk.running(), self.contexts.len());
        let context = *self.contexts.entry(IpContext::new(running.here(), running.view())).or_insert(unused);
        self.machine.start(cursor, context);
        self.machine.resume_at(label);
    }

    /// Runs until the walker is needed, and brings that up to date.
    #[inline(always)]
    fn run<S: Sink>(
        &mut self,
        walk: &mut Walk,
        tokens: &mut Tokens,
        blocks: &mut Blocks,
        stops: &mut Stops,
        sink: &mut S,
    ) {
        let is_counting = walk.is_counting::<S>(blocks);
        let period = walk.reader().period();
        let (block, lag) = loop {
            let counts = blocks.counts.as_mut().filter(|_| is_counting);
            let counts = counts.map_or(&mut self.spare_counts, |counts| &mut counts.whole);
            let trace = Trace { period, tokens: tokens.all_mut(), counts };
            let stop = if let Some(summing) = sink.summing(period) {
                self.machine.sum(trace, summing, &blocks.functions)
            } else {
                let (stop, log) = self.machine.log(trace);
                self.compiled.paths.tell(log, period, &blocks.functions, sink);
                stop
            };
            let (tag, last_block) = match stop {
                Stop::Transfer(tag) => {
                    stops.count(Cause::Transfer);
                    let is_too_deep = self.machine.is_too_deep();
                    (tag, is_too_deep.then(|| self.compiled.callee_at(self.machine.resume_label())).flatten())
                }
                Stop::Stub(number) => match self.serve(number, walk, tokens, blocks, stops) {
                    Served::Resumes => continue,
                    Served::Calls(tag, callee) => (tag, Some(callee)),
                    Served::NeedsWalker(block, lag) => break (block, lag),
                },
            };
            let (instructions, ordinal) = (self.machine.take_instructions(0), self.machine.cursor(0).ordinal());
            match tag.path() {
                Some(end) => sink.retire_path(self.compiled.paths.get(end, ordinal), period),
                None => Transfer { instructions, ordinal, tag }.tell(period, blocks.functions(), sink),
            }
            if let Some(block) = last_block {
                break (block, Lag::default());
            }
        };
        let cursor = self.machine.cursor(lag.tokens);
        // As with the walker, the sink's clock moves only when something has run.
        if let instructions @ 1.. = self.machine.take_instructions(lag.instructions) {
            sink.retire(instructions, period.stamp(cursor.ordinal()));
        }
        if let Some(PathEnd(end)) = lag.path {
            sink.retire_path(self.compiled.paths.get(end.get(), cursor.ordinal()), period);
        }
        self.machine.give_calls(walk.returns());
        walk.skip_to(block, cursor);
    }
}
