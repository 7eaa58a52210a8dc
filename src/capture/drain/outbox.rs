//! Hands on what the passes find: to the collector, and to the thread that sets probes.

use std::time::Duration;
use std::time::Instant;

use super::rounds::Drain;
use crate::capture::batches::{Batch, Batches};
use crate::capture::control::Control;
use crate::capture::probes::Helper;
use crate::capture::sys::PerfEvent;
use crate::stream::Record;

pub struct Outbox<'a> {
    batches: &'a Batches,
    helper: Option<Helper>,
    pub is_disarmed: bool,
    /// While a trigger waits, rounds are joined, since waking the collector would cost more than all else.
    held: Vec<Batch>,
    last_sent: Instant,
}

impl<'a> Outbox<'a> {
    pub fn new(batches: &'a Batches, helper: Option<Helper>) -> Outbox<'a> {
        Outbox { batches, helper, is_disarmed: false, held: Vec::new(), last_sent: Instant::now() }
    }

    /// `round` is the latest of `drain`.
    pub fn send(&mut self, mut round: Vec<Record>, drain: &mut Drain<PerfEvent>) {
        if let Some(helper) = &mut self.helper {
            helper.observe(&mut round);
        }
        match self.held.last_mut() {
            _ if round.is_empty() => {}
            Some(Batch::Round(earlier)) => {
                earlier.pop_if(|last| matches!(last, Record::Round));
                earlier.extend(round);
            }
            _ => self.held.push(Batch::Round(round)),
        }
        self.held.extend(drain.take_findings());
        if !drain.is_only_waiting() || self.last_sent.elapsed() >= WAITING_SLEEP {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.last_sent = Instant::now();
        for batch in self.held.drain(..) {
            match batch {
                Batch::Round(round) => self.batches.send(round),
                other => self.batches.send_batch(other),
            }
        }
    }

    pub fn wait_until_taken(&mut self) {
        self.flush();
        self.batches.wait_until_taken();
    }

    pub fn disarm(&mut self) {
        self.is_disarmed = true;
        self.helper.iter_mut().for_each(Helper::dismiss);
    }

    pub fn finish(mut self, control: &Control) {
        self.flush();
        if let Some(helper) = self.helper {
            helper.finish(control);
        }
    }
}

/// The same while a trigger waits.
pub(super) const WAITING_SLEEP: Duration = Duration::from_millis(50);
