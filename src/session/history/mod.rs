//! Keeps the last stretch of a stream on the thread `pt-history`, and cuts recordings from it for keys and triggers.
//!
//! That thread waits for nobody, so it answers while the decoders are busy or a replay stands still.

mod base;
#[cfg(test)]
mod tests;
mod window;

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use crossbeam::channel::{Receiver, Sender, bounded};
use window::Window;

use super::recorder::write_failure;
use crate::recording::{Destination, Writer, Written};
use crate::stage::{self, queue};
use crate::stream::{Chunk, Record, Setup, Sideband, SidebandKind, TraceMode, footprint};
use crate::units::Nanos;

/// How many bytes of records may wait while a cut is being made. After that, whoever brings more waits too.
const MAX_WAITING: usize = 64 << 20;

#[derive(Debug)]
enum Request {
    Push(Vec<Record>),
    Shrink(usize),
    Cut { span: Range<Nanos>, run_up: usize, reply: Sender<Vec<Record>> },
    CutFor { chunks: Vec<(Nanos, Chunk)>, until: Nanos, reply: Sender<Vec<Record>> },
}

/// Clones share the history, which ends with the last of them.
#[derive(Clone, Debug)]
pub struct History {
    setup: Setup,
    requests: queue::Sender<Request>,
}

/// A part of the history that has been asked for.
#[derive(Debug)]
pub struct HistoryCut {
    pub setup: Setup,
    records: Receiver<Vec<Record>>,
}

impl History {
    /// It holds about `capacity` bytes of records.
    pub fn start(setup: &Setup, capacity: usize) -> History {
        let (requests, queue) = queue::new();
        let own_setup = setup.clone();
        stage::spawn("history", move || {
            let mut window = Window::new(own_setup, capacity);
            for request in queue {
                match request {
                    Request::Push(records) => {
                        for record in records {
                            window.push(record);
                        }
                    }
                    Request::Cut { span, run_up, reply } => {
                        // Whoever asked may have lost interest.
                        let _ = reply.send(window.cut(span, run_up));
                    }
                    Request::CutFor { chunks, until, reply } => drop(reply.send(window.cut_for(chunks, until))),
                    Request::Shrink(capacity) => window.capacity = capacity,
                }
            }
        });
        History { setup: setup.clone(), requests }
    }

    pub fn push(&self, records: &[Record]) {
        self.request(Request::Push(records.to_vec()));
    }

    /// For a round without trace, whose AUX records are therefore of no use.
    pub fn push_sideband(&self, mut records: Vec<Record>) {
        use Record::{Round, TargetTime};
        records.retain(|record| {
            !matches!(record, Record::Sideband(Sideband { kind: SidebandKind::Aux(_), .. }) | TargetTime(_))
        });
        if !matches!(records[..], [] | [Round]) {
            self.request(Request::Push(records));
        }
    }

    pub fn shrink(&self, capacity: usize) {
        self.request(Request::Shrink(capacity));
    }

    /// Snapshots of `chunks`, with side-band up to `until` at least. Each chunk comes with the time at which it starts.
    pub fn with_trace(&self, chunks: Vec<(Nanos, Chunk)>, until: Nanos) -> HistoryCut {
        let (reply, records) = bounded(1);
        self.request(Request::CutFor { chunks, until, reply });
        HistoryCut { setup: Setup { mode: TraceMode::Snapshots, ..self.setup.clone() }, records }
    }

    /// The trace of `span`, and about `run_up` bytes of each ring before it.
    pub fn around(&self, span: Range<Nanos>, run_up: usize) -> HistoryCut {
        let (reply, records) = bounded(1);
        self.request(Request::Cut { span, run_up, reply });
        HistoryCut { setup: self.setup.clone(), records }
    }

    /// The `bytes` of each ring that lead up to `time`, or else the latest. There may be fewer.
    pub fn before(&self, time: Option<Nanos>, bytes: usize) -> HistoryCut {
        let time = time.unwrap_or(Nanos::NEVER);
        self.around(time..time, bytes)
    }

    fn request(&self, request: Request) {
        let bytes = if let Request::Push(records) = &request { footprint(records) } else { 0 };
        if bytes != 0 {
            self.requests.wait_for_room(MAX_WAITING);
        }
        // If the thread has panicked, every cut says so.
        self.requests.send(request, bytes);
    }
}

impl HistoryCut {
    pub fn wait(&self) -> Result<Vec<Record>> {
        self.records.recv().context("the last stretch has been lost, which is a bug in ptscope")
    }

    pub fn save(self, path: &Path) -> Result<(PathBuf, Written)> {
        HistoryCut::save_records(&self.setup, &self.wait()?, Destination::prepare(path)?)
    }

    pub fn save_records(setup: &Setup, records: &[Record], destination: Destination) -> Result<(PathBuf, Written)> {
        let path = destination.path().to_owned();
        let write = || {
            let mut writer = Writer::create(&destination, setup)?;
            records.iter().try_for_each(|record| writer.write(record))?;
            writer.finish()
        };
        let written = write().map_err(|error| write_failure(&path, &error))?;
        destination.commit()?;
        Ok((path, written))
    }
}
