//! The part of a stream that the user asks about: a time, threads, spaces and a region.

use std::ops::Range;
use std::sync::Arc;

use super::region::Region;
use crate::code::{Pattern, Space, Visibility};
use crate::stream::{Cause, Gap, Runner, Setup};
use crate::units::{Nanos, Thread, Tid, Tsc};

/// An empty list leaves nothing out.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub time: Option<Range<Nanos>>,
    pub tids: Vec<Tid>,
    pub spaces: Vec<Space>,
    /// They run guests' threads, so their gaps can be those of any of `tids`.
    pub runners: Vec<Runner>,
    /// Only what ran in the calls of these functions.
    pub under: Option<Pattern>,
    /// It leaves no flow out, but decides whose frames have it.
    pub visibility: Option<Arc<Visibility>>,
}

impl Selection {
    /// Whether all threads count at all times.
    pub fn is_everything(&self) -> bool {
        self.time.is_none() && self.tids.is_empty()
    }

    /// That which the stream was made for, and then the user's.
    pub fn patterns_under(&self, setup: &Setup) -> Vec<Pattern> {
        setup.under.as_deref().map(Pattern::from).into_iter().chain(self.under.clone()).collect()
    }

    /// Whether only the tree of stacks can tell what counts.
    pub fn needs_stacks(&self, setup: &Setup) -> bool {
        !self.spaces.is_empty() || self.under.is_some() || setup.under.is_some()
    }

    /// The time, as the trace stamps it.
    pub fn window(&self, setup: &Setup) -> Range<Tsc> {
        match self.time.as_ref().zip(setup.clock()) {
            Some((time, clock)) => clock.first_tsc_from(time.start)..clock.first_tsc_from(time.end),
            None => Tsc::ALWAYS,
        }
    }

    pub fn has_thread(&self, thread: Thread) -> bool {
        self.tids.is_empty() || self.tids.contains(&thread.tid.own())
    }

    #[inline]
    pub fn has_space(&self, space: Space) -> bool {
        self.spaces.is_empty() || self.spaces.contains(&space)
    }

    pub fn has_gap(&self, gap: &Gap) -> bool {
        let overlaps = |time: &Range<Nanos>| {
            gap.start_ns.is_none_or(|start| start < time.end) && gap.end_ns.is_none_or(|end| end >= time.start)
        };
        // Flow without a time lies before any window. A seek finds some where it starts in a guest.
        let is_of_untimed_flow = gap.cause == Cause::MissingCode && gap.start_ns.or(gap.end_ns).is_none();
        let is_of_runner = |runner: &Runner| match *runner {
            Runner::Thread(tid) => gap.tid == Some(tid),
            Runner::Process(pid) => gap.pid == Some(pid),
        };
        let has_thread =
            |tid| self.tids.is_empty() || self.tids.contains(&tid) || self.runners.iter().any(is_of_runner);
        self.time.as_ref().is_none_or(|time| overlaps(time) && !is_of_untimed_flow) && gap.tid.is_none_or(has_thread)
    }
}

/// A selection, made ready for one stream. It is applied to stacks that have been repaired.
#[derive(Debug)]
pub struct Selector {
    pub selection: Selection,
    pub window: Range<Tsc>,
    pub region: Region,
}

impl Selector {
    pub fn new(selection: Selection, setup: &Setup) -> Selector {
        Selector { window: selection.window(setup), region: Region::new(selection.patterns_under(setup)), selection }
    }

    #[inline]
    pub fn has_time(&self, time: Option<Tsc>) -> bool {
        self.window.contains(&Tsc::order(time))
    }
}
