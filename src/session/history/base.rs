//! How things stand after the records that the history has let go.

use std::collections::{BTreeMap, BTreeSet};

use crate::code::Library;
use crate::pipeline::{Processes, SidebandOrder};
use crate::stream::{ModuleSection, Record, Ring, Setup, Sideband, SidebandKind, Warning};
use crate::units::{Address, Nanos};

/// Of the changes to the kernel's text that have the same key, only the latest matters for the trace that is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum TextChange {
    Poke { address: Address, old_length: usize, new_length: usize },
    Symbol(Address),
}

#[derive(Debug)]
pub struct Base {
    setup: Setup,
    order: SidebandOrder,
    /// Up to when records have been applied. Trace from before that cannot be decoded any more.
    pub time: Nanos,
    processes: Processes,
    /// The record that put each ring's thread on it.
    running: BTreeMap<Ring, Sideband>,
    /// The copies of kernels, and the facts about virtual CPUs.
    lasting: Vec<Record>,
    sections: BTreeMap<Address, ModuleSection>,
    text_changes: BTreeMap<TextChange, Sideband>,
    warnings: BTreeSet<Warning>,
}

impl Base {
    pub fn new(setup: &Setup) -> Base {
        Base {
            setup: setup.clone(),
            order: SidebandOrder::new(setup),
            time: Nanos(0),
            processes: Processes::new(setup, Library::default()),
            running: BTreeMap::new(),
            lasting: Vec::new(),
            sections: BTreeMap::new(),
            text_changes: BTreeMap::new(),
            warnings: BTreeSet::new(),
        }
    }

    /// Another in the same state.
    pub fn duplicate(&self) -> Base {
        let mut copy = Base::new(&self.setup);
        for record in self.records() {
            copy.absorb(&record);
        }
        copy
    }

    pub fn absorb(&mut self, record: &Record) {
        match record {
            Record::Sideband(Sideband { kind: SidebandKind::Aux(_), .. }) => {}
            Record::Sideband(sideband) => self.order.push(sideband.clone()),
            Record::RuntimeCode(code) => self.order.push_runtime_code(code),
            Record::Kernel(..) | Record::Fact(_) => self.lasting.push(record.clone()),
            Record::Section(section) => {
                self.sections.insert(section.address, section.clone());
            }
            Record::Warning(warning) => {
                self.warnings.insert(warning.clone());
            }
            Record::Round => {
                let limit = self.order.end_round();
                for sideband in self.order.take_until(limit) {
                    self.apply(sideband);
                }
                // Nothing is decoded here, so only the mappings are to keep objects alive.
                drop(self.processes.take_new_objects());
            }
            Record::Trace(_) | Record::Gap(_) | Record::Call(_) | Record::TargetTime(_) => {}
        }
    }

    fn apply(&mut self, sideband: Sideband) {
        self.time = self.time.max(sideband.time);
        self.processes.apply(&sideband, &mut Vec::new());
        match (&sideband.kind, self.setup.ring_of(&sideband)) {
            (SidebandKind::Switch { out: true, .. }, Some(ring)) => {
                self.running.remove(&ring);
            }
            (SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_), Some(ring)) => {
                self.running.insert(ring, sideband);
            }
            (&SidebandKind::Poke { address, ref old, ref new }, _) => {
                self.text_changes
                    .insert(TextChange::Poke { address, old_length: old.len(), new_length: new.len() }, sideband);
            }
            (&SidebandKind::KernelSymbol { address, .. }, _) => {
                self.text_changes.insert(TextChange::Symbol(address), sideband);
            }
            _ => {}
        }
    }

    /// The start of a stream, as if tracing had begun at `self.time`.
    pub fn records(&self) -> Vec<Record> {
        let mut records = self.lasting.clone();
        records.extend(self.sections.values().cloned().map(Record::Section));
        records.extend(self.warnings.iter().cloned().map(Record::Warning));
        records.extend(self.processes.records());
        records.extend(self.text_changes.values().cloned().map(Record::Sideband));
        for sideband in self.running.values() {
            let kind = SidebandKind::TraceStart(sideband.thread);
            records.push(Record::Sideband(Sideband { time: self.time, kind, ..*sideband }));
        }
        records.extend(self.order.waiting().iter().cloned().map(Sideband::into_record));
        records
    }
}
