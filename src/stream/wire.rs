//! Side-band records as the kernel writes them into a ring, and perf into a file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings as abi;

use super::bytes::{Fields, Put};
use super::{Aux, BuildId, Identity, Map, ProbeSample, Sideband, SidebandKind, Unavailable};
use crate::units::{Address, Cpu, FileOffset, Nanos, Pid, Thread, Tid, TraceOffset};

const MISC_USER: u16 = abi::PERF_RECORD_MISC_USER as u16;
const MISC_KERNEL: u16 = abi::PERF_RECORD_MISC_KERNEL as u16;
const MISC_CPUMODE: u16 = abi::PERF_RECORD_MISC_CPUMODE_MASK as u16;
const MISC_BUILD_ID: u16 = abi::PERF_RECORD_MISC_MMAP_BUILD_ID as u16;
/// One bit, whose meaning depends on the type: a data mapping, an exec, an existing thread, a switch out.
const MISC_VARIANT: u16 = abi::PERF_RECORD_MISC_COMM_EXEC as u16;

const MISC_PREEMPTED: u16 = abi::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT as u16;
const KSYMBOL_BPF: u16 = 1;
const KSYMBOL_OUT_OF_LINE: u16 = 2;
const KSYMBOL_UNREGISTER: u16 = 1;

/// The start of every record.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: u32,
    pub misc: u16,
    /// With the header itself.
    pub size: u16,
}

impl Header {
    pub const SIZE: usize = 8;

    pub fn read(fields: &mut Fields<'_>) -> Option<Header> {
        Some(Header { kind: fields.u32()?, misc: fields.u16()?, size: fields.u16()? })
    }

    /// `None` if the record claims to be shorter than its header.
    pub fn body_size(self) -> Option<usize> {
        usize::from(self.size).checked_sub(Header::SIZE)
    }
}

/// Appends a record whose body `fill` writes. The body must fit a record, as any path does.
pub fn put_record(out: &mut Vec<u8>, kind: u32, misc: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    fill(out.u32(kind).u16(misc).u16(0));
    let size = (out.len() - start) as u16;
    out[start + 6..start + Header::SIZE].copy_from_slice(&size.to_le_bytes());
}

/// Which fields end an event's side-band records: its `sample_type`, or zero without `sample_id_all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout(pub u64);

impl Layout {
    /// That of every event that ptscope opens or writes.
    pub const OURS: Layout = Layout(
        (abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME | abi::PERF_SAMPLE_CPU) as u64
            | abi::PERF_SAMPLE_IDENTIFIER as u64,
    );

    const TRAILER: [u64; 6] = [
        abi::PERF_SAMPLE_TID as u64,
        abi::PERF_SAMPLE_TIME as u64,
        abi::PERF_SAMPLE_ID as u64,
        abi::PERF_SAMPLE_STREAM_ID as u64,
        abi::PERF_SAMPLE_CPU as u64,
        abi::PERF_SAMPLE_IDENTIFIER as u64,
    ];

    pub fn has(self, field: abi::perf_event_sample_format) -> bool {
        self.0 & u64::from(field) != 0
    }

    /// The id of the event that wrote the side-band record with `body`. perf makes all events of a file agree on
    /// its position, so any of their layouts will do.
    pub fn id(self, body: &[u8]) -> Option<u64> {
        let words_from_end = if self.has(abi::PERF_SAMPLE_IDENTIFIER) {
            1
        } else if self.has(abi::PERF_SAMPLE_ID) {
            1 + usize::from(self.has(abi::PERF_SAMPLE_STREAM_ID)) + usize::from(self.has(abi::PERF_SAMPLE_CPU))
        } else {
            return None;
        };
        Fields(&body[body.len().checked_sub(8 * words_from_end)?..]).u64()
    }

