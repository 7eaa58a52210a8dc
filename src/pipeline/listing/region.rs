//! Keeps a listing to the calls that `--under` names.
//!
//! A listing has no stacks of its own. So a profile follows along, and each run goes to it in two parts: an empty one
//! as the run opens, which puts the thread's stack right, and the rest as it closes.

use rustc_hash::FxHashMap;

use crate::code::Place;
use crate::flow::{Arrival, MetFunction, OpenCall, Opening, Outage, Sink, TailCall, ThreadSpan};
use crate::profile::Builder;
use crate::stacks::{Detail, Edge, Membership, Notice, Region, Runs, Selection, Tally, TaskId, Within};
use crate::stream::{Ring, Setup};
use crate::units::{Cpu, Tsc};

#[derive(Debug)]
struct OfRing {
    tally: Tally,
    cpu: Option<Cpu>,
    /// What holds in the running frame, and in each beneath it that the open run has had.
    within: Within,
    beneath: Vec<Within>,
}

#[derive(Debug)]
pub struct RegionFollower {
    builder: Builder,
    region: Region,
    /// The ring that is being walked, and the others.
    current: (Option<Ring>, OfRing),
    others: FxHashMap<Ring, OfRing>,
}

impl OfRing {
    fn new(cpu: Option<Cpu>) -> OfRing {
        let tally = Tally::new(None, Tsc::ALWAYS, Detail::STACKS);
        OfRing { tally, cpu, within: Within::default(), beneath: Vec::new() }
    }
}

impl RegionFollower {
    pub fn new(setup: &Setup, selection: &Selection) -> RegionFollower {
        let selection = Selection { under: selection.under.clone(), ..Selection::default() };
        let (builder, region) = (Builder::new(setup, &selection), Region::new(selection.patterns_under(setup)));
        RegionFollower { builder, region, current: (None, OfRing::new(None)), others: FxHashMap::default() }
    }

    pub fn turn_to(&mut self, ring: Ring) {
        let next = self.others.remove(&ring);
        if self.current.0 != Some(ring) {
            let next = next.unwrap_or_else(|| OfRing::new(ring.cpu()));
            let (left, state) = std::mem::replace(&mut self.current, (Some(ring), next));
            self.others.extend(left.map(|left| (left, state)));
        }
    }

    pub fn is_inside(&self) -> bool {
        self.region.membership(self.current.1.within) == Membership::Inside
    }

    pub fn notice(&mut self, notice: Notice) {
        self.builder.notice(notice, &mut ());
    }

    /// The flow of `affected` is missing from `start` on.
    pub fn forget(&mut self, start: Tsc, affected: &[ThreadSpan]) {
        self.apply(&Runs::lost(None, start, affected));
    }

    fn apply(&mut self, runs: &Runs) {
        for index in 0..runs.items.len() {
            self.builder.apply(runs, index, self.current.1.cpu, &mut ());
        }
    }

    fn hand_over(&mut self) {
        let runs = self.current.1.tally.take();
        self.apply(&runs);
    }

    fn enter(&mut self, function: MetFunction) {
        let own = self.region.patterns_of(function.id, &mut self.builder.profile.catalog);
        self.current.1.within = self.current.1.within.above(Edge::call(function.id), own);
    }
}

impl Sink for RegionFollower {
    fn open(&mut self, opening: Opening, function: MetFunction) {
        self.current.1.tally.open(opening, function);
        self.close(Some(opening.at), std::iter::empty());
        let ring = &mut self.current.1;
        ring.within = self
            .builder
            .within_after(TaskId::new(opening.guest_thread.map_or(opening.thread, |guest| guest.thread), opening.cpu));
        ring.beneath.clear();
        ring.tally.open(Opening { how: Arrival::Resume, ..opening }, function);
    }

    fn call(&mut self, callee: MetFunction) {
        let ring = &mut self.current.1;
        ring.tally.call(callee);
        ring.beneath.push(ring.within);
        self.enter(callee);
    }

    fn tail(&mut self, to: MetFunction, how: TailCall) {
        self.current.1.tally.tail(to, how);
        self.enter(to);
    }

    fn back(&mut self) {
        let ring = &mut self.current.1;
        ring.tally.back();
        ring.within = ring.beneath.pop().unwrap_or_default();
    }

    fn close(&mut self, at: Option<Place>, calls: impl Iterator<Item = OpenCall>) {
        self.current.1.tally.close(at, calls);
        self.hand_over();
    }

    fn lose(&mut self, outage: Outage, affected: &[ThreadSpan]) {
        self.current.1.tally.lose(outage, affected);
        self.hand_over();
    }
}
