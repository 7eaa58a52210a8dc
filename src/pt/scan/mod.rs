//! Turns packets into [`Evidence`]: binds FUPs, expands addresses and keeps the time.

mod avx2;
mod evidence;
#[cfg(test)]
mod tests;

pub use evidence::{Cursor, Entry, Event, Evidence, Position};

use super::clock::Clock;
use super::packet::{BadPacket, Ip, Packet, Parser};
use super::sync::find_psb;
use crate::units::Address;
use crate::x86::Mode;

/// Which code reads the common packets. Both give the same evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Scalar,
    Vector(avx2::Available),
}

impl Engine {
    /// The faster one on this processor.
    pub fn best() -> Engine {
        avx2::Available::detect().filter(|_| avx2::is_fast()).map_or(Engine::Scalar, Engine::Vector)
    }

    /// Runs `work`, which, if it is inlined, may use the instructions that this engine does.
    #[inline]
    pub fn with_features<T>(self, work: impl FnOnce() -> T) -> T {
        match self {
            Engine::Scalar => work(),
            Engine::Vector(avx2) => avx2.run(work),
        }
    }
}

/// What the next IP packet means, given the packets before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pending {
    Nothing,
    /// No whole address has been seen, so IP packets and branch results cannot be placed.
    FirstAddress,
    /// Inside a PSB+, with the address of its FUP.
    Status(Option<Address>),
    /// The next FUP only says where the packet before it happened.
    Location,
    /// A FUP has said where the flow was interrupted; a TIP or TIP.PGD says where it went.
    Destination(Address),
    /// After an overflow, a FUP says where the flow goes on.
    Resumption,
}

/// Reads a trace in stretches. The bytes may start at any packet.
#[derive(Debug)]
pub struct Scanner {
    engine: Engine,
    offset: usize,
    /// Where to report [`Event::Cut`].
    cut: Option<usize>,
    parser: Parser,
    clock: Clock,
    last_ip: u64,
    mode: Mode,
    /// A MODE.Exec takes effect at the next IP packet.
    next_mode: Mode,
    pending: Pending,
}

impl Scanner {
    pub fn new(engine: Engine, clock: Clock, cut: Option<usize>) -> Scanner {
        Scanner {
            engine,
            offset: 0,
            cut,
            parser: Parser::default(),
            clock,
            last_ip: 0,
            mode: Mode::Bits64,
            next_mode: Mode::Bits64,
            pending: Pending::FirstAddress,
        }
    }

    /// Replaces `out` with the next stretch of `bytes`, which must be the same at every call.
    pub fn scan(&mut self, bytes: &[u8], out: &mut Evidence) {
        out.clear(self.clock.now());
        loop {
            let part = &bytes[..self.cut.map_or(bytes.len(), |cut| cut.clamp(self.offset, bytes.len()))];
            let plain = self.pending == Pending::Nothing && self.mode == self.next_mode && !self.parser.in_block();
            if let (Engine::Vector(avx2), true) = (self.engine, plain) {
                self.offset += avx2.scan(&part[self.offset..], &mut self.last_ip, &mut self.clock, out);
            }
            let event = match self.parser.parse(&part[self.offset..]) {
                Ok((packet, length)) => {
                    self.offset += length;
                    self.apply(packet, out)
                }
                Err(BadPacket::Incomplete) if self.cut.take().is_some() => Some(Event::Cut),
                Err(BadPacket::Incomplete) => Some(Event::End),
                Err(BadPacket::Invalid) => Some(Event::Corrupt),
            };
            let Some(event) = event else { continue };
            out.push_event(event, self.clock.now());
            match event {
                Event::Sync(_) | Event::End => return self.engine.with_features(|| out.index_times()),
                Event::Corrupt => {
                    self.offset += find_psb(&bytes[self.offset..]).unwrap_or(bytes.len() - self.offset);
                    self.pending = Pending::FirstAddress;
                }
                _ => {}
            }
        }
    }

