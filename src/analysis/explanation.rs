//! Tells where a slow call's extra time went: down its tree of calls, and in which waits.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::account::{Account, Kind, WaitSum};
use super::chain::{OtherThread, WaitKind, time_of};
use super::stack_views::StackFrame;
use crate::code::kernel_names::{is_scheduler, is_syscall_dispatcher};
use crate::code::{Catalog, Space};
use crate::pt::clock::Conversion;
use crate::stacks::{Node, Reason, Tree, Waker};
use crate::units::Nanos;

/// What has less than the extra time divided by this is noise.
const NOISE: u64 = 50;

fn is_kernel_function(frame: &StackFrame, has_name: fn(&str) -> bool) -> bool {
    frame.function.as_ref().is_some_and(|function| function.space.is_kernel() && has_name(&function.name.text))
}

/// What ran in some calls, callees included.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Cost {
    pub ns: Nanos,
    /// `None` for a function that was inlined.
    pub calls: Option<u64>,
    pub instructions: u64,
}

/// A function that is called at one place in the tree. Its callees follow it, the largest difference first.
#[derive(Clone, Debug, Serialize)]
pub struct CallCost {
    pub function: String,
    pub space: Space,
    pub inlined: bool,
    #[serde(skip)]
    pub is_script: bool,
    pub depth: usize,
    pub slowest: Cost,
    /// `None` if the typical call never came here.
    pub typical: Option<Cost>,
    /// What the extra time of the function's own code went to.
    pub kinds: BTreeMap<Kind, Nanos>,
}

impl CallCost {
    pub fn extra(&self) -> Nanos {
        self.slowest.ns - self.typical.unwrap_or_default().ns
    }
}

/// The slowest call's times off the CPU that have the same place and reason.
#[derive(Clone, Debug, Serialize)]
pub struct Waiting {
    pub kind: WaitKind,
    pub count: u64,
    pub ns: Nanos,
    /// For how long the typical call was off the CPU at the same place, in the same way.
    pub typical_ns: Nanos,
    /// The innermost function outside the scheduler.
    pub function: String,
    /// The innermost of the program's own, if that is another.
    pub from: Option<String>,
    pub thread: Option<OtherThread>,
    pub woken_by_interrupt: bool,
    /// Whether it was the thread's vCPU that waited, in the host. `thread` is then one of the host's.
    pub in_host: bool,
    /// From leaving the CPU until being woken or getting it back, for the longest of them.
    pub longest_ns: Range<Nanos>,
    /// How much of `ns` came after being woken, as a wait for a CPU.
    pub runnable_ns: Nanos,
}

impl Waiting {
    fn extra(&self) -> Nanos {
        self.ns - self.typical_ns
    }
}

/// The index of the place of the call's own function.
const OWN_PLACE: usize = 1;

/// A place in the tree, in the slowest call and in the typical one.
struct Place {
    frame: StackFrame,
    parent: usize,
    callees: BTreeMap<Arc<str>, usize>,
    /// In the slowest call, and in the typical one. They are without callees at first.
    sides: [Option<Cost>; 2],
    kinds: [BTreeMap<Kind, Nanos>; 2],
}

impl Place {
    fn new(frame: StackFrame, parent: usize) -> Place {
        Place { frame, parent, callees: BTreeMap::new(), sides: [None; 2], kinds: Default::default() }
    }

    fn space(&self) -> Space {
        self.frame.function.as_ref().map_or(Space::User, |function| function.space)
    }

    fn name(&self) -> String {
        self.frame.function.as_ref().map_or(&self.frame.name, |function| &function.name.text).to_string()
    }

