//! Settles which candidates are hits, and saves those, on the thread `pt-save`.
//!
//! A call can end where there is no probe: by an exception, a `longjmp` or a tail call. So its trace has the last word.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::End;
use super::condition::Condition;
use super::finder::Finder;
use super::watched::Watched;
use crate::analysis::SingleCall;
use crate::code::Function;
use crate::recording::{Destination, Written, join_snapshots};
use crate::session::{HistoryCut, Recording};
use crate::stacks::{Outcome, Selection};
use crate::stream::{ProbedCall, Record, Setup};
use crate::units::{Nanos, Tid};

/// A hit that has been saved while still open is saved again if its call ends within this much longer.
pub const COMPLETION_WAIT: Nanos = Nanos(10_000_000_000);

/// A call that has met the condition.
#[derive(Debug)]
pub struct Hit {
    pub call: SingleCall,
    pub length: Length,
    /// Empty unless a probe saw it begin.
    pub arguments: Vec<u64>,
    /// Whether probes saw more of it than its trace has.
    pub has_gap: bool,
    /// For how long its end is waited for, if it is still open and may end.
    pub awaited_for: Option<Nanos>,
    pub resolution: Option<Nanos>,
}

/// What the duration of a hit is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    Timed,
    AtLeast,
    StillOpen,
    /// It was still open, and has been timed since.
    Completed,
}

/// Hears of each hit once it has been saved.
pub type OnHit = dyn Fn(&Hit, &Result<(PathBuf, Written)>) + Sync;

/// A call that has passed the limit, unless it ended where no probe saw that.
#[derive(Debug)]
pub struct Candidate {
    pub function: Arc<Function>,
    pub call: ProbedCall,
    pub end: End,
    /// Whether it may go on in another thread than it began in.
    pub can_move: bool,
    /// Some calls within the limit, to compare it with.
    pub ordinary: Vec<ProbedCall>,
    /// Whether it has been a candidate before, while it was open. If it has not returned now, it will not be again.
    pub is_sequel: bool,
    /// Whether a sequel will come. There is none once its thread or the tracing has ended.
    pub may_end: bool,
}

pub enum Find {
    Decoded(Hit, HistoryCut),
    Probed(Candidate, HistoryCut),
    /// Too many others were waiting to be saved.
    Dropped(Candidate),
    /// The calls that the probes have seen, and that were no candidates.
    Rest(Watched),
}

pub struct Hits<'a> {
    setup: Setup,
    condition: &'a Condition,
    jobs: NonZeroUsize,
    wanted: u32,
    output: &'a Path,
    on_hit: &'a OnHit,
    watched: Watched,
    /// The hits that have been saved while still open, by their thread and their start.
    incomplete: FxHashMap<(Tid, Nanos), PathBuf>,
    /// The calls that the probes had as open, and whose trace has shown their end. Their sequels must not count again.
    timed_early: FxHashSet<(Tid, Nanos)>,
}

