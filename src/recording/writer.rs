//! Writes a stream as a recording.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};
use rustc_hash::FxHashSet;

use super::copier::Copier;
use super::destination::{Destination, create_file, make_directories};
use super::format::*;
use super::ptscope_record::{Origin, PtscopeRecord};
use crate::code::kernel;
use crate::stream::bytes::Put;
use crate::stream::wire::{self, Layout, put_record};
use crate::stream::{BuildId, Chunk, Map, Record, Ring, Setup, Sideband, SidebandKind, Switches, TraceMode, Whose};
use crate::units::{Nanos, Tsc};

/// The size of `perf_event_attr` in the file. perf refuses one that is larger than its own.
const ATTR_SIZE: u32 = 128;
/// The ids of the two events: the trace, and a dummy event for the side-band, which goes on when the trace stops.
const TRACE_ID: u64 = 1;
const SIDEBAND_ID: u64 = 2;
const IDS: [u64; 2] = [TRACE_ID, SIDEBAND_ID];
/// The size of an AUXTRACE record without its trace.
const AUXTRACE_SIZE: u64 = 48;

/// Encodes the fields up to the flags. Our events set none of the later ones.
fn encode_attr(attr: &perf_event_attr) -> Vec<u8> {
    const SAMPLE_PERIOD: u64 = 1;
    let mut out = Vec::new();
    out.u32(attr.type_).u32(ATTR_SIZE).u64(attr.config).u64(SAMPLE_PERIOD).u64(attr.sample_type).u64(attr.read_format);
    out.u64(attr._bitfield_1.get(0, 64)).resize(ATTR_SIZE as usize, 0);
    out
}

/// What a finished recording holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    pub trace_bytes: u64,
    pub objects: usize,
    pub code_bytes: u64,
}

/// Until it is finished, the file reads as a recording that was cut short.
#[derive(Debug)]
pub struct Writer {
    setup: Setup,
    file: BufWriter<File>,
    buffer: Vec<u8>,
    data_start: u64,
    position: u64,
    round_start: u64,
    /// Where each AUXTRACE record is, for perf's index.
    chunk_positions: Vec<u64>,
    trace_bytes: u64,
    /// It waits for a round that is written anyway.
    unwritten_target_time: Nanos,
    objects: Vec<(BuildId, PathBuf)>,
    copied: FxHashSet<BuildId>,
    copier: Copier,
    /// Whether the features follow the records, so that they must be cut off again before more is written.
    is_sealed: bool,
}

impl Writer {
    pub fn create(destination: &Destination, setup: &Setup) -> io::Result<Writer> {
        let directory = destination.directory()?;
        make_directories(&directory, Path::new(CODE_DIR))?;
        let mut writer = Writer {
            setup: setup.clone(),
            file: BufWriter::with_capacity(1 << 16, create_file(&directory, Path::new(DATA_FILE))?),
            buffer: Vec::new(),
            data_start: HEADER_SIZE + IDS.len() as u64 * (8 + u64::from(ATTR_SIZE) + 16),
            position: 0,
            round_start: 0,
            chunk_positions: Vec::new(),
            trace_bytes: 0,
            unwritten_target_time: Nanos(0),
            objects: Vec::new(),
            copied: FxHashSet::default(),
            copier: Copier::start(directory),
            is_sealed: false,
        };
        writer.buffer = writer.file_header(0, &[]);
        writer.put_preamble();
        writer.write_buffer()?;
        writer.file.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        match record {
            Record::Trace(chunk) => return self.write_chunk(chunk),
            Record::Sideband(Sideband { kind: SidebandKind::Task(_), .. })
            | Record::Section(_)
            | Record::Warning(_)
            | Record::Fact(_)
            | Record::Gap(_)
            | Record::Call(_) => PtscopeRecord::of(record).iter().for_each(|own| own.encode(&mut self.buffer)),
            Record::Sideband(sideband) => {
                if let SidebandKind::Map(map) = &sideband.kind
                    && let Ok(code) = &map.code
                    && self.copied.insert(code.id)
                {
                    self.objects.push((code.id, code.path.to_path_buf()));
                    self.copier.copy(record);
                }
                let of_trace = matches!(sideband.kind, SidebandKind::Aux(_) | SidebandKind::TraceStart(_));
                wire::encode(sideband, if of_trace { TRACE_ID } else { SIDEBAND_ID }, &mut self.buffer);
            }
            Record::Kernel(whose, copy) => {
                self.copier.copy(record);
                if *whose == Whose::Host {
                    self.objects.extend(copy.metadata.build_id.map(|id| (id, Map::KERNEL.into())));
                    for map in kernel::perf_maps(copy) {
                        let sideband = Sideband::existing(map.thread, SidebandKind::Map(map.into()));
                        wire::encode(&sideband, SIDEBAND_ID, &mut self.buffer);
                    }
                }
            }
            Record::RuntimeCode(_) => self.copier.copy(record),
            Record::TargetTime(span) => self.unwritten_target_time += *span,
            Record::Round if self.position == self.round_start => self.copier.check()?,
            Record::Round => {
                self.put_target_time();
                put_record(&mut self.buffer, RECORD_FINISHED_ROUND, 0, |_| {});
                self.write_buffer()?;
                self.round_start = self.position;
                self.file.flush()?;
                self.copier.check()?;
            }
        }
        self.write_buffer()
    }