    /// Splits a record's body into its own fields and those of `TRAILER`.
    fn split(self, body: &[u8]) -> Option<(Fields<'_>, [Option<u64>; 6])> {
        let count = Layout::TRAILER.iter().filter(|&&field| self.0 & field != 0).count();
        let (body, trailer) = body.split_at(body.len().checked_sub(8 * count)?);
        let mut trailer = Fields(trailer);
        Some((Fields(body), Layout::TRAILER.map(|field| if self.0 & field != 0 { trailer.u64() } else { None })))
    }
}

/// A record is shorter than its type needs.
#[derive(Debug)]
pub struct Malformed;

/// The side-band among the records that an event of ours has written to its ring.
pub fn decode_ring(bytes: &[u8]) -> impl Iterator<Item = Sideband> {
    let mut fields = Fields(bytes);
    let records = std::iter::from_fn(move || {
        let header = Header::read(&mut fields)?;
        let body = fields.take(header.body_size()?)?;
        Some(if header.kind == abi::PERF_RECORD_SAMPLE {
            Ok(decode_sample(Fields(body)))
        } else {
            decode(header, body, Layout::OURS)
        })
    });
    records.flatten().flatten()
}

fn decode_sample(mut fields: Fields<'_>) -> Option<Sideband> {
    let (event, ip) = (fields.u64()?, Address(fields.u64()?));
    let thread = fields.thread()?;
    let time = Nanos(fields.u64()?);
    let cpu = Cpu(fields.u64()? as u32);
    let kind = match ProbeSample::read(event, 0, ip, Fields(fields.0)) {
        Some(sample) => SidebandKind::Probe(sample.into()),
        None => {
            let size = fields.u32()?;
            let raw = fields.take(size as usize)?;
            // A uprobe's or a kprobe's raw data has the common fields, the address, and then our argument.
            let probe = raw.get(16..).and_then(|rest| ProbeSample::read(event, Fields(rest).u32()?, ip, fields));
            probe.map_or_else(|| SidebandKind::Tracepoint(raw.into()), |sample| SidebandKind::Probe(sample.into()))
        }
    };
    Some(Sideband { time, cpu: Some(cpu), thread, kind })
}

/// `None` for the kinds of record that decoding has no use for.
pub fn decode(header: Header, body: &[u8], layout: Layout) -> Result<Option<Sideband>, Malformed> {
    if header.kind == abi::PERF_RECORD_SAMPLE {
        return Ok(None);
    }
    let (fields, [thread, time, _, _, cpu, _]) = layout.split(body).ok_or(Malformed)?;
    let Some(kind) = decode_kind(header, fields).ok_or(Malformed)? else { return Ok(None) };
    let time = Nanos(time.unwrap_or(0));
    Ok(Some(Sideband {
        time,
        // perf zeroes the trailer of what it synthesizes.
        cpu: cpu.filter(|&cpu| cpu as u32 != u32::MAX && (time.0, cpu) != (0, 0)).map(|cpu| Cpu(cpu as u32)),
        thread: thread.map_or(Thread::UNKNOWN, |ids| Thread { pid: Pid(ids as u32), tid: Tid((ids >> 32) as u32) }),
        kind,
    }))
}

