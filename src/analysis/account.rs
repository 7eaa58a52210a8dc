//! What one call has spent its time on.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::goroutines::Parked;
use crate::flow::Pause;
use crate::stacks::{Activity, Node, Reason, Wait};
use crate::units::{Thread, Ticks, Tsc};

/// What time went to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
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
    /// From a guest's VM exit to its next entry.
    InHost,
    /// From leaving its coroutine's stack until that stack is known to run again.
    Parked,
    /// The trace does not tell its coroutine from others after it was suspended.
    Unsettled,
    /// Neither the trace nor the records say where the thread was.
    Missing,
}

impl Kind {
    /// As far as that shows without the kernel's frames.
    pub fn of(activity: Result<Activity, Kind>) -> Kind {
        match activity {
            Err(kind) => kind,
            Ok(Activity::OffCpu) => Kind::OffCpu,
            Ok(Activity::Unknown) => Kind::Missing,
            Ok(Activity::Running) => Kind::Running,
            Ok(Activity::Untraced(Pause::SystemCall)) => Kind::SystemCalls,
            Ok(Activity::Untraced(Pause::Interrupt)) => Kind::FaultsOrInterrupts,
            Ok(Activity::Untraced(Pause::VmExit)) => Kind::InHost,
            Ok(Activity::Untraced(Pause::Filtered | Pause::Return)) => Kind::FilteredOut,
        }
    }

    pub fn words(self) -> &'static str {
        match self {
            Kind::Running => "running",
            Kind::OffCpu => "off the CPU",
            Kind::PageFaults => "page faults",
            Kind::Interrupts => "interrupts",
            Kind::FaultsOrInterrupts => "page faults or interrupts",
            Kind::SystemCalls => "system calls",
            Kind::FilteredOut => "outside the filter",
            Kind::InHost => "in the host",
            Kind::Parked => "parked",
            Kind::Unsettled => "parked, or not told from other coroutines",
            Kind::Missing => "not in the trace",
        }
    }
}

/// A call's time by context, and by its thread's activity or else by why no thread is known to have had it.
pub(super) type Spent = FxHashMap<(Node, Result<Activity, Kind>), Ticks>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub calls: u64,
    pub instructions: u64,
}

#[derive(Clone, Debug)]
pub struct WaitSum {
    pub count: u64,
    pub span: Ticks,
    /// The part of that after being woken.
    pub runnable: Ticks,
    pub longest: Wait,
}

impl WaitSum {
    pub(super) fn of(wait: &Wait) -> WaitSum {
        let runnable = Ticks::between(wait.woken, Some(wait.since.saturating_add(wait.span))).unwrap_or_default();
        WaitSum { count: 1, span: wait.span, runnable, longest: wait.clone() }
    }

    pub fn add(&mut self, more: &WaitSum) {
        self.count += more.count;
        self.span += more.span;
        self.runnable += more.runnable;
        if more.longest.span > self.longest.span {
            self.longest = more.longest.clone();
        }
    }
}

/// Where and when a call's stack was left.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspension {
    pub stack: Node,
    pub thread: Thread,
    pub since: Option<Tsc>,
}

/// All that is kept of one call, by context.
#[derive(Clone, Debug, Default)]
pub struct Account {
    pub spent: Spent,
    pub work: FxHashMap<Node, Work>,
    pub waits: FxHashMap<(Node, Reason), WaitSum>,
    pub(super) longest_park: Option<Parked>,
    /// The lengths of its longest slices, one more than a screenful.
    pub(super) longest: BinaryHeap<Reverse<Ticks>>,
}

impl Account {
    pub(super) fn spend(&mut self, node: Node, activity: Result<Activity, Kind>, ticks: Ticks) {
        if ticks != Ticks(0) {
            *self.spent.entry((node, activity)).or_default() += ticks;
        }
    }

    /// Its coroutine has been suspended until then.
    pub(super) fn park(&mut self, Suspension { stack, thread, since }: Suspension, until: Option<Tsc>) {
        let Some((since, until)) = since.zip(until) else { return };
        self.spend(stack, Err(Kind::Parked), until - since);
        if self.longest_park.as_ref().is_none_or(|park| park.time.end - park.time.start < until - since) {
            self.longest_park = Some(Parked { thread, time: since..until });
        }
    }

    pub(super) fn note_slice(&mut self, length: Ticks) {
        if self.longest.len() <= SCREENFUL {
            self.longest.push(Reverse(length));
        } else if let Some(mut shortest) = self.longest.peek_mut().filter(|shortest| shortest.0 < length) {
            shortest.0 = length;
        }
    }
}

/// A listing of so many slices, each of up to two lines, fits a screen.
pub(super) const SCREENFUL: usize = 11;
