//! Times single calls, by following a thread from node to node of the context tree.
//!
//! Following nodes instead of call instructions means that every repair of a stack also opens and closes calls here.

use std::ops::Range;

use super::report::Report;
use super::tally::Move;
use super::tree::{Label, Marker, Node, Tree};
use crate::code::{Catalog, FunctionId, Role};
use crate::flow::{Pause, TimedCall};
use crate::stream::Gap;
use crate::units::{Cpu, Nanos, Thread, Ticks, Tsc};

/// One call of a function.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub function: FunctionId,
    pub node: Node,
    /// How many calls are open beneath it.
    pub depth: usize,
    /// Orders the calls of a thread by their start, however coarse the clock.
    pub serial: u64,
    pub start: Option<Tsc>,
    /// The same as `start` while the call is open.
    pub end: Option<Tsc>,
    pub off_cpu: Ticks,
    /// Whether its entry was seen, and its exit. A gap or the edge of the trace hides them.
    pub has_start: bool,
    pub has_end: bool,
}

impl Call {
    pub fn is_whole(&self) -> bool {
        self.has_start && self.has_end
    }

    /// For how long it was seen to be open; `None` if the trace has no time for its start.
    pub fn elapsed(&self) -> Option<Ticks> {
        Ticks::between(self.start, self.end)
    }

    /// `None` unless it was seen from entry to exit.
    pub fn duration(&self) -> Option<Ticks> {
        self.elapsed().filter(|_| self.is_whole())
    }
}

/// What a thread's time went to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    Running,
    /// On a CPU, in code that is not traced.
    Untraced(Pause),
    OffCpu,
}

/// The thread in which a call happens, and what an observer needs to name the call.
pub struct ThreadInfo<'a> {
    pub thread: Thread,
    pub name: &'a str,
    pub cpu: Option<Cpu>,
    pub catalog: &'a mut Catalog,
    pub tree: &'a Tree,
    pub window: &'a Range<Tsc>,
}

