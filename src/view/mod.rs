//! What people and programs read: the live screen, tables, listings and exports.

pub mod annotation;
pub mod chain;
pub mod crash;
pub mod diagnosis;
pub mod diff;
pub mod dump;
pub mod explanation;
pub mod export;
pub mod format;
pub mod latency;
pub mod listing;
pub mod screen;
pub mod table;

use std::io::{self, Write};

use crate::stream::Source;

/// One JSON object on one line.
pub fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}

/// What to say wherever a trace from the single-stepper is shown.
pub fn source_label(source: Source) -> &'static str {
    match source {
        Source::Hardware => "Intel PT",
        Source::Software => "software (single-stepped: counts are exact, times are not real)",
    }
}
