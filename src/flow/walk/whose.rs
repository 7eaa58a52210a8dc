//! Which thread resumes in user code, where a switch is too near a timestamp for the time to tell.
//!
//! A thread goes on where it stopped, and returns to the callers that it had. So the flow is held to what each
//! candidate left behind on this ring.

use std::ops::Range;

use super::state::{MAX_CALLERS, Stopped};
use super::{State, Walk};
use crate::code::View;
use crate::flow::blocks::{Blocks, Exit};
use crate::flow::piece::Timeslice;
use crate::pt::scan::{Cursor, Position, TraceEvent};
use crate::units::{Address, Tsc};
use crate::x86::Class;

/// How far the flow is followed for them.
const MAX_BLOCKS: usize = 200;
const MAX_CANDIDATES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// It resumes where the thread was interrupted, or returns from a system call to a caller that the thread had.
    Yes,
    /// It resumes after the thread's system call, which others make too, and no caller can be compared.
    ByAddress,
    No,
    Unknown,
}

/// The timeslice that fits best, by its index.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Choice {
    pub timeslice: usize,
    /// Whether the clock leaves no other.
    pub is_by_time: bool,
    /// Whether it was taken only for lack of one that fits.
    pub is_mismatch: bool,
    pub alternative: Option<Alternative>,
}

/// Another thread's timeslice, where nothing rules that out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alternative {
    pub timeslice: usize,
    pub is_as_likely: bool,
    /// Whether both threads are known to fit.
    pub is_lookalike: bool,
}

impl Walk {
    /// Where the running thread is paused, if it is.
    pub(super) fn stop_of_running(&self, blocks: &mut Blocks) -> Option<Stopped> {
        let State::Paused(paused) = self.state else { return None };
        let mut calls = self.returns.open().iter().rev();
        let callers = std::array::from_fn(|_| Some(self.running.address(calls.next()?.block, blocks)));
        let at = self.running.address(paused, blocks);
        // A thread that is interrupted as it resumes still has the callers that it stopped with.
        let earlier = self.stops.get(&self.running.timeslice().thread.tid).filter(|_| self.returns.open().is_empty());
        Some(earlier.copied().filter(|earlier| earlier.at == at).unwrap_or(Stopped { at, callers }))
    }

    /// Where the thread of `timeslice` last stopped in this piece. It may have run on another ring since.
    pub(super) fn stop_of(&self, timeslice: usize, blocks: &mut Blocks) -> Option<Stopped> {
        let thread = self.piece.schedule[timeslice].thread;
        let own =
            (thread == self.running.thread_of(self.running.index())).then(|| self.stop_of_running(blocks)).flatten();
        own.or_else(|| self.stops.get(&thread.tid).copied())
    }

    /// The timeslice in which user code resumes at `position`. The trace goes on at `cursor`, and its clock shows
    /// `time`.
    pub(super) fn choose_timeslice(
        &self,
        position: Position,
        time: Tsc,
        cursor: Cursor,
        blocks: &mut Blocks,
    ) -> Choice {
        let (schedule, rules) = (&self.piece.schedule, &self.piece.rules);
        let by_time = self.running.timeslice_by_time(time);
        let is_near = |next: &Timeslice| next.start < time.saturating_add(rules.lag);
        if position.address.is_kernel() || !(rules.coarse_time || schedule.get(by_time + 1).is_some_and(is_near)) {
            return Choice { timeslice: by_time, is_by_time: true, ..Choice::default() };
        }
        let has_code = |&timeslice: &usize| schedule[timeslice].space.mapping(position.address).is_some();
        let mut candidates =
            self.timeslices_until(time, self.deadline(time, cursor)).take(MAX_CANDIDATES).filter(has_code);

        let mut first_mismatch = None;
        let chosen = candidates.find_map(|timeslice| match self.fit(timeslice, position, cursor, blocks) {
            Fit::No => {
                first_mismatch =
                    first_mismatch.or(Some(timeslice).filter(|&timeslice| timeslice != self.running.index()));
                None
            }
            Fit::Unknown if first_mismatch.is_some() => None,
            fit => Some((timeslice, fit)),
        });
        // Either that thread has moved on by a signal, or its timeslice was over before it ran. A system call's address
        // is too little to pass it over, and so is the start of a function, which may be the signal's handler.
        if let Some((timeslice, (later, fit))) = first_mismatch.zip(chosen)
            && (fit == Fit::ByAddress || self.starts_function(timeslice, position, blocks))
        {
            let alternative = Some(Alternative { timeslice: later, is_as_likely: true, is_lookalike: false });
            return Choice { timeslice, is_mismatch: true, alternative, ..Choice::default() };
        }
        let Some((timeslice, fit)) = chosen else {
            // Without any clock, timeslices have no end, and an earlier choice may have gone too far.
            let mut earlier =
                (0..by_time).rev().take(MAX_CANDIDATES).filter(|&timeslice| schedule[timeslice].end == Tsc::NEVER);
            let timeslice = first_mismatch.or_else(|| earlier.find(has_code)).unwrap_or(by_time);
            return Choice { timeslice, is_mismatch: true, ..Choice::default() };
        };
        // Once the running thread is ruled out, the next that fits is taken. Only a timeslice without any user code
        // would make that wrong, and those are rare.
        let has_switched =
            matches!(self.state, State::Paused(_)) && schedule[timeslice].thread != self.running.timeslice().thread;
        let next =
            candidates.find(|&other| schedule[other].thread != schedule[timeslice].thread).filter(|_| !has_switched);
        let period = self.reader.period();
        let due = period.item(cursor).filter(|item| item.bit == cursor.bit).and_then(|item| period.event(item));
        // If the flow is interrupted before its first instruction, the choice does not matter.
        let is_empty = matches!(due, Some((TraceEvent::Async { from, .. }, _)) if from == position.address);
        let next = next.filter(|_| !is_empty).map(|next| (next, self.fit(next, position, cursor, blocks)));
        let (timeslice, alternative) = match next {
            None | Some((_, Fit::No)) => (timeslice, None),
            Some((next, its)) => {
                let is_lookalike = fit == Fit::Yes && its == Fit::Yes;
                let (timeslice, other) =
                    if its == Fit::Yes && !is_lookalike { (next, timeslice) } else { (timeslice, next) };
                (
                    timeslice,
                    Some(Alternative { timeslice: other, is_as_likely: fit != Fit::Yes || is_lookalike, is_lookalike }),
                )
            }
        };
        Choice { timeslice, alternative, ..Choice::default() }
    }

