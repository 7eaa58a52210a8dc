//! Pairs the samples of probes into calls.
//!
//! A call is known by its stack pointer at the entry, which is the same at its return, whatever thread runs it by then.
//! Go moves its stacks, so there a goroutine's calls are kept in order instead.
//!
//! Go's preemption signal is often taken at a breakpoint, since the trap is slow. The goroutine is resumed by a RET,
//! without the resume flag, so the breakpoint fires again.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::plan::{Site, Timed};
use crate::code::Function;
use crate::stream::{ProbeSample, ProbedCall};
use crate::units::{Cpu, Nanos, Pid, Thread};

/// Calls that never end are forgotten beyond this number.
const MAX_OPEN: usize = 1 << 18;

/// Why a call is no longer open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Returned,
    /// The same, after it has been reported as still open.
    ReturnedLate,
    /// It has been left in a way that no probe saw, at some time before now.
    Unseen,
    /// Samples were lost, so it may have ended at any time.
    Lost,
    /// Its thread, its program or the tracing has ended, or it has been open for long enough.
    Open,
    /// It is taken for a second sample of its goroutine's open call. After a panic, it would be a call of its own.
    Repeated,
}

#[derive(Clone, Debug)]
pub struct OpenCall {
    pub call: ProbedCall,
    timed: Arc<Timed>,
    stack_pointer: u64,
    return_address: u64,
    /// The event that saw it begin.
    seen_by: (Option<Cpu>, u64),
    /// The stack pointer of the call within it that has just returned, until another begins.
    returned_callee: Option<u64>,
    /// Whether it may go on in any thread of its process.
    pub can_move: bool,
    /// Whether samples have been lost since it began. Only its trace can then say when it ended.
    pub is_in_doubt: bool,
    pub reported: Reported,
}

/// Whether a call has been made a candidate while it was still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reported {
    No,
    /// Its trace is still retained, so that its hit can be completed.
    AwaitingEnd,
    GivenUp,
}

impl OpenCall {
    pub fn function(&self) -> &Arc<Function> {
        &self.timed.function
    }
}

#[derive(Debug, Default)]
pub struct OpenCalls {
    /// By process, and by stack pointer or goroutine.
    open: FxHashMap<(Pid, u64), Vec<OpenCall>>,
    /// Those that have ended since they were last taken.
    pub ended: Vec<(OpenCall, End)>,
    /// Whether a call has returned in another thread than it began in.
    has_moved: bool,
}

impl OpenCalls {
    pub fn iter(&self) -> impl Iterator<Item = &OpenCall> + Clone {
        self.open.values().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut OpenCall> {
        self.open.values_mut().flatten()
    }

    /// Samples must come in order of time.
    pub fn sample(&mut self, site: &Site, sample: &ProbeSample, thread: Thread, cpu: Option<Cpu>, time: Nanos) {
        let key = (thread.pid, if site.is_go { sample.goroutine() } else { sample.stack_pointer() });
        if site.is_return_site {
            let is_its = |open: &OpenCall| open.return_address == 0 || open.return_address == sample.ip.0;
            self.leave((thread.pid, key.1.wrapping_sub(sample.word_size())), is_its, thread, time);
        }
        if let Some(timed) = &site.enters {
            let arguments = sample.arguments(site.is_go);
            let call = ProbedCall {
                function: timed.function.label(),
                pid: thread.pid,
                tid: thread.tid,
                start_ns: time,
                end_ns: time,
                has_ended: false,
                arguments,
            };
            let open = OpenCall {
                call,
                timed: Arc::clone(timed),
                stack_pointer: sample.stack_pointer(),
                return_address: sample.top_of_stack,
                seen_by: (cpu, sample.event),
                returned_callee: None,
                can_move: site.is_go || self.has_moved,
                is_in_doubt: false,
                reported: Reported::No,
            };
            self.enter(key, open, site.is_go);
        }
        if site.is_return {
            let at = Some(sample.stack_pointer());
            if site.is_go && self.innermost(key).is_some_and(|open| open.returned_callee == at) {
                return;
            }
            self.leave(key, |open| open.return_address == sample.top_of_stack, thread, time);
            if let Some(caller) = self.innermost(key) {
                caller.returned_callee = at;
            }
        }
    }

    fn innermost(&mut self, key: (Pid, u64)) -> Option<&mut OpenCall> {
        self.open.get_mut(&key)?.last_mut()
    }

    fn enter(&mut self, key: (Pid, u64), new: OpenCall, is_go: bool) {
        let time = new.call.start_ns;
        if self.open.len() >= MAX_OPEN {
            self.end_all(|_| true, End::Lost, time);
        }
        let calls = self.open.entry(key).or_default();
        let is_same_frame =
            |old: &OpenCall| (old.stack_pointer, old.return_address) == (new.stack_pointer, new.return_address);
        if let Some(old) = calls.last().filter(|old| is_same_frame(old) && Arc::ptr_eq(&old.timed, &new.timed)) {
            // A thread that was born while the probes were set can have them twice.
            let is_duplicate = old.seen_by.0 == new.seen_by.0 && old.seen_by.1 != new.seen_by.1;
            if old.timed.loops_to_entry || is_duplicate {
                return;
            }
            if is_go && !new.call.arguments.is_empty() && old.call.arguments == new.call.arguments {
                return self.ended.push((new, End::Repeated));
            }
        }
        let stays = |old: &OpenCall| match is_go && old.stack_pointer != new.stack_pointer {
            true => true,
            false => is_same_frame(old) && old.timed.has_tail_call && !Arc::ptr_eq(&old.timed, &new.timed),
        };
        self.ended.extend(calls.extract_if(.., |old| !stays(old)).map(|old| ended(old, End::Unseen, time)));
        if let Some(caller) = calls.last_mut() {
            caller.returned_callee = None;
        }
        calls.push(new);
    }

    /// Ends the innermost call that `is_its`, with those that have led to it by tail calls.
    fn leave(&mut self, key: (Pid, u64), is_its: impl Fn(&OpenCall) -> bool, thread: Thread, time: Nanos) {
        let Some(calls) = self.open.get_mut(&key) else { return };
        let Some(innermost) = calls.iter().rposition(is_its) else { return };
        self.ended.extend(calls.drain(innermost + 1..).map(|unwound| ended(unwound, End::Unseen, time)));
        let frame = calls[innermost].stack_pointer;
        while let Some(open) = calls.pop_if(|open| open.stack_pointer == frame) {
            self.has_moved |= open.call.tid != thread.tid;
            let can_move = open.can_move || self.has_moved;
            self.ended.push(ended(OpenCall { can_move, ..open }, End::Returned, time));
        }
        if calls.is_empty() {
            self.open.remove(&key);
        }
    }

    pub fn end_all(&mut self, is_over: impl Fn(&OpenCall) -> bool, end: End, time: Nanos) {
        self.open.retain(|_, calls| {
            self.ended.extend(calls.extract_if(.., |open| is_over(open)).map(|open| ended(open, end, time)));
            !calls.is_empty()
        });
    }
}

fn ended(mut open: OpenCall, end: End, time: Nanos) -> (OpenCall, End) {
    open.call.end_ns = time;
    open.call.has_ended = end == End::Returned;
    (open, end)
}