    fn step(&self, depth: usize) -> CallCost {
        let inlined = self.frame.function.as_ref().is_some_and(|function| function.is_inlined);
        let known = |cost: Cost| Cost { calls: Some(cost.calls.unwrap_or(0)).filter(|_| !inlined), ..cost };
        let extra =
            |(&kind, &span): (&Kind, &Nanos)| (kind, span - self.kinds[1].get(&kind).copied().unwrap_or_default());
        CallCost {
            function: self.name(),
            space: self.space(),
            inlined,
            is_script: self.frame.is_script(),
            depth,
            slowest: known(self.sides[0].unwrap_or_default()),
            typical: self.sides[1].map(known),
            kinds: self.kinds[0].iter().map(extra).filter(|&(_, span)| span != Nanos(0)).collect(),
        }
    }
}

/// How a context of the tree shows in the explanation.
#[derive(Clone, Copy, Default)]
struct Shown {
    place: usize,
    /// Whether its calls are those of the place.
    is_own: bool,
    is_in_scheduler: bool,
}

pub struct Explainer<'a> {
    /// The first is above the call's own function. Each comes after its parent.
    places: Vec<Place>,
    shown: FxHashMap<Node, Shown>,
    tree: &'a Tree,
    catalog: &'a mut Catalog,
    clock: Conversion,
}

