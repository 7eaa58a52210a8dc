//! `ptscope explain`

use std::io::Write;

use anyhow::{Result, anyhow, ensure};
use clap::Args;

use super::input::{Input, clock};
use super::{no_such_function, tell_caveats};
use crate::code::Pattern;
use crate::profile::{Comparer, Detail};
use crate::view::{latency, write_json};

/// Set a function's slowest call beside a typical one, and say what makes up the difference
#[derive(Debug, Args)]
#[command(after_help = "\
Example:
  ptscope record --when 'handle_request > 2ms' -p $(pidof server)
  ptscope explain handle_request")]
pub struct Arguments {
    /// A symbol, a demangled name with or without its parameters, or a glob
    function: Pattern,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    input: Input,
}

pub fn run(Arguments { function, json, input }: &Arguments) -> Result<()> {
    let recording = input.open_flow()?;
    let mut comparer = Comparer::new(function.clone(), clock(&recording, "explain")?);
    let mut profile = input.decode(recording, Detail::AllCalls, &mut comparer);
    let report = profile.report();
    ensure!(profile.has_function(function), no_such_function(function, &report));
    let comparison = comparer.finish(&mut profile.catalog).map_err(|untimed| {
        let reasons = match untimed.total() {
            0 => "it was running already".into(),
            _ => latency::reasons(untimed, None),
        };
        anyhow!(
            "no call of {} lies whole in the trace ({reasons}); record for longer, or name a function that it calls",
            function.text
        )
    })?;
    let mut out = super::stdout();
    if *json {
        write_json(&mut out, &comparison)?;
    } else {
        writeln!(out, "{}", latency::comparison_lines(&comparison, &report).join("\n"))?;
    }
    out.flush()?;
    tell_caveats(&report);
    Ok(())
}
