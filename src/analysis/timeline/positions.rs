//! Where on a timeline a slice starts and ends.
//!
//! The clock of a trace moves in steps, and many calls can share a timestamp. They are spread over that step by their
//! instructions, which keeps their order and their nesting.

use std::collections::BTreeMap;

use super::track::{KeptSlice, Track};
use crate::pt::clock::Conversion;
use crate::units::{InstructionNumber, Nanos, Ticks, Tsc};

/// A *position* on it is in nanoseconds since its origin, and can have a fraction.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub clock: Conversion,
    pub origin: Nanos,
    /// The longest time over which the calls of one timestamp are spread.
    pub step: Nanos,
}

impl Axis {
    pub fn of_nanos(&self, time: Nanos) -> f64 {
        time.0.wrapping_sub(self.origin.0) as i64 as f64
    }

    pub fn of(&self, time: Tsc) -> f64 {
        self.of_nanos(self.clock.nanos(time).unwrap_or(self.origin))
    }

    pub fn nanos_for_each_tick(&self) -> f64 {
        const MANY: Ticks = Ticks(1 << 32);
        self.clock.span(MANY).0 as f64 / MANY.0 as f64
    }

    pub fn nanos_at(&self, position: f64) -> Nanos {
        /// Three years. A time that is much later has no reading of the counter.
        const FARTHEST: f64 = 1e17;
        Nanos(self.origin.0.saturating_add_signed(position.floor().clamp(-FARTHEST, FARTHEST) as i64))
    }

    /// The first reading of the counter in the nanosecond of `position`.
    pub fn tsc_at(&self, position: f64) -> Tsc {
        self.clock.first_tsc_from(self.nanos_at(position))
    }
}

/// The starts and ends of slices that share a timestamp.
#[derive(Clone, Copy, Debug)]
struct Edges {
    first: InstructionNumber,
    last: InstructionNumber,
    count: u64,
    nanos_for_each_instruction: f64,
}

#[derive(Debug)]
pub struct Positions {
    pub axis: Axis,
    by_time: BTreeMap<Tsc, Edges>,
}

impl Positions {
    /// Each slice lies at its timestamps. That will do where a step of the clock is too small to see.
    pub fn by_time(axis: Axis) -> Positions {
        Positions { axis, by_time: BTreeMap::new() }
    }

    /// `track` must have all slices of its time, and of a step of the clock on either side.
    pub fn by_instruction(axis: Axis, track: &Track) -> Positions {
        let mut by_time = BTreeMap::<Tsc, Edges>::new();
        for slice in track.rows.iter().flatten() {
            for (time, number) in [(slice.start, slice.first_instruction), (slice.end, slice.end_instruction)] {
                let only = Edges { first: number, last: number, count: 0, nanos_for_each_instruction: 0.0 };
                let edges = by_time.entry(time).or_insert(only);
                (edges.first, edges.last, edges.count) =
                    (edges.first.min(number), edges.last.max(number), edges.count + 1);
            }
        }
        let mut next = f64::INFINITY;
        for (&time, edges) in by_time.iter_mut().rev() {
            let room = (std::mem::replace(&mut next, axis.of(time)) - axis.of(time)).min(axis.step.0 as f64);
            // What runs after the last of them gets as much room as is usual between two.
            let instructions = edges.last.since(edges.first);
            edges.nanos_for_each_instruction = room / (instructions + instructions / edges.count + 1) as f64;
        }
        Positions { axis, by_time }
    }

    fn at(&self, time: Tsc, number: InstructionNumber) -> f64 {
        let within = |edges: &Edges| number.since(edges.first) as f64 * edges.nanos_for_each_instruction;
        self.axis.of(time) + self.by_time.get(&time).map_or(0.0, within)
    }

    pub fn start(&self, slice: &KeptSlice) -> f64 {
        self.at(slice.start, slice.first_instruction)
    }

    pub fn end(&self, slice: &KeptSlice) -> f64 {
        self.at(slice.end, slice.end_instruction)
    }
}
