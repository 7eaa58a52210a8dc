//! Holds side-band back until a snapshot, so that the file does not grow with switches whose trace has long been
//! overwritten.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::stream::{Record, Sideband, SidebandKind, TaskEvent};
use crate::units::Cpu;

/// How many side-band records are held, at some 100 bytes each.
const CAPACITY: usize = 1 << 19;

#[derive(Debug, Default)]
pub struct SnapshotSideband {
    sidebands: VecDeque<Sideband>,
    /// The CPUs whose switches are being dropped.
    unknown: FxHashSet<Option<Cpu>>,
    has_trace: bool,
}

impl SnapshotSideband {
    /// What to write now. A round ends only with a snapshot.
    pub fn pass(&mut self, record: &Record) -> Vec<Record> {
        match record {
            Record::Sideband(Sideband { kind: SidebandKind::Aux(_), .. }) => Vec::new(),
            Record::Sideband(sideband) => {
                self.sidebands.push_back(sideband.clone());
                let oldest = (self.sidebands.len() > CAPACITY).then(|| self.sidebands.pop_front()).flatten();
                let kept = oldest.and_then(|sideband| match sideband.kind {
                    // Trace that is older still must not go to whoever ran last.
                    SidebandKind::Switch { .. } => self.unknown.insert(sideband.cpu).then_some(Sideband {
                        kind: SidebandKind::Switch { out: true, other: None, is_preempted: false },
                        ..sideband
                    }),
                    SidebandKind::Task(ref event) if !matches!(**event, TaskEvent::Crashed(_)) => None,
                    _ => Some(sideband),
                });
                kept.into_iter().map(Record::Sideband).collect()
            }
            Record::Round if !std::mem::take(&mut self.has_trace) => Vec::new(),
            Record::Round => {
                self.unknown.clear();
                self.sidebands.drain(..).map(Record::Sideband).chain([Record::Round]).collect()
            }
            _ => {
                self.has_trace |= matches!(record, Record::Trace(_));
                vec![record.clone()]
            }
        }
    }
}
