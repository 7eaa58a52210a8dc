//! What ptscope knows beyond perf, in records that perf passes over.

use serde::{Deserialize, Serialize};

use super::format::RECORD_PTSCOPE;
use crate::stream::bytes::{Fields, Put};
use crate::stream::{
    Cpus, Fact, Gap, ModuleSection, ProbedCall, Record, Sideband, SidebandKind, Source, TaskEvent, Warning, wire,
};
use crate::units::{Cpu, Nanos, Thread};

/// Raised only when an older reader could not make sense of a recording.
pub const FORMAT_VERSION: u32 = 1;

const MAGIC: &[u8; 8] = b"ptscope\0";
/// perf expects a record of this type to have 80 bytes or more.
const MIN_TEXT: usize = 64;
/// With room to spare, since a record's size has sixteen bits.
const MAX_TEXT: usize = 65_000;

/// What only a file that ptscope wrote says about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub source: Source,
    pub target: String,
    /// Recordings up to commit 97c5467 lack it. Their `target` starts with `CPU ` if only some were traced.
    #[serde(default)]
    pub cpus: Option<Cpus>,
    #[serde(default)]
    pub guest_code: bool,
    /// Whether the target's time and the gaps of full rings are stored, so that a reader need not work them out.
    #[serde(default, rename = "audited")]
    pub is_audited: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub under: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filter_names: Vec<String>,
    #[serde(default, rename = "gated")]
    pub is_gated: bool,
    #[serde(default, rename = "preemptions")]
    pub marks_preemptions: bool,
    #[serde(default, rename = "guest", skip_serializing_if = "std::ops::Not::not")]
    pub is_of_guest: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "kind")]
pub enum PtscopeRecord {
    /// The first record of a recording.
    Origin(Origin),
    Task {
        time_ns: Nanos,
        cpu: Option<Cpu>,
        #[serde(flatten)]
        thread: Thread,
        #[serde(flatten)]
        event: TaskEvent,
    },
    /// A call that probes have timed.
    Call(ProbedCall),
    /// The target has been on a traced CPU for this much longer.
    TargetTime {
        ns: Nanos,
    },
    Fact(Fact),
    Gap(Gap),
    ModuleSection(ModuleSection),
    Warning {
        text: String,
    },
    /// The size of the file `late-code`. If there is such a file, this is the recording's last record.
    #[serde(rename = "late-code")]
    RuntimeCode {
        size: u64,
    },
    /// A kind that a later release added, or another program's record of the same type.
    #[serde(other)]
    Unknown,
}

/// Why a [`PtscopeRecord`] cannot be read.
#[derive(Debug)]
pub enum BadPtscopeRecord {
    NewerFormat(u32),
    Damaged,
}

impl PtscopeRecord {
    /// `None` if `record` has another form, or none.
    pub fn of(record: &Record) -> Option<PtscopeRecord> {
        Some(match record {
            &Record::Sideband(Sideband { time, cpu, thread, kind: SidebandKind::Task(ref event) }) => {
                PtscopeRecord::Task { time_ns: time, cpu, thread, event: TaskEvent::clone(event) }
            }
            Record::Section(section) => PtscopeRecord::ModuleSection(section.clone()),
            Record::Warning(warning) => PtscopeRecord::Warning { text: warning.to_string() },
            Record::Fact(fact) => PtscopeRecord::Fact(*fact),
            Record::Gap(gap) => PtscopeRecord::Gap(gap.clone()),
            Record::Call(call) => PtscopeRecord::Call(ProbedCall::clone(call)),
            _ => return None,
        })
    }

    /// `None` for one that describes the file.
    pub fn into_record(self) -> Option<Record> {
        Some(match self {
            PtscopeRecord::Task { time_ns, cpu, thread, event } => {
                let kind = SidebandKind::Task(event.made_printable().into());
                Record::Sideband(Sideband { time: time_ns, cpu, thread, kind })
            }
            PtscopeRecord::Fact(fact) => Record::Fact(fact),
            PtscopeRecord::Call(call) => Record::Call(call.into()),
            PtscopeRecord::TargetTime { ns } => Record::TargetTime(ns),
            PtscopeRecord::Gap(gap) => Record::Gap(gap.made_printable()),
            PtscopeRecord::Warning { text } => Record::Warning(Warning::verbatim(&text)),
            PtscopeRecord::ModuleSection(section) => Record::Section(section),
            PtscopeRecord::Origin(_) | PtscopeRecord::RuntimeCode { .. } | PtscopeRecord::Unknown => return None,
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut text = serde_json::to_vec(self).expect("the record is plain data");
        assert!(text.len() <= MAX_TEXT, "the texts in a record are bounded where they are made");
        text.resize(text.len().max(MIN_TEXT), b' ');
        wire::put_record(out, RECORD_PTSCOPE, 0, |out| {
            out.put(MAGIC).u32(FORMAT_VERSION).u32(0).text(&text);
        });
    }

    pub fn decode(body: &[u8]) -> Result<PtscopeRecord, BadPtscopeRecord> {
        let mut fields = Fields(body);
        if fields.take(MAGIC.len()) != Some(MAGIC) {
            return Ok(PtscopeRecord::Unknown);
        }
        match fields.u64().ok_or(BadPtscopeRecord::Damaged)? as u32 {
            version if version > FORMAT_VERSION => Err(BadPtscopeRecord::NewerFormat(version)),
            _ => serde_json::from_slice(fields.text()).map_err(|_| BadPtscopeRecord::Damaged),
        }
    }
}