/// `None` if the record is too short, and `Some(None)` if it is of no use.
fn decode_kind(header: Header, mut fields: Fields<'_>) -> Option<Option<SidebandKind>> {
    let variant = header.misc & MISC_VARIANT != 0;
    let is_preempted = header.misc & MISC_PREEMPTED != 0;
    Some(Some(match header.kind {
        abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2
            if !variant && [MISC_USER, MISC_KERNEL].contains(&(header.misc & MISC_CPUMODE)) =>
        {
            SidebandKind::Map(decode_map(header, fields)?.into())
        }
        abi::PERF_RECORD_COMM => {
            SidebandKind::Comm { thread: fields.thread()?, name: fields.text().to_vec(), exec: variant }
        }
        abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => {
            let pid = Pid(fields.u32()?);
            let parent_pid = Pid(fields.u32()?);
            let tid = Tid(fields.u32()?);
            let parent_tid = Tid(fields.u32()?);
            let child = Thread { pid, tid };
            let parent = Thread { pid: parent_pid, tid: parent_tid };
            match header.kind {
                abi::PERF_RECORD_FORK => SidebandKind::Fork { child, parent, existing: variant },
                _ => SidebandKind::Exit(child),
            }
        }
        abi::PERF_RECORD_SWITCH => SidebandKind::Switch { out: variant, other: None, is_preempted },
        abi::PERF_RECORD_SWITCH_CPU_WIDE => {
            SidebandKind::Switch { out: variant, other: Some(fields.thread()?), is_preempted }
        }
        abi::PERF_RECORD_ITRACE_START => SidebandKind::TraceStart(fields.thread()?),
        abi::PERF_RECORD_AUX => {
            SidebandKind::Aux(Aux { offset: TraceOffset(fields.u64()?), size: fields.u64()?, flags: fields.u64()? })
        }
        abi::PERF_RECORD_LOST => {
            let _id = fields.u64()?;
            SidebandKind::Lost { records: fields.u64()? }
        }
        abi::PERF_RECORD_TEXT_POKE => {
            let address = Address(fields.u64()?);
            let old_length = fields.u16()?;
            let new_length = fields.u16()?;
            SidebandKind::Poke {
                address,
                old: fields.take(old_length.into())?.to_vec(),
                new: fields.take(new_length.into())?.to_vec(),
            }
        }
        abi::PERF_RECORD_KSYMBOL => SidebandKind::KernelSymbol {
            address: Address(fields.u64()?),
            length: fields.u32()?,
            is_bpf: fields.u16()? == KSYMBOL_BPF,
            is_gone: fields.u16()? & KSYMBOL_UNREGISTER != 0,
            name: fields.text().to_vec(),
        },
        _ => return Some(None),
    }))
}

fn decode_map(header: Header, mut fields: Fields<'_>) -> Option<Map> {
    let thread = fields.thread()?;
    let start = Address(fields.u64()?);
    let length = fields.u64()?;
    let offset = FileOffset(fields.u64()?);
    let mut identity = Identity::UNKNOWN;
    let mut protection = libc::PROT_EXEC as u32;
    let mut flags = 0;
    if header.kind == abi::PERF_RECORD_MMAP2 {
        identity = if header.misc & MISC_BUILD_ID != 0 {
            let length = fields.u32()? as u8;
            let id = fields.take(BuildId::MAX_LENGTH)?;
            BuildId::new(id.get(..length.into())?).map_or(Identity::UNKNOWN, Identity::Build)
        } else {
            Identity::Inode {
                major: fields.u32()?,
                minor: fields.u32()?,
                inode: fields.u64()?,
                generation: fields.u64()?,
            }
        };
        protection = fields.u32()?;
        flags = fields.u32()?;
    }
    let path = OsStr::from_bytes(fields.text()).into();
    Some(Map {
        thread,
        start,
        length,
        offset,
        identity,
        protection,
        flags,
        path,
        code: Err(Unavailable::NotFound),
        is_runtime_code: false,
    })
}