/// Is told of single calls and of gaps as they are merged into a profile.
/// Each thread's calls come in order, a run at a time.
pub trait Observer {
    fn enter(&mut self, _call: &Call, _info: &mut ThreadInfo<'_>) {}
    fn exit(&mut self, _call: &Call, _info: &mut ThreadInfo<'_>) {}
    /// Time has passed with `node` on top of the thread's stack.
    fn spend(&mut self, _node: Node, _activity: Activity, _ticks: Ticks, _info: &mut ThreadInfo<'_>) {}
    fn gap(&mut self, _gap: &Gap) {}
    /// In a replay, `end` is when the interval ended in the recording.
    fn interval(&mut self, _report: Report, _end: Option<Nanos>) {}

    /// False once the observer needs no more of the stream.
    fn wants_more(&self) -> bool {
        true
    }
}

impl Observer for () {}

#[derive(Clone, Copy, Debug)]
struct OpenFrame {
    node: Node,
    /// `None` for a marker or a thunk. While the call is open, its `off_cpu` holds the thread's total at its start.
    call: Option<Call>,
}

/// The open calls of one thread.
#[derive(Clone, Debug, Default)]
pub struct CallTimer {
    /// One for each node of the stack but the root, the outermost first.
    frames: Vec<OpenFrame>,
    /// How many of the frames have a call.
    calls: usize,
    /// The serial of the next call.
    serial: u64,
    now: Option<Tsc>,
    /// Why tracing has been off since `now`, if it has.
    pause: Option<Pause>,
    /// The thread's total time off the CPU, up to `now`.
    off_cpu: Ticks,
    /// Its time off the CPU since `now`, which no call has been charged with yet.
    unspent: Ticks,
    /// The nodes that `advance` has to open, the innermost first. It is a field only to keep its allocation.
    to_open: Vec<Node>,
}

impl CallTimer {
    pub fn was_away(&mut self, span: Ticks) {
        self.unspent += span;
    }

    pub fn map_nodes(&mut self, mut map: impl FnMut(Node) -> Node) {
        for frame in &mut self.frames {
            frame.node = map(frame.node);
            if let Some(call) = &mut frame.call {
                call.node = frame.node;
            }
        }
    }

    /// Closes all open calls as incomplete, since their ends will not be seen.
    pub fn cut(&mut self, info: &mut ThreadInfo<'_>, observer: &mut dyn Observer) {
        self.pop_to(0, false, info, observer);
    }

    /// A guest has exited to `host`. Its calls have not ended, but they are off the thread's stack.
    pub fn suspend(&mut self, host: Node, time: Option<Tsc>, info: &mut ThreadInfo<'_>, observer: &mut dyn Observer) {
        self.spend(time.max(self.now), info, observer);
        let is_vm = |frame: &OpenFrame| matches!(info.tree.label(frame.node), Label::Vm(_));
        let kept = self.frames.iter().position(is_vm).unwrap_or(info.tree.depth(host));
        self.pop_to(kept, false, info, observer);
    }

    /// The thread has moved to `node`.
    /// Closes the calls that are not on that node's stack, and opens those that are new.
    pub(super) fn advance(
        &mut self,
        node: Node,
        time: Option<Tsc>,
        how: Move,
        info: &mut ThreadInfo<'_>,
        observer: &mut dyn Observer,
    ) {
        if time > self.now {
            self.spend(time, info, observer);
        }
        self.pause = if let Move::Pause(why) = how { Some(why) } else { None };
        let tree = info.tree;
        // How many frames a node's stack has.
        let level = |node: Node| tree.depth(node).saturating_sub(1);
        // Find the innermost node that the old stack and the new one share.
        let mut shared = node;
        self.to_open.clear();
        while level(shared) != 0 && self.frames.get(level(shared) - 1).is_none_or(|frame| frame.node != shared) {
            self.to_open.push(shared);
            shared = tree.parent(shared);
        }
        // A loop of tail calls comes round to a node that is open already.
        if how == Move::Enter && self.to_open.is_empty() {
            self.to_open.push(shared);
            shared = tree.parent(shared);
        }
        // If frames appear that nothing was seen to call, the stack has been repaired, and the old calls were not seen
        // to end.
        let is_repair = self.to_open.len() > 1
            || tree.is_folded(node)
            || (how != Move::Enter && self.to_open.first().is_some_and(|&node| !tree.is_tail(node)));
        self.pop_to(level(shared), !is_repair, info, observer);
        while let Some(node) = self.to_open.pop() {
            // Calls that share a folded node cannot be paired with their returns, so none of them is whole.
            let has_start = how == Move::Enter && self.to_open.is_empty() && !tree.is_folded(node);
            self.push(node, has_start, info, observer);
        }
        // A return out of the traced code ends the calls above the frames that were not seen.
        if how == Move::Pause(Pause::Return) {
            let is_uncertain = |frame: &OpenFrame| matches!(tree.label(frame.node), Label::Marker(Marker::Uncertain));
            self.pop_to(self.frames.iter().rposition(is_uncertain).map_or(0, |index| index + 1), true, info, observer);
        }
    }

    /// Reports a call that began and ended within the run which started in `node`, and so never left the CPU.
    pub fn report_inner(
        &mut self,
        call: &TimedCall,
        node: Node,
        info: &mut ThreadInfo<'_>,
        observer: &mut dyn Observer,
    ) {
        let &TimedCall { function, has_start, start, end } = call;
        // As in `advance`, the thread's time never runs backwards.
        let (start, end) = (start.max(self.now), end.max(self.now));
        let CallTimer { calls: depth, serial, .. } = *self;
        self.serial += 1;
        let call = Call { function, node, depth, serial, start, end, off_cpu: Ticks(0), has_start, has_end: true };
        report_exit(call, info, observer);
    }

    /// Moves `now` on to `time`, and charges the time in between to the top frame.
    fn spend(&mut self, time: Option<Tsc>, info: &mut ThreadInfo<'_>, observer: &mut dyn Observer) {
        let span = Ticks::between(self.now, time).unwrap_or_default();
        self.now = time;
        let away = std::mem::take(&mut self.unspent).min(span);
        self.off_cpu += away;
        let Some(top) = self.frames.last() else { return };
        let activity = self.pause.map_or(Activity::Running, Activity::Untraced);
        observer.spend(top.node, activity, Ticks(span.0 - away.0), info);
        if away != Ticks(0) {
            observer.spend(top.node, Activity::OffCpu, away, info);
        }
    }

    fn push(&mut self, node: Node, has_start: bool, info: &mut ThreadInfo<'_>, observer: &mut dyn Observer) {
        let function = info.tree.function(node).filter(|&id| info.catalog.function(id).role != Role::Thunk);
        let call = function.map(|function| Call {
            function,
            node,
            depth: self.calls,
            serial: self.serial,
            start: self.now,
            end: self.now,
            off_cpu: self.off_cpu,
            has_start,
            has_end: false,
        });
        self.frames.push(OpenFrame { node, call });
        if let Some(call) = call {
            self.calls += 1;
            self.serial += 1;
            if info.window.contains(&Tsc::order(call.start)) {
                observer.enter(&call, info);
            }
        }
    }

    /// Closes all but the outermost `length` frames.
    fn pop_to(&mut self, length: usize, has_end: bool, info: &mut ThreadInfo<'_>, observer: &mut dyn Observer) {
        while self.frames.len() > length {
            let Some(call) = self.frames.pop().and_then(|frame| frame.call) else { continue };
            self.calls -= 1;
            let off_cpu = Ticks(self.off_cpu.0 - call.off_cpu.0);
            report_exit(Call { end: self.now, off_cpu, has_end, ..call }, info, observer);
        }
    }
}

/// Gives `observer` the part of `call` that lies in the window.
#[inline]
fn report_exit(call: Call, info: &mut ThreadInfo<'_>, observer: &mut dyn Observer) {
    let Range { start: from, end: until } = *info.window;
    let start = Tsc::order(call.start);
    let end = Tsc::order(call.end);
    if start < until && end >= from {
        let clipped = Call {
            start: call.start.map(|start| start.max(from)),
            end: call.end.map(|end| end.min(until)),
            has_start: call.has_start && start >= from,
            has_end: call.has_end && end < until,
            ..call
        };
        observer.exit(&clipped, info);
    }
}
