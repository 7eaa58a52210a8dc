use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::pt::clock::Rates;
use crate::pt::packet::PSB;
use crate::units::Address;
use crate::x86::Mode;

/// PSB, TSC, TMA, CBR, PSBEND.
fn start() -> Vec<u8> {
    [&PSB[..], &[0x19, 0, 0, 1, 0, 0, 0, 0, 0x02, 0x73, 0, 0, 0, 0, 0, 0x02, 0x03, 20, 0, 0x02, 0x23]].concat()
}

fn scanner(engine: Engine) -> Scanner {
    Scanner::new(
        engine,
        Dialect { errata: Errata::of(6, 0x5e), ..Dialect::default() },
        Clock::new(Rates { tsc_per_ctc: (100, 1), max_nonturbo_ratio: 20 }, 0, None),
        None,
    )
}

/// The events and TIPs that follow the opening PSB+.
fn scan(packets: &[&[u8]]) -> Vec<Result<TraceEvent, Address>> {
    let bytes = [start(), packets.concat()].concat();
    let mut scanner = scanner(Engine::Scalar);
    let mut period = PsbPeriod::default();
    scanner.scan(&bytes, &mut period);
    scanner.scan(&bytes, &mut period);
    let items = (0..).map_while(|item| period.item(Cursor { bit: 0, item }));
    items.map(|item| period.event(item).map(|(event, _)| event).ok_or_else(|| item.tip().unwrap())).collect()
}

fn at(address: u64) -> Position {
    Position::in_host(Address(address), Mode::Bits64)
}

#[test]
fn addresses_expand_against_the_last_one() {
    let items = scan(&[
        &[0x6d, 0x11, 0x22, 0x33, 0x44, 0x55, 0x86], // six bytes, sign-extended
        &[0x2d, 0xaa, 0xbb],                         // the low two
        &[0x01],                                     // TIP.PGD without an address keeps the last
        &[0x4d, 1, 2, 3, 4],                         // the low four
        &[0x8d, 1, 0, 0, 0, 0, 0],                   // the low six
    ]);
    let tip = |address| Err(Address(address));
    assert_eq!(
        items,
        [
            tip(0xffff_8655_4433_2211),
            tip(0xffff_8655_4433_bbaa),
            Ok(TraceEvent::Stop { to: None, after_paging: false }),
            tip(0xffff_8655_0403_0201),
            tip(0xffff_0000_0000_0001),
            Ok(TraceEvent::End),
        ]
    );
}

#[test]
fn a_fup_means_what_the_packet_before_it_says() {
    let fup: &[u8] = &[0x3d, 0x10, 0];
    let tip: &[u8] = &[0x2d, 0x20, 0];
    let pgd: &[u8] = &[0x01];
    let first = |packets: &[&[u8]]| scan(packets)[0];
    let leaves = |to, is_abort| Ok(TraceEvent::Async { from: Address(0x10), to, is_abort });
    assert_eq!(first(&[fup, &[0x00, 0x59, 1], tip]), leaves(Some(at(0x20)), false));
    assert_eq!(first(&[fup, pgd]), leaves(None, false));
    // A transaction begins, and aborts; a PTWRITE gives its address.
    assert_eq!(
        scan(&[&[0x99, 0x21], fup, tip])[..2],
        [Ok(TraceEvent::NonBranch(NonBranch::Fup(Address(0x10)))), Err(Address(0x20))]
    );
    assert_eq!(first(&[&[0x99, 0x22], fup, tip]), leaves(Some(at(0x20)), true));
    let wrote = NonBranch::Ptwrite { at: Some(Address(0x10)), value: 0x04030201 };
    assert_eq!(first(&[&[0x02, 0x92, 1, 2, 3, 4], fup, tip]), Ok(TraceEvent::NonBranch(wrote)));
    assert_eq!(scan(&[&[0x02, 0xf3], fup])[..2], [Ok(TraceEvent::Overflow), Ok(TraceEvent::Start(at(0x10)))]);
}

#[test]
fn after_bad_bytes_the_next_psb_is_found() {
    let events = scan(&[&[0x02, 0xff, 0x2d, 1, 2], &start()]);
    assert_eq!(events, [Ok(TraceEvent::Corrupt), Ok(TraceEvent::Sync(None))]);
}

/// Mostly the packets that the vector scanner reads, with payloads that look like headers.
fn packet() -> impl Strategy<Value = Vec<u8>> {
    let payload = |length: usize| {
        let headers = prop::sample::select(vec![0x02, 0x59, 0x2d, 0x4d, 0x6d, 0xcd, 0x07, 0x01, 0x00]);
        prop::collection::vec(prop_oneof![any::<u8>(), headers], length)
    };
    let with = move |header: u8, length| payload(length).prop_map(move |payload| [vec![header], payload].concat());
    let cyc = (any::<u8>(), prop::collection::vec(any::<u8>(), 0..4)).prop_map(|(first, rest)| {
        let more = |index: usize| u8::from(index < rest.len());
        let tail = rest.iter().enumerate().map(|(index, byte)| byte & !1 | more(index + 1));
        [first & !7 | more(0) << 2 | 3].into_iter().chain(tail).collect()
    });
    prop_oneof![
        200 => (2..128_u8).prop_map(|bits| vec![bits << 1]),
        20 => Just(vec![0]),
        60 => prop_oneof![with(0x2d, 2), with(0x4d, 4), with(0x6d, 6), with(0x8d, 6), with(0xcd, 8)],
        40 => with(0x59, 1),
        40 => cyc,
        4 => prop_oneof![with(0x31, 2), with(0x01, 0), with(0x19, 7), Just(vec![0x3d, 1, 2, 0x01]), Just(vec![0x07, 0x02, 0xf3, 0x3d, 1, 2]), Just(start())],
        1 => payload(2),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_vector_scanner_of_this_processor_equals_the_scalar_one(packets in prop::collection::vec(packet(), 0..600), repeats in 1..12_usize) {
        if Engine::vectors().next().is_none() {
            crate::testing::skip("this processor has no AVX2");
            return Ok(());
        }
        // Runs of plain packets that are longer than a batch, with and without CYC.
        let plain = |kinds: &[u8]| packets.iter().filter(|packet| kinds.contains(&(packet[0] & 3))).filter(|packet| packet.len() != 38).flatten().copied().collect::<Vec<_>>();
        let bytes = [start(), plain(&[0, 1, 2]).repeat(repeats), start(), packets.concat(), start(), plain(&[0, 2, 3]).repeat(repeats)].concat();
        for engine in Engine::vectors() {
            let mut scalar = scanner(Engine::Scalar);
            let mut vector = scanner(engine);
            let mut expected = PsbPeriod::default();
            let mut found = PsbPeriod::default();
            loop {
                scalar.scan(&bytes, &mut expected);
                vector.scan(&bytes, &mut found);
                prop_assert_eq!(&expected, &found);
                let last = expected.item(Cursor { bit: 0, item: expected.end().item - 1 }).unwrap();
                if expected.event(last).unwrap().0 == TraceEvent::End {
                    break;
                }
            }
        }
    }
}