impl<'a> Hits<'a> {
    pub fn new(
        setup: &Setup,
        condition: &'a Condition,
        jobs: NonZeroUsize,
        wanted: u32,
        output: &'a Path,
        on_hit: &'a OnHit,
    ) -> Hits<'a> {
        Hits {
            setup: setup.clone(),
            condition,
            jobs,
            wanted,
            output,
            on_hit,
            watched: Watched::default(),
            incomplete: FxHashMap::default(),
            timed_early: FxHashSet::default(),
        }
    }

    /// Calls `end` once the last hit is complete.
    pub fn run(mut self, finds: impl Iterator<Item = Find>, end: impl Fn()) -> Watched {
        for find in finds {
            let is_wanted = self.watched.hits < self.wanted;
            let (hit, setup, records) = match find {
                Find::Probed(sequel, cut) if sequel.is_sequel => {
                    self.complete(sequel, Some(cut), &end);
                    continue;
                }
                Find::Dropped(sequel) if sequel.is_sequel => {
                    self.complete(sequel, None, &end);
                    continue;
                }
                Find::Decoded(hit, cut) if is_wanted => {
                    let records = cut.wait().map(|records| record_of(&hit).into_iter().chain(records).collect());
                    (hit, cut.setup, records)
                }
                Find::Probed(candidate, cut) if is_wanted => {
                    let key = (candidate.call.tid, candidate.call.start_ns);
                    let (Some(hit), records) = self.examine(candidate, &cut) else { continue };
                    if hit.awaited_for.is_some() {
                        self.incomplete.insert(key, self.path(self.watched.hits + 1));
                    }
                    (hit, cut.setup, records)
                }
                Find::Probed(Candidate { function, call, end, .. }, _)
                | Find::Dropped(Candidate { function, call, end, .. }) => {
                    self.watched.count_unsaved(&function, end, call.duration(), self.condition.limit());
                    continue;
                }
                Find::Rest(rest) => {
                    self.watched.add(rest);
                    continue;
                }
                Find::Decoded(..) => continue,
            };
            self.watched.hits += 1;
            if self.watched.hits == self.wanted && self.incomplete.is_empty() {
                end();
            }
            let path = self.path(self.watched.hits);
            let saved =
                records.and_then(|records| HistoryCut::save_records(&setup, &records, Destination::prepare(&path)?));
            self.watched.has_failed |= saved.is_err();
            (self.on_hit)(&hit, &saved);
        }
        self.watched
    }

    /// Gives the records to save too.
    fn examine(&mut self, candidate: Candidate, cut: &HistoryCut) -> (Option<Hit>, Result<Vec<Record>>) {
        let calls =
            [&candidate.call].into_iter().chain(&candidate.ordinary).map(|call| Record::Call(call.clone().into()));
        let records: Result<Vec<Record>> = cut.wait().map(|records| calls.chain(records).collect());
        let traced = records.as_ref().ok().and_then(|records| self.find(&candidate, &cut.setup, records));
        (self.judge(candidate, traced), records)
    }

    /// Saves the hit of `candidate` again, if that has been saved while it was open, and has returned since.
    fn complete(&mut self, candidate: Candidate, cut: Option<HistoryCut>, end: impl Fn()) {
        let key = (candidate.call.tid, candidate.call.start_ns);
        if self.timed_early.remove(&key) {
            return;
        }
        let path = self.incomplete.remove(&key);
        if path.is_some() && self.watched.hits == self.wanted && self.incomplete.is_empty() {
            end();
        }
        match (path.as_ref().zip(cut), candidate.end) {
            (Some((path, cut)), End::Returned) => {
                if let (Some(hit), records) = self.examine(Candidate { end: End::ReturnedLate, ..candidate }, &cut) {
                    let replace = |records: Vec<Record>| {
                        HistoryCut::save_records(&cut.setup, &records, Destination::in_place_of(path)?)
                    };
                    (self.on_hit)(&Hit { length: Length::Completed, ..hit }, &records.and_then(replace));
                }
            }
            (None, End::Returned) => {
                let limit = self.condition.limit();
                self.watched.count_unsaved(&candidate.function, End::ReturnedLate, candidate.call.duration(), limit);
            }
            _ => {}
        }
    }

    /// That of the hit with this `number`, from 1 on.
    fn path(&self, number: u32) -> PathBuf {
        // This drops a trailing slash, which the number must not follow.
        let mut path = self.output.components().as_path().as_os_str().to_owned();
        if number > 1 {
            path.push(format!(".{number}"));
        }
        path.into()
    }

    /// The call as its trace has it. The other threads' trace is there for its waits, and can be far more.
    fn find(&self, candidate: &Candidate, setup: &Setup, records: &[Record]) -> Option<(SingleCall, Outcome)> {
        let mut finder = Finder::new(self.condition.function.clone(), &candidate.call, candidate.can_move, setup)?;
        let tids = Vec::from_iter((!candidate.can_move).then_some(candidate.call.tid));
        let recording = Recording::of(setup.clone(), join_snapshots(records.to_vec()).collect());
        let own = recording.selecting(Selection { tids, ..Selection::default() });
        own.without_callers().decode(self.jobs, finder.detail.clone(), &mut finder);
        finder.finish()
    }

    /// Counts the candidate, and says what kind of hit it is, if any.
    fn judge(&mut self, candidate: Candidate, traced: Option<(SingleCall, Outcome)>) -> Option<Hit> {
        let Candidate { function, call: probed, end, may_end, .. } = candidate;
        let (limit, resolution) = (self.condition.limit(), self.setup.resolution());
        let is_slow = |call: &SingleCall| self.condition.longer_than.is_none_or(|limit| call.duration_ns > limit);
        let has_gap =
            resolution.is_some() && !matches!(traced, Some((_, Outcome::Ended | Outcome::Open | Outcome::Switch)));
        let by_probes = SingleCall::of_probes(&probed, traced.as_ref().map(|(call, _)| call));
        let seen = self.watched.of(&function);
        let (call, length) = match (end, traced) {
            // The RET that a probe saw can be a later call's, with the same stack pointer and return address.
            (_, Some((call, Outcome::Ended))) if !probed.has_ended || call.duration_ns < probed.duration() => {
                seen.count(if end == End::ReturnedLate { end } else { End::Returned }, call.duration_ns, limit);
                self.timed_early.extend(may_end.then_some((probed.tid, probed.start_ns)));
                (Some(call).filter(is_slow)?, Length::Timed)
            }
            (_, traced) => {
                seen.count(end, probed.duration(), limit);
                match end {
                    End::Returned | End::ReturnedLate => (by_probes, Length::Timed),
                    End::Open => (by_probes, Length::StillOpen),
                    End::Unseen | End::Lost => (traced.map(|(call, _)| call).filter(is_slow)?, Length::AtLeast),
                    End::Repeated => return None,
                }
            }
        };
        let awaited_for = (may_end && length == Length::StillOpen).then_some(COMPLETION_WAIT);
        Some(Hit { call, length, arguments: probed.arguments, has_gap, awaited_for, resolution })
    }
}

