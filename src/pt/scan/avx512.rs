//! Scans the common packets (PAD, short TNT, TIP, MTC and short CYC) with the byte permutes of AVX-512.
//!
//! A first loop finds the packets of some windows. A second turns them into TNT bits and TIPs, and lists the timing
//! packets for a third. As one loop, the chain of permutes would be too long to overlap with the next window's.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::period::End;
use super::timing::{self, MTC};
use super::{PsbPeriod, ScanItem, avx2};
use crate::pt::clock::Clock;
use crate::pt::packet::Ip;

const WINDOW: usize = 64;
/// Packets that start within so many bytes of a window end in it, and so does the offset of the next. A TIP has up to
/// nine bytes.
const STRIDE: usize = WINDOW - 9;
/// So many windows are taken at a time.
const WINDOWS: usize = 32;
const BATCH: usize = WINDOWS * STRIDE;
/// A vector holds so many words.
const WORDS: usize = 8;
/// The lowest byte of each word.
const LOW_BYTES: u64 = 0x0101_0101_0101_0101;

/// A vector whose byte `$index` is `$value`.
macro_rules! bytes {
    (|$index:ident| $value:expr) => {
        const {
            let (mut bytes, mut $index) = ([0_u8; WINDOW], 0_usize);
            while $index < WINDOW {
                bytes[$index] = $value as u8;
                $index += 1;
            }
            // SAFETY: both types are 64 bytes of plain integers.
            unsafe { std::mem::transmute::<[u8; WINDOW], __m512i>(bytes) }
        }
    };
}

const fn words(words: [u64; WORDS]) -> __m512i {
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { std::mem::transmute::<[u64; WORDS], __m512i>(words) }
}

const ZERO: __m512i = words([0; WORDS]);
const BYTE_NUMBERS: __m512i = bytes!(|index| index);
const WORD_OF_BYTE: __m512i = bytes!(|index| index / 8);
const BYTE_OF_WORD: __m512i = bytes!(|index| index % 8);

/// Proof that this processor has the instructions used here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Available(pub(super) avx2::Available);

impl Available {
    pub fn detect() -> Option<Available> {
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2");
        avx2::Available::detect().filter(|_| present).map(Available)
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
            match clock.now().cycles {
                0 => scan::<false>(bytes, batch, last_ip, clock, out),
                _ => scan::<true>(bytes, batch, last_ip, clock, out),
            }
        }
    }
}

/// A window and its packets. Byte N of `offsets` and `headers` belongs to packet N; PADs follow the last.
#[derive(Clone, Copy, Debug)]
struct Packets {
    bytes: __m512i,
    offsets: __m512i,
    headers: __m512i,
}

/// What each loop leaves for the next.
#[derive(Clone, Debug)]
pub(super) struct Batch {
    windows: [Packets; WINDOWS],
    /// A timing packet's first four bytes, and above those its ordinal.
    timing: [u64; BATCH + WORDS],
}

impl Default for Batch {
    fn default() -> Batch {
        Batch { windows: [Packets { bytes: ZERO, offsets: ZERO, headers: ZERO }; _], timing: [0; _] }
    }
}

#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
fn scan<const HAS_CYC: bool>(
    bytes: &[u8],
    batch: &mut Batch,
    last_ip: &mut u64,
    clock: &mut Clock,
    out: &mut PsbPeriod,
) -> usize {
    let mut used = 0;
    loop {
        let (windows, length) = find_packets::<HAS_CYC>(&bytes[used..], &mut batch.windows);
        // A TIP has three bytes at least.
        let end = out.end_with_room(BATCH, BATCH / 3 + 1 + WORDS);
        let count = push_flow(&batch.windows[..windows], &mut batch.timing, last_ip, end);
        let read = |&packet: &u64| (packet as u8, packet >> 8, (packet >> 32) as u32);
        timing::push_times::<HAS_CYC, _>(&batch.timing[..count], read, clock, out);
        used += length;
        if length < BATCH {
            return used;
        }
    }
}

/// The length of a packet by its first byte; zero for those that are left to the scalar parser.
const fn length_of(header: usize) -> u8 {
    match header as u8 {
        MTC => 2,
        0x2d | 0x4d | 0x6d | 0x8d | 0xcd => 1 + Ip::LENGTHS[header >> 5],
        _ => 0,
    }
}

