//! What another thread did while a call waited for it, and what that thread has waited for in turn.

use std::ops::Range;

use serde::Serialize;

use super::trail::Trail;
use crate::code::{Space, kernel_names};
use crate::profile::{Profile, Report};
use crate::pt::clock::Conversion;
use crate::stacks::{Counts, Node, Peer, Reason, Tree, Wait, Waker};
use crate::units::{Nanos, Ticks, Tid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WaitKind {
    Unknown,
    Preempted,
    Blocked,
    /// That of a goroutine, whose thread goes on with others.
    Parked,
}

/// What a function did while another thread waited for it.
#[derive(Clone, Debug, Serialize)]
pub struct Meanwhile {
    pub function: String,
    pub instructions: u64,
    pub self_ns: Option<Nanos>,
}

/// The thread that has preempted another, or woken it. All that it did is for the length of that wait.
#[derive(Clone, Debug, Default, Serialize)]
pub struct OtherThread {
    pub tid: Tid,
    /// Whether the id is a guest's own.
    pub in_guest: bool,
    pub comm: Option<String>,
    /// If it has readied a goroutine: the outermost function of the goroutine that it ran then.
    pub goroutine: Option<String>,
    /// Its stack as it ended the wait.
    pub woke_from: Trail,
    /// Its busiest functions. There are none unless it was traced.
    pub ran: Vec<Meanwhile>,
    pub running_ns: Nanos,
    /// The innermost stack that has half of that time.
    pub running_in: Trail,
    /// `None` if that is not known, as for a guest's thread or a goroutine.
    pub off_cpu_ns: Option<Nanos>,
    /// The time in which the trace does not have it.
    pub missing_ns: Option<Nanos>,
    /// Its own longest wait, if that is longer than it ran, or if it was blocked for most of the time.
    pub wait: Option<Box<Link>>,
}

/// One wait in a chain, as far as it overlaps the wait before it.
#[derive(Clone, Debug, Serialize)]
pub struct Link {
    pub kind: WaitKind,
    /// Until it was woken, or else until it ran again.
    pub time_ns: Range<Nanos>,
    pub stack: Trail,
    pub thread: Option<OtherThread>,
    pub woken_by_interrupt: bool,
    /// The trace does not say which goroutine is readied. `thread` is the last of so many that could have done it.
    /// `None` for a thread's wait, or if a gap may hide more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub candidates: Option<usize>,
}

impl WaitKind {
    /// With the other thread that `reason` names.
    pub(super) fn of(reason: &Reason) -> (WaitKind, Option<OtherThread>) {
        let (kind, peer) = match reason {
            Reason::Unknown => (WaitKind::Unknown, None),
            Reason::Preempted(by) => (WaitKind::Preempted, by.as_ref()),
            Reason::Blocked(Some(Waker::Thread(waker))) => (WaitKind::Blocked, Some(waker)),
            Reason::Blocked(_) => (WaitKind::Blocked, None),
        };
        let other_thread = |Peer { tid, name, .. }: &Peer| OtherThread {
            tid: tid.own(),
            in_guest: tid.own() != *tid,
            comm: name.as_deref().map(Into::into),
            ..OtherThread::default()
        };
        (kind, peer.map(other_thread))
    }
}

/// From leaving the CPU until being woken, or else until getting it back.
pub(super) fn time_of(wait: &Wait, clock: Conversion) -> Range<Nanos> {
    let nanos = |time| clock.nanos(time).unwrap_or_default();
    nanos(wait.since)..nanos(wait.woken.unwrap_or(wait.time().end))
}

impl OtherThread {
    /// What tells it from a thread with the same id on the other side of a VM entry.
    pub fn spaces(&self) -> [Space; 2] {
        [false, true].map(|is_kernel| Space::of(is_kernel, self.in_guest))
    }

    /// `profile` and `report` are those of its stacks during `time`.
    pub fn add_work(&mut self, profile: &mut Profile, report: Report, time: &Range<Nanos>) {
        const MAX_FUNCTIONS: usize = 5;
        let Report { totals, mut functions, .. } = report;
        self.running_ns = Nanos(functions.iter().filter_map(|function| function.self_ns).map(|span| span.0).sum());
        functions.retain(|function| function.instructions != 0);
        functions.sort_by_key(|function| std::cmp::Reverse(function.self_ns));
        self.ran = (functions.into_iter().take(MAX_FUNCTIONS))
            .map(|row| Meanwhile { function: row.short_name, instructions: row.instructions, self_ns: row.self_ns })
            .collect();
        self.running_in = Trail::of(busiest_stack(&profile.tree), &profile.tree, &mut profile.catalog);
        let is_followed = self.goroutine.is_none() && !self.in_guest;
        let Some((elapsed, off_cpu)) = totals.elapsed_ns.zip(totals.off_cpu_ns).filter(|_| is_followed) else { return };
        (self.running_ns, self.off_cpu_ns) = (elapsed - off_cpu, Some(off_cpu));
        self.missing_ns = Some(time.end - time.start - elapsed);
        let longest = profile.elapsed.as_ref().and_then(|elapsed| elapsed.longest_wait.as_ref());
        // A thread that is often preempted for a moment is still the one that works.
        let matters = |&(&(part, _, ref wait), clock): &(&(Ticks, Node, Wait), Conversion)| {
            clock.span(part) > self.running_ns
                || (matches!(wait.reason, Reason::Blocked(_)) && off_cpu.0 / 4 > self.running_ns.0)
        };
        if let Some(((_, node, wait), clock)) = longest.zip(profile.setup.clock()).filter(matters) {
            let ((kind, thread), own) = (WaitKind::of(&wait.reason), time_of(wait, clock));
            self.wait = Some(Box::new(Link {
                kind,
                time_ns: own.start.max(time.start)..own.end.min(time.end).max(time.start),
                stack: Trail::of(*node, &profile.tree, &mut profile.catalog),
                thread,
                woken_by_interrupt: wait.reason == Reason::Blocked(Some(Waker::Interrupt)),
                candidates: None,
            }));
        }
    }

    /// `profile` is that of its stacks just around the wake-up.
    pub fn add_wake_up(&mut self, Profile { tree, catalog, .. }: &mut Profile) {
        let inclusive = tree.inclusive();
        let wakes =
            |&node: &Node| tree.function(node).is_some_and(|id| kernel_names::wakes(&catalog.function(id).name.text));
        let busiest = tree.nodes().filter(wakes).max_by_key(|node| inclusive[node.index()].instructions);
        if let Some(node) = busiest.filter(|node| inclusive[node.index()].instructions != 0) {
            self.woke_from = Trail::of(node, tree, catalog);
        }
    }
}

/// The innermost stack that has half of the traced time. It has a function even if none has that much.
fn busiest_stack(tree: &Tree) -> Node {
    let (inclusive, children) = (tree.inclusive(), tree.children());
    let size = |node: Node| {
        let Counts { ticks, instructions, .. } = inclusive[node.index()];
        (ticks.0, instructions)
    };
    let (mut node, mut has_function) = (Node::TOP, false);
    while let Some(&child) = children.of(node).iter().max_by_key(|&&child| size(child))
        && size(child).1 != 0
        && (!has_function || size(child).0 >= size(Node::TOP).0.div_ceil(2))
    {
        (node, has_function) = (child, has_function || tree.function(child).is_some());
    }
    node
}