    /// The latest that it can be at `cursor`, where the clock shows `time`.
    pub(super) fn deadline(&self, time: Tsc, cursor: Cursor) -> Tsc {
        // The clock lags by less than the period of its packets, and never passes its own next reading.
        let rules = &self.piece.rules;
        let by_period = if rules.coarse_time { Tsc::NEVER } else { time.saturating_add(rules.lag) };
        self.reader.period().next_time(cursor).map_or(by_period, |next| next.min(by_period))
    }

    /// The timeslice at `time`, and those that begin by `deadline`.
    pub(super) fn timeslices_until(&self, time: Tsc, deadline: Tsc) -> Range<usize> {
        let first = self.running.timeslice_by_time(time);
        let later = self.piece.schedule[first + 1..].partition_point(|timeslice| timeslice.start <= deadline);
        first..first + 1 + later
    }

    pub(super) fn starts_function(&self, timeslice: usize, position: Position, blocks: &mut Blocks) -> bool {
        let thread = &self.piece.schedule[timeslice];
        let found = blocks.find(position, View { user: &thread.space, kernel: &thread.kernel });
        found.is_some_and(|id| blocks[id].place.is_entry())
    }

    pub(super) fn fit(&self, timeslice: usize, position: Position, cursor: Cursor, blocks: &mut Blocks) -> Fit {
        // With address filters or a gate, a thread can come back anywhere.
        let is_whole = self.piece.rules.filters.is_empty() && !self.piece.rules.is_gated;
        let has_moved = self.piece.schedule[timeslice].has_moved && timeslice != self.running.index();
        let Some(stopped) = self.stop_of(timeslice, blocks).filter(|_| is_whole && !has_moved) else {
            return Fit::Unknown;
        };
        if stopped.at != position.address {
            return Fit::No;
        }
        let thread = &self.piece.schedule[timeslice];
        if !thread.space.mapping(position.address).is_some_and(|mapping| mapping.follows_syscall(position.address)) {
            return Fit::Yes;
        }
        let found = self.returns_ahead(position, cursor, View { user: &thread.space, kernel: &thread.kernel }, blocks);
        let mut same = found.iter().zip(stopped.callers).filter_map(|(&found, own)| Some(own? == found)).peekable();
        if same.peek().is_none() {
            return Fit::ByAddress;
        }
        if same.all(|is_same| is_same) { Fit::Yes } else { Fit::No }
    }

    /// Where the flow from `position` returns to out of the frames that it has now, as far as that is easy to see.
    fn returns_ahead(
        &self,
        position: Position,
        mut cursor: Cursor,
        view: View<'_>,
        blocks: &mut Blocks,
    ) -> Vec<Address> {
        let period = self.reader.period();
        let mut found = Vec::new();
        let mut calls = Vec::new();
        let mut next = blocks.find(position, view);
        for _ in 0..MAX_BLOCKS {
            let Some((id, item)) = next.zip(period.item(cursor)).filter(|_| found.len() < MAX_CALLERS) else { break };
            let block = blocks[id];
            let Exit::By(class) = block.exit else { break };
            let bit = period.due_tnt(cursor);
            if block.switches_stack || (bit.is_none() && item.tip().is_none()) {
                break;
            }
            if matches!(class, Class::Call | Class::IndirectCall) {
                calls.push(blocks.successor(id, false));
            }
            let mut tip = || {
                cursor.item += 1;
                item.tip()
            };
            next = match (class, block.fixed_way(), bit) {
                (_, Some(taken), _) => Some(blocks.successor(id, taken)),
                (Class::Conditional, _, Some(taken)) => {
                    cursor.bit += 1;
                    Some(blocks.successor(id, taken))
                }
                (Class::Return, _, Some(_)) => {
                    cursor.bit += 1;
                    calls.pop().or_else(|| {
                        // The processor's own stack is that of whoever ran last.
                        let call = self.returns.open().iter().rev().nth(found.len())?;
                        found.push(self.running.address(call.block, blocks));
                        blocks.find(position.moved_to(found[found.len() - 1]), view)
                    })
                }
                (Class::Return, _, None) => {
                    let target = tip();
                    found.extend(target.filter(|_| calls.pop().is_none()));
                    target.and_then(|target| blocks.find(position.moved_to(target), view))
                }
                (Class::IndirectJump | Class::IndirectCall, ..) => {
                    tip().and_then(|target| blocks.find(position.moved_to(target), view))
                }
                _ => None,
            };
        }
        found
    }
}