/// The record that says which call is the hit, for one that was found by decoding. It cannot say "at least".
fn record_of(Hit { call, length, .. }: &Hit) -> Option<Record> {
    let SingleCall { function, pid, tid, start_ns, end_ns, .. } = call.clone();
    let has_ended = *length != Length::StillOpen;
    let call = ProbedCall { function, pid, tid, start_ns, end_ns, has_ended, arguments: Vec::new() };
    (*length != Length::AtLeast).then(|| Record::Call(call.into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::{Name, Pattern, Role, Space};
    use crate::pt::config::Config;
    use crate::units::{ObjectAddress, Pid};

    /// That of one call, which has been watched until `end_ns`.
    fn candidate(end: End, end_ns: Nanos) -> Candidate {
        let function = Function {
            name: Name::plain("f".to_owned()),
            aliases: Vec::new(),
            object: "app".into(),
            build_id: None,
            address: ObjectAddress(0),
            section: None,
            space: Space::User,
            role: Role::Ordinary,
            is_cold_part: false,
            is_inlined: false,
            is_unwatched: false,
            is_hidden: false,
        };
        let (has_ended, start_ns, arguments) = (end == End::Returned, Nanos(1), Vec::new());
        Candidate {
            call: ProbedCall { function: "f".into(), pid: Pid(1), tid: Tid(1), start_ns, end_ns, has_ended, arguments },
            function: function.into(),
            end,
            can_move: false,
            ordinary: Vec::new(),
            is_sequel: has_ended,
            may_end: !has_ended,
        }
    }

    #[test]
    fn an_open_call_that_ends_before_its_trace_is_cut_is_counted_once() {
        let setup = Setup::new(Config::minimal(), String::new());
        let condition = Condition { function: Pattern::exact("f"), longer_than: Some(Nanos(10)) };
        let mut hits = Hits::new(&setup, &condition, NonZeroUsize::MIN, 1, Path::new("unused"), &|_, _| {});
        let sequel = candidate(End::Returned, Nanos(300));
        let traced = (SingleCall::of_probes(&sequel.call, None), Outcome::Ended);
        assert_eq!(hits.judge(candidate(End::Open, Nanos(200)), Some(traced)).unwrap().length, Length::Timed);
        hits.complete(sequel, None, || {});
        assert_eq!(
            (hits.watched.functions.values().map(|seen| seen.calls()).sum::<u64>(), hits.watched.dropped),
            (1, 0)
        );
    }
}
