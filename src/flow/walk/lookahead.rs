//! Settles which of two threads resumes, where both fit, by trying each until the clock says who runs.
//!
//! Say that the records have the timeslices A, B, A between two timestamps. A stops in `sched_yield`, and the flow
//! resumes there. It may be A, or its *alternative* B, so this is a *guess*. A *trial* walks ahead with one answer to
//! each guess, until it is *anchored* by a timestamp.
//!
//! A wrong answer puts the flow out of step with the timeslices. The trial then passes over a whole timeslice, or has a
//! *mismatch*, a thread that resumes where it has not stopped, or it is *refuted* by being in the wrong thread at the
//! anchor. Unless one trial is better than all others, the flow is *unsettled*, and no guess is taken.
//!
//! That holds only with frequent MTC packets. Otherwise, a trial just finds the anchor for `elimination`.

use super::state::{LastStart, Lookahead, Trial};
use super::whose::Choice;
use super::{State, Walk};
use crate::flow::blocks::Blocks;
use crate::flow::loss::{Loss, Outage};
use crate::flow::sink::{Arrival, Discard};
use crate::pt::scan::{Position, TraceEvent};
use crate::units::Tsc;

/// A trial gives up after so many PSB periods.
const MAX_PERIODS: usize = 4;
/// With more guesses than this before the clock has its say, no others are tried.
const MAX_GUESSES: u32 = 16;
/// The alternative is taken at up to so many guesses.
const SEARCH_DEPTH: usize = 3;
/// So many of the best trials are taken a step further.
const SEARCH_WIDTH: usize = 3;

impl Trial {
    /// The worst kind first.
    fn contradictions(&self) -> [usize; 2] {
        [self.is_refuted.into(), self.mismatches + self.skipped_timeslices]
    }

    fn pass_over(&mut self, timeslices: usize) {
        self.skipped_timeslices += if self.has_alternative { timeslices } else { 0 };
    }
}

impl Walk {
    /// The timeslice in which the flow resumes at `position`, if that is settled.
    pub(super) fn settle(&mut self, choice: Choice, position: Position, blocks: &mut Blocks) -> Option<usize> {
        if self.unsettled.last_start.is_some() {
            return None;
        }
        let may_have_many_switches = self.piece.rules.coarse_time || self.piece.rules.is_lag_long;
        if may_have_many_switches && self.lookahead.trial.is_none() && self.running.guest().is_none() {
            let timeslice = self.eliminate(choice, position, blocks);
            if timeslice.is_none() {
                self.unsettled.last_start = Some(self.try_guesses(0, choice, position, blocks).last_start);
            }
            return timeslice;
        }
        // It goes on where it stopped, and to other callers. So the flow before that stop was another thread's.
        let is_other = |timeslice: usize| self.piece.schedule[timeslice].thread != self.running.timeslice().thread;
        let was_mistaken = choice.is_mismatch
            && is_other(choice.timeslice)
            && self.stop_of(choice.timeslice, blocks).is_some_and(|stopped| stopped.at == position.address);
        if was_mistaken && self.lookahead.trial.is_none() {
            self.suspect(self.running.index());
            self.suspect(choice.timeslice);
        }
        if self.lookahead.starts == 0 && self.lookahead.trial.is_none() {
            if choice.alternative.is_none() {
                return Some(choice.timeslice);
            }
            self.look_ahead(choice, position, blocks);
            if self.unsettled.last_start.is_some() {
                return None;
            }
        }
        let mut timeslice = choice.timeslice;
        let guess = choice.alternative.filter(|alternative| alternative.is_as_likely);
        if let Some(alternative) = guess {
            if self.lookahead.alternatives & 1 != 0 {
                timeslice = alternative.timeslice;
            }
            self.lookahead.alternatives >>= 1;
        }
        self.lookahead.starts = self.lookahead.starts.saturating_sub(1);
        if let Some(mut trial) = self.lookahead.trial {
            // A wrong guess has shown by the first start after a timestamp, which then begins the next trial.
            let is_past = self.piece.rules.coarse_time && trial.started.is_some_and(|time| time < self.reader.now());
            if !is_past {
                trial.starts += 1;
                trial.started = Some(self.reader.now());
                trial.last_start = LastStart { point: self.point(), timeslice: choice.is_by_time.then_some(timeslice) };
                trial.guesses += u32::from(guess.is_some());
                trial.lookalikes += u32::from(guess.is_some_and(|alternative| alternative.is_lookalike));
            }
            trial.is_refuted |= was_mistaken;
            trial.mismatches += usize::from(choice.is_mismatch && timeslice == choice.timeslice);
            // A timeslice that began after the clock's reading has had no flow yet.
            let is_fresh = self.piece.schedule[choice.timeslice].start >= self.reader.now();
            trial.skipped_timeslices +=
                usize::from(timeslice > choice.timeslice && is_fresh && matches!(self.state, State::Off));
            // Signals and migrations are far more common than timeslices without user code.
            trial.skipped_timeslices += if choice.is_mismatch && timeslice != choice.timeslice { 3 } else { 0 };
            trial.pass_over(self.timeslices_before(timeslice));
            let is_same_timeslice = self.piece.schedule[timeslice].thread == self.running.timeslice().thread;
            trial.has_alternative = choice.alternative.is_some() || (trial.has_alternative && is_same_timeslice);
            trial.is_anchored = choice.is_by_time || is_past;
            self.lookahead.trial = Some(trial);
        }
        Some(timeslice)
    }

