//! The lengths of the instructions that iced-x86 lacks: those of APX, AVX10.2 and the later parts of AMX.
//!
//! None of them branches, but for those with a REX2 prefix, which are older instructions with more registers.

const REX2: u8 = 0xd5;
const EVEX: u8 = 0x62;
const VEX3: u8 = 0xc4;
const MAX_LENGTH: usize = 15;

/// What 64-bit bytes that iced-x86 refuses may be.
pub enum Newer {
    /// The same instruction with REX in place of REX2. It is longer than this by `extra` bytes.
    Older {
        bytes: [u8; MAX_LENGTH + 1],
        extra: u8,
    },
    /// JMPABS holds its destination, and yet produces a TIP.
    AbsoluteJump {
        length: u8,
    },
    Plain {
        length: u8,
    },
}

/// Bytes past the end of `code` count as zeros, so the caller must check the length.
pub fn read(code: &[u8]) -> Option<Newer> {
    let mut bytes = [0; 2 * MAX_LENGTH + 1];
    let known = code.len().min(MAX_LENGTH);
    bytes[..known].copy_from_slice(&code[..known]);
    let is_prefix = |byte: &u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let prefixes = bytes.iter().take_while(|byte| is_prefix(byte)).count();
    let length = match bytes[prefixes..] {
        [REX2, 0x00..=0x7f, 0xa1, ..] => return Some(Newer::AbsoluteJump { length: prefixes as u8 + 11 }),
        [REX2, payload, ref rest @ ..] => {
            // Registers 16 to 31 stand in as 8 to 15, which is the same to the flow.
            let rex = 0x40 | payload & 0xf | payload >> 4 & 7;
            let escape = (payload & 0x80 != 0).then_some(0x0f);
            let mut older = bytes[..prefixes].iter().copied().chain([rex]).chain(escape).chain(rest.iter().copied());
            let bytes = std::array::from_fn(|_| older.next().unwrap_or(0));
            return Some(Newer::Older { bytes, extra: escape.is_none().into() });
        }
        [EVEX, first, second, _, opcode, ref rest @ ..] => {
            let is_16_bits = second & 0x83 == 0x01;
            5 + operand_length(rest) + immediate_length(first & 7, opcode, rest[0], is_16_bits)?
        }
        // MOVRS.
        [0x0f, 0x38, 0x8a | 0x8b, ref rest @ ..] => 3 + operand_length(rest),
        [0x40..=0x4f, 0x0f, 0x38, 0x8a | 0x8b, ref rest @ ..] => 4 + operand_length(rest),
        [VEX3, first, _, opcode, ref rest @ ..] if matches!(first & 0x1f, 2 | 3 | 5 | 7) => {
            4 + operand_length(rest) + immediate_length(first & 0x1f, opcode, rest[0], false)?
        }
        _ => return None,
    };
    (prefixes + length <= MAX_LENGTH).then_some(Newer::Plain { length: (prefixes + length) as u8 })
}

/// That of a ModR/M byte, with its SIB byte and its displacement.
fn operand_length(bytes: &[u8]) -> usize {
    let (mode, base) = (bytes[0] >> 6, bytes[0] & 7);
    let has_sib = mode != 3 && base == 4;
    let displacement = match mode {
        0 if base == 5 || (has_sib && bytes[1] & 7 == 5) => 4,
        1 => 1,
        2 => 4,
        _ => 0,
    };
    1 + usize::from(has_sib) + displacement
}

/// `None` for an opcode map that does not exist. Map 4 holds the general instructions that APX has promoted.
fn immediate_length(map: u8, opcode: u8, modrm: u8, is_16_bits: bool) -> Option<usize> {
    let full = if is_16_bits { 2 } else { 4 };
    let is_test = modrm >> 3 & 7 <= 1;
    Some(match (map, opcode) {
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3, _) | (4, 0x24 | 0x2c | 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1) => 1,
        (4, 0x69 | 0x81) => full,
        (4, 0xf6) if is_test => 1,
        (4, 0xf7) if is_test => full,
        (7, _) => 4,
        (1 | 2 | 4..=6, _) => 0,
        _ => return None,
    })
}
