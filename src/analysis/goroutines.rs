//! Finds the goroutine that has ended another's wait, by its call of `runtime.ready`.
//!
//! The trace does not say which goroutine is readied. The kind of wait narrows it down, and of the calls that are left
//! the last one is taken, since a readied goroutine runs next.
//!
//! This takes a pass of its own, with every thread and every frame, whatever the user has selected or hidden.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chain::{Link, OtherThread, WaitKind};
use super::trail::Trail;
use crate::code::{Catalog, FunctionId};
use crate::profile::Matcher;
use crate::pt::clock::Conversion;
use crate::stacks::{Boundary, Edge, Node, Observer, Serial, Slice, ThreadInfo, Tree};
use crate::stream::Gap;
use crate::units::{Thread, Ticks, Tsc};

const MAX_LINKS: usize = 8;

/// Where a goroutine can wait, and where its wait can be ended. The network poller does not call `runtime.ready`.
const ENDED_BY: [(&str, &[&str]); 7] = [
    ("runtime.chanrecv", &["runtime.chansend", "runtime.closechan", "runtime.selectgo"]),
    ("runtime.chansend", &["runtime.chanrecv", "runtime.closechan", "runtime.selectgo"]),
    ("runtime.selectgo", &["runtime.chansend", "runtime.chanrecv", "runtime.closechan", "runtime.selectgo"]),
    ("runtime.semacquire1", &["runtime.semrelease1"]),
    ("sync.runtime_notifyListWait", &["sync.runtime_notifyListNotifyOne", "sync.runtime_notifyListNotifyAll"]),
    ("time.Sleep", &[]),
    ("runtime.netpollblock", &[]),
];

/// A time for which a goroutine was on no thread.
#[derive(Clone, Debug)]
pub struct Parked {
    /// The one that it has left.
    pub thread: Thread,
    pub time: Range<Tsc>,
}

#[derive(Clone, Debug)]
struct Park {
    stack: Node,
    time: Range<Tsc>,
}

#[derive(Debug)]
struct Ready {
    time: Tsc,
    thread: Thread,
    name: Arc<str>,
    stack: Node,
    /// That from which the calling goroutine has last come back.
    park: Option<Park>,
}

#[derive(Debug, Default)]
struct OnThread {
    /// By depth.
    open: Vec<Option<FunctionId>>,
    /// When the running goroutine was last away.
    away: Option<Range<Tsc>>,
    /// The frames that it came back with.
    parked_in: Vec<Option<FunctionId>>,
}

/// The observer that finds the chain of one wait.
#[derive(Debug)]
pub struct Goroutines {
    parked: Parked,
    /// Where that goroutine has parked.
    stack: Option<Node>,
    tree: Tree,
    ready: Matcher,
    threads: FxHashMap<Thread, OnThread>,
    /// When each suspended call was left.
    left: FxHashMap<Serial, Tsc>,
    readies: Vec<Ready>,
    /// Whether a call of `runtime.ready` may have been missed during the wait.
    has_gap: bool,
    is_past_wait: bool,
    clock: Conversion,
}

fn node_of(frames: &[Option<FunctionId>], tree: &mut Tree) -> Node {
    frames.iter().flatten().fold(Node::TOP, |caller, &function| tree.child(caller, Edge::call(function)))
}

