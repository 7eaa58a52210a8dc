//! Each rule of the flow and each erratum, as a few bytes of code, a few packets and the addresses that Intel's manual
//! says ran.

use crate::support::Scratch;

const START: u64 = 0x1000;

/// Words are packets.
/// A number after a colon is an offset into the code; a word of hexadecimal digits stands for itself.
fn assemble(packets: &str) -> Vec<u8> {
    let hex = |text: &str| {
        (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect::<Vec<u8>>()
    };
    let packet = |word: &str| {
        let (name, argument) = word.split_once(':').unwrap_or((word, ""));
        let with_ip = |header: u8| match argument.parse::<u64>() {
            Ok(offset) => [&[header | 0x60], &(START + offset).to_le_bytes()[..6]].concat(),
            Err(_) => vec![header],
        };
        let results = argument.chars().fold(1_u64, |bits, result| bits << 1 | u64::from(result == 'T'));
        match name {
            "psb" => [0x02, 0x82].repeat(8),
            "psbend" => vec![0x02, 0x23],
            "ovf" => vec![0x02, 0xf3],
            "x64" => vec![0x99, 0x01],
            "x32" => vec![0x99, 0x02],
            "begin" => vec![0x99, 0x21],
            "abort" => vec![0x99, 0x22],
            "commit" => vec![0x99, 0x20],
            "pip" => hex("0243000a00000000"),
            "tip" => with_ip(0x0d),
            "pge" => with_ip(0x11),
            "pgd" => with_ip(0x01),
            "fup" => with_ip(0x1d),
            "tnt" if argument.len() <= 6 => vec![(results << 1) as u8],
            "tnt" => [&[0x02, 0xa3], &results.to_le_bytes()[..6]].concat(),
            _ => hex(word),
        }
    };
    packets.split_whitespace().flat_map(packet).collect()
}

/// The offsets that ran, and the causes of any gaps.
fn decode(code: &str, packets: &str, flags: &str) -> (Vec<u64>, Vec<String>) {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("code"), assemble(code)).unwrap();
    std::fs::write(scratch.path("trace"), assemble(&format!("psb psbend x64 pge:0 {packets}"))).unwrap();
    let input = format!("--raw trace --map code:0:0x100:{START} {flags}");
    let listing = scratch.sh(&format!("ptscope script --show addresses {input}")).succeeded().stdout;
    let offsets: Vec<u64> = listing.lines().map(|line| u64::from_str_radix(line, 16).unwrap() - START).collect();
    let report = scratch.report(&input);
    assert_eq!(report.instructions(), offsets.len() as u64);
    (offsets, report.list("gaps").iter().map(|gap| gap["cause"].as_str().unwrap().to_owned()).collect())
}

#[test]
fn each_rule_of_the_flow_gives_its_addresses() {
    let cases: [(&str, &str, &str, &[u64]); 20] = [
        ("a compressed return", "e802000000 0f05 c3", "tnt:T pgd", &[0, 7, 5]),
        ("a return that is not", "e802000000 0f05 c3", "tip:5 pgd", &[0, 7, 5]),
        ("a call to the next instruction", "e802000000 0f05 e800000000 58 c3", "tnt:T pgd", &[0, 7, 12, 13, 5]),
        ("a deferred target", "7400 ffe0 90 7400 0f05", "tnt:NT tip:5 pgd", &[0, 2, 5, 7]),
        ("a long TNT", "75fe 0f05", "tnt:TTTTTTTN pgd", &[0, 0, 0, 0, 0, 0, 0, 0, 2]),
        ("an interrupt and its return", "90 90 0f05 48cf", "fup:1 tip:4 tip:1 pgd", &[0, 4, 1, 2]),
        ("a software interrupt", "90 cd80 0f05", "fup:1 pgd pge:3 pgd", &[0, 3]),
        ("a PSB within a block", "90 90 0f05", "psb x64 fup:1 psbend pgd", &[0, 1, 2]),
        ("a transaction", "c7f804000000 0f01d5 90 0f05", "begin fup:0 commit fup:6 pgd", &[0, 6, 9, 10]),
        ("an aborted one", "c7f804000000 90 90 90 90 0f05", "begin fup:0 abort fup:7 tip:10 pgd", &[0, 6, 10]),
        (
            "PTWRITE in a loop without packets",
            "f30faee0 ebfa",
            "029201000000 fup:0 029202000000 fup:0 fup:4 pgd",
            &[0, 4, 0],
        ),
        ("power events", "90 f4 0f05", "02c22000000000000000 02220020 02e2 fup:2 02a20000000000 pgd", &[0, 1, 2]),
        (
            "a PEBS block, whose items look like results",
            "7400 0f05",
            "026384 0c01020304 1405060708 0233 tnt:N pgd",
            &[0, 2],
        ),
        (
            "event trace",
            "fb 90 0f05 48cf",
            "9905 fup:1 0253000000000000000000 0213010e fup:1 tip:4 02130200 tip:1 pgd",
            &[0, 4, 1, 2],
        ),
        ("a far jump to 32-bit code", "ff28 40 40 0f34", "x32 tip:2 pgd", &[0, 2, 3, 4]),
        (
            "FRED and user interrupts",
            "0f05 f20f01ca f30f01ca f30f01ec 0f05",
            "tip:2 tip:6 tip:10 tip:14 pgd",
            &[0, 2, 6, 10, 14],
        ),
        ("JMPABS", "d500a10c10000000000000 90 0f05", "tip:12 pgd", &[0, 12]),
        ("a filter's edge at a direct and a conditional branch", "eb40 7440", "pgd:66 pge:2 pgd:68", &[0, 2]),
        ("a write to CR3 that ends the trace", "0f22d8 90 0f05", "pgd", &[0]),
        ("and one that does not", "0f22d8 90 480f07", "pip pgd", &[0, 3, 4]),
    ];
    for (rule, code, packets, expected) in cases {
        assert_eq!(decode(code, packets, ""), (expected.to_vec(), vec![]), "{rule}");
    }
}

