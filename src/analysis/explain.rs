//! Compares a function's slowest call with a typical one, to show where the extra time went.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::account::{Account, Kind, SCREENFUL, Spent, Suspension, WaitSum};
use super::chain::Link;
use super::explanation::{CallCost, Explainer, Waiting};
use super::goroutines::Parked;
use super::latency::{SingleCall, Spread, Untimed};
use super::probed::ProbedCalls;
use super::stack_views::StackFrame;
use crate::code::kernel_names::{Vector, is_fred_entry, vector_of};
use crate::code::{Catalog, FunctionId, Pattern};
use crate::flow::Pause;
use crate::profile::{ByFunction, Matcher};
use crate::pt::clock::Conversion;
use crate::stacks::{Activity, Boundary, Call, Edge, Node, Observer, Outcome, Serial, Slice, ThreadInfo, Tree, Wait};
use crate::stream::ProbedCall;
use crate::units::{Nanos, Thread, Ticks};

/// Between this many calls and twice as many are kept, evenly spaced. The one nearest the median is the typical call.
const SAMPLES: usize = 128;

/// One place at which the slowest call took longer than the typical one.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Difference {
    /// The stack from the compared function to where the time went. It stops early at a function that the typical call
    /// never reached.
    pub path: Vec<String>,
    /// Whether the typical call never reached the end of `path`. The times then include all callees.
    pub is_new: bool,
    pub slow_ns: Nanos,
    pub typical_ns: Nanos,
    /// What `slow_ns` went to.
    pub kinds: BTreeMap<Kind, Nanos>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// The timed calls of the function that has the slowest.
    pub calls: u64,
    /// Its other calls. One of them is the slowest if it is known to have lasted longer than any timed one.
    pub untimed: Untimed,
    /// The other functions that the name matches.
    pub others: Vec<String>,
    pub slowest: SingleCall,
    /// Whether that had not ended. It is then among the untimed, and has its age as its duration.
    pub slowest_is_open: bool,
    /// Whether it is among the untimed, so that it took at least its duration.
    pub slowest_is_lower_bound: bool,
    /// `None` if there is only one call.
    pub typical: Option<SingleCall>,
    /// The largest first.
    pub differences: Vec<Difference>,
    pub tree: Vec<CallCost>,
    pub waits: Vec<Waiting>,
    /// The longest wait of its coroutine, if that is a tenth of the extra time.
    #[serde(skip)]
    pub longest_park: Option<Parked>,
    /// What has ended that wait, once it has been followed.
    pub parked: Option<Link>,
    /// A screenful of the calls within the slowest take this long or more. `None` if they all fit.
    #[serde(skip)]
    pub screenful: Option<Nanos>,
}

/// A call that is being followed.
#[derive(Debug)]
struct Breakdown {
    function: FunctionId,
    call: Serial,
    /// The contexts of its own slice and of those above it.
    path: Vec<Node>,
    /// Until it is resumed again.
    suspended: Option<Suspension>,
    account: Account,
}

impl Breakdown {
    fn innermost(&self) -> Node {
        self.path[self.path.len() - 1]
    }

    fn enter(&mut self, node: Node, slice: &Slice) {
        self.path.push(node);
        self.account.work.entry(node).or_default().calls += u64::from(slice.opening == Boundary::Seen);
    }
}

#[derive(Clone, Debug)]
struct Sample {
    serial: Serial,
    call: SingleCall,
    outcome: Outcome,
    account: Account,
}

/// The calls of one function.
#[derive(Debug, Default)]
struct Samples {
    spread: Spread,
    count: u64,
    untimed: Untimed,
    slowest: Option<Sample>,
    kept: Vec<Sample>,
    /// One call in two to the power of this is kept.
    halvings: u32,
}

/// The observer that keeps the calls to compare. In a recursion, only the outermost call counts.
#[derive(Debug)]
pub struct Comparer {
    matcher: Matcher,
    clock: Conversion,
    /// The stacks above those calls, so that it does not matter what lies beneath them.
    tree: Tree,
    on_threads: FxHashMap<Thread, Vec<Breakdown>>,
    /// The calls that have left their thread, and have yet to be reported or resumed.
    waiting: FxHashMap<Serial, Breakdown>,
    functions: ByFunction<Samples>,
    probed: ProbedCalls,
}

