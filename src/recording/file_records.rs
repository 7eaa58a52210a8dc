//! What each record of a perf.data file means.

use perf_event_open_sys::bindings as abi;

use super::container::{Container, Damage};
use super::format::*;
use super::ptscope_record::{BadPtscopeRecord, Origin, PtscopeRecord};
use super::sample::aux_sample;
use crate::pt::config::Config;
use crate::stream::bytes::Fields;
use crate::stream::{Chunk, Cpus, FileRecord, Joint, Record, Ring, Setup, Source, TraceMode, printable, wire};
use crate::units::{Cpu, Tid, TraceOffset, Tsc};

pub struct FileRecords {
    pub container: Container,
    /// How many bytes the recorder wrote to `late-code`, once a record has said.
    pub runtime_code_size: Option<u64>,
    info: Option<TraceInfo>,
    origin: Option<Origin>,
}

impl FileRecords {
    pub fn new(container: Container) -> FileRecords {
        FileRecords { container, runtime_code_size: None, info: None, origin: None }
    }

    pub fn is_ours(&self) -> bool {
        self.origin.is_some()
    }

    /// `None` until the records have said that there is a trace, and how it was made.
    pub fn setup(&self) -> Option<Setup> {
        let header = &self.container.header;
        let info = self.info.clone()?;
        let attr = header.attrs.iter().find(|attr| attr.kind == info.pmu_type)?;
        let Origin {
            source,
            target,
            cpus,
            guest_code,
            is_audited,
            under,
            filter_names,
            is_gated,
            marks_preemptions,
            is_of_guest,
        } = self.origin.clone().unwrap_or_else(|| Origin {
            cpus: Some(if header.lacks_cpus(info.pmu_type) { Cpus::Some } else { Cpus::All }),
            under: None,
            filter_names: Vec::new(),
            is_of_guest: false,
            is_gated: false,
            marks_preemptions: header.linux_version() >= Some((4, 17)),
            source: Source::Hardware,
            target: printable(&header.command_line.join(&b' ')),
            guest_code: false,
            is_audited: false,
        });
        let TraceInfo { pmu_type, conversion, switches, per_cpu, rates, is_snapshot, filters } = info;
        let mode = match () {
            () if is_of_guest => TraceMode::GuestSideband,
            () if is_snapshot || header.attrs.iter().any(|attr| attr.sample_type.has(abi::PERF_SAMPLE_AUX)) => {
                TraceMode::Snapshots
            }
            () if is_gated => TraceMode::Gated,
            () if is_audited => TraceMode::Audited,
            () => TraceMode::Unaudited,
        };
        Some(Setup {
            source,
            pmu_type,
            config: Config(attr.config),
            conversion,
            rates,
            switches,
            per_cpu,
            cpu_id: header.cpu_id.clone(),
            is_virtual: !Setup::is_name_of_silicon(&header.cpu_name),
            target: printable(target.as_bytes()),
            cpus: cpus.unwrap_or(if target.starts_with("CPU ") { Cpus::Some } else { Cpus::All }),
            traces_kernel: attr.traces_kernel,
            has_sideband_times: header.attrs.iter().all(|attr| attr.layout.has(abi::PERF_SAMPLE_TIME)),
            mode,
            filters,
            guest_code,
            filter_names,
            under: under.map(|under| printable(under.as_bytes())),
            marks_preemptions,
            vcpus: Vec::new(),
        })
    }

    /// The next record, and how many bytes of trace follow it, which the caller must read or skip. `None` at the end.
    pub fn next(&mut self) -> Result<Option<(FileRecord, u64)>, Damage> {
        let Some(header) = self.container.next()? else { return Ok(None) };
        let Container { header: file, body, offset, .. } = &self.container;
        let malformed = || Damage::Malformed(header.kind);
        let mut name = record_name(header.kind);
        let mut payload = 0;
        let record = match header.kind {
            abi::PERF_RECORD_SAMPLE => aux_sample(file, body).map(|sample| {
                let info = self.info.as_ref();
                let cpu = sample.cpu.filter(|_| info.is_none_or(|info| info.per_cpu));
                let reference = info.and_then(|info| info.conversion).and_then(|clock| clock.tsc(sample.time));
                let ring = cpu.map_or(Ring::Thread(sample.thread.tid), Ring::Cpu);
                let bytes = sample.trace.to_vec().into();
                Record::Trace(Chunk {
                    ring,
                    offset: TraceOffset(0),
                    reference,
                    bytes,
                    joint: Joint::AfterUnsaved,
                    in_file: None,
                })
            }),
            kind if kind < FIRST_USER_RECORD => wire::decode(header, body, file.layout(body).ok_or_else(malformed)?)
                .map_err(|_| malformed())?
                .map(Record::Sideband),
            RECORD_AUXTRACE => {
                let (size, chunk) = parse_chunk(Fields(body)).ok_or_else(malformed)?;
                payload = size;
                Some(Record::Trace(chunk))
            }
            RECORD_FINISHED_ROUND => Some(Record::Round),
            RECORD_AUXTRACE_INFO => {
                self.info = self.info.take().or(TraceInfo::decode(body));
                None
            }
            RECORD_PTSCOPE => match PtscopeRecord::decode(body) {
                Ok(PtscopeRecord::Origin(origin)) => {
                    self.origin = Some(origin);
                    None
                }
                Ok(PtscopeRecord::ModuleSection(section)) => {
                    name = "MODULE_SECTION";
                    Some(Record::Section(section))
                }
                Ok(PtscopeRecord::RuntimeCode { size }) => {
                    self.runtime_code_size = Some(size);
                    None
                }
                Ok(other) => other.into_record(),
                Err(BadPtscopeRecord::NewerFormat(version)) => return Err(Damage::NewerFormat(version)),
                Err(BadPtscopeRecord::Damaged) => return Err(malformed()),
            },
            _ => None,
        };
        let size = u64::from(header.size).saturating_add(payload);
        Ok(Some((FileRecord { offset: *offset, name, size, record }, payload)))
    }
}

/// Parses an AUXTRACE record into the size of its trace, and a chunk that has no bytes yet.
fn parse_chunk(mut fields: Fields<'_>) -> Option<(u64, Chunk)> {
    let size = fields.u64()?;
    let offset = TraceOffset(fields.u64()?);
    let reference = Tsc::new(fields.u64()?);
    let _index = fields.u32()?;
    let tid = fields.u32()?;
    let cpu = fields.u32()?;
    let ring = if cpu == u32::MAX { Ring::Thread(Tid(tid)) } else { Ring::Cpu(Cpu(cpu)) };
    Some((size, Chunk { ring, offset, reference, bytes: Default::default(), joint: Joint::Continues, in_file: None }))
}