    /// Tries the likelier thread at each guess. Unless that works out, it tries the alternative at more and more of
    /// them.
    #[cold]
    fn look_ahead(&mut self, choice: Choice, position: Position, blocks: &mut Blocks) {
        let plain = self.try_guesses(0, choice, position, blocks);
        let is_settled = plain.is_anchored && plain.contradictions() == [0; 2];
        let is_untried = !is_settled && (plain.guesses > MAX_GUESSES || plain.lookalikes > 1);
        let mut trials = vec![(0u32, plain)];
        let mut best = if is_settled || is_untried { Vec::new() } else { trials.clone() };
        for _ in 0..SEARCH_DEPTH {
            let further = best.iter().flat_map(|&(alternatives, trial)| {
                (u32::BITS - alternatives.leading_zeros()..trial.guesses.min(MAX_GUESSES))
                    .map(move |guess| alternatives | 1 << guess)
            });
            best = further
                .map(|alternatives| (alternatives, self.try_guesses(alternatives, choice, position, blocks)))
                .collect();
            trials.extend(&best);
            if trials.iter().any(|(_, trial)| trial.contradictions() == [0; 2]) {
                break;
            }
            // A first mistake that is mended leaves fewer contradictions, even if a second one keeps the trial refuted.
            best.sort_by_key(|(_, trial)| trial.contradictions()[1]);
            best.truncate(SEARCH_WIDTH);
        }
        trials.sort_by_key(|(_, trial)| trial.contradictions());
        let (alternatives, best) = trials[0];
        let has_tie = trials.get(1).is_some_and(|(_, next)| next.contradictions() == best.contradictions());
        if has_tie || is_untried || best.is_refuted || best.skipped_timeslices != 0 {
            self.unsettled.last_start = Some(best.last_start);
        } else {
            self.lookahead = Lookahead { alternatives, starts: best.starts, trial: None };
        }
    }

    fn try_guesses(&self, alternatives: u32, choice: Choice, position: Position, blocks: &mut Blocks) -> Trial {
        let mut walk = self.clone();
        walk.lookahead = Lookahead { alternatives, starts: 0, trial: Some(Trial::default()) };
        let timeslice = walk.settle(choice, position, blocks).expect("a trial takes its guesses");
        walk.start_in(timeslice, position, Arrival::Resume, blocks, &mut Discard);
        loop {
            let trial = walk.lookahead.trial.get_or_insert_default();
            // A wrong thread can have other code, or none.
            trial.is_refuted |= matches!(
                walk.state,
                State::Lost(Outage { loss: Loss::Unmapped(..) | Loss::Mismatch(_) | Loss::UnknownInstruction(..), .. })
            );
            let mut trial = *trial;
            if trial.is_anchored || walk.reader.period_number() > self.reader.period_number() + MAX_PERIODS {
                return trial;
            }
            if let Some(time) = walk.time_in_user_code(trial.started) {
                let by_time = self.piece.timeslice_at(time);
                trial.last_start.timeslice = Some(by_time);
                trial.is_refuted |= self.piece.schedule[by_time].thread != walk.running.timeslice().thread;
                trial.pass_over(walk.timeslices_before(by_time));
                return Trial { is_anchored: true, ..trial };
            }
            if let Some((TraceEvent::End, stamp)) = walk.reader.due_event() {
                trial.pass_over(walk.timeslices_before(self.piece.timeslice_at(Tsc::order(stamp.time))));
                return trial;
            }
            if !walk.step(blocks, &mut Discard) {
                return trial;
            }
        }
    }

    /// A timestamp that has come while the flow went on, since it `started`.
    fn time_in_user_code(&self, started: Option<Tsc>) -> Option<Tsc> {
        match (&self.state, self.reader.due_event()) {
            (State::At(_), Some((TraceEvent::Sync(Some(_)), stamp))) => stamp.time,
            (State::At(_), _) => self.reader.stamp().time.filter(|&now| Some(now) > started),
            _ => None,
        }
    }

    /// How many timeslices of other threads with user code lie between the running one's and `timeslice`.
    fn timeslices_before(&self, timeslice: usize) -> usize {
        if !matches!(self.state, State::At(_) | State::Paused(_)) || timeslice <= self.running.index() + 1 {
            return 0;
        }
        let timeslices = &self.piece.schedule[self.running.index()..=timeslice];
        let timeslices =
            timeslices.chunk_by(|a, b| a.thread == b.thread).filter(|timeslice| !timeslice[0].space.is_empty());
        timeslices.count().saturating_sub(2)
    }
}
