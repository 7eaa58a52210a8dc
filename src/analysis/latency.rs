//! How long single calls of some functions take.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::code::{Catalog, Function, FunctionId, Pattern};
use crate::profile::{ByFunction, Matcher, as_text};
use crate::pt::clock::Conversion;
use crate::stacks::{Call, Observer, Outcome, ThreadInfo};
use crate::stream::ProbedCall;
use crate::units::{Nanos, ObjectAddress, Pid, Tid};

/// How many of a function's slowest calls are kept, and how many of the oldest that are still open.
const SLOWEST: usize = 10;
/// Past this many distinct durations, further ones keep only their ten leading bits.
const MAX_DISTINCT: usize = 1 << 20;

/// By the nearest-rank method, so each is a duration that occurred.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Percentiles {
    pub p50_ns: Nanos,
    pub p90_ns: Nanos,
    pub p99_ns: Nanos,
    pub max_ns: Nanos,
}

#[derive(Clone, Debug, Serialize)]
pub struct Bucket {
    pub from_ns: Nanos,
    pub to_ns: Nanos,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct SingleCall {
    pub function: String,
    pub pid: Pid,
    pub tid: Tid,
    pub comm: String,
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    pub duration_ns: Nanos,
    /// `None` if the records do not say.
    pub off_cpu_ns: Option<Nanos>,
}

/// How many calls have no duration, by their [`Outcome`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Untimed {
    pub gap: u64,
    pub edge: u64,
    pub open: u64,
    pub stack_switch: u64,
}

