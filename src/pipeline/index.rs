//! What one pass keeps of a stream, so that a query decodes only the pieces that it needs.
//!
//! It holds all that the sequencer has handed on but the trace, and the stack on which each run starts.

use std::io;
use std::ops::Range;

use super::picker::{Earlier, Picker};
use super::sequence::Sequenced;
use super::traces::Traces;
use super::work::Work;
use super::workers::Decoders;
use crate::flow::Piece;
use crate::profile::{Overlap, PieceStarts, RegionMap, Starts};
use crate::stacks::{Selection, StreamEvent};
use crate::stream::{Cause, Gap, Setup};
use crate::units::Tsc;

pub struct Index {
    /// The pieces among them have no bytes.
    pub(super) sequenced: Vec<Sequenced>,
    pub(super) traces: Traces,
    pub starts: Starts,
    /// The decoders that earlier queries have warmed.
    pub(super) decoders: Decoders,
}

/// What the index has of one piece.
pub struct IndexedPiece<'a> {
    /// Its flow lies within this time.
    pub time: &'a Range<Tsc>,
    pub trace_bytes: u64,
    pub starts: &'a PieceStarts,
    piece: &'a Piece,
    in_file: &'a [Range<u64>],
}

impl Index {
    /// In the order of their numbers.
    pub fn pieces(&self) -> impl Iterator<Item = IndexedPiece<'_>> {
        self.sequenced.iter().filter_map(|next| {
            let Sequenced::Piece { piece, new_bytes, time, in_file, .. } = next else { return None };
            let (starts, in_file) = (self.starts.pieces().get(piece.number.0)?, in_file.as_deref().unwrap_or_default());
            Some(IndexedPiece { time, trace_bytes: *new_bytes, starts, piece, in_file })
        })
    }

    /// The piece with its trace.
    pub(super) fn read(&self, IndexedPiece { piece, in_file, .. }: &IndexedPiece<'_>) -> io::Result<Piece> {
        Ok(Piece { bytes: self.traces.read(piece.number, in_file)?, ..Piece::clone(piece) })
    }

    pub(super) fn replay(
        &self,
        (setup, selection): (&Setup, &Selection),
        outside: Option<&RegionMap<'_>>,
        work: &Work,
        mut consume: impl FnMut(Sequenced) -> bool,
    ) {
        let mut picker = Picker::new(setup, selection, Earlier::Skipped);
        let window = selection.window(setup);
        for mut next in self.sequenced.iter().filter_map(|next| picker.pick(next.clone())) {
            if work.is_abandoned() {
                return;
            }
            let mut events = Vec::new();
            if let Sequenced::Piece { ring, piece, time, in_file, .. } = &mut next {
                work.reach(time.start);
                // Its gaps have been summed up, so a window's edge could not part them.
                let is_whole = window.start <= time.start && time.end <= window.end;
                if is_whole && outside.is_some_and(|region| region.overlap(piece.number) == Overlap::None) {
                    events.clone_from(&self.starts.pieces()[piece.number.0].events);
                    (piece.replay, piece.breaks) = Default::default();
                } else {
                    match self.traces.read(piece.number, in_file.as_deref().unwrap_or_default()) {
                        Ok(bytes) => piece.bytes = bytes,
                        Err(error) => {
                            let detail = format!("the trace could not be read a second time: {error}");
                            let remedy =
                                "leave the file alone while it is open, and keep room in the temporary directory";
                            events.push(StreamEvent::Gap(Gap::new(Cause::Corrupt, detail, remedy).on(ring.cpu())));
                            let affected = piece.timeslices_during(time.start, time.end).to_vec();
                            next = Sequenced::Lost { ring: *ring, start: time.start, affected, skipped: None };
                        }
                    }
                }
            }
            if !events.into_iter().map(|event| Sequenced::StreamEvent(None, event)).chain([next]).all(&mut consume) {
                return;
            }
        }
    }
}