impl Observer for Comparer {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let edge = Edge::call(slice.function);
        let open = self.on_threads.entry(info.thread).or_default();
        for breakdown in open.iter_mut() {
            let caller = breakdown.innermost();
            let parent = slice.marker.map_or(caller, |marker| self.tree.child(caller, Edge::marker(marker)));
            breakdown.enter(self.tree.child(parent, edge), slice);
        }
        let Some((call, _)) = slice.call.filter(|_| self.matcher.matches(slice.function, info.catalog)) else { return };
        self.probed.enter(slice, info);
        let is_outermost = slice.opening == Boundary::Seen && open.iter().all(|other| other.function != slice.function);
        let new = || Breakdown {
            function: slice.function,
            call,
            path: Vec::new(),
            suspended: None,
            account: Account::default(),
        };
        let Some(mut breakdown) = self.waiting.remove(&call).or_else(|| is_outermost.then(new)) else { return };
        if let Some(suspension) = breakdown.suspended.take() {
            breakdown.account.park(suspension, slice.start);
        }
        breakdown.enter(self.tree.child(Node::TOP, edge), slice);
        open.push(breakdown);
    }

    fn spend(&mut self, activity: Activity, ticks: Ticks, instructions: u64, info: &mut ThreadInfo<'_>) {
        for breakdown in self.on_threads.get_mut(&info.thread).into_iter().flatten() {
            let node = breakdown.innermost();
            breakdown.account.spend(node, Ok(activity), ticks);
            breakdown.account.work.entry(node).or_default().instructions += instructions;
        }
    }

    fn wait(&mut self, wait: &Wait, info: &mut ThreadInfo<'_>) {
        for breakdown in self.on_threads.get_mut(&info.thread).into_iter().flatten() {
            let (key, sum) = ((breakdown.innermost(), wait.reason.clone()), WaitSum::of(wait));
            breakdown.account.waits.entry(key).and_modify(|all| all.add(&sum)).or_insert(sum);
        }
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let Some(open) = self.on_threads.get_mut(&info.thread) else { return };
        for breakdown in open.iter_mut() {
            if !slice.function.is_inlined() {
                breakdown.account.note_slice(Ticks::between(slice.start, slice.end).unwrap_or_default());
            }
            let node = breakdown.path.pop().filter(|_| slice.closing == Boundary::Switch);
            breakdown.suspended =
                breakdown.suspended.or(node.map(|stack| Suspension { stack, thread: info.thread, since: slice.end }));
        }
        self.waiting.extend(open.pop_if(|breakdown| breakdown.path.is_empty()).map(|left| (left.call, left)));
    }

    fn probed_call(&mut self, call: &ProbedCall) {
        self.probed.add(call);
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        let Some(Breakdown { mut account, suspended, .. }) = self.waiting.remove(&call.serial) else { return };
        let samples = self.functions.of(call.function, info.catalog);
        let probed = self.probed.of(call).filter(|_| call.outcome != Outcome::Ended);
        let outcome =
            probed.map_or(call.outcome, |probed| if probed.has_ended { Outcome::Ended } else { Outcome::Open });
        samples.untimed.add(outcome);
        // The return shows which coroutine was resumed.
        let unaccounted = match probed {
            None if outcome != Outcome::Ended => {
                let spent = Ticks(account.spent.values().map(|ticks| ticks.0).sum());
                let rest = call.age().map(|age| Ticks(age.0.saturating_sub(spent.0)));
                let own = self.tree.child(Node::TOP, Edge::call(call.function));
                Some(suspended.map_or((own, Kind::Missing, rest), |left| (left.stack, Kind::Unsettled, rest)))
            }
            None => {
                suspended.into_iter().for_each(|left| account.park(left, call.end));
                None
            }
            Some(probed) => {
                let own = self.tree.child(Node::TOP, Edge::call(call.function));
                let (node, kind, since) =
                    suspended.map_or((own, Kind::Missing, call.end), |left| (left.stack, Kind::Unsettled, left.since));
                Some((node, kind, Ticks::between(since, self.clock.tsc(probed.end_ns))))
            }
        };
        if let Some((node, kind, Some(ticks))) = unaccounted {
            account.spend(node, Err(kind), ticks);
        }
        let duration = probed.map_or(self.clock.span(call.age().unwrap_or_default()), ProbedCall::duration);
        let mut sample = |account| {
            let traced = SingleCall::new(call, info, self.clock);
            let by_probes = probed.map(|probed| SingleCall::of_probes(probed, Some(&traced)));
            Sample { serial: call.serial, call: by_probes.unwrap_or(traced), outcome, account }
        };
        if samples.slowest.as_ref().is_none_or(|slowest| duration > slowest.call.duration_ns) {
            samples.slowest = Some(sample(account.clone()));
        }
        if outcome != Outcome::Ended {
            return;
        }
        samples.spread.add(duration);
        if samples.count.trailing_zeros() >= samples.halvings {
            samples.kept.push(sample(account));
        }
        samples.count += 1;
        if samples.kept.len() == 2 * SAMPLES {
            samples.kept = samples.kept.drain(..).step_by(2).collect();
            samples.halvings += 1;
        }
    }
}

