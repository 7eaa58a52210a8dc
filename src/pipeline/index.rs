//! What one pass keeps of a stream, so that a query decodes only the pieces that it needs.
//!
//! It holds all that the sequencer has handed on but the trace, and the stack on which each run starts.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tempfile::SpooledTempFile;

use super::feed::Records;
use super::picker::{Earlier, Picker};
use super::profiling::find_starts;
use super::sequence;
use super::sequence::{Grain, Sequenced};
use super::workers::{Decoders, Workers};
use crate::code::Library;
use crate::flow::{Piece, PieceNumber, ThreadSpan};
use crate::profile::{Overlap, RegionMap, Starts};
use crate::stacks::{Notice, Selection};
use crate::stream::Cause;
use crate::stream::{Gap, Ring, Setup};
use crate::units::Tsc;

/// So much of a pipe's trace is kept in memory. More goes into a temporary file.
const MAX_COPY_IN_MEMORY: usize = 64 << 20;
/// A piece keeps this many spans beyond its end, since its timestamps lag. A file may have the rest of its side-band
/// ready by then.
const SPARE_SPANS: usize = 256;

/// The trace of the pieces: in the stream's file if that can be read again, or else in a copy.
struct Traces {
    file: Option<Arc<File>>,
    copy: Mutex<SpooledTempFile>,
    copied: FxHashMap<usize, io::Result<Range<u64>>>,
}

impl Traces {
    fn keep(&mut self, piece: &Piece, is_in_file: bool) {
        if self.file.is_none() || !is_in_file {
            let copy = self.copy.get_mut().expect("nothing panics while it holds the lock");
            let start = copy.seek(SeekFrom::End(0));
            let range =
                start.and_then(|start| copy.write_all(&piece.bytes).map(|()| start..start + piece.bytes.len() as u64));
            self.copied.insert(piece.number.0, range);
        }
    }

    fn read(&self, piece: PieceNumber, in_file: &[Range<u64>]) -> io::Result<Vec<u8>> {
        let length = |range: &Range<u64>| (range.end - range.start) as usize;
        if let Some(range) = self.copied.get(&piece.0) {
            let range = range.as_ref().map_err(io::Error::kind)?;
            let mut copy = self.copy.lock().expect("nothing panics while it holds the lock");
            let mut bytes = vec![0; length(range)];
            copy.seek(SeekFrom::Start(range.start))?;
            return copy.read_exact(&mut bytes).map(|()| bytes);
        }
        let file = self.file.as_ref().expect("without a file, each piece is copied");
        let mut bytes = vec![0; in_file.iter().map(length).sum()];
        let mut at = 0;
        for range in in_file {
            file.read_exact_at(&mut bytes[at..at + length(range)], range.start)?;
            at += length(range);
        }
        Ok(bytes)
    }
}

pub struct Index {
    /// The pieces among them have no bytes.
    sequenced: Vec<Sequenced>,
    traces: Traces,
    pub starts: Starts,
    /// The decoders that earlier queries have warmed.
    pub(super) decoders: Decoders,
}

impl Index {
    /// Decodes all of `records`, which have been read from `file`.
    pub fn build(
        setup: &Setup,
        (records, library): (Records<'_>, Library),
        file: Option<Arc<File>>,
        workers: Workers,
        grain: Grain,
    ) -> Index {
        let mut kept = Vec::new();
        let mut traces =
            Traces { file, copy: SpooledTempFile::new(MAX_COPY_IN_MEMORY).into(), copied: FxHashMap::default() };
        let decoders = Decoders::default();
        let source = |skipper, consume: &mut dyn FnMut(Sequenced) -> bool| {
            sequence::run(setup, records, library, grain, skipper, |mut next| {
                let mut bytes = Vec::new();
                if let Sequenced::Piece { piece, time, in_file, .. } = &mut next {
                    trim_schedule(piece, time.end);
                    traces.keep(piece, in_file.is_some());
                    bytes = std::mem::take(&mut piece.bytes);
                }
                kept.push(next.clone());
                if let Sequenced::Piece { piece, .. } = &mut next {
                    piece.bytes = bytes;
                }
                consume(next)
            });
        };
        let starts = find_starts(setup, workers, source, &decoders);
        bound_tails(&mut kept, &starts);
        Index { sequenced: kept, traces, starts, decoders }
    }

    pub(super) fn replay(
        &self,
        setup: &Setup,
        selection: &Selection,
        outside: Option<&RegionMap<'_>>,
        mut consume: impl FnMut(Sequenced) -> bool,
    ) {
        let mut picker = Picker::new(setup, selection, Earlier::Skipped);
        let window = selection.window(setup);
        for mut next in self.sequenced.iter().filter_map(|next| picker.pick(next.clone())) {
            let mut notices = Vec::new();
            if let Sequenced::Piece { ring, piece, time, in_file, .. } = &mut next {
                // Its gaps have been summed up, so a window's edge could not part them.
                let is_whole = window.start <= time.start && time.end <= window.end;
                if is_whole && outside.is_some_and(|region| region.overlap(piece.number) == Overlap::None) {
                    notices.clone_from(&self.starts.pieces()[piece.number.0].notices);
                    (piece.replay, piece.breaks) = Default::default();
                } else {
                    match self.traces.read(piece.number, in_file.as_deref().unwrap_or_default()) {
                        Ok(bytes) => piece.bytes = bytes,
                        Err(error) => {
                            let detail = format!("the trace could not be read a second time: {error}");
                            let remedy =
                                "leave the file alone while it is open, and keep room in the temporary directory";
                            notices.push(Notice::Gap(Gap::new(Cause::Corrupt, detail, remedy).on(ring.cpu())));
                            let affected = piece.spans_during(time.start, time.end).to_vec();
                            next = Sequenced::Lost { ring: *ring, start: time.start, affected, skipped: None };
                        }
                    }
                }
            }
            if !notices.into_iter().map(|notice| Sequenced::Notice(None, notice)).chain([next]).all(&mut consume) {
                return;
            }
        }
    }
}

fn trim_schedule(piece: &mut Piece, end: Tsc) {
    let last = piece.span_at(end) + SPARE_SPANS;
    if last + 1 < piece.schedule.len() {
        let endless = ThreadSpan { end: Tsc::NEVER, ..piece.schedule[last].clone() };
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
            let first_run = starts.pieces().get(piece.number.0).and_then(|piece| piece.threads.first()?.time);
            *bound = first_run.unwrap_or(time.end);
        }
    }
}