/// Appends `sideband` in [`Layout::OURS`], as a record of the event called `id`.
pub fn encode(sideband: &Sideband, id: u64, out: &mut Vec<u8>) {
    let variant = |set: bool| if set { MISC_VARIANT } else { 0 };
    let (kind, misc) = match sideband.kind {
        SidebandKind::Map(ref map) if map.thread == Thread::UNKNOWN => (abi::PERF_RECORD_MMAP, MISC_KERNEL),
        SidebandKind::Map(ref map) if matches!(map.identity, Identity::Build(_)) => {
            (abi::PERF_RECORD_MMAP2, MISC_USER | MISC_BUILD_ID)
        }
        SidebandKind::Map(_) => (abi::PERF_RECORD_MMAP2, MISC_USER),
        SidebandKind::Comm { exec, .. } => (abi::PERF_RECORD_COMM, variant(exec)),
        SidebandKind::Fork { existing, .. } => (abi::PERF_RECORD_FORK, variant(existing)),
        SidebandKind::Exit(_) => (abi::PERF_RECORD_EXIT, 0),
        SidebandKind::Switch { out, other, is_preempted } => {
            let kind = if other.is_some() { abi::PERF_RECORD_SWITCH_CPU_WIDE } else { abi::PERF_RECORD_SWITCH };
            (kind, variant(out) | if is_preempted { MISC_PREEMPTED } else { 0 })
        }
        SidebandKind::TraceStart(_) => (abi::PERF_RECORD_ITRACE_START, 0),
        SidebandKind::Aux(_) => (abi::PERF_RECORD_AUX, 0),
        SidebandKind::Lost { .. } => (abi::PERF_RECORD_LOST, 0),
        SidebandKind::Poke { .. } => (abi::PERF_RECORD_TEXT_POKE, MISC_KERNEL),
        SidebandKind::KernelSymbol { .. } => (abi::PERF_RECORD_KSYMBOL, 0),
        SidebandKind::Task(_) | SidebandKind::Tracepoint(_) | SidebandKind::Module { .. } | SidebandKind::Probe(_) => {
            return;
        }
    };
    put_record(out, kind, misc, |out| {
        encode_kind(sideband, id, out).thread(sideband.thread).u64(sideband.time.0);
        out.u32(sideband.cpu.map_or(0, |cpu| cpu.0)).u32(0).u64(id);
    });
}

fn encode_kind<'a>(sideband: &Sideband, id: u64, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
    let task = |out: &'a mut Vec<u8>, child: Thread, parent: Thread| {
        out.u32(child.pid.0).u32(parent.pid.0).u32(child.tid.0).u32(parent.tid.0).u64(sideband.time.0)
    };
    match sideband.kind {
        SidebandKind::Fork { child, parent, .. } => task(out, child, parent),
        SidebandKind::Exit(thread) => task(out, thread, thread),
        SidebandKind::Map(ref map) => encode_map(map, out),
        SidebandKind::Comm { thread, ref name, .. } => out.thread(thread).text(name),
        SidebandKind::Switch { other: Some(thread), .. } | SidebandKind::TraceStart(thread) => out.thread(thread),
        SidebandKind::Aux(aux) => out.u64(aux.offset.0).u64(aux.size).u64(aux.flags),
        SidebandKind::Lost { records } => out.u64(id).u64(records),
        SidebandKind::Poke { address, ref old, ref new } => {
            let padding = (old.len() + new.len() + 4).wrapping_neg() % 8;
            out.u64(address.0).u16(old.len() as u16).u16(new.len() as u16).put(old).put(new).put(&[0; 8][..padding])
        }
        SidebandKind::KernelSymbol { address, length, is_bpf, is_gone, ref name } => {
            let kind = if is_bpf { KSYMBOL_BPF } else { KSYMBOL_OUT_OF_LINE };
            out.u64(address.0).u32(length).u16(kind).u16(is_gone.into()).text(name)
        }
        SidebandKind::Switch { other: None, .. }
        | SidebandKind::Task(_)
        | SidebandKind::Tracepoint(_)
        | SidebandKind::Module { .. }
        | SidebandKind::Probe(_) => out,
    }
}

fn encode_map<'a>(map: &Map, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
    out.thread(map.thread).u64(map.start.0).u64(map.length).u64(map.offset.0);
    // The kernel's own maps belong to no thread, and perf expects them as MMAP records, which end here.
    if map.thread != Thread::UNKNOWN {
        match map.identity {
            Identity::Build(id) => out.u32(id.as_bytes().len() as u32).put(&id.padded()),
            Identity::Inode { major, minor, inode, generation } => out.u32(major).u32(minor).u64(inode).u64(generation),
        };
        out.u32(map.protection).u32(map.flags);
    }
    let path = map.path.as_os_str().as_bytes();
    out.text(&path[..path.len().min(libc::PATH_MAX as usize - 1)])
}