impl Untimed {
    pub fn add(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Ended => {}
            Outcome::Gap => self.gap += 1,
            Outcome::Edge => self.edge += 1,
            Outcome::Open => self.open += 1,
            Outcome::Switch => self.stack_switch += 1,
        }
    }

    pub fn merge(&mut self, other: Untimed) {
        self.gap += other.gap;
        self.edge += other.edge;
        self.open += other.open;
        self.stack_switch += other.stack_switch;
    }

    pub fn total(self) -> u64 {
        self.gap + self.edge + self.open + self.stack_switch
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Latency {
    pub function: String,
    /// The other names whose calls these are.
    pub aliases: Vec<String>,
    pub object: String,
    #[serde(serialize_with = "as_text")]
    pub address: ObjectAddress,
    /// How many calls were seen from entry to exit. The times are of these calls alone, but for the longest elapsed.
    pub count: u64,
    /// The function's other calls.
    pub incomplete: u64,
    pub untimed: Untimed,
    #[serde(flatten)]
    pub elapsed: Percentiles,
    /// Whether there are untimed calls. The maximum is then the longest time for which any call is known to have been
    /// open.
    pub max_is_lower_bound: bool,
    /// Both are `None` if the records do not say when threads were off the CPUs.
    pub on_cpu: Option<Percentiles>,
    pub off_cpu: Option<Percentiles>,
    pub histogram: Vec<Bucket>,
    pub slowest: Vec<SingleCall>,
    /// The oldest of the calls that were still open. Each has its age as its duration.
    pub still_open: Vec<SingleCall>,
    /// The longest of the other untimed calls. Each has its least duration.
    pub longest_untimed: Vec<SingleCall>,
}

impl SingleCall {
    pub fn new(call: &Call, info: &mut ThreadInfo<'_>, clock: Conversion) -> SingleCall {
        SingleCall {
            function: info.catalog.function(call.function).label(),
            pid: info.thread.pid.own(),
            tid: info.thread.tid.own(),
            comm: info.name.to_owned(),
            start_ns: clock.nanos(call.start).unwrap_or_default(),
            end_ns: clock.nanos(call.end).unwrap_or_default(),
            duration_ns: clock.span(call.age().unwrap_or_default()),
            off_cpu_ns: call.off_cpu.map(|ticks| clock.span(ticks)),
        }
    }

    /// With the duration that probes have found. `traced` is what the trace has of the same call.
    pub fn of_probes(probed: &ProbedCall, traced: Option<&SingleCall>) -> SingleCall {
        SingleCall {
            function: probed.function.clone(),
            pid: probed.pid,
            tid: probed.tid,
            comm: traced.map_or_else(|| format!("thread {}", probed.tid), |call| call.comm.clone()),
            start_ns: traced.map_or(probed.start_ns, |call| call.start_ns),
            end_ns: traced.map_or(probed.end_ns, |call| call.end_ns.max(probed.end_ns)),
            duration_ns: probed.duration(),
            off_cpu_ns: traced.and_then(|call| Some(call.off_cpu_ns?.min(probed.duration()))),
        }
    }
}

/// How often each duration occurred.
#[derive(Debug, Default)]
pub struct Spread(FxHashMap<u64, u64>);

impl Spread {
    pub fn add(&mut self, Nanos(span): Nanos) {
        let dropped = if self.0.len() < MAX_DISTINCT { 0 } else { span.max(1).ilog2().saturating_sub(9) };
        *self.0.entry(span >> dropped << dropped).or_default() += 1;
    }

    pub fn merge(&mut self, other: Spread) {
        for (span, count) in other.0 {
            *self.0.entry(span).or_default() += count;
        }
    }

    pub fn count(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn percentiles(&self) -> Percentiles {
        // For each duration, how many are no longer than it.
        let mut ranks: BTreeMap<u64, u64> = self.0.iter().map(|(&span, &count)| (span, count)).collect();
        let mut count = 0;
        for rank in ranks.values_mut() {
            count += *rank;
            *rank = count;
        }
        let at = |percent: u64| {
            Nanos(ranks.iter().find(|&(_, &rank)| 100 * rank >= count * percent).map_or(0, |(&span, _)| span))
        };
        Percentiles { p50_ns: at(50), p90_ns: at(90), p99_ns: at(99), max_ns: at(100) }
    }

    /// Buckets with bounds of 1, 2, 5, 10 and so on, from the first that holds a call to the last.
    fn histogram(&self) -> Vec<Bucket> {
        let bounds: Vec<u64> = [0]
            .into_iter()
            .chain((0..19).flat_map(|power| [1, 2, 5].map(|step| step * 10_u64.pow(power))))
            .chain([u64::MAX])
            .collect();
        let mut buckets: Vec<Bucket> =
            bounds.windows(2).map(|pair| Bucket { from_ns: Nanos(pair[0]), to_ns: Nanos(pair[1]), count: 0 }).collect();
        for (span, count) in &self.0 {
            buckets[bounds[1..bounds.len() - 1].partition_point(|bound| bound <= span)].count += count;
        }
        // Calls shorter than the clock's step measure zero.
        // The empty buckets between zero and the step are left out too.
        let first = (1..buckets.len()).find(|&index| buckets[index].count != 0).unwrap_or(usize::MAX);
        let last = buckets.iter().rposition(|bucket| bucket.count != 0).unwrap_or(0);
        let used = |(index, bucket): &(usize, Bucket)| bucket.count != 0 || (first..=last).contains(index);
        buckets.into_iter().enumerate().filter(used).map(|(_, bucket)| bucket).collect()
    }
}

/// The calls of one function.
#[derive(Debug, Default)]
struct Calls {
    untimed: Untimed,
    elapsed: Spread,
    on_cpu: Spread,
    off_cpu: Spread,
    slowest: Vec<SingleCall>,
    still_open: Vec<SingleCall>,
    longest_untimed: Vec<SingleCall>,
}

impl Calls {
    /// Whether the time of each timed call is known on and off the CPU.
    fn is_split(&self) -> bool {
        self.off_cpu.count() == self.elapsed.count()
    }
}

/// The observer that times the calls of the functions that a pattern names.
#[derive(Debug)]
pub struct Latencies {
    pub matcher: Matcher,
    pub(super) clock: Conversion,
    functions: ByFunction<Calls>,
    /// By function, the longest call that probes have timed.
    probed: FxHashMap<String, Nanos>,
}

impl Latencies {
    pub fn new(pattern: Pattern, clock: Conversion) -> Latencies {
        Latencies {
            matcher: Matcher::new(pattern),
            clock,
            functions: ByFunction::default(),
            probed: FxHashMap::default(),
        }
    }

    /// Gives a function that has run a summary, even if no call of it was seen. A cold part never has one.
    pub fn include(&mut self, id: FunctionId, catalog: &mut Catalog) {
        if !catalog.function(id).is_cold_part {
            self.functions.of(id, catalog);
        }
    }

    fn elapsed(&self, function: &Function, calls: &Calls) -> Percentiles {
        let timed = calls.elapsed.percentiles();
        let untimed = calls.still_open.iter().chain(&calls.longest_untimed).map(|call| call.duration_ns);
        let by_probes = self.probed.get(&function.label()).filter(|_| calls.untimed.total() != 0).copied();
        Percentiles { max_ns: untimed.chain(by_probes).fold(timed.max_ns, Ord::max), ..timed }
    }

    /// For each function, the most called first.
    pub fn summary(&self) -> Vec<Latency> {
        let summarise = |(function, calls): &(Arc<Function>, Calls)| Latency {
            function: function.label(),
            aliases: function.alias_names(),
            object: function.object.clone(),
            address: function.address,
            count: calls.elapsed.count(),
            incomplete: calls.untimed.total(),
            untimed: calls.untimed,
            elapsed: self.elapsed(function, calls),
            max_is_lower_bound: calls.untimed.total() != 0,
            on_cpu: calls.is_split().then(|| calls.on_cpu.percentiles()),
            off_cpu: calls.is_split().then(|| calls.off_cpu.percentiles()),
            histogram: calls.elapsed.histogram(),
            slowest: calls.slowest.clone(),
            still_open: calls.still_open.clone(),
            longest_untimed: calls.longest_untimed.clone(),
        };
        let mut all: Vec<Latency> = self.functions.all.iter().map(summarise).collect();
        all.sort_by(|a, b| {
            (b.count, &a.function, &a.object, a.address).cmp(&(a.count, &b.function, &b.object, b.address))
        });
        all
    }
}

impl Observer for Latencies {
    fn probed_call(&mut self, call: &ProbedCall) {
        let longest = self.probed.entry(call.function.clone()).or_default();
        *longest = call.duration().max(*longest);
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if !self.matcher.matches(call.function, info.catalog) {
            return;
        }
        let calls = self.functions.of(call.function, info.catalog);
        let elapsed = self.clock.span(call.age().unwrap_or_default());
        calls.untimed.add(call.outcome);
        let longest = match call.outcome {
            Outcome::Ended => {
                calls.elapsed.add(elapsed);
                if let Some(off_cpu) = call.off_cpu.map(|ticks| self.clock.span(ticks)) {
                    calls.on_cpu.add(elapsed - off_cpu);
                    calls.off_cpu.add(off_cpu);
                }
                &mut calls.slowest
            }
            Outcome::Open => &mut calls.still_open,
            Outcome::Gap | Outcome::Edge | Outcome::Switch => &mut calls.longest_untimed,
        };
        // Of two that are equally long, the earlier goes first, in whatever order they are reported.
        let start = self.clock.nanos(call.start).unwrap_or_default();
        let rank = longest.partition_point(|other| (other.duration_ns, start) >= (elapsed, other.start_ns));
        if rank < SLOWEST {
            longest.insert(rank, SingleCall::new(call, info, self.clock));
            longest.truncate(SLOWEST);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_the_nearest_rank() {
        let mut spread = Spread::default();
        for span in 1..=200 {
            spread.add(Nanos(span));
        }
        let Percentiles { p50_ns, p90_ns, p99_ns, max_ns } = spread.percentiles();
        assert_eq!([p50_ns, p90_ns, p99_ns, max_ns], [100, 180, 198, 200].map(Nanos));
        assert_eq!(
            spread.histogram().iter().map(|bucket| bucket.count).collect::<Vec<_>>(),
            [1, 3, 5, 10, 30, 50, 100, 1]
        );
    }
}
