//! The last stretch of a stream, from which a stream that stands alone can be cut.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::pt::clock::whole_tsc;
use crate::pt::sync::PsbPlus;
use crate::stream::{Chunk, Gap, Map, Record, Ring, RuntimeCode, Setup, Sideband, SidebandKind};
use crate::units::{Nanos, Pid, Thread, Tid, TraceOffset, Tsc};

#[derive(Clone, Debug, Default)]
struct Process {
    names: BTreeMap<Tid, Vec<u8>>,
    maps: Vec<Map>,
    runtime_code: Vec<RuntimeCode>,
}

/// How things stand after the records that have been let go.
#[derive(Clone, Debug, Default)]
struct Base {
    time: Nanos,
    processes: BTreeMap<Pid, Process>,
    running: BTreeMap<Ring, Sideband>,
    /// All that concerns the kernel's code.
    kernel: Vec<Record>,
}

#[derive(Debug)]
pub struct History {
    setup: Setup,
    capacity: usize,
    size: usize,
    base: Base,
    records: VecDeque<Record>,
}

impl History {
    pub fn new(setup: Setup, capacity: usize) -> History {
        History { setup, capacity, size: 0, base: Base::default(), records: VecDeque::new() }
    }

    pub fn push(&mut self, record: &Record) {
        match record {
            Record::TargetTime(_) => return,
            Record::Round if matches!(self.records.back(), Some(Record::Round)) => return,
            _ => {}
        }
        self.size += record.footprint();
        self.records.push_back(record.clone());
        while self.size > self.capacity
            && let Some(end) = self.records.iter().position(|record| matches!(record, Record::Round))
        {
            let round: Vec<Record> = self.records.drain(..=end).collect();
            self.size -= round.iter().map(Record::footprint).sum::<usize>();
            self.base.absorb(&round, &self.setup);
        }
    }

    /// The bytes of one ring that hold `span` and about `run_up` bytes before it, and the time at which they start.
    fn stretch(&self, chunks: &[&Chunk], span: &Range<Nanos>, run_up: usize) -> Option<(Range<TraceOffset>, Nanos)> {
        let nanos = |time: Option<Tsc>| self.setup.sideband_clock()?.nanos(time);
        let mut psbs: Vec<(u64, Option<Nanos>)> = Vec::new();
        for chunk in chunks {
            let all =
                std::iter::successors(PsbPlus::first(&chunk.bytes, 0), |psb| PsbPlus::first(&chunk.bytes, psb.end));
            let time_of = |psb: PsbPlus| nanos(whole_tsc(psb.tsc?, chunk.reference));
            psbs.extend(all.filter(|psb| !psb.in_guest).map(|psb| (chunk.offset.0 + psb.start as u64, time_of(psb))));
        }
        psbs.retain(|(_, time)| time.is_none_or(|time| time >= self.base.time));

        let first_after = psbs.iter().find(|(_, time)| *time >= Some(span.end)).map_or(u64::MAX, |&(at, _)| at);
        let is_last = |chunk: &&&Chunk| nanos(chunk.reference) >= Some(span.end) && first_after < chunk.end().0;
        let end = chunks.iter().find(is_last).or(chunks.last())?.end();
        let anchor = psbs.iter().find(|(_, time)| *time > Some(span.start)).map_or(end.0, |&(at, _)| at);
        let &(start, time) =
            psbs.iter().rfind(|&&(at, _)| at.saturating_add(run_up as u64) <= anchor).or(psbs.first())?;
        Some((TraceOffset(start)..end, time.unwrap_or_default()))
    }

    /// A stream with the trace of `span`, and with about `run_up` bytes of each ring before it.
    pub fn cut(&mut self, span: Range<Nanos>, run_up: usize) -> Vec<Record> {
        self.records.make_contiguous();
        let (setup, records, mut rings) =
            (&self.setup, self.records.as_slices().0, BTreeMap::<Ring, Vec<&Chunk>>::new());
        for record in records {
            if let Record::Trace(chunk) = record {
                rings.entry(chunk.ring).or_default().push(chunk);
            }
        }
        let (mut wanted, mut since) = (BTreeMap::<Ring, Range<TraceOffset>>::new(), span.start);
        for (ring, chunks) in rings {
            if let Some((range, start)) = self.stretch(&chunks, &span, run_up) {
                wanted.insert(ring, range);
                since = since.min(start);
            }
        }

        let (mut base, mut rounds) =
            (self.base.clone(), records.split_inclusive(|record| matches!(record, Record::Round)).peekable());
        let is_wanted = |chunk: &Chunk| {
            wanted.get(&chunk.ring).is_some_and(|range| chunk.offset < range.end && chunk.end() > range.start)
        };
        let is_early = |record: &Record| match record {
            Record::Sideband(sideband) => sideband.time < since,
            Record::Trace(chunk) => !is_wanted(chunk),
            _ => true,
        };
        while let Some(round) = rounds.next_if(|round| round.iter().all(is_early)) {
            base.absorb(round, setup);
        }
        let mut rest: Vec<&Record> = rounds.flatten().collect();
        let last =
            rest.iter().rposition(|record| matches!(record, Record::Trace(chunk) if is_wanted(chunk))).unwrap_or(0);
        // The side-band of a chunk may come a round after it.
        rest.truncate(
            (last..rest.len())
                .filter(|&index| matches!(rest[index], Record::Round))
                .nth(1)
                .map_or(rest.len(), |index| index + 1),
        );
        let keep = |record: &Record| match record {
            Record::Trace(chunk) if is_wanted(chunk) => {
                let offset = chunk.offset.max(wanted[&chunk.ring].start);
                Some(Record::Trace(Chunk {
                    offset,
                    bytes: chunk.bytes[(offset.0 - chunk.offset.0) as usize..].to_vec(),
                    ..*chunk
                }))
            }
            Record::Trace(_) => None,
            Record::Sideband(sideband @ Sideband { kind: SidebandKind::Aux(aux), .. }) => {
                let range = wanted.get(&setup.ring_of(sideband)?)?;
                (range.start < aux.end() && aux.end() <= range.end).then(|| record.clone())
            }
            _ => Some(record.clone()),
        };
        let is_partial = wanted.values().any(|range| range.start != TraceOffset(0));
        let gap = is_partial.then(|| Record::Gap(Gap::unsaved().during(None, Some(since))));
        base.records().chain(gap).chain(rest.into_iter().filter_map(keep)).collect()
    }
}

