//! Writes the packets that a processor would write for a given flow of control.

use std::collections::VecDeque;

use super::packet::{Ip, PSB};
use crate::units::{Address, Tsc};
use crate::x86::{Class, Mode};

/// How many return addresses a processor remembers.
pub const RETURN_STACK_DEPTH: usize = 64;

const TIP: u8 = 0x0d;
const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
/// A TNT payload that holds only its stop bit.
const NO_TNT_BITS: u8 = 1;

/// A trace unit in software. It starts with tracing off, and its first packet must be a PSB.
#[derive(Debug)]
pub struct Encoder {
    bytes: Vec<u8>,
    tnt_bits: u8,
    last_ip: Option<u64>,
    returns: VecDeque<Address>,
    mode: Option<Mode>,
    since_psb: usize,
    /// The TIPs that wait for the TNT packet to be written.
    deferred: Vec<u8>,
    /// Whether the TIP of an indirect branch waits, as on some processors.
    pub defers_tips: bool,
}

impl Default for Encoder {
    fn default() -> Encoder {
        let returns = VecDeque::new();
        Encoder {
            bytes: Vec::new(),
            tnt_bits: NO_TNT_BITS,
            last_ip: None,
            returns,
            mode: None,
            since_psb: usize::MAX,
            deferred: Vec::new(),
            defers_tips: false,
        }
    }
}

impl Encoder {
    /// The bytes written since the last PSB; very many before the first.
    pub fn since_psb(&self) -> usize {
        self.since_psb
    }

    /// Hands over what has been written so far.
    pub fn take(&mut self) -> Vec<u8> {
        self.flush_tnt();
        std::mem::take(&mut self.bytes)
    }

    /// `position` is where the flow is if tracing is on.
    pub fn psb(&mut self, time: Tsc, position: Option<(Address, Mode)>) {
        self.put(&PSB);
        self.since_psb = 0;
        self.last_ip = None;
        self.mode = None;
        self.returns.clear();
        self.time(time);
        if let Some((address, mode)) = position {
            self.report_mode(mode);
            self.put_ip(FUP, address);
        }
        self.put(&[0x02, 0x23]);
    }

    pub fn time(&mut self, time: Tsc) {
        self.put(&(time.get() << 8 | 0x19).to_le_bytes());
    }

    /// Tracing comes on at `address`.
    pub fn enable(&mut self, address: Address, mode: Mode) {
        self.report_mode(mode);
        self.put_ip(TIP_PGE, address);
    }

    /// The branch just executed, such as a system call, left the traced code.
    pub fn disable(&mut self) {
        self.put(&[TIP_PGD]);
    }

    /// The flow left the traced code before it executed the instruction at `address`.
    pub fn interrupt(&mut self, address: Address) {
        self.put_ip(FUP, address);
        self.disable();
    }

    /// An interrupt came before the instruction at `address`, and its handler is traced too.
    #[cfg(test)]
    pub fn interrupt_into(&mut self, address: Address, handler: Address) {
        self.put_ip(FUP, address);
        self.put_ip(TIP, handler);
    }

    /// An instruction that ends at `next` passed control to `target`, in code of width `mode`.
    pub fn branch(&mut self, class: Class, next: Address, target: Address, mode: Mode) {
        if matches!(class, Class::Call | Class::CallOver | Class::IndirectCall) {
            if self.returns.len() == RETURN_STACK_DEPTH {
                self.returns.pop_front();
            }
            self.returns.push_back(next);
        }
        match class {
            Class::Plain | Class::PageSwitch | Class::Jump | Class::Call | Class::CallNext | Class::CallOver => {}
            Class::Conditional => self.put_tnt_bit(target != next),
            Class::Return => match self.returns.pop_back() {
                Some(expected) if expected == target => self.put_tnt_bit(true),
                _ => {
                    // Decoders disagree on whether an uncompressed return pops their stack, so no later return is
                    // compressed against an older call.
                    self.returns.clear();
                    self.put_ip(TIP, target);
                }
            },
            Class::IndirectJump | Class::IndirectCall if self.defers_tips && self.tnt_bits != NO_TNT_BITS => {
                let packet = self.ip_packet(TIP, target);
                self.deferred.extend(packet);
            }
            _ => {
                self.report_mode(mode);
                self.put_ip(TIP, target);
            }
        }
    }

    fn report_mode(&mut self, mode: Mode) {
        if self.mode.replace(mode) != Some(mode) {
            let payload = match mode {
                Mode::Bits16 => 0,
                Mode::Bits64 => 1,
                Mode::Bits32 => 2,
            };
            self.put(&[0x99, payload]);
        }
    }

    fn put_tnt_bit(&mut self, taken: bool) {
        self.tnt_bits = self.tnt_bits << 1 | u8::from(taken);
        if self.tnt_bits >= 1 << 6 {
            self.flush_tnt();
        }
    }

    fn flush_tnt(&mut self) {
        if self.tnt_bits != NO_TNT_BITS {
            self.bytes.push(self.tnt_bits << 1);
            self.tnt_bits = NO_TNT_BITS;
            self.since_psb = self.since_psb.saturating_add(1 + self.deferred.len());
            self.bytes.append(&mut self.deferred);
        }
    }

    fn put_ip(&mut self, header: u8, address: Address) {
        let packet = self.ip_packet(header, address);
        self.put(&packet);
    }

    fn ip_packet(&mut self, header: u8, Address(address): Address) -> Vec<u8> {
        let fits = |form: u8| {
            let ip = Ip { form, payload: address };
            (self.last_ip.is_some() || ip.stands_alone()) && ip.expand(self.last_ip.unwrap_or(0)) == address
        };
        let form = [1, 2, 3].into_iter().find(|&form| fits(form)).unwrap_or(6);
        self.last_ip = Some(address);
        [&[form << 5 | header], &address.to_le_bytes()[..usize::from(Ip::LENGTHS[usize::from(form)])]].concat()
    }

    fn put(&mut self, bytes: &[u8]) {
        self.flush_tnt();
        self.bytes.extend_from_slice(bytes);
        self.since_psb = self.since_psb.saturating_add(bytes.len());
    }
}
