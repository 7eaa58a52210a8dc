//! Hands on what the passes find: to the collector, and to a retainer or a gate.

use std::time::{Duration, Instant};

use super::retainer::Retainer;
use super::rounds::Drain;
use crate::capture::batches::{Batch, Batches};
use crate::capture::control::Control;
use crate::capture::guest::InGuest;
use crate::capture::probes::GateThread;
use crate::capture::sys::PerfEvent;
use crate::stream::Record;

/// While trace is only retained, the drain wakes and hands its rounds on no more often than this.
pub(super) const RETAINING_PERIOD: Duration = Duration::from_millis(50);

/// The collector reads the target's code at the end of a round. So it gets rounds for this long after the target has
/// gone to sleep, which may be right after writing some.
const LINGER: Duration = Duration::from_millis(500);

pub struct Outbox<'a> {
    batches: &'a Batches,
    in_guest: Option<InGuest>,
    gate: Option<GateThread>,
    retainer: Option<Box<dyn Retainer>>,
    pub is_disarmed: bool,
    /// Rounds without trace are joined, since waking the collector would cost more than all else.
    held: Vec<Batch>,
    last_sent: Instant,
    /// When a pass last found anything.
    last_found: Instant,
}

impl<'a> Outbox<'a> {
    pub fn new(
        batches: &'a Batches,
        in_guest: Option<InGuest>,
        gate: Option<GateThread>,
        retainer: Option<Box<dyn Retainer>>,
    ) -> Outbox<'a> {
        Outbox {
            batches,
            in_guest,
            gate,
            retainer,
            is_disarmed: false,
            held: Vec::new(),
            last_sent: Instant::now(),
            last_found: Instant::now(),
        }
    }

    /// `round` is the latest of `drain`.
    pub fn send(&mut self, mut round: Vec<Record>, drain: &mut Drain<PerfEvent>) {
        if let Some(in_guest) = &mut self.in_guest {
            in_guest.restamp(&mut round);
        }
        if let Some(gate) = &mut self.gate {
            gate.observe(&mut round);
        }
        let had_trace = !drain.is_only_retaining();
        let retaining = self.retainer.as_mut().zip(drain.retained());
        let behind = retaining.map(|(retainer, mut rings)| retainer.follow(&mut round, &mut rings));
        if !round.is_empty() {
            self.last_found = Instant::now();
        } else if self.last_found.elapsed() < LINGER {
            round.push(Record::Round);
        }
        match self.held.last_mut() {
            _ if round.is_empty() => {}
            Some(Batch::Round(earlier)) => {
                earlier.pop_if(|last| matches!(last, Record::Round));
                earlier.extend(round);
            }
            _ => self.held.push(Batch::Round(round)),
        }
        self.held.extend(behind.into_iter().flatten());
        self.held.extend((had_trace && drain.is_only_retaining()).then_some(Batch::EndOfStreaming));
        if !drain.is_only_retaining() || self.last_sent.elapsed() >= RETAINING_PERIOD {
            self.flush();
        }
    }

    pub fn needs_pass_soon(&self) -> bool {
        self.retainer.as_ref().is_some_and(|retainer| retainer.is_busy())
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
        self.retainer.iter_mut().for_each(|retainer| retainer.disarm());
    }

    pub fn finish(mut self, control: &Control, has_descendants: bool) {
        self.flush();
        self.gate.into_iter().for_each(|gate| gate.finish(control));
        self.retainer.into_iter().for_each(|retainer| retainer.finish(has_descendants));
    }
}
