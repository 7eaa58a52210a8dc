//! Compares a function's slowest call with a typical one, to show where the extra time went.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::latency::{SingleCall, Spread, Untimed};
use super::named::{ByFunction, Matcher};
use super::observer::{Activity, Boundary, Call, Observer, Serial, Stay, ThreadInfo};
use super::sums::StackFrame;
use super::tree::{Edge, Node, Tree};
use crate::code::{Catalog, FunctionId, Pattern};
use crate::flow::Pause;
use crate::pt::clock::Conversion;
use crate::units::{Nanos, Thread, Ticks, Tsc};

/// Between this many calls and twice as many are kept, evenly spaced. The one nearest the median is the typical call.
const SAMPLES: usize = 128;

/// What time went to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Running,
    OffCpu,
    PageFaults,
    Interrupts,
    /// Without the kernel's trace the two cannot be told apart.
    FaultsOrInterrupts,
    SystemCalls,
    FilteredOut,
    /// From leaving its coroutine's stack until that stack is known to run again.
    Parked,
}

impl Kind {
    pub fn words(self) -> &'static str {
        match self {
            Kind::Running => "running",
            Kind::OffCpu => "off the CPU",
            Kind::PageFaults => "page faults",
            Kind::Interrupts => "interrupts",
            Kind::FaultsOrInterrupts => "page faults or interrupts",
            Kind::SystemCalls => "system calls",
            Kind::FilteredOut => "outside the filter",
            Kind::Parked => "parked",
        }
    }
}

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
    /// Its other calls, any of which may have been slower.
    pub untimed: Untimed,
    /// The other functions that the name matches.
    pub others: Vec<String>,
    pub slowest: SingleCall,
    /// `None` if there is only one call.
    pub typical: Option<SingleCall>,
    /// The largest first.
    pub differences: Vec<Difference>,
}

/// A call's time by context and activity. There is no activity while it is parked.
type Spent = FxHashMap<(Node, Option<Activity>), Ticks>;

/// A call that is being followed.
#[derive(Debug)]
struct Breakdown {
    function: FunctionId,
    call: Serial,
    /// The contexts of its own stay and of those above it.
    path: Vec<Node>,
    /// Where and when its stack was left, until it is taken up again.
    parked: Option<(Node, Option<Tsc>)>,
    spent: Spent,
}

#[derive(Clone, Debug)]
struct Sample {
    serial: Serial,
    call: SingleCall,
    spent: Spent,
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
}

impl Observer for Comparer {
    fn follows_stays(&self) -> bool {
        true
    }

    fn enter(&mut self, stay: &Stay, info: &mut ThreadInfo<'_>) {
        let edge = Edge::call(stay.function);
        let open = self.on_threads.entry(info.thread).or_default();
        for Breakdown { path, .. } in open.iter_mut() {
            let caller = path[path.len() - 1];
            let parent = stay.marker.map_or(caller, |marker| self.tree.child(caller, Edge::marker(marker)));
            path.push(self.tree.child(parent, edge));
        }
        let Some((call, _)) = stay.call.filter(|_| self.matcher.matches(stay.function, info.catalog)) else { return };
        let is_outermost = stay.opening == Boundary::Seen && open.iter().all(|other| other.function != stay.function);
        let new =
            || Breakdown { function: stay.function, call, path: Vec::new(), parked: None, spent: Spent::default() };
        let Some(mut breakdown) = self.waiting.remove(&call).or_else(|| is_outermost.then(new)) else { return };
        if let Some((node, since)) = breakdown.parked.take() {
            *breakdown.spent.entry((node, None)).or_default() += Ticks::between(since, stay.start).unwrap_or_default();
        }
        breakdown.path.push(self.tree.child(Node::TOP, edge));
        open.push(breakdown);
    }

    fn spend(&mut self, activity: Activity, ticks: Ticks, info: &mut ThreadInfo<'_>) {
        for Breakdown { path, spent, .. } in self.on_threads.get_mut(&info.thread).into_iter().flatten() {
            *spent.entry((path[path.len() - 1], Some(activity))).or_default() += ticks;
        }
    }

    fn exit(&mut self, stay: &Stay, info: &mut ThreadInfo<'_>) {
        let Some(open) = self.on_threads.get_mut(&info.thread) else { return };
        for breakdown in open.iter_mut() {
            let node = breakdown.path.pop().filter(|_| stay.closing == Boundary::Switch);
            breakdown.parked = breakdown.parked.or(node.zip(Some(stay.end)));
        }
        self.waiting.extend(open.pop_if(|breakdown| breakdown.path.is_empty()).map(|left| (left.call, left)));
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        let Some(Breakdown { mut spent, parked, .. }) = self.waiting.remove(&call.serial) else { return };
        let samples = self.functions.of(call.function, info.catalog);
        let Some(duration) = call.duration().map(|ticks| self.clock.span(ticks)) else {
            return samples.untimed.add(call.fate);
        };
        // Its own return is what has settled which stack had been taken up.
        if let Some((node, since)) = parked {
            *spent.entry((node, None)).or_default() += Ticks::between(since, call.end).unwrap_or_default();
        }
        let mut sample = |spent| Sample { serial: call.serial, call: SingleCall::new(call, info, self.clock), spent };
        samples.spread.add(duration);
        if samples.slowest.as_ref().is_none_or(|slowest| duration > slowest.call.duration_ns) {
            samples.slowest = Some(sample(spent.clone()));
        }
        if samples.count.trailing_zeros() >= samples.halvings {
            samples.kept.push(sample(spent));
        }
        samples.count += 1;
        if samples.kept.len() == 2 * SAMPLES {
            samples.kept = samples.kept.drain(..).step_by(2).collect();
            samples.halvings += 1;
        }
    }
}