impl Comparer {
    pub fn new(pattern: Pattern, clock: Conversion, resolution: Option<Nanos>) -> Comparer {
        Comparer {
            probed: ProbedCalls::new(clock, resolution),
            matcher: Matcher::new(pattern),
            clock,
            tree: Tree::default(),
            on_threads: FxHashMap::default(),
            waiting: FxHashMap::default(),
            functions: ByFunction::default(),
        }
    }

    /// Compares the calls of the function that has the slowest. `None` if no call of any began in the trace.
    pub fn finish(self, catalog: &mut Catalog) -> Option<Comparison> {
        let mut all = self.functions.all;
        all.sort_by_key(|(function, samples)| {
            (
                samples.slowest.as_ref().map(|slowest| slowest.call.duration_ns),
                samples.untimed.total(),
                function.label(),
            )
        });
        let Samples { spread, count, untimed, slowest, kept, .. } = all.pop().map(|(_, last)| last).unwrap_or_default();
        let slowest = slowest?;
        let median = spread.percentiles().p50_ns;
        let candidates = kept.into_iter().filter(|sample| sample.serial != slowest.serial);
        let typical = candidates.min_by_key(|sample| sample.call.duration_ns.0.abs_diff(median.0));
        let slow = costs(&slowest.account.spent, &self.tree, catalog);
        let usual =
            typical.as_ref().map_or_else(Vec::new, |typical| costs(&typical.account.spent, &self.tree, catalog));
        let reached: BTreeSet<&[Arc<str>]> = usual.iter().flat_map(Spending::prefixes).collect();

        // A path that the typical call never reached has one row. Any other has a row for each kind.
        let mut rows = BTreeMap::<(&[Arc<str>], Option<Kind>), Difference>::new();
        for cost in &slow {
            let unreached = cost.prefixes().skip(1).find(|prefix| !reached.contains(prefix));
            let key = unreached.map_or((&cost.path[..], Some(cost.kind)), |prefix| (prefix, None));
            let span = self.clock.span(cost.ticks);
            let row = rows.entry(key).or_default();
            row.is_new = unreached.is_some();
            row.slow_ns += span;
            let spent = row.kinds.entry(cost.kind).or_default();
            *spent += span;
        }
        for cost in &usual {
            if let Some(row) = rows.get_mut(&(&cost.path[..], Some(cost.kind))) {
                row.typical_ns += self.clock.span(cost.ticks);
            }
        }
        let named = rows
            .into_iter()
            .map(|((path, _), row)| Difference { path: path.iter().map(|name| name.to_string()).collect(), ..row });
        let mut differences: Vec<Difference> = named.filter(|row| row.slow_ns > row.typical_ns).collect();
        differences.sort_by_key(|row| Reverse(row.slow_ns - row.typical_ns));
        let extra = slowest.call.duration_ns - typical.as_ref().map_or(Nanos(0), |typical| typical.call.duration_ns);
        let park = slowest.account.longest_park.as_ref();
        let park = park.filter(|park| self.clock.span(park.time.end - park.time.start).0 > extra.0 / 10);
        let accounts = [Some(&slowest.account), typical.as_ref().map(|typical| &typical.account)];
        let mut explainer = Explainer::new(accounts, &self.tree, catalog, self.clock);
        let longest = &slowest.account.longest;
        let first_left_out = longest.peek().filter(|_| longest.len() > SCREENFUL);
        Some(Comparison {
            tree: explainer.steps(),
            waits: explainer.waits(&slowest.account, accounts[1]),
            longest_park: park.cloned(),
            parked: None,
            screenful: first_left_out.map(|&Reverse(length)| self.clock.span(length) + Nanos(1)),
            calls: count,
            untimed,
            others: all.iter().rev().map(|(function, _)| function.label()).collect(),
            slowest: slowest.call,
            slowest_is_open: slowest.outcome == Outcome::Open,
            slowest_is_lower_bound: slowest.outcome != Outcome::Ended,
            typical: typical.map(|typical| typical.call),
            differences,
        })
    }
}

