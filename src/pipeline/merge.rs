//! Applies the runs of all rings to one profile, in order of time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};

use crate::profile::{Notice, Observer, Profile, Runs};
use crate::stream::Ring;
use crate::units::{Nanos, Tsc};

/// How many bytes of runs may wait for a ring that lags. Past that they are applied as they are,
/// which can cost the lagging threads their stacks, but no counts.
const MAX_WAITING: usize = 128 << 20;

/// When to report an interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cadence {
    Never,
    /// By the clock on the wall, with whatever has been decoded by then.
    Wall(Duration),
    /// By the times in the trace. Intervals in which nothing ran are left out.
    Recorded(Duration),
}

pub enum Message {
    /// `runs` yields the result once a worker has it.
    Piece {
        ring: Ring,
        traced: u64,
        decoded: u64,
        runs: Receiver<Runs>,
    },
    Notice(Tsc, Notice),
    Settled(Tsc),
}

/// A piece's runs, from item `next` on.
struct Waiting {
    runs: Runs,
    next: usize,
    bytes: (u64, u64),
}

impl Waiting {
    fn time(&self) -> Tsc {
        Tsc::order(self.runs.time(self.next))
    }
}

pub struct Merger<'a> {
    profile: Profile,
    cadence: Cadence,
    observer: &'a mut dyn Observer,
    wall_deadline: Option<Instant>,
    recorded_deadline: Option<Nanos>,
    /// No queue is empty.
    rings: BTreeMap<Ring, VecDeque<Waiting>>,
    changes: VecDeque<(Tsc, Notice)>,
    waiting_bytes: usize,
}

impl<'a> Merger<'a> {
    pub fn new(profile: Profile, cadence: Cadence, observer: &'a mut dyn Observer) -> Merger<'a> {
        Merger {
            profile,
            cadence,
            observer,
            wall_deadline: if let Cadence::Wall(interval) = cadence {
                Instant::now().checked_add(interval)
            } else {
                None
            },
            recorded_deadline: None,
            rings: BTreeMap::new(),
            changes: VecDeque::new(),
            waiting_bytes: 0,
        }
    }

    pub fn run(mut self, messages: Receiver<Message>) -> Profile {
        let mut settled = Tsc::EARLIEST;
        while let Some(message) = self.receive(&messages).filter(|_| self.observer.wants_more()) {
            match message {
                Message::Piece { ring, traced, decoded, runs } => {
                    let Some(runs) = self.receive(&runs) else { break };
                    self.waiting_bytes += runs.footprint();
                    self.rings.entry(ring).or_default().push_back(Waiting { runs, next: 0, bytes: (traced, decoded) });
                }
                Message::Notice(time, notice @ Notice::Change(..)) => self.changes.push_back((time, notice)),
                Message::Notice(_, notice) => self.profile.notice(notice, self.observer),
                Message::Settled(time) => settled = time,
            }
            while self.apply_earliest(if self.waiting_bytes > MAX_WAITING { Tsc::NEVER } else { settled }) {}
        }
        self.profile.finish(self.observer);
        self.profile
    }

    /// Waits for `channel`, and meanwhile reports intervals as they fall due.
    fn receive<T>(&mut self, channel: &Receiver<T>) -> Option<T> {
        let (Cadence::Wall(interval), Some(mut deadline)) = (self.cadence, self.wall_deadline) else {
            return channel.recv().ok();
        };
        loop {
            if Instant::now() >= deadline {
                self.observer.interval(self.profile.take_report());
                // Reporting must leave time for merging, however short the interval.
                deadline = (deadline + interval).max(Instant::now() + interval / 2);
                self.wall_deadline = Some(deadline);
            }
            match channel.recv_deadline(deadline) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.ok(),
            }
        }
    }

    /// False if nothing that is waiting happened by `limit`.
    fn apply_earliest(&mut self, limit: Tsc) -> bool {
        let earliest = self.rings.iter().map(|(&ring, queue)| (queue[0].time(), ring)).min();
        let limit = earliest.map_or(limit, |(time, _)| time.min(limit));
        while let Some((_, change)) = self.changes.pop_front_if(|(time, _)| *time <= limit) {
            self.profile.notice(change, self.observer);
        }
        let Some((time, ring)) = earliest.filter(|&(time, _)| time <= limit) else { return false };
        self.pass_time(time);

        let queue = self.rings.get_mut(&ring).expect("it is the earliest of them");
        let waiting = &mut queue[0];
        if waiting.next == 0 {
            self.profile.begin(&mut waiting.runs, waiting.bytes.0, waiting.bytes.1, self.observer);
        }
        self.profile.apply(&waiting.runs, waiting.next, ring.cpu(), self.observer);
        waiting.next += 1;
        if waiting.runs.time(waiting.next).is_none() {
            self.waiting_bytes -= waiting.runs.footprint();
            queue.pop_front();
        }
        if queue.is_empty() {
            self.rings.remove(&ring);
        }
        true
    }

    fn pass_time(&mut self, time: Tsc) {
        if let Cadence::Recorded(interval) = self.cadence
            && let Some(now) = self.profile.setup.clock().and_then(|clock| clock.nanos(time))
            && self.recorded_deadline.is_none_or(|deadline| now >= deadline)
            && self.recorded_deadline.replace(now + interval.into()).is_some()
        {
            self.observer.interval(self.profile.take_report());
        }
    }
}