#[test]
fn each_loss_is_a_gap_and_decoding_resumes_at_the_next_address() {
    let cases: [(&str, &str, &str, &[u64]); 6] = [
        ("overflow", "7400 90 90 0f05", "tnt:N ovf 5901 fup:3 pgd", &[0, 3, 4]),
        ("overflow", "7400 90 90 0f05", "tnt:N ovf pge:3 pgd", &[0, 3, 4]),
        ("unknown-instruction", "90 06 0f05", "tip:2 pgd", &[0, 2]),
        ("code-mismatch", "7400 0f05", "tip:2 pgd", &[2]),
        // That TIP may have been deferred.
        ("code-mismatch", "ebfe 0f05", "tnt:T tip:2 pgd pge:2 pgd", &[2]),
        ("corrupt", "7400 0f05", "tnt:N 02ff tnt:T psb x64 fup:2 psbend pgd", &[0, 2]),
    ];
    for (cause, code, packets, expected) in cases {
        assert_eq!(decode(code, packets, ""), (expected.to_vec(), vec![cause.to_owned()]), "{packets}");
    }
}

#[test]
fn each_erratum_is_worked_around_on_its_processors_alone() {
    let cases: [(&str, &str, &str, &str, &[u64]); 9] = [
        ("BDM70", "6/0x4f", "0f05 0f05", "pgd psb x64 fup:90 psbend pge:2 pgd", &[0, 2]),
        ("BDM64", "6/0x3d", "7403 90 ffd0 90 0f05", "tnt:N abort fup:5 tip:6 pgd", &[0, 6]),
        ("SKD007", "6/0x5e", "7400 90 0f05", "tnt:N f7 ovf fup:3 pgd", &[0, 3]),
        ("SKD010", "6/0x5e", "7400 90 0f05", "tnt:N ovf tnt:T tip:3 pgd", &[0, 3]),
        ("SKD022", "6/0x55", "90 0f01c3", "fup:1 pgd", &[0, 1]),
        ("SKL014", "6/0x55 --range 0x1000:2", "eb00 0f05", "pgd", &[0]),
        ("SKZ84", "6/0x55", "7400 0f05", "02730101010100 06 tnt:N pgd", &[0, 2]),
        ("APL12", "6/0x5f", "7400 90 0f05", "tnt:N ovf fup:2 pge:3 pgd", &[0, 3]),
        ("Goldmont's late FUP", "6/0x5c", "90 ffe0 0f05", "fup:3 pgd", &[0]),
    ];
    for (erratum, model, code, packets, expected) in cases {
        let gaps = if packets.contains("ovf") { vec!["overflow".to_owned()] } else { vec![] };
        let right = (expected.to_vec(), gaps);
        assert_eq!(decode(code, packets, &format!("--cpu-model {model}")), right, "{erratum}");
        assert_ne!(decode(code, packets, "--cpu-model 6/0x7a"), right, "{erratum}");
    }
    // APL11's stray TIP.PGD needs no help.
    assert_eq!(decode("7400 0f05", "tnt:N ovf pgd:2 pge:2 pgd", "").0, [0, 2]);
}
