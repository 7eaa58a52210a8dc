//! How commands write to the user.

use std::io;
use std::io::Write;

use crate::profile::Report;
use crate::stream::Source;
use crate::view::{source_label, table};

/// Keeps the statuses of `record` and `live` apart from those of the command that they run.
pub(super) const TRACING_FAILED: u8 = 125;

/// A message for the user. Unlike `eprintln!`, it does not panic when nobody is there to read it.
pub(super) fn say(message: impl std::fmt::Display) {
    // In one write, since a traced command shares the stream.
    let _ = io::stderr().write_all(format!("ptscope: {message}\n").as_bytes());
}

/// `text` as one word of a command that is suggested.
pub(super) fn quoted(text: &str) -> String {
    shlex::try_quote(text).map_or(text.into(), Into::into)
}

pub(super) fn stdout() -> io::BufWriter<io::StdoutLock<'static>> {
    io::BufWriter::with_capacity(1 << 16, io::stdout().lock())
}

/// For output whose format has no place for them.
pub(super) fn tell_caveats(report: &Report) {
    let Report { source, gaps, warnings, totals, .. } = report;
    table::doubt_lines(report).iter().for_each(say);
    if *source == Source::Software {
        say(format_args!("source: {}", source_label(*source)));
    }
    for warning in warnings {
        say(format_args!("warning: {warning}"));
    }
    if !gaps.is_empty() {
        say("the trace has gaps:");
        let _ = table::write_gaps(&mut io::stderr(), gaps, totals.target_ns);
    }
}
