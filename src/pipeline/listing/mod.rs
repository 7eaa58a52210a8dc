//! Walks all rings on one thread, in order of time, for a listener that wants every branch.

mod region;
mod sink;

use rustc_hash::FxHashMap;

pub use sink::{Listed, Listener, Names};

use super::order::{Due, FlowOrder};
use super::sequence::{self, Grain, Sequenced};
use crate::flow::{Blocks, Piece, ThreadSpan, Walk};
use crate::pt::scan::Engine;
use crate::stacks::Selection;
use crate::stream::{Record, Ring, Setup};
use crate::units::Tsc;
use sink::ListingSink;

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
                lister.order.push_piece(ring, Part::Flow(LazyWalk { piece: Some(piece), walk: None }.into()), bytes);
            }
            Sequenced::Lost { ring, start, affected, .. } if sink.region.is_some() => {
                lister.order.push_piece(ring, Part::Lost(start, affected), 0);
            }
            // Without a region, a listing has no stacks to forget.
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

/// What comes next on a ring.
enum Part {
    Flow(Box<LazyWalk>),
    Lost(Tsc, Vec<ThreadSpan>),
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
    order: FlowOrder<Part>,
    /// Each ring has its own, since blocks can be renewed only between two walks.
    blocks: FxHashMap<Ring, Blocks>,
}

impl Lister {
    fn list_what_is_due(&mut self, sink: &mut ListingSink<'_, impl Listener>) {
        while sink.wants_more() {
            let due = self.order.next_due(|ring, part| match part {
                Part::Flow(piece) => {
                    let blocks = self.blocks.entry(ring).or_default();
                    piece.walk(blocks).next_time(blocks)
                }
                Part::Lost(start, affected) => affected.first().map_or(*start, |span| span.start.max(*start)),
            });
            match due {
                None => return,
                Some(Due::Notice(_, notice)) => sink.notice(notice),
                Some(Due::Piece { ring, piece: Part::Lost(start, affected), until }) => {
                    let due = affected.partition_point(|span| span.start <= until).max(1).min(affected.len());
                    sink.region.iter_mut().for_each(|region| region.forget(*start, &affected[..due]));
                    affected.drain(..due);
                    if affected.is_empty() {
                        self.finish_piece(ring);
                    }
                }
                Some(Due::Piece { ring, piece: Part::Flow(piece), until }) => {
                    sink.region.iter_mut().for_each(|region| region.turn_to(ring));
                    let blocks = self.blocks.entry(ring).or_default();
                    let walk = piece.walk(blocks);
                    let mut has_more = true;
                    while has_more && walk.next_time(blocks) <= until && sink.wants_more() {
                        has_more = walk.step(blocks, sink);
                    }
                    // The thread may go on on another ring, and its stack must be up to date by then.
                    if sink.region.is_some() {
                        walk.close_paused_run(blocks, sink);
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
