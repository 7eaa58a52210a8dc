//! Packets, one at a time.

use super::errata::Errata;
use crate::x86::Mode;

pub const OVF: [u8; 2] = [0x02, 0xf3];
/// The sixteen bytes at which a decoder can start.
pub const PSB: [u8; 16] = [2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82];

/// The payload of an IP packet: the part of an address that differs from the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The IPBytes field.
    pub form: u8,
    pub payload: u64,
}

impl Ip {
    /// Payload bytes by IPBytes field. Forms 5 and 7 are reserved.
    pub const LENGTHS: [u8; 8] = [0, 2, 4, 6, 6, 0, 8, 0];

    /// The bits of the last IP that each form replaces.
    pub const REPLACED: [u64; 8] = [0, 0xffff, 0xffff_ffff, !0, !0 >> 16, 0, !0, 0];
    /// How many of the top bits each form fills with the payload's sign.
    pub const SIGN_BITS: [u64; 8] = [0, 0, 0, 16, 0, 0, 0, 0];

    pub fn is_suppressed(self) -> bool {
        self.form == 0
    }

    /// Whether the address is whole without the last one.
    pub fn stands_alone(self) -> bool {
        self.form == 3 || self.form == 6
    }

    /// The new last IP. Payload bits beyond the form's length are ignored.
    #[inline]
    pub fn expand(self, last: u64) -> u64 {
        let form = usize::from(self.form & 7);
        let extended = ((self.payload << Ip::SIGN_BITS[form]) as i64 >> Ip::SIGN_BITS[form]) as u64;
        last & !Ip::REPLACED[form] | extended & Ip::REPLACED[form]
    }
}

/// One packet. The names are those of Intel's manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Pad,
    /// `count` TNT bits, the oldest in the highest bit; 1 is taken.
    Tnt {
        bits: u64,
        count: u8,
        long: bool,
    },
    Tip(Ip),
    TipPge(Ip),
    TipPgd(Ip),
    Fup(Ip),
    ModeExec(Mode),
    ModeTsx {
        in_transaction: bool,
        abort: bool,
    },
    Tsc(u64),
    Tma {
        ctc: u16,
        fast_counter: u16,
    },
    Mtc(u8),
    Cyc(u64),
    Cbr(u8),
    Psb,
    PsbEnd,
    Ovf,
    TraceStop,
    Pip {
        cr3: u64,
        non_root: bool,
    },
    Vmcs(u64),
    Mnt(u64),
    Ptw {
        payload: u64,
        has_ip: bool,
    },
    ExStop {
        has_ip: bool,
    },
    Mwait {
        hints: u32,
        extensions: u32,
    },
    Pwre(u16),
    Pwrx(u64),
    Bbp {
        kind: u8,
        item_size: u8,
    },
    Bip {
        id: u8,
        value: u64,
    },
    Bep {
        has_ip: bool,
    },
    Cfe {
        kind: u8,
        vector: u8,
        has_ip: bool,
    },
    Evd {
        kind: u8,
        payload: u64,
    },
    Trig {
        triggers: u8,
        has_ip: bool,
    },
    /// A TMA that erratum SKZ84 has garbled.
    BadTma,
}

impl Packet {
    /// As Intel's tools write it.
    pub fn name(self) -> &'static str {
        use Packet::*;
        match self {
            Pad => "pad",
            Tnt { long: false, .. } => "tnt.8",
            Tnt { long: true, .. } => "tnt.64",
            Tip(_) => "tip",
            TipPge(_) => "tip.pge",
            TipPgd(_) => "tip.pgd",
            Fup(_) => "fup",
            ModeExec(_) => "mode.exec",
            ModeTsx { .. } => "mode.tsx",
            Tsc(_) => "tsc",
            Tma { .. } | BadTma => "tma",
            Mtc(_) => "mtc",
            Cyc(_) => "cyc",
            Cbr(_) => "cbr",
            Psb => "psb",
            PsbEnd => "psbend",
            Ovf => "ovf",
            TraceStop => "stop",
            Pip { .. } => "pip",
            Vmcs(_) => "vmcs",
            Mnt(_) => "mnt",
            Ptw { .. } => "ptw",
            ExStop { .. } => "exstop",
            Mwait { .. } => "mwait",
            Pwre(_) => "pwre",
            Pwrx(_) => "pwrx",
            Bbp { .. } => "bbp",
            Bip { .. } => "bip",
            Bep { .. } => "bep",
            Cfe { .. } => "cfe",
            Evd { .. } => "evd",
            Trig { .. } => "trig",
        }
    }
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadPacket {
    /// They may be the start of one.
    Incomplete,
    Invalid,
}

