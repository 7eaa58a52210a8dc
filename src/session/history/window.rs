//! The last rounds of a stream, from which a stream that stands alone can be cut.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use super::base::Base;
use crate::pt::clock::whole_tsc;
use crate::pt::sync::PsbPlus;
use crate::stream::{Cause, Chunk, Gap, Record, Ring, Setup, Sideband, SidebandKind, footprint};
use crate::units::{Nanos, TraceOffset, Tsc};

#[derive(Debug)]
pub struct Window {
    setup: Setup,
    pub capacity: usize,
    size: usize,
    base: Base,
    /// The oldest first. The last has yet to end, and may be empty.
    rounds: VecDeque<Vec<Record>>,
}

/// The bytes of each ring that a cut keeps.
struct Wanted(BTreeMap<Ring, Range<TraceOffset>>);

impl Wanted {
    fn has_part_of(&self, chunk: &Chunk) -> bool {
        self.0.get(&chunk.ring).is_some_and(|range| chunk.offset < range.end && chunk.end() > range.start)
    }

    fn has_trace_in(&self, round: &[Record]) -> bool {
        chunks(round).any(|chunk| self.has_part_of(chunk))
    }

    /// What a cut keeps of `record`.
    fn clip(&self, record: &Record, setup: &Setup) -> Option<Record> {
        match record {
            Record::Trace(chunk) if self.has_part_of(chunk) => {
                let offset = chunk.offset.max(self.0[&chunk.ring].start);
                let bytes = chunk.bytes.slice((offset.0 - chunk.offset.0) as usize..);
                Some(Record::Trace(Chunk { offset, bytes, ..*chunk }))
            }
            Record::Trace(_) => None,
            Record::Sideband(sideband @ Sideband { kind: SidebandKind::Aux(aux), .. }) => {
                let range = self.0.get(&setup.ring_of(sideband)?)?;
                (range.start < aux.end() && aux.end() <= range.end).then(|| record.clone())
            }
            _ => Some(record.clone()),
        }
    }
}

fn is_before(round: &[Record], time: Nanos) -> bool {
    !round.iter().any(|record| matches!(record, Record::Sideband(sideband) if sideband.time >= time))
}

fn chunks(round: &[Record]) -> impl Iterator<Item = &Chunk> {
    round.iter().filter_map(|record| if let Record::Trace(chunk) = record { Some(chunk) } else { None })
}

impl Window {
    pub fn new(setup: Setup, capacity: usize) -> Window {
        Window { base: Base::new(&setup), setup, capacity, size: 0, rounds: [Vec::new()].into() }
    }

    pub fn push(&mut self, record: Record) {
        let round = self.rounds.back_mut().expect("there is always a round that has yet to end");
        let ends_round = matches!(record, Record::Round);
        if ends_round && round.is_empty() {
            return;
        }
        self.size += record.footprint();
        round.push(record);
        if ends_round {
            self.rounds.push_back(Vec::new());
        }
        while self.size > self.capacity && self.rounds.len() > 1 {
            let oldest = self.rounds.pop_front().unwrap_or_default();
            self.size -= footprint(&oldest);
            for record in &oldest {
                self.base.absorb(record);
            }
        }
    }

    /// A stream with the trace of `span`, and with about `run_up` bytes of each ring before it.
    pub fn cut(&self, span: Range<Nanos>, run_up: usize) -> Vec<Record> {
        let mut rings = BTreeMap::<Ring, Vec<&Chunk>>::new();
        for chunk in self.rounds.iter().flat_map(|round| chunks(round)) {
            rings.entry(chunk.ring).or_default().push(chunk);
        }
        let mut wanted = Wanted(BTreeMap::new());
        let mut since = span.start;
        for (ring, chunks) in rings {
            if let Some((range, start)) = self.stretch(&chunks, &span, run_up) {
                wanted.0.insert(ring, range);
                since = since.min(start);
            }
        }

        let is_early = |round: &&Vec<Record>| !wanted.has_trace_in(round) && is_before(round, since);
        let first = self.rounds.iter().take_while(is_early).count();
        let last_with_trace = self.rounds.iter().rposition(|round| wanted.has_trace_in(round)).unwrap_or(first);
        // The side-band of a chunk may come a round after it.
        let end = (last_with_trace + 2).min(self.rounds.len());

        let mut stream = self.state_before(first);
        if wanted.0.values().any(|range| range.start != TraceOffset(0)) {
            stream.push(Record::Gap(Gap::before_cut().during(None, Some(since))));
        }
        stream.extend(self.rounds.range(first..end).flatten().filter_map(|record| wanted.clip(record, &self.setup)));
        stream
    }

