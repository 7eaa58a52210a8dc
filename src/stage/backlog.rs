//! Counts the bytes that wait between two stages, so that the first can hold back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam::channel::{Receiver, Sender, bounded};

/// The sum of the [`Charge`]s that exist. Clones share it.
#[derive(Clone, Debug)]
pub struct Backlog(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    bytes: AtomicUsize,
    /// Holds a token once the backlog has shrunk, for a thread that waits.
    shrink: Sender<()>,
    has_shrunk: Receiver<()>,
}

/// Travels with some data, and counts in its backlog until it is dropped.
#[derive(Debug)]
pub struct Charge {
    backlog: Backlog,
    bytes: usize,
}

impl Default for Backlog {
    fn default() -> Backlog {
        let (shrink, has_shrunk) = bounded(1);
        Backlog(Arc::new(Shared { bytes: AtomicUsize::new(0), shrink, has_shrunk }))
    }
}

impl Backlog {
    pub fn bytes(&self) -> usize {
        self.0.bytes.load(Ordering::SeqCst)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.0.bytes.fetch_add(bytes, Ordering::SeqCst);
        Charge { backlog: self.clone(), bytes }
    }

    /// Parks this thread for as long as there are more than `limit` bytes.
    pub fn wait_for_room(&self, limit: usize) {
        if self.bytes() <= limit {
            return;
        }
        while self.bytes() > limit {
            self.0.has_shrunk.recv().expect("the sender lives as long as the receiver");
        }
        // Another thread may be waiting too.
        self.wake();
    }

    fn wake(&self) {
        // One token is enough.
        let _ = self.0.shrink.try_send(());
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.backlog.0.bytes.fetch_sub(self.bytes, Ordering::SeqCst);
        self.backlog.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_release_lets_every_waiting_thread_go_on() {
        let backlog = Backlog::default();
        let _small = backlog.charge(10);
        let large = backlog.charge(100);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    backlog.wait_for_room(10);
                    assert_eq!(backlog.bytes(), 10);
                });
            }
            drop(large);
        });
    }
}