/// Parses packets in order. A BIP looks like a short TNT, so the parser tracks whether a BBP has opened a block.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parser {
    errata: Errata,
    block_item_size: u8,
}

impl Parser {
    pub fn new(errata: Errata) -> Parser {
        Parser { errata, block_item_size: 0 }
    }

    /// The packets of `bytes` with their offsets, up to the first that does not parse.
    pub fn packets(mut self, bytes: &[u8]) -> impl Iterator<Item = (usize, Packet)> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let offset = next;
            let (packet, length) = self.parse(&bytes[offset..]).ok()?;
            next += length;
            Some((offset, packet))
        })
    }

    pub fn in_block(self) -> bool {
        self.block_item_size != 0
    }

    /// The packet at the start of `bytes`, and its length.
    #[inline]
    pub fn parse(&mut self, bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
        use Packet::*;
        let (packet, length) = match (parse(bytes, self.block_item_size)?, bytes) {
            ((Cyc(_), 2), [_, 0x02, 0xf3, ..]) if self.errata.skd007 => (Ovf, 3),
            ((Tma { .. }, _), &[_, _, _, _, reserved, _, high, _, ..])
                if self.errata.skz84 && reserved | high >> 1 != 0 =>
            {
                (BadTma, 8)
            }
            (parsed, _) => parsed,
        };
        match packet {
            Bbp { item_size, .. } => self.block_item_size = item_size,
            Bip { .. }
            | Pad
            | Tsc(_)
            | Tma { .. }
            | Mtc(_)
            | Cyc(_)
            | Cbr(_)
            | Fup(_)
            | Mnt(_)
            | ExStop { .. }
            | Pwre(_)
            | Pwrx(_) => {}
            _ => self.block_item_size = 0,
        }
        Ok((packet, length))
    }
}

