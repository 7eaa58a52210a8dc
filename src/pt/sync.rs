//! Finds the places where a trace can be cut and where decoding can start.

use memchr::memmem;

use super::errata::Errata;
use super::packet::{PSB, Packet, Parser};

/// The offset of the first PSB in `bytes`.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    let mut offset = memmem::find(bytes, &PSB)?;
    // A payload can end in the pattern's two bytes; the packet is the last sixteen of the run.
    while bytes[offset + PSB.len()..].starts_with(&PSB[..2]) {
        offset += 2;
    }
    Some(offset)
}

/// The payload of the TSC packet with which `bytes` open, as the trace does wherever it was turned on.
pub fn first_tsc(bytes: &[u8]) -> Option<u64> {
    // Room for a PSB and the status packets that may come first.
    const MAX_OFFSET: usize = 64;
    Parser::new(Errata::default()).packets(&bytes[..bytes.len().min(MAX_OFFSET)]).find_map(
        |(_, packet)| match packet {
            Packet::Tsc(payload) => Some(Some(payload)),
            Packet::Tnt { .. } | Packet::Tip(_) | Packet::TipPge(_) | Packet::TipPgd(_) | Packet::Mtc(_) => Some(None),
            _ => None,
        },
    )?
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
    fn an_unfinished_psb_plus_is_no_place_to_cut() {
        let trace = [&PSB[..], &[0x19, 7, 0, 0, 0, 0, 0, 0, 0x02, 0x23], &PSB, &[0x19, 9]].concat();
        assert_eq!(
            PsbPlus::backwards(&trace).next(),
            Some(PsbPlus { start: 0, end: 26, tsc: Some(7), in_guest: false })
        );
        assert_eq!(PsbPlus::first(&trace, 1), None);
    }
}
