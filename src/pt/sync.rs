//! Finds the places where a trace can be cut and where decoding can start.

use memchr::memmem;

use super::clock::Clock;
use super::errata::Errata;
use super::packet::{PSB, Packet, Parser};
use crate::units::Tsc;

/// The offset of the first PSB in `bytes`.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    let mut offset = memmem::find(bytes, &PSB)?;
    // A payload can end in the pattern's two bytes; the packet is the last sixteen of the run.
    while bytes[offset + PSB.len()..].starts_with(&PSB[..2]) {
        offset += 2;
    }
    Some(offset)
}

/// The payload of the first TSC packet in `bytes`. Wherever tracing was turned on, one comes before any flow, though
/// MTC, CYC and PAD packets can precede it. Anywhere else it is that of the next PSB+.
pub fn first_tsc(bytes: &[u8]) -> Option<u64> {
    let is_flow =
        |packet: &Packet| matches!(packet, Packet::Tnt { .. } | Packet::Tip(_) | Packet::TipPge(_) | Packet::TipPgd(_));
    let packets = Parser::new(Errata::default()).packets(bytes).map(|(_, packet)| packet);
    let payload = |packet| if let Packet::Tsc(payload) = packet { Some(payload) } else { None };
    let at_start = packets.take_while(|packet| !is_flow(packet)).find_map(payload);
    at_start.or_else(|| PsbPlus::first(bytes, 0).filter(|psb| !psb.in_guest)?.tsc)
}

/// The time of the last TSC or MTC packet in `bytes`, which start at a PSB or where tracing was turned on.
/// `None` if they are damaged, or a guest has run, whose TSC packets have its own counter.
pub fn last_timestamp(bytes: &[u8], mut clock: Clock) -> Option<Tsc> {
    const LONGEST_PACKET: usize = PSB.len();
    let mut last = 0;
    for (offset, packet) in Parser::new(Errata::default()).packets(bytes) {
        last = offset;
        match packet {
            Packet::Tsc(payload) => clock.tsc(payload),
            Packet::Tma { ctc, fast_counter } => clock.tma(ctc, fast_counter),
            Packet::Mtc(ctc) => clock.mtc(ctc),
            Packet::Pip { non_root: true, .. } | Packet::Vmcs(_) | Packet::Ovf => return None,
            _ => {}
        }
    }
    clock.now().time.filter(|_| last + LONGEST_PACKET >= bytes.len())
}

/// A PSB and the status packets that follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PsbPlus {
    pub start: usize,
    pub end: usize,
    /// The payload of its TSC packet.
    pub tsc: Option<u64>,
    /// Whether a guest was running. If so, `tsc` is the guest's counter.
    pub in_guest: bool,
}

impl PsbPlus {
    pub(super) fn at(bytes: &[u8], start: usize) -> Option<PsbPlus> {
        // Far more than the status packets need, so that damage cannot make the search quadratic.
        const MAX_LENGTH: usize = 1024;
        let mut tsc = None;
        let mut in_guest = false;
        let tolerant = Parser::new(Errata { skz84: true, ..Errata::default() });
        for (offset, packet) in tolerant.packets(&bytes[start..bytes.len().min(start + MAX_LENGTH)]).skip(1) {
            match packet {
                Packet::Tsc(payload) => tsc = Some(payload),
                Packet::Pip { non_root, .. } => in_guest = non_root,
                Packet::PsbEnd => return Some(PsbPlus { start, end: start + offset + 2, tsc, in_guest }),
                Packet::Psb | Packet::Ovf => break,
                _ => {}
            }
        }
        None
    }

    /// The first complete one that starts at or after `from`.
    pub fn first(bytes: &[u8], mut from: usize) -> Option<PsbPlus> {
        loop {
            let start = from + find_psb(bytes.get(from..)?)?;
            match PsbPlus::at(bytes, start) {
                Some(found) => return Some(found),
                None => from = start + PSB.len(),
            }
        }
    }

    /// The complete ones, the last first.
    pub fn backwards(bytes: &[u8]) -> impl Iterator<Item = PsbPlus> {
        memmem::rfind_iter(bytes, &PSB).filter_map(|start| PsbPlus::at(bytes, start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_that_looks_like_the_pattern_does_not_shift_the_psb() {
        let trace = [&[0x2d, 0x02, 0x82][..], &PSB, &[0x02, 0x23]].concat();
        let expected = PsbPlus { start: 3, end: 21, tsc: None, in_guest: false };
        assert_eq!(PsbPlus::first(&trace, 0), Some(expected));
        assert_eq!(PsbPlus::backwards(&trace).next(), Some(expected));
    }

    #[test]
    fn the_first_tsc_may_follow_an_mtc_and_any_padding() {
        let tsc = |payload| [0x19, payload, 0, 0, 0, 0, 0, 0];
        assert_eq!(first_tsc(&[&[0x59, 3][..], &[0; 70], &tsc(7)].concat()), Some(7));
        assert_eq!(first_tsc(&[&[0x06][..], &tsc(7), &PSB, &tsc(9), &[0x02, 0x23]].concat()), Some(9));
    }

    #[test]
    fn an_unfinished_psb_plus_is_no_place_to_cut() {
        let trace = [&PSB[..], &[0x19, 7, 0, 0, 0, 0, 0, 0, 0x02, 0x23], &PSB, &[0x19, 9]].concat();
        assert_eq!(
            PsbPlus::backwards(&trace).next(),
            Some(PsbPlus { start: 0, end: 26, tsc: Some(7), in_guest: false })
        );
        assert_eq!(PsbPlus::first(&trace, 1), None);
    }
}
