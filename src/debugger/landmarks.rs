//! The places that a replay starts at, or is sent to: the crash, a hit, a time and the slowest call.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::replay::{Direction, Position, Replay};
use super::search::Search;
use crate::analysis::{Latencies, SingleCall};
use crate::code::{Language, Pattern, Place};
use crate::stacks::{Detail, Selection};
use crate::stream::ProbedCall;
use crate::units::{Address, Nanos, Tid, Tsc};

/// The registers of the first six integer arguments, by DWARF's numbers: in C, and in Go.
const ARGUMENTS: [usize; 6] = [5, 4, 1, 2, 8, 9];
const GO_ARGUMENTS: [usize; 6] = [0, 3, 2, 5, 4, 8];

/// The entry of a call that `--when` has saved.
pub struct ProbedEntry {
    pub position: Position,
    /// Each by its number in DWARF.
    pub arguments: Vec<(usize, u64)>,
}

impl Replay<'_> {
    pub fn all_threads(&self) -> Vec<usize> {
        (0..self.process.threads.len()).collect()
    }

    pub fn thread_with(&self, tid: Tid) -> Option<usize> {
        self.process.threads.binary_search_by_key(&tid, |thread| thread.tid).ok()
    }

    /// What comes before all instructions from `time` on.
    fn bound(&self, time: Nanos) -> Result<Position> {
        let clock = self.process.recording.setup.clock().context("this trace has no times; record with `tsc`")?;
        Ok(Position::before(clock.first_tsc_from(time)))
    }

    /// The instruction that has faulted. After any other crash, it is the last that the thread has run.
    pub fn crash(&mut self) -> Result<Option<Position>> {
        let Some(thread) = self.process.crash().and_then(|crash| self.thread_with(crash.tid?)) else { return Ok(None) };
        self.first_in_thread(thread, Direction::Backward)
    }

    /// The first instruction of any thread from `time` on.
    pub fn at_time(&mut self, time: Nanos) -> Result<Option<Position>> {
        let (bound, mut found) = (self.bound(time)?, Vec::new());
        for thread in self.all_threads() {
            found.extend(self.first_from(thread, bound)?);
        }
        Ok(found.into_iter().min())
    }

    /// The entries of the functions that have run under `label`, and whether they are Go's.
    fn entries_of(&mut self, label: &str) -> (BTreeSet<Address>, bool) {
        let (mut entries, mut is_go) = (BTreeSet::new(), false);
        for &id in &self.process.index.starts.functions {
            let function = self.memory.catalog.function(id);
            if *function.name.text == *label {
                is_go = function.name.language == Language::Go;
                entries.extend(self.memory.address_of(Place { function: id, offset: 0 }));
            }
        }
        (entries, is_go)
    }

    fn find_entry(
        &mut self,
        entries: &BTreeSet<Address>,
        thread: usize,
        from: Position,
        direction: Direction,
    ) -> Result<Option<Position>> {
        self.find_breakpoint(Search { from, until: None, direction, threads: &[thread] }, entries, &mut || false)
    }

    /// A probe fires between the call and the entry, and timestamps lag. So the entry can be on either side of its time.
    pub fn probed_entry(&mut self, call: &ProbedCall) -> Result<Option<ProbedEntry>> {
        let (Some(thread), (entries, is_go)) = (self.thread_with(call.tid), self.entries_of(&call.function)) else {
            return Ok(None);
        };
        let (probe, setup) = (self.bound(call.start_ns + Nanos(1))?, &self.process.recording.setup);
        let max_lag = setup.resolution().map(|tick| tick + tick);
        let earlier = (self.find_entry(&entries, thread, probe, Direction::Backward)?).filter(|entry| {
            max_lag.is_none_or(|lag| call.start_ns - setup.nanos(entry.time).unwrap_or_default() <= lag)
        });
        let mut later = self.find_entry(&entries, thread, probe, Direction::Forward)?;
        if let Some(entry) = later {
            let caller = self.next(entry, Direction::Backward)?;
            later = later
                .filter(|_| caller.is_some_and(|caller| caller < probe && self.gap_between(caller, entry).is_none()));
        }
        let position = match (earlier, later) {
            (Some(earlier), Some(later)) if !self.outlasts_its_tick(earlier)? => later,
            (Some(entry), _) | (None, Some(entry)) => entry,
            (None, None) => return Ok(None),
        };

        // The registers must not go to a neighbour in the same tick.
        let is_sure = max_lag.is_some_and(|lag| call.duration() > lag);
        let numbers = if is_go { GO_ARGUMENTS } else { ARGUMENTS };
        let arguments = numbers.into_iter().zip(call.arguments.iter().copied()).filter(|_| is_sure);
        Ok(Some(ProbedEntry { position, arguments: arguments.collect() }))
    }

    /// Whether the call that begins at `entry` is still open when the clock next moves.
    fn outlasts_its_tick(&mut self, entry: Position) -> Result<bool> {
        let (depth, mut at) = (self.frames(entry)?.len(), entry);
        while let Some(next) = self.next(at, Direction::Forward)? {
            if next.instruction == 0 && self.frames(next)?.len() < depth {
                return Ok(false);
            }
            if next.time != entry.time {
                break;
            }
            at = next;
        }
        Ok(true)
    }

    /// The entry of the slowest call of the functions that `pattern` names, that call, and whether its end was seen.
    pub fn slowest(&mut self, pattern: Pattern) -> Result<(Position, SingleCall, bool)> {
        let (recording, time) = (self.process.recording, &self.process.time);
        let clock = recording.setup.clock().context("this trace has no times; record with `tsc`")?;
        let start = clock.nanos(time.start).filter(|_| time.start != Tsc::EARLIEST).unwrap_or_default();
        let end = clock.nanos(time.end).filter(|_| time.end != Tsc::NEVER).unwrap_or(Nanos::NEVER);
        let selection = Selection {
            time: Some(start..end),
            tids: self.process.threads.iter().map(|thread| thread.tid).collect(),
            ..Selection::default()
        };
        let mut latencies = Latencies::new(pattern.clone(), clock);
        recording.clone().selecting(selection).decode(self.process.jobs, Detail::calls_of(&pattern), &mut latencies);
        let calls = latencies.summary().into_iter().flat_map(|each| {
            let cut = each.still_open.into_iter().chain(each.longest_untimed).map(|call| (call, false));
            each.slowest.into_iter().map(|call| (call, true)).chain(cut)
        });
        let (call, is_timed) = (calls.rev().max_by_key(|(call, _)| call.duration_ns)).with_context(|| {
            format!("no call of {} begins in this process; `ptscope report` lists its functions", pattern.text)
        })?;

        // A call has the time of the block before it, so its own first block can have a later one.
        let (entries, _) = self.entries_of(&call.function);
        let (thread, mut from) =
            (self.thread_with(call.tid).context("its thread is not replayed")?, self.bound(call.start_ns)?);
        while let Some(entry) = self.find_entry(&entries, thread, from, Direction::Forward)? {
            let called = self.next(entry, Direction::Backward)?.map_or(entry.time, |before| before.time);
            let is_begun_then = clock.nanos(called) >= Some(call.start_ns)
                || clock.nanos(entry.time) == Some(call.start_ns) && entry.block == 0;
            if is_begun_then
                && (call.duration_ns == Nanos(0) || entry.time != called || self.outlasts_its_tick(entry)?)
            {
                return Ok((entry, call, is_timed));
            }
            from = entry;
        }
        anyhow::bail!(
            "the slowest call does not begin in the user code of thread {}, and only that is replayed",
            call.tid
        )
    }
}