/// The length that a packet would have, if it started at each byte.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn lengths<const HAS_CYC: bool>(bytes: __m512i) -> __m512i {
    let bit = |bit: u8| _mm512_test_epi8_mask(bytes, splat(1 << bit));
    let odd = [bytes!(|index| length_of(2 * index + 1)), bytes!(|index| length_of(2 * index + 129))];
    let of_odd = _mm512_maskz_permutex2var_epi8(bit(0), odd[0], _mm512_srli_epi16::<1>(bytes), odd[1]);
    let is_tnt_or_pad = !bit(0) & _mm512_cmpneq_epi8_mask(bytes, splat(0x02));
    let mut lengths = _mm512_mask_mov_epi8(of_odd, is_tnt_or_pad, splat(1));
    if HAS_CYC {
        let one = bit(0) & bit(1);
        let two = one & bit(2);
        let three = two & bit(0) >> 1;
        for (cycs, length) in [(one, 1), (two, 2), (three, 3), (three & bit(0) >> 2, 0)] {
            lengths = _mm512_mask_mov_epi8(lengths, cycs, splat(length));
        }
    }
    _mm512_maskz_mov_epi8((1 << STRIDE) - 1, lengths)
}

/// Returns how many of `windows` it has filled, and how many bytes their packets take.
///
/// Each byte points to where the next packet would start. Following those pointers twice over, again and again, gives
/// the offset of every packet in six steps. A length of zero holds the chain where it is.
#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
fn find_packets<const HAS_CYC: bool>(trace: &[u8], windows: &mut [Packets; WINDOWS]) -> (usize, usize) {
    let (mut first, mut length) = (ZERO, 0);
    for (index, packets) in windows.iter_mut().enumerate() {
        let Some(window) = trace[index * STRIDE..].first_chunk::<WINDOW>() else { return (index, length) };
        // SAFETY: `window` is 64 readable bytes, and this load needs no alignment.
        let bytes = unsafe { _mm512_loadu_si512(window.as_ptr().cast()) };
        let lengths = lengths::<HAS_CYC>(bytes);
        let (mut next, mut offsets) = (_mm512_add_epi8(BYTE_NUMBERS, lengths), first);
        for step in 0..WINDOW.ilog2() {
            let moves = _mm512_test_epi8_mask(BYTE_NUMBERS, splat(1 << step));
            offsets = _mm512_mask_permutexvar_epi8(offsets, moves, offsets, next);
            next = pick(next, next);
        }
        let headers = pick(offsets, _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(lengths, lengths), bytes));
        *packets = Packets { bytes, offsets, headers };
        let end = pick(first, next);
        let reached = usize::from(low_word(end) as u8);
        length = index * STRIDE + reached;
        if reached < STRIDE {
            return (index + 1, length);
        }
        first = _mm512_sub_epi8(end, splat(STRIDE as u8));
    }
    (WINDOWS, length)
}

/// The ordinal of each packet of a window, in two parts, since the whole does not fit a byte.
#[derive(Clone, Copy)]
struct Ordinals {
    /// A word for every eight packets: that of the first.
    of_word: __m512i,
    /// A byte for each packet: how far it is past that.
    in_word: __m512i,
}

/// Up to eight packets of one kind, a word for each. Those past the last have a header of zero.
struct Eight {
    header: __m512i,
    payload: __m512i,
    ordinal: __m512i,
}

/// The packets of a window that `kind` has a bit for.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,popcnt")]
fn by_eights(packets: &Packets, ordinals: Ordinals, kind: u64, mut take: impl FnMut(usize, Eight)) {
    // The last byte belongs to no packet.
    let numbers = _mm512_mask_compress_epi8(splat(WINDOW as u8 - 1), kind, BYTE_NUMBERS);
    let mut first = 0;
    // The first round is made even without a packet, which spares a branch that is hard to predict.
    loop {
        let number = pick(_mm512_add_epi8(WORD_OF_BYTE, splat(first as u8)), numbers);
        let own = |bytes| _mm512_maskz_permutexvar_epi8(LOW_BYTES, number, bytes);
        let payload_at = _mm512_add_epi8(pick(number, packets.offsets), bytes!(|index| index % 8 + 1));
        let of_word = _mm512_permutexvar_epi64(_mm512_srli_epi64::<3>(number), ordinals.of_word);
        let ordinal = _mm512_add_epi64(of_word, own(ordinals.in_word));
        take(first, Eight { header: own(packets.headers), payload: pick(payload_at, packets.bytes), ordinal });
        first += WORDS;
        if first >= kind.count_ones() as usize {
            return;
        }
    }
}

