//! The stacks that a process's threads have left and may come back to: those of its coroutines or goroutines.
//!
//! The trace does not show the stack pointer, so a stack is recognised by its frames alone. Stacks of one *signature*,
//! the same frames with the same return addresses, cannot be told apart. They are counted together.
//!
//! There may be signatures here that no stack has any more, which costs only certainty. Whatever could make a stack go
//! missing clears `is_complete`.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::entry::{Link, StackEntry};
use crate::code::{FunctionId, Place};
use crate::stacks::call_timer::{CallTimer, Reading, SuspendedCall};
use crate::stacks::observer::Outcome;
use crate::units::{Cpu, Pid, Tsc};

/// Past this many frames and calls in all, a process's suspended stacks are forgotten.
const MAX_WEIGHT: usize = 1 << 22;

/// The outermost frame first.
type Signature = Arc<[StackEntry]>;

/// A signature that the running stack may have had when it was suspended.
#[derive(Clone, Debug)]
pub(super) struct CandidateStack {
    pub signature: Signature,
    /// So many of its frames are still on the stack.
    pub length: usize,
    /// The frames from `length` up to here have just ended.
    pub length_before: usize,
}

impl CandidateStack {
    fn cut_to(signature: &Signature, length: usize) -> CandidateStack {
        CandidateStack { signature: Arc::clone(signature), length, length_before: signature.len() }
    }

    /// The index of the first frame of its innermost chain.
    pub fn chain_start(&self) -> usize {
        chain_start(&self.signature[..self.length])
    }
}

fn chain_start(entries: &[StackEntry]) -> usize {
    entries.iter().rposition(|entry| entry.link != Link::Tail).unwrap_or(0)
}

/// The function in which a stack was left.
fn switcher(entries: &[StackEntry]) -> Option<FunctionId> {
    entries.last()?.edge.function()
}

/// Where a stack goes on when the function that has left it returns.
fn resume_address(entries: &[StackEntry]) -> Option<Place> {
    match entries.get(chain_start(entries))?.link {
        Link::Call { returns_to } => Some(returns_to),
        _ => None,
    }
}

