//! Flushes events on the thread `pt-flush`. Each flush waits for its CPU, which may have to wake from deep sleep.

use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use nix::errno::Errno;

use super::events::{Ioctls, Request};
use super::rounds::Drain;
use crate::capture::sys::PerfEvent;
use crate::stage;
use crate::units::Cpu;

/// The thread ends when this is dropped.
pub struct Flusher {
    batches: Sender<Vec<(Cpu, Arc<PerfEvent>)>>,
    failures: Receiver<(Cpu, Errno)>,
}

impl Flusher {
    /// The thread gets the caller's priority.
    pub fn start() -> Flusher {
        let (batches, queue) = bounded::<Vec<(Cpu, Arc<PerfEvent>)>>(1);
        let (failed, failures) = unbounded();
        stage::spawn("flush", move || {
            for (cpu, event) in queue.into_iter().flatten() {
                if let Err(errno) = event.request(Request::Flush) {
                    let _ = failed.send((cpu, errno));
                }
            }
        });
        Flusher { batches, failures }
    }

    /// Takes the flushes that are due from `drain`, unless earlier ones still wait. Never waits itself.
    pub fn serve(&self, drain: &mut Drain<PerfEvent>) {
        self.failures.try_iter().for_each(|(cpu, errno)| drain.note_failed_flush(cpu, errno));
        if self.batches.is_empty() {
            let due = drain.take_flushes();
            if !due.is_empty() {
                let _ = self.batches.try_send(due);
            }
        }
    }
}
