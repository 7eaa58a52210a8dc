//! Compares a function's slowest call with a typical one, to show where the extra time went.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Profile;
use super::call_timer::{Activity, Call, Observer, ThreadInfo};
use super::latency::{Matcher, SingleCall, Spread};
use super::sums::StackFrame;
use super::tree::Node;
use crate::code::Pattern;
use crate::flow::Pause;
use crate::pt::clock::Conversion;
use crate::units::{Nanos, Thread, Ticks};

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
    pub calls: u64,
    pub slowest: SingleCall,
    /// `None` if there is only one call.
    pub typical: Option<SingleCall>,
    /// The largest first.
    pub differences: Vec<Difference>,
}

/// A call, and its time by context and activity.
#[derive(Clone, Debug)]
struct Breakdown {
    call: Call,
    spent: FxHashMap<(Node, Activity), Ticks>,
}

/// The observer that keeps the calls to compare. In a recursion, only the outermost call counts.
#[derive(Debug)]
pub struct Comparer {
    matcher: Matcher,
    clock: Conversion,
    open: FxHashMap<Thread, Breakdown>,
    spread: Spread,
    count: u64,
    slowest: Option<(SingleCall, Breakdown)>,
    /// Every `stride`th call.
    samples: Vec<(SingleCall, Breakdown)>,
    stride: u64,
}

impl Observer for Comparer {
    fn enter(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if call.has_start && self.matcher.matches(call.function, info.catalog) {
            self.open.entry(info.thread).or_insert_with(|| Breakdown { call: *call, spent: FxHashMap::default() });
        }
    }

    fn spend(&mut self, node: Node, activity: Activity, ticks: Ticks, info: &mut ThreadInfo<'_>) {
        if let Some(open) = self.open.get_mut(&info.thread) {
            *open.spent.entry((node, activity)).or_default() += ticks;
        }
    }

    fn exit(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        let is_open = self.open.get(&info.thread).is_some_and(|open| open.call.serial == call.serial);
        if !is_open {
            return;
        }
        let Some(breakdown) = self.open.remove(&info.thread) else { return };
        let Some(duration) = call.duration().map(|ticks| self.clock.span(ticks)) else { return };
        self.spread.add(duration);
        if self.slowest.as_ref().is_none_or(|(slowest, _)| duration > slowest.duration_ns) {
            self.slowest = Some((SingleCall::new(call, info, self.clock), breakdown.clone()));
        }
        if self.count.is_multiple_of(self.stride) {
            self.samples.push((SingleCall::new(call, info, self.clock), breakdown));
        }
        self.count += 1;
        if self.samples.len() == 2 * SAMPLES {
            self.samples = self.samples.drain(..).step_by(2).collect();
            self.stride *= 2;
        }
    }
}

impl Comparer {
    pub fn new(pattern: Pattern, clock: Conversion) -> Comparer {
        Comparer {
            matcher: Matcher::new(pattern),
            clock,
            open: FxHashMap::default(),
            spread: Spread::default(),
            count: 0,
            slowest: None,
            samples: Vec::new(),
            stride: 1,
        }
    }

    /// `None` if no whole call was seen. `profile` is the one that was observed.
    pub fn finish(self, profile: &mut Profile) -> Option<Comparison> {
        let (slowest, slow) = self.slowest?;
        let median = self.spread.percentiles().p50_ns;
        let others = self
            .samples
            .into_iter()
            .filter(|(call, breakdown)| (call.tid, breakdown.call.serial) != (slowest.tid, slow.call.serial));
        let (typical, usual) = others.min_by_key(|(call, _)| call.duration_ns.0.abs_diff(median.0)).unzip();
        let slow = costs(&slow, profile);
        let usual = usual.map_or_else(Vec::new, |usual| costs(&usual, profile));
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
        Some(Comparison { calls: self.count, slowest, typical, differences })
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
fn costs(breakdown: &Breakdown, profile: &mut Profile) -> Vec<Cost> {
    let Profile { tree, catalog, .. } = profile;
    let describe = |(&(node, activity), &ticks): (&(Node, Activity), &Ticks)| {
        let nodes = std::iter::successors(Some(node), |&node| Some(tree.parent(node)));
        let own = nodes.take((tree.depth(node) + 1).saturating_sub(tree.depth(breakdown.call.node)));
        let mut path: Vec<Arc<str>> = own.filter_map(|node| Some(StackFrame::of(node, tree, catalog)?.name)).collect();
        path.reverse();
        let handler = path.iter().enumerate().skip(1).find_map(|(index, name)| Some((index, kind_of_handler(name)?)));
        if let Some((index, _)) = handler {
            path.truncate(index);
        }
        let kind = match activity {
            Activity::OffCpu => Kind::OffCpu,
            _ if let Some((_, kind)) = handler => kind,
            Activity::Running => Kind::Running,
            Activity::Untraced(Pause::SystemCall) => Kind::SystemCalls,
            Activity::Untraced(Pause::Interrupt) => Kind::FaultsOrInterrupts,
            Activity::Untraced(Pause::Filtered | Pause::Return) => Kind::FilteredOut,
        };
        Cost { path, kind, ticks }
    };
    breakdown.spent.iter().filter(|(_, ticks)| ticks.0 != 0).map(describe).collect()
}
