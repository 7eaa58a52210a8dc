//! Decides `diff --fail-above`, where the two recordings prove an answer.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde::Serialize;

use crate::profile::{Profile, Report};
use crate::pt::config::Filter;
use crate::stream::{CommandEnd, Cpus, Gap, Switches, TraceMode};

/// Code in a gap is taken to retire instructions at most so many times as fast as the fastest function that was seen.
const RATE_MARGIN: f64 = 4.0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case", tag = "outcome")]
pub enum Verdict {
    Pass,
    Fail,
    Undecided { reasons: Vec<String> },
}

/// What the verdict needs of one recording.
#[derive(Debug)]
pub struct Side {
    instructions: u64,
    /// How many more it may have run. `None` if there is no bound.
    unseen: Option<u64>,
    /// What it has traced. Each entry is a noun that both sides must have, or neither.
    scope: BTreeSet<String>,
    /// `None` if it is not recorded.
    status: Option<i32>,
    /// Why it is not a whole run, as a predicate.
    flaw: Option<String>,
}

impl Side {
    pub fn new(profile: &Profile, report: &Report) -> Side {
        let Profile { setup, selection, .. } = profile;
        let has_kernel = selection.spaces.is_empty() || selection.spaces.iter().any(|space| space.name() != "user");
        // What the user has paused tracing for is not meant to count.
        let (pauses, gaps): (Vec<&Gap>, Vec<&Gap>) = report.gaps.iter().partition(|gap| gap.is_requested_pause());
        let regions = selection.patterns_under(setup).into_iter().map(|pattern| format!("--under {:?}", pattern.text));
        // Another build has the same function at other addresses, so those count only where the names are not known.
        let filters = match &setup.filter_names[..] {
            [] => Vec::from_iter(
                setup
                    .filters
                    .iter()
                    .map(|filter| format!("the filter {:?}", Filter::notation(std::slice::from_ref(filter)))),
            ),
            names => names.iter().map(|name| format!("--filter {name:?}")).collect(),
        };
        let scope = [
            (setup.traces_kernel && has_kernel).then(|| "the kernel's trace".into()),
            // perf takes the switches of whole CPUs even for one command, so only our own recordings tell.
            (setup.switches == Switches::CpuWide && profile.command_end.is_some())
                .then(|| "the trace of whole CPUs".into()),
            (!pauses.is_empty()).then(|| "pauses that were asked for".into()),
        ];
        let signal_name = |signal| Signal::try_from(signal).map_or("a signal", Signal::as_str);
        let flaw = match profile.command_end {
            Some(CommandEnd::Killed { signal }) => Some(format!("was ended by {}", signal_name(signal))),
            _ if report.crash.is_some() => Some("has a process that crashed".into()),
            Some(CommandEnd::CutShort) => Some("was cut short before its command ended".into()),
            None if profile.threads.values().any(|thread| !thread.has_exited) => {
                Some("does not reach the end of its threads".into())
            }
            _ if setup.mode == TraceMode::Snapshots => Some("holds only snapshots".into()),
            _ if setup.cpus == Cpus::Some => Some("holds only some CPUs".into()),
            _ if report.totals.instructions == 0 => Some("has no instructions to compare".into()),
            _ => None,
        };
        Side {
            instructions: report.totals.instructions,
            unseen: in_gaps(&gaps, report).map(|lost| lost.saturating_add(report.totals.undecided_instructions)),
            scope: scope.into_iter().flatten().chain(regions).chain(filters).collect(),
            status: if let Some(CommandEnd::Exited { status }) = profile.command_end { Some(status) } else { None },
            flaw,
        }
    }

    fn most(&self) -> f64 {
        self.unseen.map_or(f64::INFINITY, |unseen| self.instructions as f64 + unseen as f64)
    }
}

/// The most instructions that `gaps` can hold. `None` if the length of one or the speed of the code is not known.
fn in_gaps(gaps: &[&Gap], report: &Report) -> Option<u64> {
    if gaps.is_empty() {
        return Some(0);
    }
    // Each end of a gap is known only to the clock's resolution.
    let slack = 2.0 * report.resolution_ns?.0 as f64;
    let time: Option<f64> = gaps.iter().map(|gap| Some(gap.target_time()?.0 as f64 + slack * gap.count as f64)).sum();
    // The time of a brief function says little of its speed.
    let timed = || report.functions.iter().filter_map(|function| Some((function.instructions, function.self_ns?.0)));
    let all: u64 = timed().map(|(_, time)| time).sum();
    let whole = (report.totals.instructions, all);
    let rates = timed().filter(|&(_, time)| time >= all / 100).chain([whole]).filter(|&(_, time)| time != 0);
    let fastest = rates.map(|(instructions, time)| instructions as f64 / time as f64).reduce(f64::max)?;
    Some((time? * fastest * RATE_MARGIN).ceil() as u64)
}

/// Whether the instructions have grown by more than `percent`.
pub fn verdict(old: &Side, new: &Side, percent: f64) -> Verdict {
    let mut reasons = Vec::new();
    for (name, side, other) in [("OLD", old, new), ("NEW", new, old)] {
        reasons.extend(side.flaw.iter().map(|flaw| format!("{name} {flaw}")));
        reasons.extend(side.scope.difference(&other.scope).map(|noun| format!("only {name} has {noun}")));
    }
    // A side that does not record its status is taken to have succeeded.
    let [old_status, new_status] = [old, new].map(|side| side.status.unwrap_or(0));
    if reasons.is_empty() && old_status != new_status {
        reasons.push(format!("OLD exited with status {old_status}, and NEW with {new_status}"));
    }
    let is_past = |old: f64, new: f64| 100.0 * (new - old) > percent * old;
    if !reasons.is_empty() {
        Verdict::Undecided { reasons }
    } else if old.unseen.is_some() && is_past(old.most(), new.instructions as f64) {
        Verdict::Fail
    } else if !is_past(old.instructions as f64, new.most()) {
        Verdict::Pass
    } else {
        let doubt = |(name, side): (&str, &Side)| match side.unseen {
            Some(0) => None,
            Some(unseen) => Some(format!("gaps or unknown callers in {name} may hide {unseen} instructions")),
            None => Some(format!("{name} has a gap that may hide any number of instructions")),
        };
        Verdict::Undecided { reasons: [("OLD", old), ("NEW", new)].into_iter().filter_map(doubt).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a limit of 2%. Each side is its instructions, and how many more it may have run.
    fn outcome(old: (u64, Option<u64>), new: (u64, Option<u64>)) -> &'static str {
        let side = |(instructions, unseen)| Side { instructions, unseen, scope: [].into(), status: None, flaw: None };
        match verdict(&side(old), &side(new), 2.0) {
            Verdict::Pass => "pass",
            Verdict::Fail => "fail",
            Verdict::Undecided { .. } => "undecided",
        }
    }

    #[test]
    fn what_was_not_seen_matters_only_if_it_could_change_the_verdict() {
        let exact = |instructions| (instructions, Some(0));
        assert_eq!([1020, 1021].map(|new| outcome(exact(1000), exact(new))), ["pass", "fail"]);
        assert_eq!([20, 21].map(|more| outcome(exact(1000), (1000, Some(more)))), ["pass", "undecided"]);
        assert_eq!([78, 79].map(|more| outcome((1000, Some(more)), exact(1100))), ["fail", "undecided"]);
        assert_eq!([1000, 2000].map(|new| outcome(exact(1000), (new, None))), ["undecided", "fail"]);
        assert_eq!([1000, 2000].map(|new| outcome((1000, None), exact(new))), ["pass", "undecided"]);
    }
}