/// The stacks of one signature.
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
    by_resume_address: FxHashMap<Place, FxHashMap<Signature, Lookalikes>>,
    /// The functions in which a thread has left a stack.
    switchers: FxHashSet<FunctionId>,
    /// Those of them whose stacks are known to go on: by the function's role, or since one has.
    proved_switchers: FxHashSet<FunctionId>,
    /// Whether a stack with an open call has been left. That of the dynamic linker, as it starts the program, has none.
    pub(super) has_coroutines: bool,
    /// That of the process's latest switch.
    cpu: Option<Cpu>,
    weight: usize,
    /// The hashes of the signatures that have been suspended.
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
        for (signature, lookalikes) in self.by_resume_address.values().flatten() {
            if let Some(copy) = child.add(Arc::clone(signature)) {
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
        self.signatures().flat_map(|signature| signature.iter()).filter_map(|entry| entry.edge.function())
    }

    fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.by_resume_address.values().flat_map(|signatures| signatures.keys())
    }

    /// Stacks may have been suspended or resumed unseen. That cannot be made good until the next exec.
    pub fn forget(&mut self, outcome: Outcome, timer: &mut CallTimer<'_>) {
        for call in self.drain() {
            timer.abandon(call, outcome);
        }
    }

    /// The process is over at `end`.
    pub fn finish(mut self, end: Option<Tsc>, timer: &mut CallTimer<'_>) {
        for (signature, lookalikes) in std::mem::take(&mut self.by_resume_address).into_values().flatten() {
            // A JIT compiler's on-stack replacement looks like a switch, but the calls go on, and end unseen.
            let is_waiting = switcher(&signature).is_some_and(|switcher| self.proved_switchers.contains(&switcher));
            for call in lookalikes.calls {
                if is_waiting { timer.abandon_at(call, end) } else { timer.abandon(call, Outcome::Switch) }
            }
        }
    }

    /// `switcher` is a library's or a runtime's, and is known to leave stacks that go on.
    pub(super) fn trust(&mut self, switcher: FunctionId) {
        self.proved_switchers.insert(switcher);
    }

    /// One of `candidates` goes on.
    pub(super) fn resume(&mut self, candidates: &[CandidateStack]) {
        self.proved_switchers.extend(candidates.first().and_then(|candidate| switcher(&candidate.signature)));
    }

    /// Takes all open calls, and keeps no stacks from then on.
    fn drain(&mut self) -> impl Iterator<Item = SuspendedCall> + use<> {
        self.is_complete = false;
        self.weight = 0;
        let all = std::mem::take(&mut self.by_resume_address).into_values();
        all.flat_map(|signatures| signatures.into_values()).flat_map(|lookalikes| lookalikes.calls)
    }

    /// Counts one more stack of `signature`. `None` if it cannot be kept.
    fn add(&mut self, signature: Signature) -> Option<&mut Lookalikes> {
        self.switchers.extend(switcher(&signature));
        let at = resume_address(&signature).filter(|_| self.is_complete)?;
        let length = signature.len();
        let lookalikes = self.by_resume_address.entry(at).or_default().entry(signature).or_default();
        if lookalikes.count == 0 {
            self.weight += length;
        }
        lookalikes.count += 1;
        Some(lookalikes)
    }

    /// Returns false if it is sure that a stack with the same frames has been suspended before.
    pub(super) fn suspend(
        &mut self,
        signature: Signature,
        calls: Vec<SuspendedCall>,
        timer: &mut CallTimer<'_>,
    ) -> bool {
        self.has_coroutines |= signature.iter().any(|entry| matches!(entry.link, Link::Call { .. }));
        let count = calls.len();
        let is_new = self.seen.len() > MAX_WEIGHT / 16 || self.seen.insert(FxBuildHasher.hash_one(&signature));
        match self.add(signature) {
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

    /// Suspends a stack that is one of `candidates`, with the frames `above` on top. Each signature that it may have is
    /// kept.
    pub(super) fn suspend_one_of(
        &mut self,
        candidates: &[CandidateStack],
        above: &[StackEntry],
        timer: &mut CallTimer<'_>,
    ) {
        self.abandon_calls_of(candidates, timer);
        // Candidates stay in the pool until one is left. So if the stack has its old signature again, nothing has
        // changed.
        if candidates.iter().all(|candidate| candidate.signature[candidate.length..] == *above) {
            return;
        }
        for CandidateStack { signature, length, .. } in candidates {
            self.suspend(signature[..*length].iter().chain(above).copied().collect(), Vec::new(), timer);
        }
    }

    /// One of `candidates` has run, and it will never be known which.
    pub(super) fn abandon_calls_of(&mut self, candidates: &[CandidateStack], timer: &mut CallTimer<'_>) {
        if !timer.times_calls {
            return;
        }
        for candidate in candidates {
            let Some(lookalikes) = self.lookalikes(&candidate.signature) else { continue };
            let calls = std::mem::take(&mut lookalikes.calls);
            self.weight -= calls.len();
            calls.into_iter().for_each(|call| timer.abandon(call, Outcome::Switch));
        }
    }

    fn lookalikes(&mut self, signature: &Signature) -> Option<&mut Lookalikes> {
        self.by_resume_address.get_mut(&resume_address(signature)?)?.get_mut(signature)
    }

    /// Takes out one stack of `signature`. Returns its calls, unless there are several such stacks.
    pub(super) fn take(&mut self, signature: &Signature, timer: &mut CallTimer<'_>) -> Vec<SuspendedCall> {
        let Some(lookalikes) = self.lookalikes(signature) else { return Vec::new() };
        let calls = std::mem::take(&mut lookalikes.calls);
        lookalikes.count -= 1;
        let has_others = lookalikes.count != 0;
        self.weight -= calls.len();
        if has_others {
            calls.into_iter().for_each(|call| timer.abandon(call, Outcome::Switch));
            return Vec::new();
        }
        self.weight -= signature.len();
        let at = resume_address(signature).expect("it has been found by that");
        let signatures = self.by_resume_address.entry(at).or_default();
        signatures.remove(signature);
        if signatures.is_empty() {
            self.by_resume_address.remove(&at);
        }
        calls
    }

    /// The stacks that go on `at` a place.
    pub(super) fn resuming_at(&self, at: Place) -> Vec<CandidateStack> {
        let signatures = self.by_resume_address.get(&at).into_iter().flat_map(|signatures| signatures.keys());
        signatures.map(|signature| CandidateStack::cut_to(signature, chain_start(signature))).collect()
    }

    /// Each frame of `function` among the innermost `reach` of a stack.
    pub(super) fn holding(&self, function: FunctionId, reach: usize) -> Vec<CandidateStack> {
        let mut candidates = Vec::new();
        for signature in self.signatures() {
            let frames = (0..signature.len())
                .rev()
                .take(reach)
                .filter(|&index| signature[index].edge.function() == Some(function));
            candidates.extend(frames.map(|index| CandidateStack::cut_to(signature, index + 1)));
        }
        candidates
    }
}

/// A stack that has been resumed, while it may be any of several.
#[derive(Debug)]
pub(super) struct Resumed {
    pub(super) candidates: Vec<CandidateStack>,
    /// So many of the thread's frames stand for those of the candidates.
    pub(super) frames: usize,
    /// When it was resumed.
    pub(super) at: Reading,
}
