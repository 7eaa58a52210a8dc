//! Records and packets as the input has them, and counts of the packets.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::format::seconds;
use super::table::gap_line;
use crate::pt::errata::Errata;
use crate::pt::packet::{BadPacket, Packet, Parser};
use crate::pt::sync::find_psb;
use crate::stream::{
    Chunk, FileRecord, Identity, ModuleSection, Record, Ring, Setup, Sideband, SidebandKind, TraceMode, printable,
    printable_path,
};
use crate::units::Nanos;

/// How far the packets of one ring have been listed.
struct RingState {
    parser: Parser,
    is_synced: bool,
    last_ip: u64,
    in_guest: bool,
    in_psb_plus: bool,
    /// The start of a packet whose end is in the next chunk.
    rest: Vec<u8>,
}

impl RingState {
    fn new(errata: Errata) -> RingState {
        RingState {
            parser: Parser::new(errata),
            is_synced: false,
            last_ip: 0,
            in_guest: false,
            in_psb_plus: false,
            rest: Vec::new(),
        }
    }
}

pub struct Dump<W> {
    out: W,
    errata: Errata,
    is_snapshot: bool,
    rings: FxHashMap<Ring, RingState>,
    /// The packets by name, if they are to be counted instead of listed.
    counts: Option<BTreeMap<&'static str, u64>>,
}

impl<W: Write> Dump<W> {
    pub fn new(out: W, setup: &Setup, only_counts: bool) -> Dump<W> {
        let errata = Errata::of_cpu_id(&setup.cpu_id);
        let counts = only_counts.then(BTreeMap::new);
        Dump { out, errata, is_snapshot: setup.mode == TraceMode::Snapshots, rings: FxHashMap::default(), counts }
    }

    pub fn file_record(&mut self, file_record: &FileRecord) -> io::Result<()> {
        let FileRecord { offset, name, size, record } = file_record;
        if self.counts.is_none() {
            let details = record.as_ref().map_or(String::new(), describe);
            writeln!(self.out, "{:#010x} {name} size {size}{details}", offset.0)?;
        }
        record.as_ref().map_or(Ok(()), |record| self.record(record))
    }

    pub fn record(&mut self, record: &Record) -> io::Result<()> {
        if let Record::Trace(chunk) = record { self.chunk(chunk) } else { Ok(()) }
    }

    fn chunk(&mut self, chunk: &Chunk) -> io::Result<()> {
        // A snapshot does not continue the one before.
        let continued = self.rings.remove(&chunk.ring).filter(|_| !self.is_snapshot);
        let mut ring = continued.unwrap_or_else(|| RingState::new(self.errata));
        let start = chunk.offset.0.wrapping_sub(ring.rest.len() as u64);
        let bytes = [&ring.rest[..], &chunk.bytes].concat();
        let mut offset = 0;
        while offset < bytes.len() {
            if !ring.is_synced {
                offset += find_psb(&bytes[offset..]).unwrap_or(bytes.len() - offset);
                ring.is_synced = offset < bytes.len();
            }
            let (packet, length) = match ring.parser.parse(&bytes[offset..]) {
                // PAD packets in a row share a line.
                Ok((Packet::Pad, _)) => {
                    (Some(Packet::Pad), bytes[offset..].iter().take_while(|&&byte| byte == 0).count())
                }
                Ok((packet, length)) => (Some(packet), length),
                Err(BadPacket::Incomplete) => break,
                Err(BadPacket::Invalid) => (None, 1),
            };
            ring.is_synced = packet.is_some();
            let name = packet.map_or("invalid", Packet::name);
            if let Some(counts) = &mut self.counts {
                *counts.entry(name).or_default() += if packet == Some(Packet::Pad) { length as u64 } else { 1 };
            } else {
                let payload = match packet {
                    Some(packet) => payload(packet, length, &mut ring),
                    None => "up to the next psb is passed over".into(),
                };
                let line = format!("  {:08x}  {name:<9}  {payload}", start.wrapping_add(offset as u64));
                writeln!(self.out, "{}", line.trim_end())?;
            }
            offset += length;
        }
        ring.rest = bytes[offset..].to_vec();
        self.rings.insert(chunk.ring, ring);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        for (name, count) in self.counts.unwrap_or_default() {
            writeln!(self.out, "{name} {count}")?;
        }
        self.out.flush()
    }
}