/// Appends the TNT bits and the TIPs. Lists the timing packets, and returns their number.
#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
fn push_flow(windows: &[Packets], timing: &mut [u64], last_ip: &mut u64, end: End<'_>) -> usize {
    let mut bits = Bits { recent: word(*end.recent), length: word((*end.length).into()) };
    let (mut ip, mut items, mut times) = (word(*last_ip), *end.item_count, 0);
    for packets in windows {
        let odd = _mm512_test_epi8_mask(packets.headers, splat(1));
        let tips = _mm512_cmpeq_epi8_mask(_mm512_and_si512(packets.headers, splat(0x1f)), splat(0x0d));
        let ordinals = bits.push(packets.headers, !odd, tips, end.bits);
        by_eights(packets, ordinals, tips, |first, tips| {
            let addresses = expand(&tips, ip);
            ip = last_word(addresses);
            let item = _mm512_add_epi64(word((items + first) as u64), words([0, 1, 2, 3, 4, 5, 6, 7]));
            store_tips(addresses, _mm512_sub_epi64(tips.ordinal, item), &mut end.items[items + first..]);
        });
        items += tips.count_ones() as usize;
        by_eights(packets, ordinals, odd & !tips, |first, Eight { header, payload, ordinal }| {
            let packet = _mm512_or_si512(header, _mm512_slli_epi32::<8>(payload));
            let entries = _mm512_mask_mov_epi32(_mm512_slli_epi64::<32>(ordinal), 0x5555, packet);
            // SAFETY: the slice is 64 writable bytes of plain integers, and this store needs no alignment.
            unsafe { _mm512_storeu_si512(timing[times + first..][..WORDS].as_mut_ptr().cast(), entries) };
        });
        times += (odd & !tips).count_ones() as usize;
    }
    (*end.recent, *end.length) = (low_word(bits.recent), low_word(bits.length) as u32);
    (*last_ip, *end.item_count) = (low_word(ip), items);
    times
}

/// The end of a period's bits. All words of each vector are the same.
struct Bits {
    recent: __m512i,
    length: __m512i,
}

impl Bits {
    /// Appends the bits of the TNTs among `headers`, and a one for each TIP.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2")]
    fn push(&mut self, headers: __m512i, tnts: u64, tips: u64, out: &mut [u8]) -> Ordinals {
        // A TNT's upper six bits say where its stop bit is.
        let upper = _mm512_srli_epi16::<2>(headers);
        let counts = _mm512_maskz_permutexvar_epi8(tnts, upper, bytes!(|index| (2 * index + 1).ilog2()));
        let masks = pick(upper, bytes!(|index| (1 << (2 * index + 1).ilog2()) - 1));
        let values = _mm512_maskz_mov_epi8(tnts, _mm512_and_si512(_mm512_srli_epi16::<1>(headers), masks));
        let [counts, values] = [counts, values].map(|each| _mm512_mask_mov_epi8(each, tips, splat(1)));
        let mut in_word = _mm512_slli_epi64::<8>(counts);
        in_word = _mm512_add_epi8(in_word, _mm512_slli_epi64::<8>(in_word));
        in_word = _mm512_add_epi8(in_word, _mm512_slli_epi64::<16>(in_word));
        in_word = _mm512_add_epi8(in_word, _mm512_slli_epi64::<32>(in_word));

        // Each word takes in the bits of all the words before it, as far as they fit.
        let (mut recent, own) = join_bytes(values, counts);
        let mut count = own;
        let mut join = |earlier: &dyn Fn(__m512i) -> __m512i| {
            recent = _mm512_or_si512(_mm512_sllv_epi64(earlier(recent), count), recent);
            count = _mm512_add_epi64(earlier(count), count);
        };
        join(&|words| _mm512_alignr_epi64::<7>(words, ZERO));
        join(&|words| _mm512_alignr_epi64::<6>(words, ZERO));
        join(&|words| _mm512_alignr_epi64::<4>(words, ZERO));
        let recent = _mm512_or_si512(_mm512_sllv_epi64(self.recent, count), recent);
        let ends = _mm512_add_epi64(self.length, count);
        let of_word = _mm512_sub_epi64(ends, own);

        // Each word gives the bytes that it completes. The last gives its unfinished byte too.
        let written = _mm512_add_epi64(_mm512_and_si512(of_word, word(7)), own);
        let aligned = _mm512_shuffle_epi8(_mm512_rorv_epi64(recent, written), bytes!(|index| index ^ 7));
        let whole_bytes = _mm512_shuffle_epi8(_mm512_srli_epi64::<3>(written), bytes!(|index| index & 8));
        let kept = _mm512_cmplt_epu8_mask(BYTE_OF_WORD, whole_bytes) | 0xff << 56;
        let room = &mut out[low_word(self.length) as usize / 8..][..WINDOW];
        // SAFETY: `room` is 64 writable bytes, and this store needs no alignment.
        unsafe { _mm512_storeu_si512(room.as_mut_ptr().cast(), _mm512_maskz_compress_epi8(kept, aligned)) };
        *self = Bits { recent: last_word(recent), length: last_word(ends) };
        Ordinals { of_word, in_word }
    }
}

