//! The stacks that a process's threads have left and may come back to: those of its coroutines or goroutines.
//!
//! The trace does not show the stack pointer, so a stack is recognised by its frames alone. Stacks of one *shape*, the
//! same frames with the same return addresses, cannot be told apart. They are counted together.
//!
//! There may be shapes here that no stack has any more, which costs only certainty. Whatever could make a stack go
//! missing clears `is_complete`.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::step::{Link, Step};
use crate::code::{FunctionId, Place};
use crate::stacks::call_timer::{CallTimer, Reading, SuspendedCall};
use crate::stacks::observer::Outcome;
use crate::units::{Cpu, Pid};

/// Past this many frames and calls in all, a process's suspended stacks are forgotten.
const MAX_WEIGHT: usize = 1 << 22;

/// The outermost frame first.
type Shape = Arc<[Step]>;

/// A shape that the running stack may have had when it was suspended.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub shape: Shape,
    /// So many of its frames are still on the stack.
    pub length: usize,
    /// The frames from `length` up to here have just ended.
    pub length_before: usize,
}

impl Candidate {
    fn cut_to(shape: &Shape, length: usize) -> Candidate {
        Candidate { shape: Arc::clone(shape), length, length_before: shape.len() }
    }

    /// The index of the first frame of its innermost chain.
    pub fn chain_start(&self) -> usize {
        chain_start(&self.shape[..self.length])
    }
}

fn chain_start(steps: &[Step]) -> usize {
    steps.iter().rposition(|step| step.link != Link::Tail).unwrap_or(0)
}

/// Where a stack goes on when the function that has left it returns.
fn resume_address(steps: &[Step]) -> Option<Place> {
    match steps.get(chain_start(steps))?.link {
        Link::Call { returns_to } => Some(returns_to),
        _ => None,
    }
}

/// The stacks of one shape.
#[derive(Debug, Default)]
struct Lookalikes {
    count: u64,
    /// Those of all the stacks that have come since one was last resumed.
    calls: Vec<SuspendedCall>,
}

#[derive(Debug, Default)]
pub struct Suspended {
    /// Whether the process has been seen from its start, without a gap. If not, a thread may resume a stack that was
    /// never seen, whatever its place, and none is kept.
    is_complete: bool,
    by_resume_address: FxHashMap<Place, FxHashMap<Shape, Lookalikes>>,
    /// The functions in which a thread has left a stack.
    switchers: FxHashSet<FunctionId>,
    /// Whether a stack with an open call has been left. That of the dynamic linker, as it starts the program, has none.
    pub(super) has_coroutines: bool,
    /// That of the process's latest switch.
    cpu: Option<Cpu>,
    weight: usize,
    /// The hashes of the shapes that have been suspended.
    seen: FxHashSet<u64>,
}

/// The way to the suspended stacks of one process, which few runs need.
pub struct SuspendedByProcess<'a> {
    pub all: &'a mut FxHashMap<Option<Pid>, Suspended>,
    /// `None` in a guest, whose processes are not known.
    pub pid: Option<Pid>,
    /// Whether the timestamps are fine enough to put the flow of two CPUs in order.
    pub can_order_cpus: bool,
}

impl SuspendedByProcess<'_> {
    pub fn get(&mut self) -> &mut Suspended {
        self.all.entry(self.pid).or_default()
    }

    /// The thread is about to suspend a stack or to resume one.
    pub(super) fn for_switch(&mut self, timer: &mut CallTimer<'_>) -> &mut Suspended {
        let can_order_cpus = self.can_order_cpus;
        let suspended = self.get();
        let earlier = std::mem::replace(&mut suspended.cpu, timer.info.cpu);
        if !can_order_cpus && earlier.is_some() && earlier != suspended.cpu {
            suspended.forget(Outcome::Switch, timer);
        }
        suspended
    }
}

impl Suspended {
    /// That of a program that has just been started.
    pub fn complete() -> Suspended {
        Suspended { is_complete: true, ..Suspended::default() }
    }

    /// That of a forked child. The calls stay the parent's.
    pub fn offspring(&self) -> Suspended {
        let (is_complete, has_coroutines) = (self.is_complete, self.has_coroutines);
        let mut child =
            Suspended { is_complete, has_coroutines, switchers: self.switchers.clone(), ..Suspended::default() };
        for (shape, lookalikes) in self.by_resume_address.values().flatten() {
            if let Some(copy) = child.add(Arc::clone(shape)) {
                copy.count = lookalikes.count;
            }
        }
        child
    }

    pub(super) fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn has_switched(&self) -> bool {
        !self.switchers.is_empty()
    }

    pub(super) fn has_switched_in(&self, function: FunctionId) -> bool {
        self.switchers.contains(&function)
    }

    pub(super) fn has_any_at(&self, at: Place) -> bool {
        self.by_resume_address.contains_key(&at)
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.shapes().flat_map(|shape| shape.iter()).filter_map(|step| step.edge.function())
    }

    fn shapes(&self) -> impl Iterator<Item = &Shape> {
        self.by_resume_address.values().flat_map(|shapes| shapes.keys())
    }

    /// Stacks may have been suspended or resumed unseen. That cannot be made good until the next exec.
    pub fn forget(&mut self, outcome: Outcome, timer: &mut CallTimer<'_>) {
        for call in self.drain() {
            timer.abandon(call, outcome);
        }
    }

