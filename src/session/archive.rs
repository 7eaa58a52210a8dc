//! Keeps a [`History`] on the thread that the stream passes through, and cuts from it for other threads.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use crossbeam::channel::{Receiver, Sender, bounded, unbounded};

use super::history::History;
use super::tracing::write_failure;
use super::{Recording, User};
use crate::recording::{Destination, Writer, Written};
use crate::stream::{Record, Setup};
use crate::units::Nanos;

type Order = (Range<Nanos>, usize, Sender<Vec<Record>>);

#[derive(Debug)]
pub struct Archivist {
    history: History,
    orders: Receiver<Order>,
}

/// Asks an [`Archivist`] for part of its history.
#[derive(Clone, Debug)]
pub struct Archive {
    setup: Setup,
    orders: Sender<Order>,
}

/// A part that has been asked for.
#[derive(Debug)]
pub struct HistoryCut {
    setup: Setup,
    records: Receiver<Vec<Record>>,
}

impl Archivist {
    pub fn new(setup: &Setup, capacity: usize) -> (Archivist, Archive) {
        let (orders, queue) = unbounded();
        (
            Archivist { history: History::new(setup.clone(), capacity), orders: queue },
            Archive { setup: setup.clone(), orders },
        )
    }

    pub fn take(&mut self, record: &Record) {
        self.history.push(record);
        if matches!(record, Record::Round) {
            self.serve();
        }
    }

    /// Fills orders until nobody can give any.
    pub fn serve_to_the_end(&mut self) {
        self.orders.iter().for_each(|(span, run_up, reply)| _ = reply.send(self.history.cut(span, run_up)));
    }

    /// Fills the orders that have come.
    pub fn serve(&mut self) {
        self.orders.try_iter().for_each(|(span, run_up, reply)| _ = reply.send(self.history.cut(span, run_up)));
    }
}

impl Archive {
    pub fn around(&self, span: Range<Nanos>, run_up: usize) -> HistoryCut {
        let (reply, records) = bounded(1);
        // Without an archivist, the excerpt says so.
        let _ = self.orders.send((span, run_up, reply));
        HistoryCut { setup: self.setup.clone(), records }
    }

    /// The last `bytes` of each ring, or as much as there is.
    pub fn latest(&self, bytes: usize) -> HistoryCut {
        self.around(Nanos::NEVER..Nanos::NEVER, bytes)
    }
}

impl HistoryCut {
    fn wait(&self) -> Result<Vec<Record>> {
        self.records.recv().map_err(|_| anyhow::anyhow!("tracing has ended, and the last stretch is no longer held"))
    }

    /// It, twice over, since each decoding uses one up.
    pub fn recordings(self) -> Result<[Recording; 2]> {
        let records = self.wait()?;
        Ok([records.clone(), records].map(|records| Recording::of(self.setup.clone(), records.into_iter())))
    }

    pub fn save(self, path: &Path) -> Result<(PathBuf, Written)> {
        let records = self.wait()?;
        User::act(User::invoking().as_ref(), || {
            let destination = Destination::prepare(path)?;
            let write = || {
                let mut writer = Writer::create(&destination, &self.setup)?;
                records.iter().try_for_each(|record| writer.write(record))?;
                writer.finish()
            };
            let written = write().map_err(|error| write_failure(path, &error))?;
            destination.commit().map(|()| (path.to_owned(), written))
        })
    }
}
