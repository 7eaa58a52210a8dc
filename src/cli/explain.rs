//! `ptscope explain`

use std::io::Write;

use anyhow::{Result, anyhow};
use clap::Args;

use super::input::{Input, clock};
use super::names::{Naming, function_help, look_up};
use super::{say, tell_caveats};
use crate::code::Pattern;
use crate::profile::Comparer;
use crate::view::{latency, write_json};

/// Set a function's slowest call beside a typical one, and say what makes up the difference
#[derive(Debug, Args)]
#[command(after_help = concat!(function_help!(), "\
Example:
  ptscope record --when 'handle_request > 2ms' -p $(pidof server)
  ptscope explain handle_request"))]
pub struct Arguments {
    /// Of several that it names, the one with the slowest call is explained
    function: Pattern,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    naming: Naming,

    #[command(flatten)]
    input: Input,
}

pub fn run(Arguments { function, json, naming, input }: &Arguments) -> Result<()> {
    let recording = input.open_flow()?;
    let mut comparer = Comparer::new(function.clone(), clock(&recording, "explain")?, recording.setup.resolution());
    let mut profile = naming.follow_stays(input, recording, &mut comparer);
    let report = naming.report(&mut profile, false);
    look_up(function, &mut profile, &report)?.iter().for_each(say);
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