    /// Takes all open calls, and keeps no stacks from then on.
    pub fn drain(&mut self) -> impl Iterator<Item = SuspendedCall> + use<> {
        self.is_complete = false;
        self.weight = 0;
        let all = std::mem::take(&mut self.by_resume_address).into_values();
        all.flat_map(|shapes| shapes.into_values()).flat_map(|lookalikes| lookalikes.calls)
    }

    /// Counts one more stack of `shape`. `None` if it cannot be kept.
    fn add(&mut self, shape: Shape) -> Option<&mut Lookalikes> {
        self.switchers.extend(shape.last().and_then(|step| step.edge.function()));
        let at = resume_address(&shape).filter(|_| self.is_complete)?;
        let length = shape.len();
        let lookalikes = self.by_resume_address.entry(at).or_default().entry(shape).or_default();
        if lookalikes.count == 0 {
            self.weight += length;
        }
        lookalikes.count += 1;
        Some(lookalikes)
    }

    /// Returns false if it is sure that a stack with the same frames has been suspended before.
    pub(super) fn suspend(&mut self, shape: Shape, calls: Vec<SuspendedCall>, timer: &mut CallTimer<'_>) -> bool {
        self.has_coroutines |= shape.iter().any(|step| matches!(step.link, Link::Call { .. }));
        let count = calls.len();
        let is_new = self.seen.len() > MAX_WEIGHT / 16 || self.seen.insert(FxBuildHasher.hash_one(&shape));
        match self.add(shape) {
            Some(lookalikes) => {
                lookalikes.calls.extend(calls);
                self.weight += count;
            }
            None => calls.into_iter().for_each(|call| timer.abandon(call, Outcome::Switch)),
        }
        if self.weight > MAX_WEIGHT {
            self.forget(Outcome::Switch, timer);
        }
        is_new
    }

    /// Suspends a stack that is one of `candidates`, with the frames `above` on top. Each shape that it may have is kept.
    pub(super) fn suspend_one_of(&mut self, candidates: &[Candidate], above: &[Step], timer: &mut CallTimer<'_>) {
        self.abandon_calls_of(candidates, timer);
        // Candidates stay in the pool until one is left. So if the stack has its old shape again, nothing has changed.
        if candidates.iter().all(|candidate| candidate.shape[candidate.length..] == *above) {
            return;
        }
        for Candidate { shape, length, .. } in candidates {
            self.suspend(shape[..*length].iter().chain(above).copied().collect(), Vec::new(), timer);
        }
    }

    /// One of `candidates` has run, and it will never be known which.
    pub(super) fn abandon_calls_of(&mut self, candidates: &[Candidate], timer: &mut CallTimer<'_>) {
        if !timer.times_calls {
            return;
        }
        for candidate in candidates {
            let Some(lookalikes) = self.lookalikes(&candidate.shape) else { continue };
            let calls = std::mem::take(&mut lookalikes.calls);
            self.weight -= calls.len();
            calls.into_iter().for_each(|call| timer.abandon(call, Outcome::Switch));
        }
    }

    fn lookalikes(&mut self, shape: &Shape) -> Option<&mut Lookalikes> {
        self.by_resume_address.get_mut(&resume_address(shape)?)?.get_mut(shape)
    }

    /// Takes out one stack of `shape`. Returns its calls, unless there are several such stacks.
    pub(super) fn take(&mut self, shape: &Shape, timer: &mut CallTimer<'_>) -> Vec<SuspendedCall> {
        let Some(lookalikes) = self.lookalikes(shape) else { return Vec::new() };
        let calls = std::mem::take(&mut lookalikes.calls);
        lookalikes.count -= 1;
        let has_others = lookalikes.count != 0;
        self.weight -= calls.len();
        if has_others {
            calls.into_iter().for_each(|call| timer.abandon(call, Outcome::Switch));
            return Vec::new();
        }
        self.weight -= shape.len();
        let at = resume_address(shape).expect("it has been found by that");
        let shapes = self.by_resume_address.entry(at).or_default();
        shapes.remove(shape);
        if shapes.is_empty() {
            self.by_resume_address.remove(&at);
        }
        calls
    }

    /// The stacks that go on `at` a place.
    pub(super) fn resuming_at(&self, at: Place) -> Vec<Candidate> {
        let shapes = self.by_resume_address.get(&at).into_iter().flat_map(|shapes| shapes.keys());
        shapes.map(|shape| Candidate::cut_to(shape, chain_start(shape))).collect()
    }

    /// Each frame of `function` among the innermost `reach` of a stack.
    pub(super) fn holding(&self, function: FunctionId, reach: usize) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for shape in self.shapes() {
            let frames =
                (0..shape.len()).rev().take(reach).filter(|&index| shape[index].edge.function() == Some(function));
            candidates.extend(frames.map(|index| Candidate::cut_to(shape, index + 1)));
        }
        candidates
    }
}

/// A stack that has been resumed, while it may be any of several.
#[derive(Debug)]
pub(super) struct Resumed {
    pub(super) candidates: Vec<Candidate>,
    /// So many of the thread's frames stand for those of the candidates.
    pub(super) frames: usize,
    /// When it was resumed.
    pub(super) at: Reading,
}