    /// That of the file so far, with the parts of its end that grow.
    pub fn size(&self) -> u64 {
        let objects: usize = self.objects.iter().map(|(_, path)| 48 + path.as_os_str().len()).sum();
        self.position + (16 * self.chunk_positions.len() + objects) as u64
    }

    fn put_target_time(&mut self) {
        let ns = std::mem::take(&mut self.unwritten_target_time);
        if self.setup.mode == TraceMode::Audited && ns != Nanos(0) {
            PtscopeRecord::TargetTime { ns }.encode(&mut self.buffer);
        }
    }

    pub fn finish(mut self) -> io::Result<Written> {
        self.put_target_time();
        self.write_buffer()?;
        // The trace is safe first, however long the copying takes and however it ends.
        self.seal()?;
        let copied = self.copier.finish()?;
        if copied.runtime_code != 0 {
            PtscopeRecord::RuntimeCode { size: copied.runtime_code }.encode(&mut self.buffer);
            self.write_buffer()?;
            self.seal()?;
        }
        Ok(Written {
            trace_bytes: self.trace_bytes,
            objects: self.objects.len(),
            code_bytes: copied.files + copied.runtime_code,
        })
    }

    /// Makes the file complete as it stands, by writing the features and the header. More may still be written.
    pub fn seal(&mut self) -> io::Result<()> {
        let data_size = self.position - self.data_start;
        let features = self.features();
        let mut offset = self.position + 16 * features.len() as u64;
        for (_, body) in &features {
            self.buffer.u64(offset).u64(body.len() as u64);
            offset += body.len() as u64;
        }
        for (_, body) in &features {
            self.buffer.extend(body);
        }
        self.file.write_all(&std::mem::take(&mut self.buffer))?;
        self.file.seek(SeekFrom::Start(self.position))?;
        self.is_sealed = true;
        self.file.get_ref().write_all_at(&self.file_header(data_size, &features), 0)
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() && std::mem::take(&mut self.is_sealed) {
            self.file.get_ref().write_all_at(&self.file_header(0, &[]), 0)?;
            self.file.get_ref().set_len(self.position)?;
        }
        self.position += self.buffer.len() as u64;
        let result = self.file.write_all(&self.buffer);
        self.buffer.clear();
        result
    }

    fn write_chunk(&mut self, chunk: &Chunk) -> io::Result<()> {
        let size = chunk.bytes.len();
        let padded = size.next_multiple_of(8);
        let (index, tid, cpu) = match chunk.ring {
            Ring::Cpu(cpu) => (cpu.0, u32::MAX, cpu.0),
            Ring::Thread(tid) => (0, tid.0, u32::MAX),
        };
        self.chunk_positions.push(self.position);
        put_record(&mut self.buffer, RECORD_AUXTRACE, 0, |out| {
            out.u64(padded as u64).u64(chunk.offset.0).u64(Tsc::bits(chunk.reference));
            out.u32(index).u32(tid).u32(cpu).u32(0);
        });
        self.write_buffer()?;
        self.file.write_all(&chunk.bytes)?;
        self.position += size as u64;
        self.trace_bytes += size as u64;
        self.buffer.resize(padded - size, 0);
        self.write_buffer()
    }

    fn file_header(&self, data_size: u64, features: &[(u32, Vec<u8>)]) -> Vec<u8> {
        let entry_size = u64::from(ATTR_SIZE) + 16;
        let count = IDS.len() as u64;
        let mut out = MAGIC.to_vec();
        out.u64(HEADER_SIZE).u64(entry_size).u64(HEADER_SIZE + 8 * count).u64(entry_size * count);
        out.u64(self.data_start).u64(data_size).u64(0).u64(0);
        out.u64(features.iter().map(|&(bit, _)| 1 << bit).sum()).put(&[0; 24]);
        out
    }

    /// The events, and the records that must precede all others.
    fn put_preamble(&mut self) {
        let attrs = self.attrs();
        let out = &mut self.buffer;
        for id in IDS {
            out.u64(id);
        }
        for (index, attr) in (0..).zip(attrs) {
            out.put(&attr).u64(HEADER_SIZE + 8 * index).u64(8);
        }
        PtscopeRecord::Origin(Origin {
            source: self.setup.source,
            target: self.setup.target.clone(),
            cpus: Some(self.setup.cpus),
            guest_code: self.setup.guest_code,
            is_audited: self.setup.mode == TraceMode::Audited,
            under: self.setup.under.clone(),
            filter_names: self.setup.filter_names.clone(),
            is_gated: self.setup.mode == TraceMode::Gated,
            marks_preemptions: self.setup.marks_preemptions,
            is_of_guest: self.setup.mode == TraceMode::GuestSideband,
        })
        .encode(out);
        if let Some([shift, mult, zero]) = self.setup.conversion.map(|conversion| conversion.parts()) {
            put_record(out, RECORD_TIME_CONV, 0, |out| {
                out.u64(shift).u64(mult).u64(zero);
            });
        }
        put_record(out, RECORD_AUXTRACE_INFO, 0, |out| TraceInfo::of(&self.setup).encode(out));
    }