impl Comparer {
    pub fn new(pattern: Pattern, clock: Conversion) -> Comparer {
        Comparer {
            matcher: Matcher::new(pattern),
            clock,
            tree: Tree::default(),
            on_threads: FxHashMap::default(),
            waiting: FxHashMap::default(),
            functions: ByFunction::default(),
        }
    }

    /// Compares the calls of the function that has the slowest. If no call was timed, says why not.
    pub fn finish(self, catalog: &mut Catalog) -> Result<Comparison, Untimed> {
        let mut all = self.functions.all;
        all.sort_by_key(|(function, samples)| {
            (
                samples.slowest.as_ref().map(|slowest| slowest.call.duration_ns),
                samples.untimed.total(),
                function.label(),
            )
        });
        let Samples { spread, count, untimed, slowest, kept, .. } = all.pop().map(|(_, last)| last).unwrap_or_default();
        let slowest = slowest.ok_or(untimed)?;
        let median = spread.percentiles().p50_ns;
        let candidates = kept.into_iter().filter(|sample| sample.serial != slowest.serial);
        let typical = candidates.min_by_key(|sample| sample.call.duration_ns.0.abs_diff(median.0));
        let slow = costs(&slowest.spent, &self.tree, catalog);
        let usual = typical.as_ref().map_or_else(Vec::new, |typical| costs(&typical.spent, &self.tree, catalog));
        let reached: BTreeSet<&[Arc<str>]> = usual.iter().flat_map(Cost::prefixes).collect();

        // A path that the typical call never reached has one row. Any other has a row for each kind.
        let mut rows = BTreeMap::<(&[Arc<str>], Option<Kind>), Difference>::new();
        for cost in &slow {
            let unreached = cost.prefixes().skip(1).find(|prefix| !reached.contains(prefix));
            let key = unreached.map_or((&cost.path[..], Some(cost.kind)), |prefix| (prefix, None));
            let span = self.clock.span(cost.ticks);
            let row = rows.entry(key).or_default();
            row.is_new = unreached.is_some();
            row.slow_ns = row.slow_ns + span;
            let spent = row.kinds.entry(cost.kind).or_default();
            *spent = *spent + span;
        }
        for cost in &usual {
            if let Some(row) = rows.get_mut(&(&cost.path[..], Some(cost.kind))) {
                row.typical_ns = row.typical_ns + self.clock.span(cost.ticks);
            }
        }
        let named = rows
            .into_iter()
            .map(|((path, _), row)| Difference { path: path.iter().map(|name| name.to_string()).collect(), ..row });
        let mut differences: Vec<Difference> = named.filter(|row| row.slow_ns > row.typical_ns).collect();
        differences.sort_by_key(|row| std::cmp::Reverse(row.slow_ns - row.typical_ns));
        Ok(Comparison {
            calls: count,
            untimed,
            others: all.iter().rev().map(|(function, _)| function.label()).collect(),
            slowest: slowest.call,
            typical: typical.map(|typical| typical.call),
            differences,
        })
    }
}

/// Time that a call spent with one stack, in one way.
struct Cost {
    /// The names of the frames, from the call's own function on.
    path: Vec<Arc<str>>,
    kind: Kind,
    ticks: Ticks,
}

impl Cost {
    /// The shortest first.
    fn prefixes(&self) -> impl Iterator<Item = &[Arc<str>]> {
        (1..=self.path.len()).map(|length| &self.path[..length])
    }
}

/// `Some` if `name` is one of the kernel's entry points for faults and interrupts.
fn kind_of_handler(name: &str) -> Option<Kind> {
    const INTERRUPTS: [&str; 4] = ["asm_exc_", "asm_sysvec_", "asm_common_interrupt", "irq_entries_start"];
    if name == "asm_exc_page_fault_[k]" {
        return Some(Kind::PageFaults);
    }
    INTERRUPTS.iter().any(|prefix| name.starts_with(prefix)).then_some(Kind::Interrupts)
}

/// Where a call's time went. A fault or an interrupt counts for the function that it interrupted.
fn costs(spent: &Spent, tree: &Tree, catalog: &mut Catalog) -> Vec<Cost> {
    let describe = |(&(node, activity), &ticks): (&(Node, Option<Activity>), &Ticks)| {
        let own = std::iter::successors(Some(node), |&node| Some(tree.parent(node))).take(tree.depth(node));
        let mut path: Vec<Arc<str>> = own.filter_map(|node| Some(StackFrame::of(node, tree, catalog)?.name)).collect();
        path.reverse();
        let handler = path.iter().enumerate().skip(1).find_map(|(index, name)| Some((index, kind_of_handler(name)?)));
        if let Some((index, _)) = handler {
            path.truncate(index);
        }
        let kind = match activity {
            None => Kind::Parked,
            Some(Activity::OffCpu) => Kind::OffCpu,
            _ if let Some((_, kind)) = handler => kind,
            Some(Activity::Running) => Kind::Running,
            Some(Activity::Untraced(Pause::SystemCall)) => Kind::SystemCalls,
            Some(Activity::Untraced(Pause::Interrupt)) => Kind::FaultsOrInterrupts,
            Some(Activity::Untraced(Pause::Filtered | Pause::Return)) => Kind::FilteredOut,
        };
        Cost { path, kind, ticks }
    };
    spent.iter().filter(|(_, ticks)| ticks.0 != 0).map(describe).collect()
}