impl<'a> Explainer<'a> {
    pub fn new(
        accounts: [Option<&Account>; 2],
        tree: &'a Tree,
        catalog: &'a mut Catalog,
        clock: Conversion,
    ) -> Explainer<'a> {
        let places = vec![Place::new(StackFrame { name: "".into(), function: None }, 0)];
        let shown = [(Node::TOP, Shown::default())].into_iter().collect();
        let mut explainer = Explainer { places, shown, tree, catalog, clock };
        for (side, account) in accounts.into_iter().enumerate() {
            account.into_iter().for_each(|account| explainer.add(side, account));
        }
        explainer
    }

    fn add(&mut self, side: usize, account: &Account) {
        for (&node, work) in &account.work {
            let Shown { place, is_own, .. } = self.show(node);
            let cost = self.places[place].sides[side].get_or_insert_default();
            cost.instructions += work.instructions;
            *cost.calls.get_or_insert(0) += if is_own { work.calls } else { 0 };
        }
        for (&(node, activity), &ticks) in &account.spent {
            let place = self.show(node).place;
            let (place, span) = (&mut self.places[place], self.clock.span(ticks));
            place.sides[side].get_or_insert_default().ns += span;
            *place.kinds[side].entry(Kind::of(activity)).or_default() += span;
        }
        for index in (1..self.places.len()).rev() {
            let Place { parent, sides, .. } = self.places[index];
            if let Some(inner) = sides[side] {
                let outer = self.places[parent].sides[side].get_or_insert_default();
                outer.ns += inner.ns;
                outer.instructions += inner.instructions;
            }
        }
    }

    /// Plumbing, the way to a system call, the scheduler and the further levels of a recursion are no places of their
    /// own. A script's function comes straight beneath the one that has called it, without the interpreter's frames.
    fn show(&mut self, node: Node) -> Shown {
        if let Some(&known) = self.shown.get(&node) {
            return known;
        }
        let outer = Shown { is_own: false, ..self.show(self.tree.parent(node)) };
        let frame = StackFrame::of(self.tree.edge(node), self.tree, self.catalog).filter(|_| !outer.is_in_scheduler);
        let mut callers =
            std::iter::successors(Some(outer.place), |&place| (place != 0).then(|| self.places[place].parent));
        let in_script = frame
            .as_ref()
            .filter(|frame| frame.is_script())
            .and_then(|_| callers.find(|&place| self.places[place].frame.is_script()));
        let outer = Shown { place: in_script.unwrap_or(outer.place), ..outer };
        let shown = match frame {
            None => outer,
            Some(frame) if outer.place != 0 && is_kernel_function(&frame, is_scheduler) => {
                Shown { is_in_scheduler: true, ..outer }
            }
            Some(frame)
                if outer.place != 0 && (frame.is_plumbing() || is_kernel_function(&frame, is_syscall_dispatcher)) =>
            {
                outer
            }
            Some(frame) if frame.name == self.places[outer.place].frame.name => Shown { is_own: true, ..outer },
            Some(frame) => {
                let next = self.places.len();
                let place = *self.places[outer.place].callees.entry(Arc::clone(&frame.name)).or_insert(next);
                self.places.extend((place == next).then(|| Place::new(frame, outer.place)));
                Shown { place, is_own: true, is_in_scheduler: false }
            }
        };
        *self.shown.entry(node).or_insert(shown)
    }

    fn noise(&self) -> Nanos {
        Nanos((self.places[0].step(0).extra().0 / NOISE).max(1))
    }

    /// The call's own function, and all beneath it that is more than noise.
    pub fn steps(&self) -> Vec<CallCost> {
        let noise = self.noise();
        let mut steps = Vec::new();
        let mut pending: Vec<(usize, usize)> = self.places[0].callees.values().map(|&root| (root, 0)).collect();
        while let Some((index, depth)) = pending.pop() {
            steps.push(self.places[index].step(depth));
            let extra = |&callee: &usize| self.places[callee].step(0).extra();
            let mut callees: Vec<usize> =
                self.places[index].callees.values().copied().filter(|callee| extra(callee) >= noise).collect();
            callees.sort_by_key(extra);
            pending.extend(callees.into_iter().map(|callee| (callee, depth + 1)));
        }
        steps
    }

    /// The place of a wait in the context `node`, and whether it was that of a guest's vCPU.
    fn place_of_wait(&mut self, node: Node, reason: &Reason) -> (usize, bool) {
        // A thread is preempted wherever it happens to be.
        let place = if matches!(reason, Reason::Preempted(_)) { OWN_PLACE } else { self.show(node).place };
        let is_guest = self.tree.function(node).is_some_and(|function| function.space().is_guest());
        (place, !is_guest && self.places.get(OWN_PLACE).is_some_and(|own| own.space().is_guest()))
    }

    /// Those of the `slowest` call that the `typical` one does not have, the largest difference first.
    pub fn waits(&mut self, slowest: &Account, typical: Option<&Account>) -> Vec<Waiting> {
        let mut usual = FxHashMap::<_, Nanos>::default();
        for ((node, reason), sum) in typical.into_iter().flat_map(|typical| &typical.waits) {
            let key = (self.place_of_wait(*node, reason), discriminant(reason));
            *usual.entry(key).or_default() += self.clock.span(sum.span);
        }
        let mut sums = BTreeMap::<_, WaitSum>::new();
        for ((node, reason), sum) in &slowest.waits {
            let (place, in_host) = self.place_of_wait(*node, reason);
            sums.entry((place, reason, in_host)).and_modify(|all| all.add(sum)).or_insert(sum.clone());
        }
        let describe = |((place, reason, in_host), sum): ((usize, &Reason, bool), WaitSum)| {
            let outwards = std::iter::successors(Some(place), |&place| (place != 0).then(|| self.places[place].parent));
            let user = outwards.take_while(|&place| place != 0).find(|&place| !self.places[place].space().is_kernel());
            let (kind, thread) = WaitKind::of(reason);
            Waiting {
                kind,
                count: sum.count,
                ns: self.clock.span(sum.span),
                typical_ns: usual.get(&((place, in_host), discriminant(reason))).copied().unwrap_or_default(),
                function: self.places[place].name(),
                from: user.filter(|&user| user != place).map(|user| self.places[user].name()),
                thread,
                in_host,
                woken_by_interrupt: *reason == Reason::Blocked(Some(Waker::Interrupt)),
                longest_ns: time_of(&sum.longest, self.clock),
                runnable_ns: self.clock.span(sum.runnable),
            }
        };
        let mut waits: Vec<Waiting> =
            sums.into_iter().map(describe).filter(|waiting| waiting.extra() >= self.noise()).collect();
        waits.sort_by_key(|waiting| (Reverse(waiting.extra()), waiting.longest_ns.start));
        waits
    }
}
