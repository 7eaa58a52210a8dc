//! Writes the recording, and sums up what shows without decoding. It sees every record, and waits only for the disk.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::size_limit::SizeLimit;
use super::snapshot_sideband::SnapshotSideband;
use crate::capture::Control;
use crate::gaps::{GapList, IdleTime};
use crate::profile::Report;
use crate::recording::{Writer, Written};
use crate::stream::{Aux, Cause, FatalSignal, Gap, Record, Setup, Sideband, SidebandKind, TaskEvent, TraceMode};

pub struct Recorder {
    control: Control,
    /// There is no writer for the null sink.
    recording: Option<(PathBuf, Option<Writer>)>,
    size_limit: Option<SizeLimit>,
    trace_bytes: u64,
    snapshot_sideband: Option<SnapshotSideband>,
    failure: Option<anyhow::Error>,
    /// Whether full rings come as gaps.
    is_audited: bool,
    idle: IdleTime,
    gap_list: GapList,
    /// Its gaps are in the gap list until the end.
    caveats: Report,
    /// Whether anything but padding has come.
    pub has_trace: bool,
    /// The signal of the latest process that has crashed.
    pub crash: Option<FatalSignal>,
    /// False once the trace stays in the rings, so that only AUX records tell of it.
    pub gets_trace: bool,
}

impl Recorder {
    pub fn new(
        setup: &Setup,
        recording: Option<(PathBuf, Option<Writer>)>,
        max_size: Option<u64>,
        control: Control,
    ) -> Recorder {
        Recorder {
            control,
            recording,
            size_limit: max_size.map(|max_size| SizeLimit::new(setup, max_size)),
            trace_bytes: 0,
            gets_trace: true,
            snapshot_sideband: (setup.mode == TraceMode::Snapshots).then(SnapshotSideband::default),
            failure: None,
            is_audited: setup.mode == TraceMode::Audited,
            idle: IdleTime::new(setup),
            gap_list: GapList::default(),
            caveats: Report::empty(setup.source),
            has_trace: false,
            crash: None,
        }
    }

    pub fn take_round(&mut self, round: &[Record]) {
        let writer = self.recording.as_ref().and_then(|(_, writer)| writer.as_ref());
        let size = writer.map_or(self.trace_bytes, Writer::size);
        let cut = self.size_limit.as_mut().and_then(|limit| limit.cut(round, size));
        if cut.is_some() {
            self.control.stop();
        }
        cut.as_deref().unwrap_or(round).iter().for_each(|record| self.take(record));
    }

    pub fn take(&mut self, record: &Record) {
        if let Some((path, Some(writer))) = &mut self.recording
            && let Err(error) = write(writer, self.snapshot_sideband.as_mut(), record)
        {
            let error = write_failure(path, &error);
            self.fail(error);
        }
        record.sideband().into_iter().for_each(|sideband| self.idle.observe(sideband));
        match record {
            Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), cpu, time, .. })
                if aux.has(Aux::TRUNCATED) && !self.is_audited =>
            {
                self.gap_list.add(Gap::buffer_full().on(*cpu).during(Some(*time), None));
            }
            Record::Sideband(Sideband { kind: SidebandKind::Aux(aux), .. }) if !self.gets_trace => {
                self.has_trace |= aux.size != 0 && !aux.has(Aux::PARTIAL);
            }
            Record::Sideband(Sideband { kind: SidebandKind::Task(event), .. }) => {
                if let TaskEvent::Crashed(signal) = **event {
                    self.crash = Some(signal);
                }
            }
            Record::Trace(chunk) => {
                self.trace_bytes += chunk.bytes.len() as u64;
                self.has_trace = self.has_trace || chunk.bytes.iter().any(|&byte| byte != 0);
            }
            Record::TargetTime(span) => self.caveats.totals.add_target_time(self.idle.target_time(*span)),
            Record::Gap(gap) => self.gap_list.add(self.idle.note_in(gap.clone())),
            Record::Warning(warning) => self.caveats.warnings.push(warning.to_string()),
            _ => {}
        }
    }

    /// Tracing on with nowhere to put the trace would lose it in silence, so this stops it.
    pub fn fail(&mut self, error: anyhow::Error) {
        self.recording = None;
        self.failure = Some(error);
        self.control.stop();
    }

    /// A pause that nobody asked for, with the best reason known.
    pub fn unwanted_pause(&self) -> Option<Gap> {
        let is_unwanted = |gap: &Gap| gap.cause.is_pause() && gap.cause != Cause::Stopped;
        self.gap_list.gaps().into_iter().filter(is_unwanted).min_by_key(|gap| gap.cause)
    }

    /// Completes the recording, if there is one. Also returns a report with only gaps, warnings and the target's time.
    pub fn finish(mut self) -> Result<(Option<(PathBuf, Written)>, Report)> {
        self.caveats.set_gaps(self.gap_list.gaps());
        let dropped = Written { trace_bytes: self.trace_bytes, ..Written::default() };
        let finish = |(path, writer): (PathBuf, Option<Writer>)| match writer.map_or(Ok(dropped), Writer::finish) {
            Ok(written) => Ok((path, written)),
            Err(error) => Err(write_failure(&path, &error)),
        };
        let recording = self.recording.map(finish).transpose()?;
        match self.failure {
            Some(error) => Err(error),
            None => Ok((recording, self.caveats)),
        }
    }
}

fn write(writer: &mut Writer, snapshot_sideband: Option<&mut SnapshotSideband>, record: &Record) -> io::Result<()> {
    let Some(snapshot_sideband) = snapshot_sideband else { return writer.write(record) };
    let due = snapshot_sideband.pass(record);
    due.iter().try_for_each(|record| writer.write(record))?;
    // Each snapshot can be read at once.
    if matches!(due.last(), Some(Record::Round)) { writer.seal() } else { Ok(()) }
}

pub fn write_failure(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write the recording {}: {error}; what was written so far can be read. Free some space, or choose another place with -o DIR",
        path.display()
    )
}
