//! Keeps the calls that a timeline cannot draw from the merger, and counts them instead.
//!
//! The merger is one thread, and takes several times as long over a call as a worker does.

use super::Tally;
use super::logged::{Logged, Thinning};
use crate::flow::{MetFunction, MetFunctions, Sink, Transfer};
use crate::pt::scan::PsbPeriod;
use crate::stacks::detail::Calls;
use crate::units::Tsc;

/// Finds the transfers in frames that were open before `batch`, or stay open after it. Whole calls lie between those.
fn find_unmatched(batch: &[Transfer], indices: &mut Vec<usize>) {
    indices.clear();
    let mut depth = 0;
    for (index, transfer) in batch.iter().enumerate() {
        match transfer.tag.change_of_depth() {
            ..=0 if depth == 0 => indices.push(index),
            change => depth += change,
        }
    }
    let (found, rest) = (indices.len(), indices.last().map_or(0, |last| last + 1));
    depth = 0;
    for (index, transfer) in batch.iter().enumerate().skip(rest).rev() {
        match transfer.tag.change_of_depth() {
            0.. if depth == 0 => indices.push(index),
            change => depth -= change,
        }
    }
    indices[found..].reverse();
}

impl Tally {
    /// A call is left out if it starts and ends with the same number. `None` where no call is.
    #[inline]
    fn cell(&self, time: Option<Tsc>) -> Option<u64> {
        let Calls::Drawn(grid) = self.detail.calls else { return None };
        match Tsc::order(time) {
            time if time < self.window.start => Some(0),
            time if time >= self.window.end => Some(u64::MAX),
            time => grid.map(|grid| grid.cell(time).saturating_add(1)),
        }
    }

    #[inline]
    fn is_shown(&self, function: MetFunction) -> bool {
        !function.is_hidden & self.has_space[function.id.space() as usize]
    }

    pub(super) fn begin_thinning(&mut self) {
        self.thinning.open.clear();
        self.thinning.first_count = self.runs.short_calls.len();
    }

    /// Comes before the moment of a call.
    pub(super) fn open_logged_frame(&mut self) {
        let Thinning { open, logged_calls, .. } = &mut self.thinning;
        open.push(Logged { first_moment: self.runs.moments.len(), calls_before: *logged_calls });
    }

    pub(super) fn note_logged_call(&mut self, function: MetFunction, is_counted: bool) {
        self.thinning.logged_calls += u64::from(is_counted && self.is_shown(function));
    }

    /// The running function returns. False if its call keeps its moments.
    #[inline]
    pub(super) fn leave_out_call(&mut self) -> bool {
        let Some(Logged { first_moment, calls_before }) = self.thinning.open.pop() else { return false };
        let cell = self.cell(self.clock.time);
        if cell.is_none() || cell != self.cell(self.runs.moments[first_moment].time) {
            return false;
        }
        self.unlogged_instructions +=
            self.runs.moments.drain(first_moment..).map(|gone| gone.instructions).sum::<u64>();
        let calls = std::mem::replace(&mut self.thinning.logged_calls, calls_before) - calls_before;
        self.count_short_calls(calls);
        true
    }

    fn count_short_calls(&mut self, calls: u64) {
        let Some(now) = self.clock.time.filter(|_| calls != 0 && self.is_in_window(self.clock)) else { return };
        let latest = self.runs.short_calls[self.thinning.first_count..].last();
        let is_same_cell = latest.is_some_and(|&(time, _)| self.cell(Some(time)) == self.cell(Some(now)));
        match self.runs.short_calls.last_mut().filter(|_| is_same_cell) {
            Some((_, count)) => *count += calls,
            None => self.runs.short_calls.push((now, calls)),
        }
    }

    /// Has the same effect as telling of each transfer, without logging most of them first.
    #[inline(never)]
    pub(super) fn thin_transfers(&mut self, mut transfers: &[Transfer], period: &PsbPeriod, functions: &MetFunctions) {
        let mut unmatched = std::mem::take(&mut self.thinning.unmatched);
        while let [first, rest @ ..] = transfers {
            let cell_of = |transfer: &Transfer| self.cell(period.stamp(transfer.ordinal).time);
            let cell = cell_of(first);
            let more = if cell.is_some() { rest.partition_point(|transfer| cell_of(transfer) == cell) } else { 0 };
            let (batch, later) = transfers.split_at(1 + more);
            find_unmatched(batch, &mut unmatched);
            let mut next = 0;
            for &index in &unmatched {
                self.pass_over(&batch[next..index], period, functions);
                batch[index].tell(period, functions, self);
                next = index + 1;
            }
            self.pass_over(&batch[next..], period, functions);
            transfers = later;
        }
        self.thinning.unmatched = unmatched;
    }

    /// `transfers` are those of whole calls, all in one cell.
    #[inline]
    fn pass_over(&mut self, transfers: &[Transfer], period: &PsbPeriod, functions: &MetFunctions) {
        let [first, .., last] = transfers else { return };
        let (mut instructions, mut calls) = (0, 0);
        for transfer in transfers {
            instructions += transfer.instructions;
            calls += u64::from(transfer.tag.counts_as_call() & self.is_shown(functions[transfer.tag.function()]));
        }
        let start = period.stamp(first.ordinal);
        if self.is_in_window(start) && !self.detail.is_observed_only {
            self.retire(0, start);
            self.count_all_transfers(transfers, period, functions);
            self.unlogged_instructions += instructions;
        } else {
            self.retire(instructions, period.stamp(last.ordinal));
        }
        self.count_short_calls(calls);
    }
}
