//! Walks all rings on one thread, in order of time, for a listener that wants every branch.

mod sink;

use rustc_hash::FxHashMap;
use sink::ListingSink;
pub use sink::{Listed, Listener, Names};

use super::feed::Feed;
use super::order::{Due, FlowOrder, MAX_HELD};
use super::sequence::{Grain, Sequenced};
use crate::flow::{Blocks, Piece, Walk};
use crate::profile::{RegionCursor, RegionMap};
use crate::pt::scan::Engine;
use crate::stacks::Selection;
use crate::stream::{Ring, Setup};

/// Only with an index does the listing keep to a region.
pub fn list(setup: &Setup, feed: Feed<'_>, selection: &Selection, listener: &mut impl Listener) -> Listed {
    let region = feed.index().and_then(|index| RegionMap::new(&index.starts, selection.patterns_under(setup)));
    let mut sink = ListingSink::new(setup, selection, listener);
    let mut lister = Lister { order: FlowOrder::new(MAX_HELD), blocks: FxHashMap::default() };
    feed.run((setup, selection), (Grain::COARSE, None), None, |sequenced| {
        match sequenced {
            Sequenced::Piece { ring, piece, .. } => {
                let (bytes, cursor) = (piece.bytes.len(), region.as_ref().map(|region| region.cursor(piece.number)));
                lister.order.push_piece(ring, LazyWalk { piece: Some(piece), walk: None, cursor }.into(), bytes);
            }
            // A listing has no stacks to forget.
            Sequenced::Lost { .. } => {}
            Sequenced::StreamEvent(time, event) => lister.order.push_event(time, event),
            Sequenced::Settled(time) => {
                lister.order.settle(time);
                lister.list_what_is_due(&mut sink);
            }
        }
        sink.wants_more()
    });
    sink.finish()
}

/// A piece, whose walk begins once it is the first of its ring.
struct LazyWalk<'a> {
    piece: Option<Piece>,
    walk: Option<Walk>,
    cursor: Option<RegionCursor<'a>>,
}

impl LazyWalk<'_> {
    fn walk(&mut self, blocks: &mut Blocks) -> &mut Walk {
        self.walk.get_or_insert_with(|| {
            let piece = self.piece.take().expect("the piece stays until its walk begins");
            Walk::begun(piece, Engine::best(), blocks)
        })
    }
}

struct Lister<'a> {
    order: FlowOrder<Box<LazyWalk<'a>>>,
    /// Each ring has its own, since blocks can be renewed only between two walks.
    blocks: FxHashMap<Ring, Blocks>,
}

impl<'a> Lister<'a> {
    fn list_what_is_due(&mut self, sink: &mut ListingSink<'a, impl Listener>) {
        while sink.wants_more() {
            let due = self.order.next_due(|ring, piece| {
                let blocks = self.blocks.entry(ring).or_default();
                piece.walk(blocks).next_time(blocks)
            });
            match due {
                None => return,
                Some(Due::StreamEvent(_, event)) => sink.event(event),
                Some(Due::Piece { ring, piece, until }) => {
                    sink.region = piece.cursor.take();
                    let blocks = self.blocks.entry(ring).or_default();
                    let walk = piece.walk(blocks);
                    let mut has_more = true;
                    while has_more && walk.next_time(blocks) <= until && sink.wants_more() {
                        has_more = walk.step(blocks, sink);
                    }
                    piece.cursor = sink.region.take();
                    if !has_more {
                        self.finish_piece(ring);
                    }
                }
            }
        }
    }

    fn finish_piece(&mut self, ring: Ring) {
        // Rings that follow threads come and go.
        if !self.order.finish_piece(ring) && ring.cpu().is_none() {
            self.blocks.remove(&ring);
        }
    }
}
