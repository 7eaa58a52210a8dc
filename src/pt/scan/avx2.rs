//! Scans the common packets (PAD, short TNT, TIP, MTC and short CYC) 56 bytes at a time.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Cursor, PsbPeriod};
use crate::pt::clock::Clock;
use crate::pt::packet::Ip;
use crate::units::Address;

/// Packets may start in this many bytes of a window; the rest holds the end of the last one.
const STRIDE: usize = 56;
/// The 64 bytes that are examined, and room to load a payload of eight from any of them.
type Window = [u8; 72];

/// Proof that this processor has the instructions used here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Available(());

impl Available {
    pub fn detect() -> Option<Available> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        present.then_some(Available(()))
    }

    /// Scans up to the first other packet, or to near the end. Returns the number of bytes used.
    pub(super) fn scan(self, bytes: &[u8], last_ip: &mut u64, clock: &mut Clock, out: &mut PsbPeriod) -> usize {
        // SAFETY: `self` exists only where `detect` found every feature that `scan` enables.
        unsafe { scan(bytes, last_ip, clock, out) }
    }

    #[inline]
    pub(super) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // A hot loop gets all the registers only in a function of its own.
        #[inline(never)]
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: as for `scan`.
        unsafe { enabled(work) }
    }
}

/// False on AMD processors before Zen 3, where PEXT is microcode and the scalar parser wins.
pub fn is_fast() -> bool {
    const AUTH: u32 = u32::from_le_bytes(*b"Auth");
    const HYGO: u32 = u32::from_le_bytes(*b"Hygo");
    const ZEN_3: u32 = 0x19;
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    !matches!(__cpuid(0).ebx, AUTH | HYGO) || family >= ZEN_3
}

/// One bit for each byte of a window.
struct Headers {
    tnt: u64,
    tip: u64,
    mtc: u64,
    cyc: u64,
    /// Bytes that are not the first of their packet.
    payload: u64,
    /// How many bytes the packets above take. They end at the first of another kind, or the first from `STRIDE` on.
    length: u32,
}

#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn scan(bytes: &[u8], last_ip: &mut u64, clock: &mut Clock, out: &mut PsbPeriod) -> usize {
    let mut used = 0;
    while let Some(window) = bytes[used..].first_chunk() {
        let halves = [load(window, 0), load(window, 32)];
        let headers = find_headers(halves);
        let masks = tnt_masks(halves, headers.tnt);

        out.reserve_bits();
        let first_item = out.end().item;
        let mut first_bit = [0; 8];
        for word in 0..STRIDE / 8 {
            first_bit[word] = out.end().bit;
            let tnt_bits = _pext_u64(word_at(window, 8 * word).swap_bytes(), masks[word].swap_bytes());
            out.push_bits(tnt_bits, masks[word].count_ones());
        }
        let bit_at = |byte: usize| first_bit[byte / 8] + _bzhi_u64(masks[byte / 8], byte as u32 % 8 * 8).count_ones();

        for byte in each(headers.mtc | headers.cyc) {
            if headers.mtc >> byte & 1 != 0 {
                clock.mtc(window[byte + 1]);
            } else {
                let bits = 5 + 7 * (headers.payload >> byte >> 1).trailing_ones();
                clock.cyc(_bzhi_u64(_pext_u64(word_at(window, byte), 0xfe_fef8), bits));
            }
            let item = first_item + _bzhi_u64(headers.tip, byte as u32).count_ones();
            out.push_time(Cursor { bit: bit_at(byte), item }, clock.now());
        }
        for byte in each(headers.tip) {
            *last_ip = Ip { form: window[byte] >> 5, payload: word_at(window, byte + 1) }.expand(*last_ip);
            out.push_tip(bit_at(byte), Address(*last_ip));
        }
        used += headers.length as usize;
        if (headers.length as usize) < STRIDE {
            break;
        }
    }
    used
}

