//! What each packet means, given those before it.

use std::num::NonZeroU64;

use super::state::{Machine, Pending};
use super::{Guest, NonBranch, Position, PsbPeriod, Scanner, TraceEvent};
use crate::pt::clock::Clock;
use crate::pt::packet::{Ip, PSB, Packet};
use crate::pt::sync::PsbPlus;
use crate::units::Address;

impl Scanner {
    /// Whether packets have announced a mode or a guest that has yet to take effect.
    pub(super) fn has_new_mode_or_guest(&self) -> bool {
        self.position.mode != self.machine.mode || self.position.guest != self.machine.guest
    }

    pub(super) fn apply(&mut self, packet: Packet, bytes: &[u8], out: &mut PsbPeriod) -> Option<TraceEvent> {
        // Whether a packet may claim the next FUP.
        let is_free = matches!(self.pending, Pending::Nothing | Pending::Location);
        match packet {
            Packet::Tnt { bits, count, .. } => match self.pending {
                Pending::FirstAddress => {}
                Pending::Resumption if self.dialect.errata.skd010 => {}
                Pending::Status(_) | Pending::Destination { .. } => return Some(TraceEvent::Corrupt),
                _ => {
                    self.pending = Pending::Nothing;
                    out.reserve(1);
                    out.push_bits([(bits, count.into())]);
                }
            },
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                return self.apply_ip(packet, ip, bytes, out);
            }
            Packet::Tsc(payload) if self.machine.in_guest || self.machine.vmcs != 0 => {
                let in_guest = self.machine.in_guest;
                self.tick(out, |clock| clock.tsc_near_guest(payload, in_guest));
            }
            Packet::Tsc(payload) => self.tick(out, |clock| clock.tsc(payload)),
            Packet::Mtc(ctc) => self.tick(out, |clock| clock.mtc(ctc)),
            Packet::Cyc(cycles) => self.tick(out, |clock| clock.cyc(cycles)),
            Packet::Tma { ctc, fast_counter } => self.clock.tma(ctc, fast_counter),
            Packet::Cbr(ratio) => self.clock.cbr(ratio),
            Packet::Pip { cr3, non_root } => return self.apply_pip(cr3, non_root, out),
            Packet::Vmcs(address) => {
                if self.machine.vmcs != 0 && self.machine.vmcs != address {
                    self.clock.forget_guest();
                }
                self.machine.vmcs = address;
                self.identify_guest();
            }
            Packet::Psb => {
                self.last_ip = 0;
                self.pending = Pending::Status(None);
                // The TSC may come before the PIP that says whose it is.
                self.machine.in_guest = PsbPlus::at(bytes, self.offset - PSB.len()).is_some_and(|psb| psb.in_guest);
                self.identify_guest();
            }
            Packet::PsbEnd => {
                let Pending::Status(address) = self.pending else { return None };
                self.pending = Pending::Nothing;
                let is_early = self.dialect.errata.bdm70 && self.is_about_to_start(bytes, false);
                let address = address.filter(|_| !is_early && !self.dialect.lacks_branches);
                return Some(TraceEvent::Sync(address.map(|address| self.enter(address))));
            }
            Packet::Ovf if self.pending == Pending::FirstAddress => {}
            Packet::Ovf => {
                self.last_ip = 0;
                self.pending = if self.dialect.lacks_branches { Pending::Nothing } else { Pending::Resumption };
                return Some(TraceEvent::Overflow);
            }
            Packet::Ptw { payload, has_ip: false } => {
                return Some(TraceEvent::NonBranch(NonBranch::Ptwrite { at: None, value: payload }));
            }
            Packet::Ptw { payload, has_ip: true } if is_free => self.pending = Pending::Write(payload),
            Packet::ModeTsx { abort: true, .. } if is_free => self.pending = Pending::Abort,
            Packet::ModeExec(mode) => {
                self.machine.mode = mode;
                // With event tracing, a FUP follows when the interrupt flag changes.
                if is_free {
                    self.pending = Pending::Location;
                }
            }
            Packet::ModeTsx { abort: false, .. }
            | Packet::ExStop { has_ip: true }
            | Packet::Bep { has_ip: true }
            | Packet::Cfe { has_ip: true, .. }
            | Packet::Trig { has_ip: true, .. }
                if is_free =>
            {
                self.pending = Pending::Location;
            }
            Packet::Cfe { has_ip: false, .. } if is_free => self.pending = Pending::Nothing,
            _ => {}
        }
        None
    }

    fn apply_ip(&mut self, packet: Packet, ip: Ip, bytes: &[u8], out: &mut PsbPeriod) -> Option<TraceEvent> {
        if self.pending == Pending::FirstAddress && !ip.stands_alone() {
            return None;
        }
        self.last_ip = ip.expand(self.last_ip);
        let address = (!ip.is_suppressed()).then_some(Address(self.last_ip));
        let pending = std::mem::replace(&mut self.pending, Pending::Nothing);
        let errata = self.dialect.errata;
        match (packet, address, pending) {
            (Packet::Fup(_), _, Pending::Status(_)) => self.pending = Pending::Status(address),
            (_, _, Pending::Status(_)) => return Some(TraceEvent::Corrupt),
            (Packet::Fup(_), at, Pending::Write(value)) => {
                return Some(TraceEvent::NonBranch(NonBranch::Ptwrite { at, value }));
            }
            _ if self.dialect.lacks_branches => {}
            (Packet::Fup(_), at, Pending::Location) => return at.map(|at| TraceEvent::NonBranch(NonBranch::Fup(at))),
            (Packet::Fup(_), _, Pending::Resumption) if errata.apl12 && self.is_about_to_start(bytes, true) => {}
            // The address may be relative to that of the FUP which was dropped.
            (Packet::Tip(_), _, Pending::Resumption) if errata.skd010 && !ip.stands_alone() => self.pending = pending,
            (Packet::Tip(_), Some(address), Pending::Resumption) if errata.skd010 => {
                return Some(TraceEvent::Start(self.enter(address)));
            }
            (Packet::Fup(_), Some(address), Pending::Resumption) | (Packet::TipPge(_), Some(address), _) => {
                return Some(TraceEvent::Start(self.enter(address)));
            }
            (Packet::Fup(_), Some(from), _) => {
                self.pending = Pending::Destination { from, is_abort: pending == Pending::Abort };
            }
            (Packet::TipPgd(_), _, Pending::Destination { from, is_abort }) => {
                return Some(TraceEvent::Async { from, to: None, is_abort });
            }
            (Packet::TipPgd(_), to, _) => {
                return Some(TraceEvent::Stop { to, after_paging: self.machine.paged_at == Some(out.end()) });
            }
            (_, Some(address), Pending::Destination { from, is_abort }) => {
                return Some(TraceEvent::Async { from, to: Some(self.enter(address)), is_abort });
            }
            (_, Some(address), _) if self.has_new_mode_or_guest() => return Some(TraceEvent::Far(self.enter(address))),
            (_, Some(address), _) => out.push_tip(address),
            (_, None, _) => return Some(TraceEvent::Corrupt),
        }
        None
    }

    /// Whether the packets to come show that tracing is off: a TIP.PGE does, and a PSB+ without a FUP if `by_psb`.
    fn is_about_to_start(&self, bytes: &[u8], by_psb: bool) -> bool {
        const MAX_PACKETS: usize = 256;
        let verdict = |(_, packet)| match packet {
            Packet::TipPge(_) => Some(true),
            Packet::PsbEnd => Some(by_psb),
            Packet::Tnt { .. } | Packet::Tip(_) | Packet::TipPgd(_) | Packet::Fup(_) | Packet::Ovf => Some(false),
            _ => None,
        };
        self.parser.packets(&bytes[self.offset..]).take(MAX_PACKETS).find_map(verdict).unwrap_or(false)
    }

    /// An event only if a guest changes to another of its address spaces.
    fn apply_pip(&mut self, cr3: u64, in_guest: bool, out: &PsbPeriod) -> Option<TraceEvent> {
        self.machine = Machine { cr3, in_guest, paged_at: Some(out.end()), ..self.machine };
        self.identify_guest();
        let (old, new) = self.position.guest.zip(self.machine.guest)?;
        if old == new || self.pending != Pending::Nothing {
            return None;
        }
        self.position.guest = Some(new);
        Some(TraceEvent::NonBranch(NonBranch::Pip(new)))
    }

    fn identify_guest(&mut self) {
        let Machine { cr3, vmcs, in_guest, .. } = self.machine;
        let page_tables = cr3 >> (12 + u32::from(self.dialect.guests_pair_page_tables));
        self.machine.guest = in_guest.then_some(Guest { vmcs: NonZeroU64::MIN | vmcs, page_tables });
    }

    /// Puts the announced mode and guest into effect at `address`.
    fn enter(&mut self, address: Address) -> Position {
        self.position = Position { address, mode: self.machine.mode, guest: self.machine.guest };
        self.position
    }

    fn tick(&mut self, out: &mut PsbPeriod, advance: impl FnOnce(&mut Clock)) {
        advance(&mut self.clock);
        out.reserve(1);
        out.push_times(&[(out.end().ordinal(), self.clock.now())], |&mark| mark);
    }
}