/// Each byte of `values` has so many bits as `counts` says. Gives those of each word end to end, the first byte's
/// highest, and their number.
#[inline]
#[target_feature(enable = "avx512bw")]
fn join_bytes(values: __m512i, counts: __m512i) -> (__m512i, __m512i) {
    macro_rules! join_halves {
        ($pair:expr, $low:expr, $bits:literal, $right:ident, $left:ident) => {{
            let (values, counts) = $pair;
            let later = $right::<$bits>(counts);
            let joined = _mm512_or_si512($left(_mm512_and_si512(values, word($low)), later), $right::<$bits>(values));
            (joined, _mm512_add_epi64(_mm512_and_si512(counts, word($low)), later))
        }};
    }
    let pairs = join_halves!((values, counts), 0x00ff_00ff_00ff_00ff, 8, _mm512_srli_epi16, _mm512_sllv_epi16);
    let fours = join_halves!(pairs, 0x0000_ffff_0000_ffff, 16, _mm512_srli_epi32, _mm512_sllv_epi32);
    join_halves!(fours, 0xffff_ffff, 32, _mm512_srli_epi64, _mm512_sllv_epi64)
}

/// The addresses of `tips`. Each bit that one leaves out comes from the last that had it, or else from `last_ip`.
#[inline]
#[target_feature(enable = "avx512f")]
fn expand(tips: &Eight, last_ip: __m512i) -> __m512i {
    let by_form = |table| _mm512_permutexvar_epi64(_mm512_srli_epi64::<5>(tips.header), words(table));
    let (mut known, sign_bits) = (by_form(Ip::REPLACED), by_form(Ip::SIGN_BITS));
    let mut ips = _mm512_srav_epi64(_mm512_sllv_epi64(tips.payload, sign_bits), sign_bits);
    let mut fill = |earlier: &dyn Fn(__m512i) -> __m512i| {
        ips = select(known, ips, earlier(ips));
        known = _mm512_or_si512(known, earlier(known));
    };
    fill(&|words| _mm512_alignr_epi64::<7>(words, ZERO));
    fill(&|words| _mm512_alignr_epi64::<6>(words, ZERO));
    fill(&|words| _mm512_alignr_epi64::<4>(words, ZERO));
    select(known, ips, last_ip)
}

/// Writes eight TIPs, each with its address and the number of TNT bits before it.
#[inline]
#[target_feature(enable = "avx512f")]
fn store_tips(addresses: __m512i, bits: __m512i, items: &mut [ScanItem]) {
    let rest = _mm512_mask_mov_epi32(word(1 << 32), 0x5555, bits);
    let halves = [words([0, 8, 1, 9, 2, 10, 3, 11]), words([4, 12, 5, 13, 6, 14, 7, 15])];
    for (items, half) in items[..WORDS].chunks_exact_mut(WORDS / 2).zip(halves) {
        // SAFETY: four items are 64 bytes. `ScanItem` has C's layout: the address, 32 bits of count, and then a
        // `bool`, which gets a one.
        unsafe { _mm512_storeu_si512(items.as_mut_ptr().cast(), _mm512_permutex2var_epi64(addresses, half, rest)) };
    }
}

/// Byte N is the byte of `table` that byte N of `indexes` names.
#[inline]
#[target_feature(enable = "avx512vbmi")]
fn pick(indexes: __m512i, table: __m512i) -> __m512i {
    _mm512_permutexvar_epi8(indexes, table)
}

/// The bits of `set` where `mask` has a one, and otherwise those of `clear`.
#[inline]
#[target_feature(enable = "avx512f")]
fn select(mask: __m512i, set: __m512i, clear: __m512i) -> __m512i {
    _mm512_ternarylogic_epi64::<0xca>(mask, set, clear)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn splat(byte: u8) -> __m512i {
    _mm512_set1_epi8(byte as i8)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn word(word: u64) -> __m512i {
    _mm512_set1_epi64(word as i64)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn low_word(words: __m512i) -> u64 {
    _mm_cvtsi128_si64(_mm512_castsi512_si128(words)) as u64
}

/// The last word, in every word.
#[inline]
#[target_feature(enable = "avx512f")]
fn last_word(words: __m512i) -> __m512i {
    _mm512_permutexvar_epi64(word(7), words)
}