/// The little-endian number in `bytes[from..to]`.
#[inline]
fn field(bytes: &[u8], from: usize, to: usize) -> Result<u64, BadPacket> {
    let bytes = bytes.get(from..to).ok_or(BadPacket::Incomplete)?;
    Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// The payload's highest set bit is the stop bit, and the TNT bits are those below it.
fn tnt(payload: u64, long: bool) -> Result<Packet, BadPacket> {
    let count = payload.checked_ilog2().ok_or(BadPacket::Invalid)?;
    Ok(Packet::Tnt { bits: payload & !(1 << count), count: count as u8, long })
}

#[inline]
fn parse(bytes: &[u8], block_item_size: u8) -> Result<(Packet, usize), BadPacket> {
    let header = *bytes.first().ok_or(BadPacket::Incomplete)?;
    Ok(match header {
        0x00 => (Packet::Pad, 1),
        0x02 => parse_extended(bytes)?,
        _ if block_item_size != 0 && header & 7 == 4 => {
            let length = 1 + usize::from(block_item_size);
            (Packet::Bip { id: header >> 3, value: field(bytes, 1, length)? }, length)
        }
        _ if header & 1 == 0 => (tnt(u64::from(header >> 1), false)?, 1),
        _ if header & 3 == 3 => parse_cyc(bytes)?,
        0x19 => (Packet::Tsc(field(bytes, 1, 8)?), 8),
        0x59 => (Packet::Mtc(field(bytes, 1, 2)? as u8), 2),
        0x99 => (parse_mode(field(bytes, 1, 2)? as u8)?, 2),
        0xd9 => {
            let flags = field(bytes, 1, 2)?;
            let length = if flags & 0x40 == 0 { 3 } else { 5 };
            let triggers = field(bytes, 2, length)? as u8;
            (Packet::Trig { triggers, has_ip: flags & 0x80 != 0 }, length)
        }
        _ => {
            let packet = match header & 0x1f {
                0x0d => Packet::Tip,
                0x11 => Packet::TipPge,
                0x01 => Packet::TipPgd,
                0x1d => Packet::Fup,
                _ => return Err(BadPacket::Invalid),
            };
            let form = header >> 5;
            if form == 5 || form == 7 {
                return Err(BadPacket::Invalid);
            }
            let length = 1 + usize::from(Ip::LENGTHS[usize::from(form)]);
            (packet(Ip { form, payload: field(bytes, 1, length)? }), length)
        }
    })
}

fn parse_mode(payload: u8) -> Result<Packet, BadPacket> {
    Ok(match (payload >> 5, payload & 3) {
        (0, 0) => Packet::ModeExec(Mode::Bits16),
        (0, 1) => Packet::ModeExec(Mode::Bits64),
        (0, 2) => Packet::ModeExec(Mode::Bits32),
        (1, bits) => Packet::ModeTsx { in_transaction: bits & 1 != 0, abort: bits & 2 != 0 },
        _ => return Err(BadPacket::Invalid),
    })
}

fn parse_cyc(bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
    const MAX_LENGTH: usize = 10;
    let mut cycles = u64::from(bytes[0] >> 3);
    let mut more = bytes[0] & 4 != 0;
    let mut length = 1;
    while more {
        if length == MAX_LENGTH {
            return Err(BadPacket::Invalid);
        }
        let byte = field(bytes, length, length + 1)?;
        cycles |= byte >> 1 << (7 * length - 2);
        more = byte & 1 != 0;
        length += 1;
    }
    Ok((Packet::Cyc(cycles), length))
}

fn parse_extended(bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
    let opcode = field(bytes, 1, 2)? as u8;
    let field = |from: usize, to: usize| field(bytes, from, to);
    let has_ip = opcode & 0x80 != 0;
    Ok(match opcode {
        0x82 if bytes.starts_with(&PSB) => (Packet::Psb, PSB.len()),
        0x82 if PSB.starts_with(bytes) => return Err(BadPacket::Incomplete),
        0x23 => (Packet::PsbEnd, 2),
        0xf3 => (Packet::Ovf, 2),
        0x83 => (Packet::TraceStop, 2),
        0xa3 => (tnt(field(2, 8)?, true)?, 8),
        0x03 => (Packet::Cbr(field(2, 4)? as u8), 4),
        0x73 => (Packet::Tma { ctc: field(2, 4)? as u16, fast_counter: field(5, 7)? as u16 & 0x1ff }, 7),
        0x43 => (Packet::Pip { cr3: field(2, 8)? >> 1 << 5, non_root: field(2, 3)? & 1 != 0 }, 8),
        0xc8 => (Packet::Vmcs(field(2, 7)? << 12), 7),
        0xc3 if field(2, 3)? == 0x88 => (Packet::Mnt(field(3, 11)?), 11),
        0x12 | 0x92 => (Packet::Ptw { payload: field(2, 6)?, has_ip }, 6),
        0x32 | 0xb2 => (Packet::Ptw { payload: field(2, 10)?, has_ip }, 10),
        0x62 | 0xe2 => (Packet::ExStop { has_ip }, 2),
        0xc2 => (Packet::Mwait { hints: field(2, 6)? as u32, extensions: field(6, 10)? as u32 }, 10),
        0x22 => (Packet::Pwre(field(2, 4)? as u16), 4),
        0xa2 => (Packet::Pwrx(field(2, 7)?), 7),
        0x63 => {
            let payload = field(2, 3)? as u8;
            let item_size = if payload & 0x80 == 0 { 8 } else { 4 };
            (Packet::Bbp { kind: payload & 0x1f, item_size }, 3)
        }
        0x33 | 0xb3 => (Packet::Bep { has_ip }, 2),
        0x13 => {
            let [kind, vector] = (field(2, 4)? as u16).to_le_bytes();
            (Packet::Cfe { kind: kind & 0x1f, vector, has_ip: kind & 0x80 != 0 }, 4)
        }
        0x53 => (Packet::Evd { kind: field(2, 3)? as u8 & 0x3f, payload: field(3, 11)? }, 11),
        _ => return Err(BadPacket::Invalid),
    })
}
