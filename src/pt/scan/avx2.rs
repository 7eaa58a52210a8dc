//! Scans the common packets (PAD, short TNT, TIP, MTC and short CYC) 56 bytes at a time.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::PsbPeriod;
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
        let masks = halves_to_words(tnt_masks(halves, headers.tnt));
        let start = out.end();
        let ordinals = Ordinals::count(halves, &headers, start.ordinal());

        out.reserve();
        out.push_bits(std::array::from_fn::<_, { STRIDE / 8 }, _>(|word| {
            let tnt_bits = _pext_u64(word_at(window, 8 * word).swap_bytes(), masks[word].swap_bytes());
            (tnt_bits, masks[word].count_ones())
        }));
        if headers.cyc == 0 {
            out.push_times(each(headers.mtc).map(|byte| {
                clock.mtc(window[byte + 1]);
                (ordinals.before(byte), clock.now())
            }));
        } else {
            push_cycles(window, &headers, &ordinals, clock, out);
        }
        let mut ip = *last_ip;
        out.push_tips(each(headers.tip).zip(start.item..start.item + 64).map(|(byte, item)| {
            ip = Ip { form: window[byte] >> 5, payload: word_at(window, byte + 1) }.expand(ip);
            (ordinals.before(byte) - item, Address(ip))
        }));
        *last_ip = ip;
        used += headers.length as usize;
        if (headers.length as usize) < STRIDE {
            break;
        }
    }
    used
}

/// Follows the timing packets of a window that has CYC packets.
#[inline(never)]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn push_cycles(window: &Window, headers: &Headers, ordinals: &Ordinals, clock: &mut Clock, out: &mut PsbPeriod) {
    // A local copy stays in registers.
    let mut local = *clock;
    out.push_times(each(headers.mtc | headers.cyc).map(|byte| {
        if headers.mtc >> byte & 1 != 0 {
            std::hint::cold_path();
            local.mtc(window[byte + 1]);
        } else {
            let bits = 5 + 7 * (headers.payload >> byte >> 1).trailing_ones();
            local.cyc(_bzhi_u64(_pext_u64(word_at(window, byte), 0xfe_fef8), bits));
        }
        (ordinals.before(byte), local.now())
    }));
    *clock = local;
}

/// How many TNT bits and items precede each byte of a window.
struct Ordinals {
    /// For the first of each 16 bytes.
    by_lane: [u32; 4],
    /// For each byte, from the start of its lane.
    in_lane: [u8; 64],
}

impl Ordinals {
    #[inline]
    #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
    fn count(halves: [__m256i; 2], headers: &Headers, first: u32) -> Ordinals {
        let by_low_nibble = _mm_setr_epi8(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2);
        let by_high_nibble = _mm_setr_epi8(0, 3, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 6);
        let sums = [0, 1].map(|half| {
            let tnt_bits = look_up_nibbles(halves[half], by_low_nibble, by_high_nibble);
            let tnt_bits = _mm256_and_si256(tnt_bits, spread(headers.tnt, half));
            let own = _mm256_sub_epi8(tnt_bits, spread(headers.tip, half));
            let sums = _mm256_add_epi8(own, _mm256_slli_si256::<1>(own));
            let sums = _mm256_add_epi8(sums, _mm256_slli_si256::<2>(sums));
            let sums = _mm256_add_epi8(sums, _mm256_slli_si256::<4>(sums));
            _mm256_add_epi8(sums, _mm256_slli_si256::<8>(sums))
        });
        let inclusive = halves_to_bytes(sums);
        let mut by_lane = [first; 4];
        for lane in 1..4 {
            by_lane[lane] = by_lane[lane - 1] + u32::from(inclusive[16 * lane - 1]);
        }
        Ordinals { by_lane, in_lane: halves_to_bytes(sums.map(|sums| _mm256_slli_si256::<1>(sums))) }
    }

    #[inline]
    fn before(&self, byte: usize) -> u32 {
        self.by_lane[byte / 16] + u32::from(self.in_lane[byte])
    }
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
fn tnt_masks(halves: [__m256i; 2], tnt: u64) -> [__m256i; 2] {
    let by_low_nibble = _mm_setr_epi8(0, 0, 0, 0, 2, 2, 2, 2, 6, 6, 6, 6, 6, 6, 6, 6);
    let by_high_nibble = _mm_setr_epi8(0, 14, 30, 30, 62, 62, 62, 62, 126, 126, 126, 126, 126, 126, 126, 126);
    [0, 1].map(|half| _mm256_and_si256(look_up_nibbles(halves[half], by_low_nibble, by_high_nibble), spread(tnt, half)))
}

/// For each byte, the greater of what the tables have for its two nibbles.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up_nibbles(bytes: __m256i, by_low: __m128i, by_high: __m128i) -> __m256i {
    let look_up = |table: __m128i, index: __m256i| {
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), _mm256_and_si256(index, _mm256_set1_epi8(15)))
    };
    _mm256_max_epu8(look_up(by_low, bytes), look_up(by_high, _mm256_srli_epi16::<4>(bytes)))
}

/// A byte of ones for each set bit in one `half` of `mask`, and a zero for each other.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(mask: u64, half: usize) -> __m256i {
    const ONES: i64 = 0x0101_0101_0101_0101;
    let own_bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
    let own_byte = _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES);
    let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32((mask >> (32 * half)) as i32), own_byte);
    _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit)
}

#[inline]
fn halves_to_bytes(halves: [__m256i; 2]) -> [u8; 64] {
    // SAFETY: both types are 64 bytes of plain integers, for which any bits are valid.
    unsafe { std::mem::transmute::<[__m256i; 2], [u8; 64]>(halves) }
}

#[inline]
fn halves_to_words(halves: [__m256i; 2]) -> [u64; 8] {
    // SAFETY: as for `halves_to_bytes`.
    unsafe { std::mem::transmute::<[__m256i; 2], [u64; 8]>(halves) }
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

/// The positions of the set bits, lowest first. A `Vec` trusts the length of a range, and so makes room only once.
#[inline]
fn each(mut mask: u64) -> impl Iterator<Item = usize> {
    (0..mask.count_ones()).map(move |_| {
        let position = mask.trailing_zeros() as usize % 64;
        mask &= mask.wrapping_sub(1);
        position
    })
}
