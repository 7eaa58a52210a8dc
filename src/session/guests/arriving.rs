//! A guest's side-band that arrives through a pipe while the host traces.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use crossbeam::channel::{RecvTimeoutError, bounded};

use crate::capture::Control;
use crate::pipeline::SidebandOrder;
use crate::recording::{StreamReader, Writer};
use crate::stage::{self, queue};
use crate::stream::{Fact, Record, Setup, Warning, footprint};
use crate::units::Nanos;

/// How many bytes of records may wait for the host's trace to come up to them. After that the guest waits.
const MAX_WAITING: usize = 64 << 20;
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(100);

/// What a guest has next.
pub enum Next {
    Round(Vec<Record>),
    /// It has not come in time.
    Late,
    End,
}

pub struct Arriving {
    pub path: PathBuf,
    pub setup: Setup,
    /// It has the kernel, the mappings and the guest's facts. Empty once it has been taken.
    pub first_round: Vec<Record>,
    /// Why the stream has ended, or why it is no longer kept, until the caller takes that.
    pub problems: Vec<Warning>,
    rounds: queue::Receiver<Result<Vec<Record>>>,
    kept: Option<Kept>,
}

/// The copy that goes into the host's recording.
struct Kept {
    writer: Writer,
    order: SidebandOrder,
    complete_until: Nanos,
}

impl Arriving {
    /// Reads `input` on the thread `pt-guest`, and waits for its first round. `directory` gets the guest's code.
    pub fn open(path: &Path, input: File, directory: &Path, control: &Control) -> Result<Arriving> {
        let (sender, rounds) = queue::new();
        let (started, start) = bounded(1);
        let directory = directory.to_owned();
        stage::spawn("guest", move || {
            let begin = || {
                let mut reader = StreamReader::new(input, &directory)?;
                let first = reader.round()?.context("it has ended before its first round of records")?;
                anyhow::Ok((reader, first))
            };
            let mut reader = match begin() {
                Ok((reader, first)) => (started.send(Ok((reader.setup.clone(), first))), reader).1,
                Err(error) => return drop(started.send(Err(error))),
            };
            while let Some(round) = reader.round().transpose() {
                let (is_last, bytes) = (round.is_err(), round.as_deref().map_or(0, footprint));
                if !sender.send(round, bytes) || is_last {
                    break;
                }
                sender.wait_for_room(MAX_WAITING);
            }
        });
        let (setup, first_round) = loop {
            match start.recv_timeout(SIGNAL_CHECK_PERIOD) {
                Ok(first) => break first.map_err(|error| anyhow!("{error:#}; {}", Arriving::REMEDY))?,
                Err(RecvTimeoutError::Timeout) if !control.is_stopping() => {}
                Err(_) => bail!("it had not begun when ptscope was stopped"),
            }
        };
        Ok(Arriving { path: path.to_owned(), setup, first_round, problems: Vec::new(), rounds, kept: None })
    }

    pub const REMEDY: &str = "run `sudo ptscope guest -o -` in the guest, and pass on its standard output unchanged";

    /// Whatever is taken from now on is written too.
    pub fn keep_in(&mut self, writer: Writer) {
        self.kept = Some(Kept { writer, order: SidebandOrder::new(&self.setup), complete_until: Nanos(0) });
    }

    pub fn next(&mut self, patience: Duration) -> Next {
        let first = Some(std::mem::take(&mut self.first_round)).filter(|first| !first.is_empty());
        let round = match first.map_or_else(|| self.rounds.next_within(patience), |first| Ok(Ok(first))) {
            Ok(Ok(round)) => round,
            Ok(Err(error)) => {
                self.note(&format!("{error:#}, so what the guest ran after that is a gap"));
                return Next::End;
            }
            Err(RecvTimeoutError::Timeout) => return Next::Late,
            Err(RecvTimeoutError::Disconnected) => return Next::End,
        };
        if let Some(Err(error)) = self.kept.as_mut().map(|kept| kept.write(&round)) {
            self.kept = None;
            self.note(&format!("it cannot be added to the recording any more ({error})"));
        }
        Next::Round(round)
    }

    /// Nothing more will be taken. The recording still gets the rounds that have come.
    pub fn finish(&mut self) {
        while self.kept.is_some() && matches!(self.next(Duration::ZERO), Next::Round(_)) {}
        let Some(Kept { mut writer, complete_until, .. }) = self.kept.take() else { return };
        let end = Record::Fact(Fact::End { time_ns: complete_until });
        if let Err(error) = writer.write(&end).and_then(|()| writer.finish()) {
            self.note(&format!("its copy in the recording cannot be completed ({error})"));
        }
    }

    fn note(&mut self, problem: &str) {
        self.problems.push(Warning::of_guest_sideband(&self.path, problem));
    }
}

/// The decoders may stop before the host's stream has ended.
impl Drop for Arriving {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Kept {
    fn write(&mut self, round: &[Record]) -> std::io::Result<()> {
        for record in round {
            match record {
                Record::Sideband(sideband) => drop(self.order.stamp(sideband.time)),
                Record::Round => self.complete_until = self.order.end_round(),
                Record::Fact(Fact::End { time_ns }) => self.complete_until = *time_ns,
                _ => {}
            }
            self.writer.write(record)?;
        }
        Ok(())
    }
}
