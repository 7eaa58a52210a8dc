//! What one pass keeps of a stream, so that a query decodes only the pieces that it needs.
//!
//! It holds all that the sequencer has handed on but the trace, and the stack on which each run starts.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::picker::{Earlier, Picker};
use super::sequence::Sequenced;
use super::traces::Traces;
use super::work::Work;
use super::workers::Decoders;
use crate::flow::{Blocks, Piece, Sink, Timeslice, Walk};
use crate::profile::{Overlap, PieceStarts, RegionMap, Starts};
use crate::pt::scan::Engine;
use crate::stacks::{Change, Packed, Selection, StreamEvent, Wait};
use crate::stream::{Cause, Gap, Setup};
use crate::units::{Thread, Tsc};

pub struct Index {
    /// The pieces among them have no bytes.
    pub(super) sequenced: Vec<Sequenced>,
    /// They would be most of those, and take far less memory apart.
    pub(super) waits: Packed<KeptWait>,
    pub(super) traces: Traces,
    pub starts: Starts,
    /// The decoders that earlier queries have warmed.
    pub(super) decoders: Decoders,
}

/// A [`Change::WasOffCpu`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KeptWait {
    /// The index of what it comes before, in [`Index::sequenced`].
    pub before: usize,
    pub time: Option<Tsc>,
    pub thread: Thread,
    pub wait: Wait,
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

impl IndexedPiece<'_> {
    pub fn timeslices(&self) -> &[Timeslice] {
        &self.piece.schedule
    }
}

impl Index {
    /// All but the waits, each with its time.
    pub fn events(&self) -> impl Iterator<Item = (Option<Tsc>, &StreamEvent)> {
        self.sequenced.iter().filter_map(|next| match next {
            Sequenced::StreamEvent(time, event) => Some((*time, event)),
            _ => None,
        })
    }

    /// Tells `sink` of each block of one piece.
    pub fn walk(&self, indexed: &IndexedPiece<'_>, blocks: &mut Blocks, sink: &mut impl Sink) -> io::Result<()> {
        let mut walk = Walk::begun(self.read(indexed)?, Engine::best(), blocks);
        while walk.step(blocks, sink) {}
        Ok(())
    }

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

    /// All that has been handed on, without most of what cannot concern `window`. So a short query of a long trace is quick.
    fn near(&self, window: &Range<Tsc>) -> impl Iterator<Item = Sequenced> {
        let overlaps = |time: &Range<Tsc>| time.start < window.end && window.start <= time.end;
        let times = self.pieces().map(|piece| piece.time.clone()).filter(overlaps);
        let flow = times.fold(window.clone(), |all, time| all.start.min(time.start)..all.end.max(time.end));
        let is_needed = move |next: &Sequenced| match next {
            // A piece that ends before all that is decoded can end no call.
            Sequenced::Piece { time, .. } => flow.start <= time.end && time.start < window.end,
            &Sequenced::Settled(time) => (flow.start..=flow.end).contains(&time) || time == Tsc::NEVER,
            Sequenced::Lost { .. } | Sequenced::StreamEvent(..) => true,
        };
        let mut waits = self.waits.during(window.clone()).peekable();
        let mut others = self.sequenced.iter().enumerate().filter(move |(_, next)| is_needed(next)).peekable();
        std::iter::from_fn(move || {
            match waits.next_if(|kept| others.peek().is_none_or(|&(index, _)| kept.before <= index)) {
                Some(KeptWait { time, thread, wait, .. }) => {
                    Some(Sequenced::StreamEvent(time, StreamEvent::Change(thread, Change::WasOffCpu(wait))))
                }
                None => others.next().map(|(_, next)| next.clone()),
            }
        })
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
        for mut next in self.near(&window).filter_map(|next| picker.pick(next)) {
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