impl Base {
    fn absorb(&mut self, round: &[Record], setup: &Setup) {
        let mut sidebands: Vec<&Sideband> = round
            .iter()
            .filter_map(|record| if let Record::Sideband(sideband) = record { Some(sideband) } else { None })
            .collect();
        sidebands.sort_by_key(|sideband| sideband.time);
        sidebands.into_iter().for_each(|sideband| self.apply(sideband, setup));
        for record in round {
            match record {
                Record::RuntimeCode(runtime_code) if !runtime_code.start.is_kernel() => {
                    let Some(process) = self.processes.get_mut(&runtime_code.pid) else { continue };
                    process
                        .runtime_code
                        .retain(|old| (old.start, old.length) != (runtime_code.start, runtime_code.length));
                    process.runtime_code.push(runtime_code.clone());
                }
                Record::RuntimeCode(_) | Record::Kernel(..) | Record::Section(_) => self.kernel.push(record.clone()),
                _ => {}
            }
        }
    }

    fn apply(&mut self, sideband: &Sideband, setup: &Setup) {
        self.time = self.time.max(sideband.time);
        match (&sideband.kind, setup.ring_of(sideband)) {
            (SidebandKind::Map(map), _) => {
                let maps = &mut self.processes.entry(map.thread.pid).or_default().maps;
                maps.retain(|old| old.start < map.start || old.start.plus(old.length) > map.start.plus(map.length));
                maps.push(Map::clone(map));
            }
            (SidebandKind::Comm { thread, name, exec }, _) => {
                let process = self.processes.entry(thread.pid).or_default();
                if *exec {
                    *process = Process::default();
                }
                process.names.insert(thread.tid, name.clone());
            }
            (SidebandKind::Fork { child, parent, existing }, _) => {
                let from = self.processes.get(&parent.pid).filter(|_| !existing);
                let name = from.and_then(|from| from.names.get(&parent.tid)).cloned().unwrap_or_default();
                if let Some(from) = from.filter(|_| child.pid != parent.pid) {
                    self.processes.insert(child.pid, Process { names: BTreeMap::new(), ..from.clone() });
                }
                self.processes.entry(child.pid).or_default().names.insert(child.tid, name);
            }
            (SidebandKind::Exit(thread), _) => {
                let Some(process) = self.processes.get_mut(&thread.pid) else { return };
                process.names.remove(&thread.tid);
                if process.names.is_empty() {
                    self.processes.remove(&thread.pid);
                }
            }
            (SidebandKind::Switch { out: true, .. }, Some(ring)) => _ = self.running.remove(&ring),
            (SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_), Some(ring)) => {
                self.running
                    .insert(ring, Sideband { kind: SidebandKind::TraceStart(sideband.thread), ..sideband.clone() });
            }
            (SidebandKind::Poke { .. } | SidebandKind::KernelSymbol { .. }, _) => {
                self.kernel.push(Record::Sideband(sideband.clone()))
            }
            _ => {}
        }
    }

    /// As if tracing had begun here.
    fn records(self) -> impl Iterator<Item = Record> {
        let mut records = self.kernel;
        for (pid, Process { names, maps, runtime_code }) in self.processes {
            let leader = Thread::leader(pid);
            for (thread, name) in names.into_iter().map(|(tid, name)| (Thread { pid, tid }, name)) {
                let events = [
                    SidebandKind::Fork { child: thread, parent: leader, existing: true },
                    SidebandKind::Comm { thread, name, exec: false },
                ];
                records.extend(events.map(|kind| Record::Sideband(Sideband::existing(thread, kind))));
            }
            records.extend(maps.into_iter().map(|map| {
                Record::Sideband(Sideband::existing(leader, SidebandKind::Map(Map { thread: leader, ..map }.into())))
            }));
            records.extend(
                runtime_code.into_iter().map(|runtime_code| Record::RuntimeCode(RuntimeCode { pid, ..runtime_code })),
            );
        }
        records.into_iter().chain(
            self.running.into_values().map(move |sideband| Record::Sideband(Sideband { time: self.time, ..sideband })),
        )
    }
}
