//! Copies the kernel while a running process is traced already, on the thread `pt-kernel`.
//!
//! Reading kallsyms and the modules' files can take seconds. The copy must come first in the stream, so the rounds wait
//! in memory meanwhile.

use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use crossbeam::channel::Sender;

use super::watch::replaced_before;
use super::{KernelWatch, Survey};
use crate::stage;
use crate::stream::{KernelCopy, Record, SidebandKind, footprint};
use crate::units::Nanos;

/// How many bytes of rounds may wait. After that the collector waits too, and the rings fill and say so.
const MAX_HELD: usize = 1 << 30;
/// So many rounds after the copy is made, the drain has read the record of every patch that the copy can have.
const ROUNDS_AFTER_COPY: usize = 2;

#[derive(Debug)]
pub struct LateCopy {
    thread: JoinHandle<Result<(Survey, KernelCopy)>>,
    has_module_events: bool,
    held: Vec<Record>,
    held_bytes: usize,
    rounds_after_copy: usize,
}

impl LateCopy {
    /// `copying` is dropped once the copy is made. Until then the events must stay open: closing them flips jump labels.
    pub fn start(has_module_events: bool, copying: Sender<()>) -> LateCopy {
        let thread = stage::spawn("kernel", || {
            let _copying = copying;
            let survey = Survey::take()?;
            survey.copy().map(|copy| (survey, copy))
        });
        LateCopy { thread, has_module_events, held: Vec::new(), held_bytes: 0, rounds_after_copy: 0 }
    }

    /// `round` `is_latest` if no other was waiting behind it. True once it is time to [`LateCopy::finish`].
    pub fn hold(&mut self, round: Vec<Record>, is_latest: bool) -> bool {
        self.held_bytes += footprint(&round);
        self.held.extend(round);
        self.rounds_after_copy += usize::from(is_latest && self.thread.is_finished());
        while self.held_bytes > MAX_HELD && !self.thread.is_finished() {
            std::thread::sleep(Duration::from_millis(10));
        }
        // The rounds that have queued up during that wait can have patches too.
        self.rounds_after_copy > ROUNDS_AFTER_COPY || self.held_bytes > MAX_HELD + MAX_HELD / 2
    }

    /// Waits for the copy. Returns the stream so far, and what follows the kernel from here on.
    pub fn finish(self, now: Nanos) -> (Vec<Record>, Result<KernelWatch>) {
        let (survey, mut copy) = match stage::outcome(self.thread.join()) {
            Ok(copied) => copied,
            Err(error) => return (self.held, Err(error)),
        };
        undo_patches(&mut copy, &self.held);
        let records = survey.records(copy).chain(replaced_before(&self.held)).chain(self.held).collect();
        let mut watch = KernelWatch::new(survey, self.has_module_events);
        (watch.process(records, now), Ok(watch))
    }
}

/// Makes `copy` what it was before `records`. A decoder learns of a patch only when the trace has come up to it.
fn undo_patches(copy: &mut KernelCopy, records: &[Record]) {
    let sidebands = records.iter().filter_map(Record::sideband);
    let mut pokes = Vec::from_iter(sidebands.filter_map(|sideband| match &sideband.kind {
        SidebandKind::Poke { address, old, .. } => Some((sideband.time, *address, old)),
        _ => None,
    }));
    pokes.sort_by_key(|&(time, ..)| time);
    for (_, address, old) in pokes.into_iter().rev() {
        for (start, text) in &mut copy.text {
            let offset = address.0.wrapping_sub(start.0) as usize;
            if let Some(site) = text.get_mut(offset..).and_then(|rest| rest.get_mut(..old.len())) {
                site.copy_from_slice(old);
            }
        }
    }
}
