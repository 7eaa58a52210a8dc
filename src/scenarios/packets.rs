//! Encodes packets as the SDM defines them. It shares no code with the product, so it cannot share a mistake.

use super::program::Program;
use super::text::number;

const PSBEND: [u8; 2] = [0x02, 0x23];
const SHORT_TNT_BITS: usize = 6;

pub struct Encoder<'a> {
    pub program: &'a Program,
    /// How many PADs precede each PSB.
    pub padding: usize,
}

impl Encoder<'_> {
    /// `words` are packets, or `(` and `)*COUNT` around some that repeat.
    pub fn encode(&self, words: &[&str]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut group_starts = Vec::new();
        for &word in words {
            if word == "(" {
                group_starts.push(bytes.len());
            } else if let Some(count) = word.strip_prefix(")*") {
                let group = bytes.split_off(group_starts.pop().expect("a group is open"));
                bytes.extend(group.repeat(number(count) as usize));
            } else {
                bytes.extend(self.packet(word));
            }
        }
        assert!(group_starts.is_empty(), "a group is not closed");
        bytes
    }

    fn packet(&self, word: &str) -> Vec<u8> {
        let (name, argument) = word.split_once(':').unwrap_or((word, ""));
        match name {
            "psb" => [vec![0; self.padding], [0x02, 0x82].repeat(8)].concat(),
            "psbend" => PSBEND.to_vec(),
            "psb+" => self.psb_plus(argument),
            "tsc" => with_payload(&[0x19], number(argument), 7),
            "tnt" => argument.as_bytes().chunks(SHORT_TNT_BITS).map(short_tnt).collect(),
            "tip" => self.with_ip(0x0d, argument),
            "pge" => self.with_ip(0x11, argument),
            "pgd" => self.with_ip(0x01, argument),
            "fup" => self.with_ip(0x1d, argument),
            "ovf" => vec![0x02, 0xf3],
            "pip" => pip(number(argument), false),
            "pip.nr" => pip(number(argument), true),
            "vmcs" => with_payload(&[0x02, 0xc8], number(argument) >> 12, 5),
            "pad" => vec![0; size(argument)],
            "byte" => vec![number(argument).try_into().expect("it fits a byte")],
            _ => panic!("`{word}` is no packet"),
        }
    }

    /// `status` is `TIME,ADDRESS`, of which either may be left out.
    fn psb_plus(&self, status: &str) -> Vec<u8> {
        let (time, address) = status.split_once(',').unwrap_or((status, ""));
        let mut bytes = self.packet("psb");
        if !time.is_empty() {
            bytes.extend(self.packet(&format!("tsc:{time}")));
        }
        if !address.is_empty() {
            bytes.extend(self.packet(&format!("fup:{address}")));
        }
        bytes.extend(PSBEND);
        bytes
    }

    /// With six bytes that are sign-extended, or with the IP suppressed.
    fn with_ip(&self, header: u8, address: &str) -> Vec<u8> {
        if address.is_empty() {
            return vec![header];
        }
        with_payload(&[header | 0b011 << 5], self.program.address(address), 6)
    }
}

fn with_payload(header: &[u8], payload: u64, length: usize) -> Vec<u8> {
    [header, &payload.to_le_bytes()[..length]].concat()
}

fn short_tnt(letters: &[u8]) -> u8 {
    assert!(letters.iter().all(|letter| b"TN".contains(letter)), "TNT bits are T or N");
    letters.iter().fold(1, |bits, &letter| bits << 1 | u8::from(letter == b'T')) << 1
}

fn pip(cr3: u64, is_non_root: bool) -> Vec<u8> {
    with_payload(&[0x02, 0x43], cr3 >> 5 << 1 | u64::from(is_non_root), 6)
}

/// In bytes, or in kilobytes before a `K`.
fn size(word: &str) -> usize {
    word.strip_suffix('K').map_or_else(|| number(word), |kilobytes| number(kilobytes) << 10) as usize
}
