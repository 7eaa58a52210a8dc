//! Finds the next breakpoint or gap, without walking the pieces in which neither can be.

use std::collections::BTreeSet;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::replay::{Direction, Position, Replay};
use crate::code::Place;
use crate::units::{Address, Tsc};

/// Pieces are looked at in batches that double up to this, so a near hit is found soon and a far one quickly.
const MAX_BATCH: usize = 256;

pub struct Search<'a> {
    /// Neither of these two is found itself.
    pub from: Position,
    /// Each hit takes its place, so it ends as the nearest.
    pub until: Option<Position>,
    pub direction: Direction,
    pub threads: &'a [usize],
}

/// Where a thread is last seen before a gap, in the direction of a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub position: Position,
    /// The turn that follows the gap.
    pub turn: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// A piece, and the turns in it that are searched, each by its thread and its number.
struct Candidate {
    piece: usize,
    /// No instruction of those turns comes sooner in the direction of the search.
    bound: Tsc,
    turns: Vec<(usize, usize)>,
}

impl Search<'_> {
    fn has(&self, position: Position) -> bool {
        self.direction.precedes(self.from, position)
            && self.until.is_none_or(|until| self.direction.precedes(position, until))
    }

    fn may_reach(&self, time: Tsc) -> bool {
        self.until.is_none_or(|until| !self.direction.precedes(until.time, time))
    }

    /// Into the order of the search. Complements sort the other way round.
    fn sort<T>(&self, items: &mut [T], time: impl Fn(&T) -> Tsc) {
        items.sort_by_key(
            |item| if self.direction == Direction::Forward { time(item).get() } else { !time(item).get() },
        );
    }
}

impl Replay<'_> {
    fn candidates(&self, search: &Search<'_>, places: &[Place]) -> Vec<Candidate> {
        let mut by_piece = FxHashMap::<usize, Candidate>::default();
        for &thread in search.threads {
            let (turns, now) = (&self.process.threads[thread].turns, search.from.time);
            let numbers = match search.direction {
                Direction::Forward => turns.partition_point(|turn| turn.end < now)..turns.len(),
                Direction::Backward => 0..turns.partition_point(|turn| turn.start <= now),
            };
            for (number, turn) in numbers.clone().zip(&turns[numbers]) {
                let bound = if search.direction == Direction::Forward { turn.start } else { turn.end };
                let starts = self.process.pieces[turn.piece].starts;
                if search.may_reach(bound) && places.iter().any(|place| starts.may_run(place.function)) {
                    let candidate =
                        by_piece.entry(turn.piece).or_insert(Candidate { piece: turn.piece, bound, turns: Vec::new() });
                    candidate.bound =
                        if search.direction.precedes(bound, candidate.bound) { bound } else { candidate.bound };
                    candidate.turns.push((thread, number));
                }
            }
        }
        let mut candidates = Vec::from_iter(by_piece.into_values());
        search.sort(&mut candidates, |candidate| candidate.bound);
        candidates
    }

    /// Narrows `search` to each hit that it finds in one piece.
    fn search_piece(
        &mut self,
        search: &mut Search<'_>,
        candidate: &Candidate,
        addresses: &BTreeSet<Address>,
    ) -> Result<()> {
        for &(thread, number) in &candidate.turns {
            let turn = self.turn(thread, number)?;
            let (length, after) = (turn.blocks().len(), turn.first_block_after(search.from));
            // The block that the search starts in can have hits on either side.
            let blocks = match search.direction {
                Direction::Forward => after.saturating_sub(1)..length,
                Direction::Backward => 0..after,
            };
            let mut has_hit = vec![None; turn.flow.codes.len()];
            let mut hits_of = |block: usize| {
                let (code, own) = (turn.blocks()[block].code as usize, turn.addresses(block));
                let is_any =
                    *has_hit[code].get_or_insert_with(|| own.iter().any(|address| addresses.contains(address)));
                let hits = (0..if is_any { own.len() } else { 0 }).filter(|&index| addresses.contains(&own[index]));
                let mut hits = hits.map(|instruction| turn.position(block, instruction)).filter(|&hit| search.has(hit));
                if search.direction == Direction::Forward { hits.next() } else { hits.next_back() }
            };
            let found = match search.direction {
                Direction::Forward => blocks.into_iter().find_map(&mut hits_of),
                Direction::Backward => blocks.rev().find_map(&mut hits_of),
            };
            search.until = found.or(search.until);
        }
        Ok(())
    }

    /// Generated code says whether a breakpoint has run anywhere in `batch`. If so, its halves are searched in turn.
    fn search_batch(
        &mut self,
        search: &mut Search<'_>,
        batch: &[Candidate],
        addresses: &BTreeSet<Address>,
        places: &[Place],
    ) -> Result<()> {
        let pieces = Vec::from_iter(batch.iter().map(|candidate| &self.process.pieces[candidate.piece]));
        match batch {
            [] => Ok(()),
            [first, ..] if !search.may_reach(first.bound) => Ok(()),
            [only] if self.is_kept(only.piece) => self.search_piece(search, only, addresses),
            _ if !self.process.index.has_run(&pieces, places, self.process.jobs)? => Ok(()),
            [only] => self.search_piece(search, only, addresses),
            _ => batch
                .chunks(batch.len().div_ceil(2))
                .try_for_each(|half| self.search_batch(search, half, addresses, places)),
        }
    }

    /// The first instruction at any of `addresses`. It fails with [`Interrupted`] once `is_interrupted` says so.
    pub fn find_breakpoint(
        &mut self,
        mut search: Search<'_>,
        addresses: &BTreeSet<Address>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Position>> {
        let places = Vec::from_iter(addresses.iter().flat_map(|&address| self.memory.places_at(address)));
        let (candidates, limit) = (self.candidates(&search, &places), search.until);
        let (mut rest, mut size) = (&candidates[..], 1);
        while rest.first().is_some_and(|next| search.may_reach(next.bound)) {
            anyhow::ensure!(!is_interrupted(), Interrupted);
            let batch;
            (batch, rest) = rest.split_at(size.min(rest.len()));
            self.search_batch(&mut search, batch, addresses, &places)?;
            size = MAX_BATCH.min(2 * size);
        }
        Ok(search.until.filter(|_| search.until != limit))
    }

    /// The first edge of a gap. One at the start of the search counts too, unless it is `passed`.
    pub fn find_gap(&mut self, search: &Search<'_>, passed: &[Edge]) -> Result<Option<Edge>> {
        let (direction, mut gaps) = (search.direction, Vec::new());
        for &thread in search.threads {
            let turns = &self.process.threads[thread].turns;
            for number in (1..turns.len()).filter(|&number| turns[number].follows_gap) {
                let time = if direction == Direction::Forward { turns[number - 1].end } else { turns[number].start };
                gaps.extend((!direction.precedes(time, search.from.time)).then_some((time, thread, number)));
            }
        }
        search.sort(&mut gaps, |&(time, ..)| time);
        for (_, thread, turn) in gaps {
            // The turn on the far side of the gap, from which the edge is looked for.
            let far = if direction == Direction::Forward { turn } else { turn - 1 };
            let near = direction.reversed().beyond(far, self.process.threads[thread].turns.len());
            let Some(position) = self.first_in_turns(thread, near, direction.reversed())? else { continue };
            let edge = Edge { position, turn };
            if !passed.contains(&edge) && !direction.precedes(position, search.from) {
                return Ok(Some(edge).filter(|_| search.until.is_none_or(|until| direction.precedes(position, until))));
            }
        }
        Ok(None)
    }
}