    /// A stream of one round, with `chunks` in order of their start, and with side-band up to `until` at least.
    pub fn cut_for(&self, mut chunks: Vec<(Nanos, Chunk)>, until: Nanos) -> Vec<Record> {
        // Nobody knows any more who ran in trace from before the base.
        let mut usable = BTreeSet::new();
        chunks.retain_mut(|(start, chunk)| {
            if *start < self.base.time && !usable.contains(&chunk.ring) {
                let first = self.host_psbs(chunk).find(|&(_, time)| time >= Some(self.base.time));
                let Some((offset, _)) = first else { return false };
                chunk.bytes = chunk.bytes.slice((offset - chunk.offset.0) as usize..);
                chunk.offset = TraceOffset(offset);
            }
            usable.insert(chunk.ring);
            true
        });
        chunks.sort_by_key(|&(start, _)| start);
        let since = chunks.first().map_or(until, |&(start, _)| start);
        let first = self.rounds.iter().take_while(|round| is_before(round, since)).count();
        let is_kept = |record: &&Record| match record {
            Record::Sideband(Sideband { kind: SidebandKind::Aux(_), .. }) => false,
            Record::Trace(_) | Record::Round | Record::TargetTime(_) => false,
            // What was not saved has gaps of its own.
            Record::Gap(gap) => gap.cause != Cause::Stopped,
            _ => true,
        };
        let mut stream = self.state_before(first);
        stream.extend(self.rounds.range(first..).flatten().filter(is_kept).cloned());
        stream.extend(chunks.into_iter().map(|(_, chunk)| Record::Trace(chunk)).chain([Record::Round]));
        stream
    }

    /// The start of a stream that goes on with the round at `index`.
    fn state_before(&self, index: usize) -> Vec<Record> {
        let mut base = self.base.duplicate();
        for record in self.rounds.range(..index).flatten() {
            base.absorb(record);
        }
        base.records()
    }

    /// The bytes of one ring that hold `span` and about `run_up` bytes before it, and the time at which they start.
    fn stretch(&self, chunks: &[&Chunk], span: &Range<Nanos>, run_up: usize) -> Option<(Range<TraceOffset>, Nanos)> {
        let mut psbs: Vec<(u64, Option<Nanos>)> = chunks.iter().flat_map(|chunk| self.host_psbs(chunk)).collect();
        psbs.retain(|(_, time)| time.is_none_or(|time| time >= self.base.time));

        let first_after = psbs.iter().find(|(_, time)| *time >= Some(span.end)).map_or(u64::MAX, |&(at, _)| at);
        let is_last = |chunk: &&&Chunk| self.nanos(chunk.reference) >= Some(span.end) && first_after < chunk.end().0;
        let end = chunks.iter().find(is_last).or(chunks.last())?.end();
        let first_within = psbs.iter().find(|(_, time)| *time > Some(span.start)).map_or(end.0, |&(at, _)| at);
        let is_early_enough = |&&(at, _): &&(u64, Option<Nanos>)| at.saturating_add(run_up as u64) <= first_within;
        let &(start, time) = psbs.iter().rfind(is_early_enough).or(psbs.first())?;
        Some((TraceOffset(start)..end, time.unwrap_or_default()))
    }

    /// The offset and the time of each PSB in `chunk` at which no guest runs.
    fn host_psbs(&self, chunk: &Chunk) -> impl Iterator<Item = (u64, Option<Nanos>)> {
        let all = std::iter::successors(PsbPlus::first(&chunk.bytes, 0), |psb| PsbPlus::first(&chunk.bytes, psb.end));
        let time = |psb: PsbPlus| self.nanos(whole_tsc(psb.tsc?, chunk.reference));
        all.filter(|psb| !psb.in_guest).map(move |psb| (chunk.offset.0 + psb.start as u64, time(psb)))
    }

    fn nanos(&self, time: Option<Tsc>) -> Option<Nanos> {
        self.setup.sideband_clock()?.nanos(time)
    }
}
