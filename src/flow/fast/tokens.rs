//! A PSB period as generated code reads it: one byte for each TNT bit, TIP and event, at its ordinal.

use crate::pt::scan::PsbPeriod;

/// Only those of plain TNT bits lack the top bit. So the flags of one comparison tell a branch that went the other
/// way from anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Token {
    NotTaken = 0,
    Taken = 1,
    Tip = 0x80,
    /// An event, or whatever comes just before one. An event can strike at any instruction after that, so only the
    /// walker may use it.
    NearEvent = 0x81,
}

impl Token {
    pub fn of_tnt(is_taken: bool) -> Token {
        if is_taken { Token::Taken } else { Token::NotTaken }
    }

    /// Whether the branch is taken, if it is a TNT bit.
    pub fn tnt(self) -> Option<bool> {
        matches!(self, Token::NotTaken | Token::Taken).then_some(self == Token::Taken)
    }
}

/// The tokens of eight bits, the highest first.
static EXPANDED: [[Token; 8]; 256] = {
    let mut table = [[Token::NotTaken; 8]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        if (index / 8) << (index % 8) & 0x80 != 0 {
            table[index / 8][index % 8] = Token::Taken;
        }
        index += 1;
    }
    table
};

#[derive(Debug, Default)]
pub(super) struct Tokens {
    /// It never shrinks, so that it need not be filled twice.
    all: Vec<[Token; 8]>,
    length: usize,
}

impl Tokens {
    pub fn expand(&mut self, period: &PsbPeriod) {
        let bits = period.bits();
        self.all.resize(self.all.len().max(bits.len()), EXPANDED[0]);
        for (tokens, &bits) in self.all.iter_mut().zip(bits) {
            *tokens = EXPANDED[usize::from(bits)];
        }
        self.length = period.end().ordinal() as usize;
        let tokens = self.all.as_flattened_mut();
        for (index, item) in period.items().iter().enumerate() {
            let ordinal = item.bit as usize + index;
            if item.tip().is_some() {
                tokens[ordinal] = Token::Tip;
            } else {
                tokens[ordinal.saturating_sub(1)..=ordinal].fill(Token::NearEvent);
            }
        }
    }

    #[inline]
    pub fn starting_at(&self, ordinal: u32) -> &[Token] {
        &self.all.as_flattened()[ordinal as usize..self.length]
    }

    #[inline]
    pub fn all_mut(&mut self) -> &mut [Token] {
        &mut self.all.as_flattened_mut()[..self.length]
    }
}
