//! Finds the goroutine that has ended another's wait, by its call of `runtime.ready`.
//!
//! The trace does not say which goroutine is readied. The kind of wait narrows it down, and of the calls that are left
//! the last one is taken, since a readied goroutine runs next.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chain::{Link, OtherThread, WaitKind};
use super::trail::Trail;
use crate::code::{Catalog, FunctionId};
use crate::profile::Matcher;
use crate::pt::clock::Conversion;
use crate::stacks::{Boundary, Edge, Node, Serial, Slice, ThreadInfo, Tree};
use crate::units::{Pid, Thread, Ticks, Tsc};

/// After so many calls of `runtime.ready`, later waits are not followed.
const MAX_READIES: usize = 1 << 20;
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
pub struct Park {
    pub stack: Node,
    pub time: Range<Tsc>,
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
    /// By depth. Those that were entered before the first switch are not known.
    open: Vec<Option<FunctionId>>,
    /// When the running goroutine was last away.
    away: Option<Range<Tsc>>,
    /// The frames that it came back with.
    parked_in: Vec<Option<FunctionId>>,
}

#[derive(Debug)]
pub struct Goroutines {
    ready: Matcher,
    /// Nothing is followed until a stack has been left, so other programs pay nothing.
    has_switched: bool,
    threads: FxHashMap<Thread, OnThread>,
    /// When each suspended call was left.
    left: FxHashMap<Serial, Tsc>,
    readies: Vec<Ready>,
}

impl Default for Goroutines {
    fn default() -> Goroutines {
        let (threads, left, readies) = Default::default();
        Goroutines { ready: Matcher::new("runtime.ready".into()), has_switched: false, threads, left, readies }
    }
}

fn node_of(frames: &[Option<FunctionId>], tree: &mut Tree) -> Node {
    frames.iter().flatten().fold(Node::TOP, |caller, &function| tree.child(caller, Edge::call(function)))
}

impl Goroutines {
    /// Stacks go into `tree`.
    #[inline]
    pub fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>, tree: &mut Tree) {
        if !self.has_switched {
            return;
        }
        let own = self.threads.entry(info.thread).or_default();
        own.open.resize(slice.depth, None);
        own.open.push(Some(slice.function));
        if let Some((call, _)) = slice.call.filter(|_| slice.opening == Boundary::Switch)
            && let Some((since, until)) = self.left.remove(&call).zip(slice.start)
        {
            own.away = Some(since..until);
            own.parked_in.clone_from(&own.open);
        }
        if let Some(time) = slice.start.filter(|_| self.readies.len() < MAX_READIES)
            && self.ready.matches(slice.function, info.catalog)
        {
            let park = own.away.clone().map(|time| Park { stack: node_of(&own.parked_in, tree), time });
            let (name, stack) = (info.name.into(), node_of(&own.open, tree));
            self.readies.push(Ready { time, thread: info.thread, name, stack, park });
        }
    }

    #[inline]
    pub fn exit(&mut self, slice: &Slice, info: &ThreadInfo<'_>) {
        if slice.closing == Boundary::Switch {
            self.has_switched = true;
            self.left.extend(slice.call.map(|(call, _)| call).zip(slice.end));
        }
        if self.has_switched && (slice.closing != Boundary::Seen || slice.depth == 0) {
            self.threads.entry(info.thread).or_default().away = None;
        }
    }

    /// The chain that starts with `park`, in the process `pid`. `None` if the goroutine was only preempted.
    pub fn follow(&self, park: &Park, pid: Pid, tree: &Tree, catalog: &mut Catalog, clock: Conversion) -> Option<Link> {
        self.link(park, pid, (tree, catalog, clock), MAX_LINKS)
    }

    fn link(&self, park: &Park, pid: Pid, names: (&Tree, &mut Catalog, Conversion), links: usize) -> Option<Link> {
        let (tree, catalog, clock) = names;
        let mut has = |stack: Node, name: &str| {
            tree.stack(stack).filter_map(|node| tree.function(node)).any(|id| *catalog.function(id).name.text == *name)
        };
        let (_, enders) = ENDED_BY.into_iter().find(|(place, _)| has(park.stack, place))?;
        let is_complete = self.readies.len() < MAX_READIES && links != 0;
        let mut candidates = Vec::from_iter(self.readies.iter().filter(|ready| {
            let is_in_time = ready.thread.pid == pid && (park.time.start..=park.time.end).contains(&ready.time);
            is_complete && is_in_time && enders.iter().any(|ender| has(ready.stack, ender))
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
                wait: own.and_then(|own| self.link(&own, pid, (tree, catalog, clock), links - 1)).map(Box::new),
                ..OtherThread::default()
            }
        });
        Some(Link {
            kind: WaitKind::Parked,
            time_ns: clock.nanos(time.start)?..clock.nanos(time.end)?,
            stack: Trail::of(park.stack, tree, catalog),
            thread,
            woken_by_interrupt: false,
            candidates: Some(candidates.len()),
        })
    }
}
