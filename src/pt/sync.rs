//! Finds the places where a trace can be cut and where decoding can start.

use memchr::memmem;

use super::packet::{PSB, Packet, packets};

/// The offset of the first PSB in `bytes`.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    let mut offset = memmem::find(bytes, &PSB)?;
    // A payload can end in the pattern's two bytes; the packet is the last sixteen of the run.
    while bytes[offset + PSB.len()..].starts_with(&PSB[..2]) {
        offset += 2;
    }
    Some(offset)
}

/// A PSB and the status packets that follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PsbPlus {
    pub start: usize,
    pub end: usize,
    /// The payload of its TSC packet.
    pub tsc: Option<u64>,
}

impl PsbPlus {
    fn at(bytes: &[u8], start: usize) -> Option<PsbPlus> {
        // Far more than the status packets need, so that damage cannot make the search quadratic.
        const MAX_LENGTH: usize = 1024;
        let mut tsc = None;
        for (offset, packet) in packets(&bytes[start..bytes.len().min(start + MAX_LENGTH)]).skip(1) {
            match packet {
                Packet::Tsc(payload) => tsc = Some(payload),
                Packet::PsbEnd => return Some(PsbPlus { start, end: start + offset + 2, tsc }),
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

    /// The last complete one.
    pub fn last(bytes: &[u8]) -> Option<PsbPlus> {
        memmem::rfind_iter(bytes, &PSB).find_map(|start| PsbPlus::at(bytes, start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_that_looks_like_the_pattern_does_not_shift_the_psb() {
        let trace = [&[0x2d, 0x02, 0x82][..], &PSB, &[0x02, 0x23]].concat();
        let expected = PsbPlus { start: 3, end: 21, tsc: None };
        assert_eq!(PsbPlus::first(&trace, 0), Some(expected));
        assert_eq!(PsbPlus::last(&trace), Some(expected));
    }

    #[test]
    fn an_unfinished_psb_plus_is_no_place_to_cut() {
        let trace = [&PSB[..], &[0x19, 7, 0, 0, 0, 0, 0, 0, 0x02, 0x23], &PSB, &[0x19, 9]].concat();
        assert_eq!(PsbPlus::last(&trace), Some(PsbPlus { start: 0, end: 26, tsc: Some(7) }));
        assert_eq!(PsbPlus::first(&trace, 1), None);
    }
}
