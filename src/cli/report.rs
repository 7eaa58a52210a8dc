//! `ptscope report`

use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::arguments::{Decoding, Input};
use crate::view::{table, write_json};

/// Show exact instructions, calls and time for each function of a recording
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope report | less -S
  ptscope report -i perf.data --json | jq '.functions[0]'")]
pub struct Arguments {
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,

    /// Show only the N busiest functions in the table
    #[arg(long, value_name = "N", conflicts_with = "json")]
    top: Option<usize>,

    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let recording = arguments.input.open()?;
    let title = format!("target: {}", recording.setup.target);
    let report = recording.profile(arguments.decoding.jobs());
    let mut out = super::stdout();
    match arguments.json {
        true => write_json(&mut out, &report)?,
        false => table::write(&mut out, &title, &report, arguments.top.unwrap_or(usize::MAX))?,
    }
    Ok(out.flush()?)
}