/// Time that a call spent with one stack, in one way.
struct Spending {
    /// The names of the frames, from the call's own function on.
    path: Vec<Arc<str>>,
    kind: Kind,
    ticks: Ticks,
}

impl Spending {
    /// The shortest first.
    fn prefixes(&self) -> impl Iterator<Item = &[Arc<str>]> {
        (1..=self.path.len()).map(|length| &self.path[..length])
    }
}

/// Where the first fault or interrupt begins in `path`, which is a call's frames from the outermost, and its kind.
fn first_handler(path: &[Arc<str>]) -> Option<(usize, Kind)> {
    let in_kernel = |index: usize| path[index].strip_suffix("_[k]").or(path[index].strip_suffix("_[g]"));
    let (index, vector) = (1..path.len()).find_map(|index| Some((index, vector_of(in_kernel(index)?)?)))?;
    // FRED's entry point and its dispatchers come first. A system call passes them too, and then has other frames.
    let is_shared = |index: &usize| in_kernel(*index).is_some_and(is_fred_entry);
    let start = (1..index).rev().take_while(is_shared).last().unwrap_or(index);
    Some((start, if vector == Vector::PageFault { Kind::PageFaults } else { Kind::Interrupts }))
}

/// Where a call's time went. A fault or an interrupt counts for the function that it interrupted.
fn costs(spent: &Spent, tree: &Tree, catalog: &mut Catalog) -> Vec<Spending> {
    let describe = |(&(node, activity), &ticks): (&(Node, Result<Activity, Kind>), &Ticks)| {
        let own = std::iter::successors(Some(node), |&node| Some(tree.parent(node))).take(tree.depth(node));
        let mut path: Vec<Arc<str>> =
            own.filter_map(|node| Some(StackFrame::of(tree.edge(node), tree, catalog)?.name)).collect();
        path.reverse();
        let handler = first_handler(&path);
        if let Some((index, _)) = handler {
            path.truncate(index);
        }
        let is_on_cpu = activity.is_ok_and(|activity| {
            !matches!(activity, Activity::OffCpu | Activity::Unknown | Activity::Untraced(Pause::VmExit))
        });
        let kind = handler.filter(|_| is_on_cpu).map_or(Kind::of(activity), |(_, kind)| kind);
        Spending { path, kind, ticks }
    };
    spent.iter().filter(|(_, ticks)| ticks.0 != 0).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paths are those of arch/x86/entry/entry_fred.c and entry_64.S.
    #[test]
    fn a_fault_or_an_interrupt_begins_at_its_entry_point_with_fred_too() {
        let handler = |kernel: &str| {
            let frames = kernel.split(' ').map(|name| format!("{name}_[k]").into());
            first_handler(&Vec::from_iter(["handle".into(), "exc_of_ours".into()].into_iter().chain(frames)))
        };
        let from_user = |rest| handler(&format!("asm_fred_entrypoint_user fred_entry_from_user {rest}"));
        assert_eq!(handler("asm_exc_page_fault exc_page_fault"), Some((2, Kind::PageFaults)));
        assert_eq!(handler("irq_entries_start asm_common_interrupt"), Some((2, Kind::Interrupts)));
        assert_eq!(from_user("fred_hwexc exc_page_fault"), Some((2, Kind::PageFaults)));
        assert_eq!(from_user("fred_extint fred_sysvec_apic_timer_interrupt"), Some((2, Kind::Interrupts)));
        assert_eq!(from_user("do_syscall_64 ksys_read"), None);
        let in_read = "do_syscall_64 ksys_read asm_fred_entrypoint_kernel fred_entry_from_kernel exc_page_fault";
        assert_eq!(from_user(in_read), Some((6, Kind::PageFaults)));
    }
}
