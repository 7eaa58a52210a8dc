//! Scans the common packets (PAD, short TNT, TIP, MTC and short CYC) 64 bytes at a time.
//!
//! A first loop over some windows appends their TNT bits, and lists where the TIPs and timing packets are. Further loops
//! then take those lists. So no loop has a few rounds of unforeseeable number, which would cost a misprediction.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::PsbPeriod;
use super::timing::{self, MTC};
use crate::pt::clock::Clock;
use crate::pt::packet::Ip;
use crate::units::Address;

const WINDOW: usize = 64;
/// The bytes that are examined, and room to load a payload of eight from any of them.
type Window = [u8; WINDOW + 8];
/// The bytes of so many windows are listed at a time.
const BATCH: usize = 32 * WINDOW;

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
    pub(super) fn scan(
        self,
        bytes: &[u8],
        batch: &mut Batch,
        last_ip: &mut u64,
        clock: &mut Clock,
        out: &mut PsbPeriod,
    ) -> usize {
        // SAFETY: `self` exists only where `detect` found every feature that `scan` enables.
        unsafe {
            // Most traces have no CYC, and many a payload looks like one. The first is left to the scalar parser.
            match clock.now().cycles {
                0 => scan::<false>(bytes, batch, last_ip, clock, out),
                _ => scan::<true>(bytes, batch, last_ip, clock, out),
            }
        }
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
    timing: u64,
    /// How many bytes come before the first packet of another kind.
    length: u32,
    /// The bytes of the next window that belong to the last packet.
    overhang: u64,
}

/// The offsets of some packets in a batch, in order.
#[derive(Clone, Debug)]
struct Offsets {
    /// Eight are written at a time.
    all: [u16; BATCH + 8],
}

/// For each byte, the positions of its set bits.
static SET_BITS: [[u16; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        let (byte, bit) = (index / 8, index % 8);
        if byte >> bit & 1 != 0 {
            table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u16;
        }
        index += 1;
    }
    table
};

impl Offsets {
    /// Writes those of a window's `headers` after the first `count`, and returns the new count.
    #[inline(always)]
    fn append(&mut self, count: usize, window: usize, headers: u64) -> usize {
        let room: &mut [u16; WINDOW + 8] =
            self.all[count..].first_chunk_mut().expect("a byte starts one packet at most");
        let mut added = 0;
        for (word, byte) in headers.to_le_bytes().into_iter().enumerate() {
            // SAFETY: every x86-64 processor has SSE2. The load and the store are of 16 bytes, which need no alignment,
            // and `added` is at most 56.
            unsafe {
                let first = _mm_add_epi16(_mm_set1_epi16(window as i16), _mm_set1_epi16(8 * word as i16));
                let offsets = _mm_add_epi16(first, _mm_loadu_si128(SET_BITS[usize::from(byte)].as_ptr().cast()));
                _mm_storeu_si128(room.as_mut_ptr().add(added).cast(), offsets);
            }
            added += byte.count_ones() as usize;
        }
        count + added
    }
}

/// What the first loop leaves for the others.
#[derive(Clone, Debug)]
pub(super) struct Batch {
    /// A copy of the bytes, which any offset can index without a check.
    bytes: [u8; BATCH + 16],
    /// For each eight bytes, the bits that have an ordinal, those of the first byte highest; and the ordinal after them.
    masks: [u64; BATCH / 8],
    ends: [u32; BATCH / 8],
    tips: Offsets,
    timing: Offsets,
}

impl Default for Batch {
    fn default() -> Batch {
        let none = Offsets { all: [0; _] };
        Batch { bytes: [0; _], masks: [0; _], ends: [0; _], tips: none.clone(), timing: none }
    }
}

impl Batch {
    /// The header of the packet at `offset`, the eight bytes after that, and how many TNT bits and items precede it.
    #[inline(always)]
    fn packet(&self, offset: u16) -> (u8, u64, u32) {
        let offset = usize::from(offset) % BATCH;
        let ordinal = self.ends[offset / 8] - (self.masks[offset / 8] << (offset % 8 * 8)).count_ones();
        (self.bytes[offset], word_at(&self.bytes, offset + 1), ordinal)
    }
}

