//! Finds hits by probes, beside the drain, with the trace left in the rings.

use std::thread::JoinHandle;

use anyhow::Result;
use crossbeam::channel::{Sender, unbounded};

use super::arming::{Arming, Update};
use super::calls::End;
use super::hits::{Candidate, Find};
use super::news::{News, Unwatched};
use super::waiting::Waiting;
use crate::capture::{Batch, Control, Retained, Retainer, Target};
use crate::code::Pattern;
use crate::session::History;
use crate::stage::{self, queue};
use crate::stream::{Chunk, Record, Setup, Sideband, SidebandKind};
use crate::units::Nanos;

/// How many bytes may wait to be saved. Further candidates are only counted.
const MAX_WAITING: usize = 256 << 20;
/// What a candidate counts for, beside its trace, since its side-band has yet to be cut.
const SIDEBAND_SIZE: usize = 8 << 20;

pub struct Probed {
    pub pattern: Pattern,
    pub setup: Setup,
    pub control: Control,
    pub news: Sender<News>,
    pub history: History,
    pub finds: queue::Sender<Find>,
    pub updates: Sender<Update>,
    pub waiting: Waiting,
    /// The thread `pt-probe`, and its input. It removes its probes once that is gone.
    pub arming: Option<(JoinHandle<()>, Option<Sender<Sideband>>)>,
}

impl Probed {
    /// The candidate's side-band is cut on the collector's thread, after the rounds so far have reached the history.
    fn hand_on(&self, candidate: Candidate, chunks: Vec<(Nanos, Chunk)>) -> Batch {
        let (history, finds) = (self.history.clone(), self.finds.clone());
        let bytes = chunks.iter().map(|(_, chunk)| chunk.bytes.len()).sum();
        let pass_on = move || {
            // A call that was left unseen is seldom slow, and must not take the place of one that is known to be.
            if finds.bytes() > if candidate.end == End::Unseen { MAX_WAITING / 4 } else { MAX_WAITING } {
                finds.send(Find::Dropped(candidate), 0);
            } else {
                let cut = history.with_trace(chunks, candidate.call.end_ns);
                finds.send(Find::Probed(candidate, cut), bytes + SIDEBAND_SIZE);
            }
        };
        Batch::Task { run: Box::new(pass_on), bytes }
    }
}

impl Retainer for Probed {
    fn start(&mut self, target: Target<'_>) -> Result<()> {
        let Target { scope, child, ring_owners, files, first, awaits_enable } = target;
        let arming = Arming {
            pattern: self.pattern.clone(),
            setup: self.setup.clone(),
            scope,
            owners: ring_owners,
            child,
            files,
            control: self.control.clone(),
            news: self.news.clone(),
            enables_tracing: awaits_enable,
        };
        let (sidebands, input) = unbounded();
        self.arming = Some((arming.start(first.to_vec(), input, self.updates.clone()), Some(sidebands)));
        Ok(())
    }

    fn follow(&mut self, round: &mut Vec<Record>, rings: &mut Retained<'_>) -> Vec<Batch> {
        use SidebandKind::{Comm, Exit, Map};
        self.waiting.observe(round, rings.time);
        if let Some((_, Some(arming))) = &self.arming {
            let changes_code = |each: &&Sideband| matches!(each.kind, Map(_) | Comm { exec: true, .. } | Exit(_));
            for sideband in round.iter().filter_map(Record::sideband).filter(changes_code) {
                let _ = arming.send(sideband.clone());
            }
        }
        let cuts = self.waiting.advance(rings);
        cuts.into_iter().map(|(candidate, chunks)| self.hand_on(candidate, chunks)).collect()
    }

    fn is_busy(&self) -> bool {
        self.waiting.has_slow_calls()
    }

    fn disarm(&mut self) {
        self.arming.iter_mut().for_each(|(_, input)| *input = None);
    }

    fn finish(mut self: Box<Self>, has_descendants: bool) {
        self.disarm();
        // A thread that still holds the command waits for that, which may never end.
        if let Some((thread, _)) = self.arming.filter(|_| !self.control.is_held()) {
            stage::outcome(thread.join());
        }
        let mut watched = self.waiting.watched;
        watched.unwatched.extend(has_descendants.then_some(Unwatched::Descendants));
        self.finds.send(Find::Rest(watched), 0);
    }
}
