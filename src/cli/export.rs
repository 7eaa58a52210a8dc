//! `ptscope export`

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use super::arguments::{Decoding, Input};
use super::tell_caveats;
use crate::view::folded;

/// Write a recording's profile for another tool
#[derive(Debug, Args)]
#[command(after_help = "\
Example:
  ptscope export --format folded -o stacks.txt")]
pub struct Arguments {
    /// The format to write
    #[arg(long)]
    format: Format,

    /// The file to write, or - for standard output [default: -]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    /// A line for each stack, with its instructions, as flame graph tools read it
    Folded,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut profile = arguments.input.open()?.decode(arguments.decoding.jobs());
    let mut write = |out: &mut dyn Write| -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match arguments.format {
            Format::Folded => folded::write(&mut out, &mut profile)?,
        }
        out.flush()
    };
    match arguments.output.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => File::create(path)
            .and_then(|mut file| write(&mut file))
            .with_context(|| format!("cannot write {} (choose another place with -o FILE)", path.display()))?,
        None => write(&mut io::stdout().lock())?,
    }
    let report = profile.report();
    tell_caveats(report.source, &report.gaps, report.totals.target_ns);
    Ok(())
}