    fn apply(&mut self, packet: Packet, out: &mut Evidence) -> Option<Event> {
        match packet {
            Packet::Tnt { bits, count, .. } => match self.pending {
                Pending::FirstAddress => {}
                Pending::Status(_) | Pending::Destination(_) => return Some(Event::Corrupt),
                Pending::Nothing | Pending::Location | Pending::Resumption => {
                    self.pending = Pending::Nothing;
                    out.reserve_bits();
                    out.push_bits(bits, count.into());
                }
            },
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                return self.apply_ip(packet, ip, out);
            }
            Packet::Tsc(payload) => self.tick(out, |clock| clock.tsc(payload)),
            Packet::Mtc(ctc) => self.tick(out, |clock| clock.mtc(ctc)),
            Packet::Cyc(cycles) => self.tick(out, |clock| clock.cyc(cycles)),
            Packet::Tma { ctc, fast_counter } => self.clock.tma(ctc, fast_counter),
            Packet::Cbr(ratio) => self.clock.cbr(ratio),
            Packet::ModeExec(mode) => self.next_mode = mode,
            Packet::Psb => (self.last_ip, self.pending) = (0, Pending::Status(None)),
            Packet::PsbEnd => {
                let Pending::Status(address) = self.pending else { return None };
                self.pending = Pending::Nothing;
                return Some(Event::Sync(address.map(|address| self.enter(address))));
            }
            Packet::Ovf if self.pending == Pending::FirstAddress => {}
            Packet::Ovf => {
                self.pending = Pending::Resumption;
                return Some(Event::Overflow);
            }
            Packet::ModeTsx { abort: false, .. }
            | Packet::Ptw { has_ip: true, .. }
            | Packet::ExStop { has_ip: true }
            | Packet::Bep { has_ip: true }
            | Packet::Cfe { has_ip: true, .. }
            | Packet::Trig { has_ip: true, .. }
                if self.pending == Pending::Nothing =>
            {
                self.pending = Pending::Location;
            }
            _ => {}
        }
        None
    }

    fn apply_ip(&mut self, packet: Packet, ip: Ip, out: &mut Evidence) -> Option<Event> {
        if self.pending == Pending::FirstAddress && !ip.stands_alone() {
            return None;
        }
        self.last_ip = ip.expand(self.last_ip);
        let address = (!ip.is_suppressed()).then_some(Address(self.last_ip));
        let pending = std::mem::replace(&mut self.pending, Pending::Nothing);
        match (packet, address, pending) {
            (Packet::Fup(_), _, Pending::Status(_)) => self.pending = Pending::Status(address),
            (_, _, Pending::Status(_)) => return Some(Event::Corrupt),
            (Packet::Fup(_), _, Pending::Location) => {}
            (Packet::Fup(_), Some(address), Pending::Resumption) | (Packet::TipPge(_), Some(address), _) => {
                return Some(Event::Start(self.enter(address)));
            }
            (Packet::Fup(_), Some(address), _) => self.pending = Pending::Destination(address),
            (Packet::TipPgd(_), _, Pending::Destination(from)) => return Some(Event::Async { from, to: None }),
            (Packet::TipPgd(_), to, _) => return Some(Event::Stop { to }),
            (_, Some(address), Pending::Destination(from)) => {
                return Some(Event::Async { from, to: Some(self.enter(address)) });
            }
            (_, Some(address), _) if self.mode != self.next_mode => return Some(Event::Far(self.enter(address))),
            (_, Some(address), _) => out.push_target(out.end().bit, address),
            (_, None, _) => return Some(Event::Corrupt),
        }
        None
    }

    fn enter(&mut self, address: Address) -> Position {
        self.mode = self.next_mode;
        Position { address, mode: self.mode }
    }

    fn tick(&mut self, out: &mut Evidence, advance: impl FnOnce(&mut Clock)) {
        advance(&mut self.clock);
        out.push_time(out.end(), self.clock.now());
    }
}