    fn attrs(&self) -> [Vec<u8>; 2] {
        let mut common = perf_event_attr {
            sample_type: Layout::OURS.0,
            read_format: abi::PERF_FORMAT_ID.into(),
            ..Default::default()
        };
        common.set_sample_id_all(1);
        common.set_exclude_hv(1);
        let traces_kernel = u64::from(self.setup.traces_kernel);

        let mut trace = perf_event_attr { type_: self.setup.pmu_type, config: self.setup.config.0, ..common };
        trace.set_exclude_kernel(1 - traces_kernel);

        let mut tracker =
            perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config: abi::PERF_COUNT_SW_DUMMY.into(), ..common };
        tracker.set_exclude_kernel(1);
        tracker.set_mmap(1);
        tracker.set_mmap2(1);
        tracker.set_comm(1);
        tracker.set_comm_exec(1);
        tracker.set_task(1);
        tracker.set_context_switch((self.setup.switches != Switches::None).into());
        tracker.set_ksymbol(traces_kernel);
        tracker.set_text_poke(traces_kernel);
        [trace, tracker].each_ref().map(encode_attr)
    }

    /// Each feature's bit and body, in ascending order of the bits.
    fn features(&self) -> Vec<(u32, Vec<u8>)> {
        let string = |text: &[u8]| {
            let mut out = Vec::new();
            out.u32((text.len() + 1).next_multiple_of(8) as u32).text(text);
            out
        };
        let list = |items: Vec<Vec<u8>>| [(items.len() as u32).to_le_bytes().to_vec(), items.concat()].concat();
        let system = nix::sys::utsname::uname().ok();
        let cpus = |name| nix::unistd::sysconf(name).ok().flatten().unwrap_or(1) as u32;

        let mut build_ids = Vec::new();
        for (id, path) in &self.objects {
            let mode = if path == Map::KERNEL { abi::PERF_RECORD_MISC_KERNEL } else { abi::PERF_RECORD_MISC_USER };
            put_record(&mut build_ids, 0, mode as u16 | BUILD_ID_HAS_LENGTH, |out| {
                out.u32(u32::MAX).put(&id.padded()).u32(id.as_bytes().len() as u32).text(path.as_os_str().as_bytes());
            });
        }
        let mut cpu_count = Vec::new();
        cpu_count
            .u32(cpus(nix::unistd::SysconfVar::_NPROCESSORS_CONF))
            .u32(cpus(nix::unistd::SysconfVar::_NPROCESSORS_ONLN));
        let mut events = Vec::new();
        events.u32(IDS.len() as u32).u32(ATTR_SIZE);
        let names = [
            format!("intel_pt/{}/{}", self.setup.config, if self.setup.traces_kernel { "" } else { "u" }),
            "dummy:u".to_owned(),
        ];
        for ((attr, name), id) in self.attrs().iter().zip(names).zip(IDS) {
            events.put(attr).u32(1).put(&string(name.as_bytes())).u64(id);
        }
        let pmu = |kind: u32, name: &[u8]| [kind.to_le_bytes().to_vec(), string(name)].concat();
        let mut index = Vec::new();
        index.u64(self.chunk_positions.len() as u64);
        for &position in &self.chunk_positions {
            index.u64(position).u64(AUXTRACE_SIZE);
        }

        vec![
            (FEATURE_BUILD_ID, build_ids),
            (FEATURE_HOSTNAME, string(system.as_ref().map_or(b"", |system| system.nodename().as_bytes()))),
            (FEATURE_OS_RELEASE, string(system.as_ref().map_or(b"", |system| system.release().as_bytes()))),
            (FEATURE_VERSION, string(concat!("ptscope ", env!("CARGO_PKG_VERSION")).as_bytes())),
            (FEATURE_ARCH, string(b"x86_64")),
            (FEATURE_CPU_COUNT, cpu_count),
            (FEATURE_CPU_ID, string(self.setup.cpu_id.as_bytes())),
            (FEATURE_COMMAND_LINE, list(std::env::args_os().map(|argument| string(&argument.into_vec())).collect())),
            (FEATURE_EVENTS, events),
            (
                FEATURE_PMUS,
                list(vec![pmu(abi::PERF_TYPE_SOFTWARE, b"software"), pmu(self.setup.pmu_type, b"intel_pt")]),
            ),
            (FEATURE_AUXTRACE, index),
        ]
    }
}
