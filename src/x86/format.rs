//! Instructions as text.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};

use super::Mode;
use crate::units::Address;

/// Writes AT&T syntax, as objdump and perf do.
pub struct Disassembler {
    formatter: GasFormatter,
    text: String,
}

impl Default for Disassembler {
    fn default() -> Disassembler {
        let mut formatter = GasFormatter::new();
        let options = formatter.options_mut();
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_rip_relative_addresses(true);
        options.set_first_operand_char_index(7);
        Disassembler { formatter, text: String::new() }
    }
}

impl Disassembler {
    /// The instruction that `bytes` start with.
    pub fn text(&mut self, address: Address, bytes: &[u8], mode: Mode) -> &str {
        let instruction = Decoder::with_ip(mode.bits(), bytes, address.0, DecoderOptions::NONE).decode();
        self.text.clear();
        self.formatter.format(&instruction, &mut self.text);
        &self.text
    }
}
