//! `ptscope dump`

use anyhow::Result;
use clap::Args;

use super::input::Input;
use super::output::{say, stdout};
use crate::session::file_records;
use crate::stream::Record;
use crate::view::dump::Dump;
use crate::view::table::gap_line;

/// List records and packets as they are stored, with their offsets
#[derive(Debug, Args)]
#[command(after_help = "\
A record's offset is in the file, and a packet's in the trace of its CPU or thread. Everything is listed: --time and --tid cut nothing here.

Examples:
  ptscope dump | grep -v '^ '
  ptscope dump --raw trace.pt --stats")]
pub struct Arguments {
    /// Print only how many packets there are of each kind
    #[arg(long)]
    stats: bool,

    #[command(flatten)]
    input: Input,
}

pub fn run(Arguments { stats, input }: &Arguments) -> Result<()> {
    input.begin_reading()?;
    if input.source.raw.is_some() {
        let recording = input.open()?;
        let mut dump = Dump::new(stdout(), &recording.setup, *stats);
        for record in recording.records(None) {
            dump.record(&record)?;
        }
        return Ok(dump.finish()?);
    }
    let (setup, file_records) = file_records(input.source.path())?;
    let mut dump = Dump::new(stdout(), &setup, *stats);
    for file_record in file_records {
        match &file_record.record {
            Some(Record::Gap(gap)) if *stats => say(format_args!("gap {}", gap_line(gap))),
            _ => dump.file_record(&file_record)?,
        }
    }
    Ok(dump.finish()?)
}
