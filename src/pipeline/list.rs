//! Walks all rings on one thread, taking turns by time, for a listener that wants every branch.

use std::collections::{BTreeMap, VecDeque};

use super::sequence::{self, Sequenced};
use crate::flow::{Blocks, Piece, Walk};
use crate::profile::{Change, Listener, Notice, Selection};
use crate::pt::scan::Engine;
use crate::stream::{Record, Ring, Setup};
use crate::units::Tsc;

/// How many bytes of trace may wait for a ring that lags, before they are listed out of turn.
const MAX_WAITING: usize = 256 << 20;

pub fn list(setup: &Setup, records: impl Iterator<Item = Record>, selection: &Selection, listener: &mut impl Listener) {
    let mut lister = Lister::default();
    sequence::run(setup, records, selection, None, |sequenced| {
        match sequenced {
            Sequenced::Piece { ring, piece, .. } => {
                lister.waiting_bytes += piece.bytes.len();
                lister.rings.entry(ring).or_default().pieces.push_back(piece);
            }
            Sequenced::Lost { .. }
            | Sequenced::Notice(_, Notice::TargetTime(_) | Notice::Change(_, Change::WasOffCpu(_))) => {}
            Sequenced::Notice(_, notice @ Notice::Object(_)) => listener.notice(notice),
            Sequenced::Notice(time, notice) => {
                let time = Tsc::order(time);
                lister.notices.insert(lister.notices.partition_point(|&(other, _)| other <= time), (time, notice));
            }
            Sequenced::Settled(_) if lister.waiting_bytes > MAX_WAITING => lister.advance(Tsc::NEVER, listener),
            Sequenced::Settled(time) => lister.advance(time, listener),
        }
        listener.wants_more()
    });
}

#[derive(Default)]
struct Queue {
    /// Each ring has its own, since they can be renewed only between walks.
    blocks: Blocks,
    walk: Option<Walk>,
    pieces: VecDeque<Piece>,
}

#[derive(Default)]
struct Lister {
    rings: BTreeMap<Ring, Queue>,
    notices: VecDeque<(Tsc, Notice)>,
    waiting_bytes: usize,
}

impl Lister {
    fn advance(&mut self, limit: Tsc, listener: &mut impl Listener) {
        while listener.wants_more() {
            self.open_walks();
            let turns = self
                .rings
                .values_mut()
                .filter_map(|queue| Some((queue.walk.as_ref()?.next_time(&mut queue.blocks), queue)));
            let mut turns: Vec<_> = turns.collect();
            turns.sort_by_key(|&(time, _)| time);
            let now = turns.first().map_or(limit, |&(time, _)| time.min(limit));
            while let Some((_, notice)) = self.notices.pop_front_if(|(time, _)| *time <= now) {
                listener.notice(notice);
            }

            let until = turns.get(1).map_or(limit, |&(time, _)| time.min(limit));
            let notice_due = self.notices.front().map(|&(time, _)| time);
            let Some((_, Queue { blocks, walk: turn, .. })) =
                turns.into_iter().next().filter(|&(time, _)| time <= limit)
            else {
                return;
            };
            let has_turn = |time: Tsc| time <= until && notice_due.is_none_or(|due| time < due);
            while let Some(walk) =
                turn.as_mut().filter(|walk| has_turn(walk.next_time(blocks)) && listener.wants_more())
            {
                if !walk.step(blocks, listener) {
                    *turn = None;
                }
            }
        }
    }

    fn open_walks(&mut self) {
        for queue in self.rings.values_mut().filter(|queue| queue.walk.is_none()) {
            if let Some(piece) = queue.pieces.pop_front() {
                self.waiting_bytes -= piece.bytes.len();
                queue.blocks.prepare(&piece.patches);
                queue.walk.insert(Walk::new(piece, Engine::best())).replay(&mut queue.blocks);
            }
        }
        // Rings that follow threads come and go.
        self.rings.retain(|ring, queue| queue.walk.is_some() || ring.cpu().is_some());
    }
}
