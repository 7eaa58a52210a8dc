//! Sets a function's slowest call beside a typical one.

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

/// The typical call is the one nearest the median among this many to twice this many, spread evenly.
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

/// A part of the difference.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Difference {
    /// From the function down to the first that the typical call does not reach, or else to where the time went.
    pub path: Vec<String>,
    /// Whether it is such a function, which then stands for all that it called.
    pub is_new: bool,
    pub slow_ns: Nanos,
    pub typical_ns: Nanos,
    /// How the slow call spent it.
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

#[derive(Clone, Debug)]
struct Breakdown {
    call: Call,
    spent: FxHashMap<(Node, Activity), Ticks>,
}

/// The observer that keeps the calls to compare. Within a recursion it goes by the outermost.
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
        let Some(breakdown) = is_open.then(|| self.open.remove(&info.thread)).flatten() else { return };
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
            (self.samples, self.stride) = (self.samples.drain(..).step_by(2).collect(), 2 * self.stride);
        }
    }
}

impl Comparer {
    pub fn new(pattern: Pattern, clock: Conversion) -> Comparer {
        let (open, spread, samples) = Default::default();
        Comparer { matcher: Matcher::new(pattern), clock, open, spread, count: 0, slowest: None, samples, stride: 1 }
    }

    /// `None` if no whole call was seen. `profile` is the one that was observed.
    pub fn finish(self, profile: &mut Profile) -> Option<Comparison> {
        let ((slowest, slow), median) = (self.slowest?, self.spread.percentiles().p50_ns);
        let others = self
            .samples
            .into_iter()
            .filter(|(call, breakdown)| (call.tid, breakdown.call.serial) != (slowest.tid, slow.call.serial));
        let (typical, usual) = others.min_by_key(|(call, _)| call.duration_ns.0.abs_diff(median.0)).unzip();
        let (slow, usual) = (paths(&slow, profile), usual.map_or_else(Vec::new, |usual| paths(&usual, profile)));
        let reached: BTreeSet<&[Arc<str>]> =
            usual.iter().flat_map(|(path, ..)| (1..=path.len()).map(|length| &path[..length])).collect();

        let mut rows = BTreeMap::<(&[Arc<str>], Option<Kind>), Difference>::new();
        for (path, kind, ticks) in &slow {
            let novel = (2..=path.len()).map(|length| &path[..length]).find(|start| !reached.contains(start));
            let (row, span) = (
                rows.entry(novel.map_or((path, Some(*kind)), |start| (start, None))).or_default(),
                self.clock.span(*ticks),
            );
            let spent = row.kinds.entry(*kind).or_default();
            (row.is_new, row.slow_ns, *spent) = (novel.is_some(), row.slow_ns + span, *spent + span);
        }
        for (path, kind, ticks) in &usual {
            rows.entry((path, Some(*kind))).and_modify(|row| row.typical_ns = row.typical_ns + self.clock.span(*ticks));
        }
        let named = rows
            .into_iter()
            .map(|((path, _), row)| Difference { path: path.iter().map(|name| name.to_string()).collect(), ..row });
        let mut differences: Vec<Difference> = named.filter(|row| row.slow_ns > row.typical_ns).collect();
        differences.sort_by_key(|row| std::cmp::Reverse(row.slow_ns - row.typical_ns));
        Some(Comparison { calls: self.count, slowest, typical, differences })
    }
}

/// Where a call's time went. A fault or an interrupt counts for the function that it struck.
fn paths(breakdown: &Breakdown, profile: &mut Profile) -> Vec<(Vec<Arc<str>>, Kind, Ticks)> {
    let Profile { tree, catalog, .. } = profile;
    let describe = |(&(node, activity), &ticks): (&(Node, Activity), &Ticks)| {
        let nodes = std::iter::successors(Some(node), |&node| Some(tree.parent(node)));
        let own = nodes.take((tree.depth(node) + 1).saturating_sub(tree.depth(breakdown.call.node)));
        let mut path: Vec<Arc<str>> = own.filter_map(|node| Some(StackFrame::of(node, tree, catalog)?.name)).collect();
        path.reverse();
        let kind_of = |name: &str| match name {
            "asm_exc_page_fault_[k]" => Some(Kind::PageFaults),
            _ => ["asm_exc_", "asm_sysvec_", "asm_common_interrupt", "irq_entries_start"]
                .iter()
                .any(|start| name.starts_with(start))
                .then_some(Kind::Interrupts),
        };
        let struck = path.iter().enumerate().skip(1).find_map(|(index, name)| Some((index, kind_of(name)?)));
        path.truncate(struck.map_or(usize::MAX, |(index, _)| index));
        let kind = match activity {
            Activity::OffCpu => Kind::OffCpu,
            _ if let Some((_, kind)) = struck => kind,
            Activity::Running => Kind::Running,
            Activity::Untraced(Pause::SystemCall) => Kind::SystemCalls,
            Activity::Untraced(Pause::Interrupt) => Kind::FaultsOrInterrupts,
            Activity::Untraced(Pause::Filtered | Pause::Return) => Kind::FilteredOut,
        };
        (path, kind, ticks)
    };
    breakdown.spent.iter().filter(|(_, ticks)| ticks.0 != 0).map(describe).collect()
}
