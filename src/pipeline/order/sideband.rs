//! Puts the side-band records of all rings in order of time.
//!
//! Rings are read one after the other, so a record can come a round after a newer one of another ring.
//! It cannot come later than that: once a round has ended, everything up to the newest time of the round
//! before it has come.

use crate::stream::{Identity, RuntimeCode, Setup, Sideband, SidebandKind};
use crate::units::Nanos;

#[derive(Debug)]
pub struct SidebandOrder {
    has_times: bool,
    waiting: Vec<Sideband>,
    newest: Nanos,
    /// The newest time as of the end of the last round.
    newest_of_last_round: Nanos,
}

impl SidebandOrder {
    pub fn new(setup: &Setup) -> SidebandOrder {
        SidebandOrder {
            has_times: setup.has_sideband_times,
            waiting: Vec::new(),
            newest: Nanos(0),
            newest_of_last_round: Nanos(0),
        }
    }

    pub fn newest(&self) -> Nanos {
        self.newest
    }

    pub fn waiting(&self) -> &[Sideband] {
        &self.waiting
    }

    /// Notes that the stream has reached `time`, and returns it. Where records have no times, their order stands in.
    pub fn stamp(&mut self, time: Nanos) -> Nanos {
        let time = if self.has_times { time } else { self.newest + Nanos(1) };
        self.newest = self.newest.max(time);
        time
    }

    pub fn push(&mut self, mut sideband: Sideband) {
        sideband.time = self.stamp(sideband.time);
        match &sideband.kind {
            // The kernel's code comes as a copy, not by its mappings.
            SidebandKind::Map(map) if map.start.is_kernel() && !matches!(map.identity, Identity::Build(_)) => {}
            _ => self.waiting.push(sideband),
        }
    }

    /// For a record that did not come from a ring, so that its time says nothing of how far the stream is.
    pub fn hold(&mut self, sideband: Sideband) {
        self.waiting.push(sideband);
    }

    /// It takes its turn as a mapping.
    pub fn push_runtime_code(&mut self, code: &RuntimeCode) {
        let time = if self.has_times { code.since } else { self.newest };
        self.hold(Sideband::mapping(code, time));
    }

    /// Returns the time up to which no more records can come.
    pub fn end_round(&mut self) -> Nanos {
        std::mem::replace(&mut self.newest_of_last_round, self.newest)
    }

    /// Takes the records up to `limit`, in order. Those of one time stay as they came.
    pub fn take_until(&mut self, limit: Nanos) -> Vec<Sideband> {
        self.waiting.sort_by_key(|sideband| sideband.time);
        let later = self.waiting.split_off(self.waiting.partition_point(|sideband| sideband.time <= limit));
        std::mem::replace(&mut self.waiting, later)
    }
}
