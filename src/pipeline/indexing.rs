//! The pass that makes an index.

use std::fs::File;
use std::sync::{Arc, RwLock};

use rustc_hash::FxHashMap;

use super::index::{Index, KeptWait};
use super::profiling::find_starts;
use super::read::Records;
use super::sequence;
use super::sequence::{Grain, Sequenced};
use super::traces::Traces;
use super::workers::{Decoders, Workers};
use crate::code::Library;
use crate::flow::{Piece, Timeslice};
use crate::profile::{Profile, Starts};
use crate::stacks::{Change, Detail, Observer, Packed, StreamEvent};
use crate::stream::{Ring, Setup};
use crate::units::Tsc;

/// A piece keeps this many timeslices beyond its end, since its timestamps lag. A file may have the rest of its
/// side-band ready by then.
const SPARE_TIMESLICES: usize = 256;

impl Index {
    /// Decodes all of `records`, which have been read from `file`. `observer` hears of what `detail` asks for.
    pub fn build(
        setup: &Setup,
        (records, library): (Records<'_>, Library),
        file: Option<Arc<File>>,
        (workers, detail, observer): (Workers, &RwLock<Detail>, &mut dyn Observer),
        grain: Grain,
    ) -> (Index, Profile) {
        let (mut kept, mut waits) = (Vec::new(), Packed::default());
        let mut traces = Traces::new(file);
        let decoders = Decoders::default();
        let source = |skipper, consume: &mut dyn FnMut(Sequenced) -> bool| {
            sequence::run(setup, records, library, grain, skipper, |mut next| {
                let mut bytes = Vec::new();
                if let Sequenced::Piece { piece, time, in_file, .. } = &mut next {
                    trim_schedule(piece, time.end);
                    traces.keep(piece, in_file.is_some());
                    bytes = std::mem::take(&mut piece.bytes);
                }
                match next.clone() {
                    Sequenced::StreamEvent(time, StreamEvent::Change(thread, Change::WasOffCpu(wait))) => {
                        waits.push(wait.time(), KeptWait { before: kept.len(), time, thread, wait });
                    }
                    other => kept.push(other),
                }
                if let Sequenced::Piece { piece, .. } = &mut next {
                    piece.bytes = bytes;
                }
                consume(next)
            });
        };
        let (starts, profile) = find_starts(setup, (workers, detail, observer), source, &decoders);
        bound_tails(&mut kept, &starts);
        (Index { sequenced: kept, waits, traces, starts, decoders }, profile)
    }
}

fn trim_schedule(piece: &mut Piece, end: Tsc) {
    let last = piece.timeslice_at(end) + SPARE_TIMESLICES;
    if last + 1 < piece.schedule.len() {
        let endless = Timeslice { end: Tsc::NEVER, ..piece.schedule[last].clone() };
        piece.schedule = piece.schedule[..last].iter().cloned().chain([endless]).collect();
    }
}

/// The sequencer does not know when a ring's tail ends. That is no later than the first run of the ring's next piece.
fn bound_tails(sequenced: &mut [Sequenced], starts: &Starts) {
    let mut bounds = FxHashMap::<Ring, Tsc>::default();
    for next in sequenced.iter_mut().rev() {
        if let Sequenced::Piece { ring, piece, time, .. } = next {
            let bound = bounds.entry(*ring).or_insert(Tsc::NEVER);
            if time.end == Tsc::NEVER && *time != Tsc::ALWAYS {
                time.end = time.start.max(*bound);
            }
            let first_run = starts.pieces().get(piece.number.0).and_then(|piece| piece.turns.first()?.time);
            *bound = first_run.unwrap_or(time.end);
        }
    }
}
