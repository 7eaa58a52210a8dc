//! The queue from a live capture to the sequencer. It never makes the recorder wait, so when the
//! sequencer falls behind it drops what can be done without: first trace, and then context switches.

use std::collections::BTreeMap;

use crate::pt::clock::whole_tsc;
use crate::pt::sync::PsbPlus;
use crate::stage::queue;
use crate::stream::{Cause, Chunk, Gap, Joint, Record, Ring, Setup, Sideband, SidebandKind, TaskEvent, footprint};
use crate::units::{Nanos, TraceOffset, Tsc};

/// While more bytes than this wait, trace is skipped.
const MAX_WITH_TRACE: usize = 32 << 20;
/// While more than this wait, context switches and AUX records without flags are dropped too.
const MAX_WITH_SWITCHES: usize = 64 << 20;

#[derive(Debug)]
pub struct Handoff {
    setup: Setup,
    queue: queue::Sender<Vec<Record>>,
    /// The rings whose trace must start again at a PSB, and the time from which it is known who ran on each.
    interrupted: BTreeMap<Ring, Option<Tsc>>,
    /// For each ring whose switches are being dropped: when that began, and the latest of them.
    dropped_switches: BTreeMap<Ring, (Nanos, Sideband)>,
}

impl Handoff {
    /// Also returns the records that come through. They end when the handoff is dropped.
    pub fn new(setup: &Setup) -> (Handoff, impl Iterator<Item = Record> + Send + use<>) {
        let (queue, rounds) = queue::new();
        let handoff =
            Handoff { setup: setup.clone(), queue, interrupted: BTreeMap::new(), dropped_switches: BTreeMap::new() };
        (handoff, rounds.flatten())
    }

    /// False if the sequencer has gone.
    pub fn send(&mut self, round: Vec<Record>) -> bool {
        let waiting = self.queue.bytes();
        let drops_switches = waiting > MAX_WITH_SWITCHES;
        let mut kept = if drops_switches { Vec::new() } else { self.resume_switches() };
        for record in round {
            match record {
                Record::Trace(chunk) => kept.push(Record::Trace(self.skip_if_behind(chunk, waiting > MAX_WITH_TRACE))),
                Record::Sideband(sideband) if drops_switches => kept.extend(self.drop_switch(sideband)),
                _ => kept.push(record),
            }
        }
        let bytes = footprint(&kept);
        self.queue.send(kept, bytes)
    }

    /// What is left of `chunk`, which says how much has been skipped.
    fn skip_if_behind(&mut self, chunk: Chunk, is_full: bool) -> Chunk {
        let resume_at = match self.interrupted.get(&chunk.ring) {
            _ if is_full => None,
            None => return chunk,
            Some(&known_from) => first_usable_psb(&chunk, known_from),
        };
        if resume_at.is_some() {
            self.interrupted.remove(&chunk.ring);
        } else {
            self.interrupted.entry(chunk.ring).or_default();
        }
        let skipped = resume_at.unwrap_or(chunk.bytes.len());
        Chunk {
            offset: TraceOffset(chunk.offset.0 + skipped as u64),
            bytes: chunk.bytes[skipped..].to_vec().into(),
            joint: Joint::AfterSkipped(skipped as u64),
            in_file: None,
            ..chunk
        }
    }

    /// Gives `sideband` back unless it matters only for trace that is being skipped.
    fn drop_switch(&mut self, sideband: Sideband) -> Option<Record> {
        match (&sideband.kind, self.setup.ring_of(&sideband)) {
            (SidebandKind::Aux(aux), _) if aux.flags == 0 => None,
            (SidebandKind::Task(event), _) if !matches!(**event, TaskEvent::Crashed(_)) => None,
            (SidebandKind::Switch { .. }, Some(ring)) => {
                self.interrupted.insert(ring, self.setup.tsc(sideband.time));
                let since = self.dropped_switches.get(&ring).map_or(sideband.time, |&(since, _)| since);
                self.dropped_switches.insert(ring, (since, sideband));
                None
            }
            _ => Some(Record::Sideband(sideband)),
        }
    }

    /// Says who runs on each ring whose switches were dropped, and that the others are not known.
    fn resume_switches(&mut self) -> Vec<Record> {
        let mut records = Vec::new();
        for (ring, (since, latest)) in std::mem::take(&mut self.dropped_switches) {
            let gap = Gap::new(
                Cause::Skipped,
                "threads switched faster than could be followed, so stacks and durations may be wrong after this",
                Gap::skipped().remedy,
            );
            // It has no length of its own, since the trace of this time is in another gap.
            records.push(Record::Gap(gap.on(ring.cpu()).during(Some(since), Some(since))));
            records.push(Record::Sideband(latest));
        }
        records
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        let rest = self.resume_switches();
        self.queue.send(rest, 0);
    }
}

/// The offset of the first PSB from which it is known who ran.
fn first_usable_psb(chunk: &Chunk, known_from: Option<Tsc>) -> Option<usize> {
    let time = |psb: &PsbPlus| whole_tsc(psb.tsc.filter(|_| !psb.in_guest)?, chunk.reference);
    let mut psbs = std::iter::successors(PsbPlus::first(&chunk.bytes, 0), |psb| PsbPlus::first(&chunk.bytes, psb.end));
    psbs.find(|psb| time(psb) >= known_from).map(|psb| psb.start)
}