#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn scan<const HAS_CYC: bool>(
    bytes: &[u8],
    batch: &mut Batch,
    last_ip: &mut u64,
    clock: &mut Clock,
    out: &mut PsbPeriod,
) -> usize {
    let mut used = 0;
    loop {
        out.reserve(BATCH);
        let first_item = out.end().item;
        let Listed { length, tips, timing } = list::<HAS_CYC>(&bytes[used..], batch, out);
        push_tips(batch, tips, first_item, last_ip, out);
        push_times::<HAS_CYC>(batch, timing, clock, out);
        used += length;
        if length < BATCH {
            return used;
        }
    }
}

/// How many bytes a batch has taken, and how many packets it has listed.
struct Listed {
    length: usize,
    tips: usize,
    timing: usize,
}

#[inline(never)]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn list<const HAS_CYC: bool>(bytes: &[u8], batch: &mut Batch, out: &mut PsbPeriod) -> Listed {
    let (mut listed, mut overhang) = (Listed { length: 0, tips: 0, timing: 0 }, 0);
    for start in (0..BATCH).step_by(WINDOW) {
        let Some(window): Option<&Window> = bytes[start..].first_chunk() else { break };
        batch.bytes[start..][..window.len()].copy_from_slice(window);
        let halves = [load(window, 0), load(window, 32)];
        let headers = find_headers::<HAS_CYC>(halves, window, overhang);
        let masks = halves_to_words([bit_masks(halves[0], 0, &headers), bit_masks(halves[1], 1, &headers)]);
        let mut groups = [(0, 0); WINDOW / 8];
        for word in 0..WINDOW / 8 {
            groups[word] = (_pext_u64(word_at(window, 8 * word).swap_bytes(), masks[word]), masks[word].count_ones());
        }
        batch.masks[start / 8..][..WINDOW / 8].copy_from_slice(&masks);
        batch.ends[start / 8..][..WINDOW / 8].copy_from_slice(&out.push_bits(groups));
        listed.tips = batch.tips.append(listed.tips, start, headers.tip);
        listed.timing = batch.timing.append(listed.timing, start, headers.timing);
        if (headers.length as usize) < WINDOW {
            return Listed { length: start + headers.length as usize, ..listed };
        }
        overhang = headers.overhang;
        listed.length = start + WINDOW + overhang.count_ones() as usize;
    }
    listed
}

#[inline(never)]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn push_tips(batch: &Batch, count: usize, first_item: u32, last_ip: &mut u64, out: &mut PsbPeriod) {
    let mut ip = *last_ip;
    let mut item = first_item;
    out.push_tips(
        &batch.tips.all[..count],
        #[inline(always)]
        |&offset| {
            let (header, payload, ordinal) = batch.packet(offset);
            ip = Ip { form: header >> 5, payload }.expand(ip);
            item += 1;
            (ordinal + 1 - item, Address(ip))
        },
    );
    *last_ip = ip;
}

#[inline(never)]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn push_times<const HAS_CYC: bool>(batch: &Batch, count: usize, clock: &mut Clock, out: &mut PsbPeriod) {
    timing::push_times::<HAS_CYC, _>(&batch.timing.all[..count], |&offset| batch.packet(offset), clock, out);
}

/// The top bit of each byte.
#[inline]
#[target_feature(enable = "avx2")]
fn tops(low: __m256i, high: __m256i) -> u64 {
    u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
}

/// Bit `7 - SHIFT` of each byte.
#[inline]
#[target_feature(enable = "avx2")]
fn bits<const SHIFT: i32>([low, high]: [__m256i; 2]) -> u64 {
    tops(_mm256_slli_epi16::<SHIFT>(low), _mm256_slli_epi16::<SHIFT>(high))
}

#[inline]
#[target_feature(enable = "avx2")]
fn equal([low, high]: [__m256i; 2], byte: u8) -> u64 {
    let byte = _mm256_set1_epi8(byte as i8);
    tops(_mm256_cmpeq_epi8(low, byte), _mm256_cmpeq_epi8(high, byte))
}