impl Observer for Goroutines {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let own = self.threads.entry(info.thread).or_default();
        own.open.resize(slice.depth, None);
        own.open.push(Some(slice.function));
        if let Some((call, _)) = slice.call.filter(|_| slice.opening == Boundary::Switch)
            && let Some((since, until)) = self.left.remove(&call).zip(slice.start)
        {
            own.away = Some(since..until);
            own.parked_in.clone_from(&own.open);
        }
        if let Some(time) = slice.start.filter(|time| (self.parked.time.start..=self.parked.time.end).contains(time))
            && self.ready.matches(slice.function, info.catalog)
        {
            let park = own.away.clone().map(|time| Park { stack: node_of(&own.parked_in, &mut self.tree), time });
            let (name, stack) = (info.name.into(), node_of(&own.open, &mut self.tree));
            self.readies.push(Ready { time, thread: info.thread, name, stack, park });
        }
        // Runs come in the order of their starts, and a stack is resumed only at the start of one.
        self.is_past_wait |= slice.opening == Boundary::Switch && slice.start > Some(self.parked.time.end);
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let own = self.threads.entry(info.thread).or_default();
        if slice.closing == Boundary::Switch {
            self.left.extend(slice.call.map(|(call, _)| call).zip(slice.end));
            if self.stack.is_none() && info.thread == self.parked.thread && slice.end == Some(self.parked.time.start) {
                self.stack = Some(node_of(&own.open[..own.open.len().min(slice.depth + 1)], &mut self.tree));
            }
        }
        if slice.closing != Boundary::Seen || slice.depth == 0 {
            own.away = None;
        }
    }

    fn gap(&mut self, gap: &Gap) {
        let Range { start, end } = self.parked.time;
        self.has_gap |= gap.start_ns <= self.clock.nanos(end)
            && gap.end_ns.is_none_or(|until| Some(until) >= self.clock.nanos(start));
    }

    fn wants_more(&self) -> bool {
        !self.is_past_wait
    }
}

impl Goroutines {
    pub fn new(parked: Parked, clock: Conversion) -> Goroutines {
        let (tree, threads, left, readies) = Default::default();
        let ready = Matcher::new("runtime.ready".into());
        Goroutines {
            parked,
            stack: None,
            tree,
            ready,
            threads,
            left,
            readies,
            has_gap: false,
            is_past_wait: false,
            clock,
        }
    }

    /// `None` if the goroutine was only preempted, or the coroutine is none of Go's.
    pub fn chain(&self, catalog: &mut Catalog) -> Option<Link> {
        self.link(&Park { stack: self.stack?, time: self.parked.time.clone() }, catalog, MAX_LINKS)
    }

    fn link(&self, park: &Park, catalog: &mut Catalog, links: usize) -> Option<Link> {
        let (tree, clock, pid) = (&self.tree, self.clock, self.parked.thread.pid);
        let mut has = |stack: Node, name: &str| {
            tree.stack(stack).filter_map(|node| tree.function(node)).any(|id| *catalog.function(id).name.text == *name)
        };
        let (_, enders) = ENDED_BY.into_iter().find(|(place, _)| has(park.stack, place))?;
        let mut candidates = Vec::from_iter(self.readies.iter().filter(|ready| {
            let is_in_time = ready.thread.pid == pid && (park.time.start..=park.time.end).contains(&ready.time);
            links != 0 && is_in_time && enders.iter().any(|ender| has(ready.stack, ender))
        }));
        candidates.sort_by_key(|ready| ready.time);
        let time = park.time.start..candidates.last().map_or(park.time.end, |ready| ready.time);
        let thread = candidates.last().map(|ready| {
            let own =
                ready.park.as_ref().filter(|own| 2 * Ticks::shared(&own.time, &time).0 > (time.end - time.start).0);
            let own = own.map(|own| Park { stack: own.stack, time: own.time.start.max(time.start)..own.time.end });
            let outermost = tree.stack(ready.stack).filter_map(|node| tree.function(node)).last();
            OtherThread {
                tid: ready.thread.tid.own(),
                in_guest: ready.thread.tid.own() != ready.thread.tid,
                comm: Some(ready.name.to_string()),
                goroutine: outermost.map(|id| catalog.function(id).name.text.to_string()),
                woke_from: Trail::of(ready.stack, tree, catalog),
                wait: own.and_then(|own| self.link(&own, catalog, links - 1)).map(Box::new),
                ..OtherThread::default()
            }
        });
        Some(Link {
            kind: WaitKind::Parked,
            time_ns: clock.nanos(time.start)?..clock.nanos(time.end)?,
            stack: Trail::of(park.stack, tree, catalog),
            thread,
            woken_by_interrupt: false,
            candidates: Some(candidates.len()).filter(|_| !self.has_gap && links != 0),
        })
    }
}
