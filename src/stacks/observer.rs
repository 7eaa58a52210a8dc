//! What a view can be told of single calls as the stacks are followed.

use std::sync::Arc;

use super::edge::Marker;
use super::wait::Wait;
use crate::code::{Catalog, CodeSite, FunctionId, Object};
use crate::flow::Pause;
use crate::stream::{Gap, ProbedCall};
use crate::units::{Cpu, InstructionNumber, Thread, Ticks, Tsc};

/// Numbers calls and slices in the order in which they were merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serial(pub u64);

/// What became of a call. Only the first gives it a duration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was seen to return, or to be unwound.
    Ended,
    /// Part of its thread's flow is missing.
    Gap,
    /// It went past what was traced or selected: the end of `--time`, an address filter, or the PT driver.
    Edge,
    /// It was open when its thread, its program or the trace ended.
    Open,
    /// The thread left its stack, and the trace does not settle which return is its own.
    Switch,
}

/// A call that the profile has counted.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub function: FunctionId,
    pub serial: Serial,
    pub start: Option<Tsc>,
    /// Unless it has [`Outcome::Ended`], the last time at which it is known to have been open.
    pub end: Option<Tsc>,
    /// This includes the time for which its coroutine was suspended. `None` if the records do not say.
    pub off_cpu: Option<Ticks>,
    pub outcome: Outcome,
}

impl Call {
    /// For how long it is known to have been open.
    pub fn age(&self) -> Option<Ticks> {
        Ticks::between(self.start, self.end)
    }
}

/// How a frame came onto a thread's stack, or left it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// By its call, or by the end of that.
    Seen,
    /// With the rest of a coroutine's or a guest's stack.
    Switch,
    Unseen,
}

/// A stretch of time for which a frame was on one thread's stack. The slices of a thread nest.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub function: FunctionId,
    /// The marker between it and the function beneath.
    pub marker: Option<Marker>,
    /// How many slices are open beneath it.
    pub depth: usize,
    pub serial: Serial,
    /// The frame's call and its start, if those are known. A coroutine's call can have many slices.
    pub call: Option<(Serial, Tsc)>,
    pub start: Option<Tsc>,
    /// The same as `start` while it is open.
    pub end: Option<Tsc>,
    /// The numbers of its task's next instruction at those two times. They hold only in a pass that has an index.
    pub first_instruction: InstructionNumber,
    pub end_instruction: InstructionNumber,
    pub opening: Boundary,
    pub closing: Boundary,
}

impl Slice {
    /// That of its call, if the call ends with it.
    pub fn duration(&self) -> Option<Ticks> {
        Ticks::between(self.call.map(|(_, start)| start), self.end).filter(|_| self.closing == Boundary::Seen)
    }
}

/// A thread's way through one site of its running function.
#[derive(Clone, Copy, Debug)]
pub struct Passage {
    pub function: FunctionId,
    pub site: CodeSite,
    /// That of a slice which would begin now.
    pub depth: usize,
    pub start: Option<Tsc>,
    pub ticks: Ticks,
}

/// What a thread's time went to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    Running,
    /// On a CPU, in code that is not traced.
    Untraced(Pause),
    OffCpu,
    /// It is not in the trace, and the records do not say whether it was on a CPU.
    Unknown,
}

/// The thread in which something happens, and what an observer needs to name functions.
pub struct ThreadInfo<'a> {
    pub thread: Thread,
    pub name: &'a str,
    pub cpu: Option<Cpu>,
    pub catalog: &'a mut Catalog,
}

/// Is told of single calls and of gaps. What concerns one thread comes in order, a run at a time.
pub trait Observer {
    /// Comes once for each call that the profile counts, among those that its `Detail` asks for.
    fn call(&mut self, _call: &Call, _info: &mut ThreadInfo<'_>) {}

    /// This, `exit`, `spend` and `wait` come only with the detail of all calls.
    fn enter(&mut self, _slice: &Slice, _info: &mut ThreadInfo<'_>) {}
    fn exit(&mut self, _slice: &Slice, _info: &mut ThreadInfo<'_>) {}
    /// Time has passed in the thread's innermost slice, and so many instructions have run.
    fn spend(&mut self, _activity: Activity, _ticks: Ticks, _instructions: u64, _info: &mut ThreadInfo<'_>) {}

    /// Takes the place of `spend` in a function with sites.
    fn pass(&mut self, passage: &Passage, info: &mut ThreadInfo<'_>) {
        self.spend(Activity::Running, passage.ticks, passage.site.instructions.into(), info);
    }
    /// Comes before the `spend` of that time.
    fn wait(&mut self, _wait: &Wait, _info: &mut ThreadInfo<'_>) {}

    /// So many calls, which have no slices, begin at about this time.
    fn count_calls(&mut self, _time: Tsc, _calls: u64, _info: &mut ThreadInfo<'_>) {}

    /// In the pass that makes the index: a thread runs above callers that only a later pass can know.
    fn unknown_callers(&mut self) {}

    fn gap(&mut self, _gap: &Gap) {}

    /// Comes before any of the call's flow.
    fn probed_call(&mut self, _call: &ProbedCall) {}
    /// It has been mapped, whether or not its code will run.
    fn object(&mut self, _object: &Arc<Object>) {}
    /// False once the observer needs no more of the stream.
    fn wants_more(&self) -> bool {
        true
    }
}

impl Observer for () {}
