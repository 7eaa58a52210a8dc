//! Keeps a flight recorder's file from growing with switches whose trace has long been overwritten.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::stream::{Event, Record, Side};
use crate::units::Cpu;

/// Of side-band records; some 100 bytes each.
const CAPACITY: usize = 1 << 19;

#[derive(Debug, Default)]
pub struct Holdback {
    sides: VecDeque<Side>,
    /// The CPUs whose switches are being dropped.
    unknown: FxHashSet<Option<Cpu>>,
    has_trace: bool,
}

impl Holdback {
    /// What to write now. A round ends only with a snapshot.
    pub fn pass(&mut self, record: &Record) -> Vec<Record> {
        match record {
            Record::Side(Side { event: Event::Aux(_), .. }) => Vec::new(),
            Record::Side(side) => {
                self.sides.push_back(side.clone());
                let oldest = (self.sides.len() > CAPACITY).then(|| self.sides.pop_front()).flatten();
                let kept = oldest.and_then(|side| match side.event {
                    // Trace that is older still must not go to whoever ran last.
                    Event::Switch { .. } => self
                        .unknown
                        .insert(side.cpu)
                        .then_some(Side { event: Event::Switch { out: true, other: None }, ..side }),
                    _ => Some(side),
                });
                kept.into_iter().map(Record::Side).collect()
            }
            Record::Round if !std::mem::take(&mut self.has_trace) => Vec::new(),
            Record::Round => {
                self.unknown.clear();
                self.sides.drain(..).map(Record::Side).chain([Record::Round]).collect()
            }
            _ => {
                self.has_trace |= matches!(record, Record::Trace(_));
                vec![record.clone()]
            }
        }
    }
}