/// The payloads of those `headers` that have 2, 3, 5, 7 and 9 bytes or more, as `reach` marks them.
#[inline(always)]
fn covered_by(headers: u64, reach: [u64; 5]) -> u128 {
    let of = |index: usize| u128::from(reach[index] & headers);
    let pairs = of(2) << 3 | of(3) << 5 | of(4) << 7;
    of(0) << 1 | of(1) << 2 | pairs | pairs << 1
}

/// Treats every byte as a header, then drops those that lie in another's payload until nothing
/// changes. A header only affects later bytes, so the fixed point is the true parse.
#[inline]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn find_headers<const HAS_CYC: bool>(halves: [__m256i; 2], window: &Window, overhang: u64) -> Headers {
    let bit0 = bits::<7>(halves);
    let reach9 = equal(halves, 0xcd);
    let reach7 = reach9 | equal(halves, 0x6d) | equal(halves, 0x8d);
    let reach5 = reach7 | equal(halves, 0x4d);
    let tip = reach5 | equal(halves, 0x2d);
    let mtc = equal(halves, MTC);
    let cyc = if HAS_CYC { bit0 & bits::<6>(halves) } else { 0 };
    let cyc2 = cyc & bits::<5>(halves);
    let next_bit0 = bit0 >> 1 | u64::from(window[WINDOW]) << 63;
    let cyc3 = cyc2 & next_bit0;
    let longer_cyc = cyc3 & (next_bit0 >> 1 | u64::from(window[WINDOW + 1]) << 63);

    let reach = [tip | mtc | cyc2, tip | cyc3, reach5, reach7, reach9];
    let mut payload = overhang;
    for _ in 0..if HAS_CYC { 4 } else { 2 } {
        payload = overhang | covered_by(!payload, reach) as u64;
    }
    let mut covered = covered_by(!payload, reach);
    while overhang | covered as u64 != payload {
        payload = overhang | covered as u64;
        covered = covered_by(!payload, reach);
    }

    let other = bit0 & !(tip | mtc | cyc) | equal(halves, 0x02) | longer_cyc;
    let length = (!payload & other).trailing_zeros();
    let headers = _bzhi_u64(!payload, length);
    Headers {
        tnt: headers & !bit0,
        tip: headers & tip,
        timing: headers & (mtc | cyc),
        length,
        overhang: (covered >> 64) as u64,
    }
}

/// For each TNT in one `half` of a window, the bits between its stop bit and bit 0. A TIP gives bit 0 for its ordinal,
/// and other bytes nothing. The bytes of each word are then reversed, so that the oldest bit is highest.
#[inline]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn bit_masks(bytes: __m256i, half: usize, headers: &Headers) -> __m256i {
    let by_low_nibble = _mm_setr_epi8(0, 0, 0, 0, 2, 2, 2, 2, 6, 6, 6, 6, 6, 6, 6, 6);
    let by_high_nibble = _mm_setr_epi8(0, 14, 30, 30, 62, 62, 62, 62, 126, 126, 126, 126, 126, 126, 126, 126);
    let reversed = _mm_setr_epi8(7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8);
    let tnt = _mm256_and_si256(look_up_nibbles(bytes, by_low_nibble, by_high_nibble), spread(headers.tnt, half));
    _mm256_shuffle_epi8(_mm256_sub_epi8(tnt, spread(headers.tip, half)), _mm256_broadcastsi128_si256(reversed))
}

/// For each byte, the greater of what the tables have for its two nibbles.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up_nibbles(bytes: __m256i, by_low: __m128i, by_high: __m128i) -> __m256i {
    let nibble = _mm256_set1_epi8(15);
    let low = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(by_low), _mm256_and_si256(bytes, nibble));
    let high = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), nibble);
    _mm256_max_epu8(low, _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(by_high), high))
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
fn halves_to_words(halves: [__m256i; 2]) -> [u64; 8] {
    // SAFETY: both types are 64 bytes of plain integers, for which any bits are valid.
    unsafe { std::mem::transmute::<[__m256i; 2], [u64; 8]>(halves) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(window: &Window, offset: usize) -> __m256i {
    let bytes = &window[offset..offset + 32];
    // SAFETY: `bytes` is 32 readable bytes, and this load needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

#[inline(always)]
fn word_at(bytes: &[u8], offset: usize) -> u64 {
    bytes[offset..].first_chunk().map_or(0, |&word| u64::from_le_bytes(word))
}
