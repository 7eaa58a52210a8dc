//! A queue that knows how many bytes are in it. The sender decides whether to wait for room.

use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError};

use super::backlog::{Backlog, Charge};

#[derive(Debug)]
pub struct Sender<T> {
    channel: channel::Sender<(T, Charge)>,
    backlog: Backlog,
}

/// Ends once the sender has gone and the queue is empty. Dropping it empties the queue.
#[derive(Debug)]
pub struct Receiver<T>(channel::Receiver<(T, Charge)>);

pub fn new<T>() -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = channel::unbounded();
    (Sender { channel: sender, backlog: Backlog::default() }, Receiver(receiver))
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Sender<T> {
        Sender { channel: self.channel.clone(), backlog: self.backlog.clone() }
    }
}

impl<T> Sender<T> {
    pub fn bytes(&self) -> usize {
        self.backlog.bytes()
    }

    pub fn wait_for_room(&self, limit: usize) {
        self.backlog.wait_for_room(limit);
    }

    /// Never waits. False if the receiver has gone.
    pub fn send(&self, item: T, bytes: usize) -> bool {
        self.channel.send((item, self.backlog.charge(bytes))).is_ok()
    }
}

impl<T> Receiver<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn next_within(&self, patience: Duration) -> Result<T, RecvTimeoutError> {
        self.0.recv_timeout(patience).map(|(item, _charge)| item)
    }
}

impl<T> Iterator for Receiver<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.0.recv().ok().map(|(item, _charge)| item)
    }
}