/// Treats every byte as a header, then drops those that lie in another's payload until nothing
/// changes. A header only affects later bytes, so the fixed point is the true parse.
#[inline]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn find_headers([low, high]: [__m256i; 2]) -> Headers {
    let tops = |low: __m256i, high: __m256i| {
        u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
    };
    let equal = |byte: u8| {
        let byte = _mm256_set1_epi8(byte as i8);
        tops(_mm256_cmpeq_epi8(low, byte), _mm256_cmpeq_epi8(high, byte))
    };
    let bit0 = tops(_mm256_slli_epi16::<7>(low), _mm256_slli_epi16::<7>(high));
    let bit1 = tops(_mm256_slli_epi16::<6>(low), _mm256_slli_epi16::<6>(high));
    let bit2 = tops(_mm256_slli_epi16::<5>(low), _mm256_slli_epi16::<5>(high));

    // `reachN` marks headers of packets with N bytes or more.
    let reach9 = equal(0xcd);
    let reach7 = reach9 | equal(0x6d) | equal(0x8d);
    let reach5 = reach7 | equal(0x4d);
    let tip = reach5 | equal(0x2d);
    let mtc = equal(0x59);
    let cyc = bit0 & bit1;
    let cyc3 = cyc & bit2 & bit0 >> 1;
    let reach3 = tip | cyc3;
    let reach2 = tip | mtc | cyc & bit2;
    let covered_by = |headers: u64| {
        let pairs = (reach5 & headers) << 3 | (reach7 & headers) << 5 | (reach9 & headers) << 7;
        (reach2 & headers) << 1 | (reach3 & headers) << 2 | pairs | pairs << 1
    };
    let mut payload = covered_by(!covered_by(!0));
    while covered_by(!payload) != payload {
        payload = covered_by(!payload);
    }

    let other = bit0 & !(tip | mtc | cyc) | equal(0x02) | cyc3 & bit0 >> 2;
    let length = (!payload & (other | !0 << STRIDE)).trailing_zeros();
    let headers = _bzhi_u64(!payload, length);
    Headers { tnt: headers & !bit0, tip: headers & tip, mtc: headers & mtc, cyc: headers & cyc, payload, length }
}

/// For each byte in `tnt`, the bits between its stop bit and bit 0; zero for all other bytes.
#[inline]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn tnt_masks(halves: [__m256i; 2], tnt: u64) -> [u64; 8] {
    const ONES: i64 = 0x0101_0101_0101_0101;
    let by_low_nibble = _mm_setr_epi8(0, 0, 0, 0, 2, 2, 2, 2, 6, 6, 6, 6, 6, 6, 6, 6);
    let by_high_nibble = _mm_setr_epi8(0, 14, 30, 30, 62, 62, 62, 62, 126, 126, 126, 126, 126, 126, 126, 126);
    let look_up = |table: __m128i, index: __m256i| {
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), _mm256_and_si256(index, _mm256_set1_epi8(15)))
    };
    let masks_of = |bytes: __m256i, tnt: u32| {
        let own_bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
        let spread =
            _mm256_shuffle_epi8(_mm256_set1_epi32(tnt as i32), _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES));
        let is_tnt = _mm256_cmpeq_epi8(_mm256_and_si256(spread, own_bit), own_bit);
        let below_stop =
            _mm256_or_si256(look_up(by_low_nibble, bytes), look_up(by_high_nibble, _mm256_srli_epi16::<4>(bytes)));
        _mm256_and_si256(below_stop, is_tnt)
    };
    let masks = [masks_of(halves[0], tnt as u32), masks_of(halves[1], (tnt >> 32) as u32)];
    // SAFETY: both types are 64 bytes of plain integers, for which any bits are valid.
    unsafe { std::mem::transmute::<[__m256i; 2], [u64; 8]>(masks) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(window: &Window, offset: usize) -> __m256i {
    let bytes = &window[offset..offset + 32];
    // SAFETY: `bytes` is 32 readable bytes, and this load needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

#[inline]
fn word_at(window: &Window, offset: usize) -> u64 {
    window[offset..].first_chunk().map_or(0, |&word| u64::from_le_bytes(word))
}

/// The positions of the set bits, lowest first.
#[inline]
fn each(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}
