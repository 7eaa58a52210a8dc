//! Walks all rings on one thread, in order of time, for a listener that wants every branch.

use rustc_hash::FxHashMap;

use super::order::{Due, FlowOrder};
use super::sequence::{self, Grain, Sequenced};
use crate::flow::{Blocks, Piece, Walk};
use crate::profile::{Listed, Listener, ListingSink, Selection};
use crate::pt::scan::Engine;
use crate::stream::{Record, Ring, Setup};

/// How many bytes of trace may wait for a ring that lags.
const MAX_HELD: usize = 128 << 20;

pub fn list(
    setup: &Setup,
    records: impl Iterator<Item = Record>,
    selection: &Selection,
    listener: &mut impl Listener,
) -> Listed {
    let mut sink = ListingSink::new(setup, selection, listener);
    let mut lister = Lister { order: FlowOrder::new(MAX_HELD), blocks: FxHashMap::default() };
    sequence::run(setup, records, selection, Grain::COARSE, None, |sequenced| {
        match sequenced {
            Sequenced::Piece { ring, piece, .. } => {
                let bytes = piece.bytes.len();
                lister.order.push_piece(ring, LazyWalk { piece: Some(piece), walk: None }, bytes);
            }
            // A listing has no stacks to forget, and skips nothing.
            Sequenced::Lost { .. } => {}
            Sequenced::Notice(time, notice) => lister.order.push_notice(time, notice),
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
struct LazyWalk {
    piece: Option<Piece>,
    walk: Option<Walk>,
}

impl LazyWalk {
    fn walk(&mut self, blocks: &mut Blocks) -> &mut Walk {
        self.walk.get_or_insert_with(|| {
            let piece = self.piece.take().expect("the piece stays until its walk begins");
            blocks.prepare(&piece.patches, &blocks.renewal_for(&piece.patches));
            let mut walk = Walk::new(piece, Engine::best());
            walk.begin(blocks);
            walk
        })
    }
}

struct Lister {
    order: FlowOrder<LazyWalk>,
    /// Each ring has its own, since blocks can be renewed only between two walks.
    blocks: FxHashMap<Ring, Blocks>,
}

impl Lister {
    fn list_what_is_due(&mut self, sink: &mut ListingSink<'_, impl Listener>) {
        while sink.wants_more() {
            let due = self.order.next_due(|ring, piece| {
                let blocks = self.blocks.entry(ring).or_default();
                piece.walk(blocks).next_time(blocks)
            });
            match due {
                None => return,
                Some(Due::Notice(_, notice)) => sink.notice(notice),
                Some(Due::Piece { ring, piece, until }) => {
                    let blocks = self.blocks.entry(ring).or_default();
                    let walk = piece.walk(blocks);
                    let mut has_more = true;
                    while has_more && walk.next_time(blocks) <= until && sink.wants_more() {
                        has_more = walk.step(blocks, sink);
                    }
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
