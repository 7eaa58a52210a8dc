//! What one pass keeps of a stream, so that a query decodes only the pieces that it needs.
//!
//! It holds all that the sequencer has handed on but the trace, and the stack on which each run starts.

use super::picker::{Earlier, Picker};
use super::sequence::Sequenced;
use super::traces::Traces;
use super::workers::Decoders;
use crate::profile::{Overlap, RegionMap, Starts};
use crate::stacks::{Selection, StreamEvent};
use crate::stream::{Cause, Gap, Setup};

pub struct Index {
    /// The pieces among them have no bytes.
    pub(super) sequenced: Vec<Sequenced>,
    pub(super) traces: Traces,
    pub starts: Starts,
    /// The decoders that earlier queries have warmed.
    pub(super) decoders: Decoders,
}

impl Index {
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
            let mut events = Vec::new();
            if let Sequenced::Piece { ring, piece, time, in_file, .. } = &mut next {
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
