//! The timing packets that the vector scanners list: MTC, and CYC of up to three bytes.

use super::PsbPeriod;
use crate::pt::clock::Clock;

pub(super) const MTC: u8 = 0x59;

/// Takes `clock` through `packets`, and marks each reading. `read` gives a packet's header, the bytes after that, and
/// how many TNT bits and items precede it.
#[inline(always)]
pub(super) fn push_times<const HAS_CYC: bool, T>(
    packets: &[T],
    read: impl Fn(&T) -> (u8, u64, u32),
    clock: &mut Clock,
    out: &mut PsbPeriod,
) {
    // A local copy stays in registers.
    let mut local = *clock;
    out.push_times(
        packets,
        #[inline(always)]
        |packet| {
            let (header, payload, ordinal) = read(packet);
            if !HAS_CYC {
                local.mtc(payload as u8);
            } else if header == MTC {
                std::hint::cold_path();
                local.mtc(payload as u8);
            } else {
                // Each byte's lowest bit, and the header's third, says whether another follows.
                let second = u64::from(header >> 2 & 1);
                let more = (payload >> 1 & 0x7f | payload >> 2 & 0x3f80 & (payload & 1).wrapping_neg())
                    & second.wrapping_neg();
                local.cyc(u64::from(header >> 3) | more << 5);
            }
            (ordinal, local.now())
        },
    );
    *clock = local;
}
