//! Ends a stream at the size that `--max-size` gives, with a gap for what is left out.

use std::collections::BTreeMap;

use crate::pt::clock::whole_tsc;
use crate::pt::sync::PsbPlus;
use crate::stream::{Aux, Chunk, Gap, Record, Ring, Setup, Sideband, SidebandKind};
use crate::units::{Cpu, Nanos, Thread, TraceOffset};

/// No record's wire form is larger than its footprint by more than this.
const OVERHEAD: usize = 32;
/// For each ring's last records, and for its share of what ends the file.
const RING_MARGIN: u64 = 256;
const FILE_MARGIN: u64 = 16 << 10;

#[derive(Debug)]
pub struct SizeLimit {
    setup: Setup,
    max_size: u64,
    /// Where the trace of each ring has got to.
    ends: BTreeMap<Cpu, TraceOffset>,
    pub is_reached: bool,
}

impl SizeLimit {
    pub fn new(setup: &Setup, max_size: u64) -> SizeLimit {
        SizeLimit { setup: setup.clone(), max_size, ends: BTreeMap::new(), is_reached: false }
    }

    /// What to write of `round`, to a file that has `size` bytes so far. `None` stands for all of it.
    pub fn cut(&mut self, round: &[Record], size: u64) -> Option<Vec<Record>> {
        if self.is_reached {
            // The code of what has been written may still come.
            return Some(round.iter().filter(|record| matches!(record, Record::RuntimeCode(_))).cloned().collect());
        }
        let (mut trace, mut rest, mut now) = (0, 0, Nanos(0));
        for record in round {
            match record {
                Record::Trace(chunk) => trace += chunk.bytes.len() as u64,
                Record::Sideband(Sideband { cpu, time, .. }) => {
                    self.ends.extend(cpu.filter(|cpu| !self.ends.contains_key(cpu)).map(|cpu| (cpu, TraceOffset(0))));
                    rest += (record.footprint() + OVERHEAD) as u64;
                    now = now.max(*time);
                }
                _ => {}
            }
        }
        let room = self.max_size.saturating_sub(size + rest + FILE_MARGIN + RING_MARGIN * self.ends.len() as u64);
        if trace < room {
            round.iter().for_each(|record| self.note_end(record));
            return None;
        }
        self.is_reached = true;
        Some(self.last_round(round, room as f64 / trace.max(1) as f64, now))
    }

    fn note_end(&mut self, record: &Record) {
        if let Record::Trace(chunk @ Chunk { ring: Ring::Cpu(cpu), .. }) = record {
            self.ends.insert(*cpu, chunk.end());
        }
    }

    /// Keeps up to a `share` of each chunk. AUX records say that each ring's trace is missing from there until `now`.
    fn last_round(&mut self, round: &[Record], share: f64, now: Nanos) -> Vec<Record> {
        let aux = |cpu, offset, time, flags| {
            let kind = SidebandKind::Aux(Aux { offset, size: 0, flags });
            Record::Sideband(Sideband { time, cpu: Some(cpu), thread: Thread::UNKNOWN, kind })
        };
        let mut kept = Vec::new();
        let mut cuts = BTreeMap::new();
        for record in round {
            if let Record::Trace(chunk @ Chunk { ring: Ring::Cpu(cpu), .. }) = record
                && let Some((length, time)) = self.last_psb(chunk, (share * chunk.bytes.len() as f64) as usize)
            {
                cuts.insert(*cpu, time);
                kept.push(Record::Trace(Chunk { bytes: chunk.bytes.slice(..length), ..*chunk }));
            }
        }
        kept.iter().for_each(|record| self.note_end(record));
        let is_kept = |record: &&Record| match record {
            Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), cpu, .. }) => {
                cpu.and_then(|cpu| self.ends.get(&cpu)).is_some_and(|&end| aux.end() <= end)
            }
            Record::Trace(_) | Record::Round => false,
            _ => true,
        };
        kept.extend(round.iter().filter(is_kept).cloned());
        for (&cpu, &end) in &self.ends {
            kept.extend(cuts.get(&cpu).map(|&time| aux(cpu, end, time, 0)));
            kept.push(aux(cpu, end, now, Aux::PARTIAL));
        }
        let start = cuts.into_values().min().unwrap_or(now);
        kept.extend([Record::Gap(Gap::past_max_size().during(Some(start), None)), Record::Round]);
        kept
    }

    /// The offset and the time of the last PSB within the first `limit` bytes of `chunk`, if it is not the very start.
    fn last_psb(&self, chunk: &Chunk, limit: usize) -> Option<(usize, Nanos)> {
        let bytes = &chunk.bytes[..limit.min(chunk.bytes.len())];
        let psbs = std::iter::successors(PsbPlus::first(bytes, 0), |psb| PsbPlus::first(bytes, psb.end));
        let psb = psbs.filter(|psb| psb.start != 0 && !psb.in_guest).last()?;
        Some((psb.start, self.setup.nanos(whole_tsc(psb.tsc?, chunk.reference))?))
    }
}
