//! Counts each instruction in a part of the flow: a single call, or some pieces.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use super::index::{Index, IndexedPiece};
use super::work::Work;
use crate::code::{FunctionId, Place};
use crate::flow::{Decoder, Executions, MetFunction, Opening, Rules, Sink};
use crate::profile::{PieceStarts, Turn};
use crate::pt::clock::Stamp;
use crate::pt::scan::Engine;
use crate::stacks::TaskId;
use crate::stage;
use crate::units::InstructionNumber;

/// A sink that follows one piece, and knows which instruction of which task comes next.
struct NextInstruction<'a> {
    piece: &'a PieceStarts,
    next_run: u32,
    next: Option<(TaskId, InstructionNumber)>,
}

impl Sink for NextInstruction<'_> {
    fn open(&mut self, _: Opening, _: MetFunction) {
        self.next = self.piece.turn_from(self.next_run).map(|turn| (turn.task, turn.instructions.start)).or(self.next);
        self.next_run += 1;
    }

    fn retire(&mut self, instructions: u64, _: Stamp) {
        self.next = self.next.map(|(task, number)| (task, number.plus(instructions)));
    }
}

/// Takes flow whose counters are all that is wanted.
struct Ignored;

impl Sink for Ignored {}

impl Index {
    /// Whether any of `pieces` has an instruction at one of `places`. That takes about as long as a report of them.
    pub fn has_run(&self, pieces: &[&IndexedPiece<'_>], places: &[Place], jobs: NonZeroUsize) -> io::Result<bool> {
        let look = |pieces: &[&IndexedPiece<'_>]| {
            let mut decoder = self.decoders.pop().unwrap_or_else(|| Decoder::new(Engine::best()));
            decoder.count_instructions(true);
            for indexed in pieces {
                decoder.decode(self.read(indexed)?, &mut Ignored);
            }
            let executions = decoder.take_executions();
            self.decoders.push(decoder);
            io::Result::Ok(executions.iter().any(|(stretch, _)| places.iter().any(|&place| stretch.contains(place))))
        };
        std::thread::scope(|scope| {
            let shares = pieces.chunks(pieces.len().div_ceil(jobs.get()).max(1));
            let workers = Vec::from_iter(shares.map(|share| stage::spawn_in(scope, "decode", move || look(share))));
            workers.into_iter().try_fold(false, |any, worker| Ok(any | stage::outcome(worker.join())?))
        })
    }

    /// Only the counts of `function` are complete, since pieces in which it does not run are left out.
    pub fn count_instructions(
        &self,
        (task, wanted): (TaskId, Range<InstructionNumber>),
        function: FunctionId,
        work: &Work,
    ) -> io::Result<Executions> {
        let overlaps = |turn: &&Turn| {
            turn.task == task && turn.instructions.start < wanted.end && wanted.start < turn.instructions.end
        };
        let is_within = |turn: &Turn| {
            turn.task == task && wanted.start <= turn.instructions.start && turn.instructions.end <= wanted.end
        };
        let mut decoder = self.decoders.pop().unwrap_or_else(|| Decoder::new(Engine::best()));
        for indexed in self.pieces().take_while(|_| !work.is_abandoned()) {
            let starts = indexed.starts;
            let Some(own) = starts.turns.iter().find(overlaps).filter(|_| starts.may_run(function)) else { continue };
            work.reach(indexed.time.start);
            let (mut piece, tid) = (self.read(&indexed)?, own.thread.tid.own());
            let mut follower = NextInstruction { piece: starts, next_run: 0, next: None };
            // Generated code can keep to a thread, but only the walker to some of its instructions. Which of a guest's
            // threads runs is settled only by the index.
            let is_other = |turn: &Turn| turn.thread.tid.own() != tid && own.thread.pid.vm().is_none();
            if starts.turns.iter().all(|turn| is_within(turn) || is_other(turn)) {
                let tids = if starts.turns.iter().all(is_within) { Vec::new() } else { vec![tid] };
                piece.rules = Arc::new(Rules { tids, ..Rules::clone(&piece.rules) });
                decoder.count_instructions(true);
                decoder.decode(piece, &mut follower);
            } else {
                decoder.count_where(piece, &mut follower, |follower| {
                    follower.next.is_some_and(|(running, number)| running == task && wanted.contains(&number))
                });
            }
        }
        let executions = decoder.take_executions();
        self.decoders.push(decoder);
        Ok(executions)
    }
}