/// What to show after a packet's name. Brings `ring` up to date, since later packets are shown in its light.
fn payload(packet: Packet, length: usize, ring: &mut RingState) -> String {
    let RingState { last_ip, in_guest, in_psb_plus, .. } = ring;
    let with_ip = |has_ip: bool| if has_ip { " ip" } else { "" };
    match packet {
        Packet::Psb | Packet::Ovf => {
            *last_ip = 0;
            *in_psb_plus = packet == Packet::Psb;
            String::new()
        }
        Packet::PsbEnd => {
            *in_psb_plus = false;
            String::new()
        }
        Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
            *last_ip = ip.expand(*last_ip);
            if ip.is_suppressed() { "no address".into() } else { format!("{last_ip:#x}") }
        }
        Packet::Pad if length > 1 => format!("{length} times"),
        Packet::Tnt { bits, count, .. } => {
            (0..count).rev().map(|bit| if bits >> bit & 1 != 0 { 'T' } else { 'N' }).collect()
        }
        Packet::ModeExec(mode) => format!("{}-bit", mode.bits()),
        Packet::ModeTsx { abort: true, .. } => "abort".into(),
        Packet::ModeTsx { in_transaction, .. } => {
            if in_transaction { "in a transaction" } else { "in no transaction" }.into()
        }
        Packet::Tsc(value) | Packet::Vmcs(value) | Packet::Mnt(value) | Packet::Pwrx(value) => format!("{value:#x}"),
        Packet::Tma { ctc, fast_counter } => format!("ctc {ctc:#x} fc {fast_counter:#x}"),
        Packet::BadTma => "garbled by erratum SKZ84".into(),
        Packet::Mtc(ctc) => format!("{ctc:#x}"),
        Packet::Cyc(cycles) => cycles.to_string(),
        Packet::Cbr(ratio) => ratio.to_string(),
        Packet::Pip { cr3, non_root } => {
            // In a PSB+, a PIP only repeats the state.
            let is_transition = *in_guest != non_root && !*in_psb_plus;
            *in_guest = non_root;
            match (is_transition, non_root) {
                (true, true) => format!("cr3 {cr3:#x} non-root: VM entry"),
                (true, false) => format!("cr3 {cr3:#x}: VM exit"),
                (false, true) => format!("cr3 {cr3:#x} non-root"),
                (false, false) => format!("cr3 {cr3:#x}"),
            }
        }
        Packet::Ptw { payload, has_ip } => format!("{payload:#x}{}", with_ip(has_ip)),
        Packet::ExStop { has_ip } | Packet::Bep { has_ip } => with_ip(has_ip).trim_start().into(),
        Packet::Mwait { hints, extensions } => format!("hints {hints:#x} extensions {extensions:#x}"),
        Packet::Pwre(state) => format!("c-state {} substate {}", state >> 12, state >> 8 & 15),
        Packet::Bbp { kind, item_size } => format!("type {kind}, items of {item_size} bytes"),
        Packet::Bip { id, value } => format!("id {id} {value:#x}"),
        Packet::Cfe { kind, vector, has_ip } => format!("type {kind} vector {vector}{}", with_ip(has_ip)),
        Packet::Evd { kind, payload } => format!("type {kind} {payload:#x}"),
        Packet::Trig { triggers, has_ip } => format!("{triggers:#x}{}", with_ip(has_ip)),
        Packet::Pad | Packet::TraceStop => String::new(),
    }
}

fn describe(record: &Record) -> String {
    match record {
        Record::Trace(Chunk { ring: Ring::Cpu(cpu), offset, bytes, .. }) => {
            format!(": cpu {cpu}, {} bytes from {offset}", bytes.len())
        }
        Record::Trace(Chunk { ring: Ring::Thread(tid), offset, bytes, .. }) => {
            format!(": tid {tid}, {} bytes from {offset}", bytes.len())
        }
        Record::Sideband(Sideband { time, cpu, thread, kind }) => {
            let when = if *time == Nanos(0) { String::new() } else { format!(" time {}", seconds(*time)) };
            let cpu = cpu.map_or(String::new(), |cpu| format!(" cpu {cpu}"));
            format!("{when}{cpu} tid {}: {}", thread.tid.0 as i32, describe_kind(kind))
        }
        Record::Section(ModuleSection { module, section, address, size, file_offset, build_id }) => {
            let offset = file_offset.map_or("unknown".into(), |offset| offset.to_string());
            let id = build_id.map_or("unknown".into(), |id| id.to_string());
            let text = format!(
                ": module {module} section {section} address {address} size {size:#x} file offset {offset} build-id {id}"
            );
            printable(text.as_bytes())
        }
        Record::Fact(fact) => format!(": {}", serde_json::to_string(fact).unwrap_or_default()),
        Record::Gap(gap) => format!(": gap {}", gap_line(gap)),
        Record::TargetTime(span) => format!(": the target ran for {span} ns"),
        Record::Call(call) => {
            format!(": probes saw a call in tid {} from {} to {} ns", call.tid, call.start_ns, call.end_ns)
        }
        Record::Warning(text) => format!(": warning: {text}"),
        _ => String::new(),
    }
}

fn describe_kind(kind: &SidebandKind) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    match kind {
        SidebandKind::Map(map) => {
            let id = if let Identity::Build(id) = map.identity { format!(" build-id {id}") } else { String::new() };
            format!(
                "pid {} {}-{} offset {}{id} {}",
                map.thread.pid.0 as i32,
                map.start,
                map.start.plus(map.length),
                map.offset,
                printable_path(&map.path)
            )
        }
        SidebandKind::Comm { thread, name, exec } => {
            format!("{}/{} {}{}", thread.pid, thread.tid, printable(name), if *exec { " (exec)" } else { "" })
        }
        SidebandKind::Fork { child, parent, .. } => {
            format!("{}/{} from {}/{}", child.pid, child.tid, parent.pid, parent.tid)
        }
        SidebandKind::Exit(thread) | SidebandKind::TraceStart(thread) => format!("{}/{}", thread.pid, thread.tid),
        SidebandKind::Switch { out, other: None, .. } => if *out { "out" } else { "in" }.into(),
        SidebandKind::Switch { out, other: Some(other), .. } => {
            format!("{} {}", if *out { "out to" } else { "in from" }, other.tid.0 as i32)
        }
        SidebandKind::Aux(aux) => format!("offset {} size {:#x} flags {:#x}", aux.offset, aux.size, aux.flags),
        SidebandKind::Lost { records } => format!("{records} records"),
        SidebandKind::Poke { address, old, new } => format!("{address} from [{}] to [{}]", hex(old), hex(new)),
        SidebandKind::KernelSymbol { address, length, is_gone, name, .. } => {
            format!("{} {address} size {length:#x}{}", printable(name), if *is_gone { " (freed)" } else { "" })
        }
        SidebandKind::Task(event) => serde_json::to_string(event).unwrap_or_default(),
        SidebandKind::Tracepoint(raw) => hex(raw),
        SidebandKind::Module { name, .. } => printable(name),
        SidebandKind::Probe(sample) => sample.ip.to_string(),
    }
}
