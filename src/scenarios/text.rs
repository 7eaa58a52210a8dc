//! Splits a file into scenarios, and those into sections.

use std::collections::BTreeMap;

/// The lines of each section, without comments and with single spaces.
#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub name: String,
    /// Where it starts in its file.
    pub line: usize,
    pub setup: Vec<String>,
    /// By what follows `code` in the heading.
    pub code: BTreeMap<String, Vec<String>>,
    pub input: Vec<String>,
    /// By heading.
    pub expected: BTreeMap<String, Vec<String>>,
}

impl Scenario {
    fn section(&mut self, heading: &str) -> &mut Vec<String> {
        match heading.strip_prefix("code ") {
            Some(object) => self.code.entry(object.into()).or_default(),
            None if heading == "setup" => &mut self.setup,
            None if heading == "input" => &mut self.input,
            None => self.expected.entry(heading.into()).or_default(),
        }
    }
}

pub fn parse(text: &str) -> Vec<Scenario> {
    // What comes before the first scenario is the start of each.
    let mut shared = Scenario::default();
    // A scenario that names no gaps or warnings expects none.
    shared.section("gaps");
    shared.section("warnings");

    let mut scenarios = Vec::new();
    let mut heading = None;
    for (line, number) in text.lines().zip(1..) {
        let words: Vec<&str> = line.split_whitespace().take_while(|&word| word != "#").collect();
        let content = words.join(" ");
        if content.is_empty() {
            continue;
        }
        if let Some(name) = content.strip_prefix("= ") {
            scenarios.push(Scenario { name: name.into(), line: number, ..shared.clone() });
            heading = None;
            continue;
        }
        let scenario = scenarios.last_mut().unwrap_or(&mut shared);
        if line.starts_with(' ') {
            let heading = heading.as_deref().unwrap_or_else(|| panic!("line {number} is in no section"));
            scenario.section(heading).push(content);
        } else {
            scenario.section(&content);
            heading = Some(content);
        }
    }
    scenarios
}

/// Decimal, or hexadecimal after `0x`.
pub fn number(word: &str) -> u64 {
    crate::units::parse_number(word).unwrap_or_else(|| panic!("`{word}` is not a number"))
}
